//! Owns the raw form of a tensor, which requests and the files of initial state share.

pub mod binary;
mod layout;
#[cfg(feature = "schema")]
mod schema;

pub use layout::{Layout, dtype_named};
#[cfg(feature = "schema")]
pub use schema::Datatype;

use crate::error::Result;

/// Asked before each tensor is made, for the bytes that it takes beyond the body's.
pub type Admit<'a> = dyn FnMut(usize) -> Result<()> + 'a;
