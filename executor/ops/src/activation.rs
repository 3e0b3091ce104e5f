//! Activation functions, and `Dropout`, which at inference changes nothing.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use millrace_ir::{DType, Error, Result, Shape, View};

use crate::number::{Float, Number, converted};
use crate::pointwise::{Built, FLOATS, NUMBERS, SIGNED, Shapes, binary, rows_if_configured, unary};
use crate::{Attributes, Definition, Facts, Inferred, Inputs, Operator, Output, Types};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("Relu", (1, 1), |_| unary!(SIGNED, with_number, |x: T| T::ZERO.greatest(x)).boxed()),
    Definition::new("LeakyRelu", (1, 1), |attributes| {
        let alpha = coefficient(attributes, "alpha", 0.01)?;
        unary!(|x: T| leaky(x, T::from_f64(alpha))).boxed()
    }),
    Definition::new("PRelu", (2, 2), |_| {
        binary!(NUMBERS, with_number, |x, slope: T| leaky(x, slope)).with_shapes(Shapes::First)
    }),
    Definition::new("ThresholdedRelu", (1, 1), |attributes| {
        let alpha = coefficient(attributes, "alpha", 1.0)?;
        unary!(|x: T| if x > T::from_f64(alpha) { x } else { 0.0 }).boxed()
    }),
    Definition::new("Elu", (1, 1), |attributes| {
        let alpha = coefficient(attributes, "alpha", 1.0)?;
        unary!(|x: T| elu(x, alpha)).boxed()
    }),
    Definition::new("Selu", (1, 1), |attributes| {
        let alpha = coefficient(attributes, "alpha", 1.673_263_2)?;
        let gamma = coefficient(attributes, "gamma", 1.050_701)?;
        unary!(|x: T| T::from_f64(gamma) * elu(x, alpha)).boxed()
    }),
    Definition::new("Celu", (1, 1), |attributes| {
        let alpha = coefficient(attributes, "alpha", 1.0)?;
        unary!(|x: T| if x > 0.0 { x } else { T::from_f64(alpha) * (x / T::from_f64(alpha)).exp_m1() }).boxed()
    }),
    Definition::new("Sigmoid", (1, 1), |_| unary!(|x: T| sigmoid(x)).boxed()),
    Definition::new("HardSigmoid", (1, 1), |attributes| {
        let (alpha, beta) = (coefficient(attributes, "alpha", 0.2)?, coefficient(attributes, "beta", 0.5)?);
        unary!(|x: T| hard_sigmoid(x, alpha, beta)).boxed()
    }),
    Definition::new("HardSwish", (1, 1), |_| unary!(|x: T| x * hard_sigmoid(x, 1.0 / 6.0, 0.5)).boxed()),
    Definition::new("Swish", (1, 1), |attributes| {
        let alpha = coefficient(attributes, "alpha", 1.0)?;
        unary!(|x: T| swish(x, alpha)).boxed()
    }),
    Definition::new("SwiGLU", (2, 2), |attributes| {
        let alpha = coefficient(attributes, "alpha", 1.0)?;
        binary!(FLOATS, with_float, |gate, x: T| swish(gate, alpha) * x).with_shapes(Shapes::Equal)
    }),
    Definition::new("Gelu", (1, 1), |attributes| {
        let form = GeluForm::read(attributes)?;
        unary!(|x: T| form.apply(x)).boxed()
    }),
    Definition::new("GeGLU", (2, 2), |attributes| {
        let form = GeluForm::read(attributes)?;
        binary!(FLOATS, with_float, |gate, x: T| form.apply(gate) * x).with_shapes(Shapes::Equal)
    }),
    Definition::new("Mish", (1, 1), |_| unary!(|x: T| x * softplus(x).tanh()).boxed()),
    Definition::new("Softplus", (1, 1), |_| unary!(|x: T| softplus(x)).boxed()),
    Definition::new("Softsign", (1, 1), |_| unary!(|x: T| x / (1.0 + x.abs())).boxed()),
    Definition::new("Shrink", (1, 1), shrink),
    Definition::new("Dropout", (1, 3), |attributes| attributes.int("seed").map(|_| Box::new(Dropout) as _)),
];

fn coefficient(attributes: &mut Attributes<'_>, name: &'static str, default: f32) -> Result<f64> {
    attributes.float_or(name, default).map(f64::from)
}

pub(crate) fn leaky<T: Number>(x: T, slope: T) -> T {
    if x < T::ZERO { x.times(slope) } else { x }
}

pub(crate) fn elu<T: Float>(x: T, alpha: f64) -> T {
    if x < T::ZERO { T::from_f64(alpha) * x.exp_m1() } else { x }
}

pub(crate) fn sigmoid<T: Float>(x: T) -> T {
    // The exponent is never positive, so it cannot overflow, and tiny results keep their digits.
    let small = (-x.abs()).exp();
    (if x < T::ZERO { small } else { T::ONE }) / (T::ONE + small)
}

pub(crate) fn hard_sigmoid<T: Float>(x: T, alpha: f64, beta: f64) -> T {
    (T::from_f64(alpha) * x + T::from_f64(beta)).least(T::ONE).greatest(T::ZERO)
}

fn swish<T: Float>(x: T, alpha: f64) -> T {
    x * sigmoid(T::from_f64(alpha) * x)
}

pub(crate) fn softplus<T: Float>(x: T) -> T {
    x.greatest(T::ZERO) + (-x.abs()).exp().ln_1p()
}

#[derive(Clone, Copy)]
enum GeluForm {
    Exact,
    Tanh,
}

impl GeluForm {
    fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        attributes.choice("approximate", &[("none", Self::Exact), ("tanh", Self::Tanh)])
    }

    /// Both avoid adding 1 to nearly -1: `1 + erf(u)` is `erfc(-u)`, and `1 + tanh(u)` is `2 sigmoid(2u)`.
    fn apply<T: Float>(self, x: T) -> T {
        let cubic = || x + T::from_f64(0.044_715) * x * x * x;
        match self {
            Self::Exact => x * T::from_f64(0.5 * libm::erfc(-x.as_f64() * FRAC_1_SQRT_2)),
            Self::Tanh => x * sigmoid(T::from_f64(SQRT_2 * FRAC_2_SQRT_PI) * cubic()),
        }
    }
}

fn shrink(attributes: &mut Attributes<'_>) -> Built {
    fn shifted<T: Number>(x: T, by: f64) -> T {
        // A whole shift of an integer is exact, even beyond the digits of an `f64`.
        let whole = T::DTYPE.is_integer() && by.fract() == 0.0;
        if whole { x.plus(T::from_i64(by as i64)) } else { T::from_f64(x.as_f64() + by) }
    }
    let (bias, threshold) = (coefficient(attributes, "bias", 0.0)?, coefficient(attributes, "lambd", 0.5)?);
    let operator = unary!(NUMBERS, with_number, |x: T| match x.as_f64() {
        value if value < -threshold => shifted(x, bias),
        value if value > threshold => shifted(x, -bias),
        _ => T::ZERO,
    });
    operator.boxed()
}

struct Dropout;

impl Dropout {
    fn refuse_training(ratio: Option<View<'_>>, training: Option<View<'_>>) -> Result<()> {
        let is_set = |tensor| converted::<f64>(tensor).iter().any(|&value| value != 0.0);
        if training.is_some_and(is_set) && ratio.is_none_or(is_set) {
            return Err(Error::unsupported("Dropout in training mode with a ratio above 0 is not supported"));
        }
        Ok(())
    }
}

impl Operator for Dropout {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.optional(1).map(|_| operands.float(1)).transpose()?;
        operands.optional_exactly(2, DType::Bool)?;
        Ok(vec![operands.float(0)?, DType::Bool])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        (1..3).filter(|&index| operands.has(index)).try_for_each(|index| operands.check_single(index))?;
        let data = |index| operands.optional(index).and_then(|operand| operand.tensor);
        if data(1).is_some() || !operands.has(1) {
            Self::refuse_training(data(1), data(2))?;
        }
        Ok(vec![operands.shape(0)?.to_vec(); 2])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        Self::refuse_training(operands.optional(1), operands.optional(2))?;
        if let Some(mask) = results.get_mut(1) {
            mask.data::<u8>()?.fill(1);
        }
        results[0].copy_from(operands.get(0)?)
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        rows_if_configured(operands, operands.rank(0))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use super::*;
    use crate::testing::{bools, case, cast, check, counting, floats, list};

    #[test]
    fn activations_hold_in_every_float_type_and_far_from_zero() {
        let op = Op::new;
        let table = [
            (op("Relu"), [0.0, 0.0, 2.0, 200.0]),
            (op("LeakyRelu"), [-2.0, -0.01, 2.0, 200.0]),
            (op("LeakyRelu").with("alpha", 2), [-400.0, -2.0, 2.0, 200.0]),
            (op("Elu").with("alpha", 2), [-2.0, -1.26424, 2.0, 200.0]),
            (op("Selu"), [-1.7581, -1.11133, 2.1014, 210.14]),
            (op("Celu").with("alpha", 2), [-2.0, -0.78694, 2.0, 200.0]),
            (op("Sigmoid"), [0.0, 0.26894, 0.8808, 1.0]),
            (op("HardSigmoid"), [0.0, 0.3, 0.9, 1.0]),
            (op("HardSwish"), [0.0, -1.0 / 3.0, 5.0 / 3.0, 200.0]),
            (op("Swish").with("alpha", 2), [0.0, -0.119203, 1.96403, 200.0]),
            (op("Mish"), [0.0, -0.3034, 1.94396, 200.0]),
            (op("Softplus"), [0.0, 0.31326, 2.12693, 200.0]),
            (op("Softsign"), [-200.0 / 201.0, -0.5, 2.0 / 3.0, 200.0 / 201.0]),
            (op("Gelu"), [0.0, -0.158655, 1.9545, 200.0]),
            (op("Gelu").with("approximate", "tanh"), [0.0, -0.158808, 1.9546, 200.0]),
        ];
        for dtype in DType::all().filter(|dtype| dtype.is_float()) {
            let typed = |elements: [f32; 4]| [cast(&floats(&[5], &[&elements[..], &[f32::NAN]].concat()), dtype)];
            check(table.clone().map(|(op, y)| case(op, typed([-200.0, -1.0, 2.0, 200.0])).gives(typed(y))));
        }
    }

    #[test]
    fn thresholds_slopes_and_gates() {
        let (op, pair) = (Op::new, |a, b| floats(&[2], &[a, b]));
        let shrink = |bias: f32| op("Shrink").with("lambd", 1.5).with("bias", bias);
        check([
            case(op("Relu"), [list(&[-1, 3])]).gives([list(&[0, 3])]),
            case(op("ThresholdedRelu"), [pair(1.0, 1.5)]).gives([pair(0.0, 1.5)]),
            case(shrink(0.5), [floats(&[3], &[-2.0, 1.5, 2.0])]).gives([floats(&[3], &[-1.5, 0.0, 1.5])]),
            case(shrink(1.0), [list(&[-2, 1, i64::MAX])]).gives([list(&[-1, 0, i64::MAX - 1])]),
            case(op("PRelu"), [pair(-2.0, 2.0), floats(&[1], &[3.0])]).gives([pair(-6.0, 2.0)]),
            case(op("PRelu"), [list(&[-2, -2]), list(&[3, 4])]).gives([list(&[-6, -8])]),
            case(op("PRelu"), [counting(&[1]), counting(&[2])]).fails("does not broadcast"),
            case(op("SwiGLU"), [pair(-1.0, 2.0), pair(2.0, 0.5)]).gives([pair(-0.53788, 0.8808)]),
            case(op("GeGLU"), [pair(-1.0, 2.0), pair(2.0, 0.5)]).gives([pair(-0.31731, 0.97725)]),
            case(op("GeGLU"), [counting(&[2]), counting(&[1])]).fails("must be equal"),
            case(op("Gelu").with("approximate", "fast"), [counting(&[1])]).fails("none, tanh"),
        ]);
    }

    #[test]
    fn dropout_drops_nothing_or_is_refused() {
        let with = |ratio, training| {
            case(Op::new("Dropout"), [counting(&[2]), floats(&[], &[ratio]), bools(&[], &[training])])
        };
        check([
            with(0.5, 0).gives([counting(&[2]), bools(&[2], &[1, 1])]),
            with(0.0, 1).gives([counting(&[2])]),
            with(0.5, 1).fails("training mode"),
            case(Op::new("Dropout"), [Some(counting(&[2])), None, Some(bools(&[], &[1]))]).fails("training mode"),
        ]);
    }
}
