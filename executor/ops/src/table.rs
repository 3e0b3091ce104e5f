//! The table of all operators.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use millrace_ir::heap;
use millrace_ir::{Error, FUSED_DOMAIN, Op, Result, Tensor, View};

use crate::{Attributes, Inputs, Instance, NoBlocks, Operator, RunContext};

/// One operator's line in its family's table.
pub struct Definition {
    pub name: &'static str,
    /// The fewest and most operands. Which of them may be left out is for the operator to say.
    pub operands: (usize, usize),
    /// Reads every attribute that the operator has. One that is not read is refused.
    pub build: fn(&mut Attributes<'_>) -> Result<Box<dyn Operator>>,
}

impl Definition {
    /// No upper bound on operands.
    pub const MANY: usize = usize::MAX;

    pub const fn new(
        name: &'static str,
        operands: (usize, usize),
        build: fn(&mut Attributes<'_>) -> Result<Box<dyn Operator>>,
    ) -> Self {
        Self { name, operands, build }
    }
}

const FAMILIES: &[(&str, &[Definition])] = &[
    ("", crate::activation::TABLE),
    ("", crate::cast::TABLE),
    (crate::collective::DOMAIN, crate::collective::TABLE),
    (crate::microsoft::DOMAIN, crate::collective::MICROSOFT_TABLE),
    ("", crate::control::TABLE),
    ("", crate::convolution::TABLE),
    ("", crate::generate::TABLE),
    ("", crate::indexing::TABLE),
    ("", crate::loss::TABLE),
    ("", crate::matmul::TABLE),
    ("", crate::movement::TABLE),
    ("", crate::normalization::TABLE),
    ("", crate::pictures::TABLE),
    (crate::collective::DOMAIN, crate::pictures::OWN_TABLE),
    ("", crate::pointwise::TABLE),
    ("", crate::pooling::TABLE),
    ("", crate::quantization::TABLE),
    ("", crate::recurrent::TABLE),
    ("", crate::reduction::TABLE),
    ("", crate::resize::TABLE),
    ("", crate::sampling::TABLE),
    ("", crate::shape::TABLE),
    ("", crate::signal::TABLE),
    ("", crate::text::TABLE),
    (crate::collective::DOMAIN, crate::text::OWN_TABLE),
    (FUSED_DOMAIN, crate::text::PARTS),
    (FUSED_DOMAIN, crate::sequence::TABLE),
    (FUSED_DOMAIN, crate::fused::TABLE),
    ("", crate::attention::TABLE),
    (crate::ml::DOMAIN, crate::ml::TABLE),
    (FUSED_DOMAIN, crate::ml::PARTS),
    (crate::microsoft::DOMAIN, crate::microsoft::TABLE),
    ("", crate::microsoft::STRAYS),
    (FUSED_DOMAIN, crate::microsoft::PARTS),
];

static DEFINITIONS: LazyLock<BTreeMap<&str, BTreeMap<&str, &Definition>>> = LazyLock::new(|| {
    let mut domains = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (domain, table) in FAMILIES {
        domains.entry(*domain).or_default().extend(table.iter().map(|definition| (definition.name, definition)));
    }
    domains
});

fn find(domain: &str, name: &str) -> Option<&'static Definition> {
    DEFINITIONS.get(domain)?.get(name).copied()
}

/// The domain and name of each operator that a program may use, sorted. ONNX's own domain is empty.
pub fn operators() -> impl Iterator<Item = (&'static str, &'static str)> {
    let public = DEFINITIONS.iter().filter(|(domain, _)| **domain != FUSED_DOMAIN);
    public.flat_map(|(domain, names)| names.keys().map(|name| (*domain, *name)))
}

/// Whether a program may use this operator.
pub fn is_known(domain: &str, name: &str) -> bool {
    domain != FUSED_DOMAIN && find(domain, name).is_some()
}

/// Roughly what describing one operand or result takes.
pub const OPERAND_BYTES: usize = 512;

/// Checks an operator's attributes and its number of operands, and makes it ready for use.
pub fn build(op: &Op, operands: usize, results: usize) -> Result<Instance> {
    let definition = find(&op.domain, &op.name);
    let definition = definition.ok_or_else(|| Error::unsupported(format!("operator {} is not supported", op.name)))?;
    let (fewest, most) = definition.operands;
    if !(fewest..=most).contains(&operands) {
        let expected = match most {
            _ if most == fewest => fewest.to_string(),
            Definition::MANY => format!("at least {fewest}"),
            _ => format!("{fewest} to {most}"),
        };
        return Err(Error::invalid(format!("{} takes {expected} inputs, but has {operands}", op.name)));
    }
    if results == 0 {
        return Err(Error::invalid(format!("{} has no outputs", op.name)));
    }
    // Whoever builds an operator goes on to describe each of its operands and results.
    heap::reserve(4 * op.list_bytes() + (operands + results) * OPERAND_BYTES);
    let mut attributes = Attributes::new(op, results);
    let operator = (definition.build)(&mut attributes)?;
    attributes.finish()?;
    Ok(Instance::new(operator, results, op.is_joint()))
}

/// Builds an operator with one result and evaluates it plainly, for operators and tests defined in terms of others.
pub fn evaluate(op: &Op, operands: &[Option<View<'_>>]) -> Result<Tensor> {
    evaluate_within(op, operands, &NoBlocks)
}

/// [`evaluate`] for work that can be long, and must stop when `run` is no longer wanted.
pub(crate) fn evaluate_within(op: &Op, operands: &[Option<View<'_>>], run: &dyn RunContext) -> Result<Tensor> {
    Ok(build(op, operands.len(), 1)?.evaluate_within(&Inputs::new(operands, run), usize::MAX)?.remove(0))
}

#[cfg(test)]
pub(crate) fn definitions() -> impl Iterator<Item = (&'static str, &'static Definition)> {
    DEFINITIONS.iter().flat_map(|(domain, names)| names.values().map(|definition| (*domain, *definition)))
}

/// The attributes that a program can give an operator, up to the first that it refuses.
#[cfg(test)]
pub(crate) fn attribute_names(op: &Op, results: usize) -> Vec<&'static str> {
    let mut attributes = Attributes::new(op, results);
    find(&op.domain, &op.name).map(|definition| (definition.build)(&mut attributes));
    attributes.read.into_iter().filter(|name| !name.starts_with('$')).collect()
}
