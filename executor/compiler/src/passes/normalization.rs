//! Recognises layer and RMS normalisation that are written out in means and square roots, and drops the casts with
//! which a 16-bit program does these and its softmax in FP32.

use std::collections::HashSet;

use millrace_ir::{DType, Graph, Node, Op, Tensor, ValueId, known_sizes};
use millrace_ops::axis_indices;
use millrace_ops::fused::cast;

use super::Context;
use crate::editor::{Editor, Replacement, either_way};
use crate::halves::is_half;

pub fn recognise(graph: &mut Graph, context: &mut Context<'_, '_>) {
    // Results of the normalisations found so far, whose scale is still all ones.
    let mut unscaled = HashSet::new();
    Editor::rewrite(graph, context, |editor, node| {
        if let Some(found) = normalisation(editor, node) {
            unscaled.insert(node.outputs[0]);
            return Some(found);
        }
        if let Some(found) = without_casts(editor, node, &unscaled) {
            unscaled.extend((!found.op.is("Softmax")).then_some(node.outputs[0]));
            return Some(found);
        }
        either_way(node).find_map(|(normalised, factor)| affine(editor, node, normalised, factor, &unscaled))
    });
}

/// `x / sqrt(mean(x²) + ε)`, where `x` may be a difference from its own mean.
fn normalisation(editor: &mut Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let (x, variance) = match node.op.standard_name() {
        "Div" => (node.input(0)?, sole(editor, node.input(1)?, "Sqrt")?.input(0)?),
        "Mul" => either_way(node).find_map(|(x, factor)| Some((x, under_inverse_root(editor, factor)?)))?,
        _ => return None,
    };
    let (mean_square, epsilon) =
        either_way(sole(editor, variance, "Add")?).find_map(|(a, b)| Some((a, editor.scalar(b)?)))?;
    let (square, axes) = trailing_mean(editor, mean_square)?;
    let squaring = editor.sole_maker(square).filter(|squaring| squaring.input(0) == Some(x))?;
    let squares = match squaring.op.standard_name() {
        "Pow" => editor.scalar(squaring.input(1)?) == Some(2.0),
        name => name == "Mul" && squaring.input(1) == Some(x),
    };
    if !(squares
        && editor.is_fusable(x)
        && editor.fact(x).same_shape(editor.fact(node.outputs[0]))
        && editor.fact(x).same_shape(editor.fact(square)))
    {
        return None;
    }
    let uncentred = editor.made_by(x, "Sub").and_then(|difference| {
        let inner_uses = 1 + squaring.operands().filter(|&operand| operand == x).count();
        let centred = trailing_mean(editor, difference.input(1)?)? == (difference.input(0)?, axes);
        difference.input(0).filter(|_| centred && editor.uses(x) == inner_uses)
    });
    let shape = editor.shape(x)?;
    let sizes = known_sizes(&shape[shape.len() - axes..])?;
    let sizes = editor.constants.inline(Tensor::vector(sizes.into_iter().map(|size| size as i64).collect()));
    let one = cast(Tensor::vector(vec![1f32]).view(), editor.fact(x).dtype).ok()?;
    let ones = editor.constants.apply(Op::new("ConstantOfShape").with("value", one), &[sizes])?;
    let op = Op::new(if uncentred.is_some() { "LayerNormalization" } else { "RMSNormalization" });
    let op = op.with("axis", -(axes as i64)).with("epsilon", epsilon as f32);
    Some(Replacement::new(op, [uncentred.unwrap_or(x), editor.constant_value(ones)], node.outputs[0]))
        .filter(|found| editor.is_worthwhile(found))
}

/// A 16-bit kernel computes in FP32 and rounds once, which is what the casts around a softmax or a bare norm ask for.
fn without_casts(editor: &mut Editor<'_, '_>, node: &Node, unscaled: &HashSet<ValueId>) -> Option<Replacement> {
    let (wide, half) = (node.input(0).filter(|_| node.op.is("Cast"))?, editor.fact(node.outputs[0]).dtype);
    let inner = editor.sole_maker(wide).filter(|inner| inner.op.is("Softmax") || unscaled.contains(&wide))?;
    let x = editor.made_by(inner.input(0)?, "Cast")?.input(0)?;
    if !(is_half(half) && editor.fact(x).dtype == half && editor.fact(wide).dtype == DType::F32) {
        return None;
    }
    let mut replacement = Replacement::of(inner).with_input(0, x);
    if let Some(ones) = inner.input(1) {
        let ones = editor.constants.in_type(editor.constant(ones)?, half)?;
        replacement = replacement.with_input(1, editor.constant_value(ones));
    }
    editor.supported(&replacement).then_some(replacement)
}

fn sole<'e>(editor: &'e Editor<'_, '_>, value: ValueId, name: &str) -> Option<&'e Node> {
    editor.sole_maker(value).filter(|node| node.op.is(name))
}

/// The `v` of a value that is `1 / sqrt(v)`.
fn under_inverse_root(editor: &Editor<'_, '_>, value: ValueId) -> Option<ValueId> {
    let node = editor.sole_maker(value)?;
    let root = match node.op.standard_name() {
        "Pow" => return node.input(0).filter(|_| node.input(1).and_then(|it| editor.scalar(it)) == Some(-0.5)),
        "Reciprocal" => node.input(0)?,
        "Div" if editor.scalar(node.input(0)?) == Some(1.0) => node.input(1)?,
        _ => return None,
    };
    sole(editor, root, "Sqrt")?.input(0)
}

/// The operand of a mean that keeps its axes, and how many of the last axes it is over.
fn trailing_mean(editor: &Editor<'_, '_>, value: ValueId) -> Option<(ValueId, usize)> {
    let node = sole(editor, value, "ReduceMean").filter(|node| node.op.int("keepdims") != Some(0))?;
    let rank = editor.fact(node.input(0)?).rank()?;
    let axes = axis_indices(&editor.ints(node.input(1)?)?, rank).ok()?;
    (axes.iter().min() == Some(&(rank - axes.len()))).then_some((node.input(0)?, axes.len()))
}

/// Moves a product or a sum with a constant into the normalisation before it.
fn affine(
    editor: &mut Editor<'_, '_>,
    node: &Node,
    normalised: ValueId,
    constant: ValueId,
    unscaled: &HashSet<ValueId>,
) -> Option<Replacement> {
    let norm = editor.sole_maker(normalised)?;
    let position = match node.op.standard_name() {
        "Mul" if unscaled.contains(&normalised) => 1,
        "Add" if norm.op.is("LayerNormalization") && norm.input(2).is_none() && editor.is_fusable(normalised) => 2,
        _ => return None,
    };
    let (replacement, sizes) = (Replacement::of(norm), editor.fact(norm.input(1)?).sizes()?);
    let given = editor.fact(constant).sizes()?;
    let extra = given.strip_suffix(&sizes[..])?;
    if extra.iter().any(|&size| size != 1) || !editor.fact(normalised).same_shape(editor.fact(node.outputs[0])) {
        return None;
    }
    let constant = editor.constants.reshape(editor.constant(constant)?, &sizes)?;
    Some(replacement.with_input(position, editor.constant_value(constant))).filter(|found| editor.is_worthwhile(found))
}
