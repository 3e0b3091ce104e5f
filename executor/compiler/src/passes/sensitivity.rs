//! Finds the products that keep 8 bits under `int4`: those whose rounding moves answers most for their size.
//!
//! In SmolLM2-135M, attention's values and the last layer are 6% of the weights, and cause 45% of what 4 bits add to
//! the divergence of its predictions.

use std::collections::{HashMap, HashSet};

use millrace_ir::{ConstId, Graph, Node};
use millrace_ops::fused::{Attention, PagedAttention};

/// A kind of product keeps 8 bits only if its matrices are at most one part in so many of the model's.
const LEAST_PARTS: usize = 24;

/// A product's matrix, and how many weights that has.
pub type Matrix = (ConstId, usize);

/// By node. A call that quantises for itself is looked at alone, so that it has the encodings that its callee has.
///
/// A GPU gets only the output heads, since it joins Q, K and V, which must then be encoded alike.
pub fn products(graph: &Graph, matrices: &[Option<Matrix>], is_for_cpu: bool) -> Vec<bool> {
    let calls = calls(graph);
    let mut sensitive = are_last(graph, &calls, &Vec::from_iter(matrices.iter().map(Option::is_some)));
    if !is_for_cpu {
        return sensitive;
    }
    let late = are_last(graph, &calls, &Vec::from_iter(graph.nodes.iter().map(is_attention)));
    let late = Vec::from_iter(late.iter().zip(&sensitive).map(|(is_late, is_head)| *is_late && !is_head));
    let call = |node: &Node| calls[node.outputs[0].index()];
    let attending: HashSet<_> = graph.nodes.iter().filter(|node| is_attention(node)).map(call).collect();
    let mut by_call = HashMap::<_, Vec<_>>::new();
    for (index, (node, matrix)) in graph.nodes.iter().zip(matrices).enumerate() {
        if let Some(matrix) = matrix.filter(|_| attending.contains(&call(node))) {
            by_call.entry(call(node)).or_default().push((index, matrix));
        }
    }
    for kind in [make_values(graph, &calls), late] {
        by_call.values().flat_map(|products| affordable(products, &kind)).for_each(|index| sensitive[index] = true);
    }
    sensitive
}

/// Those of a model's products that are of this kind, unless they are too large a part. A matrix that other products
/// share is left out, or it would be held in both encodings.
fn affordable(products: &[(usize, Matrix)], is_of_kind: &[bool]) -> Vec<usize> {
    let shared: HashSet<_> = products.iter().filter(|(index, _)| !is_of_kind[*index]).map(|it| it.1).collect();
    let own = Vec::from_iter(products.iter().copied().filter(|(_, matrix)| !shared.contains(matrix)));
    let weights = |products: &[(usize, Matrix)]| {
        products.iter().map(|it| it.1).collect::<HashSet<_>>().iter().map(|(_, weights)| weights).sum::<usize>()
    };
    if weights(&own) * LEAST_PARTS <= weights(products) { own.iter().map(|it| it.0).collect() } else { Vec::new() }
}

/// By value, the call that makes it, if that quantises for itself.
fn calls(graph: &Graph) -> Vec<Option<u32>> {
    let mut calls = vec![None; graph.values.len()];
    for node in &graph.nodes {
        // A caller's selection of fixed rows may have been moved into its callee.
        let is_constant = |value| graph.value(value).constant.is_some();
        let selects = |from| {
            matches!(node.op.standard_name(), "Gather" | "Slice")
                && !is_constant(from)
                && node.operands().skip(1).all(is_constant)
        };
        let call = match node.input(0) {
            Some(operand) if node.origins.is_empty() || selects(operand) => calls[operand.index()],
            _ => node.quantized().map(|(_, call)| call),
        };
        node.outputs.iter().for_each(|result| calls[result.index()] = call);
    }
    calls
}

/// By node, whether no marked node of its call follows it.
fn are_last(graph: &Graph, calls: &[Option<u32>], is_marked: &[bool]) -> Vec<bool> {
    let (mut is_followed, mut last) = (vec![false; graph.values.len()], vec![false; graph.nodes.len()]);
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        last[index] = !node.outputs.iter().any(|result| is_followed[result.index()]);
        if !last[index] || is_marked[index] {
            let own = node.operands().filter(|operand| calls[operand.index()] == calls[node.outputs[0].index()]);
            own.for_each(|operand| is_followed[operand.index()] = true);
        }
    }
    last
}

fn is_attention(node: &Node) -> bool {
    PagedAttention::of(&node.op).is_some() || Attention::of(&node.op).is_some()
}

/// By node, whether its result is the values of attention.
fn make_values(graph: &Graph, calls: &[Option<u32>]) -> Vec<bool> {
    let (mut is_values, mut makers) = (vec![false; graph.values.len()], vec![false; graph.nodes.len()]);
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        makers[index] = node.outputs.iter().any(|result| is_values[result.index()]);
        let passes_on = matches!(node.op.standard_name(), "Reshape" | "Transpose" | "Squeeze" | "Unsqueeze" | "Cast");
        let source =
            if is_attention(node) { node.input(2) } else { node.input(0).filter(|_| makers[index] && passes_on) };
        let source = source.filter(|source| calls[source.index()] == calls[node.outputs[0].index()]);
        source.into_iter().for_each(|source| is_values[source.index()] = true);
    }
    makers
}
