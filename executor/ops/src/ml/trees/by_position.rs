//! The spelling of `TreeEnsemble`, in which branches and leaves are in lists of their own and go by position.

use millrace_ir::heap;
use millrace_ir::{Error, Result, ensure};

use super::{feature, of_length, position, read_ints, read_missing, read_targets};
use crate::Attributes;
use crate::ml::flatten::{Branch, Ensemble, Mode, Written};
use crate::ml::forest::Aggregate;
use crate::ml::read_numbers;

const MODES: [Mode; 7] =
    [Mode::AtMost, Mode::Below, Mode::AtLeast, Mode::Above, Mode::Equal, Mode::Unequal, Mode::Member];
const AGGREGATES: [Aggregate; 4] = [Aggregate::Average, Aggregate::Sum, Aggregate::Min, Aggregate::Max];

pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Ensemble> {
    let targets = read_targets(attributes)?;
    let aggregate = AGGREGATES[position(attributes.int_or("aggregate_function", 1)?, 4, "aggregate_function")?];
    let weights = attributes.required("leaf_weights", read_numbers)?;
    let ids = read_ints(attributes, "leaf_targetids", weights.len())?;
    let votes = ids.iter().zip(weights).map(|(&id, weight)| Ok((position(id, targets, "target")? as u32, weight)));
    let votes = votes.collect::<Result<Vec<_>>>()?;

    let mut values = attributes.required("nodes_splits", read_numbers)?;
    let count = values.len();
    let modes = of_length(read_numbers(attributes, "nodes_modes")?, "nodes_modes", count)?;
    let (features, missing) = (read_ints(attributes, "nodes_featureids", count)?, read_missing(attributes, count)?);
    let mut side =
        |ids, leaves| Ok::<_, Error>((read_ints(attributes, ids, count)?, read_ints(attributes, leaves, count)?));
    let sides = [side("nodes_truenodeids", "nodes_trueleafs")?, side("nodes_falsenodeids", "nodes_falseleafs")?];
    // A hint about speed, which changes no result.
    attributes.tensor("nodes_hitrates")?;
    // The sets follow the thresholds, each ended by NaN.
    values.extend(read_numbers(attributes, "membership_values")?.unwrap_or_default());

    let (mut nodes, mut next_set) = (Vec::with_capacity(count + votes.len()), count);
    for at in 0..count {
        let mode = MODES[position(modes[at] as i64, MODES.len(), "mode")?];
        let mut tested = at..at + 1;
        if mode == Mode::Member {
            ensure!(next_set < values.len(), "attribute 'membership_values' has too few sets");
            tested = next_set..next_set + values[next_set..].iter().take_while(|value| !value.is_nan()).count();
            next_set = tested.end + 1;
        }
        let [holds, fails] = sides.each_ref().map(|(ids, is_leaf)| match is_leaf[at] {
            0 => position(ids[at], count, "node"),
            _ => Ok(count + position(ids[at], votes.len(), "leaf")?),
        });
        let (feature, holds_if_missing, children) = (feature(features[at])?, missing[at] != 0, [holds?, fails?]);
        nodes.push(Written::Branch(Branch { feature, mode, values: tested, holds_if_missing, children }));
    }
    ensure!(next_set >= values.len(), "attribute 'membership_values' has too many sets");
    nodes.extend((0..votes.len()).map(|leaf| Written::Leaf(leaf..leaf + 1)));
    let roots = attributes.required("tree_roots", Attributes::ints)?;
    let roots = roots.into_iter().map(|root| position(root, count, "root")).collect::<Result<_>>()?;
    Ok(Ensemble { nodes, roots, values, votes, base: heap::filled(0.0, targets), aggregate })
}
