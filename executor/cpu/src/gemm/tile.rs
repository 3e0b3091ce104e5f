//! One tile of a product, from its bias to its epilogue.

use super::chain::{Chain, Shaped, Streams, Sums};
use crate::maths::at_least;
use crate::simd::{Simd, SimdBase, prefetch, prefetch_to_write, read, splat, write};

/// Rows of floats, `stride` apart.
#[derive(Clone, Copy)]
pub struct Rows {
    pub start: *const f32,
    pub stride: usize,
}

/// Asks for the next panel while the tiles work on this one. It is read as several streams, since memory serves one
/// stream at little more than half of its speed.
#[derive(Clone, Copy)]
pub struct Ahead {
    streams: Streams,
    /// Whether there are so few tiles that they need all the streams.
    eager: bool,
}

const STREAMS: usize = 6;
const LAZY_STREAMS: usize = 2;

impl Ahead {
    /// For `depth` rows of a panel, which take `row_bytes` each.
    pub fn new(next: *const u8, depth: usize, row_bytes: usize, tiles: usize) -> Self {
        let eager = tiles <= 6;
        let row_bytes = row_bytes.div_ceil(if eager { STREAMS } else { LAZY_STREAMS });
        let step = (4 * row_bytes).div_ceil(tiles);
        Self { streams: Streams { start: next, gap: depth * row_bytes, step }, eager }
    }

    /// One tile's part.
    pub fn share(mut self, tile: usize, depth: usize) -> Self {
        self.streams.start = self.streams.start.wrapping_add(tile * self.streams.step * (depth / 4));
        self
    }
}

pub struct Tile {
    /// The first row's first segment. A row's segments follow one another, and rows are `segments_per_row` apart.
    pub left: *const *const f32,
    pub segments_per_row: usize,
    pub segments: usize,
    /// The part of each segment to use.
    pub offset: usize,
    pub len: usize,
    /// `segments * len` rows of a panel.
    pub panel: *const f32,
    pub ahead: Ahead,
    /// What the sums start from: a bias with stride 0, or the sums so far.
    pub initial: Rows,
    pub residual: Option<Rows>,
    pub relu: bool,
    /// The caller's alone.
    pub out: *mut f32,
    pub out_stride: usize,
}

impl Shaped for Tile {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) {
        let lanes = S::f32s::LEN;
        let mut sums = [[splat(simd, 0.0); VECTORS]; ROWS];
        // SAFETY: the caller's duty.
        unsafe {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] = read(simd, self.initial.start.add(row * self.initial.stride + vector * lanes));
                }
                // These rows of the next panel, whose turn is far enough off for even another core's lines to come.
                for column in [VECTORS * lanes, 2 * VECTORS * lanes - 1] {
                    prefetch_to_write(self.out.wrapping_add(row * self.out_stride + column));
                    if let Some(residual) = self.residual {
                        prefetch(residual.start.wrapping_add(row * residual.stride + column));
                    }
                }
            }
            if self.ahead.eager {
                self.multiply::<S, ROWS, VECTORS, STREAMS>(simd, &mut sums);
            } else {
                self.multiply::<S, ROWS, VECTORS, LAZY_STREAMS>(simd, &mut sums);
            }
            if let Some(residual) = self.residual {
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        let place = residual.start.add(row * residual.stride + vector * lanes);
                        sums[row][vector] += read::<S, S::f32s>(simd, place);
                    }
                }
            }
            let (out, out_stride, relu) = (self.out, self.out_stride, self.relu);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let sum = if relu { at_least(sums[row][vector], splat(simd, 0.0)) } else { sums[row][vector] };
                    write(sum, out.add(row * out_stride + vector * lanes));
                }
            }
        }
    }
}

impl Tile {
    #[inline(always)]
    unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize, const STREAMS: usize>(
        &self,
        simd: S,
        sums: &mut Sums<S, ROWS, VECTORS>,
    ) {
        let (mut panel, mut ahead) = (self.panel, self.ahead.streams);
        // SAFETY: as for `run`.
        unsafe {
            for segment in 0..self.segments {
                let mut left = [std::ptr::null(); ROWS];
                for (row, left) in left.iter_mut().enumerate() {
                    *left = (*self.left.add(row * self.segments_per_row + segment)).add(self.offset);
                }
                Chain { left, step: 1, panel, len: self.len }.add_to::<S, VECTORS, STREAMS>(simd, sums, ahead);
                panel = panel.add(self.len * VECTORS * S::f32s::LEN);
                ahead.start = ahead.start.wrapping_add(self.len / 4 * ahead.step);
            }
        }
    }
}
