//! Recognises scaled dot-product attention, and moves the scales and transposes around it into the step.

use millrace_ir::{Graph, Node, Op, ValueId};
use millrace_ops::axis_index;
use millrace_ops::fused::Attention;

use super::Context;
use super::transposes::as_transpose;
use crate::editor::{Editor, Replacement, either_way};

pub fn recognise(graph: &mut Graph, context: &mut Context<'_, '_>) {
    Editor::rewrite(graph, context, |editor, node| {
        let rules = [attention, moved_operands, transposed_result];
        rules.into_iter().find_map(|rule| rule(editor, node).filter(|found| editor.supported(found)))
    });
}

fn attention(editor: &Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let (weights, v) =
        node.input(0).zip(node.input(1)).filter(|_| node.op.is("MatMul") && editor.is_fusable(node.outputs[0]))?;
    let guarded = without_nan_guard(editor, weights);
    let softmax = guarded.map_or_else(|| editor.sole_maker(weights), |weights| editor.maker(weights))?;
    let over_keys = axis_index(softmax.op.int("axis").unwrap_or(-1), 4) == Ok(3) && !softmax.op.flag("$flatten");
    let logits = softmax.input(0).filter(|_| softmax.op.is("Softmax") && over_keys)?;

    let masked = editor.sole_maker(logits).filter(|sum| sum.op.is("Add")).into_iter().flat_map(either_way);
    let mut readings = masked.map(|(scores, mask)| (scores, Some(mask))).chain([(logits, None)]);
    let (product, scale, mask) = readings.find_map(|(scores, mask)| {
        let (scores, scale) = unscaled(editor, scores);
        Some((editor.sole_maker(scores).filter(|product| product.op.is("MatMul"))?, scale, mask))
    })?;
    let (q, k) = product.input(0).zip(product.input(1))?;
    let ([_, _, queries, _], [_, _, _, keys], [_, _, values, _]) =
        (editor.shape(q)?, editor.shape(k)?, editor.shape(v)?)
    else {
        return None;
    };
    if let Some(mask) = mask {
        // A mask that stretched the scores would change the result's shape, which the fused operator does not do.
        let shape = editor.shape(mask).filter(|shape| shape.len() <= 4)?;
        let stays = |back: usize, size| {
            shape.len().checked_sub(back).is_none_or(|axis| shape[axis].is(1) || shape[axis].same(size))
        };
        if !stays(2, queries) || !(stays(1, keys) || keys.same(values)) {
            return None;
        }
    }

    let mut step = Attention { nan_to_zero: guarded.is_some(), ..Attention::default() };
    step.perms[1].swap(2, 3);
    let (op, operands) = absorb(editor, step, scale, [q, k, v])?;
    Some(Replacement::new(op, operands.into_iter().chain(mask), product.outputs[0]))
}

/// A step that an operator drew reads its operands as they were handed to it.
fn moved_operands(editor: &Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let (step, given) = (Attention::of(&node.op)?, [node.input(0)?, node.input(1)?, node.input(2)?]);
    let (op, operands) = absorb(editor, step, step.scale.into(), given).filter(|(_, found)| *found != given)?;
    let mut fused = Replacement { op, ..Replacement::of(node) };
    fused.inputs[..3].copy_from_slice(&operands.map(Some));
    Some(fused)
}

/// The step with this scale, reading Q, K and V from before their transposes and scales.
fn absorb(editor: &Editor<'_, '_>, step: Attention, scale: f64, qkv: [ValueId; 3]) -> Option<(Op, [ValueId; 3])> {
    let [q, k, v] = [0, 1, 2].map(|index| peel(editor, qkv[index], step.perms[index], index < 2));
    let step = Attention { perms: [q.perm, k.perm, v.perm], scale: (scale * q.scale * k.scale) as f32, ..step };
    step.scale.is_normal().then(|| (step.op(), [q.base, k.base, v.base]))
}

/// The `p` of `Where(IsNaN(p), 0, p)`, with which exporters zero the rows that are fully masked.
fn without_nan_guard(editor: &Editor<'_, '_>, value: ValueId) -> Option<ValueId> {
    let choice = editor.sole_maker(value).filter(|choice| choice.op.is("Where"))?;
    let test = editor.sole_maker(choice.input(0)?).filter(|test| test.op.is("IsNaN"))?;
    let weights = choice.input(2).filter(|&weights| test.input(0) == Some(weights) && editor.uses(weights) == 2)?;
    (editor.scalar(choice.input(1)?) == Some(0.0) && editor.fact(value).same_shape(editor.fact(weights)))
        .then_some(weights)
}

/// A value as another times a number.
fn unscaled(editor: &Editor<'_, '_>, mut value: ValueId) -> (ValueId, f64) {
    let mut scale = 1.0;
    let step = |value| {
        let node = editor.sole_maker(value)?;
        let (operand, factor) = match node.op.standard_name() {
            "Mul" => either_way(node).find_map(|(operand, factor)| Some((operand, editor.scalar(factor)?)))?,
            "Div" => (node.input(0)?, 1.0 / editor.scalar(node.input(1)?)?),
            _ => return None,
        };
        editor.fact(operand).same_shape(editor.fact(value)).then_some((operand, factor))
    };
    while let Some((operand, factor)) = step(value) {
        (value, scale) = (operand, scale * factor);
    }
    (value, scale)
}

struct Peeled {
    base: ValueId,
    perm: [usize; 4],
    scale: f64,
}

/// `value` transposed by `perm`, as a transpose of the furthest value back that it comes from.
fn peel(editor: &Editor<'_, '_>, value: ValueId, perm: [usize; 4], scalable: bool) -> Peeled {
    let mut peeled = Peeled { base: value, perm, scale: 1.0 };
    loop {
        let (base, scale) = if scalable { unscaled(editor, peeled.base) } else { (peeled.base, 1.0) };
        peeled = Peeled { base, scale: peeled.scale * scale, ..peeled };
        let Some((base, first)) = as_transpose(editor, base) else { return peeled };
        peeled = Peeled { base, perm: peeled.perm.map(|axis| first[axis] as usize), ..peeled };
    }
}

fn transposed_result(editor: &Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let (result, second) = as_transpose(editor, node.outputs[0])?;
    let maker = editor.sole_maker(result)?;
    let step = Attention::of(&maker.op)?;
    let out_perm = Attention::UNMOVED.map(|axis| step.out_perm[second[axis] as usize]);
    Some(Replacement { op: Attention { out_perm, ..step }.op(), ..Replacement::of(maker) })
}
