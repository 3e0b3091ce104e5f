//! The first pass. It gives every value a type and a symbolic shape, and uses each fact as soon as it has it: to fold
//! constants and arithmetic on shapes, to drop nodes that do nothing, and to merge repeated ones.

mod arithmetic;
mod blocks;
mod expansion;
mod idle;
mod regrouping;
mod spelling;

use std::collections::{HashMap, VecDeque};

use millrace_ir::heap;
use millrace_ir::{
    ConstId, Dim, Fact, Graph, Node, Op, Quantize, Result, Shape, Symbol, Tensor, Threshold, Value, ValueId,
};
use millrace_ops::fused::Conform;
use millrace_ops::{Facts, Instance, Operand, Role, Types};

pub use self::blocks::capture_count;
use crate::constants::Constants;
use crate::place::Policy;

/// The most elements of a tensor that counts as a list of sizes.
pub const MAX_ELEMENTS: Threshold = Threshold::new(64, 3);

pub fn infer(
    graph: &mut Graph,
    inputs: &[Fact],
    constants: &mut Constants<'_>,
    policy: Policy<'_>,
    optimise: bool,
    lenient: bool,
) -> Result<()> {
    adopt_literals(graph, constants);
    if optimise {
        regrouping::mark(graph, false);
    }
    let fuses_halves = spelling::fuses_halves(policy.target);
    Inference::run(graph, inputs, constants, Mode { policy, optimise, fuses_halves, lenient })
}

fn adopt_literals(graph: &mut Graph, constants: &Constants<'_>) {
    graph.values.iter_mut().filter_map(|value| value.constant.as_mut()).for_each(|id| *id = constants.imported(*id));
    graph.nodes.iter_mut().flat_map(|node| &mut node.blocks).for_each(|block| adopt_literals(block, constants));
}

#[derive(Clone, Copy)]
struct Mode<'a> {
    policy: Policy<'a>,
    optimise: bool,
    /// Whether 16-bit nodes are spelled for fusing, as FP32 ones are.
    fuses_halves: bool,
    /// Whether shapes that cannot fit fail a request and not the upload: a nested block may never run, and one rank's
    /// fault is not the program's.
    lenient: bool,
}

/// An operator, its operands, its number of results, whether `cpu_ops` names it, and how a callee quantises it.
type NodeKey = (Op, Vec<Option<ValueId>>, usize, bool, Option<Quantize>);

struct Inference<'a, 'p> {
    /// Holds the nodes that are finished.
    graph: &'a mut Graph,
    constants: &'a mut Constants<'p>,
    mode: Mode<'a>,
    pending: VecDeque<Node>,
    /// Values that turned out to be others.
    replaced: HashMap<ValueId, ValueId>,
    constant_values: HashMap<ConstId, ValueId>,
    /// Small integer tensors, as far as they follow from symbols.
    elements: HashMap<ValueId, Vec<Dim>>,
    /// By symbol, the axes that have its size: those of every input that names it, or the one for which it was made.
    sources: Vec<Vec<(ValueId, usize)>>,
    finished: HashMap<NodeKey, usize>,
}

impl<'a, 'p> Inference<'a, 'p> {
    fn run(graph: &'a mut Graph, inputs: &[Fact], constants: &'a mut Constants<'p>, mode: Mode<'a>) -> Result<()> {
        let pending = std::mem::take(&mut graph.nodes).into();
        let (replaced, constant_values, elements, sources, finished) = Default::default();
        let mut this = Self { graph, constants, mode, pending, replaced, constant_values, elements, sources, finished };
        this.describe_inputs(inputs);
        this.describe_constants(0);
        while let Some(node) = this.pending.pop_front() {
            if this.finished.len() == this.finished.capacity() {
                heap::reserve_for::<(NodeKey, usize)>(3 * this.finished.len());
            }
            // Any node may be the one that doubles the graph's lists.
            heap::reserve(node.op.list_bytes() + this.graph.nodes.len() * crate::TABLE_BYTES);
            let label = node.label();
            this.visit(node).map_err(|error| error.within(label))?;
        }
        this.graph.outputs = this.graph.outputs.iter().map(|&output| this.resolve(output)).collect();
        Ok(())
    }

    /// Symbols are local to a graph, so each distinct size that is not known becomes a new one.
    fn describe_inputs(&mut self, facts: &[Fact]) {
        let mut symbols = HashMap::new();
        for (input, mut fact) in self.graph.inputs.clone().into_iter().zip(facts.iter().cloned()) {
            for (axis, dim) in fact.shape.iter_mut().flatten().enumerate().filter(|(_, dim)| dim.known().is_none()) {
                let symbol = match symbols.get(dim) {
                    Some(&symbol) if !dim.is_unknown() => symbol,
                    _ => self.new_symbol(),
                };
                self.sources[symbol.0 as usize].push((input, axis));
                symbols.insert(std::mem::replace(dim, Dim::symbol(symbol)), symbol);
            }
            self.graph.values[input.index()].fact = fact;
        }
    }

    fn describe_constants(&mut self, first: usize) {
        for id in (first as u32..self.graph.values.len() as u32).map(ValueId) {
            if let Some(constant) = self.graph.value(id).constant {
                self.make_constant(id, constant);
            }
        }
    }

    fn new_symbol(&mut self) -> Symbol {
        self.sources.push(Vec::new());
        Symbol(self.sources.len() as u32 - 1)
    }

    fn resolve(&self, value: ValueId) -> ValueId {
        self.replaced.get(&value).copied().unwrap_or(value)
    }

    fn make_constant(&mut self, id: ValueId, constant: ConstId) {
        let value = &mut self.graph.values[id.index()];
        (value.constant, value.fact) = (Some(constant), self.constants.fact(constant));
        let first = *self.constant_values.entry(constant).or_insert(id);
        self.replaced.insert(id, first);
    }

    fn new_value(&mut self, like: ValueId) -> ValueId {
        self.graph.add_value(Value { name: self.graph.value(like).name.clone(), ..Value::default() })
    }

    fn new_constant(&mut self, tensor: Tensor) -> ValueId {
        let (id, constant) = (self.graph.add_value(Value::default()), self.constants.inline(tensor));
        self.make_constant(id, constant);
        id
    }

    fn inline(&self, id: ValueId) -> Option<&Tensor> {
        self.constants.get(self.graph.value(id).constant?).inline()
    }

    fn visit(&mut self, mut node: Node) -> Result<()> {
        node.inputs.iter_mut().flatten().for_each(|input| *input = self.resolve(*input));
        if self.mode.optimise && self.inline_decided_branch(&mut node)? {
            return Ok(());
        }
        self.take_sizes_as_computed(&mut node);
        let blocks = self.infer_blocks(&mut node)?;
        let operator = millrace_ops::build(&node.op, node.inputs.len(), node.outputs.len())?;
        let dtypes: Vec<_> = node.inputs.iter().map(|input| input.map(|id| self.graph.fact(id).dtype)).collect();
        let types = operator.types(&Types::new(&dtypes, &blocks))?;
        let (mut shapes, fits) = match self.shapes(&node, &operator, &blocks) {
            Err(_) if self.mode.lenient => (None, false),
            shapes => (shapes?.map(Vec::into_iter), true),
        };
        for (output, dtype) in node.outputs.iter().zip(types) {
            self.graph.values[output.index()].fact = Fact { dtype, shape: shapes.as_mut().and_then(Iterator::next) };
        }
        if self.mode.optimise && node.op.is("Loop") {
            self.rank_loop_results(&node);
        }
        if !(self.mode.optimise && fits && self.simplify(&mut node, &operator)) {
            let outputs = if operator.has_alike_results() { node.outputs.clone() } else { Vec::new() };
            self.finish(node, operator.role());
            for pair in outputs.windows(2) {
                self.graph.values[pair[1].index()].fact.shape = self.graph.fact(pair[0]).shape.clone();
            }
        }
        Ok(())
    }

    /// What is known of a node's operands, if all their ranks are.
    fn operands(&self, node: &Node) -> Option<Vec<Option<Operand<'_>>>> {
        if node.operands().any(|operand| self.graph.fact(operand).shape.is_none()) {
            return None;
        }
        let operand = |id| {
            let value = self.graph.value(id);
            Some(Operand {
                dtype: value.fact.dtype,
                shape: value.fact.shape.as_ref()?,
                tensor: self.inline(id).map(Tensor::view),
                elements: self.elements.get(&id).map(Vec::as_slice),
                constant: value.constant.is_some(),
            })
        };
        Some(node.inputs.iter().map(|input| input.and_then(operand)).collect())
    }

    fn shapes(&self, node: &Node, operator: &Instance, blocks: &[Vec<Fact>]) -> Result<Option<Vec<Shape>>> {
        let Some(operands) = self.operands(node) else {
            return Ok(self.conformed_shape(node).map(|shape| vec![shape]));
        };
        let mut facts = Facts::new(&operands);
        facts.blocks = blocks;
        operator.shapes(&facts)
    }

    /// Whether the node is gone: folded, dropped, or queued again as others. It may also be changed in place.
    fn simplify(&mut self, node: &mut Node, operator: &Instance) -> bool {
        if Conform::is(&node.op) {
            return self.drop_if_conforming(node);
        }
        if !node.blocks.is_empty() || !operator.role().is_pure() {
            return self.drop_if_idle(node, operator.role());
        }
        let constants =
            node.inputs.iter().map(|input| input.map_or(Some(None), |id| self.graph.value(id).constant.map(Some)));
        if let Some(inputs) = constants.collect::<Option<Vec<_>>>()
            && let Some(results) = self.constants.fold(&node.op, operator, &inputs)
        {
            if node.op.is("DequantizeLinear") {
                self.constants.note_dequantizing(&node.op, &inputs, results[0]);
            }
            node.outputs.iter().zip(results).for_each(|(&output, constant)| self.make_constant(output, constant));
            return true;
        }
        self.drop_if_idle(node, operator.role())
            || self.compute_from_symbols(node, operator)
            || self.respell(node)
            || self.expand(node, operator)
    }

    fn finish(&mut self, node: Node, role: Role) {
        if self.mode.optimise && role.is_pure() && node.blocks.is_empty() {
            let is_on_cpu = self.mode.policy.keeps_on_cpu(&node.origins);
            let quantize = node.quantized().map(|(quantize, _)| quantize);
            let key = (node.op.clone(), node.inputs.clone(), node.outputs.len(), is_on_cpu, quantize);
            let twin = *self.finished.entry(key).or_insert(self.graph.nodes.len());
            if let Some(twin) = self.graph.nodes.get_mut(twin) {
                self.replaced.extend(node.outputs.into_iter().zip(twin.outputs.iter().copied()));
                twin.origins.extend(node.origins);
                return;
            }
        }
        for &output in &node.outputs {
            let mut shape = self.graph.values[output.index()].fact.shape.take();
            for (axis, dim) in shape.iter_mut().flatten().enumerate().filter(|(_, dim)| dim.is_unknown()) {
                let symbol = self.new_symbol();
                self.sources[symbol.0 as usize].push((output, axis));
                *dim = Dim::symbol(symbol);
            }
            self.graph.values[output.index()].fact.shape = shape;
        }
        self.graph.nodes.push(node);
    }
}
