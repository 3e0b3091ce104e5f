//! The log, on standard error.

use std::io::{IsTerminal, stderr};

use clap::ValueEnum;
use tracing_subscriber::EnvFilter;

use super::terminal::printable;

/// The Postgres driver warns of URL parameters that it does not know, with their values, which may be passwords.
const BASE_FILTER: &str = "warn,sqlx_postgres::options=error";

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object a line
    Json,
}

impl LogFormat {
    pub fn start(self) {
        let chosen = std::env::var("MILLRACE_LOG").ok().filter(|chosen| !chosen.is_empty());
        let filter = EnvFilter::new(format!("{BASE_FILTER},{}", chosen.as_deref().unwrap_or("millrace=info")));
        let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
        let log = log.with_writer(stderr).log_internal_errors(false);
        match self {
            Self::Text => log.with_ansi(stderr().is_terminal()).init(),
            Self::Json => {
                log.json().flatten_event(true).init();
                std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
            }
        }
    }

    pub fn report_fatal(self, error: &anyhow::Error) {
        match self {
            Self::Text => eprintln!("millrace: {}", printable(format_args!("{error:#}"))),
            Self::Json => tracing::error!("{error:#}"),
        }
    }
}
