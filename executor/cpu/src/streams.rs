//! The order in which a product with few rows reads its panels.
//!
//! Such a product waits for memory, which serves one stream of reads at little more than half of its speed. So a task
//! cuts its panels into a few runs, and takes short turns at each.

use std::ops::{Deref, Range};
use std::sync::LazyLock;

use millrace_ops::Inputs;

use crate::Cpu;
use crate::memory::part;
use crate::simd::{prefetch, prefetch_once};

pub const STREAMS: usize = 4;
/// The most last-level cache that one thread could have to itself.
const CACHE_BYTES: usize = 16 << 20;

/// How to ask for weights that one tile reads, and no other.
#[derive(Clone, Copy, Default)]
pub struct Fetch {
    bypasses_cache: bool,
}

impl Fetch {
    /// Weights that cannot stay in cache until the next run would only drive out the plan, the keys and the values.
    ///
    /// AMD's cores read as fast without keeping them. Intel's would also bypass the second level, which is slow.
    pub fn of(cpu: &Cpu, operands: &Inputs<'_>) -> Self {
        static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
            #[cfg(target_arch = "x86_64")]
            return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
            #[cfg(not(target_arch = "x86_64"))]
            false
        });
        Self { bypasses_cache: *IS_AMD && operands.blocks.weights_bytes() > CACHE_BYTES * cpu.threads().max(4) }
    }

    /// Any address will do.
    #[inline(always)]
    pub fn line<T>(self, address: *const T) {
        if self.bypasses_cache { prefetch_once(address) } else { prefetch(address) }
    }
}

/// How many tasks to cut panels into. They are few, since a stream takes a while to gather speed.
pub fn tasks(threads: usize, panels: usize) -> usize {
    (threads * (panels / threads / (8 * STREAMS)).clamp(1, 4)).min(panels)
}

/// The panels that are read together: the next of each stream that has not ended.
#[derive(Default)]
pub struct Round {
    panels: [usize; STREAMS],
    len: usize,
}

impl Deref for Round {
    type Target = [usize];

    #[inline(always)]
    fn deref(&self) -> &[usize] {
        &self.panels[..self.len]
    }
}

/// Visits each panel once, in up to [`STREAMS`] streams.
#[inline(always)]
pub fn rounds(panels: Range<usize>, streams: usize) -> impl Iterator<Item = Round> {
    (0..panels.len().div_ceil(streams)).map(move |index| {
        let mut round = Round::default();
        for panel in (0..streams).filter_map(|stream| part(panels.len(), streams, stream).nth(index)) {
            round.panels[round.len] = panels.start + panel;
            round.len += 1;
        }
        round
    })
}
