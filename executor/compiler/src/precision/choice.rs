//! Decides which nodes change their type.

use std::collections::HashSet;

use millrace_ir::{DType, Fact, Graph, Node, Op, RESIDENT, Value, ValueId};
use millrace_ops::fused::{ChannelsLast, Linear, Lookup, RESIDUAL};
use millrace_ops::{Role, Types};

use super::classes::{Class, Nature, Need, shares_type};
use super::needs::{Feedback, feedback};
use super::ranges::{Range, ranges};
use super::{Goal, State};
use crate::halves::is_half;
use crate::passes::Context;

/// A node in other types.
pub struct Retyped {
    pub op: Op,
    pub operands: Vec<Option<DType>>,
    pub results: Vec<DType>,
}

pub enum Choice {
    Keep,
    /// Readers that stay in FP32 get its results widened.
    Narrow(Retyped),
    /// It is done in either type for which it has readers, which spares a cast and changes no number.
    Both(Retyped),
    /// Its results are rounded at once, as they were.
    Widen(Retyped),
}

/// What is known of a graph's nodes before any type is chosen.
pub struct Survey<'a> {
    natures: &'a [Nature],
    /// By node, the most that its results need.
    needs: Vec<Need>,
    on_host: &'a [bool],
    feedback: Vec<Feedback>,
}

impl<'a> Survey<'a> {
    pub fn new(graph: &Graph, natures: &'a [Nature], needs: &[Need], on_host: &'a [bool], state: &State) -> Self {
        let need = |node: &Node| node.outputs.iter().map(|result| needs[result.index()]).max().unwrap_or(Need::Any);
        Self {
            natures,
            needs: graph.nodes.iter().map(need).collect(),
            on_host,
            feedback: feedback(graph, natures, state),
        }
    }

    fn may_narrow(&self, index: usize, node: &Node, range: Range, goal: Goal) -> bool {
        let (nature, need, Feedback { feeds, reads }) = (&self.natures[index], self.needs[index], self.feedback[index]);
        let is_safe = !self.on_host[index] && range == Range::Fits && !(feeds && reads);
        match nature.class {
            // All ranks must agree, so this rests on nothing that differs between them.
            Class::Collective => {
                goal.exchanges && !goal.only_cache && need == Need::Any && range < Range::Grown && !feeds
            }
            Class::Product if goal.only_cache && !node.op.writes_resident() => false,
            Class::Product => is_safe && need < Need::FromProduct && !nature.observes_itself,
            Class::Table if goal.only_cache => false,
            Class::Table | Class::Follower | Class::Move => {
                is_safe && need == Need::Any && nature.asks == [Need::Any; 2]
            }
            Class::Cast => !self.on_host[index],
            Class::Measure | Class::Other => false,
        }
    }
}

/// By node.
pub fn choose(graph: &Graph, context: &mut Context<'_, '_>, goal: Option<Goal>, survey: &Survey<'_>) -> Vec<Choice> {
    let mut choices = match goal {
        Some(goal) => narrowings(graph, context, goal, survey),
        None => graph.nodes.iter().map(|_| Choice::Keep).collect(),
    };
    for ((choice, node), _) in choices.iter_mut().zip(&graph.nodes).zip(survey.on_host).filter(|it| *it.1) {
        if let Some(wide) = widened(graph, node) {
            *choice = Choice::Widen(wide);
        }
    }
    choices
}

fn narrowings(graph: &Graph, context: &mut Context<'_, '_>, goal: Goal, survey: &Survey<'_>) -> Vec<Choice> {
    let ranges = ranges(graph, survey.natures, context.constants, goal.half);
    let offer = |(index, node): (usize, &Node)| {
        let class = survey.natures[index].class;
        survey.may_narrow(index, node, ranges[index], goal).then(|| narrowed(graph, context, node, class, goal.half))?
    };
    let mut offers: Vec<_> = graph.nodes.iter().enumerate().map(offer).collect();
    // Nodes that share a resident value must agree on its type.
    let refused = graph.nodes.iter().zip(&offers).filter(|(_, offer)| offer.is_none());
    let wide_caches: HashSet<_> = refused.filter_map(|(node, _)| node.op.int(RESIDENT)).collect();
    for (node, offer) in graph.nodes.iter().zip(&mut offers) {
        offer.take_if(|_| node.op.int(RESIDENT).is_some_and(|cache| wide_caches.contains(&cache)));
    }
    let wanted = read_by_products(graph, survey.natures, &offers);
    let softmaxes = graph.nodes.iter().filter(|node| node.op.is("Softmax") || node.op.is("LogSoftmax"));
    let scores: HashSet<_> = softmaxes.filter_map(|node| node.input(0)).collect();
    let unoffered = graph.nodes.iter().zip(&offers).filter(|(node, it)| it.is_none() && Linear::of(&node.op).is_some());
    let wide_matrices: HashSet<_> = unoffered.filter_map(|(node, _)| graph.value(node.input(1)?).constant).collect();

    // By value, whether it descends from a product or a table.
    let mut descends = vec![false; graph.values.len()];
    let choose = |((node, nature), offer): ((&Node, &Nature), Option<Retyped>)| {
        let Some(&result) = node.outputs.first() else { return Choice::Keep };
        let is_wanted = node.outputs.iter().any(|result| wanted[result.index()]);
        // A table in blocks gives FP32, which its readers cast once.
        descends[result.index()] = nature.class == Class::Table && is_wanted;
        let Some(offer) = offer else { return Choice::Keep };
        let data: Vec<_> = changed(graph, node, &offer).filter(|it| graph.value(it.1).constant.is_none()).collect();
        let foreign = Vec::from_iter(data.iter().filter(|it| !descends[it.1.index()]).map(|it| it.0));
        let follows = foreign.len() < data.len();
        // What else is added to scores is a mask, whose numbers may be vast.
        let first_addend = if nature.class == Class::Product { RESIDUAL } else { 0 };
        let adds_mask = scores.contains(&result) && foreign.iter().any(|&position| position >= first_addend);
        let constant = node.input(0).and_then(|id| graph.value(id).constant);
        let narrows = match nature.class {
            Class::Collective => true,
            _ if adds_mask => false,
            Class::Product => true,
            // A table that a product holds in FP32 is not held again.
            Class::Table => is_wanted && !constant.is_some_and(|table| wide_matrices.contains(&table)),
            Class::Cast if graph.fact(result).dtype == DType::F32 => {
                descends[result.index()] = node.input(0).is_some_and(|id| graph.fact(id).dtype == goal.half);
                return if is_wanted || descends[result.index()] { Choice::Both(offer) } else { Choice::Keep };
            }
            Class::Move if data.is_empty() && is_wanted => return Choice::Both(offer),
            // After the last product, only moves go on in 16 bits.
            Class::Move | Class::Cast => follows && (is_wanted || foreign.is_empty()),
            _ => follows && is_wanted,
        };
        if !narrows {
            return Choice::Keep;
        }
        node.outputs.iter().zip(&offer.results).for_each(|(id, &dtype)| descends[id.index()] = dtype == goal.half);
        Choice::Narrow(offer)
    };
    graph.nodes.iter().zip(survey.natures).zip(offers).map(choose).collect()
}

/// The operands that would change their type, with their positions.
fn changed<'a>(graph: &'a Graph, node: &'a Node, to: &'a Retyped) -> impl Iterator<Item = (usize, ValueId)> + 'a {
    let operands = node.inputs.iter().enumerate().filter_map(|(position, id)| Some((position, (*id)?)));
    operands.filter(|&(position, id)| to.operands[position] != Some(graph.fact(id).dtype))
}

/// By value, whether a 16-bit product would read it, or what nodes that can follow make of it.
fn read_by_products(graph: &Graph, natures: &[Nature], offers: &[Option<Retyped>]) -> Vec<bool> {
    let mut wanted = vec![false; graph.values.len()];
    for ((node, nature), offer) in graph.nodes.iter().zip(natures).zip(offers).rev() {
        if let Some(offer) = offer
            && (matches!(nature.class, Class::Product | Class::Collective)
                || node.outputs.iter().any(|result| wanted[result.index()]))
        {
            changed(graph, node, offer).for_each(|(_, operand)| wanted[operand.index()] = true);
        }
    }
    wanted
}

/// The node in 16 bits, if the target has a kernel for that.
fn narrowed(graph: &Graph, context: &Context<'_, '_>, node: &Node, class: Class, half: DType) -> Option<Retyped> {
    let (first, result) = (graph.fact(node.operands().next()?).dtype, graph.fact(*node.outputs.first()?).dtype);
    let op = match Lookup::of(&node.op) {
        Some(Lookup { blocks: None, .. }) => Op::new("Gather"),
        _ if class == Class::Cast && (first == half || result == half) => Op::new("Identity"),
        _ if class == Class::Cast => Op::new("Cast").with("to", half.onnx_code()),
        _ => node.op.clone(),
    };
    (result == DType::F32 || (class == Class::Cast && (first, result) == (DType::F32, half))).then_some(())?;
    let retyped = with_types(graph, node, op, |position, value| match value.fact.dtype {
        DType::F32 if shares_type(&node.op, position) => half,
        // Weights that were saved in the other 16-bit type.
        dtype if is_half(dtype) && value.constant.is_some() && class != Class::Cast => half,
        dtype => dtype,
    })?;
    let values = node.inputs.iter().zip(&retyped.operands).map(|(id, dtype)| {
        let (value, dtype) = (graph.value((*id)?), (*dtype)?);
        Some(Value { fact: Fact { dtype, ..value.fact.clone() }, constant: value.constant, ..Value::default() })
    });
    let values: Vec<_> = values.collect();
    let is_view = millrace_ops::build(&retyped.op, values.len(), node.outputs.len()).ok()?.role() == Role::View;
    let operands: Vec<_> = values.iter().map(Option::as_ref).collect();
    (retyped.results[0] == half && (is_view || context.policy.target.supports(&retyped.op, &operands)))
        .then_some(retyped)
}

/// A 16-bit node in FP32, if it is of a kind whose kernel on the CPU repays the casts.
fn widened(graph: &Graph, node: &Node) -> Option<Retyped> {
    let (op, is_linear) = (&node.op, Linear::of(&node.op).is_some());
    let has_kernel = is_linear
        || ChannelsLast::of(op).is_some()
        || op.is_fused("Attention")
        || op.writes_resident()
        || matches!(op.standard_name(), "MatMul" | "Softmax" | "LayerNormalization" | "RMSNormalization");
    (has_kernel && is_half(graph.fact(*node.outputs.first()?).dtype)).then_some(())?;
    // The CPU widens a matrix as it multiplies.
    with_types(graph, node, op.clone(), |position, value| match value.fact.dtype {
        dtype if is_half(dtype) && !(is_linear && position == 1) => DType::F32,
        dtype => dtype,
    })
}

fn with_types(graph: &Graph, node: &Node, op: Op, dtype: impl Fn(usize, &Value) -> DType) -> Option<Retyped> {
    let operands = node.inputs.iter().enumerate().map(|(position, id)| Some(dtype(position, graph.value((*id)?))));
    let operands: Vec<_> = operands.collect();
    let operator = millrace_ops::build(&op, operands.len(), node.outputs.len()).ok()?;
    Some(Retyped { results: operator.types(&Types::new(&operands, &[])).ok()?, op, operands })
}
