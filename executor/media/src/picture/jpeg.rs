//! JPEG, through the decoder that `image` uses. Its wrapper would paint the rest of a truncated picture grey.

use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::{Fault, Header, Raster, orientation, pixel_count};

type Decoder<'a> = JpegDecoder<ZCursor<&'a [u8]>>;

impl From<DecodeErrors> for Fault {
    fn from(error: DecodeErrors) -> Self {
        match error {
            DecodeErrors::Unsupported(what) => Self::Unsupported(format!("{what:?}")),
            // Such as 12 bits, for which the decoder has no error of its own.
            error if error.to_string().contains("not supported") => Self::Unsupported(error.to_string()),
            error => Self::damaged(error),
        }
    }
}

/// Stray bytes between headers are common and harmless, so only the pixels are read strictly.
fn open(file: &[u8]) -> Result<(Decoder<'_>, [usize; 2]), Fault> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options.set_strict_mode(false));
    decoder.decode_headers()?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    pixel_count([height, width])?;
    Ok((decoder, [height, width]))
}

/// For the decoder's copies of the metadata, which may come in many tiny segments.
pub fn metadata_bytes(file: &[u8]) -> usize {
    8 * file.len()
}

/// What the decoder takes for pixels beside its result: some rows of blocks, and every coefficient if the picture comes
/// in several scans.
pub fn scratch_bytes([height, width]: [usize; 2], channels: usize, has_scans: bool) -> usize {
    let rows = 256 + if has_scans { height + 32 } else { 0 };
    rows * (width + 32) * channels * size_of::<i16>()
}

pub fn header(file: &[u8]) -> Result<Header, Fault> {
    let (decoder, size) = open(file)?;
    let channels = decoder.input_colorspace().map_or(4, |space| space.num_components());
    let scratch = scratch_bytes(size, channels, decoder.buffers_all_coefficients() != Some(false));
    Ok(Header {
        size,
        orientation: orientation(decoder.exif().map(Vec::as_slice), decoder.xmp().map(Vec::as_slice)),
        decoding_bytes: size[0] * size[1] * channels.min(3) + scratch + metadata_bytes(file),
    })
}

pub fn decode(file: &[u8]) -> Result<Raster, Fault> {
    let (decoder, size) = open(file)?;
    let is_grey = decoder.input_colorspace() == Some(ColorSpace::Luma);
    read(decoder, size, if is_grey { ColorSpace::Luma } else { ColorSpace::RGB })
}

/// A TIFF's strip or tile, of at most `most` in size. The TIFF says what the channels mean.
pub fn decode_part(file: &[u8], most: [usize; 2], is_ycbcr: bool) -> Result<Raster, Fault> {
    let (decoder, size) = open(file)?;
    if size[0] > most[0] || size[1] > most[1] {
        return Err(Fault::damaged("a strip is larger than its header says"));
    }
    let space = decoder.input_colorspace().filter(|_| !is_ycbcr).unwrap_or(ColorSpace::RGB);
    read(decoder, size, space)
}

fn read(mut decoder: Decoder, size: [usize; 2], space: ColorSpace) -> Result<Raster, Fault> {
    decoder.set_options(decoder.options().set_strict_mode(true).jpeg_set_out_colorspace(space));
    let channels = space.num_components();
    let mut samples = vec![0; size[0] * size[1] * channels];
    decoder.decode_into(&mut samples)?;
    Ok(Raster { size, channels, samples })
}
