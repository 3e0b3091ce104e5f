//! Drops nodes that do nothing, and checks that cannot fail.

use millrace_ir::{Dim, Node, Shape, ValueId};
use millrace_ops::fused::Conform;
use millrace_ops::number::converted;
use millrace_ops::{Facts, Role};

use super::Inference;

impl Inference<'_, '_> {
    /// Whether the node's result is one of its operands, and has been replaced by that.
    pub(super) fn drop_if_idle(&mut self, node: &Node, role: Role) -> bool {
        let ([output], Some(first)) = (&node.outputs[..], node.input(0)) else { return false };
        let result = self.graph.fact(*output);
        let same = |id| self.graph.fact(id).same_shape(result);
        let is_one = |id| self.graph.value(id).constant.and_then(|it| self.constants.scalar(it)) == Some(1.0);
        let kept = match (node.op.standard_name(), node.input(1)) {
            ("Identity", _) => Some(first),
            ("Cast", _) => Some(first).filter(|_| self.graph.fact(first).dtype == result.dtype),
            ("Dropout", _) => Some(first)
                .filter(|_| node.input(2).is_none_or(|id| self.inline(id).is_some_and(|it| it.view().bytes() == [0]))),
            ("Concat", None) => Some(first),
            ("Mul" | "Div", Some(second)) if is_one(second) && same(first) => Some(first),
            ("Mul", Some(second)) if is_one(first) && same(second) => Some(second),
            ("Expand", Some(target)) => Some(first).filter(|_| same(first) && self.always_fits(first, target)),
            _ => Some(first).filter(|_| role == Role::View && same(first)),
        };
        kept.map(|kept| self.replaced.insert(*output, kept)).is_some()
    }

    /// Whether a check between a caller and its callee can never fail, and has been replaced by its operand.
    pub(super) fn drop_if_conforming(&mut self, node: &mut Node) -> bool {
        Conform::forget_type(&mut node.op);
        let fits = node.operands().count() == 1
            || self.operands(node).is_some_and(|operands| Conform::always_fits(&Facts::new(&operands)));
        node.input(0).filter(|_| fits).map(|kept| self.replaced.insert(node.outputs[0], kept)).is_some()
    }

    /// What a callee declares for an operand of any rank. Without it, few passes would apply within the callee.
    pub(super) fn conformed_shape(&self, node: &Node) -> Option<Shape> {
        let wanted = self.elements_of(node.input(1).filter(|_| Conform::is(&node.op))?)?;
        Some(wanted.into_iter().map(|size| if size.is(Conform::ANY) { Dim::Unknown } else { size }).collect())
    }

    /// Whether expanding `value` to `target` can never fail.
    fn always_fits(&self, value: ValueId, target: ValueId) -> bool {
        let constant =
            self.inline(target).map(|it| converted::<i64>(it.view()).iter().map(|&size| Dim::from(size)).collect());
        let Some(target) = constant.or_else(|| self.elements.get(&target).cloned()) else { return false };
        let shape = self.graph.fact(value).shape.iter().flatten().rev();
        target.iter().rev().zip(shape).all(|(goal, size)| goal.is(1) || goal.same(size))
    }
}
