//! Arithmetic on two or more operands, and joining strings.

use std::cell::Cell;

use millrace_ir::heap;
use millrace_ir::{DType, Result, Text, ensure};

use super::loops::{Pieces, fold, zip};
use super::{Built, FLOATS, NUMBERS, Pointwise, Signature, binary};
use crate::number::{Float, Number};
use crate::{Attributes, Inputs, Output, with_float, with_integer};

pub(super) fn add(_: &mut Attributes<'_>) -> Built {
    binary!(NUMBERS, with_number, |a, b: T| a.plus(b)).boxed()
}

pub(super) fn subtract(_: &mut Attributes<'_>) -> Built {
    binary!(NUMBERS, with_number, |a, b: T| a.minus(b)).boxed()
}

pub(super) fn multiply(_: &mut Attributes<'_>) -> Built {
    binary!(NUMBERS, with_number, |a, b: T| a.times(b)).boxed()
}

pub(super) fn divide(_: &mut Attributes<'_>) -> Built {
    division(|operands, result| match result.dtype() {
        dtype if dtype.is_float() => with_float!(dtype, T => zip(operands, result, |a: T, b: T| a / b)),
        dtype => with_integer!(dtype, T => zip(operands, result, T::wrapping_div)),
    })
}

pub(super) fn modulo(attributes: &mut Attributes<'_>) -> Built {
    let fmod = attributes.int_or("fmod", 0)?;
    ensure!(matches!(fmod, 0 | 1), "attribute 'fmod' of Mod is {fmod}, but must be 0 or 1");
    let floors = fmod == 0;
    division(move |operands, result| match result.dtype() {
        dtype if dtype.is_float() => with_float!(dtype, T => {
            zip(operands, result, |a: T, b: T| if floors { floored(a % b, b).copysign(b) } else { a % b })
        }),
        dtype => with_integer!(dtype, T => {
            zip(operands, result, |a: T, b: T| if floors { floored(a.wrapping_rem(b), b) } else { a.wrapping_rem(b) })
        }),
    })
}

/// An operator that refuses an integer divisor of zero before `eval` sees it.
fn division(eval: impl Fn(&Inputs<'_>, &mut Output<'_>) -> Result<()> + Send + Sync + 'static) -> Built {
    let mut operator = Pointwise::new(NUMBERS, move |operands, result| {
        let divisor = operands.get(1)?;
        let by_zero = divisor.dtype.is_integer() && with_integer!(divisor.dtype, T => divisor.data::<T>().contains(&0));
        ensure!(!by_zero, "integer division by zero");
        eval(operands, result)
    });
    operator.fails_on_integers = true;
    operator.boxed()
}

/// Turns the remainder of a division that truncates into that of one that rounds down.
fn floored<T: Number>(remainder: T, divisor: T) -> T {
    let crosses = remainder != T::ZERO && (remainder < T::ZERO) != (divisor < T::ZERO);
    if crosses { remainder.plus(divisor) } else { remainder }
}

pub(super) fn power(_: &mut Attributes<'_>) -> Built {
    let operator = Pointwise::new(NUMBERS, |operands, result| match (result.dtype(), operands.get(1)?.dtype) {
        (base, exponent) if base.is_float() && base == exponent => {
            with_float!(base, T => zip(operands, result, float_power::<T>))
        }
        (base, exponent) if base.is_float() || exponent.is_float() => zip(operands, result, float_power::<f64>),
        (_, DType::U64) => zip(operands, result, wrapping_power),
        (base, _) => signed_power(operands, result, base.is_signed_integer()),
    });
    Pointwise { signature: Signature::Power, fails_on_integers: true, ..operator }.boxed()
}

fn float_power<T: Float>(base: T, exponent: T) -> T {
    match exponent.as_f64() {
        2.0 => base * base,
        3.0 => base * base * base,
        _ => base.powf(exponent),
    }
}

fn wrapping_power(mut base: i64, mut exponent: u64) -> i64 {
    let mut power = 1i64;
    while exponent > 0 {
        if exponent & 1 == 1 {
            power = power.wrapping_mul(base);
        }
        base = base.wrapping_mul(base);
        exponent >>= 1;
    }
    power
}

/// A negative power is a division, so it truncates, and fails for zero.
fn signed_power(operands: &Inputs<'_>, result: &mut Output<'_>, signed_base: bool) -> Result<()> {
    let by_zero = Cell::new(false);
    zip(operands, result, |base: i64, exponent: i64| {
        by_zero.set(by_zero.get() || (base == 0 && exponent < 0));
        let is_unit = base == 1 || (base == -1 && signed_base);
        if exponent >= 0 || is_unit { wrapping_power(base, exponent.unsigned_abs()) } else { 0 }
    })?;
    ensure!(!by_zero.get(), "an integer zero is raised to a negative power");
    Ok(())
}

pub(super) fn sum(_: &mut Attributes<'_>) -> Built {
    let eval = |operands: &Inputs<'_>, result: &mut Output<'_>| with_float!(result.dtype(), T => fold(operands, result, -0.0, T::plus));
    Pointwise::new(FLOATS, eval).boxed()
}

pub(super) fn mean(_: &mut Attributes<'_>) -> Built {
    let eval = |operands: &Inputs<'_>, result: &mut Output<'_>| {
        let count = operands.all().len() as f64;
        fold(operands, result, -0.0, |mean, x| mean + x / count)
    };
    Pointwise::new(FLOATS, eval).boxed()
}

pub(super) fn concatenate(_: &mut Attributes<'_>) -> Built {
    Pointwise::new(("BYTES", |dtype| dtype == DType::Text), join_texts).boxed()
}

fn join_texts(operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
    let (a, b, shape) = (operands.get(0)?, operands.get(1)?, result.shape()?);
    result.admit(DType::Text, &shape)?;
    // Broadcasting repeats all elements of an operand equally often.
    let count: usize = shape.iter().product();
    let characters = |texts: &[Text]| texts.iter().map(Text::len).sum::<usize>().saturating_mul(count / texts.len());
    result.admit(DType::U8, &[characters(a.data()).saturating_add(characters(b.data()))])?;

    let pieces = Pieces::new(&shape, &[a.shape, b.shape]);
    let (mut a, mut b) = (pieces.reader(0, a.data::<Text>()), pieces.reader(1, b.data::<Text>()));
    let to = result.data::<Text>()?;
    pieces.for_each(&mut |piece| {
        for ((to, a), b) in to[piece.range()].iter_mut().zip(a.read(piece)).zip(b.read(piece)) {
            heap::reserve(a.len() + b.len());
            *to = [&a[..], &b[..]].concat().into();
        }
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use super::*;
    use crate::pointwise::tests::texts;
    use crate::testing::{case, cast, check, counting, floats, list};

    #[test]
    fn operands_broadcast_in_every_number_type() {
        let table = [
            ("Add", [13.0, 14.0, 17.0, 19.0, 20.0, 23.0]),
            ("Sub", [11.0, 10.0, 7.0, 17.0, 16.0, 13.0]),
            ("Mul", [12.0, 24.0, 60.0, 18.0, 36.0, 90.0]),
            ("Mod", [0.0, 0.0, 2.0, 0.0, 0.0, 3.0]),
            ("Div", [12.0, 6.0, 2.4, 18.0, 9.0, 3.6]),
        ];
        for dtype in DType::all().filter(|dtype| dtype.is_number()) {
            let operands = [floats(&[2, 1], &[12.0, 18.0]), floats(&[3], &[1.0, 2.0, 5.0])].map(|it| cast(&it, dtype));
            check(
                table.map(|(name, y)| case(Op::new(name), operands.clone()).gives([cast(&floats(&[2, 3], &y), dtype)])),
            );
        }
    }

    #[test]
    fn long_empty_and_mismatched_operands() {
        let add = || Op::new("Add");
        let shifted: Vec<_> = (0..2600).map(|index| (index + index / 1300) as f32).collect();
        check([
            case(add(), [counting(&[2, 1300]), counting(&[2, 1])]).gives([floats(&[2, 1300], &shifted)]),
            case(add(), [counting(&[0, 3]), counting(&[1, 3])]).gives([counting(&[0, 3])]),
            case(add(), [Tensor::scalar(200u8), Tensor::scalar(100u8)]).gives([Tensor::scalar(44u8)]),
            case(add(), [counting(&[2]), counting(&[3])]).fails("do not broadcast"),
            case(add(), [counting(&[1]), list(&[1])]).fails("must be FP32"),
        ]);
    }

    #[test]
    fn division_and_remainders() {
        let (div, modulo) = (|| Op::new("Div"), || Op::new("Mod"));
        let signs = || [list(&[7, -7, 7, -7, i64::MIN]), list(&[2, 2, -2, -2, -1])];
        let reals = || [floats(&[3], &[-5.5, -1.0, 1.0]), floats(&[3], &[2.0, f32::INFINITY, 0.0])];
        check([
            case(div(), signs()).gives([list(&[3, -3, -3, 3, i64::MIN])]),
            case(modulo(), signs()).gives([list(&[1, 1, -1, -1, 0])]),
            case(modulo().with("fmod", 1), signs()).gives([list(&[1, -1, 1, -1, 0])]),
            case(modulo(), reals()).gives([floats(&[3], &[0.5, f32::INFINITY, f32::NAN])]),
            case(modulo().with("fmod", 1), reals()).gives([floats(&[3], &[-1.5, -1.0, f32::NAN])]),
            case(div(), [list(&[1, 2]), list(&[1, 0])]).fails("zero"),
            case(modulo(), [list(&[1]), list(&[0])]).fails("zero"),
            case(modulo().with("fmod", 2), signs()).fails("0 or 1"),
        ]);
    }

    #[test]
    fn powers_mix_types() {
        let pow = || Op::new("Pow");
        check([
            case(pow(), [floats(&[], &[4.0]), floats(&[3], &[2.0, 3.0, -0.5])])
                .gives([floats(&[3], &[16.0, 64.0, 0.5])]),
            case(pow(), [floats(&[], &[-1.0]), list(&[(1 << 30) + 1])]).gives([floats(&[1], &[-1.0])]),
            case(pow(), [list(&[10]), floats(&[], &[0.5])]).gives([list(&[3])]),
            case(pow(), [list(&[3, -1, 2, 0]), list(&[39, -3, -1, 0])]).gives([list(&[3i64.pow(39), -1, 0, 1])]),
            case(pow(), [Tensor::scalar(-1i32), Tensor::scalar(u64::MAX)]).gives([Tensor::scalar(-1i32)]),
            case(pow(), [list(&[0]), list(&[-1])]).fails("zero"),
        ]);
    }

    #[test]
    fn sums_and_means_take_any_number_of_operands() {
        let three = || [counting(&[2]), floats(&[], &[6.0]), floats(&[2, 1], &[0.0, 3.0])];
        check([
            case(Op::new("Sum"), three()).gives([floats(&[2, 2], &[6.0, 7.0, 9.0, 10.0])]),
            case(Op::new("Mean"), three()).gives([floats(&[2, 2], &[2.0, 7.0 / 3.0, 3.0, 10.0 / 3.0])]),
            case(Op::new("Sum"), [counting(&[2])]).gives([counting(&[2])]),
            case(Op::new("Sum"), [Some(counting(&[2])), None]).fails("required"),
        ]);
    }

    #[test]
    fn strings_join_within_the_memory_limit() {
        let join = || Op::new("StringConcat");
        let long = Tensor::scalar(Text::from(vec![b'x'; 1 << 20]));
        check([
            case(join(), [texts(&["a", ""]), texts(&["é"])]).gives([texts(&["aé", "é"])]),
            case(join(), [long, texts(&[""; 17])]).fails("memory limit"),
        ]);
    }
}
