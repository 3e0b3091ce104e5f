//! Quantises a band of rows, and takes each panel down it.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use millrace_ir::{Result, Threshold};
use millrace_ops::fused::{BLOCK, IntegerLinear};
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::weights::Weights;
use super::{Block, Line, Sums, TILE_ROWS, Tile, WIDTH, portable};
use crate::formula::Program;
use crate::gemm::Epilogue;
use crate::kernels::{Operands, epilogue};
use crate::memory::{SharedOut, admit_scratch, part, parts, with_scratch};
use crate::pool::Pool;
use crate::simd::{Simd, SimdBase, Wide, load_as, prefetch, prefetch_to_write, store, vectorized};
use crate::streams::{self, STREAMS};
use crate::{Cpu, interrupt};

/// The blocks of activations that stay in the second-level cache while the panels pass, and the most rows.
const BAND_BLOCKS: Threshold = Threshold::new(4800, 12);
const BAND_ROWS: usize = 120;
/// Up to this many rows, the weights are read as several streams.
const FEW_ROWS: Threshold = Threshold::new(10, 2);
/// The multiply-adds in FP32 that take as long as quantising one activation.
const QUANTIZING_WORK: usize = 16;

struct Product {
    weights: Weights,
    activation: Option<Program>,
}

pub fn choose(cpu: &Cpu, linear: &IntegerLinear, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let activation = linear.activation.as_ref().map_or(Some(None), |formula| Program::new(formula).map(Some))?;
    Some(Box::new(Product { weights: Weights::new(cpu, linear.groups, operands[1]?)?, activation }))
}

impl Kernel for Product {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        Some(self.weights.packing(1))
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (Weights { cpu, groups, columns }, x) = (&self.weights, operands.get(0)?.data::<f32>());
        let (rows, blocks_per_row) = (x.len() / groups.depth, 2 * groups.spans());
        let threads = cpu.pool.threads_for(rows.max(TILE_ROWS).saturating_mul(groups.depth * columns / 2));
        let band_rows = (BAND_BLOCKS.get() / blocks_per_row).clamp(TILE_ROWS, BAND_ROWS);
        let bands = rows.div_ceil(band_rows);
        // With enough bands each thread quantises its own. Otherwise all share the rows, and part the columns.
        let by_rows = threads == 1 || bands >= 2 * threads;
        let (held_rows, holders) = if by_rows { (rows.min(band_rows), threads) } else { (rows, 1) };
        admit_scratch(&mut results[0], held_rows * blocks_per_row * size_of::<Block>() / 4, holders)?;
        let launch = Launch {
            weights: &self.weights,
            x,
            blocks_per_row,
            packed: cast_slice(operands.get(1)?.bytes()),
            epilogue: epilogue(operands, &self.activation),
            out: SharedOut::new(results[0].data()?),
        };
        if by_rows {
            let (tiles, bands) = (rows.div_ceil(TILE_ROWS), bands.next_multiple_of(threads));
            cpu.pool.run(bands, &|band| {
                let tiles = part(tiles, bands, band);
                let rows = tiles.start * TILE_ROWS..rows.min(tiles.end * TILE_ROWS);
                // SAFETY: each task has its own rows.
                unsafe { launch.run(&Pool::inline(), rows, 1, 1) };
            });
        } else {
            let wanted =
                if rows <= FEW_ROWS.get() { streams::tasks(threads, self.weights.panels()) } else { 4 * threads };
            // SAFETY: the product has the whole result to itself.
            unsafe { launch.run(&cpu.pool, 0..rows, bands, wanted.div_ceil(bands).min(self.weights.panels())) };
        }
        Ok(())
    }
}

struct Launch<'a> {
    weights: &'a Weights,
    x: &'a [f32],
    blocks_per_row: usize,
    packed: &'a [Line],
    epilogue: Epilogue<'a>,
    out: SharedOut<'a>,
}

impl Launch<'_> {
    /// Quantises these rows, and multiplies them in a task for each band and each strip of panels.
    ///
    /// # Safety
    /// These rows of the result must be the caller's alone.
    unsafe fn run(&self, pool: &Pool, rows: Range<usize>, bands: usize, strips: usize) {
        if rows.is_empty() {
            return;
        }
        let (depth, each) = (self.weights.groups.depth, self.blocks_per_row);
        with_scratch(rows.len() * each * size_of::<Block>() / 4, |blocks| {
            let blocks: &mut [Block] = cast_slice_mut(blocks);
            pool.split(blocks, each, QUANTIZING_WORK * rows.len() * depth, &|first, blocks| {
                self.quantize_rows(&self.x[(rows.start + first) * depth..][..blocks.len() / each * depth], blocks);
            });
            pool.run(bands * strips, &|task| {
                let (own, panels) = (part(rows.len(), bands, task / strips), self.weights.panels());
                let (blocks, panels) = (&blocks[own.start * each..own.end * each], part(panels, strips, task % strips));
                // SAFETY: each task has its own part of the caller's rows.
                vectorized!(self.weights.cpu.isa, simd => unsafe { self.sweep(simd, rows.start + own.start, blocks, panels) });
            });
        });
    }

    fn quantize_rows(&self, x: &[f32], blocks: &mut [Block]) {
        let depth = self.weights.groups.depth;
        if depth == self.blocks_per_row * BLOCK {
            return self.quantize(x.as_chunks().0, blocks);
        }
        for (row, blocks) in x.chunks_exact(depth).zip(blocks.chunks_exact_mut(self.blocks_per_row)) {
            let ((whole, rest), mut padded) = (row.as_chunks(), [[0.0; BLOCK]; 2]);
            let (blocks, last) = blocks.split_at_mut(whole.len());
            padded[0][..rest.len()].copy_from_slice(rest);
            self.quantize(whole, blocks);
            self.quantize(&padded, last);
        }
    }

    fn quantize(&self, values: &[[f32; BLOCK]], into: &mut [Block]) {
        #[cfg(target_arch = "x86_64")]
        if !matches!(self.weights.cpu.isa, crate::Isa::Baseline(_)) {
            // SAFETY: every other set includes AVX2.
            return unsafe { super::avx2::quantize(values, self.weights.groups.zero(), into) };
        }
        portable::quantize(values, self.weights.groups.zero(), into);
    }

    /// # Safety
    /// The results of these rows and panels must be the caller's alone.
    #[inline(always)]
    unsafe fn sweep<S: Simd>(&self, simd: S, first_row: usize, blocks: &[Block], panels: Range<usize>) {
        let Weights { cpu, groups, columns } = self.weights;
        let (rows, spans, span_lines) = (blocks.len() / self.blocks_per_row, groups.spans(), groups.span_words());
        // A few rows take turns at several panels, a span at a time.
        let (streams, turn_spans) = if rows <= FEW_ROWS.get() { (STREAMS, 1) } else { (1, spans) };
        let (turn_lines, formula_len) =
            (turn_spans * span_lines, self.epilogue.activation.map_or(0, Program::scratch_len));
        let (tiles, share): (Vec<_>, _) =
            (parts(rows, TILE_ROWS).collect(), turn_lines.div_ceil(rows.div_ceil(TILE_ROWS)));
        with_scratch(streams * rows * WIDTH + formula_len, |scratch| {
            simd.vectorize(
                #[inline(always)]
                || {
                    let (formula, sums) = scratch.split_at_mut(formula_len);
                    let sums: &mut [Sums] = cast_slice_mut(sums);
                    for round in streams::rounds(panels, streams) {
                        if interrupt::stops_after(round.len() * rows.max(TILE_ROWS) * groups.depth * WIDTH / 2) {
                            return;
                        }
                        sums.fill([0.0; WIDTH]);
                        for span in (0..spans).step_by(turn_spans) {
                            for (stream, &panel) in round.iter().enumerate() {
                                let lines =
                                    &self.weights.panel(self.packed, panel)[1 + span * span_lines..][..turn_lines];
                                for (index, own) in tiles.iter().enumerate() {
                                    // The tiles share out asking for the lines of this stream's next turn.
                                    let ahead = lines.as_ptr_range().end.wrapping_add(index * share);
                                    (0..share).for_each(|line| prefetch(ahead.wrapping_add(line)));
                                    for row in own.clone().filter(|_| span == 0) {
                                        let at = (first_row + row) * columns + panel * WIDTH;
                                        prefetch_to_write(self.out.start().wrapping_add(at));
                                        self.epilogue.residual.inspect(|it| prefetch(it.as_ptr().wrapping_add(at)));
                                    }
                                    let blocks = &blocks[own.start * self.blocks_per_row + 2 * span..];
                                    let tile = Tile { blocks, blocks_per_row: self.blocks_per_row, spans: lines };
                                    let sums = &mut sums[stream * rows + own.start..][..own.len()];
                                    if groups.bits == 8 {
                                        multiply::<S, 8>(tile, sums)
                                    } else {
                                        multiply::<S, 4>(tile, sums)
                                    }
                                }
                            }
                        }
                        for (&panel, sums) in round.iter().zip(sums.chunks_exact_mut(rows)) {
                            self.add_addends(simd, first_row, panel, sums);
                            if let Some(program) = self.epilogue.activation {
                                program.run_in_place(cpu.isa, sums.as_flattened_mut(), formula);
                            }
                            for (row, sums) in (first_row..).zip(sums) {
                                let start = row * columns + panel * WIDTH;
                                // SAFETY: the caller's duty.
                                let out = unsafe { self.out.range(start..start + WIDTH.min(columns - panel * WIDTH)) };
                                store(Wide::from_slice(simd, sums), out, 0);
                            }
                        }
                    }
                },
            )
        });
    }

    /// Gives the sums their columns' scales, the bias and the residual.
    #[inline(always)]
    fn add_addends<S: Simd>(&self, simd: S, first_row: usize, panel: usize, sums: &mut [Sums]) {
        let (first, Epilogue { bias, residual, .. }) = (panel * WIDTH, self.epilogue);
        let scales = Wide::from_slice(simd, cast_slice(&self.weights.panel(self.packed, panel)[0]));
        let bias = load_as::<S, Wide<S>>(simd, bias.map_or(&[], |bias| &bias[first..]), 0, 0.0);
        for (row, sums) in (first_row..).zip(sums) {
            let mut sum = Wide::from_slice(simd, sums) * scales + bias;
            if let Some(residual) = residual {
                sum += load_as::<S, Wide<S>>(simd, residual, row * self.weights.columns + first, 0.0);
            }
            sum.store_slice(sums);
        }
    }
}

#[inline(always)]
fn multiply<S: Simd, const BITS: usize>(tile: Tile<'_>, sums: &mut [Sums]) {
    #[cfg(target_arch = "x86_64")]
    if const { S::f32s::LEN >= 8 } {
        // SAFETY: only AVX2 and AVX-512 have such vectors.
        return unsafe { super::avx2::multiply::<BITS>(tile, sums) };
    }
    portable::multiply::<BITS>(tile, sums);
}
