//! `Gemm`: a scaled product with one matrix, plus a scaled addend.

use millrace_ir::{DType, Result, Shape, ensure};

use super::check_depths;
use super::product::Product;
use crate::broadcast::check_stretches;
use crate::number::Number;
use crate::pointwise::loops::update;
use crate::pointwise::{Built, stretched_row_axes};
use crate::reduction::rows::Rows;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, operations, with_number};

pub(super) struct Gemm {
    alpha: f64,
    beta: f64,
    transpose_a: bool,
    transpose_b: bool,
}

impl Gemm {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self {
            alpha: attributes.float_or("alpha", 1.0)?.into(),
            beta: attributes.float_or("beta", 1.0)?.into(),
            transpose_a: attributes.flag("transA", false)?,
            transpose_b: attributes.flag("transB", false)?,
        }))
    }

    /// The axis of A that is summed over.
    fn depth_axis(&self, rank: usize) -> usize {
        rank.saturating_sub(if self.transpose_a { 2 } else { 1 })
    }

    fn multiply<T: Number>(&self, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let (a, shape) = (operands.get(0)?, result.shape()?);
        let rows = Rows::along(a.shape, &[self.depth_axis(a.rank())]);
        let columns = shape[shape.len() - 1];
        let product = Product { rows: rows.count, depth: rows.len, columns, transposed: self.transpose_b };
        // Whole factors keep integers exact, and others need a float to scale in.
        let is_exact = T::DTYPE.is_float() || (self.alpha.fract() == 0.0 && self.beta.fract() == 0.0);
        let factor = |value: f64| if T::DTYPE.is_float() { T::from_f64(value) } else { T::from_i64(value as i64) };
        let (alpha, beta) = (factor(self.alpha), factor(self.beta));
        let combine = |y: T, c: T| match is_exact {
            true => alpha.times(y).plus(beta.times(c)),
            false => T::from_f64(self.alpha * y.as_f64() + self.beta * c.as_f64()),
        };
        result.compute(|to| {
            product.write(&rows.read::<T>(a), &operands.numbers::<T>(1)?, to, operands.blocks)?;
            match operands.optional(2).filter(|_| self.beta != 0.0) {
                Some(addend) => update(to, &shape, addend, combine),
                None => to.iter_mut().for_each(|y| *y = combine(*y, T::ZERO)),
            }
            Ok(())
        })
    }
}

impl Operator for Gemm {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let dtype = operands.exactly(1, operands.number(0)?)?;
        operands.optional_exactly(2, dtype)?;
        Ok(vec![dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (mut shape, b) = (operands.shape(0)?.to_vec(), operands.shape(1)?);
        ensure!(!shape.is_empty(), "input 0 must have at least one axis");
        ensure!(b.len() == 2, "input 1 must have 2 axes, but has {}", b.len());
        let (depth, columns) = if self.transpose_b { (&b[1], &b[0]) } else { (&b[0], &b[1]) };
        check_depths(&shape.remove(self.depth_axis(shape.len())), depth)?;
        shape.push(columns.clone());
        if let Some(addend) = operands.optional(2) {
            check_stretches(addend.shape, &shape)?;
        }
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_number!(results[0].dtype(), T => self.multiply::<T>(operands, &mut results[0]))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        if !operands.optional(1).is_some_and(|b| b.constant) {
            return 0;
        }
        let aligned = [operands.optional(0), operands.optional(2)];
        stretched_row_axes(&Facts::new(&aligned)).min(self.depth_axis(operands.rank(0)))
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        let a = operations::shape(operands, 0);
        operations::multiply_adds(result, &[a[self.depth_axis(a.len())]])
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::pointwise::tests::row_axes;
    use crate::testing::{case, check, counting, floats, ints, list};

    fn gemm() -> Op {
        Op::new("Gemm")
    }

    #[test]
    fn transposes_scales_and_addends() {
        let (square, gives) = (|| counting(&[2, 2]), |elements: [f32; 4]| [floats(&[2, 2], &elements)]);
        let scaled = gemm().with("alpha", 0.5).with("beta", 2);
        check([
            case(gemm(), [square(), square()]).gives(gives([2.0, 3.0, 6.0, 11.0])),
            case(gemm().with("transA", 1), [square(), square()]).gives(gives([4.0, 6.0, 6.0, 10.0])),
            case(gemm().with("transB", 1), [square(), square()]).gives(gives([1.0, 3.0, 3.0, 13.0])),
            case(scaled.clone(), [square(), square(), counting(&[2, 1])]).gives(gives([1.0, 1.5, 5.0, 7.5])),
            case(gemm().with("beta", 0), [square(), square(), floats(&[], &[f32::NAN])])
                .gives(gives([2.0, 3.0, 6.0, 11.0])),
            case(gemm(), [counting(&[2, 0]), counting(&[0, 2]), counting(&[2])]).gives(gives([0.0, 1.0, 0.0, 1.0])),
            case(gemm().with("transA", 1), [counting(&[2]), square()]).gives([floats(&[2], &[2.0, 3.0])]),
            case(gemm().with("transA", 1), [counting(&[2, 2, 1]), square()])
                .gives([floats(&[2, 1, 2], &[2.0, 3.0, 6.0, 11.0])]),
            case(scaled, [list(&[7]), ints(&[1, 1], &[1]), list(&[1])]).gives([list(&[5])]),
            case(gemm(), [list(&[1 << 60]), ints(&[1, 1], &[1]), list(&[1])]).gives([list(&[(1 << 60) + 1])]),
            case(gemm(), [square(), counting(&[3, 2])]).fails("columns of 3"),
            case(gemm(), [square(), counting(&[2])]).fails("2 axes"),
            case(gemm(), [square(), square(), counting(&[3])]).fails("does not broadcast"),
        ]);
    }

    #[test]
    fn rows_need_a_constant_weight_and_an_addend_that_they_share() {
        let operands = |addend: &[usize]| [counting(&[2, 2]), counting(&[2, 2]), counting(addend)];
        assert_eq!(row_axes(&gemm(), &operands(&[2]), 1), 1);
        assert_eq!(row_axes(&gemm(), &operands(&[2]), 2), 0);
        assert_eq!(row_axes(&gemm(), &operands(&[2, 2]), 1), 0);
        assert_eq!(row_axes(&gemm().with("transA", 1), &operands(&[2]), 1), 0);
    }
}
