//! Turns the finished graph into blocks of steps.

use std::collections::{HashMap, HashSet};

use millrace_ir::heap;
use millrace_ir::{Block, DType, Graph, Node, Origin, Region, Result, Step, StepKind, Symbol, Tensor, Value, ValueId};
use millrace_ops::{Facts, Instance, Operand, Role};

use crate::constants::Constants;
use crate::infer::MAX_ELEMENTS;
use crate::passes::transposes;
use crate::{Options, schedule, sizes};

/// Keeps only the values that are in use, numbered in the order in which they appear.
pub fn lower(graph: Graph, constants: &Constants<'_>) -> Result<Block> {
    let mut from_shapes: Vec<_> = graph.values.iter().map(|value| value.constant.is_some()).collect();
    let mut kinds = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let operator = millrace_ops::build(&node.op, node.inputs.len(), node.outputs.len())?;
        let kind = kind_of(&graph, node, operator.role(), &from_shapes);
        if matches!(kind, StepKind::Measure | StepKind::Arithmetic) {
            node.outputs.iter().for_each(|output| from_shapes[output.index()] = true);
        }
        kinds.push((kind, if kind == StepKind::Compute { row_axes(&graph, node, &operator, constants) } else { 0 }));
    }

    let Graph { values: mut old_values, nodes, inputs, outputs } = graph;
    let mut values: Vec<Value> = Vec::new();
    let mut renumbered = vec![None; old_values.len()];
    let mut keep = |id: ValueId| {
        *renumbered[id.index()].get_or_insert_with(|| {
            values.push(std::mem::take(&mut old_values[id.index()]));
            ValueId(values.len() as u32 - 1)
        })
    };
    let inputs = inputs.into_iter().map(&mut keep).collect();
    let mut steps = Vec::with_capacity(nodes.len());
    let mut position = 0;
    for (node, (kind, row_axes)) in nodes.into_iter().zip(kinds) {
        position = node.origins.first().map_or(position, |origin| origin.position);
        steps.push(Step {
            op: node.op,
            kind,
            inputs: node.inputs.into_iter().map(|input| input.map(&mut keep)).collect(),
            outputs: node.outputs.into_iter().map(&mut keep).collect(),
            blocks: node.blocks.into_iter().map(|nested| lower(nested, constants)).collect::<Result<_>>()?,
            origins: without_repeats(node.origins),
            position,
            row_axes: row_axes as u32,
            region: Some(0),
        });
    }
    let outputs = outputs.into_iter().map(&mut keep).collect();
    Ok(Block { values, inputs, outputs, steps, regions: vec![Region::default()], buffers: Vec::new() })
}

fn without_repeats(mut origins: Vec<Origin>) -> Vec<Origin> {
    let mut seen = HashSet::new();
    origins.retain(|origin| seen.insert((origin.position, origin.name.clone())));
    origins
}

fn kind_of(graph: &Graph, node: &Node, role: Role, from_shapes: &[bool]) -> StepKind {
    let count = |id| graph.fact(id).sizes()?.into_iter().try_fold(1, usize::checked_mul);
    let small = |id| graph.fact(id).dtype != DType::Text && count(id).is_some_and(|count| count <= MAX_ELEMENTS.get());
    let arithmetic = role.is_pure()
        && node.blocks.is_empty()
        && node.operands().all(|operand| from_shapes[operand.index()] && small(operand))
        && node.outputs.iter().all(|&output| small(output));
    match role {
        Role::Measure => StepKind::Measure,
        _ if arithmetic => StepKind::Arithmetic,
        Role::View => StepKind::View,
        _ if transposes::moves_nothing(graph, node) => StepKind::View,
        _ => StepKind::Compute,
    }
}

pub fn row_axes(graph: &Graph, node: &Node, operator: &Instance, constants: &Constants<'_>) -> usize {
    let values = || node.operands().chain(node.outputs.iter().copied()).map(|id| graph.value(id));
    if values().any(|value| value.fact.shape.is_none() || value.fact.dtype == DType::Text) {
        return 0;
    }
    let operand = |id| {
        let Value { fact, constant, .. } = graph.value(id);
        let tensor = constant.and_then(|id| constants.get(id).inline()).map(Tensor::view);
        Some(Operand { tensor, constant: constant.is_some(), ..Operand::shaped(fact.dtype, fact.shape.as_ref()?) })
    };
    let most =
        operator.row_axes(&Facts::new(&node.inputs.iter().map(|input| input.and_then(operand)).collect::<Vec<_>>()));
    let rows = graph.fact(node.outputs[0]).shape.as_deref().unwrap_or_default();
    let varying = values().filter(|value| value.constant.is_none()).filter_map(|value| value.fact.shape.as_ref());
    // The runtime compares the real sizes, so axes that are only likely to be equal may count too.
    let aligned =
        |(a, b): &(&millrace_ir::Dim, &millrace_ir::Dim)| a.same(b) || (a.known().is_none() && b.known().is_none());
    varying.map(|shape| shape.iter().zip(rows).take_while(aligned).count()).fold(most, usize::min)
}

/// Orders the steps and packs the arena of a block and of those inside it.
pub fn schedule(block: &mut Block, symbols: &HashMap<Symbol, usize>, options: &Options) {
    heap::reserve((block.steps.len() + block.values.len()) * crate::TABLE_BYTES);
    let typical = sizes::typical_bytes(block, symbols);
    schedule::order_steps(block, &typical, options.order, &options.priorities);
    schedule::assign_buffers(block, &typical);
    for nested in block.steps.iter_mut().flat_map(|step| &mut step.blocks) {
        schedule(nested, &HashMap::new(), options);
    }
}
