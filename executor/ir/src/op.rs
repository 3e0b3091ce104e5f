//! An operator as plain data. What it means is in `millrace-ops`.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

use crate::{AttachedFiles, Dim, Tensor, Text};

/// The domain of operators that only the compiler makes. Programs cannot use it.
pub const FUSED_DOMAIN: &str = "millrace.fused";

/// The attribute that makes a node or step *joint*: all ranks run it, in one order, for any of the outputs of its block
/// that this lists (C15).
pub const NEEDED_BY: &str = "$needed_by";

/// The attribute that says which of its plan's resident values a node or step uses (E14).
pub const RESIDENT: &str = "$resident";

/// An operator in the newest opset's spelling.
///
/// Attributes whose names start with `$` are Millrace's own: the importer and the passes add them, and programs cannot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Op {
    /// Empty for ONNX's own domain.
    pub domain: String,
    pub name: String,
    pub attributes: BTreeMap<String, Attribute>,
}

impl Op {
    pub fn new(name: &str) -> Self {
        Self { domain: String::new(), name: name.to_owned(), attributes: BTreeMap::new() }
    }

    pub fn fused(name: &str) -> Self {
        Self { domain: FUSED_DOMAIN.to_owned(), ..Self::new(name) }
    }

    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.set(name, value);
        self
    }

    pub fn set(&mut self, name: &str, value: impl Into<Attribute>) {
        self.attributes.insert(name.to_owned(), value.into());
    }

    /// The bytes of its attributes' lists, which a clone copies.
    pub fn list_bytes(&self) -> usize {
        let bytes = |attribute: &Attribute| match attribute {
            Attribute::Ints(list) => size_of_val(&list[..]),
            Attribute::Floats(list) => size_of_val(&list[..]),
            Attribute::Texts(list) => 2 * size_of_val(&list[..]),
            _ => 0,
        };
        self.attributes.values().map(bytes).sum()
    }

    /// A clone that is charged first.
    #[must_use]
    pub fn copied(&self) -> Self {
        crate::heap::reserve(self.list_bytes());
        self.clone()
    }

    /// The name, if this is an operator of ONNX's own domain, and otherwise nothing.
    pub fn standard_name(&self) -> &str {
        if self.domain.is_empty() { &self.name } else { "" }
    }

    pub fn is(&self, name: &str) -> bool {
        self.standard_name() == name
    }

    pub fn is_fused(&self, name: &str) -> bool {
        self.domain == FUSED_DOMAIN && self.name == name
    }

    /// Whether it has [`NEEDED_BY`].
    pub fn is_joint(&self) -> bool {
        self.attributes.contains_key(NEEDED_BY)
    }

    /// Whether it has [`RESIDENT`].
    pub fn writes_resident(&self) -> bool {
        self.attributes.contains_key(RESIDENT)
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        self.attributes.get(name)?.int()
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        self.attributes.get(name)?.ints()
    }

    pub fn float(&self, name: &str) -> Option<f32> {
        self.attributes.get(name)?.float()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.attributes.get(name)?.text()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|value| value != 0)
    }
}

/// Attributes are equal when their bits are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Attribute {
    Int(i64),
    Float(f32),
    Text(Text),
    Tensor(Tensor),
    /// Also the spelling of any empty list.
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<Text>),
    Dims(Vec<Dim>),
    Formula(Formula),
    Files(AttachedFiles),
}

impl Attribute {
    pub fn int(&self) -> Option<i64> {
        if let Self::Int(value) = self { Some(*value) } else { None }
    }

    pub fn ints(&self) -> Option<&[i64]> {
        if let Self::Ints(values) = self { Some(values) } else { None }
    }

    /// People write `2` for `2.0`, so an integer will do.
    pub fn float(&self) -> Option<f32> {
        if let Self::Float(value) = self { Some(*value) } else { self.int().map(|value| value as f32) }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { std::str::from_utf8(text).ok() } else { None }
    }

    fn bits(&self) -> Vec<u8> {
        match self {
            // No other attribute's encoding starts so.
            Self::Files(files) => [&[u8::MAX][..], files.digest()].concat(),
            _ => postcard::to_stdvec(self).expect("attributes are plain data"),
        }
    }
}

impl PartialEq for Attribute {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Attribute {}

impl Hash for Attribute {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

macro_rules! attribute_from {
    ($($rust:ty => $make:expr),* $(,)?) => {$(
        impl From<$rust> for Attribute {
            fn from(value: $rust) -> Self {
                $make(value)
            }
        }
    )*};
}

attribute_from! {
    i64 => Self::Int,
    i32 => |value: i32| Self::Int(value.into()),
    bool => |value: bool| Self::Int(value.into()),
    f32 => Self::Float,
    &str => |text: &str| Self::Text(Text::copy_from_slice(text.as_bytes())),
    Tensor => Self::Tensor,
    Vec<i64> => Self::Ints,
    Vec<f32> => Self::Floats,
    Vec<Text> => Self::Texts,
    Vec<Dim> => Self::Dims,
    Formula => Self::Formula,
    AttachedFiles => Self::Files,
}

/// Pointwise operators, fused and computed in FP32. Each term reads earlier ones, and the last is the result.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Formula {
    pub terms: Vec<Term>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Term {
    Operand(usize),
    Scalar(f32),
    /// An operator on the terms at these positions.
    Apply(Op, Vec<usize>),
}

impl Formula {
    /// The formula that applies one operator to one operand.
    pub fn unary(op: Op) -> Self {
        Self { terms: vec![Term::Operand(0), Term::Apply(op, vec![0])] }
    }
}
