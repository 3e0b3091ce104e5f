//! Conversions between element types.

use std::str::FromStr;

use millrace_ir::heap;
use millrace_ir::{DType, Data, Error, Result, Shape, Text, View, ensure};

use crate::number::{Number, converted};
use crate::pointwise::{Built, rows_if_configured};
use crate::{Attributes, Definition, Facts, Inferred, Inputs, Operator, Output, Role, Types};
use crate::{with_float, with_number};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("Cast", (1, 1), |attributes| {
        let to = attributes.required("to", Attributes::dtype)?;
        Cast::build(attributes, Some(to))
    }),
    Definition::new("CastLike", (2, 2), |attributes| Cast::build(attributes, None)),
    Definition::new("BitCast", (1, 1), |attributes| {
        Ok(Box::new(BitCast { to: attributes.required("to", Attributes::dtype)? }))
    }),
];

struct Cast {
    /// `None` for the type of the second operand.
    to: Option<DType>,
    /// Whether FP32 takes the place of a narrower float type.
    widens: bool,
}

impl Cast {
    fn build(attributes: &mut Attributes<'_>, to: Option<DType>) -> Built {
        // These two only concern 8-bit floats.
        attributes.int("saturate")?;
        attributes.choice("round_mode", &[("up", ()), ("down", ()), ("nearest", ())])?;
        Ok(Box::new(Self { to, widens: attributes.flag("$widen", false)? }))
    }
}

impl Operator for Cast {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.get(0)?;
        let to = self.to.map_or_else(|| operands.get(1), Ok)?;
        Ok(vec![if self.widens && matches!(to, DType::F16 | DType::BF16) { DType::F32 } else { to }])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (input, result) = (operands.get(0)?, &mut results[0]);
        match (input.dtype == DType::Text, result.dtype() == DType::Text) {
            (true, false) => parse_all(input.data(), result),
            (false, true) => with_number!(input.dtype, T => print_all(&converted::<T>(input), result)),
            _ => result.copy_from(input),
        }
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        let parses = operands.optional(0).is_some_and(|input| input.dtype == DType::Text);
        if parses { 0 } else { rows_if_configured(operands, operands.rank(0)) }
    }

    fn role(&self) -> Role {
        if self.to.is_some() { Role::Pointwise } else { Role::Compute }
    }
}

fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    std::str::from_utf8(text).ok()?.trim_ascii().parse().ok()
}

/// The bits of an integer of either sign, or of a decimal without its fraction.
fn parse_integer(text: &[u8]) -> Option<i64> {
    let whole = parse::<i128>(text).or_else(|| parse::<f64>(text).filter(|it| it.is_finite()).map(|it| it as i128))?;
    (i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(&whole).then_some(whole as i64)
}

fn parse_all(texts: &[Text], result: &mut Output<'_>) -> Result<()> {
    fn each<T: Number>(texts: &[Text], result: &mut Output<'_>, read: impl Fn(&[u8]) -> Option<T>) -> Result<()> {
        let dtype = result.dtype();
        let refusal = |text: &Text| {
            let start = String::from_utf8_lossy(&text[..text.len().min(40)]);
            Error::invalid(format!("cannot read {start:?} as {dtype}"))
        };
        result.compute(|to| {
            for (to, text) in to.iter_mut().zip(texts) {
                *to = read(text).ok_or_else(|| refusal(text))?;
            }
            Ok(())
        })
    }
    match result.dtype() {
        DType::Bool => each(texts, result, parse::<f64>),
        dtype if dtype.is_float() => with_float!(dtype, T => each(texts, result, parse::<T>)),
        _ => each(texts, result, parse_integer),
    }
}

/// Floats get the fewest digits that read back as the same number, and no exponent.
fn print_all<T: Number>(numbers: &[T], result: &mut Output<'_>) -> Result<()> {
    const BETWEEN_CHECKS: usize = 4096;
    let mut characters = 0;
    for (index, numbers) in numbers.chunks(BETWEEN_CHECKS).enumerate() {
        for (to, number) in result.data::<Text>()?[index * BETWEEN_CHECKS..].iter_mut().zip(numbers) {
            *to = match number.as_f64() {
                f64::INFINITY => "INF".into(),
                f64::NEG_INFINITY => "-INF".into(),
                _ => number.to_string().into(),
            };
            characters += to.len();
            heap::reserve(0);
        }
        result.check_size(DType::U8, &[characters])?;
    }
    Ok(())
}

struct BitCast {
    to: DType,
}

impl Operator for BitCast {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let (from, to) = (operands.get(0)?, self.to);
        let fits = from != DType::Text && from.size() == to.size();
        ensure!(fits, "cannot reinterpret {from} as {to}: they must have the same fixed width");
        Ok(vec![to])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        // Any byte but 0 is true, and true must be stored as 1.
        let dtype = if self.to == DType::Bool { DType::U8 } else { self.to };
        results[0].copy_from(View { dtype, shape: input.shape, raw: Data::Bytes(input.bytes()) })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        operands.rank(0)
    }

    fn role(&self) -> Role {
        Role::Pointwise
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use super::*;
    use crate::pointwise::tests::texts;
    use crate::testing::{bools, case, cast, check, counting, floats, list};

    fn to(dtype: &str) -> Op {
        Op::new("Cast").with("to", dtype)
    }

    #[test]
    fn zero_and_one_survive_every_pair_of_types() {
        let sample = |dtype| if dtype == DType::Text { texts(&["0", "1"]) } else { cast(&counting(&[2]), dtype) };
        for from in DType::all() {
            check(DType::all().map(|dtype| case(to(dtype.name()), [sample(from)]).gives([sample(dtype)])));
        }
    }

    #[test]
    fn numbers_truncate_wrap_and_overflow() {
        check([
            case(to("INT64"), [floats(&[2], &[-1.9, 2.9])]).gives([list(&[-1, 2])]),
            case(to("INT8"), [list(&[200])]).gives([Tensor::vector(vec![-56i8])]),
            case(to("BOOL"), [floats(&[3], &[-0.0, 0.1, f32::NAN])]).gives([bools(&[3], &[0, 1, 1])]),
            case(to("FP32").with("saturate", 0), [Tensor::scalar(1e300)]).gives([floats(&[], &[f32::INFINITY])]),
            case(Op::new("CastLike"), [counting(&[2]), list(&[])]).gives([list(&[0, 1])]),
            case(Op::new("Cast").with("to", 17), [counting(&[1])]).fails("8-bit float"),
            case(Op::new("Cast"), [counting(&[1])]).fails("needs attribute 'to'"),
        ]);
    }

    #[test]
    fn text_is_read_and_written() {
        let special = || floats(&[4], &[0.1, f32::INFINITY, f32::NEG_INFINITY, f32::NAN]);
        check([
            case(to("BYTES"), [special()]).gives([texts(&["0.1", "INF", "-INF", "NaN"])]),
            case(to("FP32"), [texts(&["1E-1", "+INF", "-inf", "nan"])]).gives([special()]),
            case(to("INT64"), [texts(&["9007199254740993", "-100.5"])]).gives([list(&[(1 << 53) + 1, -100])]),
            case(to("UINT64"), [texts(&["18446744073709551615"])]).gives([Tensor::vector(vec![u64::MAX])]),
            case(to("INT64"), [texts(&["1e30"])]).fails("cannot read \"1e30\" as INT64"),
            case(to("FP32"), [texts(&["one"])]).fails("cannot read \"one\""),
        ]);
    }

    #[test]
    fn bits_are_reinterpreted() {
        let to = |dtype| Op::new("BitCast").with("to", dtype);
        check([
            case(to("UINT32"), [floats(&[], &[1.0])]).gives([Tensor::scalar(0x3f80_0000u32)]),
            case(to("BOOL"), [Tensor::vector(vec![0i8, -2])]).gives([bools(&[2], &[0, 1])]),
            case(to("INT64"), [counting(&[2])]).fails("same fixed width"),
            case(to("BYTES"), [texts(&["a"])]).fails("same fixed width"),
        ]);
    }
}
