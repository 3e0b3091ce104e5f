//! Normalisations that have no learned scale.

use millrace_ir::{DType, Result, Shape, bail};

use crate::number::Float;
use crate::pointwise::Built;
use crate::reduction::rows::map_rows;
use crate::reduction::summary::{Moments, Norm};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, axis_indices, with_float};

#[derive(Clone, Copy)]
enum Divisor {
    Norm(Norm),
    /// The standard deviation plus `epsilon`, once the mean is subtracted.
    Deviation {
        epsilon: f64,
    },
}

impl Divisor {
    fn apply<T: Float>(self, row: &[T], to: &mut [T]) {
        match self {
            Self::Norm(norm) => match norm.factors(row) {
                (_, 0.0) => to.fill(T::ZERO),
                (scale, norm) => {
                    to.iter_mut().zip(row).for_each(|(to, x)| *to = T::from_f64(x.as_f64() / scale / norm))
                }
            },
            Self::Deviation { epsilon } => {
                let moments = Moments::of(row, true);
                moments.rescale(row, (moments.variance.sqrt() + epsilon * moments.scale).recip(), 0.0, to);
            }
        }
    }
}

pub(super) struct Unscaled {
    divisor: Divisor,
    /// Empty for all.
    axes: Vec<i64>,
}

impl Unscaled {
    pub fn build_lp(attributes: &mut Attributes<'_>) -> Built {
        let norm = match attributes.int_or("p", 2)? {
            1 => Norm::L1,
            2 => Norm::L2,
            p => bail!("attribute 'p' is {p}, but must be 1 or 2"),
        };
        Ok(Box::new(Self { divisor: Divisor::Norm(norm), axes: vec![attributes.int_or("axis", -1)?] }))
    }

    pub fn build_mean_variance(attributes: &mut Attributes<'_>) -> Built {
        let divisor = Divisor::Deviation { epsilon: attributes.float_or("epsilon", 1e-9)?.into() };
        Ok(Box::new(Self { divisor, axes: attributes.ints("axes")?.unwrap_or(vec![0, 2, 3]) }))
    }

    fn axes(&self, rank: usize) -> Result<Vec<usize>> {
        if self.axes.is_empty() { Ok((0..rank).collect()) } else { axis_indices(&self.axes, rank) }
    }
}

impl Operator for Unscaled {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.float(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        self.axes(operands.rank(0))?;
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (input, result) = (operands.get(0)?, &mut results[0]);
        let axes = self.axes(input.rank())?;
        with_float!(input.dtype, T => map_rows::<T>(operands, &axes, result, &|row, to| self.divisor.apply(row, to)))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        self.axes(operands.rank(0)).into_iter().flatten().min().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::{case, check, counting, floats};

    #[test]
    fn rows_get_unit_norm_unless_they_are_zero() {
        let (lp, x) = (|| Op::new("LpNormalization"), || [floats(&[2, 2], &[3.0, -4.0, 0.0, 0.0])]);
        check([
            case(lp(), x()).gives([floats(&[2, 2], &[0.6, -0.8, 0.0, 0.0])]),
            case(lp().with("p", 1), x()).gives([floats(&[2, 2], &[3.0 / 7.0, -4.0 / 7.0, 0.0, 0.0])]),
            case(lp().with("axis", 0), x()).gives([floats(&[2, 2], &[1.0, -1.0, 0.0, 0.0])]),
            case(lp(), [Tensor::vector(vec![3e-200, 4e-200])]).gives([Tensor::vector(vec![0.6, 0.8])]),
            case(lp().with("p", 3), x()).fails("1 or 2"),
        ]);
    }

    #[test]
    fn mean_and_variance_are_removed() {
        let op = || Op::new("MeanVarianceNormalization");
        check([
            case(op(), [counting(&[2, 2, 1, 1])]).gives([floats(&[2, 2, 1, 1], &[-1.0, -1.0, 1.0, 1.0])]),
            case(op().with("axes", Vec::<i64>::new()).with("epsilon", 1.5), [counting(&[2])])
                .gives([floats(&[2], &[-0.25, 0.25])]),
            case(op(), [counting(&[2, 2])]).fails("out of range"),
        ]);
    }
}
