//! Parts the reasoning at the start of a reply from the answer.

use crate::delta::Delta;
use crate::stop::partial_start;

pub(crate) const OPEN: &str = "<think>";
pub(crate) const CLOSE: &str = "</think>";

/// Whether a rendered prompt leaves the model inside a think tag.
pub(crate) fn is_opened_by(prompt: &str) -> bool {
    prompt.trim_end().ends_with(OPEN)
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Start,
    Opened,
    Reasoning,
    Closed,
    Answer,
}

/// The tags, and the white space on both sides of each, are dropped.
#[derive(Clone)]
pub(crate) struct ReasoningParser {
    state: State,
    held: String,
}

impl ReasoningParser {
    pub fn new(is_open: bool) -> Self {
        Self { state: if is_open { State::Opened } else { State::Start }, held: String::new() }
    }

    /// Adds reasoning to `deltas`, and returns the text that belongs to the answer.
    pub fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) -> String {
        self.held += text;
        // White space decides nothing, and a long run of it must not be searched again for each token.
        if self.state != State::Answer && text.trim_start().is_empty() {
            return String::new();
        }
        loop {
            let trimmed = self.held.trim_start();
            let space = self.held.len() - trimmed.len();
            let (dropped, next) = match self.state {
                State::Answer => return std::mem::take(&mut self.held),
                State::Start if trimmed.starts_with(OPEN) => (space + OPEN.len(), State::Opened),
                State::Start if OPEN.starts_with(trimmed) => return String::new(),
                State::Start => (0, State::Answer),
                _ if trimmed.is_empty() => return String::new(),
                State::Opened => (space, State::Reasoning),
                State::Closed => (space, State::Answer),
                State::Reasoning => {
                    let close = self.held.find(CLOSE);
                    let end = close.unwrap_or_else(|| partial_start(&self.held, CLOSE));
                    let said = self.held[..end].trim_end().len();
                    Delta::Reasoning(self.held.drain(..said).collect()).append_to(deltas);
                    if close.is_none() {
                        return String::new();
                    }
                    (end - said + CLOSE.len(), State::Closed)
                }
            };
            self.held.drain(..dropped);
            self.state = next;
        }
    }

    pub fn finish(&mut self, deltas: &mut Vec<Delta>) -> String {
        let held = std::mem::take(&mut self.held);
        match self.state {
            State::Start | State::Answer => return held,
            State::Reasoning => Delta::Reasoning(held).append_to(deltas),
            State::Opened | State::Closed => {}
        }
        String::new()
    }
}
