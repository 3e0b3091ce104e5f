//! Text files, as people save them.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

use crate::error::{Error, Result};

pub fn decode_text(file: &[u8]) -> Result<Cow<'_, str>> {
    let (encoding, mark_len) = Encoding::for_bom(file).unwrap_or((UTF_8, 0));
    let text = encoding.decode_without_bom_handling_and_without_replacement(&file[mark_len..]);
    let text = text.filter(|text| !text.contains('\0'));
    text.ok_or_else(|| Error::invalid("it is not text in UTF-8, or in UTF-16 with a byte-order mark"))
}
