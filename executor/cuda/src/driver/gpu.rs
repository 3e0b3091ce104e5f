//! One GPU of the pool: its idle lanes, and the weights that it holds.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use millrace_ir::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::budget::{Budget, Hold};
use super::cache::Cache;
use super::context::Context;
use super::lane::Lane;
use super::memory::{DeviceMemory, PinnedMemory};

pub struct Gpu {
    pub(super) context: Arc<Context>,
    pub(super) has_dnn: bool,
    budget: OnceLock<Weak<dyn Budget>>,
    /// A stack, so that light traffic stays on the lane with the warmest graphs.
    idle: Mutex<Vec<Lane>>,
    weights: Mutex<HashMap<String, Weak<Weights>>>,
    caches: Mutex<Vec<Weak<Cache>>>,
}

/// A place for one set of weights, which all the models that have them share (E4). It may be empty.
#[derive(Default)]
pub(super) struct Weights(Mutex<Option<(Arc<Resident>, Instant)>>);

pub(super) struct Resident {
    pub memory: DeviceMemory,
    /// Differs after each upload, so no graph outlives the weights that it names.
    pub serial: u64,
}

pub(super) fn next_serial() -> u64 {
    static SERIALS: AtomicU64 = AtomicU64::new(0);
    SERIALS.fetch_add(1, Relaxed)
}

impl Weights {
    /// They stay on the GPU at least until the result is dropped.
    pub fn hold(&self, upload: impl FnOnce() -> Result<DeviceMemory>) -> Result<Arc<Resident>> {
        let mut place = self.0.lock();
        let resident = match place.take() {
            Some((resident, _)) => resident,
            None => Arc::new(Resident { memory: upload()?, serial: next_serial() }),
        };
        *place = Some((resident.clone(), Instant::now()));
        Ok(resident)
    }

    /// As [`Self::hold`], if they are there already.
    pub fn uploaded(&self) -> Option<Arc<Resident>> {
        self.0.try_lock()?.as_ref().map(|(resident, _)| resident.clone())
    }

    /// Weights that are locked are being uploaded or taken up, perhaps by this thread.
    fn idle_since(&self) -> Option<Instant> {
        let place = self.0.try_lock()?;
        place.as_ref().filter(|(resident, _)| Arc::strong_count(resident) == 1).map(|&(_, used)| used)
    }

    pub fn release(&self) {
        // Bound to a name so that they are freed after the lock is.
        let _released = self.0.lock().take();
    }
}

impl Gpu {
    pub(super) fn new(context: Context, has_dnn: bool) -> Self {
        Self {
            context: Arc::new(context),
            has_dnn,
            budget: OnceLock::new(),
            idle: Mutex::default(),
            weights: Mutex::default(),
            caches: Mutex::default(),
        }
    }

    /// Such as `cuda:0`.
    pub fn label(&self) -> &str {
        &self.context.label
    }

    /// The product's name.
    pub fn name(&self) -> &str {
        &self.context.name
    }

    /// Why it has left the pool.
    pub fn failure(&self) -> Option<&str> {
        self.context.failure()
    }

    /// Weights, arenas and scratch memory: all that counts against the limit.
    pub fn resident_bytes(&self) -> usize {
        self.context.used()
    }

    /// The most that it may hold.
    pub fn limit(&self) -> usize {
        self.context.limit
    }

    /// Call this once, before any run. Without a budget, only the limit applies.
    pub fn set_budget(&self, budget: Weak<dyn Budget>) {
        assert!(self.budget.set(budget).is_ok(), "a GPU has one budget");
        // What the lanes hold already is obtained again, so that it is on the budget. A run reports any failure.
        self.free_lanes();
        if let Ok(lane) = self.take_lane() {
            self.return_lane(lane);
        }
    }

    fn budget(&self) -> Option<Arc<dyn Budget>> {
        self.budget.get().and_then(Weak::upgrade)
    }

    /// Frees what the idle lanes hold, on the GPU and on the host.
    pub(super) fn free_lanes(&self) {
        while self.free_coldest_lane() {}
        self.free_idle_staging();
    }

    fn free_coldest_lane(&self) -> bool {
        let mut idle = self.idle.lock();
        let Some(mut lane) = idle.iter().position(Lane::holds_memory).map(|at| idle.remove(at)) else { return false };
        // Freeing waits for the whole GPU, and other runs need not.
        drop(idle);
        lane.free_memory();
        self.idle.lock().insert(0, lane);
        true
    }

    pub(super) fn weights(&self, key: &str) -> Arc<Weights> {
        let mut all = self.weights.lock();
        all.retain(|_, weights| weights.strong_count() > 0);
        let weights = all.get(key).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(key.into(), Arc::downgrade(&weights));
        weights
    }

    /// Lists a cache, so that its empty slabs can be evicted.
    pub(super) fn keep_cache(&self, cache: Cache) -> Arc<Cache> {
        let (cache, mut all) = (Arc::new(cache), self.caches.lock());
        all.retain(|cache| cache.strong_count() > 0);
        all.push(Arc::downgrade(&cache));
        cache
    }

    fn caches(&self) -> Vec<Arc<Cache>> {
        self.caches.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Binds the context to this thread too.
    pub(super) fn take_lane(&self) -> Result<Lane> {
        self.context.bind()?;
        let idle = self.idle.lock().pop();
        let mut lane = idle.map_or_else(|| Lane::new(self), Ok)?;
        match lane.prepare(self) {
            Ok(()) => Ok(lane),
            Err(error) => {
                self.idle.lock().insert(0, lane);
                Err(error)
            }
        }
    }

    pub(super) fn return_lane(&self, lane: Lane) {
        self.idle.lock().push(lane);
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<DeviceMemory> {
        let Some(budget) = self.budget() else {
            return DeviceMemory::new(&self.context, bytes, None);
        };
        let refused = |kind| {
            let (used, limit) = (self.context.used(), self.context.limit);
            let reason = format!("{bytes} bytes are needed beside {used}, and --gpu-memory-limit is {limit}");
            Error::new(kind, self.context.out_of_memory(&reason).message)
        };
        loop {
            let hold = budget.take(bytes.max(1)).map_err(refused)?;
            match DeviceMemory::new(&self.context, bytes, Some(hold)) {
                Err(error) if error.kind == ErrorKind::TooLarge => {
                    budget.make_room(bytes).map_err(|kind| Error::new(kind, error.message))?;
                }
                outcome => return outcome,
            }
        }
    }

    pub(super) fn pin(&self, bytes: usize) -> Result<PinnedMemory> {
        PinnedMemory::new(&self.context, bytes, self.hold_on_host(bytes)?)
    }

    pub(super) fn hold_on_host(&self, bytes: usize) -> Result<Option<Hold>> {
        self.budget().map(|budget| budget.take_on_host(bytes)).transpose()
    }

    pub(super) fn begin_work(&self) -> Option<Hold> {
        self.budget().map(Budget::begin_work)
    }

    /// Without a budget, a stream pins as little as it can.
    pub(super) fn staging_bytes(&self) -> usize {
        self.budget().map_or(0, |budget| budget.staging_bytes())
    }

    pub fn has_idle_staging(&self) -> bool {
        self.idle.lock().iter().any(|lane| lane.staging.holds_memory())
    }

    /// Frees the pinned memory of the idle lanes.
    pub fn free_idle_staging(&self) {
        let staging: Vec<_> = self.idle.lock().iter_mut().map(|lane| std::mem::take(&mut lane.staging)).collect();
        // Freeing binds this context, and the caller may be in a run on another GPU.
        if let Ok(freeing) = std::thread::Builder::new().spawn(move || drop(staging)) {
            let _ = freeing.join();
        }
    }

    /// Whether it holds memory that has nothing of value in it.
    pub fn has_spare_memory(&self) -> bool {
        self.caches().iter().any(|cache| cache.has_idle_slab()) || self.idle.lock().iter().any(Lane::holds_memory)
    }

    /// When the weights that have been idle longest were last used.
    pub fn idle_weights(&self) -> Option<Instant> {
        self.idlest_weights().map(|(used, _)| used)
    }

    /// Frees a cache's empty slab, or else the coldest idle lane's memory, or else the weights that are idlest.
    pub fn evict(&self) {
        if self.caches().iter().any(|cache| cache.take_idle_slab().is_some()) {
            return;
        }
        if !self.free_coldest_lane()
            && let Some((_, weights)) = self.idlest_weights()
            && let Some(mut place) = weights.0.try_lock()
        {
            place.take_if(|(resident, _)| Arc::strong_count(resident) == 1);
        }
    }

    fn idlest_weights(&self) -> Option<(Instant, Arc<Weights>)> {
        let all: Vec<_> = self.weights.lock().values().filter_map(Weak::upgrade).collect();
        all.into_iter().filter_map(|weights| Some((weights.idle_since()?, weights))).min_by_key(|(used, _)| *used)
    }
}
