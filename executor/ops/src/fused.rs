//! Operators that only the compiler makes.
//!
//! Each is defined as the standard operators that it stands for, which makes its evaluation the oracle for its kernel.
//! Each has a file and a struct: `op` writes its attributes, and passes and back ends read them with `of`.
//!
//! Apart from weights, the operands are all FP32, all FP16 or all BF16. The work is done in FP32, and the result is
//! rounded once.

mod attention;
mod blocking;
mod channels_last;
mod conform;
mod dims;
mod encoding;
mod epilogue;
mod groups;
mod integer;
mod levels;
mod linear;
mod lookup;
mod paged;
mod pointwise;
mod quantized;
mod rotary;
mod sample;
mod sliced;
mod transfer;

use millrace_ir::{DType, Dim, Op, Result, Shape, Tensor, View, ensure, show_shape};

pub use self::attention::{Attention, Visibility, Window};
pub use self::blocking::QuantizeBlocks;
pub use self::channels_last::ChannelsLast;
pub use self::conform::Conform;
pub use self::dims::{Dims, SizeSource};
pub use self::encoding::{Blocks, Coding, Encoding, Rounded};
pub use self::epilogue::{ACTIVATION, BIAS, Product, RESIDUAL};
use self::epilogue::{check_residual, finish};
pub use self::groups::{Activations, BLOCK, Groups, SPAN};
pub use self::integer::{IntegerLinear, IntegerLookup, QuantizeWeights};
pub use self::levels::{Quantization, RoundTrip};
pub use self::linear::Linear;
pub use self::lookup::Lookup;
pub use self::paged::{Cached, Chunk, PagedAttention, Span};
pub use self::pointwise::Pointwise;
pub use self::quantized::{Ending, QuantizedProduct};
pub use self::rotary::RotaryEmbedding;
pub use self::sample::Sample;
pub use self::sliced::{Sliced, Slices};
pub use self::transfer::Transfer;
use crate::{Definition, Inputs, Output, Types, evaluate};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("Attention", (3, 6), |attributes| Ok(Box::new(Attention::read(attributes)?))),
    Definition::new("ChannelsLast", (1, 4), |attributes| Ok(Box::new(ChannelsLast::read(attributes)?))),
    Definition::new("Conform", (1, 4), |attributes| Ok(Box::new(Conform::read(attributes)?))),
    Definition::new("Dims", (0, Definition::MANY), |attributes| Ok(Box::new(Dims::read(attributes)?))),
    Definition::new("IntegerLinear", (2, 4), |attributes| Ok(Box::new(IntegerLinear::read(attributes)?))),
    Definition::new("IntegerLookup", (2, 2), |attributes| Ok(Box::new(IntegerLookup(Groups::read(attributes)?)))),
    Definition::new("Linear", (2, 4), |attributes| Ok(Box::new(Linear::read(attributes)?))),
    Definition::new("Lookup", (2, 2), |attributes| Ok(Box::new(Lookup::read(attributes)?))),
    Definition::new("PagedAttention", (6, 6), |attributes| Ok(Box::new(PagedAttention::read(attributes)?))),
    Definition::new("Pointwise", (1, Definition::MANY), |attributes| Ok(Box::new(Pointwise::read(attributes)?))),
    Definition::new("QuantizeBlocks", (1, 1), |attributes| Ok(Box::new(QuantizeBlocks::read(attributes)?))),
    Definition::new("QuantizeWeights", (1, 1), |attributes| Ok(Box::new(QuantizeWeights::read(attributes)?))),
    Definition::new("QuantizedConv", (2, 8), |attributes| Ok(Box::new(QuantizedProduct::read(attributes)?))),
    Definition::new("QuantizedLinear", (2, 8), |attributes| Ok(Box::new(QuantizedProduct::read(attributes)?))),
    Definition::new("RotaryEmbedding", (3, 3), |attributes| Ok(Box::new(RotaryEmbedding::read(attributes)?))),
    Definition::new("RoundTrip", (1, 1), |attributes| Ok(Box::new(RoundTrip::read(attributes)?))),
    Definition::new("Sample", (4, 4), |_| Ok(Box::new(Sample))),
    Definition::new("Sliced", (3, 6), |attributes| Ok(Box::new(Sliced::read(attributes)?))),
    Definition::new("Transfer", (1, 1), |_| Ok(Box::new(Transfer))),
];

/// Whether the arithmetic of fused operators is defined for this type.
pub fn takes(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}

const TAKEN: &str = "FP32, FP16 or BF16";

pub fn cast(tensor: View<'_>, to: DType) -> Result<Tensor> {
    apply(Op::new("Cast").with("to", to.onnx_code()), [tensor])
}

fn all_alike(operands: &Types<'_>) -> Result<Vec<DType>> {
    let dtype = operands.expect(0, TAKEN, takes)?;
    (1..operands.count()).try_for_each(|index| operands.optional_exactly(index, dtype))?;
    Ok(vec![dtype])
}

fn in_fp32(
    operands: &Inputs<'_>,
    result: &mut Output<'_>,
    compute: impl FnOnce(&Inputs<'_>) -> Result<Tensor>,
) -> Result<()> {
    let dtype = operands.get(0)?.dtype;
    if dtype == DType::F32 {
        return result.set(compute(operands)?);
    }
    let widen = |operand: &Option<View<'_>>| operand.filter(|it| it.dtype == dtype).map(|it| cast(it, DType::F32));
    let widened = operands.all().iter().map(|operand| widen(operand).transpose()).collect::<Result<Vec<_>>>()?;
    let views = widened.iter().zip(operands.all()).map(|(wide, &given)| wide.as_ref().map(Tensor::view).or(given));
    result.set(cast(compute(&Inputs::new(&views.collect::<Vec<_>>(), operands.blocks))?.view(), dtype)?)
}

fn apply<const N: usize>(op: Op, operands: [View<'_>; N]) -> Result<Tensor> {
    evaluate(&op, &operands.map(Some))
}

fn transposed(tensor: View<'_>, perm: &[i64]) -> Result<Tensor> {
    apply(Op::new("Transpose").with("perm", perm.to_vec()), [tensor])
}

fn permuted(shape: &[Dim], perm: &[i64]) -> Result<Shape> {
    ensure!(shape.len() == perm.len(), "an operand has shape {}, but must have {} axes", show_shape(shape), perm.len());
    Ok(perm.iter().map(|&axis| shape[axis as usize].clone()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{case, cast, check, counting, floats};

    #[test]
    fn products_add_their_bias_and_residual() {
        let (bias, residual) = (floats(&[1], &[10.0]), floats(&[2, 1], &[100.0, 200.0]));
        let bytes = |shape| cast(&counting(shape), DType::U8);
        let as_image = |rows: Tensor| rows.clone().reshaped(vec![2, 1, rows.shape()[1]]).unwrap();
        check([
            case(Op::fused("Linear"), [counting(&[2, 2]), counting(&[2, 1]), bias.clone(), residual.clone()])
                .gives([floats(&[2, 1], &[111.0, 213.0])]),
            case(
                Op::fused("QuantizedLinear"),
                [bytes(&[2, 2]), bytes(&[2, 1]), bias.clone(), residual.clone(), Tensor::scalar(2f32)],
            )
            .gives([floats(&[2, 1], &[112.0, 216.0])]),
            case(
                ChannelsLast::wrap(&Op::new("Conv")),
                [as_image(counting(&[2, 2])), counting(&[1, 2, 1]), bias, as_image(residual)],
            )
            .gives([floats(&[2, 1, 1], &[111.0, 213.0])]),
        ]);
    }
}
