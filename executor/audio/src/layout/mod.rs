//! Tells a file's format, and checks its framing. Symphonia reads as a player does: it passes over damage, and ends
//! quietly where a file was cut. That would be a transcript with a part missing. It also stops at the first of several
//! joined streams, and refuses the sizes that are written to a pipe.

mod chunks;
mod flac;
mod frames;
mod matroska;
pub mod mp4;
mod ogg;

use bytes::Bytes;
use millrace_ir::Result;

use crate::fault::{CONVERSION, cut_short, refused, unsupported};

/// Each part sets up a decoder of its own.
const MAX_PARTS: usize = 1024;
/// Symphonia sets 4 MiB aside on a header's word, beside its own buffers.
const TRUSTED_BYTES: usize = 5 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Adts,
    Aiff,
    Flac,
    Matroska,
    Mp3,
    Mp4,
    Ogg,
    Wav,
}

/// One stream. A file has several if it is chained, or was made by joining files.
pub struct Part {
    pub format: Format,
    /// Takes the place of the file's own header, if that has tags or sizes that are not known.
    pub head: Vec<u8>,
    pub body: Bytes,
    /// What its tables and tags may take once they are parsed.
    pub parsed_bytes: usize,
}

impl Part {
    fn new(format: Format, body: Bytes) -> Self {
        Self { format, head: Vec::new(), body, parsed_bytes: 0 }
    }

    pub fn opening_bytes(&self) -> usize {
        // In these, one packet may be as large as the file.
        let packet = if matches!(self.format, Format::Matroska | Format::Mp4) { self.body.len() } else { 0 };
        TRUSTED_BYTES + self.parsed_bytes + packet
    }
}

pub fn parts(file: Bytes) -> Result<Vec<Part>> {
    if file.is_empty() {
        return Err(refused("the sound is empty"));
    }
    let mut file = file;
    while let Some(len) = id3_len(&file) {
        file = file.slice(span(&file, 0, len)?.len()..);
    }
    let has = |at: usize, mark: &[u8]| file.get(at..).is_some_and(|rest| rest.starts_with(mark));
    let one = |part: Result<Part>| part.map(|part| vec![part]);
    if (has(0, b"RIFF") || has(0, b"RF64")) && has(8, b"WAVE") {
        one(chunks::wav(&file))
    } else if has(0, b"FORM") && (has(8, b"AIFF") || has(8, b"AIFC")) {
        one(chunks::aiff(&file))
    } else if has(0, b"fLaC") {
        one(flac::part(&file))
    } else if has(0, b"OggS") {
        ogg::parts(&file)
    } else if has(4, b"ftyp") {
        one(mp4::part(&file))
    } else if has(0, b"\x1a\x45\xdf\xa3") {
        one(matroska::part(&file))
    } else if let Some(start) = frames::start(&file) {
        frames::parts(&file.slice(start..))
    } else {
        Err(refused(format!(
            "the file is not a sound of a known format: WAV, MP3, FLAC, Ogg, M4A, MP4, WebM, AAC or AIFF; \
             convert another with {CONVERSION}"
        )))
    }
}

fn add(parts: &mut Vec<Part>, part: Part) -> Result<()> {
    parts.push(part);
    if parts.len() > MAX_PARTS { Err(unsupported(format_args!("a chain of over {MAX_PARTS} streams"))) } else { Ok(()) }
}

/// Of an ID3v2 tag at the start.
fn id3_len(bytes: &[u8]) -> Option<usize> {
    let &[b'I', b'D', b'3', _, _, flags, ref size @ ..] = bytes.get(..10)? else { return None };
    let footer = if flags & 0x10 == 0 { 0 } else { 10 };
    Some(10 + footer + size.iter().fold(0, |size, &byte| size << 7 | usize::from(byte & 0x7f)))
}

fn span(bytes: &[u8], at: usize, len: usize) -> Result<&[u8]> {
    bytes.get(at..).and_then(|rest| rest.get(..len)).ok_or_else(cut_short)
}

fn big_endian(bytes: &[u8], at: usize, len: usize) -> Result<usize> {
    Ok(span(bytes, at, len)?.iter().fold(0, |number, &byte| number << 8 | usize::from(byte)))
}

fn little_endian(bytes: &[u8], at: usize, len: usize) -> Result<usize> {
    Ok(span(bytes, at, len)?.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte)))
}
