//! Narrows a row down, and picks from what is left.

use crate::logits::{BLOCK, best_first, largest, sum};

pub fn mask(row: &mut [f32], allowed: &[u32]) {
    for (logits, &bits) in row.chunks_mut(32).zip(allowed).filter(|&(_, &bits)| bits != u32::MAX) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if bits & (1 << bit) == 0 { f32::NEG_INFINITY } else { *logit };
        }
    }
}

/// Shortens the row to its largest logits, and returns their ids.
pub fn keep_top_k(row: &mut Vec<f32>, count: usize) -> Vec<u32> {
    let mut kept = largest(row, count);
    kept.sort_unstable_by_key(|&(id, _)| id);
    row.clear();
    row.extend(kept.iter().map(|&(_, logit)| logit));
    kept.into_iter().map(|(id, _)| id).collect()
}

/// Weights are summed in buckets by their leading bits, so only the bucket in which the cut falls is sorted.
pub fn keep_top_p(weights: &mut [f32], share: f32) {
    const SHIFT: u32 = 19;
    const BUCKETS: usize = (1f32.to_bits() >> SHIFT) as usize + 1;
    let bucket = |weight: f32| ((weight.to_bits() >> SHIFT) as usize).min(BUCKETS - 1);
    let mut masses = [0.0; BUCKETS];
    weights.iter().for_each(|&weight| masses[bucket(weight)] += f64::from(weight));

    let mut wanted = f64::from(share) * masses.iter().sum::<f64>();
    let mut last = BUCKETS - 1;
    while last > 0 && masses[last] < wanted {
        wanted -= masses[last];
        last -= 1;
    }
    let mut border: Vec<_> = (0..).zip(weights.iter().copied()).filter(|&(_, it)| bucket(it) == last).collect();
    border.sort_unstable_by(best_first);
    keep_from(weights, f32::from_bits((last as u32 + 1) << SHIFT));
    for (place, weight) in border {
        weights[place as usize] = weight;
        wanted -= f64::from(weight);
        if wanted <= 0.0 {
            break;
        }
    }
}

pub fn keep_from(weights: &mut [f32], least: f32) {
    weights.iter_mut().for_each(|weight| *weight = if *weight < least { 0.0 } else { *weight });
}

/// The place at which the running sum of weights passes a fraction of their total.
pub fn pick(weights: &[f32], fraction: f64) -> usize {
    let sums: Vec<f64> = weights.chunks(BLOCK).map(sum).collect();
    let mut left = fraction * sums.iter().sum::<f64>();
    let start = BLOCK * pass(sums.into_iter(), &mut left);
    start + pass(weights[start..].iter().take(BLOCK).map(|&weight| weight.into()), &mut left)
}

/// Takes weights from `left` until one is larger. If rounding leaves none so, the last that is not 0 is chosen.
fn pass(weights: impl Iterator<Item = f64>, left: &mut f64) -> usize {
    let mut chosen = 0;
    for (place, weight) in weights.enumerate().filter(|&(_, weight)| weight > 0.0) {
        chosen = place;
        if weight > *left {
            break;
        }
        *left -= weight;
    }
    chosen
}
