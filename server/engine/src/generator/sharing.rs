//! What the generators of a server know of each other, so that they take turns when the memory cannot hold them all.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

/// Prompts take no more than one part in so many of the limit, since only generating frees them and that needs room.
const PROMPT_PARTS: usize = 16;
const PERMIT_BYTES: usize = 1 << 10;
/// Room may also come from requests that are not generating.
const RECHECK: Duration = Duration::from_secs(2);

pub(crate) struct Sharing {
    prompts: Arc<Semaphore>,
    permits: u32,
    active: AtomicUsize,
    steps: AtomicU64,
    ended: Notify,
}

/// A request's part of the room for prompts.
pub struct PromptShare {
    _permit: OwnedSemaphorePermit,
}

/// Counts a generator as one that holds memory which it will give back.
pub(super) struct Active(Arc<Sharing>);

impl Sharing {
    pub fn new(limit: usize) -> Arc<Self> {
        let permits = (limit / PROMPT_PARTS / PERMIT_BYTES).clamp(1, 1 << 28) as u32;
        let (active, steps, ended) = Default::default();
        Arc::new(Self { prompts: Semaphore::new(permits as usize).into(), permits, active, steps, ended })
    }

    /// Waits in order of arrival. A request that is larger than the whole share has it alone.
    pub(super) async fn share(&self, bytes: usize) -> PromptShare {
        let permits = bytes.div_ceil(PERMIT_BYTES).min(self.permits as usize) as u32;
        PromptShare { _permit: self.prompts.clone().acquire_many_owned(permits).await.expect("it is never closed") }
    }

    pub(super) fn activate(self: &Arc<Self>) -> Active {
        self.active.fetch_add(1, SeqCst);
        Active(self.clone())
    }

    pub(super) fn active(&self) -> usize {
        self.active.load(SeqCst)
    }

    pub(super) fn count_step(&self) {
        self.steps.fetch_add(1, SeqCst);
    }

    /// How many steps have run, of any model.
    pub(super) fn steps(&self) -> u64 {
        self.steps.load(SeqCst)
    }

    pub(super) fn note_end(&self) {
        self.ended.notify_waiters();
    }

    /// Waits until some request has ended, or for a while.
    pub(super) async fn await_end(&self) {
        let _ = tokio::time::timeout(RECHECK, self.ended.notified()).await;
    }
}

impl Drop for Active {
    fn drop(&mut self) {
        self.0.active.fetch_sub(1, SeqCst);
    }
}
