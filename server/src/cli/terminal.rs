//! Output for people. Names come from programs and servers, so all of it passes through [`printable`].

use std::error::Error as _;
use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::builder::StyledStr;
use clap::error::{ContextKind, ContextValue};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

static READER_HAS_LEFT: AtomicBool = AtomicBool::new(false);

/// Control characters, and those that break or reorder a line.
fn steers(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line, with escapes in place of what would steer a terminal. The escapes are JSON's, so JSON keeps its meaning.
pub fn printable(text: impl Display) -> String {
    let mut shown = String::new();
    for character in text.to_string().chars() {
        if steers(character) {
            shown += &format!("\\u{:04x}", character as u32);
        } else {
            shown.push(character);
        }
    }
    shown
}

/// As [`printable`], for text that has lines and tabs of its own.
pub fn prose(text: &str) -> String {
    let lines = text.split('\n').map(|line| Vec::from_iter(line.split('\t').map(printable)).join("\t"));
    Vec::from_iter(lines).join("\n")
}

/// A reader that leaves early, as `head` does, is no failure.
pub fn print(text: &str) -> Result<()> {
    let mut output = std::io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            READER_HAS_LEFT.store(true, Relaxed);
            Ok(())
        }
        outcome => outcome.context("cannot write the output"),
    }
}

pub fn reader_has_left() -> bool {
    READER_HAS_LEFT.load(Relaxed)
}

pub fn line(text: impl Display) -> String {
    printable(text) + "\n"
}

pub fn warn(text: impl Display) {
    // There is nowhere else to report that this failed.
    let _ = writeln!(std::io::stderr(), "millrace: warning: {}", printable(text));
}

/// Prints a usage error, or the help that was asked for, and exits.
pub fn exit_with_usage(mut error: clap::Error) -> ! {
    // Other servers' flags, for which clap would only say how to pass them as values.
    let meant = error.get(ContextKind::InvalidArg).and_then(|given| match &*given.to_string() {
        "--port" | "--host" => Some("a server takes --listen HOST:PORT, and the other commands --url HOST:PORT"),
        "--key" | "--api-key" => Some("a server takes --admin-key, and the other commands --key"),
        "--model" => Some("name the model with no flag"),
        _ => None,
    });
    if let Some(tip) = meant.filter(|_| error.kind() == clap::error::ErrorKind::UnknownArgument) {
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    let escape = |(kind, value): (_, &ContextValue)| match value {
        ContextValue::String(text) => Some((kind, ContextValue::String(printable(text)))),
        ContextValue::StyledStrs(tips) => {
            Some((kind, ContextValue::StyledStrs(tips.iter().map(|tip| printable(tip).into()).collect())))
        }
        _ => None,
    };
    for (kind, value) in error.context().filter_map(escape).collect::<Vec<_>>() {
        error.insert(kind, value);
    }
    // A parser's own message may quote the argument too, and clap has no way to replace it.
    let Some(cause) = error.source().map(ToString::to_string).filter(|cause| cause.contains(steers)) else {
        error.exit()
    };
    let text = error.render().ansi().to_string().replace(&cause, &printable(&cause));
    let _ = write!(std::io::stderr(), "{}", StyledStr::from(text));
    std::process::exit(error.exit_code())
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

pub fn milliseconds(seconds: f64) -> String {
    format!("{:.3}", seconds * 1e3)
}

/// The first `most` items, and how many are left out.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(most).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Counts bytes on standard error, if that is a terminal, and vanishes when it is dropped.
pub fn progress(what: &str, bytes: Option<u64>) -> ProgressBar {
    let template = match bytes {
        Some(_) => "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        None => "{msg} {bytes} {bytes_per_sec}",
    };
    let bar = bytes.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style).with_message(printable(what)).with_finish(ProgressFinish::AndClear)
}

/// A line on standard error, if that is a terminal, which vanishes when it is dropped.
pub fn notice(text: impl Display) -> ProgressBar {
    let notice = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    notice.set_message(printable(text));
    notice.enable_steady_tick(Duration::from_millis(100));
    notice
}

/// Columns under their headings. A heading that starts with `>` is of a column that is aligned to the right.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let first = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let rows: Vec<_> = [first].into_iter().chain(rows.into_iter().map(|row| row.map(printable))).collect();
    // One endless name must not pad every other row.
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60);
    let widths: [usize; N] = std::array::from_fn(widest);
    let mut text = String::new();
    for row in &rows {
        let cells = (0..N).map(|column| match (&row[column], widths[column]) {
            (cell, width) if headings[column].starts_with('>') => format!("{cell:>width$}"),
            (cell, width) => format!("{cell:width$}"),
        });
        text += cells.collect::<Vec<_>>().join("  ").trim_end();
        text.push('\n');
    }
    text
}
