//! The memory that runs reuse.

use std::cell::{Cell, RefCell};
use std::num::NonZero;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::MmapMut;
use millrace_ir::heap::{self, Budget};
use millrace_ir::{ALIGNMENT, Error, Result, Threshold};

use crate::ledger::{Ledger, Private};
use crate::poison::{self, Written};

const HUGE_PAGE: usize = 2 << 20;

type Pause = Box<dyn FnMut() -> Result<()> + Send>;

/// A lane's memory: arenas kept from one run to the next, and the account of all that one run holds.
pub struct Workspace {
    ledger: Arc<dyn Ledger>,
    pause: Option<Pause>,
    /// Bytes that the run needs: what it asked of the arenas that are lent out, and values on the heap.
    used: usize,
    /// Bytes taken from the ledger. Arenas count for all that they have touched, even when idle.
    taken: usize,
    idle: Vec<Arena>,
    is_frugal: bool,
}

impl Workspace {
    pub fn new(limit_bytes: usize) -> Self {
        Self::with_ledger(Arc::new(Private(limit_bytes)))
    }

    pub fn with_ledger(ledger: Arc<dyn Ledger>) -> Self {
        Self { ledger, pause: None, used: 0, taken: 0, idle: Vec::new(), is_frugal: false }
    }

    /// Runs call this between steps and loop turns. It may block, and its error ends the request that is running.
    pub fn set_pause(&mut self, pause: Option<Pause>) {
        self.pause = pause;
    }

    /// A frugal workspace lends no arena that is larger than was asked, so a run holds only what it says it needs.
    pub fn set_frugal(&mut self, is_frugal: bool) {
        self.is_frugal = is_frugal;
        if is_frugal {
            self.release();
        }
    }

    /// Gives the idle arenas back to the system.
    pub fn release(&mut self) {
        self.release_where(|_| true);
    }

    /// Gives back the idle arenas that were mostly unused since the last call.
    pub fn trim(&mut self) {
        self.release_where(|arena| std::mem::take(&mut arena.recent_peak) <= arena.touched / 2);
    }

    fn release_where(&mut self, unwanted: impl FnMut(&mut Arena) -> bool) {
        let freed = self.idle.extract_if(.., unwanted).map(|arena| arena.touched).sum();
        self.give_back(freed);
    }

    /// Lets others compute, if they have the better claim.
    pub fn pause(&mut self) -> Result<()> {
        self.pause.as_mut().map_or(Ok(()), heap::uncounted)
    }

    /// Bytes that a run may still take.
    pub(crate) fn room(&self) -> usize {
        self.ledger.limit().saturating_sub(self.used)
    }

    /// Forgets what a run that panicked did not return.
    pub(crate) fn begin(&mut self) {
        self.used = 0;
        self.give_back(self.taken - self.idle.iter().map(|arena| arena.touched).sum::<usize>());
    }

    pub(crate) fn charge(&mut self, bytes: usize) -> Result<()> {
        self.take(bytes, bytes)
    }

    pub(crate) fn refund(&mut self, bytes: usize) {
        self.used -= bytes;
        self.give_back(bytes);
    }

    /// Lets the run use `bytes` more, of which `new` have yet to be taken from the ledger.
    fn take(&mut self, bytes: usize, new: usize) -> Result<()> {
        let (needed, limit) = (self.used.saturating_add(bytes), self.ledger.limit());
        if bytes > 0 && needed > limit {
            let message = format!(
                "the request needs at least {needed} bytes of working memory, and --memory-limit leaves {limit}"
            );
            return Err(Error::too_large(message));
        }
        if new > 0 && heap::uncounted(|| self.ledger.take(new, needed)).is_err() {
            self.release();
            heap::uncounted(|| self.ledger.take(new, needed))?;
        }
        self.used += bytes;
        self.taken += new;
        Ok(())
    }

    fn give_back(&mut self, bytes: usize) {
        if bytes > 0 {
            self.taken -= bytes;
            self.ledger.give_back(bytes);
        }
    }

    pub(crate) fn lend(&mut self, bytes: usize) -> Result<Arena> {
        // The smallest that is large enough, or else the largest, which is then replaced.
        let misfit = |&index: &usize| (self.idle[index].capacity < bytes, self.idle[index].capacity.abs_diff(bytes));
        let mut kept = (0..self.idle.len()).rev().min_by_key(misfit).map(|index| self.idle.remove(index));
        let unfit = kept.take_if(|arena| arena.capacity < bytes || (self.is_frugal && arena.touched > bytes));
        self.give_back(unfit.map_or(0, |arena| arena.touched));
        if let Err(error) = self.take(bytes, bytes.saturating_sub(kept.as_ref().map_or(0, |arena| arena.touched))) {
            self.idle.extend(kept);
            return Err(error);
        }
        let mut arena = kept.map_or_else(|| Arena::new(bytes), Ok).inspect_err(|_| self.refund(bytes))?;
        arena.lent = bytes;
        arena.touched = arena.touched.max(bytes);
        arena.recent_peak = arena.recent_peak.max(bytes);
        // SAFETY: nothing has been given any of it yet.
        unsafe { arena.discard(arena.whole()) };
        Ok(arena)
    }

    /// An arena for one value. A large one is reused, since fresh pages cost more than most kernels do.
    pub(crate) fn lend_for_value(&mut self, bytes: usize) -> Result<Arena> {
        const LARGE_BYTES: Threshold = Threshold::new(1 << 20, 96);
        if bytes >= LARGE_BYTES.get() { self.lend(bytes) } else { self.charge(bytes).map(|()| Arena::on_heap(bytes)) }
    }

    pub(crate) fn take_back(&mut self, arena: Arena) {
        if arena.mapping.is_none() {
            return self.refund(arena.lent);
        }
        self.used -= arena.lent;
        self.idle.push(arena);
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        self.idle.clear();
        self.give_back(self.taken);
    }
}

/// The heap that a part of a run uses, on its workspace's account until this is dropped.
pub(crate) struct Temporaries<'a, 'w> {
    workspace: &'a RefCell<&'w mut Workspace>,
    bytes: Cell<usize>,
}

impl<'a, 'w> Temporaries<'a, 'w> {
    pub fn new(workspace: &'a RefCell<&'w mut Workspace>) -> Self {
        Self { workspace, bytes: Cell::new(0) }
    }

    /// Leaves `bytes` on the account, for a result that stays.
    pub fn keep(&self, bytes: usize) -> Result<()> {
        self.take(bytes.saturating_sub(self.bytes.get()))?;
        self.bytes.set(self.bytes.get() - bytes);
        Ok(())
    }
}

impl Budget for Temporaries<'_, '_> {
    fn take(&self, bytes: usize) -> Result<()> {
        self.workspace.borrow_mut().charge(bytes)?;
        self.bytes.set(self.bytes.get() + bytes);
        Ok(())
    }
}

impl Drop for Temporaries<'_, '_> {
    fn drop(&mut self) {
        if self.bytes.get() > 0 {
            self.workspace.borrow_mut().refund(self.bytes.get());
        }
    }
}

/// Mapped memory, whose contents are whatever the last run left, or a little of the heap. A debug build poisons both.
pub(crate) struct Arena {
    mapping: Option<MmapMut>,
    _heap: Vec<u8>,
    start: NonNull<u8>,
    capacity: usize,
    lent: usize,
    /// The most that it was ever lent for.
    touched: usize,
    recent_peak: usize,
    /// Kept only in debug builds.
    written: RefCell<Written>,
}

// SAFETY: `start` points into the memory that the arena owns.
unsafe impl Send for Arena {}

impl Arena {
    fn new(bytes: usize) -> Result<Self> {
        // Headroom costs nothing until it is touched, and spares slowly growing requests a new mapping each.
        let capacity = bytes.saturating_add(bytes / 4).max(64 << 10);
        let alignment = if capacity >= HUGE_PAGE { HUGE_PAGE } else { ALIGNMENT };
        let mut mapping = MmapMut::map_anon(capacity.saturating_add(2 * alignment))
            .map_err(|error| Error::too_large(format!("cannot get {bytes} bytes of working memory: {error}")))?;
        #[cfg(target_os = "linux")]
        if alignment == HUGE_PAGE {
            // Only advice: without it, kernels miss the TLB more often.
            mapping.advise(memmap2::Advice::HugePage).ok();
        }
        let skipped = mapping.as_ptr().align_offset(alignment);
        let start = NonNull::from(&mut mapping[skipped..]).cast();
        Ok(Self { mapping: Some(mapping), start, capacity, ..Self::empty() })
    }

    fn on_heap(bytes: usize) -> Self {
        let mut heap = vec![if poison::IS_ON { poison::BYTE } else { 0 }; bytes + ALIGNMENT];
        let skipped = heap.as_ptr().align_offset(ALIGNMENT);
        let start = NonNull::from(&mut heap[skipped..]).cast();
        Self { _heap: heap, start, capacity: bytes, lent: bytes, ..Self::empty() }
    }

    pub(crate) fn empty() -> Self {
        Self {
            mapping: None,
            _heap: Vec::new(),
            // Even an empty slice must be aligned for its elements.
            start: NonNull::without_provenance(const { NonZero::new(ALIGNMENT).unwrap() }),
            capacity: 0,
            lent: 0,
            touched: 0,
            recent_peak: 0,
            written: RefCell::default(),
        }
    }

    /// All that it was lent for.
    fn whole(&self) -> Extent {
        Extent { offset: 0, len: self.lent }
    }

    /// Says that these bytes hold nothing any more. A debug build poisons them, and refuses to read them.
    ///
    /// # Safety
    /// Nothing else may be using this extent.
    pub(crate) unsafe fn discard(&self, extent: Extent) {
        if poison::IS_ON {
            // SAFETY: the caller rules out other users.
            unsafe { self.write(extent) }.fill(poison::BYTE);
            self.written.borrow_mut().remove(extent);
        }
    }

    /// # Safety
    /// Nothing may write this extent while the slice lives.
    pub(crate) unsafe fn read(&self, extent: Extent) -> &[u8] {
        assert!(extent.end() <= self.lent);
        assert!(!poison::IS_ON || self.written.borrow().covers(extent), "{extent:?} is read before it is written");
        // SAFETY: the extent is inside the memory, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().add(extent.offset), extent.len) }
    }

    /// # Safety
    /// Nothing else may read or write this extent while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "a step holds several disjoint extents of one arena")]
    pub(crate) unsafe fn write(&self, extent: Extent) -> &mut [u8] {
        assert!(extent.end() <= self.lent);
        if poison::IS_ON {
            self.written.borrow_mut().insert(extent);
        }
        // SAFETY: the extent is inside the memory, and the caller rules out other users.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().add(extent.offset), extent.len) }
    }
}

/// Bytes of an arena.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub offset: usize,
    pub len: usize,
}

impl Extent {
    pub fn end(self) -> usize {
        self.offset + self.len
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.offset.max(other.offset) < self.end().min(other.end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frugal_workspace_holds_only_what_is_in_use() {
        for (is_frugal, taken) in [(false, 120 << 10), (true, 61 << 10)] {
            let mut workspace = Workspace::new(1 << 20);
            workspace.set_frugal(is_frugal);
            let first = workspace.lend(60 << 10).unwrap();
            workspace.take_back(first);
            let _lent = [workspace.lend(1 << 10).unwrap(), workspace.lend(60 << 10).unwrap()];
            assert_eq!((workspace.used, workspace.taken), (61 << 10, taken));
        }
    }
}
