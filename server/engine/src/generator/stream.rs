//! The channel from a driver to one request's client. A client that reads slowly holds up only its own sequences.

use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use millrace_generation::Output;
use tokio::sync::{Notify, mpsc};

use crate::error::{Code, Error, Result};
use crate::inference::Dispatcher;
use crate::sharing::Sharing;

/// With this many events unread, a request's sequences are held until half have been read.
const MAX_UNREAD: usize = 256;

/// What came of one row of a sequence's logits.
pub struct Event {
    /// The sequence's number in its request.
    pub sequence: usize,
    pub output: Output,
    /// How many tokens it has generated so far.
    pub generated: usize,
    /// How many of its prompt's tokens were found in the cache.
    pub cached: usize,
}

#[derive(Default)]
struct Shared {
    unread: AtomicUsize,
    /// Wakes the driver.
    driver: OnceLock<Arc<Notify>>,
}

impl Shared {
    fn wake_driver(&self) {
        self.driver.get().inspect(|driver| driver.notify_one());
    }
}

pub(super) struct Outlet {
    events: mpsc::UnboundedSender<Result<Event>>,
    shared: Arc<Shared>,
    is_full: bool,
}

pub struct Stream {
    events: mpsc::UnboundedReceiver<Result<Event>>,
    shared: Arc<Shared>,
    unfinished: usize,
    /// Bounds the wait for each event.
    patience: Duration,
    generators: Arc<Sharing>,
}

pub(super) fn channel(sequences: usize, dispatcher: &Dispatcher) -> (Outlet, Stream) {
    let ((sender, events), shared) = (mpsc::unbounded_channel(), Arc::<Shared>::default());
    let outlet = Outlet { events: sender, shared: shared.clone(), is_full: false };
    let (patience, generators) = (dispatcher.request_timeout, dispatcher.generators.clone());
    (outlet, Stream { events, shared, unfinished: sequences, patience, generators })
}

impl Outlet {
    /// Has the driver told when the client catches up or leaves.
    pub fn connect(&self, driver: &Arc<Notify>) {
        self.shared.driver.get_or_init(|| driver.clone());
    }

    pub fn send(&self, event: Result<Event>) {
        self.shared.unread.fetch_add(1, SeqCst);
        // If the client has left, the driver finds that before its next step.
        let _ = self.events.send(event);
    }

    pub fn is_closed(&self) -> bool {
        self.events.is_closed()
    }

    pub fn is_full(&mut self) -> bool {
        self.is_full = self.shared.unread.load(SeqCst) > if self.is_full { MAX_UNREAD / 2 } else { MAX_UNREAD };
        self.is_full
    }
}

impl Stream {
    /// `None` once every sequence has finished, or after an error.
    pub async fn next(&mut self) -> Option<Result<Event>> {
        if self.unfinished == 0 {
            return None;
        }
        // A reply that is paused while older ones run has not stalled. The request's own deadline bounds its first event.
        let received = loop {
            let steps = self.generators.steps();
            let received = tokio::time::timeout(self.patience, self.events.recv()).await;
            if received.is_ok() || self.generators.steps() == steps {
                break received;
            }
        };
        let event = match received {
            Ok(event) => event.unwrap_or_else(|| Err(Error::panicked("generating"))),
            Err(_) => {
                let patience = humantime::format_duration(self.patience);
                Err(Code::DeadlineExceeded
                    .error(format!("no token within {patience}; allow more with --request-timeout")))
            }
        };
        Some(self.note(event))
    }

    /// An event that is there already.
    pub fn ready(&mut self) -> Option<Result<Event>> {
        let event = (self.unfinished > 0).then(|| self.events.try_recv().ok())??;
        Some(self.note(event))
    }

    fn note(&mut self, event: Result<Event>) -> Result<Event> {
        match &event {
            Ok(event) => self.unfinished -= usize::from(event.output.finish_reason().is_some()),
            Err(_) => self.unfinished = 0,
        }
        if self.shared.unread.fetch_sub(1, SeqCst) == MAX_UNREAD / 2 + 1 {
            self.shared.wake_driver();
        }
        event
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.events.close();
        self.shared.wake_driver();
    }
}
