//! The spelling of `TreeEnsembleClassifier` and `TreeEnsembleRegressor`, in which trees and their nodes have ids.

use std::collections::HashMap;

use millrace_ir::heap;
use millrace_ir::{Error, Result, bail};

use super::{feature, of_length, position, read_either, read_ints, read_missing};
use crate::Attributes;
use crate::ml::flatten::{Branch, Ensemble, Mode, Written};
use crate::ml::forest::Aggregate;

/// Finds nodes by their tree's id and their own.
struct Directory {
    /// By tree, in the order of writing: the id and position of each node, sorted.
    trees: Vec<Vec<(i64, usize)>>,
    by_id: HashMap<i64, usize>,
    /// The id and the place in `trees` of the tree that was last asked for. Lists keep to one for long.
    recent: Option<(i64, usize)>,
}

impl Directory {
    fn new(tree_ids: &[i64], node_ids: &[i64]) -> Result<Self> {
        let (mut trees, mut by_id, mut first) = (Vec::new(), HashMap::new(), 0);
        for run in tree_ids.chunk_by(i64::eq) {
            let tree = *by_id.entry(run[0]).or_insert(trees.len());
            trees.resize(trees.len().max(tree + 1), Vec::new());
            trees[tree].extend((first..first + run.len()).map(|position| (node_ids[position], position)));
            first += run.len();
        }
        for nodes in &mut trees {
            nodes.sort_unstable();
            if let Some(twins) = nodes.windows(2).find(|pair| pair[0].0 == pair[1].0) {
                bail!("tree {} has node {} twice", tree_ids[twins[0].1], twins[0].0);
            }
        }
        Ok(Self { trees, by_id, recent: None })
    }

    fn find(&mut self, tree: i64, node: i64) -> Result<usize> {
        let absent = || Error::invalid(format!("tree {tree} has no node {node}"));
        self.recent = self.recent.filter(|recent| recent.0 == tree).or_else(|| Some((tree, *self.by_id.get(&tree)?)));
        let nodes = &self.trees[self.recent.ok_or_else(absent)?.1];
        // Ids mostly count from 0.
        let counted = nodes.get(node as usize).filter(|found| found.0 == node);
        let found = counted.or_else(|| Some(&nodes[nodes.binary_search_by_key(&node, |it| it.0).ok()?]));
        Ok(found.ok_or_else(absent)?.1)
    }
}

fn mode(written: &[u8]) -> Result<Option<Mode>> {
    Ok(Some(match written {
        b"LEAF" => return Ok(None),
        b"BRANCH_LEQ" => Mode::AtMost,
        b"BRANCH_LT" => Mode::Below,
        b"BRANCH_GTE" => Mode::AtLeast,
        b"BRANCH_GT" => Mode::Above,
        b"BRANCH_EQ" => Mode::Equal,
        b"BRANCH_NEQ" => Mode::Unequal,
        _ => bail!("attribute 'nodes_modes' holds '{}', which is not a mode", String::from_utf8_lossy(written)),
    }))
}

/// `vote_names` are the attributes that list each vote's tree, node, target and weight, the last in its two forms.
pub(super) fn read(attributes: &mut Attributes<'_>, vote_names: [&'static str; 5], targets: usize) -> Result<Ensemble> {
    let tree_ids = attributes.required("nodes_treeids", Attributes::ints)?;
    let count = tree_ids.len();
    let mut directory = Directory::new(&tree_ids, &read_ints(attributes, "nodes_nodeids", count)?)?;
    let modes = of_length(attributes.texts("nodes_modes")?, "nodes_modes", count)?;
    let values =
        of_length(read_either(attributes, ["nodes_values", "nodes_values_as_tensor"])?, "nodes_values", count)?;
    let (features, missing) = (read_ints(attributes, "nodes_featureids", count)?, read_missing(attributes, count)?);
    let (holds, fails) =
        (read_ints(attributes, "nodes_truenodeids", count)?, read_ints(attributes, "nodes_falsenodeids", count)?);
    // A hint about speed, which changes no result.
    read_either(attributes, ["nodes_hitrates", "nodes_hitrates_as_tensor"])?;
    let votes = read_votes(attributes, vote_names, targets, &mut directory)?;

    let (mut nodes, mut is_child, mut next_vote) = (Vec::with_capacity(count), vec![false; count], 0);
    for (at, &tree) in tree_ids.iter().enumerate() {
        let first_vote = next_vote;
        next_vote += votes[first_vote..].iter().take_while(|vote| vote.0 == at).count();
        let Some(mode) = mode(&modes[at])? else {
            nodes.push(Written::Leaf(first_vote..next_vote));
            continue;
        };
        let children = [directory.find(tree, holds[at])?, directory.find(tree, fails[at])?];
        children.iter().for_each(|&child| is_child[child] = true);
        let (feature, holds_if_missing) = (feature(features[at])?, missing[at] != 0);
        nodes.push(Written::Branch(Branch { feature, mode, values: at..at + 1, holds_if_missing, children }));
    }
    // If every node of a tree has a parent, flattening finds the cycle.
    let root = |nodes: &Vec<(i64, usize)>| nodes.iter().map(|node| node.1).min_by_key(|&at| (is_child[at], at));
    let roots = directory.trees.iter().filter_map(root).collect();
    let votes = votes.into_iter().map(|vote| vote.1).collect();
    Ok(Ensemble { nodes, roots, values, votes, base: heap::filled(0.0, targets), aggregate: Aggregate::Sum })
}

/// Each vote with the position of its node, in the order of those.
fn read_votes(
    attributes: &mut Attributes<'_>,
    [trees, nodes, ids, weights, weights_tensor]: [&'static str; 5],
    targets: usize,
    directory: &mut Directory,
) -> Result<Vec<(usize, (u32, f64))>> {
    let trees = attributes.required(trees, Attributes::ints)?;
    let (nodes, ids) = (read_ints(attributes, nodes, trees.len())?, read_ints(attributes, ids, trees.len())?);
    let weights = of_length(read_either(attributes, [weights, weights_tensor])?, weights, trees.len())?;
    let vote = |at: usize| {
        Ok((directory.find(trees[at], nodes[at])?, (position(ids[at], targets, "target")? as u32, weights[at])))
    };
    let mut votes = (0..trees.len()).map(vote).collect::<Result<Vec<_>>>()?;
    votes.sort_by_key(|vote| vote.0);
    Ok(votes)
}
