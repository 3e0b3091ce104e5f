//! Turns the forms in which quantised layers are written into products of bytes.
//!
//! A static form is drawn only for the CPU. A GPU's tensor cores are faster on its floats than `dp4a` is on its bytes.

use millrace_ir::{ConstId, DType, Graph, Node, Op, Tensor, ValueId};
use millrace_ops::axis_index;
use millrace_ops::fused::{Ending, Linear, Quantization, QuantizedProduct};

use super::Context;
use super::requantizing::{dequantized, is_supported, on_bytes, quantized_result};
use crate::editor::{Editor, Replacement, either_way};

/// Floats do not wrap, so a product of dequantised bytes must have sums that fit in 32 bits.
const MOST_DEPTH: usize = (1 << 31) / (255 * 255);

pub fn recognise(graph: &mut Graph, context: &mut Context<'_, '_>) {
    let is_for_cpu = context.is_for_cpu();
    Editor::rewrite(graph, context, |editor, node| {
        let product = match node.op.standard_name() {
            "Mul" => scaled_sums(editor, node),
            _ if !is_for_cpu => None,
            "QuantizeLinear" => return on_bytes(editor, node).or_else(|| quantized_result(editor, node)),
            "QLinearConv" | "QLinearMatMul" => linear_quantized(editor, node),
            "ConvInteger" => {
                let step = QuantizedProduct { ending: Ending::Sums, ..step_for(node) };
                let zero_points = [node.input(2), node.input(3)];
                Some(product(&step, [node.input(0)?, node.input(1)?], zero_points, node.outputs[0]))
            }
            _ => of_dequantized(editor, node),
        };
        product.filter(|product| is_supported(editor, product))
    });
}

/// With a convolution's attributes, if the node is one.
fn step_for(node: &Node) -> QuantizedProduct {
    let convolves = node.op.name.contains("Conv");
    let convolution = convolves.then(|| Op { attributes: node.op.attributes.clone(), ..Op::new("ConvInteger") });
    QuantizedProduct { convolution, channels_first: convolves, ..QuantizedProduct::default() }
}

fn product(step: &QuantizedProduct, factors: [ValueId; 2], zeros: [Option<ValueId>; 2], main: ValueId) -> Replacement {
    let given = QuantizedProduct::ZERO_POINTS.into_iter().zip(zeros).filter_map(|(at, zero)| Some((at, zero?)));
    given.fold(Replacement::new(step.op(), factors, main), |product, (at, zero)| product.with_input(at, zero))
}

/// Sums that are cast to FP32 and scaled, as dynamic quantisation and `QGemm` write a layer.
fn scaled_sums(editor: &Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    either_way(node).filter(|_| editor.is_fp32(node.outputs[0])).find_map(|(sums, scale)| {
        let cast = editor.sole_maker(sums).filter(|cast| cast.op.is("Cast"))?;
        let last = editor.sole_maker(cast.input(0)?)?;
        let fits =
            |id, columns| editor.fact(id).sizes().is_some_and(|it| it.is_empty() || it == [1] || it == [columns]);
        if let Some(step) = QuantizedProduct::of(&last.op).filter(|step| step.ending == Ending::Sums) {
            let op = QuantizedProduct { ending: Ending::Floats, ..step }.op();
            return fits(scale, 1)
                .then(|| Replacement { op, ..Replacement::of(last) }.with_input(QuantizedProduct::SCALE, scale));
        }
        let offset = last.input(1).filter(|_| last.op.is("Add"));
        let sums = if offset.is_some() { editor.sole_maker(last.input(0)?)? } else { last };
        let (x, weights) = sums.input(0).zip(sums.input(1)).filter(|_| sums.op.is("MatMulInteger"))?;
        let [_, columns] = editor.fact(weights).sizes()?[..] else { return None };
        let fused = product(&step_for(sums), [x, weights], [sums.input(2), sums.input(3)], sums.outputs[0]);
        let fused = fused.with_input(QuantizedProduct::SCALE, scale);
        (fits(scale, columns) && offset.is_none_or(|it| fits(it, columns)) && editor.fact(x).rank() > Some(1))
            .then(|| offset.into_iter().fold(fused, |fused, it| fused.with_input(QuantizedProduct::OFFSET, it)))
    })
}

/// A constant with one number, or with one for each column on its last axis, as a scalar or a vector.
fn by_column(editor: &mut Editor<'_, '_>, constant: ConstId, columns: usize) -> Option<ConstId> {
    let shape = &editor.constants.get(constant).shape;
    let count = shape.iter().product::<usize>();
    let flat = if count == 1 {
        vec![]
    } else {
        shape.last().filter(|&&it| it == count && it == columns).map(|&it| vec![it])?
    };
    editor.constants.reshape(constant, &flat)
}

/// `QLinearConv` or `QLinearMatMul`, whose parameters are constants.
fn linear_quantized(editor: &mut Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let (x, weights, step) = (node.input(0)?, node.input(3)?, step_for(node));
    let columns = *editor.fact(weights).sizes()?.get(usize::from(step.convolution.is_none()))?;
    let zero_point = editor.scalar(node.input(7)?)? as i32;
    let result = Quantization { scale: 1.0, zero_point, dtype: editor.fact(node.outputs[0]).dtype };
    let mut parameter = |index, columns| by_column(editor, editor.constant(node.input(index)?)?, columns);
    let (x_scale, weights_scale, result_scale) = (parameter(1, 1)?, parameter(4, columns)?, parameter(6, 1)?);
    let zero_points = [parameter(2, 1)?, parameter(5, columns)?].map(|it| Some(editor.constant_value(it)));
    let scale = editor.constants.apply(Op::new("Mul"), &[x_scale, weights_scale])?;
    let scale = editor.constants.apply(Op::new("Div"), &[scale, result_scale])?;
    let scale =
        Some(editor.constant_value(scale)).filter(|&it| editor.is_fp32(it) && editor.fact(x).rank() > Some(1))?;
    let step = QuantizedProduct { ending: Ending::Bytes(result), ..step };
    let fused = product(&step, [x, weights], zero_points, node.outputs[0]).with_input(QuantizedProduct::SCALE, scale);
    Some(node.input(8).into_iter().fold(fused, |fused, bias| fused.with_input(QuantizedProduct::OFFSET, bias)))
}

/// A convolution or a linear layer whose factors are both dequantised bytes, as in a QDQ graph.
fn of_dequantized(editor: &mut Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let linear = Linear::of(&node.op).filter(|it| it.activation.is_none() && node.inputs.len() == 2);
    let (floats, x) = (node.input(1).filter(|_| node.op.is("Conv") || linear.is_some())?, node.input(0)?);
    let ((x, x_quantization), x_zero) = (dequantized(editor, x)?, editor.maker(x)?.input(2));
    let (op, [weights, scale, zero_point]) = editor.constants.dequantized_from(editor.constant(floats)?)?;
    let (mut weights, sizes) = (weights?, editor.fact(floats).sizes()?);
    let transposed = linear.as_ref().map(|linear| linear.transposed);
    let axis = usize::from(transposed == Some(false));
    let columns = *sizes.get(axis)?;

    let is_by_column = axis_index(op.int("axis").unwrap_or(1), sizes.len()) == Ok(axis) && !op.flag("block_size");
    let usable = matches!(editor.constants.get(weights).dtype, DType::U8 | DType::I8)
        && editor.constants.get(scale?).dtype == DType::F32
        && sizes.iter().product::<usize>() <= columns.saturating_mul(MOST_DEPTH)
        && editor.fact(x).rank() > Some(1);
    let count = usable.then_some(if is_by_column { columns } else { 1 })?;
    let scales = [editor.constants.inline(Tensor::scalar(x_quantization.scale)), by_column(editor, scale?, count)?];
    let scale = editor.constants.apply(Op::new("Mul"), &scales)?;
    let zero_point = zero_point.map_or(Some(None), |it| by_column(editor, it, count).map(Some))?;
    if transposed == Some(true) {
        weights = editor.constants.apply(Op::new("Transpose"), &[weights])?;
    }
    let (weights, zero_point) = (editor.constant_value(weights), zero_point.map(|it| editor.constant_value(it)));
    let fused = product(&step_for(node), [x, weights], [x_zero, zero_point], node.outputs[0]);
    let fused = fused.with_input(QuantizedProduct::SCALE, editor.constant_value(scale));
    Some(node.input(2).into_iter().fold(fused, |fused, bias| fused.with_input(QuantizedProduct::OFFSET, bias)))
}
