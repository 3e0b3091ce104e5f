//! Owns the decoding of text in files and bodies, as people save it.

use std::borrow::Cow;

use crate::error::{Error, Result};

/// The heap that a value or a key takes beside its text.
const VALUE_BYTES: usize = size_of::<serde_json::Value>() + 32;

pub fn decode_text(file: &[u8]) -> Result<Cow<'_, str>> {
    millrace_media::decode_text(file).map_err(|error| Error::invalid(format!("it is {error}")))
}

/// For JSON that will be parsed into anything that holds a `serde_json::Value`.
pub fn decode_json(file: &[u8]) -> Result<Cow<'_, str>> {
    let json = decode_text(file)?;
    millrace_media::check_json_keys(&json).map_err(|error| Error::invalid(format!("it is {error}")))?;
    Ok(json)
}

/// About the heap that JSON takes as a `serde_json::Value`.
pub fn parsed_bytes(json: &str) -> usize {
    json.len() + count_values(json) * VALUE_BYTES
}

/// Each value of JSON follows a comma, a colon or a bracket that is not in a string.
fn count_values(json: &str) -> usize {
    let (mut count, mut is_in_string, mut is_escaped) = (0, false, false);
    for byte in json.bytes() {
        is_in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        count += usize::from(!is_in_string && matches!(byte, b',' | b':' | b'['));
    }
    count
}
