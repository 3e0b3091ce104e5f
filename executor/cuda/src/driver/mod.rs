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
mod recent;
mod staging;
mod stream;
mod trial;
mod watchdog;

pub use self::budget::{Budget, Hold};
pub use self::gpu::Gpu;
pub use self::nvrtc::CubinCache;
pub use self::pool::{Pool, Task};
pub use self::program::{Kernels, Program};
pub use self::trial::try_nccl;

/// What the libraries may do. Any but `Exact` lets them apply their own ReLU and GELU. Sums are always in FP32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    #[default]
    Exact,
    /// Products and convolutions of FP32 tensors round their operands.
    Tf32,
    /// For a plan that the compiler has turned to 16 bits. What that has left in FP32 is not rounded.
    Narrowed,
}
