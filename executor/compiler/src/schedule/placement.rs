//! Greedy rules that give each lifetime an offset at the typical sizes (M11).

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use millrace_ir::heap;

use super::Bytes;
use super::liveness::{self, Lifetime};

/// The buffers and conflicts that the first-fit rules may visit, beyond `BUFFER_BUDGET` for each buffer.
const BLOCK_BUDGET: usize = 1 << 20;
const BUFFER_BUDGET: usize = 32;
/// How often each first-fit rule is tried.
const ROUNDS: usize = 24;

/// The offsets with the smallest arena that any rule finds. `lifetimes` are in the order in which they start.
pub(super) fn place(lifetimes: &[Lifetime]) -> Vec<Bytes> {
    let loads = liveness::loads(lifetimes);
    let peak = loads.iter().copied().max().unwrap_or(0);
    let mut best = Best { lifetimes, enough: peak + peak / 256, arena: Bytes::MAX, offsets: Vec::new() };

    let budget = BLOCK_BUDGET + BUFFER_BUDGET * lifetimes.len();
    if let Some(conflicts) = conflicts(lifetimes, budget) {
        let work = 1 + lifetimes.len() + conflicts.iter().map(Vec::len).sum::<usize>();
        let mut queues = queues(lifetimes, &loads);
        for turn in 0..(budget / work).clamp(1, ROUNDS * queues.len()) {
            let queue = &mut queues[turn % RULES];
            let offsets = first_fit(lifetimes, &conflicts, queue);
            // What stuck out above the peak chooses first in the next round.
            queue.sort_by_key(|&index| offsets[index] + lifetimes[index].size <= best.enough);
            if best.is_enough_with(offsets) {
                return best.offsets;
            }
        }
    }
    if !best.is_enough_with(sweep(lifetimes)) {
        let backwards =
            |one: &Lifetime| Lifetime { first: loads.len() - one.last, last: loads.len() - one.first, ..*one };
        best.is_enough_with(sweep(&lifetimes.iter().map(backwards).collect::<Vec<_>>()));
    }
    best.offsets
}

struct Best<'a> {
    lifetimes: &'a [Lifetime],
    /// An arena so near the live peak that no other rule is tried.
    enough: Bytes,
    arena: Bytes,
    offsets: Vec<Bytes>,
}

impl Best<'_> {
    fn is_enough_with(&mut self, offsets: Vec<Bytes>) -> bool {
        let arena = offsets.iter().zip(self.lifetimes).map(|(offset, one)| offset + one.size).max().unwrap_or(0);
        if arena < self.arena {
            (self.arena, self.offsets) = (arena, offsets);
        }
        self.arena <= self.enough
    }
}

const RULES: usize = 5;

/// Who chooses first: the largest, the longest lived, the most of both, the one under the highest load, the earliest.
fn queues(lifetimes: &[Lifetime], loads: &[Bytes]) -> [Vec<usize>; RULES] {
    let span = |one: &Lifetime| (one.last - one.first + 1) as Bytes;
    type Claim = (Bytes, Bytes);
    let claims: [&dyn Fn(&Lifetime) -> Claim; RULES] = [
        &|one| (one.size, 0),
        &|one| (span(one), one.size),
        &|one| (one.size * span(one), 0),
        &|one| (loads[one.first].max(loads[one.last]), one.size),
        &|_| (0, 0),
    ];
    claims.map(|claim| {
        let mut queue: Vec<_> = (0..lifetimes.len()).collect();
        queue.sort_by_cached_key(|&index| Reverse(claim(&lifetimes[index])));
        queue
    })
}

/// For each lifetime, the others that overlap it. `None` if they are more than `budget` in all.
fn conflicts(lifetimes: &[Lifetime], budget: usize) -> Option<Vec<Vec<usize>>> {
    let later = |index: usize| index + 1..lifetimes.partition_point(|other| other.first <= lifetimes[index].last);
    let later: Vec<_> = (0..lifetimes.len()).map(later).collect();
    let count = later.iter().map(|others| 2 * others.len()).sum::<usize>();
    if count > budget {
        return None;
    }
    heap::reserve_for::<usize>(2 * count);
    let mut conflicts = vec![Vec::new(); lifetimes.len()];
    for (index, others) in later.into_iter().enumerate() {
        conflicts[index].extend(others.clone());
        others.for_each(|other| conflicts[other].push(index));
    }
    Some(conflicts)
}

/// Each in turn takes the lowest offset that is clear for its whole life.
fn first_fit(lifetimes: &[Lifetime], conflicts: &[Vec<usize>], queue: &[usize]) -> Vec<Bytes> {
    let mut offsets = vec![None; lifetimes.len()];
    let mut taken: Vec<(Bytes, Bytes)> = Vec::new();
    for &index in queue {
        taken.clear();
        taken.extend(conflicts[index].iter().filter_map(|&other| Some((offsets[other]?, lifetimes[other].size))));
        taken.sort_unstable();
        let mut offset = 0;
        for &(start, size) in &taken {
            if offset + lifetimes[index].size <= start {
                break;
            }
            offset = offset.max(start + size);
        }
        offsets[index] = Some(offset);
    }
    offsets.into_iter().flatten().collect()
}

/// Allocates and frees in running order, as a heap would. It takes n log n however many are live at once.
fn sweep(lifetimes: &[Lifetime]) -> Vec<Bytes> {
    let events = |(index, one): (usize, &Lifetime)| [(one.first, false, index), (one.last, true, index)];
    let mut events: Vec<_> = lifetimes.iter().enumerate().flat_map(events).collect();
    events.sort_unstable();
    let mut offsets = vec![0; lifetimes.len()];
    let mut heap = Heap::default();
    for (_, is_end, index) in events {
        if is_end {
            heap.free(offsets[index], lifetimes[index].size);
        } else {
            offsets[index] = heap.allocate(lifetimes[index].size);
        }
    }
    offsets
}

/// Best fit among the gaps below `top`. No size is 0.
#[derive(Default)]
struct Heap {
    top: Bytes,
    size_by_offset: BTreeMap<Bytes, Bytes>,
    sizes_and_offsets: BTreeSet<(Bytes, Bytes)>,
}

impl Heap {
    fn allocate(&mut self, size: Bytes) -> Bytes {
        let Some(&(gap, offset)) = self.sizes_and_offsets.range((size, 0)..).next() else {
            self.top += size;
            return self.top - size;
        };
        self.take_gap(offset);
        if gap > size {
            self.add_gap(offset + size, gap - size);
        }
        offset
    }

    fn free(&mut self, mut offset: Bytes, mut size: Bytes) {
        size += self.take_gap(offset + size);
        if let Some((&below, &gap)) = self.size_by_offset.range(..offset).next_back()
            && below + gap == offset
        {
            size += self.take_gap(below);
            offset = below;
        }
        if offset + size == self.top { self.top = offset } else { self.add_gap(offset, size) }
    }

    fn add_gap(&mut self, offset: Bytes, size: Bytes) {
        self.size_by_offset.insert(offset, size);
        self.sizes_and_offsets.insert((size, offset));
    }

    /// Returns the size of the gap that started at `offset`, or 0.
    fn take_gap(&mut self, offset: Bytes) -> Bytes {
        let size = self.size_by_offset.remove(&offset).unwrap_or(0);
        self.sizes_and_offsets.remove(&(size, offset));
        size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_heap_takes_the_tightest_gap_and_merges_neighbours() {
        let mut heap = Heap::default();
        assert_eq!([5, 1, 3, 1].map(|size| heap.allocate(size)), [0, 5, 6, 9]);
        heap.free(0, 5);
        heap.free(6, 3);
        assert_eq!(heap.allocate(2), 6);
        heap.free(6, 2);
        heap.free(5, 1);
        assert_eq!(heap.allocate(9), 0);
        heap.free(9, 1);
        assert_eq!(heap.allocate(4), 9);
    }
}
