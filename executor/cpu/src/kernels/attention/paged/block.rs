//! One block of keys against a panel of queries, and the joining of such partial results.
//!
//! Scores are held with a key in each lane. Those of slots that a query does not see are overwritten, and their values
//! are never read for it, so it does not matter what they hold.

use std::array::from_fn;
use std::ops::Range;
use std::ptr;

use millrace_ir::step::PAGE_TOKENS;
use millrace_ops::fused::PagedAttention;

use super::tile::{Lane, Lines, MOST_ROWS, MOST_STRIPS, Tile, most_rows, most_strips};
use super::{Panel, Reader};
use crate::kernels::attention::blocked::{less, load_all, store_all};
use crate::maths::exps_of_negative;
use crate::memory::parts;
use crate::simd::{MAX_LANES, Simd, SimdBase, SimdFloat, splat, vectorized};

const BLOCK_PAGES: usize = 8;
pub const BLOCK_KEYS: usize = BLOCK_PAGES * PAGE_TOKENS;
/// Vectors whose exponentials are computed in step.
const IN_STEP: usize = 4;

/// What some keys give one query: weights `exp(logit - most)`, their total, and the values summed with them.
pub struct Partial<'a> {
    pub sums: &'a [f32],
    most: f32,
    pub total: f32,
}

impl<'a> Partial<'a> {
    /// It is stored as the sums in whole lines, and then a line that starts with the other two.
    pub fn len(settings: &PagedAttention) -> usize {
        settings.value_depth.next_multiple_of(MAX_LANES) + MAX_LANES
    }

    #[inline(always)]
    pub fn read(stored: &'a [f32]) -> Self {
        let (sums, rest) = stored.split_at(stored.len() - MAX_LANES);
        Self { sums, most: rest[0], total: rest[1] }
    }

    #[inline(always)]
    fn write_weights(stored: &mut [f32], most_and_total: [f32; 2]) {
        let start = stored.len() - MAX_LANES;
        stored[start..start + 2].copy_from_slice(&most_and_total);
    }
}

/// Where each page of a block has a head. Null for one that is not seen, whose number may be padding.
type Heads<E> = [*const E; BLOCK_PAGES];

#[repr(align(64))]
struct Scores([[f32; BLOCK_KEYS]; MOST_ROWS]);

/// The part of these positions that is in a block, counted from its start.
#[inline(always)]
fn within(block: usize, positions: Range<usize>) -> Range<usize> {
    let place = |position: usize| position.saturating_sub(block * BLOCK_KEYS).min(BLOCK_KEYS);
    place(positions.start)..place(positions.end)
}

#[inline(always)]
fn pages_of(keys: &Range<usize>) -> Range<usize> {
    if keys.is_empty() { 0..0 } else { keys.start / PAGE_TOKENS..keys.end.div_ceil(PAGE_TOKENS) }
}

/// In elements.
#[inline(always)]
fn distance<E>(from: *const E, to: *const E) -> isize {
    to.addr().wrapping_sub(from.addr()).cast_signed() / size_of::<E>() as isize
}

impl<E: Lane> Reader<'_, E> {
    fn heads(&self, panel: &Panel<'_>, block: usize) -> Heads<E> {
        let (mut heads, len) = ([ptr::null(); BLOCK_PAGES], self.settings.head_len() * size_of::<E>());
        for page in pages_of(&within(block, self.seen_by_any(panel))) {
            let start = panel.chunk.page(block * BLOCK_KEYS + page * PAGE_TOKENS) * self.pages.stride;
            let start = start + panel.key_head * len;
            assert!(start + len <= self.pages.bytes.len());
            // From the whole cache, since a tile reaches one page from another.
            heads[page] = self.pages.bytes.as_ptr().wrapping_add(start).cast();
        }
        heads
    }

    /// Writes a partial result for each query that sees any of the block, and fetches the keys of the one `ahead`.
    pub(super) fn weigh_block(
        &self,
        panel: &Panel<'_>,
        block: usize,
        ahead: Option<(&Panel<'_>, usize)>,
        partials: &mut [f32],
    ) {
        let (heads, ahead) = (self.heads(panel, block), ahead.map(|(panel, block)| self.heads(panel, block)));
        let (settings, len) = (self.settings, Partial::len(self.settings));
        let mut scores = Scores([[0.0; BLOCK_KEYS]; MOST_ROWS]);
        // The first rows bring the block from memory for the others.
        let mut ahead = Some(ahead.unwrap_or([ptr::null(); BLOCK_PAGES]));
        vectorized!(self.cpu.isa, simd => for rows in parts(panel.queries.len(), rows_at_once(simd)) {
            let (mut queries, mut seen) = ([ptr::null(); MOST_ROWS], [const { 0..0 }; MOST_ROWS]);
            for (row, query) in (panel.queries.start + rows.start..).take(rows.len()).enumerate() {
                let [token, head] = self.split(panel, query);
                queries[row] = self.q[(token * settings.heads + head) * settings.depth..][..settings.depth].as_ptr();
                seen[row] = within(block, self.seen(panel, query));
            }
            let partials = &mut partials[rows.start * len..rows.end * len];
            let (seen, scores) = (&seen[..rows.len()], &mut scores.0);
            let mut rows = Rows { settings, heads: &heads, ahead: ahead.take(), seen, scores, partials };
            // SAFETY: the queries are whole, and the panel sees all that these rows do.
            unsafe {
                rows.score(simd, queries);
                rows.weigh(simd);
                rows.gather(simd);
            }
        });
    }

    /// Adds a block's partial results to those of the blocks before it.
    pub(super) fn join(&self, panel: &Panel<'_>, block: usize, partials: &[f32], joined: &mut [f32]) {
        let len = Partial::len(self.settings);
        let rows = panel.queries.clone().zip(partials.chunks_exact(len).zip(joined.chunks_exact_mut(len)));
        vectorized!(self.cpu.isa, simd => for (query, (partial, joined)) in rows {
            let seen = self.seen(panel, query);
            if seen.start / BLOCK_KEYS == block {
                joined.copy_from_slice(partial);
            } else if !within(block, seen).is_empty() {
                join(simd, Partial::read(partial), joined);
            }
        });
    }
}

#[inline(always)]
fn rows_at_once<S: Simd>(_: S) -> usize {
    most_rows::<S>()
}

#[inline(always)]
fn join<S: Simd>(simd: S, added: Partial<'_>, joined: &mut [f32]) {
    let Partial { most: earlier, total, .. } = Partial::read(joined);
    let most = earlier.max(added.most);
    let [decay, weight] = exps_of_negative(simd, [splat(simd, earlier - most), splat(simd, added.most - most)]);
    for (sums, more) in joined.chunks_exact_mut(S::f32s::LEN).zip(added.sums.chunks_exact(S::f32s::LEN)) {
        let more = S::f32s::from_slice(simd, more) * weight;
        S::f32s::from_slice(simd, sums).mul_add(decay, more).store_slice(sums);
    }
    Partial::write_weights(joined, [most, total * decay[0] + added.total * weight[0]]);
}

/// As many queries as one tile takes, against one block.
struct Rows<'a, E> {
    settings: &'a PagedAttention,
    heads: &'a Heads<E>,
    /// The next block's, if these rows are to fetch this block's values and that one's keys.
    ahead: Option<Heads<E>>,
    /// By row, within the block.
    seen: &'a [Range<usize>],
    scores: &'a mut [[f32; BLOCK_KEYS]; MOST_ROWS],
    partials: &'a mut [f32],
}

impl<E: Lane> Rows<'_, E> {
    /// Computes the logits of all the slots of the pages that any row sees.
    ///
    /// # Safety
    /// Each row must have a query, and those pages their heads.
    #[inline(always)]
    unsafe fn score<S: Simd>(&mut self, simd: S, queries: [*const f32; MOST_ROWS]) {
        let (&PagedAttention { depth, scale, .. }, rows) = (self.settings, self.seen.len());
        let pages = pages_of(&(self.seen[0].start..self.seen[rows - 1].end));
        let ahead = if self.ahead.is_some() { self.settings.value_at(0, 0) as isize } else { 0 };
        for first in pages.clone().step_by(most_strips::<S>(rows)) {
            let heads = &self.heads[first..pages.end.min(first + most_strips::<S>(rows))];
            let mut strips = [0; MOST_STRIPS];
            strips.iter_mut().zip(heads).for_each(|(strip, &head)| *strip = distance(heads[0], head));
            let lines = &[Lines { first: heads[0], count: depth, ahead }];
            let sums = self.scores.as_flattened_mut()[first * PAGE_TOKENS..].as_mut_ptr();
            let tile = Tile { factors: queries, lines, strips, resumes: false, scale, sums, stride: BLOCK_KEYS };
            // SAFETY: the caller's duty, and each row of scores has a line for each page.
            unsafe { tile.multiply(simd, rows, heads.len()) };
        }
    }

    /// Turns the logits into weights.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S) {
        let (step, len) = (IN_STEP * S::f32s::LEN, Partial::len(self.settings));
        let whole = |seen: &Range<usize>| seen.start / step * step..seen.end.next_multiple_of(step);
        // A finite start spares a block whose logits are all −∞ from taking −∞ from −∞.
        let mut maxima = [f32::MIN; MOST_ROWS];
        for ((seen, scores), most) in self.seen.iter().zip(&mut *self.scores).zip(&mut maxima) {
            let whole = whole(seen);
            if whole != *seen {
                scores[whole.start..seen.start].fill(f32::NEG_INFINITY);
                scores[seen.end..whole.end].fill(f32::NEG_INFINITY);
            }
            let mut greatest = splat(simd, *most);
            for logits in scores[whole].chunks_exact(step) {
                let [a, b, c, d] = load_all::<S, IN_STEP>(simd, logits);
                greatest = greatest.max(a.max(b).max(c.max(d)));
            }
            *most = greatest.reduce_max();
        }
        for (row, seen) in self.seen.iter().enumerate() {
            let (most, mut total) = ([splat(simd, maxima[row]); IN_STEP], splat(simd, 0.0));
            for scores in self.scores[row][whole(seen)].chunks_exact_mut(step) {
                let weights @ [a, b, c, d] = exps_of_negative(simd, less::<S, IN_STEP>(load_all(simd, scores), most));
                total += (a + b) + (c + d);
                store_all::<S>(&weights, scores);
            }
            Partial::write_weights(&mut self.partials[row * len..][..len], [maxima[row], total.reduce_sum()]);
        }
    }

    /// Sums the weighted values. Each row takes just the keys that it sees, in their order.
    ///
    /// # Safety
    /// The pages that the rows see must have their heads.
    #[inline(always)]
    unsafe fn gather<S: Simd>(&mut self, simd: S) {
        let (seen, len) = (self.seen, Partial::len(self.settings));
        let (mut key, last) = (seen[0].start, &seen[seen.len() - 1]);
        let mut resumes = last.start > key || seen[0].is_empty();
        if resumes {
            self.partials.chunks_exact_mut(len).for_each(|partial| partial[..len - MAX_LANES].fill(0.0));
        }
        // The keys are cut wherever a row starts or ends.
        while key < last.end {
            let rows = seen.partition_point(|it| it.end <= key)..seen.partition_point(|it| it.start <= key);
            let end = seen[rows.start].end.min(seen.get(rows.end).map_or(BLOCK_KEYS, |next| next.start));
            if !rows.is_empty() {
                // SAFETY: the caller's duty.
                unsafe { self.add_values(simd, rows, key..end, resumes) };
            }
            (key, resumes) = (end, true);
        }
    }

    /// # Safety
    /// The pages of these keys must have their heads.
    #[inline(always)]
    unsafe fn add_values<S: Simd>(&mut self, simd: S, rows: Range<usize>, keys: Range<usize>, resumes: bool) {
        let (settings, pages) = (self.settings, pages_of(&keys));
        let mut lines = [Lines { first: ptr::null(), count: 0, ahead: 0 }; BLOCK_PAGES];
        for page in pages.clone() {
            let slots = keys.start.max(page * PAGE_TOKENS)..keys.end.min((page + 1) * PAGE_TOKENS);
            let (head, later) = (self.heads[page], self.ahead.map(|heads| heads[page]).filter(|it| !it.is_null()));
            lines[page] = Lines {
                first: head.wrapping_add(settings.value_at(slots.start % PAGE_TOKENS, 0)),
                count: slots.len(),
                ahead: later.map_or(0, |later| distance(head.wrapping_add(settings.value_at(0, 0)), later)),
            };
        }
        let weights = self.scores[rows.clone()].as_flattened()[keys.start..].as_ptr();
        let (factors, lines) = (from_fn(|row| weights.wrapping_add(row * BLOCK_KEYS)), &lines[pages]);
        let (stride, count) = (Partial::len(settings), settings.value_depth.div_ceil(MAX_LANES));
        for first in (0..count).step_by(most_strips::<S>(rows.len())) {
            let strips = from_fn(|strip| ((first + strip) * PAGE_TOKENS * MAX_LANES) as isize);
            let sums = self.partials[rows.start * stride..rows.end * stride][first * MAX_LANES..].as_mut_ptr();
            let tile = Tile { factors, lines, strips, resumes, scale: 1.0, sums, stride };
            // SAFETY: the caller's duty, and the strips of values and of sums are padded to whole lines.
            unsafe { tile.multiply(simd, rows.len(), most_strips::<S>(rows.len()).min(count - first)) };
        }
    }
}
