//! Makes one rank's graph from a program that several run together.

pub mod agreement;
mod builder;
mod choose;
mod cut;
mod heads;
mod product;
mod rewrite;
mod rules;

use std::collections::{BTreeMap, HashMap};

use millrace_ir::{ConstId, Graph, Node, Op, Result};
use millrace_ops::Role;
use millrace_ops::collective::{is_collective, is_rank};
use millrace_ops::fused::Dims;

use self::builder::Builder;
use self::product::Product;
use crate::passes::{Context, dead};

/// The most reasons that a plan gives for what is left whole.
const MAX_NOTES: usize = 16;

/// Whether the graph or a block inside it has such an operator.
pub fn has(graph: &Graph, wanted: fn(&Op) -> bool) -> bool {
    graph.nodes.iter().any(|node| wanted(&node.op) || node.blocks.iter().any(|block| has(block, wanted)))
}

/// Whether the program says for itself what each rank does.
pub fn is_spelled_out(graph: &Graph) -> bool {
    has(graph, |op| is_rank(op) || is_collective(op))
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

/// Splits the weights and the work of a program that was written for one device. Says what is left whole, and why.
pub fn shard(graph: &mut Graph, context: &mut Context<'_, '_>, rank: u32, ranks: u32) -> Result<Vec<String>> {
    let mut weights = HashMap::new();
    weigh(graph, context, &mut weights);
    let scale = Scale(weights.values().map(|weight| weight.bytes).sum());
    let mut whole_by_operator = BTreeMap::<_, usize>::new();
    let mut notes = Vec::new();
    let whole = graph.clone();
    shard_block(graph, context, (rank as usize, ranks as usize), scale, &mut notes);
    if has(graph, |op| is_collective(op) && op.name != "Broadcast") {
        agreement::fix(graph, ranks)?;
    } else {
        *graph = whole;
        notes.insert(0, "every rank runs the whole program: no product or table of weights can be split".to_owned());
    }

    let mut left = HashMap::new();
    weigh(graph, context, &mut left);
    for (_, weight) in left.into_iter().filter(|(id, weight)| weights.contains_key(id) && !weight.is_matrix) {
        *whole_by_operator.entry(weight.reader).or_default() += weight.bytes;
    }
    let heavy = whole_by_operator.into_iter().filter(|(_, bytes)| scale.is_large_share(*bytes));
    notes.extend(heavy.map(|(op, bytes)| format!("{bytes} bytes of weights are whole: {op} is not split here")));
    if notes.len() > MAX_NOTES {
        let more = notes.split_off(MAX_NOTES - 1).len();
        notes.push(format!("and {more} more"));
    }
    Ok(notes)
}

fn shard_block(
    graph: &mut Graph,
    context: &mut Context<'_, '_>,
    of: (usize, usize),
    scale: Scale,
    notes: &mut Vec<String>,
) {
    for block in graph.nodes.iter_mut().flat_map(|node| &mut node.blocks) {
        shard_block(block, context, of, scale, notes);
    }
    let (rank, ranks) = of;
    let choices = choose::choose(graph, context.constants, ranks, scale, notes);
    rewrite::rewrite(Builder { graph, constants: context.constants, rank, ranks }, choices);
    dead::remove(graph, context);
}

/// The bytes of all a program's weights, against which those that are worth an exchange are told.
#[derive(Clone, Copy)]
struct Scale(usize);

impl Scale {
    fn is_large(bytes: usize) -> bool {
        bytes >= 16 << 20
    }

    fn is_large_share(self, bytes: usize) -> bool {
        bytes > self.0 / 16
    }

    fn is_heavy(self, bytes: usize) -> bool {
        Self::is_large(bytes) || self.is_large_share(bytes)
    }
}

struct Weight {
    bytes: usize,
    /// The operator of its first reader.
    reader: String,
    is_matrix: bool,
}

fn weigh(graph: &Graph, context: &Context<'_, '_>, weights: &mut HashMap<ConstId, Weight>) {
    for node in &graph.nodes {
        for id in node.operands().filter_map(|operand| graph.value(operand).constant) {
            weights.entry(id).or_insert_with(|| Weight {
                bytes: context.constants.get(id).size_bytes(),
                reader: node.origins.first().map_or(&node.op.name, |origin| &origin.op).clone(),
                is_matrix: Product::of(graph, node).is_some(),
            });
        }
        node.blocks.iter().for_each(|block| weigh(block, context, weights));
    }
}

fn role(node: &Node) -> Option<Role> {
    Some(millrace_ops::build(&node.op, node.inputs.len(), node.outputs.len()).ok()?.role())
}

fn is_measure(node: &Node) -> bool {
    Dims::is(&node.op)
}
