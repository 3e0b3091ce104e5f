//! Owns keys: who is calling, and what they may do.

mod caller;
mod keyring;
mod manage;
mod secret;

pub use caller::{Caller, Role};
pub use keyring::Key;
pub use manage::Keys;
pub use secret::AdminKey;
