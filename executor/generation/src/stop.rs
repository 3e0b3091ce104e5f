//! Ends a text at a stop string, and lets no part of one out.

use std::sync::Arc;

use millrace_ir::Result;

use crate::invalid;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const QUICK_BYTES: usize = 256;

#[derive(Clone)]
pub(crate) struct StopStrings {
    stops: Arc<[String]>,
    /// Text that may be the start of one.
    held: String,
}

impl StopStrings {
    pub fn new(stops: Vec<String>) -> Result<Self> {
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.is_empty() || stop.len() > MAX_STOP_BYTES) {
            return Err(invalid("stop", format!("takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes")));
        }
        Ok(Self { stops: stops.into(), held: String::new() })
    }

    /// Whether the work on a token is slight. It grows with the square of a string's length.
    pub fn is_quick(&self) -> bool {
        self.stops.iter().map(String::len).sum::<usize>() <= QUICK_BYTES
    }

    /// The text that can be let out, and whether a stop string follows it.
    pub fn push(&mut self, text: &str) -> (String, bool) {
        self.held += text;
        // The one that ends first wins, so that it does not matter where tokens end.
        let found = self.stops.iter().filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((_, start)) = found.min() {
            self.held.truncate(start);
            return (self.finish(), true);
        }
        let safe = self.stops.iter().map(|stop| partial_start(&self.held, stop)).min().unwrap_or(self.held.len());
        (self.held.drain(..safe).collect(), false)
    }

    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// Where the longest end of `text` that begins `marker` starts. With none, that is the end of `text`.
pub(crate) fn partial_start(text: &str, marker: &str) -> usize {
    (text.len().saturating_sub(marker.len())..text.len())
        .find(|&start| text.get(start..).is_some_and(|end| marker.starts_with(end)))
        .unwrap_or(text.len())
}
