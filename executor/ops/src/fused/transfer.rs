//! The step that placement puts between devices.

use millrace_ir::{DType, Op, Result, Shape};

use crate::{Facts, Inferred, Inputs, Operator, Output, Types};

/// A copy of the operand on another device.
pub struct Transfer;

impl Transfer {
    pub fn op(self) -> Op {
        Op::fused("Transfer")
    }
}

impl Operator for Transfer {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.get(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        results[0].copy_from(operands.get(0)?)
    }
}
