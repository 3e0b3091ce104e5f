//! Products with a constant matrix, however they are spelled.

use millrace_ir::{Graph, Node};
use millrace_ops::fused::ACTIVATION;

#[derive(Clone, Copy)]
pub struct Product {
    pub depth: usize,
    pub columns: usize,
    /// The matrix is the second operand. Its columns lie along this axis, and its depth along the other.
    pub column_axis: usize,
    pub bytes: usize,
    /// Whether the result is only a sum over the depth, so that ranks can each sum a part.
    pub is_bare: bool,
}

impl Product {
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let (transposed, is_bare) = match node.op.standard_name() {
            "MatMul" => (false, true),
            "MatMulInteger" => (false, false),
            "Gemm" => (node.op.flag("transB"), !node.op.flag("transA") && node.input(2).is_none()),
            _ if node.op.is_fused("Linear") => (
                node.op.flag("transposed"),
                node.operands().count() == 2 && !node.op.attributes.contains_key(ACTIVATION),
            ),
            _ => return None,
        };
        let matrix = graph.value(node.input(1)?);
        let sizes: [usize; 2] = matrix.constant.and(matrix.fact.sizes())?.try_into().ok()?;
        let is_ranked = node.operands().chain([node.outputs[0]]).all(|id| graph.fact(id).shape.is_some());
        let column_axis = usize::from(!transposed);
        is_ranked.then(|| Self {
            depth: sizes[1 - column_axis],
            columns: sizes[column_axis],
            column_axis,
            bytes: sizes[0] * sizes[1] * matrix.fact.dtype.size(),
            is_bare,
        })
    }
}
