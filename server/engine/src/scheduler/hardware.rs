//! What the scheduler asks of a kind of device.

use millrace_cpu::Cpu;
use millrace_cuda::driver::Pool;

pub trait Hardware: Send + Sync {
    /// How many runs may compute at one time.
    fn lanes(&self) -> usize;

    /// Past so many bytes of inputs a larger batch is no faster, and only needs a larger arena.
    fn max_batch_bytes(&self) -> usize {
        8 << 20
    }

    /// Told under the scheduler's lock, whenever the number may have changed.
    fn lanes_in_use(&self, _count: usize) {}

    /// Called by a run that has been given a lane, before it computes.
    fn enter_lane(&self) {}
}

/// A lane is one thread, and the threads of the free lanes help those in use.
impl Hardware for Cpu {
    fn lanes(&self) -> usize {
        self.threads()
    }

    fn lanes_in_use(&self, count: usize) {
        self.limit_helpers(self.threads() - count.max(1));
    }

    fn enter_lane(&self) {
        self.await_helper_limit();
    }
}

/// One GPU, where a lane is the use of a stream.
pub struct Streams;

impl Hardware for Streams {
    fn lanes(&self) -> usize {
        Pool::STREAMS_A_GPU
    }

    /// Some two hundred images, since a few do not fill a GPU.
    fn max_batch_bytes(&self) -> usize {
        128 << 20
    }
}
