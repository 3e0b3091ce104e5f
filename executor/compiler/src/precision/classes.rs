//! The part that each node can play in 16 bits, and what it needs of its operands.

use millrace_ir::{Attribute, DType, Formula, Graph, Node, Op, Term, Threshold};
use millrace_ops::Role;
use millrace_ops::collective::is_collective;
use millrace_ops::fused::{ACTIVATION, Attention, ChannelsLast, Linear, Pointwise};

use crate::halves::kinds::Kind;

/// Tensor cores sum no fewer terms. A shallower product usually makes angles or coordinates.
const LEAST_DEPTH: Threshold = Threshold::new(8, 1);
/// The elements that make a constant a table of weights.
const LEAST_TABLE: Threshold = Threshold::new(1 << 10, 8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A matrix product, a convolution or attention.
    Product,
    /// It takes rows of a table of weights.
    Table,
    /// Arithmetic that means the same in every float type.
    Follower,
    Move,
    /// From any number to a float.
    Cast,
    Collective,
    /// It reads only shapes.
    Measure,
    Other,
}

/// How much of the work behind a value must stay in FP32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Any,
    /// All since the last product.
    AfterProduct,
    /// That product too.
    FromProduct,
}

pub struct Nature {
    pub class: Class,
    /// What it needs of its first operand, and of the others.
    pub asks: [Need; 2],
    /// Whether a product's own activation needs its sums unrounded.
    pub observes_itself: bool,
}

pub fn nature(graph: &Graph, node: &Node) -> Nature {
    let plain = |class| Nature { class, asks: [Need::Any; 2], observes_itself: false };
    let op = &node.op;
    let Ok(operator) = millrace_ops::build(op, node.inputs.len(), node.outputs.len()) else {
        return plain(Class::Other);
    };
    if let Some(step) = Pointwise::of(op) {
        return Nature { asks: [asked_by_formula(&step.formula); 2], ..plain(Class::Follower) };
    }
    if let Some(depth) = depth_of_product(graph, node) {
        let class = if depth < LEAST_DEPTH.get() { Class::Follower } else { Class::Product };
        let asked = activation(op).map_or(Need::Any, asked_by_formula);
        let asks = [if class == Class::Product { Need::Any } else { asked }; 2];
        return Nature { class, asks, observes_itself: asked == Need::FromProduct };
    }
    if op.domain == millrace_ir::FUSED_DOMAIN {
        return match op.name.as_str() {
            "Lookup" | "IntegerLookup" => plain(Class::Table),
            "ChannelsLast" | "RotaryEmbedding" => plain(Class::Follower),
            _ if operator.role() == Role::Measure => plain(Class::Measure),
            _ => Nature { asks: [Need::AfterProduct; 2], ..plain(Class::Other) },
        };
    }
    if is_collective(op) {
        return plain(Class::Collective);
    }
    let operands: Vec<_> = node.inputs.iter().map(|input| input.map(|id| graph.fact(id).dtype)).collect();
    let results: Vec<_> = node.outputs.iter().map(|&id| graph.fact(id).dtype).collect();
    let kind = Kind::of(op, operator.role(), &operands, &results);
    let class = match kind {
        // Its blocks say what it needs.
        _ if !node.blocks.is_empty() => return plain(Class::Other),
        Kind::Move if reads_table(graph, node) => Class::Table,
        Kind::Move | Kind::Conversion if op.is("Cast") => Class::Cast,
        Kind::Move => Class::Move,
        Kind::Arithmetic => Class::Follower,
        Kind::Measure => Class::Measure,
        Kind::Conversion | Kind::Observer => Class::Other,
    };
    Nature { class, asks: [0, 1].map(|operand| asked_by(op, kind, operand)), observes_itself: false }
}

/// That of any product that has an epilogue.
pub fn activation(op: &Op) -> Option<&Formula> {
    match op.attributes.get(ACTIVATION) {
        Some(Attribute::Formula(formula)) => Some(formula),
        _ => None,
    }
}

/// Whether an operand has the node's own type.
pub fn shares_type(op: &Op, position: usize) -> bool {
    !(op.is_fused("Attention") && position == Attention::MASK)
}

fn asked_by(op: &Op, kind: Kind, operand: usize) -> Need {
    match op.standard_name() {
        // Rounding only breaks near ties for the first ones. The others magnify it in large angles or small numbers.
        "ArgMax" | "ArgMin" | "Hardmax" | "TopK" | "IsInf" | "IsNaN" | "Cos" | "Sin" | "Tan" | "Log" => {
            Need::AfterProduct
        }
        _ if kind.observes(op, operand) => Need::FromProduct,
        _ => Need::Any,
    }
}

fn asked_by_formula(formula: &Formula) -> Need {
    let asked = formula.terms.iter().flat_map(|term| {
        let Term::Apply(op, arguments) = term else { return None };
        let kind = Kind::of(op, Role::Pointwise, &[Some(DType::F32)], &[DType::F32]);
        let varying = arguments.iter().enumerate().filter(|&(_, &at)| !matches!(formula.terms[at], Term::Scalar(_)));
        varying.map(|(operand, _)| asked_by(op, kind, operand)).max()
    });
    asked.max().unwrap_or(Need::Any)
}

/// For a product, how many terms each of its sums has. If that is not known, it is taken to be many.
fn depth_of_product(graph: &Graph, node: &Node) -> Option<usize> {
    let shape = |position| graph.fact(node.input(position)?).shape.as_deref();
    let wrapped = ChannelsLast::of(&node.op);
    let op = wrapped.as_ref().map_or(&node.op, |step| &step.inner);
    let depth = match op.standard_name() {
        "Gemm" if op.flag("transA") => shape(0).and_then(|shape| shape.first()?.size()),
        name if matches!(name, "MatMul" | "Gemm") || Linear::of(op).is_some() || op.is_fused("IntegerLinear") => {
            shape(0).and_then(|shape| shape.last()?.size())
        }
        "Conv" => shape(1).and_then(|it| it.iter().skip(1).try_fold(1usize, |all, size| all.checked_mul(size.size()?))),
        "ConvTranspose" => None,
        _ if op.is_fused("Attention") || op.writes_resident() => None,
        _ => return None,
    };
    Some(depth.unwrap_or(usize::MAX))
}

fn reads_table(graph: &Graph, node: &Node) -> bool {
    let table = node.input(0).map(|id| graph.value(id)).filter(|table| table.constant.is_some());
    let sizes = table.and_then(|table| table.fact.sizes()).filter(|sizes| sizes.len() >= 2);
    node.op.is("Gather") && sizes.is_some_and(|sizes| sizes.iter().product::<usize>() >= LEAST_TABLE.get())
}
