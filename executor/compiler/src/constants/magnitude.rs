//! Whether a constant's numbers fit a 16-bit float.

use millrace_ir::{ConstId, DType, Source, heap};

use super::Constants;
use super::narrowing::moved_operands;

/// How far back a recipe is read. A constant that is made in more steps is evaluated.
const MAX_STEPS: usize = 6;

/// The largest finite number of a constant, as a 16-bit type sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Magnitude {
    Zero,
    /// It is below the type's normal numbers.
    Tiny,
    Normal,
    /// It is above them, or could not be found.
    Vast,
}

impl Magnitude {
    pub fn of_number(number: f32, half: DType) -> Self {
        Self::of_bytes(DType::F32, &number.to_le_bytes(), half)
    }

    /// For FP32, FP16 or BF16 at any alignment.
    fn of_bytes(dtype: DType, bytes: &[u8], half: DType) -> Self {
        // The bits of the target's largest number, and of the last before its normal ones.
        let limits: [u32; 2] = match (dtype, half) {
            (DType::F32, DType::F16) => [65_504f32.to_bits(), 0x387F_FFFF],
            (DType::F32, _) => [0x7F7F_0000, 0x007F_FFFF],
            (DType::BF16, _) => [0x477F, 0x387F],
            _ => [0x7BFF, 0],
        };
        let above = [(limits[0], Self::Vast), (limits[1], Self::Normal), (0, Self::Tiny)];
        above.into_iter().find(|&(limit, _)| any_above(dtype, bytes, limit)).map_or(Self::Zero, |it| it.1)
    }
}

impl Constants<'_> {
    /// What is not FP32, FP16 or BF16 is never rounded, and counts as normal.
    pub fn magnitude(&mut self, id: ConstId, half: DType) -> Magnitude {
        self.magnitude_within(id, half, MAX_STEPS)
    }

    fn magnitude_within(&mut self, id: ConstId, half: DType, steps: usize) -> Magnitude {
        let dtype = self.get(id).dtype;
        if dtype == half || !millrace_ops::fused::takes(dtype) {
            return Magnitude::Normal;
        }
        if let Some(&known) = self.magnitudes.get(&(id, half)) {
            return known;
        }
        let of_bytes = |bytes: &[u8]| heap::mapped_parts(bytes).map(|it| Magnitude::of_bytes(dtype, it, half)).max();
        let found = if let Source::Literal { index, .. } = self.get(id).source
            && let Some(bytes) = self.literals[index as usize].bytes()
        {
            of_bytes(bytes)
        } else if let Some(parts) = self.parts(id).filter(|_| steps > 0) {
            parts.into_iter().map(|part| self.magnitude_within(part, half, steps - 1)).max()
        } else {
            self.tensor(id).map_or(Some(Magnitude::Vast), |tensor| of_bytes(tensor.view().bytes()))
        };
        *self.magnitudes.entry((id, half)).or_insert(found.unwrap_or(Magnitude::Zero))
    }

    /// The floats that a recipe only casts or moves about.
    fn parts(&self, id: ConstId) -> Option<Vec<ConstId>> {
        let Source::Derived { op, inputs, .. } = &self.get(id).source else { return None };
        let count = if op.is("Cast") { 1 } else { moved_operands(op, inputs.len())? };
        inputs[..count].iter().map(|id| id.filter(|&id| millrace_ops::fused::takes(self.get(id).dtype))).collect()
    }
}

/// Whether any finite element, without its sign, has bits above `limit`. It takes 16 bytes at a time.
fn any_above(dtype: DType, bytes: &[u8], limit: u32) -> bool {
    let (each, sign, infinity) = match dtype {
        DType::F32 => (u128::MAX / 0xFFFF_FFFF, 1 << 31, 0x7F80_0000),
        DType::F16 => (u128::MAX / 0xFFFF, 1 << 15, 0x7C00),
        _ => (u128::MAX / 0xFFFF, 1 << 15, 0x7F80),
    };
    // Adding one of these carries into the sign's place from just above the limit, or from infinity.
    let (signs, to_limit, to_infinity) = (sign * each, (sign - 1 - u128::from(limit)) * each, (sign - infinity) * each);
    let is_above = |bytes: &[u8; 16]| {
        let unsigned = u128::from_le_bytes(*bytes) & !signs;
        (unsigned + to_limit) & !(unsigned + to_infinity) & signs != 0
    };
    let ((whole, rest), mut last) = (bytes.as_chunks(), [0; 16]);
    last[..rest.len()].copy_from_slice(rest);
    is_above(&last) || whole.iter().any(is_above)
}

#[cfg(test)]
mod tests {
    use millrace_ir::Tensor;
    use millrace_ops::fused::cast;
    use millrace_ops::number::converted;

    use super::*;

    #[test]
    fn the_largest_finite_number_decides() {
        let mut random = fastrand::Rng::with_seed(0);
        let edges = [0.0, 1e-40, 6.1e-5, 6.2e-5, 65_504.0, 65_505.0, 3.38e38, f32::MAX, f32::INFINITY, f32::NAN];
        for _ in 0..500 {
            let (kinds, len) = (random.usize(1..=edges.len()), random.usize(0..20));
            let number = |_| [1.0, -1.0][random.usize(..2)] * edges[(random.usize(..kinds + 2) + 8) % edges.len()];
            let numbers = Tensor::vector(Vec::from_iter((0..len).map(number)));
            let (f16, bf16) =
                ((DType::F16, 6.103_515_6e-5, 65_504.0), (DType::BF16, f32::MIN_POSITIVE, 3.389_531_4e38));
            for (dtype, (half, least, most)) in
                [(DType::F32, f16), (DType::F32, bf16), (DType::BF16, f16), (DType::F16, bf16)]
            {
                let stored = cast(numbers.view(), dtype).unwrap();
                let finite = converted::<f32>(stored.view()).into_owned().into_iter().filter(|it| it.is_finite());
                let expected = match finite.fold(0f32, |most, number| most.max(number.abs())) {
                    0.0 => Magnitude::Zero,
                    largest if largest < least => Magnitude::Tiny,
                    largest if largest <= most => Magnitude::Normal,
                    _ => Magnitude::Vast,
                };
                assert_eq!(Magnitude::of_bytes(dtype, stored.view().bytes(), half), expected, "{stored:?} in {half}");
            }
        }
    }
}
