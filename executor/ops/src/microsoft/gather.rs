//! `GatherBlockQuantized`: rows of a table that is quantised in blocks along its last axis.

use millrace_ir::{DType, Data, Dim, Error, Result, Shape, View};

use crate::fused::Coding;
use crate::number::converted;
use crate::pointwise::Built;
use crate::shape::check_shape;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, axis_index};

pub(super) struct GatherBlocks {
    coding: Coding,
    gather_axis: i64,
    quantize_axis: i64,
}

impl GatherBlocks {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let block = attributes.int_or("block_size", 128)?;
        let (gather_axis, quantize_axis) =
            (attributes.int_or("gather_axis", 0)?, attributes.int_or("quantize_axis", 1)?);
        Ok(Box::new(Self { coding: Coding::read(attributes, block)?, gather_axis, quantize_axis }))
    }
}

impl Operator for GatherBlocks {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.optional_exactly(3, operands.exactly(0, DType::U8)?)?;
        operands.index(1).and(operands.float(2)).map(|dtype| vec![dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (table, per_byte) = (operands.shape(0)?, Dim::from(8 / self.coding.bits));
        let (gathered, last) =
            (axis_index(self.gather_axis, table.len())?, axis_index(self.quantize_axis, table.len())?);
        if gathered != 0 || last == 0 || last != table.len() - 1 {
            return Err(Error::unsupported("gather_axis must be the first axis, and quantize_axis the last").into());
        }
        let width = &table[last] * &per_byte;
        let blocks = width.div_ceil(&self.coding.block.into());
        for (index, width) in [(3, blocks.div_ceil(&per_byte)), (2, blocks)] {
            if operands.has(index) {
                check_shape(operands, index, &[&table[..last], &[width]].concat())?;
            }
        }
        Ok(vec![[operands.shape(1)?, &table[1..last], &[width]].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (table, indices, scales, coding) =
            (operands.get(0)?, operands.numbers::<i64>(1)?, operands.get(2)?, self.coding);
        let (count, last) = (table.shape[0] as i64, table.rank() - 1);
        let (bytes, blocks, lines) =
            (table.shape[last], scales.shape[last], table.shape[1..last].iter().product::<usize>());
        let scale_bytes = blocks * scales.dtype.size();
        results[0].compute(|out: &mut [f32]| {
            for (at, out) in out.chunks_exact_mut(bytes * 8 / coding.bits).enumerate() {
                let index = indices[at / lines];
                // The operator's definition asks for zeros here, and not for an error.
                if !(-count..count).contains(&index) {
                    out.fill(0.0);
                    continue;
                }
                let line = index.rem_euclid(count) as usize * lines + at % lines;
                let raw = Data::Bytes(&scales.bytes()[line * scale_bytes..][..scale_bytes]);
                let shape = [blocks];
                let scales = converted::<f32>(View { shape: &shape, raw, ..scales });
                let zero_points = operands.optional(3).map(|all| &all.bytes()[line * coding.bytes(blocks)..]);
                let levels = &table.bytes()[line * bytes..];
                for (block, out) in out.chunks_mut(coding.block).enumerate() {
                    let zero = zero_points.map_or(coding.middle(), |zero_points| coding.number(zero_points, block));
                    for (out, at) in out.iter_mut().zip(block * coding.block..) {
                        *out = (coding.number(levels, at) - zero) * scales[block];
                    }
                }
            }
            Ok(())
        })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        let is_fixed = operands.optional(0).is_some_and(|table| table.constant) && operands.constant_from(2);
        if is_fixed { operands.rank(1) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Tensor;

    use crate::microsoft::op;
    use crate::testing::{case, check, floats, list};

    #[test]
    fn rows_are_dequantised() {
        let column = |elements: [u8; 2]| Tensor::from_vec(vec![2, 1], elements.to_vec());
        let operands = [column([0x98, 0x7A]), list(&[-1, 0, 2]), floats(&[2, 1], &[1.0, 0.5]), column([8, 6])];
        let gather = || op("GatherBlockQuantized");
        check([
            case(gather(), operands[..3].to_vec()).gives([floats(&[3, 2], &[1.0, -0.5, 0.0, 1.0, 0.0, 0.0])]),
            case(gather(), operands.clone()).gives([floats(&[3, 2], &[2.0, 0.5, 0.0, 1.0, 0.0, 0.0])]),
            case(gather().with("gather_axis", 1), operands).fails("gather_axis must be"),
        ]);
    }
}
