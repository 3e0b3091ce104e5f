//! Runs plans on lists of requests. It knows no operator: only operands, results and a way to launch.

mod arena;
mod backend;
mod binding;
mod casting;
mod device;
mod layout;
mod ledger;
mod memory;
mod merge;
mod model;
mod offload;
mod padding;
mod phases;
pub mod poison;
mod prepared;
mod profile;
mod request;
mod resident;
mod run;
mod scope;
mod stage;
mod timeline;
mod weights;

pub use arena::Workspace;
pub use backend::{Backend, Kernel, Packing, Plain};
pub use device::{Address, DeviceBackend, DeviceCall, DeviceKernel, DeviceOperand, DeviceView, Queue, StretchKey};
pub use ledger::Ledger;
pub use model::Model;
pub use prepared::Prepared;
pub use profile::{Profile, StepRecord};
pub use request::{Control, Request};
pub use resident::{DevicePages, Resident};
pub use weights::Unload;
