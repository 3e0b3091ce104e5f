//! A picture's file: what its header promises, and its pixels.

mod chunks;
mod classes;
mod fax;
mod jpeg;
mod preprocessor;
mod raster;
mod resize;
mod tiff;

use std::fmt::Display;
use std::io::Cursor;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use image::metadata::Orientation;
use image::{ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};
use millrace_ir::{Error, ErrorKind, Result};

pub use preprocessor::{PREPROCESSOR_FILES, Preprocessor};
pub use raster::PixelFormat;
use raster::Raster;

const MAX_PIXELS: usize = 100_000_000;
/// For a decoder's tables and windows, whatever the picture's size.
const DECODER_BYTES: usize = 1 << 20;

/// Files that people take for pictures, or send by mistake, by the bytes at an offset.
const OTHER_FILES: [(usize, &[u8], &str); 19] = [
    (4, b"ftyphei", "a HEIC picture"),
    (4, b"ftypmif1", "a HEIC picture"),
    (4, b"ftypavi", "an AVIF picture"),
    (4, b"ftyp", "an MP4 video or sound"),
    (4, b"jP  ", "a JPEG 2000 picture"),
    (0, b"\xff\x4f\xff\x51", "a JPEG 2000 picture"),
    (4, b"JXL ", "a JPEG XL picture"),
    (0, b"\xff\x0a", "a JPEG XL picture"),
    (0, b"8BPS", "a Photoshop document"),
    (0, b"%PDF", "a PDF document"),
    (0, b"<svg", "an SVG drawing"),
    (0, b"<", "SVG, XML or HTML text"),
    (0, b"PK\x03\x04", "a ZIP archive"),
    (0, b"/9j/", "the base64 text of a JPEG picture"),
    (0, b"iVBORw0K", "the base64 text of a PNG picture"),
    (8, b"WAVE", "a WAV sound"),
    (0, b"ID3", "an MP3 sound"),
    (0, b"fLaC", "a FLAC sound"),
    (0, b"OggS", "an Ogg sound"),
];

/// A file whose header has been read, and whose size is within the limit.
#[derive(Clone)]
pub struct Picture {
    file: Bytes,
    format: ImageFormat,
    header: Header,
}

#[derive(Clone, Copy)]
struct Header {
    /// Height and width as stored, before any turn.
    size: [usize; 2],
    orientation: Orientation,
    /// The most heap that decoding takes, with its result.
    decoding_bytes: usize,
}

/// Why a file gives no pixels.
enum Fault {
    Damaged(String),
    Unsupported(String),
    TooLarge([usize; 2]),
}

impl Fault {
    fn damaged(why: impl Display) -> Self {
        Self::Damaged(why.to_string())
    }
}

impl From<ImageError> for Fault {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::Unsupported(why) => Self::Unsupported(why.to_string()),
            ImageError::Limits(_) => Self::damaged("it holds more than its header says"),
            error => Self::damaged(error),
        }
    }
}

impl Picture {
    /// Tells the format by the content, and reads only the header.
    pub fn open(file: Bytes) -> Result<Self> {
        let format = format_of(&file)?;
        let header = guarded(format, || match format {
            ImageFormat::Jpeg => jpeg::header(&file),
            ImageFormat::Tiff => tiff::header(&file),
            _ => header(&file, format),
        })?;
        Ok(Self { file, format, header })
    }

    /// The most heap that [`Self::samples`] takes.
    pub fn working_bytes(&self) -> usize {
        self.decoding_bytes().max(2 * self.raster_bytes() + DECODER_BYTES)
    }

    /// The height and width of [`Self::samples`].
    pub fn stored_size(&self) -> [usize; 2] {
        raster::turned(self.header.size, self.stored_orientation())
    }

    /// Rows of pixels, as Pillow opens the file: turned by a TIFF's own tag, but not by EXIF.
    pub fn samples(&self, format: PixelFormat) -> Result<Vec<u8>> {
        Ok(self.decode()?.into_samples(self.stored_orientation(), format))
    }

    fn stored_orientation(&self) -> Orientation {
        if self.format == ImageFormat::Tiff { self.header.orientation } else { Orientation::NoTransforms }
    }

    fn upright_size(&self) -> [usize; 2] {
        raster::turned(self.header.size, self.header.orientation)
    }

    fn decoding_bytes(&self) -> usize {
        self.header.decoding_bytes + DECODER_BYTES
    }

    fn raster_bytes(&self) -> usize {
        3 * self.header.size[0] * self.header.size[1]
    }

    fn decode(&self) -> Result<Raster> {
        guarded(self.format, || match self.format {
            ImageFormat::Jpeg => jpeg::decode(&self.file),
            ImageFormat::Tiff => tiff::decode(&self.file),
            format => decode(&self.file, format, self.header.size),
        })
    }
}

fn format_of(file: &[u8]) -> Result<ImageFormat> {
    use ImageFormat::{Bmp, Gif, Jpeg, Png, Pnm, Tiff, WebP};
    let what = match image::guess_format(file) {
        Ok(format @ (Jpeg | Png | WebP | Gif | Bmp | Tiff | Pnm)) => return Ok(format),
        _ if file.starts_with(b"II+\0") || file.starts_with(b"MM\0+") => return Ok(Tiff),
        _ if file.is_empty() => "empty",
        _ => OTHER_FILES
            .iter()
            .find(|(at, mark, _)| file.get(*at..).is_some_and(|rest| rest.starts_with(mark)))
            .map_or("of an unknown format", |other| other.2),
    };
    let message = format!("the file is {what}; send a picture as JPEG, PNG, WebP, GIF, BMP, TIFF or PNM");
    Err(Error::new(ErrorKind::InvalidRequest, message))
}

/// Runs a decoder, which may panic on a file that its authors did not foresee.
fn guarded<T>(format: ImageFormat, work: impl FnOnce() -> Result<T, Fault>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Fault::damaged("its decoder failed")));
    outcome.map_err(|fault| {
        let name = format!("{format:?}").to_uppercase().replace("WEBP", "WebP");
        let (state, why) = match fault {
            Fault::Damaged(why) => ("is damaged or cut short", why),
            Fault::Unsupported(why) => ("is of a kind that is not supported", why),
            Fault::TooLarge([height, width]) => {
                let limit = MAX_PIXELS / 1_000_000;
                return Error::too_large(format!(
                    "the picture has {width} x {height} pixels, and the limit is {limit} million"
                ));
            }
        };
        Error::new(ErrorKind::InvalidRequest, format!("the {name} picture {state}: {:.200}", why.trim()))
    })
}

fn pixel_count(size: [usize; 2]) -> Result<usize, Fault> {
    match size[0].saturating_mul(size[1]) {
        0 => Err(Fault::damaged("it has no pixels")),
        count @ ..=MAX_PIXELS => Ok(count),
        _ => Err(Fault::TooLarge(size)),
    }
}

/// The decoder may take `spare_bytes` for itself.
fn decoder(file: &[u8], format: ImageFormat, spare_bytes: usize) -> Result<impl ImageDecoder, Fault> {
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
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

fn header(file: &[u8], format: ImageFormat) -> Result<Header, Fault> {
    let (size, orientation) = match format {
        ImageFormat::Png => chunks::png(file)?,
        ImageFormat::WebP => chunks::webp(file)?,
        ImageFormat::Bmp => (chunks::bmp(file)?, Orientation::NoTransforms),
        _ => {
            let (width, height) = decoder(file, format, 0)?.dimensions();
            ([height as usize, width as usize], Orientation::NoTransforms)
        }
    };
    let pixels = pixel_count(size)?;
    let spare = spare_bytes(file, format, size);
    let result = decoder(file, format, spare)?.total_bytes() as usize;
    let besides = match format {
        // Rows that wait to be unfiltered, in a buffer that grows by doubling.
        ImageFormat::Png => 6 * (result / size[0]),
        // A frame and an animation's canvas, both in whole blocks; and the coded data.
        ImageFormat::WebP => 10 * (size[0] + 16) * (size[1] + 16) + 3 * file.len(),
        ImageFormat::Pnm => pixels + file.len(),
        _ => 4 * size[1],
    };
    Ok(Header { size, orientation, decoding_bytes: result + spare + besides })
}

fn decode(file: &[u8], format: ImageFormat, size: [usize; 2]) -> Result<Raster, Fault> {
    let decoder = decoder(file, format, spare_bytes(file, format, size))?;
    if decoder.dimensions() != (size[1] as u32, size[0] as u32) {
        return Err(Fault::damaged("its headers disagree on its size"));
    }
    let color = decoder.color_type();
    let mut samples = vec![0; decoder.total_bytes() as usize];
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

/// EXIF's orientation, or else XMP's, as in Pillow.
fn orientation(exif: Option<&[u8]>, xmp: Option<&[u8]>) -> Orientation {
    let of_exif = |exif: &[u8]| Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif));
    let of_xmp = |xmp: &[u8]| {
        const NAME: &[u8] = b"tiff:Orientation";
        let value = &xmp[xmp.windows(NAME.len()).position(|name| name == NAME)? + NAME.len()..];
        let digit = value.strip_prefix(b"=\"").or(value.strip_prefix(b">"))?.first()?;
        Orientation::from_exif(digit.wrapping_sub(b'0'))
    };
    exif.and_then(of_exif).or_else(|| xmp.and_then(of_xmp)).unwrap_or(Orientation::NoTransforms)
}
