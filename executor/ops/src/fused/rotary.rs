//! Rotary position embedding as one step.

use millrace_ir::{DType, Dim, Op, Result, Shape, ensure, show_shape};

use crate::broadcast::check_stretches;
use crate::composite::alike_floats;
use crate::number::Float;
use crate::pace::Pace;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, with_float};

/// Rotates pairs among the first elements of each head, and copies the rest.
///
/// The first operand has 4 axes. The others are the cosines and the sines of each pair's angle, and stretch to
/// `[batch, length, pairs]`. All are of any one float type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RotaryEmbedding {
    /// Whether the first operand is `[batch, heads, length, depth]`, and not `[batch, length, heads, depth]`.
    pub heads_first: bool,
    /// Whether a pair is two neighbours, and not one element from each half.
    pub interleaved: bool,
}

impl RotaryEmbedding {
    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("RotaryEmbedding").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    pub fn op(self) -> Op {
        Op::fused("RotaryEmbedding").with("heads_first", self.heads_first).with("interleaved", self.interleaved)
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let heads_first = attributes.flag("heads_first", false)?;
        Ok(Self { heads_first, interleaved: attributes.flag("interleaved", false)? })
    }

    pub fn heads_axis(self) -> usize {
        if self.heads_first { 1 } else { 2 }
    }

    /// Where the angles of the first operand's `row` start, in a table of this shape.
    #[inline]
    pub fn angles_of(self, row: usize, shape: &[usize], table: &[usize]) -> usize {
        let token = if self.heads_first { row % shape[2] } else { row / shape[2] % shape[1] };
        (row / (shape[1] * shape[2]) % table[0] * table[1] + token % table[1]) * table[2]
    }

    fn rotate<T: Float>(self, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let (x, cos, sin) = (operands.numbers::<T>(0)?, operands.numbers::<T>(1)?, operands.numbers::<T>(2)?);
        let (shape, tables) = (operands.get(0)?.shape, [operands.get(1)?.shape, operands.get(2)?.shape]);
        let (depth, pairs, mut pace) = (shape[3], tables[0][2], Pace::new(operands));
        result.compute(|out: &mut [T]| {
            for (row, (x, out)) in x.chunks(depth).zip(out.chunks_mut(depth)).enumerate() {
                pace.spend(depth)?;
                out.copy_from_slice(x);
                let starts = tables.map(|table| self.angles_of(row, shape, table));
                for pair in 0..pairs {
                    let (a, b) = if self.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pairs + pair) };
                    let (cos, sin) = (cos[starts[0] + pair], sin[starts[1] + pair]);
                    (out[a], out[b]) = (x[a] * cos - x[b] * sin, x[b] * cos + x[a] * sin);
                }
            }
            Ok(())
        })
    }
}

impl Operator for RotaryEmbedding {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        alike_floats(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (shape, tables) = (operands.shape(0)?, [operands.shape(1)?, operands.shape(2)?]);
        ensure!(shape.len() == 4, "the input has shape {}, but must have 4 axes", show_shape(shape));
        for table in tables {
            ensure!(table.len() == 3, "a cache of angles has shape {}, but must have 3 axes", show_shape(table));
            check_stretches(&table[..2], &[shape[0].clone(), shape[3 - self.heads_axis()].clone()])?;
        }
        let (pairs, depth) = (&tables[0][2], &shape[3]);
        ensure!(!pairs.differs(&tables[1][2]), "the caches of cosines and sines differ in width");
        let fits = !(depth.div_floor(&Dim::from(2)) + 1).at_most(pairs);
        ensure!(fits, "{pairs} pairs cannot be rotated in heads of depth {depth}");
        Ok(vec![shape.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => self.rotate::<T>(operands, &mut results[0]))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        if operands.present().any(|operand| operand.constant) { 0 } else { self.heads_axis() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{case, check, counting, floats};

    #[test]
    fn each_token_takes_its_own_angles_in_either_layout() {
        // The first token stays, and the second turns by a quarter.
        let turned = |heads_first, shape: &[usize]| {
            let [cos, sin] = [[1.0, 0.0], [0.0, 1.0]].map(|table| floats(&[1, 2, 1], &table));
            case(RotaryEmbedding { heads_first, interleaved: false }.op(), [counting(shape), cos, sin])
        };
        let shape = [1, 2, 2, 2];
        check([
            turned(false, &shape).gives([floats(&shape, &[0.0, 1.0, 2.0, 3.0, -5.0, 4.0, -7.0, 6.0])]),
            turned(true, &shape).gives([floats(&shape, &[0.0, 1.0, -3.0, 2.0, 4.0, 5.0, -7.0, 6.0])]),
            turned(false, &[1, 3, 2, 2]).fails("does not broadcast"),
            turned(false, &[1, 2, 2, 1]).fails("1 pairs cannot be rotated"),
        ]);
    }
}
