//! A CUDA stream, and the graphs that are captured from one. Every call needs the stream's context to be bound.

use std::cell::Cell;
use std::sync::Arc;

use millrace_ir::Result;

use super::api::{self as sys, CUresult};
use super::context::Context;
use super::foreign::{Owned, explain};
use crate::command::Address;

pub struct Stream {
    raw: Owned<sys::CUstream_st, CUresult>,
    pub context: Arc<Context>,
    is_capturing: Cell<bool>,
}

pub struct Graph(Owned<sys::CUgraphExec_st, CUresult>);

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        // A blocking stream would take turns with the null stream, which is also an error during a capture.
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the two calls are a pair.
        let raw = unsafe {
            Owned::new(|raw| context.check("cuStreamCreate", sys::cuStreamCreate(raw, flags)), sys::cuStreamDestroy_v2)
        };
        Ok(Self { raw: raw?, context: context.clone(), is_capturing: Cell::new(false) })
    }

    pub fn raw(&self) -> sys::CUstream {
        self.raw.raw()
    }

    /// Waits for all that was enqueued. If that fails nothing is known about the work, so the GPU counts as lost.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        let status = unsafe { sys::cuStreamSynchronize(self.raw()) };
        explain("cuStreamSynchronize", status).map_err(|reason| self.context.lose(reason))
    }

    /// Whether [`Self::wait`] would return at once.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        match unsafe { sys::cuStreamQuery(self.raw()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => explain("cuStreamQuery", status).map(|()| true).map_err(|reason| self.context.lose(reason)),
        }
    }

    /// Copies to the GPU, and waits.
    pub fn write(&self, from: &[u8], to: Address) -> Result<()> {
        // SAFETY: both ranges outlive the wait that follows.
        let copied = if from.is_empty() { Ok(()) } else { unsafe { self.upload(from.as_ptr(), to, from.len()) } };
        self.wait().and(copied)
    }

    /// Copies from the GPU, and waits.
    pub fn read(&self, from: Address, to: &mut [u8]) -> Result<()> {
        // SAFETY: both ranges outlive the wait that follows.
        let copied = if to.is_empty() { Ok(()) } else { unsafe { self.download(from, to.as_mut_ptr(), to.len()) } };
        self.wait().and(copied)
    }

    /// # Safety
    /// Both ranges must be valid, and left alone by the host, until the next [`Self::wait`].
    pub unsafe fn upload(&self, from: *const u8, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        let status = unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, self.raw()) };
        self.context.check("cuMemcpyHtoDAsync", status)
    }

    /// # Safety
    /// As for [`Self::upload`].
    pub unsafe fn download(&self, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        let status = unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, self.raw()) };
        self.context.check("cuMemcpyDtoHAsync", status)
    }

    pub fn fill(&self, to: Address, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: no host memory is involved.
        self.context.check("cuMemsetD8Async", unsafe { sys::cuMemsetD8Async(to, byte, bytes, self.raw()) })
    }

    pub fn is_capturing(&self) -> bool {
        self.is_capturing.get()
    }

    /// Records what `enqueue` puts on this stream, and runs none of it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let check = |call, status| self.context.check(call, status);
        // In this mode other threads may go on allocating.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the capture is ended on the thread that began it, and each object is paired with its destructor.
        unsafe {
            check("cuStreamBeginCapture", sys::cuStreamBeginCapture_v2(self.raw(), mode))?;
            self.is_capturing.set(true);
            let enqueued = enqueue();
            self.is_capturing.set(false);
            let end = |raw: &mut _| check("cuStreamEndCapture", sys::cuStreamEndCapture(self.raw(), raw));
            let graph = Owned::new(end, sys::cuGraphDestroy);
            let graph = enqueued.and(graph)?;
            let make = |raw: &mut _| check("cuGraphInstantiate", sys::cuGraphInstantiateWithFlags(raw, graph.raw(), 0));
            Owned::new(make, sys::cuGraphExecDestroy).map(Graph)
        }
    }

    /// # Safety
    /// The kernels and the memory that the graph names must be as they were when it was captured.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the caller vouches for the graph.
        self.context.check("cuGraphLaunch", unsafe { sys::cuGraphLaunch(graph.0.raw(), self.raw()) })
    }
}
