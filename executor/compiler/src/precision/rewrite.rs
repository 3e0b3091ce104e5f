//! Gives nodes their new types, with a cast wherever a value is read in another type than it was made in.

use std::collections::HashMap;

use millrace_ir::{DType, Fact, Graph, Node, Op, Value, ValueId, heap};
use millrace_ops::Role;

use super::choice::{Choice, Retyped};
use crate::constants::Constants;

pub fn rewrite(graph: &mut Graph, constants: &mut Constants<'_>, choices: Vec<Choice>) {
    let nodes = std::mem::take(&mut graph.nodes);
    let mut rewriter = Rewriter { graph, constants, versions: HashMap::new(), narrowed: HashMap::new() };
    for (node, choice) in nodes.into_iter().zip(choices) {
        match choice {
            Choice::Keep => rewriter.keep(node),
            Choice::Narrow(to) => {
                for (value, version) in rewriter.add_retyped(node, to) {
                    rewriter.versions.insert((value, rewriter.dtype(version)), version);
                    rewriter.narrowed.insert(value, version);
                }
            }
            Choice::Both(to) => {
                for (value, version) in rewriter.add_retyped(node.clone(), to) {
                    rewriter.versions.insert((value, rewriter.dtype(version)), version);
                }
                rewriter.keep(node);
            }
            Choice::Widen(to) => {
                rewriter.add_retyped(node, to).into_iter().for_each(|(value, wide)| rewriter.cast(wide, value));
            }
        }
    }
    for output in rewriter.graph.outputs.clone() {
        rewriter.in_type(output, rewriter.dtype(output));
    }
}

struct Rewriter<'a, 'p> {
    graph: &'a mut Graph,
    constants: &'a mut Constants<'p>,
    /// Each value in the other types that it has been given.
    versions: HashMap<(ValueId, DType), ValueId>,
    /// The values that are only there in 16 bits so far.
    narrowed: HashMap<ValueId, ValueId>,
}

impl Rewriter<'_, '_> {
    fn dtype(&self, value: ValueId) -> DType {
        self.graph.fact(value).dtype
    }

    fn keep(&mut self, mut node: Node) {
        let operator = millrace_ops::build(&node.op, node.inputs.len(), node.outputs.len());
        let measures = operator.is_ok_and(|operator| operator.role() == Role::Measure);
        for operand in node.inputs.iter_mut().flatten() {
            *operand = match self.narrowed.get(operand) {
                Some(&narrow) if measures => narrow,
                _ => self.in_type(*operand, self.dtype(*operand)),
            };
        }
        heap::push(&mut self.graph.nodes, node);
    }

    /// Gives the results that have a new type, each with the value that it stands for.
    fn add_retyped(&mut self, mut node: Node, to: Retyped) -> Vec<(ValueId, ValueId)> {
        node.op = to.op;
        for (operand, dtype) in node.inputs.iter_mut().zip(to.operands) {
            *operand = operand.zip(dtype).map(|(operand, dtype)| self.in_type(operand, dtype));
        }
        let mut changed = Vec::new();
        for (result, dtype) in node.outputs.iter_mut().zip(to.results) {
            if self.dtype(*result) != dtype {
                let version = self.new_version(*result, dtype, None);
                changed.push((std::mem::replace(result, version), version));
            }
        }
        heap::push(&mut self.graph.nodes, node);
        changed
    }

    fn in_type(&mut self, value: ValueId, dtype: DType) -> ValueId {
        if let Some(&version) = self.versions.get(&(value, dtype)) {
            return version;
        }
        if let Some(narrow) = self.narrowed.remove(&value) {
            self.cast(narrow, value);
        }
        if self.dtype(value) == dtype {
            return value;
        }
        let constant = self.graph.value(value).constant.and_then(|constant| self.constants.in_type(constant, dtype));
        let version = self.new_version(value, dtype, constant);
        if constant.is_none() {
            self.cast(value, version);
        }
        self.versions.insert((value, dtype), version);
        version
    }

    fn new_version(&mut self, value: ValueId, dtype: DType, constant: Option<millrace_ir::ConstId>) -> ValueId {
        let Value { name, fact, .. } = self.graph.value(value).clone();
        self.graph.add_value(Value { name, fact: Fact { dtype, ..fact }, constant, ..Value::default() })
    }

    fn cast(&mut self, from: ValueId, to: ValueId) {
        let op = Op::new("Cast").with("to", self.dtype(to).onnx_code());
        heap::push(&mut self.graph.nodes, Node::new(op, [from], to));
    }
}
