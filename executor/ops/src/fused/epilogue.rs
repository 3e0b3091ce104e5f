//! What follows a product or a convolution in the same step.

use millrace_ir::{Dim, Formula, Op, Result, Tensor, View, ensure, show_shape};

use super::pointwise::evaluate_formula;
use super::{ChannelsLast, Ending, Linear, QuantizedProduct, apply};
use crate::Facts;
use crate::shape::may_be_equal;

/// A product or convolution computes `activation(result + bias + residual)`, where each of the three is optional.
pub const BIAS: usize = 2;
pub const RESIDUAL: usize = 3;
pub const ACTIVATION: &str = "$activation";

/// The operators that have an epilogue.
#[derive(Clone, Debug)]
pub enum Product {
    Linear(Linear),
    /// One that ends in floats.
    Quantized(QuantizedProduct),
    /// Of `Conv` or `ConvTranspose`.
    Convolution(ChannelsLast),
}

impl Product {
    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        let convolves = |step: &ChannelsLast| step.inner.is("Conv") || step.inner.is("ConvTranspose");
        (Linear::of(op).map(Self::Linear))
            .or_else(|| QuantizedProduct::of(op).filter(|step| step.ending == Ending::Floats).map(Self::Quantized))
            .or_else(|| ChannelsLast::of(op).filter(convolves).map(Self::Convolution))
    }

    pub fn activation(&self) -> Option<&Formula> {
        match self {
            Self::Linear(step) => step.activation.as_ref(),
            Self::Quantized(step) => step.activation.as_ref(),
            Self::Convolution(step) => step.activation.as_ref(),
        }
    }

    /// The operator, ending in this activation.
    pub fn activated(self, formula: Formula) -> Op {
        let activation = Some(formula);
        match self {
            Self::Linear(step) => Linear { activation, ..step }.op(),
            Self::Quantized(step) => QuantizedProduct { activation, ..step }.op(),
            Self::Convolution(step) => ChannelsLast { activation, ..step }.op(),
        }
    }
}

pub(super) fn check_residual(operands: &Facts<'_>, shape: &[Dim]) -> Result<()> {
    let Some(residual) = operands.optional(RESIDUAL) else { return Ok(()) };
    let equal = may_be_equal(residual.shape, shape);
    ensure!(equal, "shapes {} and {} cannot be added", show_shape(shape), show_shape(residual.shape));
    Ok(())
}

pub(super) fn finish(mut sum: Tensor, addends: &[Option<View<'_>>], activation: Option<&Formula>) -> Result<Tensor> {
    for addend in addends.iter().flatten() {
        sum = apply(Op::new("Add"), [sum.view(), *addend])?;
    }
    activation.map_or(Ok(sum.clone()), |formula| evaluate_formula(formula, &[Some(sum.view())]))
}
