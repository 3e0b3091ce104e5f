//! Removes nodes that no output needs.

use millrace_ir::Graph;

use super::Context;

pub fn remove(graph: &mut Graph, _: &mut Context<'_, '_>) {
    prune(graph);
}

pub fn prune(graph: &mut Graph) {
    let mut needed = vec![false; graph.values.len()];
    graph.outputs.iter().for_each(|output| needed[output.index()] = true);
    let mut kept = Vec::with_capacity(graph.nodes.len());
    for mut node in std::mem::take(&mut graph.nodes).into_iter().rev() {
        let has_effect = node.op.is_joint() || node.op.writes_resident();
        if !has_effect && !node.outputs.iter().any(|output| needed[output.index()]) {
            continue;
        }
        // Without their optional results, these have tuned kernels.
        if matches!(node.op.standard_name(), "LayerNormalization" | "MaxPool") {
            while node.outputs.pop_if(|output| !needed[output.index()]).is_some() {}
        }
        node.operands().for_each(|operand| needed[operand.index()] = true);
        kept.push(node);
    }
    kept.reverse();
    graph.nodes = kept;
}
