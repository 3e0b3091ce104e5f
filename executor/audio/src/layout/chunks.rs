//! WAV and AIFF, which are lists of chunks. Only the format and the samples are kept.

use bytes::Bytes;
use millrace_ir::Result;

use super::{Format, Part, big_endian, little_endian, span};
use crate::fault::{check_length, cut_short, damaged, unsupported};

const MAX_FORMAT_BYTES: usize = 1 << 10;
/// Symphonia knows no more places for them.
const MAX_CHANNELS: usize = 26;
/// Of a WAV file that has only its format before its samples.
const PLAIN_HEADER_BYTES: usize = 44;

type Number = fn(&[u8], usize, usize) -> Result<usize>;

pub fn wav(file: &Bytes) -> Result<Part> {
    let format = format_chunk(file, b"fmt ", little_endian)?;
    if little_endian(format, 10, 2)? > MAX_CHANNELS {
        return Err(unsupported(format_args!("a WAV file of more than {MAX_CHANNELS} channels")));
    }
    let (start, stated) = find(file, b"data", little_endian)?;
    let rest = file.len() - start;
    let len = match stated {
        _ if file.starts_with(b"RF64") => little_endian(file, find(file, b"ds64", little_endian)?.0 + 8, 8)?,
        // What ffmpeg, sox and recorders write to a pipe, where they cannot go back to put the size in.
        0x7fff_0000..=0x8000_0000 | 0xffff_0000.. if stated > rest => 0,
        _ => stated,
    };
    // A file with no samples may still have tags after them.
    let is_unknown = len == 0 && (stated != 0 || little_endian(file, 4, 4)? + 8 != file.len());
    // Some writers count the header too, or give the size of the whole file.
    if len > rest + PLAIN_HEADER_BYTES && len != file.len() && len != file.len() - 8 {
        check_length(len as f64 / little_endian(format, 16, 4)?.max(1) as f64)?;
        return Err(cut_short());
    }
    let len = if is_unknown { rest } else { len.min(rest) };
    let head = [b"RIFF\xff\xff\xff\xffWAVE", format, b"data", &size(len)?.to_le_bytes()].concat();
    Ok(Part { head, ..Part::new(Format::Wav, file.slice(start..start + len)) })
}

pub fn aiff(file: &Bytes) -> Result<Part> {
    let format = format_chunk(file, b"COMM", big_endian)?;
    let (start, stated) = find(file, b"SSND", big_endian)?;
    // In a pipe, ffmpeg leaves the size 0. A true size is at least 8.
    let len = if stated == 0 { file.len() - start } else { stated };
    let body = file.slice_ref(span(file, start, len)?);
    let [whole, own] = [4 + format.len() + 8 + len, len].map(|len| size(len).map(u32::to_be_bytes));
    let head = [b"FORM", &whole?, &file[8..12], format, b"SSND", &own?].concat();
    Ok(Part { head, ..Part::new(Format::Aiff, body) })
}

/// Symphonia reads only sizes of 32 bits, and takes the largest to mean that the size is unknown.
fn size(len: usize) -> Result<u32> {
    u32::try_from(len).ok().filter(|&len| len < u32::MAX).ok_or_else(|| unsupported("4 GiB of uncompressed sound"))
}

/// With its name, size and padding.
fn format_chunk<'a>(file: &'a [u8], name: &[u8; 4], number: Number) -> Result<&'a [u8]> {
    let (start, len) = find(file, name, number)?;
    if len > MAX_FORMAT_BYTES {
        return Err(damaged("its format chunk is too long"));
    }
    span(file, start - 8, 8 + len.next_multiple_of(2))
}

/// Where a chunk's content starts, and the length that it states.
fn find(file: &[u8], name: &[u8; 4], number: Number) -> Result<(usize, usize)> {
    let mut at = 12;
    loop {
        let len = number(file, at + 4, 4)?;
        if file[at..].starts_with(name) {
            return Ok((at + 8, len));
        }
        at += 8 + len.next_multiple_of(2);
    }
}
