//! Matrix products.

mod determinant;
mod einsum;
mod gemm;
mod grouped;
pub mod product;

use millrace_ir::{DType, Dim, Result, Shape, ensure};

use self::product::Product;
use crate::broadcast::{broadcast, broadcast_row_axes, broadcast_strides};
use crate::number::Number;
use crate::strided::Walk;
use crate::{Definition, Facts, Inferred, Inputs, Operand, Operator, Output, Types, operations, with_number};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("MatMul", (2, 2), |_| Ok(Box::new(MatMul))),
    Definition::new("Gemm", (2, 3), gemm::Gemm::build),
    Definition::new("Einsum", (1, Definition::MANY), einsum::Einsum::build),
    Definition::new("GroupedMatMul", (3, 4), grouped::GroupedMatMul::build),
    Definition::new("Det", (1, 1), |_| Ok(Box::new(determinant::Det))),
];

/// The axes before an operand's last two.
fn batch_axes<T>(shape: &[T]) -> &[T] {
    &shape[..shape.len().saturating_sub(2)]
}

fn check_depths(a: &Dim, b: &Dim) -> Result<()> {
    ensure!(!a.differs(b), "cannot multiply rows of {a} elements by columns of {b}");
    Ok(())
}

/// The shape of a product as NumPy's `matmul` defines it.
pub fn product_shape(a: &[Dim], b: &[Dim]) -> Result<Shape> {
    ensure!(!a.is_empty() && !b.is_empty(), "cannot multiply a scalar as a matrix");
    let (left, right) = (&a[batch_axes(a).len()..], &b[batch_axes(b).len()..]);
    check_depths(&left[left.len() - 1], &right[0])?;
    Ok([&broadcast(batch_axes(a), batch_axes(b))?, &left[..left.len() - 1], &right[1..]].concat())
}

struct MatMul;

impl MatMul {
    fn multiply<T: Number>(operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let (a, b, shape) = (operands.get(0)?.shape, operands.get(1)?.shape, result.shape()?);
        let batch = &shape[..batch_axes(a).len().max(batch_axes(b).len())];
        let strides = [a, b].map(|operand| broadcast_strides(batch_axes(operand), batch.len()));
        let walk = Walk::new(batch, &[&strides[0], &strides[1]]);
        // Matrices of A that share one of B are a single taller matrix.
        let stacked = if walk.step(1) == 0 { walk.run_len() } else { 1 };
        let rows = if a.len() > 1 { a[a.len() - 2] } else { 1 };
        let (depth, columns) = (a[a.len() - 1], if b.len() > 1 { b[b.len() - 1] } else { 1 });
        let product = Product { rows: rows * stacked, depth, columns, transposed: false };
        let (a, b) = (operands.numbers::<T>(0)?, operands.numbers::<T>(1)?);
        result.compute(|to| {
            for (index, to) in to.chunks_mut(product.rows * columns).enumerate() {
                let (run, within) = (index * stacked / walk.run_len(), index * stacked % walk.run_len());
                let matrix = |operand| (walk.offset(operand, run) + walk.step(operand) * within as isize) as usize;
                product.write(
                    &a[matrix(0) * rows * depth..],
                    &b[matrix(1) * depth * columns..],
                    to,
                    operands.blocks,
                )?;
            }
            Ok(())
        })
    }
}

impl Operator for MatMul {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.exactly(1, operands.number(0)?)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![product_shape(operands.shape(0)?, operands.shape(1)?)?])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_number!(results[0].dtype(), T => Self::multiply::<T>(operands, &mut results[0]))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        let (Some(a), Some(b)) = (operands.optional(0), operands.optional(1)) else { return 0 };
        let batches = [a, b].map(|operand| Some(Operand { shape: batch_axes(operand.shape), ..operand }));
        let axes = broadcast_row_axes(&Facts::new(&batches));
        let one_weight = b.constant && a.shape.len() >= b.shape.len() && axes + 2 == a.shape.len();
        axes + usize::from(one_weight)
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        operations::product(operands, result)
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use super::*;
    use crate::pointwise::tests::row_axes;
    use crate::testing::{Case, case, cast, check, counting, floats};

    fn of(a: &[usize], b: &[usize]) -> Case {
        case(Op::new("MatMul"), [counting(a), counting(b)])
    }

    #[test]
    fn vectors_matrices_and_batches() {
        check([
            of(&[3], &[3]).gives([floats(&[], &[5.0])]),
            of(&[2], &[2, 2, 2]).gives([floats(&[2, 2], &[2.0, 3.0, 6.0, 7.0])]),
            of(&[2, 2, 2], &[2]).gives([floats(&[2, 2], &[1.0, 3.0, 5.0, 7.0])]),
            of(&[2, 1, 2], &[2, 2, 1]).gives([floats(&[2, 1, 1], &[1.0, 13.0])]),
            of(&[2, 1, 1, 2], &[3, 2, 1]).gives([floats(&[2, 3, 1, 1], &[1.0, 3.0, 5.0, 3.0, 13.0, 23.0])]),
            of(&[3, 1, 2], &[2, 1, 2, 1]).gives([floats(&[2, 3, 1, 1], &[1.0, 3.0, 5.0, 3.0, 13.0, 23.0])]),
            of(&[2, 0], &[0, 3]).gives([floats(&[2, 3], &[0.0; 6])]),
            of(&[0, 2], &[2, 3]).gives([counting(&[0, 3])]),
            of(&[2, 3], &[2, 3]).fails("rows of 3 elements by columns of 2"),
            of(&[2, 1, 1], &[3, 1, 1]).fails("do not broadcast"),
            of(&[], &[1]).fails("scalar"),
        ]);
    }

    #[test]
    fn every_number_type_multiplies() {
        check(DType::all().filter(|dtype| dtype.is_number()).map(|dtype| {
            case(Op::new("MatMul"), [cast(&counting(&[2, 3]), dtype), cast(&counting(&[3, 2]), dtype)])
                .gives([cast(&floats(&[2, 2], &[10.0, 13.0, 28.0, 40.0]), dtype)])
        }));
    }

    #[test]
    fn rows_reach_into_the_matrix_only_under_one_weight() {
        let rows =
            |a: &[usize], b: &[usize], constant| row_axes(&Op::new("MatMul"), &[counting(a), counting(b)], constant);
        assert_eq!(rows(&[2, 3, 4], &[4, 5], 1), 2);
        assert_eq!(rows(&[2, 3, 4], &[2, 4, 5], 2), 1);
        assert_eq!(rows(&[2, 3, 4], &[2, 4, 5], 1), 0);
        assert_eq!(rows(&[2, 3, 4], &[4, 5], 2), 0);
        assert_eq!(rows(&[3, 4], &[1, 4, 5], 1), 0);
        assert_eq!(rows(&[4], &[4, 5], 1), 0);
    }
}
