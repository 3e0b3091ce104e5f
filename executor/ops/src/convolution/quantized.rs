//! Convolutions of 8-bit integers, summed in 32 bits.

use millrace_ir::heap;
use millrace_ir::{DType, Dim, Result, Shape, ensure, show_shape};

use super::{Conv, Terms, check_bias};
use crate::pace::Pace;
use crate::quantization::{Levels, byte_type};
use crate::{Facts, Inferred, Inputs, Operator, Output, Types, operations};

/// Where a quantised tensor and its zero point are among the operands.
#[derive(Clone, Copy)]
struct Quantized {
    data: usize,
    zero_point: usize,
}

impl Quantized {
    fn check_types(self, operands: &Types<'_>) -> Result<()> {
        operands.optional_exactly(self.zero_point, byte_type(operands, self.data)?)
    }

    /// The elements less their zero point, which is one for all or one for each index of the first axis.
    fn centred(self, operands: &Inputs<'_>) -> Result<Vec<i32>> {
        let mut elements = heap::owned(operands.numbers::<i32>(self.data)?);
        if let Some(zero_points) = operands.optional_numbers::<i32>(self.zero_point).filter(|_| !elements.is_empty()) {
            let len = elements.len() / zero_points.len();
            for (elements, zero_point) in elements.chunks_exact_mut(len).zip(zero_points.iter()) {
                elements.iter_mut().for_each(|element| *element -= zero_point);
            }
        }
        Ok(elements)
    }
}

fn check_per_map(operands: &Facts<'_>, index: usize, maps: &Dim) -> Result<()> {
    let Some(operand) = operands.optional(index) else { return Ok(()) };
    let fits = match operand.shape {
        [] => true,
        [size] => !size.differs(&Dim::ONE) || !size.differs(maps),
        _ => false,
    };
    ensure!(fits, "input {index} has shape {}, but must hold 1 or {maps} values", show_shape(operand.shape));
    Ok(())
}

fn sum(
    conv: &Conv,
    operands: &Inputs<'_>,
    parts: [Quantized; 2],
    bias: Option<&[i32]>,
    sums: &mut [i32],
) -> Result<()> {
    let [image, weights] = parts;
    let terms = Terms {
        image: &image.centred(operands)?,
        weights: &weights.centred(operands)?,
        bias,
        image_shape: operands.get(image.data)?.shape,
        weights_shape: operands.get(weights.data)?.shape,
    };
    conv.convolve(&terms, sums, &mut Pace::new(operands))
}

pub(super) struct ConvInteger(pub(super) Conv);

impl ConvInteger {
    const PARTS: [Quantized; 2] = [Quantized { data: 0, zero_point: 2 }, Quantized { data: 1, zero_point: 3 }];
}

impl Operator for ConvInteger {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Self::PARTS.iter().try_for_each(|part| part.check_types(operands))?;
        Ok(vec![DType::I32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = self.0.shape(operands.shape(0)?, operands.shape(1)?)?;
        if operands.has(2) {
            operands.check_single(2)?;
        }
        check_per_map(operands, 3, &shape[1])?;
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        sum(&self.0, operands, Self::PARTS, None, results[0].data()?)
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        self.0.row_axes(operands)
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        self.0.operations(operands, result)
    }
}

pub(super) struct QLinearConv(pub(super) Conv);

impl QLinearConv {
    const PARTS: [Quantized; 2] = [Quantized { data: 0, zero_point: 2 }, Quantized { data: 3, zero_point: 5 }];
    const IMAGE_SCALE: usize = 1;
    const WEIGHT_SCALES: usize = 4;
    const RESULT_SCALE: usize = 6;
    const RESULT_ZERO_POINT: usize = 7;
    const BIAS: usize = 8;
}

impl Operator for QLinearConv {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Self::PARTS.iter().try_for_each(|part| part.check_types(operands))?;
        for scale in [Self::IMAGE_SCALE, Self::WEIGHT_SCALES, Self::RESULT_SCALE] {
            operands.exactly(scale, DType::F32)?;
        }
        operands.optional_exactly(Self::BIAS, DType::I32)?;
        Ok(vec![byte_type(operands, Self::RESULT_ZERO_POINT)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let [image, weights] = Self::PARTS;
        let shape = self.0.shape(operands.shape(image.data)?, operands.shape(weights.data)?)?;
        for single in [Self::IMAGE_SCALE, image.zero_point, Self::RESULT_SCALE, Self::RESULT_ZERO_POINT] {
            operands.check_single(single)?;
        }
        check_per_map(operands, Self::WEIGHT_SCALES, &shape[1])?;
        check_per_map(operands, weights.zero_point, &shape[1])?;
        check_bias(operands, Self::BIAS, &shape[1])?;
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let plane = results[0].shape()?[2..].iter().product();
        let levels = Levels::of(results[0].dtype());
        let image_scale: f32 = operands.scalar(Self::IMAGE_SCALE)?;
        let weight_scales = operands.numbers::<f32>(Self::WEIGHT_SCALES)?;
        let result_scale: f32 = operands.scalar(Self::RESULT_SCALE)?;
        let zero_point: i32 = operands.scalar(Self::RESULT_ZERO_POINT)?;
        results[0].compute::<i32>(|sums| {
            sum(&self.0, operands, Self::PARTS, operands.optional_numbers(Self::BIAS).as_deref(), sums)?;
            for (sums, weight_scale) in sums.chunks_exact_mut(plane).zip(weight_scales.iter().cycle()) {
                let scale = image_scale * weight_scale / result_scale;
                sums.iter_mut().for_each(|sum| *sum = levels.nearest(*sum as f32 * scale, zero_point));
            }
            Ok(())
        })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        self.0.row_axes(operands)
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        operations::convolution(result, operations::shape(operands, Self::PARTS[1].data))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::{case, check};

    fn image() -> Tensor {
        Tensor::from_vec(vec![1, 1, 3], vec![11u8, 13, 255])
    }

    fn weights() -> Tensor {
        Tensor::from_vec(vec![2, 1, 1], vec![2i8, -1])
    }

    #[test]
    fn conv_integer() {
        let op = || Op::new("ConvInteger");
        check([
            case(op(), [image(), weights()])
                .gives([Tensor::from_vec(vec![1, 2, 3], vec![22, 26, 510, -11, -13, -255])]),
            case(
                op().with("pads", vec![1i64, 0]),
                [image(), weights(), Tensor::scalar(10u8), Tensor::vector(vec![1i8, 2])],
            )
            .gives([Tensor::from_vec(vec![1, 2, 4], vec![0, 1, 3, 245, 0, -3, -9, -735])]),
            case(op(), [image(), weights(), Tensor::scalar(0i8)]).fails("must be UINT8"),
            case(op(), [image(), weights(), Tensor::vector(vec![0u8; 2])]).fails("one element"),
            case(op(), [image(), weights(), Tensor::scalar(0u8), Tensor::vector(vec![0i8; 3])]).fails("1 or 2 values"),
        ]);
    }

    #[test]
    fn q_linear_conv_rounds_to_even_and_saturates() {
        let operands = |zero_point: Tensor| {
            let image = [image(), Tensor::scalar(0.5f32), Tensor::scalar(10u8)];
            let weights = [weights(), Tensor::vector(vec![1f32, 4.]), Tensor::scalar(0i8)];
            [image, weights, [Tensor::scalar(2f32), zero_point, Tensor::vector(vec![0, 2])]].concat()
        };
        check([
            case(Op::new("QLinearConv"), operands(Tensor::scalar(201u8)))
                .gives([Tensor::from_vec(vec![1, 2, 3], vec![201u8, 203, 255, 202, 200, 0])]),
            case(Op::new("QLinearConv"), operands(Tensor::scalar(0i8)))
                .gives([Tensor::from_vec(vec![1, 2, 3], vec![0i8, 2, 122, 1, -1, -128])]),
        ]);
    }
}
