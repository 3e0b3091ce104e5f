//! Exact sums of a few rows of bytes times one panel.

use std::arch::x86_64::*;

use super::weights::{OCTET, WIDTH};
use crate::simd::keep_order;

pub type Row = [i32; WIDTH];

pub const NARROW_ROWS: usize = 4;
pub const WIDE_ROWS: usize = 5;

/// The four bytes at a word of a row, in every lane.
#[inline(always)]
unsafe fn spread(left: &[i32], at: usize) -> __m256i {
    // SAFETY: the caller keeps `at` inside, and has AVX2.
    unsafe { _mm256_set1_epi32(*left.get_unchecked(at)) }
}

/// For unsigned bytes, and weights that cannot saturate.
#[target_feature(enable = "avx2")]
#[inline(never)]
pub fn narrow<const ROWS: usize>(left: &[i32], panel: &[i8], out: &mut [Row]) {
    let (words, ones) = (panel.len() / (4 * WIDTH), _mm256_set1_epi16(1));
    assert_eq!(left.len(), ROWS * words);
    let mut sums = [[_mm256_setzero_si256(); 2]; ROWS];
    for (octet, weights) in panel.as_chunks::<{ OCTET * WIDTH }>().0.iter().enumerate() {
        let weights: [__m256i; 4] = bytemuck::cast(*weights);
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the length was checked above.
            let (early, late) =
                unsafe { (spread(left, row * words + 2 * octet), spread(left, row * words + 2 * octet + 1)) };
            for half in 0..2 {
                let pairs = [_mm256_maddubs_epi16(early, weights[half]), _mm256_maddubs_epi16(late, weights[2 + half])];
                sums[half] =
                    _mm256_add_epi32(sums[half], _mm256_madd_epi16(_mm256_add_epi16(pairs[0], pairs[1]), ones));
            }
            keep_order();
        }
    }
    out.copy_from_slice(bytemuck::cast_slice(&sums));
}

/// For 16-bit factors, in the order that [`widen_row`] and [`widen_panel`] give.
#[target_feature(enable = "avx2")]
#[inline(never)]
pub fn wide<const ROWS: usize>(left: &[i32], panel: &[i16], out: &mut [Row]) {
    let words = panel.len() / (2 * WIDTH);
    assert_eq!(left.len(), ROWS * words);
    let mut sums = [[_mm256_setzero_si256(); 2]; ROWS];
    for (pair, weights) in panel.as_chunks::<{ 2 * WIDTH }>().0.iter().enumerate() {
        let [low, high]: [__m256i; 2] = bytemuck::cast(*weights);
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the length was checked above.
            let factor = unsafe { spread(left, row * words + pair) };
            sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(factor, low));
            sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(factor, high));
        }
    }
    out.copy_from_slice(bytemuck::cast_slice(&sums));
}

/// Of each four depths, the even two and then the odd two, since shifts alone part a panel so.
#[inline(always)]
pub fn widen_row(bytes: &[u32], into: &mut [[u32; 2]]) {
    for (pairs, quad) in into.iter_mut().zip(bytes) {
        *pairs = [quad & 0x00ff_00ff, quad >> 8 & 0x00ff_00ff];
    }
}

#[inline(always)]
pub fn widen_panel(panel: &[i8], into: &mut [i16]) {
    let quads = bytemuck::cast_slice::<_, i16>(panel).as_chunks::<{ 2 * WIDTH }>().0;
    for (quad, wide) in quads.iter().zip(into.as_chunks_mut::<{ 4 * WIDTH }>().0) {
        for (at, both) in quad.iter().enumerate() {
            (wide[at], wide[2 * WIDTH + at]) = (both << 8 >> 8, both >> 8);
        }
    }
}
