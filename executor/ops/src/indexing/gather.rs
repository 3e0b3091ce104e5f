//! Operators that read by index.

use millrace_ir::heap::Collect;
use millrace_ir::{DType, Result, Shape, View, ensure};

use super::locate::{check_elements, check_tuples, element_offsets, position, slice_numbers};
use crate::shape::{data_and_indices, extents};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, axis_index, with_width};

/// From each `block` elements of `from`, copies the slices of `len` elements that have these numbers.
pub(crate) fn take(from: View<'_>, block: usize, slices: &[usize], len: usize, to: &mut Output<'_>) -> Result<()> {
    fn typed<T: Clone>(from: &[T], block: usize, slices: &[usize], len: usize, to: &mut [T]) {
        for (to, from) in to.chunks_exact_mut(slices.len() * len).zip(from.chunks_exact(block)) {
            if len == 1 {
                to.iter_mut().zip(slices).for_each(|(to, &at)| to.clone_from(&from[at]));
            } else {
                to.chunks_exact_mut(len).zip(slices).for_each(|(to, at)| to.clone_from_slice(&from[at * len..][..len]));
            }
        }
    }
    if !to.is_known_empty() {
        with_width!(from.dtype, T => typed::<T>(from.data(), block, slices, len, to.data()?));
    }
    Ok(())
}

/// Copies the slices at these positions along an axis.
pub(super) fn take_along(from: View<'_>, axis: usize, positions: &[usize], to: &mut Output<'_>) -> Result<()> {
    let (_, size, inner) = extents(from.shape, axis);
    take(from, size * inner, positions, inner, to)
}

pub struct Gather {
    axis: i64,
}

impl Gather {
    pub fn build(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Self { axis: attributes.int_or("axis", 0)? }))
    }
}

impl Operator for Gather {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        data_and_indices(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = operands.shape(0)?;
        let axis = axis_index(self.axis, shape.len())?;
        Ok(vec![[&shape[..axis], operands.shape(1)?, &shape[axis + 1..]].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (x, indices) = (operands.get(0)?, operands.numbers::<i64>(1)?);
        let axis = axis_index(self.axis, x.rank())?;
        let positions = indices.iter().map(|&index| position(index, axis, x.shape[axis]));
        take_along(x, axis, &positions.try_collect_reserved()?, &mut results[0])
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        if operands.constant_from(1) { axis_index(self.axis, operands.rank(0)).unwrap_or(0) } else { 0 }
    }
}

pub struct GatherElements {
    axis: i64,
}

impl GatherElements {
    pub fn build(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Self { axis: attributes.int_or("axis", 0)? }))
    }
}

impl Operator for GatherElements {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        data_and_indices(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        check_elements(operands, self.axis)?;
        Ok(vec![operands.shape(1)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let x = operands.get(0)?;
        take(x, x.len(), &element_offsets(x.shape, operands.get(1)?, self.axis)?, 1, &mut results[0])
    }
}

pub struct GatherNd {
    batch_axes: usize,
}

impl GatherNd {
    pub fn build(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        let batch_axes = attributes.int_or("batch_dims", 0)?;
        ensure!(batch_axes >= 0, "batch_dims is {batch_axes}, but cannot be negative");
        Ok(Box::new(Self { batch_axes: batch_axes as usize }))
    }
}

impl Operator for GatherNd {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        data_and_indices(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = check_tuples(operands, self.batch_axes)?;
        ensure!(!operands.shape(1)?.last().is_some_and(|size| size.is(0)), "the index tuples are empty");
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let x = operands.get(0)?;
        let (slices, len) = slice_numbers(x.shape, operands.get(1)?, self.batch_axes)?;
        take(x, x.len(), &slices, len, &mut results[0])
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{DType, Op};

    use crate::testing::*;

    #[test]
    fn gather() {
        let along = |axis: i64, indices| case(Op::new("Gather").with("axis", axis), [counting(&[2, 3]), indices]);
        check([
            along(0, ints(&[], &[-1])).gives([floats(&[3], &[3., 4., 5.])]),
            along(-1, ints(&[1, 2], &[2, 0])).gives([floats(&[2, 1, 2], &[2., 0., 5., 3.])]),
            along(1, cast(&list(&[1]), DType::I32)).gives([floats(&[2, 1], &[1., 4.])]),
            along(1, list(&[])).gives([counting(&[2, 0])]),
            along(1, list(&[3])).fails("index 3 is out of range for axis 1 of size 3"),
            along(0, list(&[i64::MIN])).fails("out of range"),
            along(0, counting(&[1])).fails("INT64 or INT32"),
            case(Op::new("Gather"), [counting(&[0]), list(&[0])]).fails("of size 0"),
            case(Op::new("Gather"), [words("a b"), list(&[1, 1, 0])]).gives([words("b b a")]),
        ]);
    }

    #[test]
    fn gather_elements() {
        let along =
            |axis: i64, indices| case(Op::new("GatherElements").with("axis", axis), [counting(&[2, 3]), indices]);
        check([
            along(1, ints(&[2, 2], &[2, 0, -1, 1])).gives([floats(&[2, 2], &[2., 0., 5., 4.])]),
            along(0, ints(&[3, 2], &[1, 0, 0, 1, 1, 1])).gives([floats(&[3, 2], &[3., 1., 0., 4., 3., 4.])]),
            along(0, ints(&[1, 1], &[2])).fails("index 2 is out of range"),
            along(0, ints(&[1, 4], &[0; 4])).fails("do not fit"),
            along(0, list(&[0])).fails("do not fit"),
        ]);
    }

    #[test]
    fn gather_nd() {
        let batched =
            |axes: i64, indices| case(Op::new("GatherND").with("batch_dims", axes), [counting(&[2, 2, 2]), indices]);
        check([
            batched(0, list(&[1, 0, -1])).gives([floats(&[], &[5.])]),
            batched(0, ints(&[2, 2], &[1, 1, 0, 1])).gives([floats(&[2, 2], &[6., 7., 2., 3.])]),
            batched(1, ints(&[2, 2, 1], &[1, 0, 0, 0])).gives([floats(&[2, 2, 2], &[2., 3., 0., 1., 4., 5., 4., 5.])]),
            batched(0, list(&[0, 2])).fails("index 2 is out of range for axis 1"),
            batched(0, list(&[0; 4])).fails("tuples of 4"),
            batched(0, list(&[])).fails("empty"),
            batched(1, ints(&[1, 1], &[0])).fails("batch axes"),
            batched(i64::MAX, list(&[0])).fails("batch axes"),
        ]);
    }
}
