//! Matrix products on packed panels, with their epilogues.
//!
//! Every element is one chain of multiply-adds in the order of depth, starting from its bias. Blocking only decides
//! where that chain pauses, so it never changes the result.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod chain;
mod few_rows;
mod one_row;
mod pack;
mod packed;
mod tile;

use std::ops::Range;

pub use chain::{Chain, Shaped, Streams, tile_rows, with_shape};
use chain::{MAX_ROWS, MAX_VECTORS};
pub use pack::{Panel, Panels, Strided, copy_rows, pack_panel};
pub use packed::Packed;
use tile::{Ahead, Rows, Tile};

use millrace_ir::Threshold;
use millrace_ops::fused::Encoding;

use crate::formula::Program;
use crate::maths::at_least;
use crate::memory::{SharedOut, part, parts, with_scratch};
use crate::pool::Pool;
use crate::simd::{MAX_LANES, Simd, SimdBase, load, splat, store, vectorized, with_isa};
use crate::{interrupt, streams};

/// The depth of one pass over a block, and the floats of the left operand that a pass reads. Together with two
/// panels, they stay in a second-level cache of 512 KiB.
const PASS_DEPTH: Threshold = Threshold::new(768, 10);
const PASS_FLOATS: Threshold = Threshold::new(56 << 10, 1);
const BLOCK_COLUMNS: Threshold = Threshold::new(768, 8);
/// With so many rows each, threads keep to their own from step to step, and all read up to so many weights.
const OWN_ROWS: Threshold = Threshold::new(48, 12);
const SHARED_WEIGHTS: usize = 1 << 19;
/// Blocks are cut at multiples of this, which every tile's height divides.
const BAND_ROWS: usize = 12;
const MAX_WIDTH: usize = MAX_VECTORS * MAX_LANES;

/// The left operand. Each row is a few segments of equal length, which lets a convolution point at its pixels where
/// they lie.
pub trait Left: Sync {
    fn segments(&self) -> usize {
        1
    }

    /// Floats that `point` needs for each row, if it has to assemble rows.
    fn staging(&self) -> usize {
        0
    }

    /// Gives `found` the segments of these rows, in order.
    fn point<'s>(&'s self, rows: Range<usize>, staging: &'s mut [f32], found: &mut Segments<'s>);
}

pub struct Segments<'s> {
    len: usize,
    starts: Vec<*const f32>,
    borrow: std::marker::PhantomData<&'s [f32]>,
}

impl<'s> Segments<'s> {
    /// Adds the segment with which `elements` begins.
    pub fn push(&mut self, elements: &'s [f32]) {
        self.starts.push(elements[..self.len].as_ptr());
    }
}

/// A left operand whose rows are contiguous.
pub struct Matrix<'a> {
    pub elements: &'a [f32],
    pub stride: usize,
}

impl Left for Matrix<'_> {
    fn point<'s>(&'s self, rows: Range<usize>, _: &'s mut [f32], found: &mut Segments<'s>) {
        rows.for_each(|row| found.push(&self.elements[row * self.stride..]));
    }
}

/// `activation(product + bias + residual)`. The residual is laid out as the result is.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    pub residual: Option<&'a [f32]>,
    pub activation: Option<&'a Program>,
}

pub struct Product<'a> {
    pub rows: usize,
    pub left: &'a dyn Left,
    /// Its depth is not 0.
    pub panels: Panels,
    pub packed: Packed<'a>,
    pub epilogue: Epilogue<'a>,
    pub out: SharedOut<'a>,
    pub out_stride: usize,
}

/// A stretch of the depth: some whole segments, or part of one.
#[derive(Clone, Copy)]
struct Pass {
    segment: usize,
    segments: usize,
    offset: usize,
    len: usize,
}

/// The most bands of rows in a block.
fn block_bands(panels: Panels) -> usize {
    let depth = panels.depth.div_ceil(panels.depth.div_ceil(PASS_DEPTH.get()));
    (PASS_FLOATS.get() / depth / BAND_ROWS).clamp(1, 12)
}

/// In floats, the most that one thread holds of a left operand with so many rows: copies of some, and pointers to them.
pub fn left_scratch_len(left: &dyn Left, rows: usize, panels: Panels) -> usize {
    let pointers = left.segments() * size_of::<*const f32>() / size_of::<f32>();
    rows.min(block_bands(panels) * BAND_ROWS) * (left.staging() + pointers)
}

impl Product<'_> {
    /// # Safety
    /// Nothing else may use this product's elements of `out` meanwhile.
    pub unsafe fn run(&self, pool: &Pool) {
        let (bands, panels) = (self.rows.div_ceil(BAND_ROWS), self.panels.count());
        // With few rows, reading the weights is what takes the time.
        let work = self.rows.max(MAX_ROWS).saturating_mul(self.panels.len());
        if self.has_few_rows() {
            let tasks = streams::tasks(pool.threads_for(work), panels);
            // SAFETY: each task has its own panels.
            return pool.run(tasks, &|task| unsafe { self.block(0..self.rows, part(panels, tasks, task)) });
        }
        let (wanted, threads) = (pool.tasks_for(work), pool.threads_for(work));
        let mut row_blocks = bands.div_ceil(block_bands(self.panels));
        let mut column_blocks = self.panels.columns.div_ceil(BLOCK_COLUMNS.get());
        // Threads part along the larger operand, so that it is the smaller one which both of them read.
        let is_tall = self.rows >= self.panels.columns;
        let by_rows = is_tall || (self.rows >= OWN_ROWS.get() * threads && self.panels.len() <= SHARED_WEIGHTS);
        if is_tall {
            row_blocks = row_blocks.max(wanted.div_ceil(column_blocks).min(bands.div_ceil(2)));
        }
        if by_rows {
            row_blocks = row_blocks.next_multiple_of(threads).min(bands);
        }
        column_blocks = column_blocks.max(wanted.div_ceil(row_blocks.max(1)));
        // Or the last of a few long tasks would leave the other threads idle.
        while !by_rows && !(row_blocks * column_blocks).is_multiple_of(threads) {
            column_blocks += 1;
        }
        let column_blocks = column_blocks.min(panels);
        pool.run(row_blocks * column_blocks, &|task| {
            let (row_block, column_block) = match by_rows || row_blocks > 3 {
                true => (task / column_blocks, task % column_blocks),
                false => (task % row_blocks, task / row_blocks),
            };
            // SAFETY: the blocks are disjoint.
            unsafe { self.block(self.row_block(row_blocks, row_block), part(panels, column_blocks, column_block)) };
        });
    }

    /// Computes the whole product on this thread.
    ///
    /// # Safety
    /// As for [`Product::run`].
    pub unsafe fn run_here(&self) {
        let blocks = self.rows.div_ceil(block_bands(self.panels) * BAND_ROWS);
        // SAFETY: the caller's duty.
        (0..blocks).for_each(|block| unsafe { self.block(self.row_block(blocks, block), 0..self.panels.count()) });
    }

    fn row_block(&self, count: usize, index: usize) -> Range<usize> {
        let bands = part(self.rows.div_ceil(BAND_ROWS), count, index);
        bands.start * BAND_ROWS..self.rows.min(bands.end * BAND_ROWS)
    }

    fn passes(&self) -> impl Iterator<Item = Pass> + Clone {
        let segments = self.left.segments();
        let len = self.panels.depth / segments;
        let (cuts, groups) = (len.div_ceil(PASS_DEPTH.get()), segments.div_ceil((PASS_DEPTH.get() / len).max(1)));
        (0..groups * cuts).map(move |pass| {
            let (group, cut) = (part(segments, groups, pass / cuts), part(len, cuts, pass % cuts));
            Pass { segment: group.start, segments: group.len(), offset: cut.start, len: cut.len() }
        })
    }

    /// # Safety
    /// The results of these rows and panels must be the caller's alone.
    unsafe fn block(&self, rows: Range<usize>, panels: Range<usize>) {
        if interrupt::has_stopped() {
            return;
        }
        let columns = self.panels.span(panels.clone());
        let end = (rows.end - 1) * self.out_stride + columns.end;
        let Epilogue { bias, residual, activation } = self.epilogue;
        assert!(end <= self.out.len() && residual.is_none_or(|residual| end <= residual.len()));
        assert!(self.packed.holds(self.panels) && bias.is_none_or(|bias| columns.end <= bias.len()));

        with_scratch(rows.len() * self.left.staging(), |staging| {
            let count = rows.len() * self.left.segments();
            let len = self.panels.depth / self.left.segments();
            let mut left = Segments { len, starts: Vec::with_capacity(count), borrow: std::marker::PhantomData };
            self.left.point(rows.clone(), staging, &mut left);
            assert_eq!(left.starts.len(), count);
            let (isa, is_narrow) = (self.panels.isa, self.packed.is_narrow());
            if self.has_few_rows() {
                // SAFETY: each row is one segment, and the caller owns the block's results.
                return with_isa!(isa, simd => unsafe { self.stream(simd, rows.start, &left.starts, panels) });
            }
            if matches!(self.packed.encoding, Encoding::Blocks(_)) && count == 1 {
                // SAFETY: the one segment is the whole row, and the caller owns the block's results.
                let (x, out) = unsafe {
                    (std::slice::from_raw_parts(left.starts[0], len), self.out.range(end - columns.len()..end))
                };
                return vectorized!(isa, simd => self.row(simd, rows.start, x, panels, out));
            }
            let widest = self.panels.depth.min(PASS_DEPTH.get()) * isa.lanes() * isa.tile_vectors();
            with_scratch(if is_narrow { widest } else { 0 }, |widened| {
                // SAFETY: all bounds were just checked, and the caller owns the block's results.
                with_isa!(isa, simd => unsafe { self.sweep(simd, &left, rows.clone(), panels, widened) });
            });
        });

        let Some(program) = activation.filter(|program| !program.is_relu()) else { return };
        with_scratch(program.scratch_len(), |scratch| {
            let (runs, len) = if columns.len() == self.out_stride {
                (1, rows.len() * columns.len())
            } else {
                (rows.len(), columns.len())
            };
            for start in (rows.start..).take(runs).map(|row| row * self.out_stride + columns.start) {
                // SAFETY: these are the block's own results.
                program.run_in_place(self.panels.isa, unsafe { self.out.range(start..start + len) }, scratch);
            }
        });
    }

    /// Multiplies one row by panels of weights in blocks, whose columns `out` has.
    #[inline(always)]
    fn row<S: Simd>(&self, simd: S, row: usize, x: &[f32], panels: Range<usize>, mut out: &mut [f32]) {
        let (lanes, Epilogue { bias, residual, activation }) = (S::f32s::LEN, self.epilogue);
        for panel in self.panels.some(panels) {
            if interrupt::stops_after(MAX_ROWS * x.len() * panel.width) {
                return;
            }
            let mut sums = [splat(simd, 0.0); MAX_VECTORS];
            for (vector, sum) in sums.iter_mut().enumerate() {
                if let Some(bias) = bias.filter(|_| vector < panel.vectors) {
                    *sum = load(simd, bias, panel.first + vector * lanes, 0.0);
                }
            }
            self.packed.add_row(simd, self.panels, panel, x, &mut sums);
            for (vector, mut sum) in sums.into_iter().enumerate().take(panel.vectors) {
                if let Some(residual) = residual {
                    sum += load(simd, residual, row * self.out_stride + panel.first + vector * lanes, 0.0);
                }
                let sum = if activation.is_some_and(Program::is_relu) { at_least(sum, splat(simd, 0.0)) } else { sum };
                store(sum, out, vector * lanes);
            }
            out = &mut out[panel.columns..];
        }
    }

    /// Takes each panel down all the block's rows, while the tiles share out fetching the next one.
    ///
    /// # Safety
    /// As for [`Product::block`], which must have checked the bounds.
    unsafe fn sweep<S: Simd>(
        &self,
        simd: S,
        left: &Segments<'_>,
        rows: Range<usize>,
        panels: Range<usize>,
        widened: &mut [f32],
    ) {
        static ZEROS: [f32; MAX_WIDTH] = [0.0; MAX_WIDTH];
        let segments_per_row = self.left.segments();
        let start_of = |panel: Panel, from: usize| self.packed.start(self.panels, panel, from);
        let bits = (8 * self.packed.encoding.bytes(self.panels.depth)).div_ceil(self.panels.depth);
        let relu = self.epilogue.activation.is_some_and(Program::is_relu);
        let panels = self.panels.some(panels);
        for pass in self.passes() {
            let (from, depth) = (pass.segment * left.len + pass.offset, pass.segments * pass.len);
            let last = from + depth == self.panels.depth;
            let later = panels.clone().skip(1).map(|panel| start_of(panel, from));
            let mut later = later.chain(panels.clone().filter(|_| !last).map(|panel| start_of(panel, from + depth)));
            for panel in panels.clone() {
                if interrupt::stops_after(rows.len() * depth * panel.width) {
                    return;
                }
                // What follows the last panel is the next task's, or the next step's.
                let next = later.next().unwrap_or(start_of(panel, self.panels.depth));
                let tiles = parts(rows.len(), tile_rows::<S>(panel.vectors));
                let ahead = Ahead::new(next, depth, (panel.width * bits).div_ceil(8), tiles.len());
                let right = self.packed.rows(simd, self.panels, panel, from..from + depth, widened);
                let bias = self.epilogue.bias.map_or(ZEROS.as_ptr(), |bias| bias[panel.first..].as_ptr());
                let residual = self.epilogue.residual.filter(|_| last);
                for (index, own) in tiles.enumerate() {
                    let (count, at) = (own.len(), (rows.start + own.start) * self.out_stride + panel.first);
                    let out = self.out.start().wrapping_add(at);
                    let mut tile = Tile {
                        left: left.starts[own.start * segments_per_row + pass.segment..].as_ptr(),
                        segments_per_row,
                        segments: pass.segments,
                        offset: pass.offset,
                        len: pass.len,
                        panel: right.as_ptr(),
                        ahead: ahead.share(index, depth),
                        initial: if from == 0 {
                            Rows { start: bias, stride: 0 }
                        } else {
                            Rows { start: out, stride: self.out_stride }
                        },
                        residual: residual
                            .map(|residual| Rows { start: residual[at..].as_ptr(), stride: self.out_stride }),
                        relu: relu && last,
                        out,
                        out_stride: self.out_stride,
                    };
                    // SAFETY: `block` checked the bounds for the panel's columns.
                    unsafe {
                        if panel.columns == panel.width {
                            with_shape(simd, count, panel.vectors, &tile)
                        } else {
                            run_narrow(simd, &mut tile, count, panel)
                        }
                    };
                }
            }
        }
    }
}

/// Runs a tile of the last panel through copies that are wide enough.
#[inline(never)]
unsafe fn run_narrow<S: Simd>(simd: S, tile: &mut Tile, rows: usize, Panel { columns, vectors, .. }: Panel) {
    let (mut sums, mut residual) = ([0.0; MAX_ROWS * MAX_WIDTH], [0.0; MAX_ROWS * MAX_WIDTH]);
    let copy = |from: Rows, to: *mut f32, stride: usize| {
        // SAFETY: the tile's pointers are good for `columns` columns of `rows` rows, and so are the copies.
        (0..rows).for_each(|row| unsafe {
            to.add(row * stride).copy_from_nonoverlapping(from.start.add(row * from.stride), columns)
        });
        Rows { start: to, stride }
    };
    let (out, out_stride, wide) = (tile.out, tile.out_stride, sums.as_mut_ptr());
    tile.initial = copy(tile.initial, wide, MAX_WIDTH);
    tile.residual = tile.residual.map(|rows| copy(rows, residual.as_mut_ptr(), MAX_WIDTH));
    (tile.out, tile.out_stride) = (wide, MAX_WIDTH);
    // SAFETY: what was too narrow now points at the copies, and panels are always padded.
    unsafe { with_shape(simd, rows, vectors, tile) };
    copy(tile.initial, out, out_stride);
}
