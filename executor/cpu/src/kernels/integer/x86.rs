//! Multiplies unsigned bytes by signed ones on x86-64.

use std::arch::is_x86_feature_detected;
use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable};

use super::tile::{Dot, Tile, sum};
use crate::Isa;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Zmm(__m512i);

// SAFETY: any bits are valid.
unsafe impl Zeroable for Zmm {}
// SAFETY: that, and there is no padding.
unsafe impl Pod for Zmm {}

#[derive(Clone, Copy, Debug)]
pub struct Vnni512(());

impl Vnni512 {
    pub fn of(isa: Isa) -> Option<Self> {
        matches!(isa, Isa::Avx512(_)).then_some(Self(()))
    }
}

impl Dot for Vnni512 {
    const ROWS: usize = 6;
    const PANELS: usize = 4;

    type Left = i32;
    type Weights = Zmm;
    type Sums = Zmm;

    #[inline(always)]
    fn add(self, sums: Self::Sums, left: i32, weights: Self::Weights) -> Self::Sums {
        // SAFETY: Ice Lake's AVX-512, which `self` proves, has VNNI.
        unsafe { Zmm(_mm512_dpbusd_epi32(sums.0, _mm512_set1_epi32(left), weights.0)) }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
    #[inline(never)]
    unsafe fn tile<const ROWS: usize, const PANELS: usize>(self, tile: &mut Tile<'_>) {
        // SAFETY: the caller's duty.
        unsafe { sum::<Self, ROWS, PANELS>(self, tile) }
    }
}

/// AVX-VNNI.
#[derive(Clone, Copy, Debug)]
pub struct Vnni256(());

impl Vnni256 {
    pub fn of(isa: Isa) -> Option<Self> {
        (matches!(isa, Isa::Avx2(_)) && is_x86_feature_detected!("avxvnni")).then_some(Self(()))
    }
}

impl Dot for Vnni256 {
    const ROWS: usize = 6;

    type Left = i32;
    type Weights = [__m256i; 2];
    type Sums = [__m256i; 2];

    #[inline(always)]
    fn add(self, sums: Self::Sums, left: i32, weights: Self::Weights) -> Self::Sums {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let left = _mm256_set1_epi32(left);
            [_mm256_dpbusd_avx_epi32(sums[0], left, weights[0]), _mm256_dpbusd_avx_epi32(sums[1], left, weights[1])]
        }
    }

    #[target_feature(enable = "avx2,avxvnni")]
    #[inline(never)]
    unsafe fn tile<const ROWS: usize, const PANELS: usize>(self, tile: &mut Tile<'_>) {
        // SAFETY: the caller's duty.
        unsafe { sum::<Self, ROWS, PANELS>(self, tile) }
    }
}

/// AVX2, which adds four products in 16 bits. Packing leaves only weights that cannot saturate those.
#[derive(Clone, Copy, Debug)]
pub struct Octets(());

impl Octets {
    pub fn of(isa: Isa) -> Option<Self> {
        matches!(isa, Isa::Avx2(_)).then_some(Self(()))
    }
}

impl Dot for Octets {
    const ROWS: usize = 4;
    const DEPTH: usize = 8;

    type Left = [i32; 2];
    type Weights = [__m256i; 4];
    type Sums = [__m256i; 2];

    #[inline(always)]
    fn add(self, mut sums: Self::Sums, left: Self::Left, weights: Self::Weights) -> Self::Sums {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let (early, late) = (_mm256_set1_epi32(left[0]), _mm256_set1_epi32(left[1]));
            for (half, sums) in sums.iter_mut().enumerate() {
                let pairs = [_mm256_maddubs_epi16(early, weights[half]), _mm256_maddubs_epi16(late, weights[2 + half])];
                let quads = _mm256_add_epi16(pairs[0], pairs[1]);
                *sums = _mm256_add_epi32(*sums, _mm256_madd_epi16(quads, _mm256_set1_epi16(1)));
            }
        }
        sums
    }

    #[target_feature(enable = "avx2")]
    #[inline(never)]
    unsafe fn tile<const ROWS: usize, const PANELS: usize>(self, tile: &mut Tile<'_>) {
        // SAFETY: the caller's duty.
        unsafe { sum::<Self, ROWS, PANELS>(self, tile) }
    }
}
