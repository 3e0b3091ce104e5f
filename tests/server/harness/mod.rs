//! Starts servers on loopback, and talks to them as a client would.

mod cluster;
mod command;
mod database;
mod http;
#[cfg(target_os = "linux")]
pub mod network;
mod postgres;
pub mod programs;
mod server;

use std::io::Write;
use std::time::{Duration, Instant};

pub use cluster::{Node, SECRET, await_nodes};
pub use command::Shell;
pub use database::{Database, refusal, store_check};
pub use http::{Form, Reply};
pub use postgres::Postgres;
pub use server::{Server, millrace};

/// Only so that a fault ends in a failure and not a hang. No test depends on how long anything takes.
const PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let give_up = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < give_up, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Runs `work(0)` to `work(count - 1)` at once.
pub fn together<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Something that `tests/run` sets up. Without it the test says that it is skipped.
pub fn provided(variable: &str) -> Option<String> {
    let value = std::env::var(variable).ok();
    if value.is_none() {
        say_skipped(&format!("no {variable}; use tests/run"));
    }
    value
}

pub fn say_skipped(why: &str) {
    // Not eprintln!, which the test runner would swallow.
    writeln!(std::io::stderr().lock(), "SKIPPED {}: {why}", std::thread::current().name().unwrap()).unwrap();
}

/// Makes two tests of each function that takes a [`Database`].
macro_rules! on_both_databases {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use $crate::harness::Database;

            #[test]
            fn sqlite() {
                super::$test(Database::sqlite());
            }

            #[test]
            fn postgres() {
                if let Some(database) = Database::postgres() {
                    super::$test(database);
                }
            }
        }
    )*};
}
pub(crate) use on_both_databases;
