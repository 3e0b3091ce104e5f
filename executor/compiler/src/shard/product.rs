//! Products with a constant matrix, however they are spelled.

use millrace_ir::{Graph, Node};
use millrace_ops::fused::{BIAS, Linear, RESIDUAL};

use super::cut::Cut;

#[derive(Clone, Copy)]
pub struct Product {
    pub depth: usize,
    pub columns: usize,
    /// The matrix is the second operand. Its columns lie along this one of its first two axes.
    pub column_axis: usize,
    /// The size of the other: the depth, or the number of blocks in which that is quantised.
    rows: usize,
    pub bytes: usize,
    /// Whether the result is only a sum over the depth and perhaps a bias, so that ranks can each sum a part.
    pub is_sum: bool,
}

impl Product {
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let (op, mut depth, mut axes) = (&node.op, None, 2);
        let (transposed, is_sum) = match op.standard_name() {
            "MatMul" => (false, true),
            "MatMulInteger" => (false, false),
            "Gemm" => (op.flag("transB"), !op.flag("transA") && node.input(BIAS).is_none()),
            _ => {
                let Linear { transposed, blocks, activation } = Linear::of(op)?;
                if let Some(blocks) = blocks {
                    (depth, axes) = (Some(blocks.depth), 3);
                }
                let is_unpadded = blocks.is_none_or(|blocks| blocks.depth.is_multiple_of(blocks.coding.block));
                (transposed, is_unpadded && node.input(RESIDUAL).is_none() && activation.is_none())
            }
        };
        let matrix = graph.value(node.input(1)?);
        let sizes = matrix.constant.and(matrix.fact.sizes()).filter(|sizes| sizes.len() == axes)?;
        let is_ranked = node.operands().chain([node.outputs[0]]).all(|id| graph.fact(id).shape.is_some());
        let column_axis = usize::from(!transposed);
        let (columns, rows) = (sizes[column_axis], sizes[1 - column_axis]);
        let bytes = sizes.iter().product::<usize>() * matrix.fact.dtype.size();
        is_ranked.then_some(Self { depth: depth.unwrap_or(rows), columns, column_axis, rows, bytes, is_sum })
    }

    /// The rows of the matrix that multiply a part of the input.
    pub fn rows_for(self, input: Cut) -> Option<Cut> {
        input.on(1 - self.column_axis).rescaled(self.rows)
    }
}
