//! What the generators of a server know of each other, so that they take turns when the memory cannot hold them all.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

/// Small prompts take no more than one part in so many of the limit, and large ones another, since only generating frees
/// them and that needs room. Kept apart, a large one holds up no small one.
const PROMPT_PARTS: usize = 32;
/// A request is small if so many like it fit in its part.
const SMALL_PARTS: usize = 8;
/// Recordings take one part in so many. They hold their samples between windows too, when the model may be evicted.
const RECORDING_PARTS: usize = 8;
const PERMIT_BYTES: usize = 1 << 10;
/// Room may also come from requests that are not generating.
const RECHECK: Duration = Duration::from_secs(2);

pub(crate) struct Sharing {
    small_prompts: Arc<Semaphore>,
    large_prompts: Arc<Semaphore>,
    /// Of each.
    permits: usize,
    recordings: Arc<Semaphore>,
    recording_permits: usize,
    waits_begun: AtomicU64,
    waits_ended: AtomicU64,
    steps: AtomicU64,
    ended: Notify,
}

/// A request's part of the room for prompts, or for recordings.
pub struct PromptShare {
    _permit: OwnedSemaphorePermit,
}

impl PromptShare {
    async fn of(part: &Arc<Semaphore>, permits: usize) -> Self {
        Self { _permit: part.clone().acquire_many_owned(permits as u32).await.expect("it is never closed") }
    }
}

/// A generator's wait for room.
pub(crate) struct Wait {
    sharing: Arc<Sharing>,
    ended_before: u64,
    began: Instant,
}

impl Sharing {
    pub fn new(limit: usize) -> Arc<Self> {
        let [permits, recording_permits] =
            [PROMPT_PARTS, RECORDING_PARTS].map(|parts| (limit / parts / PERMIT_BYTES).clamp(1, 1 << 28));
        let [small_prompts, large_prompts, recordings] =
            [permits, permits, recording_permits].map(|permits| Semaphore::new(permits).into());
        let (waits_begun, waits_ended, steps, ended) = Default::default();
        Arc::new(Self {
            small_prompts,
            large_prompts,
            permits,
            recordings,
            recording_permits,
            waits_begun,
            waits_ended,
            steps,
            ended,
        })
    }

    /// Waits in order of arrival. A request that is larger than the whole part has it alone.
    pub(crate) async fn share(&self, bytes: usize) -> PromptShare {
        let permits = bytes.div_ceil(PERMIT_BYTES).min(self.permits);
        let part = if permits <= self.permits / SMALL_PARTS { &self.small_prompts } else { &self.large_prompts };
        PromptShare::of(part, permits).await
    }

    /// As [`Self::share`].
    pub(crate) async fn share_for_recording(&self, bytes: usize) -> PromptShare {
        PromptShare::of(&self.recordings, bytes.div_ceil(PERMIT_BYTES).min(self.recording_permits)).await
    }

    pub(crate) fn wait(self: &Arc<Self>) -> Wait {
        let ended_before = self.waits_ended.load(SeqCst);
        self.waits_begun.fetch_add(1, SeqCst);
        Wait { sharing: self.clone(), ended_before, began: Instant::now() }
    }

    pub(crate) fn count_step(&self) {
        self.steps.fetch_add(1, SeqCst);
    }

    /// How many steps have run, of any model.
    pub(crate) fn steps(&self) -> u64 {
        self.steps.load(SeqCst)
    }

    pub(crate) fn note_end(&self) {
        self.ended.notify_waiters();
    }

    /// Waits until some request has ended, or for a while.
    pub(crate) async fn await_end(&self) {
        let _ = tokio::time::timeout(RECHECK, self.ended.notified()).await;
    }
}

impl Wait {
    /// Whether a refusal may be others' doing: another generator waited too, or what was in flight outlasted `patience`.
    pub fn was_contested(self, patience: Duration) -> bool {
        self.sharing.waits_begun.load(SeqCst) > self.ended_before + 1 || self.began.elapsed() >= patience
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.sharing.waits_ended.fetch_add(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_wait_is_contested_only_by_one_that_overlaps_it() {
        let (sharing, patience) = (Sharing::new(0), Duration::MAX);
        assert!(!sharing.wait().was_contested(patience));
        let (first, second) = (sharing.wait(), sharing.wait());
        assert!(first.was_contested(patience) && second.was_contested(patience));
        assert!(!sharing.wait().was_contested(patience) && sharing.wait().was_contested(Duration::ZERO));
    }

    #[test]
    fn a_large_prompt_holds_up_only_large_ones() {
        let sharing = Sharing::new(32 << 20);
        let large = sharing.share(usize::MAX).now_or_never().unwrap();
        assert!(sharing.share(1 << 19).now_or_never().is_none() && sharing.share(1 << 12).now_or_never().is_some());
        drop(large);
        assert!(sharing.share(1 << 19).now_or_never().is_some());
    }
}
