//! Quantises a band of rows, and takes each panel down it.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use millrace_ir::{Result, Threshold};
use millrace_ops::fused::{BLOCK, IntegerLinear};
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::weights::Weights;
use super::{Ahead, Block, Line, Sums, TILE_ROWS, Tile, WIDTH};
use crate::formula::Program;
use crate::gemm::Epilogue;
use crate::kernels::{Operands, epilogue};
use crate::memory::{SharedOut, admit_scratch, part, parts, with_scratch};
use crate::pool::Pool;
use crate::simd::{Simd, SimdBase, Wide, load_as, prefetch, prefetch_to_write, store, vectorized};
use crate::streams::{self, Fetch, STREAMS};
use crate::{Cpu, interrupt};

/// The blocks of activations that stay in the second-level cache while the panels pass, and the most rows.
const BAND_BLOCKS: Threshold = Threshold::new(4800, 12);
const BAND_ROWS: usize = 120;
/// Up to this many rows, the weights are read as several streams.
const FEW_ROWS: Threshold = Threshold::new(20, 6);
/// How far ahead of itself a lone tile asks for weights.
const NEAR_BYTES: usize = 512;
/// The multiply-adds in FP32 that take as long as quantising one activation.
const QUANTIZING_WORK: usize = 16;

struct Product {
    weights: Weights,
    activation: Option<Program>,
}

pub fn choose(cpu: &Cpu, linear: &IntegerLinear, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let activation = Program::of_activation(linear.activation.as_ref())?;
    Some(Box::new(Product { weights: Weights::new(cpu, linear.groups, operands[1]?)?, activation }))
}

impl Kernel for Product {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        Some(self.weights.packing(1))
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (Weights { cpu, groups, columns, .. }, x) = (&self.weights, operands.get(0)?.data::<f32>());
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
            fetch: Fetch::of(cpu, operands),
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
    fetch: Fetch,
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
                let first_row = rows.start + own.start;
                with_scratch(
                    self.sums_len(own.len()) + self.epilogue.activation.map_or(0, Program::scratch_len),
                    |scratch| {
                        vectorized!(self.weights.cpu.isa, simd => {
                            // SAFETY: each task has its own part of the caller's rows.
                            unsafe { self.sweep(simd, first_row, blocks, panels, scratch) }
                        });
                    },
                );
            });
        });
    }

    fn streams(&self, rows: usize) -> usize {
        if rows <= FEW_ROWS.get() { STREAMS } else { self.weights.method.tile_panels() }
    }

    /// The floats that the sums of a round take.
    fn sums_len(&self, rows: usize) -> usize {
        self.streams(rows) * rows * WIDTH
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
        self.weights.method.quantize(values, self.weights.groups.zero(), into);
    }

    /// # Safety
    /// The results of these rows and panels must be the caller's alone.
    #[inline(always)]
    unsafe fn sweep<S: Simd>(
        &self,
        simd: S,
        first_row: usize,
        blocks: &[Block],
        panels: Range<usize>,
        scratch: &mut [f32],
    ) {
        let (Weights { method, groups, columns, .. }, each) = (self.weights, self.blocks_per_row);
        let (rows, panel_bytes) = (blocks.len() / each, groups.row_words() * size_of::<Line>());
        let tiles: Vec<_> = parts(rows, method.tile_rows()).collect();
        // The tiles share out asking for each stream's next panel. One alone has no time to spare, and looks less far.
        let is_alone = tiles.len() == 1;
        let (distance, fetch) = if is_alone { (NEAR_BYTES, self.fetch) } else { (panel_bytes, Fetch::default()) };
        let step = (groups.span_words() * size_of::<Line>()).div_ceil(2 * tiles.len());
        let (sums, formula) = scratch.split_at_mut(self.sums_len(rows));
        let sums: &mut [Sums] = cast_slice_mut(sums);
        for round in streams::rounds(panels, self.streams(rows)) {
            if interrupt::stops_after(round.len() * rows.max(TILE_ROWS) * groups.depth * WIDTH / 2) {
                return;
            }
            let mut spans = [&[][..]; STREAMS];
            for (spans, &panel) in spans.iter_mut().zip(&*round) {
                *spans = &self.weights.panel(self.packed, panel)[1..];
            }
            let sums = &mut sums[..round.len() * rows];
            sums.fill([0.0; WIDTH]);
            let of_tile = |own: &Range<usize>| own.start * round.len()..own.end * round.len();
            for (index, own) in tiles.iter().enumerate() {
                for &panel in &*round {
                    for at in own.clone().map(|row| (first_row + row) * columns + panel * WIDTH) {
                        prefetch_to_write(self.out.start().wrapping_add(at));
                        self.epilogue.residual.inspect(|residual| prefetch(residual.as_ptr().wrapping_add(at)));
                    }
                }
                let (blocks, panels) = (&blocks[own.start * each..own.end * each], &spans[..round.len()]);
                let ahead = Ahead { start: distance + index * each * step, step, fetch };
                let (tile, sums) = (Tile { blocks, rows: own.len(), panels, ahead }, &mut sums[of_tile(own)]);
                if groups.bits == 8 { method.multiply::<8>(tile, sums) } else { method.multiply::<4>(tile, sums) }
            }
            // With one panel, the tiles' sums lie as one tile's would.
            let whole = 0..rows;
            for own in if round.len() == 1 { std::slice::from_ref(&whole) } else { &tiles } {
                for (at, &panel) in round.iter().enumerate() {
                    let sums = &mut sums[of_tile(own)][at * own.len()..][..own.len()];
                    // SAFETY: the caller's duty.
                    unsafe { self.finish(simd, first_row + own.start, panel, sums, formula) };
                }
            }
        }
    }

    /// Gives some rows' sums their columns' scales and the epilogue, and writes them.
    ///
    /// # Safety
    /// As for [`Launch::sweep`].
    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, simd: S, first_row: usize, panel: usize, sums: &mut [Sums], scratch: &mut [f32]) {
        let (first, stride, Epilogue { bias, residual, activation }) =
            (panel * WIDTH, self.weights.columns, self.epilogue);
        let scales = Wide::from_slice(simd, cast_slice(&self.weights.panel(self.packed, panel)[0]));
        let bias = load_as::<S, Wide<S>>(simd, bias.map_or(&[0.0; WIDTH], |bias| &bias[first..]), 0, 0.0);
        // SAFETY: the caller's duty.
        let out =
            |row: usize| unsafe { self.out.range(row * stride + first..row * stride + stride.min(first + WIDTH)) };
        for (row, sums) in (first_row..).zip(&mut *sums) {
            let mut sum = Wide::from_slice(simd, sums) * scales + bias;
            if let Some(residual) = residual {
                sum += load_as::<S, Wide<S>>(simd, residual, row * stride + first, 0.0);
            }
            if activation.is_some() { sum.store_slice(sums) } else { store(sum, out(row), 0) }
        }
        if let Some(program) = activation {
            program.run_in_place(self.weights.cpu.isa, sums.as_flattened_mut(), scratch);
            for (row, sums) in (first_row..).zip(sums) {
                store(Wide::from_slice(simd, sums), out(row), 0);
            }
        }
    }
}
