//! What a device has to offer a cache of keys and values, which stays on it between runs.

use std::sync::Arc;

use millrace_ir::Plan;

use super::gpu_memory::Claim;
use super::{Device, Scheduler};
use crate::devices::OnGpus;
use crate::error::{Code, Error, Result};
use crate::loading::Loaded;
use crate::memory::Ledger;

/// Pages leave one part in so many of the room beside their model, for steps and for requests as they arrive.
pub const HEADROOM_PARTS: usize = 8;

pub fn page_bytes(steps: &Loaded) -> usize {
    steps.plan.page_bytes().unwrap_or(usize::MAX)
}

pub fn is_cache_on_gpu(plan: &Plan) -> bool {
    plan.resident_device().is_some_and(|device| device != millrace_ir::Device::Cpu)
}

/// A cache's place on a GPU while it is in use. Runs that lack room there wait for it, as they do for each other.
pub struct Tenancy {
    _claim: Claim,
    gpu: usize,
    weights: Option<Arc<dyn Send + Sync>>,
}

impl Tenancy {
    /// Keeps the weights that a step has used, which would otherwise be idle until the next.
    pub fn hold_weights(&mut self, on_gpus: Option<&OnGpus>) {
        self.weights = on_gpus.and_then(|it| it.program.hold_weights(self.gpu));
    }

    pub fn release_weights(&mut self) {
        self.weights = None;
    }
}

impl Scheduler {
    /// As [`Self::choose`], for the device whose memory would have a step plan's cache.
    pub fn choose_for_cache(&self, steps: &Loaded, own: Option<usize>) -> Result<&Arc<Device>> {
        self.choose(steps.on_gpus.as_deref().filter(|_| is_cache_on_gpu(&steps.plan)), own)
    }

    /// All that could have it, with the least busy first.
    pub fn all_for_cache(&self, steps: &Loaded) -> Result<Vec<&Arc<Device>>> {
        let first = self.choose_for_cache(steps, None)?;
        let can_run = |gpu: usize| steps.on_gpus.as_ref().is_some_and(|it| it.pool.can_run(&it.program, gpu));
        let others = first.gpu().into_iter().flat_map(|own| (0..self.gpus.len()).filter(move |&gpu| gpu != own));
        Ok([first].into_iter().chain(others.filter(|&gpu| can_run(gpu)).map(|gpu| &self.gpus[gpu])).collect())
    }
}

impl Device {
    /// Its place in the pool, if it is a GPU.
    pub fn gpu(&self) -> Option<usize> {
        self.gpu.as_ref().map(|memory| memory.index)
    }

    /// Of its own memory.
    pub fn own_ledger(&self) -> &Arc<Ledger> {
        self.gpu.as_ref().map_or(&self.ledger, |memory| &memory.ledger)
    }

    /// How many pages could be had beside the model, and on the host beside `other_bytes` too.
    pub fn max_pages(&self, steps: &Loaded, other_bytes: usize) -> usize {
        let on_gpu = self.gpu.as_ref().and(steps.on_gpus.as_ref()).map(|it| it.program.weights_bytes);
        let room = self.own_ledger().limit().saturating_sub(on_gpu.unwrap_or(steps.model_bytes() + other_bytes));
        ((room - room / HEADROOM_PARTS) / page_bytes(steps)).min(u32::MAX as usize)
    }

    pub fn tenancy(&self) -> Option<Tenancy> {
        self.gpu.as_ref().map(|memory| Tenancy { _claim: memory.claim(), gpu: memory.index, weights: None })
    }

    pub fn failure(&self) -> Option<Error> {
        let gpu = self.gpu.as_ref()?.gpu();
        Some(Code::Unavailable.error(format!("{} has failed: {}", gpu.label(), gpu.failure()?)))
    }
}
