//! Speculative decoding: which of the sequences' guesses are worth a row of a step. No reply depends on it.
//!
//! A row is nearly free while a step waits for its weights, and costs its full share once arithmetic bounds the step.
//! Where one turns into the other depends on the model and the CPU, so it is measured.

use std::sync::Arc;
use std::time::Duration;

use millrace_generation::{Guess, Step, StepBudget};
use millrace_ir::step::PAGE_TOKENS;

use super::driver::Driver;
use crate::catalog::Settings;
use crate::loading::Loaded;

/// By how many doublings a step's time grows as its rows go from 1 to 2, from 2 to 4 and so on, until that is measured.
/// These are of a step to which each row adds a tenth.
const FIRST_SLOPES: [f32; 8] = [0.13, 0.22, 0.36, 0.53, 0.69, 0.82, 0.9, 0.94];
/// What part of an error is corrected at once, and how much less if the two steps were nearly alike.
const LEARNING_RATE: f32 = 0.2;
const DAMPING: f32 = 0.2;
/// In doublings. A larger error is more likely to be another process's doing.
const LARGEST_ERROR: f32 = 0.5;
/// Slopes return to the first ones over about so many steps, so rows that once seemed dear are tried again.
const MEMORY_STEPS: f32 = 2048.0;
/// Costs count for a little more than was measured, since drafts are taken just when the measure is too low.
const CAUTION: f32 = 1.05;
/// The least gain that is worth a draft, in doublings of speed: 2%.
const LEAST_GAIN: f32 = 0.03;
/// After so many steps in a row with drafts, one has none, or what they cost would go unmeasured.
const LONGEST_STREAK: u32 = 24;
/// For so many steps there are no drafts after memory was short.
const PAUSED_STEPS: u32 = 32;

pub(super) struct Drafting {
    slopes: [f32; FIRST_SLOPES.len()],
    last: Option<Measured>,
    streak: u32,
    paused_steps: u32,
}

/// A step in which every sequence was decoding.
#[derive(Clone, Copy)]
struct Measured {
    sequences: usize,
    rows: usize,
    log_time: f32,
}

impl Drafting {
    pub fn new() -> Self {
        Self { slopes: FIRST_SLOPES, last: None, streak: 0, paused_steps: 0 }
    }

    pub fn pause(&mut self) {
        self.paused_steps = PAUSED_STEPS;
    }

    pub fn ran(&mut self, step: &Step, took: Duration) {
        self.paused_steps = self.paused_steps.saturating_sub(1);
        if step.only_decodes() && !took.is_zero() {
            self.learn(Measured {
                sequences: step.members.len(),
                rows: step.rows.len(),
                log_time: took.as_secs_f32().log2(),
            });
        } else {
            self.last = None;
        }
    }

    /// A step is compared only with the one before it, which had the same contexts and about the same load beside it.
    fn learn(&mut self, now: Measured) {
        self.streak = if now.rows > now.sequences { self.streak + 1 } else { 0 };
        self.slopes.iter_mut().zip(FIRST_SLOPES).for_each(|(slope, first)| *slope += (first - *slope) / MEMORY_STEPS);
        let Some(last) = self.last.replace(now).filter(|last| last.sequences == now.sequences) else { return };
        let error =
            (now.log_time - last.log_time - self.cost(last.rows, now.rows)).clamp(-LARGEST_ERROR, LARGEST_ERROR);
        let parts = doublings(last.rows, now.rows);
        let change = LEARNING_RATE * error / (DAMPING + parts.iter().map(|part| part * part).sum::<f32>());
        self.slopes.iter_mut().zip(parts).for_each(|(slope, part)| *slope = (*slope + change * part).max(0.0));
    }

    /// By how many doublings the time grows from one count of rows to another.
    fn cost(&self, from: usize, to: usize) -> f32 {
        self.slopes.iter().zip(doublings(from, to)).map(|(slope, part)| slope * part).sum()
    }

    /// Cuts the drafts, one for each sequence of a step, to at most `most` tokens in all.
    ///
    /// It aims at the highest geometric mean of the sequences' speeds, so one stream gains little at the cost of many.
    fn cut(&self, drafts: &mut [Vec<Guess>], most: usize) {
        let most = if self.streak < LONGEST_STREAK { most } else { 0 };
        let (count, mut gains) = (drafts.len(), Vec::new());
        for (index, draft) in drafts.iter().enumerate() {
            let mut expected = 1.0;
            for guess in draft {
                gains.push(((1.0 + guess.chance / expected).log2() / count as f32, index));
                expected += guess.chance;
            }
        }
        // A draft's gains only fall, so its tokens stay in order.
        gains.sort_by(|one, other| other.0.total_cmp(&one.0));
        let (mut total, mut best) = (0.0, (LEAST_GAIN, 0));
        for (taken, (gain, _)) in (1..=most).zip(&gains) {
            total += gain;
            let net = total - CAUTION * self.cost(count, count + taken);
            if net > best.0 {
                best = (net, taken);
            }
        }
        gains[best.1..].iter().for_each(|&(_, index)| _ = drafts[index].pop());
    }
}

/// How much of each slope's range lies between two counts of rows. It is negative if they fall.
fn doublings(from: usize, to: usize) -> [f32; FIRST_SLOPES.len()] {
    let [from, to] = [from, to].map(|rows| (rows as f32).log2());
    std::array::from_fn(|slope| (to - slope as f32).clamp(0.0, 1.0) - (from - slope as f32).clamp(0.0, 1.0))
}

impl Driver {
    /// On a GPU a row's bits may depend on the rows beside it, so drafts would change replies.
    pub(super) fn may_draft(&self, settings: &Settings, steps: &Loaded) -> bool {
        let is_on_cpu = Arc::ptr_eq(&self.cache.ledger, &self.ledger) && steps.plan.sampled_logits.is_none();
        settings.speculative_decoding && is_on_cpu
    }

    /// A step that has part of a prompt gets none, since it has no arithmetic to spare.
    pub(super) fn add_drafts(&self, step: Step, budget: StepBudget) -> Step {
        if !step.only_decodes() || self.drafting.paused_steps > 0 || self.ledger.lacking() > 0 {
            return step;
        }
        let guesses = |(id, &position)| {
            let generator = self.sequences.get(id).and_then(|sequence| sequence.generator.as_ref());
            let room = PAGE_TOKENS - 1 - position as usize % PAGE_TOKENS;
            generator.map_or(Vec::new(), |generator| generator.draft(room))
        };
        let mut drafts = Vec::from_iter(step.members.iter().zip(&step.positions).map(guesses));
        self.drafting.cut(&mut drafts, budget.rows.min(budget.tokens).saturating_sub(step.rows.len()));
        if drafts.iter().all(Vec::is_empty) {
            return step;
        }
        let drafts = drafts.iter().map(|draft| draft.iter().map(|guess| guess.token).collect());
        self.cache.change(|batcher| batcher.add_drafts(step, drafts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens a second beside what they are with no drafts. Each guess is right with these odds, and times are noisy.
    fn speed_up(sequences: usize, odds: f32, time: fn(f32) -> f32) -> f32 {
        let (mut drafting, mut random) = (Drafting::new(), fastrand::Rng::with_seed(1));
        let (mut tokens, mut spent) = (0, 0.0);
        for _ in 0..4000 {
            let draft = |_| (1..=random.i32(0..16)).map(|ahead| Guess { token: 0, chance: odds.powi(ahead) }).collect();
            let mut drafts: Vec<Vec<Guess>> = (0..sequences).map(draft).collect();
            drafting.cut(&mut drafts, 100);
            let rows = sequences + drafts.iter().map(Vec::len).sum::<usize>();
            let accepted = |draft: &Vec<Guess>| draft.iter().take_while(|_| random.f32() < odds).count();
            tokens += sequences + drafts.iter().map(accepted).sum::<usize>();
            spent += time(rows as f32);
            let noise = if random.u8(..50) == 0 { 3.0 } else { 0.9 + 0.2 * random.f32() };
            drafting.learn(Measured { sequences, rows, log_time: (time(rows as f32) * noise).log2() });
        }
        tokens as f32 / spent / (sequences as f32 / time(sequences as f32))
    }

    #[test]
    fn drafts_gain_where_rows_are_cheap_and_lose_little_where_they_are_dear() {
        let cheap: fn(f32) -> f32 = |rows| 1.0 + rows / 20.0;
        let bound_by_arithmetic: fn(f32) -> f32 = |rows| rows;
        let dear_past_one: fn(f32) -> f32 = |rows| if rows > 1.0 { 2.0 + rows / 4.0 } else { 1.0 };
        for (machine, time) in [cheap, bound_by_arithmetic, dear_past_one].into_iter().enumerate() {
            for (sequences, odds) in
                [1, 2, 8, 32].into_iter().flat_map(|it| [0.05, 0.3, 0.6, 0.9].map(|odds| (it, odds)))
            {
                let gain = speed_up(sequences, odds, time);
                assert!(gain > 0.98, "machine {machine}, {sequences} sequences, odds of {odds}: {gain}");
            }
        }
        assert!(speed_up(1, 0.9, cheap) > 3.0 && speed_up(8, 0.9, cheap) > 1.5 && speed_up(1, 0.3, cheap) > 1.2);
    }

    #[test]
    fn the_likeliest_guesses_get_the_rows_that_there_are() {
        let draft = |odds: f32| Vec::from_iter((1..9).map(|ahead| Guess { token: 0, chance: odds.powi(ahead) }));
        let mut drafts = [draft(0.01), draft(0.99), Vec::new()];
        Drafting::new().cut(&mut drafts, 2);
        assert_eq!(drafts, [Vec::new(), draft(0.99)[..2].to_vec(), Vec::new()]);
    }
}
