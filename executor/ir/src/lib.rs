//! Tensors, symbolic dimensions, graphs and plans.

mod attached;
mod dim;
mod dtype;
mod error;
mod fact;
mod graph;
pub mod heap;
mod needs;
mod op;
mod pile;
mod plan;
mod program;
pub mod step;
mod target;
mod tensor;
mod threshold;

pub use attached::AttachedFiles;
pub use dim::{Dim, Symbol};
pub use dtype::DType;
pub use error::{Error, ErrorKind, Result};
pub use fact::{Fact, Shape, known_sizes, shape_of, show_shape};
pub use graph::{CalleeOrigin, ConstId, Graph, Node, Origin, Value, ValueId};
pub use op::{Attribute, FUSED_DOMAIN, Formula, NEEDED_BY, Op, RESIDENT, Term};
pub use pile::pile_up;
pub use plan::{Block, Buffer, Constant, Order, Plan, Quantize, Region, ResidentValue, Source, Step, StepKind};
pub use program::{Axis, DeclaredOutput, Literal, Program, TensorSpec};
pub use target::{Device, Speeds, Target};
pub use tensor::{ALIGNMENT, Data, DataMut, Element, OwnedData, Tensor, Text, View, byte_size, element_count};
pub use threshold::Threshold;

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 32;
