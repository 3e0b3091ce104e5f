//! A version's queue: how many may wait, how they batch, and their statistics, on whichever device it runs.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use prometheus_client::metrics::histogram::Histogram;

use super::statistics::Counters;
use crate::devices::Precision;

pub struct QueueSettings {
    pub precision: Precision,
    pub max_batch: usize,
    pub max_waiting: usize,
}

pub struct VersionQueue {
    pub(super) model: Arc<str>,
    pub(super) precision: Precision,
    max_batch: usize,
    max_waiting: usize,
    waiting: AtomicUsize,
    /// Below `max_batch` from when loops have held up a batch until runs are quick again.
    batch_limit: AtomicUsize,
    pub(super) queue_duration: Histogram,
    pub(super) batch_size: Histogram,
    pub counters: Counters,
}

impl VersionQueue {
    pub fn new(model: &str, settings: QueueSettings, queue_duration: Histogram, batch_size: Histogram) -> Arc<Self> {
        Arc::new(Self {
            model: model.into(),
            precision: settings.precision,
            max_batch: settings.max_batch,
            max_waiting: settings.max_waiting,
            waiting: AtomicUsize::new(0),
            batch_limit: AtomicUsize::new(settings.max_batch),
            queue_duration,
            batch_size,
            counters: Counters::new(settings.max_batch),
        })
    }

    /// None if `max_queue` requests are waiting.
    pub fn join(self: &Arc<Self>) -> Option<QueueSlot> {
        let joined =
            self.waiting.fetch_update(Relaxed, Relaxed, |count| (count < self.max_waiting).then_some(count + 1));
        joined.ok().map(|_| QueueSlot { queue: self.clone(), is_counted: true })
    }

    /// For a request that has been accepted already.
    pub fn rejoin(self: &Arc<Self>) -> QueueSlot {
        self.waiting.fetch_add(1, Relaxed);
        QueueSlot { queue: self.clone(), is_counted: true }
    }

    /// For one of the runs of a request that has its own place.
    pub fn uncounted(self: &Arc<Self>) -> QueueSlot {
        QueueSlot { queue: self.clone(), is_counted: false }
    }

    pub(super) fn max_batch(&self) -> usize {
        self.batch_limit.load(Relaxed)
    }

    pub(super) fn is_batch_limited(&self) -> bool {
        self.max_batch() < self.max_batch
    }

    /// Limits batches to what should take `wanted`, given what a run of `requests` took.
    pub(super) fn fit_batches_to(&self, wanted: Duration, requests: usize, took: Duration) {
        let fitting = (wanted.div_duration_f64(took) * requests as f64) as usize;
        self.batch_limit.store(fitting.min(self.max_batch).max(1), Relaxed);
    }
}

/// Held while a request waits, whether for its sequence, its model, room or a lane.
pub struct QueueSlot {
    pub(super) queue: Arc<VersionQueue>,
    pub is_counted: bool,
}

impl Drop for QueueSlot {
    fn drop(&mut self) {
        self.queue.waiting.fetch_sub(self.is_counted.into(), Relaxed);
    }
}
