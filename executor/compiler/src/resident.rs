//! Finds the resident values that a graph's nodes keep their caches in.

use millrace_ir::{Block, Device, Graph, Op, ResidentValue, Result, ensure};
use millrace_ops::fused::{PagedAttention, Sliced};

/// By number. Their nodes are in the root block, and only one node both stores in a value and reads it. So the order of
/// steps changes nothing that a step reads, as long as no run has both halves of a cross attention.
pub fn declare(graph: &Graph) -> Result<Vec<ResidentValue>> {
    let mut blocks = graph.nodes.iter().flat_map(|node| &node.blocks);
    let is_nested = blocks.any(|block| crate::shard::has(block, Op::writes_resident));
    ensure!(!is_nested, "paged attention cannot be inside a branch or a loop");
    let (whole, halves): (Vec<_>, Vec<_>) =
        graph.nodes.iter().partition(|node| node.inputs.iter().all(Option::is_some));
    let mut layers: Vec<_> = whole.iter().filter_map(|node| layer_of(&node.op)).collect();
    layers.sort_by_key(|layer| layer.resident);
    let is_numbered = layers.iter().map(|layer| layer.resident).eq(0..layers.len());
    ensure!(is_numbered, "each node of paged attention needs a resident value of its own, numbered from 0");
    let layout = |it: &PagedAttention| (it.key_heads, it.depth, it.value_depth, it.has_half_cache);
    let fits = |half: PagedAttention| layers.get(half.resident).map(layout) == Some(layout(&half));
    ensure!(
        halves.iter().filter_map(|node| layer_of(&node.op)).all(fits),
        "cross attention needs the heads of its cache"
    );
    Ok(layers.iter().map(PagedAttention::resident_value).collect())
}

/// Moves the values to the device that placement has given their steps, where they keep those steps' type.
pub fn follow_steps(values: &mut [ResidentValue], root: &Block) {
    for step in root.steps.iter().filter(|step| root.device(step) != Device::Cpu) {
        if let Some(layer) = layer_of(&step.op) {
            let value = &mut values[layer.resident];
            (value.device, value.dtype) = (root.device(step), root.fact(step.outputs[0]).dtype);
        }
    }
}

/// Whether a graph's cache also holds what an encoder makes.
pub fn has_encoder(graph: &Graph) -> bool {
    graph.nodes.iter().any(|node| node.op.writes_resident() && node.input(0).is_none())
}

fn layer_of(op: &Op) -> Option<PagedAttention> {
    op.writes_resident().then(|| PagedAttention::of(&Sliced::or_whole(op).inner))?
}
