//! Finds the FP32 values that 16 bits may not hold.

use millrace_ir::{DType, Formula, Graph, Node, Op, Term};
use millrace_ops::fused::{BIAS, Pointwise, RESIDUAL};

use super::classes::{Class, Nature, activation, shares_type};
use crate::constants::{Constants, Magnitude};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Range {
    Fits,
    /// It comes from a constant that is too large or too small.
    Unfit,
    /// It comes from a long sum or a power. That holds on every rank, whatever its share of the weights is.
    Grown,
}

const GROWING: &str = "Cosh CumProd CumSum Exp Expm1 Pow Reciprocal ReduceL1 ReduceL2 ReduceProd ReduceSum \
    ReduceSumSquare Sinh";
const BOUNDED: &str = "Cos Erf GroupNormalization HardSigmoid InstanceNormalization LayerNormalization Log \
    RMSNormalization Sigmoid Sin Softmax Softsign Tanh";

/// By node, the widest range among its results and the operands that it would have to round.
pub fn ranges(graph: &Graph, natures: &[Nature], constants: &mut Constants<'_>, half: DType) -> Vec<Range> {
    let mut of_values = vec![Range::Fits; graph.values.len()];
    let of_node = |(node, nature): (&Node, &Nature)| {
        if nature.class == Class::Measure {
            return Range::Fits;
        }
        let is_product = nature.class == Class::Product;
        let mut of_constants = Range::Fits;
        let of_operand = |(position, operand): (usize, &Option<millrace_ir::ValueId>)| {
            let Some(id) = operand.filter(|_| shares_type(&node.op, position)) else { return Range::Fits };
            let Some(constant) = graph.value(id).constant else {
                // Otherwise no product could follow a normalisation that is written by hand.
                let is_multiplied = is_product && position < RESIDUAL && of_values[id.index()] == Range::Grown;
                return if is_multiplied { Range::Fits } else { of_values[id.index()] };
            };
            let range = match constants.magnitude(constant, half) {
                Magnitude::Tiny if position == BIAS && (is_product || node.op.name.ends_with("Normalization")) => {
                    Range::Fits
                }
                magnitude => of_magnitude(magnitude),
            };
            of_constants = of_constants.max(range);
            range
        };
        let operands: Vec<_> = node.inputs.iter().enumerate().map(of_operand).collect();
        let read = operands.iter().copied().max().unwrap_or(Range::Fits);
        let made = match (Pointwise::of(&node.op), activation(&node.op)) {
            (Some(step), _) => of_formula(&step.formula, &operands, half),
            // BF16 has FP32's range, so there a product is not worth widening for its activation.
            (_, Some(formula)) if half == DType::F16 => of_formula(formula, &[read], half).max(read),
            _ => of_op(&node.op, &operands, node.input(0) == node.input(1)).max(of_constants),
        };
        for &result in node.outputs.iter().filter(|&&result| graph.fact(result).dtype == DType::F32) {
            of_values[result.index()] = made;
        }
        read.max(made)
    };
    graph.nodes.iter().zip(natures).map(of_node).collect()
}

fn of_magnitude(magnitude: Magnitude) -> Range {
    if matches!(magnitude, Magnitude::Tiny | Magnitude::Vast) { Range::Unfit } else { Range::Fits }
}

fn of_op(op: &Op, operands: &[Range], repeats_operand: bool) -> Range {
    let among = |names: &str| names.split(' ').any(|name| op.is(name));
    match operands {
        _ if among(GROWING) || (op.is("Mul") && repeats_operand) => Range::Grown,
        _ if among(BOUNDED) => Range::Fits,
        [dividend, _] if op.is("Div") => *dividend,
        _ => operands.iter().copied().max().unwrap_or(Range::Fits),
    }
}

/// A formula is computed in FP32, so only its last term has to fit.
fn of_formula(formula: &Formula, operands: &[Range], half: DType) -> Range {
    let mut terms: Vec<Range> = Vec::with_capacity(formula.terms.len());
    for term in &formula.terms {
        terms.push(match term {
            Term::Operand(index) => operands[*index],
            Term::Scalar(number) => of_magnitude(Magnitude::of_number(*number, half)),
            Term::Apply(op, arguments) => {
                let ranges: Vec<_> = arguments.iter().map(|&at| terms[at]).collect();
                let by_number = arguments.get(1).is_some_and(|&at| matches!(formula.terms[at], Term::Scalar(_)));
                // A divisor that does not fit is a scale, and not a sum that the dividend is part of.
                let scale = if op.is("Div") && by_number { ranges[1] } else { Range::Fits };
                of_op(op, &ranges, arguments.first() == arguments.get(1)).max(scale)
            }
        });
    }
    terms.pop().unwrap_or(Range::Fits)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_listed_operator_exists() {
        for name in super::GROWING.split(' ').chain(super::BOUNDED.split(' ')) {
            assert!(millrace_ops::is_known("", name), "{name}");
        }
    }
}
