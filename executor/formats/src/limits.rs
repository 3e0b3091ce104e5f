//! What keeps a small file from becoming a large graph.

use millrace_ir::heap;
use millrace_ir::{Attribute, MAX_RANK, Result, ensure};

use crate::written::Node;

/// The most nodes in a program, counting those in blocks, function calls and what the calls expand to.
pub(crate) const MAX_NODES: usize = 1_000_000;

/// How deep blocks may nest, and how deep function calls may.
pub(crate) const MAX_DEPTH: usize = 16;

/// An upload may expand to this many bytes, plus `EXPANSION` times its own size.
const BASE_BYTES: usize = 256 << 20;
const EXPANSION: usize = 16;

/// The most that one stage's tables take for each node.
const TABLE_BYTES: usize = 768;

/// What a node's first attribute costs: a B-tree allocates eleven entries at once.
pub(crate) const ATTRIBUTE_MAP_BYTES: usize = 11 * size_of::<(String, Attribute)>();

pub(crate) struct Allowance {
    nodes: usize,
    bytes: usize,
    most_bytes: usize,
}

impl Allowance {
    pub fn new(upload_bytes: usize) -> Self {
        Self { nodes: 0, bytes: 0, most_bytes: upload_bytes.saturating_mul(EXPANSION).saturating_add(BASE_BYTES) }
    }

    /// Charges the tables that a stage is about to make of all the nodes.
    pub fn reserve_tables(&self) {
        heap::reserve(self.nodes * TABLE_BYTES);
    }

    pub fn spend_nodes(&mut self, count: usize) -> Result<()> {
        self.nodes += count;
        check_nodes(self.nodes)?;
        heap::reserve_for::<Node>(count);
        Ok(())
    }

    /// For bytes that are about to be allocated.
    pub fn spend_bytes(&mut self, count: usize) -> Result<()> {
        self.count_bytes(count).map(|()| heap::reserve(count))
    }

    pub fn count_bytes(&mut self, count: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(count);
        ensure!(
            self.bytes <= self.most_bytes,
            "the program expands to more than {} MiB, and the limit is {} MiB plus {EXPANSION} times the upload's size",
            self.most_bytes >> 20,
            BASE_BYTES >> 20
        );
        Ok(())
    }
}

pub(crate) fn check_nodes(count: usize) -> Result<()> {
    ensure!(count <= MAX_NODES, "the program has more than the limit of {MAX_NODES} nodes");
    Ok(())
}

pub(crate) fn check_depth(depth: usize, of: &str) -> Result<()> {
    ensure!(depth <= MAX_DEPTH, "{of} are nested deeper than the limit of {MAX_DEPTH}");
    Ok(())
}

pub(crate) fn check_rank(rank: usize) -> Result<()> {
    ensure!(rank <= MAX_RANK, "the shape has {rank} axes, and the limit is {MAX_RANK}");
    Ok(())
}
