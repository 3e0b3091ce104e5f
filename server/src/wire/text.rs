//! Text in files and bodies, as people save it.

use std::borrow::Cow;

use super::Admit;
use crate::error::{Error, Result};

pub fn decode_text(file: &[u8]) -> Result<Cow<'_, str>> {
    millrace_formats::decode_text(file).map_err(|error| Error::invalid(format!("it is {error}")))
}

/// Counts the copy that [`decode_text`] makes of anything but clean UTF-8.
pub fn admit_text(body: &[u8], admit: &mut Admit<'_>) -> Result<()> {
    match millrace_formats::decoding_bytes(body) {
        0 => Ok(()),
        bytes => admit(bytes).map_err(|error| error.within("the JSON is not UTF-8, so decoding it takes more memory")),
    }
}
