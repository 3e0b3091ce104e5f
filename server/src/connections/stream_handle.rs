//! What a long-lived stream and its connection tell each other.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::Connections;
use super::connection::{Activity, Work};

/// In the extensions of a request that is a stream.
#[derive(Clone)]
pub struct StreamHandle {
    all: Arc<Connections>,
    activity: Arc<Activity>,
    is_resting: Arc<AtomicBool>,
}

impl StreamHandle {
    pub(super) fn new(all: &Arc<Connections>, activity: &Arc<Activity>) -> Self {
        Self { all: all.clone(), activity: activity.clone(), is_resting: Arc::default() }
    }

    /// While this is held, the connection is not idle.
    pub fn work(&self) -> Work {
        Work::begin(&self.activity)
    }

    /// While this is held, silence in the request's body is no stall.
    pub fn rest(&self) -> Rest<'_> {
        self.is_resting.store(true, Relaxed);
        Rest(self)
    }

    pub(super) fn is_resting(&self) -> bool {
        self.is_resting.load(Relaxed)
    }

    pub fn is_draining(&self) -> bool {
        self.all.is_past_grace()
    }
}

pub struct Rest<'a>(&'a StreamHandle);

impl Drop for Rest<'_> {
    fn drop(&mut self) {
        self.0.is_resting.store(false, Relaxed);
    }
}
