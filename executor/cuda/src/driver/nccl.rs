//! The calls that are made to NCCL. cudarc never looks for `libnccl.so.2`, so they are bound here.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::CUstream;
use millrace_ir::{DType, Error, ErrorKind, Result};
use millrace_ops::collective::Reduction;

use super::context::start_driver;
use super::libraries::{NCCL, symbol};
use crate::command::Address;

/// The first whose calls need not block, which a watchdog depends on.
const OLDEST_VERSION: c_int = 21400;

pub type Status = c_int;
pub type Comm = *mut c_void;

const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

/// The start of `ncclConfig_t`. NCCL reads `size` bytes, and has defaults for the rest.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
}

impl Config {
    pub fn non_blocking() -> Self {
        let (size, version, undefined) = (size_of::<Self>(), OLDEST_VERSION as c_uint, c_int::MIN);
        Self { size, magic: 0xcafe_beef, version, blocking: 0, cga_cluster_size: undefined }
    }
}

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Nccl {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Nccl {
            fn bind(library: &'static libloading::Library) -> Result<Self, String> {
                Ok(Self {$(
                    // SAFETY: the type is the one in `nccl.h`.
                    $field: unsafe { symbol(library, "libnccl.so", stringify!($symbol)) }?,
                )*})
            }
        }
    };
}

functions! {
    get_version = ncclGetVersion(*mut c_int) -> Status;
    get_error_string = ncclGetErrorString(Status) -> *const c_char;
    get_unique_id = ncclGetUniqueId(*mut UniqueId) -> Status;
    comm_init = ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> Status;
    comm_abort = ncclCommAbort(Comm) -> Status;
    comm_state = ncclCommGetAsyncError(Comm, *mut Status) -> Status;
    group_start = ncclGroupStart() -> Status;
    group_end = ncclGroupEnd() -> Status;
    all_reduce = ncclAllReduce(Address, Address, usize, c_int, c_int, Comm, CUstream) -> Status;
    reduce_scatter = ncclReduceScatter(Address, Address, usize, c_int, c_int, Comm, CUstream) -> Status;
    all_gather = ncclAllGather(Address, Address, usize, c_int, Comm, CUstream) -> Status;
    broadcast = ncclBroadcast(Address, Address, usize, c_int, c_int, Comm, CUstream) -> Status;
    send = ncclSend(Address, usize, c_int, c_int, Comm, CUstream) -> Status;
    recv = ncclRecv(Address, usize, c_int, c_int, Comm, CUstream) -> Status;
}

impl Nccl {
    /// The library is large, so it is opened when a group first needs it.
    pub fn get() -> Result<&'static Self> {
        static OPENED: LazyLock<Result<Nccl, String>> = LazyLock::new(|| {
            let nccl = Nccl::bind(NCCL.open(start_driver()?.0)?)?;
            match nccl.version() >= OLDEST_VERSION {
                true => Ok(nccl),
                false => Err("NCCL is older than 2.14".into()),
            }
        });
        OPENED.as_ref().map_err(unavailable)
    }

    fn version(&self) -> c_int {
        let mut version = 0;
        // SAFETY: the pointer is to an int.
        unsafe { (self.get_version)(&mut version) };
        version
    }

    pub fn name(&self) -> String {
        let version = self.version();
        format!("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100)
    }

    pub fn new_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: the pointer is to an id.
        self.check("ncclGetUniqueId", unsafe { (self.get_unique_id)(&mut id) }).map(|_| id)
    }

    /// Whether the last call has done its work on the host. It fails if anything has since the start.
    ///
    /// # Safety
    /// The communicator must be live, and in use by no other thread.
    pub unsafe fn is_settled(&self, comm: Comm) -> Result<bool> {
        let mut state = 0;
        // SAFETY: the caller vouches for the communicator, and the pointer is to a status.
        self.check("ncclCommGetAsyncError", unsafe { (self.comm_state)(comm, &mut state) })?;
        self.check("NCCL", state)
    }

    /// Whether the call is finished. One that is not goes on in the background.
    pub fn check(&self, call: &str, status: Status) -> Result<bool> {
        if let SUCCESS | IN_PROGRESS = status {
            return Ok(status == SUCCESS);
        }
        // SAFETY: it gives a static string for any status.
        let text = unsafe { CStr::from_ptr((self.get_error_string)(status)) };
        Err(unavailable(format!("{call} gave error {status} ({})", text.to_string_lossy())))
    }
}

pub fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

/// `ncclDataType_t`. Elements that are only moved go as bytes.
pub fn type_code(dtype: DType) -> Option<c_int> {
    use DType::{BF16, F16, F32, F64, I8, I32, I64, U8, U32, U64};
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16].iter().position(|&known| known == dtype).map(|code| code as c_int)
}

/// `ncclRedOp_t`.
pub fn reduction_code(reduction: Reduction) -> c_int {
    match reduction {
        Reduction::Sum | Reduction::Mean => 0,
        Reduction::Prod => 1,
        Reduction::Max => 2,
        Reduction::Min => 3,
    }
}
