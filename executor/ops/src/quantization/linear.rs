//! `QuantizeLinear`, `DequantizeLinear` and `DynamicQuantizeLinear`.

use half::{bf16, f16};
use millrace_ir::heap;
use millrace_ir::{DType, Dim, Result, Shape, View, ensure};

use super::Levels;
use crate::number::{Number, rounded_once};
use crate::shape::{check_shape, extents};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, axis_index, with_float};

/// Which scale and zero point an element has: one for all, one for each index of an axis, or one for each block of it.
struct Granularity {
    axis: i64,
    /// 0 where there are no blocks.
    block: usize,
}

impl Granularity {
    fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let block = attributes.int_or("block_size", 0)?;
        ensure!(block >= 0, "block_size is {block}, but cannot be negative");
        Ok(Self { axis: attributes.int_or("axis", 1)?, block: block as usize })
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (shape, scales) = (operands.shape(0)?, operands.shape(1)?);
        let may_be_single = |index| operands.check_single(index).is_ok();
        if !may_be_single(1) {
            let axis = axis_index(self.axis, shape.len())?;
            let expected = match self.block {
                0 => vec![shape[axis].clone()],
                block => [&shape[..axis], &[shape[axis].div_ceil(&block.into())], &shape[axis + 1..]].concat(),
            };
            check_shape(operands, 1, &expected)?;
        }
        if operands.has(2) && !(may_be_single(1) && may_be_single(2)) {
            check_shape(operands, 2, scales)?;
        }
        Ok(vec![shape.to_vec()])
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        match operands.shape(1) {
            Ok(_) if !operands.constant_from(1) => 0,
            Ok(scales) if Dim::product(scales).is(1) => operands.rank(0),
            _ if self.block == 0 => axis_index(self.axis, operands.rank(0)).unwrap_or(0),
            _ => 0,
        }
    }

    /// Writes `convert(element, scale, zero point)` for each element.
    fn map<F: Number, T>(&self, operands: &Inputs<'_>, to: &mut [T], convert: impl Fn(F, F, i32) -> T) -> Result<()> {
        let (from, scales) = (operands.numbers::<F>(0)?, operands.numbers::<F>(1)?);
        let zero_points = operands.optional_numbers::<i32>(2).unwrap_or_else(|| heap::filled(0, scales.len()).into());
        self.for_each_run(operands.get(0)?.shape, scales.len(), &mut |run| {
            let pairs = to[run.start..][..run.len].iter_mut().zip(&from[run.start..]);
            if run.shares_scale {
                let (scale, zero_point) = (scales[run.scale], zero_points[run.scale]);
                pairs.for_each(|(to, &from)| *to = convert(from, scale, zero_point));
            } else {
                let parameters = scales[run.scale..].iter().zip(&zero_points[run.scale..]);
                pairs.zip(parameters).for_each(|((to, &from), (&scale, &zero))| *to = convert(from, scale, zero));
            }
        })
    }

    fn for_each_run(&self, shape: &[usize], scales: usize, visit: &mut dyn FnMut(Run)) -> Result<()> {
        let mut run = |start, len, scale, shares_scale| visit(Run { start, len, scale, shares_scale });
        if scales == 1 {
            run(0, shape.iter().product(), 0, true);
            return Ok(());
        }
        let (outer, size, inner) = extents(shape, axis_index(self.axis, shape.len())?);
        for line in 0..outer {
            let (start, first) = (line * size * inner, line * (scales / outer));
            match (self.block, inner) {
                (0, 1) => run(start, size, 0, false),
                (0, _) => (0..size).for_each(|at| run(start + at * inner, inner, at, true)),
                (block, 1) => {
                    (0..size)
                        .step_by(block)
                        .for_each(|at| run(start + at, block.min(size - at), first + at / block, true));
                }
                (block, _) => {
                    (0..size).for_each(|at| run(start + at * inner, inner, first + at / block * inner, false))
                }
            }
        }
        Ok(())
    }
}

/// Neighbouring elements that share a scale, or have neighbouring ones.
struct Run {
    start: usize,
    len: usize,
    scale: usize,
    shares_scale: bool,
}

pub struct Quantize {
    granularity: Granularity,
    dtype: Option<DType>,
    /// The type to divide in, if not the scale's.
    precision: Option<DType>,
}

impl Quantize {
    pub fn build(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        // It matters only to 8-bit floats. Integers always saturate.
        attributes.flag("saturate", true)?;
        let (dtype, precision) = (attributes.dtype("output_dtype")?, attributes.dtype("precision")?);
        ensure!(precision.is_none_or(DType::is_float), "precision must be a float type");
        Ok(Box::new(Self { granularity: Granularity::read(attributes)?, dtype, precision }))
    }

    /// `T` is unsigned, and holds a signed result's bits.
    fn quantize<T: Number>(&self, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let levels = Levels::of(result.dtype());
        let level = |quotient: f32, zero_point| T::from_i64(levels.nearest(quotient, zero_point).into());
        let round: fn(f64) -> f64 = match self.precision.unwrap_or(operands.get(1)?.dtype) {
            DType::F32 => {
                return self.granularity.map(operands, result.data()?, |x: f32, scale, zero| level(x / scale, zero));
            }
            DType::F16 => |value| rounded_once(f16::from_f32)(value).into(),
            DType::BF16 => |value| rounded_once(bf16::from_f32)(value).into(),
            _ => |value| value,
        };
        self.granularity.map(operands, result.data()?, |x: f64, scale, zero| {
            level(round(round(x) / round(scale)).round_ties_even() as f32, zero)
        })
    }
}

impl Operator for Quantize {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        for index in [0, 1] {
            operands.expect(index, "a float type or INT32", |dtype| dtype.is_float() || dtype == DType::I32)?;
        }
        let dtype = self.dtype.or(operands.optional(2)).unwrap_or(DType::U8);
        ensure!(dtype.is_integer() && dtype.size() <= 2, "the result is {dtype}, but must be an 8 or 16-bit integer");
        operands.optional_exactly(2, dtype)?;
        Ok(vec![dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        self.granularity.shapes(operands)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let quantize = if results[0].dtype().size() == 1 { Self::quantize::<u8> } else { Self::quantize::<u16> };
        quantize(self, operands, &mut results[0])
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        self.granularity.row_axes(operands)
    }
}

pub struct Dequantize {
    granularity: Granularity,
    dtype: Option<DType>,
    /// Whether the operand was a float of under 16 bits, which import has made FP16.
    widened: bool,
}

impl Dequantize {
    pub fn build(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        let (dtype, widened) = (attributes.dtype("output_dtype")?, attributes.flag("$widened", false)?);
        Ok(Box::new(Self { granularity: Granularity::read(attributes)?, dtype, widened }))
    }
}

impl Operator for Dequantize {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let is_narrow = |dtype: DType| dtype.size() <= 2 && (dtype.is_integer() || self.widened);
        let is_quantized = |dtype: DType| dtype == DType::I32 || is_narrow(dtype);
        operands.optional_exactly(2, operands.expect(0, "an 8 or 16-bit integer or INT32", is_quantized)?)?;
        let dtype = self.dtype.unwrap_or(operands.float(1)?);
        ensure!(dtype.is_float(), "the result is {dtype}, but must be a float type");
        Ok(vec![dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        self.granularity.shapes(operands)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => results[0].compute::<T>(|to| {
            self.granularity.map(operands, to, |x: T, scale, zero_point| (x - zero_point as T) * scale)
        }))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        self.granularity.row_axes(operands)
    }
}

pub struct DynamicQuantize;

impl DynamicQuantize {
    pub fn build(_: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Self))
    }
}

/// The least and greatest of 0 and these values, leaving out NaN.
fn range_with_zero(values: &[f32]) -> (f32, f32) {
    const LANES: usize = 16;
    let (mut least, mut most) = ([0f32; LANES], [0f32; LANES]);
    let mut widen = |values: &[f32]| {
        for ((least, most), &value) in least.iter_mut().zip(&mut most).zip(values) {
            *least = if value < *least { value } else { *least };
            *most = if value > *most { value } else { *most };
        }
    };
    let (chunks, rest) = values.as_chunks::<LANES>();
    chunks.iter().for_each(|chunk| widen(chunk));
    widen(rest);
    (least.into_iter().fold(0.0, f32::min), most.into_iter().fold(0.0, f32::max))
}

impl Operator for DynamicQuantize {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(0, DType::F32).map(|_| vec![DType::U8, DType::F32, DType::U8])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![operands.shape(0)?.to_vec(), Shape::new(), Shape::new()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let values = operands.get(0)?.data::<f32>();
        let range = DynamicRange::of(values);
        range.quantize(values, results[0].data()?);
        range.report(&mut results[1..])
    }
}

/// The scale and zero point that spread some values, and 0, over a byte.
#[derive(Clone, Copy)]
pub struct DynamicRange {
    scale: f32,
    zero_point: i32,
}

impl DynamicRange {
    pub fn of(values: &[f32]) -> Self {
        let (least, most) = range_with_zero(values);
        let scale = if least == most { 1.0 } else { (most - least) / 255.0 };
        // `min` turns NaN into 255, as ONNX Runtime does.
        Self { scale, zero_point: Levels::of(DType::U8).nearest((-least / scale).min(255.0), 0) }
    }

    #[inline(always)]
    pub fn quantize(self, values: &[f32], into: &mut [u8]) {
        let levels = Levels::of(DType::U8);
        for (to, value) in into.iter_mut().zip(values) {
            *to = levels.nearest(value / self.scale, self.zero_point) as u8;
        }
    }

    /// Writes the scale and the zero point, as far as they are asked for.
    pub fn report(self, results: &mut [Output<'_>]) -> Result<()> {
        let mut pairs = results.iter_mut().zip([self.scale, self.zero_point as f32]);
        pairs.try_for_each(|(result, value)| result.copy_from(View::of(&[], &[value])))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::DType::{F16, I8, I16, I32, U8, U16};
    use millrace_ir::{Op, Tensor};

    use crate::testing::*;

    #[test]
    fn quantize() {
        let op = || Op::new("QuantizeLinear");
        let x = || floats(&[6], &[1., 3., -5., 1e9, -1e9, f32::NAN]);
        let two = || Tensor::scalar(2f32);
        let coarse = |op| case(op, [floats(&[1], &[2049.]), cast(&list(&[1]), F16), Tensor::scalar(0i16)]);
        check([
            case(op(), [x(), two()]).gives([cast(&list(&[0, 2, 0, 255, 0, 0]), U8)]),
            case(op(), [x(), two(), Tensor::scalar(1i8)]).gives([cast(&list(&[1, 3, -1, 127, -128, -128]), I8)]),
            case(op().with("output_dtype", "UINT16"), [x(), two()]).gives([cast(&list(&[0, 2, 0, 65535, 0, 0]), U16)]),
            coarse(op()).gives([cast(&list(&[2048]), I16)]),
            coarse(op().with("precision", "FP32")).gives([cast(&list(&[2049]), I16)]),
            case(op().with("output_dtype", "INT8"), [x(), two(), Tensor::scalar(0u8)]).fails("must be INT8"),
            case(op().with("output_dtype", 17), [x(), two()]).fails("8-bit float"),
        ]);
    }

    #[test]
    fn granularities() {
        let scaled = |axis: i64, block: i64, shape: &[usize], scales: &[f32]| {
            let op = Op::new("DequantizeLinear").with("axis", axis).with("block_size", block);
            case(op, [cast(&ints(&[3, 3], &[1; 9]), I32), floats(shape, scales)])
        };
        let matrix = |elements: [f32; 9]| [floats(&[3, 3], &elements)];
        let six = [1., 2., 3., 4., 5., 6.];
        check([
            scaled(9, 0, &[1], &[2.]).gives(matrix([2.; 9])),
            scaled(0, 0, &[3], &six[..3]).gives(matrix([1., 1., 1., 2., 2., 2., 3., 3., 3.])),
            scaled(-1, 0, &[3], &six[..3]).gives(matrix([1., 2., 3., 1., 2., 3., 1., 2., 3.])),
            scaled(0, 2, &[2, 3], &six).gives(matrix([1., 2., 3., 1., 2., 3., 4., 5., 6.])),
            scaled(1, 2, &[3, 2], &six).gives(matrix([1., 1., 2., 3., 3., 4., 5., 5., 6.])),
            scaled(1, i64::MAX, &[3, 1], &six[..3]).gives(matrix([1., 1., 1., 2., 2., 2., 3., 3., 3.])),
            scaled(1, 3, &[3, 2], &six).fails("must have [3, 1]"),
            scaled(0, 0, &[2], &six[..2]).fails("must have [3]"),
        ]);
    }

    #[test]
    fn dequantize() {
        let with = |zero_points: &[i64]| {
            let operands = [cast(&list(&[0, 255]), U8), cast(&list(&[2, 3]), F16), cast(&list(zero_points), U8)];
            case(Op::new("DequantizeLinear").with("axis", 0), operands)
        };
        check([with(&[255, 5]).gives([cast(&list(&[-510, 750]), F16)]), with(&[1]).fails("must have [2]")]);
    }

    #[test]
    fn dynamic() {
        let gives = |x: &[f32], y: &[u8], scale: f32, zero_point: u8| {
            let results = [Tensor::vector(y.to_vec()), Tensor::scalar(scale), Tensor::scalar(zero_point)];
            case(Op::new("DynamicQuantizeLinear"), [floats(&[x.len()], x)]).gives(results)
        };
        check([
            gives(&[-10., 500., 3., 5.].repeat(5), &[0, 255, 7, 7].repeat(5), 2., 5),
            gives(&[255., 51.], &[255, 51], 1., 0),
            gives(&[-510.], &[0], 2., 255),
            gives(&[0.], &[0], 1., 0),
            gives(&[], &[], 1., 0),
        ]);
    }
}
