//! Reads panels in any encoding.
//!
//! A panel of narrow weights has the layout of an FP32 one, with each column's halves or words in place of its floats.
//! One row widens blocks in registers, as a few rows do halves. More rows widen a pass of a panel once, for all their
//! tiles. All add the same terms in the same order.

use std::ops::Range;

use millrace_ops::fused::{Blocks, Encoding};

use super::chain::MAX_VECTORS;
use super::pack::{Panel, Panels};
use crate::halves::widen;
use crate::simd::{Bytes, Simd, SimdBase, SimdFloat, SimdInt, prefetch, splat, tile_vectors};
use crate::streams::Fetch;

/// The right operand of a product.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub encoding: Encoding,
    pub bytes: &'a [u8],
    pub fetch: Fetch,
}

/// One row's sums across a panel. Those past the panel's last vector repeat it.
pub type RowSums<S> = [<S as Simd>::f32s; MAX_VECTORS];

impl<'a> Packed<'a> {
    pub fn floats(elements: &'a [f32]) -> Self {
        Self { encoding: Encoding::F32, bytes: bytemuck::cast_slice(elements), fetch: Fetch::default() }
    }

    pub(super) fn is_narrow(self) -> bool {
        self.encoding != Encoding::F32
    }

    pub(super) fn holds(self, panels: Panels) -> bool {
        self.bytes.len() >= panels.padded_columns() * self.encoding.bytes(panels.depth)
    }

    /// Where a panel goes on after this much of its depth.
    #[inline(always)]
    pub(super) fn start(self, panels: Panels, panel: Panel, from: usize) -> *const u8 {
        let offset = panel.first * self.encoding.bytes(panels.depth) + panel.width * self.encoding.bytes(from);
        self.bytes.as_ptr().wrapping_add(offset)
    }

    #[inline(always)]
    fn panel<T: bytemuck::Pod>(self, panels: Panels, panel: Panel) -> &'a [T] {
        let column = self.encoding.bytes(panels.depth);
        bytemuck::cast_slice(&self.bytes[panel.first * column..][..panel.width * column])
    }

    /// Some of a panel's rows in FP32. Narrow ones are widened into `scratch`.
    pub(super) fn rows<'s, S: Simd>(
        self,
        simd: S,
        panels: Panels,
        panel: Panel,
        rows: Range<usize>,
        scratch: &'s mut [f32],
    ) -> &'s [f32]
    where
        'a: 's,
    {
        let elements = rows.start * panel.width..rows.end * panel.width;
        if !self.is_narrow() {
            return &self.panel(panels, panel)[elements];
        }
        let into = &mut scratch[..elements.len()];
        simd.vectorize(
            #[inline(always)]
            || match self.encoding {
                Encoding::F32 => unreachable!("FP32 is read where it lies"),
                Encoding::F16 => widen_halves::<S, true>(simd, &self.panel(panels, panel)[elements], into),
                Encoding::BF16 => widen_halves::<S, false>(simd, &self.panel(panels, panel)[elements], into),
                Encoding::Blocks(blocks) => {
                    let panel = BlockPanel { blocks, words: self.panel(panels, panel), width: panel.width };
                    match blocks.coding.bits {
                        2 => panel.widen::<S, 2>(simd, rows, into),
                        4 => panel.widen::<S, 4>(simd, rows, into),
                        _ => panel.widen::<S, 8>(simd, rows, into),
                    }
                }
            },
        );
        into
    }

    /// Adds the product of one row and a whole panel of blocks to its sums.
    #[inline(always)]
    pub(super) fn add_row<S: Simd>(self, simd: S, panels: Panels, panel: Panel, x: &[f32], sums: &mut RowSums<S>) {
        let Encoding::Blocks(blocks) = self.encoding else { unreachable!("floats are read as streams") };
        let panel = BlockPanel { blocks, words: self.panel(panels, panel), width: panel.width };
        match blocks.coding.bits {
            2 => panel.add_row::<S, 2>(simd, x, sums),
            4 => panel.add_row::<S, 4>(simd, x, sums),
            _ => panel.add_row::<S, 8>(simd, x, sums),
        }
    }
}

/// The elements of one of a row's vectors, or of its last. So one loop of a constant length serves every width.
#[inline(always)]
fn vector_of<S: Simd, T>(row: &[T], vector: usize) -> &[T] {
    &row[(vector * S::f32s::LEN).min(row.len() - S::f32s::LEN)..][..S::f32s::LEN]
}

/// Asks for as much of the next window of memory as this row takes of its own. That window is read as several
/// streams, since memory serves one at little more than half of its speed.
#[inline(always)]
fn fetch_ahead<S: Simd, T>(row: &[T]) {
    const LINE: usize = 64;
    const STREAMS: usize = 4;
    const WINDOW: usize = STREAMS * 4096;
    for line in 0..(tile_vectors::<S>() * S::f32s::LEN * size_of::<T>()).div_ceil(LINE) {
        let at = row.as_ptr().addr() + line * LINE;
        let (stream, step) = (at / LINE % STREAMS, at % WINDOW / LINE / STREAMS);
        prefetch(row.as_ptr().with_addr(at - at % WINDOW + WINDOW + stream * (WINDOW / STREAMS) + step * LINE));
    }
}

#[inline(always)]
fn widen_halves<S: Simd, const IS_F16: bool>(simd: S, halves: &[u16], into: &mut [f32]) {
    for (halves, into) in halves.chunks_exact(S::f32s::LEN).zip(into.chunks_exact_mut(S::f32s::LEN)) {
        widen::<S, IS_F16>(simd, halves).store_slice(into);
    }
}

/// A panel in which each row of words holds several depths of neighbouring columns.
#[derive(Clone, Copy)]
struct BlockPanel<'a> {
    blocks: Blocks,
    words: &'a [i32],
    width: usize,
}

/// What turns the levels of one block of a vector of columns into weights.
#[derive(Clone, Copy)]
struct Scaling<S: Simd> {
    scale: S::f32s,
    /// The weights that the level 0 stands for.
    offset: S::f32s,
}

impl<S: Simd> Scaling<S> {
    /// The weights at one of the depths that these words hold.
    #[inline(always)]
    fn weights<const BITS: usize>(self, words: S::i32s, level: usize) -> S::f32s {
        let levels = (words >> (level * BITS) as u32) & ((1 << BITS) - 1);
        levels.to_float::<S::f32s>().mul_add(self.scale, self.offset)
    }
}

impl<'a> BlockPanel<'a> {
    /// A block's header, and its rows of levels.
    #[inline(always)]
    fn block(self, index: usize) -> (&'a [i32], &'a [i32]) {
        let len = self.blocks.block_words() * self.width;
        self.words[index * len..][..len].split_at(self.blocks.header_words() * self.width)
    }

    #[inline(always)]
    fn scaling<S: Simd>(self, simd: S, header: &[i32], vector: usize) -> Scaling<S> {
        let (scales, zeros) = header.split_at(self.width);
        let scale: S::f32s = S::i32s::from_slice(simd, vector_of::<S, _>(scales, vector)).bitcast();
        let zero: S::f32s = match self.blocks.has_zero_points {
            true => S::i32s::from_slice(simd, vector_of::<S, _>(zeros, vector)).bitcast(),
            false => splat(simd, self.blocks.coding.middle()),
        };
        Scaling { scale, offset: -zero * scale }
    }

    #[inline(always)]
    fn widen<S: Simd, const BITS: usize>(self, simd: S, rows: Range<usize>, into: &mut [f32]) {
        let (lanes, per_word, block, width) = (S::f32s::LEN, 32 / BITS, self.blocks.coding.block, self.width);
        for index in rows.start / block..rows.end.div_ceil(block) {
            let (header, levels) = self.block(index);
            let depths = rows.start.max(index * block)..rows.end.min((index + 1) * block);
            for vector in 0..width / lanes {
                let scaling = self.scaling(simd, header, vector);
                for word in depths.start / per_word..depths.end.div_ceil(per_word) {
                    let at = (word - index * block / per_word) * width + vector * lanes;
                    let words = S::i32s::from_slice(simd, &levels[at..][..lanes]);
                    for level in 0..per_word {
                        // Depths before the first wrap around, and are left out like those after the last.
                        let row = (word * per_word + level).wrapping_sub(rows.start);
                        if row < rows.len() {
                            let to = &mut into[row * width + vector * lanes..][..lanes];
                            scaling.weights::<BITS>(words, level).store_slice(to);
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn add_row<S: Simd, const BITS: usize>(self, simd: S, x: &[f32], sums: &mut RowSums<S>) {
        for (index, x) in x.chunks(self.blocks.coding.block).enumerate() {
            let (header, levels) = self.block(index);
            fetch_ahead::<S, _>(header);
            let mut scalings = [self.scaling(simd, header, 0); MAX_VECTORS];
            for (vector, scaling) in scalings[..tile_vectors::<S>()].iter_mut().enumerate().skip(1) {
                *scaling = self.scaling(simd, header, vector);
            }
            let whole = x.chunks_exact(32 / BITS);
            let (done, rest) = (whole.len(), whole.remainder());
            for (at, x) in whole.enumerate() {
                add_words::<S, BITS>(simd, &scalings, &levels[at * self.width..][..self.width], x, sums);
            }
            if !rest.is_empty() {
                add_words::<S, BITS>(simd, &scalings, &levels[done * self.width..][..self.width], rest, sums);
            }
        }
    }
}

/// Adds the products of a few factors and the depths that one row of words holds.
#[inline(always)]
fn add_words<S: Simd, const BITS: usize>(
    simd: S,
    scalings: &[Scaling<S>; MAX_VECTORS],
    row: &[i32],
    x: &[f32],
    sums: &mut RowSums<S>,
) {
    fetch_ahead::<S, _>(row);
    for (level, &x) in x.iter().enumerate() {
        for (vector, sum) in sums[..tile_vectors::<S>()].iter_mut().enumerate() {
            let words = S::i32s::from_slice(simd, vector_of::<S, _>(row, vector));
            *sum = splat(simd, x).mul_add(scalings[vector].weights::<BITS>(words, level), *sum);
        }
    }
}
