//! The calls that are made to NVIDIA's driver, with cudarc's types.
//!
//! They are bound here because cudarc takes `libcuda.so` before `libcuda.so.1`, and that may be the toolkit's stub.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

pub use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUevent_flags, CUevent_st, CUfunction, CUgraph,
    CUgraphExec, CUgraphExec_st, CUmodule, CUresult, CUstream, CUstream_flags, CUstream_st, CUstreamCaptureMode,
};

use super::libraries::{open, symbol};

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Driver {
            $($name: unsafe extern "C" fn($($type),*) -> CUresult,)*
        }

        fn bind(file: &str, library: &'static libloading::Library) -> Result<Driver, String> {
            Ok(Driver {$(
                // SAFETY: the type is the one in `cuda.h`.
                $name: unsafe { symbol(library, file, stringify!($name)) }?,
            )*})
        }

        $(
            /// # Safety
            /// As `cuda.h` says.
            #[allow(non_snake_case, clippy::too_many_arguments)]
            pub unsafe fn $name($($argument: $type),*) -> CUresult {
                let Ok(driver) = &*DRIVER else { return CUresult::CUDA_ERROR_NOT_INITIALIZED };
                // SAFETY: the caller keeps the same contract.
                unsafe { (driver.$name)($($argument),*) }
            }
        )*

        /// Never called. It compiles only if each type above is the one that cudarc has from `cuda.h`.
        const _: fn() = || {
            $(let _: unsafe fn($($type),*) -> CUresult = cudarc::driver::sys::$name;)*
        };
    };
}

functions! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuGetErrorName(status: CUresult, name: *mut *const c_char);
    cuGetErrorString(status: CUresult, text: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxSetCurrent(context: CUcontext);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemHostAlloc(start: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost(start: *mut c_void);
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemsetD8Async(to: CUdeviceptr, byte: u8, bytes: usize, stream: CUstream);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleUnload(module: CUmodule);
    cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);
    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    cuGraphDestroy(graph: CUgraph);
    cuGraphExecDestroy(executable: CUgraphExec);
}

static DRIVER: LazyLock<Result<Driver, String>> = LazyLock::new(|| match open("libcuda.so.1") {
    Ok(library) => bind("libcuda.so.1", library),
    Err(reason) => match open("libcuda.so") {
        Ok(library) => bind("libcuda.so", library),
        Err(_) => Err(format!("the NVIDIA driver is not installed, or is not on the library path ({reason})")),
    },
});

/// Until this has succeeded, every call fails.
pub fn load() -> Result<(), String> {
    DRIVER.as_ref().map(drop).map_err(Clone::clone)
}
