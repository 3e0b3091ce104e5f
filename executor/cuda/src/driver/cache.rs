//! A decoder's keys and values on one GPU, with the page tables through which kernels find them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use millrace_ir::{Error, ErrorKind, ResidentValue, Result};
use millrace_runtime::{DevicePages, Resident, poison};
use parking_lot::Mutex;

use super::context::Context;
use super::frames::Frames;
use super::gpu::Gpu;
use super::lane::Lane;
use super::memory::DeviceMemory;
use super::mirror::Mirror;
use crate::command::Address;
use crate::paging::Paging;

const LARGEST_SLAB: usize = 32 << 20;
/// A slab is no more than one part in so many of the GPU's limit, since one page keeps all of it.
const SLABS_OF_LIMIT: usize = 256;

pub struct Cache {
    context: Arc<Context>,
    page_bytes: usize,
    slab_bytes: usize,
    /// Nobody allocates while holding it, since an eviction may release pages.
    frames: Mutex<Frames<DeviceMemory>>,
    description: Mutex<Mirror>,
    is_open: AtomicBool,
}

/// A run's hold on a cache, which it drops once the GPU has done its work.
pub struct OpenCache(Arc<Cache>);

impl OpenCache {
    pub fn new(gpu: &Gpu, resident: &Resident, page_bytes: usize) -> Result<Self> {
        let cache = resident.on_device(|| gpu.keep_cache(Cache::new(gpu, page_bytes)));
        let cache = cache.filter(|cache| Arc::ptr_eq(&cache.context, &gpu.context));
        let cache = cache.ok_or_else(|| Error::internal("the cache is on another device"))?;
        match cache.is_open.swap(true, SeqCst) {
            true => Err(Error::new(ErrorKind::Unavailable, "another run is using the cache")),
            false => Ok(Self(cache)),
        }
    }

    /// Finds memory for a step's new pages, and sends what has changed in its description, whose address it gives.
    pub fn describe(
        &self,
        gpu: &Gpu,
        lane: &mut Lane,
        paging: &Paging<'_>,
        values: &[ResidentValue],
    ) -> Result<Address> {
        let cache = &self.0;
        let mut frames = cache.frames.lock();
        for page in paging.pages() {
            while frames.get(page).is_none() {
                match frames.assign(page).map(|frame| cache.address(frame)) {
                    Some(address) if poison::IS_ON => lane.fill(address, poison::NAN_BYTE, cache.page_bytes)?,
                    Some(_) => {}
                    None => {
                        drop(frames);
                        let slab = gpu.allocate(cache.slab_bytes)?;
                        frames = cache.frames.lock();
                        frames.add(slab);
                    }
                }
            }
        }
        if paging.pages().any(|page| frames.get(page).is_none()) {
            return Err(Error::internal("a page was released while a step was using it"));
        }
        let words = paging.words(values, |page| frames.get(page).map_or(0, |frame| cache.address(frame)));
        drop(frames);
        let mut description = cache.description.lock();
        lane.write_mirror(gpu, &mut description, &words).map(|()| description.address() + Paging::origin(values))
    }
}

impl Drop for OpenCache {
    fn drop(&mut self) {
        self.0.is_open.store(false, SeqCst);
    }
}

impl Cache {
    fn new(gpu: &Gpu, page_bytes: usize) -> Self {
        let pages = ((gpu.limit() / SLABS_OF_LIMIT).min(LARGEST_SLAB) / page_bytes).max(1);
        let (frames, description, is_open) = (Mutex::new(Frames::new(pages)), Mutex::default(), false.into());
        Self { context: gpu.context.clone(), page_bytes, slab_bytes: pages * page_bytes, frames, description, is_open }
    }

    fn address(&self, (slab, place): (&DeviceMemory, usize)) -> Address {
        slab.address + (place * self.page_bytes) as Address
    }

    pub fn has_idle_slab(&self) -> bool {
        !self.is_open.load(SeqCst) && self.frames.lock().has_empty_slab()
    }

    /// A run in flight may still write to a page that has been released, so its slabs stay.
    pub fn take_idle_slab(&self) -> Option<DeviceMemory> {
        let mut frames = self.frames.lock();
        if self.is_open.load(SeqCst) { None } else { frames.take_empty_slab() }
    }
}

impl DevicePages for Cache {
    /// Freeing would wait for the whole GPU, so a slab that is left empty stays until it is evicted.
    fn release(&self, page: usize) {
        self.frames.lock().release(page);
    }

    fn trim(&self) {
        while self.take_idle_slab().is_some() {}
    }
}
