//! `MatMulNBits`: a product with weights of a few bits each, which share a scale and a zero point in blocks.
//!
//! It is drawn as two operators. `JoinBlocks` puts each block's parameters beside its weights, and folds when they are
//! constants. `BlockLinear` then has one operand of weights, which its kernel can pack.

use millrace_ir::heap;
use millrace_ir::{DType, Dim, Element, Op, Result, Shape, element_count, ensure, shape_of, show_shape};

use crate::composite::{composite, refuse_attribute, refuse_operands};
use crate::pace::Pace;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

/// How weights are quantised.
#[derive(Clone, Copy)]
pub struct Coding {
    /// 2, 4 or 8.
    pub bits: usize,
    /// Weights in a block: a power of two, and at least 16.
    pub block: usize,
}

impl Coding {
    pub(super) fn read(attributes: &mut Attributes<'_>, block: i64) -> Result<Self> {
        let bits = attributes.int_or("bits", 4)?;
        ensure!(matches!(bits, 2 | 4 | 8), "attribute 'bits' is {bits}, but must be 2, 4 or 8");
        let fits = (16..=1 << 24).contains(&block) && block.count_ones() == 1;
        ensure!(fits, "attribute 'block_size' is {block}, but must be a power of two from 16");
        Ok(Self { bits: bits as usize, block: block as usize })
    }

    /// The zero point of a block that is given none.
    pub fn middle(self) -> f32 {
        f32::from(1u8 << (self.bits - 1))
    }

    /// The bytes that this many numbers take.
    pub(super) fn bytes(self, count: usize) -> usize {
        count.div_ceil(8 / self.bits)
    }

    /// One of the numbers in some bytes. Low bits come first.
    #[inline]
    pub(super) fn number(self, bytes: &[u8], index: usize) -> f32 {
        f32::from(bytes[index * self.bits / 8] >> (index * self.bits % 8) & u8::MAX >> (8 - self.bits))
    }
}

/// `[.., depth]` times a matrix given as UINT32 `[columns, blocks, words]`, plus a bias. A block's words are the bits
/// of its FP32 scale, those of its FP32 zero point if it has one, and its weights.
#[derive(Clone, Copy)]
pub struct BlockLinear {
    pub coding: Coding,
    pub depth: usize,
    pub has_zero_points: bool,
}

fn read_size(attributes: &mut Attributes<'_>, name: &'static str) -> Result<usize> {
    let size = attributes.required(name, Attributes::int)?;
    ensure!((1..=i64::from(i32::MAX)).contains(&size), "attribute '{name}' is {size}, which is not a size");
    Ok(size as usize)
}

impl BlockLinear {
    pub fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let block = attributes.required("block_size", Attributes::int)?;
        let (coding, depth) = (Coding::read(attributes, block)?, read_size(attributes, "K")?);
        Ok(Self { coding, depth, has_zero_points: attributes.flag("$zero_points", false)? })
    }

    pub fn op(self) -> Op {
        let op = Op::fused("BlockLinear").with("bits", self.coding.bits as i64).with("K", self.depth as i64);
        op.with("block_size", self.coding.block as i64).with("$zero_points", self.has_zero_points)
    }

    pub fn blocks(self) -> usize {
        self.depth.div_ceil(self.coding.block)
    }

    /// The words of a block before its weights.
    pub fn header_words(self) -> usize {
        1 + usize::from(self.has_zero_points)
    }

    pub fn block_words(self) -> usize {
        self.header_words() + self.coding.bytes(self.coding.block) / 4
    }
}

impl Operator for BlockLinear {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(1, DType::U32)?;
        operands.optional_exactly(2, DType::F32)?;
        Ok(vec![operands.exactly(0, DType::F32)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (mut shape, weights) = (operands.shape(0)?.to_vec(), operands.shape(1)?);
        let fits = shape.pop().is_some_and(|depth| !depth.differs(&self.depth.into()));
        ensure!(fits, "the input has shape {}, but K is {}", show_shape(operands.shape(0)?), self.depth);
        ensure!(weights.get(1..) == Some(&shape_of(&[self.blocks(), self.block_words()])), "the blocks do not fit");
        let biased =
            operands.optional(2).is_none_or(|bias| bias.shape.len() == 1 && !bias.shape[0].differs(&weights[0]));
        ensure!(biased, "the bias must have {} elements", weights[0]);
        shape.push(weights[0].clone());
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (x, weights, bias) =
            (operands.get(0)?.data::<f32>(), operands.get(1)?, operands.optional_numbers::<f32>(2));
        let (out, mut pace, mut real) = (results[0].data::<f32>()?, Pace::new(operands), heap::filled(0.0, self.depth));
        let block_bytes = 4 * self.block_words();
        for (column, blocks) in weights.bytes().chunks_exact(self.blocks() * block_bytes).enumerate() {
            pace.spend(x.len())?;
            for (real, block) in real.chunks_mut(self.coding.block).zip(blocks.chunks_exact(block_bytes)) {
                let (header, levels) = block.split_at(4 * self.header_words());
                let parameter = |index: usize| header.as_chunks().0.get(index).copied().map(f32::from_le_bytes);
                let (scale, zero) = (parameter(0).unwrap_or(1.0), parameter(1).unwrap_or(self.coding.middle()));
                real.iter_mut()
                    .enumerate()
                    .for_each(|(at, real)| *real = (self.coding.number(levels, at) - zero) * scale);
            }
            for (out, row) in out.chunks_exact_mut(weights.shape[0]).zip(x.chunks_exact(self.depth)) {
                let sum: f64 = row.iter().zip(&real).map(|(x, weight)| f64::from(x * weight)).sum();
                out[column] = sum as f32 + bias.as_ref().map_or(0.0, |bias| bias[column]);
            }
        }
        Ok(())
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        if operands.constant_from(1) { operands.rank(0).saturating_sub(1) } else { 0 }
    }
}

/// From `MatMulNBits`' weights, scales and zero points to the weights of a [`BlockLinear`].
pub(super) struct JoinBlocks {
    layout: BlockLinear,
    columns: usize,
}

impl JoinBlocks {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self { layout: BlockLinear::read(attributes)?, columns: read_size(attributes, "N")? }))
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
        let (coding, blocks) = (self.layout.coding, self.layout.blocks());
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
        let (coding, blocks, scales) = (self.layout.coding, self.layout.blocks(), operands.numbers::<f32>(1)?);
        let zero_points = match operands.optional(2).filter(|given| given.dtype == DType::U8) {
            Some(packed) => {
                let columns = packed.bytes().chunks_exact(coding.bytes(blocks));
                Some(columns.flat_map(|bytes| (0..blocks).map(|block| coding.number(bytes, block))).collect())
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
    // The least accuracy that will do. FP32 is the highest.
    attributes.int("accuracy_level")?;
    let (layout, columns) = (BlockLinear::read(attributes)?, read_size(attributes, "N")?);
    let types =
        |operands: &Types<'_>| refuse_operands(operands, 4, &["g_idx"]).and(operands.float(0)).map(|it| vec![it]);
    composite(types, move |trace| {
        let product = BlockLinear { has_zero_points: trace.operands.has(3), ..layout }.op();
        let join = Op { name: "JoinBlocks".to_owned(), ..product.clone() }.with("N", columns as i64);
        let weights = trace.apply(join, [Some(trace.operand(1)?), Some(trace.operand(2)?), trace.optional(3)])?;
        let bias = trace.optional(5).map(|bias| bias.cast(DType::F32)).transpose()?;
        Ok(vec![trace.apply(product, [Some(trace.operand(0)?.cast(DType::F32)?), Some(weights), bias])?])
    })
}

#[cfg(test)]
mod tests {
    use millrace_ir::Tensor;

    use crate::microsoft::op;
    use crate::testing::{case, check, floats};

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
            product(4, [0; 2], &[Some(Tensor::vector(vec![0u8; 2]))]).fails("zero_points has shape [2]"),
            product(4, [0; 2], &[None, Some(Tensor::vector(vec![0i32; 17]))]).fails("(g_idx) is not supported"),
            product(3, [0; 2], &[]).fails("'bits' is 3"),
        ]);
    }
}
