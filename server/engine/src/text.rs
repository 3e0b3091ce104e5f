//! Owns the decoding of text in files and bodies, as people save it.

use std::borrow::Cow;

use crate::error::{Error, Result};

pub fn decode_text(file: &[u8]) -> Result<Cow<'_, str>> {
    millrace_media::decode_text(file).map_err(|error| Error::invalid(format!("it is {error}")))
}

/// For JSON that will be parsed into anything that holds a `serde_json::Value`.
pub fn decode_json(file: &[u8]) -> Result<Cow<'_, str>> {
    let json = decode_text(file)?;
    millrace_media::check_json_keys(&json).map_err(|error| Error::invalid(format!("it is {error}")))?;
    Ok(json)
}
