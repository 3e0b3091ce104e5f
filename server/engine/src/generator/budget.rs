//! How much goes into a step. No reply depends on it, only how evenly the tokens come.

use std::time::Duration;

use millrace_generation::StepBudget;

/// Fewer tokens of prompts would not use the weights that a step reads, and more would be no faster.
const LEAST_TOKENS: usize = 32;
const MOST_TOKENS: usize = 512;
/// A CPU is as fast with half as many, and half the working memory.
const MOST_HOST_TOKENS: usize = 256;
const MOST_ROWS: usize = 256;
/// What prompts may add to a step while there are streams that wait for their next token, and while there are none.
const BESIDE_STREAMS: Duration = Duration::from_millis(400);
const ALONE: Duration = Duration::from_secs(2);
/// After so many steps that found room, a step may be twice as large again.
const RECOVERY_STEPS: u32 = 64;
/// Between two runs of an encoder, other sequences go on for one part in so many of the time that the first took.
const ENCODER_PARTS: u32 = 4;

pub(super) struct Budget {
    most_prompt_tokens: usize,
    /// As measured on the last step that was large enough to tell.
    token_time: Option<Duration>,
    /// What the memory has been found to allow.
    most_tokens: usize,
    steps_with_room: u32,
    /// For how long other sequences go before the encoder.
    owed: Duration,
}

impl Budget {
    pub fn new(is_on_host: bool) -> Self {
        let most_prompt_tokens = if is_on_host { MOST_HOST_TOKENS } else { MOST_TOKENS };
        Self { most_prompt_tokens, token_time: None, most_tokens: usize::MAX, steps_with_room: 0, owed: Duration::ZERO }
    }

    /// `streams` have had a token and want another. `plan_rows` is what the plan's logits allow, and `most_rows` is the
    /// version's own limit.
    pub fn next(&self, streams: usize, plan_rows: usize, most_rows: usize) -> StepBudget {
        let time = if streams > 0 { BESIDE_STREAMS } else { ALONE };
        let fitting = self.token_time.map_or(2 * LEAST_TOKENS, |each| time.div_duration_f64(each) as usize);
        let rows = plan_rows.min(MOST_ROWS).min(most_rows);
        let tokens = (streams.min(rows) + fitting.clamp(LEAST_TOKENS, self.most_prompt_tokens)).min(self.most_tokens);
        StepBudget { tokens, rows: rows.min(tokens), may_encode: self.owed.is_zero() }
    }

    pub fn encoded(&mut self, took: Duration) {
        self.owed = took / ENCODER_PARTS;
    }

    pub fn ran(&mut self, tokens: usize, took: Duration) {
        self.owed = self.owed.saturating_sub(took);
        if tokens >= LEAST_TOKENS {
            self.token_time = Some(took / tokens as u32);
        }
        self.steps_with_room = (self.steps_with_room + 1) % RECOVERY_STEPS;
        if self.steps_with_room == 0 {
            self.most_tokens = self.most_tokens.saturating_mul(2);
        }
    }

    /// A step of so many tokens lacked working memory. An encoder's has none, and cannot be made smaller.
    pub fn halve(&mut self, tokens: usize) {
        if tokens > 0 {
            (self.most_tokens, self.steps_with_room) = (tokens.div_ceil(2), 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_model_takes_prompts_in_smaller_chunks_and_a_tight_one_recovers() {
        let (mut budget, tokens) = (Budget::new(false), |budget: &Budget, streams| budget.next(streams, 32, 99).tokens);
        budget.ran(64, Duration::from_millis(64));
        assert_eq!([0, 5, 100].map(|streams| tokens(&budget, streams)), [512, 405, 432]);
        assert_eq!(tokens(&Budget { token_time: budget.token_time, ..Budget::new(true) }, 0), 256);
        budget.ran(64, Duration::from_secs(64));
        budget.ran(1, Duration::ZERO);
        assert_eq!([0, 5].map(|streams| tokens(&budget, streams)), [32, 37]);
        budget.halve(20);
        assert_eq!(tokens(&budget, 0), 10);
        (0..RECOVERY_STEPS).for_each(|_| budget.ran(1, Duration::ZERO));
        assert_eq!(tokens(&budget, 0), 20);
    }

    #[test]
    fn streams_have_a_turn_between_two_runs_of_an_encoder() {
        let (mut budget, may_encode) = (Budget::new(true), |budget: &Budget| budget.next(1, 32, 99).may_encode);
        assert!(may_encode(&budget));
        budget.encoded(Duration::from_millis(400));
        let turns = [60, 60].map(|millis| {
            budget.ran(1, Duration::from_millis(millis));
            may_encode(&budget)
        });
        assert_eq!(turns, [false, true]);
    }
}
