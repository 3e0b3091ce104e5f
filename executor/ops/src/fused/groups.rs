//! Weights and activations as small integers, for the products that `quantize` asks for.
//!
//! A weight is its row's scale, times its group's multiplier, times its level. An activation is its block's scale times
//! its level. Scales are chosen so that the lengths (Euclidean norms) of two groups of levels multiply to less than
//! 2¹⁵. By the Cauchy–Schwarz inequality their products then add up to a 16-bit number, which is what lets a kernel
//! keep twice as many sums in a register.

use millrace_ir::{Op, Result, ensure};

use crate::Attributes;

/// Weights that share a multiplier.
pub const GROUP: usize = 16;
/// Activations that share a scale.
pub const BLOCK: usize = 2 * GROUP;
/// Weights whose multipliers share a word. Rows are padded to this with zeros.
pub const SPAN: usize = 2 * BLOCK;

/// The greatest lengths of a group before it is rounded, which adds at most 2 to each: 192 × 170 < 2¹⁵.
const WEIGHTS_LENGTH: f32 = 190.0;
const ACTIVATIONS_LENGTH: f32 = 168.0;
/// The greatest level of an activation, and the greatest multiplier.
const MOST: f32 = 127.0;
/// Smaller peaks are taken to be this, so that their inverses are finite.
const LEAST_PEAK: f32 = 1e-30;

/// A matrix given as UINT32 `[rows, words]`.
///
/// A row is its FP32 scale and then its spans. A span is a word of four signed multipliers, for its groups 0, 2, 1 and
/// 3, and then two blocks of levels. Those are unsigned, with [`Groups::zero`] added, and lie in quads: quad `j` has the
/// levels `j`, `8 + j`, `16 + j` and `24 + j`. With 4 bits, a word's low nibbles are one quad and its high ones the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Groups {
    /// 4 or 8.
    pub bits: usize,
    /// Weights in a row.
    pub depth: usize,
}

impl Groups {
    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let (bits, depth) = (attributes.count_or("bits", 8)?, attributes.required("K", Attributes::count)?);
        ensure!(matches!(bits, 4 | 8), "attribute 'bits' is {bits}, but must be 4 or 8");
        Ok(Self { bits, depth })
    }

    pub(super) fn describe(self, op: Op) -> Op {
        op.with("bits", self.bits as i64).with("K", self.depth as i64)
    }

    /// What is stored for the level 0.
    #[inline]
    pub fn zero(self) -> i16 {
        1 << (self.bits - 1)
    }

    #[inline]
    pub fn spans(self) -> usize {
        self.depth.div_ceil(SPAN)
    }

    #[inline]
    pub fn span_words(self) -> usize {
        1 + SPAN * self.bits / 32
    }

    #[inline]
    pub fn row_words(self) -> usize {
        1 + self.spans() * self.span_words()
    }

    /// The multiplier and the levels of one of a row's groups.
    #[inline(always)]
    pub(super) fn group(self, row: &[u32], index: usize) -> (i32, [i32; GROUP]) {
        let (span, block, half) = (&row[1 + index / 4 * self.span_words()..], index / 2 % 2, index % 2);
        let (words, mut levels) = (&span[1 + block * self.bits..][..self.bits], [0; GROUP]);
        for quad in 0..8 {
            let bytes = if self.bits == 8 { words[quad] } else { words[quad / 2] >> (quad % 2 * 4) & 0x0F0F_0F0F };
            levels[quad] = (bytes >> (16 * half) & 255) as i32 - i32::from(self.zero());
            levels[8 + quad] = (bytes >> (16 * half + 8) & 255) as i32 - i32::from(self.zero());
        }
        (i32::from(span[0].to_le_bytes()[2 * half + block] as i8), levels)
    }

    #[inline(always)]
    pub fn decode(self, row: &[u32], into: &mut [f32]) {
        let scale = f32::from_bits(row[0]);
        for (index, into) in into.chunks_mut(GROUP).enumerate() {
            let (multiplier, levels) = self.group(row, index);
            into.iter_mut().zip(levels).for_each(|(weight, level)| *weight = (multiplier * level) as f32 * scale);
        }
    }

    /// Quantises a row that is padded to whole spans, and overwrites it. One that is not finite gets the scale NaN.
    #[inline(always)]
    pub fn encode(self, weights: &mut [f32], row: &mut [u32]) {
        // The bits of magnitudes are in their order, with NaN last.
        let peak = f32::from_bits(weights.iter().fold(LEAST_PEAK.to_bits(), |peak, it| peak.max(it.abs().to_bits())));
        weights.iter_mut().for_each(|weight| *weight /= peak);
        let mut widest = LEAST_PEAK;
        for group in weights.as_chunks().0 {
            widest = greater(widest, self.least_step(group));
        }
        let unit = widest / MOST;
        row.fill(0);
        row[0] = if peak.is_finite() { unit * peak } else { f32::NAN }.to_bits();
        for (span, weights) in row[1..].chunks_exact_mut(self.span_words()).zip(weights.as_chunks::<SPAN>().0) {
            for (index, group) in weights.as_chunks().0.iter().enumerate() {
                let (block, half, multiplier) = (index / 2, index % 2, self.best_multiplier(group, unit));
                span[0] |= u32::from(multiplier as i8 as u8) << (16 * half + 8 * block);
                let (levels, zero) = (self.levels(group, multiplier * unit), f32::from(self.zero()));
                let words = &mut span[1 + block * self.bits..][..self.bits];
                for quad in 0..8 {
                    let bytes = (low_byte(levels[quad] + zero) | low_byte(levels[8 + quad] + zero) << 8) << (16 * half);
                    match self.bits {
                        8 => words[quad] |= bytes,
                        _ => words[quad / 2] |= bytes << (quad % 2 * 4),
                    }
                }
            }
        }
    }

    /// The least distance between levels at which a group is neither clipped nor too long.
    #[inline(always)]
    fn least_step(self, group: &[f32; GROUP]) -> f32 {
        let peak = reduce(each(group, f32::abs), greater);
        let length = reduce(each(group, |weight| weight * weight), |a, b| a + b).sqrt();
        greater(peak / f32::from(self.zero() - 1), length / WEIGHTS_LENGTH)
    }

    /// Tries a few multipliers, and keeps the one with the least squared error.
    #[inline(always)]
    fn best_multiplier(self, group: &[f32; GROUP], unit: f32) -> f32 {
        /// With 4 bits, the levels at which to put a group's weight of most magnitude. Clipping it may pay.
        const PEAK_LEVELS: [f32; 8] = [-8.0, -8.4, -8.9, -7.6, -7.2, -6.8, 7.0, 7.4];
        let mut candidates = [0.0; PEAK_LEVELS.len()];
        if self.bits == 8 {
            let least = greater((self.least_step(group) / unit).ceil(), 1.0);
            candidates.iter_mut().zip(0u8..).for_each(|(candidate, more)| *candidate = least + f32::from(more));
        } else {
            let peak = reduce(*group, |a, b| if a.abs() > b.abs() { a } else { b }) / unit;
            for (candidate, level) in candidates.iter_mut().zip(PEAK_LEVELS) {
                *candidate = greater(round((peak / level).abs()), 1.0).copysign(peak / level);
            }
        }
        let (mut best, mut least_error) = (MOST, f32::INFINITY);
        for candidate in candidates {
            let multiplier = candidate.clamp(-MOST, MOST);
            let mut errors = self.levels(group, multiplier * unit);
            errors.iter_mut().zip(group).for_each(|(error, weight)| *error = *error * (multiplier * unit) - weight);
            let error = reduce(each(&errors, |error| error * error), |a, b| a + b);
            (best, least_error) = if error < least_error { (multiplier, error) } else { (best, least_error) };
        }
        best
    }

    #[inline(always)]
    fn levels(self, group: &[f32; GROUP], step: f32) -> [f32; GROUP] {
        let (inverse, zero) = (1.0 / step, f32::from(self.zero()));
        each(group, |weight| round(-greater(-greater(weight * inverse, -zero), 1.0 - zero)))
    }
}

/// A block of activations.
///
/// The levels `j` and `8 + j` of a group add up to 128 at most in magnitude, so that their products with two unsigned
/// bytes add up to a 16-bit number too.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activations {
    /// NaN if an activation is not finite.
    pub scale: f32,
    pub levels: [i8; BLOCK],
}

impl Activations {
    /// A kernel must do the same operations in the same order, or it would round some levels the other way.
    #[inline(always)]
    pub fn of(values: &[f32; BLOCK]) -> Self {
        let mut peaks = [0.0; GROUP];
        for (pair, peak) in peaks.iter_mut().enumerate() {
            let (a, b) = (values[pair / 8 * GROUP + pair % 8], values[pair / 8 * GROUP + pair % 8 + 8]);
            *peak = greater(greater(a.abs(), b.abs()), (a + b).abs());
        }
        let gain = Self::gain(reduce(peaks, greater));
        let mut squares = [0.0; 2];
        for (square, group) in squares.iter_mut().zip(values.as_chunks().0) {
            *square = reduce(each(group, |value| (value * gain) * (value * gain)), |a, b| a + b);
        }
        let (gain, scale) = Self::shortened(gain, squares);
        let mut levels = [0; BLOCK];
        levels.iter_mut().zip(values).for_each(|(level, value)| *level = low_byte(value * gain) as i8);
        Self { scale, levels }
    }

    /// The factor that takes a block's greatest magnitude, of a value or of a pair's sum, to the greatest level.
    #[inline(always)]
    pub fn gain(peak: f32) -> f32 {
        MOST / greater(peak, LEAST_PEAK)
    }

    /// The final gain and the scale, given the squared lengths that the two groups have with the first gain.
    #[inline(always)]
    pub fn shortened(gain: f32, [first, second]: [f32; 2]) -> (f32, f32) {
        let length = greater(greater(first, second).sqrt(), ACTIVATIONS_LENGTH);
        let gain = gain * (ACTIVATIONS_LENGTH / length);
        (gain, if (first + second).is_nan() { f32::NAN } else { 1.0 / gain })
    }
}

/// Adding this leaves a small number's nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// To the nearest integer. Unlike `round_ties_even`, it vectorises on any CPU.
#[inline(always)]
pub(super) fn round(small: f32) -> f32 {
    small + ROUNDER - ROUNDER
}

/// Of the nearest integer.
#[inline(always)]
fn low_byte(small: f32) -> u32 {
    (small + ROUNDER).to_bits() & 255
}

/// One instruction, which `f32::max` is not. It is `b` if either is NaN.
#[inline(always)]
fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn each(group: &[f32; GROUP], function: impl Fn(f32) -> f32) -> [f32; GROUP] {
    let mut results = *group;
    results.iter_mut().for_each(|result| *result = function(*result));
    results
}

/// Folds the upper half onto the lower again and again, as vectors can.
#[inline(always)]
fn reduce(values: [f32; GROUP], join: impl Fn(f32, f32) -> f32) -> f32 {
    let eight: [f32; 8] = std::array::from_fn(|at| join(values[at], values[8 + at]));
    let four: [f32; 4] = std::array::from_fn(|at| join(eight[at], eight[4 + at]));
    join(join(four[0], four[2]), join(four[1], four[3]))
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Even noise, noise with outliers, or numbers of one magnitude, which make the longest groups.
    fn values<const N: usize>(rng: &mut Rng) -> [f32; N] {
        let (kind, size) = (rng.u32(..4), rng.choice([1e-25, 1e-3, 1.0, 1e25]).unwrap());
        [size; N].map(|size| match kind {
            0 => size * (2.0 * rng.f32() - 1.0),
            1 => size * (2.0 * rng.f32() - 1.0).powi(15),
            2 => size * if rng.bool() { 1.0 } else { -1.0 },
            _ => size,
        })
    }

    fn length(values: impl IntoIterator<Item = f64>) -> f64 {
        values.into_iter().map(|value| value * value).sum::<f64>().sqrt()
    }

    #[test]
    fn weights_are_near_and_their_groups_short() {
        for seed in 0..400 {
            let (bits, most_error) = [(8, 0.012), (4, 0.11)][seed % 2];
            let (groups, weights) = (Groups { bits, depth: 128 }, values::<128>(&mut Rng::with_seed(seed as u64)));
            let (mut row, mut decoded) = (vec![0; groups.row_words()], [0.0; 128]);
            groups.encode(&mut weights.clone(), &mut row);
            groups.decode(&row, &mut decoded);
            let error = length(weights.iter().zip(decoded).map(|(&a, b)| f64::from(a - b)));
            assert!(error <= most_error * length(weights.map(f64::from)), "seed {seed}");
            assert!((0..8).all(|index| length(groups.group(&row, index).1.map(f64::from)) <= 192.0), "seed {seed}");
        }
    }

    #[test]
    fn activations_are_near_and_cannot_overflow_a_sum() {
        for seed in 0..1000 {
            let values = values(&mut Rng::with_seed(seed));
            let Activations { scale, levels } = Activations::of(&values);
            let is_near = |(value, level): (&f32, i8)| (value / scale - f32::from(level)).abs() <= 0.501;
            assert!(values.iter().zip(levels).all(is_near), "seed {seed}");
            for group in levels.map(f64::from).chunks(GROUP) {
                assert!(length(group.iter().copied()) <= 170.0, "seed {seed}");
                assert!((0..8).all(|at| (group[at] + group[8 + at]).abs() <= 128.0), "seed {seed}");
            }
        }
    }

    #[test]
    fn zeros_stay_zeros_and_what_is_not_finite_spoils_its_scale() {
        let groups = Groups { bits: 4, depth: SPAN };
        for odd in [0.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let (mut values, mut row, mut decoded) = ([0.0; SPAN], vec![0; groups.row_words()], [1.0; SPAN]);
            values[20] = odd;
            let Activations { scale, levels } = Activations::of(&values.as_chunks().0[0]);
            groups.encode(&mut values, &mut row);
            groups.decode(&row, &mut decoded);
            let results = levels.map(|level| f32::from(level) * scale);
            assert!(results.iter().chain(&decoded).all(|&it| if odd == 0.0 { it == 0.0 } else { it.is_nan() }));
        }
    }
}
