//! A program as it was written: values have names, and nodes are in any order.

use std::collections::HashMap;
use std::fmt::{self, Display};

use millrace_ir::heap;
use millrace_ir::{Axis, ConstId, DType, Error, Literal, Op, Origin, Result, ensure};

use crate::json;
use crate::limits::Allowance;
use crate::onnx::narrow::Narrow;

/// Where something starts in the text of a JSON program.
pub(crate) type Offset = Option<usize>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    pub text: String,
    /// 0 for the program's own names. Each inlined call and each added value has another, so none can collide.
    pub namespace: u32,
}

impl Name {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), namespace: 0 }
    }
}

impl Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "'{}'", self.text)
    }
}

/// The root of a program, or a block.
#[derive(Default)]
pub(crate) struct Body {
    pub inputs: Vec<Port>,
    pub constants: Vec<Constant>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Port>,
}

/// An input or output.
pub(crate) struct Port {
    pub name: Name,
    pub dtype: Option<DType>,
    pub shape: Option<Vec<Axis>>,
    pub at: Offset,
}

pub(crate) struct Constant {
    pub name: Name,
    pub id: ConstId,
    pub at: Offset,
}

pub(crate) struct Node {
    pub origin: Origin,
    pub op: Op,
    /// The version of the operator's domain, if the program declares one.
    pub opset: Option<i64>,
    pub inputs: Vec<Option<Name>>,
    pub outputs: Vec<Option<Name>>,
    /// Graph attributes, by name.
    pub blocks: Vec<(String, Body)>,
    pub at: Offset,
}

/// What the stages of one import share.
pub(crate) struct Import<'a> {
    pub literals: Vec<Literal>,
    /// The literals that the file holds in a narrower type.
    pub widened: HashMap<ConstId, Narrow>,
    pub allowance: Allowance,
    namespaces: u32,
    json: Option<&'a str>,
}

impl<'a> Import<'a> {
    pub fn new(upload_bytes: usize, json: Option<&'a str>) -> Self {
        Self {
            literals: Vec::new(),
            widened: HashMap::new(),
            allowance: Allowance::new(upload_bytes),
            namespaces: 0,
            json,
        }
    }

    pub fn add_literal(&mut self, literal: Literal) -> ConstId {
        heap::push(&mut self.literals, literal);
        ConstId(self.literals.len() as u32 - 1)
    }

    pub fn new_namespace(&mut self) -> u32 {
        self.namespaces += 1;
        self.namespaces
    }

    /// ` at ops[2], line 7` in a JSON program, and otherwise nothing.
    pub fn place(&self, at: Offset) -> String {
        self.json.zip(at).map(|(text, at)| format!(" at {}", json::place(text, at))).unwrap_or_default()
    }

    pub fn blame(&self, origin: &Origin, at: Offset, error: Error) -> Error {
        error.within(format_args!("{}{}", label(origin), self.place(at)))
    }
}

pub(crate) fn label(origin: &Origin) -> String {
    format!("node '{}' ({})", origin.name, origin.op)
}

/// A node without a name is called after its first output.
pub(crate) fn origin(name: &str, op: &str, outputs: &[Option<Name>], position: usize) -> Origin {
    let name = match outputs.iter().flatten().next() {
        _ if !name.is_empty() => name.to_owned(),
        Some(output) => output.text.clone(),
        None => format!("#{position}"),
    };
    Origin { name, op: op.to_owned(), position: position as u32, callee: None }
}

/// ONNX's own domain has two spellings.
pub(crate) fn domain(written: &str) -> &str {
    if written == "ai.onnx" { "" } else { written }
}

pub(crate) fn check_attribute_name(name: &str) -> Result<()> {
    ensure!(!name.starts_with('$'), "attribute '{name}' is reserved, as are all that start with '$'");
    Ok(())
}

pub(crate) fn sized_axis(size: i64) -> Axis {
    usize::try_from(size).map_or(Axis::Free, Axis::Fixed)
}

pub(crate) fn named_axis(name: &str) -> Axis {
    if matches!(name, "" | "?") { Axis::Free } else { Axis::Named(name.to_owned()) }
}
