//! Multiplies signed bytes with Arm's dot product.

use std::arch::aarch64::{int32x4_t, vdupq_n_s32};
use std::arch::{asm, is_aarch64_feature_detected};

use super::tile::{Dot, Tile, sum};

#[derive(Clone, Copy, Debug)]
pub struct Sdot(());

impl Sdot {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Its intrinsic is not stable.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot(mut sums: int32x4_t, left: i32, weights: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {left:v}.16b, {weights:v}.16b",
            sums = inout(vreg) sums,
            left = in(vreg) vdupq_n_s32(left),
            weights = in(vreg) weights,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Dot for Sdot {
    const ROWS: usize = 6;

    type Left = i32;
    type Weights = [int32x4_t; 4];
    type Sums = [int32x4_t; 4];

    #[inline(always)]
    fn add(self, mut sums: Self::Sums, left: i32, weights: Self::Weights) -> Self::Sums {
        for (sums, weights) in sums.iter_mut().zip(&weights) {
            // SAFETY: `self` proves the instruction.
            *sums = unsafe { sdot(*sums, left, *weights) };
        }
        sums
    }

    #[target_feature(enable = "dotprod")]
    #[inline(never)]
    unsafe fn tile<const ROWS: usize, const PANELS: usize>(self, tile: &mut Tile<'_>) {
        // SAFETY: the caller's duty.
        unsafe { sum::<Self, ROWS, PANELS>(self, tile) }
    }
}
