//! Opening a database that may not be up yet.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use millrace_store::{Location, Store};

const PAUSE: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct DatabaseWait {
    /// How long to keep trying, at the start, a Postgres that is not up yet
    #[arg(long, env = "MILLRACE_DATABASE_WAIT", value_name = "TIME", default_value = "10s")]
    #[arg(value_parser = humantime::parse_duration)]
    database_wait: Duration,
}

impl DatabaseWait {
    /// A fault that waiting cannot mend, such as a wrong password, fails at once.
    pub async fn open(&self, location: &Location) -> Result<Store> {
        let (began, mut has_warned) = (Instant::now(), false);
        let may_wait = || matches!(location, Location::Postgres(_)) && began.elapsed() < self.database_wait;
        loop {
            match Store::open(location).await {
                Err(error) if error.is_unreachable() && may_wait() => {
                    if !std::mem::replace(&mut has_warned, true) {
                        let wait = humantime::format_duration(self.database_wait);
                        tracing::warn!("waiting up to {wait} (--database-wait) for {location}: {error}");
                    }
                    tokio::time::sleep(PAUSE).await;
                }
                Err(error) => {
                    let advice = match location {
                        Location::Postgres(_) if error.is_unreachable() => {
                            "; start it, check the host and port in --database-url, or raise --database-wait"
                        }
                        _ if error.is_missing_database() => "; make it with `createdb`, or check --database-url",
                        _ => "",
                    };
                    bail!("cannot open {location}: {error}{advice}");
                }
                Ok(store) => return Ok(store),
            }
        }
    }
}
