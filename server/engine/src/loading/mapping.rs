//! Owns packed weights in memory. The host's part is resident, and a GPU's part only while it is read or written.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::Mmap;
use millrace_ir::heap::MAPPED_BYTES;
use millrace_runtime::{Model, Prepared, Unload};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::memory::Charge;

pub const CHECKSUM_BYTES: usize = 16;
/// Touching one page of a file may map its neighbours, as far as this.
const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy)]
pub struct Size {
    pub len: usize,
    /// The host's part, which comes first.
    pub on_host: usize,
}

/// The GPU's part of a file of weights, where that is mapped.
#[derive(Clone, Copy)]
pub struct DevicePart {
    address: usize,
    size: Size,
}

impl DevicePart {
    /// # Safety
    /// `weights` must start a shared mapping of a file, which lasts as long as this is used.
    pub unsafe fn of(weights: &[u8], size: Size) -> Self {
        Self { address: weights.as_ptr().expose_provenance(), size }
    }

    /// Takes the pages under and around these bytes of the weights out of the process, but none of the host's part.
    pub fn unload(self, bytes: Range<usize>) {
        // SAFETY: sysconf has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = bytes.start.saturating_sub(HUGE_PAGE).max(self.size.on_host).next_multiple_of(page);
        let len = (bytes.end + HUGE_PAGE).min(self.size.len).saturating_sub(start);
        if len > 0 {
            let start = std::ptr::with_exposed_provenance_mut(self.address + start);
            // SAFETY: the range is inside a shared mapping, so what was written stays in the file and is read back.
            unsafe { libc::madvise(start, len, libc::MADV_DONTNEED) };
        }
    }

    /// Of all the weights, and of their key.
    pub fn checksum(self, key: &str, weights: &[u8]) -> [u8; CHECKSUM_BYTES] {
        let mut hasher = Xxh3::new();
        for (start, part) in (0..).step_by(MAPPED_BYTES).zip(weights.chunks(MAPPED_BYTES)) {
            hasher.update(part);
            self.unload(start..start + part.len());
        }
        (hasher.digest128() ^ u128::from(xxh3_64(key.as_bytes()))).to_le_bytes()
    }
}

pub struct Mapping {
    pub map: Mmap,
    pub len: usize,
    /// Within `map`. `None` if that has no file behind it.
    pub device_part: Option<DevicePart>,
    pub _memory: Charge,
}

/// Shared by all the models that have them.
#[derive(Clone, Default)]
pub struct Weights(pub Option<Arc<Mapping>>);

impl AsRef<[u8]> for Weights {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref().map_or(&[], |mapping| &mapping.map[..mapping.len])
    }
}

impl Weights {
    pub fn load(self, prepared: Prepared, lent: &[Bytes]) -> millrace_ir::Result<Model> {
        // The model keeps the mapping for as long as it can call this.
        let part = self.0.as_ref().and_then(|mapping| mapping.device_part);
        let unload = part.map(|part| Box::new(move |bytes| part.unload(bytes)) as Box<Unload<'static>>);
        prepared.load(Bytes::from_owner(self), lent, unload)
    }
}
