//! Bytes to text, for every file and body that Millrace reads.

use std::borrow::Cow;

use encoding_rs::UTF_8;
use millrace_ir::{Result, ensure};

/// Reads UTF-8, which is not copied, or UTF-16 after its byte-order mark. An error's message starts with "not".
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, encoding, is_malformed) = UTF_8.decode(bytes);
    let line_of = |fault: char| 1 + text.chars().take_while(|&each| each != fault).filter(|&each| each == '\n').count();
    ensure!(
        !text.contains('\0'),
        "not text: line {} has a zero byte, as binary data and UTF-16 without a byte-order mark do",
        line_of('\0')
    );
    ensure!(!is_malformed, "not valid {} at line {}", encoding.name(), line_of(char::REPLACEMENT_CHARACTER));
    Ok(text)
}

/// The most memory that [`decode_text`] fills, for callers that count it first.
pub fn decoding_bytes(bytes: &[u8]) -> usize {
    // Each malformed byte becomes a replacement character.
    if str::from_utf8(bytes).is_ok() { 0 } else { bytes.len().saturating_mul(char::REPLACEMENT_CHARACTER.len_utf8()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clean_utf8_is_not_copied() {
        for bytes in ["é\u{fffd}", "\u{feff}é\u{fffd}"].map(str::as_bytes) {
            assert!(matches!(decode_text(bytes), Ok(Cow::Borrowed("é\u{fffd}"))));
            assert_eq!(decoding_bytes(bytes), 0);
        }
    }
}
