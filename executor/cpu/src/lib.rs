//! Tuned CPU kernels and their thread pool.
//!
//! Work is split over outputs, or at fixed places in a sum, and vector tails are padded rather than computed another
//! way. So neither the batch nor the number of threads changes a bit of a result.

mod formula;
mod gemm;
mod halves;
mod interrupt;
mod kernels;
mod maths;
mod memory;
mod pool;
mod simd;
mod streams;

use std::sync::Arc;

use millrace_ir::{Op, Result, Target, Value};
use millrace_runtime::{Backend, Kernel};

use crate::interrupt::Interruptible;
pub use crate::memory::Scratch;
use crate::pool::Pool;
pub use crate::simd::Isa;

/// The CPU as the compiler sees it. Every instruction set has the same kernels, so they share plans.
pub struct CpuTarget;

impl Target for CpuTarget {
    fn name(&self) -> &str {
        "cpu"
    }

    fn supports(&self, op: &Op, operands: &[Option<&Value>]) -> bool {
        kernels::choose(&Cpu { isa: Isa::best(), pool: Pool::inline() }, op, operands).is_some()
    }
}

/// An instruction set and a pool of threads.
#[derive(Clone)]
pub struct Cpu {
    isa: Isa,
    pool: Arc<Pool>,
}

impl Cpu {
    /// The thread that runs a model counts as one of `threads`.
    pub fn new(threads: usize) -> Self {
        Self::with_isa(threads, Isa::best())
    }

    pub fn with_isa(threads: usize, isa: Isa) -> Self {
        Self { isa, pool: Arc::new(Pool::new(threads)) }
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// How many of the pool's threads may help those that run models. Several runs at once keep within `threads` by
    /// lowering this.
    pub fn limit_helpers(&self, count: usize) {
        self.pool.limit_helpers(count);
    }

    /// Returns once the helpers beyond the limit have finished their tasks.
    pub fn await_helper_limit(&self) {
        self.pool.await_helper_limit();
    }

    pub fn instruction_set(&self) -> &str {
        self.isa.name()
    }
}

impl Backend for Cpu {
    fn prepare(&self, op: &Op, operands: &[Option<&Value>]) -> Result<Option<Box<dyn Kernel>>> {
        Ok(kernels::choose(self, op, operands).map(|kernel| Box::new(Interruptible(kernel)) as _))
    }
}
