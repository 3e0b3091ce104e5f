//! Ogg: numbered pages with checksums, in one or more links of a chain.

use bytes::Bytes;
use millrace_ir::Result;
use symphonia::core::checksum::Crc32;
use symphonia::core::io::Monitor;

use super::{Format, Part, add, little_endian, span};
use crate::fault::{cut_short, damaged};

const HEADER_BYTES: usize = 27;
const IS_FIRST: u8 = 2;
const IS_LAST: u8 = 4;
const MAX_STREAMS: usize = 64;
/// How many times its size a list of short comments takes once it is parsed.
const COMMENT_GROWTH: usize = 24;

/// A recorder may leave the last page unmarked, so a file that ends with a whole page counts as whole.
pub fn parts(file: &Bytes) -> Result<Vec<Part>> {
    let (mut parts, mut start, mut at, mut flags, mut parsed_bytes) = (Vec::new(), 0, 0, IS_FIRST, 0);
    // The serial number of each stream in this link, and the number of its last page.
    let mut streams: Vec<(usize, usize)> = Vec::new();
    let link = |start, end, parsed_bytes| Part { parsed_bytes, ..Part::new(Format::Ogg, file.slice(start..end)) };
    while file[at..].starts_with(b"OggS") {
        let page = page(&file[at..])?;
        if page[5] & IS_FIRST != 0 && flags & IS_FIRST == 0 {
            add(&mut parts, link(start, at, parsed_bytes))?;
            (start, parsed_bytes, streams) = (at, 0, Vec::new());
        }
        let (position, serial, number) =
            (little_endian(page, 6, 8)?, little_endian(page, 14, 4)?, little_endian(page, 18, 4)?);
        match streams.iter().position(|stream| stream.0 == serial) {
            Some(index) if streams[index].1 + 1 == number => streams[index].1 = number,
            None if page[5] & IS_FIRST != 0 && streams.len() < MAX_STREAMS => streams.push((serial, number)),
            _ => return Err(damaged("a page is missing or out of place")),
        }
        // Headers have the position 0, and a page that ends no packet has -1.
        parsed_bytes += if position == 0 || position == usize::MAX { COMMENT_GROWTH * page.len() } else { 0 };
        (at, flags) = (at + page.len(), page[5]);
    }
    // Tags may follow the last page.
    if file[at..].windows(4).any(|mark| mark == b"OggS") {
        return Err(damaged("no page is where one should be"));
    }
    if at < file.len() && flags & IS_LAST == 0 {
        return Err(cut_short());
    }
    add(&mut parts, link(start, at, parsed_bytes))?;
    Ok(parts)
}

fn page(bytes: &[u8]) -> Result<&[u8]> {
    let lengths = span(bytes, HEADER_BYTES, little_endian(bytes, HEADER_BYTES - 1, 1)?)?;
    let page = span(bytes, 0, HEADER_BYTES + lengths.len() + lengths.iter().copied().map(usize::from).sum::<usize>())?;
    let mut checksum = Crc32::new(0);
    [&page[..22], &[0; 4], &page[26..]].iter().for_each(|bytes| checksum.process_buf_bytes(bytes));
    if checksum.crc().to_le_bytes() == page[22..26] { Ok(page) } else { Err(damaged("a page's checksum is wrong")) }
}
