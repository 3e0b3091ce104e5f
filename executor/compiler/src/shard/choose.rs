//! Decides what to split (C21, C22). No choice depends on the rank, and none can change a result.
//!
//! A product is split by rows if the part of its input that a rank then needs can be traced back, through values that
//! nothing else reads, to columns of earlier products. Those nodes are a *block*: attention or an MLP, in any spelling.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use millrace_ir::{Graph, Node, ValueId};
use millrace_ops::fused::Attention;

use super::cut::Cut;
use super::product::Product;
use super::rules::{Rule, rule};
use super::{Scale, is_measure};
use crate::constants::Constants;

/// The most different parts of one node's results. Joined Q, K and V need three.
const MAX_PARTS: usize = 8;
/// The most ranks for which a block that does not divide is tried, to tell it from products that form none.
const MAX_TRIED: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Split {
    /// Each rank sums over its part of the input, and the sums are added.
    Rows(Cut),
    /// Each rank makes some columns, which are gathered.
    Columns,
    /// Each rank looks up the rows that it has of a table, with zeros for the others, and those are added.
    Vocabulary,
}

/// A part of one of a node's results, which each rank computes.
pub struct Part {
    pub result: ValueId,
    pub cut: Cut,
    pub rule: Rule,
}

/// By node.
#[derive(Default)]
pub struct Choices {
    pub splits: HashMap<usize, Split>,
    pub parts: HashMap<usize, Vec<Part>>,
}

#[derive(Default)]
struct Block {
    parts: Vec<(usize, Vec<Part>)>,
    /// Of the matrices that it splits by columns.
    bytes: usize,
    attends: bool,
}

pub fn choose(
    graph: &Graph,
    constants: &Constants<'_>,
    ranks: usize,
    scale: Scale,
    notes: &mut Vec<String>,
) -> Choices {
    let mut makers = vec![None; graph.values.len()];
    for (index, node) in graph.nodes.iter().enumerate() {
        node.outputs.iter().for_each(|output| makers[output.index()] = Some(index));
    }
    let (choices, replicated) = Default::default();
    let mut chooser = Chooser { graph, constants, ranks, scale, makers, uses: uses(graph), choices, replicated };
    chooser.blocks(notes);
    chooser.lone_products();
    chooser.tables();
    chooser.choices
}

/// By value, how often it is read, except to be measured or to be moved to an output, as a cache of keys is.
fn uses(graph: &Graph) -> Vec<usize> {
    let mut uses = vec![0; graph.values.len()];
    for node in graph.nodes.iter().rev() {
        let moves = ["Cast", "Concat", "Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"];
        let ends = moves.contains(&node.op.standard_name()) && uses[node.outputs[0].index()] == 0;
        node.operands().filter(|_| !ends && !is_measure(node)).for_each(|operand| uses[operand.index()] += 1);
    }
    uses
}

struct Chooser<'a, 'p> {
    graph: &'a Graph,
    constants: &'a Constants<'p>,
    ranks: usize,
    scale: Scale,
    makers: Vec<Option<usize>>,
    uses: Vec<usize>,
    choices: Choices,
    /// The nodes of blocks that do not divide.
    replicated: HashSet<usize>,
}

impl<'a> Chooser<'a, '_> {
    fn products(&self) -> impl Iterator<Item = (usize, &'a Node, Product)> + use<'a> {
        let graph = self.graph;
        graph.nodes.iter().enumerate().filter_map(|(index, node)| Some((index, node, Product::of(graph, node)?)))
    }

    fn blocks(&mut self, notes: &mut Vec<String>) {
        // An output head is far wider than its input, and adding its results would cost more than gathering them.
        for (index, node, product) in self.products().filter(|(.., it)| it.is_sum && it.columns / 8 < it.depth) {
            if let Some((cut, block)) = self.block_ending_in(node, product, self.ranks) {
                self.choices.splits.insert(index, Split::Rows(cut));
                self.choices.parts.extend(block.parts);
            } else if let Some((_, block)) = (2..=MAX_TRIED).find_map(|it| self.block_ending_in(node, product, it)) {
                let fault = if block.attends { "heads do" } else { "width does" };
                let (label, ranks) = (node.label(), self.ranks);
                notes.push(format!("the block that ends in {label} is whole: its {fault} not divide by {ranks}"));
                self.replicated.extend(block.parts.iter().map(|(index, _)| *index).chain([index]));
            }
        }
    }

    fn block_ending_in(&self, node: &Node, product: Product, ranks: usize) -> Option<(Cut, Block)> {
        let input = node.input(0)?;
        let cut = Cut::even(self.graph.fact(input).rank()?.checked_sub(1)?, product.depth, ranks)?;
        let block = product.rows_for(cut).map(|_| self.trace(input, cut, ranks))?;
        // A classifier or a low-rank adapter saves too little to pay for an all-reduce.
        let is_narrow = product.depth / 16 > product.columns;
        let pays = block.bytes > 0 && (!is_narrow || self.scale.is_heavy(block.bytes + product.bytes));
        (block.attends || pays).then_some((cut, block))
    }

    /// Goes back from a part, latest node first, so that all of a value's readers have been seen before its maker.
    fn trace(&self, input: ValueId, cut: Cut, ranks: usize) -> Block {
        let mut block = Block::default();
        let mut asked: BTreeMap<usize, Vec<(ValueId, Cut)>> = BTreeMap::new();
        asked.extend(self.makers[input.index()].map(|maker| (maker, vec![(input, cut)])));
        let mut uses_in_part = HashMap::from([(input, 1)]);
        while let Some((index, wanted)) = asked.pop_last() {
            let node = &self.graph.nodes[index];
            let is_private = |id: &ValueId| self.uses[id.index()] <= uses_in_part.get(id).copied().unwrap_or(0);
            let is_taken = self.choices.splits.contains_key(&index) || self.replicated.contains(&index);
            if is_taken || wanted.len() > MAX_PARTS || !node.outputs.iter().all(is_private) {
                continue;
            }
            let part = |(result, cut)| {
                Some(Part { result, cut, rule: rule(self.graph, self.constants, node, (result, cut), ranks)? })
            };
            let Some(parts) = wanted.into_iter().map(part).collect::<Option<Vec<_>>>() else { continue };
            let mut seen = BTreeSet::new();
            for (position, cut) in parts.iter().flat_map(|part| part.rule.operands.iter().enumerate()) {
                let Some((operand, cut)) = node.input(position).zip(*cut) else { continue };
                *uses_in_part.entry(operand).or_default() += usize::from(seen.insert(position));
                let wanted = self.makers[operand.index()].map(|maker| asked.entry(maker).or_default());
                wanted
                    .filter(|wanted| !wanted.contains(&(operand, cut)))
                    .into_iter()
                    .for_each(|it| it.push((operand, cut)));
            }
            match Product::of(self.graph, node) {
                Some(product) => block.bytes += product.bytes,
                None => {
                    let is_fused = Attention::of(&node.op).is_some() || node.op.writes_resident();
                    block.attends |= is_fused || node.op.is("MatMul") || node.op.is("Einsum");
                }
            }
            block.parts.push((index, parts));
        }
        block
    }

    /// Splits products that are in no block, largest first, until those that are left weigh little together.
    fn lone_products(&mut self) {
        let mut lone = Vec::new();
        for (index, node, product) in self.products().filter(|(.., it)| has_shares(it.columns, self.ranks)) {
            let result = self.graph.fact(node.outputs[0]);
            match self.choices.parts.get(&index) {
                // This is dropped again unless something reads all of the result.
                Some(parts) if !parts.iter().any(|part| part.cut.is_even(result, self.ranks)) => {
                    self.choices.splits.insert(index, Split::Columns);
                }
                None if !self.choices.splits.contains_key(&index) && !self.replicated.contains(&index) => {
                    lone.push((product.bytes, index));
                }
                _ => {}
            }
        }
        lone.sort_unstable();
        let mut lighter = 0usize;
        for (bytes, index) in lone {
            lighter = lighter.saturating_add(bytes);
            if self.scale.is_large_share(lighter) || self.scale.is_heavy(bytes) {
                self.choices.splits.insert(index, Split::Columns);
            }
        }
    }

    /// Each costs an all-reduce, so the smaller tables, of positions and token types, stay whole.
    fn tables(&mut self) {
        let size = |node: &Node| {
            let table = self.graph.value(node.input(0).filter(|_| node.op.is("Gather"))?);
            let [rows, width] = table.constant.and(table.fact.sizes())?[..] else { return None };
            let by_rows = matches!(node.op.int("axis"), None | Some(0 | -2)) && table.fact.dtype.is_number();
            self.graph.fact(node.outputs[0]).rank()?;
            let fits = by_rows && has_shares(rows, self.ranks) && i32::try_from(rows).is_ok();
            fits.then(|| rows * width * table.fact.dtype.size())
        };
        let tables: Vec<_> = self.graph.nodes.iter().enumerate().filter_map(|(at, it)| Some((size(it)?, at))).collect();
        let largest = tables.iter().map(|table| table.0).max();
        for (bytes, index) in tables {
            if Scale::is_large(bytes) || (Some(bytes) == largest && self.scale.is_heavy(bytes)) {
                self.choices.splits.insert(index, Split::Vocabulary);
            }
        }
    }
}

/// Whether something is left for the last rank when the others take equal shares, rounded up.
fn has_shares(size: usize, ranks: usize) -> bool {
    size.div_ceil(ranks) * (ranks - 1) < size
}
