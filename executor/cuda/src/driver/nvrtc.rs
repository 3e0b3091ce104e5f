//! Compiles CUDA source to cubins, and keeps them.

use std::ffi::CString;
use std::ptr::null;

use cudarc::nvrtc::sys::{self, nvrtcResult as Status};
use millrace_ir::{Error, Result};

use super::foreign::{Owned, text_of};
use super::libraries::{CUDA_MAJORS, NVRTC};

/// Somewhere that outlives the process. It may lose or damage what it is given.
pub trait CubinCache {
    fn get(&self, key: &str) -> Option<Vec<u8>>;
    fn put(&self, key: &str, bytes: Vec<u8>);
}

/// Proof that the library is open.
pub struct Nvrtc {
    pub version: (i32, i32),
}

impl Nvrtc {
    pub fn open(driver_major: i32) -> Result<Self, String> {
        NVRTC.open(driver_major)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: each pointer is to an int.
        check("nvrtcVersion", unsafe { sys::nvrtcVersion(&mut major, &mut minor) }).map_err(|error| error.message)?;
        check_version(major, driver_major)?;
        Ok(Self { version: (major, minor) })
    }

    /// Compiles unless the cache has a sound copy.
    pub fn cubin(&self, source: &str, architecture: i32, cache: &dyn CubinCache) -> Result<Vec<u8>> {
        let recipe = format!("{:?} {:?} {source}", self.version, options(architecture));
        let key = blake3::hash(recipe.as_bytes());
        cached(cache, key, || self.compile(source, architecture))
    }

    fn compile(&self, source: &str, architecture: i32) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).map_err(|_| Error::internal("CUDA source holds a zero byte"));
        let source = text(source)?;
        let options = options(architecture).iter().map(|option| text(option)).collect::<Result<Vec<_>>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the strings outlive the calls, and each buffer has the size that NVRTC has just asked for.
        unsafe {
            let create = |raw: &mut _| {
                let status = sys::nvrtcCreateProgram(raw, source.as_ptr(), c"plan.cu".as_ptr(), 0, null(), null());
                check("nvrtcCreateProgram", status)
            };
            let program = Owned::new(create, |mut raw| sys::nvrtcDestroyProgram(&mut raw))?;
            let compiled = sys::nvrtcCompileProgram(program.raw(), options.len() as i32, options.as_ptr());
            let mut len = 0;
            if let Err(error) = check("nvrtcCompileProgram", compiled) {
                check("nvrtcGetProgramLogSize", sys::nvrtcGetProgramLogSize(program.raw(), &mut len))?;
                let mut log = vec![0u8; len + 1];
                check("nvrtcGetProgramLog", sys::nvrtcGetProgramLog(program.raw(), log.as_mut_ptr().cast()))?;
                return Err(Error::internal(format!("{error}: {}", text_of(&log[..len.min(2000)]).trim())));
            }
            check("nvrtcGetCUBINSize", sys::nvrtcGetCUBINSize(program.raw(), &mut len))?;
            let mut cubin = vec![0u8; len];
            check("nvrtcGetCUBIN", sys::nvrtcGetCUBIN(program.raw(), cubin.as_mut_ptr().cast()))?;
            Ok(cubin)
        }
    }
}

/// The loader's path comes before any wheel, and may have an old toolkit on it.
fn check_version(major: i32, driver_major: i32) -> Result<(), String> {
    let [.., oldest] = CUDA_MAJORS;
    if major < oldest {
        return Err(format!("the NVRTC on the library path is for CUDA {major}, and CUDA {oldest} or later is needed"));
    }
    if major > driver_major {
        return Err(format!("NVRTC is for CUDA {major}, but the NVIDIA driver runs only CUDA {driver_major}"));
    }
    Ok(())
}

/// A real architecture gives machine code, so loading compiles nothing.
fn options(architecture: i32) -> [String; 2] {
    [format!("--gpu-architecture=sm_{architecture}"), "--std=c++17".into()]
}

fn check(call: &str, status: Status) -> Result<()> {
    match status {
        Status::NVRTC_SUCCESS => Ok(()),
        _ => Err(Error::internal(format!("{call} gave status {}", status as u32))),
    }
}

/// The driver trusts a cubin's own sizes, so one is kept behind a checksum that also covers its key.
fn cached(cache: &dyn CubinCache, key: blake3::Hash, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let checksum = |cubin: &[u8]| blake3::keyed_hash(key.as_bytes(), cubin);
    if let Some(kept) = cache.get(&key.to_hex()) {
        match kept.split_first_chunk() {
            Some((sum, cubin)) if checksum(cubin) == *sum => return Ok(cubin.to_vec()),
            _ => tracing::warn!("compiling kernels again in place of a damaged cubin"),
        }
    }
    let cubin = compile()?;
    cache.put(&key.to_hex(), [checksum(&cubin).as_bytes(), &cubin[..]].concat());
    Ok(cubin)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// Answers every key with the last thing that it was given.
    impl CubinCache for RefCell<Option<Vec<u8>>> {
        fn get(&self, _: &str) -> Option<Vec<u8>> {
            self.borrow().clone()
        }

        fn put(&self, _: &str, bytes: Vec<u8>) {
            self.replace(Some(bytes));
        }
    }

    #[test]
    fn nvrtc_must_be_recent_and_no_newer_than_the_driver() {
        assert_eq!([check_version(12, 12), check_version(12, 13), check_version(13, 13)], [Ok(()), Ok(()), Ok(())]);
        assert!(check_version(11, 13).unwrap_err().contains("for CUDA 11, and CUDA 12 or later is needed"));
        assert!(check_version(13, 12).unwrap_err().contains("runs only CUDA 12"));
    }

    #[test]
    fn only_a_sound_cubin_under_its_own_key_is_reused() {
        let cache = RefCell::new(None::<Vec<u8>>);
        let ask = |key: &[u8], fresh: u8| cached(&cache, blake3::hash(key), || Ok(vec![fresh; 8])).unwrap()[0];
        assert_eq!([ask(b"a", 1), ask(b"a", 2), ask(b"b", 3)], [1, 1, 3]);
        *cache.borrow_mut().as_mut().unwrap().last_mut().unwrap() ^= 1;
        assert_eq!([ask(b"b", 4), ask(b"b", 5)], [4, 4]);
        cache.borrow_mut().as_mut().unwrap().truncate(5);
        assert_eq!(ask(b"b", 6), 6);
    }
}
