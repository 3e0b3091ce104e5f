//! Quantises and dequantises sixteen lanes, with the same bits as plain evaluation.

use fearless_simd::i32x16;
use millrace_ir::DType;
use millrace_ops::fused::Quantization;

use crate::maths::{ROUNDING_SHIFT, nearest_within, shifted_within};
use crate::simd::{Bytes, MAX_LANES, Simd, SimdBase, SimdInt, Wide};

#[inline(always)]
pub fn widen<S: Simd>(simd: S, bytes: [u8; MAX_LANES]) -> i32x16<S> {
    let mut lanes = [0; MAX_LANES];
    for (lane, byte) in lanes.iter_mut().zip(&bytes) {
        *lane = i32::from(*byte);
    }
    i32x16::load_array(simd, lanes)
}

/// The lanes at `values[at..]`, with zeros past the end.
#[inline(always)]
pub fn lanes_at<T: Copy + Default>(values: &[T], at: usize) -> [T; MAX_LANES] {
    #[cold]
    fn padded<T: Copy + Default>(values: &[T]) -> [T; MAX_LANES] {
        std::array::from_fn(|lane| values.get(lane).copied().unwrap_or_default())
    }
    match values[at..].first_chunk() {
        Some(whole) => *whole,
        None => padded(&values[at..]),
    }
}

/// Writes as many lanes as fit.
#[inline(always)]
pub fn put_lanes<T: Copy>(lanes: [T; MAX_LANES], into: &mut [T]) {
    #[inline(never)]
    fn some<T: Copy>(lanes: [T; MAX_LANES], into: &mut [T]) {
        into.copy_from_slice(&lanes[..into.len()]);
    }
    match into.first_chunk_mut() {
        Some(whole) => *whole = lanes,
        None => some(lanes, into),
    }
}

/// A [`Quantization`] in vectors.
#[derive(Clone, Copy)]
pub struct Levels<S: Simd> {
    simd: S,
    pub scale: Wide<S>,
    bounds: [Wide<S>; 2],
    zero_point: i32x16<S>,
    /// Makes a byte unsigned, and so 128 greater if it was signed.
    flip: i32x16<S>,
}

impl<S: Simd> Levels<S> {
    #[inline(always)]
    pub fn new(simd: S, quantization: Quantization) -> Self {
        let [least, most] = quantization.bounds();
        Self {
            simd,
            scale: Wide::splat(simd, quantization.scale),
            bounds: [Wide::splat(simd, least), Wide::splat(simd, most)],
            zero_point: i32x16::splat(simd, quantization.zero_point),
            flip: i32x16::splat(simd, if quantization.dtype == DType::I8 { 128 } else { 0 }),
        }
    }

    /// For values that have been divided by the scale.
    #[inline(always)]
    pub fn bytes(&self, quotients: Wide<S>) -> [u8; MAX_LANES] {
        const { assert!(ROUNDING_SHIFT.to_bits() as u8 == 0) };
        let levels: i32x16<S> = shifted_within(self.simd, quotients, self.bounds).bitcast();
        let mut bytes = [0; MAX_LANES];
        for (byte, level) in bytes.iter_mut().zip(&(levels + self.zero_point).to_array()) {
            *byte = *level as u8;
        }
        bytes
    }

    #[inline(always)]
    pub fn dequantize(&self, bytes: [u8; MAX_LANES]) -> Wide<S> {
        let levels = (widen(self.simd, bytes) ^ self.flip) - (self.zero_point + self.flip);
        levels.to_float::<Wide<S>>() * self.scale
    }

    /// [`Self::bytes`] and then [`Self::dequantize`].
    #[inline(always)]
    pub fn round(&self, quotients: Wide<S>) -> Wide<S> {
        nearest_within(self.simd, quotients, self.bounds) * self.scale
    }
}
