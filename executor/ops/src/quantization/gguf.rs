//! `DequantizePacked`, which reads the block formats of GGUF files.

use half::f16;
use millrace_ir::{DType, Dim, Error, Result, Shape, ensure};

use crate::pointwise::Built;
use crate::shape::check_shape;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

/// A name after `gguf:`, the elements and bytes of a block, and how to read one element of a block.
type Format = (&'static str, usize, usize, fn(&[u8], usize) -> f32);

const FORMATS: &[Format] = &[
    ("q1_0", 128, 18, |b, i| half(b, 0) * (2 * field(&b[2..], 1, 1, i) - 1) as f32),
    ("q2_0", 64, 18, |b, i| half(b, 0) * (field(&b[2..], 2, 1, i) - 1) as f32),
    ("q4_0", 32, 18, |b, i| half(b, 0) * (field(&b[2..], 4, 16, i) - 8) as f32),
    ("q4_1", 32, 20, |b, i| half(b, 0) * field(&b[4..], 4, 16, i) as f32 + half(b, 2)),
    ("q5_0", 32, 22, |b, i| half(b, 0) * (five_bits(&b[2..], i) - 16) as f32),
    ("q5_1", 32, 24, |b, i| half(b, 0) * five_bits(&b[4..], i) as f32 + half(b, 2)),
    ("q8_0", 32, 34, |b, i| half(b, 0) * signed(b[2 + i])),
    ("q8_1", 32, 36, |b, i| half(b, 0) * signed(b[4 + i])),
    ("q2_k", 256, 84, |b, i| {
        let (scale, least) = (half(b, 80) * f32::from(b[i / 16] & 15), half(b, 82) * f32::from(b[i / 16] >> 4));
        scale * field(&b[16..], 2, 32, i) as f32 - least
    }),
    ("q3_k", 256, 110, |b, i| {
        let scale = field(&b[96..], 4, 8, i / 16) + 16 * field(&b[104..], 2, 4, i / 16) - 32;
        half(b, 108) * scale as f32 * (field(&b[32..], 2, 32, i) + 4 * field(b, 1, 32, i) - 4) as f32
    }),
    ("q4_k", 256, 144, |b, i| six_bit_affine(b, i / 32, field(&b[16..], 4, 32, i))),
    ("q5_k", 256, 176, |b, i| six_bit_affine(b, i / 32, field(&b[48..], 4, 32, i) + 16 * field(&b[16..], 1, 32, i))),
    ("q6_k", 256, 210, |b, i| {
        half(b, 208) * signed(b[192 + i / 16]) * (field(b, 4, 64, i) + 16 * field(&b[128..], 2, 32, i) - 32) as f32
    }),
    ("q8_k", 256, 292, |b, i| f32::from_le_bytes([b[0], b[1], b[2], b[3]]) * signed(b[4 + i])),
    ("iq4_nl", 32, 18, |b, i| half(b, 0) * uneven_level(field(&b[2..], 4, 16, i))),
    ("iq4_xs", 256, 136, |b, i| {
        let scale = field(&b[4..], 4, 1, i / 32) + 16 * field(&b[2..], 2, 1, i / 32) - 32;
        half(b, 0) * scale as f32 * uneven_level(field(&b[8..], 4, 16, i))
    }),
    ("tq1_0", 256, 54, |b, i| {
        let (byte, digit) = match i {
            ..160 => (i % 32, i / 32),
            160..240 => (32 + i % 16, i / 16 - 10),
            _ => (48 + i % 4, i / 4 - 60),
        };
        // A byte is a fraction in base 3, so a product brings each digit to the front.
        half(b, 52) * (i32::from(b[byte].wrapping_mul(3u8.pow(digit as u32))) * 3 / 256 - 1) as f32
    }),
    ("tq2_0", 256, 66, |b, i| half(b, 64) * (field(b, 2, 32, i) - 1) as f32),
    ("mxfp4", 32, 17, |b, i| libm::ldexpf(1.0, i32::from(b[0]) - 128) * doubled_fp4(field(&b[1..], 4, 16, i))),
    ("nvfp4", 64, 36, |b, i| {
        let scale = match (b[i / 16], i32::from(b[i / 16] >> 3 & 15), f32::from(b[i / 16] & 7)) {
            (127, ..) => 0.0,
            (_, 0, fraction) => libm::ldexpf(fraction, -10),
            (_, exponent, fraction) => libm::ldexpf(8.0 + fraction, exponent - 11),
        };
        scale * doubled_fp4(field(&b[4..], 4, 8, i))
    }),
];

fn half(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).into()
}

fn signed(byte: u8) -> f32 {
    (byte as i8).into()
}

/// Each run of `run` bytes holds `run` fields in its lowest bits, the next `run` above those, and so on.
#[inline(always)]
fn field(bytes: &[u8], bits: usize, run: usize, index: usize) -> i32 {
    let (layer, layers) = (index / run, 8 / bits);
    i32::from(bytes[layer / layers * run + index % run]) >> (layer % layers * bits) & ((1 << bits) - 1)
}

fn five_bits(bytes: &[u8], index: usize) -> i32 {
    field(&bytes[4..], 4, 16, index) + 16 * field(bytes, 1, 1, index)
}

/// Eight groups share twelve bytes for a six-bit scale and offset each.
fn six_bit_affine(block: &[u8], group: usize, level: i32) -> f32 {
    let [scale, least] = [0, 1].map(|which| match group {
        ..4 => block[4 + 4 * which + group] & 63,
        _ => (block[8 + group] >> (4 * which) & 15) + 16 * (block[4 * which + group] >> 6),
    });
    half(block, 0) * f32::from(scale) * level as f32 - half(block, 2) * f32::from(least)
}

fn uneven_level(code: i32) -> f32 {
    [-127i8, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113][code as usize].into()
}

fn doubled_fp4(code: i32) -> f32 {
    let magnitude = [0i8, 1, 2, 3, 4, 6, 8, 12][code as usize & 7];
    (if code < 8 { magnitude } else { -magnitude }).into()
}

pub(super) struct DequantizePacked {
    format: Format,
    shape: Shape,
    dtype: DType,
}

impl DequantizePacked {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let name = attributes.required("format", Attributes::text)?;
        let Some(&format) = FORMATS.iter().find(|format| name.strip_prefix("gguf:") == Some(format.0)) else {
            let known = FORMATS.iter().map(|format| format!("gguf:{}", format.0)).collect::<Vec<_>>().join(", ");
            return Err(Error::unsupported(format!("attribute 'format' is '{name}', but must be one of {known}")));
        };
        let (sizes, block) = (attributes.required("shape", Attributes::ints)?, format.1 as i64);
        let fits = sizes.iter().all(|&size| size >= 0) && sizes.last().is_some_and(|last| last % block == 0);
        ensure!(fits, "attribute 'shape' is {sizes:?}, but must hold sizes that end in a multiple of {block}");
        let dtype = attributes.dtype("output_dtype")?.unwrap_or(DType::F32);
        ensure!(dtype.is_float(), "attribute 'output_dtype' is {dtype}, but must be a float type");
        Ok(Box::new(Self { format, shape: sizes.into_iter().map(Dim::Known).collect(), dtype }))
    }
}

impl Operator for DequantizePacked {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(0, DType::U8).map(|_| vec![self.dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (_, elements, bytes, _) = self.format;
        check_shape(operands, 0, &[Dim::product(&self.shape).div_floor(&elements.into()) * bytes])?;
        Ok(vec![self.shape.clone()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let ((_, elements, bytes, read), packed) = (self.format, operands.get(0)?.bytes());
        results[0].compute(|to: &mut [f32]| {
            for (to, block) in to.chunks_exact_mut(elements).zip(packed.chunks_exact(bytes)) {
                to.iter_mut().enumerate().for_each(|(index, to)| *to = read(block, index));
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use super::FORMATS;
    use crate::testing::*;

    fn unpack(format: &str, elements: usize, block: Vec<u8>) -> Case {
        let op = Op::new("DequantizePacked").with("format", format).with("shape", vec![elements as i64]);
        case(op, [Tensor::vector(block)])
    }

    #[test]
    fn low_halves_of_the_bytes_come_first() {
        // The scale is 2 in FP16, and 2 to the power of 129 - 127 in MXFP4.
        let halves = |low: f32, high: f32| [Tensor::vector([[low; 16], [high; 16]].concat())];
        check([
            unpack("gguf:q4_0", 32, [&[0, 0x40][..], &[0x9f; 16]].concat()).gives(halves(14., 2.)),
            unpack("gguf:q5_0", 32, [&[0, 0x40, 255, 255, 0, 0][..], &[0x9f; 16]].concat()).gives(halves(30., -14.)),
            unpack("gguf:mxfp4", 32, [&[129][..], &[0x3f; 16]].concat()).gives(halves(-24., 6.)),
            unpack("gguf:q4_0", 32, vec![0; 17]).fails("must have [18]"),
            unpack("gguf:q4_0", 33, vec![0; 18]).fails("a multiple of 32"),
            unpack("gguf:iq1_s", 256, vec![0; 50]).fails("is 'gguf:iq1_s', but must be one of"),
        ]);
    }

    #[test]
    fn every_format_stays_inside_its_block() {
        check(FORMATS.iter().map(|&(name, elements, bytes, _)| {
            unpack(&format!("gguf:{name}"), elements, vec![0; bytes]).gives([Tensor::vector(vec![0f32; elements])])
        }));
    }
}
