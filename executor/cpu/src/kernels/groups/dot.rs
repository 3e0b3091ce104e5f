//! The inner loop on Arm's dot-product instructions. A block of eight columns stays in registers while the rows pass.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::{Line, Sums, Tile};

/// One block of four columns, with signed levels.
#[derive(Clone, Copy)]
struct Weights {
    quads: [int8x16_t; 8],
    /// By group.
    multipliers: [int32x4_t; 2],
}

#[target_feature(enable = "neon,dotprod")]
#[inline(never)]
pub fn multiply<const BITS: usize>(tile: Tile<'_>, sums: &mut [Sums]) {
    let count = tile.blocks.len() / tile.rows;
    for index in 0..count {
        for (spans, sums) in tile.panels.iter().zip(sums.chunks_exact_mut(tile.rows)) {
            tile.ahead.fetch(spans, index);
            for half in 0..2 {
                let weights = [load::<BITS>(spans, index, 2 * half), load::<BITS>(spans, index, 2 * half + 1)];
                for (block, sums) in tile.blocks[index..].iter().step_by(count).zip(&mut *sums) {
                    for (weights, total) in weights.iter().zip(&mut sums.as_chunks_mut::<4>().0[2 * half..]) {
                        let sum = vcvtq_f32_s32(product(weights, cast(block.quads)));
                        *total = cast(vfmaq_n_f32(cast(*total), sum, block.scale));
                    }
                }
            }
        }
    }
}

#[target_feature(enable = "neon,dotprod")]
#[inline]
fn load<const BITS: usize>(spans: &[Line], index: usize, vector: usize) -> Weights {
    let span = &spans[index / 2 * (1 + 2 * BITS)..][..1 + 2 * BITS];
    let words = |line: &Line| line.as_chunks::<4>().0[vector];
    let (levels, mut quads) = (&span[1 + index % 2 * BITS..][..BITS], [vdupq_n_s8(0); 8]);
    for (quad, weights) in quads.iter_mut().enumerate() {
        let mut stored: uint8x16_t = cast(words(&levels[quad * BITS / 8]));
        if BITS == 4 {
            stored = if quad % 2 == 0 { vandq_u8(stored, vdupq_n_u8(15)) } else { vshrq_n_u8::<4>(stored) };
        }
        *weights = cast(vsubq_u8(stored, vdupq_n_u8(1 << (BITS - 1))));
    }
    let all: int32x4_t = cast(words(&span[0]));
    let byte = |at: usize| vshrq_n_s32::<24>(vshlq_s32(all, vdupq_n_s32(24 - 8 * at as i32)));
    Weights { quads, multipliers: [byte(index % 2), byte(2 + index % 2)] }
}

#[target_feature(enable = "neon,dotprod")]
#[inline]
fn product(Weights { quads, multipliers }: &Weights, levels: [int8x16_t; 2]) -> int32x4_t {
    let [mut first, mut second] = [vdupq_n_s32(0); 2];
    for (quads, levels) in quads.as_chunks::<4>().0.iter().zip(levels) {
        // SAFETY: it touches only the registers that it declares. The intrinsic is not stable.
        unsafe {
            asm!(
                "sdot {first:v}.4s, {0:v}.16b, {levels:v}.4b[0]",
                "sdot {second:v}.4s, {1:v}.16b, {levels:v}.4b[1]",
                "sdot {first:v}.4s, {2:v}.16b, {levels:v}.4b[2]",
                "sdot {second:v}.4s, {3:v}.16b, {levels:v}.4b[3]",
                in(vreg) quads[0],
                in(vreg) quads[1],
                in(vreg) quads[2],
                in(vreg) quads[3],
                levels = in(vreg) levels,
                first = inout(vreg) first,
                second = inout(vreg) second,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
    }
    vmlaq_s32(vmulq_s32(first, multipliers[0]), second, multipliers[1])
}
