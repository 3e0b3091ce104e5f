//! Owns the queues and lanes of each [`Device`], and runs requests on them in batches.

mod batch;
mod device;
mod hardware;
mod queues;
mod statistics;
mod steps;
#[cfg(test)]
mod tests;
mod version_queue;
mod workspaces;

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_collectives::member::Group;
use millrace_ir::Tensor;
use millrace_runtime::Request;

pub use self::device::Device;
pub use self::statistics::{Statistics, Timing};
pub use self::steps::{Following, work_of};
pub use self::version_queue::{QueueSettings, QueueSlot, VersionQueue};
use crate::devices::{Devices, Runnable};
use crate::memory::{Charge, Ledger};

pub struct Scheduler {
    cpu: Arc<Device>,
    /// The queue and lanes of all the GPUs. What their runs hold on the host counts in the CPU's ledger.
    gpus: Option<Arc<Device>>,
}

impl Scheduler {
    pub fn new(devices: &Devices, ledger: &Arc<Ledger>) -> Arc<Self> {
        let cpu = Device::new(devices.cpu.clone(), ledger.clone());
        Arc::new(Self { cpu, gpus: devices.pool().map(|pool| Device::new(pool.clone(), ledger.clone())) })
    }

    /// Whose queue a plan's requests join.
    pub fn device(&self, uses_gpus: bool) -> &Arc<Device> {
        self.gpus.as_ref().filter(|_| uses_gpus).unwrap_or(&self.cpu)
    }

    /// Gives back arenas that have gone cold.
    pub fn trim(&self) {
        self.gpus.iter().chain([&self.cpu]).for_each(|device| device.trim());
    }
}

/// A request that is ready to run.
pub struct Task {
    pub slot: QueueSlot,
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
    /// It failed for want of room, or because of its batch. It should be tried again with this much reserved.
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
