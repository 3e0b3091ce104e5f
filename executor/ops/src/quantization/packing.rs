//! `Pack` and `Unpack`: small codes as the digits of groups, which lie end to end from the lowest bit of each row.

use millrace_ir::{DType, Dim, Result, Shape, bail, ensure};

use crate::number::Number;
use crate::pointwise::{Built, rows_if_configured};
use crate::shape::extents;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, axis_index};

#[derive(Clone, Copy)]
struct Layout {
    axis: i64,
    radix: u64,
    /// The codes in a group, and the bits that it takes.
    digits: usize,
    width: usize,
}

impl Layout {
    fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let (radix, digits) = match (attributes.int("bits")?, attributes.int("radix")?, attributes.int("group_size")?) {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(digits @ 1..64)) => (radix, digits as u32),
            _ => bail!("needs either 'bits' from 1 to 8, or 'radix' from 2 to 256 and a 'group_size' from 1 to 62"),
        };
        let Some(groups) = radix.checked_pow(digits) else { bail!("{radix} to the power of {digits} is beyond INT64") };
        let (axis, width) = (attributes.int_or("axis", -1)?, (groups - 1).ilog2() as usize + 1);
        Ok(Self { axis, radix: radix as u64, digits: digits as usize, width })
    }

    fn words(&self, codes: &Dim, word: DType) -> Dim {
        (codes.div_ceil(&self.digits.into()) * self.width).div_ceil(&(8 * word.size()).into())
    }

    /// Hands `convert` each row of the operand, and the same row of the result.
    fn for_each_row<S: Number, T: Number>(
        &self,
        operands: &Inputs<'_>,
        result: &mut Output<'_>,
        convert: impl Fn(&mut dyn Iterator<Item = S>, &mut dyn Iterator<Item = &mut T>) -> Result<()>,
    ) -> Result<()> {
        let (from, shape) = (operands.get(0)?, result.shape()?);
        let axis = axis_index(self.axis, shape.len())?;
        let (_, size, inner) = extents(&shape, axis);
        let slabs = from.data::<S>().chunks((from.shape[axis] * inner).max(1));
        for (from, to) in slabs.zip(result.data::<T>()?.chunks_mut(size * inner)) {
            for lane in 0..inner {
                convert(&mut from[lane..].iter().copied().step_by(inner), &mut to[lane..].iter_mut().step_by(inner))?;
            }
        }
        Ok(())
    }
}

fn is_word(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::U32)
}

pub(super) struct Pack {
    layout: Layout,
    word: DType,
}

impl Pack {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let word = attributes.dtype("output_type")?.unwrap_or(DType::U8);
        ensure!(is_word(word), "attribute 'output_type' is {word}, but must be UINT8 or UINT32");
        Ok(Box::new(Self { layout: Layout::read(attributes)?, word }))
    }

    fn pack<W: Number>(&self, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let (Layout { radix, digits, width, .. }, word_bits) = (self.layout, 8 * size_of::<W>());
        self.layout.for_each_row::<u8, W>(operands, result, |codes, words| {
            let (mut pending, mut bits) = (0u128, 0);
            for word in words {
                while bits < word_bits {
                    let (mut group, mut place) = (0, 1);
                    for code in (&mut *codes).take(digits).map(u64::from) {
                        ensure!(code < radix, "code {code} is out of range for radix {radix}");
                        (group, place) = (group + code * place, place * radix);
                    }
                    (pending, bits) = (pending | u128::from(group) << bits, bits + width);
                }
                *word = W::from_u64(pending as u64);
                (pending, bits) = (pending >> word_bits, bits - word_bits);
            }
            Ok(())
        })
    }
}

impl Operator for Pack {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(0, DType::U8).map(|_| vec![self.word])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let mut shape = operands.shape(0)?.to_vec();
        let axis = axis_index(self.layout.axis, shape.len())?;
        shape[axis] = self.layout.words(&shape[axis], self.word);
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let pack = if self.word == DType::U8 { Self::pack::<u8> } else { Self::pack::<u32> };
        pack(self, operands, &mut results[0])
    }
}

pub(super) struct Unpack(Layout);

impl Unpack {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self(Layout::read(attributes)?)))
    }

    fn unpack<W: Number>(&self, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let Layout { radix, digits, width, .. } = self.0;
        self.0.for_each_row::<W, u8>(operands, result, |words, codes| {
            let (mut pending, mut bits, mut group) = (0u128, 0, 0);
            for (index, code) in codes.enumerate() {
                if index % digits == 0 {
                    while bits < width {
                        pending |= (words.next().map_or(0, W::as_i64) as u128) << bits;
                        bits += 8 * size_of::<W>();
                    }
                    (group, pending, bits) = (pending as u64 & ((1 << width) - 1), pending >> width, bits - width);
                }
                (*code, group) = ((group % radix) as u8, group / radix);
            }
            Ok(())
        })
    }
}

impl Operator for Unpack {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.expect(0, "UINT8 or UINT32", is_word)?;
        operands.exactly(1, DType::I64).map(|_| vec![DType::U8])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (packed, count) = (operands.get(0)?, operands.dim(1)?);
        let (axis, words) = (axis_index(self.0.axis, packed.shape.len())?, self.0.words(&count, packed.dtype));
        let fits = !words.differs(&packed.shape[axis]) && (count.known().is_none() || words.known().is_some());
        ensure!(fits, "{count} codes take {words} words, but axis {axis} has {}", packed.shape[axis]);
        Ok(vec![[&packed.shape[..axis], &[count], &packed.shape[axis + 1..]].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let unpack = if operands.get(0)?.dtype == DType::U8 { Self::unpack::<u8> } else { Self::unpack::<u32> };
        unpack(self, operands, &mut results[0])
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        rows_if_configured(operands, axis_index(self.0.axis, operands.rank(0)).unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{DType, Op, Tensor};

    use crate::testing::*;

    fn bytes(shape: &[usize], elements: &[u8]) -> Tensor {
        Tensor::from_vec(shape.to_vec(), elements.to_vec())
    }

    #[test]
    fn codes_go_there_and_back() {
        let plain = |bits: i64, axis: i64| Op::new("Unpack").with("bits", bits).with("axis", axis);
        let grouped = |radix: i64, size: i64| Op::new("Unpack").with("radix", radix).with("group_size", size);
        let table = [
            (plain(3, 0), 3, bytes(&[3], &[1, 0, 7]), bytes(&[2], &[0b1100_0001, 1])),
            (plain(4, 0), 2, bytes(&[2, 2], &[1, 2, 3, 4]), bytes(&[1, 2], &[0x31, 0x42])),
            (plain(8, -1), 5, bytes(&[5], &[1, 2, 3, 255, 5]), Tensor::vector(vec![0xff03_0201u32, 5])),
            (plain(1, 1), 0, bytes(&[2, 0], &[]), bytes(&[2, 0], &[])),
            (grouped(10, 2), 3, bytes(&[3], &[3, 9, 1]), bytes(&[2], &[93 + 128, 0])),
            (grouped(2, 62), 63, bytes(&[63], &[1; 63]), Tensor::vector(vec![u32::MAX, u32::MAX >> 1, 0, 0])),
        ];
        for (unpack, count, codes, words) in table {
            let pack = Op { name: "Pack".into(), ..unpack.clone() }.with("output_type", words.dtype().name());
            check([
                case(pack, [codes.clone()]).gives([words.clone()]),
                case(unpack, [words, Tensor::scalar::<i64>(count)]).gives([codes]),
            ]);
        }
        check([
            case(Op::new("Pack").with("bits", 2), [bytes(&[1], &[4])]).fails("code 4 is out of range"),
            case(plain(2, 0), [bytes(&[1], &[4]), ints(&[], &[5])]).fails("5 codes take 2 words"),
            case(plain(2, 0).with("radix", 4), [cast(&list(&[]), DType::U8), ints(&[], &[0])]).fails("needs either"),
            case(grouped(256, 8), [bytes(&[0], &[]), ints(&[], &[0])]).fails("beyond INT64"),
        ]);
    }
}
