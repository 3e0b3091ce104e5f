//! The two kinds of sequence that a driver runs: text that is continued, and speech that is transcribed.

use std::sync::Arc;

use millrace_generation::{Generator, Guess, NewSequence, Output, Request, Transcriber};

use super::speech::Encoded;

#[expect(clippy::large_enum_variant, reason = "text is the usual kind, and a box would save little")]
pub(super) enum Prompt {
    Text(Request),
    Speech(Transcriber, Arc<Encoded>),
}

/// Turns one sequence's rows of logits into its tokens.
#[expect(clippy::large_enum_variant, reason = "text is the usual kind, and a box would save little")]
pub(super) enum Decoder {
    Text(Generator),
    Speech(Transcriber),
}

impl Prompt {
    pub fn sequence<'a>(&'a self, owner: &'a str) -> NewSequence<'a> {
        match self {
            Self::Text(request) => request.sequence(owner.as_bytes(), 0),
            Self::Speech(transcriber, encoded) => transcriber.sequence(owner.as_bytes(), 0, encoded.source),
        }
    }

    pub fn choice(&self, index: u32, has_drafts: bool) -> Decoder {
        match self {
            Self::Text(request) if has_drafts => Decoder::Text(request.choice(index).with_drafts()),
            Self::Text(request) => Decoder::Text(request.choice(index)),
            Self::Speech(transcriber, _) => Decoder::Speech(transcriber.clone()),
        }
    }

    /// What its encoder reads.
    pub fn encoded(&self) -> Option<&Arc<Encoded>> {
        if let Self::Speech(_, encoded) = self { Some(encoded) } else { None }
    }
}

impl Decoder {
    pub fn advance(&mut self, logits: &[f32]) -> millrace_ir::Result<Output> {
        match self {
            Self::Text(generator) => generator.advance(logits),
            Self::Speech(transcriber) => transcriber.advance(logits),
        }
    }

    pub fn completion_tokens(&self) -> usize {
        match self {
            Self::Text(generator) => generator.completion_tokens(),
            Self::Speech(transcriber) => transcriber.completion_tokens(),
        }
    }

    /// Speech seldom repeats itself, and has no drafts.
    pub fn draft(&self, most: usize) -> Vec<Guess> {
        if let Self::Text(generator) = self { generator.draft(most) } else { Vec::new() }
    }

    /// Only text is ever sampled by the plan itself.
    pub fn text(&mut self) -> Option<&mut Generator> {
        if let Self::Text(generator) = self { Some(generator) } else { None }
    }
}
