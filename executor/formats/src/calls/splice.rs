//! Copies callees' nodes and literals into the program that calls them.

use std::collections::HashMap;
use std::mem::take;

use millrace_ir::heap::{self, Collect};
use millrace_ir::{
    CalleeOrigin, ConstId, DType, Graph, Literal, Node, Op, Origin, Program, Quantize, Result, Tensor, Value, ValueId,
    bail, ensure,
};

use super::{Callee, Written, has_op, is_call};
use crate::limits::{MAX_NODES, check_depth};

/// The most nodes and values that calls may bring into a program.
const MAX_SIZE: usize = 2 * MAX_NODES;
/// About what a copied node or value takes, without its attributes' lists.
const COPY_BYTES: usize = 1 << 10;

/// Replaces each call with its callee's graph. A call that names no version takes the highest of its model's.
///
/// The program's own literals keep their numbers.
pub fn splice(program: &mut Program, callees: &[&Callee]) -> Result<()> {
    if !has_op(&program.graph, is_call) {
        return Ok(());
    }
    let callees = callees.iter().map(|&callee| Surveyed::new(callee)).collect::<Result<Vec<_>>>()?;
    let (copied, by_address) = Default::default();
    let literals = &mut program.literals;
    let mut splicer = Splicer { callees: &callees, literals, copied, by_address, size: 0, quantized_calls: 0 };
    // First, so that nesting which doubles at each level is refused before it is written out.
    splicer.measure(&program.graph, 0)?;
    splicer.graph(&mut program.graph)
}

/// A callee, with what all its calls ask about it.
pub(super) struct Surveyed<'a> {
    pub callee: &'a Callee,
    /// For each output, the inputs that it depends on.
    pub needs: Vec<Vec<u32>>,
    size: usize,
    depth: usize,
    /// How many positions its nodes take, and how many numbers its quantised calls.
    positions: u32,
    quantized_calls: u32,
}

impl<'a> Surveyed<'a> {
    fn new(callee: &'a Callee) -> Result<Self> {
        let graph = &callee.program.graph;
        let needs = graph.needs()?;
        let size = graph.size() + needs.iter().map(|inputs| 1 + inputs.len()).sum::<usize>();
        let origins = graph.nodes.iter().flat_map(|node| &node.origins);
        let positions = origins.map(|origin| origin.position.saturating_add(1)).max().unwrap_or(0);
        Ok(Self { callee, needs, size, depth: depth(graph), positions, quantized_calls: last_quantized_call(graph) })
    }
}

fn depth(graph: &Graph) -> usize {
    graph.nodes.iter().flat_map(|node| &node.blocks).map(|block| 1 + depth(block)).max().unwrap_or(0)
}

fn last_quantized_call(graph: &Graph) -> u32 {
    let own = graph.nodes.iter().filter_map(Node::quantized).map(|(_, call)| call);
    own.chain(graph.nodes.iter().flat_map(|node| &node.blocks).map(last_quantized_call)).max().unwrap_or(0)
}

struct Splicer<'a> {
    callees: &'a [Surveyed<'a>],
    literals: &'a mut Vec<Literal>,
    /// By a callee's index and its own number for a literal.
    copied: HashMap<(usize, ConstId), ConstId>,
    /// Weights that arrive through several callees are one literal.
    by_address: HashMap<(usize, DType, Vec<usize>), ConstId>,
    size: usize,
    quantized_calls: u32,
}

impl<'a> Splicer<'a> {
    /// A call's attributes, and its callee's index.
    fn find(&self, node: &Node) -> Result<(Written, usize)> {
        let written = Written::read(&node.op)?;
        let (model, version) = (&written.call.model, written.call.version);
        let callees = self.callees.iter().map(|it| it.callee).enumerate();
        let fitting = callees.filter(|(_, it)| it.model == *model && version.is_none_or(|wanted| wanted == it.version));
        let Some((index, _)) = fitting.max_by_key(|(_, it)| it.version) else {
            bail!("no version of model {model:?} is pinned for it");
        };
        Ok((written, index))
    }

    fn measure(&mut self, graph: &Graph, depth: usize) -> Result<()> {
        let mut measure = |node: &Node| {
            node.blocks.iter().try_for_each(|block| self.measure(block, depth + 1))?;
            if !is_call(&node.op) {
                return Ok(());
            }
            let callee = &self.callees[self.find(node)?.1];
            self.size += callee.size;
            ensure!(self.size <= MAX_SIZE, "the calls expand to more than the limit of {MAX_SIZE} nodes and values");
            check_depth(depth + callee.depth, "with those of the callee, blocks")
        };
        graph.nodes.iter().try_for_each(|node| measure(node).map_err(|error| error.within(node.label())))
    }

    fn graph(&mut self, graph: &mut Graph) -> Result<()> {
        let positions = self.positions(graph)?;
        for mut node in take(&mut graph.nodes) {
            node.origins.iter_mut().for_each(|origin| origin.position = positions.moved(origin.position));
            let label = node.label();
            node.blocks.iter_mut().try_for_each(|block| self.graph(block)).map_err(|error| error.within(&label))?;
            if is_call(&node.op) {
                self.call(graph, &node).map_err(|error| error.within(&label))?;
            } else {
                heap::push(&mut graph.nodes, node);
            }
        }
        Ok(())
    }

    fn positions(&self, graph: &Graph) -> Result<Positions> {
        let span = |node: &Node| Ok((node.origins[0].position, self.callees[self.find(node)?.1].positions));
        let mut calls = graph.nodes.iter().filter(|node| is_call(&node.op)).map(span).collect::<Result<Vec<_>>>()?;
        calls.sort_unstable();
        let mut total = 0u32;
        for (_, added) in &mut calls {
            total = total.saturating_add(*added);
            *added = total;
        }
        Ok(Positions(calls))
    }

    fn call(&mut self, graph: &mut Graph, node: &Node) -> Result<()> {
        let (written, index) = self.find(node)?;
        let (surveyed, call) = (&self.callees[index], self.quantized_calls.saturating_add(1));
        self.quantized_calls = call.saturating_add(surveyed.quantized_calls);
        let Callee { model, version, .. } = surveyed.callee;
        let mut site = Site { splicer: self, graph, surveyed, index, origin: &node.origins[0], call };
        site.connect(node, &written).map_err(|error| error.within(format_args!("model {model:?} version {version}")))
    }

    fn add_literal(literals: &mut Vec<Literal>, literal: Literal) -> ConstId {
        heap::push(literals, literal);
        ConstId(literals.len() as u32 - 1)
    }

    fn copy_literal(&mut self, callee: usize, id: ConstId) -> ConstId {
        let literal = &self.callees[callee].callee.program.literals[id.index()];
        let mut add = || Self::add_literal(self.literals, literal.clone());
        *self.copied.entry((callee, id)).or_insert_with(|| match literal.bytes() {
            Some(bytes) => {
                let key = (bytes.as_ptr().addr(), literal.dtype(), literal.shape().to_vec());
                *self.by_address.entry(key).or_insert_with(add)
            }
            None => add(),
        })
    }
}

/// For each call in a block, by its position, how many positions it and the calls before it add.
///
/// A callee's nodes stand where its call did, so that the whole is ordered as if it had been written out.
struct Positions(Vec<(u32, u32)>);

impl Positions {
    fn moved(&self, position: u32) -> u32 {
        let before = &self.0[..self.0.partition_point(|&(call, _)| call < position)];
        position.saturating_add(before.last().map_or(0, |&(_, added)| added))
    }
}

/// One call, while nodes are put in its place.
pub(super) struct Site<'s, 'a> {
    splicer: &'s mut Splicer<'a>,
    graph: &'s mut Graph,
    pub surveyed: &'a Surveyed<'a>,
    index: usize,
    origin: &'s Origin,
    /// Its number among the program's calls, above which those within the callee follow.
    call: u32,
}

impl Site<'_, '_> {
    /// Adds a node that stands between the caller and the callee. Without `output`, it gets a new value.
    pub fn add(&mut self, op: Op, inputs: Vec<Option<ValueId>>, output: Option<ValueId>) -> ValueId {
        heap::reserve(2 * COPY_BYTES);
        let name = format!("{:.100}", self.origin.name);
        let (position, callee) = (self.origin.position, Some(self.callee_origin(None)));
        let origins = vec![Origin { name: name.clone(), op: self.origin.op.clone(), position, callee }];
        let output = output.unwrap_or_else(|| self.graph.add_value(Value { name, ..Value::default() }));
        heap::push(&mut self.graph.nodes, Node { op, inputs, outputs: vec![output], blocks: Vec::new(), origins });
        output
    }

    pub fn constant(&mut self, tensor: Tensor) -> ValueId {
        let constant = Some(Splicer::add_literal(self.splicer.literals, Literal::Tensor(tensor)));
        self.graph.add_value(Value { constant, ..Value::default() })
    }

    /// Copies the nodes that some of the callee's outputs need, and gives those outputs.
    pub fn copy(&mut self, inputs: &[Option<ValueId>], outputs: &[usize]) -> Vec<ValueId> {
        let source = &self.surveyed.callee.program.graph;
        let mut needed = heap::filled(false, source.values.len());
        outputs.iter().for_each(|&output| needed[source.outputs[output].index()] = true);
        let mut kept = Vec::new();
        for node in source.nodes.iter().rev() {
            if node.outputs.iter().any(|output| needed[output.index()]) {
                node.operands().for_each(|operand| needed[operand.index()] = true);
                heap::push(&mut kept, node);
            }
        }
        let mut places = heap::filled(None, source.values.len());
        source.inputs.iter().zip(inputs).for_each(|(input, &operand)| places[input.index()] = operand);
        let mut place = |site: &mut Self, id: ValueId| {
            *places[id.index()].get_or_insert_with(|| {
                let value = site.copy_value(source.value(id));
                site.graph.add_value(value)
            })
        };
        let first = self.origin.position.saturating_add(1);
        for node in kept.into_iter().rev() {
            let mut node = self.copy_node(node);
            node.inputs.iter_mut().flatten().chain(&mut node.outputs).for_each(|id| *id = place(self, *id));
            node.origins.iter_mut().for_each(|origin| origin.position = origin.position.saturating_add(first));
            heap::push(&mut self.graph.nodes, node);
        }
        outputs.iter().map(|&output| place(self, source.outputs[output])).collect()
    }

    fn copy_value(&mut self, value: &Value) -> Value {
        heap::reserve(COPY_BYTES + value.name.len());
        let constant = value.constant.map(|id| self.splicer.copy_literal(self.index, id));
        Value { name: self.prefixed(&value.name), constant, ..Value::default() }
    }

    fn copy_node(&mut self, node: &Node) -> Node {
        heap::reserve(COPY_BYTES);
        let origin = |origin: &Origin| Origin {
            name: self.prefixed(&origin.name),
            op: origin.op.clone(),
            position: origin.position,
            callee: Some(self.callee_origin(origin.callee.as_deref())),
        };
        let origins = node.origins.iter().map(origin).collect();
        let copy_block = |block: &Graph| Graph {
            values: block.values.iter().map(|value| self.copy_value(value)).collect_reserved(),
            nodes: block.nodes.iter().map(|node| self.copy_node(node)).collect_reserved(),
            inputs: heap::copied(&block.inputs),
            outputs: heap::copied(&block.outputs),
        };
        let blocks = node.blocks.iter().map(copy_block).collect();
        let (inputs, outputs) = (heap::copied(&node.inputs), heap::copied(&node.outputs));
        Node { op: node.op.copied(), inputs, outputs, blocks, origins }
    }

    fn prefixed(&self, name: &str) -> String {
        format!("{:.100}/{name}", self.origin.name)
    }

    /// `inner` is where the callee itself has the node from. The innermost model that quantises a node decides how.
    fn callee_origin(&self, inner: Option<&CalleeOrigin>) -> Box<CalleeOrigin> {
        let Callee { model, version, quantize, .. } = self.surveyed.callee;
        let own = (*quantize != Quantize::None).then_some((*quantize, self.call));
        let quantized =
            inner.and_then(|it| it.quantized).map(|(how, call)| (how, self.call.saturating_add(call))).or(own);
        let (model, version) = inner.map_or((model, version), |it| (&it.model, &it.version));
        Box::new(CalleeOrigin { model: model.clone(), version: *version, quantized })
    }
}
