//! Counts the arithmetic of products and convolutions by their definitions: 2 for each multiply-add.

use crate::Inputs;

/// Empty if the operand is absent.
pub(crate) fn shape<'a>(operands: &Inputs<'a>, index: usize) -> &'a [usize] {
    operands.optional(index).map_or(&[], |operand| operand.shape)
}

/// Each element of a tensor of this shape takes part in as many multiply-adds as the sizes in `each` multiply to.
pub(crate) fn multiply_adds(shape: &[usize], each: &[usize]) -> u64 {
    shape.iter().chain(each).fold(2, |count, &size| count.saturating_mul(size as u64))
}

/// A product that sums over the last axis of operand 0.
pub(crate) fn product(operands: &Inputs<'_>, result: &[usize]) -> u64 {
    multiply_adds(result, &[shape(operands, 0).last().copied().unwrap_or(1)])
}

/// Each element of `planes` meets one filter: those of a convolution's result, or of a transposed one's operand.
pub(crate) fn convolution(planes: &[usize], weights: &[usize]) -> u64 {
    multiply_adds(planes, weights.get(1..).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::fused::ChannelsLast;
    use crate::testing::counting;
    use crate::{Inputs, NoBlocks, build};

    #[test]
    fn multiply_adds_are_counted_from_shapes() {
        let (grouped, one) = (Op::new("Conv").with("group", 2), &[][..]);
        let cases: [(Op, &[&[usize]], u64); 13] = [
            (Op::new("MatMul"), &[&[5, 2, 3], &[3, 7]], 5 * 2 * 3 * 7),
            (Op::new("Gemm").with("transA", 1), &[&[3, 2], &[3, 7]], 2 * 3 * 7),
            (Op::fused("Linear").with("transposed", 1), &[&[2, 3], &[7, 3]], 2 * 3 * 7),
            (Op::new("MatMulInteger"), &[&[2, 3], &[3, 7]], 2 * 3 * 7),
            (Op::new("QLinearMatMul"), &[&[2, 3], one, one, &[3, 7], one, one, one, one], 2 * 3 * 7),
            (grouped.clone(), &[&[1, 4, 9], &[6, 2, 3]], 6 * 7 * 2 * 3),
            (ChannelsLast::wrap(&grouped), &[&[1, 9, 4], &[6, 2, 3]], 6 * 7 * 2 * 3),
            (Op::new("ConvInteger"), &[&[1, 2, 9], &[6, 2, 3]], 6 * 7 * 2 * 3),
            (Op::new("QLinearConv"), &[&[1, 2, 9], one, one, &[6, 2, 3], one, one, one, one], 6 * 7 * 2 * 3),
            (Op::new("ConvTranspose").with("strides", vec![2i64]), &[&[1, 4, 9], &[4, 5, 3]], 4 * 9 * 5 * 3),
            (
                Op::fused("Attention").with("k_perm", vec![0i64, 2, 1, 3]).with("out_perm", vec![3i64, 2, 1, 0]),
                &[&[1, 2, 3, 4], &[1, 5, 2, 4], &[1, 2, 5, 7]],
                2 * 3 * 5 * (4 + 7),
            ),
            (ChannelsLast::wrap(&Op::new("GlobalMaxPool")), &[&[1, 9, 4]], 0),
            (Op::new("Relu"), &[&[9]], 0),
        ];
        for (op, shapes, multiply_adds) in cases {
            let tensors: Vec<Tensor> = shapes.iter().map(|shape| counting(shape)).collect();
            let operands: Vec<_> = tensors.iter().map(|tensor| Some(tensor.view())).collect();
            let operator = build(&op, operands.len(), 1).unwrap();
            let result = operator.sizes(&operands).unwrap().remove(0).unwrap();
            let counted = operator.operations(&Inputs::new(&operands, &NoBlocks), &result);
            assert_eq!(counted, 2 * multiply_adds, "{op:?}");
        }
    }
}
