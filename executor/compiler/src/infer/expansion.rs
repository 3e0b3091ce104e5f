//! Puts the graph that a composite operator stands for in its place.

use millrace_ir::{DType, Dim, Fact, Node, Op, ValueId};
use millrace_ops::composite::Part;
use millrace_ops::fused::Attention;
use millrace_ops::{Facts, Instance, Role};

use super::Inference;

impl Inference<'_, '_> {
    /// Whether the node has been queued again as its parts.
    pub(super) fn expand(&mut self, node: &Node, operator: &Instance) -> bool {
        if self.stays_fused(node) {
            return false;
        }
        let expanded = |operands: Vec<_>| operator.expand(&Facts::new(&operands), self.mode.fuses_halves);
        let Some(expansion) = self.operands(node).and_then(expanded) else { return false };
        let (mut values, mut made) = (node.inputs.clone(), Vec::new());
        for part in expansion.parts {
            match part {
                Part::Constant(literal) => {
                    let Ok(tensor) = literal.to_tensor() else { return false };
                    values.push(Some(self.new_constant(tensor)));
                }
                Part::Sizes(sizes) => values.push(Some(self.new_sizes(sizes, node))),
                Part::Apply { op, operands, results } => {
                    let inputs = operands.into_iter().map(|id| values[id?]).collect();
                    let outputs: Vec<_> = (0..results).map(|_| self.new_value(node.outputs[0])).collect();
                    values.extend(outputs.iter().copied().map(Some));
                    made.push(Node { op, inputs, outputs, blocks: Vec::new(), origins: node.origins.clone() });
                }
            }
        }
        for (&output, result) in node.outputs.iter().zip(expansion.results) {
            made.push(Node::new(Op::new("Identity"), values[result], output));
        }
        made.into_iter().rev().for_each(|node| self.pending.push_front(node));
        true
    }

    /// Fused attention falls apart only on a target that has no kernel for it, so that its products still run there.
    fn stays_fused(&self, node: &Node) -> bool {
        let operands = || node.inputs.iter().map(|input| input.map(|id| self.graph.value(id))).collect::<Vec<_>>();
        Attention::of(&node.op).is_some() && self.mode.policy.target.supports(&node.op, &operands())
    }

    fn new_sizes(&mut self, sizes: Vec<Dim>, node: &Node) -> ValueId {
        let list = self.new_value(node.outputs[0]);
        self.graph.values[list.index()].fact = Fact::new(DType::I64, vec![sizes.len().into()]);
        self.elements.insert(list, sizes.clone());
        let dims = self.dims_node(list, sizes, node);
        self.finish(dims, Role::Measure);
        list
    }
}
