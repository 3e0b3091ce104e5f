//! The memory that decoding a body's text takes.

use millrace_engine::error::Result;

use super::Admit;

/// Counts the copy that decoding makes of anything but clean UTF-8.
pub fn admit_text(body: &[u8], admit: &mut Admit<'_>) -> Result<()> {
    match millrace_media::decoding_bytes(body) {
        0 => Ok(()),
        bytes => admit(bytes).map_err(|error| error.within("the JSON is not UTF-8, so decoding it takes more memory")),
    }
}
