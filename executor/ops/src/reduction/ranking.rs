//! `ArgMin`, `ArgMax` and `TopK`.

use millrace_ir::heap;
use millrace_ir::{DType, Dim, Result, Shape, View, ensure};

use super::reduce::reduced_shape;
use super::rows::{Rows, reduce_rows};
use super::summary::Extreme;
use crate::number::{Number, sort_key};
use crate::pointwise::{Built, rows_if_configured};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, axis_index, with_number};

pub(super) struct ArgExtreme {
    extreme: Extreme,
    axis: i64,
    keep_axis: bool,
    last: bool,
}

impl ArgExtreme {
    pub fn build(attributes: &mut Attributes<'_>, extreme: Extreme) -> Built {
        Ok(Box::new(Self {
            extreme,
            axis: attributes.int_or("axis", 0)?,
            keep_axis: attributes.flag("keepdims", true)?,
            last: attributes.flag("select_last_index", false)?,
        }))
    }
}

impl Operator for ArgExtreme {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.number(0).map(|_| vec![DType::I64])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = operands.shape(0)?;
        let axis = axis_index(self.axis, shape.len())?;
        ensure!(!shape[axis].is(0), "axis {axis} is empty, so it has no extreme");
        Ok(vec![reduced_shape(shape, &[axis], self.keep_axis)])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        let axes = [axis_index(self.axis, input.rank())?];
        with_number!(input.dtype, T => {
            reduce_rows(operands, &axes, &mut results[0], |row: &[T]| self.extreme.position(row, self.last) as i64)
        })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        axis_index(self.axis, operands.rank(0)).unwrap_or(0)
    }
}

pub(super) struct TopK {
    axis: i64,
    largest: bool,
}

impl TopK {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        // Any order will do when this is off, so results are always sorted.
        attributes.int("sorted")?;
        Ok(Box::new(Self { axis: attributes.int_or("axis", -1)?, largest: attributes.flag("largest", true)? }))
    }

    fn select<T: Number>(&self, input: View<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (axes, shape) = ([axis_index(self.axis, input.rank())?], results[0].shape()?);
        let (rows, tops) = (Rows::along(input.shape, &axes), Rows::along(&shape, &axes));
        results[0].admit(DType::U64, &[2 * rows.len + tops.count * tops.len])?;
        let (elements, flip) = (rows.read::<T>(input), if self.largest { u64::MAX } else { 0 });
        let (mut ranked, mut chosen) = (heap::with_capacity(rows.len), heap::with_capacity(tops.count * tops.len));
        for row in rows.split(&elements) {
            ranked.clear();
            ranked.extend(row.iter().enumerate().map(|(index, &x)| (sort_key(x) ^ flip, index)));
            ranked.select_nth_unstable(tops.len - 1);
            ranked[..tops.len].sort_unstable();
            chosen.extend(ranked[..tops.len].iter().map(|&(_, index)| index as i64));
        }
        let indices = |row: usize| &chosen[row * tops.len..][..tops.len];
        tops.write(&mut results[0], &mut |row, to: &mut [T]| {
            to.iter_mut().zip(indices(row)).for_each(|(to, &index)| *to = elements[row * rows.len + index as usize]);
        })?;
        results.get_mut(1).map_or(Ok(()), |result| tops.write(result, &mut |row, to| to.copy_from_slice(indices(row))))
    }
}

impl Operator for TopK {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.index(1)?;
        Ok(vec![operands.number(0)?, DType::I64])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let mut shape = operands.shape(0)?.to_vec();
        let (axis, k) = (axis_index(self.axis, shape.len())?, operands.dim(1)?);
        let size = &shape[axis];
        let outside = k.at_most(&Dim::Known(-1)) || (size.at_most(&k) && size.differs(&k));
        ensure!(!outside, "cannot take {k} elements from axis {axis} of size {size}");
        shape[axis] = k;
        Ok(vec![shape; 2])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        with_number!(input.dtype, T => self.select::<T>(input, results))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        rows_if_configured(operands, axis_index(self.axis, operands.rank(0)).unwrap_or(0))
    }

    fn has_alike_results(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::{case, check, counting, floats, ints, list};

    fn grid() -> Tensor {
        ints(&[2, 3], &[5, -1, 5, 2, 7, -3])
    }

    #[test]
    fn extremes_are_found_first_or_last() {
        let along_rows = |name| Op::new(name).with("axis", -1).with("keepdims", 0);
        check([
            case(Op::new("ArgMax"), [grid()]).gives([ints(&[1, 3], &[0, 1, 0])]),
            case(along_rows("ArgMax"), [grid()]).gives([list(&[0, 1])]),
            case(along_rows("ArgMax").with("select_last_index", 1), [grid()]).gives([list(&[2, 1])]),
            case(along_rows("ArgMin"), [grid()]).gives([list(&[1, 2])]),
            case(Op::new("ArgMin"), [floats(&[3], &[0.0, f32::NAN, -1.0])]).gives([list(&[1])]),
            case(Op::new("ArgMax"), [counting(&[0, 2])]).fails("is empty"),
            case(Op::new("ArgMax"), [counting(&[])]).fails("out of range"),
        ]);
    }

    #[test]
    fn top_k_sorts_and_breaks_ties_by_index() {
        let top = || Op::new("TopK");
        let reals = floats(&[5], &[-0.0, -2.0, f32::NAN, 0.0, -1.0]);
        check([
            case(top(), [grid(), list(&[2])]).gives([ints(&[2, 2], &[5, 5, 7, 2]), ints(&[2, 2], &[0, 2, 1, 0])]),
            case(top().with("axis", 0).with("largest", 0), [grid(), list(&[2])])
                .gives([ints(&[2, 3], &[2, -1, -3, 5, 7, 5]), ints(&[2, 3], &[1, 0, 1, 0, 1, 0])]),
            case(top(), [reals, list(&[4])]).gives([floats(&[4], &[f32::NAN, 0.0, 0.0, -1.0]), list(&[2, 0, 3, 4])]),
            case(top(), [Tensor::vector(vec![1, u64::MAX]), list(&[1])]).gives([Tensor::vector(vec![u64::MAX])]),
            case(top(), [grid(), list(&[0])]).gives([ints(&[2, 0], &[]), ints(&[2, 0], &[])]),
            case(top(), [grid(), list(&[4])]).fails("cannot take 4 elements from axis 1 of size 3"),
            case(top(), [grid(), list(&[i64::MIN])]).fails("cannot take"),
            case(top(), [grid(), list(&[1, 1])]).fails("one element"),
        ]);
    }
}
