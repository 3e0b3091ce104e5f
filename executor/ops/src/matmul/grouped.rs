//! `GroupedMatMul`, which multiplies each row by the matrices that it selects.

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Dim, Result, Shape, ensure};

use super::product::Product;
use crate::number::Float;
use crate::pointwise::Built;
use crate::shape::{check_shape, ranked};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, with_float};

/// How many rows of one group are gathered to share a pass over its matrix.
const BAND: usize = 64;

pub(super) struct GroupedMatMul {
    transposed: bool,
}

impl GroupedMatMul {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self { transposed: attributes.flag("transB", false)? }))
    }

    fn multiply<T: Float>(&self, operands: &Inputs<'_>, columns: usize, to: &mut [T]) -> Result<()> {
        let (depth, count) = (operands.get(0)?.shape[1], operands.get(1)?.shape[0]);
        let (groups, selections) = (operands.numbers::<i64>(2)?, operands.get(2)?.shape[1]);
        for group in groups.iter() {
            ensure!((0..count as i64).contains(group), "group {group} is out of range for {count} groups");
        }
        let (input, weights) = (operands.numbers::<T>(0)?, operands.numbers::<T>(1)?);
        let biases = operands.optional_numbers::<T>(3);
        let mut order: Vec<_> = (0..groups.len()).collect_reserved();
        order.sort_unstable_by_key(|&at| (groups[at], at));
        let (mut rows, mut products) = (heap::with_capacity(BAND.min(groups.len()) * depth), Vec::new());
        for band in order.chunk_by(|&a, &b| groups[a] == groups[b]).flat_map(|group| group.chunks(BAND)) {
            let group = groups[band[0]] as usize;
            rows.clear();
            band.iter().for_each(|at| rows.extend_from_slice(&input[at / selections * depth..][..depth]));
            heap::resize(&mut products, band.len() * columns, T::ZERO);
            let product = Product { rows: band.len(), depth, columns, transposed: self.transposed };
            product.write(&rows, &weights[group * depth * columns..], &mut products, operands.blocks)?;
            for (at, row) in band.iter().zip(products.chunks_exact_mut(columns)) {
                if let Some(biases) = &biases {
                    row.iter_mut().zip(&biases[group * columns..]).for_each(|(to, &bias)| *to += bias);
                }
                to[at * columns..][..columns].copy_from_slice(row);
            }
        }
        Ok(())
    }
}

impl Operator for GroupedMatMul {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let dtype = operands.exactly(1, operands.float(0)?)?;
        operands.index(2)?;
        operands.optional_exactly(3, dtype)?;
        Ok(vec![dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let ([groups, first, second], [rows, selections]) = (ranked(operands, 1)?, ranked(operands, 2)?);
        let (depth, columns): (Dim, Dim) = if self.transposed { (second, first) } else { (first, second) };
        check_shape(operands, 0, &[rows.clone(), depth])?;
        if operands.has(3) {
            check_shape(operands, 3, &[groups, columns.clone()])?;
        }
        Ok(vec![vec![rows, selections, columns]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let columns = results[0].shape()?[2];
        with_float!(results[0].dtype(), T => results[0].compute::<T>(|to| self.multiply(operands, columns, to)))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::testing::*;

    #[test]
    fn each_row_meets_the_matrices_that_it_selects() {
        let op = || Op::new("GroupedMatMul");
        let operands = |groups| vec![floats(&[2, 2], &[1., 0., 1., 1.]), counting(&[2, 2, 2]), ints(&[2, 1], groups)];
        let biased = [operands(&[1, 0]), vec![counting(&[2, 2])]].concat();
        check([
            case(op(), operands(&[1, 0])).gives([floats(&[2, 1, 2], &[4., 5., 2., 4.])]),
            case(op().with("transB", 1), operands(&[1, 1])).gives([floats(&[2, 1, 2], &[4., 6., 9., 13.])]),
            case(op(), biased).gives([floats(&[2, 1, 2], &[6., 8., 2., 5.])]),
            // One row that is gathered many times takes more memory than any operand.
            case(op(), [floats(&[1, 512], &[1.; 512]), floats(&[1, 512, 1], &[1.; 512]), ints(&[1, 64], &[0; 64])])
                .gives([floats(&[1, 64, 1], &[512.; 64])]),
            case(op(), operands(&[0, -1])).fails("group -1 is out of range for 2 groups"),
            case(op(), [counting(&[2, 3]), counting(&[2, 2, 2]), ints(&[2, 0], &[])]).fails("must have [2, 2]"),
        ]);
    }
}
