//! The CUDA back end.
//!
//! `kernels` turns a step into CUDA source and, for real shapes and addresses, into commands. That needs no GPU.
//! [`driver`] runs them.

mod command;
pub mod driver;
mod fault;
mod kernels;
mod lowered;
mod paging;
mod source;
mod table;
mod target;

use command::Command;
use fault::Fault;
use kernels::lower;
pub use kernels::operators;
use lowered::{Call, DeviceTensor, Lowered, Operand};
use source::{Source, program};
pub use target::CudaTarget;
