//! Pooling over sliding windows and over whole planes, and its inverse.

mod global;
mod slide;
mod unpool;

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Result, Shape, ensure, shape_of};

use self::global::GlobalPool;
use self::slide::Slider;
use crate::number::Float;
use crate::window::{Window, WindowAxis, spatial, steps_inside};
use crate::{Attributes, Definition, Facts, Inferred, Inputs, Operator, Output, Types, with_float};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("AveragePool", (1, 1), |attributes| {
        Pool::build(Kind::Average { counts_padding: attributes.flag("count_include_pad", false)? }, attributes)
    }),
    Definition::new("GlobalAveragePool", (1, 1), |_| Ok(Box::new(GlobalPool::Average))),
    Definition::new("GlobalLpPool", (1, 1), |attributes| Ok(Box::new(GlobalPool::Norm(Norm::read(attributes)?)))),
    Definition::new("GlobalMaxPool", (1, 1), |_| Ok(Box::new(GlobalPool::Max))),
    Definition::new("LpPool", (1, 1), |attributes| Pool::build(Kind::Norm(Norm::read(attributes)?), attributes)),
    Definition::new("MaxPool", (1, 1), |attributes| {
        let column_major = attributes.flag("storage_order", false)?;
        Pool::build(if attributes.results() > 1 { Kind::IndexedMax { column_major } } else { Kind::Max }, attributes)
    }),
    Definition::new("MaxUnpool", (2, 3), unpool::build),
];

/// The order of an Lp norm. Powers are summed in `f64`, since they soon outgrow `f32`.
#[derive(Clone, Copy)]
struct Norm(i32);

impl Norm {
    fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let order = attributes.int_or("p", 2)?;
        ensure!((1..=i32::MAX.into()).contains(&order), "attribute 'p' is {order}, but must be from 1 to {}", i32::MAX);
        Ok(Self(order as i32))
    }

    fn power(self, value: f64) -> f64 {
        if self.0 == 2 { value * value } else { value.abs().powi(self.0) }
    }

    fn root(self, sum: f64) -> f64 {
        if self.0 == 2 { sum.sqrt() } else { sum.powf(f64::from(self.0).recip()) }
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Max,
    IndexedMax { column_major: bool },
    Average { counts_padding: bool },
    Norm(Norm),
}

struct Pool {
    kind: Kind,
    window: Window,
    kernel: Vec<usize>,
}

/// How many elements each window of a plane averages. What overhangs the padding never counts.
fn divisors<T: Float>(axes: &[WindowAxis], counts_padding: bool) -> Vec<T> {
    axes.iter().fold(vec![T::ONE], |outer, axis| {
        let (skipped, size) = match counts_padding {
            true => (0, axis.pad_before + axis.input + axis.pad_after),
            false => (axis.pad_before as i64, axis.input),
        };
        let count =
            |at: usize| steps_inside((at * axis.stride) as i64 - skipped, axis.dilation, axis.kernel, size).len();
        let counts: Vec<_> = (0..axis.output).map(|at| T::from_u64(count(at).max(1) as u64)).collect_reserved();
        outer.iter().flat_map(|&outer| counts.iter().map(move |&count| outer * count)).collect_reserved()
    })
}

/// Renumbers a row-major position in a plane with the first axis varying fastest.
fn to_column_major(axes: &[WindowAxis], position: usize) -> usize {
    let digit = |(rest, turned), axis: &WindowAxis| (rest / axis.input, turned * axis.input + rest % axis.input);
    axes.iter().rev().fold((position, 0), digit).1
}

impl Pool {
    fn build(kind: Kind, attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        let window = Window::read(attributes, Window::POOLING)?;
        Ok(Box::new(Self { kind, kernel: window.required_kernel()?, window }))
    }

    /// Floats hold 8-bit integers exactly, so those are pooled as `f32` too.
    fn pool<T: Float>(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let image = operands.get(0)?;
        let axes = self.window.axes(&image.shape[2..], &self.kernel)?;
        let mut slider = Slider::new(&axes, operands, &results[0])?;
        let lowest = match image.dtype {
            DType::I8 => T::from_i64(i8::MIN.into()),
            DType::U8 => T::ZERO,
            _ => T::LOWEST,
        };
        match self.kind {
            Kind::Max => results[0].compute(|to| slider.fold(&operands.numbers(0)?, to, lowest, T::greatest)),
            // In `f64`, since a sum can overflow where its mean does not.
            Kind::Average { counts_padding } => results[0].compute(|to| {
                slider.fold(&operands.numbers(0)?, to, 0.0, std::ops::Add::add)?;
                let divisors = divisors::<f64>(&axes, counts_padding);
                for sums in to.chunks_exact_mut(divisors.len()) {
                    sums.iter_mut().zip(&divisors).for_each(|(sum, &divisor)| *sum /= divisor);
                }
                Ok(())
            }),
            Kind::Norm(norm) => results[0].compute(|to| {
                let mut powers = heap::owned(operands.numbers::<f64>(0)?);
                powers.iter_mut().for_each(|value| *value = norm.power(*value));
                slider.fold(&powers, to, 0.0, std::ops::Add::add)?;
                to.iter_mut().for_each(|sum| *sum = norm.root(*sum));
                Ok(())
            }),
            Kind::IndexedMax { column_major } => {
                let shape = results[0].shape()?;
                results[0].admit(DType::I64, &[2, shape.iter().product()])?;
                let indexed: Vec<(T, i64)> = operands.numbers(0)?.iter().copied().zip(0..).collect_reserved();
                let mut best = heap::filled((lowest, -1), shape.iter().product());
                slider.fold(&indexed, &mut best, (lowest, -1), |best, next| {
                    let wins = best.1 < 0 || next.0 > best.0 || (next.0.is_nan() && !best.0.is_nan());
                    if wins { next } else { best }
                })?;
                let plane: usize = image.shape[2..].iter().product();
                for (to, &(_, index)) in results[1].data::<i64>()?.iter_mut().zip(&best) {
                    *to = match usize::try_from(index) {
                        Ok(at) if column_major => (at - at % plane + to_column_major(&axes, at % plane)) as i64,
                        _ => index,
                    };
                }
                results[0].compute(|to| {
                    to.iter_mut().zip(&best).for_each(|(to, best)| *to = best.0);
                    Ok(())
                })
            }
        }
    }
}

impl Operator for Pool {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        if matches!(self.kind, Kind::Average { .. } | Kind::Norm(_)) {
            return Ok(vec![operands.float(0)?]);
        }
        let allowed = |dtype: DType| dtype.is_float() || matches!(dtype, DType::I8 | DType::U8);
        Ok(vec![operands.expect(0, "a float type, INT8 or UINT8", allowed)?, DType::I64])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let image = operands.shape(0)?;
        let output = self.window.output(spatial(image)?, &shape_of(&self.kernel))?;
        Ok(vec![[&image[..2], &output].concat(); 2])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => self.pool::<T>(operands, results))
    }

    /// Indices count from the start of the whole batch.
    fn row_axes(&self, _: &Facts<'_>) -> usize {
        usize::from(!matches!(self.kind, Kind::IndexedMax { .. }))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::{case, check, counting, floats, ints};

    fn pool(name: &str, kernel: &[i64]) -> Op {
        Op::new(name).with("kernel_shape", kernel.to_vec())
    }

    fn row(elements: &[f32]) -> Tensor {
        floats(&[1, 1, elements.len()], elements)
    }

    #[test]
    fn max_pool() {
        let max = |kernel: &[i64]| pool("MaxPool", kernel);
        let (nan, lowest, vast) = (f32::NAN, f32::NEG_INFINITY, i64::from(i32::MAX));
        let planes = || floats(&[1, 2, 2, 3], &[1., 9., 2., 9., 0., 3., 0., 0., 5., 4., 0., 0.]);
        let maxima = || floats(&[1, 2, 1, 2], &[9., 9., 4., 5.]);
        check([
            case(max(&[2, 2]), [planes()]).gives([maxima()]),
            case(max(&[2, 2]), [planes()]).gives([maxima(), ints(&[1, 2, 1, 2], &[1, 1, 9, 8])]),
            case(max(&[2, 2]).with("storage_order", 1), [planes()])
                .gives([maxima(), ints(&[1, 2, 1, 2], &[2, 2, 7, 10])]),
            case(max(&[2]), [row(&[1., nan, 3., 2.])]).gives([row(&[nan, nan, 3.])]),
            case(max(&[2]), [row(&[lowest, lowest, nan, 2.])])
                .gives([row(&[lowest, nan, nan]), ints(&[1, 1, 3], &[0, 2, 2])]),
            case(max(&[2]).with("strides", vec![2i64]).with("ceil_mode", 1), [counting(&[1, 1, 5])])
                .gives([row(&[1., 3., 4.])]),
            case(max(&[2]).with("dilations", vec![2i64]), [row(&[1., 9., 2., 0.])]).gives([row(&[2., 9.])]),
            case(max(&[2]).with("pads", vec![2i64, 1]), [Tensor::from_vec(vec![1, 1, 2], vec![-5i8, -7])])
                .gives([Tensor::from_vec(vec![1, 1, 4], vec![-128i8, -5, -5, -7])]),
            case(max(&[vast]).with("auto_pad", "SAME_UPPER"), [row(&[1., 2.])]).gives([row(&[2., 2.])]),
            case(max(&[2]), [counting(&[0, 1, 3])]).gives([counting(&[0, 1, 2])]),
            case(max(&[1]).with("pads", vec![vast, 0]), [row(&[1.])]).fails("memory limit"),
            case(max(&[2, 2]), [row(&[1., 2.])]).fails("2 spatial axes"),
            case(Op::new("MaxPool"), [row(&[1.])]).fails("kernel_shape"),
        ]);
    }

    #[test]
    fn average_pool() {
        let average = |kernel: &[i64]| pool("AveragePool", kernel);
        let overhanging = || average(&[3]).with("strides", vec![2i64]).with("pads", vec![1i64, 1]).with("ceil_mode", 1);
        check([
            case(average(&[2, 2]).with("pads", vec![1i64, 0, 0, 1]), [counting(&[1, 1, 2, 2])])
                .gives([floats(&[1, 1, 2, 2], &[0.5, 1., 1.5, 2.])]),
            case(overhanging(), [row(&[3., 6., 9., 12.])]).gives([row(&[4.5, 9., 12.])]),
            case(overhanging().with("count_include_pad", 1), [row(&[3., 6., 9., 12.])]).gives([row(&[3., 9., 6.])]),
            case(average(&[2]).with("dilations", vec![2i64]).with("pads", vec![1i64, 1]), [row(&[2., 4., 8.])])
                .gives([row(&[4., 5., 4.])]),
            case(average(&[2]).with("pads", vec![1i64, 1]), [row(&[])]).gives([row(&[0.])]),
            case(average(&[1]), [ints(&[1, 1, 1], &[1])]).fails("a float type"),
        ]);
    }

    #[test]
    fn lp_pool() {
        check([
            case(pool("LpPool", &[2]), [row(&[3., -4., 0.])]).gives([row(&[5., 4.])]),
            case(pool("LpPool", &[3]).with("p", 3), [row(&[3., -4., 5.])]).gives([row(&[6.])]),
            case(pool("LpPool", &[1]).with("p", 0), [row(&[1.])]).fails("'p' is 0"),
        ]);
    }
}
