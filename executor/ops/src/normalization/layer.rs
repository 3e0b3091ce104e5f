//! `LayerNormalization` and `RMSNormalization`.

use millrace_ir::{DType, Result, Shape};

use super::{read_epsilon, read_stash_type};
use crate::number::Float;
use crate::pointwise::loops::update;
use crate::pointwise::{Built, stretched_row_axes, stretched_shape};
use crate::reduction::reduce::reduced_shape;
use crate::reduction::rows::Rows;
use crate::reduction::summary::Moments;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, axis_index};

pub(super) struct LayerNorm {
    /// Whether the mean is subtracted, which `RMSNormalization` does not do.
    centres: bool,
    axis: i64,
    epsilon: f64,
    stash_type: DType,
}

impl LayerNorm {
    pub fn build(attributes: &mut Attributes<'_>, centres: bool) -> Built {
        let (axis, epsilon) = (attributes.int_or("axis", -1)?, read_epsilon(attributes)?);
        Ok(Box::new(Self { centres, axis, epsilon, stash_type: read_stash_type(attributes)? }))
    }

    fn axes(&self, rank: usize) -> Result<Vec<usize>> {
        Ok((axis_index(self.axis, rank)?..rank).collect())
    }

    /// The mean, and the inverse of the standard deviation.
    fn statistics<T: Float>(&self, row: &[T]) -> [f64; 2] {
        let moments = Moments::of(row, self.centres);
        [moments.mean / moments.scale, moments.scale / moments.deviation(self.epsilon)]
    }

    fn normalize<T: Float>(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (input, scale) = (operands.get(0)?, operands.get(1)?);
        let rows = Rows::along(input.shape, &self.axes(input.rank())?);
        let elements = rows.read::<T>(input);
        for (which, result) in results[1..].iter_mut().enumerate() {
            result.compute(|to| {
                to.iter_mut().zip(rows.split(&elements)).for_each(|(to, row)| *to = self.statistics(row)[which]);
                Ok(())
            })?;
        }
        results[0].compute(|to| {
            for (to, row) in to.chunks_mut(rows.len.max(1)).zip(rows.split(&elements)) {
                let moments = Moments::of(row, self.centres);
                moments.rescale(row, moments.deviation(self.epsilon).recip(), 0.0, to);
            }
            update(to, input.shape, scale, T::times);
            if let Some(bias) = operands.optional(2) {
                update(to, input.shape, bias, T::plus);
            }
            Ok(())
        })
    }
}

impl Operator for LayerNorm {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let dtype = operands.float(0)?;
        if !self.centres {
            return Ok(vec![operands.float(1)?]);
        }
        operands.exactly(1, dtype)?;
        operands.optional_exactly(2, dtype)?;
        Ok(vec![dtype, self.stash_type, self.stash_type])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = stretched_shape(operands)?;
        let statistics = reduced_shape(&shape, &self.axes(shape.len())?, true);
        Ok(vec![shape, statistics.clone(), statistics])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let is_wide = operands.all().iter().flatten().any(|operand| operand.dtype == DType::F64);
        if is_wide { self.normalize::<f64>(operands, results) } else { self.normalize::<f32>(operands, results) }
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        stretched_row_axes(operands).min(axis_index(self.axis, operands.rank(0)).unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use super::*;
    use crate::pointwise::tests::row_axes;
    use crate::testing::{case, cast, check, counting, floats};

    #[test]
    fn layers_are_centred_scaled_and_shifted() {
        let layer = || Op::new("LayerNormalization").with("epsilon", 0);
        let (x, one) = (|| floats(&[2, 2], &[0.0, 4.0, 1e6 + 1.0, 1e6]), || floats(&[], &[1.0]));
        check([
            case(layer(), [x(), floats(&[2], &[2.0, 3.0]), counting(&[2, 1])]).gives([
                floats(&[2, 2], &[-2.0, 3.0, 3.0, -2.0]),
                floats(&[2, 1], &[2.0, 1e6]),
                floats(&[2, 1], &[0.5, 2.0]),
            ]),
            case(layer().with("axis", 0).with("epsilon", 2.75), [counting(&[2, 2]), one()])
                .gives([floats(&[2, 2], &[-0.75, -0.25, 0.25, 0.75])]),
            case(layer(), [counting(&[1, 0]), one()]).gives([counting(&[1, 0]), floats(&[1, 1], &[f32::NAN])]),
            case(layer(), [x(), counting(&[3])]).fails("does not broadcast"),
            case(layer().with("axis", 2), [x(), one()]).fails("out of range"),
            case(layer().with("stash_type", 7), [x(), one()]).fails("a float type"),
        ]);
        assert_eq!(row_axes(&layer(), &[counting(&[2, 3, 4]), counting(&[4])], 1), 2);
        assert_eq!(row_axes(&layer(), &[counting(&[2, 3, 4]), counting(&[3, 4])], 1), 1);
    }

    #[test]
    fn equal_vast_and_tiny_rows_of_fp64_are_normalised() {
        let row = |elements: &[f64]| millrace_ir::Tensor::vector(elements.to_vec());
        let of = |name, epsilon: f32, x: &[f64]| case(Op::new(name).with("epsilon", epsilon), [row(x), row(&[1.0])]);
        check([
            of("LayerNormalization", 1e-12, &[7.3e17; 77]).gives([row(&[0.0; 77])]),
            of("LayerNormalization", 1e-5, &[f64::MAX; 3]).gives([row(&[0.0; 3])]),
            of("LayerNormalization", 1e-5, &[f64::MAX, f64::MIN]).gives([row(&[1.0, -1.0])]),
            of("LayerNormalization", 0.0, &[1e-300, 3e-300]).gives([row(&[-1.0, 1.0])]),
            of("RMSNormalization", 1e-5, &[1e300, -7e300]).gives([row(&[0.2, -1.4])]),
        ]);
    }

    #[test]
    fn root_mean_squares_take_the_type_of_the_scale() {
        let x = cast(&floats(&[2], &[1000.0, -7000.0]), DType::F16);
        check([case(Op::new("RMSNormalization"), [x, floats(&[2], &[1.0, 2.0])]).gives([floats(&[2], &[0.2, -2.8])])]);
    }
}
