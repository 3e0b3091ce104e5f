//! Fixes what all ranks must do alike, on a graph that is still the same for all of them (C15).
//!
//! A node is *joint* if it is a collective or has one in its blocks. It is marked with the outputs that need it. From
//! then on it is never folded, inlined, merged or removed, joint steps keep their order, and a request runs exactly
//! those that are marked with one of its outputs, even where a rank has no use for their results.

use millrace_ir::{Graph, NEEDED_BY, Result, ensure};
use millrace_ops::collective::is_collective;

/// The most pairs of an output and a joint node that it needs.
const MAX_PAIRS: usize = 1 << 22;

pub fn fix(graph: &mut Graph, ranks: u32) -> Result<()> {
    fix_block(graph, ranks, 0).map(drop)
}

/// Numbers the collectives from `first`, and gives the next number.
fn fix_block(graph: &mut Graph, ranks: u32, first: i64) -> Result<i64> {
    let (mut next, mut needed_by) = (first, Vec::with_capacity(graph.nodes.len()));
    for node in &mut graph.nodes {
        let start = next;
        if is_collective(&node.op) {
            node.op.set("$ranks", i64::from(ranks));
            node.op.set("$instance", next);
            next += 1;
        }
        // Both branches of an `If` count from the same number, so ranks that take different ones can still meet.
        for block in &mut node.blocks {
            next = next.max(fix_block(block, ranks, start)?);
        }
        needed_by.push((next > start).then(Vec::new));
    }
    if next == first {
        return Ok(next);
    }

    let mut pairs = 0;
    for (first, outputs) in (0..).step_by(64).zip(graph.outputs.chunks(64)) {
        let mut wanted = vec![0u64; graph.values.len()];
        outputs.iter().enumerate().for_each(|(bit, output)| wanted[output.index()] |= 1 << bit);
        for (node, needed_by) in graph.nodes.iter().zip(&mut needed_by).rev() {
            let bits = node.outputs.iter().fold(0, |bits, output| bits | wanted[output.index()]);
            node.operands().for_each(|operand| wanted[operand.index()] |= bits);
            if let Some(needed_by) = needed_by {
                needed_by.extend((0..64i64).filter(|bit| bits >> bit & 1 == 1).map(|bit| first + bit));
                pairs += bits.count_ones() as usize;
            }
        }
        ensure!(pairs <= MAX_PAIRS, "the outputs depend on collectives in over {MAX_PAIRS} ways, which is the limit");
    }
    for (node, needed_by) in graph.nodes.iter_mut().zip(needed_by) {
        if let Some(outputs) = needed_by.filter(|outputs| !outputs.is_empty()) {
            node.op.set(NEEDED_BY, outputs);
        }
    }
    Ok(next)
}
