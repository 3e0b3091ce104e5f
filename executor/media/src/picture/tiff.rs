//! A TIFF's first page. The `tiff` crate reads its tags and decompresses its strips or tiles. What their samples mean
//! is decided here, as `image` takes no palette, no YCbCr, no grey with alpha and few of the fax codings.

use std::io::Cursor;
use std::ops::Range;

use image::metadata::Orientation;
use tiff::TiffError;
use tiff::decoder::{ChunkType, Decoder};
use tiff::tags::Tag;

use super::fax::{self, Coding};
use super::{Fault, Header, MAX_PIXELS, Raster, jpeg, pixel_count};

const MAX_SAMPLES: usize = 8;
/// Several times what all the tables of a JPEG take. Each strip reads them again.
const MAX_TABLES_BYTES: usize = 8 << 10;
/// The tags that are read, here or by the crate.
const READ_TAGS: [usize; 23] =
    [256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 284, 292, 317, 320, 322, 323, 324, 325, 338, 339, 347, 530];
/// What is held for each value of such a tag, in all its copies.
const VALUE_BYTES: usize = 80;

impl From<TiffError> for Fault {
    fn from(error: TiffError) -> Self {
        match error {
            TiffError::UnsupportedError(what) => Self::Unsupported(what.to_string()),
            error => Self::damaged(error),
        }
    }
}

/// An entry of the first directory.
struct Entry {
    tag: usize,
    count: usize,
    type_at: usize,
    value_at: usize,
}

/// Calls `visit` on each entry. `None` if the directory is damaged.
fn visit_entries(file: &[u8], mut visit: impl FnMut(Entry) -> Option<()>) -> Option<()> {
    let number = |at: usize, len: usize| {
        let (bytes, join) = (file.get(at..)?.get(..len)?.iter(), |sum, &byte| sum << 8 | usize::from(byte));
        Some(if file[0] == b'M' { bytes.fold(0, join) } else { bytes.rfold(0, join) })
    };
    let (word, count_bytes) = if number(2, 2)? == 42 { (4, 2) } else { (8, 8) };
    let directory = number(word, word)?;
    (0..number(directory, count_bytes)?).try_for_each(|index| {
        let at = directory + count_bytes + index * (4 + 2 * word);
        // The crate loses its place in a BigTIFF at a type that it does not know.
        number(at + 2, 2).filter(|kind| word == 4 || matches!(kind, 1..=13 | 16..=18))?;
        visit(Entry { tag: number(at, 2)?, count: number(at + 4, word)?, type_at: at + 2, value_at: at + 4 + word })
    })
}

/// The most heap that reading the tags takes. The crate makes room for as many values as a tag claims to have.
pub fn directory_bytes(file: &[u8]) -> Option<usize> {
    let (mut entries, mut values) = (0, 0usize);
    visit_entries(file, |entry| {
        entries += 1;
        values = values.checked_add(if READ_TAGS.contains(&entry.tag) { entry.count } else { 0 })?;
        (values <= file.len()).then_some(())
    })?;
    Some((entries + values) * VALUE_BYTES)
}

fn bad_directory() -> Fault {
    Fault::damaged("its directory of tags cannot be read")
}

#[derive(PartialEq, Eq)]
enum Colors {
    WhiteIsZero,
    BlackIsZero,
    Palette(Vec<u16>),
    Rgb,
    /// Multiplied by an alpha, which is the fourth sample.
    Premultiplied,
    Cmyk,
    YCbCr,
}

enum Compression {
    /// One that the crate undoes.
    General,
    Fax(Coding),
    /// With the tables that the chunks share.
    Jpeg(Vec<u8>),
}

struct Page {
    size: [usize; 2],
    orientation: Orientation,
    colors: Colors,
    compression: Compression,
    bits: usize,
    /// Of a pixel, in one chunk.
    samples: usize,
    is_reversed: bool,
    directory_bytes: usize,
    chunk_size: [usize; 2],
    /// The strips or tiles in the file, plane after plane.
    chunks: Vec<Range<usize>>,
}

impl Page {
    fn read(file: &[u8]) -> Result<Self, Fault> {
        let directory_bytes = directory_bytes(file).ok_or_else(bad_directory)?;
        let mut decoder = Decoder::new(Cursor::new(file))?;
        let (width, height) = decoder.dimensions()?;
        let size = [height as usize, width as usize];
        pixel_count(size)?;
        let (chunk_width, chunk_height) = decoder.chunk_dimensions();
        let (chunk_size, places) = match decoder.get_chunk_type() {
            ChunkType::Strip => {
                ([size[0].min(chunk_height as usize), size[1]], [Tag::StripOffsets, Tag::StripByteCounts])
            }
            ChunkType::Tile => ([chunk_height as usize, chunk_width as usize], [Tag::TileOffsets, Tag::TileByteCounts]),
        };
        let padded = [0, 1].map(|axis| size[axis].next_multiple_of(chunk_size[axis]));
        if padded[0].saturating_mul(padded[1]) > 2 * MAX_PIXELS {
            return Err(Fault::TooLarge(padded));
        }
        let (starts, lens) = (decoder.get_tag_u64_vec(places[0])?, decoder.get_tag_u64_vec(places[1])?);
        let range = |(&start, &len): (&u64, &u64)| start as usize..start.saturating_add(len) as usize;
        let chunks: Vec<_> = starts.iter().zip(&lens).map(range).collect();
        // Chunks that shared their bytes could make a small file much work.
        if chunks.iter().any(|chunk| chunk.end > file.len()) || lens.iter().sum::<u64>() > file.len() as u64 {
            return Err(Fault::damaged("it is shorter than its header says"));
        }

        let mut number = |tag, default| -> Result<usize, Fault> {
            Ok(decoder.find_tag_unsigned_vec(tag)?.and_then(|values| values.first().copied()).unwrap_or(default))
        };
        let orientation = number(Tag::Orientation, 1).ok().and_then(|tag| Orientation::from_exif(tag.try_into().ok()?));
        let (bits, all_samples) = (number(Tag::BitsPerSample, 1)?, number(Tag::SamplesPerPixel, 1)?);
        let samples = if number(Tag::PlanarConfiguration, 1)? == 2 { 1 } else { all_samples };
        let is_reversed = number(Tag::FillOrder, 1)? == 2;
        let unsupported = |what: &str| Err(Fault::Unsupported(what.into()));
        if number(Tag::SampleFormat, 1)? != 1 || !matches!(bits, 1 | 2 | 4 | 8 | 16) {
            return unsupported("its samples are not unsigned integers of 1, 2, 4, 8 or 16 bits");
        }
        let (method, fax_options) = (number(Tag::Compression, 1)?, number(Tag::Unknown(292), 0)?);
        let colors = match number(Tag::PhotometricInterpretation, 0)? {
            0 => Colors::WhiteIsZero,
            1 => Colors::BlackIsZero,
            2 if all_samples > 3 && number(Tag::ExtraSamples, 0)? == 1 => Colors::Premultiplied,
            2 => Colors::Rgb,
            3 if bits <= 8 => Colors::Palette(decoder.get_tag_u16_vec(Tag::ColorMap)?),
            5 => Colors::Cmyk,
            6 if matches!(method, 6 | 7) && samples == 3 => Colors::YCbCr,
            6 => return unsupported("it is YCbCr without JPEG compression"),
            _ => return unsupported("it is not grey, RGB, CMYK or of a palette"),
        };
        let compression = match (method, bits * samples) {
            (2, 1) => Compression::Fax(Coding::Huffman),
            (3, 1) => Compression::Fax(Coding::Group3 { is_mixed: fax_options & 1 == 1 }),
            (4, 1) => Compression::Fax(Coding::Group4),
            (7, _) if bits == 8 => match decoder.find_tag_unsigned_vec(Tag::JPEGTables)?.unwrap_or_default() {
                tables if tables.len() <= MAX_TABLES_BYTES => Compression::Jpeg(tables),
                _ => return Err(Fault::damaged("its JPEG tables are too long")),
            },
            (1 | 5 | 8 | 32773 | 32946, _) => Compression::General,
            (6, _) => return unsupported("it has the old style of JPEG compression"),
            _ => return unsupported(&format!("it has the compression {method}")),
        };
        let orientation = orientation.unwrap_or(Orientation::NoTransforms);
        let page = Self {
            size,
            orientation,
            colors,
            compression,
            bits,
            samples,
            is_reversed,
            directory_bytes,
            chunk_size,
            chunks,
        };
        if !(page.channels()..=MAX_SAMPLES).contains(&all_samples) {
            return unsupported(&format!("a pixel has {all_samples} samples"));
        }
        Ok(page)
    }

    /// How many of a pixel's samples decide its colour.
    fn channels(&self) -> usize {
        match self.colors {
            Colors::WhiteIsZero | Colors::BlackIsZero | Colors::Palette(_) => 1,
            Colors::Rgb | Colors::YCbCr => 3,
            Colors::Premultiplied | Colors::Cmyk => 4,
        }
    }

    /// A copy of the file that the crate decompresses as it is, with no meaning given to its samples.
    fn plain_copy(&self, file: &[u8]) -> Option<Vec<u8>> {
        let mut copy = file.to_vec();
        visit_entries(file, |entry| {
            if entry.tag == usize::from(Tag::PhotometricInterpretation.to_u16()) {
                // The type becomes SHORT, and the value BlackIsZero.
                for (at, value) in [(entry.type_at, 3), (entry.value_at, 1)] {
                    copy.get_mut(at..at + 2)?.copy_from_slice(&if file[0] == b'M' { [0, value] } else { [value, 0] });
                }
            }
            Some(())
        })?;
        for chunk in self.chunks.iter().filter(|_| self.is_reversed) {
            copy[chunk.clone()].iter_mut().for_each(|byte| *byte = byte.reverse_bits());
        }
        Some(copy)
    }

    /// A byte for each sample of a chunk. Narrow samples keep their values, and wide ones give their high byte.
    fn read_chunk(
        &self,
        decoder: &mut Decoder<Cursor<&[u8]>>,
        index: usize,
        size: [usize; 2],
    ) -> Result<Raster, Fault> {
        let data = &decoder.inner().get_ref()[self.chunks[index].clone()];
        match &self.compression {
            Compression::Fax(coding) => {
                let size = [size[0], self.chunk_size[1]];
                let mut samples = vec![0; size[0] * size[1]];
                fax::decode(data, *coding, size[1], &mut samples).ok_or_else(|| Fault::damaged("a row is miscoded"))?;
                Ok(Raster { size, channels: 1, samples })
            }
            Compression::Jpeg(tables) => {
                // Each is a JPEG file, so the end of one and the start of the other are dropped.
                let joined = match (tables.split_last_chunk::<2>(), data.get(2..)) {
                    (Some((tables, _)), Some(data)) => [tables, data].concat(),
                    _ => data.to_vec(),
                };
                let most = self.chunk_size.map(|len| len.next_multiple_of(16));
                jpeg::decode_part(&joined, most, self.colors == Colors::YCbCr)
            }
            Compression::General => {
                let (bits, row_len) = (self.bits, size[1] * self.samples);
                let row_bytes = (row_len * bits).div_ceil(8);
                // In planes after the first, the crate also gives a tile's rows below the picture.
                let mut packed = vec![0; self.chunk_size[0] * row_bytes];
                decoder.read_chunk_bytes(index as u32, &mut packed)?;
                packed.truncate(size[0] * row_bytes);
                let narrow = |row: &[u8], at: usize| row[at / 8] << (at % 8) >> (8 - bits);
                let samples = match bits {
                    8 => packed,
                    16 => packed.as_chunks().0.iter().map(|&wide| (u16::from_ne_bytes(wide) >> 8) as u8).collect(),
                    _ => {
                        let mut samples = Vec::with_capacity(size[0] * row_len);
                        for row in packed.chunks_exact(row_bytes) {
                            samples.extend((0..row_len).map(|index| narrow(row, index * bits)));
                        }
                        samples
                    }
                };
                Ok(Raster { size, channels: self.samples, samples })
            }
        }
    }

    /// Turns samples into grey or RGB, as Pillow does.
    fn interpret(&self, mut raster: Raster) -> Result<Raster, Fault> {
        if let Colors::Palette(palette) = &self.colors {
            let len = 1 << self.bits;
            if palette.len() < 3 * len {
                return Err(Fault::damaged("its palette is too short"));
            }
            let mut samples = Vec::with_capacity(3 * raster.samples.len());
            for index in raster.samples {
                samples.extend([0, 1, 2].map(|channel| (palette[channel * len + usize::from(index)] >> 8) as u8));
            }
            return Ok(Raster { size: raster.size, channels: 3, samples });
        }
        if self.bits < 8 {
            let scale = 255 / ((1 << self.bits) - 1);
            raster.samples.iter_mut().for_each(|sample| *sample *= scale);
        }
        match self.colors {
            Colors::WhiteIsZero => raster.map(|[ink]: [u8; 1]| [!ink]),
            Colors::Premultiplied => raster.map(|[red, green, blue, alpha]| {
                [red, green, blue].map(|it| (255 * u16::from(it)).checked_div(alpha.into()).unwrap_or(0).min(255) as u8)
            }),
            Colors::Cmyk => raster.map(|[cyan, magenta, yellow, black]| {
                [cyan, magenta, yellow].map(|ink| ((u16::from(!ink) * u16::from(!black) + 127) / 255) as u8)
            }),
            _ => {}
        }
        Ok(raster)
    }
}

pub fn header(file: &[u8]) -> Result<Header, Fault> {
    let page = Page::read(file)?;
    let [height, width] = page.chunk_size;
    let chunk = match &page.compression {
        Compression::General => (height * width * page.samples) * (1 + page.bits.div_ceil(8)),
        Compression::Fax(_) => (height + size_of::<u32>()) * width,
        Compression::Jpeg(_) => {
            let longest = page.chunks.iter().max_by_key(|chunk| chunk.len()).map_or(&[][..], |it| &file[it.clone()]);
            let copies = longest.len() + jpeg::metadata_bytes(longest);
            4 * (height + 16) * (width + 16) + jpeg::scratch_bytes(page.chunk_size, 4, true) + copies
        }
    };
    let channels = if matches!(page.colors, Colors::Palette(_)) { 4 } else { page.channels() };
    let decoding_bytes = page.size[0] * page.size[1] * channels + chunk + page.directory_bytes + file.len();
    Ok(Header { size: page.size, orientation: page.orientation, decoding_bytes })
}

pub fn decode(file: &[u8]) -> Result<Raster, Fault> {
    let page = Page::read(file)?;
    let copy = page.plain_copy(file).ok_or_else(bad_directory)?;
    let mut decoder = Decoder::new(Cursor::new(&copy[..]))?.with_limits(tiff::decoder::Limits::unlimited());
    let ([height, width], channels) = (page.size, page.channels());
    let [down, across] = [0, 1].map(|axis| page.size[axis].div_ceil(page.chunk_size[axis]));
    let mut samples = vec![0; height * width * channels];
    // Planes after the colours hold alpha.
    for index in 0..page.chunks.len().min(down * across * channels) {
        let plane = index / (down * across);
        let (top, left) = (index / across % down * page.chunk_size[0], index % across * page.chunk_size[1]);
        let size = [page.chunk_size[0].min(height - top), page.chunk_size[1].min(width - left)];
        let chunk = page.read_chunk(&mut decoder, index, size)?;
        if chunk.size[0] < size[0] || chunk.size[1] < size[1] || chunk.channels != page.samples {
            return Err(Fault::damaged("a strip is not as its header says"));
        }
        for (y, from) in (top..top + size[0]).zip(chunk.samples.chunks_exact(chunk.size[1] * chunk.channels)) {
            let to = &mut samples[(y * width + left) * channels..][..size[1] * channels];
            if chunk.channels == channels {
                to.copy_from_slice(&from[..to.len()]);
                continue;
            }
            for (to, from) in to.chunks_exact_mut(channels).zip(from.chunks_exact(chunk.channels)) {
                to[plane..].iter_mut().zip(from).for_each(|(to, from)| *to = *from);
            }
        }
    }
    page.interpret(Raster { size: page.size, channels, samples })
}
