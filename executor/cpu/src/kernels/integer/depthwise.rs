//! Exact sums for a convolution that has one filter for each channel.

use fearless_simd::{i16x32, i32x16};

use super::tile::{Line, Rows, WIDTH, read};
use crate::kernels::levels::widen;
use crate::simd::{Bytes, Simd, SimdBase, SimdIntWiden};

/// Each segment of a row is a tap, with a byte for each lane of `lines` lines. `weights` has each line's taps in turn.
#[inline(always)]
pub fn convolve<S: Simd>(simd: S, rows: Rows<'_>, weights: &[Line], lines: usize, sums: &mut [Line]) {
    const TOGETHER: usize = 4;
    let reach = rows.starts.iter().max().zip(rows.segments.iter().max()).map_or(0, |(a, b)| a + b + lines * WIDTH);
    assert!(reach <= rows.bytes.len() && weights.len() == lines * rows.segments.len());
    let (fours, rest) = rows.starts.as_chunks::<TOGETHER>();
    let (sums, last_sums) = sums.split_at_mut(fours.len() * TOGETHER * lines);
    for (starts, sums) in fours.iter().zip(sums.chunks_exact_mut(TOGETHER * lines)) {
        // SAFETY: the reach was checked.
        unsafe { windows(simd, rows, *starts, weights, lines, sums) };
    }
    for (&start, sums) in rest.iter().zip(last_sums.chunks_exact_mut(lines)) {
        // SAFETY: the reach was checked.
        unsafe { windows(simd, rows, [start], weights, lines, sums) };
    }
}

/// # Safety
/// `lines` lines of bytes must be readable at each segment of these rows.
#[inline(always)]
unsafe fn windows<S: Simd, const ROWS: usize>(
    simd: S,
    rows: Rows<'_>,
    starts: [usize; ROWS],
    weights: &[Line],
    lines: usize,
    out: &mut [Line],
) {
    let taps = rows.segments.len();
    for line in 0..lines {
        let mut sums = [i32x16::splat(simd, 0); ROWS];
        for (&tap, &weights) in rows.segments.iter().zip(&weights[line * taps..]) {
            // The upper half of each lane of bytes is 0, so a product of pairs is that of the lanes.
            let weights: i16x32<S> = i32x16::load_array(simd, weights).bitcast();
            let pixels = rows.bytes.as_ptr().wrapping_add(tap).wrapping_add(line * WIDTH);
            for (sums, &start) in sums.iter_mut().zip(&starts) {
                // SAFETY: the caller's duty.
                let values: i16x32<S> = widen(simd, unsafe { read(pixels.wrapping_add(start)) }).bitcast();
                *sums += values.pairwise_dot_product(weights);
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            out[row * lines + line] = sums.to_array();
        }
    }
}
