//! What is known of a loaded recipe, whose plan and weights come and go with the need for room.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use millrace_ir::Plan;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;

use super::Recipe;
use crate::devices::{OnGpus, Runnable};
use crate::host;
use crate::memory::{Evictable, Fixed, Idle};

const MOST_UNTRIMMED_BYTES: usize = 4 << 20;

/// Shared by all the versions that have its recipe.
pub struct Loaded {
    /// Its [outline](Plan::outline), by which requests are checked. The steps are in the model.
    pub plan: Arc<Plan>,
    /// What its weights keep of the host's memory.
    pub weights_bytes: usize,
    /// The heap that the whole plan takes, with its steps built.
    pub(super) plan_bytes: usize,
    pub on_gpus: Option<Arc<OnGpus>>,
    pub(super) recipe: Recipe,
    pub(super) resident: Mutex<Option<Resident>>,
    pub(super) evictions: Counter,
    pub(super) _outline_memory: Fixed,
}

pub(super) struct Resident {
    model: Arc<Runnable>,
    last_used: Instant,
}

impl Resident {
    pub(super) fn new(model: Arc<Runnable>) -> Self {
        Self { model, last_used: Instant::now() }
    }

    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.model) == 1
    }
}

impl Loaded {
    /// What a run keeps from being evicted.
    pub fn model_bytes(&self) -> usize {
        self.weights_bytes + self.plan_bytes
    }

    /// The model, unless it has been evicted. It is not evicted while it is held.
    pub fn resident(&self) -> Option<Arc<Runnable>> {
        let mut resident = self.resident.lock();
        let resident = resident.as_mut()?;
        resident.last_used = Instant::now();
        Some(resident.model.clone())
    }

    /// Unlike [`Self::resident`], this does not count as a use.
    pub fn is_resident(&self) -> bool {
        self.resident.lock().is_some()
    }

    /// Lets the model go, even if runs still hold it.
    pub fn release(&self) {
        if let Some(on_gpus) = &self.on_gpus {
            on_gpus.program.release_weights();
        }
        // Bound to a name so that it is freed after the lock is.
        let _released = self.resident.lock().take();
    }
}

impl Evictable for Loaded {
    fn idle(&self) -> Option<Idle> {
        let resident = self.resident.lock();
        let idle = resident.as_ref().filter(|resident| resident.is_idle())?;
        Some(Idle::Model { last_used: idle.last_used })
    }

    fn evict(&self) {
        let evicted = self.resident.lock().take_if(|resident| resident.is_idle());
        let Some(evicted) = evicted else { return };
        drop(evicted);
        self.evictions.inc();
        // What takes a plan's place may be mapped, and so cannot reuse its heap.
        static UNTRIMMED: AtomicUsize = AtomicUsize::new(0);
        if UNTRIMMED.fetch_add(self.plan_bytes, Relaxed) + self.plan_bytes > MOST_UNTRIMMED_BYTES {
            UNTRIMMED.store(0, Relaxed);
            host::trim_heap();
        }
    }
}
