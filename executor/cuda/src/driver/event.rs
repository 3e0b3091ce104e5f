//! A mark in a stream's work, which the host can wait for without waiting for what follows it.

use millrace_ir::Result;

use super::api::{self as sys, CUresult};
use super::foreign::{Owned, explain};
use super::stream::Stream;

/// Every call is given the same stream, with its context bound.
pub struct Event(Owned<sys::CUevent_st, CUresult>);

impl Event {
    pub fn new(stream: &Stream) -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the two calls are a pair.
        unsafe {
            let create = |raw: &mut _| stream.context.check("cuEventCreate", sys::cuEventCreate(raw, flags));
            Owned::new(create, sys::cuEventDestroy_v2).map(Self)
        }
    }

    /// Moves the mark to the end of what has been enqueued.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both are alive.
        stream.context.check("cuEventRecord", unsafe { sys::cuEventRecord(self.0.raw(), stream.raw()) })
    }

    /// As [`Stream::wait`], for the work before the mark.
    pub fn wait(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event is alive.
        let status = unsafe { sys::cuEventSynchronize(self.0.raw()) };
        explain("cuEventSynchronize", status).map_err(|reason| stream.context.lose(reason))
    }
}
