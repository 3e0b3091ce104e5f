//! Writes one rank's graph.
//!
//! Every value stays available whole, as written or gathered from its parts, and the parts are added beside it. What
//! turns out to have no reader, and with it each whole weight, goes when dead nodes are removed.

use std::collections::HashMap;
use std::ops::Range;

use millrace_ir::{DType, Dim, Fact, Node, Op, Tensor, ValueId, shape_of};
use millrace_ops::Role;
use millrace_ops::fused::{BIAS, Blocks, Linear, cast};

use super::builder::Builder;
use super::choose::{Choices, Part, Split};
use super::cut::{Cut, resized};
use super::product::Product;
use super::rules::{Form, rule};
use super::{is_measure, role};

pub fn rewrite(builder: Builder<'_, '_>, mut choices: Choices) {
    let nodes = std::mem::take(&mut builder.graph.nodes);
    let mut writer = Writer { builder, parts: HashMap::new(), distributed: HashMap::new() };
    for (index, node) in nodes.into_iter().enumerate() {
        choices.parts.remove(&index).into_iter().flatten().for_each(|part| writer.compute_part(&node, part));
        match choices.splits.get(&index) {
            Some(Split::Rows(cut)) => writer.by_rows(node, *cut),
            Some(Split::Columns) => writer.by_columns(node),
            Some(Split::Vocabulary) => writer.by_vocabulary(node),
            None => writer.whole(node),
        }
    }
}

struct Writer<'a, 'p> {
    builder: Builder<'a, 'p>,
    parts: HashMap<(ValueId, Cut), ValueId>,
    /// Values that come from split weights, with their cuts. Having them whole takes an exchange.
    distributed: HashMap<ValueId, Vec<Cut>>,
}

impl Writer<'_, '_> {
    fn part(&mut self, whole: ValueId, cut: Cut) -> ValueId {
        *self.parts.entry((whole, cut)).or_insert_with(|| self.builder.cut(whole, cut))
    }

    fn compute_part(&mut self, node: &Node, Part { result, cut, rule }: Part) {
        // It came with the part of another result.
        if self.parts.contains_key(&(result, cut)) {
            return;
        }
        let mut inputs = node.inputs.clone();
        let mut is_distributed = Product::of(self.builder.graph, node).is_some() || node.op.writes_resident();
        for (input, cut) in inputs.iter_mut().zip(rule.operands) {
            if let Some((whole, cut)) = input.zip(cut) {
                is_distributed |= self.distributed.contains_key(&whole);
                *input = Some(self.part(whole, cut));
            }
        }
        let made: Vec<_> = if rule.form == Form::Alias {
            inputs[0].map(|part| (result, part)).into_iter().collect()
        } else {
            let mut op = node.op.clone();
            if rule.form == Form::Resized {
                inputs[1] = inputs[1].map(|target| self.builder.resized_target(node, target, cut));
            } else if let Form::Paged(heads) = rule.form {
                op = heads.layer().op();
                for operand in [1, 2] {
                    inputs[operand] = inputs[operand].map(|part| heads.arrange(&mut self.builder, operand, part));
                }
            }
            let part_of = |&whole: &ValueId| self.builder.value(whole, cut.fact(self.builder.graph.fact(whole)));
            let outputs: Vec<_> = node.outputs.iter().map(part_of).collect();
            self.builder.graph.nodes.push(Node { op, inputs, outputs: outputs.clone(), ..node.clone() });
            node.outputs.iter().copied().zip(outputs).collect()
        };
        for (whole, part) in made {
            self.parts.insert((whole, cut), part);
            if is_distributed {
                self.distributed.entry(whole).or_default().push(cut);
            }
        }
    }

    fn whole(&mut self, mut node: Node) {
        if is_measure(&node) {
            // It reads only sizes that are symbols, and no such axis is cut.
            for input in node.inputs.iter_mut().flatten() {
                *input = self.distributed.get(input).map_or(*input, |cuts| self.parts[&(*input, cuts[0])]);
            }
        }
        let (is_random, mut exchanges) = (role(&node) == Some(Role::Random), Vec::new());
        // Of a cache and what is joined to it, only the new part is worth gathering.
        for output in node.outputs.iter_mut().filter(|_| !matches!(node.op.standard_name(), "Concat" | "GatherND")) {
            let (whole, fact) = (*output, self.builder.fact(*output));
            let even =
                self.distributed.get(&whole).into_iter().flatten().find(|it| it.is_even(&fact, self.builder.ranks));
            if let Some(&cut) = even {
                *output = self.builder.value(whole, fact);
                exchanges.push((Op::new("AllGather").with("axis", cut.axis as i64), self.parts[&(whole, cut)], whole));
            } else if is_random {
                // Ranks must go on from the same draw.
                *output = self.builder.value(whole, fact);
                exchanges.push((Op::new("Broadcast"), *output, whole));
            }
        }
        // A node that writes a cache is never dead, and its part has taken that over.
        if exchanges.is_empty() || !node.op.writes_resident() {
            self.builder.graph.nodes.push(node);
        }
        exchanges.into_iter().for_each(|(op, operand, result)| self.builder.collective(op, operand, result));
    }

    /// Adds a node with a new result in place of its own.
    fn redirect(&mut self, mut node: Node, fact: Fact) -> ValueId {
        let result = self.builder.value(node.outputs[0], fact);
        node.outputs[0] = result;
        self.builder.graph.nodes.push(node);
        result
    }

    /// The bias is added once, after the sums (C22). The residual is still a later node.
    fn by_rows(&mut self, mut node: Node, cut: Cut) {
        let rows = Product::of(self.builder.graph, &node).and_then(|product| product.rows_for(cut));
        let Some(rows) = rows else { return self.whole(node) };
        let (bias, result, fact) = (node.input(BIAS), node.outputs[0], self.builder.fact(node.outputs[0]));
        node.inputs =
            node.inputs.iter().zip([cut, rows]).map(|(input, cut)| input.map(|it| self.part(it, cut))).collect();
        if let Some(blocks) = Linear::of(&node.op).and_then(|linear| linear.blocks) {
            node.op = Linear::of_blocks(Blocks { depth: cut.len, ..blocks }).op();
        }
        let sums = self.redirect(node, fact.clone());
        let total = if bias.is_some() { self.builder.value(result, fact) } else { result };
        self.builder.collective(Op::new("AllReduce"), sums, total);
        self.builder.graph.nodes.extend(bias.map(|bias| Node::new(Op::new("Add"), [total, bias], result)));
    }

    /// The most that a rank takes of an axis that need not divide, and what this one takes.
    fn share(&self, size: usize) -> (usize, Range<usize>) {
        let most = size.div_ceil(self.builder.ranks);
        (most, self.builder.rank * most..size.min((self.builder.rank + 1) * most))
    }

    fn by_columns(&mut self, mut node: Node) {
        let (result, fact, shape) =
            (node.outputs[0], self.builder.fact(node.outputs[0]), self.builder.shape(node.outputs[0]));
        let all = shape.last().and_then(|columns| Cut::even(shape.len() - 1, columns.size()?, 1));
        let found =
            all.and_then(|all| Some((all, rule(self.builder.graph, self.builder.constants, &node, (result, all), 1)?)));
        let Some((Cut { axis, period: columns, .. }, rule)) = found else { return self.whole(node) };
        let (most, mine) = self.share(columns);
        for (input, cut) in node.inputs.iter_mut().zip(rule.operands) {
            *input = input.map(|whole| cut.map_or(whole, |cut| self.builder.slice(whole, cut.axis, mine.clone())));
        }
        let with_columns = |count: usize| resized(&fact, axis, |_| count.into());
        let mut part = self.redirect(node, with_columns(mine.len()));
        let (builder, gather) = (&mut self.builder, Op::new("AllGather").with("axis", axis as i64));
        if most * builder.ranks == columns {
            return builder.collective(gather, part, result);
        }
        if mine.len() < most {
            let pads = builder.list(std::iter::repeat_n(0, 2 * shape.len() - 1).chain([most - mine.len()]));
            part = builder.add(Op::new("Pad"), &[part, pads], with_columns(most));
        }
        let padded = builder.value(result, with_columns(most * builder.ranks));
        builder.collective(gather, part, padded);
        let [start, end, axis] = [0, columns, axis].map(|number| builder.list([number]));
        builder.graph.nodes.push(Node::new(Op::new("Slice"), [padded, start, end, axis], result));
    }

    fn by_vocabulary(&mut self, node: Node) {
        let (result, fact) = (node.outputs[0], self.builder.fact(node.outputs[0]));
        let zero = cast(Tensor::scalar(0f32).view(), fact.dtype).ok();
        let Some(((table, ids), zero)) = node.input(0).zip(node.input(1)).zip(zero) else { return self.whole(node) };
        let (rows, shape) = (self.builder.shape(table)[0].size().unwrap_or(0), self.builder.shape(ids));
        let (mine, of_ids) = (self.share(rows).1, |dtype| Fact::new(dtype, shape.clone()));
        let [none, one, all, first, last] =
            [0, 1, rows, mine.start, mine.len() - 1].map(|it| self.builder.tensor(Tensor::scalar(it as i32)));

        // Looking ids up among all rows' numbers resolves those that count from the end, and refuses those out of range.
        let numbers = self.builder.add(Op::new("Range"), &[none, all, one], Fact::new(DType::I32, shape_of(&[rows])));
        let row = self.redirect(
            Node { inputs: vec![Some(numbers), Some(ids)], op: Op::new("Gather"), ..node.clone() },
            of_ids(DType::I32),
        );
        let builder = &mut self.builder;
        let row = builder.add(Op::new("Sub"), &[row, first], of_ids(DType::I32));
        let nearest = builder.add(Op::new("Clip"), &[row, none, last], of_ids(DType::I32));
        let is_mine = builder.add(Op::new("Equal"), &[row, nearest], of_ids(DType::Bool));
        let (axis, zero, table) = (builder.list([shape.len()]), builder.tensor(zero), builder.slice(table, 0, mine));
        let by_row = Fact::new(DType::Bool, [&shape[..], &[Dim::ONE]].concat());
        let is_mine = builder.add(Op::new("Unsqueeze"), &[is_mine, axis], by_row);
        let found = self.redirect(Node { inputs: vec![Some(table), Some(nearest)], ..node }, fact.clone());
        let kept = self.builder.add(Op::new("Where"), &[is_mine, found, zero], fact);
        self.builder.collective(Op::new("AllReduce"), kept, result);
    }
}
