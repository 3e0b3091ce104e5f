//! Owns the count of memory: the ledger of who holds how much, and the admission of requests' inputs.

mod admission;
mod ledger;

pub use admission::{InputAdmission, InputCharge};
pub use ledger::{Charge, Evictable, Fixed, Idle, Ledger, Tied};
