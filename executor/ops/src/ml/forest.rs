//! A tree ensemble in the flat form that is walked.
//!
//! Features become integer keys in the same order, with NaN above all, and every node asks whether a key is in a range
//! that may wrap round. That one test stands for each comparison and for both ways of treating a missing value.

use std::ops::BitAnd;

use millrace_ir::heap;
use millrace_ir::{DType, Dim, Element, Op, Result, Shape, Tensor, ensure, show_shape};

use crate::number::{Float, Number};
use crate::pace::Pace;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

/// An unsigned integer as wide as the features.
pub trait Key: Number + Ord + BitAnd<Output = Self> {
    type Feature: Float;

    /// NaN has the highest key, and no feature has the key 0.
    fn of(feature: Self::Feature) -> Self;
    fn from_bits(weight: Self::Feature) -> Self;
    fn as_weight(self) -> f64;

    #[inline(always)]
    fn index(self) -> usize {
        self.as_i64() as usize
    }
}

macro_rules! key {
    ($key:ty, $feature:ty) => {
        impl Key for $key {
            type Feature = $feature;

            #[inline(always)]
            fn of(feature: $feature) -> Self {
                // Adding zero turns -0 into 0.
                let (bits, sign) = ((feature + 0.0).to_bits(), !(Self::MAX >> 1));
                let key = if bits & sign == 0 { bits | sign } else { !bits };
                if feature.is_nan() { Self::MAX } else { key }
            }

            fn from_bits(weight: $feature) -> Self {
                weight.to_bits()
            }

            #[inline(always)]
            fn as_weight(self) -> f64 {
                <$feature>::from_bits(self).into()
            }
        }
    };
}

key!(u32, f32);
key!(u64, f64);

/// `[low, span, column, next]`. A key from `low` to `low + span` goes to node `next`, and any other to the one after.
///
/// A leaf spans every key and is its own `next`, so a walk may go on after it has arrived. Its `low` is what it holds.
pub type Node<K> = [K; 4];

/// `[root, depth, target]`. If the forest lists no votes, each leaf holds the bits of a weight for its tree's target.
pub type Tree = [u32; 3];

/// `[target, is_last]`. If the forest lists votes, each leaf holds the position of its first.
pub type Vote = [u32; 2];

#[derive(Clone, Copy, PartialEq)]
pub enum Aggregate {
    Sum,
    Average,
    Min,
    Max,
}

impl Aggregate {
    pub(super) const ALL: [(&str, Self); 4] =
        [("SUM", Self::Sum), ("AVERAGE", Self::Average), ("MIN", Self::Min), ("MAX", Self::Max)];
}

/// From `[rows, features]` to `[rows, targets]`. Weights are gathered in FP64, in the order of the trees.
pub struct Forest {
    pub(super) nodes: Tensor,
    pub(super) trees: Tensor,
    pub(super) votes: Tensor,
    /// Of each vote.
    pub(super) weights: Tensor,
    /// The feature of each column, in rising order. There is at least one.
    pub(super) features: Tensor,
    /// Added to each target at the end.
    pub(super) base: Tensor,
    pub(super) aggregate: Aggregate,
}

impl Forest {
    pub fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let aggregate = attributes.choice("aggregate", &Aggregate::ALL)?;
        let mut table = |name| attributes.required(name, Attributes::tensor);
        let (nodes, trees, votes) = (table("nodes")?, table("trees")?, table("votes")?);
        let (weights, features, base) = (table("weights")?, table("features")?, table("base")?);
        Ok(Self { nodes, trees, votes, weights, features, base, aggregate })
    }

    pub(super) fn into_op(self) -> Op {
        let op = Op::fused("Forest").with("nodes", self.nodes).with("trees", self.trees).with("votes", self.votes);
        let op = op.with("weights", self.weights).with("features", self.features).with("base", self.base);
        op.with("aggregate", Aggregate::ALL[self.aggregate as usize].0)
    }

    /// Whether the features are FP64 and the keys `u64`, and not FP32 and `u32`.
    pub fn is_wide(&self) -> bool {
        self.nodes.dtype() == DType::U64
    }

    #[inline]
    pub fn tables<K: Key>(&self) -> Tables<'_, K> {
        #[inline]
        fn records<T: Element, const N: usize>(tensor: &Tensor) -> &[[T; N]] {
            tensor.data().as_chunks().0
        }
        Tables {
            nodes: records(&self.nodes),
            trees: records(&self.trees),
            votes: records(&self.votes),
            weights: self.weights.data(),
            features: self.features.data(),
            base: self.base.data(),
            aggregate: self.aggregate,
        }
    }

    fn predict<K: Key>(&self, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let (tables, x, mut pace) = (self.tables::<K>(), operands.get(0)?, Pace::new(operands));
        let mut sums = heap::filled(0.0, tables.sums_len());
        let rows = x.data::<K::Feature>().chunks_exact(x.shape[1]);
        for (row, out) in rows.zip(result.data()?.chunks_exact_mut(tables.targets())) {
            tables.start(&mut sums);
            for &[root, depth, target] in tables.trees {
                pace.spend(depth as usize)?;
                let leaf = (0..depth).fold(root as usize, |at, _| {
                    let [low, span, column, next] = tables.nodes[at];
                    let key = K::of(row[tables.features[column.index()] as usize]);
                    next.index() + usize::from(key.minus(low) > span)
                });
                tables.count(tables.nodes[leaf][0], target, &mut sums);
            }
            tables.finish(&sums, out);
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub struct Tables<'a, K> {
    pub nodes: &'a [Node<K>],
    pub trees: &'a [Tree],
    pub features: &'a [u32],
    votes: &'a [Vote],
    weights: &'a [f64],
    base: &'a [f64],
    aggregate: Aggregate,
}

impl<K: Key> Tables<'_, K> {
    pub fn targets(&self) -> usize {
        self.base.len()
    }

    /// A row's sums have one spare place, for which the leaves that have no weight vote.
    pub fn sums_len(&self) -> usize {
        self.targets() + 1
    }

    /// Whether each leaf holds its one weight, which is to be added to its tree's target.
    #[inline(always)]
    pub fn leaves_hold_weights(&self) -> bool {
        self.votes.is_empty()
    }

    pub fn start(&self, sums: &mut [f64]) {
        sums.fill(if matches!(self.aggregate, Aggregate::Min | Aggregate::Max) { f64::NAN } else { 0.0 });
    }

    /// Counts what a leaf holds.
    #[inline(always)]
    pub fn count(&self, leaf: K, tree_target: u32, sums: &mut [f64]) {
        if self.leaves_hold_weights() {
            return sums[tree_target as usize] += leaf.as_weight();
        }
        for (&[target, is_last], &weight) in self.votes[leaf.index()..].iter().zip(&self.weights[leaf.index()..]) {
            let sum = &mut sums[target as usize];
            *sum = match self.aggregate {
                Aggregate::Sum | Aggregate::Average => *sum + weight,
                Aggregate::Min => sum.min(weight),
                Aggregate::Max => sum.max(weight),
            };
            if is_last != 0 {
                return;
            }
        }
    }

    #[inline(always)]
    pub fn finish(&self, sums: &[f64], out: &mut [K::Feature]) {
        for ((out, &sum), base) in out.iter_mut().zip(sums).zip(self.base) {
            let score = match self.aggregate {
                Aggregate::Average => sum / self.trees.len() as f64,
                Aggregate::Min | Aggregate::Max if sum.is_nan() => 0.0,
                _ => sum,
            };
            *out = Number::from_f64(score + base);
        }
    }
}

impl Operator for Forest {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.exactly(0, if self.is_wide() { DType::F64 } else { DType::F32 })?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (shape, last) = (operands.shape(0)?, self.features.data::<u32>().last().map_or(0, |&last| last as usize));
        let fits = shape.len() == 2 && !shape[1].at_most(&Dim::from(last));
        ensure!(fits, "the input has shape {}, but the trees read feature {last}", show_shape(shape));
        Ok(vec![vec![shape[0].clone(), self.base.view().len().into()]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let predict = if self.is_wide() { Self::predict::<u64> } else { Self::predict::<u32> };
        predict(self, operands, &mut results[0])
    }

    fn row_axes(&self, _: &Facts<'_>) -> usize {
        1
    }
}
