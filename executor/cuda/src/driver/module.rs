//! A cubin that is loaded on one GPU.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use millrace_ir::{Error, Result};

use super::api as sys;
use super::context::Context;
use super::stream::Stream;
use crate::command::{Address, Launch};
use crate::lowered::MAX_BLOCKS;

/// CUDA's limit on a grid's second axis, along which the calls lie.
const MAX_CALLS: usize = 65535;

pub struct Module {
    context: Arc<Context>,
    raw: sys::CUmodule,
    functions: HashMap<Arc<str>, sys::CUfunction>,
}

// SAFETY: modules and functions belong to a context, not a thread, and nothing changes them after loading.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    /// # Safety
    /// `cubin` must be what NVRTC made.
    pub unsafe fn load(context: &Arc<Context>, cubin: &[u8], kernels: &[Arc<str>]) -> Result<Self> {
        context.bind()?;
        let mut raw = null_mut();
        // SAFETY: the caller vouches for the image, which the driver copies.
        context.check("cuModuleLoadData", unsafe { sys::cuModuleLoadData(&mut raw, cubin.as_ptr().cast()) })?;
        let mut module = Self { context: context.clone(), raw, functions: HashMap::new() };
        // Asking for a function also loads it, which must not be left until a capture.
        for kernel in kernels {
            let name = CString::new(kernel.as_bytes()).map_err(|_| Error::internal("a kernel has a bad name"))?;
            let mut function = null_mut();
            // SAFETY: the module is loaded, and the name outlives the call.
            let status = unsafe { sys::cuModuleGetFunction(&mut function, raw, name.as_ptr()) };
            context.check("cuModuleGetFunction", status)?;
            module.functions.insert(kernel.clone(), function);
        }
        Ok(module)
    }

    /// # Safety
    /// The arguments must be those that the kernel declares, and the memory that they name must outlast its run.
    pub unsafe fn launch(&self, stream: &Stream, launch: &Launch, table: Address) -> Result<()> {
        let Launch { kernel, threads, blocks, calls, words, entry } = launch;
        let function =
            self.functions.get(kernel).ok_or_else(|| Error::internal(format!("{kernel} is not compiled")))?;
        let down = MAX_CALLS.min(*calls) as u32;
        let across = (MAX_BLOCKS as u32 / down).min(*blocks);
        let (table, entry, width) = (entry.map_or(0, |_| table), entry.unwrap_or(0), (words.len() / calls) as u32);
        let places: [*const c_void; 4] =
            [words.as_ptr().cast(), from_ref(&table).cast(), from_ref(&entry).cast(), from_ref(&width).cast()];
        let (stream, mut places) = (stream.raw(), places.map(<*const _>::cast_mut));
        // SAFETY: the driver copies the arguments before it returns, and the caller vouches for them.
        let status = unsafe {
            sys::cuLaunchKernel(*function, across, down, 1, *threads, 1, 1, 0, stream, places.as_mut_ptr(), null_mut())
        };
        self.context.check("cuLaunchKernel", status)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if self.context.bind().is_ok() {
            // SAFETY: a run borrows its module, and waits for its stream before it ends.
            unsafe { sys::cuModuleUnload(self.raw) };
        }
    }
}
