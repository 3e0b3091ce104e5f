//! MP4 and M4A: a tree of boxes.

use bytes::Bytes;
use millrace_ir::Result;

use super::{Format, Part, big_endian};
use crate::fault::{cut_short, damaged};

/// How many times their size the tables take once they are parsed.
const GROWTH: usize = 12;

/// The stretch of a track that is played, in seconds. It leaves out the encoder's delay, and what was trimmed off.
#[derive(Clone, Copy)]
pub struct Edit {
    pub start: f64,
    pub length: Option<f64>,
}

pub fn part(file: &Bytes) -> Result<Part> {
    let (mut parsed_bytes, mut has_index, mut end) = (0, false, 0);
    for (name, content) in boxes(file) {
        end = content.as_ptr_range().end.addr() - file.as_ptr().addr();
        parsed_bytes += if matches!(name, b"mdat" | b"free" | b"skip") { 0 } else { GROWTH * content.len() };
        has_index |= name == b"moov";
    }
    // Anything else that is left over is a tag or padding.
    if matches!(file.get(end + 4..end + 8), Some(b"mdat" | b"moof" | b"moov")) {
        return Err(cut_short());
    }
    if !has_index {
        return Err(damaged("it has no index (moov), as when a recording is not finished"));
    }
    Ok(Part { parsed_bytes, ..Part::new(Format::Mp4, file.slice(..end)) })
}

/// Symphonia reads edit lists, but does not apply them. A track with several cuts is read whole.
pub fn edit(file: &[u8], track_id: u32) -> Result<Option<Edit>> {
    let movie = find(file, &[b"moov"]).ok_or_else(cut_short)?;
    // In each of these headers, two times and then the wanted number follow the version, which sets the times' width.
    let number = |parent: &[u8], path: &[&[u8; 4]]| {
        let header = find(parent, path).ok_or_else(cut_short)?;
        big_endian(header, if header.first() == Some(&1) { 20 } else { 12 }, 4)
    };
    let is_wanted = |(name, track): &(&[u8], &[u8])| *name == b"trak" && number(track, &[b"tkhd"]) == Ok(track_id as _);
    let Some((_, track)) = boxes(movie).find(is_wanted) else { return Ok(None) };
    let Some(list) = find(track, &[b"edts", b"elst"]) else { return Ok(None) };
    let width = if list.first() == Some(&1) { 8 } else { 4 };
    // An edit that starts at -1 is a pause.
    let entries = list.get(8..).unwrap_or_default().chunks_exact(2 * width + 4);
    let mut played = entries.filter(|entry| entry[width] & 0x80 == 0);
    let (Some(entry), None) = (played.next(), played.next()) else { return Ok(None) };
    let start = big_endian(entry, width, width)? as f64 / number(track, &[b"mdia", b"mdhd"])?.max(1) as f64;
    let length = big_endian(entry, 0, width)? as f64 / number(movie, &[b"mvhd"])?.max(1) as f64;
    // The length does not count fragments that follow.
    let is_whole = length > 0.0 && find(movie, &[b"mvex"]).is_none();
    Ok(Some(Edit { start, length: is_whole.then_some(length) }))
}

fn find<'a>(parent: &'a [u8], path: &[&[u8; 4]]) -> Option<&'a [u8]> {
    path.iter().try_fold(parent, |parent, &name| Some(boxes(parent).find(|found| found.0 == name)?.1))
}

/// The name and content of each, up to the first that is not whole.
fn boxes(mut rest: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        let (start, len) = match big_endian(rest, 0, 4).ok()? {
            0 => (8, rest.len()),
            1 => (16, big_endian(rest, 8, 8).ok()?),
            len => (8, len),
        };
        let found = (rest.get(4..8)?, rest.get(start..len)?);
        rest = &rest[len..];
        Some(found)
    })
}
