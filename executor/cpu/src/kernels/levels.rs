//! Quantises and dequantises sixteen lanes, with the same bits as plain evaluation.

use fearless_simd::{i32x16, u8x16};
use millrace_ir::DType;
use millrace_ops::fused::Quantization;

use crate::maths::{ROUNDING_SHIFT, nearest_within, shifted_within};
use crate::simd::{Bytes, MAX_LANES, Simd, SimdBase, SimdInt, SimdNarrow, SimdSplit, Wide};

#[inline(always)]
pub fn widen<S: Simd>(simd: S, bytes: [u8; MAX_LANES]) -> i32x16<S> {
    let mut lanes = [0; MAX_LANES];
    for (lane, byte) in lanes.iter_mut().zip(&bytes) {
        *lane = i32::from(*byte);
    }
    i32x16::load_array(simd, lanes)
}

/// The low byte of each lane.
#[inline(always)]
fn narrow<S: Simd>(lanes: i32x16<S>) -> u8x16<S> {
    #[cfg(target_arch = "x86_64")]
    if lanes.simd.level().as_avx512().is_some() {
        use std::arch::x86_64::{_mm512_cvtepi32_epi8, _mm512_loadu_epi32};
        // SAFETY: the set has the instructions, and the array is one vector.
        let bytes = unsafe { _mm512_cvtepi32_epi8(_mm512_loadu_epi32(lanes.as_array().as_ptr())) };
        return u8x16::load_array(lanes.simd, bytemuck::cast(bytes));
    }
    let (low, high) = (lanes & 0xFF).split();
    let (low, high) = low.saturating_narrow(high).split();
    low.cast_unsigned().relaxed_narrow(high.cast_unsigned())
}

/// The lanes at `values[at..]`. If there are too few, they are copied to `spare`.
#[inline(always)]
pub fn lanes_at<'a, T: Copy>(values: &'a [T], at: usize, spare: &'a mut [T; MAX_LANES]) -> &'a [T; MAX_LANES] {
    #[cold]
    #[inline(never)]
    fn copied<'a, T: Copy>(values: &[T], at: usize, spare: &'a mut [T; MAX_LANES]) -> &'a [T; MAX_LANES] {
        spare[..values.len() - at].copy_from_slice(&values[at..]);
        spare
    }
    match values.get(at..at.wrapping_add(MAX_LANES)).and_then(<[T]>::as_array) {
        Some(whole) => whole,
        None => copied(values, at, spare),
    }
}

/// Writes as many lanes as fit.
#[inline(always)]
pub fn put_lanes<S: Simd, V: SimdBase<S>>(lanes: V, into: &mut [V::Element]) {
    match into.get_mut(..V::LEN) {
        Some(whole) => lanes.store_slice(whole),
        None => {
            let mut spare = [V::Element::default(); MAX_LANES];
            lanes.store_slice(&mut spare);
            into.copy_from_slice(&spare[..into.len()]);
        }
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
    pub fn bytes(&self, quotients: Wide<S>) -> u8x16<S> {
        const { assert!(ROUNDING_SHIFT.to_bits() as u8 == 0) };
        let levels: i32x16<S> = shifted_within(self.simd, quotients, self.bounds).bitcast();
        narrow(levels + self.zero_point)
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
