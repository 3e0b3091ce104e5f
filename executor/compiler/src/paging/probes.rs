//! A decoder's shapes at several lengths, and the values that follow from those lengths alone.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use millrace_ir::{
    DType, Data, Dim, Error, Graph, Node, Result, Tensor, ValueId, View, element_count, heap, known_sizes, shape_of,
};
use millrace_ops::number::converted;
use millrace_ops::{Facts, Instance, Operand, Role, axis_index};

use super::refuse;
use super::signature::{NEW, PAST};
use crate::constants::Constants;
use crate::reserve_tables;

/// The most elements of an operand that may decide a shape.
const MAX_LIST: usize = 64;
/// The most bytes that all probes may compute.
const BUDGET_BYTES: usize = 1 << 30;
/// The most of the graph's own numbers around which it is probed.
const MAX_THRESHOLDS: usize = 16;
/// The most new tokens of a probe. Its masks are square.
const LONG_PROMPT: usize = 150;

/// The calls for which a graph is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Calls {
    Any,
    OneToken,
    /// One token after a past, as one branch of a merged decoder takes.
    Continuing,
    /// A prompt with no past, as the other takes.
    First,
}

/// Which of a sequence's tokens a value is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    New,
    /// The past ones, and then the new ones.
    All,
    Last,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lengths {
    pub past: usize,
    pub new: usize,
}

impl Lengths {
    pub fn total(self) -> usize {
        self.past + self.new
    }

    pub fn positions(self, span: Span) -> Range<usize> {
        match span {
            Span::New => self.past..self.total(),
            Span::All => 0..self.total(),
            Span::Last => self.total() - 1..self.total(),
        }
    }
}

/// Where a value has its tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub span: Span,
    /// The axis that is cut into one equal part a token. `None` if there is only ever one token.
    pub axis: Option<usize>,
    /// The shape that the value has for one token.
    pub shape: Vec<usize>,
}

impl Layout {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

struct Probe {
    lengths: Lengths,
    /// By value. Empty for a constant.
    shapes: Vec<Vec<usize>>,
    tensors: HashMap<ValueId, Tensor>,
}

pub struct Probes<'a, 'p> {
    graph: &'a Graph,
    pub constants: &'a mut Constants<'p>,
    pub calls: Calls,
    /// The longest sequence that is probed.
    pub context: usize,
    /// By node.
    operators: Vec<Instance>,
    makers: Vec<Option<usize>>,
    /// By value, whether it depends on no token and no past tensor, apart from their lengths.
    from_lengths: Vec<bool>,
    /// The shortest comes first, and the longest last.
    probes: Vec<Probe>,
    loaded: HashMap<ValueId, Tensor>,
    budget: usize,
}

impl<'a, 'p> Probes<'a, 'p> {
    pub fn new(graph: &'a Graph, constants: &'a mut Constants<'p>, calls: Calls, context: usize) -> Result<Self> {
        let mut from_lengths: Vec<_> = graph.values.iter().map(|value| value.constant.is_some()).collect();
        let (mut operators, mut makers) = (Vec::new(), vec![None; graph.values.len()]);
        for (index, node) in graph.nodes.iter().enumerate() {
            let operator = millrace_ops::build(&node.op, node.inputs.len(), node.outputs.len())?;
            if !node.blocks.is_empty() {
                return refuse(format!("{}: it branches or loops on its tokens or on their number", node.label()));
            } else if !operator.role().is_pure() {
                return refuse(format!("{}: its results do not follow from its operands", node.label()));
            }
            let follows = operator.role() == Role::Measure || node.operands().all(|id| from_lengths[id.index()]);
            for output in &node.outputs {
                (makers[output.index()], from_lengths[output.index()]) = (Some(index), follows);
            }
            heap::push(&mut operators, operator);
        }
        let (probes, loaded, budget) = (Vec::new(), HashMap::new(), BUDGET_BYTES);
        let mut this =
            Self { graph, constants, calls, context, operators, makers, from_lengths, probes, loaded, budget };
        this.context = graph.nodes.iter().filter_map(|node| this.table_length(node)).fold(context, usize::min);
        let lengths = this.choose_lengths();
        if lengths.len() < 4 {
            return refuse(format!("its context of {} tokens is too short to tell what it computes", this.context));
        }
        lengths.into_iter().try_for_each(|lengths| this.add_probe(lengths))?;
        Ok(this)
    }

    /// The size of a constant's axis that is cut to a length, as a table of angles or a triangle of flags is.
    fn table_length(&self, node: &Node) -> Option<usize> {
        let (table, ends) = node.input(0).zip(node.input(2)).filter(|_| node.op.is("Slice"))?;
        if self.graph.value(table).constant.is_none() || self.graph.value(ends).constant.is_some() {
            return None;
        }
        let shape = self.graph.fact(table).sizes()?;
        let axes = node.input(3).map_or(Some(vec![0]), |axes| self.integers(axes))?;
        axes.into_iter().filter_map(|axis| Some(shape[axis_index(axis, shape.len()).ok()?])).max()
    }

    fn integers(&self, value: ValueId) -> Option<Vec<i64>> {
        let tensor = self.constants.get(self.graph.value(value).constant?).inline()?;
        matches!(tensor.dtype(), DType::I64 | DType::I32).then(|| converted::<i64>(tensor.view()).into_owned())
    }

    /// Short, odd and long calls, and those around each number with which the graph might compare a position.
    fn choose_lengths(&self) -> Vec<Lengths> {
        let nodes = self.graph.nodes.iter().filter(|node| self.follows_from_lengths(node));
        let numbers = nodes.flat_map(Node::operands).filter_map(|id| self.integers(id)).flatten();
        let numbers = numbers.filter_map(|number| usize::try_from(number.unsigned_abs()).ok());
        let thresholds: BTreeSet<_> = numbers.filter(|number| (2..self.context).contains(number)).collect();
        let around =
            thresholds.into_iter().rev().take(MAX_THRESHOLDS).flat_map(|at| [(at - 2, 4), (at - 1, 1), (at, 1)]);
        let prompt = LONG_PROMPT.min(self.context);
        let usual = [(0, 1), (0, 2), (1, 1), (0, 7), (3, 2), (5, 1), (11, 13), (0, prompt), (997, 3)];
        let longest = (self.context.saturating_sub(2), 2);
        let allowed = |(past, new): (usize, usize)| match self.calls {
            Calls::Any => Lengths { past, new },
            Calls::OneToken | Calls::Continuing => Lengths { past: past + new - 1, new: 1 },
            Calls::First => Lengths { past: 0, new: (past + new).min(prompt) },
        };
        let mut all: Vec<_> =
            usual.into_iter().chain(around).chain([longest]).filter(|it| it.1 > 0).map(allowed).collect();
        all.retain(|it| it.total() <= self.context && (it.past > 0 || self.calls != Calls::Continuing));
        all.sort_by_key(|it| (it.total(), it.past));
        all.dedup();
        all
    }

    fn add_probe(&mut self, lengths: Lengths) -> Result<()> {
        let (graph, probe) = (self.graph, self.probes.len());
        reserve_tables(graph);
        let mut shapes: Vec<_> = graph.values.iter().map(|value| value.fact.sizes().unwrap_or_default()).collect();
        // A past tensor may leave its depth open, which its present one then knows.
        for (&input, &output) in graph.inputs.iter().zip(&graph.outputs) {
            let size = |(axis, dim): (usize, &Dim)| match dim.as_symbol() {
                Some(NEW) => Some(lengths.new),
                Some(PAST) => Some(lengths.past),
                _ => dim.size().or_else(|| graph.fact(output).shape.as_ref()?.get(axis)?.size()),
            };
            let Some(shape) = graph.fact(input).shape.iter().flatten().enumerate().map(size).collect() else {
                return refuse(format!("input '{}' has several axes of unknown size", graph.value(input).name));
            };
            shapes[input.index()] = shape;
            element_count(&shapes[input.index()])?;
        }
        self.probes.push(Probe { lengths, shapes, tensors: HashMap::new() });
        for (index, node) in graph.nodes.iter().enumerate() {
            let shapes = self.result_shapes(probe, index).map_err(|error| self.blame(probe, node, error))?;
            for (output, shape) in node.outputs.iter().zip(shapes) {
                self.probes[probe].shapes[output.index()] = shape;
            }
        }
        Ok(())
    }

    fn blame(&self, probe: usize, node: &Node, error: Error) -> Error {
        let Lengths { past, new } = self.lengths(probe);
        error.within(format_args!("{}, with {new} new tokens after {past}", node.label()))
    }

    fn result_shapes(&mut self, probe: usize, index: usize) -> Result<Vec<Vec<usize>>> {
        let node = &self.graph.nodes[index];
        let shapes: Vec<_> = node.inputs.iter().map(|input| input.map(|id| shape_of(self.shape(probe, id)))).collect();
        let mut tensors = vec![None; node.inputs.len()];
        // Most operators need no operand's data, which spares evaluating it.
        for has_data in [false, true] {
            for (input, tensor) in node.inputs.iter().zip(&mut tensors).filter(|_| has_data) {
                let is_list = |id: &ValueId| self.shape(probe, *id).iter().product::<usize>() <= MAX_LIST;
                let list = input.filter(|id| self.from_lengths[id.index()]).filter(is_list);
                *tensor = list.map(|id| self.tensor(probe, id)).transpose()?;
            }
            let operand = |((input, shape), tensor): ((&Option<ValueId>, _), _)| {
                let (dtype, shape) = (self.graph.fact((*input)?).dtype, Option::as_deref(shape)?);
                Some(Operand { tensor: Option::as_ref(tensor).map(Tensor::view), ..Operand::shaped(dtype, shape) })
            };
            let operands: Vec<_> = node.inputs.iter().zip(&shapes).zip(&tensors).map(operand).collect();
            let results = self.operators[index].shapes(&Facts::new(&operands))?;
            let sizes = results.and_then(|all| all.iter().map(|shape| known_sizes(shape)).collect::<Option<Vec<_>>>());
            if let Some(sizes) = sizes {
                return sizes.iter().try_for_each(|shape| element_count(shape).map(drop)).map(|()| sizes);
            }
        }
        if !self.follows_from_lengths(node) {
            return refuse("the size of its result depends on the tokens");
        }
        node.outputs.iter().map(|&output| Ok(self.tensor(probe, output)?.shape().to_vec())).collect()
    }

    pub fn all(&self) -> Range<usize> {
        0..self.probes.len()
    }

    pub fn lengths(&self, probe: usize) -> Lengths {
        self.probes[probe].lengths
    }

    pub fn shape(&self, probe: usize, value: ValueId) -> &[usize] {
        &self.probes[probe].shapes[value.index()]
    }

    pub fn operator(&self, node: usize) -> &Instance {
        &self.operators[node]
    }

    pub fn maker(&self, value: ValueId) -> Option<&'a Node> {
        Some(&self.graph.nodes[self.makers[value.index()]?])
    }

    pub fn is_from_lengths(&self, value: ValueId) -> bool {
        self.from_lengths[value.index()]
    }

    pub fn follows_from_lengths(&self, node: &Node) -> bool {
        node.outputs.iter().all(|&output| self.is_from_lengths(output))
    }

    /// `None` unless at most one axis changes, in proportion to the tokens of one span.
    pub fn layout(&self, value: ValueId) -> Option<Layout> {
        let mut shape = self.shape(0, value).to_vec();
        self.all().all(|probe| self.shape(probe, value).len() == shape.len()).then_some(())?;
        let changes = |&axis: &usize| self.all().any(|probe| self.shape(probe, value)[axis] != shape[axis]);
        match (0..shape.len()).filter(changes).collect::<Vec<_>>()[..] {
            [] if matches!(self.calls, Calls::Any | Calls::First) => {
                Some(Layout { span: Span::Last, axis: None, shape })
            }
            [] => Some(Layout { span: Span::New, axis: None, shape }),
            [axis] => {
                let (span, part) = [Span::New, Span::All].into_iter().find_map(|span| {
                    let count = |probe| self.lengths(probe).positions(span).len();
                    let part = shape[axis] / count(0);
                    let fits = |probe| part.checked_mul(count(probe)) == Some(self.shape(probe, value)[axis]);
                    self.all().all(fits).then_some((span, part))
                })?;
                shape[axis] = part;
                Some(Layout { span, axis: Some(axis), shape })
            }
            _ => None,
        }
    }

    /// The data of a value that is the same in every probe, and small unless it is a constant.
    pub fn fixed(&mut self, value: ValueId) -> Option<Tensor> {
        let is_small = |layout: Layout| layout.axis.is_none() && layout.elements() <= MAX_LIST * MAX_LIST;
        (self.is_from_lengths(value) && self.layout(value).is_some_and(is_small)).then_some(())?;
        let first = self.tensor(0, value).ok()?;
        self.all().all(|probe| self.tensor(probe, value).is_ok_and(|it| it == first)).then_some(first)
    }

    /// The data of a value that follows from the lengths.
    pub fn tensor(&mut self, probe: usize, value: ValueId) -> Result<Tensor> {
        let graph = self.graph;
        // A chain of nodes may be too long to recurse along.
        let mut wanted = vec![value];
        while let Some(&next) = wanted.last() {
            if self.known(probe, next).is_some() {
                wanted.pop();
            } else if let Some(constant) = graph.value(next).constant {
                let tensor =
                    self.constants.tensor(constant).ok_or_else(|| Error::too_large("a constant is too large"))?;
                self.loaded.insert(next, tensor);
            } else {
                let Some(index) = self.makers[next.index()].filter(|_| self.is_from_lengths(next)) else {
                    return refuse(format!("'{}' depends on the tokens", graph.value(next).name));
                };
                let (node, reads) = (&graph.nodes[index], self.operators[index].role() != Role::Measure);
                let before = wanted.len();
                wanted.extend(node.operands().filter(|&operand| reads && self.known(probe, operand).is_none()));
                if wanted.len() == before {
                    let results = self.evaluate(probe, index, None).map_err(|error| self.blame(probe, node, error))?;
                    self.probes[probe].tensors.extend(node.outputs.iter().copied().zip(results));
                }
            }
        }
        self.known(probe, value).cloned().ok_or_else(|| Error::internal("a probe lost a value"))
    }

    fn known(&self, probe: usize, value: ValueId) -> Option<&Tensor> {
        self.loaded.get(&value).or_else(|| self.probes[probe].tensors.get(&value))
    }

    /// A node's first result if its first operand were this tensor. The others follow from the lengths.
    pub fn applied_to(&mut self, probe: usize, index: usize, first: &Tensor) -> Result<Tensor> {
        self.graph.nodes[index].operands().skip(1).try_for_each(|operand| self.tensor(probe, operand).map(drop))?;
        Ok(self.evaluate(probe, index, Some(first))?.swap_remove(0))
    }

    fn evaluate(&mut self, probe: usize, index: usize, first: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let measured =
            |id| View { dtype: self.graph.fact(id).dtype, shape: self.shape(probe, id), raw: Data::Bytes(&[]) };
        let view = |id| self.known(probe, id).map_or_else(|| measured(id), Tensor::view);
        let mut operands: Vec<_> = self.graph.nodes[index].inputs.iter().map(|input| input.map(view)).collect();
        operands.iter_mut().zip(first).for_each(|(operand, first)| *operand = Some(first.view()));
        let results = self.constants.evaluate(&self.operators[index], &operands, self.budget / 4)?;
        self.budget = self.budget.saturating_sub(results.iter().map(Tensor::size_bytes).sum());
        Ok(results)
    }
}
