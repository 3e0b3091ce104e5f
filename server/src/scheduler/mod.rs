//! Runs requests in batches. Each [`Device`] has its own queues, lanes and ledger.

mod batch;
mod desk;
mod device;
mod hardware;
mod line;
mod queues;
mod steps;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_collectives::member::Group;
use millrace_ir::Tensor;
use millrace_runtime::Request;

pub use self::device::Device;
pub use self::hardware::Hardware;
pub use self::line::{Line, Place};
pub use self::steps::Following;
use crate::devices::Runnable;
use crate::memory::Charge;

/// A request that is ready to run.
pub struct Task {
    pub place: Place,
    /// Holding it keeps it from being evicted.
    pub model: Arc<Runnable>,
    /// What the model's weights take of the device's ledger.
    pub weights_bytes: usize,
    /// What the request's inputs take of it.
    pub input_bytes: usize,
    pub request: Request,
    /// The lowest goes first.
    pub priority: u64,
    pub arrived: Instant,
    pub deadline: Instant,
    /// For a request that was handed back: the working memory set aside for it. It runs alone.
    pub reserved: Option<Charge>,
    /// For a model with several ranks, of which this is the first.
    pub group: Option<Arc<Group>>,
}

pub enum Outcome {
    Finished(Finished),
    /// It failed for want of room, or for its company. It should be tried again with this much reserved.
    HandedBack {
        request: Request,
        bytes: usize,
    },
}

pub struct Finished {
    pub outputs: Vec<Tensor>,
    /// The outputs' memory.
    pub charge: Charge,
    pub queued: Duration,
    pub ran: Duration,
}
