//! The parts of text generation that need no model, no transport and no async.
//!
//! A model has one [`Vocabulary`] and one [`Batcher`]. A [`Request`] checks a prompt's options, and gives each of its
//! choices a sequence for the batcher and a [`Generator`]. The batcher knows only tokens and pages, so its calls are
//! short enough for a lock. Sampling and text are the generator's, and need none.
//!
//! ```text
//! let id = batcher.add(request.sequence(owner, priority))?;
//! generators.insert(id, request.choice(0));
//!
//! while let Schedule::Step(step) = batcher.schedule(budget) {
//!     let logits = model.run(&step)?;             // or, on a failure, batcher.abandon()
//!     batcher.complete(&step);
//!     for (id, row) in step.row_sequences.iter().zip(logits) {
//!         let output = generators[id].advance(row)?;
//!         match output.next {
//!             Next::Prompt => {}
//!             Next::Token(token) => batcher.push(*id, token)?,
//!             Next::Finished(_) => batcher.remove(*id),
//!         }
//!     }
//! }
//! ```
//!
//! A model that samples for itself is given [`Generator::draws`] with the step, and its results go to
//! [`Generator::accept`] in place of `advance`.
//!
//! For speculative decoding, [`Batcher::add_drafts`] puts each [`Generator::draft`] into a step. A sequence's rows are
//! then read as above, but only until one gives a token that [`Step::row_token`] does not have for the next.
//!
//! A [`Transcriber`] takes the place of both the request and the generator for a window of speech.

#![forbid(unsafe_code)]

mod batcher;
mod decoder;
mod delta;
mod drafter;
mod generator;
mod grammar;
mod options;
mod pages;
mod prefixes;
mod reasoning;
mod request;
mod sampling;
mod schema;
mod step;
mod stop;
mod text;
mod tool_form;
mod tools;
mod transcriber;
mod vocabulary;

use std::fmt::Display;

use millrace_ir::{Error, ErrorKind};

pub use batcher::{Batcher, NewSequence, Source};
pub use delta::Delta;
pub use drafter::Guess;
pub use generator::{FinishReason, Generator, Next, Output};
pub use millrace_sampling::Logprobs;
pub use options::{Chat, Options, ResponseFormat, ToolChoice};
pub use pages::PageMemory;
pub use request::Request;
pub use sampling::Sampling;
pub use step::{Schedule, SequenceId, Step, StepBudget};
pub use transcriber::{SpeechRules, Transcriber};
pub use vocabulary::Vocabulary;

/// A refusal, whose message starts with the request's field and a colon.
fn invalid(field: impl Display, fault: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidRequest, fault).within(field)
}
