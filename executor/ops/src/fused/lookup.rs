//! Rows of a table of weights in any [`Encoding`].

use millrace_ir::{DType, Op, Result, Shape};

use super::encoding::{Blocks, Encoding, matrix_shape};
use crate::indexing::position;
use crate::pace::Pace;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

/// `Gather` along the first axis of a matrix, widened to FP32.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lookup {
    /// `None` if the weights are floats.
    pub blocks: Option<Blocks>,
    /// Whether the table is also the weights of a transposed `Linear`, whose copy a kernel should then share.
    pub tied: bool,
}

impl Lookup {
    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("Lookup").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        Ok(Self { blocks: Blocks::read_optional(attributes)?, tied: attributes.flag("tied", false)? })
    }

    pub fn op(self) -> Op {
        self.blocks.iter().fold(Op::fused("Lookup").with("tied", self.tied), |op, blocks| blocks.describe(op))
    }
}

impl Operator for Lookup {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Encoding::of(operands.get(0)?, self.blocks)?;
        operands.index(1).map(|_| vec![DType::F32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let [_, width] = matrix_shape(operands.shape(0)?, self.blocks)?;
        Ok(vec![[operands.shape(1)?, &[width]].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (table, indices, mut pace) = (operands.get(0)?, operands.numbers::<i64>(1)?, Pace::new(operands));
        let encoding = Encoding::of(table.dtype, self.blocks)?;
        let width = self.blocks.map_or(table.shape[1], |blocks| blocks.depth);
        let row_bytes = encoding.bytes(width);
        for (out, &index) in results[0].data::<f32>()?.chunks_exact_mut(width).zip(indices.iter()) {
            pace.spend(width)?;
            encoding.decode(&table.bytes()[position(index, 0, table.shape[0])? * row_bytes..][..row_bytes], out);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Tensor;

    use super::*;
    use crate::fused::Coding;
    use crate::testing::{case, cast, check, counting, floats, ints, list};

    #[test]
    fn rows_are_widened() {
        let rows = |dtype, indices| case(Lookup::default().op(), [cast(&counting(&[3, 2]), dtype), indices]);
        let blocks = Blocks {
            coding: Coding { bits: 4, block: 16 },
            depth: 2,
            has_zero_points: false,
            rounds_activations: false,
        };
        let words = Tensor::from_vec(vec![2, 1, 3], vec![0, 0, 0, 2f32.to_bits(), 0xA7, 0]);
        check([
            rows(DType::F32, ints(&[], &[1])).gives([floats(&[2], &[2.0, 3.0])]),
            rows(DType::F16, list(&[-1, 0])).gives([floats(&[2, 2], &[4.0, 5.0, 0.0, 1.0])]),
            rows(DType::BF16, ints(&[1, 1], &[2])).gives([floats(&[1, 1, 2], &[4.0, 5.0])]),
            rows(DType::BF16, list(&[])).gives([counting(&[0, 2])]),
            rows(DType::F16, list(&[3])).fails("index 3 is out of range for axis 0 of size 3"),
            case(Lookup { blocks: Some(blocks), tied: false }.op(), [words, list(&[1])])
                .gives([floats(&[1, 2], &[-2.0, 4.0])]),
        ]);
    }
}
