//! Words in device memory that the host keeps a copy of, so that it sends only what has changed.

use std::ops::Range;

use millrace_ir::Result;

use super::gpu::Gpu;
use super::memory::DeviceMemory;
use super::staging::Staging;
use super::stream::Stream;
use crate::command::Address;

const WORD_BYTES: usize = size_of::<u64>();
const FEWEST_WORDS: usize = 2048;
/// So many words go over the bus in the time that it takes to start a copy.
const WIDEST_GAP: usize = 32;
const MOST_COPIES: usize = 8;

#[derive(Default)]
pub struct Mirror {
    memory: Option<DeviceMemory>,
    /// What the memory starts with, once the stream has done its work.
    words: Vec<u64>,
}

impl Mirror {
    pub fn address(&self) -> Address {
        self.memory.as_ref().map_or(0, |memory| memory.address)
    }

    /// Whether [`Self::write`] would move it.
    pub fn must_grow(&self, words: usize) -> bool {
        words * WORD_BYTES > self.memory.as_ref().map_or(0, |memory| memory.len)
    }

    /// If it [must grow](Self::must_grow), no work that reads it may be in flight.
    pub fn write(&mut self, gpu: &Gpu, staging: &mut Staging, stream: &Stream, words: &[u64]) -> Result<()> {
        if self.must_grow(words.len()) {
            *self = Self::default();
            self.memory = Some(gpu.allocate((2 * words.len()).max(FEWEST_WORDS) * WORD_BYTES)?);
        }
        // If a copy fails, nothing is known of what the memory holds.
        let mut known = std::mem::take(&mut self.words);
        for span in changes(&known, words) {
            let to = self.address() + (span.start * WORD_BYTES) as Address;
            let bytes: &[u8] = bytemuck::cast_slice(&words[span]);
            staging.upload(gpu, stream, bytes, to)?;
        }
        staging.flush(stream)?;
        known.splice(..words.len().min(known.len()), words.iter().copied());
        self.words = known;
        Ok(())
    }
}

/// A few spans that cover every word of `new` that `old` lacks.
fn changes(old: &[u64], new: &[u64]) -> Vec<Range<usize>> {
    let mut spans: Vec<Range<usize>> = Vec::new();
    for at in (0..new.len()).filter(|&at| old.get(at) != Some(&new[at])) {
        let is_full = spans.len() == MOST_COPIES;
        match spans.last_mut() {
            Some(last) if is_full || at - last.end <= WIDEST_GAP => last.end = at + 1,
            _ => spans.push(at..at + 1),
        }
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spans_are_few_and_cover_every_change() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut old, mut new) = (vec![0; random.usize(..3000)], vec![0; random.usize(1..3000)]);
            let edits = Vec::from_iter((0..random.usize(..20)).map(|_| random.usize(..new.len())));
            edits.iter().for_each(|&at| new[at] = 1);
            let (spans, added) = (changes(&old, &new), new.len().saturating_sub(old.len()));
            let sent: usize = spans.iter().map(Range::len).sum();
            assert!(spans.len() == MOST_COPIES || sent <= added + edits.len() * (WIDEST_GAP + 1), "seed {seed}");
            assert!(spans.len() <= MOST_COPIES);
            old.resize(old.len().max(new.len()), 7);
            spans.into_iter().for_each(|span| old[span.clone()].copy_from_slice(&new[span]));
            assert!(old.starts_with(&new), "seed {seed}");
        }
    }
}
