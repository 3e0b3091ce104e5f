//! Constants of types that the executor lacks: floats under 16 bits, and integers under 8.
//!
//! Each is widened to a type that holds all its values. That is sound only for a node which reads those values and
//! takes nothing from their type, so any other use is refused.

use std::collections::HashMap;

use millrace_ir::{ConstId, DType, Error, Graph, Literal, OwnedData, Result, Tensor, ValueId, View, element_count};
use millrace_ops::number::convert;

use super::external::Files;
use super::{proto, tensor};
use crate::limits::Allowance;

#[derive(Clone, Copy)]
pub(crate) struct Narrow {
    name: &'static str,
    bits: usize,
    wide: DType,
    value: fn(u8) -> f32,
}

/// A float with a sign bit, subnormals, and no special values.
fn minifloat(code: u8, exponent_bits: u32, fraction_bits: u32, bias: i32) -> f32 {
    let exponent = i32::from(code >> fraction_bits) & ((1 << exponent_bits) - 1);
    let digits = i32::from(code) & ((1 << fraction_bits) - 1) | exponent.min(1) << fraction_bits;
    let magnitude = digits as f32 * 2f32.powi(exponent.max(1) - bias - fraction_bits as i32);
    if code >> (exponent_bits + fraction_bits) == 0 { magnitude } else { -magnitude }
}

impl Narrow {
    /// By its number in ONNX.
    pub(super) fn of(code: i32) -> Option<Self> {
        use DType::{F16, F32, I8, U8};
        let (name, bits, wide, value): (_, _, _, fn(u8) -> f32) = match code {
            17 => ("FLOAT8E4M3FN", 8, F16, |it| if it & 127 == 127 { f32::NAN } else { minifloat(it, 4, 3, 7) }),
            18 => ("FLOAT8E4M3FNUZ", 8, F16, |it| if it == 128 { f32::NAN } else { minifloat(it, 4, 3, 8) }),
            19 => ("FLOAT8E5M2", 8, F16, |it| half::f16::from_bits(u16::from(it) << 8).into()),
            20 => ("FLOAT8E5M2FNUZ", 8, F16, |it| if it == 128 { f32::NAN } else { minifloat(it, 5, 2, 16) }),
            21 => ("UINT4", 4, U8, f32::from),
            22 => ("INT4", 4, I8, |it| ((it << 4) as i8 >> 4).into()),
            23 => ("FLOAT4E2M1", 4, F16, |it| minifloat(it, 2, 1, 1)),
            24 => ("FLOAT8E8M0", 8, F32, |it| if it == 255 { f32::NAN } else { 2f64.powi(i32::from(it) - 127) as f32 }),
            25 => ("UINT2", 2, U8, f32::from),
            26 => ("INT2", 2, I8, |it| ((it << 6) as i8 >> 6).into()),
            _ => return None,
        };
        Some(Self { name, bits, wide, value })
    }

    /// Elements are packed into bytes from the lowest bit, in whichever field holds them.
    pub(super) fn widen(self, stored: &proto::Tensor, files: &Files<'_>, allowance: &mut Allowance) -> Result<Literal> {
        let shape = tensor::shape(&stored.dims).map_err(|error| tensor::blame(stored, error))?;
        let (count, each, width) = (element_count(&shape)?, 8 / self.bits, self.wide.size());
        let dims = vec![count.div_ceil(each) as i64];
        let packed = proto::Tensor { dims, data_type: DType::U8.onnx_code() as i32, ..stored.clone() };
        let packed = tensor::dense(&packed, files, allowance)?.to_tensor()?;
        allowance.spend_bytes(count * width)?;

        // What each possible byte widens to.
        let code = |index: usize| ((index / each) >> (index % each * self.bits) & ((1 << self.bits) - 1)) as u8;
        let values: Vec<_> = (0..256 * each).map(|index| (self.value)(code(index))).collect();
        let mut table = OwnedData::zeroed(self.wide, values.len());
        convert(View::of(&[values.len()], &values), self.wide, table.as_mut());
        let table = table.into_tensor(self.wide, vec![values.len()]);
        let (table, mut bytes) = (table.view().bytes(), Vec::with_capacity((count + each) * width));
        for &byte in packed.data::<u8>() {
            bytes.extend_from_slice(&table[usize::from(byte) * each * width..][..each * width]);
        }
        bytes.truncate(count * width);
        Tensor::from_bytes(self.wide, shape, bytes.into()).map(Literal::Tensor)
    }

    pub(super) fn refusal(self) -> Error {
        Error::unsupported(format!("{} is supported only in a constant that DequantizeLinear or Cast reads", self.name))
    }
}

pub(crate) fn check_uses(graph: &mut Graph, widened: &HashMap<ConstId, Narrow>) -> Result<()> {
    let narrow = |id: ValueId| widened.get(&graph.values[id.index()].constant?);
    if let Some(narrow) = graph.outputs.iter().find_map(|&output| narrow(output)) {
        return Err(narrow.refusal().within("an output"));
    }
    for node in &mut graph.nodes {
        for (index, input) in node.inputs.iter().enumerate() {
            let Some(narrow) = input.and_then(narrow) else { continue };
            match (node.op.standard_name(), index) {
                ("DequantizeLinear", 0) if narrow.wide == DType::F16 => node.op.set("$widened", 1),
                ("DequantizeLinear", 1) if narrow.wide == DType::F16 && node.op.int("output_dtype").is_none() => {
                    return Err(Error::invalid("a narrow scale needs attribute 'output_dtype'").within(node.label()));
                }
                ("DequantizeLinear", _) | ("Cast" | "CastLike", 0) => {}
                _ => return Err(narrow.refusal().within(node.label())),
            }
        }
        node.blocks.iter_mut().try_for_each(|block| check_uses(block, widened))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::onnx::testing::*;
    use crate::testing::{check_imports, check_refusals};

    fn read_by(op: &str, stored: Tensor) -> bytes::Bytes {
        let root = Graph { initializers: vec![stored], ..graph(&["x"], [node(op, [])], &["y"]) };
        encode(&model(root, []))
    }

    fn raw(code: i32, count: i64, data: &'static [u8]) -> Tensor {
        Tensor { raw_data: data.into(), ..tensor(code, &[count]) }
    }

    #[test]
    fn values_are_kept() {
        let cast = |stored| read_by("y = Cast(w)", stored);
        check_imports([
            (cast(raw(22, 3, &[0x8f, 7])), "y = Cast(INT8 [3] [-1, -8, 7])"),
            (cast(Tensor { int32_data: vec![0x8f], ..tensor(21, &[2]) }), "y = Cast(UINT8 [2] [15, 8])"),
            (cast(raw(26, 4, &[0b1110_0100])), "y = Cast(INT8 [4] [0, 1, -2, -1])"),
            (cast(raw(23, 4, &[0x71, 0xb2])), "y = Cast(FP16 [4] [0.5, 6.0, 1.0, -1.5])"),
            (cast(raw(17, 3, &[0x7e, 0x81, 0xff])), "y = Cast(FP16 [3] [448.0, -0.001953125, NaN])"),
            (cast(raw(18, 2, &[0x7f, 0x80])), "y = Cast(FP16 [2] [240.0, NaN])"),
            (cast(raw(19, 2, &[0x7b, 0xfc])), "y = Cast(FP16 [2] [57344.0, -inf])"),
            (cast(raw(20, 2, &[0x7f, 0x40])), "y = Cast(FP16 [2] [57344.0, 1.0])"),
            (cast(raw(24, 2, &[126, 255])), "y = Cast(FP32 [2] [0.5, NaN])"),
            (
                read_by("y = DequantizeLinear(w,x)", raw(23, 1, &[2])),
                "y = DequantizeLinear<$widened=1>(FP16 [1] [1.0], x)",
            ),
        ]);
    }

    #[test]
    fn uses_that_depend_on_the_type_are_refused() {
        let filling = file([node("y = ConstantOfShape(x)", [value(raw(22, 1, &[0]))])], []);
        check_refusals([
            (read_by("y = QuantizeLinear(x,x,w)", raw(22, 1, &[0])), "Unsupported: node 'y' (QuantizeLinear): INT4 is"),
            (read_by("y = CastLike(x,w)", raw(17, 1, &[0])), "FLOAT8E4M3FN is supported only"),
            (filling, "attribute 'value': INT4 is supported only"),
            (read_by("y = Cast(w)", raw(22, 3, &[0])), "takes 2 bytes, but its data has 1"),
        ]);
    }
}
