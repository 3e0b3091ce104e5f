//! `CDist`: the distance between each row of one matrix and each row of another.

use millrace_ir::{DType, Result, Shape, bail, ensure, show_shape};

use crate::composite::alike_floats;
use crate::number::Float;
use crate::pace::Pace;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, with_float};

pub(super) struct Distances {
    is_squared: bool,
}

impl Distances {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self { is_squared: attributes.choice("metric", &[("sqeuclidean", true), ("euclidean", false)])? }))
    }
}

/// Sums the differences themselves, since a product's cancellation would lose near points.
fn squared<T: Float>(a: &[T], b: &[T]) -> T {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [T::ZERO; 8];
    let mut add =
        |a: &[T], b: &[T]| sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (&a, &b))| *sum += (a - b) * (a - b));
    a.iter().zip(b).for_each(|(a, b)| add(a, b));
    add(a_rest, b_rest);
    sums.into_iter().sum()
}

impl Operator for Distances {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        alike_floats(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (a, b) = (operands.shape(0)?, operands.shape(1)?);
        let ([rows, depth], [columns, other]) = (a, b) else { bail!("both inputs must have 2 axes") };
        ensure!(!depth.differs(other), "the rows of {} and {} differ in length", show_shape(a), show_shape(b));
        Ok(vec![vec![rows.clone(), columns.clone()]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (shape, mut pace) = (operands.get(1)?.shape, Pace::new(operands));
        let (columns, depth) = (shape[0], shape[1]);
        with_float!(results[0].dtype(), T => results[0].compute(|out: &mut [T]| {
            let (a, b) = (operands.numbers::<T>(0)?, operands.numbers::<T>(1)?);
            for (row, out) in out.chunks_exact_mut(columns).enumerate() {
                pace.spend(b.len())?;
                for (column, out) in out.iter_mut().enumerate() {
                    let distance = squared(&a[row * depth..][..depth], &b[column * depth..][..depth]);
                    *out = if self.is_squared { distance } else { distance.sqrt() };
                }
            }
            Ok(())
        }))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        usize::from(operands.constant_from(1))
    }
}

#[cfg(test)]
mod tests {
    use crate::microsoft::op;
    use crate::testing::{case, check, counting, floats};

    #[test]
    fn near_points_far_from_the_origin_keep_their_distance() {
        let points = || [floats(&[1, 2], &[1e6, 1e6]), floats(&[2, 2], &[1e6 + 3.0, 1e6 + 4.0, 1e6, 1e6])];
        check([
            case(op("CDist"), points()).gives([floats(&[1, 2], &[25.0, 0.0])]),
            case(op("CDist").with("metric", "euclidean"), points()).gives([floats(&[1, 2], &[5.0, 0.0])]),
            case(op("CDist"), [counting(&[1, 2]), counting(&[1, 3])]).fails("differ in length"),
        ]);
    }
}
