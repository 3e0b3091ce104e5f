//! Passes over a row of logits. They keep fixed lanes, so the compiler vectorises them and a sum has one order.

use crate::Fault;

const LANES: usize = 16;
pub(crate) const BLOCK: usize = 256;

/// A token's log-probability, as the model gives it before any option.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub token: u32,
    /// It may be minus infinity, which JSON lacks.
    pub logprob: f32,
    /// The likeliest tokens in this place, best first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// Only the first `tokens` logits belong to tokens, but all count towards the total, as in transformers.
    pub(crate) fn new(logits: &[f32], tokens: usize, token: u32, top: usize) -> Result<Self, Fault> {
        let (_, max) = peak(logits)?;
        let mut weights = [0.0; BLOCK];
        let mut total = 0.0;
        for block in logits.chunks(BLOCK) {
            weights.iter_mut().zip(block).for_each(|(weight, logit)| *weight = exp(logit - max));
            total += sum(&weights[..block.len()]);
        }
        let offset = f64::from(max) + total.ln();
        let logprob = |token: u32| (f64::from(logits[token as usize]) - offset) as f32;
        let mut top = largest(&logits[..tokens], top);
        top.sort_unstable_by(best_first);
        Ok(Self { token, logprob: logprob(token), top: top.iter().map(|&(id, _)| (id, logprob(id))).collect() })
    }
}

/// The largest logit and its first place. It fails unless the row can be made into probabilities.
pub(crate) fn peak(logits: &[f32]) -> Result<(u32, f32), Fault> {
    let (mut best, mut start) = (f32::NEG_INFINITY, 0);
    for (index, block) in logits.chunks(BLOCK).enumerate() {
        let max = block_max(block);
        if max > best {
            (best, start) = (max, index * BLOCK);
        }
    }
    match logits[start..].iter().position(|&logit| logit == best) {
        Some(offset) if best.is_finite() => Ok(((start + offset) as u32, best)),
        _ if best < 0.0 => Err(Fault::NothingAllowed),
        _ => Err(Fault::NotFinite),
    }
}

/// NaN counts as infinity.
fn block_max(block: &[f32]) -> f32 {
    let larger = |max: f32, value: f32| if max > value { max } else { value };
    let (groups, rest) = block.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for group in groups {
        for (lane, &value) in lanes.iter_mut().zip(group) {
            *lane = larger(*lane, value);
        }
    }
    let has_nan = block.iter().fold(false, |seen, value| seen | value.is_nan());
    if has_nan { f32::INFINITY } else { lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, larger) }
}

pub(crate) fn sum(values: &[f32]) -> f64 {
    let block_sum = |block: &[f32]| {
        let (groups, rest) = block.as_chunks::<LANES>();
        let mut lanes = [0.0; LANES];
        for group in groups {
            lanes.iter_mut().zip(group).for_each(|(lane, value)| *lane += value);
        }
        f64::from(lanes.iter().chain(rest).sum::<f32>())
    };
    values.chunks(BLOCK).map(block_sum).sum()
}

/// Orders by value, and equal values by the lower place.
pub(crate) fn best_first(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    // Adding zero makes the two zeros equal.
    (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0))
}

/// The `count` largest values above minus infinity, with their places, in no order.
pub(crate) fn largest(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    if count == 0 {
        return Vec::new();
    }
    let cut = |kept: &mut Vec<(u32, f32)>| {
        let (_, &mut (_, least), _) = kept.select_nth_unstable_by(count - 1, best_first);
        kept.truncate(count);
        least
    };
    let (mut kept, mut floor) = (Vec::new(), f32::NEG_INFINITY);
    for (start, block) in (0..).step_by(BLOCK).zip(values.chunks(BLOCK)) {
        if block_max(block) > floor {
            kept.extend((start..).zip(block.iter().copied()).filter(|&(_, value)| value > floor));
            if kept.len() / 2 >= count {
                floor = cut(&mut kept);
            }
        }
    }
    if kept.len() > count {
        cut(&mut kept);
    }
    kept
}

/// e to the power `x`, for `x` up to 0, within 3 parts in 10 million. It is 0 below -87.
///
/// With x = n ln 2 + r, it is 2^n times Taylor's series for e^r. Unlike the standard library's, it vectorises.
/// The GPU's kernels take the same steps, so that their weights have the same bits.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that in the lowest bits.
    const ROUND: f32 = (3 << 22) as f32;
    // ln 2 in two parts, the first so short that its product with n is exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);
    let shifted = x * std::f32::consts::LOG2_E + ROUND;
    let n = shifted - ROUND;
    let r = x - n * LN_2.0 - n * LN_2.1;
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_within_its_bound() {
        for x in (0..870_000).map(|step| step as f32 * -1e-4) {
            let want = f64::from(x).exp();
            assert!((f64::from(super::exp(x)) - want).abs() <= 3e-7 * want, "{x}");
        }
        assert_eq!([0.0, -88.0, f32::MIN, f32::NEG_INFINITY].map(super::exp), [1.0, 0.0, 0.0, 0.0]);
    }
}
