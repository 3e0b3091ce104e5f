//! Computes FP16 and BF16 in FP32, which is what the CPU's kernels and fusions take.
//!
//! A value is either rounded to its 16 bits for all its readers, or stays in FP32 for all of them. This comes before
//! inference, which then folds the casts of constants and respells the operators as in any FP32 program.

pub mod kinds;
mod rounding;
mod survey;

use std::collections::HashMap;

use millrace_ir::{DType, Fact, Graph, Node, Op, Program, Value, ValueId, heap};
use millrace_ops::Attributes;

use self::kinds::Kind;
use self::rounding::{Fidelity, any_result};
use self::survey::Survey;
use crate::constants::Constants;

pub fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

fn widened(dtype: DType) -> DType {
    if is_half(dtype) { DType::F32 } else { dtype }
}

/// `graph` is the program's, and `state` names inputs, each with the output that is fed back to it.
pub fn widen(graph: &mut Graph, program: &Program, state: &[(String, String)], constants: &mut Constants<'_>) {
    let written = program.inputs.iter().map(|input| input.dtype).chain(program.literals.iter().map(|it| it.dtype()));
    if !{ written }.any(is_half) && !crate::shard::has(graph, casts_to_half) {
        return;
    }
    for (input, spec) in graph.inputs.iter().zip(&program.inputs) {
        graph.values[input.index()].fact.dtype = spec.dtype;
    }
    let fed_back: HashMap<_, _> = state.iter().map(|(input, output)| (input, output)).collect();
    let outputs: HashMap<_, _> = program.outputs.iter().map(|it| &it.name).zip(graph.outputs.clone()).collect();
    let source_of = |position: usize| outputs.get(fed_back.get(&program.inputs[position].name)?).copied();
    let Some(survey) = survey::survey(graph, constants, &|position| source_of(position).is_some()) else { return };
    let state = graph.inputs.iter().enumerate().filter_map(|(position, &input)| Some((input, source_of(position)?)));
    let observed = rounding::observed(graph, &survey, &state.collect::<Vec<_>>());
    rewrite(graph, survey, &observed, constants);
}

fn casts_to_half(op: &Op) -> bool {
    op.is("Cast") && Attributes::new(op, 1).dtype("to").is_ok_and(|to| to.is_some_and(is_half))
}

fn rewrite(graph: &mut Graph, survey: Survey, observed: &[bool], constants: &mut Constants<'_>) {
    let fidelities = rounding::fidelities(graph, &survey, observed);
    let rounded = rounding::rounded(graph, &survey, &fidelities, constants);
    let (nodes, count) = (std::mem::take(&mut graph.nodes), graph.values.len());
    let mut rewriter = Rewriter { graph, constants, wide: vec![None; count], is_unrounded: vec![false; count] };
    for (mut node, surveyed) in nodes.into_iter().zip(survey.nodes) {
        let is_strict = |value: ValueId| observed[value.index()] || fidelities[value.index()] == Fidelity::Strict;
        let blocks_are_strict = any_result(&node, observed) || node.operands().any(is_strict);
        for (block, survey) in node.blocks.iter_mut().zip(surveyed.blocks) {
            rewrite(block, survey, &vec![blocks_are_strict; block.values.len()], rewriter.constants);
        }
        let widens = match surveyed.kind {
            Kind::Arithmetic => fidelities[node.outputs[0].index()] != Fidelity::Fixed,
            // Moving 16 bits is exact, and keeps tables and caches narrow.
            Kind::Move | Kind::Measure => node.operands().any(|operand| rewriter.is_unrounded[operand.index()]),
            Kind::Conversion | Kind::Observer => false,
        };
        if widens { rewriter.add_widened(node, &rounded) } else { heap::push(&mut rewriter.graph.nodes, node) }
    }
}

struct Rewriter<'a, 'p> {
    graph: &'a mut Graph,
    constants: &'a mut Constants<'p>,
    /// By 16-bit value, the same number in FP32, once there is one.
    wide: Vec<Option<ValueId>>,
    /// Whether that is all there is of the value.
    is_unrounded: Vec<bool>,
}

impl Rewriter<'_, '_> {
    fn add_widened(&mut self, mut node: Node, rounded: &[bool]) {
        if node.op.is("Cast") {
            node.op = Op::new("Identity");
        }
        node.inputs.iter_mut().flatten().for_each(|input| *input = self.in_fp32(*input));
        let mut roundings = Vec::new();
        for output in &mut node.outputs {
            let (half, dtype) = (*output, self.graph.fact(*output).dtype);
            if !is_half(dtype) {
                continue;
            }
            *output = self.new_wide(half);
            if rounded[half.index()] {
                roundings.push(cast(*output, half, dtype));
            } else {
                (self.wide[half.index()], self.is_unrounded[half.index()]) = (Some(*output), true);
            }
        }
        [node].into_iter().chain(roundings).for_each(|node| heap::push(&mut self.graph.nodes, node));
    }

    fn in_fp32(&mut self, value: ValueId) -> ValueId {
        if !is_half(self.graph.fact(value).dtype) {
            return value;
        }
        if let Some(wide) = self.wide[value.index()] {
            return wide;
        }
        if let Some(literal) = self.graph.value(value).constant {
            self.constants.note_widening(self.constants.imported(literal));
        }
        let wide = self.new_wide(value);
        heap::push(&mut self.graph.nodes, cast(value, wide, DType::F32));
        *self.wide[value.index()].insert(wide)
    }

    fn new_wide(&mut self, half: ValueId) -> ValueId {
        let name = self.graph.value(half).name.clone();
        self.graph.add_value(Value { name, fact: Fact::unranked(DType::F32), ..Value::default() })
    }
}

fn cast(from: ValueId, to: ValueId, dtype: DType) -> Node {
    Node::new(Op::new("Cast").with("to", dtype.onnx_code()), [from], to)
}
