//! Comparisons, and operators on truth values and bits.

use millrace_ir::{Result, Text};

use super::loops::{Pieces, map, zip};
use super::{ANY, Accepts, BOOLS, Built, INTEGERS, Pointwise, binary, unary};
use crate::number::Number;
use crate::pace::Pace;
use crate::{Attributes, Inputs, Output, with_number};

pub(super) fn equal(_: &mut Attributes<'_>) -> Built {
    let operator = Pointwise::new(ANY, |operands, result| match operands.get(0)?.dtype {
        millrace_ir::DType::Text => equal_texts(operands, result),
        dtype => with_number!(dtype, T => zip(operands, result, |a: T, b: T| u8::from(a == b))),
    });
    operator.test()
}

fn equal_texts(operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
    let (a, b) = (operands.get(0)?, operands.get(1)?);
    let pieces = Pieces::new(&result.shape()?, &[a.shape, b.shape]);
    let (mut a, mut b) = (pieces.reader(0, a.data::<Text>()), pieces.reader(1, b.data::<Text>()));
    let (to, mut pace) = (result.data::<u8>()?, Pace::new(operands));
    pieces.for_each(&mut |piece| {
        for ((to, a), b) in to[piece.range()].iter_mut().zip(a.read(piece)).zip(b.read(piece)) {
            pace.unless_stopped(a.len().min(b.len()), || *to = u8::from(a == b));
        }
    });
    pace.outcome()
}

pub(super) fn is_infinite(attributes: &mut Attributes<'_>) -> Built {
    let (negative, positive) = (attributes.flag("detect_negative", true)?, attributes.flag("detect_positive", true)?);
    unary!(|x: T| u8::from((negative && x == T::LOWEST) || (positive && x == T::HIGHEST))).test()
}

pub(super) fn and(accepts: Accepts) -> Built {
    binary!(accepts, with_integer, |a, b: T| a & b).boxed()
}

pub(super) fn or(accepts: Accepts) -> Built {
    binary!(accepts, with_integer, |a, b: T| a | b).boxed()
}

pub(super) fn xor(accepts: Accepts) -> Built {
    binary!(accepts, with_integer, |a, b: T| a ^ b).boxed()
}

pub(super) fn not(_: &mut Attributes<'_>) -> Built {
    Pointwise::new(BOOLS, |operands, result| map(operands, result, |x: u8| x ^ 1)).boxed()
}

pub(super) fn shift(attributes: &mut Attributes<'_>) -> Built {
    attributes.required("direction", Attributes::text)?;
    if attributes.choice("direction", &[("LEFT", true), ("RIGHT", false)])? {
        binary!(INTEGERS, with_integer, |x, by: T| x.unbounded_shl(distance(by))).boxed()
    } else {
        binary!(INTEGERS, with_integer, |x, by: T| x.unbounded_shr(distance(by))).boxed()
    }
}

/// A negative distance shifts every bit out, as one beyond the width does.
fn distance<T: Number>(by: T) -> u32 {
    by.as_i64().try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::pointwise::tests::texts;
    use crate::testing::{bools, case, check, floats, list};

    #[test]
    fn comparisons_are_false_for_nan() {
        let table = [
            ("Equal", [0, 1, 0, 0]),
            ("Less", [1, 0, 0, 0]),
            ("LessOrEqual", [1, 1, 0, 0]),
            ("Greater", [0, 0, 1, 0]),
            ("GreaterOrEqual", [0, 1, 1, 0]),
        ];
        let operands = || [floats(&[4], &[-1.0, -0.0, 1.0, f32::NAN]), floats(&[], &[0.0])];
        check(table.map(|(name, y)| case(Op::new(name), operands()).gives([bools(&[4], &y)])));
    }

    #[test]
    fn other_types_compare_exactly() {
        check([
            case(Op::new("Equal"), [texts(&["a", "ab"]), texts(&["ab"])]).gives([bools(&[2], &[0, 1])]),
            case(Op::new("Equal"), [bools(&[2], &[0, 1]), bools(&[], &[0])]).gives([bools(&[2], &[1, 0])]),
            case(Op::new("Less"), [list(&[i64::MAX - 1]), list(&[i64::MAX])]).gives([bools(&[1], &[1])]),
            case(Op::new("Less"), [texts(&["a"]), texts(&["b"])]).fails("a number type"),
        ]);
    }

    #[test]
    fn special_values_are_found() {
        let x = || [floats(&[4], &[f32::NEG_INFINITY, f32::MAX, f32::INFINITY, f32::NAN])];
        check([
            case(Op::new("IsNaN"), x()).gives([bools(&[4], &[0, 0, 0, 1])]),
            case(Op::new("IsInf"), x()).gives([bools(&[4], &[1, 0, 1, 0])]),
            case(Op::new("IsInf").with("detect_negative", 0), x()).gives([bools(&[4], &[0, 0, 1, 0])]),
            case(Op::new("IsInf").with("detect_positive", 0), x()).gives([bools(&[4], &[1, 0, 0, 0])]),
        ]);
    }

    #[test]
    fn truth_values_and_bits() {
        let (flags, bits) = (|| [bools(&[2, 1], &[0, 1]), bools(&[2], &[0, 1])], || [list(&[12, -1]), list(&[10])]);
        let shift = |direction| Op::new("BitShift").with("direction", direction);
        let shifted = || [Tensor::vector(vec![-8i8, -8, 8, 65]), Tensor::vector(vec![2i8, -1, 8, 1])];
        check([
            case(Op::new("And"), flags()).gives([bools(&[2, 2], &[0, 0, 0, 1])]),
            case(Op::new("Or"), flags()).gives([bools(&[2, 2], &[0, 1, 1, 1])]),
            case(Op::new("Xor"), flags()).gives([bools(&[2, 2], &[0, 1, 1, 0])]),
            case(Op::new("Not"), [bools(&[2], &[0, 1])]).gives([bools(&[2], &[1, 0])]),
            case(Op::new("And"), bits()).fails("must be BOOL"),
            case(Op::new("BitwiseAnd"), bits()).gives([list(&[8, 10])]),
            case(Op::new("BitwiseOr"), bits()).gives([list(&[14, -1])]),
            case(Op::new("BitwiseXor"), bits()).gives([list(&[6, -11])]),
            case(Op::new("BitwiseNot"), [list(&[0, 5])]).gives([list(&[-1, -6])]),
            case(shift("LEFT"), shifted()).gives([Tensor::vector(vec![-32i8, 0, 0, -126])]),
            case(shift("RIGHT"), shifted()).gives([Tensor::vector(vec![-2i8, -1, 0, 32])]),
            case(shift("UP"), shifted()).fails("LEFT, RIGHT"),
            case(Op::new("BitShift"), shifted()).fails("needs attribute 'direction'"),
        ]);
    }
}
