//! The ten `Reduce` operators.

use millrace_ir::{DType, Dim, Result, Shape, ensure};

use super::rows::reduce_rows;
use super::summary::{Norm, exact_sum, greatest, least, mean, sum, sum_of};
use crate::number::Number;
use crate::pointwise::scalar::magnitude;
use crate::pointwise::{Built, rows_if_configured};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Stop, Types, axis_indices, with_number};

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Sum,
    Mean,
    Product,
    Min,
    Max,
    L1,
    L2,
    SumSquare,
    LogSum,
    LogSumExp,
}

impl Kind {
    fn of<T: Number>(self, row: &[T]) -> T {
        let float = T::DTYPE.is_float();
        match self {
            Self::Sum => sum(row),
            Self::Min => least(row),
            Self::Max => greatest(row),
            Self::Mean if float => T::from_f64(mean(row)),
            Self::Mean => integer_mean(row),
            Self::Product if float => T::from_f64(row.iter().map(|x| x.as_f64()).product()),
            Self::Product => row.iter().fold(T::ONE, |product, &x| product.times(x)),
            Self::L1 if float => T::from_f64(sum_of(row, f64::abs)),
            Self::L1 => row.iter().fold(T::ZERO, |sum, &x| sum.plus(magnitude(x))),
            Self::SumSquare if float => T::from_f64(sum_of(row, |x| x * x)),
            Self::SumSquare => row.iter().fold(T::ZERO, |sum, &x| sum.plus(x.times(x))),
            Self::L2 => {
                let (scale, norm) = Norm::L2.factors(row);
                T::from_f64(scale * norm)
            }
            Self::LogSum => T::from_f64(sum_of(row, |x| x).ln()),
            Self::LogSumExp => T::from_f64(match greatest(row).as_f64() {
                peak if peak.is_finite() => peak + sum_of(row, |x| (x - peak).exp()).ln(),
                peak => peak,
            }),
        }
    }
}

/// Exact, and rounded towards zero.
fn integer_mean<T: Number>(row: &[T]) -> T {
    T::from_i64((exact_sum(row) / row.len().max(1) as i128) as i64)
}

pub(super) struct Reduce {
    kind: Kind,
    keep_axes: bool,
    /// Whether an empty list of axes means none, not all.
    none_by_default: bool,
}

impl Reduce {
    pub fn build(attributes: &mut Attributes<'_>, kind: Kind) -> Built {
        let keep_axes = attributes.flag("keepdims", true)?;
        Ok(Box::new(Self { kind, keep_axes, none_by_default: attributes.flag("noop_with_empty_axes", false)? }))
    }

    fn axes(&self, given: Option<&[i64]>, rank: usize) -> Result<Vec<usize>> {
        match given.unwrap_or_default() {
            [] if !self.none_by_default => Ok((0..rank).collect()),
            axes => axis_indices(axes, rank),
        }
    }

    fn known_axes(&self, operands: &Facts<'_>) -> Inferred<Vec<usize>> {
        Ok(self.axes(operands.optional_ints(1)?.as_deref(), operands.rank(0))?)
    }

    /// What follows from the number of axes alone.
    fn shape_without_axes(&self, operands: &Facts<'_>) -> Inferred<Shape> {
        let shape = operands.shape(0)?;
        if self.keep_axes {
            return Ok(shape.iter().map(|size| if size.is(1) { Dim::ONE } else { Dim::Unknown }).collect());
        }
        let (count, rank) = (operands.dims(1)?.len(), shape.len());
        ensure!(count <= rank, "{count} axes are named, but the rank is {rank}");
        Ok(vec![Dim::Unknown; rank - count])
    }
}

/// A shape with these axes made 1, or removed.
pub(crate) fn reduced_shape(shape: &[Dim], axes: &[usize], keep_axes: bool) -> Shape {
    let sizes = shape.iter().enumerate().filter(|(axis, _)| keep_axes || !axes.contains(axis));
    sizes.map(|(axis, size)| if axes.contains(&axis) { Dim::ONE } else { size.clone() }).collect()
}

impl Operator for Reduce {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.optional_index(1)?;
        Ok(vec![match (self.kind, operands.get(0)?) {
            (Kind::Min | Kind::Max, DType::Bool) => DType::Bool,
            _ => operands.number(0)?,
        }])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![match self.known_axes(operands) {
            Err(Stop::Unknown) => self.shape_without_axes(operands)?,
            axes => reduced_shape(operands.shape(0)?, &axes?, self.keep_axes),
        }])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        let axes = self.axes(operands.optional_numbers(1).as_deref(), input.rank())?;
        with_number!(input.dtype, T => reduce_rows(operands, &axes, &mut results[0], |row: &[T]| self.kind.of(row)))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        let first = self.known_axes(operands).map_or(0, |axes| axes.into_iter().min().unwrap_or(operands.rank(0)));
        rows_if_configured(operands, first)
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use super::*;
    use crate::pointwise::tests::row_axes;
    use crate::testing::{bools, case, cast, check, counting, floats, ints, list};

    const INF: f32 = f32::INFINITY;

    fn dropping(name: &str) -> Op {
        Op::new(name).with("keepdims", 0)
    }

    #[test]
    fn each_kind_on_a_row_and_on_nothing() {
        let table = [
            ("ReduceSum", 1.0, 0.0),
            ("ReduceMean", 0.5, f32::NAN),
            ("ReduceProd", -12.0, 1.0),
            ("ReduceMin", -3.0, INF),
            ("ReduceMax", 4.0, -INF),
            ("ReduceL1", 7.0, 0.0),
            ("ReduceL2", 5.0, 0.0),
            ("ReduceSumSquare", 25.0, 0.0),
            ("ReduceLogSum", 0.0, -INF),
            ("ReduceLogSumExp", 4.00091, -INF),
        ];
        for dtype in [DType::F16, DType::F32, DType::F64, DType::I32, DType::I64] {
            let (row, scalar) = (cast(&list(&[-3, 4]), dtype), |value| cast(&floats(&[], &[value]), dtype));
            check(table.map(|(name, value, _)| case(dropping(name), [row.clone()]).gives([scalar(value)])));
        }
        check(table.map(|(name, _, empty)| {
            case(dropping(name), [counting(&[2, 0]), list(&[1])]).gives([floats(&[2], &[empty; 2])])
        }));
    }

    #[test]
    fn axes_are_chosen_kept_and_checked() {
        let (sum, cube) = (|| Op::new("ReduceSum"), || counting(&[2, 3, 2]));
        let squares = Op::new("ReduceSumSquare").with("noop_with_empty_axes", 1);
        check([
            case(sum(), [cube(), list(&[-1, 0])]).gives([floats(&[1, 3, 1], &[14.0, 22.0, 30.0])]),
            case(dropping("ReduceSum"), [cube(), list(&[1])]).gives([floats(&[2, 2], &[6.0, 9.0, 24.0, 27.0])]),
            case(sum(), [cube(), list(&[])]).gives([floats(&[1, 1, 1], &[66.0])]),
            case(squares, [counting(&[3])]).gives([floats(&[3], &[0.0, 1.0, 4.0])]),
            case(sum(), [floats(&[], &[2.0])]).gives([floats(&[], &[2.0])]),
            case(sum(), [cube(), list(&[i64::MIN])]).fails("out of range"),
            case(sum(), [cube(), list(&[1, -2])]).fails("twice"),
            case(sum(), [counting(&[0, 1 << 40]), list(&[0])]).fails("memory limit"),
        ]);
        assert_eq!(row_axes(&sum(), &[cube(), list(&[2, 1])], 1), 1);
        assert_eq!(row_axes(&sum(), &[cube(), list(&[2])], 2), 0);
    }

    #[test]
    fn extreme_values_stay_accurate() {
        let of = |name, row| case(dropping(name), [row]);
        let mut lopsided = vec![1f32; 100_001];
        lopsided[0] = 1e8;
        check([
            of("ReduceSum", Tensor::vector(lopsided)).gives([floats(&[], &[1.001e8])]),
            of("ReduceMean", Tensor::vector(vec![1e308; 2])).gives([Tensor::scalar(1e308)]),
            of("ReduceMean", list(&[i64::MAX, i64::MAX - 2])).gives([ints(&[], &[i64::MAX - 1])]),
            of("ReduceL2", Tensor::vector(vec![3e200, 4e200])).gives([Tensor::scalar(5e200)]),
            of("ReduceLogSumExp", floats(&[2], &[1000.0, -INF])).gives([floats(&[], &[1000.0])]),
            of("ReduceLogSumExp", floats(&[2], &[INF, 0.0])).gives([floats(&[], &[INF])]),
            of("ReduceMax", floats(&[2], &[f32::NAN, 1.0])).gives([floats(&[], &[f32::NAN])]),
            of("ReduceMax", bools(&[2], &[0, 1])).gives([bools(&[], &[1])]),
            of("ReduceMin", bools(&[0], &[])).gives([bools(&[], &[1])]),
            of("ReduceSum", bools(&[1], &[1])).fails("a number type"),
        ]);
    }
}
