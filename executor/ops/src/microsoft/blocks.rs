//! `MatMulNBits`: a product with weights of a few bits each, which share a scale and a zero point in blocks.
//!
//! It is drawn as two operators. `JoinBlocks` puts each block's parameters beside its weights, and folds when they are
//! constants. `Linear` then has one operand of weights, which its kernel can pack.

use millrace_ir::{DType, Dim, Element, Op, Result, Shape, element_count, ensure, heap, shape_of, show_shape};

use crate::composite::{composite, refuse_attribute, refuse_operands};
use crate::fused::{Blocks, Linear, takes};
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

/// From `MatMulNBits`' weights, scales and zero points to [`Blocks`].
pub(super) struct JoinBlocks {
    layout: Blocks,
    columns: usize,
}

impl JoinBlocks {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self { layout: Blocks::read(attributes)?, columns: attributes.required("N", Attributes::count)? }))
    }
}

impl Operator for JoinBlocks {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        ensure!(
            operands.get(0)? == DType::U8 && operands.get(1)?.is_float(),
            "B must be UINT8, and scales a float type"
        );
        let usable = operands.optional(2).is_none_or(|dtype| dtype == DType::U8 || dtype.is_float());
        ensure!(usable, "zero_points must be UINT8 or a float type");
        Ok(vec![DType::U32])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (coding, blocks) = (self.layout.coding, self.layout.count());
        let is_packed = operands.optional(2).is_some_and(|zero_points| zero_points.dtype == DType::U8);
        let zero_points = if is_packed { coding.bytes(blocks) } else { blocks };
        let widths = [("B", blocks * coding.bytes(coding.block)), ("scales", blocks), ("zero_points", zero_points)];
        for (operand, (name, width)) in operands.present().zip(widths) {
            let count = element_count(&[self.columns, width])?;
            let fits = !Dim::product(operand.shape).differs(&count.into());
            ensure!(fits, "{name} has shape {}, but must have {count} elements", show_shape(operand.shape));
        }
        Ok(vec![shape_of(&[self.columns, blocks, self.layout.block_words()])])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (coding, blocks, scales) = (self.layout.coding, self.layout.count(), operands.numbers::<f32>(1)?);
        let zero_points = match operands.optional(2).filter(|given| given.dtype == DType::U8) {
            Some(packed) => {
                let columns = packed.bytes().chunks_exact(coding.bytes(blocks));
                let mut numbers = heap::with_capacity(scales.len());
                numbers.extend(columns.flat_map(|bytes| (0..blocks).map(|block| coding.number(bytes, block))));
                Some(numbers.into())
            }
            None => operands.optional_numbers::<f32>(2),
        };
        let joined = u8::write(results[0].raw()?).chunks_exact_mut(4 * self.layout.block_words());
        let levels = operands.get(0)?.bytes().chunks_exact(coding.bytes(coding.block));
        for (index, (joined, levels)) in joined.zip(levels).enumerate() {
            joined[..4].copy_from_slice(&scales[index].to_le_bytes());
            if let Some(zero_points) = &zero_points {
                joined[4..8].copy_from_slice(&zero_points[index].to_le_bytes());
            }
            joined[4 * self.layout.header_words()..].copy_from_slice(levels);
        }
        Ok(())
    }
}

pub(super) fn matmul(attributes: &mut Attributes<'_>) -> Built {
    refuse_attribute(attributes, "weight_prepacked", &[0])?;
    // The least accuracy that will do. Any but bytes gets FP32, which is the highest.
    let allows_bytes = attributes.int("accuracy_level")? == Some(4);
    let (layout, columns) = (Blocks::read(attributes)?, attributes.required("N", Attributes::count)?);
    let types =
        |operands: &Types<'_>| refuse_operands(operands, 4, &["g_idx"]).and(operands.float(0)).map(|it| vec![it]);
    composite(types, move |trace| {
        let blocks = Blocks { has_zero_points: trace.operands.has(3), ..layout };
        let join = blocks.describe(Op::fused("JoinBlocks")).with("N", columns as i64);
        let product =
            Linear::of_blocks(Blocks { rounds_activations: allows_bytes && blocks.coding.bits == 4, ..blocks }).op();
        let weights = trace.apply(join, [Some(trace.operand(1)?), Some(trace.operand(2)?), trace.optional(3)])?;
        let x = trace.float(0)?;
        let x = if takes(x.dtype()) { x } else { x.cast(DType::F32)? };
        let bias = trace.optional(5).map(|bias| bias.cast(x.dtype())).transpose()?;
        Ok(vec![trace.apply(product, [Some(x), Some(weights), bias])?])
    })
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::hostile::{EVALUATED, Trial};
    use crate::microsoft::op;
    use crate::testing::{case, check, floats};

    #[test]
    fn unpacked_zero_points_are_reserved() {
        const COLUMNS: usize = 5000;
        let op = Op::fused("JoinBlocks").with("K", 16).with("N", COLUMNS as i64).with("block_size", 16).with("bits", 2);
        let bytes = |count| Tensor::vector(vec![0u8; count]);
        let operands = [bytes(4 * COLUMNS), floats(&[COLUMNS], &[1.0; COLUMNS]), bytes(COLUMNS)].map(Some).into();
        assert_eq!(Trial { op: op.with("$zero_points", true), operands, results: 1 }.explore(0), Ok(EVALUATED));
    }

    #[test]
    fn low_bits_come_first_and_each_block_has_its_parameters() {
        // The input picks weights 0 and 1 of the first block, times 1 and 10, and weight 0 of the second, times 100.
        let product = |bits: usize, first_bytes: [u8; 2], more: &[Option<Tensor>]| {
            let mut x = [0.0; 17];
            (x[0], x[1], x[16]) = (1.0, 10.0, 100.0);
            let mut block = vec![0u8; 2 * bits];
            block[..2].copy_from_slice(&first_bytes);
            let given = [floats(&[1, 17], &x), Tensor::vector(block.repeat(2)), floats(&[2], &[1.0, 2.0])].map(Some);
            let op = op("MatMulNBits").with("K", 17).with("N", 1).with("block_size", 16).with("bits", bits as i64);
            case(op, [&given, more].concat())
        };
        let one = |value| [floats(&[1, 1], &[value])];
        check([
            product(4, [0xA9, 0], &[]).gives(one(221.0)),
            product(8, [129, 130], &[]).gives(one(221.0)),
            product(2, [0b0011, 0], &[]).gives(one(181.0)),
            product(4, [0xA9, 0], &[Some(Tensor::vector(vec![0x79u8]))]).gives(one(410.0)),
            product(4, [0xA9, 0], &[Some(floats(&[2], &[9.0, 8.5])), None, Some(floats(&[1], &[0.5]))])
                .gives(one(110.5)),
            // Beside 127, 1.4 is rounded to 1.
            case(
                op("MatMulNBits").with("K", 2).with("N", 1).with("block_size", 16).with("accuracy_level", 4),
                [floats(&[1, 2], &[127.0, 1.4]), Tensor::vector(vec![0xA9u8; 8]), floats(&[1], &[1.0])],
            )
            .gives(one(129.0)),
            product(4, [0; 2], &[Some(Tensor::vector(vec![0u8; 2]))]).fails("zero_points has shape [2]"),
            product(4, [0; 2], &[None, Some(Tensor::vector(vec![0i32; 17]))]).fails("(g_idx) is not supported"),
            product(3, [0; 2], &[]).fails("'bits' is 3"),
        ]);
    }
}
