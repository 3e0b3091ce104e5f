//! PNG, WebP, GIF, BMP and PNM, through `image`. Of an animation, the first frame.

use std::cell::Cell;
use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom};

use image::metadata::Orientation;
use image::{ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};
use millrace_ir::Error;
use millrace_ir::heap::{self, Budget};

use super::{DECODER_BYTES, Fault, Header, Raster, chunks, pixel_count};

/// For a lossless WebP's code tables. A lossy one may claim as much for a partition, before that is read.
const WEBP_BYTES: usize = 1 << 24;
const OVERDRAWN: &str = "it holds more than its header says";

impl From<ImageError> for Fault {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::Unsupported(why) => Self::Unsupported(why.to_string()),
            ImageError::Limits(_) => Self::damaged(OVERDRAWN),
            error => Self::damaged(error),
        }
    }
}

/// The bytes that a decoder may still take.
struct Allowance(Cell<usize>);

impl Budget for Allowance {
    fn take(&self, bytes: usize) -> Result<(), Error> {
        self.0.set(self.0.get().checked_sub(bytes).ok_or_else(|| Error::too_large(OVERDRAWN))?);
        Ok(())
    }
}

/// Checks the heap at each read, as `image`'s limits do not count code tables or lists of texts.
struct Metered<'a>(Cursor<&'a [u8]>);

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        heap::reserve(0);
        self.0.read(buffer)
    }
}

impl Seek for Metered<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

/// The decoder may take `spare_bytes` for itself.
fn decoder(file: &[u8], format: ImageFormat, spare_bytes: usize) -> Result<impl ImageDecoder, Fault> {
    // What one read can make the decoder allocate must fit in `DECODER_BYTES`. A byte of WebP can make a KiB.
    let read_len = if format == ImageFormat::WebP { 1 << 8 } else { 1 << 14 };
    let mut reader = ImageReader::with_format(BufReader::with_capacity(read_len, Metered(Cursor::new(file))), format);
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(spare_bytes as u64);
    reader.limits(limits);
    Ok(reader.into_decoder()?)
}

/// Enough for a PNG's row and metadata, and for a GIF's frame, but not for a compressed bomb.
fn spare_bytes(file: &[u8], format: ImageFormat, [height, width]: [usize; 2]) -> usize {
    match format {
        ImageFormat::Png => 8 * width + 3 * file.len() + DECODER_BYTES,
        ImageFormat::Gif => 4 * width * height,
        _ => 0,
    }
}

pub fn header(file: &[u8], format: ImageFormat) -> Result<Header, Fault> {
    const PNG_DEPTH_AT: usize = 24;
    let ((size, orientation), pixel_bytes) = match format {
        ImageFormat::Png => (chunks::png(file)?, if file.get(PNG_DEPTH_AT) == Some(&16) { 8 } else { 4 }),
        ImageFormat::WebP => (chunks::webp(file)?, 4),
        _ => {
            let decoder = decoder(file, format, 0)?;
            let (width, height) = decoder.dimensions();
            let size = [height as usize, width as usize];
            ((size, Orientation::NoTransforms), decoder.color_type().bytes_per_pixel().into())
        }
    };
    let pixels = pixel_count(size)?;
    let besides = match format {
        // Rows that wait to be unfiltered, in a buffer that grows by doubling.
        ImageFormat::Png => 8 * pixel_bytes * size[1],
        // A frame and an animation's canvas, both in whole blocks; and the coded data.
        ImageFormat::WebP => 10 * (size[0] + 16) * (size[1] + 16) + 3 * file.len() + WEBP_BYTES,
        ImageFormat::Bmp => 4 * size[1],
        // Indices or bits, and metadata.
        _ => pixels + 3 * file.len(),
    };
    Ok(Header { size, orientation, decoding_bytes: pixels * pixel_bytes + spare_bytes(file, format, size) + besides })
}

pub fn decode(file: &[u8], format: ImageFormat, header: Header) -> Result<Raster, Fault> {
    let allowance = Allowance(Cell::new(header.decoding_bytes + DECODER_BYTES / 2));
    heap::within(&allowance, || read(file, format, header.size)).map_err(|error| Fault::Damaged(error.message))?
}

fn read(file: &[u8], format: ImageFormat, size: [usize; 2]) -> Result<Raster, Fault> {
    let decoder = decoder(file, format, spare_bytes(file, format, size))?;
    if decoder.dimensions() != (size[1] as u32, size[0] as u32) {
        return Err(Fault::damaged("its headers disagree on its size"));
    }
    let color = decoder.color_type();
    let mut samples = heap::filled(0, decoder.total_bytes() as usize);
    decoder.read_image(&mut samples)?;
    let mut raster = Raster { size, channels: color.bytes_per_pixel().into(), samples };
    // Alpha is dropped, and 16 bits give their high byte.
    const HIGH: usize = cfg!(target_endian = "little") as usize;
    match (color.has_color(), color.bytes_per_pixel()) {
        (false, 1) | (true, 3) => {}
        (false, 2) if color.has_alpha() => raster.map(|[grey, _]| [grey]),
        (false, 2) => raster.map(|pixel: [u8; 2]| [pixel[HIGH]]),
        (false, 4) => raster.map(|pixel: [u8; 4]| [pixel[HIGH]]),
        (true, 4) => raster.map(|[red, green, blue, _]| [red, green, blue]),
        (true, 6) => raster.map(|pixel: [u8; 6]| [pixel[HIGH], pixel[2 + HIGH], pixel[4 + HIGH]]),
        (true, 8) => raster.map(|pixel: [u8; 8]| [pixel[HIGH], pixel[2 + HIGH], pixel[4 + HIGH]]),
        _ => return Err(Fault::Unsupported(format!("its pixels are {color:?}"))),
    }
    Ok(raster)
}
