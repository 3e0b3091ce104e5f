//! WebM and Matroska: a tree of elements. A browser's recorder leaves the sizes of the outer ones unknown.

use bytes::Bytes;
use millrace_ir::Result;

use super::{Format, Part, big_endian, span};
use crate::fault::damaged;

const SEGMENT: usize = 0x1853_8067;
const CLUSTER: usize = 0x1f43_b675;
/// The ids of the elements that stand beside clusters are as long as theirs.
const OUTER_ID_BYTES: usize = 4;
/// How many times its size a list of small elements takes once it is parsed.
const GROWTH: usize = 32;

pub fn part(file: &Bytes) -> Result<Part> {
    let (mut at, mut parsed_bytes, mut segments) = (0, 0, 0);
    while at < file.len() {
        let (id, id_len) = number(file, at)?;
        let (size, size_len) = number(file, at + id_len)?;
        let all_ones = (1 << (7 * size_len)) - 1;
        let (size, is_entered) = (size & all_ones, id == SEGMENT || id == CLUSTER);
        at += id_len + size_len;
        if !(is_entered && size == all_ones) {
            span(file, at, size)?;
        }
        segments += usize::from(id == SEGMENT);
        if !is_entered {
            at += size;
            parsed_bytes += if id_len == OUTER_ID_BYTES { GROWTH * size } else { 0 };
        }
    }
    if segments > 1 {
        return Err(damaged("it is several files, joined"));
    }
    Ok(Part { parsed_bytes, ..Part::new(Format::Matroska, file.clone()) })
}

/// One whose leading zeros give its length, and that length.
fn number(file: &[u8], at: usize) -> Result<(usize, usize)> {
    match span(file, at, 1)?[0].leading_zeros() as usize + 1 {
        9 => Err(damaged("no element is where one should be")),
        len => Ok((big_endian(file, at, len)?, len)),
    }
}
