//! FLAC: blocks of metadata, and then frames.

use bytes::Bytes;
use millrace_ir::Result;

use super::{Format, Part, big_endian, span};

const STREAM_INFO_BYTES: usize = 34;
const ID3V1_BYTES: usize = 128;

/// Its body is the frames alone, so its packets must add up to that.
pub fn part(file: &Bytes) -> Result<Part> {
    let (mut at, mut is_last) = (4, false);
    while !is_last {
        is_last = big_endian(file, at, 1)? & 0x80 != 0;
        at += span(file, at, 4 + big_endian(file, at + 1, 3)?)?.len();
    }
    let tag = file.len().checked_sub(ID3V1_BYTES).filter(|&tag| tag >= at && file[tag..].starts_with(b"TAG"));
    let head = [b"fLaC\x80", span(file, 5, 3 + STREAM_INFO_BYTES)?].concat();
    Ok(Part { head, ..Part::new(Format::Flac, file.slice(at..tag.unwrap_or(file.len()))) })
}
