//! The innermost loop of every product: a few rows by a few vectors of sums, kept in registers.

use crate::simd::{Simd, SimdBase, SimdFloat, prefetch, read, splat, tile_vectors};

pub const MAX_ROWS: usize = 6;
pub const MAX_VECTORS: usize = 4;

pub type Sums<S, const ROWS: usize, const VECTORS: usize> = [[<S as Simd>::f32s; VECTORS]; ROWS];

/// The most rows of a tile that is this wide. Twelve sums fill AVX2's registers.
pub const fn tile_rows<S: Simd>(vectors: usize) -> usize {
    if tile_vectors::<S>() == 3 && vectors == 3 { 4 } else { MAX_ROWS }
}

/// Work on one tile, compiled once for each shape.
pub trait Shaped {
    /// # Safety
    /// Its pointers must be good for a tile of this shape.
    unsafe fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S);
}

/// # Safety
/// As for [`Shaped::run`].
#[inline(always)]
pub unsafe fn with_shape<S: Simd>(simd: S, rows: usize, vectors: usize, work: &impl Shaped) {
    macro_rules! shapes {
        ($($vectors:literal by $($rows:literal)*;)*) => {
            match (rows, vectors) {
                $($(($rows, $vectors) if const { $vectors <= tile_vectors::<S>() && $rows <= tile_rows::<S>($vectors) } => {
                    // SAFETY: the caller's duty.
                    unsafe { apart::<S, $rows, $vectors>(simd, work) }
                })*)*
                _ => unreachable!("no tile is {rows} by {vectors}"),
            }
        };
    }
    shapes!(1 by 1 2 3 4 5 6; 2 by 1 2 3 4 5 6; 3 by 1 2 3 4 5 6; 4 by 1 2 3 4 5 6;)
}

/// A function of its own, so that no caller's values compete for its registers.
#[inline(never)]
unsafe fn apart<S: Simd, const ROWS: usize, const VECTORS: usize>(simd: S, work: &impl Shaped) {
    simd.vectorize(
        #[inline(always)]
        // SAFETY: as for `with_shape`.
        || unsafe { work.run::<S, ROWS, VECTORS>(simd) },
    );
}

/// Memory that a later tile will read. At every fourth step, each stream asks for one line and moves on.
#[derive(Clone, Copy)]
pub struct Streams {
    pub start: *const u8,
    /// Bytes between streams, and that each moves on by.
    pub gap: usize,
    pub step: usize,
}

impl Streams {
    pub const NONE: Self = Self { start: std::ptr::null(), gap: 0, step: 0 };
}

/// Rows of factors, whose elements are `step` apart, times `len` rows of a panel.
#[repr(C)]
pub struct Chain<const ROWS: usize> {
    pub left: [*const f32; ROWS],
    pub step: usize,
    pub panel: *const f32,
    pub len: usize,
}

impl<const ROWS: usize> Chain<ROWS> {
    /// # Safety
    /// All the factors must be readable.
    #[inline(always)]
    pub unsafe fn add_to<S: Simd, const VECTORS: usize, const STREAMS: usize>(
        &self,
        simd: S,
        sums: &mut Sums<S, ROWS, VECTORS>,
        ahead: Streams,
    ) {
        // SAFETY: the caller's duty.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if const { S::f32s::LEN == 8 && ROWS == 4 && VECTORS == 3 } {
                use std::mem::transmute_copy;
                // Only AVX2 has vectors of eight, and these types are the ones that the function takes.
                *sums = transmute_copy(&super::avx2::add::<STREAMS>(transmute_copy(self), transmute_copy(sums), ahead));
                return;
            }
            let mut line = ahead.start;
            for quad in 0..self.len / 4 {
                for stream in 0..STREAMS {
                    prefetch(line.wrapping_add(stream * ahead.gap));
                }
                line = line.wrapping_add(ahead.step);
                for turn in 0..4 {
                    self.link(simd, sums, 4 * quad + turn);
                }
            }
            for at in self.len / 4 * 4..self.len {
                self.link(simd, sums, at);
            }
        }
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn link<S: Simd, const VECTORS: usize>(&self, simd: S, sums: &mut Sums<S, ROWS, VECTORS>, at: usize) {
        let mut right = [splat(simd, 0.0); VECTORS];
        // SAFETY: as for `add_to`.
        unsafe {
            for vector in 0..VECTORS {
                right[vector] = read(simd, self.panel.add((at * VECTORS + vector) * S::f32s::LEN));
            }
            for row in 0..ROWS {
                let factor = splat(simd, *self.left[row].add(at * self.step));
                for vector in 0..VECTORS {
                    sums[row][vector] = factor.mul_add(right[vector], sums[row][vector]);
                }
            }
        }
    }
}
