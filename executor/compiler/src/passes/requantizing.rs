//! Moves `QuantizeLinear` and `DequantizeLinear` into the steps beside them, so that bytes pass between layers.
//!
//! Every rounding that the program wrote is kept.

use std::collections::HashSet;

use millrace_ir::{DType, Formula, Graph, Node, Op, Tensor, ValueId};
use millrace_ops::fused::{BIAS, Ending, Pointwise, Quantization, QuantizedProduct, RESIDUAL, RoundTrip};

use super::Context;
use crate::editor::{Editor, Replacement, bare_copy};

/// Within this range scales can be multiplied and divided in any order, and neither overflow nor vanish.
const SCALES: std::ops::Range<f32> = 1e-12..1e12;

/// The parameters of a conversion between FP32 and bytes, if they are single constants.
fn quantization(editor: &Editor<'_, '_>, node: &Node) -> Option<Quantization> {
    let (floats, bytes) = match node.op.standard_name() {
        "QuantizeLinear" if !node.op.attributes.contains_key("precision") => (node.input(0)?, node.outputs[0]),
        "DequantizeLinear" => (node.outputs[0], node.input(0)?),
        _ => return None,
    };
    let (scale, dtype) =
        (editor.scalar(node.input(1).filter(|&it| editor.is_fp32(it))?)? as f32, editor.fact(bytes).dtype);
    let zero_point = node.input(2).map_or(Some(0.0), |it| editor.scalar(it))? as i32;
    let usable = editor.is_fp32(floats) && matches!(dtype, DType::U8 | DType::I8) && SCALES.contains(&scale);
    usable.then_some(Quantization { scale, zero_point, dtype })
}

/// The bytes that a value is dequantised from.
pub fn dequantized(editor: &Editor<'_, '_>, value: ValueId) -> Option<(ValueId, Quantization)> {
    let node = editor.made_by(value, "DequantizeLinear")?;
    node.input(0).zip(quantization(editor, node))
}

/// Whether the target has a kernel for a product, once its channels are last.
pub fn is_supported(editor: &Editor<'_, '_>, product: &Replacement) -> bool {
    QuantizedProduct::of(&product.op).is_some_and(|step| {
        let op = QuantizedProduct { channels_first: false, ..step }.op();
        editor.supported(&Replacement { op, inputs: product.inputs.clone(), main: product.main })
    })
}

/// A `QuantizeLinear` of bytes that were only dequantised alike, and then moved about or chosen among.
pub fn on_bytes(editor: &Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let (floats, own) = (node.input(0)?, quantization(editor, node)?);
    let bytes_of = |value| dequantized(editor, value).filter(|(_, theirs)| *theirs == own).map(|(bytes, _)| bytes);
    if let Some(bytes) = bytes_of(floats) {
        return Some(Replacement::new(Op::new("Identity"), [bytes], node.outputs[0]));
    }
    let mover = editor.sole_maker(floats)?;
    let moved = match mover.op.standard_name() {
        "Concat" => mover.inputs.len(),
        "Flatten" | "MaxPool" | "Reshape" | "Slice" | "Squeeze" | "Transpose" | "Unsqueeze" => 1,
        _ => return None,
    };
    (0..moved).try_fold(Replacement::of(mover), |moving, at| Some(moving.with_input(at, bytes_of(mover.input(at)?)?)))
}

/// Whether nothing follows a product's scale and offset but its ending.
fn is_bare(product: &Node, step: &QuantizedProduct) -> bool {
    product.input(BIAS).or(product.input(RESIDUAL)).is_none() && step.rounding.is_none() && step.activation.is_none()
}

/// A `QuantizeLinear` of a product.
pub fn quantized_result(editor: &mut Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let result = quantization(editor, node).filter(|_| node.op.is("QuantizeLinear"))?;
    let product = bare_copy(editor.sole_maker(node.input(0)?)?);
    let step = QuantizedProduct::of(&product.op).filter(|step| step.ending == Ending::Floats)?;
    let divided = is_bare(&product, &step).then(|| divided(editor, &product, result.scale)).flatten();
    let ending = Ending::Bytes(if divided.is_some() { result.unscaled() } else { result });
    let op = QuantizedProduct { ending, ..step }.op();
    Some(Replacement { op, ..divided.unwrap_or_else(|| Replacement::of(&product)) })
        .filter(|it| is_supported(editor, it))
}

/// A product with its scale, and an offset that follows that, divided by a number.
fn divided(editor: &mut Editor<'_, '_>, product: &Node, divisor: f32) -> Option<Replacement> {
    let (mut fused, divisor) = (Replacement::of(product), editor.constants.inline(Tensor::scalar(divisor)));
    for position in [QuantizedProduct::SCALE, QuantizedProduct::OFFSET] {
        if let Some(operand) = product.input(position).filter(|&it| editor.is_fp32(it)) {
            let quotient = editor.constants.apply(Op::new("Div"), &[editor.constant(operand)?, divisor])?;
            fused = fused.with_input(position, editor.constant_value(quotient));
        }
    }
    Some(fused)
}

/// Bytes that are made only to be dequantised become floats that are rounded, which later passes can fuse.
pub fn round_in_place(graph: &mut Graph, context: &mut Context<'_, '_>) {
    if !context.is_for_cpu() || !graph.nodes.iter().any(|node| node.op.is("DequantizeLinear")) {
        return;
    }
    // Of two products that are added, the second is the first's residual, and is read faster as bytes.
    let mut residuals = HashSet::new();
    Editor::rewrite(graph, context, |editor, node| {
        let first = editor.sole_maker(node.input(0).filter(|_| node.op.is("Add"))?)?;
        residuals.extend(rounding_product(editor, first).and(node.input(1)));
        None
    });
    Editor::rewrite(graph, context, |editor, node| {
        let rounding = rounding_product(editor, node).filter(|_| !residuals.contains(&node.outputs[0]));
        rounding.or_else(|| round_trip(editor, node))
    });
}

fn rounding_product(editor: &Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let rounding = quantization(editor, node).filter(|_| node.op.is("DequantizeLinear"))?;
    let product = editor.sole_maker(node.input(0)?)?;
    let step = QuantizedProduct::of(&product.op).filter(|step| is_bare(product, step))?;
    let fits = step.ending == Ending::Bytes(rounding.unscaled());
    let op = QuantizedProduct { rounding: Some(rounding), ending: Ending::Floats, ..step }.op();
    Some(Replacement { op, ..Replacement::of(product) }).filter(|it| fits && is_supported(editor, it))
}

fn round_trip(editor: &Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let back = quantization(editor, node).filter(|_| node.op.is("DequantizeLinear"))?;
    let maker = editor.sole_maker(node.input(0)?).filter(|maker| maker.op.is("QuantizeLinear"))?;
    let there = quantization(editor, maker).filter(|there| there.unscaled() == back.unscaled())?;
    let op = Pointwise { formula: Formula::unary(RoundTrip { there, scale_back: back.scale }.op()) }.op();
    Some(Replacement::new(op, maker.input(0), maker.outputs[0])).filter(|it| editor.supported(it))
}

/// Gives a product whose epilogue is complete the bytes of its residual, and has it write bytes.
pub fn absorb(graph: &mut Graph, context: &mut Context<'_, '_>) {
    if context.is_for_cpu() && graph.nodes.iter().any(|node| QuantizedProduct::of(&node.op).is_some()) {
        Editor::rewrite(graph, context, |editor, node| {
            byte_residual(editor, node).or_else(|| quantized_result(editor, node))
        });
    }
}

fn byte_residual(editor: &Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let step = QuantizedProduct::of(&node.op)?;
    let (bytes, residual) = dequantized(editor, node.input(RESIDUAL)?)?;
    let op = QuantizedProduct { residual: Some(residual), ..step }.op();
    Some(Replacement { op, ..Replacement::of(node) }.with_input(RESIDUAL, bytes)).filter(|it| editor.supported(it))
}
