//! `Softmax`, `LogSoftmax` and `Hardmax`.

use millrace_ir::{DType, Result, Shape};

use super::rescale;
use crate::number::Float;
use crate::pointwise::Built;
use crate::reduction::rows::map_rows;
use crate::reduction::summary::{Extreme, greatest, sum_of};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, axis_index, with_float};

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Soft,
    Log,
    Hard,
}

impl Kind {
    /// A row of only `-inf` gives NaN, which exported attention masks look for.
    fn apply<T: Float>(self, row: &[T], to: &mut [T]) {
        let mut exponentials = || {
            let peak = greatest(row);
            to.iter_mut().zip(row).for_each(|(to, &x)| *to = (x - peak).exp());
            (peak.as_f64(), sum_of(to, |x| x))
        };
        match self {
            Self::Soft => {
                let total = T::from_f64(exponentials().1);
                to.iter_mut().for_each(|to| *to /= total);
            }
            Self::Log => {
                let (peak, total) = exponentials();
                rescale(row, peak, 1.0, -total.ln(), to);
            }
            Self::Hard => {
                to.fill(T::ZERO);
                to[Extreme::Greatest.position(row, false)] = T::ONE;
            }
        }
    }
}

pub(super) struct Softmax {
    kind: Kind,
    axis: i64,
    /// Whether all axes from `axis` on form one row, as they did before opset 13.
    flatten: bool,
}

impl Softmax {
    pub fn build(attributes: &mut Attributes<'_>, kind: Kind) -> Built {
        let flatten = attributes.flag("$flatten", false)?;
        Ok(Box::new(Self { kind, axis: attributes.int_or("axis", if flatten { 1 } else { -1 })?, flatten }))
    }
}

impl Operator for Softmax {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.float(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        axis_index(self.axis, operands.rank(0))?;
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        let axis = axis_index(self.axis, input.rank())?;
        let axes: Vec<_> = (axis..if self.flatten { input.rank() } else { axis + 1 }).collect();
        with_float!(input.dtype, T => map_rows::<T>(operands, &axes, &mut results[0], &|row, to| self.kind.apply(row, to)))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        axis_index(self.axis, operands.rank(0)).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use super::*;
    use crate::testing::{case, cast, check, counting, floats};

    #[test]
    fn rows_run_along_one_axis_or_all_that_follow() {
        for dtype in [DType::F16, DType::F32, DType::F64] {
            let typed = |elements: [f32; 4]| [cast(&floats(&[1, 2, 2], &elements), dtype)];
            let of = |op| case(op, typed([1000.0, 1001.0, 1000.0, 1000.0]));
            check([
                of(Op::new("Softmax")).gives(typed([0.26894, 0.73106, 0.5, 0.5])),
                of(Op::new("Softmax").with("axis", 1)).gives(typed([0.5, 0.73106, 0.5, 0.26894])),
                of(Op::new("Softmax").with("$flatten", 1)).gives(typed([0.17488, 0.47537, 0.17488, 0.17488])),
                of(Op::new("LogSoftmax")).gives(typed([-1.31326, -0.31326, 0.5f32.ln(), 0.5f32.ln()])),
                of(Op::new("Hardmax")).gives(typed([0.0, 1.0, 1.0, 0.0])),
                of(Op::new("Hardmax").with("$flatten", 1)).gives(typed([0.0, 1.0, 0.0, 0.0])),
            ]);
        }
    }

    #[test]
    fn masked_empty_and_scalar_inputs() {
        let (softmax, low) = (|| Op::new("Softmax"), f32::NEG_INFINITY);
        check([
            case(softmax(), [floats(&[2, 2], &[low, 0.0, low, low])])
                .gives([floats(&[2, 2], &[0.0, 1.0, f32::NAN, f32::NAN])]),
            case(softmax(), [counting(&[2, 0])]).gives([counting(&[2, 0])]),
            case(softmax(), [counting(&[])]).fails("out of range"),
        ]);
    }
}
