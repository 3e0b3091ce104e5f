//! MP3 and raw AAC (ADTS), which are runs of frames with tags between them.

use bytes::Bytes;
use millrace_ir::Result;

use super::{Format, Part, add, big_endian, id3_len, span};
use crate::fault::{check_length, damaged};

/// A capture of a broadcast may start within a frame, and none is longer.
const MAX_LEAD_BYTES: usize = 2048;
/// So many frames in a row do not happen by chance.
const SURE_RUN: usize = 4;
const MPEG1_KILOBITS: [usize; 14] = [32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320];
const MPEG2_KILOBITS: [usize; 14] = [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160];

#[derive(Clone, Copy)]
struct Frame {
    len: usize,
    /// The format, and the header's bits for the rate and the channels. A decoder takes only frames that agree in them.
    kind: (Format, u32),
    seconds: f64,
    /// Where a Xing tag would be.
    tag_at: usize,
}

impl Frame {
    fn at(bytes: &[u8]) -> Option<Self> {
        let header = u32::from_be_bytes(*bytes.first_chunk()?);
        let bits = |shift: u32, count: u32| (header >> shift) as usize & ((1 << count) - 1);
        if header & 0xfff6_0000 == 0xfff0_0000 {
            let len = big_endian(bytes, 3, 3).ok()? >> 5 & 0x1fff;
            return (len > 7).then_some(Self { len, kind: (Format::Adts, header & 0xfdc0), seconds: 0.0, tag_at: len });
        }
        let (version, is_mono) = (bits(19, 2), bits(6, 2) == 3);
        if header & 0xffe6_0000 != 0xffe2_0000 || version == 1 {
            return None;
        }
        let rate = [44_100, 48_000, 32_000].get(bits(10, 2))? / [4, 0, 2, 1][version];
        let (kilobits, samples, side_bytes) =
            if version == 3 { (MPEG1_KILOBITS, 1152, [32, 17]) } else { (MPEG2_KILOBITS, 576, [17, 9]) };
        Some(Self {
            len: samples * 125 * kilobits.get(bits(12, 4).checked_sub(1)?)? / rate + bits(9, 1),
            kind: (Format::Mp3, header & 0x18_0c00 | u32::from(is_mono)),
            seconds: samples as f64 / rate as f64,
            tag_at: 4 + side_bytes[usize::from(is_mono)],
        })
    }

    /// For a frame that is a tag and not sound: how many frames it says follow, or 0 if that is not known.
    fn stated_count(self, bytes: &[u8]) -> Option<usize> {
        match bytes.get(self.tag_at..self.len)? {
            tag @ ([b'X', b'i', b'n', b'g', ..] | [b'I', b'n', b'f', b'o', ..]) => {
                Some((big_endian(tag, 4, 4).ok()? & 1) * big_endian(tag, 8, 4).ok()?)
            }
            _ => bytes[..self.len].get(36..)?.starts_with(b"VBRI").then_some(0),
        }
    }
}

/// Where the first frame is, if this is such a file.
pub fn start(file: &[u8]) -> Option<usize> {
    let padding = zeros(file);
    let is_short_run = |at: usize| run(&file[at..]).1 >= file.len() - at;
    (padding..file.len().min(padding + MAX_LEAD_BYTES))
        .find(|&at| run(&file[at..]).0 == SURE_RUN || at == padding && is_short_run(at))
}

pub fn parts(file: &Bytes) -> Result<Vec<Part>> {
    let (mut parts, mut at) = (Vec::new(), 0);
    while at < file.len() {
        let rest = &file[at..];
        at += if let Some(first) = Frame::at(rest).filter(|first| first.len <= rest.len()) {
            let (start, end) = stream(rest, first)?;
            if start < end {
                add(&mut parts, Part::new(first.kind.0, file.slice(at + start..at + end)))?;
            }
            end
        } else if let Some(len) = id3_len(rest) {
            // Its padding is not always counted.
            span(rest, 0, len)?.len() + zeros(&rest[len..])
        } else if rest.starts_with(b"TAG") && rest.len() >= 128 && !rest.starts_with(b"TAG+") {
            128
        } else if (0..rest.len()).all(|at| run(&rest[at..]).0 < SURE_RUN) {
            // Another kind of tag, padding, or the frame within which a capture was stopped.
            rest.len()
        } else {
            return Err(damaged(format_args!("no frame is where one should be, {} bytes from its end", rest.len())));
        };
    }
    Ok(parts)
}

/// The bounds of the frames that belong with the first.
fn stream(bytes: &[u8], first: Frame) -> Result<(usize, usize)> {
    let tag = first.stated_count(bytes);
    let stated = tag.filter(|&count| count > 0);
    check_length(stated.unwrap_or(0) as f64 * first.seconds)?;
    let (mut end, mut count) = (first.len, 0);
    // Symphonia would drop all that follows the stated count, as a second file does.
    while Some(count) != stated
        && let Some(frame) = Frame::at(&bytes[end..])
        && frame.kind == first.kind
        && frame.len <= bytes.len() - end
        && frame.stated_count(&bytes[end..]).is_none()
    {
        (end, count) = (end + frame.len, count + 1);
    }
    // Some writers count the tag's own frame.
    if stated.is_some_and(|stated| count + 1 < stated) {
        return Err(damaged("it has fewer frames than it states"));
    }
    Ok((if tag == Some(0) { first.len } else { 0 }, end))
}

/// How many like frames follow each other, up to [`SURE_RUN`], and their length.
fn run(bytes: &[u8]) -> (usize, usize) {
    let (kind, mut count, mut len) = (Frame::at(bytes).map(|first| first.kind), 0, 0);
    while count < SURE_RUN
        && let Some(frame) = bytes.get(len..).and_then(Frame::at).filter(|frame| Some(frame.kind) == kind)
    {
        (count, len) = (count + 1, len + frame.len);
    }
    (count, len)
}

fn zeros(bytes: &[u8]) -> usize {
    bytes.iter().take_while(|&&byte| byte == 0).count()
}
