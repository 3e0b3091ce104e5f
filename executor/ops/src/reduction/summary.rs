//! Sums, norms and extremes of one row. Floats are summed in `f64`.

use millrace_ir::DType;

use crate::number::Number;

/// Independent accumulators, so that loops vectorise.
const LANES: usize = 8;

fn fold<T: Copy, A: Copy>(row: &[T], identity: A, term: impl Fn(T) -> A, combine: impl Fn(A, A) -> A) -> A {
    let (groups, rest) = row.as_chunks::<LANES>();
    let mut total = identity;
    if !groups.is_empty() {
        let mut lanes = [identity; LANES];
        for group in groups {
            lanes.iter_mut().zip(group).for_each(|(lane, &x)| *lane = combine(*lane, term(x)));
        }
        total = lanes.into_iter().fold(total, &combine);
    }
    rest.iter().fold(total, |total, &x| combine(total, term(x)))
}

pub(crate) fn sum_of<T: Number>(row: &[T], term: impl Fn(f64) -> f64) -> f64 {
    fold(row, 0.0, |x| term(x.as_f64()), f64::plus)
}

/// Integers wrap.
pub(crate) fn sum<T: Number>(row: &[T]) -> T {
    if T::DTYPE.is_float() { T::from_f64(sum_of(row, |x| x)) } else { fold(row, T::ZERO, |x| x, T::plus) }
}

/// The sum of integers, which cannot overflow.
pub(crate) fn exact_sum<T: Number>(row: &[T]) -> i128 {
    row.iter().map(|x| if T::DTYPE == DType::U64 { i128::from(x.as_i64() as u64) } else { x.as_i64().into() }).sum()
}

pub(crate) fn mean<T: Number>(row: &[T]) -> f64 {
    let (total, count) = (sum_of(row, |x| x), row.len() as f64);
    // The sum can overflow where the mean does not.
    if total.is_finite() { total / count } else { sum_of(row, |x| x / count) }
}

/// The mean of a row and the variance about it, both after its elements are multiplied by `scale`.
#[derive(Clone, Copy)]
pub(crate) struct Moments {
    /// A power of two that keeps the squares of FP64 elements from overflowing or vanishing. Mostly it is 1.
    pub scale: f64,
    pub mean: f64,
    pub variance: f64,
}

impl Moments {
    /// Unless it is `centred`, the mean counts as 0.
    pub fn of<T: Number>(row: &[T], centred: bool) -> Self {
        let (is_wide, count) = (T::DTYPE == DType::F64, row.len() as f64);
        let scale = match if is_wide { fold(row, 0.0, |x| x.as_f64().abs(), f64::max) } else { 1.0 } {
            1e100.. => 2f64.powi(-600),
            most if 0.0 < most && most < 1e-100 => 2f64.powi(600),
            _ => 1.0,
        };
        let mut mean = if centred { sum_of(row, |x| x * scale) / count } else { 0.0 };
        // The sum of narrower elements is exact if they are equal, and this makes it so for FP64.
        if is_wide && centred && mean.is_finite() {
            mean += sum_of(row, |x| x * scale - mean) / count;
        }
        Self { scale, mean, variance: sum_of(row, |x| (x * scale - mean) * (x * scale - mean)) / count }
    }

    /// The root of the variance plus `epsilon`, times the scale.
    pub fn deviation(self, epsilon: f64) -> f64 {
        match self.scale {
            1.0 => (self.variance + epsilon).sqrt(),
            scale => self.variance.sqrt().hypot(epsilon.sqrt() * scale),
        }
    }

    /// Writes each element's distance from the mean, times the scale and `factor`, plus `bias`.
    pub fn rescale<T: Number>(self, row: &[T], factor: f64, bias: f64, to: &mut [T]) {
        let Self { scale, mean, .. } = self;
        to.iter_mut().zip(row).for_each(|(to, x)| *to = T::from_f64((x.as_f64() * scale - mean) * factor + bias));
    }

    /// The mean and variance of the elements themselves.
    pub fn unscaled(self) -> (f64, f64) {
        (self.mean / self.scale, self.variance / self.scale / self.scale)
    }
}

pub(crate) fn greatest<T: Number>(row: &[T]) -> T {
    fold(row, T::LOWEST, |x| x, T::greatest)
}

pub(crate) fn least<T: Number>(row: &[T]) -> T {
    fold(row, T::HIGHEST, |x| x, T::least)
}

#[derive(Clone, Copy)]
pub(crate) enum Norm {
    L1,
    L2,
}

impl Norm {
    /// The norm as two factors, the first of which keeps the sum from overflowing or vanishing.
    pub fn factors<T: Number>(self, row: &[T]) -> (f64, f64) {
        let scaled = |by: f64| match self {
            Self::L1 => sum_of(row, |x| (x * by).abs()),
            Self::L2 => sum_of(row, |x| (x * by) * (x * by)).sqrt(),
        };
        // Powers of two, so that scaling is exact.
        let by = match scaled(1.0) {
            f64::INFINITY => 2f64.powi(-600),
            norm if norm < 1e-140 => 2f64.powi(600),
            norm => return (1.0, norm),
        };
        (by.recip(), scaled(by))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extreme {
    Least,
    Greatest,
}

impl Extreme {
    /// Where the first or last extreme is. NaN is more extreme than any number, as in NumPy.
    pub fn position<T: Number>(self, row: &[T], last: bool) -> usize {
        let extreme = if self == Self::Greatest { greatest(row) } else { least(row) };
        let matches = |&x: &T| x == extreme || x.is_not_a_number();
        if last { row.iter().rposition(matches) } else { row.iter().position(matches) }.unwrap_or(0)
    }
}
