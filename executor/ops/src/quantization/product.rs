//! Matrix products of 8-bit integers. Sums are exact in 32 bits, and wrap beyond that.

use millrace_ir::heap;
use millrace_ir::{DType, Dim, Result, Shape};

use super::{Levels, byte_type};
use crate::broadcast::{broadcast_strides, check_stretches};
use crate::matmul::product_shape;
use crate::number::Number;
use crate::pace::Pace;
use crate::strided::{Walk, gather};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, operations};

/// How many columns of the right factor are transposed at a time. They stay in cache while all rows pass.
const PANEL: usize = 32;

/// Where a factor and its parameters are among the operands. Its lines are rows on the left and columns on the right.
#[derive(Clone, Copy)]
struct Factor {
    left: bool,
    data: usize,
    zero_point: usize,
}

impl Factor {
    /// The factor's shape as a stack of matrices.
    fn stack<T: Clone>(self, shape: &[T], one: T) -> Vec<T> {
        match shape {
            [depth] if self.left => vec![one, depth.clone()],
            [depth] => vec![depth.clone(), one],
            _ => shape.to_vec(),
        }
    }

    /// The shape that has one element for each line, and a parameter's shape as it stretches to that.
    fn per_line<T: Clone>(self, shape: &[T], parameter: &[T], one: T) -> (Vec<T>, Vec<T>) {
        let mut lines = self.stack(shape, one.clone());
        let depth_axis = lines.len() - if self.left { 1 } else { 2 };
        lines[depth_axis] = one.clone();
        let is_column = self.left && parameter.len() == 1;
        (lines, parameter.iter().cloned().chain(is_column.then_some(one)).collect())
    }

    fn check_parameter(self, operands: &Facts<'_>, index: usize) -> Result<()> {
        let Some(parameter) = operands.optional(index) else { return Ok(()) };
        let (lines, own) = self.per_line(operands.shape(self.data)?, parameter.shape, Dim::ONE);
        check_stretches(&own, &lines).map_err(|error| error.within(format_args!("input {index}")))
    }

    /// A parameter's value for each line of each matrix. Zero if it is left out.
    fn parameter<T: Number>(self, operands: &Inputs<'_>, index: usize) -> Result<Vec<T>> {
        let parameter = operands.optional(index);
        let (lines, own) = self.per_line(operands.get(self.data)?.shape, parameter.map_or(&[], |it| it.shape), 1);
        let mut values = heap::filled(T::ZERO, lines.iter().product());
        if let Some(given) = operands.optional_numbers::<T>(index) {
            gather(&given, 0, &broadcast_strides(&own, lines.len()), &lines, &mut values);
        }
        Ok(values)
    }

    fn load<'a>(self, operands: &Inputs<'a>) -> Result<Matrices<'a>> {
        let data = operands.get(self.data)?;
        Ok(Matrices {
            bytes: data.data(),
            flip: if data.dtype == DType::I8 { 0x80 } else { 0 },
            zero_points: self.parameter(operands, self.zero_point)?,
            shape: self.stack(data.shape, 1),
        })
    }
}

struct Matrices<'a> {
    bytes: &'a [u8],
    /// Turns a signed byte into its value plus 128, so that both types are read by the same code.
    flip: u8,
    zero_points: Vec<i16>,
    shape: Vec<usize>,
}

impl Matrices<'_> {
    #[inline(always)]
    fn centre(&self, byte: u8, zero_point: i16) -> i16 {
        i16::from(byte ^ self.flip) - i16::from(self.flip) - zero_point
    }

    /// Strides in whole matrices, for a result with this many batch axes.
    fn batch_strides(&self, rank: usize) -> Vec<isize> {
        broadcast_strides(&self.shape[..self.shape.len() - 2], rank)
    }
}

/// Pieces of a fixed length become multiply-adds of 16-bit pairs, which one plain loop uses at half their width.
fn dot(a: &[i16], b: &[i16]) -> i32 {
    #[inline(always)]
    fn plain(a: &[i16], b: &[i16]) -> i32 {
        a.iter().zip(b).fold(0, |sum, (&a, &b)| sum.wrapping_add(i32::from(a) * i32::from(b)))
    }
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<32>(), b[..a.len()].as_chunks::<32>());
    a.iter().zip(b).fold(plain(a_rest, b_rest), |sum, (a, b)| sum.wrapping_add(plain(a, b)))
}

/// Is given each row of sums, with the number of its line on the left and that of the first line on the right.
type Finish<'a> = dyn FnMut(&mut [i32], usize, usize) + 'a;

struct Product([Factor; 2]);

impl Product {
    const fn new(data: [usize; 2], zero_points: [usize; 2]) -> Self {
        Self([
            Factor { left: true, data: data[0], zero_point: zero_points[0] },
            Factor { left: false, data: data[1], zero_point: zero_points[1] },
        ])
    }

    fn check_types(&self, operands: &Types<'_>) -> Result<()> {
        self.0.iter().try_for_each(|it| operands.optional_exactly(it.zero_point, byte_type(operands, it.data)?))
    }

    fn shape(&self, operands: &Facts<'_>) -> Result<Shape> {
        let shape = product_shape(operands.shape(self.0[0].data)?, operands.shape(self.0[1].data)?)?;
        self.0.iter().try_for_each(|factor| factor.check_parameter(operands, factor.zero_point))?;
        Ok(shape)
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        let [left, right] = self.0;
        // Only the right factor and its parameters may have more than one element.
        let is_right = |index| (right.data..=right.zero_point).contains(&index) && index != left.zero_point;
        let is_single =
            |index| operands.optional(index).is_none_or(|it| it.shape.len() < 2 && Dim::product(it.shape).is(1));
        let uniform = (1..operands.count()).all(|index| is_right(index) || is_single(index));
        let holds = uniform && operands.constant_from(1) && operands.rank(right.data) <= 2;
        if holds { operands.rank(left.data).saturating_sub(1) } else { 0 }
    }

    fn multiply(&self, operands: &Inputs<'_>, result: &mut Output<'_>, finish: &mut Finish<'_>) -> Result<()> {
        let (a, b) = (self.0[0].load(operands)?, self.0[1].load(operands)?);
        let (rows, depth) = (a.shape[a.shape.len() - 2], a.shape[a.shape.len() - 1]);
        let (columns, batch_rank) = (b.shape[b.shape.len() - 1], a.shape.len().max(b.shape.len()) - 2);
        let batch = &result.shape()?[..batch_rank];
        let walk = Walk::new(batch, &[&a.batch_strides(batch_rank), &b.batch_strides(batch_rank)]);
        let matrix = |factor: usize, at: usize| {
            (walk.offset(factor, at / walk.run_len()) + (at % walk.run_len()) as isize * walk.step(factor)) as usize
        };
        let mut centred = heap::with_capacity(a.bytes.len());
        for (row, &zero_point) in a.bytes.chunks_exact(depth.max(1)).zip(&a.zero_points) {
            centred.extend(row.iter().map(|&byte| a.centre(byte, zero_point)));
        }
        let (mut panel, mut pace) = (heap::filled(0, PANEL.min(columns) * depth), Pace::new(operands));
        result.compute(|sums: &mut [i32]| {
            for (at, sums) in sums.chunks_exact_mut(rows * columns).enumerate() {
                let (first_row, first_column) = (matrix(0, at) * rows, matrix(1, at) * columns);
                let right = &b.bytes[first_column * depth..][..depth * columns];
                for start in (0..columns).step_by(PANEL) {
                    let width = PANEL.min(columns - start);
                    for (column, packed) in (start..start + width).zip(panel.chunks_exact_mut(depth.max(1))) {
                        let zero_point = b.zero_points[first_column + column];
                        let pairs = packed.iter_mut().zip(right.chunks_exact(columns));
                        pairs.for_each(|(to, row)| *to = b.centre(row[column], zero_point));
                    }
                    for (row, sums) in (first_row..).zip(sums.chunks_exact_mut(columns)) {
                        let (left, sums) = (&centred[row * depth..][..depth], &mut sums[start..][..width]);
                        sums.iter_mut().zip(0..).for_each(|(sum, column)| *sum = dot(left, &panel[column * depth..]));
                        finish(sums, row, first_column + start);
                        pace.spend(width * depth)?;
                    }
                }
            }
            Ok(())
        })
    }

    /// Refuses a product with no room for its sums or its widened left factor. The sums also bound the parameters.
    fn admit(operands: &Inputs<'_>, result: &Output<'_>) -> Result<()> {
        result.admit(DType::I32, &result.shape()?)?;
        result.admit(DType::I16, operands.get(0)?.shape)
    }
}

pub struct MatMulInteger;

impl MatMulInteger {
    const PRODUCT: Product = Product::new([0, 1], [2, 3]);

    pub fn build(_: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Self))
    }
}

impl Operator for MatMulInteger {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Self::PRODUCT.check_types(operands).map(|()| vec![DType::I32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![Self::PRODUCT.shape(operands)?])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        Product::admit(operands, &results[0])?;
        Self::PRODUCT.multiply(operands, &mut results[0], &mut |_, _, _| ())
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        Self::PRODUCT.row_axes(operands)
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        operations::product(operands, result)
    }
}

pub struct QLinearMatMul;

impl QLinearMatMul {
    const PRODUCT: Product = Product::new([0, 3], [2, 5]);
    const SCALES: [usize; 2] = [1, 4];
    const RESULT_SCALE: usize = 6;
    const RESULT_ZERO_POINT: usize = 7;

    pub fn build(_: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Self))
    }
}

impl Operator for QLinearMatMul {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Self::PRODUCT.check_types(operands)?;
        for scale in Self::SCALES {
            operands.exactly(scale, operands.float(Self::RESULT_SCALE)?)?;
        }
        Ok(vec![byte_type(operands, Self::RESULT_ZERO_POINT)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = Self::PRODUCT.shape(operands)?;
        for (factor, scale) in Self::PRODUCT.0.into_iter().zip(Self::SCALES) {
            factor.check_parameter(operands, scale)?;
        }
        operands.check_single(Self::RESULT_SCALE)?;
        operands.check_single(Self::RESULT_ZERO_POINT)?;
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        Product::admit(operands, &results[0])?;
        let scales = |side: usize| Self::PRODUCT.0[side].parameter::<f32>(operands, Self::SCALES[side]);
        let (row_scales, column_scales, levels) = (scales(0)?, scales(1)?, Levels::of(results[0].dtype()));
        let result_scale: f32 = operands.scalar(Self::RESULT_SCALE)?;
        let zero_point: i32 = operands.scalar(Self::RESULT_ZERO_POINT)?;
        Self::PRODUCT.multiply(operands, &mut results[0], &mut |sums, row, first_column| {
            for (sum, column_scale) in sums.iter_mut().zip(&column_scales[first_column..]) {
                *sum = levels.nearest(*sum as f32 * (row_scales[row] * column_scale / result_scale), zero_point);
            }
        })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        Self::PRODUCT.row_axes(operands)
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        operations::product(operands, result)
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::DType::{I8, I32, U8};
    use millrace_ir::{DType, Op, Tensor};

    use crate::testing::*;

    fn of(dtype: DType, shape: &[usize], elements: &[i64]) -> Tensor {
        cast(&ints(shape, elements), dtype)
    }

    #[test]
    fn integer_products() {
        let op = || Op::new("MatMulInteger");
        let (a, b) = (|| of(U8, &[2, 2], &[1, 2, 3, 4]), || of(I8, &[2, 2], &[-1, 0, 5, 2]));
        let (high, low) = (of(U8, &[70], &[255; 70]), of(I8, &[70, 33], &[-128; 70 * 33]));
        check([
            case(op(), [a(), b()]).gives([of(I32, &[2, 2], &[9, 4, 17, 8])]),
            case(op(), [a(), b(), of(U8, &[2], &[1, 4]), of(I8, &[2], &[-1, 2])]).gives([of(
                I32,
                &[2, 2],
                &[6, 0, 0, 2],
            )]),
            case(op(), [Some(high), Some(low), None, Some(Tensor::scalar(127i8))]).gives([of(
                I32,
                &[33],
                &[-255 * 255 * 70; 33],
            )]),
            case(op(), [of(U8, &[2, 1, 1, 1], &[1, 2]), of(U8, &[2, 1, 1], &[3, 5]), of(U8, &[2, 1, 1, 1], &[0, 4])])
                .gives([of(I32, &[2, 2, 1, 1], &[3, 5, -6, -10])]),
            case(op(), [of(U8, &[1, 0], &[]), of(U8, &[0, 2], &[])]).gives([of(I32, &[1, 2], &[0, 0])]),
            case(op(), [a(), of(U8, &[3], &[0; 3])]).fails("cannot multiply"),
            case(op(), [a(), b(), of(U8, &[3], &[0; 3])]).fails("input 2"),
            case(op(), [a(), b(), Tensor::scalar(0i8)]).fails("must be UINT8"),
        ]);
    }

    #[test]
    fn scaled_products_round_before_the_zero_point_and_saturate() {
        let left = [of(U8, &[2, 1], &[2, 4]), floats(&[2], &[1., 2.]), Tensor::scalar(1u8)];
        let right = [of(I8, &[1, 2], &[1, -100]), floats(&[2], &[1., 0.5]), Tensor::scalar(0i8)];
        let operands = left.into_iter().chain(right).chain([Tensor::scalar(2f32), Tensor::scalar(1i8)]);
        check([case(Op::new("QLinearMatMul"), operands).gives([of(I8, &[2, 2], &[1, -24, 4, -128])])]);
    }
}
