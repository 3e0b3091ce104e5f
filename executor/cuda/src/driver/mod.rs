//! Runs plans on GPUs, through libraries that are loaded when the pool opens.

mod api;
mod blas;
mod budget;
mod cache;
mod communicator;
mod context;
mod dnn;
mod event;
mod exchange;
mod foreign;
mod frames;
mod gpu;
mod graphs;
mod issuer;
mod joint;
mod lane;
mod libraries;
mod memory;
mod mirror;
mod module;
mod nccl;
mod nvrtc;
mod pool;
mod program;
mod queue;
mod staging;
mod stream;
mod watchdog;

pub use self::budget::{Budget, Hold};
pub use self::exchange::try_nccl;
pub use self::gpu::Gpu;
pub use self::nvrtc::CubinCache;
pub use self::pool::{Pool, Task};
pub use self::program::{Kernels, Program};

/// How much products and convolutions of FP32 tensors may round their operands. Sums are always in FP32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    #[default]
    Exact,
    Tf32,
    Fp16,
}
