//! What each operator makes of a rounding error in its operands.

use millrace_ir::{DType, Op};
use millrace_ops::Role;
use millrace_ops::fused::Conform;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Its results are continuous in its operands, and it means the same in every float type.
    Arithmetic,
    /// Its results hold its operands' elements, unchanged.
    Move,
    /// A `Cast` to another float type.
    Conversion,
    /// It reads only shapes.
    Measure,
    /// It may turn a rounding error into any difference, as `Floor` does. So may whatever is not listed here.
    Observer,
}

const MOVES: &str = "CenterCropPad Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity \
    Pad Reshape ReverseSequence Slice SpaceToDepth Split Squeeze TensorScatter Tile Transpose Trilu Unsqueeze Where";

const ARITHMETIC: &str = "Abs Acos Acosh Add Asin Asinh Atan Atanh Attention AveragePool BatchNormalization \
    CausalConvWithState Celu Clip Col2Im Conv ConvTranspose Cos Cosh CumProd CumSum DFT Div Dropout Einsum Elu Erf Exp \
    Expm1 GRU GeGLU Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization HardSigmoid HardSwish \
    InstanceNormalization LRN LSTM LayerNormalization LeakyRelu LinearAttention Log Log1p LogSoftmax LpNormalization \
    LpPool MatMul Max MaxPool Mean MeanVarianceNormalization Min Mish Mul Neg PRelu Pow RMSNormalization RNN Reciprocal \
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare \
    Relu Resize RotaryEmbedding STFT ScatterElements ScatterND Selu Sigmoid SimplifiedLayerNormalization Sin Sinh \
    Softmax Softplus Softsign Sqrt Sub Sum SwiGLU Swish Tan Tanh";

const MICROSOFT_ARITHMETIC: &str = "Attention BiasAdd BiasGelu BiasSplitGelu EmbedLayerNormalization FastGelu FusedConv \
    FusedGemm FusedMatMul Gelu GemmFastGelu GroupNorm GroupQueryAttention MatMulNBits MultiHeadAttention NhwcConv \
    QuickGelu RotaryEmbedding SkipGroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization TransposeMatMul";

impl Kind {
    pub fn of(op: &Op, role: Role, operands: &[Option<DType>], results: &[DType]) -> Self {
        let among = |names: &str| names.split(' ').any(|name| name == op.name);
        match op.domain.as_str() {
            _ if role == Role::Measure => Self::Measure,
            // Integers, flags and text have no small errors.
            _ if !results.iter().all(|dtype| dtype.is_float()) => Self::Observer,
            "" if op.is("Cast") && operands[0] != Some(results[0]) => Self::Conversion,
            "" if op.is("Cast") || among(MOVES) => Self::Move,
            _ if Conform::is(op) => Self::Move,
            "" if among(ARITHMETIC) => Self::Arithmetic,
            "com.microsoft" if among(MICROSOFT_ARITHMETIC) => Self::Arithmetic,
            _ => Self::Observer,
        }
    }

    /// Whether a rounding error in this operand can change a result by more than that.
    pub fn observes(self, op: &Op, operand: usize) -> bool {
        // An exponent may have to be whole, and the others choose elements or sizes.
        self == Self::Observer || (operand > 0 && matches!(op.standard_name(), "Dropout" | "Pow" | "Resize"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_operator_exists() {
        for (domain, names) in [("", MOVES), ("", ARITHMETIC), ("com.microsoft", MICROSOFT_ARITHMETIC)] {
            names.split(' ').for_each(|name| assert!(millrace_ops::is_known(domain, name), "{name}"));
        }
    }
}
