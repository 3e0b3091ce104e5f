//! The options of sampling, and what a sequence keeps between its draws.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use millrace_ir::Result;
use millrace_sampling::{Draw, Shifts};

use crate::invalid;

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
#[derive(Clone)]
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

/// A request's options, in the form that its choices share.
pub(crate) struct Shared {
    /// Its `logit_bias` has moved to `biased` and `biases`.
    options: Sampling,
    biased: Vec<u32>,
    biases: Vec<f32>,
}

impl From<Sampling> for Shared {
    fn from(mut options: Sampling) -> Self {
        let (biased, biases) = std::mem::take(&mut options.logit_bias).into_iter().unzip();
        Self { options, biased, biases }
    }
}

/// What one sequence's next draw depends on. Its lists are in order, and a draw borrows them.
#[derive(Clone)]
pub(crate) struct Sampler {
    shared: Arc<Shared>,
    random: Random,
    /// The tokens of the prompt and the reply, if there is a repetition penalty.
    seen: Vec<u32>,
    /// The reply's tokens, if there is a penalty for them, with how often each is there and what that adds to its logit.
    said: Vec<u32>,
    counts: Vec<u32>,
    penalties: Vec<f32>,
}

impl Sampler {
    pub fn new(shared: Arc<Shared>, prompt: &[u32], choice: u32) -> Self {
        let random = Random::new(shared.options.seed.unwrap_or_else(|| fastrand::u64(..)), choice);
        let penalized = if shared.options.repetition_penalty == 1.0 { &[] } else { prompt };
        let seen = BTreeSet::from_iter(penalized).into_iter().copied().collect();
        Self { shared, random, seen, said: Vec::new(), counts: Vec::new(), penalties: Vec::new() }
    }

    /// The next draw among so many tokens. It stays the same until [`Self::accept`].
    pub fn draw(&self, tokens: usize) -> Draw<'_> {
        let Sampling { repetition_penalty, temperature, top_k, top_p, min_p, .. } = self.shared.options;
        Draw {
            bias: Shifts { tokens: &self.shared.biased, amounts: &self.shared.biases },
            repeated: &self.seen,
            repetition_penalty,
            penalties: Shifts { tokens: &self.said, amounts: &self.penalties },
            temperature,
            top_k,
            top_p,
            min_p,
            fraction: self.random.clone().fraction(),
            ..Draw::greedy(tokens)
        }
    }

    pub fn accept(&mut self, token: u32) {
        let Sampling { repetition_penalty, frequency_penalty, presence_penalty, .. } = self.shared.options;
        self.random.next();
        if repetition_penalty != 1.0
            && let Err(place) = self.seen.binary_search(&token)
        {
            self.seen.insert(place, token);
        }
        if frequency_penalty != 0.0 || presence_penalty != 0.0 {
            let place = self.said.binary_search(&token).unwrap_or_else(|place| {
                self.said.insert(place, token);
                self.counts.insert(place, 0);
                self.penalties.insert(place, 0.0);
                place
            });
            self.counts[place] += 1;
            self.penalties[place] = -(frequency_penalty * self.counts[place] as f32 + presence_penalty);
        }
    }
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
            let (mut sampler, mut twin) =
                (Sampler::new(Arc::new(options.clone().into()), &prompt, 2), Random::new(seed, 2));
            let mut reply = Vec::new();
            // Few distinct values, so that there are ties.
            let logits: Vec<f32> = (0..size).map(|_| random.i32(-40..40) as f32 / 4.0).collect();
            for _ in 0..8 {
                let is_masked = random.bool();
                let word = |_| if is_masked { random.u32(..) | 1 } else { u32::MAX };
                let allowed: Vec<u32> = (0..size.div_ceil(32)).map(word).collect();
                let odds = plainly(&options, &logits, &prompt, &reply, &allowed);
                let draw = Draw { mask: if is_masked { &allowed } else { &[] }, ..sampler.draw(size) };
                let token = draw.sample(&logits).unwrap().token as usize;
                sampler.accept(token as u32);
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
