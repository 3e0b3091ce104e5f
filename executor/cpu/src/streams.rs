//! The order in which a product with few rows reads its panels.
//!
//! Such a product waits for memory, which serves one stream of reads at little more than half of its speed. So a task
//! cuts its panels into a few runs, and takes short turns at each.

use std::ops::{Deref, Range};

use crate::memory::part;

pub const STREAMS: usize = 4;

/// How many tasks to cut panels into. They are few, since a stream takes a while to gather speed.
pub fn tasks(threads: usize, panels: usize) -> usize {
    (threads * (panels / threads / (8 * STREAMS)).clamp(1, 4)).min(panels)
}

/// The panels that are read together: the next of each stream that has not ended.
#[derive(Default)]
pub struct Round {
    panels: [usize; STREAMS],
    len: usize,
}

impl Deref for Round {
    type Target = [usize];

    #[inline(always)]
    fn deref(&self) -> &[usize] {
        &self.panels[..self.len]
    }
}

/// Visits each panel once, in up to [`STREAMS`] streams.
#[inline(always)]
pub fn rounds(panels: Range<usize>, streams: usize) -> impl Iterator<Item = Round> {
    (0..panels.len().div_ceil(streams)).map(move |index| {
        let mut round = Round::default();
        for panel in (0..streams).filter_map(|stream| part(panels.len(), streams, stream).nth(index)) {
            round.panels[round.len] = panels.start + panel;
            round.len += 1;
        }
        round
    })
}
