//! Products of a few rows with 16-bit weights, or of one with FP32 ones. Those are read once, as several streams, and
//! widened in registers.

use std::ops::Range;
use std::slice::from_raw_parts;

use millrace_ir::Threshold;
use millrace_ops::fused::Encoding;

use super::chain::{MAX_ROWS, Shaped, Streams, Sums, tile_rows, with_shape};
use super::{Epilogue, MAX_WIDTH, Panel, Product, one_row};
use crate::formula::Program;
use crate::halves::widen;
use crate::interrupt;
use crate::maths::at_least;
use crate::memory::{parts, with_scratch};
use crate::simd::{Simd, SimdBase, SimdFloat, load, prefetch, read, splat, store, tile_vectors, write};
use crate::streams::{self, STREAMS};

/// With more rows, it is quicker to widen a panel once for all its tiles.
const MOST_ROWS: Threshold = Threshold::new(16, 5);
/// How far a turn goes down a panel, for each tile of rows.
const TURN_DEPTH: Threshold = Threshold::new(48, 5);

impl Product<'_> {
    pub(super) fn has_few_rows(&self) -> bool {
        let most_rows = match self.packed.encoding {
            Encoding::F16 | Encoding::BF16 => MOST_ROWS.get(),
            Encoding::F32 => 1,
            Encoding::Blocks(_) => 0,
        };
        (1..=most_rows).contains(&self.rows) && self.left.segments() == 1
    }

    /// # Safety
    /// `left` must point at each whole row from `first_row` on, and those rows' results for these panels must be the
    /// caller's alone.
    pub(super) unsafe fn stream<S: Simd>(&self, simd: S, first_row: usize, left: &[*const f32], panels: Range<usize>) {
        let (rows, depth) = (left.len(), self.panels.depth);
        let tiles: Vec<_> = parts(rows, tile_rows::<S>(tile_vectors::<S>())).collect();
        with_scratch(STREAMS * rows * MAX_WIDTH, |sums| {
            let sums = sums.as_chunks_mut::<MAX_WIDTH>().0;
            for round in streams::rounds(panels, STREAMS) {
                let panels: [_; STREAMS] = std::array::from_fn(|at| self.panels.panel(round[at % round.len()]));
                let starts = panels.map(|panel| self.packed.start(self.panels, panel, 0));
                let (widths, panels) = (panels.map(|panel| panel.width), &panels[..round.len()]);
                if interrupt::stops_after(panels.len() * rows.max(MAX_ROWS) * depth * panels[0].width) {
                    return;
                }
                for (panel, sums) in panels.iter().zip(sums.chunks_exact_mut(rows)) {
                    let mut bias = [0.0; MAX_WIDTH];
                    if let Some(all) = self.epilogue.bias {
                        bias[..panel.columns].copy_from_slice(&all[panel.first..][..panel.columns]);
                    }
                    sums.fill(bias);
                }
                // SAFETY: the rows are whole, `block` checked the panels, and each row has its sums.
                unsafe {
                    match *left {
                        [x] => one_row::add(simd, self.packed, from_raw_parts(x, depth), starts, widths, sums),
                        _ => self.take_turns(simd, left, &tiles, panels, starts, sums),
                    }
                }
                for (&panel, sums) in panels.iter().zip(sums.chunks_exact(rows)) {
                    simd.vectorize(
                        #[inline(always)]
                        // SAFETY: the caller's duty.
                        || unsafe { self.finish(simd, first_row, panel, sums) },
                    );
                }
            }
        });
    }

    /// Adds each row's products with each panel to its sums.
    ///
    /// # Safety
    /// As for [`Product::stream`].
    unsafe fn take_turns<S: Simd>(
        &self,
        simd: S,
        left: &[*const f32],
        tiles: &[Range<usize>],
        panels: &[Panel],
        starts: [*const u8; STREAMS],
        sums: &mut [[f32; MAX_WIDTH]],
    ) {
        let (rows, depth) = (left.len(), self.panels.depth);
        let (turn_depth, most_width) = (TURN_DEPTH.get() * tiles.len(), tile_vectors::<S>() * S::f32s::LEN);
        let (ahead_step, is_f16) = ((2 * most_width).div_ceil(tiles.len()), self.packed.encoding == Encoding::F16);
        for from in (0..depth).step_by(turn_depth) {
            for (stream, &panel) in panels.iter().enumerate() {
                let (halves, len) = (starts[stream].wrapping_add(2 * panel.width * from), turn_depth.min(depth - from));
                // The tiles share out asking for this stream's next turn.
                let next = halves.wrapping_add(2 * panel.width * turn_depth);
                for (index, own) in tiles.iter().enumerate() {
                    let turn = Turn {
                        left: left[own.start..].as_ptr(),
                        from,
                        len,
                        halves: halves.cast(),
                        is_f16,
                        ahead: Streams { start: next.wrapping_add(index * len * ahead_step), gap: 0, step: ahead_step },
                        sums: sums[stream * rows + own.start..].as_mut_ptr(),
                    };
                    // SAFETY: the caller's duty.
                    unsafe { with_shape(simd, own.len(), panel.vectors, &turn) };
                }
            }
        }
    }

    /// # Safety
    /// As for [`Product::stream`].
    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, simd: S, first_row: usize, panel: Panel, sums: &[[f32; MAX_WIDTH]]) {
        let Epilogue { residual, activation, .. } = self.epilogue;
        for (row, sums) in (first_row..).zip(sums) {
            let start = row * self.out_stride + panel.first;
            // SAFETY: the caller's duty.
            let out = unsafe { self.out.range(start..start + panel.columns) };
            for at in (0..panel.width).step_by(S::f32s::LEN) {
                let mut sum = load(simd, sums, at, 0.0);
                if let Some(residual) = residual {
                    sum += load(simd, residual, start + at, 0.0);
                }
                store(
                    if activation.is_some_and(Program::is_relu) { at_least(sum, splat(simd, 0.0)) } else { sum },
                    out,
                    at,
                );
            }
        }
    }
}

/// One tile's turn at a panel: `len` of its rows, which meet the left rows' elements from `from` on.
struct Turn {
    left: *const *const f32,
    from: usize,
    len: usize,
    halves: *const u16,
    is_f16: bool,
    /// One stream, which asks for a line with each row of the panel.
    ahead: Streams,
    sums: *mut [f32; MAX_WIDTH],
}

impl Shaped for Turn {
    #[inline(always)]
    unsafe fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) {
        // SAFETY: the caller's duty.
        unsafe {
            match self.is_f16 {
                true => self.add::<S, ROWS, VECTORS, true>(simd),
                false => self.add::<S, ROWS, VECTORS, false>(simd),
            }
        }
    }
}

impl Turn {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn add<S: Simd, const ROWS: usize, const VECTORS: usize, const IS_F16: bool>(&self, simd: S) {
        let lanes = S::f32s::LEN;
        let (mut sums, mut left) = ([[splat(simd, 0.0); VECTORS]; ROWS], [std::ptr::null(); ROWS]);
        // SAFETY: as for `run`.
        unsafe {
            for row in 0..ROWS {
                left[row] = (*self.left.add(row)).add(self.from);
                for vector in 0..VECTORS {
                    sums[row][vector] = read(simd, self.sums.add(row).cast::<f32>().add(vector * lanes));
                }
            }
            sums = self.multiply::<S, ROWS, VECTORS, IS_F16>(simd, left, sums);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    write(sums[row][vector], self.sums.add(row).cast::<f32>().add(vector * lanes));
                }
            }
        }
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize, const IS_F16: bool>(
        &self,
        simd: S,
        left: [*const f32; ROWS],
        mut sums: Sums<S, ROWS, VECTORS>,
    ) -> Sums<S, ROWS, VECTORS> {
        let (lanes, mut halves, mut line) = (S::f32s::LEN, self.halves, self.ahead.start);
        // SAFETY: as for `run`.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if const { S::f32s::LEN == 8 && ROWS == 4 && VECTORS == 3 } {
                use std::mem::transmute_copy;
                // Only AVX2 has vectors of eight, and these types are the ones that the function takes.
                let (left, sums) = (transmute_copy(&left), transmute_copy(&sums));
                return transmute_copy(&super::avx2::add_halves::<IS_F16>(left, halves, self.len, sums, self.ahead));
            }
            for at in 0..self.len {
                prefetch(line);
                line = line.wrapping_add(self.ahead.step);
                let mut right = [splat(simd, 0.0); VECTORS];
                for vector in 0..VECTORS {
                    right[vector] = widen::<S, IS_F16>(simd, from_raw_parts(halves, lanes));
                    halves = halves.add(lanes);
                }
                for row in 0..ROWS {
                    let factor = splat(simd, *left[row].add(at));
                    for vector in 0..VECTORS {
                        sums[row][vector] = factor.mul_add(right[vector], sums[row][vector]);
                    }
                }
            }
        }
        sums
    }
}
