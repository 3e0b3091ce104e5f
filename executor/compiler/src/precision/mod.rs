//! Chooses the float type of each step in a plan for a GPU.
//!
//! With [`Options::half`], products take 16 bits, and so does the work between them. Whatever the options, a 16-bit
//! product or normalisation that runs on the CPU takes FP32, which is what the CPU's kernels compute in. Inputs and
//! outputs keep their types, in blocks too.

mod choice;
mod classes;
mod needs;
mod ranges;
mod rewrite;

use millrace_ir::{Block, DType, Device, Graph, Program, Result, StepKind, ValueId};

use self::classes::{Class, Need};
use crate::halves::is_half;
use crate::passes::{Context, dead};
use crate::{Options, lower, place, shard, sizes};

/// What is to be narrowed.
#[derive(Clone, Copy)]
struct Goal {
    half: DType,
    /// Whether paged attention is the only product to narrow.
    only_cache: bool,
    /// Whether the collectives are the compiler's. Ranks may reach a program's own by different paths, and could then
    /// disagree on their types.
    exchanges: bool,
}

pub fn apply(graph: &mut Graph, context: &mut Context<'_, '_>, program: &Program, options: &Options) -> Result<()> {
    if context.policy.target.device() == Device::Cpu || (options.half.is_none() && !has_halves(graph)) {
        return Ok(());
    }
    let half = options.half.or_else(|| written_cache_type(graph));
    crate::reserve_tables(graph);
    let mut placed = lower::lower(graph.copied(), context.constants)?;
    let symbols = sizes::named_symbols(&placed, &program.inputs, &options.typical_dims);
    place::foresee(&mut placed, &symbols, context.policy, false);
    let (only_cache, exchanges) = (options.half.is_none(), !shard::is_spelled_out(&program.graph));
    let goal = half.map(|half| Goal { half, only_cache, exchanges });
    let inputs = program.inputs.iter().map(|input| &input.name).zip(&graph.inputs);
    let outputs = program.outputs.iter().map(|output| &output.name).zip(&graph.outputs);
    let state = State {
        inputs: inputs.filter(|(name, _)| options.state.iter().any(|it| it.0 == **name)).map(|it| *it.1).collect(),
        outputs: outputs.filter(|(name, _)| options.state.iter().any(|it| it.1 == **name)).map(|it| *it.1).collect(),
    };
    retype(graph, &placed, context, goal, &state, Need::Any);
    Ok(())
}

/// The outputs of a graph that are fed back to it, and the inputs that take them.
#[derive(Default)]
struct State {
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
}

/// `placed` has a step for each node, on the device that it would have as it is. `wanted` is what the outputs' readers
/// need, and the result is the same for the inputs.
fn retype(
    graph: &mut Graph,
    placed: &Block,
    context: &mut Context<'_, '_>,
    goal: Option<Goal>,
    state: &State,
    wanted: Need,
) -> Need {
    let natures: Vec<_> = graph.nodes.iter().map(|node| classes::nature(graph, node)).collect();
    let needs = needs::needs(graph, &natures, wanted, |index, node, wanted| {
        let states: Vec<_> = node.blocks.iter().map(|block| needs::carried_by(node, block)).collect();
        let blocks = node.blocks.iter_mut().zip(&placed.steps[index].blocks).zip(&states);
        blocks.map(|((block, placed), state)| retype(block, placed, context, goal, state, wanted)).max()
    });
    let on_host = placed.steps.iter().map(|step| {
        step.kind != StepKind::View && step.outputs.iter().all(|&result| placed.value(result).device == Device::Cpu)
    });
    let on_host: Vec<_> = on_host.collect();
    let choices = choice::choose(graph, context, goal, &choice::Survey::new(graph, &natures, &needs, &on_host, state));
    rewrite::rewrite(graph, context.constants, choices);
    dead::prune(graph);
    graph.inputs.iter().map(|input| needs[input.index()]).max().unwrap_or(Need::Any)
}

fn has_halves(graph: &Graph) -> bool {
    let computes_halves = |node: &millrace_ir::Node| node.outputs.iter().any(|&id| is_half(graph.fact(id).dtype));
    graph.nodes.iter().any(|node| computes_halves(node) || node.blocks.iter().any(has_halves))
}

/// The type of the keys of a decoder that was written in 16 bits. Paging draws its attention in FP32.
fn written_cache_type(graph: &Graph) -> Option<DType> {
    let last = graph.nodes.iter().position(|node| node.op.writes_resident())?;
    let mut keys = graph.nodes[last].input(1)?;
    for node in graph.nodes[..last].iter().rev() {
        if node.outputs.contains(&keys) && graph.fact(keys).dtype == DType::F32 {
            let is_between = matches!(classes::nature(graph, node).class, Class::Cast | Class::Move | Class::Follower);
            keys = node.input(0).filter(|_| is_between)?;
        }
    }
    Some(graph.fact(keys).dtype).filter(|&dtype| is_half(dtype))
}
