//! Conversions between floats and scaled integers, and products of such integers.

mod gguf;
mod linear;
mod packing;
mod product;

pub use linear::DynamicRange;
use millrace_ir::{DType, Result};

use crate::{Definition, Types};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("DequantizeLinear", (2, 3), linear::Dequantize::build),
    Definition::new("DequantizePacked", (1, 1), gguf::DequantizePacked::build),
    Definition::new("DynamicQuantizeLinear", (1, 1), linear::DynamicQuantize::build),
    Definition::new("MatMulInteger", (2, 4), product::MatMulInteger::build),
    Definition::new("Pack", (1, 1), packing::Pack::build),
    Definition::new("QLinearMatMul", (8, 8), product::QLinearMatMul::build),
    Definition::new("QuantizeLinear", (2, 3), linear::Quantize::build),
    Definition::new("Unpack", (2, 2), packing::Unpack::build),
];

pub(crate) fn byte_type(operands: &Types<'_>, index: usize) -> Result<DType> {
    operands.expect(index, "INT8 or UINT8", |dtype| matches!(dtype, DType::I8 | DType::U8))
}

/// The range of an 8-bit or 16-bit integer type.
#[derive(Clone, Copy)]
pub(crate) struct Levels {
    least: i32,
    most: i32,
}

impl Levels {
    #[inline]
    pub(crate) fn of(dtype: DType) -> Self {
        let count = 1 << (8 * dtype.size());
        let least = if dtype.is_signed_integer() { -count / 2 } else { 0 };
        Self { least, most: least + count - 1 }
    }

    /// Rounds half to even, adds the zero point and saturates. NaN gives the least level.
    #[inline(always)]
    pub(crate) fn nearest(self, value: f32, zero_point: i32) -> i32 {
        // Adding this leaves the rounded value in the low bits. Unlike `round_ties_even`, it vectorises on any CPU.
        const SHIFT: f32 = (3 << 22) as f32;
        let (least, most) = ((self.least - zero_point) as f32, (self.most - zero_point) as f32);
        let value = if value > least { value } else { least };
        let value = if value < most { value } else { most };
        (value + SHIFT).to_bits() as i32 - SHIFT.to_bits() as i32 + zero_point
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::pointwise::tests::row_axes;
    use crate::testing::*;

    #[test]
    fn rows_end_where_parameters_vary() {
        let cases: [(&str, &[&[usize]], usize); 6] = [
            ("QuantizeLinear", &[&[2, 3, 4], &[]], 3),
            ("DequantizeLinear", &[&[2, 3, 4], &[3]], 1),
            ("DynamicQuantizeLinear", &[&[2, 3]], 0),
            ("MatMulInteger", &[&[2, 3, 4], &[4, 5], &[], &[5]], 2),
            ("MatMulInteger", &[&[3, 4], &[4, 5], &[3]], 0),
            ("QLinearMatMul", &[&[3, 4], &[], &[], &[4, 5], &[5], &[5], &[], &[]], 1),
        ];
        for (name, shapes, expected) in cases {
            let operands: Vec<_> = shapes.iter().map(|shape| counting(shape)).collect();
            assert_eq!(row_axes(&Op::new(name), &operands, 1), expected, "{name} {shapes:?}");
            assert_eq!(row_axes(&Op::new(name), &operands, operands.len()), 0, "{name} {shapes:?}");
        }
    }
}
