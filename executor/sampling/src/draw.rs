//! What is asked of one row of logits, and what comes of it.

use std::cell::RefCell;

use millrace_ir::{Error, ErrorKind};

use crate::filters::{keep_from, keep_top_k, keep_top_p, mask, pick};
use crate::logits::{Logprobs, exp, peak};

/// Amounts to add to some tokens' logits, one for each.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shifts<'a> {
    pub tokens: &'a [u32],
    pub amounts: &'a [f32],
}

/// From `bias` to `min_p`, the fields apply in their order. A list names a token at most once, and ids from `tokens` up
/// are ignored in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw<'a> {
    /// Only so many of the row's first logits belong to tokens that may be chosen.
    pub tokens: usize,
    /// Is scored and not chosen, as a prompt's next token is. It may be any place of the row.
    pub forced: Option<u32>,
    /// Asks for the token's log-probability, and for so many of the likeliest tokens in its place.
    pub logprobs: Option<usize>,
    pub bias: Shifts<'a>,
    /// `repetition_penalty` divides these tokens' positive logits, and multiplies their negative ones.
    pub repeated: &'a [u32],
    pub repetition_penalty: f32,
    pub penalties: Shifts<'a>,
    /// A bit for each token that is allowed, lowest first. With no words, all are.
    pub mask: &'a [u32],
    /// The starts and ends of ranges of ids that are not allowed.
    pub gaps: &'a [[u32; 2]],
    /// 0 picks the largest logit, and the lowest id among equals.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    /// Keeps the fewest tokens that have this much probability together, and at least one.
    pub top_p: f32,
    /// Keeps the tokens that have at least this share of the best one's probability.
    pub min_p: f32,
    /// Picks the token at which the running sum of probabilities, by id, passes it. At least 0, and below 1.
    pub fraction: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub token: u32,
    /// If they were asked for.
    pub logprobs: Option<Logprobs>,
}

/// Why a row gave no token. It says nothing about other rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    NotFinite = 1,
    NothingAllowed,
    /// A field is out of its range, or does not suit the row.
    BadDraw,
}

pub type Drawn = Result<Choice, Fault>;

impl Fault {
    pub fn error(self) -> Error {
        let failed = |message| Error::new(ErrorKind::ExecutionFailed, message);
        match self {
            Self::NotFinite => failed("the model's logits hold NaN or infinity"),
            Self::NothingAllowed => failed("the model's logits rule out every token that is allowed"),
            Self::BadDraw => Error::internal("a draw does not suit its row of logits"),
        }
    }
}

// A new row for every token would spend more time in page faults than in sampling.
thread_local!(static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });

impl Draw<'_> {
    /// Picks the largest of the first `tokens` logits, as they are.
    pub fn greedy(tokens: usize) -> Self {
        Self {
            tokens,
            forced: None,
            logprobs: None,
            bias: Shifts::default(),
            repeated: &[],
            repetition_penalty: 1.0,
            penalties: Shifts::default(),
            mask: &[],
            gaps: &[],
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            fraction: 0.0,
        }
    }

    pub fn sample(&self, logits: &[f32]) -> Drawn {
        if !self.suits(logits.len()) {
            return Err(Fault::BadDraw);
        }
        let token = self.forced.map_or_else(|| self.choose(&logits[..self.tokens]), Ok)?;
        let logprobs = self.logprobs.map(|top| Logprobs::new(logits, self.tokens, token, top)).transpose()?;
        Ok(Choice { token, logprobs })
    }

    fn suits(&self, logits: usize) -> bool {
        (1..=logits).contains(&self.tokens)
            && self.forced.is_none_or(|token| (token as usize) < logits)
            && [self.bias, self.penalties].iter().all(|shifts| shifts.tokens.len() == shifts.amounts.len())
            && (self.mask.is_empty() || self.mask.len() >= self.tokens.div_ceil(32))
            && self.repetition_penalty > 0.0
            && [self.repetition_penalty, self.temperature].iter().all(|it| (0.0..=f32::MAX).contains(it))
            && [self.top_p, self.min_p].iter().all(|it| (0.0..=1.0).contains(it))
            && (0.0..1.0).contains(&self.fraction)
    }

    fn choose(&self, logits: &[f32]) -> Result<u32, Fault> {
        // This also checks the row, before a mask can hide a NaN.
        let (best, max) = peak(logits)?;
        let lists = [self.bias.tokens, self.repeated, self.penalties.tokens, self.mask, self.gaps.as_flattened()];
        let (is_plain, is_greedy) = (lists.iter().all(|list| list.is_empty()), self.temperature == 0.0);
        if is_plain && is_greedy {
            return Ok(best);
        }
        SCRATCH.with_borrow_mut(|row| {
            row.clear();
            row.extend_from_slice(logits);
            self.adjust(row);
            let (best, max) = if is_plain { (best, max) } else { peak(row)? };
            Ok(if is_greedy { best } else { self.draw(row, max) })
        })
    }

    fn adjust(&self, row: &mut [f32]) {
        self.bias.add_to(row);
        let penalty = self.repetition_penalty;
        for &token in self.repeated {
            if let Some(logit) = row.get_mut(token as usize).filter(|logit| logit.is_finite()) {
                *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty }.clamp(f32::MIN, f32::MAX);
            }
        }
        self.penalties.add_to(row);
        mask(row, self.mask);
        for &[start, end] in self.gaps {
            row.iter_mut().take(end as usize).skip(start as usize).for_each(|logit| *logit = f32::NEG_INFINITY);
        }
    }

    fn draw(&self, row: &mut Vec<f32>, max: f32) -> u32 {
        let Self { temperature, top_k, top_p, min_p, .. } = *self;
        let ids = (1..row.len()).contains(&top_k).then(|| keep_top_k(row, top_k));
        // From here on the row holds weights, of which the largest is 1.
        row.iter_mut().for_each(|logit| *logit = exp((*logit - max) / temperature));
        if top_p < 1.0 {
            keep_top_p(row, top_p);
        }
        if min_p > 0.0 {
            keep_from(row, min_p);
        }
        let place = pick(row, self.fraction);
        ids.map_or(place as u32, |ids| ids[place])
    }
}

impl Shifts<'_> {
    fn add_to(self, row: &mut [f32]) {
        for (&token, amount) in self.tokens.iter().zip(self.amounts) {
            if let Some(logit) = row.get_mut(token as usize) {
                *logit += amount;
            }
        }
    }
}
