//! Recognises scaled dot-product attention, with the scales and transposes around it.

use millrace_ir::{Graph, Node, Op, Tensor, ValueId};
use millrace_ops::axis_index;
use millrace_ops::fused::Attention;

use super::Context;
use super::transposes::{as_transpose, composed};
use crate::editor::{Editor, Replacement, either_way};

const UNMOVED: [i64; 4] = [0, 1, 2, 3];

pub fn recognise(graph: &mut Graph, context: &mut Context<'_, '_>) {
    Editor::rewrite(graph, context, |editor, node| {
        let guard = node.input(0).filter(|_| node.op.is("MatMul")).and_then(|weights| mask_guard(editor, weights));
        let found = attention(editor, node, guard).or_else(|| transposed_result(editor, node));
        found.filter(|found| editor.supported(found))
    });
}

fn attention(editor: &Editor<'_, '_>, node: &Node, guard: Option<MaskGuard>) -> Option<Replacement> {
    let (weights, v) =
        node.input(0).zip(node.input(1)).filter(|_| node.op.is("MatMul") && editor.is_fusable(node.outputs[0]))?;
    let weights = guard.map_or(weights, |guard| guard.weights);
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
    if guard.is_some_and(|guard| mask != Some(guard.mask)) {
        return None;
    }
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

    let operands =
        [peel(editor, q, UNMOVED, true), peel(editor, k, [0, 1, 3, 2], true), peel(editor, v, UNMOVED, false)];
    let scale = (scale * operands[0].scale * operands[1].scale) as f32;
    let mut op = Op::fused("Attention").with("scale", scale).with("nan_to_zero", guarded.is_some());
    op.set("masked_to_zero", guard.is_some());
    Attention::PERMS.iter().zip(&operands).for_each(|(name, operand)| op.set(name, operand.perm.clone()));
    let inputs = operands.iter().map(|operand| operand.base).chain(mask);
    scale.is_normal().then(|| Replacement::new(op, inputs, product.outputs[0]))
}

/// The `p` of `Where(IsNaN(p), 0, p)`, with which exporters zero the rows that are fully masked.
fn without_nan_guard(editor: &Editor<'_, '_>, value: ValueId) -> Option<ValueId> {
    let choice = editor.sole_maker(value).filter(|choice| choice.op.is("Where"))?;
    let test = editor.sole_maker(choice.input(0)?).filter(|test| test.op.is("IsNaN"))?;
    let weights = choice.input(2).filter(|&weights| test.input(0) == Some(weights) && editor.uses(weights) == 2)?;
    (editor.scalar(choice.input(1)?) == Some(0.0) && editor.fact(value).same_shape(editor.fact(weights)))
        .then_some(weights)
}

/// `Where(IsInf(ReduceMax(mask)), 0, weights)`, with which ONNX's `Attention` zeroes the rows that are fully masked.
#[derive(Clone, Copy)]
struct MaskGuard {
    weights: ValueId,
    mask: ValueId,
}

fn mask_guard(editor: &mut Editor<'_, '_>, value: ValueId) -> Option<MaskGuard> {
    let choice = editor.sole_maker(value).filter(|choice| choice.op.is("Where"))?;
    let (hidden, zero, weights) = (choice.input(0)?, choice.input(1)?, choice.input(2)?);
    let sum = editor.made_by(editor.made_by(weights, "Softmax")?.input(0)?, "Add")?;
    let mask = sum.input(1).filter(|&mask| editor.fact(mask).rank() == Some(4) && editor.scalar(zero) == Some(0.0))?;
    let (reduce, test) = (Op::new("ReduceMax"), Op::new("IsInf").with("detect_positive", false));
    let follows = match editor.constant(mask).zip(editor.constant(hidden)) {
        // Equal recipes are one constant.
        Some((mask, hidden)) => {
            let axes = editor.constants.inline(Tensor::vector(vec![3i64]));
            let most = editor.constants.apply(reduce, &[mask, axes])?;
            editor.constants.apply(test, &[most]) == Some(hidden)
        }
        None => {
            let most = editor.maker(editor.maker(hidden).filter(|node| node.op == test)?.input(0)?)?;
            most.op == reduce && most.input(0) == Some(mask) && editor.ints(most.input(1)?)? == [3]
        }
    };
    follows.then_some(MaskGuard { weights, mask })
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
    perm: Vec<i64>,
    scale: f64,
}

/// `value` transposed by `perm`, as a transpose of the furthest value back that it comes from.
fn peel(editor: &Editor<'_, '_>, value: ValueId, perm: [i64; 4], scalable: bool) -> Peeled {
    let mut peeled = Peeled { base: value, perm: perm.to_vec(), scale: 1.0 };
    loop {
        let (base, scale) = if scalable { unscaled(editor, peeled.base) } else { (peeled.base, 1.0) };
        peeled = Peeled { base, scale: peeled.scale * scale, ..peeled };
        let Some((base, first)) = as_transpose(editor, base) else { return peeled };
        peeled = Peeled { base, perm: composed(&first, &peeled.perm), ..peeled };
    }
}

fn transposed_result(editor: &Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let (result, second) = as_transpose(editor, node.outputs[0])?;
    let mut fused = Replacement::of(editor.sole_maker(result).filter(|maker| maker.op.is_fused("Attention"))?);
    fused.op.set("out_perm", composed(fused.op.ints("out_perm").unwrap_or(&UNMOVED), &second));
    Some(fused)
}
