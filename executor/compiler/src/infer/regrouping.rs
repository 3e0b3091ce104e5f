//! Keeps the sizes of a `Reshape` that regroups axes on the way to a product.
//!
//! A computed size of 0 copies the operand's axis, so in general inference cannot say what such a size gives. Attention
//! is recognised, and layers are sharded, by knowing just that. So there the size is taken as computed, and the
//! `Reshape` refuses the empty operands for which that would be untrue.

use millrace_ir::{Graph, Node};
use millrace_ops::shape::{COMPUTED_AXES, axes_in_doubt};

use super::Inference;

const FEEDS_PRODUCT: &str = "$feeds_product";

fn is_product(node: &Node) -> bool {
    ["MatMul", "Gemm", "Einsum", "Conv", "Attention"].iter().any(|name| node.op.name.contains(name))
}

/// Marks each `Reshape` whose elements reach a product. `outputs_feed` says whether the graph's own outputs do.
pub fn mark(graph: &mut Graph, outputs_feed: bool) {
    let mut feeds = vec![false; graph.values.len()];
    graph.outputs.iter().for_each(|output| feeds[output.index()] = outputs_feed);
    for node in graph.nodes.iter_mut().rev() {
        let results_feed = node.outputs.iter().any(|output| feeds[output.index()]);
        node.blocks.iter_mut().for_each(|block| mark(block, results_feed));
        if results_feed && node.op.is("Reshape") && !node.op.flag("allowzero") {
            node.op.set(FEEDS_PRODUCT, true);
        }
        if is_product(node) || (results_feed && !node.op.is("Shape") && !node.op.is("Size")) {
            node.operands().for_each(|operand| feeds[operand.index()] = true);
        }
    }
}

impl Inference<'_, '_> {
    /// Turns a node's mark into the axes that are taken as computed, if any are in doubt.
    pub(super) fn take_sizes_as_computed(&self, node: &mut Node) {
        if node.op.attributes.remove(FEEDS_PRODUCT).is_some()
            && let Some(shape) = node.input(0).and_then(|operand| self.graph.fact(operand).shape.as_ref())
            && let Some(target) = node.input(1).and_then(|target| self.elements.get(&target))
            && let axes = axes_in_doubt(shape, target)
            && !axes.is_empty()
        {
            node.op.set(COMPUTED_AXES, axes);
        }
    }
}
