//! Attention for a query or two, which reads the keys and values once where they lie.

use std::ops::Range;

use super::Head;
use crate::gemm::Strided;
use crate::kernels::softmax::exponentiate;
use crate::memory::with_scratch;
use crate::simd::{MAX_LANES, Simd, SimdBase, SimdFloat, Wide, load_as, prefetch, store, vectorized};

pub const MOST_QUERIES: usize = 3;
/// A cache that is stored token by token has a head's rows too far apart for the processor to foresee.
const ROWS_AHEAD: usize = 8;

/// The rows of Q, K and V must be contiguous.
///
/// # Safety
/// These queries' results must be the caller's alone.
pub unsafe fn attend(head: &Head<'_>, queries: Range<usize>) {
    with_scratch(head.keys + head.width, |scratch| {
        let (weights, sums) = scratch.split_at_mut(head.keys);
        for query in queries {
            vectorized!(head.kernel.cpu.isa, simd => {
                let total = weigh(simd, head, query, weights);
                gather(simd, head, weights, sums);
                // SAFETY: the caller's duty.
                unsafe { head.finish(query, sums, total) }
            });
        }
    });
}

#[inline(always)]
fn row<'a>(matrix: Strided<'a>, index: usize, len: usize) -> &'a [f32] {
    let ahead = matrix.elements.as_ptr().wrapping_add((index + ROWS_AHEAD) * matrix.row_stride);
    for at in (0..len).step_by(MAX_LANES) {
        prefetch(ahead.wrapping_add(at));
    }
    if len == 0 { &[] } else { &matrix.elements[index * matrix.row_stride..][..len] }
}

#[inline(always)]
fn weigh<S: Simd>(simd: S, head: &Head<'_>, query: usize, weights: &mut [f32]) -> f32 {
    let (q, mask, mut most) = (row(head.q, query, head.depth), head.mask, f32::MIN);
    for (key, weight) in weights.iter_mut().enumerate() {
        let (k, mut sum) = (row(head.k, key, head.depth), Wide::splat(simd, 0.0));
        for at in (0..head.depth).step_by(MAX_LANES) {
            sum = load_as::<S, Wide<S>>(simd, q, at, 0.0).mul_add(load_as::<S, Wide<S>>(simd, k, at, 0.0), sum);
        }
        let shift = mask.elements[query * mask.row_stride + key * mask.column_stride];
        *weight = sum.reduce_sum() * head.kernel.settings.scale + shift;
        most = most.max(*weight);
    }
    exponentiate(simd, weights, most)
}

#[inline(always)]
fn gather<S: Simd>(simd: S, head: &Head<'_>, weights: &[f32], sums: &mut [f32]) {
    sums.fill(0.0);
    for (key, &weight) in weights.iter().enumerate() {
        let (values, weight) = (row(head.v, key, head.width), Wide::splat(simd, weight));
        for at in (0..head.width).step_by(MAX_LANES) {
            let [value, sum]: [Wide<S>; 2] = [load_as(simd, values, at, 0.0), load_as(simd, sums, at, 0.0)];
            store(value.mul_add(weight, sum), sums, at);
        }
    }
}
