//! Sizes at which the compiler or a kernel changes its method.

use std::sync::atomic::{AtomicU64, Ordering};

static SHRUNK: AtomicU64 = AtomicU64::new(0);

/// A size that tests can shrink, so that small programs fall on both sides of it. In a release build it is a constant.
#[derive(Clone, Copy, Debug)]
pub struct Threshold {
    usual: usize,
    shrunk: usize,
}

impl Threshold {
    pub const fn new(usual: usize, shrunk: usize) -> Self {
        Self { usual, shrunk }
    }

    #[inline(always)]
    pub fn get(self) -> usize {
        let bit = (self.usual % 61 + self.shrunk) % 64;
        if cfg!(debug_assertions) && SHRUNK.load(Ordering::Relaxed) >> bit & 1 == 1 { self.shrunk } else { self.usual }
    }

    /// Shrinks some thresholds for the whole process: none for 0, and all for `u64::MAX`. Models that were loaded
    /// before must not run afterwards.
    pub fn shrink(selection: u64) {
        SHRUNK.store(selection, Ordering::Relaxed);
    }
}
