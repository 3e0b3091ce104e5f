//! Operators whose every element depends only on the same element of their broadcast operands.

pub(crate) mod arithmetic;
pub(crate) mod logic;
pub(crate) mod loops;
pub(crate) mod scalar;
pub(crate) mod select;

use millrace_ir::{DType, Dim, Error, Result, Shape, show_shape};

use crate::broadcast::{broadcast_all, broadcast_row_axes, check_stretches};
use crate::{Definition, Facts, Inferred, Inputs, Operator, Output, Role, Types};

const UNARY: (usize, usize) = (1, 1);
const BINARY: (usize, usize) = (2, 2);
const VARIADIC: (usize, usize) = (1, Definition::MANY);

/// A [`Pointwise`] operator of one operand. `$choose` is the macro that gives `$T` for the operand's type.
macro_rules! unary {
    ($accepts:expr, $choose:ident, |$x:ident: $T:ident| $body:expr) => {
        $crate::pointwise::Pointwise::new($accepts, move |operands, result| {
            let input = operands.get(0)?;
            $crate::$choose!(input.dtype, $T => $crate::pointwise::loops::map(operands, result, |$x: $T| $body))
        })
    };
    (|$x:ident: $T:ident| $body:expr) => {
        $crate::pointwise::unary!($crate::pointwise::FLOATS, with_float, |$x: $T| $body)
    };
}

/// Like [`unary!`], for two operands of one type.
macro_rules! binary {
    ($accepts:expr, $choose:ident, |$a:ident, $b:ident: $T:ident| $body:expr) => {
        $crate::pointwise::Pointwise::new($accepts, move |operands, result| {
            $crate::$choose!(operands.get(0)?.dtype, $T => {
                $crate::pointwise::loops::zip(operands, result, |$a: $T, $b: $T| $body)
            })
        })
    };
}

pub(crate) use {binary, unary};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("Abs", UNARY, |_| unary!(NUMBERS, with_number, |x: T| scalar::magnitude(x)).boxed()),
    Definition::new("Neg", UNARY, |_| unary!(SIGNED, with_number, |x: T| scalar::negated(x)).boxed()),
    Definition::new("Sign", UNARY, |_| unary!(NUMBERS, with_number, |x: T| scalar::sign(x)).boxed()),
    Definition::new("Reciprocal", UNARY, |_| unary!(|x: T| x.recip()).boxed()),
    Definition::new("Sqrt", UNARY, |_| unary!(|x: T| x.sqrt()).boxed()),
    Definition::new("Exp", UNARY, |_| unary!(|x: T| x.exp()).boxed()),
    Definition::new("Expm1", UNARY, |_| unary!(|x: T| x.exp_m1()).boxed()),
    Definition::new("Log", UNARY, |_| unary!(|x: T| x.ln()).boxed()),
    Definition::new("Log1p", UNARY, |_| unary!(|x: T| x.ln_1p()).boxed()),
    Definition::new("Erf", UNARY, |_| unary!(|x: T| libm::Libm::<T>::erf(x)).boxed()),
    Definition::new("Floor", UNARY, |_| unary!(|x: T| x.floor()).boxed()),
    Definition::new("Ceil", UNARY, |_| unary!(|x: T| x.ceil()).boxed()),
    Definition::new("Round", UNARY, |_| unary!(|x: T| x.round_ties_even()).boxed()),
    Definition::new("Sin", UNARY, |_| unary!(|x: T| x.sin()).boxed()),
    Definition::new("Cos", UNARY, |_| unary!(|x: T| x.cos()).boxed()),
    Definition::new("Tan", UNARY, |_| unary!(|x: T| x.tan()).boxed()),
    Definition::new("Asin", UNARY, |_| unary!(|x: T| x.asin()).boxed()),
    Definition::new("Acos", UNARY, |_| unary!(|x: T| x.acos()).boxed()),
    Definition::new("Atan", UNARY, |_| unary!(|x: T| x.atan()).boxed()),
    Definition::new("Sinh", UNARY, |_| unary!(|x: T| x.sinh()).boxed()),
    Definition::new("Cosh", UNARY, |_| unary!(|x: T| x.cosh()).boxed()),
    Definition::new("Tanh", UNARY, |_| unary!(|x: T| x.tanh()).boxed()),
    Definition::new("Asinh", UNARY, |_| unary!(|x: T| libm::Libm::<T>::asinh(x)).boxed()),
    Definition::new("Acosh", UNARY, |_| unary!(|x: T| scalar::acosh(x)).boxed()),
    Definition::new("Atanh", UNARY, |_| unary!(|x: T| libm::Libm::<T>::atanh(x)).boxed()),
    Definition::new("Add", BINARY, arithmetic::add),
    Definition::new("Sub", BINARY, arithmetic::subtract),
    Definition::new("Mul", BINARY, arithmetic::multiply),
    Definition::new("Div", BINARY, arithmetic::divide),
    Definition::new("Mod", BINARY, arithmetic::modulo),
    Definition::new("Pow", BINARY, arithmetic::power),
    Definition::new("Sum", VARIADIC, arithmetic::sum),
    Definition::new("Mean", VARIADIC, arithmetic::mean),
    Definition::new("Min", VARIADIC, select::min),
    Definition::new("Max", VARIADIC, select::max),
    Definition::new("Clip", (1, 3), |_| Ok(Box::new(select::Clip))),
    Definition::new("Where", (3, 3), select::choose),
    Definition::new("Equal", BINARY, logic::equal),
    Definition::new("Less", BINARY, |_| binary!(NUMBERS, with_number, |a, b: T| u8::from(a < b)).test()),
    Definition::new("LessOrEqual", BINARY, |_| binary!(NUMBERS, with_number, |a, b: T| u8::from(a <= b)).test()),
    Definition::new("Greater", BINARY, |_| binary!(NUMBERS, with_number, |a, b: T| u8::from(a > b)).test()),
    Definition::new("GreaterOrEqual", BINARY, |_| binary!(NUMBERS, with_number, |a, b: T| u8::from(a >= b)).test()),
    Definition::new("IsNaN", UNARY, |_| unary!(|x: T| u8::from(x.is_nan())).test()),
    Definition::new("IsInf", UNARY, logic::is_infinite),
    Definition::new("And", BINARY, |_| logic::and(BOOLS)),
    Definition::new("Or", BINARY, |_| logic::or(BOOLS)),
    Definition::new("Xor", BINARY, |_| logic::xor(BOOLS)),
    Definition::new("Not", UNARY, logic::not),
    Definition::new("BitwiseAnd", BINARY, |_| logic::and(INTEGERS)),
    Definition::new("BitwiseOr", BINARY, |_| logic::or(INTEGERS)),
    Definition::new("BitwiseXor", BINARY, |_| logic::xor(INTEGERS)),
    Definition::new("BitwiseNot", UNARY, |_| unary!(INTEGERS, with_integer, |x: T| !x).boxed()),
    Definition::new("BitShift", BINARY, logic::shift),
    Definition::new("StringConcat", BINARY, arithmetic::concatenate),
];

/// A set of element types, and how messages name it.
pub(crate) type Accepts = (&'static str, fn(DType) -> bool);

pub(crate) const ANY: Accepts = ("any type", |_| true);
pub(crate) const BOOLS: Accepts = ("BOOL", |dtype| dtype == DType::Bool);
pub(crate) const FLOATS: Accepts = ("a float type", DType::is_float);
pub(crate) const INTEGERS: Accepts = ("an integer type", DType::is_integer);
pub(crate) const NUMBERS: Accepts = ("a number type", DType::is_number);
pub(crate) const SIGNED: Accepts = ("a signed number type", |dtype| dtype.is_float() || dtype.is_signed_integer());

pub(crate) type Built = Result<Box<dyn Operator>>;

type Eval = dyn Fn(&Inputs<'_>, &mut Output<'_>) -> Result<()> + Send + Sync;

/// How the operands' shapes must relate.
#[derive(Clone, Copy)]
pub(crate) enum Shapes {
    Broadcast,
    /// The others stretch to the first.
    First,
    Equal,
}

/// How the operands' types relate to each other and to the result's.
#[derive(Clone, Copy)]
pub(crate) enum Signature {
    /// All have one type.
    Uniform,
    /// The operands have one type, and the result is `BOOL`.
    Test,
    /// The second operand has any number type.
    Power,
    /// The first operand is `BOOL`.
    Choice,
}

pub(crate) struct Pointwise {
    accepts: Accepts,
    pub signature: Signature,
    pub shapes: Shapes,
    /// Whether some integer operands are errors.
    pub fails_on_integers: bool,
    eval: Box<Eval>,
}

impl Pointwise {
    pub fn new(
        accepts: Accepts,
        eval: impl Fn(&Inputs<'_>, &mut Output<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let eval = Box::new(eval);
        Self { accepts, signature: Signature::Uniform, shapes: Shapes::Broadcast, fails_on_integers: false, eval }
    }

    pub fn boxed(self) -> Built {
        Ok(Box::new(self))
    }

    pub fn with_shapes(self, shapes: Shapes) -> Built {
        Self { shapes, ..self }.boxed()
    }

    fn test(self) -> Built {
        Self { signature: Signature::Test, ..self }.boxed()
    }
}

impl Operator for Pointwise {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let alike = match self.signature {
            Signature::Uniform | Signature::Test => 0..operands.count(),
            Signature::Power => operands.number(1).map(|_| 0..1)?,
            Signature::Choice => operands.exactly(0, DType::Bool).map(|_| 1..3)?,
        };
        let dtype = operands.expect(alike.start, self.accepts.0, self.accepts.1)?;
        for index in alike {
            operands.exactly(index, dtype)?;
        }
        Ok(vec![if matches!(self.signature, Signature::Test) { DType::Bool } else { dtype }])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![match self.shapes {
            Shapes::Broadcast => broadcast_all(operands)?,
            Shapes::First => stretched_shape(operands)?,
            Shapes::Equal => equal_shape(operands.shape(0)?, operands.shape(1)?)?,
        }])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        (self.eval)(operands, &mut results[0])
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        let integers = operands.optional(0).is_some_and(|first| first.dtype.is_integer());
        match self.shapes {
            _ if self.fails_on_integers && integers => 0,
            Shapes::Equal if operands.present().any(|operand| operand.constant) => 0,
            Shapes::First => stretched_row_axes(operands),
            Shapes::Broadcast | Shapes::Equal => broadcast_row_axes(operands),
        }
    }

    fn role(&self) -> Role {
        Role::Pointwise
    }
}

/// The first operand's shape, to which all others must stretch.
pub(crate) fn stretched_shape(operands: &Facts<'_>) -> Result<Shape> {
    let shape = operands.shape(0)?;
    operands.present().skip(1).try_for_each(|operand| check_stretches(operand.shape, shape))?;
    Ok(shape.to_vec())
}

/// Row axes for operands that stretch to the first. A constant first operand could not grow with the rows.
pub(crate) fn stretched_row_axes(operands: &Facts<'_>) -> usize {
    if operands.optional(0).is_some_and(|first| first.constant) { 0 } else { broadcast_row_axes(operands) }
}

/// Row axes for an operator whose operands after the first are settings that every row must share.
pub(crate) fn rows_if_configured(operands: &Facts<'_>, axes: usize) -> usize {
    if operands.constant_from(1) { axes } else { 0 }
}

fn equal_shape(a: &[Dim], b: &[Dim]) -> Result<Shape> {
    let shape = a.iter().zip(b).map(|(a, b)| a.unify(b)).collect::<Option<Shape>>().filter(|_| a.len() == b.len());
    shape.ok_or_else(|| Error::invalid(format!("shapes {} and {} must be equal", show_shape(a), show_shape(b))))
}

#[cfg(test)]
pub(crate) mod tests {
    use millrace_ir::{Op, Tensor, Text, shape_of};

    use super::*;
    use crate::testing::{counting, list};
    use crate::{Operand, build};

    pub fn texts(elements: &[&'static str]) -> Tensor {
        Tensor::vector(elements.iter().map(|&text| Text::from(text)).collect())
    }

    /// The row axes of an operator whose operands from `first_constant` on are constant.
    pub fn row_axes(op: &Op, operands: &[Tensor], first_constant: usize) -> usize {
        let shapes: Vec<_> = operands.iter().map(|tensor| shape_of(tensor.shape())).collect();
        let known = operands.iter().zip(&shapes).enumerate().map(|(index, (tensor, shape))| {
            Some(match index >= first_constant {
                true => Operand { constant: true, ..Operand::of(tensor.view(), shape) },
                false => Operand::shaped(tensor.dtype(), shape),
            })
        });
        build(op, operands.len(), 1).unwrap().row_axes(&Facts::new(&known.collect::<Vec<_>>()))
    }

    #[test]
    fn rows_merge_unless_data_can_fail_or_shapes_could_stop_fitting() {
        let rows = |name, operands: &[Tensor], first_constant| row_axes(&Op::new(name), operands, first_constant);
        assert_eq!(rows("Div", &[counting(&[2, 3, 4]), counting(&[4])], 1), 2);
        assert_eq!(rows("Div", &[list(&[1]), list(&[1])], 2), 0);
        assert_eq!(rows("SwiGLU", &[counting(&[1, 4]), counting(&[1, 4])], 2), 2);
        assert_eq!(rows("SwiGLU", &[counting(&[1, 4]), counting(&[1, 4])], 1), 0);
        assert_eq!(rows("Clip", &[counting(&[1]), counting(&[1])], 1), 1);
        assert_eq!(rows("Clip", &[counting(&[1]), counting(&[1])], 2), 0);
    }
}
