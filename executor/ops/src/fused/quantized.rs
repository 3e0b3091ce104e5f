//! Linear layers and convolutions on bytes.

use millrace_ir::{DType, Dim, Formula, Op, Result, Shape, Tensor, View, bail, ensure};

use super::levels::Quantization;
use super::{ACTIVATION, BIAS, ChannelsLast, Linear, RESIDUAL, apply, cast, check_residual, finish};
use super::{permuted, transposed};
use crate::broadcast::check_stretches;
use crate::quantization::byte_type;
use crate::shape::batch_rows;
use crate::table::evaluate_within;
use crate::{Attributes, Facts, Inferred, Inputs, Operand, Operator, Output, Stop, Types, build, operations};

/// `MatMulInteger` with a matrix, or `ConvInteger`, and then these steps, each of which but the second is optional:
///
/// 1. add an INT32 offset;
/// 2. cast to FP32 and multiply by the scale;
/// 3. add an FP32 offset;
/// 4. round to the nearest level and dequantise that;
/// 5. add the bias and the residual, and apply the activation;
/// 6. quantise.
///
/// The scale and the weights' zero point have one element, or one a column. The other zero point has one.
#[derive(Clone, Debug, Default)]
pub struct QuantizedProduct {
    /// A `ConvInteger`, for its attributes.
    pub convolution: Option<Op>,
    /// Until the layout is chosen, a convolution's operand and result have their channels first, and it has no step 5.
    pub channels_first: bool,
    pub rounding: Option<Quantization>,
    /// How to read the residual, if it is bytes.
    pub residual: Option<Quantization>,
    pub activation: Option<Formula>,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ending {
    /// The INT32 sums, before step 1.
    Sums,
    #[default]
    Floats,
    Bytes(Quantization),
}

impl QuantizedProduct {
    pub const SCALE: usize = 4;
    pub const ZERO_POINTS: [usize; 2] = [5, 6];
    pub const OFFSET: usize = 7;

    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        let is_one = op.is_fused("QuantizedLinear") || op.is_fused("QuantizedConv");
        is_one.then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    /// The attributes that do not start with `$` are the convolution's.
    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let convolution = attributes.op().is_fused("QuantizedConv").then(|| {
            attributes.delegate();
            let mut inner = Op { attributes: attributes.op().attributes.clone(), ..Op::new("ConvInteger") };
            inner.attributes.retain(|name, _| !name.starts_with('$'));
            inner
        });
        let ending = match (attributes.flag("$sums", false)?, Quantization::read(attributes, "$result")?) {
            (true, _) => Ending::Sums,
            (false, result) => result.map_or(Ending::Floats, Ending::Bytes),
        };
        Ok(Self {
            convolution,
            channels_first: attributes.flag("$channels_first", false)?,
            rounding: Quantization::read(attributes, "$rounding")?,
            residual: Quantization::read(attributes, "$residual")?,
            activation: attributes.formula(ACTIVATION)?,
            ending,
        })
    }

    pub fn op(&self) -> Op {
        let mut op = match &self.convolution {
            Some(inner) => Op { attributes: inner.attributes.clone(), ..Op::fused("QuantizedConv") },
            None => Op::fused("QuantizedLinear"),
        };
        self.activation.iter().for_each(|formula| op.set(ACTIVATION, formula.clone()));
        self.rounding.inspect(|it| it.write(&mut op, "$rounding"));
        self.residual.inspect(|it| it.write(&mut op, "$residual"));
        match self.ending {
            Ending::Sums => op.set("$sums", true),
            Ending::Floats => {}
            Ending::Bytes(result) => result.write(&mut op, "$result"),
        }
        if self.channels_first { op.with("$channels_first", true) } else { op }
    }

    /// Whether it is a linear layer that only ever holds floats after its sums, as dynamic quantisation makes.
    pub fn is_float_linear(&self) -> bool {
        let rounds = self.rounding.is_some() || self.residual.is_some();
        self.convolution.is_none() && !rounds && self.ending == Ending::Floats
    }

    /// With the channels last.
    fn convolved_shape(&self, inner: &Op, operands: &Facts<'_>) -> Inferred<Shape> {
        let (given, rank) = (operands.shape(0)?, operands.rank(0).max(3));
        let image = if self.channels_first { given.to_vec() } else { permuted(given, &ChannelsLast::leaving(rank))? };
        let factors = [Some(Operand::shaped(operands.get(0)?.dtype, &image)), operands.optional(1)];
        let shapes = build(inner, 2, 1)?.shapes(&Facts::new(&factors))?.ok_or(Stop::Unknown)?;
        Ok(permuted(&shapes[0], &ChannelsLast::entering(rank))?)
    }

    /// With the channels last.
    fn sums(&self, operands: &Inputs<'_>) -> Result<Tensor> {
        let [x, weights, x_zero, weights_zero] =
            [0, 1, Self::ZERO_POINTS[0], Self::ZERO_POINTS[1]].map(|index| operands.optional(index));
        let x_zero = x_zero.map(|zero| View { shape: &[], ..zero });
        let Some(inner) = &self.convolution else {
            return evaluate_within(&Op::new("MatMulInteger"), &[x, weights, x_zero, weights_zero], operands.blocks);
        };
        let (x, rank) = (operands.get(0)?, operands.get(0)?.rank());
        let image = if self.channels_first { x.to_tensor() } else { transposed(x, &ChannelsLast::leaving(rank))? };
        let sums = evaluate_within(inner, &[Some(image.view()), weights, x_zero, weights_zero], operands.blocks)?;
        transposed(sums.view(), &ChannelsLast::entering(rank))
    }

    fn finished(&self, sums: Tensor, operands: &Inputs<'_>) -> Result<Tensor> {
        let offset = |dtype| [operands.optional(Self::OFFSET).filter(|it| it.dtype == dtype)];
        let sums = cast(finish(sums, &offset(DType::I32), None)?.view(), DType::F32)?;
        let scaled = apply(Op::new("Mul"), [sums.view(), operands.get(Self::SCALE)?])?;
        let mut values = finish(scaled, &offset(DType::F32), None)?;
        if let Some(rounding) = self.rounding {
            values = rounding.dequantize(rounding.unscaled().quantize(values.view())?.view())?;
        }
        let widened = self.residual.map(|bytes| bytes.dequantize(operands.get(RESIDUAL)?)).transpose()?;
        let residual = widened.as_ref().map(Tensor::view).or(operands.optional(RESIDUAL));
        let values = finish(values, &[operands.optional(BIAS), residual], self.activation.as_ref())?;
        if let Ending::Bytes(result) = self.ending { result.quantize(values.view()) } else { Ok(values) }
    }
}

impl Operator for QuantizedProduct {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        for (factor, zero_point) in Self::ZERO_POINTS.into_iter().enumerate() {
            operands.optional_exactly(zero_point, byte_type(operands, factor)?)?;
        }
        operands.optional_exactly(BIAS, DType::F32)?;
        operands.optional_exactly(RESIDUAL, self.residual.map_or(DType::F32, |it| it.dtype))?;
        if operands.optional(Self::OFFSET) != Some(DType::I32) {
            operands.optional_exactly(Self::OFFSET, DType::F32)?;
        }
        Ok(vec![match self.ending {
            Ending::Sums => DType::I32,
            Ending::Floats => operands.exactly(Self::SCALE, DType::F32)?,
            Ending::Bytes(result) => operands.exactly(Self::SCALE, DType::F32).and(Ok(result.dtype))?,
        }])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = match &self.convolution {
            Some(inner) => self.convolved_shape(inner, operands)?,
            None => Linear::default().shapes(operands)?.remove(0),
        };
        let columns = &shape[shape.len() - 1..];
        for operand in [Self::SCALE, Self::OFFSET, BIAS].into_iter().filter_map(|index| operands.optional(index)) {
            check_stretches(operand.shape, columns)?;
        }
        if let Some(zero_point) = operands.optional(Self::ZERO_POINTS[1]) {
            let row = [Dim::ONE, columns[0].clone()];
            check_stretches(zero_point.shape, if self.convolution.is_some() { columns } else { &row })?;
        }
        let single = !operands.has(Self::ZERO_POINTS[0]) || operands.check_single(Self::ZERO_POINTS[0]).is_ok();
        ensure!(single, "the left factor must have one zero point");
        check_residual(operands, &shape)?;
        match (self.channels_first, &self.convolution) {
            (false, _) => Ok(vec![shape]),
            (true, Some(_)) => Ok(vec![permuted(&shape, &ChannelsLast::leaving(shape.len()))?]),
            (true, None) => bail!("only a convolution can have its channels first"),
        }
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let sums = self.sums(operands)?;
        let last = if self.ending == Ending::Sums { sums } else { self.finished(sums, operands)? };
        let leaving = || transposed(last.view(), &ChannelsLast::leaving(last.shape().len()));
        results[0].set(if self.channels_first { leaving()? } else { last })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        match self.convolution {
            Some(_) => batch_rows(operands, &[0, RESIDUAL]),
            None => Linear::default().row_axes(operands),
        }
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        match self.convolution {
            Some(_) => operations::convolution(result, operations::shape(operands, 1)),
            None => operations::product(operands, result),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{case, check, floats};

    #[test]
    fn each_step_follows_the_one_before() {
        let quantization = |scale, zero_point, dtype| Quantization { scale, zero_point, dtype };
        let step = QuantizedProduct {
            convolution: Some(Op::new("ConvInteger").with("pads", vec![1i64, 0])),
            rounding: Some(quantization(2.0, 250, DType::U8)),
            residual: Some(quantization(10.0, -1, DType::I8)),
            activation: Some(Formula::unary(Op::new("Neg"))),
            ending: Ending::Bytes(quantization(0.5, 100, DType::I8)),
            channels_first: false,
        };
        let factors = [Tensor::from_vec(vec![1, 2, 1], vec![12u8, 50]), Tensor::from_vec(vec![1, 1, 1], vec![3i8])];
        let addends = [floats(&[1], &[0.5]), Tensor::from_vec(vec![1, 3, 1], vec![0i8, 1, 2])];
        let parameters = [Tensor::scalar(0.5f32), Tensor::scalar(10u8), Tensor::scalar(1i8), Tensor::vector(vec![1])];
        let sums = QuantizedProduct { ending: Ending::Sums, convolution: step.convolution.clone(), ..<_>::default() };
        check([
            // The sums are 0, 4 and 80, and their levels 0, 2 and, at most, 5.
            case(step.op(), [&factors[..], &addends, &parameters].concat())
                .gives([Tensor::from_vec(vec![1, 3, 1], vec![79i8, 51, 19])]),
            case(sums.op(), factors.clone()).gives([Tensor::from_vec(vec![1, 3, 1], vec![0, 36, 150])]),
            case(step.op(), factors).fails("input 4"),
        ]);
    }
}
