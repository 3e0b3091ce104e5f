//! A picture's file: what its header promises, and its pixels.

mod chunks;
mod classes;
mod fax;
mod general;
mod jpeg;
mod preprocessor;
mod raster;
mod resize;
mod tiff;

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use image::ImageFormat;
use image::metadata::Orientation;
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

impl Picture {
    /// The most heap that [`Self::open`] takes.
    pub fn opening_bytes(file: &[u8]) -> usize {
        DECODER_BYTES
            + match format_of(file) {
                Ok(ImageFormat::Jpeg) => jpeg::metadata_bytes(file),
                Ok(ImageFormat::Tiff) => tiff::directory_bytes(file).unwrap_or(0),
                Ok(ImageFormat::Gif | ImageFormat::Pnm) => 3 * file.len(),
                _ => 0,
            }
    }

    /// Tells the format by the content, and reads only the header.
    pub fn open(file: Bytes) -> Result<Self> {
        let format = format_of(&file)?;
        let header = guarded(format, || match format {
            ImageFormat::Jpeg => jpeg::header(&file),
            ImageFormat::Tiff => tiff::header(&file),
            _ => general::header(&file, format),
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
            format => general::decode(&self.file, format, self.header),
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
    let message = format!(
        "the file is {what}; send a picture as JPEG, PNG, WebP, GIF, BMP, TIFF or PNM, with curl by `--data-binary @FILE`"
    );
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
