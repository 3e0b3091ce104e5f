//! Operators on 8-bit integers. Products are exact; the others dequantise, compute in FP32 and quantise again.

use millrace_ir::{DType, Op, Result, ensure};

use super::products::{channels_first, channels_last};
use crate::composite::{Trace, Wire, composite, forwarded};
use crate::pointwise::Built;
use crate::quantization::byte_type;
use crate::{Attributes, Inferred, Types};

/// `scale` and `zero_point` are positions of operands.
pub(super) fn dequantized(x: Wire<'_>, scale: usize, zero_point: usize) -> Inferred<Wire<'_>> {
    x.trace.apply(Op::new("DequantizeLinear"), [Some(x), Some(x.trace.operand(scale)?), x.trace.optional(zero_point)])
}

/// The operand at this position, whose scale and zero point follow it.
fn real<'t>(trace: &'t Trace<'t>, index: usize) -> Inferred<Wire<'t>> {
    dequantized(trace.operand(index)?, index + 1, index + 2)
}

/// The zero point follows the scale.
fn quantized(x: Wire<'_>, scale: usize, to: DType) -> Inferred<Wire<'_>> {
    let op = Op::new("QuantizeLinear").with("output_dtype", to.onnx_code());
    x.trace.apply(op, [Some(x), Some(x.trace.operand(scale)?), x.trace.optional(scale + 1)])
}

fn bytes(operands: &Types<'_>, index: usize) -> Result<Vec<DType>> {
    Ok(vec![byte_type(operands, index)?])
}

/// The product of two matrices of bytes, times their scales. Each is its data and its zero point.
pub(super) fn product<'t>(
    [a, b]: [(Wire<'t>, Option<Wire<'t>>); 2],
    addend: Option<Wire<'t>>,
    scale: Wire<'t>,
) -> Inferred<Wire<'t>> {
    let sums = scale.trace.apply(Op::new("MatMulInteger"), [Some(a.0), Some(b.0), a.1, b.1])?;
    sums.plus(addend)?.cast(DType::F32)?.with("Mul", scale.cast(DType::F32)?)
}

pub(super) fn dynamic_product(_: &mut Attributes<'_>) -> Built {
    composite(
        |operands| Ok(vec![operands.exactly(0, DType::F32)?]),
        |trace| {
            let [a, scale, zero_point] = trace.apply_for(Op::new("DynamicQuantizeLinear"), [trace.operand(0)?])?;
            let factors = [(a, Some(zero_point)), (trace.operand(1)?, trace.optional(3))];
            Ok(vec![product(factors, None, scale.with("Mul", trace.operand(2)?)?)?.plus(trace.optional(4))?])
        },
    )
}

pub(super) fn product_to_float(_: &mut Attributes<'_>) -> Built {
    composite(
        |operands| Ok(vec![operands.float(2)?]),
        |trace| {
            let factors = [(trace.operand(0)?, trace.optional(4)), (trace.operand(1)?, trace.optional(5))];
            let scale = trace.operand(2)?.cast(DType::F32)?.with("Mul", trace.operand(3)?.cast(DType::F32)?)?;
            let bias = trace.optional(6).map(|bias| bias.cast(DType::F32)).transpose()?;
            Ok(vec![product(factors, None, scale)?.plus(bias)?])
        },
    )
}

pub(super) fn gemm(attributes: &mut Attributes<'_>) -> Built {
    let transposes = [attributes.flag("transA", false)?, attributes.flag("transB", false)?];
    let alpha = attributes.float_or("alpha", 1.0)?;
    let types = |operands: &Types<'_>| operands.optional(7).map_or(Ok(vec![DType::F32]), |_| bytes(operands, 8));
    composite(types, move |trace| {
        let [a, b] = [0, 1].map(|side| -> Inferred<_> {
            let matrix = trace.operand(3 * side)?;
            matrix.axes::<2>("a factor")?;
            Ok((if transposes[side] { matrix.transposed(&[1, 0])? } else { matrix }, trace.optional(3 * side + 2)))
        });
        let scale = trace.operand(1)?.with_number("Mul", alpha)?.with("Mul", trace.operand(4)?)?;
        let y = product([a?, b?], trace.optional(6), scale)?;
        Ok(vec![if trace.operands.has(7) { quantized(y, 7, trace.operand(8)?.dtype())? } else { y }])
    })
}

fn wrap(op: Op, operands: usize, has_channels_last: bool) -> Built {
    composite(
        |types| bytes(types, 0),
        move |trace| {
            let read =
                |index| real(trace, 3 * index).and_then(|x| if has_channels_last { channels_first(x) } else { Ok(x) });
            let y = trace.apply(op.clone(), (0..operands).map(read).collect::<Inferred<Vec<_>>>()?)?;
            let y = if has_channels_last { channels_last(y)? } else { y };
            Ok(vec![quantized(y, 3 * operands, trace.operand(0)?.dtype())?])
        },
    )
}

/// A standard operator with this many operands.
pub(super) fn around(attributes: &mut Attributes<'_>, name: &str, operands: usize) -> Built {
    wrap(forwarded(attributes, name, operands, &[])?, operands, false)
}

pub(super) fn pool(attributes: &mut Attributes<'_>, name: &str) -> Built {
    wrap(forwarded(attributes, name, 1, &["channels_last"])?, 1, attributes.flag("channels_last", false)?)
}

pub(super) fn softmax(attributes: &mut Attributes<'_>) -> Built {
    let op = Op::new("Softmax").with("axis", attributes.int_or("axis", -1)?);
    wrap(if attributes.required("opset", Attributes::int)? < 13 { op.with("$flatten", 1) } else { op }, 1, false)
}

pub(super) fn concat(attributes: &mut Attributes<'_>) -> Built {
    let axis = attributes.required("axis", Attributes::int)?;
    let types = |operands: &Types<'_>| {
        ensure!(operands.count() % 3 == 2, "each tensor must have a scale and a zero point");
        bytes(operands, 1)
    };
    composite(types, move |trace| {
        let parts = (2..trace.operands.count()).step_by(3).map(|index| real(trace, index));
        let joined = trace.concat(parts.collect::<Inferred<Vec<_>>>()?, axis)?;
        Ok(vec![quantized(joined, 0, trace.operand(1)?.dtype())?])
    })
}

/// The standard operator of the same name, which has since gained the types for which this one was made.
fn standard(attributes: &mut Attributes<'_>, result: fn(&Types<'_>) -> Result<DType>) -> Built {
    let op = Op::new(&attributes.op().name).with("axis", attributes.int_or("axis", 1)?);
    composite(
        move |operands| Ok(vec![result(operands)?]),
        move |trace| Ok(vec![trace.apply(op.clone(), [0, 1, 2].map(|index| trace.optional(index)))?]),
    )
}

pub(super) fn quantize(attributes: &mut Attributes<'_>) -> Built {
    standard(attributes, |operands| Ok(operands.optional(2).unwrap_or(DType::U8)))
}

pub(super) fn dequantize(attributes: &mut Attributes<'_>) -> Built {
    standard(attributes, |operands| operands.float(1))
}

#[cfg(test)]
mod tests {
    use millrace_ir::Tensor;

    use crate::microsoft::op;
    use crate::testing::{case, check, floats};

    #[test]
    fn scales_and_zero_points_go_with_their_operands() {
        let bytes = |shape: &[usize], elements: &[u8]| Tensor::from_vec(shape.to_vec(), elements.to_vec());
        let (scale, zero) = (Tensor::scalar::<f32>, Tensor::scalar::<u8>);
        let (row, column) = (|| bytes(&[1, 2], &[3, 5]), || bytes(&[2, 1], &[4, 2]));
        let gemm =
            [row(), scale(0.5), zero(1), column(), scale(2.0), zero(2), Tensor::scalar(6i32), scale(0.25), zero(3)];
        check([
            case(op("QLinearAdd"), [row(), scale(2.0), zero(1), row(), scale(1.0), zero(0), scale(0.5), zero(10)])
                .gives([bytes(&[1, 2], &[24, 36])]),
            case(op("QGemm").with("alpha", 2), gemm.clone()).gives([bytes(&[1, 1], &[83])]),
            case(op("QGemm"), gemm[..7].to_vec()).gives([floats(&[1, 1], &[10.0])]),
            case(op("MatMulIntegerToFloat"), [row(), column(), scale(0.5), scale(3.0), zero(1), zero(2), scale(1.0)])
                .gives([floats(&[1, 1], &[7.0])]),
            case(op("QuantizeLinear"), [floats(&[1], &[3.0]), scale(0.5), zero(1)]).gives([bytes(&[1], &[7])]),
            case(op("DequantizeLinear"), [row(), scale(0.5), zero(1)]).gives([floats(&[1, 2], &[1.0, 2.0])]),
        ]);
    }
}
