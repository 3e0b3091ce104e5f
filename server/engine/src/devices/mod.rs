//! Owns the CPU and the GPUs that this server computes on.

mod cubins;
mod runnable;
mod self_check;

use std::fmt::{self, Display};
use std::sync::Arc;

use millrace_cpu::{Cpu, CpuTarget};
use millrace_cuda::CudaTarget;
use millrace_cuda::driver::{Gpu, Pool};
use millrace_ir::Target;

pub use self::cubins::StoredCubins;
pub use self::runnable::{OnGpus, Precision, Runnable};
pub use self::self_check::{Verdict, open_gpus};
use crate::error::Result;

#[derive(Clone)]
pub struct Devices {
    pub cpu: Cpu,
    /// The pool, or why there is none.
    pool: Result<Arc<Pool>, String>,
}

impl Devices {
    /// `pool` is the GPUs, or why there are none.
    pub fn new(threads: usize, pool: Result<Pool, String>) -> Self {
        Self { cpu: Cpu::new(threads), pool: pool.map(Arc::new) }
    }

    pub fn pool(&self) -> Option<&Arc<Pool>> {
        self.pool.as_ref().ok()
    }

    pub fn gpus(&self) -> &[Gpu] {
        self.pool().map_or(&[], |pool| pool.gpus())
    }

    /// What this server's plans are compiled for.
    pub fn target(&self) -> &'static (dyn Target + Sync) {
        if self.pool.is_ok() { &CudaTarget } else { &CpuTarget }
    }

    /// Fails once every GPU has. The CPU does not take over, since it could not carry their load.
    pub fn check_alive(&self) -> Result<()> {
        Ok(self.pool().map_or(Ok(()), |pool| pool.check_alive())?)
    }
}

impl Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpu = format!("the CPU ({}, {} threads)", self.cpu.instruction_set(), self.cpu.threads());
        match &self.pool {
            Ok(pool) => write!(f, "CUDA, beside {cpu}: {pool}"),
            Err(reason) => write!(f, "{cpu}, since {reason}"),
        }
    }
}
