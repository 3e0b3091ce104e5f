//! Memory from the driver: on a GPU, under its limit, or pinned on the host.

use std::sync::Arc;

use millrace_ir::Result;

use super::api as sys;
use super::budget::Hold;
use super::context::Context;
use crate::command::Address;

/// Aligned to 256 bytes. Its owner drops it only when no stream has work left that uses it.
pub struct DeviceMemory {
    context: Arc<Context>,
    pub address: Address,
    pub len: usize,
    _hold: Option<Hold>,
}

impl DeviceMemory {
    /// The context must be bound.
    pub fn new(context: &Arc<Context>, bytes: usize, hold: Option<Hold>) -> Result<Self> {
        // The driver refuses a size of zero.
        let (len, mut address) = (bytes.max(1), 0);
        context.reserve(len)?;
        // SAFETY: the pointer is to an address.
        let status = unsafe { sys::cuMemAlloc_v2(&mut address, len) };
        context.check("cuMemAlloc", status).inspect_err(|_| context.refund(len))?;
        Ok(Self { context: context.clone(), address, len, _hold: hold })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if self.context.bind().is_ok() {
            // SAFETY: `new` allocated it.
            unsafe { sys::cuMemFree_v2(self.address) };
        }
        self.context.refund(self.len);
    }
}

/// Host memory that a GPU copies to and from while the host goes on. The same rule holds for dropping it.
pub struct PinnedMemory {
    context: Arc<Context>,
    pub start: *mut u8,
    pub len: usize,
    _hold: Option<Hold>,
}

// SAFETY: it owns the memory, which belongs to no thread.
unsafe impl Send for PinnedMemory {}

impl PinnedMemory {
    /// The context must be bound, and `len` above zero.
    pub fn new(context: &Arc<Context>, len: usize, hold: Option<Hold>) -> Result<Self> {
        let mut start = std::ptr::null_mut();
        // SAFETY: the pointer is to a pointer. With no flags the memory is cached, and so quick for the host to read.
        context.check("cuMemHostAlloc", unsafe { sys::cuMemHostAlloc(&mut start, len, 0) })?;
        Ok(Self { context: context.clone(), start: start.cast(), len, _hold: hold })
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        if self.context.bind().is_ok() {
            // SAFETY: `new` allocated it.
            unsafe { sys::cuMemFreeHost(self.start.cast()) };
        }
    }
}
