//! Operators that pick each element from one of their operands.

use millrace_ir::{DType, Element, Result, Shape};

use super::loops::{Pieces, fold, map};
use super::{ANY, Built, NUMBERS, Pointwise, Signature, rows_if_configured, stretched_shape};
use crate::number::Number;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Role, Types, with_number, with_width};

pub(super) fn min(_: &mut Attributes<'_>) -> Built {
    Pointwise::new(NUMBERS, |operands, to| with_number!(to.dtype(), T => fold(operands, to, T::HIGHEST, T::least)))
        .boxed()
}

pub(super) fn max(_: &mut Attributes<'_>) -> Built {
    Pointwise::new(NUMBERS, |operands, to| with_number!(to.dtype(), T => fold(operands, to, T::LOWEST, T::greatest)))
        .boxed()
}

pub(super) fn choose(_: &mut Attributes<'_>) -> Built {
    let operator =
        Pointwise::new(ANY, |operands, result| with_width!(result.dtype(), T => pick::<T>(operands, result)));
    Pointwise { signature: Signature::Choice, ..operator }.boxed()
}

fn pick<T: Element>(operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
    let (flags, yes, no) = (operands.get(0)?, operands.get(1)?, operands.get(2)?);
    let pieces = Pieces::new(&result.shape()?, &[flags.shape, yes.shape, no.shape]);
    let mut flags = pieces.reader(0, flags.data::<u8>());
    let (mut yes, mut no) = (pieces.reader(1, yes.data::<T>()), pieces.reader(2, no.data::<T>()));
    let to = result.data::<T>()?;
    pieces.for_each(&mut |piece| {
        let choices = yes.read(piece).iter().zip(no.read(piece));
        for ((to, &flag), (yes, no)) in to[piece.range()].iter_mut().zip(flags.read(piece)).zip(choices) {
            *to = if flag != 0 { yes.clone() } else { no.clone() };
        }
    });
    Ok(())
}

pub(super) struct Clip;

impl Operator for Clip {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let dtype = operands.number(0)?;
        (1..3).try_for_each(|bound| operands.optional_exactly(bound, dtype))?;
        Ok(vec![dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        (1..3).filter(|&bound| operands.has(bound)).try_for_each(|bound| operands.check_single(bound))?;
        Ok(vec![stretched_shape(operands)?])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        with_number!(input.dtype, T => {
            let low = operands.optional_scalar(1)?.unwrap_or(T::LOWEST);
            let high = operands.optional_scalar(2)?.unwrap_or(T::HIGHEST);
            map(operands, &mut results[0], |x: T| x.greatest(low).least(high))
        })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        rows_if_configured(operands, operands.rank(0))
    }

    fn role(&self) -> Role {
        Role::Pointwise
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::pointwise::tests::texts;
    use crate::testing::{bools, case, check, counting, floats, ints, list};

    #[test]
    fn extremes_keep_nan() {
        let reals = || [floats(&[3], &[f32::NAN, 1.0, 5.0]), floats(&[3], &[0.0, f32::NAN, 2.0])];
        let three = || [list(&[1, 9]), ints(&[], &[4]), list(&[7, 3])];
        check([
            case(Op::new("Min"), reals()).gives([floats(&[3], &[f32::NAN, f32::NAN, 2.0])]),
            case(Op::new("Max"), reals()).gives([floats(&[3], &[f32::NAN, f32::NAN, 5.0])]),
            case(Op::new("Min"), three()).gives([list(&[1, 3])]),
            case(Op::new("Max"), three()).gives([list(&[7, 9])]),
        ]);
    }

    #[test]
    fn clip_takes_either_bound() {
        let (clip, bound) = (|| Op::new("Clip"), |value| Some(floats(&[], &[value])));
        let x = || Some(floats(&[3], &[f32::NEG_INFINITY, 9.0, f32::NAN]));
        check([
            case(clip(), [x(), bound(0.0)]).gives([floats(&[3], &[0.0, 9.0, f32::NAN])]),
            case(clip(), [x(), None, bound(6.0)]).gives([floats(&[3], &[f32::NEG_INFINITY, 6.0, f32::NAN])]),
            case(clip(), [x(), bound(2.0), bound(1.0)]).gives([floats(&[3], &[1.0, 1.0, f32::NAN])]),
            case(clip(), [list(&[-5, 0, 5]), list(&[-1]), list(&[1])]).gives([list(&[-1, 0, 1])]),
            case(clip(), [x(), Some(counting(&[3]))]).fails("one element"),
        ]);
    }

    #[test]
    fn where_broadcasts_all_three() {
        let op = || Op::new("Where");
        check([
            case(op(), [bools(&[2, 1], &[1, 0]), list(&[1, 2]), ints(&[], &[9])]).gives([ints(&[2, 2], &[1, 2, 9, 9])]),
            case(op(), [bools(&[2], &[0, 1]), texts(&["a"]), texts(&["b", "c"])]).gives([texts(&["b", "a"])]),
            case(op(), [list(&[1]), list(&[1]), list(&[1])]).fails("must be BOOL"),
            case(op(), [bools(&[], &[1]), list(&[1]), counting(&[1])]).fails("must be INT64"),
        ]);
    }
}
