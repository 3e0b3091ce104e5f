//! What each operator means: inference and plain evaluation.
//!
//! An operator lives in its family's file, with its tests, and has one line in that family's table.

// Its tests count allocations, with an allocator of their own.
#![cfg_attr(not(test), forbid(unsafe_code))]

pub mod activation;
mod attention;
mod attributes;
pub mod broadcast;
pub mod cast;
pub mod collective;
pub mod composite;
pub mod control;
pub mod convolution;
pub mod files;
pub mod fused;
pub mod generate;
#[cfg(test)]
mod hostile;
pub mod indexing;
mod loss;
pub mod matmul;
#[cfg(test)]
mod merging;
pub mod microsoft;
pub mod ml;
pub mod movement;
pub mod normalization;
pub mod number;
mod operands;
mod operations;
mod operator;
mod output;
mod pace;
mod pictures;
pub mod pointwise;
pub mod pooling;
pub mod quantization;
pub mod recurrent;
pub mod reduction;
pub mod resize;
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
