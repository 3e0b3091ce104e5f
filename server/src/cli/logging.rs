//! The log, on standard error. Each event is one line of printable text, whatever its fields hold.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt;
use std::io::{self, IsTerminal, Write, stderr};

use clap::ValueEnum;
use tracing::field::Field;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::{Writer, debug_fn};

use super::terminal::{self, printable};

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
        let log = log.log_internal_errors(false);
        match self {
            Self::Text => {
                log.with_writer(stderr).with_ansi(stderr().is_terminal()).fmt_fields(debug_fn(write_field)).init();
            }
            Self::Json => log.with_writer(|| PrintableJson).json().flatten_event(true).init(),
        }
        std::panic::set_hook(Box::new(move |panic| {
            let backtrace = Some(Backtrace::capture()).filter(|it| it.status() == BacktraceStatus::Captured);
            tracing::error!("{panic}");
            match (self, backtrace) {
                (Self::Text, Some(backtrace)) => drop(writeln!(stderr(), "{backtrace}")),
                (Self::Json, Some(backtrace)) => tracing::error!("{backtrace}"),
                (_, None) => {}
            }
        }));
    }

    pub fn report_fatal(self, error: &anyhow::Error) {
        match self {
            Self::Text => eprintln!("millrace: {}", printable(format_args!("{error:#}"))),
            Self::Json => tracing::error!("{error:#}"),
        }
    }
}

fn write_field(line: &mut Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    let value = printable(format_args!("{value:?}"));
    match field.name() {
        "message" => line.write_str(&value),
        // Where in a library's source the event came from.
        name if name.starts_with("log.") => Ok(()),
        name => write!(line, " {name}={value}"),
    }
}

/// JSON itself escapes only ASCII's control characters. Each write is one whole event.
struct PrintableJson;

impl Write for PrintableJson {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = terminal::line(String::from_utf8_lossy(event).trim_end());
        stderr().write_all(line.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        stderr().flush()
    }
}
