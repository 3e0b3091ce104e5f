//! Finds the types of a graph as it was written, and where the rounding of 16-bit arithmetic can be observed.

use millrace_ir::{DType, Fact, Graph, Node, Op, ValueId};
use millrace_ops::fused::Conform;
use millrace_ops::{Instance, Types};

use super::kinds::Kind;
use super::{is_half, widened};
use crate::constants::Constants;

pub struct Survey {
    /// By node.
    pub nodes: Vec<Surveyed>,
    /// Operands in which a rounding error would become more than one.
    pub observed: Vec<ValueId>,
}

pub struct Surveyed {
    pub kind: Kind,
    pub is_pure: bool,
    pub blocks: Vec<Survey>,
}

/// Gives every value its type. `is_inexact` says which inputs may carry errors from 16-bit arithmetic.
///
/// `None` if a type does not fit, which is for inference to report.
pub fn survey(graph: &mut Graph, constants: &Constants<'_>, is_inexact: &dyn Fn(usize) -> bool) -> Option<Survey> {
    for value in &mut graph.values {
        value.constant.iter().for_each(|&id| value.fact.dtype = constants.get(constants.imported(id)).dtype);
    }
    let mut inexact = vec![false; graph.values.len()];
    for (position, &input) in graph.inputs.iter().enumerate() {
        inexact[input.index()] = is_inexact(position) && graph.fact(input).dtype.is_float();
    }
    let mut is_softmax = vec![false; graph.values.len()];
    let mut found = Survey { nodes: Vec::with_capacity(graph.nodes.len()), observed: Vec::new() };
    for node in &mut graph.nodes {
        let operands: Vec<_> = node.inputs.iter().map(|it| it.map(|id| graph.values[id.index()].fact.dtype)).collect();
        let blocks = survey_blocks(node, &operands, constants)?;
        let outputs = |block: &Graph| block.outputs.iter().map(|&output| block.fact(output).clone()).collect();
        let block_outputs: Vec<Vec<_>> = node.blocks.iter().map(outputs).collect();
        let mut operator = millrace_ops::build(&node.op, node.inputs.len(), node.outputs.len()).ok()?;
        let results = operator.types(&Types::new(&operands, &block_outputs)).ok()?;
        if node.op.is("CastLike") {
            // Its second operand must not count as read.
            node.op = Op::new("Cast").with("to", results[0].onnx_code());
            node.inputs.truncate(1);
        }
        if Conform::is(&node.op) {
            Conform::forget_type(&mut node.op);
            operator = millrace_ops::build(&node.op, node.inputs.len(), node.outputs.len()).ok()?;
        }
        let kind = match Kind::of(&node.op, operator.role(), &operands, &results) {
            // Exporters zero the rows that are masked throughout so. Those are NaN in any precision.
            _ if node.op.is("IsNaN") && node.operands().all(|operand| is_softmax[operand.index()]) => Kind::Move,
            Kind::Arithmetic | Kind::Move if !node.op.is("Cast") && !can_widen(&operator, &operands, &results) => {
                Kind::Observer
            }
            kind => kind,
        };

        if blocks.is_empty() {
            let observed = node.inputs.iter().enumerate().filter(|&(position, _)| kind.observes(&node.op, position));
            found.observed.extend(observed.filter_map(|(_, id)| *id).filter(|id| inexact[id.index()]));
        } else if blocks.iter().any(|block| !block.observed.is_empty()) {
            found.observed.extend(node.operands().chain(node.outputs.iter().copied()));
        }
        let inherits = node.operands().any(|operand| inexact[operand.index()]);
        for (output, dtype) in node.outputs.iter().zip(results) {
            graph.values[output.index()].fact.dtype = dtype;
            is_softmax[output.index()] = node.op.is("Softmax");
            inexact[output.index()] = match kind {
                Kind::Arithmetic => inherits || is_half(dtype),
                Kind::Move | Kind::Conversion => inherits,
                Kind::Measure | Kind::Observer => !blocks.is_empty() && dtype.is_float(),
            };
        }
        found.nodes.push(Surveyed { kind, is_pure: operator.role().is_pure() && blocks.is_empty(), blocks });
    }
    Some(found)
}

fn survey_blocks(node: &mut Node, operands: &[Option<DType>], constants: &Constants<'_>) -> Option<Vec<Survey>> {
    if node.blocks.is_empty() {
        return Some(Vec::new());
    }
    let facts: Vec<_> = operands.iter().map(|dtype| dtype.map(Fact::unranked)).collect();
    let (own, captures) = facts.split_at(facts.len() - crate::infer::capture_count(node));
    let mut inputs = millrace_ops::control::block_inputs(&node.op, own).ok()?;
    inputs.extend(captures.iter().flatten().cloned());
    let survey_block = |block: &mut Graph| {
        (block.inputs.len() == inputs.len()).then_some(())?;
        block.inputs.iter().zip(&inputs).for_each(|(id, fact)| block.values[id.index()].fact.dtype = fact.dtype);
        survey(block, constants, &|_| true)
    };
    node.blocks.iter_mut().map(survey_block).collect()
}

/// Whether operands in FP32 give results in FP32. An attribute may fix a result's type.
fn can_widen(operator: &Instance, operands: &[Option<DType>], results: &[DType]) -> bool {
    let operands: Vec<_> = operands.iter().map(|dtype| dtype.map(widened)).collect();
    let types = operator.types(&Types::new(&operands, &[]));
    types.is_ok_and(|types| types.into_iter().eq(results.iter().copied().map(widened)))
}
