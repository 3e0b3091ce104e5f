//! Pooling of each whole plane to one element.

use millrace_ir::{DType, Dim, Result, Shape};

use super::Norm;
use crate::number::Number;
use crate::reduction::summary::{greatest, mean, sum_of};
use crate::window::spatial;
use crate::{Facts, Inferred, Inputs, Operator, Output, Types, with_float};

pub(super) enum GlobalPool {
    Average,
    Max,
    Norm(Norm),
}

impl GlobalPool {
    fn pool<T: Number>(&self, plane: &[T]) -> T {
        match self {
            Self::Average => T::from_f64(mean(plane)),
            Self::Max => greatest(plane),
            Self::Norm(norm) => T::from_f64(norm.root(sum_of(plane, |value| norm.power(value)))),
        }
    }
}

impl Operator for GlobalPool {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.float(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let image = operands.shape(0)?;
        let pooled = vec![Dim::ONE; spatial(image)?.len()];
        Ok(vec![[&image[..2], &pooled].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let plane: usize = operands.get(0)?.shape[2..].iter().product();
        with_float!(results[0].dtype(), T => results[0].compute::<T>(|to| {
            let image = operands.numbers(0)?;
            to.iter_mut().enumerate().for_each(|(index, to)| *to = self.pool(&image[index * plane..][..plane]));
            Ok(())
        }))
    }

    fn row_axes(&self, _: &Facts<'_>) -> usize {
        1
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::{case, check, counting, floats};

    #[test]
    fn global_pools() {
        let signed = || floats(&[2, 1, 2], &[-3., -4., f32::NAN, 1.]);
        let vast = |count| Tensor::from_vec(vec![1, 1, count], vec![1e308; count]);
        check([
            case(Op::new("GlobalAveragePool"), [vast(2)]).gives([vast(1)]),
            case(Op::new("GlobalAveragePool"), [counting(&[1, 2, 3, 3])]).gives([floats(&[1, 2, 1, 1], &[4., 13.])]),
            case(Op::new("GlobalAveragePool"), [counting(&[1, 1, 0])]).gives([floats(&[1, 1, 1], &[f32::NAN])]),
            case(Op::new("GlobalMaxPool"), [signed()]).gives([floats(&[2, 1, 1], &[-3., f32::NAN])]),
            case(Op::new("GlobalLpPool"), [signed()]).gives([floats(&[2, 1, 1], &[5., f32::NAN])]),
            case(Op::new("GlobalLpPool").with("p", 1), [signed()]).gives([floats(&[2, 1, 1], &[7., f32::NAN])]),
            case(Op::new("GlobalMaxPool"), [counting(&[3])]).fails("spatial axis"),
        ]);
    }
}
