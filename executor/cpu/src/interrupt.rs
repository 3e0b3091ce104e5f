//! Lets a long launch pause for other work, and stop when its request is no longer wanted.
//!
//! Kernels call [`stops_after`] as they work. Now and then that asks the runtime, which only the launching thread may
//! do; the pool's workers see its answer. The launch then skips the rest of its work and fails.

use std::cell::{Cell, OnceCell};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use millrace_ir::{Result, Threshold};
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

/// Multiply-adds between two questions: a third of a millisecond of products, and more of slower work.
pub const INTERVAL: Threshold = Threshold::new(1 << 24, 1 << 9);

#[derive(Clone, Copy)]
struct Launch {
    stopped: *const AtomicBool,
    /// Asks the runtime whether to stop. Workers have none.
    ask: Option<*const (dyn Fn() -> bool + 'static)>,
}

thread_local! {
    static CURRENT: Cell<Launch> = const { Cell::new(Launch { stopped: ptr::null(), ask: None }) };
    static WORK: Cell<usize> = const { Cell::new(0) };
}

/// Runs `work` as part of a launch.
pub fn within<R>(stopped: Option<&AtomicBool>, ask: Option<&dyn Fn() -> bool>, work: impl FnOnce() -> R) -> R {
    struct Restore(Launch);

    impl Drop for Restore {
        fn drop(&mut self) {
            CURRENT.set(self.0);
        }
    }

    // SAFETY: only the lifetime changes, and the pointer is forgotten before this returns or unwinds.
    let ask = ask.map(|ask| unsafe { std::mem::transmute::<&dyn Fn() -> bool, *const dyn Fn() -> bool>(ask) });
    let _restore = Restore(CURRENT.replace(Launch { stopped: stopped.map_or(ptr::null(), ptr::from_ref), ask }));
    work()
}

/// Lends `share` the flag of this thread's launch, for [`assist`].
pub fn with_flag<R>(share: impl FnOnce(Option<&AtomicBool>) -> R) -> R {
    // SAFETY: `within` keeps the flag borrowed for as long as it is current.
    share(unsafe { CURRENT.get().stopped.as_ref() })
}

/// Runs `work` on a worker, as part of another thread's launch.
pub fn assist(stopped: Option<&AtomicBool>, work: impl FnOnce()) {
    within(stopped, None, work);
}

#[inline]
pub fn has_stopped() -> bool {
    with_flag(|stopped| stopped.is_some_and(|stopped| stopped.load(Relaxed)))
}

/// Counts multiply-adds, and says whether to skip the rest of the work. It may block while other runs have the lane.
#[inline]
pub fn stops_after(work: usize) -> bool {
    let total = WORK.get().saturating_add(work);
    let is_due = total >= INTERVAL.get();
    WORK.set(if is_due { 0 } else { total });
    if is_due {
        ask();
    }
    has_stopped()
}

/// Asks the runtime now, if this is the launching thread.
#[cold]
pub fn ask() {
    let Some(ask) = CURRENT.get().ask.filter(|_| !has_stopped()) else { return };
    // SAFETY: `within` keeps the closure borrowed for as long as it is current.
    if unsafe { (*ask)() } {
        with_flag(|stopped| stopped.inspect(|stopped| stopped.store(true, Relaxed)).is_some());
    }
}

/// A kernel whose launches can be interrupted.
pub struct Interruptible(pub Box<dyn Kernel>);

impl Kernel for Interruptible {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        self.0.packing()
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (stopped, cause) = (AtomicBool::new(false), OnceCell::new());
        let ask = || operands.blocks.check_wanted().map_err(|error| cause.set(error)).is_err();
        // The runtime has just asked, between the steps.
        WORK.set(0);
        let outcome = within(Some(&stopped), Some(&ask), || self.0.launch(operands, results));
        cause.into_inner().map_or(outcome, Err)
    }
}
