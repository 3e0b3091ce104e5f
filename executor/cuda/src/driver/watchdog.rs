//! The thread that aborts a communicator.
//!
//! NCCL's kernels wait for their peers for ever, and any call to the driver may wait for those kernels: a launch when
//! the stream's queue is full, or a free on another thread. So the thread that enqueues cannot be relied on to abort.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use millrace_ir::{Error, Result};
use millrace_ops::collective::ThreadWatch;
use parking_lot::{Condvar, Mutex};

use super::context::Context;
use super::nccl::{Comm, Nccl, unavailable};

const TICK: Duration = Duration::from_millis(100);
/// No call to NCCL should block. One that has for so long is itself waiting for the kernels that an abort ends.
const LONGEST_CALL: Duration = Duration::from_secs(5);

/// Dropping it aborts the communicator in the background. Destroying that would wait for the peers.
pub struct Watchdog {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    nccl: &'static Nccl,
    /// Null before it is made, and once it is aborted.
    raw: AtomicPtr<c_void>,
    /// Held during each call, since only one thread at a time may use a communicator.
    calling: Mutex<()>,
    state: Mutex<State>,
    has_failed: Condvar,
}

#[derive(Default)]
struct State {
    /// While there is work: when it began, and how long it may take.
    limit: Option<(Instant, Duration)>,
    failure: Option<Error>,
}

/// A time limit, which lasts until this is dropped.
pub struct Limit<'a>(&'a Watchdog);

impl Watchdog {
    /// `make` writes a communicator, or leaves null.
    pub fn new(
        nccl: &'static Nccl,
        context: Arc<Context>,
        lasts: ThreadWatch,
        make: impl FnOnce(&mut Comm) -> Result<()>,
    ) -> Result<Self> {
        let (raw, calling, state, has_failed) = Default::default();
        let shared = Arc::new(Shared { nccl, raw, calling, state, has_failed });
        let (calling, watched) = (shared.calling.lock(), shared.clone());
        let thread =
            std::thread::Builder::new().name("nccl-watchdog".into()).spawn(move || watched.watch(&context, &lasts));
        let thread = thread.map_err(|error| unavailable(format!("cannot start NCCL's watchdog: {error}")))?;
        let mut raw = std::ptr::null_mut();
        let made = make(&mut raw);
        shared.raw.store(raw, Ordering::Release);
        drop(calling);
        let watchdog = Self { shared, thread: Some(thread) };
        made.map(|()| watchdog)
    }

    /// Lends the communicator for calls that do not block, unless it has failed.
    pub fn with<T>(&self, calls: impl FnOnce(Comm) -> Result<T>) -> Result<T> {
        let _calling = self.shared.calling.lock();
        let failure = self.shared.state.lock().failure.clone();
        failure.map_or_else(|| calls(self.shared.raw.load(Ordering::Acquire)), Err)
    }

    pub fn limit(&self, patience: Duration) -> Limit<'_> {
        self.shared.state.lock().limit = Some((Instant::now(), patience));
        Limit(self)
    }

    /// Has the communicator aborted, and gives the first reason.
    pub fn fail(&self, why: Error) -> Error {
        let first = self.shared.state.lock().failure.get_or_insert(why).clone();
        self.shared.has_failed.notify_one();
        first
    }

    /// Waits for an abort to end, which it does only once the communicator's graphs are destroyed.
    pub fn join(&mut self) {
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn watch(&self, context: &Context, lasts: &ThreadWatch) {
        let mut state = self.state.lock();
        while state.failure.is_none() {
            self.has_failed.wait_for(&mut state, TICK);
            if let Err(error) = state.limit.map_or(Ok(()), |limit| self.check(limit).and_then(|()| lasts())) {
                state.failure.get_or_insert(error);
            }
        }
        drop(state);
        let calling = self.calling.try_lock_for(LONGEST_CALL);
        let raw = self.raw.swap(std::ptr::null_mut(), Ordering::AcqRel);
        drop(calling);
        if !raw.is_null() {
            // A GPU that has failed is aborted all the same, for the sake of its sockets and threads.
            let _ = context.bind();
            // SAFETY: it was live, and `with` lends it no more.
            unsafe { (self.nccl.comm_abort)(raw) };
        }
    }

    fn check(&self, (began, patience): (Instant, Duration)) -> Result<()> {
        if began.elapsed() > patience {
            return Err(unavailable(format!("NCCL did not finish in {} s", patience.as_secs())));
        }
        let Some(_calling) = self.calling.try_lock() else { return Ok(()) };
        // SAFETY: a limit is set only once it is made, and only this thread aborts it.
        unsafe { self.nccl.is_settled(self.raw.load(Ordering::Acquire)) }.map(drop)
    }
}

impl Drop for Limit<'_> {
    fn drop(&mut self) {
        self.0.shared.state.lock().limit = None;
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.fail(unavailable("NCCL has been aborted"));
    }
}
