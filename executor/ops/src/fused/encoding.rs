//! How a matrix of weights is stored, for the operators that compute with it in FP32.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use millrace_ir::{DType, Data, Dim, Element, Error, Op, Result, ensure, show_shape};

use crate::Attributes;
use crate::quantization::Levels;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    F32,
    F16,
    BF16,
    Blocks(Blocks),
}

impl Encoding {
    /// The encoding of an operand of this type. Only blocks need attributes to describe them.
    pub fn of(dtype: DType, blocks: Option<Blocks>) -> Result<Self> {
        match (dtype, blocks) {
            (DType::F32, None) => Ok(Self::F32),
            (DType::F16, None) => Ok(Self::F16),
            (DType::BF16, None) => Ok(Self::BF16),
            (DType::U32, Some(blocks)) => Ok(Self::Blocks(blocks)),
            _ => Err(Error::invalid(format!("the weights are {dtype}, but must be FP32, FP16, BF16 or UINT32 blocks"))),
        }
    }

    /// The bytes that a run of this many weights takes.
    #[inline]
    pub fn bytes(self, count: usize) -> usize {
        match self {
            Self::F32 => 4 * count,
            Self::F16 | Self::BF16 => 2 * count,
            Self::Blocks(blocks) => 4 * blocks.block_words() * count.div_ceil(blocks.coding.block),
        }
    }

    /// Widens a run of weights, whose bytes are aligned for their type.
    #[inline]
    pub fn decode(self, bytes: &[u8], into: &mut [f32]) {
        match self {
            Self::F32 => into.copy_from_slice(f32::read(Data::Bytes(bytes))),
            Self::F16 => f16::read(Data::Bytes(bytes)).convert_to_f32_slice(into),
            Self::BF16 => bf16::read(Data::Bytes(bytes)).convert_to_f32_slice(into),
            Self::Blocks(blocks) => blocks.decode(bytes, into),
        }
    }
}

/// How weights are quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coding {
    /// 2, 4 or 8.
    pub bits: usize,
    /// Weights in a block: a power of two, and at least 16.
    pub block: usize,
}

impl Coding {
    pub(crate) fn read(attributes: &mut Attributes<'_>, block: i64) -> Result<Self> {
        let bits = attributes.int_or("bits", 4)?;
        ensure!(matches!(bits, 2 | 4 | 8), "attribute 'bits' is {bits}, but must be 2, 4 or 8");
        let fits = (16..=1 << 24).contains(&block) && block.count_ones() == 1;
        ensure!(fits, "attribute 'block_size' is {block}, but must be a power of two from 16 to 2^24");
        Ok(Self { bits: bits as usize, block: block as usize })
    }

    /// The zero point of a block that is given none.
    #[inline]
    pub fn middle(self) -> f32 {
        f32::from(1u8 << (self.bits - 1))
    }

    /// The bytes that this many numbers take.
    #[inline]
    pub(crate) fn bytes(self, count: usize) -> usize {
        (count * self.bits).div_ceil(8)
    }

    /// One of the numbers in some bytes. Low bits come first.
    #[inline]
    pub(crate) fn number(self, bytes: &[u8], index: usize) -> f32 {
        f32::from(bytes[index * self.bits / 8] >> (index * self.bits % 8) & u8::MAX >> (8 - self.bits))
    }
}

/// A matrix given as UINT32 `[rows, blocks, words]`. A block's words are the bits of its FP32 scale, those of its FP32
/// zero point if it has one, and its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    pub coding: Coding,
    /// Weights in a row. Its last block is padded.
    pub depth: usize,
    pub has_zero_points: bool,
    /// Whether a product takes its activations as [`Rounded`]. A GPU has no need to, and keeps them as they are.
    pub rounds_activations: bool,
}

impl Blocks {
    pub(crate) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let block = attributes.required("block_size", Attributes::int)?;
        let (coding, depth) = (Coding::read(attributes, block)?, attributes.required("K", Attributes::count)?);
        let has_zero_points = attributes.flag("$zero_points", false)?;
        Ok(Self { coding, depth, has_zero_points, rounds_activations: attributes.flag("$rounds", false)? })
    }

    /// For an operator whose weights may be floats instead.
    pub(super) fn read_optional(attributes: &mut Attributes<'_>) -> Result<Option<Self>> {
        attributes.int("block_size")?.map(|_| Self::read(attributes)).transpose()
    }

    /// Adds the attributes that describe these blocks.
    pub(crate) fn describe(self, op: Op) -> Op {
        let op = op.with("bits", self.coding.bits as i64).with("K", self.depth as i64);
        let op = if self.rounds_activations { op.with("$rounds", true) } else { op };
        op.with("block_size", self.coding.block as i64).with("$zero_points", self.has_zero_points)
    }

    /// Blocks in a row.
    #[inline]
    pub fn count(self) -> usize {
        self.depth.div_ceil(self.coding.block)
    }

    /// The activations that are [`Rounded`] together.
    #[inline]
    pub fn run(self) -> usize {
        self.coding.block.min(Rounded::MOST)
    }

    /// The words of a block before its weights.
    #[inline]
    pub fn header_words(self) -> usize {
        1 + usize::from(self.has_zero_points)
    }

    #[inline]
    pub fn block_words(self) -> usize {
        self.header_words() + self.coding.bytes(self.coding.block) / 4
    }

    #[inline]
    fn decode(self, bytes: &[u8], into: &mut [f32]) {
        for (into, block) in into.chunks_mut(self.coding.block).zip(bytes.chunks_exact(4 * self.block_words())) {
            let (header, levels) = block.split_at(4 * self.header_words());
            let parameter = |index: usize| header.as_chunks().0.get(index).copied().map(f32::from_le_bytes);
            let (scale, zero) = (parameter(0).unwrap_or(1.0), parameter(1).unwrap_or(self.coding.middle()));
            for (at, weight) in into.iter_mut().enumerate() {
                *weight = (self.coding.number(levels, at) - zero) * scale;
            }
        }
    }
}

/// A run of activations as bytes, in which the greatest magnitude is 127. If one is not finite, the scale is NaN.
pub struct Rounded {
    pub scale: f32,
    /// Padded with zeros.
    pub levels: [i8; Self::MOST],
}

impl Rounded {
    pub const MOST: usize = 32;

    /// The scale and its inverse, from the greatest bits of any magnitude. Those are in order, with NaN last.
    #[inline(always)]
    pub fn scales(peak: u32) -> (f32, f32) {
        /// Smaller peaks are taken to be this, so that their inverses are finite.
        const LEAST_PEAK: f32 = 1e-30;
        let peak = f32::from_bits(peak.max(LEAST_PEAK.to_bits()));
        (if peak.is_finite() { peak / 127.0 } else { f32::NAN }, 127.0 / peak)
    }

    pub(super) fn of(values: &[f32]) -> Self {
        let (scale, inverse) = Self::scales(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0));
        let level =
            |at| values.get(at).map_or(0, |value: &f32| Levels::of(DType::I8).nearest(value * inverse, 0) as i8);
        Self { scale, levels: std::array::from_fn(level) }
    }
}

/// The rows of the matrix that an operand of this shape holds, and the weights in each.
pub(super) fn matrix_shape(shape: &[Dim], blocks: Option<Blocks>) -> Result<[Dim; 2]> {
    let fits = |size: &Dim, wanted: usize| !size.differs(&wanted.into());
    match (shape, blocks) {
        ([rows, width], None) => Ok([rows.clone(), width.clone()]),
        ([rows, count, words], Some(blocks)) if fits(count, blocks.count()) && fits(words, blocks.block_words()) => {
            Ok([rows.clone(), blocks.depth.into()])
        }
        _ => Err(Error::invalid(format!("the weights have shape {}, which is not a matrix's", show_shape(shape)))),
    }
}
