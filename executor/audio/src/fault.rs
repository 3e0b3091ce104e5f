//! The ways in which a sound is refused.

use std::fmt::Display;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use millrace_ir::{Error, ErrorKind, Result};
use symphonia::core::errors::Error as LibraryError;

use crate::MAX_HOURS;

pub const CONVERSION: &str = "ffmpeg -i FILE -ac 1 -ar 16000 sound.flac";

pub fn refused(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidRequest, message)
}

pub fn damaged(why: impl Display) -> Error {
    refused(format!("the sound is damaged: {why}; to keep what can be read, run {CONVERSION}"))
}

pub fn cut_short() -> Error {
    damaged("the file is cut short")
}

pub fn unsupported(what: impl Display) -> Error {
    refused(format!("{what} is not supported; convert it with {CONVERSION}"))
}

pub fn of_library(error: LibraryError) -> Error {
    match error {
        LibraryError::IoError(error) if error.kind() == io::ErrorKind::UnexpectedEof => cut_short(),
        LibraryError::Unsupported(what) => unsupported(format_args!("the sound is damaged, or its encoding ({what})")),
        LibraryError::DecodeError(why) => damaged(why),
        other => damaged(other),
    }
}

/// A second more is let through, for the padding of a lossy file of just that length.
pub fn check_length(seconds: f64) -> Result<()> {
    if seconds > f64::from(MAX_HOURS * 3600 + 1) {
        return Err(Error::too_large(format!("the sound is longer than the limit of {MAX_HOURS} hours; split it")));
    }
    Ok(())
}

pub fn check_wanted(is_wanted: &dyn Fn() -> bool) -> Result<()> {
    if is_wanted() { Ok(()) } else { Err(Error::new(ErrorKind::Cancelled, "the sound is no longer wanted")) }
}

/// The decoders panic on some damaged files.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(damaged("its decoder gave up")))
}
