//! Operators that change part of a tensor and keep the rest: `Trilu` and `ReverseSequence`.

use millrace_ir::heap::Collect;
use millrace_ir::{DType, Result, Shape, ensure};

use crate::indexing::take;
use crate::shape::{check_shape, data_and_indices};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, with_width};

fn matrix_shape(operands: &Facts<'_>) -> Result<Shape> {
    ensure!(operands.rank(0) >= 2, "the input has rank {}, but must have at least 2 axes", operands.rank(0));
    Ok(operands.shape(0)?.to_vec())
}

pub struct Trilu {
    upper: bool,
}

impl Trilu {
    pub fn build(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Self { upper: attributes.flag("upper", true)? }))
    }
}

impl Operator for Trilu {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.optional_index(1)?;
        Ok(vec![operands.get(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        if operands.has(1) {
            operands.check_single(1)?;
        }
        Ok(vec![matrix_shape(operands)?])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (x, diagonal) = (operands.get(0)?, operands.optional_scalar::<i64>(1)?.unwrap_or(0));
        let (rows, columns) = (x.shape[x.rank() - 2] as i64, x.shape[x.rank() - 1]);
        let cleared = (0..rows).cycle().map(|row| {
            let edge = diagonal.saturating_add(row + i64::from(!self.upper)).clamp(0, columns as i64) as usize;
            if self.upper { 0..edge } else { edge..columns }
        });
        results[0].copy_from(x)?;
        with_width!(x.dtype, T => {
            let lines = results[0].data::<T>()?.chunks_exact_mut(columns);
            lines.zip(cleared).for_each(|(line, cleared)| line[cleared].fill(T::default()));
        });
        Ok(())
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        if operands.constant_from(1) { operands.rank(0).saturating_sub(2) } else { 0 }
    }
}

pub struct ReverseSequence {
    /// 0 or 1. The other is the time axis.
    batch_axis: usize,
}

impl ReverseSequence {
    pub fn build(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        let (batch, time) = (attributes.int_or("batch_axis", 1)?, attributes.int_or("time_axis", 0)?);
        let valid = matches!((batch, time), (0, 1) | (1, 0));
        ensure!(valid, "batch_axis is {batch} and time_axis is {time}, but one must be 0 and the other 1");
        Ok(Box::new(Self { batch_axis: batch as usize }))
    }
}

impl Operator for ReverseSequence {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        data_and_indices(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = matrix_shape(operands)?;
        check_shape(operands, 1, &shape[self.batch_axis..][..1])?;
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let x = operands.get(0)?;
        let (strides, steps) = ([x.shape[1], 1], x.shape[1 - self.batch_axis]);
        let slice = |batch: usize, step: usize| batch * strides[self.batch_axis] + step * strides[1 - self.batch_axis];
        results[0].admit(DType::U64, &x.shape[..2])?;
        let mut slices: Vec<_> = (0..x.shape[0] * x.shape[1]).collect_reserved();
        for (batch, &length) in operands.numbers::<i64>(1)?.iter().enumerate() {
            ensure!((0..=steps as i64).contains(&length), "length {length} is out of range for {steps} steps");
            let length = length as usize;
            (0..length / 2).for_each(|step| slices.swap(slice(batch, step), slice(batch, length - 1 - step)));
        }
        take(x, x.len(), &slices, x.len() / slices.len(), &mut results[0])
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::testing::*;

    #[test]
    fn trilu() {
        let matrix = |elements: &[i64]| ints(&[2, 3], elements);
        let keep = |upper: bool, k| case(Op::new("Trilu").with("upper", upper), [matrix(&[1; 6]), ints(&[], &[k])]);
        check([
            keep(true, 1).gives([matrix(&[0, 1, 1, 0, 0, 1])]),
            keep(false, 0).gives([matrix(&[1, 0, 0, 1, 1, 0])]),
            keep(false, i64::MAX).gives([matrix(&[1; 6])]),
            keep(false, i64::MIN).gives([matrix(&[0; 6])]),
            case(Op::new("Trilu"), [ints(&[2, 2, 1], &[1; 4])]).gives([ints(&[2, 2, 1], &[1, 0, 1, 0])]),
            case(Op::new("Trilu"), [list(&[1])]).fails("at least 2 axes"),
        ]);
    }

    #[test]
    fn reverse_sequence() {
        let reverse = |batch: i64, time: i64, lengths: &[i64]| {
            let op = Op::new("ReverseSequence").with("batch_axis", batch).with("time_axis", time);
            case(op, [counting(&[2, 3]), list(lengths)])
        };
        check([
            reverse(0, 1, &[3, 2]).gives([floats(&[2, 3], &[2., 1., 0., 4., 3., 5.])]),
            reverse(1, 0, &[0, 2, 1]).gives([floats(&[2, 3], &[0., 4., 2., 3., 1., 5.])]),
            reverse(0, 1, &[4, 0]).fails("length 4"),
            reverse(0, 1, &[1]).fails("must have [2]"),
            reverse(1, 1, &[1]).fails("one must be 0"),
        ]);
    }
}
