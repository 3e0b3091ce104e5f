//! Decides which patches Winograd's method can take.
//!
//! Its rounding errors are relative to a whole patch, and a NaN or an infinity fills the patch. So a patch is balanced
//! if its energy, the sum of its squares, is finite and not far above that of its weakest window. Each channel counts
//! by how much the filters heed it. Nothing but the patch and the weights decides, so the batch changes no bit.

use crate::simd::{Simd, SimdBase, SimdFloat, read, splat};

/// The most energy of a patch over that of a window. Errors then stay near 1e-5 of the window's typical result.
const MOST_ENERGY_RATIO: f32 = 1024.0;
/// Below this, squares may have vanished.
const LEAST_ENERGY: f32 = 1e-30;
/// The most that the largest weight may be over that of a whole tap, which can be all that a window's values meet.
const MOST_TAP_RATIO: f32 = 256.0;
/// A finite energy keeps values below 2e19, so with such weights no transform overflows.
const MOST_WEIGHT: f32 = 1e9;

/// By column and row, where each pixel's channels start, and a step of 1, or of 0 for padding.
pub type Patch = [[(*const f32, usize); 6]; 6];

/// Writes each channel's factor of energy. They are NaN, which no patch passes, if the weights are out of balance.
pub fn weigh_channels(filters: &[[f32; 9]], factors: &mut [f32]) {
    let largest = |weights: &[f32]| weights.iter().fold(0f32, |most, weight| most.max(weight.abs()));
    let mut taps = [0f32; 9];
    for filter in filters.chunks_exact(factors.len()) {
        let most = largest(filter.as_flattened());
        for (weights, factor) in filter.iter().zip(&mut *factors) {
            *factor = factor.max((largest(weights) / most).powi(2));
            taps.iter_mut().zip(weights).for_each(|(tap, weight)| *tap = tap.max(weight.abs()));
        }
    }
    let even = taps.iter().all(|&tap| tap == 0.0 || largest(&taps) <= MOST_TAP_RATIO * tap);
    if !(even && filters.as_flattened().iter().all(|weight| weight.abs() <= MOST_WEIGHT)) {
        factors.fill(f32::NAN);
    }
}

/// The quick test, from the energies of the patch and of its four central pixels, by column and row. Every window
/// holds one of those. `size` is the lines and pixels of the result that the patch gives.
#[inline(always)]
pub fn centre_suffices(total: f32, centre: [[f32; 2]; 2], [lines, pixels]: [usize; 2]) -> bool {
    let strong = |x: usize, y: usize| centre[x][y] >= total / MOST_ENERGY_RATIO;
    let (right, lower) = (pixels / 4, lines / 4);
    (LEAST_ENERGY..=f32::MAX).contains(&total)
        && strong(0, 0)
        && strong(right, 0)
        && strong(0, lower)
        && strong(right, lower)
}

/// The full test, window by window.
///
/// # Safety
/// Each pixel must have a channel for each factor, and those are whole vectors.
#[inline(always)]
pub unsafe fn is_balanced<S: Simd>(simd: S, patch: &Patch, factors: &[f32], [lines, pixels]: [usize; 2]) -> bool {
    let (mut energies, mut peak) = ([[0f32; 6]; 6], splat(simd, 0.0));
    for (energy, &(start, step)) in energies.as_flattened_mut().iter_mut().zip(patch.as_flattened()) {
        let mut sum = splat(simd, 0.0);
        for (index, factors) in factors.chunks_exact(S::f32s::LEN).enumerate() {
            // SAFETY: the caller's duty.
            let value: S::f32s = unsafe { read(simd, start.add(index * S::f32s::LEN * step)) };
            sum = (value * value).mul_add(S::f32s::from_slice(simd, factors), sum);
            peak = peak.max(value.abs());
        }
        *energy = sum.reduce_sum();
    }
    let total: f32 = energies.as_flattened().iter().sum();
    if !(LEAST_ENERGY..=f32::MAX).contains(&total) {
        return total == 0.0 && peak.reduce_max() == 0.0;
    }
    let window = |x: usize, y: usize| energies[x..x + 3].iter().flat_map(|column| &column[y..y + 3]).sum::<f32>();
    (0..pixels).all(|x| (0..lines).all(|y| window(x, y) >= total / MOST_ENERGY_RATIO))
}
