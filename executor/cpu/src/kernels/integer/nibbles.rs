//! Products of 4-bit blocks with activations that are rounded to bytes: `MatMulNBits` at its int8 accuracy level.
//!
//! The weights lie in the panels of products in FP32. A word of a column is an octet of depths, whose low nibbles are the
//! even ones.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::u8x16;
use millrace_ir::{DType, Element, Result, Threshold};
use millrace_ops::fused::{BIAS, Blocks, Linear, Quantization, QuantizedProduct, RESIDUAL, Rounded};
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::finish::{Finish, Sums};
use super::tile::{BAND, Line, WIDTH};
use crate::formula::Program;
use crate::kernels::Operands;
use crate::kernels::levels::Levels;
use crate::kernels::weights::Weights;
use crate::memory::{SharedOut, admit_scratch, part, parts, with_scratch};
use crate::simd::{Baseline, Bytes, Simd, SimdBase, SimdFloat, SimdInt, Wide, load_as, prefetch, splat, vectorized};
use crate::{Cpu, interrupt};

/// Rows that pass over a panel together, and whose results are finished together.
const CHUNK_ROWS: Threshold = Threshold::new(48, 5);
const BLOCK_ROWS: Threshold = Threshold::new(192, 9);
/// How many words ahead a tile asks memory for its weights.
const AHEAD: usize = 1024;

/// A run of activations: the bits of their scale and of their levels' total, and each octet's even and odd levels.
type Run = [i32; 2 + Rounded::MOST / 4];

struct NibbleProduct {
    cpu: Cpu,
    blocks: Blocks,
    weights: Weights,
    activation: Option<Program>,
}

pub fn choose(cpu: Cpu, step: &Linear, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let blocks =
        step.blocks.filter(|it| it.coding.bits == 4 && operands[0].is_some_and(|x| x.fact.dtype == DType::F32))?;
    let (weights, activation) =
        (Weights::new(&cpu, step, operands[1]?)?, Program::of_activation(step.activation.as_ref())?);
    Some(Box::new(NibbleProduct { cpu, blocks, weights, activation }))
}

impl Kernel for NibbleProduct {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        Some(self.weights.packing(1))
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (Cpu { isa, pool }, panels, x) = (&self.cpu, self.weights.panels, operands.get(0)?.data::<f32>());
        let (rows, runs) = (x.len() / panels.depth, panels.depth.div_ceil(self.blocks.run()));
        let (packed, len) = (cast_slice(operands.get(1)?.bytes()), rows * runs * size_of::<Run>() / 4);
        admit_scratch(&mut results[0], len, 1)?;
        let finish = Finish {
            isa: *isa,
            step: &QuantizedProduct::default(),
            activation: self.activation.as_ref(),
            scales: &[],
            offsets: None,
            bias: operands.optional(BIAS).map(|it| it.data()),
            residual: operands.optional(RESIDUAL),
            columns: panels.columns,
            out: SharedOut::new(u8::write(results[0].raw()?)),
        };
        with_scratch(len, |scratch| {
            let left = cast_slice_mut::<_, i32>(scratch).as_chunks_mut().0;
            pool.split(left, runs, 12 * x.len(), &|first, left| {
                for (row, left) in x.chunks(panels.depth).skip(first).zip(left.chunks_mut(runs)) {
                    vectorized!(*isa, simd => round(simd, row, self.blocks.run(), left));
                }
            });
            let tasks = pool.tasks_for(rows.max(4).saturating_mul(panels.len() / 2));
            let (row_blocks, column_blocks) = (rows.div_ceil(BLOCK_ROWS.get()), tasks.min(panels.count()));
            pool.run(row_blocks * column_blocks, &|task| {
                let rows = part(rows, row_blocks, task % row_blocks);
                let own = part(panels.count(), column_blocks, task / row_blocks);
                // SAFETY: each task has its own block of the result.
                unsafe { self.block(&left[rows.start * runs..rows.end * runs], rows, own, packed, &finish) };
            });
        });
        Ok(())
    }
}

#[inline(always)]
fn round<S: Simd>(simd: S, row: &[f32], len: usize, runs: &mut [Run]) {
    let levels = Levels::new(simd, Quantization { scale: 1.0, zero_point: 0, dtype: DType::I8 });
    let order = u8x16::load_array(simd, [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15]);
    for (values, run) in row.chunks(len).zip(runs) {
        let early: Wide<S> = load_as(simd, values, 0, 0.0);
        let late = if values.len() > WIDTH { load_as(simd, values, WIDTH, 0.0) } else { Wide::splat(simd, 0.0) };
        let (scale, inverse) = Rounded::scales(early.abs().to_bits().max(late.abs().to_bits()).reduce_max());
        let (early, late) = (early * inverse, late * inverse);
        let total = (levels.round(early) + levels.round(late)).reduce_sum();
        (run[0], run[1]) = (scale.to_bits() as i32, total.to_bits() as i32);
        let (first, second) = cast_slice_mut::<_, u8>(&mut run[2..]).split_at_mut(WIDTH);
        levels.bytes(early).swizzle_dyn_within_blocks(order).store_slice(first);
        levels.bytes(late).swizzle_dyn_within_blocks(order).store_slice(second);
    }
}

impl NibbleProduct {
    /// # Safety
    /// These rows of these panels of the result must be the caller's alone.
    unsafe fn block(
        &self,
        left: &[Run],
        rows: Range<usize>,
        panels: Range<usize>,
        packed: &[i32],
        finish: &Finish<'_>,
    ) {
        let (runs, words) = (left.len() / rows.len(), self.weights.column_bytes() / 4);
        let sums_len = rows.len().min(CHUNK_ROWS.get()) * BAND * WIDTH;
        with_scratch(sums_len + finish.activation.map_or(0, Program::scratch_len), |scratch| {
            let (sums, formula) = scratch.split_at_mut(sums_len);
            for panel in self.weights.panels.some(panels) {
                let weights = &packed[panel.first * words..][..panel.width * words];
                let (band, stride) = (finish.band(panel.first, panel.columns), panel.columns.next_multiple_of(WIDTH));
                for own in parts(rows.len(), CHUNK_ROWS.get()) {
                    if interrupt::stops_after(own.len().max(4) * panel.width * self.blocks.depth / 2) {
                        return;
                    }
                    let sums = &mut sums[..own.len() * stride];
                    let tile = Tile {
                        blocks: self.blocks,
                        left: &left[own.start * runs..own.end * runs],
                        runs,
                        weights,
                        stride,
                    };
                    match panel.vectors {
                        1 => vectorized!(self.cpu.isa, simd => tile.multiply::<_, 1>(simd, sums)),
                        2 => vectorized!(self.cpu.isa, simd => tile.multiply::<_, 2>(simd, sums)),
                        3 => vectorized!(self.cpu.isa, simd => tile.multiply::<_, 3>(simd, sums)),
                        _ => vectorized!(self.cpu.isa, simd => tile.multiply::<_, 4>(simd, sums)),
                    }
                    let (first_row, lines) = (rows.start + own.start, cast_slice_mut::<_, Line>(sums));
                    // SAFETY: the caller's duty.
                    unsafe { finish.run(&band, Sums { first_row, lines, totals: &[], ahead: panel.columns }, formula) };
                }
            }
        });
    }
}

#[derive(Clone, Copy)]
struct Tile<'a> {
    blocks: Blocks,
    left: &'a [Run],
    /// In a row.
    runs: usize,
    weights: &'a [i32],
    /// From one row's sums to the next one's.
    stride: usize,
}

impl Tile<'_> {
    #[inline(always)]
    fn multiply<S: Nibbles, const VECTORS: usize>(mut self, simd: S, mut sums: &mut [f32]) {
        while !sums.is_empty() {
            let rows = match sums.len() / self.stride {
                4.. if const { S::f32s::LEN == 16 } => self.rows::<S, 4, VECTORS>(simd, sums),
                2.. => self.rows::<S, 2, VECTORS>(simd, sums),
                _ => self.rows::<S, 1, VECTORS>(simd, sums),
            };
            (self.left, sums) = (&self.left[rows * self.runs..], &mut sums[rows * self.stride..]);
        }
    }

    /// Does the first rows, and says how many. Σ a (w − z) is Σ a w − z Σ a.
    #[inline(always)]
    fn rows<S: Nibbles, const ROWS: usize, const VECTORS: usize>(self, simd: S, out: &mut [f32]) -> usize {
        let (lanes, blocks) = (S::f32s::LEN, self.blocks);
        let (width, octets, left) = (VECTORS * lanes, blocks.run() / 8, &self.left[..ROWS * self.runs]);
        let vector = |line: &[i32], at: usize| S::i32s::from_slice(simd, &line[at * lanes..][..lanes]);
        let (mut totals, mut index) = ([[splat(simd, 0.0); VECTORS]; ROWS], 0);
        for block in self.weights.chunks_exact(blocks.block_words() * width) {
            let (header, levels) = block.split_at(blocks.header_words() * width);
            for levels in levels.chunks_exact(octets * width).take(self.runs - index) {
                let mut own = [&left[index]; ROWS];
                own.iter_mut().enumerate().for_each(|(row, run)| *run = &left[row * self.runs + index]);
                let mut sums = [[S::i32s::splat(simd, 0); VECTORS]; ROWS];
                for (octet, line) in (0..Rounded::MOST / 8).zip(levels.chunks_exact(width)) {
                    for at in 0..VECTORS {
                        if at * lanes % 16 == 0 {
                            prefetch(line.as_ptr().wrapping_add(AHEAD + at * lanes));
                        }
                        let words = vector(line, at);
                        let nibbles = [words & 0x0F0F_0F0F, (words >> 4) & 0x0F0F_0F0F];
                        for (sums, run) in sums.iter_mut().zip(own) {
                            sums[at] = simd.add_octet(sums[at], [run[2 + 2 * octet], run[3 + 2 * octet]], nibbles);
                        }
                    }
                }
                for at in 0..VECTORS {
                    let scales: S::f32s = vector(header, at).bitcast();
                    let zeros: S::f32s =
                        if blocks.has_zero_points { vector(header, VECTORS + at).bitcast() } else { splat(simd, 8.0) };
                    for ((totals, sums), run) in totals.iter_mut().zip(&sums).zip(own) {
                        let [scale, total] = [run[0], run[1]].map(|bits| f32::from_bits(bits as u32));
                        let centred = (-zeros).mul_add(splat(simd, total), simd.total(sums[at]).to_float::<S::f32s>());
                        totals[at] = (centred * scales).mul_add(splat(simd, scale), totals[at]);
                    }
                }
                index += 1;
            }
        }
        for (totals, out) in totals.iter().zip(out.chunks_exact_mut(self.stride)) {
            totals.iter().zip(out.chunks_exact_mut(lanes)).for_each(|(total, out)| total.store_slice(out));
        }
        ROWS
    }
}

trait Nibbles: Simd {
    /// Adds two quads of signed bytes times each lane's two quads of nibbles, to sums in the set's own form.
    #[inline(always)]
    fn add_octet(self, mut sums: Self::i32s, quads: [i32; 2], nibbles: [Self::i32s; 2]) -> Self::i32s {
        for (quad, nibbles) in quads.into_iter().zip(nibbles) {
            let (left, right): (Self::i16s, Self::i16s) = (Self::i32s::splat(self, quad).bitcast(), nibbles.bitcast());
            let pairs = ((left << 8) >> 8) * (right & 0xFF) + (left >> 8) * (right >> 8);
            sums = (sums.bitcast::<Self::i16s>() + pairs).bitcast();
        }
        sums
    }

    /// Each half of a lane has 16 products of at most 127 × 15, which fit.
    #[inline(always)]
    fn total(self, sums: Self::i32s) -> Self::i32s {
        ((sums << 16) >> 16) + (sums >> 16)
    }
}

impl Nibbles for Baseline {}

#[cfg(target_arch = "x86_64")]
impl Nibbles for fearless_simd::Avx2 {
    #[inline(always)]
    fn add_octet(self, sums: Self::i32s, quads: [i32; 2], nibbles: [Self::i32s; 2]) -> Self::i32s {
        // SAFETY: `self` proves AVX2.
        let sums = unsafe {
            let even = _mm256_maddubs_epi16(nibbles[0].into(), _mm256_set1_epi32(quads[0]));
            let odd = _mm256_maddubs_epi16(nibbles[1].into(), _mm256_set1_epi32(quads[1]));
            _mm256_add_epi16(sums.into(), _mm256_add_epi16(even, odd))
        };
        fearless_simd::SimdFrom::simd_from(self, sums)
    }

    #[inline(always)]
    fn total(self, sums: Self::i32s) -> Self::i32s {
        fearless_simd::SimdIntWiden::pairwise_widening_add(sums.bitcast::<Self::i16s>())
    }
}

#[cfg(target_arch = "x86_64")]
impl Nibbles for fearless_simd::Avx512 {
    #[inline(always)]
    fn add_octet(self, sums: Self::i32s, quads: [i32; 2], nibbles: [Self::i32s; 2]) -> Self::i32s {
        // SAFETY: Ice Lake's AVX-512, which `self` proves, has VNNI.
        let sums = unsafe {
            let sums = _mm512_dpbusd_epi32(sums.into(), nibbles[0].into(), _mm512_set1_epi32(quads[0]));
            _mm512_dpbusd_epi32(sums, nibbles[1].into(), _mm512_set1_epi32(quads[1]))
        };
        fearless_simd::SimdFrom::simd_from(self, sums)
    }

    #[inline(always)]
    fn total(self, sums: Self::i32s) -> Self::i32s {
        sums
    }
}
