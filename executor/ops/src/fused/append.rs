//! A join that does not copy its first operand.

use millrace_ir::{DType, Op, Result, Shape, ensure};

use crate::{Attributes, Facts, Inferred, Inputs, Instance, Operator, Output, Stop, Types, build};

/// `Concat` of two operands along their first axis. If the first is an earlier result, it grows where it lies.
pub struct Append(Instance);

impl Append {
    pub fn build(_: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Self(build(&Op::new("Concat").with("axis", 0i64), 2, 1)?)))
    }
}

impl Operator for Append {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        ensure!(operands.get(0)? != DType::Text, "BYTES cannot grow in place");
        self.0.types(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        self.0.shapes(operands)?.ok_or(Stop::Unknown)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        match operands.blocks.fed_tensor(0) {
            Some(earlier) => results[0].set(earlier.appended(operands.get(1)?, results[0].shape()?)?),
            None => self.0.eval(operands, results),
        }
    }

    fn makes_own_memory(&self) -> bool {
        true
    }
}
