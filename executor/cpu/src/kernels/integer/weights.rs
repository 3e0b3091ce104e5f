//! 8-bit weights in panels.
//!
//! AVX2's 8-bit multiply-add saturates at 16 bits, so it is used only where the weights rule that out. Each 16-bit
//! sum takes four weights of a column, and is safe if their positive ones add up to 128 at most, as do their negative
//! ones. The few weights that break that rule are taken out and applied one by one. If they are many, the whole
//! matrix is widened instead.

use bytemuck::{cast_slice, cast_slice_mut};
use millrace_ir::ALIGNMENT;

use super::tile::{Line, WIDTH};

/// Depths that one turn of AVX2's inner loop takes.
const OCTET: usize = 8;
/// The depths within an octet that share a 16-bit sum.
const SHARERS: [[usize; 4]; 2] = [[0, 1, 4, 5], [2, 3, 6, 7]];
const SAFE_TOTAL: i32 = 128;

/// The panels of each group in turn, and then the *mask*: a panel with a 1 wherever a group's first has a weight.
///
/// A matrix is one group with one tap. Neighbouring groups that have few filters are merged into one, in which each
/// filter has weights of 0 for the others' channels.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Whether the weights are given as `[channels, filters]`, and not as `[filters, channels, taps]`.
    pub is_matrix: bool,
    pub groups: usize,
    /// How many of the operator's groups each of those is.
    pub merged: usize,
    /// Of one of the operator's groups.
    pub channels: usize,
    pub filters: usize,
    pub taps: usize,
    /// The stretches of adjacent bytes in a window, each of which is padded to whole turns of a tile.
    pub segments: usize,
    pub can_saturate: bool,
}

pub struct Panel<'a> {
    pub quads: &'a [Line],
    /// By column, with the outliers.
    pub totals: Line,
    /// A segment, a place in that, and a weight times 256 plus its column.
    pub outliers: &'a [[i32; 3]],
}

impl Layout {
    pub fn segment_len(&self) -> usize {
        let turn = if self.can_saturate { OCTET } else { 4 };
        (self.taps / self.segments * self.merged * self.channels).next_multiple_of(turn)
    }

    pub fn padded_depth(&self) -> usize {
        self.segments * self.segment_len()
    }

    /// Of one group.
    pub fn columns(&self) -> usize {
        self.merged * self.filters
    }

    pub fn group_panels(&self) -> usize {
        self.columns().div_ceil(WIDTH)
    }

    pub fn mask(&self) -> usize {
        self.groups * self.group_panels()
    }

    fn most_outliers(&self) -> usize {
        if self.can_saturate { self.padded_depth() / 16 + 4 } else { 0 }
    }

    /// The weights, then as words: the totals, whether to widen, the count of outliers, and those.
    pub fn panel_len(&self) -> usize {
        (self.padded_depth() * WIDTH + 4 * (WIDTH + 2 + 3 * self.most_outliers())).next_multiple_of(ALIGNMENT)
    }

    pub fn len(&self) -> usize {
        (self.mask() + 1) * self.panel_len()
    }

    fn split<'a>(&self, packed: &'a [u8], index: usize) -> (&'a [u8], &'a [i32]) {
        let panel = &packed[index * self.panel_len()..][..self.panel_len()];
        let (weights, words) = panel.split_at(self.padded_depth() * WIDTH);
        (weights, cast_slice(words))
    }

    pub fn must_widen(&self, packed: &[u8]) -> bool {
        self.split(packed, 0).1[WIDTH] != 0
    }

    pub fn panel<'a>(&self, packed: &'a [u8], index: usize) -> Panel<'a> {
        let (weights, words) = self.split(packed, index);
        let outliers = &words[WIDTH + 2..].as_chunks().0[..words[WIDTH + 1] as usize];
        Panel { quads: cast_slice(weights), totals: words.as_chunks().0[0], outliers }
    }

    /// `flip` makes the bytes signed.
    pub fn pack(&self, weights: &[u8], flip: u8, into: &mut [u8]) {
        let mut outliers = Vec::new();
        for (index, panel) in into.chunks_exact_mut(self.panel_len()).enumerate() {
            let (quads, words) = panel.split_at_mut(self.padded_depth() * WIDTH);
            let (quads, totals) = (cast_slice_mut::<_, i8>(quads), cast_slice_mut::<_, i32>(words));
            let (group, first) = (index / self.group_panels(), index % self.group_panels() * WIDTH);
            for (column, total) in (first..self.columns()).zip(&mut totals[..WIDTH]) {
                self.for_each_weight(group * self.columns() + column, |depth, at| {
                    let weight = if group == self.groups { 1 } else { (weights[at] ^ flip) as i8 };
                    quads[place(depth, column - first)] = weight;
                    *total = total.wrapping_add(weight.into());
                });
            }
            outliers.extend(self.can_saturate.then(|| self.outliers(quads)));
        }
        let widens = outliers.iter().any(|found| found.len() > self.most_outliers());
        for (found, panel) in outliers.iter().zip(into.chunks_exact_mut(self.panel_len())) {
            let (quads, words) = panel.split_at_mut(self.padded_depth() * WIDTH);
            let (found, words) = (if widens { &[] } else { &found[..] }, cast_slice_mut::<_, i32>(words));
            words[WIDTH..][..2].copy_from_slice(&[widens.into(), found.len() as i32]);
            for (&(depth, column), entry) in found.iter().zip(words[WIDTH + 2..].as_chunks_mut().0) {
                let weight = i32::from(std::mem::take(&mut quads[place(depth, column)]) as i8);
                let (segment, at) = (depth / self.segment_len(), depth % self.segment_len());
                *entry = [segment as i32, at as i32, weight * 256 + column as i32];
            }
        }
    }

    /// Visits the padded depth of each weight of a filter, and its place among the weights as they are given.
    #[inline(always)]
    fn for_each_weight(&self, filter: usize, mut visit: impl FnMut(usize, usize)) {
        let (segment_taps, skipped) = (self.taps / self.segments, filter / self.filters % self.merged * self.channels);
        let (first, step) =
            if self.is_matrix { (filter, self.filters) } else { (filter * self.channels * self.taps, self.taps) };
        for tap in 0..self.taps {
            let depth = tap / segment_taps * self.segment_len() + tap % segment_taps * self.merged * self.channels;
            (0..self.channels).for_each(|channel| visit(depth + skipped + channel, first + tap + channel * step));
        }
    }

    /// The depth and column of each weight to take out, or of more than there is room for.
    fn outliers(&self, quads: &[i8]) -> Vec<(usize, usize)> {
        let mut found = Vec::new();
        for octet in (0..self.padded_depth()).step_by(OCTET) {
            for (column, sharers) in (0..WIDTH).flat_map(|column| SHARERS.map(|sharers| (column, sharers))) {
                let mut own = sharers.map(|at| i32::from(quads[place(octet + at, column)]));
                while let Some(worst) = unsafe_member(own) {
                    own[worst] = 0;
                    found.push((octet + sharers[worst], column));
                }
            }
            if found.len() > self.most_outliers() {
                break;
            }
        }
        found
    }
}

fn place(depth: usize, column: usize) -> usize {
    (depth / 4 * WIDTH + column) * 4 + depth % 4
}

/// Which weight to take out of four whose sum could saturate.
fn unsafe_member(sharers: [i32; 4]) -> Option<usize> {
    let overflows = |sign: &i32| sharers.iter().map(|weight| (sign * weight).max(0)).sum::<i32>() > SAFE_TOTAL;
    let sign = [1, -1].into_iter().find(overflows)?;
    (0..4).max_by_key(|&member| sign * sharers[member])
}
