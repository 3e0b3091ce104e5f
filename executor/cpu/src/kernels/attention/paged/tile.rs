//! The innermost loop of both products. Keys and values alike lie in lines of sixteen numbers.

use half::f16;
use millrace_ir::step::PAGE_TOKENS;
use millrace_ops::fused::Cached;

use crate::gemm::{Shaped, with_shape};
use crate::halves::widen;
use crate::simd::{MAX_LANES, Simd, SimdBase, SimdFloat, Wide, prefetch, read, tile_vectors, write};

const _: () = assert!(PAGE_TOKENS == MAX_LANES, "a line of a page is one wide vector");

pub const MOST_ROWS: usize = 6;
pub const MOST_STRIPS: usize = 4;

/// As many as have a line of sums each in registers.
pub const fn most_rows<S: Simd>() -> usize {
    if tile_vectors::<S>() == 2 { 2 } else { MOST_ROWS }
}

/// Few rows take more strips, so that their sums do not wait for each other.
pub const fn most_strips<S: Simd>(rows: usize) -> usize {
    match S::f32s::LEN {
        MAX_LANES => MOST_STRIPS,
        _ if 3 * rows <= most_rows::<S>() => 2,
        _ => 1,
    }
}

/// An element of a line.
pub trait Lane: Cached {
    /// # Safety
    /// A whole line must be readable there.
    unsafe fn read_line<S: Simd>(simd: S, from: *const Self) -> Wide<S>;
}

impl Lane for f32 {
    #[inline(always)]
    unsafe fn read_line<S: Simd>(simd: S, from: *const Self) -> Wide<S> {
        // SAFETY: the caller's duty.
        unsafe { read(simd, from) }
    }
}

impl Lane for f16 {
    #[inline(always)]
    unsafe fn read_line<S: Simd>(simd: S, from: *const Self) -> Wide<S> {
        // SAFETY: the caller's duty.
        let (halves, mut line) = (unsafe { &*from.cast::<[u16; MAX_LANES]>() }, [0.0; MAX_LANES]);
        for at in 0..MAX_LANES / S::f32s::LEN {
            let lanes = at * S::f32s::LEN..(at + 1) * S::f32s::LEN;
            widen::<S, true>(simd, &halves[lanes.clone()]).store_slice(&mut line[lanes]);
        }
        Wide::from_slice(simd, &line)
    }
}

/// Lines that follow each other in one page.
#[derive(Clone, Copy)]
pub struct Lines<E> {
    pub first: *const E,
    pub count: usize,
    /// With each line that is read, the one this many elements further on is asked for.
    pub ahead: isize,
}

/// Adds to each row's sums its factors times the lines, one after another, in a few strips side by side.
pub struct Tile<'a, E> {
    /// By row, one for each line.
    pub factors: [*const f32; MOST_ROWS],
    pub lines: &'a [Lines<E>],
    /// By strip, how many elements its lines are from those above.
    pub strips: [isize; MOST_STRIPS],
    /// Whether the sums go on from what `sums` holds, and not from 0.
    pub resumes: bool,
    pub scale: f32,
    /// A line for each strip, in rows that are `stride` apart.
    pub sums: *mut f32,
    pub stride: usize,
}

impl<E: Lane> Tile<'_, E> {
    /// # Safety
    /// Its pointers must be good for so many rows and strips.
    #[inline(always)]
    pub unsafe fn multiply<S: Simd>(&self, simd: S, rows: usize, strips: usize) {
        // SAFETY: the caller's duty.
        unsafe { with_shape(simd, rows, strips, self) }
    }
}

impl<E: Lane> Shaped for Tile<'_, E> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn run<S: Simd, const ROWS: usize, const STRIPS: usize>(&self, simd: S) {
        if const { ROWS > most_rows::<S>() || STRIPS > most_strips::<S>(ROWS) } {
            unreachable!("no tile is {ROWS} by {STRIPS}");
        }
        let &Self { factors, lines, strips, resumes, scale, sums: out, stride } = self;
        let (mut sums, mut at) = ([[Wide::splat(simd, 0.0); STRIPS]; ROWS], 0);
        // SAFETY: the caller's duty.
        unsafe {
            if resumes {
                for row in 0..ROWS {
                    for strip in 0..STRIPS {
                        sums[row][strip] = read(simd, out.add(row * stride + strip * MAX_LANES));
                    }
                }
            }
            for &Lines { first, count, ahead } in lines {
                for index in 0..count {
                    let mut line = [Wide::splat(simd, 0.0); STRIPS];
                    for strip in 0..STRIPS {
                        let place = first.offset(strips[strip]).add(index * MAX_LANES);
                        prefetch(place.wrapping_offset(ahead));
                        line[strip] = E::read_line(simd, place);
                    }
                    for row in 0..ROWS {
                        let factor = Wide::splat(simd, *factors[row].add(at + index));
                        for strip in 0..STRIPS {
                            sums[row][strip] = factor.mul_add(line[strip], sums[row][strip]);
                        }
                    }
                }
                at += count;
            }
            for row in 0..ROWS {
                for strip in 0..STRIPS {
                    write(sums[row][strip] * Wide::splat(simd, scale), out.add(row * stride + strip * MAX_LANES));
                }
            }
        }
    }
}
