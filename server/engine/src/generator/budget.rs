//! How much goes into a step. No reply depends on it, only how evenly the tokens come.

use std::time::Duration;

use millrace_generation::StepBudget;

/// Fewer tokens of prompts would not use the weights that a step reads, and more would be no faster.
const LEAST_TOKENS: usize = 32;
const MOST_TOKENS: usize = 512;
const MOST_ROWS: usize = 256;
/// What prompts may add to a step while there are streams that wait for their next token, and while there are none.
const BESIDE_STREAMS: Duration = Duration::from_millis(400);
const ALONE: Duration = Duration::from_secs(2);
/// After so many steps that found room, a step may be twice as large again.
const RECOVERY_STEPS: u32 = 64;

pub(super) struct Budget {
    /// As measured on the last step that was large enough to tell.
    token_time: Option<Duration>,
    /// What the memory has been found to allow.
    most_tokens: usize,
    steps_with_room: u32,
}

impl Budget {
    pub fn new() -> Self {
        Self { token_time: None, most_tokens: usize::MAX, steps_with_room: 0 }
    }

    /// `streams` have had a token and want another. `plan_rows` is what the plan's logits allow, and `most_rows` is the
    /// version's own limit.
    pub fn next(&self, streams: usize, plan_rows: usize, most_rows: usize) -> StepBudget {
        let time = if streams > 0 { BESIDE_STREAMS } else { ALONE };
        let fitting = self.token_time.map_or(2 * LEAST_TOKENS, |each| time.div_duration_f64(each) as usize);
        let rows = plan_rows.min(MOST_ROWS).min(most_rows);
        let tokens = (streams.min(rows) + fitting.clamp(LEAST_TOKENS, MOST_TOKENS)).min(self.most_tokens);
        StepBudget { tokens, rows: rows.min(tokens) }
    }

    pub fn ran(&mut self, tokens: usize, took: Duration) {
        if tokens >= LEAST_TOKENS {
            self.token_time = Some(took / tokens as u32);
        }
        self.steps_with_room = (self.steps_with_room + 1) % RECOVERY_STEPS;
        if self.steps_with_room == 0 {
            self.most_tokens = self.most_tokens.saturating_mul(2);
        }
    }

    /// A step of so many tokens lacked working memory.
    pub fn halve(&mut self, tokens: usize) {
        (self.most_tokens, self.steps_with_room) = (tokens.div_ceil(2), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_model_takes_prompts_in_smaller_chunks_and_a_tight_one_recovers() {
        let (mut budget, tokens) = (Budget::new(), |budget: &Budget, streams| budget.next(streams, 32, 99).tokens);
        budget.ran(64, Duration::from_millis(64));
        assert_eq!([0, 5, 100].map(|streams| tokens(&budget, streams)), [512, 405, 432]);
        budget.ran(64, Duration::from_secs(64));
        budget.ran(1, Duration::ZERO);
        assert_eq!([0, 5].map(|streams| tokens(&budget, streams)), [32, 37]);
        budget.halve(20);
        assert_eq!(tokens(&budget, 0), 10);
        (0..RECOVERY_STEPS).for_each(|_| budget.ran(1, Duration::ZERO));
        assert_eq!(tokens(&budget, 0), 20);
    }
}
