//! What each operator means: inference and plain evaluation.
//!
//! An operator lives in its family's file, with its tests, and has one line in that family's table.

#![forbid(unsafe_code)]

mod activation;
mod attention;
mod attributes;
pub mod broadcast;
mod cast;
pub mod collective;
pub mod composite;
pub mod control;
mod convolution;
pub mod files;
pub mod fused;
mod generate;
#[cfg(test)]
mod hostile;
pub mod indexing;
mod loss;
mod matmul;
#[cfg(test)]
mod merging;
pub mod microsoft;
pub mod ml;
pub mod movement;
mod normalization;
pub mod number;
mod operands;
mod operations;
mod operator;
mod output;
mod pace;
mod pictures;
mod pointwise;
mod pooling;
pub mod quantization;
mod recurrent;
mod reduction;
mod resize;
mod sampling;
mod sequence;
pub mod shape;
mod signal;
pub mod strided;
mod table;
#[cfg(test)]
mod testing;
mod text;
pub mod window;

pub use attributes::Attributes;
pub use operands::{Facts, Inputs, NoBlocks, Operand, Pages, RunContext, Types, axis_index, axis_indices};
pub use operator::{Inferred, Instance, Operator, Role, Stop};
pub use output::Output;
pub use table::{Definition, OPERAND_BYTES, build, evaluate, is_known, operators};
