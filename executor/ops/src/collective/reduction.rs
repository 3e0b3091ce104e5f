//! Combines ranks' elements where they lie.

use half::{bf16, f16};
use millrace_ir::DType;

use crate::number::Number;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    /// Between ranks this is a sum. The operator divides.
    Mean,
    Min,
    Max,
    Prod,
}

impl Reduction {
    pub const SPELLINGS: [(&'static str, Self); 5] =
        [("sum", Self::Sum), ("mean", Self::Mean), ("min", Self::Min), ("max", Self::Max), ("prod", Self::Prod)];

    pub fn name(self) -> &'static str {
        Self::SPELLINGS[self as usize].0
    }

    /// Replaces each element of `total` by its reduction with that of `more`. Both may have any alignment.
    ///
    /// Integers wrap, and NaN wins a minimum or maximum. Panics for unequal lengths, and for `BOOL` and `BYTES`.
    pub fn apply(self, dtype: DType, total: &mut [u8], more: &[u8]) {
        assert!(total.len() == more.len() && total.len().is_multiple_of(dtype.size()), "unequal runs of {dtype}");
        macro_rules! by_type {
            ($($plain:ident $rust:ty),*; $($narrow:ident $half:ty),*) => {
                match dtype {
                    $(DType::$plain => self.combine(total, more, <$rust>::from_ne_bytes, <$rust>::to_ne_bytes),)*
                    $(DType::$narrow => {
                        let read = |bytes| <$half>::from_ne_bytes(bytes).to_f32();
                        self.combine(total, more, read, |value| <$half>::from_f32(value).to_ne_bytes())
                    })*
                    _ => panic!("{dtype} cannot be reduced"),
                }
            };
        }
        by_type!(U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64; F16 f16, BF16 bf16)
    }

    fn combine<T: Number, const N: usize>(
        self,
        total: &mut [u8],
        more: &[u8],
        read: impl Fn([u8; N]) -> T,
        write: impl Fn(T) -> [u8; N],
    ) {
        let pairs = total.as_chunks_mut().0.iter_mut().zip(more.as_chunks().0);
        // One loop each, so that it is vectorised.
        match self {
            Self::Sum | Self::Mean => pairs.for_each(|(a, b)| *a = write(read(*a).plus(read(*b)))),
            Self::Min => pairs.for_each(|(a, b)| *a = write(read(*a).least(read(*b)))),
            Self::Max => pairs.for_each(|(a, b)| *a = write(read(*a).greatest(read(*b)))),
            Self::Prod => pairs.for_each(|(a, b)| *a = write(read(*a).times(read(*b)))),
        }
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use super::*;
    use crate::testing::cast;

    #[test]
    fn every_type_reduces_as_its_pointwise_operator_does_at_any_alignment() {
        let mut rng = fastrand::Rng::with_seed(1);
        for dtype in DType::all().filter(|dtype| dtype.is_number()) {
            for ((_, reduction), name) in Reduction::SPELLINGS.into_iter().zip(["Add", "Add", "Min", "Max", "Mul"]) {
                let mut noise = || cast(&Tensor::vector((0..37).map(|_| 250.0 * rng.f32() - 125.0).collect()), dtype);
                let (a, b) = (noise(), noise());
                let mut total = [&[0], a.view().bytes()].concat();
                reduction.apply(dtype, &mut total[1..], b.view().bytes());
                let expected = crate::evaluate(&Op::new(name), &[Some(a.view()), Some(b.view())]).unwrap();
                assert_eq!(&total[1..], expected.view().bytes(), "{name} of {dtype}");
            }
        }
    }
}
