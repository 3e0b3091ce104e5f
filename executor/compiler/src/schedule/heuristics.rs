//! Orders that take one pass over the graph (M2, M7).

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::dag::{Dag, Progress};

pub(super) fn program(dag: &Dag) -> Vec<usize> {
    by_priority(dag, |_| 0)
}

/// `priority` takes a step's position in the block as given.
pub(super) fn by_priority(dag: &Dag, priority: impl Fn(usize) -> i64) -> Vec<usize> {
    let ranks: Vec<_> = dag.nodes.iter().map(|node| priority(node.step).into()).collect();
    let mut ready = Ready::new(dag, ranks);
    std::iter::from_fn(|| ready.run_lowest()).collect()
}

/// Always takes the ready step that adds least to the live bytes.
pub(super) fn least_growth(dag: &Dag) -> Vec<usize> {
    let mut ready = Ready::new(dag, dag.nodes.iter().map(|node| node.kept.cast_signed()).collect());
    let mut is_credited = vec![false; dag.readers.len()];
    let mut credit_last_reader = |ready: &mut Ready, value: usize| {
        if ready.progress.readers_left(value) == 1
            && !std::mem::replace(&mut is_credited[value], true)
            && let Some(&last) = dag.readers[value].iter().find(|&&reader| !ready.progress.is_finished(reader))
        {
            ready.ranks[last] -= dag.size(value).cast_signed();
            ready.offer(last);
        }
    };
    (0..dag.readers.len()).for_each(|value| credit_last_reader(&mut ready, value));
    let (mut order, mut seen) = (Vec::new(), 0);
    while let Some(node) = ready.run_lowest() {
        order.push(node);
        while let Some(&finished) = ready.progress.finished().get(seen) {
            seen += 1;
            dag.nodes[finished].reads.iter().for_each(|&value| credit_last_reader(&mut ready, value));
        }
    }
    order
}

/// The ready nodes by rank. A rank may fall, which leaves a stale entry that comes up after its node has run.
struct Ready<'a> {
    dag: &'a Dag<'a>,
    progress: Progress<'a>,
    ranks: Vec<i128>,
    queue: BinaryHeap<Reverse<(i128, usize)>>,
}

impl<'a> Ready<'a> {
    fn new(dag: &'a Dag<'a>, ranks: Vec<i128>) -> Self {
        let mut ready = Self { dag, progress: Progress::new(dag), ranks, queue: BinaryHeap::new() };
        dag.compute_nodes().for_each(|node| ready.offer(node));
        ready
    }

    fn offer(&mut self, node: usize) {
        if self.progress.is_ready(node) {
            self.queue.push(Reverse((self.ranks[node], node)));
        }
    }

    fn run_lowest(&mut self) -> Option<usize> {
        let Reverse((_, node)) =
            std::iter::from_fn(|| self.queue.pop()).find(|Reverse((_, node))| self.progress.is_ready(*node))?;
        let start = self.progress.finished().len();
        self.progress.run(node);
        for index in start..self.progress.finished().len() {
            self.dag.nodes[self.progress.finished()[index]].after.iter().for_each(|&next| self.offer(next));
        }
        Some(node)
    }
}

/// Orders that walk back from the last steps, and so run each branch just before its first reader (M5).
pub(super) struct Walks<'a> {
    dag: &'a Dag<'a>,
    /// By node, the most compute nodes on a path that ends with it.
    pub depths: Vec<usize>,
    /// By node, the one whose place it takes in a tie: itself, or for a free node its deepest compute ancestor.
    pub proxies: Vec<usize>,
    /// The compute nodes that no other depends on.
    leaves: Vec<usize>,
}

impl<'a> Walks<'a> {
    pub fn new(dag: &'a Dag<'a>) -> Self {
        let mut depths = vec![0; dag.nodes.len()];
        let mut proxies: Vec<_> = (0..dag.nodes.len()).collect();
        for &index in &dag.topological {
            let node = &dag.nodes[index];
            let deepest = node.before.iter().map(|&maker| (depths[maker], Reverse(proxies[maker]))).max();
            let (depth, Reverse(proxy)) = deepest.unwrap_or((0, Reverse(index)));
            (depths[index], proxies[index]) = if node.is_free { (depth, proxy) } else { (depth + 1, index) };
        }
        let followers = dag.first_followers(|node| node);
        let leaves = dag.compute_nodes().filter(|&node| followers[node].is_none()).collect();
        Self { dag, depths, proxies, leaves }
    }

    pub fn deepest_operand_first(&self) -> Vec<usize> {
        self.walk(self.leaves.iter().copied(), |node| (Reverse(self.depths[node]), self.proxies[node]))
    }

    pub fn earliest_operand_first(&self) -> Vec<usize> {
        self.walk(self.leaves.iter().copied(), |node| self.proxies[node])
    }

    /// ONNX Runtime's default order.
    pub fn latest_operand_first(&self) -> Vec<usize> {
        self.walk(self.leaves.iter().copied().rev(), |node| Reverse(self.proxies[node]))
    }

    /// Runs each root in turn after what it still needs, taking operands from the lowest rank up.
    pub fn walk<R: Ord>(&self, roots: impl Iterator<Item = usize>, rank: impl Fn(usize) -> R) -> Vec<usize> {
        let nodes = &self.dag.nodes;
        let mut is_entered = vec![false; nodes.len()];
        let (mut order, mut stack) = (Vec::new(), Vec::new());
        for root in roots {
            stack.push((root, false));
            while let Some((node, has_operands)) = stack.pop() {
                if has_operands {
                    order.extend((!nodes[node].is_free).then_some(node));
                } else if !std::mem::replace(&mut is_entered[node], true) {
                    stack.push((node, true));
                    let start = stack.len();
                    stack.extend(nodes[node].before.iter().map(|&maker| (maker, false)));
                    stack[start..].sort_unstable_by_key(|&(maker, _)| Reverse((rank(maker), maker)));
                }
            }
        }
        order
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{greedy_trap, two_branches};
    use super::*;

    #[test]
    fn least_growth_counts_what_a_step_frees() {
        let sketch = two_branches([8, 12, 5, 14]);
        assert_eq!(least_growth(&Dag::new(&sketch.block, &sketch.sizes)), [2, 0, 1, 3, 4]);
    }

    #[test]
    fn least_growth_falls_into_the_greedy_trap() {
        let trap = greedy_trap();
        let dag = Dag::new(&trap.block, &trap.sizes);
        assert_eq!(dag.peak(&least_growth(&dag)), 17);
    }
}
