//! Attention for a query or two, which reads the keys and values once where they lie.
//!
//! Scores are held with a key in each lane. Each number goes through the same operations in the same order as in
//! `blocked`, so a token gets the same bits whether it comes alone or in a prompt.

use std::ops::Range;

use fearless_simd::f32x4;

use super::{Head, MOST_KEYS, key_blocks};
use crate::gemm::Strided;
use crate::maths::exps_of_negative;
use crate::memory::with_scratch;
use crate::simd::{
    MAX_LANES, Simd, SimdBase, SimdFloat, Wide, load, load_as, prefetch, read, splat, store, vectorized,
};

pub const MOST_QUERIES: usize = 3;
/// Keys that are stored token by token have a head's rows too far apart for the processor to foresee.
const ROWS_AHEAD: usize = 16;
/// Keys whose products are summed side by side, in four chains that do not wait for each other.
const KEYS_IN_STEP: usize = 16;
/// Wide vectors of sums that stay in registers while the values pass.
const HELD_SUMS: usize = 4;

fn scratch_parts(width: usize) -> [usize; 3] {
    let keys = MOST_KEYS.get().next_multiple_of(MAX_LANES);
    [keys, keys, width]
}

pub fn scratch_len(width: usize) -> usize {
    scratch_parts(width).iter().sum()
}

/// The rows of Q, K and V must be contiguous.
///
/// # Safety
/// These queries' results must be the caller's alone.
pub unsafe fn attend(head: &Head<'_>, queries: Range<usize>) {
    with_scratch(scratch_len(head.width), |mut scratch| {
        let [products, weights, sums] =
            scratch_parts(head.width).map(|len| scratch.split_off_mut(..len).unwrap_or_default());
        for query in queries {
            sums.fill(0.0);
            vectorized!(head.kernel.cpu.isa, simd => {
                let (mut most, mut total) = (f32::MIN, splat(simd, 0.0));
                for keys in key_blocks(head.seen(query)) {
                    multiply(simd, head, query, keys.clone(), products);
                    let decay = weigh(simd, head, (query, keys.clone()), products, weights, &mut most);
                    let added = gather(simd, head.v, keys.start, &weights[..keys.len()], decay, sums);
                    total = total.mul_add(splat(simd, decay), splat(simd, added));
                }
                // SAFETY: the caller's duty.
                unsafe { head.finish(query, sums, total[0]) }
            });
        }
    });
}

/// Writes the query's product with each key, and pads them to whole steps.
#[inline(always)]
fn multiply<S: Simd>(simd: S, head: &Head<'_>, query: usize, keys: Range<usize>, products: &mut [f32]) {
    let (q, k, depth) = (head.query(query), head.k, head.depth);
    assert!(depth == 0 || (keys.end - 1) * k.row_stride + depth <= k.elements.len());
    for (first, products) in keys.clone().step_by(KEYS_IN_STEP).zip(products.chunks_exact_mut(KEYS_IN_STEP)) {
        let mut rows = [k.elements.as_ptr(); KEYS_IN_STEP];
        for (key, row) in (first..).zip(&mut rows) {
            *row = row.wrapping_add(key.min(keys.end - 1) * k.row_stride);
        }
        let (quads, mut sums) = (rows.as_chunks::<4>().0, [f32x4::splat(simd, 0.0); KEYS_IN_STEP / 4]);
        // A cache line is finished at one visit, since rows that are a page apart evict each other.
        let (lines, rest) = q.as_chunks::<MAX_LANES>();
        for (at, line) in (0..).step_by(MAX_LANES).zip(lines) {
            for (sum, rows) in sums.iter_mut().zip(quads) {
                for row in rows {
                    prefetch(row.wrapping_add(ROWS_AHEAD * k.row_stride + at));
                }
                for (index, factors) in line.as_chunks::<4>().0.iter().enumerate() {
                    // SAFETY: the rows were checked above, and are as deep as the query.
                    let columns = unsafe { columns(simd, rows, at + 4 * index) };
                    for (&factor, column) in factors.iter().zip(columns) {
                        *sum = column.mul_add(f32x4::splat(simd, factor), *sum);
                    }
                }
            }
        }
        for (at, &factor) in (depth - rest.len()..).zip(rest) {
            for (sum, &[a, b, c, d]) in sums.iter_mut().zip(quads) {
                // SAFETY: as above.
                let column = unsafe { [*a.add(at), *b.add(at), *c.add(at), *d.add(at)] };
                *sum = f32x4::from_slice(simd, &column).mul_add(f32x4::splat(simd, factor), *sum);
            }
        }
        for (sum, products) in sums.into_iter().zip(products.as_chunks_mut::<4>().0) {
            sum.store_slice(products);
        }
    }
}

/// Four columns of four rows.
///
/// # Safety
/// They must be readable.
#[inline(always)]
unsafe fn columns<S: Simd>(simd: S, &[a, b, c, d]: &[*const f32; 4], at: usize) -> [f32x4<S>; 4] {
    // SAFETY: the caller's duty.
    let [a, b, c, d]: [f32x4<S>; 4] =
        unsafe { [read(simd, a.add(at)), read(simd, b.add(at)), read(simd, c.add(at)), read(simd, d.add(at))] };
    let ((a, b), (c, d)) = (a.interleave(c), b.interleave(d));
    let ((first, second), (third, fourth)) = (a.interleave(c), b.interleave(d));
    [first, second, third, fourth]
}

/// Turns products into weights, raises the greatest logit so far, and gives what earlier sums shrink by.
#[inline(always)]
fn weigh<S: Simd>(
    simd: S,
    head: &Head<'_>,
    (query, keys): (usize, Range<usize>),
    products: &mut [f32],
    weights: &mut [f32],
    most: &mut f32,
) -> f32 {
    let (mask, len) = (head.mask.corner(query, keys.start), keys.len().next_multiple_of(S::f32s::LEN));
    for (key, shift) in weights[..keys.len()].iter_mut().enumerate() {
        *shift = mask.elements[key * mask.column_stride];
    }
    products[keys.len()..len].fill(0.0);
    weights[keys.len()..len].fill(f32::NEG_INFINITY);
    let (scale, mut greatest) = (splat(simd, head.kernel.settings.scale), splat(simd, *most));
    for at in (0..len).step_by(S::f32s::LEN) {
        let logits = load(simd, products, at, 0.0).mul_add(scale, load(simd, weights, at, 0.0));
        greatest = greatest.max(logits);
        store(logits, weights, at);
    }
    let earlier = std::mem::replace(most, greatest.reduce_max());
    for at in (0..len).step_by(S::f32s::LEN) {
        let [powers] = exps_of_negative(simd, [load(simd, weights, at, 0.0) - splat(simd, *most)]);
        store(powers, weights, at);
    }
    exps_of_negative(simd, [splat(simd, earlier - *most)])[0][0]
}

/// Shrinks the sums, adds the weighted values from the `first` on, and gives the total of the weights.
#[inline(always)]
fn gather<S: Simd>(simd: S, values: Strided<'_>, first: usize, weights: &[f32], decay: f32, sums: &mut [f32]) -> f32 {
    let (mut at, mut total) = (0, 0.0);
    while at < sums.len() {
        let (values, left) = (values.corner(first, at), sums.len() - at);
        let len = if left >= HELD_SUMS * MAX_LANES { HELD_SUMS * MAX_LANES } else { left.min(MAX_LANES) };
        total = match &mut sums[at..at + len] {
            sums if len > MAX_LANES => gather_columns::<S, HELD_SUMS>(simd, values, weights, decay, sums),
            sums => gather_columns::<S, 1>(simd, values, weights, decay, sums),
        };
        at += len;
    }
    total
}

#[inline(always)]
fn gather_columns<S: Simd, const VECTORS: usize>(
    simd: S,
    values: Strided<'_>,
    weights: &[f32],
    decay: f32,
    sums: &mut [f32],
) -> f32 {
    let (mut held, mut total) = ([Wide::splat(simd, 0.0); VECTORS], 0.0);
    for (index, sum) in held.iter_mut().enumerate() {
        *sum = load_as::<S, Wide<S>>(simd, sums, index * MAX_LANES, 0.0) * Wide::splat(simd, decay);
    }
    let len = if VECTORS > 1 { VECTORS * MAX_LANES } else { sums.len() };
    for (key, &weight) in weights.iter().enumerate() {
        let row = &values.elements[key * values.row_stride..][..len];
        for (index, sum) in held.iter_mut().enumerate() {
            prefetch(row.as_ptr().wrapping_add(ROWS_AHEAD * values.row_stride + index * MAX_LANES));
            *sum = load_as::<S, Wide<S>>(simd, row, index * MAX_LANES, 0.0).mul_add(Wide::splat(simd, weight), *sum);
        }
        // This chain is as long as the others, and runs beside them.
        total += weight;
    }
    for (index, sum) in held.into_iter().enumerate() {
        store(sum, sums, index * MAX_LANES);
    }
    total
}
