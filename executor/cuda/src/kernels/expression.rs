//! Pointwise operators and formulas as CUDA expressions, over the functions in `scalar.cu`.
//!
//! An expression may use `T`, the type that its first operand is computed in, and may set `failure`.

use millrace_ir::{DType, Formula, Op, Term};

use super::launch::literal;

/// The operators that are a function of the same name, but for its case.
const FUNCTIONS: &[&str] = &[
    "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Expm1", "Floor", "Log",
    "Log1p", "Sigmoid", "Sin", "Sinh", "Softplus", "Sqrt", "Tan", "Tanh",
];

pub fn knows(name: &str) -> bool {
    apply(&Op::new(name), &[], &[]).is_some()
}

/// An operator on the variables with these names and element types.
pub fn apply(op: &Op, names: &[String], dtypes: &[DType]) -> Option<String> {
    let [a, b, c] = [0, 1, 2].map(|index| names.get(index).map_or("", String::as_str));
    let setting = |name: &str, default: f32| format!("(T){}", literal(op.float(name).unwrap_or(default)));
    let alpha = |default: f32| setting("alpha", default);
    let fold = |function: &str| names.iter().skip(1).fold(a.to_owned(), |all, x| format!("{function}({all}, {x})"));
    let gelu = if op.text("approximate") == Some("tanh") { "tanh_gelu" } else { "exact_gelu" };
    Some(match op.standard_name() {
        name if FUNCTIONS.contains(&name) => format!("{}({a})", name.to_lowercase()),
        "Abs" => format!("magnitude({a})"),
        "Neg" => format!("negated({a})"),
        "Sign" => format!("sign_of({a})"),
        "Reciprocal" => format!("T(1) / {a}"),
        "Round" => format!("rint({a})"),

        "Add" | "Sum" => fold("plus"),
        "Sub" => fold("minus"),
        "Mul" => fold("times"),
        "Min" => fold("least"),
        "Max" => fold("greatest"),
        "Mean" => names.iter().map(|x| format!("(f64){x} / {}", names.len())).collect::<Vec<_>>().join(" + "),
        "Div" => format!("quotient({a}, {b}, failure)"),
        "Mod" if op.flag("fmod") => format!("truncated_remainder({a}, {b}, failure)"),
        "Mod" => format!("floored_remainder({a}, {b}, failure)"),
        "Pow" if !dtypes.iter().any(|dtype| dtype.is_float()) => format!("integer_power({a}, {b}, failure)"),
        "Pow" if dtypes.first() == dtypes.last() => format!("float_power({a}, {b})"),
        "Pow" => format!("float_power((f64){a}, (f64){b})"),
        "Clip" => format!("least(greatest({a}, {b}), {c})"),
        "Where" => format!("{a} ? {b} : {c}"),

        "Equal" => format!("{a} == {b}"),
        "Less" => format!("{a} < {b}"),
        "LessOrEqual" => format!("{a} <= {b}"),
        "Greater" => format!("{a} > {b}"),
        "GreaterOrEqual" => format!("{a} >= {b}"),
        "IsNaN" => format!("{a} != {a}"),
        "IsInf" => {
            let [negative, positive] = ["detect_negative", "detect_positive"].map(|name| op.int(name) != Some(0));
            format!("({negative} && {a} == lowest<T>()) || ({positive} && {a} == highest<T>())")
        }
        "And" | "BitwiseAnd" => format!("{a} & {b}"),
        "Or" | "BitwiseOr" => format!("{a} | {b}"),
        "Xor" | "BitwiseXor" => format!("{a} ^ {b}"),
        "Not" => format!("{a} ^ 1"),
        "BitwiseNot" => format!("~{a}"),
        "BitShift" if op.text("direction") == Some("LEFT") => fold("shifted_left"),
        "BitShift" => fold("shifted_right"),

        "Relu" => format!("greatest({a}, T(0))"),
        "LeakyRelu" => format!("leaky({a}, {})", alpha(0.01)),
        "PRelu" => fold("leaky"),
        "ThresholdedRelu" => format!("{a} > {} ? {a} : T(0)", alpha(1.0)),
        "Elu" => format!("elu({a}, {})", alpha(1.0)),
        "Selu" => format!("times({}, elu({a}, {}))", setting("gamma", 1.050_701), alpha(1.673_263_2)),
        "Celu" => format!("{a} > T(0) ? {a} : {0} * expm1({a} / {0})", alpha(1.0)),
        "HardSigmoid" => format!("hard_sigmoid({a}, {}, {})", alpha(0.2), setting("beta", 0.5)),
        "HardSwish" => format!("{a} * hard_sigmoid({a}, T(1.0 / 6.0), T(0.5))"),
        "Swish" => format!("{a} * sigmoid({} * {a})", alpha(1.0)),
        "SwiGLU" => format!("{a} * sigmoid({} * {a}) * {b}", alpha(1.0)),
        "Gelu" => format!("{gelu}({a})"),
        "GeGLU" => format!("{gelu}({a}) * {b}"),
        "Mish" => format!("{a} * tanh(softplus({a}))"),
        "Softsign" => format!("{a} / (T(1) + fabs({a}))"),
        "Shrink" => {
            let [bias, threshold] = [("bias", 0.0), ("lambd", 0.5)].map(|it| literal(op.float(it.0).unwrap_or(it.1)));
            format!("shrunk({a}, {bias}, {threshold})")
        }
        _ => return None,
    })
}

/// A formula of the FP32 variables `x0`, `x1` and so on, of which there are `operands`.
pub fn of_formula(formula: &Formula, operands: usize) -> Option<String> {
    let mut statements = String::new();
    for (position, term) in formula.terms.iter().enumerate() {
        let value = match term {
            Term::Operand(index) => (*index < operands).then(|| format!("x{index}"))?,
            Term::Scalar(value) => literal(*value),
            // A formula broadcasts every way, so it would accept shapes that these must refuse.
            Term::Apply(op, _) if matches!(op.standard_name(), "PRelu" | "SwiGLU" | "GeGLU") => return None,
            Term::Apply(op, terms) => {
                let names: Option<Vec<_>> = terms.iter().map(|&at| (at < position).then(|| format!("t{at}"))).collect();
                apply(op, &names?, &[DType::F32])?
            }
        };
        statements += &format!("f32 t{position} = {value}; ");
    }
    Some(format!("[&] {{ {statements}return t{}; }}()", formula.terms.len().checked_sub(1)?))
}

/// The activation that ends a product or a convolution, on `x0`. With none, that is `x0` itself.
pub fn of_activation(activation: Option<&Formula>) -> Option<String> {
    activation.map_or_else(|| Some("x0".to_owned()), |formula| of_formula(formula, 1))
}
