//! Recognises GELU and SiLU by what they compute, in whatever order the products and sums are written.
//!
//! Each is a polynomial in `x` and `f(p(x))`, where `f` is `Erf`, `Tanh` or `Sigmoid` and `p` is a polynomial too.

use std::collections::BTreeMap;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use millrace_ir::{DType, Graph, Node, Op, ValueId};

use super::Context;
use crate::editor::{Editor, Replacement};

/// How many nodes a spelling may have between the result and `f`, or between `f` and `x`.
const DEPTH: usize = 5;

/// Constants arrive rounded to their type, and a few are multiplied together.
fn tolerance_of(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 1.2e-2,
        DType::F16 => 1.5e-3,
        _ => 1e-6,
    }
}

pub fn recognise(graph: &mut Graph, context: &mut Context<'_, '_>) {
    Editor::rewrite(graph, context, |editor, node| {
        let result = node.outputs[0];
        if !(matches!(node.op.standard_name(), "Mul" | "Div" | "Add") && editor.is_fusable(result)) {
            return None;
        }
        let sources = upstream(editor, result);
        let curves = sources.iter().filter_map(|&value| editor.sole_maker(value));
        let mut curves = curves.filter(|node| matches!(node.op.standard_name(), "Erf" | "Tanh" | "Sigmoid"));
        curves.find_map(|curve| sources.iter().find_map(|&x| activation(editor, result, curve, x)))
    });
}

fn is_arithmetic(node: &Node) -> bool {
    matches!(node.op.standard_name(), "Add" | "Sub" | "Mul" | "Div" | "Pow")
}

/// The values from which `result` is reached by arithmetic that nothing else reads.
fn upstream(editor: &Editor<'_, '_>, result: ValueId) -> Vec<ValueId> {
    let mut found = vec![(result, 0)];
    let mut next = 0;
    while let Some(&(value, depth)) = found.get(next) {
        let maker = if depth == 0 { editor.maker(value) } else { editor.sole_maker(value) };
        if let Some(node) = maker.filter(|node| depth < DEPTH && is_arithmetic(node)) {
            found.extend(
                node.operands().filter(|&it| editor.constant(it).is_none()).map(|operand| (operand, depth + 1)),
            );
        }
        next += 1;
    }
    found.into_iter().skip(1).map(|(value, _)| value).collect()
}

fn activation(editor: &Editor<'_, '_>, result: ValueId, curve: &Node, x: ValueId) -> Option<Replacement> {
    if !editor.fact(x).same_shape(editor.fact(result)) {
        return None;
    }
    let variables = [x, curve.outputs[0]];
    let [mut outer_tolerance, mut tolerance] = [tolerance_of(editor.fact(x).dtype); 2];
    let outer = Polynomial::of(editor, result, variables, 0, &mut outer_tolerance)?;
    let inner = Polynomial::of(editor, curve.input(0)?, variables, 1, &mut tolerance)?;
    let gated = outer.is(&[([1, 0], 0.5), ([1, 1], 0.5)], outer_tolerance);
    let slope = FRAC_2_PI.sqrt();
    let op = match curve.op.standard_name() {
        "Erf" if gated && inner.is(&[([1, 0], FRAC_1_SQRT_2)], tolerance) => Op::new("Gelu"),
        "Tanh" if gated && inner.is(&[([1, 0], slope), ([3, 0], slope * 0.044715)], tolerance) => {
            Op::new("Gelu").with("approximate", "tanh")
        }
        "Sigmoid" if outer.is(&[([1, 1], 1.0)], outer_tolerance) && inner.0.len() == 1 => {
            Op::new("Swish").with("alpha", *inner.0.get(&[1, 0])? as f32)
        }
        _ => return None,
    };
    Some(Replacement::new(op, [x], curve.outputs[0])).filter(|found| editor.is_worthwhile(found))
}

/// Coefficients by the powers of two variables.
#[derive(Clone)]
struct Polynomial(BTreeMap<[u32; 2], f64>);

impl Polynomial {
    fn term(powers: [u32; 2], coefficient: f64) -> Self {
        Self([(powers, coefficient)].into())
    }

    /// Raises `tolerance` to that of the coarsest constant.
    fn of(
        editor: &Editor<'_, '_>,
        value: ValueId,
        variables: [ValueId; 2],
        depth: usize,
        tolerance: &mut f64,
    ) -> Option<Self> {
        if variables.contains(&value) {
            return Some(Self::term(variables.map(|variable| u32::from(variable == value)), 1.0));
        }
        if let Some(constant) = editor.scalar(value) {
            // Powers of two are exact in any type, and every part of a program shares them.
            if constant.abs().log2().fract() != 0.0 {
                *tolerance = tolerance.max(tolerance_of(editor.constants.written_type(editor.constant(value)?)));
            }
            return Some(Self::term([0, 0], constant));
        }
        let node = if depth == 0 { editor.maker(value) } else { editor.sole_maker(value) };
        let node = node.filter(|node| depth <= DEPTH && is_arithmetic(node))?;
        let mut operand = |index| Self::of(editor, node.input(index)?, variables, depth + 1, tolerance);
        let (left, constant) = (operand(0)?, editor.scalar(node.input(1)?));
        let polynomial = match node.op.standard_name() {
            "Add" => left.plus(operand(1)?),
            "Sub" => left.plus(operand(1)?.times(&Self::term([0, 0], -1.0))),
            "Mul" => left.times(&operand(1)?),
            "Div" => operand(1).and(constant).map(|divisor| left.times(&Self::term([0, 0], 1.0 / divisor)))?,
            _ if constant == Some(2.0) => left.times(&left),
            _ if constant == Some(3.0) => left.times(&left).times(&left),
            _ => return None,
        };
        (polynomial.0.len() <= 4).then_some(polynomial)
    }

    fn plus(mut self, other: Self) -> Self {
        other.0.into_iter().for_each(|(powers, coefficient)| *self.0.entry(powers).or_default() += coefficient);
        self
    }

    fn times(&self, other: &Self) -> Self {
        let products = self
            .0
            .iter()
            .flat_map(|(a, x)| other.0.iter().map(move |(b, y)| Self::term([a[0] + b[0], a[1] + b[1]], x * y)));
        products.fold(Self(BTreeMap::new()), Self::plus)
    }

    fn is(&self, terms: &[([u32; 2], f64)], tolerance: f64) -> bool {
        let has = |(powers, wanted): &([u32; 2], f64)| {
            self.0.get(powers).is_some_and(|got| (got / wanted - 1.0).abs() <= tolerance)
        };
        self.0.len() == terms.len() && terms.iter().all(has)
    }
}
