//! `FlexAttention` as its products and softmax, with its modifiers in between.

use millrace_ir::{Error, Op, Result, Tensor, bail, ensure};

use super::{Rewrite, upgrade};
use crate::written::{Body, Name};

pub(crate) const FLEX_ATTENTION: (&str, &str) = ("ai.onnx.preview", "FlexAttention");

pub(super) fn expand(node: &mut Rewrite<'_, '_>) -> Result<()> {
    if let Some(opset) = node.node.opset.filter(|&opset| opset != 1) {
        return Err(Error::unsupported(format!("opset {opset} of {} is not supported", FLEX_ATTENTION.0)));
    }
    let [Some(query), Some(key), Some(value)] = &node.node.inputs.clone()[..] else { bail!("it takes 3 inputs") };
    let (scale, precision) = (node.take_float("scale")?, node.take("softmax_precision", |it, name| it.dtype(name))?);
    if let Some(stray) = node.node.op.attributes.keys().next() {
        bail!("FlexAttention has no attribute '{stray}' (it takes scale, softmax_precision, score_mod, prob_mod)");
    }

    // The query heads that share a key head are rows of one matrix, so keys and values need no copies.
    let (rest, width) = (node.list(&[-1]), node.sizes(query, 3..4));
    let (by_key_head, by_query_head) = (node.sizes(key, 0..2), node.sizes(query, 0..3));
    let reshaped = |node: &mut Rewrite<'_, '_>, data: &Name, shape: &[&Name]| {
        let shape = node.join(shape);
        node.apply("Reshape", [data, &shape])
    };
    let widen = Op::new("CastLike").with("$widen", 1);
    let [wide_query, wide_key, wide_value] =
        [query, key, value].map(|data| node.compute("wide", widen.clone(), vec![Some(data.clone()); 2]));
    let rows = reshaped(node, &wide_query, &[&by_key_head, &rest, &width]);
    let columns = node.compute("columns", Op::new("Transpose").with("perm", vec![0i64, 1, 3, 2]), vec![Some(wide_key)]);
    let (products, keys) = (node.apply("MatMul", [&rows, &columns]), node.sizes(key, 2..3));
    let products = reshaped(node, &products, &[&by_query_head, &keys]);
    let factor = scale.map_or(width, |scale| node.constant("scale", Tensor::scalar(scale)));
    let mut factor = node.apply("CastLike", [&factor, &products]);
    if scale.is_none() {
        let root = node.apply("Sqrt", [&factor]);
        factor = node.apply("Reciprocal", [&root]);
    }
    let mut scores = node.apply("Mul", [&products, &factor]);
    if let Some(dtype) = precision {
        scores = node.compute("scores", Op::new("Cast").with("to", dtype.onnx_code()), vec![Some(scores)]);
    }

    let scores = modify(node, "score_mod", scores)?;
    let weights = node.apply("Softmax", [&scores]);
    let weights = modify(node, "prob_mod", weights)?;
    let weights = node.apply("CastLike", [&weights, &wide_value]);
    let weights = reshaped(node, &weights, &[&by_key_head, &rest, &keys]);
    let (sums, value_width) = (node.apply("MatMul", [&weights, &wide_value]), node.sizes(value, 3..4));
    let result = reshaped(node, &sums, &[&by_query_head, &value_width]);
    (node.node.op, node.node.inputs) = (Op::new("CastLike"), vec![Some(result), Some(query.clone())]);
    Ok(())
}

/// Runs a modifier as the branch of an `If` that is always taken. That keeps its names apart, and it is inlined later.
fn modify(node: &mut Rewrite<'_, '_>, attribute: &str, input: Name) -> Result<Name> {
    let Some(index) = node.node.blocks.iter().position(|block| block.0 == attribute) else { return Ok(input) };
    let (_, mut body) = node.node.blocks.remove(index);
    ensure!(body.inputs.len() == 1 && body.outputs.len() == 1, "{attribute} must have one input and one output");
    upgrade(&mut body, node.import).map_err(|error| error.within(attribute))?;
    let parameter = body.inputs.remove(0).name;
    body.nodes.insert(0, node.part(Op::new("Identity"), vec![Some(input.clone())], parameter));
    let unchanged = Body { outputs: vec![node.port(input)], ..Body::default() };
    let (always, result) = (node.constant("always", Tensor::from_bools(Vec::new(), [true])), node.new_name(attribute));
    let mut choice = node.part(Op::new("If"), vec![Some(always)], result.clone());
    choice.blocks = vec![("then_branch".to_owned(), body), ("else_branch".to_owned(), unchanged)];
    node.body.nodes.push(choice);
    Ok(result)
}
