//! Reads what `image` does not tell of a PNG or WebP file, or tells only after it has allocated.

use image::metadata::Orientation;

use super::{Fault, orientation};

fn bytes<const N: usize>(file: &[u8], at: usize) -> Result<[u8; N], Fault> {
    file.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or_else(|| Fault::damaged("it ends within its header"))
}

/// The size, and the orientation, which some programs write after the pixels.
pub fn png(file: &[u8]) -> Result<([usize; 2], Orientation), Fault> {
    let number = |at| bytes(file, at).map(|bytes| u32::from_be_bytes(bytes) as usize);
    let (mut at, mut exif, mut xmp) = (8, None, None);
    while let Some(chunk) = number(at).ok().and_then(|len| file.get(at + 4..at + 8 + len)) {
        match chunk.split_at(4) {
            (b"eXIf", data) => exif = Some(data),
            (b"iTXt", data) if data.starts_with(b"XML:com.adobe.xmp\0") => xmp = Some(data),
            (b"IEND", _) => break,
            _ => {}
        }
        at += chunk.len() + 8;
    }
    Ok(([number(20)?, number(16)?], orientation(exif, xmp)))
}

/// The size and the orientation. The decoder would take a frame's own size on trust, and a file that ends early.
pub fn webp(file: &[u8]) -> Result<([usize; 2], Orientation), Fault> {
    let number = |data, at| bytes(data, at).map(|bytes| u32::from_le_bytes(bytes) as usize);
    let cut = || Fault::damaged("it is shorter than its header says");
    let file = file.get(..8 + number(file, 4)?).ok_or_else(cut)?;
    let (mut at, mut canvas, mut exif, mut xmp, mut follows_alpha) = (12, None, None, None, false);
    while let Ok(len) = number(file, at + 4) {
        let data = file.get(at + 8..at + 8 + len).ok_or_else(cut)?;
        let (mut size, mut step) = (None, len.next_multiple_of(2));
        // In an animation, the decoder takes whatever follows an alpha chunk for a frame.
        let name = if follows_alpha { b"VP8 " } else { &file[at..at + 4] };
        follows_alpha = name == b"ALPH";
        match name {
            b"VP8X" => size = Some([(number(data, 6)? >> 8) + 1, (number(data, 3)? >> 8) + 1]),
            b"VP8 " => size = Some([16, 0].map(|shift| number(data, 6).map_or(0, |both| both >> shift & 0x3fff))),
            b"VP8L" => size = Some([14, 0].map(|shift| number(data, 1).map_or(0, |both| (both >> shift & 0x3fff) + 1))),
            // A frame's chunks follow its 16 bytes.
            b"ANMF" => step = 16,
            b"EXIF" => exif = Some(data),
            b"XMP " => xmp = Some(data),
            _ => {}
        }
        if let Some(size) = size {
            let canvas = canvas.get_or_insert(size);
            if size[0] > canvas[0] || size[1] > canvas[1] {
                return Err(Fault::damaged("a frame is larger than the picture"));
            }
        }
        at += 8 + step;
    }
    Ok((canvas.ok_or_else(|| Fault::damaged("it has no frame"))?, orientation(exif, xmp)))
}
