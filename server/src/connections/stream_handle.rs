//! What a request and its connection tell each other.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use millrace_engine::error::{Code, Result};

use super::Connections;

/// In the extensions of every request, for the routes whose request or reply is a stream.
#[derive(Clone)]
pub struct StreamHandle(Arc<Shared>);

struct Shared {
    all: Arc<Connections>,
    is_resting: AtomicBool,
}

impl StreamHandle {
    pub(super) fn new(all: &Arc<Connections>) -> Self {
        Self(Arc::new(Shared { all: all.clone(), is_resting: AtomicBool::new(false) }))
    }

    pub(super) fn all(&self) -> &Connections {
        &self.0.all
    }

    /// While this is held, silence in the request's body is no stall.
    pub fn rest(&self) -> Rest<'_> {
        self.0.is_resting.store(true, Relaxed);
        Rest(self)
    }

    pub(super) fn is_resting(&self) -> bool {
        self.0.is_resting.load(Relaxed)
    }

    /// Whether the server is stopping, so that a stream should take on nothing new.
    pub fn is_draining(&self) -> bool {
        self.all().is_past_grace()
    }

    /// Fails once a stop has waited as long as it will for a transfer.
    pub fn check_not_overdue(&self) -> Result<()> {
        if self.all().is_overdue() {
            return Err(
                Code::Unavailable.error("the server is stopping, and waited --request-timeout for this transfer")
            );
        }
        Ok(())
    }
}

pub struct Rest<'a>(&'a StreamHandle);

impl Drop for Rest<'_> {
    fn drop(&mut self) {
        self.0.0.is_resting.store(false, Relaxed);
    }
}
