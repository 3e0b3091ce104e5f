//! Containers that go into and come out of blocks. Each of their parts gets a port of its own.

use std::mem::take;

use millrace_ir::{DType, Node, Op, Result, ValueId};

use super::{Held, Kind, Lowering};
use crate::link::block_names;

/// How many operands come before the captures.
fn own_operands(node: &Node) -> usize {
    node.inputs.len() - node.op.int("$captures").unwrap_or(0) as usize
}

impl Lowering<'_, '_> {
    /// `If`, `Loop` and `Scan`. Besides captures, only a loop's carried values and a branch's outputs may be containers.
    pub(super) fn control(&mut self, mut node: Node) -> Result<()> {
        let (own, is_if, is_loop) = (own_operands(&node), node.op.is("If"), node.op.is("Loop"));
        let (mut kinds, mut captures) = (Vec::new(), 0);
        for (index, input) in take(&mut node.inputs).into_iter().enumerate() {
            let held = match input {
                Some(input) if index >= own || (is_loop && index >= 2) => Some(self.get(input)),
                _ => input.map(|input| self.operand(input, false)).transpose()?,
            };
            kinds.push(held.as_ref().map(Held::kind).unwrap_or_default());
            let parts = held.map_or(vec![None], |held| held.parts().map(Some).collect());
            captures += if index >= own { parts.len() as i64 } else { 0 };
            node.inputs.extend(parts);
        }
        node.op.set("$captures", captures);

        let (names, mut outputs) = (block_names(&node.op), Vec::new());
        for (block, name) in node.blocks.iter_mut().zip(names) {
            let given = Lowering::new(block, self.import).run(&kinds[usize::from(is_if)..]);
            outputs.push(given.map_err(|error| error.within(name))?);
        }
        let either = |(a, b): (&Held, &Held)| Kind { optional: a.kind().optional || b.kind().optional, ..a.kind() };
        let kinds = match &outputs[..] {
            [then, otherwise] => then.iter().zip(otherwise).map(either).collect(),
            // The condition, then the carried values.
            _ if is_loop => kinds[1..own].to_vec(),
            _ => Vec::new(),
        };
        for ((block, name), given) in node.blocks.iter_mut().zip(names).zip(outputs) {
            Lowering::new(block, self.import).give(given, &kinds).map_err(|error| error.within(name))?;
        }
        node.outputs = self.define(&node.outputs, &kinds[usize::from(is_loop)..]);
        self.graph.nodes.push(node);
        Ok(())
    }

    /// `SequenceMap` becomes a loop that captures every operand, and carries the chunks of its results.
    pub(super) fn map(&mut self, mut node: Node) -> Result<()> {
        let own = own_operands(&node);
        let mut operands = vec![self.required(&node, 0, true)?];
        for index in 1..node.inputs.len() {
            let held = node.input(index).map(|input| self.get(input));
            let is_sequence = held.as_ref().is_some_and(|held| held.kind().sequence);
            operands.push(held.filter(|_| index >= own).map_or_else(|| self.required(&node, index, is_sequence), Ok)?);
        }
        let body = Lowering::new(&mut node.blocks[0], self.import);
        body.map_body(&operands, own).map_err(|error| error.within("body"))?;

        let mapped = operands[..own].iter().filter(|held| held.kind().sequence).map(|held| Some(held.value));
        let turns = self.emit(Op::fused("SequenceLength"), mapped.collect())?;
        let (none, captures) = (self.empty(DType::Text)?, Vec::from_iter(operands.iter().flat_map(Held::parts)));
        node.op.name = "Loop".to_owned();
        node.op.set("$captures", captures.len() as i64);
        let carried = node.outputs.iter().map(|_| none);
        node.inputs = [Some(turns), None].into_iter().chain(carried.chain(captures).map(Some)).collect();
        for chunks in node.outputs.clone() {
            let like = self.new_value();
            node.outputs.push(like);
            self.held.insert(chunks, Held { like: Some(like), ..Held::tensor(chunks) });
        }
        self.graph.nodes.push(node);
        Ok(())
    }

    /// The types of a map's results are known only in its body, so they leave it as empty scan outputs.
    fn map_body(mut self, operands: &[Held], own: usize) -> Result<()> {
        let (turn, going) = (self.new_value(), self.new_value());
        let mut reads = Vec::new();
        for index in (0..own).filter(|&index| operands[index].kind().sequence) {
            let sequence = self.new_value();
            let element = std::mem::replace(&mut self.graph.inputs[index], sequence);
            reads.push(Node::new(Op::new("SequenceAt"), [sequence, turn], element));
        }
        self.graph.nodes.splice(..0, reads);
        let kinds: Vec<_> = operands.iter().map(Held::kind).collect();
        let results = Lowering::new(self.graph, self.import).run(&kinds)?;
        Lowering::new(self.graph, self.import).give(results, &[])?;

        let (mut inputs, mut outputs, mut types) = (vec![turn, going], vec![going], Vec::<ValueId>::new());
        for result in take(&mut self.graph.outputs) {
            let (chunks, like) = (self.new_value(), self.empty_like(result)?);
            inputs.push(chunks);
            outputs.push(self.emit(Op::fused("SequenceInsert"), vec![Some(chunks), Some(like), Some(result)])?);
            types.push(like);
        }
        self.graph.inputs.splice(..0, inputs);
        self.graph.outputs = [outputs, types].concat();
        Ok(())
    }
}
