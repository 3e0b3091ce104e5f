//! One GPU as the driver sees it: its context, its memory limit, and whether it still works.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use millrace_ir::{Error, ErrorKind, Result};

use super::api::{self as sys, CUdevice_attribute, CUresult};
use super::foreign::{explain, text_of};
use super::libraries::CUDA_MAJORS;

/// Starts the driver. Gives the newest major version of CUDA that it runs, and how many GPUs it shows.
pub fn start_driver() -> Result<(i32, i32), String> {
    sys::load()?;
    let (mut version, mut count) = (0, 0);
    let failed = |reason| format!("the NVIDIA driver did not start: {reason}");
    // SAFETY: the symbols were just found, and each pointer is to an int.
    unsafe {
        explain("cuInit", sys::cuInit(0)).map_err(failed)?;
        explain("cuDriverGetVersion", sys::cuDriverGetVersion(&mut version)).map_err(failed)?;
        explain("cuDeviceGetCount", sys::cuDeviceGetCount(&mut count)).map_err(failed)?;
    }
    let (major, [.., oldest]) = (version / 1000, CUDA_MAJORS);
    if major < oldest {
        return Err(format!("the NVIDIA driver is for CUDA {major}, and CUDA {oldest} or later is needed"));
    }
    if count == 0 {
        return Err("the NVIDIA driver shows no GPU; check CUDA_VISIBLE_DEVICES".into());
    }
    Ok((major, count))
}

pub struct Context {
    /// Such as `cuda:0`.
    pub label: String,
    pub name: String,
    /// 90 for `sm_90`.
    pub architecture: i32,
    pub limit: usize,
    /// While the GPU is tried, before it has any other work.
    pub is_limit_waived: AtomicBool,
    used: AtomicUsize,
    lost: OnceLock<String>,
    device: sys::CUdevice,
    raw: sys::CUcontext,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// The driver must have started. The limit defaults to 90% of the GPU's memory.
    pub fn open(ordinal: i32, limit: Option<usize>) -> Result<Self, String> {
        let (mut device, mut total, mut name, mut raw) = (0, 0, [0u8; 256], std::ptr::null_mut());
        let mut capability = [0; 2];
        let attributes = [
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        ];
        // SAFETY: each pointer is to a value of the type that the call writes, and `name` is as long as is said.
        unsafe {
            explain("cuDeviceGet", sys::cuDeviceGet(&mut device, ordinal))?;
            explain("cuDeviceGetName", sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            explain("cuDeviceTotalMem", sys::cuDeviceTotalMem_v2(&mut total, device))?;
            for (value, attribute) in capability.iter_mut().zip(attributes) {
                explain("cuDeviceGetAttribute", sys::cuDeviceGetAttribute(value, attribute, device))?;
            }
            explain("cuDevicePrimaryCtxRetain", sys::cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        Ok(Self {
            label: format!("cuda:{ordinal}"),
            name: text_of(&name),
            architecture: 10 * capability[0] + capability[1],
            limit: limit.map_or(total / 10 * 9, |limit| limit.min(total)),
            is_limit_waived: AtomicBool::new(false),
            used: AtomicUsize::new(0),
            lost: OnceLock::new(),
            device,
            raw,
        })
    }

    /// Directs this thread's calls to this GPU.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        self.check("cuCtxSetCurrent", unsafe { sys::cuCtxSetCurrent(self.raw) })
    }

    /// Turns a status into a request's error, and notices one that ends the context.
    pub fn check(&self, call: &str, status: CUresult) -> Result<()> {
        explain(call, status).map_err(|reason| match status {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => self.out_of_memory(&reason),
            _ if FATAL.contains(&status) => self.lose(reason),
            _ => Error::internal(format!("{}: {reason}", self.label)),
        })
    }

    pub fn out_of_memory(&self, reason: &str) -> Error {
        Error::too_large(format!("GPU {} is out of memory: {reason}", self.label))
    }

    /// Takes the GPU out of the pool for good: CUDA cannot recover a context within a process.
    pub fn lose(&self, reason: String) -> Error {
        let reason = self.lost.get_or_init(|| {
            tracing::error!("GPU {} has failed, and leaves the pool until the server restarts: {reason}", self.label);
            reason
        });
        Error::new(ErrorKind::Unavailable, format!("GPU {} has failed: {reason}", self.label))
    }

    /// Why the GPU no longer works.
    pub fn failure(&self) -> Option<&str> {
        self.lost.get().map(String::as_str)
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub fn could_hold(&self, bytes: usize) -> bool {
        bytes <= self.limit || self.is_limit_waived.load(Ordering::Relaxed)
    }

    /// Admits bytes against the limit, before they are allocated (M10).
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        let fit = |used: usize| used.checked_add(bytes).filter(|&total| self.could_hold(total));
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fit).map(drop).map_err(|used| {
            self.out_of_memory(&format!(
                "{bytes} bytes are needed, and --gpu-memory-limit leaves {}",
                self.limit.saturating_sub(used)
            ))
        })
    }

    pub fn refund(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Ordering::Relaxed);
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: `open` retained it, and all that was made in it holds `self` alive.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// The errors after which, by NVIDIA's documentation, every call in the context fails.
const FATAL: [CUresult; 17] = [
    CUresult::CUDA_ERROR_DEINITIALIZED,
    CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE,
    CUresult::CUDA_ERROR_ECC_UNCORRECTABLE,
    CUresult::CUDA_ERROR_NVLINK_UNCORRECTABLE,
    CUresult::CUDA_ERROR_CONTAINED,
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
    CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED,
    CUresult::CUDA_ERROR_ASSERT,
    CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR,
    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
    CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE,
    CUresult::CUDA_ERROR_INVALID_PC,
    CUresult::CUDA_ERROR_LAUNCH_FAILED,
    CUresult::CUDA_ERROR_EXTERNAL_DEVICE,
    CUresult::CUDA_ERROR_UNKNOWN,
];
