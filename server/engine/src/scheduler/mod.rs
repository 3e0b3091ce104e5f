//! Owns the queues and lanes of each [`Device`], and runs requests on them in batches.

mod batch;
mod device;
mod gpu_memory;
mod hardware;
mod paging;
mod queues;
mod scratch;
mod statistics;
mod steps;
#[cfg(test)]
mod tests;
mod version_queue;
mod workspaces;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use millrace_collectives::member::Group;
use millrace_collectives::proto::CacheUse;
use millrace_ir::Tensor;
use millrace_runtime::Request;

pub use self::device::Device;
use self::gpu_memory::{Claim, GpuMemory};
use self::hardware::Streams;
pub use self::paging::{HEADROOM_PARTS, Tenancy, is_cache_on_gpu, page_bytes};
use self::scratch::KeptScratch;
pub use self::statistics::{Statistics, Timing};
pub use self::steps::{Following, work_of};
pub use self::version_queue::{QueueSettings, QueueSlot, VersionQueue};
use crate::devices::{Devices, OnGpus, Runnable};
use crate::error::Result;
use crate::memory::{Charge, Ledger};
use crate::trace::Span;

pub struct Scheduler {
    cpu: Arc<Device>,
    /// In the pool's order.
    gpus: Vec<Arc<Device>>,
    /// Shares ties out among the GPUs.
    choices: AtomicUsize,
}

impl Scheduler {
    pub fn new(devices: &Devices, ledger: &Arc<Ledger>) -> Arc<Self> {
        let scratch = KeptScratch::new(ledger);
        let memories = devices
            .pool()
            .into_iter()
            .flat_map(|pool| (0..pool.gpus().len()).map(move |index| GpuMemory::new(pool, index, ledger)));
        let gpus = memories.map(|memory| Device::new(Streams, ledger.clone(), scratch.clone(), Some(memory))).collect();
        let cpu = Device::new(devices.cpu.clone(), ledger.clone(), scratch, None);
        Arc::new(Self { cpu, gpus, choices: AtomicUsize::new(0) })
    }

    /// The CPU for a plan with no steps on a GPU, and otherwise the working GPU that has the fewest requests.
    ///
    /// One of several ranks has its `own` GPU, as does a step whose cache is on one.
    pub fn choose(&self, on_gpus: Option<&OnGpus>, own: Option<usize>) -> Result<&Arc<Device>> {
        let Some(OnGpus { pool, program }) = on_gpus else { return Ok(&self.cpu) };
        let first = self.choices.fetch_add(1, Relaxed) % self.gpus.len();
        let in_turn = (first..self.gpus.len()).chain(0..first);
        let usable = in_turn.filter(|&index| own.is_none_or(|own| own == index) && pool.can_run(program, index));
        usable.map(|index| &self.gpus[index]).min_by_key(|gpu| gpu.requests()).ok_or_else(|| pool.none_left().into())
    }

    pub fn cpu(&self) -> &Arc<Device> {
        &self.cpu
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
    /// What the model's weights take of the host's ledger.
    pub weights_bytes: usize,
    /// What the request's inputs and state take of it.
    pub input_bytes: usize,
    /// How far past the limit it may go, since it frees memory.
    pub overdraft: usize,
    pub request: Request,
    /// The lowest goes first.
    pub priority: u64,
    pub arrived: Instant,
    pub deadline: Instant,
    /// For a request that was handed back: the working memory set aside for it. It runs alone.
    pub reserved: Option<Reserved>,
    /// For a model with several ranks, of which this is the first.
    pub group: Option<Arc<Group>>,
    /// For a step of generation, what the other ranks are told of its cache.
    pub cache: Option<CacheUse>,
    /// Its request's, which is told when the run begins.
    pub span: Span,
    /// The traces in which the other ranks record their parts.
    pub traceparents: Vec<String>,
}

/// Bytes of working memory that a run lacked room for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Need {
    pub host: usize,
    /// With the weights there.
    pub gpu: usize,
}

pub struct Reserved {
    pub host: Charge,
    pub gpu: Option<Claim>,
}

pub enum Outcome {
    Finished(Finished),
    /// It failed for want of room, or because of its batch. It should be tried again with this much reserved.
    HandedBack {
        request: Request,
        need: Need,
    },
}

pub struct Finished {
    pub outputs: Vec<Tensor>,
    /// The outputs' memory.
    pub charge: Charge,
    pub queued: Duration,
    pub ran: Duration,
}
