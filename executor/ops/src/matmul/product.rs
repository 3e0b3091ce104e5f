//! The product of two contiguous matrices.

use millrace_ir::Result;

use crate::RunContext;
use crate::number::Number;

/// The sides of the tile of B that all rows of A pass over while it is in the cache. Each tile is summed apart, which
/// also keeps long sums accurate.
const TILE_DEPTH: usize = 256;
const TILE_COLUMNS: usize = 128;
/// How many rows pass over a tile between looks at the deadline.
const BAND: usize = 1024;
const LANES: usize = 16;

/// A is `[rows, depth]`, and B is `[depth, columns]`. The order of each sum does not depend on `rows`.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// Whether B is stored as `[columns, depth]`.
    pub transposed: bool,
}

impl Product {
    /// Writes `[rows, columns]` elements. A and B may go on beyond their matrices.
    pub fn write<T: Number>(self, a: &[T], b: &[T], to: &mut [T], blocks: &dyn RunContext) -> Result<()> {
        let Self { rows, depth, columns, .. } = self;
        to.fill(T::ZERO);
        for k in (0..depth).step_by(TILE_DEPTH) {
            for column in (0..columns).step_by(TILE_COLUMNS) {
                let (tile_depth, width) = (TILE_DEPTH.min(depth - k), TILE_COLUMNS.min(columns - column));
                for row in 0..rows {
                    if row % BAND == 0 {
                        blocks.check_wanted()?;
                    }
                    let (a, to) = (&a[row * depth + k..][..tile_depth], &mut to[row * columns + column..][..width]);
                    if self.transposed || columns == 1 {
                        let b = b[column * depth + k..].chunks(depth);
                        to.iter_mut().zip(b).for_each(|(to, b)| *to = to.plus(dot(a, &b[..tile_depth])));
                    } else {
                        add_scaled_rows(a, &b[k * columns + column..], columns, to);
                    }
                }
            }
        }
        Ok(())
    }
}

fn add_scaled_rows<T: Number>(scales: &[T], matrix: &[T], stride: usize, to: &mut [T]) {
    let sums = &mut [T::ZERO; TILE_COLUMNS][..to.len()];
    for (&scale, row) in scales.iter().zip(matrix.chunks(stride)) {
        sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum = sum.plus(scale.times(x)));
    }
    to.iter_mut().zip(sums).for_each(|(to, sum)| *to = to.plus(*sum));
}

pub(crate) fn dot<T: Number>(a: &[T], b: &[T]) -> T {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let rest = a_rest.iter().zip(b_rest).fold(T::ZERO, |sum, (&a, &b)| sum.plus(a.times(b)));
    if a.is_empty() {
        return rest;
    }
    let mut lanes = [T::ZERO; LANES];
    for (a, b) in a.iter().zip(b) {
        lanes.iter_mut().zip(a).zip(b).for_each(|((lane, &a), &b)| *lane = lane.plus(a.times(b)));
    }
    lanes.into_iter().fold(rest, T::plus)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NoBlocks;

    #[test]
    fn tiles_add_up_to_the_definition() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (columns, transposed) in [(1, false), (TILE_COLUMNS + 3, false), (TILE_COLUMNS + 3, true)] {
            let (rows, depth) = (2, TILE_DEPTH + LANES + 5);
            let [a, b] = [rows, columns].map(|count| (0..count * depth).map(|_| rng.i32(-9..9)).collect::<Vec<_>>());
            let b_at = |k, column| if transposed { b[column * depth + k] } else { b[k * columns + column] };
            let element = |at: usize| (0..depth).map(|k| a[at / columns * depth + k] * b_at(k, at % columns)).sum();
            let mut actual = vec![7; rows * columns];
            Product { rows, depth, columns, transposed }.write(&a, &b, &mut actual, &NoBlocks).unwrap();
            assert_eq!(actual, (0..rows * columns).map(element).collect::<Vec<i32>>());
        }
    }
}
