//! Makes one rank's graph from a program that several run together.

pub mod agreement;

use millrace_ir::{Graph, Op};
use millrace_ops::collective::is_rank;

/// Whether the graph or a block inside it has such an operator.
pub fn has(graph: &Graph, wanted: fn(&Op) -> bool) -> bool {
    graph.nodes.iter().any(|node| wanted(&node.op) || node.blocks.iter().any(|block| has(block, wanted)))
}

/// Gives `Rank` its value, which inference then folds.
pub fn specialise(graph: &mut Graph, rank: u32) {
    for node in &mut graph.nodes {
        if is_rank(&node.op) {
            node.op.set("$rank", i64::from(rank));
        }
        node.blocks.iter_mut().for_each(|block| specialise(block, rank));
    }
}
