//! Drops buffers onto a pile, where each rests on whatever is on top during its life (M9, M11).

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::{Buffer, ValueId};

/// Appends a buffer for each value of one device, in the order given. Each comes with the steps during which it is live.
///
/// Those that are live together are then apart at any sizes, and there are at most three edges a buffer in all.
pub fn pile_up(lives: impl Iterator<Item = (ValueId, RangeInclusive<usize>)>, buffers: &mut Vec<Buffer>) {
    // The buffer on top of the pile, from each step until the next entry.
    let mut skyline: BTreeMap<usize, Option<u32>> = BTreeMap::new();
    for (value, life) in lives {
        let (first, after) = (*life.start(), life.end() + 1);
        let top_at = |step: usize| skyline.range(..=step).next_back().and_then(|(_, &top)| top);
        let (at_start, at_end) = (top_at(first), top_at(after));
        let covered = skyline.extract_if(life, |_, _| true).filter_map(|(_, top)| top);
        let mut rests_on: Vec<_> = covered.chain(at_start).collect();
        rests_on.sort_unstable();
        rests_on.dedup();
        skyline.extend([(first, Some(buffers.len() as u32)), (after, at_end)]);
        buffers.push(Buffer { value, rests_on });
    }
}
