//! 8-bit weights in panels.
//!
//! AVX2's 8-bit multiply-add saturates at 16 bits, so it is used only where the weights rule that out. Each 16-bit
//! sum takes four weights of a column, and is safe if their positive ones add up to 128 at most, as do their negative
//! ones. The few weights that break that rule are taken out and applied one by one. If they are many, the whole
//! matrix is widened instead.

use bytemuck::{cast_slice, cast_slice_mut};
use millrace_ir::ALIGNMENT;

/// Columns in a panel. For each four depths, a panel holds each column's four weights side by side.
pub const WIDTH: usize = 16;
/// Depths that one turn of the inner loop takes.
pub const OCTET: usize = 8;
/// The depths within an octet that share a 16-bit sum.
const GROUPS: [[usize; 4]; 2] = [[0, 1, 4, 5], [2, 3, 6, 7]];
const SAFE_TOTAL: i32 = 128;

#[derive(Clone, Copy)]
pub struct Layout {
    pub depth: usize,
    pub columns: usize,
}

pub struct Panel<'a> {
    pub weights: &'a [i8],
    /// By column, with the outliers.
    pub totals: &'a [i32],
    /// A depth, and a weight times 256 plus its column.
    outliers: &'a [[i32; 2]],
}

impl Panel<'_> {
    /// The depth, column and value of each weight that was taken out.
    pub fn outliers(&self) -> impl Iterator<Item = (usize, usize, i32)> {
        self.outliers.iter().map(|&[depth, rest]| (depth as usize, (rest & 255) as usize, rest >> 8))
    }
}

impl Layout {
    pub fn padded_depth(self) -> usize {
        self.depth.next_multiple_of(OCTET)
    }

    pub fn panels(self) -> usize {
        self.columns.div_ceil(WIDTH)
    }

    fn most_outliers(self) -> usize {
        self.padded_depth() / 16 + 4
    }

    /// The weights, then as words: the totals, whether to widen, the count of outliers, and those.
    pub fn panel_len(self) -> usize {
        (self.padded_depth() * WIDTH + 4 * (WIDTH + 2 + 2 * self.most_outliers())).next_multiple_of(ALIGNMENT)
    }

    pub fn len(self) -> usize {
        self.panels() * self.panel_len()
    }

    fn split(self, packed: &[u8], index: usize) -> (&[u8], &[i32]) {
        let panel = &packed[index * self.panel_len()..][..self.panel_len()];
        let (weights, words) = panel.split_at(self.padded_depth() * WIDTH);
        (weights, cast_slice(words))
    }

    pub fn must_widen(self, packed: &[u8]) -> bool {
        self.split(packed, 0).1[WIDTH] != 0
    }

    pub fn panel(self, packed: &[u8], index: usize) -> Panel<'_> {
        let (weights, words) = self.split(packed, index);
        let outliers = &words[WIDTH + 2..].as_chunks().0[..words[WIDTH + 1] as usize];
        Panel { weights: cast_slice(weights), totals: &words[..WIDTH], outliers }
    }

    /// `flip` makes the bytes signed.
    pub fn pack(self, matrix: &[u8], flip: u8, into: &mut [u8]) {
        let place = |depth: usize, column: usize| (depth / 4 * WIDTH + column) * 4 + depth % 4;
        let mut outliers = Vec::with_capacity(self.panels());
        for (first, panel) in (0..self.columns).step_by(WIDTH).zip(into.chunks_exact_mut(self.panel_len())) {
            let (weights, words) = panel.split_at_mut(self.padded_depth() * WIDTH);
            let (weights, totals) = (cast_slice_mut::<_, i8>(weights), cast_slice_mut::<_, i32>(words));
            for (depth, row) in matrix.chunks_exact(self.columns).enumerate() {
                for (column, byte) in row[first..].iter().take(WIDTH).enumerate() {
                    weights[place(depth, column)] = (byte ^ flip) as i8;
                    totals[column] = totals[column].wrapping_add(((byte ^ flip) as i8).into());
                }
            }
            let mut found = Vec::new();
            for (octet, column) in (0..self.depth).step_by(OCTET).flat_map(|at| (0..WIDTH).map(move |it| (at, it))) {
                for group in GROUPS {
                    let mut own = group.map(|at| i32::from(weights[place(octet + at, column)]));
                    while let Some(worst) = unsafe_member(own).filter(|_| found.len() <= self.most_outliers()) {
                        found.push((octet + group[worst], column, std::mem::take(&mut own[worst])));
                    }
                }
            }
            outliers.push(found);
        }
        let widens = outliers.iter().any(|found| found.len() > self.most_outliers());
        for (found, panel) in outliers.iter().zip(into.chunks_exact_mut(self.panel_len())) {
            let (weights, words) = panel.split_at_mut(self.padded_depth() * WIDTH);
            let (found, words) = (if widens { &[] } else { &found[..] }, cast_slice_mut::<_, i32>(words));
            words[WIDTH..][..2].copy_from_slice(&[widens.into(), found.len() as i32]);
            for (&(depth, column, weight), entry) in found.iter().zip(words[WIDTH + 2..].as_chunks_mut().0) {
                weights[place(depth, column)] = 0;
                *entry = [depth as i32, weight * 256 + column as i32];
            }
        }
    }
}

/// Which weight to take out of a group whose sum could saturate.
fn unsafe_member(group: [i32; 4]) -> Option<usize> {
    let overflows = |sign: &i32| group.iter().map(|weight| (sign * weight).max(0)).sum::<i32>() > SAFE_TOTAL;
    let sign = [1, -1].into_iter().find(overflows)?;
    (0..4).max_by_key(|&member| sign * group[member])
}
