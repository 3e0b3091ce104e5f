//! WebM and Matroska: a tree of elements. A browser's recorder leaves the sizes of the outer ones unknown.

use bytes::Bytes;
use millrace_ir::{Error, Result};

use super::{Format, Part, big_endian, span};
use crate::fault::{cut_short, damaged};

const SEGMENT: usize = 0x1853_8067;
const CLUSTER: usize = 0x1f43_b675;
/// The ids of the elements that stand beside clusters are as long as theirs.
const OUTER_ID_BYTES: usize = 4;
/// How many times its size a list of small elements takes once it is parsed.
const GROWTH: usize = 32;

pub fn part(file: &Bytes) -> Result<Part> {
    let (mut at, mut end, mut parsed_bytes) = (0, None, 0);
    while at < end.unwrap_or(usize::MAX).min(file.len()) {
        let (id, id_len, size, head_len) = match element(&file[at..]) {
            // A recorder hands out its stream in pieces, which may end anywhere.
            Err(error) if error == cut_short() && end == Some(usize::MAX) => break,
            element => element?,
        };
        at += head_len;
        match id {
            SEGMENT if end.is_some() => return Err(joined()),
            SEGMENT => end = Some(size.map_or(usize::MAX, |size| at + size)),
            CLUSTER => {}
            _ => {
                let size = size.ok_or_else(|| damaged("an element has no size"))?;
                (at, parsed_bytes) =
                    (at + size, parsed_bytes + if id_len == OUTER_ID_BYTES { GROWTH * size } else { 0 });
            }
        }
    }
    if file[at..].starts_with(&file[..OUTER_ID_BYTES]) {
        return Err(joined());
    }
    Ok(Part { parsed_bytes, ..Part::new(Format::Matroska, file.slice(..at)) })
}

fn joined() -> Error {
    damaged("it is several files, joined")
}

/// Its id, the id's length, its size if that is known, and its header's length. Only a cluster may be cut short.
fn element(bytes: &[u8]) -> Result<(usize, usize, Option<usize>, usize)> {
    let (id, id_len) = number(bytes, 0)?;
    let (size, size_len) = number(bytes, id_len)?;
    let all_ones = (1 << (7 * size_len)) - 1;
    let size = Some(size & all_ones).filter(|&size| size != all_ones && id != CLUSTER);
    span(bytes, id_len + size_len, size.unwrap_or(0)).map(|_| (id, id_len, size, id_len + size_len))
}

/// One whose leading zeros give its length, and that length.
fn number(file: &[u8], at: usize) -> Result<(usize, usize)> {
    match span(file, at, 1)?[0].leading_zeros() as usize + 1 {
        9 => Err(damaged("no element is where one should be")),
        len => Ok((big_endian(file, at, len)?, len)),
    }
}
