//! Joins transposes that follow one another.

use millrace_ir::{Graph, Node, Op, Tensor, ValueId};
use millrace_ops::axis_indices;
use millrace_ops::fused::ChannelsLast;

use super::Context;
use crate::editor::{Editor, Replacement};

pub fn join(graph: &mut Graph, context: &mut Context<'_, '_>) {
    Editor::rewrite(graph, context, |editor, node| {
        through_reshapes(editor, node).or_else(|| joined(editor, node)).or_else(|| pixels_as_tokens(editor, node))
    });
    skip_identities(graph);
}

/// The permutation of a `Transpose` whose operand has this rank.
pub fn permutation(node: &Node, rank: Option<usize>) -> Option<Vec<i64>> {
    let rank = rank.filter(|_| node.op.is("Transpose"))?;
    let written = node.op.ints("perm").map_or_else(|| (0..rank as i64).rev().collect(), <[i64]>::to_vec);
    let axes = axis_indices(&written, rank).ok().filter(|axes| axes.len() == rank)?;
    Some(axes.into_iter().map(|axis| axis as i64).collect())
}

/// The one permutation that does `first` and then `second`.
fn composed(first: &[i64], second: &[i64]) -> Vec<i64> {
    second.iter().map(|&axis| first[axis as usize]).collect()
}

/// A value as a transpose of another.
pub fn as_transpose(editor: &Editor<'_, '_>, value: ValueId) -> Option<(ValueId, Vec<i64>)> {
    let node = editor.maker(value)?;
    Some((node.input(0)?, permutation(node, editor.fact(value).rank())?))
}

/// Whether a node is a transpose that moves only axes of size 1, which leaves the elements in their order.
pub fn moves_nothing(graph: &Graph, node: &Node) -> bool {
    let Some(shape) = node.input(0).and_then(|operand| graph.fact(operand).shape.as_ref()) else { return false };
    permutation(node, Some(shape.len()))
        .is_some_and(|perm| perm.into_iter().filter(|&axis| !shape[axis as usize].is(1)).is_sorted())
}

fn transpose(operand: ValueId, perm: Vec<i64>, main: ValueId) -> Replacement {
    match perm.is_sorted() {
        true => Replacement::new(Op::new("Identity"), [operand], main),
        false => Replacement::new(Op::new("Transpose").with("perm", perm), [operand], main),
    }
}

fn joined(editor: &Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let (middle, second) = as_transpose(editor, node.outputs[0])?;
    let (operand, first) = as_transpose(editor, middle)?;
    Some(transpose(operand, composed(&first, &second), node.outputs[0]))
}

/// Swapping the last two axes, as PyTorch exports it: join the leading axes, transpose, and part them again.
fn through_reshapes(editor: &Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let swapped = node.input(0).filter(|_| node.op.is("Reshape"))?;
    let (flat, perm) = as_transpose(editor, swapped)?;
    let operand = editor.made_by(flat, "Reshape")?.input(0)?;
    let (before, middle, after) = (editor.shape(operand)?, editor.shape(flat)?, editor.shape(node.outputs[0])?);
    let rank = before.len();
    let mut wanted: Vec<_> = (0..rank as i64).collect();
    wanted.get_mut(rank.checked_sub(2)?..)?.reverse();
    let matrices_kept = perm == [0, 2, 1] && middle[1..] == before[rank - 2..];
    let restored = after.iter().eq(wanted.iter().map(|&axis| &before[axis as usize]));
    (matrices_kept && restored).then(|| transpose(operand, wanted, swapped))
}

/// A vision transformer flattens its patches and puts their channels last, where a convolution had them already.
fn pixels_as_tokens(editor: &mut Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let (flat, second) = as_transpose(editor, node.outputs[0])?;
    let (pixels, first) = as_transpose(editor, editor.made_by(flat, "Reshape")?.input(0)?)?;
    let ([batch, .., channels], [flat_batch, flat_channels, count]) = (editor.shape(pixels)?, editor.shape(flat)?)
    else {
        return None;
    };
    let undone = first == ChannelsLast::leaving(first.len()) && second == [0, 2, 1];
    let sizes = vec![0, count.known().filter(|&count| count > 0)?, channels.known().filter(|&count| count > 0)?];
    if !(undone && batch.same(flat_batch) && channels.same(flat_channels)) {
        return None;
    }
    let sizes = editor.constants.inline(Tensor::vector(sizes));
    Some(Replacement::new(Op::new("Reshape"), [pixels, editor.constant_value(sizes)], node.outputs[0]))
}

fn skip_identities(graph: &mut Graph) {
    let mut sources: Vec<_> = (0..graph.values.len() as u32).map(ValueId).collect();
    graph.nodes.retain_mut(|node| {
        node.inputs.iter_mut().flatten().for_each(|input| *input = sources[input.index()]);
        node.input(0)
            .filter(|_| node.op.is("Identity"))
            .map(|source| sources[node.outputs[0].index()] = source)
            .is_none()
    });
    graph.outputs.iter_mut().for_each(|output| *output = sources[output.index()]);
}
