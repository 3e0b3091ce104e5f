//! Owns keys: who is calling, and what they may do.

mod caller;
mod keyring;
mod manage;
mod quota;
mod secret;

pub use caller::{Caller, Role};
pub use keyring::Key;
pub use manage::{Keys, NewKey};
pub use quota::{KeyLimits, Permit, Quota};
pub use secret::{AdminKey, id_of, is_id};
