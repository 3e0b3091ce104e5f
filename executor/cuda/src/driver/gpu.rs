//! One GPU of the pool: its idle lanes, the weights that it holds, and who gives way when memory is short.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use millrace_ir::{ErrorKind, Result};
use parking_lot::{Mutex, RwLock};

use super::context::Context;
use super::lane::Lane;
use super::memory::DeviceMemory;

pub struct Gpu {
    pub(super) context: Arc<Context>,
    pub(super) has_dnn: bool,
    /// Runs that were sent here and have not ended.
    pub(super) runs: AtomicUsize,
    /// Counts allocations that failed while other runs held memory.
    pub(super) crowdings: AtomicU64,
    /// Runs share it. One that needs the GPU's memory to itself takes it alone.
    pub(super) floor: RwLock<()>,
    /// A stack, so that light traffic stays on the lane with the warmest graphs.
    idle: Mutex<Vec<Lane>>,
    weights: Mutex<HashMap<String, Weak<Weights>>>,
}

/// A place for one set of weights, which all the models that have them share (E4). It is filled by their first run.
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
            runs: AtomicUsize::new(0),
            crowdings: AtomicU64::new(0),
            floor: RwLock::new(()),
            idle: Mutex::default(),
            weights: Mutex::default(),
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

    pub(super) fn weights(&self, key: &str) -> Arc<Weights> {
        let mut all = self.weights.lock();
        all.retain(|_, weights| weights.strong_count() > 0);
        let weights = all.get(key).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(key.into(), Arc::downgrade(&weights));
        weights
    }

    /// Binds the context to this thread too.
    pub(super) fn take_lane(&self) -> Result<Lane> {
        self.context.bind()?;
        let idle = self.idle.lock().pop();
        idle.map_or_else(|| Lane::new(self), Ok)
    }

    pub(super) fn return_lane(&self, lane: Lane) {
        self.idle.lock().push(lane);
    }

    /// Makes room if it must: idle lanes go first, and then the weights that have been idle longest.
    pub(super) fn allocate(&self, bytes: usize) -> Result<DeviceMemory> {
        loop {
            // Read first, since a run that ends during the attempt was still in its way.
            let has_company = self.runs.load(Relaxed) > 1;
            let outcome = DeviceMemory::new(&self.context, bytes);
            if bytes > self.context.limit || !outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::TooLarge) {
                return outcome;
            }
            let idle = self.idle.lock().pop();
            if idle.is_none() && !self.evict_weights() {
                self.crowdings.fetch_add(u64::from(has_company || self.runs.load(Relaxed) > 1), Relaxed);
                return outcome;
            }
        }
    }

    fn evict_weights(&self) -> bool {
        let all: Vec<_> = self.weights.lock().values().filter_map(Weak::upgrade).collect();
        let idle = all.iter().filter_map(|weights| weights.0.try_lock());
        let idle = idle.filter(|place| place.as_ref().is_some_and(|(resident, _)| Arc::strong_count(resident) == 1));
        idle.min_by_key(|place| place.as_ref().map(|&(_, used)| used)).and_then(|mut place| place.take()).is_some()
    }
}
