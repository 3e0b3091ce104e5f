//! The CUDA back end.
//!
//! [`lower`] turns a step into CUDA source and, for real shapes and addresses, into [`Command`]s. That needs no GPU.

pub mod command;
pub mod driver;
mod fault;
mod kernels;
mod lowered;
mod paging;
mod source;
mod table;
mod target;

pub use command::Command;
pub use fault::Fault;
pub use kernels::{lower, operators};
pub use lowered::{Call, DeviceTensor, Lowered, Operand};
pub use source::{Source, program};
pub use target::CudaTarget;
