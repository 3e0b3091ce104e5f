//! An imported program: its graph, its constants and its signature.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::tensor::aligned_join;
use crate::{DType, Graph, Result, Tensor, heap};

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub graph: Graph,
    /// By `ConstId`. The same bytes always import to the same list, which lets a plan refer to its entries.
    pub literals: Vec<Literal>,
    /// One for each of the graph's inputs.
    pub inputs: Vec<TensorSpec>,
    /// One for each of the graph's outputs.
    pub outputs: Vec<DeclaredOutput>,
}

/// A constant that a program spells out.
#[derive(Clone, Debug)]
pub enum Literal {
    Tensor(Tensor),
    /// Little-endian elements where they lie in the uploaded file, at any alignment. The length is already checked.
    Raw {
        dtype: DType,
        shape: Vec<usize>,
        bytes: Bytes,
    },
}

impl Literal {
    pub fn dtype(&self) -> DType {
        match self {
            Self::Tensor(tensor) => tensor.dtype(),
            Self::Raw { dtype, .. } => *dtype,
        }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Tensor(tensor) => tensor.shape(),
            Self::Raw { shape, .. } => shape,
        }
    }

    /// The elements' bytes without a copy, or `None` for a `BYTES` tensor.
    pub fn bytes(&self) -> Option<&Bytes> {
        match self {
            Self::Tensor(tensor) => tensor.bytes(),
            Self::Raw { bytes, .. } => Some(bytes),
        }
    }

    /// Copies raw elements to the heap, where they are aligned and counted.
    pub fn to_tensor(&self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor.clone()),
            Self::Raw { dtype, shape, bytes } => {
                Tensor::from_bytes(*dtype, shape.clone(), aligned_join(heap::mapped_parts(bytes), bytes.len()))
            }
        }
    }
}

/// An input or output as clients see it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorSpec {
    pub name: String,
    pub dtype: DType,
    /// `None` when the rank is free.
    pub shape: Option<Vec<Axis>>,
    /// Every element of an INT64 input that a request leaves out. It takes its sizes from the inputs that are given.
    pub default: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Axis {
    Fixed(usize),
    /// Inputs' axes with one name must have one size. On an output the name is only a label.
    Named(String),
    Free,
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => f.write_str(name),
            Self::Free => f.write_str("?"),
        }
    }
}

/// What a program says of an output. The shape only labels what inference finds.
#[derive(Clone, Debug)]
pub struct DeclaredOutput {
    pub name: String,
    pub dtype: Option<DType>,
    pub shape: Option<Vec<Axis>>,
}
