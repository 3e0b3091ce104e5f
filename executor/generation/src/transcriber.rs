//! Turns one sequence's rows of logits into the tokens of a window of speech, by the rules of Whisper's decoding.

use std::ops::Range;
use std::sync::Arc;

use millrace_ir::{Error, Result};
use millrace_sampling::{Choice, Draw, Fault, Logprobs};

use crate::batcher::{NewSequence, Source};
use crate::generator::{FinishReason, Next, Output};
use crate::invalid;
use crate::sampling::{Sampler, Sampling, check_ids};

/// A model's special tokens, and what it must not say. Ids that it has no logits for are ignored in the lists.
#[derive(Clone, Debug)]
pub struct SpeechRules {
    /// The length of a row of logits.
    pub logits: usize,
    /// Starts a transcript. Its row gives the language, and the probability that nobody speaks.
    pub start: u32,
    /// The ids below it are text.
    pub end: u32,
    pub no_speech: u32,
    /// The ids above it are timestamps.
    pub no_timestamps: u32,
    pub suppressed: Vec<u32>,
    /// These are suppressed only as the first token.
    pub suppressed_first: Vec<u32>,
    /// The latest timestamp that a window may start with, counted from the first.
    pub max_initial_timestamp: Option<usize>,
}

#[derive(Clone)]
enum Goal {
    /// One of these tokens.
    Language(Vec<u32>),
    Text,
    TimedText,
}

/// One sequence of a window. Each [`Output`] has its token's log-probability among those that the rules allow, before
/// any temperature. That of the start token's row also has the model's own for "no speech", as the one entry of `top`.
#[derive(Clone)]
pub struct Transcriber {
    rules: Arc<SpeechRules>,
    goal: Goal,
    sampler: Sampler,
    prompt: Vec<u32>,
    max_tokens: usize,
    /// Where the start token is in the prompt, and the token whose row comes next.
    start: usize,
    position: usize,
    reply: Vec<u32>,
    /// The last row, less what the rules forbid.
    row: Vec<f32>,
}

impl Transcriber {
    /// It gives at most `max_tokens`, with timestamps unless the prompt ends with the token that turns them off.
    pub fn new(rules: Arc<SpeechRules>, prompt: Vec<u32>, max_tokens: usize, sampling: Sampling) -> Result<Self> {
        check_ids("prompt", &prompt, rules.logits)?;
        check_ids("the model's special tokens", &[rules.end, rules.no_speech, rules.no_timestamps], rules.logits)?;
        sampling.check(rules.logits)?;
        let start = prompt.iter().rposition(|&token| token == rules.start);
        let start = start.ok_or_else(|| invalid("prompt", "lacks the token that starts a transcript"))?;
        let goal = if prompt.last() == Some(&rules.no_timestamps) { Goal::Text } else { Goal::TimedText };
        let (sampler, reply, row) = (Sampler::new(Arc::new(sampling.into()), &prompt, 0), Vec::new(), Vec::new());
        Ok(Self { rules, goal, sampler, prompt, max_tokens, start, position: start, reply, row })
    }

    /// It gives one token: the likeliest of these to follow the start token.
    pub fn detecting(rules: Arc<SpeechRules>, languages: Vec<u32>) -> Result<Self> {
        check_ids("language", &languages, rules.logits)?;
        let (prompt, greedy) = (vec![rules.start], Sampling { temperature: 0.0, ..Sampling::default() });
        Ok(Self { goal: Goal::Language(languages), ..Self::new(rules, prompt, 1, greedy)? })
    }

    /// What to add to the batcher.
    pub fn sequence<'a>(&'a self, owner: &'a [u8], priority: u64, source: Source) -> NewSequence<'a> {
        NewSequence { prompt: &self.prompt, owner, priority, first_row: self.start, source: Some(source) }
    }

    /// How many tokens have been sampled. An end token counts.
    pub fn completion_tokens(&self) -> usize {
        self.reply.len()
    }

    /// Takes the sequence's next row of logits. An error ends this sequence, and says nothing about the others.
    pub fn advance(&mut self, logits: &[f32]) -> Result<Output> {
        if logits.len() != self.rules.logits {
            return Err(Error::internal(format!("a row has {} logits, not {}", logits.len(), self.rules.logits)));
        }
        let (next, logprobs) = self.read(logits).map_err(Fault::error)?;
        Ok(Output { next, logprobs, deltas: Vec::new() })
    }

    fn read(&mut self, logits: &[f32]) -> Result<(Next, Option<Logprobs>), Fault> {
        let silence = Draw { forced: Some(self.rules.no_speech), logprobs: Some(0), ..Draw::greedy(logits.len()) };
        let silence = if self.position == self.start { silence.sample(logits)?.logprobs } else { None };
        let top = Vec::from_iter(silence.iter().map(|it| (it.token, it.logprob)));
        self.position += 1;
        if self.position < self.prompt.len() {
            return Ok((Next::Prompt, silence.map(|it| Logprobs { top, ..it })));
        }

        self.restrict(logits)?;
        let Choice { token, logprobs } =
            Draw { logprobs: Some(0), ..self.sampler.draw(logits.len()) }.sample(&self.row)?;
        self.sampler.accept(token);
        self.reply.push(token);
        let next = match token {
            _ if token == self.rules.end => Next::Finished(FinishReason::Stop),
            _ if self.reply.len() >= self.max_tokens => Next::Finished(FinishReason::Length),
            _ => Next::Token(token),
        };
        Ok((next, logprobs.map(|it| Logprobs { top, ..it })))
    }

    /// Fills `row` with the logits of the tokens that may come next.
    fn restrict(&mut self, logits: &[f32]) -> Result<(), Fault> {
        let Self { rules, goal, reply, row, .. } = self;
        row.clear();
        if let Goal::Language(languages) = goal {
            row.resize(logits.len(), f32::NEG_INFINITY);
            languages.iter().for_each(|&token| row[token as usize] = logits[token as usize]);
            return Ok(());
        }
        row.extend_from_slice(logits);
        for &token in rules.suppressed.iter().chain(rules.suppressed_first.iter().filter(|_| reply.is_empty())) {
            forbid(row, token as usize..token as usize + 1);
        }
        if matches!(goal, Goal::TimedText) {
            rules.order_timestamps(reply, row);
            rules.prefer_timestamps(row)?;
        }
        Ok(())
    }
}

impl SpeechRules {
    fn first_timestamp(&self) -> usize {
        self.no_timestamps as usize + 1
    }

    /// A reply starts with an early timestamp. Later ones come in pairs between texts, and never fall.
    fn order_timestamps(&self, reply: &[u32], row: &mut [f32]) {
        let (first, is_timestamp) = (self.first_timestamp(), |token: &u32| *token > self.no_timestamps);
        forbid(row, first - 1..first);
        let latest = reply.iter().copied().rfind(is_timestamp).map_or(0, |token| token as usize);
        match reply {
            [] => {
                forbid(row, 0..first);
                forbid(row, self.max_initial_timestamp.map_or(usize::MAX, |most| first + most + 1)..usize::MAX);
            }
            // A segment has just ended, and the next may start at the same time.
            [.., before, last] if is_timestamp(last) && !is_timestamp(before) => {
                forbid(row, 0..self.end as usize);
                forbid(row, first..latest);
            }
            [.., last] if is_timestamp(last) => forbid(row, first..usize::MAX),
            _ => forbid(row, first..latest + 1),
        }
    }

    /// Forces a timestamp if together they are likelier than any other token.
    fn prefer_timestamps(&self, row: &mut [f32]) -> Result<(), Fault> {
        let (others, timestamps) = row.split_at_mut(self.first_timestamp());
        let best = match Draw::greedy(others.len()).sample(others) {
            Err(Fault::NothingAllowed) => return Ok(()),
            best => others[best?.token as usize],
        };
        if timestamps.iter().map(|&logit| f64::from(logit - best).exp()).sum::<f64>() > 1.0 {
            others.fill(f32::NEG_INFINITY);
        }
        Ok(())
    }
}

/// The range may be empty, or pass the row's end.
fn forbid(row: &mut [f32], tokens: Range<usize>) {
    let end = tokens.end.min(row.len());
    row[tokens.start.min(end)..end].fill(f32::NEG_INFINITY);
}
