//! Lays a tree ensemble out as a [`Forest`]. Nodes may share children, and none is copied more than once a parent.

use std::ops::Range;

use millrace_ir::{Result, Tensor, ensure};

use super::forest::{Aggregate, Forest, Key};
use crate::number::Number;

/// Trees may share nodes, so a small file could otherwise ask for hours of work on one row.
const MAX_ROW_STEPS: usize = 1 << 26;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    AtMost,
    Below,
    AtLeast,
    Above,
    Equal,
    Unequal,
    Member,
}

pub(super) enum Written {
    /// Its votes.
    Leaf(Range<usize>),
    Branch(Branch),
}

pub(super) struct Branch {
    pub feature: u32,
    pub mode: Mode,
    /// Its threshold or its members, among the ensemble's values.
    pub values: Range<usize>,
    pub holds_if_missing: bool,
    /// For when the test holds, and for when it fails.
    pub children: [usize; 2],
}

/// An ensemble in either spelling, with every position in it checked.
pub(super) struct Ensemble {
    pub nodes: Vec<Written>,
    pub roots: Vec<usize>,
    pub values: Vec<f64>,
    /// A target and a weight.
    pub votes: Vec<(u32, f64)>,
    /// One for each target.
    pub base: Vec<f64>,
    pub aggregate: Aggregate,
}

#[derive(Clone, Copy)]
enum Step<K> {
    Leaf,
    Test { feature: u32, low: K, span: K, children: [usize; 2] },
}

/// What is below a node.
#[derive(Clone, Copy)]
struct Subtree {
    depth: u32,
    /// The lowest and highest target that its leaves vote for.
    targets: [u32; 2],
}

/// Whether numbers lose nothing as features of this width.
pub(super) fn are_exact<K: Key>(mut numbers: impl Iterator<Item = f64>) -> bool {
    numbers.all(|number| number.is_nan() || K::Feature::from_f64(number).as_f64() == number)
}

impl Ensemble {
    /// The thresholds must be exact at this width.
    pub fn flatten<K: Key>(&self) -> Result<Forest> {
        let steps = self.steps::<K>();
        ensure!(steps.len() + self.roots.len() + self.votes.len() < 1 << 30, "the ensemble has too many nodes");
        let subtrees = self.survey(&steps)?;
        let row_steps: usize = self.roots.iter().map(|&root| subtrees[root].depth as usize).sum();
        ensure!(row_steps <= MAX_ROW_STEPS, "the depths of the trees add up to more than {MAX_ROW_STEPS}");
        let tested =
            steps.iter().filter_map(|step| if let Step::Test { feature, .. } = step { Some(*feature) } else { None });
        let mut features: Vec<_> = tested.chain([0]).collect();
        features.sort_unstable();
        features.dedup();

        let is_single = |node| self.votes_of(node).len() <= 1;
        let holds_weights = matches!(self.aggregate, Aggregate::Sum | Aggregate::Average)
            && self.roots.iter().all(|&root| subtrees[root].targets[0] >= subtrees[root].targets[1])
            && (0..self.nodes.len()).all(is_single)
            && are_exact::<K>(self.votes.iter().map(|vote| vote.1));
        let (mut nodes, mut trees, mut votes, mut weights) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        // By step, where its children or its votes are. By place, the step that is there.
        let (mut placed, mut places) = (vec![None; steps.len()], Vec::new());
        for &root in &self.roots {
            trees.extend([places.len() as u32, subtrees[root].depth, subtrees[root].targets[1]]);
            places.push(root);
            while let Some(&step) = places.get(nodes.len() / 4) {
                let key = |number: usize| K::from_u64(number as u64);
                let leaf = |held| [held, K::HIGHEST, K::ZERO, key(nodes.len() / 4)];
                let node = match steps[step] {
                    Step::Test { feature, low, span, children } => {
                        let next = *placed[step].get_or_insert_with(|| {
                            places.extend(children);
                            places.len() - 2
                        });
                        [low, span, key(features.partition_point(|&other| other < feature)), key(next)]
                    }
                    Step::Leaf if holds_weights => {
                        leaf(K::from_bits(Number::from_f64(self.votes_of(step).first().map_or(0.0, |vote| vote.1))))
                    }
                    Step::Leaf => {
                        leaf(key(*placed[step].get_or_insert_with(|| self.list(step, &mut votes, &mut weights))))
                    }
                };
                nodes.extend(node);
            }
        }
        Ok(Forest {
            nodes: Tensor::vector(nodes),
            trees: Tensor::vector(trees),
            votes: Tensor::vector(votes),
            weights: Tensor::vector(weights),
            features: Tensor::vector(features),
            base: Tensor::vector(self.base.clone()),
            aggregate: self.aggregate,
        })
    }

    fn votes_of(&self, node: usize) -> &[(u32, f64)] {
        if let Written::Leaf(votes) = &self.nodes[node] { &self.votes[votes.clone()] } else { &[] }
    }

    /// Appends a leaf's votes, and gives the position of the first. A sum has no use for those of zero.
    fn list(&self, leaf: usize, votes: &mut Vec<u32>, weights: &mut Vec<f64>) -> usize {
        let (first, sums) = (weights.len(), matches!(self.aggregate, Aggregate::Sum | Aggregate::Average));
        let mut counted = self.votes_of(leaf).iter().copied().filter(|vote| !sums || vote.1 != 0.0).peekable();
        let spare = counted.peek().is_none().then_some((self.base.len() as u32, 0.0));
        for (target, weight) in counted.chain(spare) {
            votes.extend([target, 0]);
            weights.push(weight);
        }
        votes[2 * weights.len() - 1] = 1;
        first
    }

    /// A step for each node, at its position. Those that need several tests have the others at the end.
    fn steps<K: Key>(&self) -> Vec<Step<K>> {
        let (mut steps, mut ranges) = (vec![Step::Leaf; self.nodes.len()], Vec::new());
        for (position, node) in self.nodes.iter().enumerate() {
            if let Written::Branch(branch) = node {
                branch.ranges(&self.values[branch.values.clone()], &mut ranges);
                let [holds, fails] = branch.children;
                let children = if branch.mode == Mode::Unequal { [fails, holds] } else { [holds, fails] };
                steps[position] = search(&ranges, branch.feature, children, &mut steps);
            }
        }
        steps
    }

    /// Visits children before their parents, without recursion, and refuses cycles.
    fn survey<K: Key>(&self, steps: &[Step<K>]) -> Result<Vec<Subtree>> {
        let (mut found, mut entered) = (vec![None::<Subtree>; steps.len()], vec![false; steps.len()]);
        let mut path = Vec::new();
        for start in 0..steps.len() {
            path.push(start);
            while let Some(&step) = path.last() {
                entered[step] = true;
                found[step] = Some(match steps[step] {
                    Step::Leaf => {
                        let widen = |[low, high]: [u32; 2], vote: &(u32, f64)| [low.min(vote.0), high.max(vote.0)];
                        Subtree { depth: 0, targets: self.votes_of(step).iter().fold([u32::MAX, 0], widen) }
                    }
                    Step::Test { children, .. } => match children.map(|child| found[child]) {
                        [Some(a), Some(b)] => Subtree {
                            depth: a.depth.max(b.depth) + 1,
                            targets: [a.targets[0].min(b.targets[0]), a.targets[1].max(b.targets[1])],
                        },
                        [first, _] => {
                            let child = children[usize::from(first.is_some())];
                            ensure!(!entered[child], "the trees have a cycle: a node is among its own descendants");
                            path.push(child);
                            continue;
                        }
                    },
                });
                path.pop();
            }
        }
        Ok(found.into_iter().flatten().collect())
    }
}

impl Branch {
    /// Sets the first and last key of each range in which the test holds, in order. `Unequal` gets those of `Equal`.
    fn ranges<K: Key>(&self, values: &[f64], ranges: &mut Vec<[K; 2]>) {
        let (missing, highest) = (K::HIGHEST, K::HIGHEST.minus(K::ONE));
        ranges.clear();
        ranges.extend(values.iter().filter(|value| !value.is_nan()).map(|&value| {
            let key = K::of(Number::from_f64(value));
            match self.mode {
                Mode::AtMost => [K::ZERO, key],
                Mode::Below => [K::ZERO, key.minus(K::ONE)],
                Mode::AtLeast => [key, highest],
                Mode::Above => [key.plus(K::ONE), highest],
                Mode::Equal | Mode::Unequal | Mode::Member => [key, key],
            }
        }));
        ranges.sort_unstable();
        ranges.dedup();
        match &mut ranges[..] {
            // NaN is unequal to everything anyway.
            _ if !self.holds_if_missing || self.mode == Mode::Unequal => {}
            [[low, _]] if *low == K::ZERO => *low = missing,
            [[_, high]] if *high == highest => *high = missing,
            _ => ranges.push([missing, missing]),
        }
    }
}

/// A binary search for a key among ranges, which ends at the first child if it is in one.
fn search<K: Key>(ranges: &[[K; 2]], feature: u32, children: [usize; 2], steps: &mut Vec<Step<K>>) -> Step<K> {
    let test = |low: K, high: K, children| Step::Test { feature, low, span: high.minus(low), children };
    match *ranges {
        [] => test(K::ZERO, K::ZERO, children),
        [[low, high]] => test(low, high, children),
        _ => {
            let (lower, upper) = ranges.split_at(ranges.len() / 2);
            let halves = [lower, upper].map(|half| search(half, feature, children, steps));
            steps.extend(halves);
            test(K::ZERO, upper[0][0].minus(K::ONE), [steps.len() - 2, steps.len() - 1])
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::evaluate;
    use crate::number::converted;
    use crate::testing::cast;

    const NUMBERS: [f64; 9] = [f64::NEG_INFINITY, -2.5, -0.0, 0.0, 1.0, 2.0, 3.0, f64::INFINITY, f64::NAN];
    const MODES: [Mode; 7] =
        [Mode::AtMost, Mode::Below, Mode::AtLeast, Mode::Above, Mode::Equal, Mode::Unequal, Mode::Member];

    /// Each branch has any two earlier nodes as its children, so many are shared.
    fn random_ensemble(rng: &mut Rng) -> Ensemble {
        let (targets, most_votes) = (rng.u32(1..4), rng.usize(1..4));
        let (mut nodes, mut values, mut votes) = (Vec::new(), Vec::new(), Vec::new());
        for position in 0..30 {
            let (first_vote, first_value, mode) = (votes.len(), values.len(), rng.choice(MODES).unwrap());
            nodes.push(if position < 5 {
                votes.extend((0..rng.usize(..=most_votes)).map(|_| (rng.u32(..targets), f64::from(rng.i8(-4..4)))));
                Written::Leaf(first_vote..votes.len())
            } else {
                let count = if mode == Mode::Member { rng.usize(..6) } else { 1 };
                values.extend((0..count).map(|_| rng.choice(NUMBERS).unwrap()));
                let (values, children) = (first_value..values.len(), [(); 2].map(|()| rng.usize(..position)));
                Written::Branch(Branch { feature: rng.u32(..3), mode, values, holds_if_missing: rng.bool(), children })
            });
        }
        let (roots, base) = ((0..4).map(|_| rng.usize(..30)).collect(), (0..targets).map(f64::from).collect());
        Ensemble { nodes, roots, values, votes, base, aggregate: rng.choice(Aggregate::ALL).unwrap().1 }
    }

    fn leaf(ensemble: &Ensemble, node: usize, row: &[f64]) -> usize {
        let Written::Branch(branch) = &ensemble.nodes[node] else { return node };
        let x = row[branch.feature as usize];
        let holds = ensemble.values[branch.values.clone()].iter().any(|&value| match branch.mode {
            Mode::AtMost => x <= value,
            Mode::Below => x < value,
            Mode::AtLeast => x >= value,
            Mode::Above => x > value,
            Mode::Equal | Mode::Member => x == value,
            Mode::Unequal => x != value,
        });
        leaf(ensemble, branch.children[usize::from(!(holds || (x.is_nan() && branch.holds_if_missing)))], row)
    }

    fn score(ensemble: &Ensemble, row: &[f64], target: usize) -> f64 {
        let votes = ensemble.roots.iter().flat_map(|&root| ensemble.votes_of(leaf(ensemble, root, row)));
        let weights = votes.filter(|vote| vote.0 as usize == target).map(|vote| vote.1);
        let gathered = match ensemble.aggregate {
            Aggregate::Sum => weights.sum(),
            Aggregate::Average => weights.sum::<f64>() / ensemble.roots.len() as f64,
            Aggregate::Min => weights.reduce(f64::min).unwrap_or(0.0),
            Aggregate::Max => weights.reduce(f64::max).unwrap_or(0.0),
        };
        gathered + ensemble.base[target]
    }

    #[test]
    fn a_flat_forest_answers_as_its_trees_do() {
        for seed in 0..200 {
            let rng = &mut Rng::with_seed(seed);
            let ensemble = random_ensemble(rng);
            let rows: Vec<_> = (0..60).map(|_| rng.choice(NUMBERS).unwrap()).collect();
            let scores = |row| (0..ensemble.base.len()).map(|target| score(&ensemble, row, target)).collect::<Vec<_>>();
            let expected: Vec<_> = rows.chunks(3).flat_map(scores).collect();
            let x = Tensor::from_vec(vec![20, 3], rows.clone());
            let narrow = (ensemble.flatten::<u32>(), cast(&x, millrace_ir::DType::F32));
            for (forest, x) in [narrow, (ensemble.flatten::<u64>(), x)] {
                let actual = evaluate(&forest.unwrap().into_op(), &[Some(x.view())]).unwrap();
                assert_eq!(converted::<f64>(actual.view()), expected, "seed {seed}");
            }
        }
    }
}
