//! What all foreign calls share.

use std::ffi::{CStr, c_char};
use std::ptr::null;

use super::api::{self as sys, CUresult};

/// A library's object, which is destroyed when this is dropped.
pub struct Owned<T, Status> {
    raw: *mut T,
    destroy: unsafe fn(*mut T) -> Status,
}

// SAFETY: NVIDIA's handles and descriptors belong to no thread. Only using one from two at once is ruled out.
unsafe impl<T, Status> Send for Owned<T, Status> {}

impl<T, Status> Owned<T, Status> {
    /// # Safety
    /// When `create` succeeds, it must have written an object that `destroy` may be called on once.
    pub unsafe fn new<E>(
        create: impl FnOnce(&mut *mut T) -> Result<(), E>,
        destroy: unsafe fn(*mut T) -> Status,
    ) -> Result<Self, E> {
        let mut raw = std::ptr::null_mut();
        create(&mut raw)?;
        Ok(Self { raw, destroy })
    }

    pub fn raw(&self) -> *mut T {
        self.raw
    }
}

impl<T, Status> Drop for Owned<T, Status> {
    fn drop(&mut self) {
        // SAFETY: `new` was promised this. It fails only on a lost device, and then nothing is left to do.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// A failure in the driver's own words.
pub fn explain(call: &str, status: CUresult) -> Result<(), String> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    if status == CUresult::CUDA_ERROR_STUB_LIBRARY {
        return Err(format!("{call} reached the toolkit's stub, which is on the library path in place of the driver"));
    }
    let ask = |question: unsafe fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = null();
        // SAFETY: the driver writes a pointer to a static string, or null for a code that it does not know.
        unsafe {
            question(status, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let name = ask(sys::cuGetErrorName).unwrap_or_else(|| format!("error {}", status as u32).into());
    Err(format!("{call} gave {name} ({})", ask(sys::cuGetErrorString).unwrap_or("no description".into())))
}

/// The text in a buffer that C has filled.
pub fn text_of(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
