//! A block's dependencies and sizes, and a run through them that can be rewound.
//!
//! An *order* lists compute nodes only. Free nodes stay in the graph, because bypassing one would take an edge from
//! each of its producers to each of its readers.

use millrace_ir::Block;

use super::Bytes;
use super::liveness::data_read;

#[derive(Default)]
pub(super) struct Node {
    /// Its position in the block as given.
    pub step: usize,
    pub is_free: bool,
    pub before: Vec<usize>,
    pub after: Vec<usize>,
    /// The values that it reads and that die with their last reader, each once.
    pub reads: Vec<usize>,
    /// The size of its results.
    pub made: Bytes,
    /// The size of those results that outlive it.
    pub kept: Bytes,
}

pub(super) struct Dag<'a> {
    /// By position in the program, so the lower index wins a tie (M3).
    pub nodes: Vec<Node>,
    /// Every node, each after those that it depends on.
    pub topological: Vec<usize>,
    /// For each value, the nodes that have it in their `reads`.
    pub readers: Vec<Vec<usize>>,
    sizes: &'a [u64],
}

impl<'a> Dag<'a> {
    pub fn new(block: &Block, sizes: &'a [u64]) -> Self {
        let mut steps: Vec<_> = block.steps.iter().enumerate().collect();
        steps.sort_by_key(|(_, step)| (step.position, step.outputs.first()));
        let mut nodes = Vec::with_capacity(steps.len());
        let mut topological = vec![0; steps.len()];
        let mut makers = vec![None; block.values.len()];
        for (node, &(index, step)) in steps.iter().enumerate() {
            nodes.push(Node { step: index, is_free: !step.kind.has_buffers(), ..Node::default() });
            topological[index] = node;
            step.outputs.iter().for_each(|result| makers[result.index()] = Some(node));
        }
        let bases = block.bases();
        let mut is_output = vec![false; block.values.len()];
        block.outputs.iter().for_each(|output| is_output[bases[output.index()].index()] = true);

        let mut readers = vec![Vec::new(); block.values.len()];
        let predecessors = block.joint_predecessors();
        for (node, &(index, step)) in steps.iter().enumerate() {
            let joint = predecessors[index].map(|step| topological[step]);
            let before = distinct(step.operands().filter_map(|operand| makers[operand.index()]).chain(joint));
            let dies = |&value: &usize| !is_output[value] && makers[value].is_some_and(|maker| !nodes[maker].is_free);
            let reads = distinct(data_read(step, &bases).filter(dies));
            before.iter().for_each(|&maker| nodes[maker].after.push(node));
            reads.iter().for_each(|&value| readers[value].push(node));
            (nodes[node].before, nodes[node].reads) = (before, reads);
        }
        for (node, (_, step)) in nodes.iter_mut().zip(&steps).filter(|(node, _)| !node.is_free) {
            for result in step.outputs.iter().map(|result| result.index()) {
                node.made += Bytes::from(sizes[result]);
                if is_output[result] || !readers[result].is_empty() {
                    node.kept += Bytes::from(sizes[result]);
                }
            }
        }
        Self { nodes, topological, readers, sizes }
    }

    pub fn size(&self, value: usize) -> Bytes {
        self.sizes[value].into()
    }

    pub fn compute_nodes(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.nodes.len()).filter(|&node| !self.nodes[node].is_free)
    }

    pub fn peak(&self, order: &[usize]) -> Bytes {
        Progress::new(self).run_all(order)
    }

    /// The most that one step needs for its operands and results. No order peaks lower.
    pub fn largest_step(&self) -> Bytes {
        let needs = |node: &Node| node.made + node.reads.iter().map(|&value| self.size(value)).sum::<Bytes>();
        self.nodes.iter().map(needs).max().unwrap_or(0)
    }

    /// For each node, the lowest `place` among the compute nodes that follow it directly or through free ones.
    pub fn first_followers(&self, place: impl Fn(usize) -> usize) -> Vec<Option<usize>> {
        let mut first = vec![None; self.nodes.len()];
        for &node in self.topological.iter().rev() {
            let through = |&next: &usize| if self.nodes[next].is_free { first[next] } else { Some(place(next)) };
            first[node] = self.nodes[node].after.iter().filter_map(through).min();
        }
        first
    }

    /// For each compute node, its position in `order`.
    pub fn places(&self, order: &[usize]) -> Vec<usize> {
        let mut places = vec![0; self.nodes.len()];
        order.iter().enumerate().for_each(|(place, &node)| places[node] = place);
        places
    }
}

pub(super) fn distinct<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.collect();
    items.sort_unstable();
    items.dedup();
    items
}

/// A run in which every free node that can be finished is.
pub(super) struct Progress<'a> {
    dag: &'a Dag<'a>,
    finished: Vec<usize>,
    is_finished: Vec<bool>,
    /// By node, how many of those before it are unfinished.
    waiting: Vec<usize>,
    /// By value.
    readers_left: Vec<usize>,
    live: Bytes,
    work: usize,
}

impl<'a> Progress<'a> {
    pub fn new(dag: &'a Dag<'a>) -> Self {
        let mut progress = Self {
            dag,
            finished: Vec::with_capacity(dag.nodes.len()),
            is_finished: vec![false; dag.nodes.len()],
            waiting: dag.nodes.iter().map(|node| node.before.len()).collect(),
            readers_left: dag.readers.iter().map(Vec::len).collect(),
            live: 0,
            work: 0,
        };
        for (index, node) in dag.nodes.iter().enumerate() {
            if node.is_free && node.before.is_empty() {
                progress.run(index);
            }
        }
        progress
    }

    /// In running order, free nodes included.
    pub fn finished(&self) -> &[usize] {
        &self.finished
    }

    pub fn is_finished(&self, node: usize) -> bool {
        self.is_finished[node]
    }

    pub fn is_ready(&self, node: usize) -> bool {
        self.waiting[node] == 0 && !self.is_finished[node]
    }

    pub fn readers_left(&self, value: usize) -> usize {
        self.readers_left[value]
    }

    /// The bytes that are live between steps.
    pub fn live(&self) -> Bytes {
        self.live
    }

    /// The nodes and edges visited so far, rewound or not.
    pub fn work(&self) -> usize {
        self.work
    }

    /// Runs a ready node and the free ones that it releases. Returns the bytes that are live during it.
    pub fn run(&mut self, node: usize) -> Bytes {
        debug_assert!(self.is_ready(node));
        let dag = self.dag;
        let during = self.live + dag.nodes[node].made;
        let mut cursor = self.finished.len();
        self.finished.push(node);
        while let Some(&index) = self.finished.get(cursor) {
            cursor += 1;
            let node = &dag.nodes[index];
            self.is_finished[index] = true;
            self.work += 1 + node.reads.len() + node.after.len();
            self.live += node.kept;
            for &value in &node.reads {
                self.readers_left[value] -= 1;
                if self.readers_left[value] == 0 {
                    self.live -= dag.size(value);
                }
            }
            for &next in &node.after {
                self.waiting[next] -= 1;
                if self.waiting[next] == 0 && dag.nodes[next].is_free {
                    self.finished.push(next);
                }
            }
        }
        during
    }

    /// Returns the peak during these nodes.
    pub fn run_all(&mut self, order: &[usize]) -> Bytes {
        order.iter().map(|&node| self.run(node)).max().unwrap_or(0)
    }

    /// Goes back to when `count` nodes were finished.
    pub fn rewind(&mut self, count: usize) {
        for index in self.finished.drain(count..).rev() {
            let node = &self.dag.nodes[index];
            self.is_finished[index] = false;
            node.after.iter().for_each(|&next| self.waiting[next] += 1);
            for &value in &node.reads {
                if self.readers_left[value] == 0 {
                    self.live += self.dag.size(value);
                }
                self.readers_left[value] += 1;
            }
            self.live -= node.kept;
        }
    }
}
