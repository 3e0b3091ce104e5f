//! Puts channels last through whole networks of convolutions.
//!
//! A convolution reads and writes a channels-last twin of its operand and result, and the operators after it follow
//! where they can. Every twin is also transposed back, and the transposes that nobody reads are removed as dead.

use std::collections::{HashMap, HashSet};

use millrace_ir::{Fact, Graph, Node, Op, Value, ValueId};
use millrace_ops::fused::{ChannelsLast, QuantizedProduct};
use millrace_ops::number::converted;
use millrace_ops::{Role, axis_index, axis_indices};

use super::Context;

pub fn channels_last(graph: &mut Graph, context: &mut Context<'_, '_>) {
    let nodes = std::mem::take(&mut graph.nodes);
    let mut layout = Layout { graph, context, twins: HashMap::new(), made_last: HashSet::new(), last_moved: None };
    for node in nodes {
        match layout.twin_of_node(&node) {
            Some((twin, rank)) => layout.add(twin, rank),
            None => layout.keep(node),
        }
    }
}

struct Layout<'a, 'c, 'p> {
    graph: &'a mut Graph,
    context: &'a mut Context<'c, 'p>,
    /// By value and rank.
    twins: HashMap<(ValueId, usize), ValueId>,
    /// Values that are computed as their twins, so that reading the twin is what is free.
    made_last: HashSet<ValueId>,
    /// The latest of those whose channels the program itself has moved last.
    last_moved: Option<ValueId>,
}

fn transpose(perm: Vec<i64>) -> Op {
    Op::new("Transpose").with("perm", perm)
}

impl Layout<'_, '_, '_> {
    /// A program that puts its own channels last for a while, as ConvNeXt does, has made a twin itself.
    fn keep(&mut self, node: Node) {
        if let (Some(from), Some(perm)) = (node.input(0), node.op.ints("perm").filter(|_| node.op.is("Transpose"))) {
            let (to, shape) = (node.outputs[0], |id| &self.graph.fact(id).shape);
            if perm == ChannelsLast::entering(4) && self.made_last.contains(&from) {
                self.last_moved = Some(from);
            } else if perm == ChannelsLast::leaving(4) && self.last_moved.is_some_and(|id| shape(id) == shape(to)) {
                self.twins.insert((to, 4), from);
                self.made_last.insert(to);
            }
        }
        self.graph.nodes.push(node);
    }

    /// The node on the twins of its operands, though still with its own results, and the rank that it works at.
    fn twin_of_node(&mut self, node: &Node) -> Option<(Node, usize)> {
        let name = node.op.standard_name();
        let follows = node.blocks.is_empty() && node.operands().any(|operand| self.made_last.contains(&operand));
        let on_bytes = QuantizedProduct::of(&node.op).filter(|step| step.channels_first);
        let on_bytes = on_bytes.map(|step| QuantizedProduct { channels_first: false, ..step }.op());
        let (op, rank, moved) = match name {
            _ if on_bytes.is_some() => (on_bytes?, self.graph.fact(node.input(1)?).rank()?, 1),
            "Conv" | "ConvTranspose" => (ChannelsLast::wrap(&node.op), self.graph.fact(node.input(1)?).rank()?, 1),
            _ if !follows => return None,
            _ => {
                let rank = self.graph.fact(node.outputs[0]).rank().filter(|&rank| rank >= 3)?;
                let (op, moved) = self.follower(node, rank)?;
                (op, rank, moved)
            }
        };
        let is_wrapped = ChannelsLast::of(&op).is_some();
        if is_wrapped && (node.outputs.len() != 1 || !self.supports(&op, node)) {
            return None;
        }
        let movable = |id: ValueId| match self.graph.fact(id).rank() {
            Some(own) => own == rank || (own < rank && self.graph.value(id).constant.is_some()),
            None => is_wrapped,
        };
        if !node.inputs[..moved].iter().flatten().all(|&id| movable(id)) {
            return None;
        }
        let mut twin = Node { op, ..node.clone() };
        if matches!(name, "Slice" | "Pad") {
            self.move_axes(&mut twin, rank)?;
        }
        for input in twin.inputs[..moved].iter_mut().flatten() {
            *input = self.twin(*input, rank)?;
        }
        Some((twin, rank))
    }

    /// The operator for channels last, and how many of its first operands move with it.
    fn follower(&self, node: &Node, rank: usize) -> Option<(Op, usize)> {
        let moved_axis = || {
            let axis = axis_index(node.op.int("axis").unwrap_or(0), rank).ok()?;
            Some(node.op.clone().with("axis", ChannelsLast::leaving(rank)[axis]))
        };
        match node.op.standard_name() {
            "MaxPool" | "AveragePool" | "GlobalAveragePool" | "GlobalMaxPool" => {
                Some((ChannelsLast::wrap(&node.op), 1))
            }
            "QuantizeLinear" | "DequantizeLinear" | "DynamicQuantizeLinear" => {
                let is_single = |id| self.graph.fact(id).sizes().is_some_and(|it| it.iter().all(|&size| size == 1));
                (self.context.is_for_cpu() && node.operands().skip(1).all(is_single)).then(|| (node.op.clone(), 1))
            }
            "Concat" => Some((moved_axis()?, node.inputs.len())),
            "Split" => Some((moved_axis()?, 1)),
            // Bounds stay as they are, so each must be known to be one number.
            "Clip" if node.inputs[1..].iter().flatten().any(|&bound| self.graph.fact(bound).sizes().is_none()) => None,
            "Clip" | "Slice" | "Pad" => Some((node.op.clone(), 1)),
            _ => {
                let role = millrace_ops::build(&node.op, node.inputs.len(), node.outputs.len()).ok()?.role();
                (role == Role::Pointwise).then(|| (node.op.clone(), node.inputs.len()))
            }
        }
    }

    /// Renumbers the operand that lists a node's axes, unless the target would then have no kernel for it.
    fn move_axes(&mut self, node: &mut Node, rank: usize) -> Option<()> {
        const AXES: usize = 3;
        let axes = match node.input(AXES) {
            Some(axes) => converted(self.context.constants.get(self.graph.value(axes).constant?).inline()?.view()),
            None if node.op.is("Pad") => (0..rank as i64).collect(),
            None => return None,
        };
        let moved = axis_indices(&axes, rank).ok()?.into_iter().map(|axis| ChannelsLast::leaving(rank)[axis]).collect();
        let was_supported = self.supports(&node.op, node);
        node.inputs.resize(node.inputs.len().max(AXES + 1), None);
        node.inputs[AXES] = Some(self.context.constants.vector(self.graph, moved));
        (self.supports(&node.op, node) || !was_supported).then_some(())
    }

    fn supports(&self, op: &Op, node: &Node) -> bool {
        let operands: Vec<_> = node.inputs.iter().map(|input| input.map(|id| self.graph.value(id))).collect();
        self.context.policy.target.supports(op, &operands)
    }

    fn new_twin(&mut self, value: ValueId, rank: usize) -> ValueId {
        let Value { name, fact, .. } = self.graph.value(value);
        let permute = |shape: &Vec<_>| {
            ChannelsLast::entering(rank).into_iter().map(|axis| Clone::clone(&shape[axis as usize])).collect()
        };
        let fact = Fact { dtype: fact.dtype, shape: fact.shape.as_ref().map(permute) };
        let twin = self.graph.add_value(Value { name: name.clone(), fact, ..Value::default() });
        self.twins.insert((value, rank), twin);
        twin
    }

    fn twin(&mut self, value: ValueId, rank: usize) -> Option<ValueId> {
        if let Some(&twin) = self.twins.get(&(value, rank)) {
            return Some(twin);
        }
        let entering = transpose(ChannelsLast::entering(rank));
        let Some(constant) = self.graph.value(value).constant else {
            let twin = self.new_twin(value, rank);
            self.graph.nodes.push(Node::new(entering, [value], twin));
            return Some(twin);
        };
        let constants = &mut *self.context.constants;
        let sizes = &constants.get(constant).shape;
        let padded = [vec![1; rank - sizes.len()], sizes.clone()].concat();
        let constant = constants.reshape(constant, &padded).and_then(|padded| constants.apply(entering, &[padded]))?;
        let twin = constants.value(self.graph, constant);
        self.twins.insert((value, rank), twin);
        Some(twin)
    }

    fn add(&mut self, mut twin: Node, rank: usize) {
        // A scale and a zero point have no axes to move.
        let moved = if twin.op.is("DynamicQuantizeLinear") { 1 } else { twin.outputs.len() };
        let originals = twin.outputs[..moved].to_vec();
        twin.outputs[..moved].iter_mut().for_each(|output| *output = self.new_twin(*output, rank));
        let back = twin
            .outputs
            .iter()
            .zip(&originals)
            .map(|(&from, &to)| Node::new(transpose(ChannelsLast::leaving(rank)), [from], to));
        let back: Vec<_> = back.collect();
        self.graph.nodes.push(twin);
        self.graph.nodes.extend(back);
        self.made_last.extend(originals);
    }
}
