//! Pointwise operators, fused into one formula.

use millrace_ir::{DType, Error, Formula, Op, Result, Shape, Tensor, Term, View};

use super::{all_alike, in_fp32};
use crate::broadcast::{broadcast_all, broadcast_row_axes};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Role, Types, evaluate};

/// A formula of operands that broadcast.
#[derive(Clone, Debug)]
pub struct Pointwise {
    pub formula: Formula,
}

impl Pointwise {
    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("Pointwise").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        Ok(Self { formula: attributes.required("formula", Attributes::formula)? })
    }

    pub fn op(self) -> Op {
        Op::fused("Pointwise").with("formula", self.formula)
    }
}

impl Operator for Pointwise {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        all_alike(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![broadcast_all(operands)?])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        in_fp32(operands, &mut results[0], |operands| evaluate_formula(&self.formula, operands.all()))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        broadcast_row_axes(operands)
    }

    fn role(&self) -> Role {
        Role::Pointwise
    }
}

pub(super) fn evaluate_formula(formula: &Formula, operands: &[Option<View<'_>>]) -> Result<Tensor> {
    let malformed = || Error::internal("a malformed formula");
    let mut terms: Vec<Tensor> = Vec::new();
    for term in &formula.terms {
        terms.push(match term {
            Term::Operand(index) => operands[*index].ok_or_else(malformed)?.to_tensor(),
            Term::Scalar(value) => Tensor::scalar(*value),
            Term::Apply(op, arguments) => {
                evaluate(op, &arguments.iter().map(|&at| Some(terms[at].view())).collect::<Vec<_>>())?
            }
        });
    }
    terms.pop().ok_or_else(malformed)
}
