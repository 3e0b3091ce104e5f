//! Moves the work that follows a product or a convolution into it, where its results are still in registers.

use millrace_ir::{ConstId, Graph, Node, Op, ValueId};
use millrace_ops::fused::{BIAS, ChannelsLast, Linear, Pointwise, Product, RESIDUAL};
use millrace_ops::shape::COMPUTED_AXES;

use super::Context;
use crate::editor::{Editor, Replacement, bare_copy, either_way};

pub fn absorb_sums(graph: &mut Graph, context: &mut Context<'_, '_>) {
    Editor::rewrite(graph, context, |editor, node| {
        let absorb = match node.op.standard_name() {
            "Mul" => scale,
            "Add" => sum,
            "Reshape" => return unflattened(editor, node),
            _ => return None,
        };
        either_way(node).find_map(|(result, other)| {
            let product = bare_copy(open_product(editor, result).filter(|product| product.input(RESIDUAL).is_none())?);
            absorb(editor, &product, other).filter(|fused| editor.supported(fused))
        })
    });
}

pub fn absorb_activations(graph: &mut Graph, context: &mut Context<'_, '_>) {
    Editor::rewrite(graph, context, |editor, node| {
        let [Some(result)] = node.inputs[..] else { return None };
        let formula = Pointwise::of(&node.op)?.formula;
        let product = open_product(editor, result)?;
        let fused = Replacement { op: Product::of(&product.op)?.activated(formula), ..Replacement::of(product) };
        editor.supported(&fused).then_some(fused)
    });
}

/// The product or convolution that makes a value which is used once, if it has no activation yet.
fn open_product<'e>(editor: &'e Editor<'_, '_>, value: ValueId) -> Option<&'e Node> {
    editor.sole_maker(value).filter(|node| Product::of(&node.op).is_some_and(|it| it.activation().is_none()))
}

/// A linear layer whose rows are flattened only for it, as exporters write one around `Gemm`, on the rows as they were.
fn unflattened(editor: &Editor<'_, '_>, reshape: &Node) -> Option<Replacement> {
    let product = open_product(editor, reshape.input(0)?).filter(|it| Linear::of(&it.op).is_some())?;
    let flat = product.input(0).filter(|_| product.input(RESIDUAL).is_none())?;
    let flattening = editor.made_by(flat, "Reshape")?;
    // These must stay, to refuse the requests for which their sizes would be untrue.
    let is_checked = [flattening, reshape].iter().any(|node| node.op.attributes.contains_key(COMPUTED_AXES));
    let x = flattening.input(0).filter(|_| !is_checked)?;
    let [Some((depth, rows)), Some((flat_depth, _)), Some((columns, result_rows)), Some((flat_columns, _))] =
        [x, flat, reshape.outputs[0], product.outputs[0]].map(|id| editor.shape(id)?.split_last())
    else {
        return None;
    };
    let same_rows = rows.len() == result_rows.len() && rows.iter().zip(result_rows).all(|(a, b)| a.same(b));
    let fused = Replacement::of(product).with_input(0, x);
    (same_rows && depth.same(flat_depth) && columns.same(flat_columns) && editor.supported(&fused)).then_some(fused)
}

/// A constant that varies along the product's last axis alone, as a vector.
fn per_channel(editor: &mut Editor<'_, '_>, product: &Node, value: ValueId) -> Option<ConstId> {
    let (constant, sizes) = (editor.constant(value)?, editor.fact(value).sizes()?);
    let (&channels, leading) = sizes.split_last()?;
    let fits = match editor.shape(product.outputs[0]) {
        Some(shape) => sizes.len() <= shape.len() && shape.last()?.size() == Some(channels),
        // Whatever its rank, a linear layer's result ends in its columns.
        None => {
            let linear = match Product::of(&product.op)? {
                Product::Linear(linear) => linear,
                Product::Quantized(_) => Linear::default(),
                Product::Convolution(_) => return None,
            };
            let [_, columns] = linear.sizes(&editor.fact(product.input(1)?).sizes()?)?;
            leading.is_empty() && columns == channels
        }
    };
    if !fits || leading.iter().any(|&size| size != 1) {
        return None;
    }
    editor.constants.reshape(constant, &[channels])
}

fn sum(editor: &mut Editor<'_, '_>, product: &Node, addend: ValueId) -> Option<Replacement> {
    if let Some(mut bias) = per_channel(editor, product, addend) {
        if let Some(earlier) = product.input(BIAS) {
            bias = editor.constants.apply(Op::new("Add"), &[editor.constant(earlier)?, bias])?;
        }
        return Some(Replacement::of(product).with_input(BIAS, editor.constant_value(bias)));
    }
    let aligned = editor.constant(addend).is_none() && editor.fact(addend).same_shape(editor.fact(product.outputs[0]));
    aligned.then(|| Replacement::of(product).with_input(RESIDUAL, addend))
}

/// Folds a factor for each channel, as batch normalisation has, into a convolution's weights and bias.
fn scale(editor: &mut Editor<'_, '_>, product: &Node, factor: ValueId) -> Option<Replacement> {
    let weights = product.input(1).filter(|_| ChannelsLast::of(&product.op).is_some_and(|it| it.inner.is("Conv")))?;
    let factor = per_channel(editor, product, factor)?;
    let mut shape = editor.fact(weights).sizes()?;
    shape[1..].fill(1);
    let by_filter = editor.constants.reshape(factor, &shape)?;
    let mut fused = Replacement::of(product);
    for (position, factor) in [(1, by_filter), (BIAS, factor)] {
        if let Some(operand) = product.input(position) {
            let scaled = editor.constants.apply(Op::new("Mul"), &[editor.constant(operand)?, factor])?;
            fused = fused.with_input(position, editor.constant_value(scaled));
        }
    }
    Some(fused)
}
