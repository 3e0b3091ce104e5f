//! What the scheduler keeps for each version, on whichever device it runs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use prometheus_client::metrics::histogram::Histogram;

use crate::models::{Precision, Settings};
use crate::protocol::Counters;

pub struct Line {
    pub(super) model: Arc<str>,
    pub(super) precision: Precision,
    max_batch: usize,
    max_waiting: usize,
    waiting: AtomicUsize,
    /// Set once a loop of one request has held up its batch.
    pub(super) runs_alone: AtomicBool,
    pub(super) queue_duration: Histogram,
    pub(super) batch_size: Histogram,
    pub counters: Counters,
}

impl Line {
    pub fn new(model: &str, settings: &Settings, queue_duration: Histogram, batch_size: Histogram) -> Arc<Self> {
        Arc::new(Self {
            model: model.into(),
            precision: settings.precision,
            max_batch: settings.max_batch_requests as usize,
            max_waiting: settings.max_queue as usize,
            waiting: AtomicUsize::new(0),
            runs_alone: AtomicBool::new(false),
            queue_duration,
            batch_size,
            counters: Counters::new(settings.max_batch_requests as usize),
        })
    }

    /// None if `max_queue` requests are waiting.
    pub fn join(self: &Arc<Self>) -> Option<Place> {
        let joined =
            self.waiting.fetch_update(Relaxed, Relaxed, |count| (count < self.max_waiting).then_some(count + 1));
        joined.ok().map(|_| Place(self.clone()))
    }

    /// For a request that has been accepted already.
    pub fn rejoin(self: &Arc<Self>) -> Place {
        self.waiting.fetch_add(1, Relaxed);
        Place(self.clone())
    }

    pub(super) fn max_batch(&self) -> usize {
        if self.runs_alone.load(Relaxed) { 1 } else { self.max_batch }
    }
}

/// Held while a request waits, whether for its sequence, its model, room or a lane.
pub struct Place(pub(super) Arc<Line>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
    }
}
