//! Owns the scratch memory that each thread keeps from one step to the next.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use millrace_ir::{DType, Result, heap};
use millrace_ops::Output;

/// Floats in a cache line.
const LINE: usize = millrace_ir::ALIGNMENT / size_of::<f32>();
/// A thread frees scratch memory above this many floats once it is done with it.
const MOST_KEPT: usize = 1 << 20;

/// One thread's buffers that are not in use. Others lock it only to free them.
type Idle = Mutex<Vec<Buffer>>;

static THREADS: Mutex<Vec<Weak<Idle>>> = Mutex::new(Vec::new());
static KEPT_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local!(static IDLE: Arc<Idle> = heap::uncounted(|| {
    let (idle, mut threads) = (Arc::default(), lock(&THREADS));
    threads.retain(|thread| thread.strong_count() > 0);
    threads.push(Arc::downgrade(&idle));
    idle
}));

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Buffer(Vec<f32>);

impl Buffer {
    fn new(len: usize) -> Self {
        let buffer = Self(vec![0.0; len]);
        KEPT_BYTES.fetch_add(buffer.kept_bytes(), Relaxed);
        buffer
    }

    fn kept_bytes(&self) -> usize {
        if self.0.len() <= MOST_KEPT { size_of_val(&self.0[..]) } else { 0 }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        KEPT_BYTES.fetch_sub(self.kept_bytes(), Relaxed);
    }
}

/// The scratch memory of all the process's threads, for whoever accounts for it.
pub struct Scratch;

impl Scratch {
    /// What is idle, or will be kept after its present use.
    pub fn kept_bytes() -> usize {
        KEPT_BYTES.load(Relaxed)
    }

    pub fn has_idle() -> bool {
        lock(&THREADS).iter().filter_map(Weak::upgrade).any(|idle| !lock(&idle).is_empty())
    }

    pub fn free_idle() {
        lock(&THREADS).iter().filter_map(Weak::upgrade).for_each(|idle| lock(&idle).clear());
    }
}

/// Charges the request for scratch memory that grows with its operands: so many floats on each of `threads`.
pub fn admit_scratch(result: &mut Output<'_>, floats: usize, threads: usize) -> Result<()> {
    /// This much is charged only as kept memory, so ordinary steps never ask the ledger.
    const UNCHARGED: usize = 1 << 16;
    if floats <= UNCHARGED {
        return Ok(());
    }
    // A result that is made later would take the scratch memory's reservation.
    result.raw()?;
    result.admit(DType::F32, &[threads, floats])
}

/// Lends this thread's dirty, aligned scratch memory. Calls may nest.
///
/// Debug builds fill it with NaN, so that a result which depends on what it held fails the tests.
pub fn with_scratch<R>(len: usize, work: impl FnOnce(&mut [f32]) -> R) -> R {
    if len == 0 {
        return work(&mut []);
    }
    let mut buffer = match IDLE.with(|idle| lock(idle).pop()) {
        Some(buffer) if buffer.0.len() >= len + LINE => buffer,
        // It is the thread's, unless `admit_scratch` has charged it.
        outgrown => heap::uncounted(|| {
            drop(outgrown);
            Buffer::new(len + LINE)
        }),
    };
    let skipped = buffer.0.as_ptr().align_offset(millrace_ir::ALIGNMENT).min(LINE);
    let lent = &mut buffer.0[skipped..][..len];
    if cfg!(debug_assertions) {
        lent.fill(f32::from_bits(u32::MAX));
    }
    let result = work(lent);
    if buffer.kept_bytes() > 0 {
        IDLE.with(|idle| lock(idle).push(buffer));
    } else {
        heap::uncounted(|| drop(buffer));
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(debug_assertions)]
    fn scratch_memory_keeps_nothing_of_its_last_use() {
        with_scratch(40, |scratch| scratch.fill(7.0));
        assert!(with_scratch(30, |scratch| scratch.iter().all(|value| value.is_nan())));
    }

    #[test]
    fn another_thread_frees_what_is_idle_and_not_what_is_lent() {
        let idle = || IDLE.with(|idle| lock(idle).len());
        with_scratch(MOST_KEPT / 2, |_| {
            with_scratch(40, |_| ());
            assert!(idle() == 1 && Scratch::has_idle());
            std::thread::spawn(Scratch::free_idle).join().unwrap();
            assert!(idle() == 0 && Scratch::kept_bytes() >= 2 * MOST_KEPT);
        });
        assert_eq!(idle(), 1);
    }
}
