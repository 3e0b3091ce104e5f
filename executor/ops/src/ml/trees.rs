//! The three tree ensemble operators.

mod by_id;
mod by_position;

use std::sync::OnceLock;

use millrace_ir::{DType, Error, Op, Result, ensure};

use super::flatten::{Ensemble, are_exact};
use super::forest::Aggregate;
use super::scores::Transform;
use super::{classifier_types, read_labels, read_numbers, rows};
use crate::composite::{Trace, Wire, composite};
use crate::pointwise::Built;
use crate::{Attributes, Inferred, Types};

/// Each row being walked has a sum for each target.
const MAX_TARGETS: i64 = 1 << 20;

/// An ensemble, flattened at most once for each width of features.
struct Model {
    ensemble: Ensemble,
    /// Whether a threshold needs FP64.
    is_wide: bool,
    flat: [OnceLock<Result<Op>>; 2],
}

impl Model {
    fn new(ensemble: Ensemble) -> Result<Self> {
        ensure!(!ensemble.roots.is_empty(), "there are no trees");
        let is_wide = !are_exact::<u32>(ensemble.values.iter().copied());
        let model = Self { ensemble, is_wide, flat: Default::default() };
        model.forest(is_wide).map(|_| model)
    }

    fn forest(&self, wide: bool) -> Result<Op> {
        let flatten = if wide { Ensemble::flatten::<u64> } else { Ensemble::flatten::<u32> };
        self.flat[usize::from(wide)].get_or_init(|| Ok(flatten(&self.ensemble)?.into_op())).clone()
    }

    fn raw<'t>(&self, trace: &'t Trace<'t>) -> Inferred<Wire<'t>> {
        let x = rows(trace)?;
        let wide = self.is_wide || x.dtype() == DType::F64;
        x.cast(if wide { DType::F64 } else { DType::F32 })?.then(self.forest(wide)?)
    }
}

fn read_targets(attributes: &mut Attributes<'_>) -> Result<usize> {
    let targets = attributes.required("n_targets", Attributes::int)?;
    ensure!((1..=MAX_TARGETS).contains(&targets), "attribute 'n_targets' is {targets}, but must be 1 to {MAX_TARGETS}");
    Ok(targets as usize)
}

/// A list that has one element for each of `count` nodes, leaves or votes.
fn of_length<T>(list: Option<Vec<T>>, name: &str, count: usize) -> Result<Vec<T>> {
    let list = list.unwrap_or_default();
    ensure!(list.len() == count, "attribute '{name}' has {} elements, but must have {count}", list.len());
    Ok(list)
}

fn read_ints(attributes: &mut Attributes<'_>, name: &'static str, count: usize) -> Result<Vec<i64>> {
    of_length(attributes.ints(name)?, name, count)
}

/// Whether each node's test holds for a missing value.
fn read_missing(attributes: &mut Attributes<'_>, count: usize) -> Result<Vec<i64>> {
    let name = "nodes_missing_value_tracks_true";
    attributes.ints(name)?.filter(|it| !it.is_empty()).map_or(Ok(vec![0; count]), |it| of_length(Some(it), name, count))
}

/// A position that must be below `count`. `what` names it in the error.
fn position(written: i64, count: usize, what: &str) -> Result<usize> {
    let position = usize::try_from(written).ok().filter(|&position| position < count);
    position.ok_or_else(|| Error::invalid(format!("{what} {written} is out of range")))
}

fn feature(written: i64) -> Result<u32> {
    Ok(position(written, u32::MAX as usize, "feature")? as u32)
}

/// A list of numbers that may also be given as a tensor, to keep it in FP64.
fn read_either(attributes: &mut Attributes<'_>, [list, tensor]: [&'static str; 2]) -> Result<Option<Vec<f64>>> {
    let floats = attributes.floats(list)?.filter(|floats| !floats.is_empty());
    let numbers = read_numbers(attributes, tensor)?.filter(|numbers| !numbers.is_empty());
    ensure!(floats.is_none() || numbers.is_none(), "attributes '{list}' and '{tensor}' cannot both be given");
    Ok(numbers.or(floats.map(|floats| floats.into_iter().map(f64::from).collect())))
}

const BASE: [&str; 2] = ["base_values", "base_values_as_tensor"];

pub(super) fn regressor(attributes: &mut Attributes<'_>) -> Built {
    let (targets, transform) = (read_targets(attributes)?, Transform::read(attributes)?);
    let votes = ["target_treeids", "target_nodeids", "target_ids", "target_weights", "target_weights_as_tensor"];
    let mut ensemble = by_id::read(attributes, votes, targets)?;
    ensemble.aggregate = attributes.choice("aggregate_function", &Aggregate::ALL)?;
    ensemble.base = of_length(read_either(attributes, BASE)?.or(Some(ensemble.base)), BASE[0], targets)?;
    let model = Model::new(ensemble)?;
    let dtype = if attributes.flag("$fp64", false)? { DType::F64 } else { DType::F32 };
    let types = move |operands: &Types<'_>| operands.number(0).map(|_| vec![dtype]);
    composite(types, move |trace| Ok(vec![transform.draw(model.raw(trace)?)?]))
}

pub(super) fn classifier(attributes: &mut Attributes<'_>) -> Built {
    let labels = read_labels(attributes, "classlabels_int64s", "classlabels_strings")?;
    let (classes, transform) = (labels.view().len(), Transform::read(attributes)?);
    let votes = ["class_treeids", "class_nodeids", "class_ids", "class_weights", "class_weights_as_tensor"];
    let mut ensemble = by_id::read(attributes, votes, classes)?;
    let base = read_either(attributes, BASE)?;
    let voted = ensemble.votes.first().map_or(0, |vote| vote.0);
    // With two classes, exporters write only the second's score, under either number.
    ensemble.base = if classes == 2 && ensemble.votes.iter().all(|vote| vote.0 == voted) {
        ensemble.votes.iter_mut().for_each(|vote| vote.0 = 0);
        let base = base.map(|base| if base.len() == 2 { vec![base[voted as usize]] } else { base });
        of_length(base.or(Some(vec![0.0])), BASE[0], 1)?
    } else {
        of_length(base.or(Some(ensemble.base)), BASE[0], classes)?
    };
    // That score is a probability if the leaves can all be shares of one, and otherwise a margin.
    let is_probability =
        matches!(transform, Transform::None | Transform::Probit) && ensemble.votes.iter().all(|vote| vote.1 >= 0.0);
    let model = Model::new(ensemble)?;
    composite(classifier_types(&labels), move |trace| {
        transform.classify(model.raw(trace)?, &labels, f32::from(is_probability))
    })
}

pub(super) fn ensemble(attributes: &mut Attributes<'_>) -> Built {
    let transform = Transform::ALL[position(attributes.int_or("post_transform", 0)?, 5, "post_transform")?].1;
    let model = Model::new(by_position::read(attributes)?)?;
    composite(|operands| Ok(vec![operands.float(0)?]), move |trace| Ok(vec![transform.draw(model.raw(trace)?)?]))
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::ml::{op, texts};
    use crate::testing::{case, check, floats, words};

    /// One tree, listed out of order: feature 1 at most 0.5 gives 0.25, and above or missing gives 0.75.
    fn stump(name: &str, votes: &str) -> Op {
        let lists = [("treeids", [3, 3, 3]), ("nodeids", [20, 10, 30]), ("featureids", [0, 1, 0])];
        let children = [("truenodeids", [0i64, 20, 0]), ("falsenodeids", [0, 30, 0])];
        let mut op = op(name).with("nodes_modes", texts("LEAF BRANCH_LEQ LEAF")).with("nodes_values", vec![0.5f32; 3]);
        lists.iter().chain(&children).for_each(|(name, list)| op.set(&format!("nodes_{name}"), list.to_vec()));
        for (name, list) in [("treeids", [3i64, 3]), ("nodeids", [30, 20]), ("ids", [0, 0])] {
            op.set(&format!("{votes}_{name}"), list.to_vec());
        }
        op.with(&format!("{votes}_weights"), vec![0.75f32, 0.25])
    }

    fn rows() -> [Tensor; 1] {
        [floats(&[3, 2], &[9.0, 0.5, 0.0, 0.6, 0.0, f32::NAN])]
    }

    #[test]
    fn trees_written_by_id_are_read_or_refused() {
        let regressor = || stump("TreeEnsembleRegressor", "target").with("n_targets", 1);
        let classifier = || stump("TreeEnsembleClassifier", "class").with("classlabels_strings", texts("a b"));
        let just_below = Tensor::vector(vec![0.5f64.next_down(); 3]);
        let column = |elements: [f32; 3]| [floats(&[3, 1], &elements)];
        let with = |name, list: [i64; 3]| case(regressor().with(name, list.to_vec()), rows());
        check([
            case(regressor().with("base_values", vec![1f32]), rows()).gives(column([1.25, 1.75, 1.75])),
            with("nodes_missing_value_tracks_true", [0, 1, 0]).gives(column([0.25, 0.75, 0.25])),
            case(
                regressor().with("nodes_values", Vec::<i64>::new()).with("nodes_values_as_tensor", just_below),
                rows(),
            )
            .gives(column([0.75; 3])),
            case(classifier(), rows()).gives([words("a b b"), floats(&[3, 2], &[0.75, 0.25, 0.25, 0.75, 0.25, 0.75])]),
            case(classifier().with("post_transform", "LOGISTIC"), rows()).gives([words("b b b")]),
            with("nodes_truenodeids", [0, 10, 0]).fails("cycle"),
            with("nodes_truenodeids", [0, 11, 0]).fails("tree 3 has no node 11"),
            with("nodes_nodeids", [20, 10, 20]).fails("node 20 twice"),
            with("nodes_featureids", [0, -1, 0]).fails("feature -1"),
            with("nodes_featureids", [0, 2, 0]).fails("read feature 2"),
            with("target_ids", [0, 0, 0]).fails("'target_ids' has 3 elements"),
            case(regressor().with("target_ids", vec![0i64, 1]), rows()).fails("target 1"),
        ]);
    }

    #[test]
    fn trees_written_by_position_are_read_or_refused() {
        let tree = |changed: &str, list: &[i64]| {
            let mut op = op("TreeEnsemble").with("n_targets", 2).with("leaf_targetids", vec![0i64, 1]);
            for (name, value) in [("featureids", 1i64), ("truenodeids", 0), ("falsenodeids", 1), ("trueleafs", 1)] {
                op.set(&format!("nodes_{name}"), vec![value]);
            }
            let op = op.with("nodes_modes", Tensor::vector(vec![6u8])).with("nodes_splits", floats(&[1], &[0.0]));
            let op = op.with("membership_values", floats(&[3], &[0.6, 7.0, f32::NAN])).with("tree_roots", vec![0i64]);
            let op = op.with("leaf_weights", floats(&[2], &[2.0, 3.0])).with("nodes_falseleafs", vec![1i64]);
            case(op.with(changed, list.to_vec()), rows())
        };
        check([
            tree("tree_roots", &[0, 0]).gives([floats(&[3, 2], &[0.0, 6.0, 4.0, 0.0, 0.0, 6.0])]),
            tree("tree_roots", &[1]).fails("root 1"),
            tree("nodes_trueleafs", &[0]).fails("cycle"),
            tree("nodes_falsenodeids", &[2]).fails("leaf 2"),
        ]);
    }
}
