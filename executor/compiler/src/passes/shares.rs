//! Moves the axis along which a collective cuts or joins to the front, since a GPU exchanges only whole runs of memory.

use millrace_ir::{Device, Fact, Graph, Node, Op, Value, ValueId};
use millrace_ops::axis_index;
use millrace_ops::collective::is_collective;

use super::Context;

pub fn lead_with_axis(graph: &mut Graph, context: &mut Context<'_, '_>) {
    if context.policy.target.device() == Device::Cpu {
        return;
    }
    for mut node in std::mem::take(&mut graph.nodes) {
        let Some((operand, perm)) = swap(graph, &node) else {
            graph.nodes.push(node);
            continue;
        };
        let result = node.outputs[0];
        let [sent, received] = [operand, result].map(|value| {
            let Value { name, fact, .. } = graph.value(value).clone();
            let shape = fact.shape.map(|shape| perm.iter().map(|&axis| shape[axis as usize].clone()).collect());
            graph.add_value(Value { name, fact: Fact { shape, ..fact }, ..Value::default() })
        });
        (node.inputs[0], node.outputs[0]) = (Some(sent), received);
        node.op.set("axis", 0);
        let transpose = |from, to| Node::new(Op::new("Transpose").with("perm", perm.clone()), [from], to);
        graph.nodes.extend([transpose(operand, sent), node, transpose(received, result)]);
    }
}

/// A collective's operand, and the permutation that swaps its axis with the first.
fn swap(graph: &Graph, node: &Node) -> Option<(ValueId, Vec<i64>)> {
    let [Some(operand)] = node.inputs[..] else { return None };
    let axis = node.op.int("axis").filter(|&axis| axis != 0 && node.op.is_joint() && is_collective(&node.op))?;
    let rank = graph.fact(node.outputs[0]).rank()?;
    let mut perm: Vec<_> = (0..rank as i64).collect();
    perm.swap(0, axis_index(axis, rank).ok()?);
    Some((operand, perm))
}
