//! Starts servers on loopback, and talks to them as a client would.

mod authority;
mod cluster;
mod command;
mod database;
mod http;
#[cfg(target_os = "linux")]
pub mod network;
mod postgres;
pub mod programs;
mod server;

use std::time::{Duration, Instant};

pub use authority::Authority;
pub use cluster::{Node, SECRET, await_nodes};
pub use command::Shell;
pub use database::{Database, refusal, store_check};
pub use http::{Form, Reply};
pub use millrace_needs::skip as say_skipped;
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

/// What [`millrace_needs`] sets up, by the variable that may name it instead. Without it the test is skipped.
pub fn provided(variable: &str) -> Option<String> {
    match variable {
        "TEST_POSTGRES_URL" => millrace_needs::postgres(),
        "TEST_PYTHON" => millrace_needs::python(),
        "TEST_MINILM" => millrace_needs::minilm(),
        _ => panic!("nothing provides {variable}"),
    }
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

/// A list of models, without the fields that are there for OpenAI's clients.
pub fn own_fields(models: &serde_json::Value) -> serde_json::Value {
    let own = |it: &serde_json::Value| serde_json::json!({"name": it["name"], "versions": it["versions"], "weights": it["weights"]});
    models.as_array().unwrap().iter().map(own).collect()
}

/// The child must not have been waited for, so that its id is still its own.
fn signal(child: &std::process::Child, signal: libc::c_int) {
    let pid = child.id() as libc::pid_t;
    // SAFETY: kill has no preconditions.
    assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
    if signal == libc::SIGSTOP {
        // Its other threads run on until one of them has taken the signal.
        // SAFETY: the status may be null.
        assert_eq!(unsafe { libc::waitpid(pid, std::ptr::null_mut(), libc::WUNTRACED) }, pid);
    }
}
