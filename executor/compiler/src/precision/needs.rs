//! What must stay in FP32 for the sake of those that read it.

use millrace_ir::{Graph, Node, ValueId};
use millrace_ops::fused::RESIDUAL;

use super::State;
use super::classes::{Class, Nature, Need};
use crate::infer::capture_count;

/// By value. `of_blocks` is given each node, its index and what its results need, and says what its blocks need.
pub fn needs(
    graph: &mut Graph,
    natures: &[Nature],
    wanted: Need,
    mut of_blocks: impl FnMut(usize, &mut Node, Need) -> Option<Need>,
) -> Vec<Need> {
    let mut needs = vec![Need::Any; graph.values.len()];
    graph.outputs.iter().for_each(|output| needs[output.index()] = wanted);
    for (index, (node, nature)) in graph.nodes.iter_mut().zip(natures).enumerate().rev() {
        let own = node.outputs.iter().map(|result| needs[result.index()]).max().unwrap_or(Need::Any);
        let passed = match nature.class {
            Class::Product | Class::Measure => Need::Any,
            _ => of_blocks(index, node, own).unwrap_or(own),
        };
        for (position, operand) in node.inputs.iter().enumerate().filter_map(|(at, id)| Some((at, (*id)?))) {
            if graph.values[operand.index()].fact.dtype.is_float() {
                let need = &mut needs[operand.index()];
                *need = passed.max(nature.asks[position.min(1)]).max(*need);
            }
        }
    }
    needs
}

/// What one turn of a `Loop` or a `Scan` hands to the next.
pub fn carried_by(node: &Node, block: &Graph) -> State {
    let own = block.inputs.len() - capture_count(node);
    let (first_input, first_output, count) = match node.op.standard_name() {
        "Loop" => (2, 1, own.saturating_sub(2)),
        "Scan" => (0, 0, own.saturating_sub(node.op.int("num_scan_inputs").unwrap_or(0) as usize)),
        _ => return State::default(),
    };
    let part = |values: &[ValueId], first| values.iter().copied().skip(first).take(count).collect();
    State { inputs: part(&block.inputs, first_input), outputs: part(&block.outputs, first_output) }
}

/// How a node stands to the state. Rounding errors would pile up in one that both reads and feeds it.
#[derive(Clone, Copy)]
pub struct Feedback {
    /// Its results reach a state output, and no product multiplies them on the way.
    pub feeds: bool,
    pub reads: bool,
}

/// By node.
pub fn feedback(graph: &Graph, natures: &[Nature], state: &State) -> Vec<Feedback> {
    let marked = |values: &[ValueId]| {
        let mut marks = vec![false; graph.values.len()];
        values.iter().for_each(|value| marks[value.index()] = true);
        marks
    };
    let (mut feeds, mut holds) = (marked(&state.outputs), marked(&state.inputs));
    for (node, nature) in graph.nodes.iter().zip(natures).rev() {
        if nature.class != Class::Measure && node.outputs.iter().any(|result| feeds[result.index()]) {
            let multiplied = if nature.class == Class::Product { RESIDUAL } else { 0 };
            node.inputs.iter().skip(multiplied).flatten().for_each(|operand| feeds[operand.index()] = true);
        }
    }
    let of_node = |(node, nature): (&Node, &Nature)| {
        let feeds = node.outputs.iter().any(|result| feeds[result.index()]);
        let reads = nature.class != Class::Measure && node.operands().any(|operand| holds[operand.index()]);
        let passes_on = reads && (feeds || nature.class != Class::Product);
        node.outputs.iter().for_each(|result| holds[result.index()] = passes_on);
        Feedback { feeds, reads }
    };
    graph.nodes.iter().zip(natures).map(of_node).collect()
}
