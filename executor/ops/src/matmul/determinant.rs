//! `Det`.

use millrace_ir::heap;
use millrace_ir::{DType, Result, Shape, bail, ensure, show_shape};

use crate::pace::Pace;
use crate::{Facts, Inferred, Inputs, Operator, Output, Types};

pub(super) struct Det;

/// Eliminates in place, with the largest element of each column as its pivot.
fn determinant(matrix: &mut [f64], side: usize, pace: &mut Pace<'_>) -> Result<f64> {
    let mut product = 1.0;
    for column in 0..side {
        let magnitude = |row: &usize| matrix[row * side + column].abs();
        let best = (column..side).max_by(|a, b| magnitude(a).total_cmp(&magnitude(b))).unwrap_or(column);
        let (pivot, below) = matrix[column * side..].split_at_mut(side);
        if best != column {
            pivot.swap_with_slice(&mut below[(best - column - 1) * side..][..side]);
            product = -product;
        }
        if pivot[column] == 0.0 {
            return Ok(0.0);
        }
        product *= pivot[column];
        pace.spend(below.len())?;
        for row in below.chunks_exact_mut(side) {
            let factor = row[column] / pivot[column];
            row[column..].iter_mut().zip(&pivot[column..]).for_each(|(to, above)| *to -= factor * above);
        }
    }
    Ok(product)
}

impl Operator for Det {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.float(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = operands.shape(0)?;
        let [batch @ .., rows, columns] = shape else { bail!("shape {} holds no matrix", show_shape(shape)) };
        ensure!(!rows.differs(columns), "the matrices of shape {} are not square", show_shape(shape));
        Ok(vec![batch.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        results[0].admit(DType::F64, input.shape)?;
        let (side, mut pace) = (input.shape[input.rank() - 1], Pace::new(operands));
        let mut matrices = heap::owned(operands.numbers::<f64>(0)?);
        results[0].compute(|to: &mut [f64]| {
            for (index, to) in to.iter_mut().enumerate() {
                *to = determinant(&mut matrices[index * side * side..][..side * side], side, &mut pace)?;
            }
            Ok(())
        })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        operands.rank(0).saturating_sub(2)
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::testing::*;

    #[test]
    fn determinants() {
        let det = |input| case(Op::new("Det"), [input]);
        check([
            det(floats(&[3, 3], &[0., 2., 1., 1., 0., 3., 4., 1., 0.])).gives([floats(&[], &[25.])]),
            det(floats(&[2, 2, 2], &[0., 1., 1., 0., 1., 2., 2., 4.])).gives([floats(&[2], &[-1., 0.])]),
            det(floats(&[2, 2], &[0., 1., f32::NAN, 1.])).gives([floats(&[], &[f32::NAN])]),
            det(counting(&[2, 0, 0])).gives([floats(&[2], &[1., 1.])]),
            det(counting(&[2, 3])).fails("not square"),
            det(counting(&[2])).fails("holds no matrix"),
        ]);
    }
}
