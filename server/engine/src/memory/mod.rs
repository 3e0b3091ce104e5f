//! Owns the count of memory: the ledger of who holds how much, and the admission of requests' inputs.

mod admission;
mod charge;
mod incoming;
mod ledger;

pub use admission::{InputAdmission, InputCharge};
pub use charge::{Charge, Kind};
pub use incoming::{Decoded, IncomingBody};
pub use ledger::{Evictable, Fixed, Idle, Ledger, Stalled};
