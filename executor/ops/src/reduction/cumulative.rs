//! Running sums and products.

use millrace_ir::{DType, Result, Shape};

use super::rows::map_rows;
use crate::number::Number;
use crate::pointwise::{Built, rows_if_configured};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, axis_index, with_number};

#[derive(Clone, Copy)]
pub(super) enum Step {
    Sum,
    Product,
    LogSumExp,
}

pub(super) struct Cumulative {
    step: Step,
    /// `None` if the second operand gives it.
    axis: Option<i64>,
    exclusive: bool,
    reverse: bool,
}

impl Cumulative {
    pub fn build(attributes: &mut Attributes<'_>, step: Step) -> Built {
        let (exclusive, reverse) = (attributes.flag("exclusive", false)?, attributes.flag("reverse", false)?);
        Ok(Box::new(Self { step, axis: None, exclusive, reverse }))
    }

    pub fn build_log_sum_exp(attributes: &mut Attributes<'_>) -> Built {
        let axis = Some(attributes.int_or("axis", 0)?);
        Ok(Box::new(Self { step: Step::LogSumExp, axis, exclusive: false, reverse: false }))
    }

    fn known_axis(&self, operands: &Facts<'_>) -> Inferred<Option<usize>> {
        let axis = if self.axis.is_some() { self.axis } else { operands.dim(1)?.known() };
        Ok(axis.map(|axis| axis_index(axis, operands.rank(0))).transpose()?)
    }

    fn apply<T: Number>(&self, row: &[T], to: &mut [T]) {
        match (self.step, T::DTYPE.is_float()) {
            (Step::Sum, false) => self.scan(row, to, T::ZERO, T::plus, |total| total),
            (Step::Product, false) => self.scan(row, to, T::ONE, T::times, |total| total),
            (Step::Sum, true) => self.scan(row, to, 0.0, |total, x| total + x.as_f64(), T::from_f64),
            (Step::Product, true) => self.scan(row, to, 1.0, |total, x| total * x.as_f64(), T::from_f64),
            (Step::LogSumExp, _) => self.scan(row, to, f64::LOWEST, |total, x| log_add(total, x.as_f64()), T::from_f64),
        }
    }

    fn scan<T: Copy, A: Copy>(
        &self,
        row: &[T],
        to: &mut [T],
        mut total: A,
        step: impl Fn(A, T) -> A,
        narrow: impl Fn(A) -> T,
    ) {
        let visit = |(to, &x): (&mut T, &T)| {
            let before = total;
            total = step(total, x);
            *to = narrow(if self.exclusive { before } else { total });
        };
        let pairs = to.iter_mut().zip(row);
        if self.reverse { pairs.rev().for_each(visit) } else { pairs.for_each(visit) }
    }
}

/// `ln(exp(a) + exp(b))`.
fn log_add(a: f64, b: f64) -> f64 {
    let peak = a.greatest(b);
    if peak.is_finite() { peak + (-(a - b).abs()).exp().ln_1p() } else { peak }
}

impl Operator for Cumulative {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![match self.step {
            Step::LogSumExp => operands.float(0)?,
            Step::Sum | Step::Product => operands.index(1).and(operands.number(0))?,
        }])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        self.known_axis(operands)?;
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        let axes = [axis_index(self.axis.map_or_else(|| operands.scalar(1), Ok)?, input.rank())?];
        with_number!(input.dtype, T => map_rows::<T>(operands, &axes, &mut results[0], &|row, to| self.apply(row, to)))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        rows_if_configured(operands, self.known_axis(operands).ok().flatten().unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::testing::{case, check, counting, floats, ints, list};

    #[test]
    fn totals_run_either_way_along_any_axis() {
        let (sum, product) = (|| Op::new("CumSum"), || Op::new("CumProd"));
        let row = || [list(&[2, 3, 4]), ints(&[], &[-1])];
        check([
            case(sum(), row()).gives([list(&[2, 5, 9])]),
            case(sum().with("exclusive", 1), row()).gives([list(&[0, 2, 5])]),
            case(sum().with("exclusive", 1).with("reverse", 1), row()).gives([list(&[7, 4, 0])]),
            case(product().with("reverse", 1), row()).gives([list(&[24, 12, 4])]),
            case(product().with("exclusive", 1), [counting(&[2]), list(&[0])]).gives([floats(&[2], &[1.0, 0.0])]),
            case(sum(), [counting(&[3, 2]), list(&[0])]).gives([floats(&[3, 2], &[0.0, 1.0, 2.0, 4.0, 6.0, 9.0])]),
            case(sum(), [counting(&[0, 2]), list(&[0])]).gives([counting(&[0, 2])]),
            case(sum(), [counting(&[2]), list(&[1])]).fails("out of range"),
        ]);
    }

    #[test]
    fn logarithms_of_sums_survive_infinities() {
        let (low, high) = (f32::NEG_INFINITY, f32::INFINITY);
        check([case(Op::new("LogCumSumExp"), [floats(&[7], &[low, low, 900.0, 900.0, high, high, f32::NAN])])
            .gives([floats(&[7], &[low, low, 900.0, 900.693, high, high, f32::NAN])])]);
    }
}
