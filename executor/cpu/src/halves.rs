//! Widens vectors of 16-bit floats.

use crate::simd::{Bytes, MAX_LANES, Select, Simd, SimdBase, SimdInt, splat};

/// Widens eight BF16 in one shuffle of bytes, where extending and shifting would take turns from the multipliers.
#[cfg(target_arch = "x86_64")]
// SAFETY: any bits are a vector.
pub const BF16_ORDER: std::arch::x86_64::__m256i = unsafe {
    std::mem::transmute::<[u32; 8], _>([
        0x0100_8080,
        0x0302_8080,
        0x0504_8080,
        0x0706_8080,
        0x0908_8080,
        0x0B0A_8080,
        0x0D0C_8080,
        0x0F0E_8080,
    ])
};

/// One vector of FP16, or else of BF16, as FP32.
#[inline(always)]
pub fn widen<S: Simd, const IS_F16: bool>(simd: S, halves: &[u16]) -> S::f32s {
    let halves = &halves[..S::f32s::LEN];
    #[cfg(target_arch = "x86_64")]
    // SAFETY: only AVX2 has vectors of eight and only AVX-512 of sixteen, and both sets include these instructions.
    // Each load reads just `halves`, and each result is the vector's own register.
    unsafe {
        use std::arch::x86_64::*;
        use std::mem::transmute_copy;
        if const { S::f32s::LEN == 8 } {
            let halves = _mm_loadu_si128(halves.as_ptr().cast());
            return match IS_F16 {
                true => transmute_copy(&_mm256_cvtph_ps(halves)),
                false => transmute_copy(&_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), BF16_ORDER)),
            };
        }
        if const { S::f32s::LEN == 16 } {
            let halves = _mm256_loadu_si256(halves.as_ptr().cast());
            return match IS_F16 {
                true => transmute_copy(&_mm512_cvtph_ps(halves)),
                false => transmute_copy(&_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves))),
            };
        }
    }
    let mut lanes = [0; MAX_LANES];
    lanes.iter_mut().zip(halves).for_each(|(lane, &half)| *lane = i32::from(half));
    let bits = S::i32s::from_slice(simd, &lanes[..S::i32s::LEN]);
    if !IS_F16 {
        return (bits << 16).bitcast();
    }
    // The exponents' biases differ by this, and their greatest values, of infinities and NaN, by twice as much.
    const REBIAS: i32 = (127 - 15) << 23;
    let magnitude = bits & 0x7FFF;
    let normal = (magnitude << 13) + REBIAS;
    let subnormal: S::i32s = (magnitude.to_float::<S::f32s>() * splat(simd, 1.0 / (1 << 24) as f32)).bitcast();
    let widened = magnitude.simd_lt(0x7C00).select(normal, normal + REBIAS);
    (magnitude.simd_lt(0x0400).select(subnormal, widened) | ((bits & 0x8000) << 16)).bitcast()
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;
    use crate::Isa;
    use crate::simd::vectorized;

    #[test]
    fn every_half_is_widened_exactly() {
        let all: Vec<_> = (0..=u16::MAX).collect();
        for isa in Isa::available() {
            for halves in all.chunks(isa.lanes()) {
                let [mut ieee, mut brain] = [(); 2].map(|()| vec![0.0; halves.len()]);
                vectorized!(isa, simd => {
                    widen::<_, true>(simd, halves).store_slice(&mut ieee);
                    widen::<_, false>(simd, halves).store_slice(&mut brain);
                });
                let same = |got: f32, want: f32| got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan());
                for (lane, &bits) in halves.iter().enumerate() {
                    assert!(same(ieee[lane], f16::from_bits(bits).to_f32()), "{bits:#x} on {}", isa.name());
                    assert!(same(brain[lane], bf16::from_bits(bits).to_f32()), "{bits:#x} on {}", isa.name());
                }
            }
        }
    }
}
