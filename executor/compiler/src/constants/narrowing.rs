//! Finds the 16-bit weights that an FP32 constant was cast from.

use millrace_ir::{ConstId, DType, Op, Source};

use super::Constants;

/// The most operators that may lie between the `Cast` and the constant.
const MAX_MOVES: usize = 4;

impl Constants<'_> {
    /// The same numbers in FP16 or BF16, if the recipe only casts such numbers and then moves them about.
    pub fn narrowed(&mut self, id: ConstId) -> Option<ConstId> {
        self.narrowed_within(id, MAX_MOVES)
    }

    /// A constant in another float type. One that was cast from 16 bits is made from those, or is those.
    pub fn in_type(&mut self, id: ConstId, dtype: DType) -> Option<ConstId> {
        let stored = self.narrowed(id).unwrap_or(id);
        if self.get(stored).dtype == dtype {
            return Some(stored);
        }
        self.apply(Op::new("Cast").with("to", dtype.onnx_code()), &[stored])
    }

    /// Remembers how coarse a single 16-bit number is, before its readers are given it in FP32.
    pub fn note_widening(&mut self, half: ConstId) {
        if self.scalar(half).is_some()
            && let Some(wide) = self.apply(Op::new("Cast").with("to", DType::F32.onnx_code()), &[half])
        {
            self.widened.insert(wide, self.get(half).dtype);
        }
    }

    /// The type to which the program's author had to round a number.
    pub fn written_type(&self, id: ConstId) -> DType {
        self.widened.get(&id).copied().unwrap_or(self.get(id).dtype)
    }

    fn narrowed_within(&mut self, id: ConstId, moves: usize) -> Option<ConstId> {
        let constant = Some(self.get(id)).filter(|constant| constant.dtype == DType::F32)?;
        let Source::Derived { op, inputs, outputs, output } = &constant.source else { return None };
        if op.is("Cast") {
            return inputs[0].filter(|&from| matches!(self.get(from).dtype, DType::F16 | DType::BF16));
        }
        let moved = moved_operands(op, inputs.len())?;
        let (op, mut inputs, outputs, output) = (op.clone(), inputs.clone(), *outputs as usize, *output as usize);
        for input in &mut inputs[..moved] {
            *input = Some(self.narrowed_within((*input)?, moves.checked_sub(1)?)?);
        }
        let operator = millrace_ops::build(&op, inputs.len(), outputs).ok()?;
        self.fold(&op, &operator, &inputs).map(|results| results[output])
    }
}

/// For an operator that only moves numbers about, how many of its first operands hold them.
pub(super) fn moved_operands(op: &Op, operands: usize) -> Option<usize> {
    match op.standard_name() {
        "Concat" => Some(operands),
        "Flatten" | "Reshape" | "Slice" | "Split" | "Squeeze" | "Transpose" | "Unsqueeze" => Some(1),
        _ => None,
    }
}
