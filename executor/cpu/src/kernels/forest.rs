//! Tree ensembles. Eight walks go in step and without branches, so that the waits of one hide behind the others.
//!
//! The eight are rows in one tree where there are enough rows, and otherwise trees for one row. Either way a row's
//! weights are gathered in the order of the trees.

use millrace_ir::{Op, Result, Threshold};
use millrace_ops::ml::forest::{Forest, Key, Node, Tables};
use millrace_ops::{Attributes, Inputs, Output};
use millrace_runtime::Kernel;

use crate::Cpu;
use crate::interrupt;
use crate::memory::admit_scratch;

const LANES: usize = 8;
/// One step down a tree takes about as long as this many multiply-adds of a product.
const STEP_WORK: usize = 32;
/// The keys and sums of the rows that pass through each tree together stay in the second-level cache.
const BLOCK_BYTES: Threshold = Threshold::new(192 << 10, 1);
/// Work between two questions whether the request is still wanted.
const SLAB_WORK: Threshold = Threshold::new(1 << 30, 1);

struct Walker {
    cpu: Cpu,
    forest: Forest,
    /// The roots of the trees in eights, and the greatest depth among each.
    groups: Vec<([usize; LANES], u32)>,
    /// The most work that a row can take.
    row_work: usize,
    /// A multiple of `LANES`. Small trees leave the keys in the first-level cache, and large ones are worth more rows.
    block_rows: usize,
}

pub fn choose(cpu: Cpu, op: &Op) -> Option<Box<dyn Kernel>> {
    let forest = Forest::read(&mut Attributes::new(op, 1)).ok()?;
    let walker = if forest.is_wide() { Walker::new::<u64>(cpu, forest) } else { Walker::new::<u32>(cpu, forest) };
    Some(Box::new(walker?))
}

impl Kernel for Walker {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let predict = if self.forest.is_wide() { Self::predict::<u64> } else { Self::predict::<u32> };
        predict(self, operands, &mut results[0])
    }
}

impl Walker {
    /// `None` unless every walk stays among the nodes and the columns, which [`descend`] relies on.
    fn new<K: Key>(cpu: Cpu, forest: Forest) -> Option<Self> {
        let tables = forest.tables::<K>();
        let Tables { nodes, trees, features, .. } = tables;
        let stays = |&[_, span, column, next]: &Node<K>| {
            column.index() < features.len() && next.index() < nodes.len() - usize::from(span != K::HIGHEST)
        };
        if trees.is_empty() || !nodes.iter().all(stays) || trees.iter().any(|tree| tree[0] as usize >= nodes.len()) {
            return None;
        }
        let groups = trees.chunks(LANES).map(|trees| {
            let depth = trees.iter().map(|tree| tree[1]).max().unwrap_or(0);
            (std::array::from_fn(|lane| trees[lane % trees.len()][0] as usize), depth)
        });
        let row_work = STEP_WORK * (trees.iter().map(|tree| tree[1] as usize + 1).sum::<usize>() + features.len());
        let row_bytes = features.len() * size_of::<K>() + tables.sums_len() * size_of::<f64>();
        let block_rows =
            (nodes.len() / trees.len()).max(64).min(BLOCK_BYTES.get() / row_bytes).max(1).next_multiple_of(LANES);
        Some(Self { cpu, groups: groups.collect(), row_work, block_rows, forest })
    }

    fn predict<K: Key>(&self, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let (tables, x) = (self.forest.tables::<K>(), operands.get(0)?);
        let (width, targets) = (x.shape[1], tables.targets());
        let doubles = self.block_rows.min(x.shape[0]).saturating_mul(tables.sums_len() + tables.features.len());
        admit_scratch(result, doubles.saturating_mul(2), self.cpu.threads().min(x.shape[0].div_ceil(LANES)))?;
        let slab_rows = (SLAB_WORK.get() / self.row_work).max(1).next_multiple_of(LANES);
        let slabs =
            x.data::<K::Feature>().chunks(slab_rows * width).zip(result.data()?.chunks_mut(slab_rows * targets));
        for (x, out) in slabs {
            let (rows, grouped) = (x.len() / width, x.len() / width / LANES * LANES);
            if interrupt::stops_after(rows.saturating_mul(self.row_work)) {
                break;
            }
            let (out, rest) = out.split_at_mut(grouped * targets);
            if grouped > 0 {
                // Few tasks, since each takes every tree through the cache again.
                let work = rows * self.row_work;
                let each =
                    grouped.div_ceil(self.cpu.pool.threads_for(work)).min(self.block_rows).next_multiple_of(LANES);
                self.cpu.pool.split(out, each * targets, work, &|first, out| {
                    let blocks = x[first * each * width..].chunks(each * width).zip(out.chunks_mut(each * targets));
                    blocks.for_each(|(x, out)| by_rows(tables, x, width, out));
                });
            }
            for (row, out) in x[grouped * width..].chunks_exact(width).zip(rest.chunks_exact_mut(targets)) {
                self.by_trees(tables, row, out);
            }
        }
        Ok(())
    }

    fn by_trees<K: Key>(&self, tables: Tables<'_, K>, row: &[K::Feature], out: &mut [K::Feature]) {
        let keys: Vec<_> = tables.features.iter().map(|&feature| K::of(row[feature as usize])).collect();
        let mut leaves = vec![[K::ZERO; LANES]; self.groups.len()];
        self.cpu.pool.split(&mut leaves, 1, self.row_work, &|first, leaves| {
            for (leaves, &(roots, depth)) in leaves.iter_mut().zip(&self.groups[first..]) {
                // SAFETY: `new` checked the forest, and there is a key for each column.
                *leaves =
                    unsafe { descend(tables.nodes, roots, depth, |_, column| *keys.as_ptr().wrapping_add(column)) };
            }
        });
        if interrupt::has_stopped() {
            return;
        }
        let (leaves, mut sums) = (&leaves.as_flattened()[..tables.trees.len()], vec![0.0; tables.sums_len()]);
        tables.start(&mut sums);
        if tables.leaves_hold_weights() && tables.targets() == 1 {
            // The same sum, kept in a register.
            sums[0] = leaves.iter().fold(0.0, |sum, leaf| sum + leaf.as_weight());
        } else {
            leaves.iter().zip(tables.trees).for_each(|(&leaf, tree)| tables.count(leaf, tree[2], &mut sums));
        }
        tables.finish(&sums, out);
    }
}

/// Scores as many rows of `x` as `out` has, which is a multiple of `LANES`.
fn by_rows<K: Key>(tables: Tables<'_, K>, x: &[K::Feature], width: usize, out: &mut [K::Feature]) {
    let (rows, columns, sums_len) = (out.len() / tables.targets(), tables.features.len(), tables.sums_len());
    let mut keys: Vec<[K; LANES]> = Vec::with_capacity(rows / LANES * columns);
    for x in x[..rows * width].chunks_exact(LANES * width) {
        let column = |&feature: &u32| std::array::from_fn(|lane| K::of(x[lane * width + feature as usize]));
        keys.extend(tables.features.iter().map(column));
    }
    let mut sums = vec![0.0; rows * sums_len];
    tables.start(&mut sums);
    for &[root, depth, target] in tables.trees {
        for (keys, sums) in keys.chunks_exact(columns).zip(sums.chunks_exact_mut(LANES * sums_len)) {
            let roots = [root as usize; LANES];
            // SAFETY: as in `by_trees`.
            let leaves = unsafe {
                descend(tables.nodes, roots, depth, |lane, column| (*keys.as_ptr().wrapping_add(column))[lane])
            };
            for (lane, leaf) in leaves.into_iter().enumerate() {
                tables.count(leaf, target, &mut sums[lane * sums_len..]);
            }
        }
    }
    for (sums, out) in sums.chunks_exact(sums_len).zip(out.chunks_exact_mut(tables.targets())) {
        tables.finish(sums, out);
    }
}

/// Walks from eight nodes until all are at leaves, and gives what those hold. `key` takes a lane and a column.
///
/// # Safety
/// The nodes must lead only to each other, and the walks must start among them.
#[inline(always)]
unsafe fn descend<K: Key>(
    nodes: &[Node<K>],
    mut at: [usize; LANES],
    depth: u32,
    key: impl Fn(usize, usize) -> K,
) -> [K; LANES] {
    // SAFETY: the caller's duty.
    let node = |at: usize| unsafe { &*nodes.as_ptr().wrapping_add(at) };
    for _ in 0..depth {
        let mut spans = K::HIGHEST;
        for (lane, at) in at.iter_mut().enumerate() {
            let &[low, span, column, next] = node(*at);
            spans = spans & span;
            *at = next.index().wrapping_add(usize::from(key(lane, column.index()).minus(low) > span));
        }
        if spans == K::HIGHEST {
            break;
        }
    }
    at.map(|at| node(at)[0])
}
