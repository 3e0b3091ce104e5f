//! The memory of a plan's resident values, which stay from one run to the next (E14).
//!
//! It is a list of pages, each with its part of every value. A page takes memory only from its first write to its
//! release. On the host its address never changes, and on a device the back end keeps it.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use memmap2::{MmapMut, MmapOptions, UncheckedAdvice};
use millrace_ir::{Device, Error, ErrorKind, Plan, ResidentValue, Result, ensure};
use millrace_ops::Pages;

use crate::poison;

/// A device's pages for one [`Resident`].
pub trait DevicePages: Any + Send + Sync {
    /// As [`Resident::release`].
    fn release(&self, page: usize);

    /// As [`Resident::trim`].
    fn trim(&self) {}
}

/// Whoever owns it decides what each page holds. On the host, the owner also charges [`Plan::page_bytes`] for each that
/// is in use. A device charges for a page itself, in the run that first uses it, which fails if there is no room.
pub struct Resident {
    values: Vec<ResidentValue>,
    /// By value, its first byte in a page.
    starts: Vec<usize>,
    pages: usize,
    state: Mutex<State>,
    /// From the first run, which ties the cache to that run's device.
    on_device: OnceLock<Arc<dyn DevicePages>>,
}

/// A step takes the memory out and holds no lock, since it may pause, or make its own thread release pages.
struct State {
    memory: Option<Memory>,
    /// Pages that were released while a step had the memory.
    released: Vec<usize>,
}

struct Memory {
    mapping: MmapMut,
    /// Bytes from page to page, in whole pages of the system.
    stride: usize,
    /// By page, up to the last that was ever written.
    is_written: Vec<bool>,
}

impl Resident {
    /// Reserves addresses for so many pages, and no memory. The plan's outline will do.
    pub fn new(plan: &Plan, max_pages: usize) -> Result<Self> {
        let page_bytes = plan.page_bytes().ok_or_else(|| Error::invalid("the plan has no resident values"))?;
        ensure!(max_pages > 0, "a cache needs at least one page");
        let on_host = plan.resident_device() == Some(Device::Cpu);
        let memory = on_host.then(|| Memory::reserve(page_bytes, max_pages)).transpose()?;
        let starts = plan.resident.iter().scan(0, |end, it| Some(std::mem::replace(end, *end + it.page_bytes())));
        let (values, state) = (plan.resident.clone(), Mutex::new(State { memory, released: Vec::new() }));
        Ok(Self { values, starts: starts.collect(), pages: max_pages, state, on_device: OnceLock::new() })
    }

    pub(crate) fn missing() -> Error {
        Error::new(ErrorKind::InvalidRequest, "the request has no cache")
    }

    /// For a back end: its pages, which are made on the first call. `None` if another back end has made them.
    pub fn on_device<P: DevicePages>(&self, make: impl FnOnce() -> Arc<P>) -> Option<Arc<P>> {
        (self.on_device.get_or_init(|| make()).clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    pub fn max_pages(&self) -> usize {
        self.pages
    }

    /// Gives a page's memory back to the system, and forgets what it held. A page out of range holds nothing.
    ///
    /// It never waits for a run. If an operator is using the pages, this takes effect when that operator returns.
    pub fn release(&self, page: usize) {
        if self.values[0].device != Device::Cpu {
            return self.on_device.get().into_iter().for_each(|pages| pages.release(page));
        }
        let state = &mut *self.state();
        match &mut state.memory {
            Some(memory) => memory.release(page),
            None => state.released.push(page),
        }
    }

    /// Frees what a device has kept of released pages. That may wait for the device.
    pub fn trim(&self) {
        self.on_device.get().into_iter().for_each(|pages| pages.trim());
    }

    pub(crate) fn suits(&self, plan: &Plan) -> bool {
        self.values == plan.resident
    }

    /// As [`millrace_ops::RunContext::with_resident`].
    pub(crate) fn with_value(
        &self,
        value: usize,
        written: &[usize],
        work: &mut dyn FnMut(Pages<'_>) -> Result<()>,
    ) -> Result<()> {
        ensure!(value < self.values.len(), "the cache was made for another plan");
        written.iter().try_for_each(|&page| self.check(page))?;
        self.lend(|memory| {
            written.iter().for_each(|&page| memory.commit(page));
            let bytes = &mut memory.mapping[self.starts[value]..];
            work(Pages { bytes, stride: memory.stride, len: self.values[value].page_bytes() })
        })
    }

    fn check(&self, page: usize) -> Result<()> {
        ensure!(page < self.pages, "page {page} is out of range, since the cache has {} pages", self.pages);
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lend(&self, work: impl FnOnce(&mut Memory) -> Result<()>) -> Result<()> {
        /// Returns the memory even if the work unwinds.
        struct Loan<'a>(&'a Resident, Option<Memory>);

        impl Drop for Loan<'_> {
            fn drop(&mut self) {
                let Some(mut memory) = self.1.take() else { return };
                let mut state = self.0.state();
                state.released.drain(..).for_each(|page| memory.release(page));
                state.memory = Some(memory);
            }
        }

        let mut loan = Loan(self, self.state().memory.take());
        work(loan.1.as_mut().ok_or_else(|| Error::new(ErrorKind::Unavailable, "another run is using the cache"))?)
    }
}

impl fmt::Debug for Resident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resident").field("pages", &self.pages).finish_non_exhaustive()
    }
}

impl Memory {
    fn reserve(page_bytes: usize, pages: usize) -> Result<Self> {
        let stride = page_bytes.next_multiple_of(system_page_bytes());
        let refuse = |error| Error::too_large(format!("cannot reserve {pages} pages of {stride} bytes: {error}"));
        let mapping = MmapOptions::new().len(stride.saturating_mul(pages)).no_reserve_swap().map_anon();
        let mapping = mapping.map_err(refuse)?;
        // A huge page would commit its neighbours, which nobody has charged. Systems that have none refuse the advice.
        #[cfg(target_os = "linux")]
        mapping.advise(memmap2::Advice::NoHugePage).ok();
        Ok(Self { mapping, stride, is_written: Vec::new() })
    }

    fn commit(&mut self, page: usize) {
        if page >= self.is_written.len() {
            self.is_written.resize(page + 1, false);
        }
        if std::mem::replace(&mut self.is_written[page], true) {
            return;
        }
        // One call costs less than a fault for each of the system's pages, which is what happens if it fails.
        #[cfg(target_os = "linux")]
        self.mapping.advise_range(memmap2::Advice::PopulateWrite, page * self.stride, self.stride).ok();
        if poison::IS_ON {
            self.mapping[page * self.stride..][..self.stride].fill(poison::NAN_BYTE);
        }
    }

    fn release(&mut self, page: usize) {
        if self.is_written.get_mut(page).is_some_and(std::mem::take) {
            let start = page * self.stride;
            // SAFETY: the page is inside the mapping, and `&mut self` rules out any borrow of the bytes that it zeroes.
            unsafe { self.mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, start, self.stride) }.ok();
        }
    }
}

fn system_page_bytes() -> usize {
    // SAFETY: it only reads a setting, which every system has.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
