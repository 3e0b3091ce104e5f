//! One row times several panels in step. A single panel has too few sums to keep up with memory.

use millrace_ops::fused::Encoding;

use super::chain::MAX_VECTORS;
use super::{MAX_WIDTH, Packed};
use crate::halves::widen;
use crate::simd::{Simd, SimdBase, SimdFloat, load, read, splat, store, tile_vectors};
use crate::streams::STREAMS;

/// How far ahead of itself each stream asks for weights.
const AHEAD_BYTES: usize = 512;
const LINE_BYTES: usize = 64;

/// Adds the row's products with each panel to that one's sums. `sums` has a row for each stream.
///
/// # Safety
/// Each panel must have a row of floats for each element of `x`.
#[inline(never)]
pub unsafe fn add<S: Simd>(
    simd: S,
    packed: Packed<'_>,
    x: &[f32],
    starts: [*const u8; STREAMS],
    widths: [usize; STREAMS],
    sums: &mut [[f32; MAX_WIDTH]],
) {
    let is_full = widths == [tile_vectors::<S>() * S::f32s::LEN; STREAMS];
    macro_rules! with {
        ($size:literal, $is_f16:literal) => {
            match is_full {
                true => multiply::<S, $size, $is_f16>(
                    simd,
                    packed,
                    x,
                    starts,
                    [tile_vectors::<S>() * S::f32s::LEN; STREAMS],
                    sums,
                ),
                false => multiply::<S, $size, $is_f16>(simd, packed, x, starts, widths, sums),
            }
        };
    }
    simd.vectorize(
        #[inline(always)]
        // SAFETY: the caller's duty.
        || unsafe {
            match packed.encoding {
                Encoding::F32 => with!(4, false),
                Encoding::F16 => with!(2, true),
                Encoding::BF16 => with!(2, false),
                Encoding::Blocks(_) => unreachable!("blocks are read a panel at a time"),
            }
        },
    );
}

/// A weight has `SIZE` bytes. A narrow panel's last vector is read again in place of those that it lacks.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
unsafe fn multiply<S: Simd, const SIZE: usize, const IS_F16: bool>(
    simd: S,
    Packed { fetch, .. }: Packed<'_>,
    x: &[f32],
    mut rows: [*const u8; STREAMS],
    widths: [usize; STREAMS],
    stored: &mut [[f32; MAX_WIDTH]],
) {
    let (lanes, mut sums) = (S::f32s::LEN, [[splat(simd, 0.0); MAX_VECTORS]; STREAMS]);
    for stream in 0..STREAMS {
        for vector in 0..tile_vectors::<S>() {
            sums[stream][vector] = load(simd, &stored[stream], vector * lanes, 0.0);
        }
    }
    for &x in x {
        let factor = splat(simd, x);
        for stream in 0..STREAMS {
            for line in 0..(tile_vectors::<S>() * lanes * SIZE).div_ceil(LINE_BYTES) {
                fetch.line(rows[stream].wrapping_add(AHEAD_BYTES + line * LINE_BYTES));
            }
            for vector in 0..tile_vectors::<S>() {
                // SAFETY: the vector is within the panel's row.
                let weights = unsafe {
                    let place = rows[stream].add(SIZE * (vector * lanes).min(widths[stream] - lanes));
                    match SIZE {
                        4 => read(simd, place.cast()),
                        _ => widen::<S, IS_F16>(simd, std::slice::from_raw_parts(place.cast(), lanes)),
                    }
                };
                sums[stream][vector] = factor.mul_add(weights, sums[stream][vector]);
            }
            rows[stream] = rows[stream].wrapping_add(SIZE * widths[stream]);
        }
    }
    for stream in 0..STREAMS {
        for vector in 0..tile_vectors::<S>() {
            store(sums[stream][vector], &mut stored[stream], vector * lanes);
        }
    }
}
