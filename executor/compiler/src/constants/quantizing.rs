//! Gives a matrix the recipe that quantises it, if its numbers allow that.

use millrace_ir::{ConstId, DType, Op, Source, heap};

use super::Constants;

/// How far back a recipe is read. A matrix that is made in more steps is evaluated.
const MAX_STEPS: usize = 6;

impl Constants<'_> {
    /// `how` makes words of this shape. `None` for weights that were quantised before, or that may not all be finite.
    pub fn quantized(&mut self, matrix: ConstId, how: Op, shape: Vec<usize>) -> Option<ConstId> {
        if self.is_dequantized(matrix, MAX_STEPS) || !self.is_finite(matrix, MAX_STEPS) {
            return None;
        }
        // This recipe cannot fail, and takes time in proportion to its operand, so it is never evaluated here.
        let recipe = Source::Derived { op: how, inputs: vec![Some(matrix)], outputs: 1, output: 0 };
        Some(self.add(DType::U32, shape, recipe))
    }

    /// Whether bytes or smaller integers lie behind a constant. Only each step's largest operand is followed.
    fn is_dequantized(&self, id: ConstId, steps: usize) -> bool {
        let constant = self.get(id);
        let Source::Derived { op, inputs, .. } = &constant.source else { return constant.dtype.size() == 1 };
        let largest = inputs.iter().flatten().rev().max_by_key(|&&id| self.get(id).shape.iter().product::<usize>());
        op.is("DequantizeLinear") || (steps > 0 && largest.is_some_and(|&id| self.is_dequantized(id, steps - 1)))
    }

    fn is_finite(&mut self, id: ConstId, steps: usize) -> bool {
        if let Some(&known) = self.finite.get(&id) {
            return known;
        }
        let dtype = self.get(id).dtype;
        let is_finite = if let Source::Literal { index, .. } = self.get(id).source
            && let Some(bytes) = self.literals[index as usize].bytes()
        {
            heap::mapped_parts(bytes).all(|part| all_finite(dtype, part))
        } else {
            let moved = self.moved(id).filter(|_| steps > 0);
            moved.is_some_and(|moved| moved.into_iter().all(|id| self.is_finite(id, steps - 1)))
                || self.tensors(&[Some(id)]).is_some_and(|made| all_finite(dtype, made[&id].view().bytes()))
        };
        self.finite.insert(id, is_finite);
        is_finite
    }

    /// The constants whose numbers a recipe only widens or moves about.
    fn moved(&self, id: ConstId) -> Option<Vec<ConstId>> {
        let Source::Derived { op, inputs, .. } = &self.get(id).source else { return None };
        let widens = op.is("Cast") && self.get(id).dtype == DType::F32;
        let count = if widens { 1 } else { super::narrowing::moved_operands(op, inputs.len())? };
        inputs[..count].iter().copied().collect()
    }
}

/// For FP32, FP16 or BF16 at any alignment. It is false for other types.
fn all_finite(dtype: DType, bytes: &[u8]) -> bool {
    // Adding 1 to an exponent that is all ones carries into the sign's place.
    let (exponents, ones): (u128, u128) = match dtype {
        DType::F32 => (0x7F80_0000 * (u128::MAX / 0xFFFF_FFFF), 0x0080_0000 * (u128::MAX / 0xFFFF_FFFF)),
        DType::F16 => (0x7C00 * (u128::MAX / 0xFFFF), 0x0400 * (u128::MAX / 0xFFFF)),
        DType::BF16 => (0x7F80 * (u128::MAX / 0xFFFF), 0x0080 * (u128::MAX / 0xFFFF)),
        _ => return false,
    };
    let ((whole, rest), mut last) = (bytes.as_chunks(), [0; 16]);
    last[..rest.len()].copy_from_slice(rest);
    let sum = |bytes: &[u8; 16]| (u128::from_le_bytes(*bytes) & exponents) + ones;
    whole.iter().fold(sum(&last), |sums, bytes| sums | sum(bytes)) & !exponents == 0
}
