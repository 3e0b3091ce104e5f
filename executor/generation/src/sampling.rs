//! Chooses a token from a row of logits.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use millrace_ir::Result;

use crate::invalid;
use crate::logits::{BLOCK, best_first, exp, largest, peak, sum};

/// The filters, in the order that they apply. By default none changes anything.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Added to these tokens' logits.
    pub logit_bias: BTreeMap<u32, f32>,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply.
    pub repetition_penalty: f32,
    /// Taken from a logit for each time that its token is in the reply.
    pub frequency_penalty: f32,
    /// Taken from a logit if its token is in the reply.
    pub presence_penalty: f32,
    /// 0 picks the largest logit, and the lowest id among equals.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    /// Keeps the fewest tokens that have this much probability together, and at least one.
    pub top_p: f32,
    /// Keeps the tokens that have at least this share of the best one's probability.
    pub min_p: f32,
    /// With none, each choice draws its own.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            logit_bias: BTreeMap::new(),
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: None,
        }
    }
}

impl Sampling {
    pub(crate) fn check(&self, tokens: usize) -> Result<()> {
        let within = |field, value: f32, range: RangeInclusive<f32>| match range.contains(&value) {
            true => Ok(()),
            false => Err(invalid(field, format!("must be from {} to {}, not {value}", range.start(), range.end()))),
        };
        within("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?;
        within("presence_penalty", self.presence_penalty, -2.0..=2.0)?;
        within("temperature", self.temperature, 0.0..=2.0)?;
        within("top_p", self.top_p, 0.0..=1.0)?;
        within("min_p", self.min_p, 0.0..=1.0)?;
        if !(self.repetition_penalty > 0.0 && self.repetition_penalty.is_finite()) {
            return Err(invalid("repetition_penalty", format!("must be above 0, not {}", self.repetition_penalty)));
        }
        self.logit_bias.values().try_for_each(|&bias| within("logit_bias", bias, -100.0..=100.0))?;
        check_ids("logit_bias", self.logit_bias.keys(), tokens)
    }
}

pub(crate) fn check_ids<'a>(field: &str, ids: impl IntoIterator<Item = &'a u32>, tokens: usize) -> Result<()> {
    match ids.into_iter().find(|&&id| id as usize >= tokens) {
        Some(id) => Err(invalid(field, format!("token {id} is outside the vocabulary of {tokens}"))),
        None => Ok(()),
    }
}

/// SplitMix64. A seed must give the same words in every release, so this must never change.
struct Random(u64);

impl Random {
    fn new(seed: u64, choice: u32) -> Self {
        Self(Self(Self(seed).next() ^ u64::from(choice)).next())
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// At least 0, and below 1.
    fn fraction(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }
}

// A new row for every token would spend more time in page faults than in sampling.
thread_local!(static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });

/// One sequence's sampling.
pub(crate) struct Sampler {
    options: Arc<Sampling>,
    random: Random,
    /// The tokens of the prompt and the reply, if there is a repetition penalty.
    seen: BTreeSet<u32>,
    /// How often each token is in the reply, if there is a penalty for that.
    counts: BTreeMap<u32, u32>,
}

impl Sampler {
    pub fn new(options: Arc<Sampling>, prompt: &[u32], choice: u32) -> Self {
        let random = Random::new(options.seed.unwrap_or_else(|| fastrand::u64(..)), choice);
        let seen = if options.repetition_penalty == 1.0 { BTreeSet::new() } else { prompt.iter().copied().collect() };
        Self { options, random, seen, counts: BTreeMap::new() }
    }

    /// `allowed` has a bit for each token, lowest first.
    pub fn sample(&mut self, logits: &[f32], allowed: Option<&[u32]>) -> Result<u32> {
        // This also checks the row, before a mask can hide a NaN.
        let (best, max) = peak(logits)?;
        let is_plain = self.options.logit_bias.is_empty() && self.seen.is_empty() && self.counts.is_empty();
        let is_plain = is_plain && allowed.is_none();
        let is_greedy = self.options.temperature == 0.0;
        let token = if is_plain && is_greedy {
            best
        } else {
            SCRATCH.with_borrow_mut(|row| -> Result<u32> {
                row.clear();
                row.extend_from_slice(logits);
                self.adjust(row);
                allowed.inspect(|allowed| mask(row, allowed));
                let (best, max) = if is_plain { (best, max) } else { peak(row)? };
                Ok(if is_greedy { best } else { self.draw(row, max) })
            })?
        };
        if self.options.repetition_penalty != 1.0 {
            self.seen.insert(token);
        }
        if self.options.frequency_penalty != 0.0 || self.options.presence_penalty != 0.0 {
            *self.counts.entry(token).or_default() += 1;
        }
        Ok(token)
    }

    fn adjust(&self, row: &mut [f32]) {
        let options = &*self.options;
        for (&token, bias) in &options.logit_bias {
            row[token as usize] += bias;
        }
        for &token in self.seen.range(..row.len() as u32) {
            let (logit, penalty) = (&mut row[token as usize], options.repetition_penalty);
            if logit.is_finite() {
                *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty }.clamp(f32::MIN, f32::MAX);
            }
        }
        for (&token, &count) in &self.counts {
            row[token as usize] -= options.frequency_penalty * count as f32 + options.presence_penalty;
        }
    }

    fn draw(&mut self, row: &mut Vec<f32>, max: f32) -> u32 {
        let Sampling { temperature, top_k, top_p, min_p, .. } = *self.options;
        let ids = (1..row.len()).contains(&top_k).then(|| keep_top_k(row, top_k));
        // From here on the row holds weights, of which the largest is 1.
        row.iter_mut().for_each(|logit| *logit = exp((*logit - max) / temperature));
        if top_p < 1.0 {
            keep_top_p(row, top_p);
        }
        if min_p > 0.0 {
            keep_from(row, min_p);
        }
        let place = pick(row, self.random.fraction());
        ids.map_or(place as u32, |ids| ids[place])
    }
}

fn mask(row: &mut [f32], allowed: &[u32]) {
    for (logits, &bits) in row.chunks_mut(32).zip(allowed).filter(|&(_, &bits)| bits != u32::MAX) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if bits & (1 << bit) == 0 { f32::NEG_INFINITY } else { *logit };
        }
    }
}

/// Shortens the row to its largest logits, and returns their ids.
fn keep_top_k(row: &mut Vec<f32>, count: usize) -> Vec<u32> {
    let mut kept = largest(row, count);
    kept.sort_unstable_by_key(|&(id, _)| id);
    row.clear();
    row.extend(kept.iter().map(|&(_, logit)| logit));
    kept.into_iter().map(|(id, _)| id).collect()
}

/// Weights are summed in buckets by their leading bits, so only the bucket in which the cut falls is sorted.
fn keep_top_p(weights: &mut [f32], share: f32) {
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

fn keep_from(weights: &mut [f32], least: f32) {
    weights.iter_mut().for_each(|weight| *weight = if *weight < least { 0.0 } else { *weight });
}

/// The place at which the running sum of weights passes a fraction of their total.
fn pick(weights: &[f32], fraction: f64) -> usize {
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Each token's probability, by sorting them all.
    fn plainly(options: &Sampling, logits: &[f32], prompt: &[u32], reply: &[u32], allowed: &[u32]) -> Vec<f64> {
        let mut ranked = Vec::new();
        for (id, &logit) in (0u32..).zip(logits).filter(|(id, _)| allowed[*id as usize / 32] >> (id % 32) & 1 == 1) {
            let mut logit = logit + options.logit_bias.get(&id).unwrap_or(&0.0);
            if prompt.contains(&id) || reply.contains(&id) {
                logit =
                    if logit < 0.0 { logit * options.repetition_penalty } else { logit / options.repetition_penalty };
            }
            let count = reply.iter().filter(|&&it| it == id).count() as f32;
            logit -= options.frequency_penalty * count + options.presence_penalty * count.min(1.0);
            ranked.push((id as usize, f64::from(logit)));
        }
        ranked.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
        let top_k = if options.temperature == 0.0 { 1 } else { options.top_k };
        ranked.truncate(if top_k == 0 { usize::MAX } else { top_k });
        let weight = |logit: f64| ((logit - ranked[0].1) / f64::from(options.temperature).max(1e-9)).exp();
        let total: f64 = ranked.iter().map(|it| weight(it.1)).sum();
        let (mut odds, mut kept) = (vec![0.0; logits.len()], 0.0);
        for &(id, logit) in &ranked {
            if kept == 0.0 || (kept < f64::from(options.top_p) * total && weight(logit) >= options.min_p.into()) {
                odds[id] = weight(logit);
                kept += odds[id];
            }
        }
        odds.iter().map(|weight| weight / kept).collect()
    }

    #[test]
    fn every_mix_of_filters_draws_what_a_full_sort_draws() {
        for seed in 0..600 {
            let mut random = fastrand::Rng::with_seed(seed);
            let size = random.usize(1..1500);
            let mut one_of = |values: &[f32]| *random.choice(values).unwrap();
            let options = Sampling {
                logit_bias: BTreeMap::from_iter((seed % 3 == 0).then(|| (size as u32 / 2, one_of(&[-100.0, 5.0])))),
                repetition_penalty: one_of(&[1.0, 1.0, 1.25, 0.5]),
                frequency_penalty: one_of(&[0.0, 0.0, 0.75, -1.0]),
                presence_penalty: one_of(&[0.0, 0.0, 1.5]),
                temperature: one_of(&[0.0, 1e-30, 0.3, 1.0, 1.0, 2.0]),
                top_k: one_of(&[0.0, 0.0, 0.0, 1.0, 7.0, 300.0, 1e18]) as usize,
                top_p: one_of(&[1.0, 1.0, 0.0, 0.43, 0.953]),
                min_p: one_of(&[0.0, 0.0, 0.05, 1.0]),
                seed: Some(seed),
            };
            let prompt: Vec<u32> = (0..20).map(|_| random.u32(..size as u32 + 5)).collect();
            let (mut sampler, mut twin) = (Sampler::new(options.clone().into(), &prompt, 2), Random::new(seed, 2));
            let mut reply = Vec::new();
            // Few distinct values, so that there are ties.
            let logits: Vec<f32> = (0..size).map(|_| random.i32(-40..40) as f32 / 4.0).collect();
            for _ in 0..8 {
                let is_masked = random.bool();
                let word = |_| if is_masked { random.u32(..) | 1 } else { u32::MAX };
                let allowed: Vec<u32> = (0..size.div_ceil(32)).map(word).collect();
                let odds = plainly(&options, &logits, &prompt, &reply, &allowed);
                let token = sampler.sample(&logits, is_masked.then_some(&allowed)).unwrap() as usize;
                let (before, drawn) = (odds[..token].iter().sum::<f64>(), twin.fraction());
                let is_right = odds[token] > 0.0 && (before - 1e-5..before + odds[token] + 1e-5).contains(&drawn);
                assert!(is_right, "seed {seed}: {options:?}");
                reply.push(token as u32);
            }
        }
    }

    #[test]
    fn the_generator_is_splitmix64_and_choices_differ() {
        let mut random = Random(0);
        assert_eq!([random.next(), random.next()], [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
        let starts: BTreeSet<u64> = (0..2500).map(|at| Random::new(at / 50, at as u32 % 50).next()).collect();
        assert_eq!(starts.len(), 2500);
    }
}
