//! What models do with text, pictures and sound, with no HTTP. Each task tokenises or decodes its inputs, runs the model
//! once for each, and makes of the outputs what the model's publisher's library does.

#![forbid(unsafe_code)]

pub mod answer;
pub mod classify;
pub mod embed;
pub mod generate;
mod inputs;
mod offsets;
mod outputs;
mod pictures;
pub mod rerank;
pub mod tag;
mod tokenize;
pub mod transcribe;

pub use inputs::{Input, Inputs, MAX_INPUTS, Truncation};
use millrace_engine::admitted::Timing;
use millrace_engine::memory::Charge;
pub use pictures::Pictures;
pub use tokenize::tokenize;

/// What a task gives.
pub struct Answered<T> {
    pub value: T,
    /// How many tokens the model read.
    pub tokens: usize,
    /// The memory of `value`.
    pub charge: Charge,
    pub timing: Timing,
}

impl<T> Answered<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Answered<U> {
        Answered { value: change(self.value), tokens: self.tokens, charge: self.charge, timing: self.timing }
    }
}
