//! Finds the products that keep 8 bits under `int4`: those whose rounding moves answers most for their size.
//!
//! In SmolLM2-135M, attention's values and the last layer are 6% of the weights, and cause 45% of what 4 bits add to
//! the divergence of its predictions.

use std::collections::HashMap;

use millrace_ir::{Graph, Node};
use millrace_ops::fused::{Attention, PagedAttention};

/// In a model with fewer layers, the last is too large a part.
const LEAST_LAYERS: usize = 16;

/// By node. A call that quantises for itself is looked at alone, so that it has the encodings that its callee has.
///
/// A GPU gets only the output heads, since it joins Q, K and V, which must then be encoded alike.
pub fn products(graph: &Graph, is_product: &[bool], is_for_cpu: bool) -> Vec<bool> {
    let calls = calls(graph);
    let heads = are_last(graph, &calls, is_product);
    if !is_for_cpu {
        return heads;
    }
    let is_attention = Vec::from_iter(graph.nodes.iter().map(|node| shares_heads(node).is_some()));
    let call = |node: &Node| node.outputs.first().and_then(|result| calls[result.index()]);
    let mut layers = HashMap::<_, usize>::new();
    for (node, &is_attention) in graph.nodes.iter().zip(&is_attention) {
        *layers.entry(call(node)).or_default() += usize::from(is_attention);
    }
    let (late, values) = (are_last(graph, &calls, &is_attention), make_shared_values(graph));
    let is_sensitive =
        |(index, node)| heads[index] || values[index] || (late[index] && layers[&call(node)] >= LEAST_LAYERS);
    graph.nodes.iter().enumerate().map(is_sensitive).collect()
}

/// By value, the call that makes it, if that quantises for itself.
fn calls(graph: &Graph) -> Vec<Option<u32>> {
    let mut calls = vec![None; graph.values.len()];
    for node in &graph.nodes {
        let call = match node.input(0) {
            Some(operand) if node.origins.is_empty() => calls[operand.index()],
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

/// `None` unless it is attention.
fn shares_heads(node: &Node) -> Option<bool> {
    let paged = PagedAttention::of(&node.op).map(|it| it.key_heads < it.heads);
    paged.or_else(|| Attention::of(&node.op).map(|it| it.shares_heads))
}

/// By node, whether its result is the values of attention whose heads share them, which makes their matrix small.
fn make_shared_values(graph: &Graph) -> Vec<bool> {
    let (mut is_values, mut makers) = (vec![false; graph.values.len()], vec![false; graph.nodes.len()]);
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        makers[index] = node.outputs.iter().any(|result| is_values[result.index()]);
        let passes_on = matches!(node.op.standard_name(), "Reshape" | "Transpose" | "Squeeze" | "Unsqueeze" | "Cast");
        let source = match shares_heads(node) {
            Some(true) => node.input(2),
            _ => node.input(0).filter(|_| makers[index] && passes_on),
        };
        source.into_iter().for_each(|source| is_values[source.index()] = true);
    }
    makers
}
