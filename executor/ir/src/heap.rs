//! Keeps a thread's heap within a budget.
//!
//! The allocator counts what each thread holds. Work runs [`within`] a [`Budget`], and calls [`reserve`] before it
//! allocates anything large, and now and then while it allocates many small things. That charges the budget for all
//! that the work holds by then, and for what it is about to take. So temporaries add up, whoever made them, and what
//! has been freed is used again without a second charge.

use std::alloc::{GlobalAlloc, Layout, System};
use std::borrow::Cow;
use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;

use serde::de::{Deserialize, Deserializer, SeqAccess, Visitor};

use crate::{Error, Result};

/// What work may hold uncharged, so that small steps never ask. A budget is also charged this far ahead.
pub const FREE_BYTES: usize = 16 << 10;
/// How much of mapped files may be read before their pages are dropped.
pub const MAPPED_BYTES: usize = 2 << 20;

/// Where work gets leave to use the heap. Its owner gives everything back once the work has ended.
pub trait Budget {
    /// Sets `bytes` more aside, without waiting.
    fn take(&self, bytes: usize) -> Result<()>;

    /// Takes the pages of mapped programs out of the process.
    fn drop_mapped_pages(&self) {}
}

/// For work that keeps its own account, inside other work.
pub struct Unlimited;

impl Budget for Unlimited {
    fn take(&self, _: usize) -> Result<()> {
        Ok(())
    }
}

struct Meter {
    /// Allocated less freed. Memory moves between threads, so only differences mean anything.
    held: Cell<isize>,
    /// How far `held` is paid for.
    ceiling: Cell<isize>,
    budget: Cell<Option<NonNull<dyn Budget>>>,
    /// Read from mapped files since their pages were last dropped.
    mapped: Cell<usize>,
    /// Only debug builds keep these two.
    overdraft: Cell<isize>,
    peak: Cell<isize>,
}

thread_local!(static METER: Meter = const {
    Meter {
        held: Cell::new(0),
        ceiling: Cell::new(isize::MAX),
        budget: Cell::new(None),
        mapped: Cell::new(0),
        overdraft: Cell::new(0),
        peak: Cell::new(0),
    }
});

struct Metered;

#[global_allocator]
static ALLOCATOR: Metered = Metered;

/// With the header and the rounding of glibc's allocator.
#[inline(always)]
fn footprint(size: usize) -> isize {
    (if size < 24 { 32 } else { (size + 23) & !15 }) as isize
}

#[inline(always)]
fn count(change: isize) {
    METER.with(|meter| {
        let held = meter.held.get().wrapping_add(change);
        meter.held.set(held);
        if cfg!(debug_assertions) && change > 0 {
            meter.peak.set(meter.peak.get().max(held));
            meter.overdraft.set(meter.overdraft.get().max(held.saturating_sub(meter.ceiling.get())));
        }
    });
}

// SAFETY: every call goes to the system's allocator unchanged, and counting neither allocates nor unwinds.
unsafe impl GlobalAlloc for Metered {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(footprint(layout.size()));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(footprint(layout.size()));
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(footprint(size).wrapping_sub(footprint(layout.size())));
        // SAFETY: as above.
        unsafe { System.realloc(pointer, layout, size) }
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(footprint(layout.size()).wrapping_neg());
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

struct Refused(Error);

/// Runs `work` on this thread, and ends it with the budget's error as soon as the budget refuses. Calls may nest.
pub fn within<T>(budget: &dyn Budget, work: impl FnOnce() -> T) -> Result<T> {
    // SAFETY: only the lifetime changes, and the pointer is taken out of the meter again below.
    let budget: NonNull<dyn Budget> = unsafe { std::mem::transmute(NonNull::from(budget)) };
    let (outer, ceiling) = METER.with(|meter| {
        (meter.budget.replace(Some(budget)), meter.ceiling.replace(meter.held.get() + FREE_BYTES as isize))
    });
    let outcome = catch_unwind(AssertUnwindSafe(work));
    METER.with(|meter| {
        meter.budget.set(outer);
        meter.ceiling.set(ceiling);
    });
    outcome.map_err(|payload| payload.downcast::<Refused>().map_or_else(|panic| resume_unwind(panic), |it| it.0))
}

/// Makes sure that the budget covers what the work holds, and `bytes` more. Outside [`within`] it does nothing.
///
/// A refusal unwinds to [`within`]. So no caller can mistake it for a fault of the program and carry on another way,
/// which would make a plan depend on the memory limit.
#[inline]
pub fn reserve(bytes: usize) {
    if let Err(error) = try_reserve(bytes) {
        resume_unwind(Box::new(Refused(error)));
    }
}

/// [`reserve`] for `count` values of a type.
#[inline]
pub fn reserve_for<T>(count: usize) {
    reserve(count.saturating_mul(size_of::<T>()));
}

/// [`reserve`] for a caller that says what the memory was for, and passes the refusal on.
#[inline]
pub fn try_reserve(bytes: usize) -> Result<()> {
    let wanted =
        METER.with(|meter| meter.held.get().saturating_add_unsigned(bytes).saturating_sub(meter.ceiling.get()));
    if wanted > 0 { take(wanted as usize + FREE_BYTES) } else { Ok(()) }
}

#[cold]
fn take(bytes: usize) -> Result<()> {
    ask(|budget| budget.take(bytes)).unwrap_or(Ok(()))?;
    METER.with(|meter| meter.ceiling.set(meter.ceiling.get().saturating_add_unsigned(bytes)));
    Ok(())
}

fn ask<T>(question: impl FnOnce(&dyn Budget) -> T) -> Option<T> {
    let budget = METER.with(|meter| meter.budget.get())?;
    // SAFETY: the meter holds a budget only while `within` borrows it.
    Some(uncounted(|| question(unsafe { budget.as_ref() })))
}

/// Runs something that allocates or frees on behalf of others, as evicting does.
pub fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let (held, ceiling) = METER.with(|meter| (meter.held.get(), meter.ceiling.replace(isize::MAX)));
    let outcome = work();
    METER.with(|meter| {
        meter.held.set(held);
        meter.ceiling.set(ceiling);
    });
    outcome
}

/// Counts pages outside the heap as held while `work` runs.
pub fn with_pages<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    add_pages(bytes);
    let outcome = work();
    ask(|budget| budget.drop_mapped_pages());
    count(-(bytes as isize));
    outcome
}

/// Counts pages outside the heap, which the work is about to fill, as held from now on.
pub fn add_pages(bytes: usize) {
    reserve(bytes);
    count(bytes as isize);
}

/// Says that so much of a mapped program has been read, and will rarely be read again.
pub fn has_read_mapped(bytes: usize) {
    let read = METER.with(|meter| meter.mapped.get()) + bytes;
    METER.with(|meter| meter.mapped.set(if read < MAPPED_BYTES { read } else { 0 }));
    if read >= MAPPED_BYTES {
        ask(|budget| budget.drop_mapped_pages());
    }
}

/// The parts of a mapped program's bytes, to be read one after another so that their pages do not pile up.
pub fn mapped_parts(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.chunks(MAPPED_BYTES).inspect(|part| has_read_mapped(part.len()))
}

/// What `work` gives, and by how many bytes it grew this thread's heap.
pub fn measure<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let held = || METER.with(|meter| meter.held.get());
    let before = held();
    let outcome = work();
    (outcome, (held() - before).max(0) as usize)
}

/// What `work` gives, and the most by which it grew this thread's heap meanwhile. Only debug builds keep that.
pub fn measure_peak<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let before = METER.with(|meter| meter.held.get());
    METER.with(|meter| meter.peak.set(before));
    (work(), (METER.with(|meter| meter.peak.get()) - before) as usize)
}

/// The most that this thread has held beyond what was paid for, since the last call. Only debug builds keep it.
pub fn take_overdraft() -> usize {
    METER.with(|meter| meter.overdraft.take()) as usize
}

/// `vec![value; len]`, reserved first.
pub fn filled<T: Clone>(value: T, len: usize) -> Vec<T> {
    reserve_for::<T>(len);
    vec![value; len]
}

/// `items.to_vec()`, reserved first.
pub fn copied<T: Clone>(items: &[T]) -> Vec<T> {
    reserve_for::<T>(items.len());
    items.to_vec()
}

/// `items.into_owned()`, reserved first.
pub fn owned<T: Clone>(items: Cow<'_, [T]>) -> Vec<T> {
    match items {
        Cow::Borrowed(items) => copied(items),
        Cow::Owned(items) => items,
    }
}

/// `Vec::with_capacity(capacity)`, reserved first.
pub fn with_capacity<T>(capacity: usize) -> Vec<T> {
    reserve_for::<T>(capacity);
    Vec::with_capacity(capacity)
}

/// `items.resize(len, value)`, reserved first.
pub fn resize<T: Clone>(items: &mut Vec<T>, len: usize, value: T) {
    if len > items.capacity() {
        reserve_for::<T>(len - items.capacity());
        items.reserve_exact(len - items.len());
    }
    items.resize(len, value);
}

/// `items.push(item)`, with the list's growth reserved first and the item's own memory charged.
#[inline]
pub fn push<T>(items: &mut Vec<T>, item: T) {
    reserve_for::<T>(if items.len() == items.capacity() { items.len() } else { 0 });
    items.push(item);
}

/// `collect` into a `Vec`, reserved as it grows.
pub trait Collect: Iterator + Sized {
    fn collect_reserved(self) -> Vec<Self::Item> {
        let (fewest, most) = self.size_hint();
        reserve_for::<Self::Item>(fewest);
        if most == Some(fewest) && !std::mem::needs_drop::<Self::Item>() {
            return self.collect();
        }
        let mut items = Vec::with_capacity(fewest);
        self.for_each(|item| push(&mut items, item));
        items
    }

    fn try_collect_reserved<T, E>(mut self) -> Result<Vec<T>, E>
    where
        Self: Iterator<Item = Result<T, E>>,
    {
        let mut items = with_capacity(self.size_hint().0);
        self.try_for_each(|item| item.map(|item| push(&mut items, item)))?;
        Ok(items)
    }
}

impl<I: Iterator> Collect for I {}

/// Reads a list of a plan, reserved first and with no spare capacity.
pub(crate) fn deserialize_list<'de, T: Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<Vec<T>, D::Error> {
    struct List<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<T>, A::Error> {
            let mut items = with_capacity(list.size_hint().unwrap_or(0));
            while let Some(item) = list.next_element()? {
                push(&mut items, item);
            }
            Ok(items)
        }
    }

    from.deserialize_seq(List(PhantomData))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    const MIB: usize = 1 << 20;

    struct Left(Cell<usize>);

    impl Budget for Left {
        fn take(&self, bytes: usize) -> Result<()> {
            self.0.set(self.0.get().checked_sub(bytes).ok_or_else(|| Error::too_large("no room"))?);
            Ok(())
        }
    }

    fn fits<T>(bytes: usize, work: impl FnOnce() -> T) -> bool {
        within(&Left(Cell::new(bytes)), work).inspect_err(|error| assert_eq!(error.kind, ErrorKind::TooLarge)).is_ok()
    }

    #[test]
    fn what_is_held_adds_up_and_what_is_freed_does_not() {
        assert!(!fits(3 * MIB, || [(); 4].map(|()| filled(0u8, MIB))));
        assert!(fits(2 * MIB, || [(); 4].map(|()| filled(0u8, MIB).len())));
        assert!(!fits(MIB, || (0u64..).map(Box::new).take_while(|_| true).collect_reserved()));
        assert!(!fits(3 * MIB, || with_pages(2 * MIB, || filled(0u8, MIB + 1))));
        assert!(fits(3 * MIB, || (with_pages(2 * MIB, || ()), filled(0u8, 2 * MIB))));
    }

    #[test]
    fn what_inner_work_leaves_is_charged_to_the_outer() {
        let inner = || within(&Unlimited, || filled(0u8, 2 * MIB)).unwrap();
        assert!(fits(MIB, || (drop(inner()), reserve(0))));
        assert!(!fits(MIB, || (inner(), reserve(0))));
    }

    #[test]
    fn freeing_for_others_makes_no_room() {
        let others = vec![0u8; 4 * MIB];
        assert!(!fits(MIB, || (uncounted(|| drop(others)), filled(0u8, 2 * MIB))));
    }

    #[test]
    #[cfg(debug_assertions)]
    fn an_allocation_that_was_not_reserved_shows_as_an_overdraft() {
        assert!(fits(2 * MIB, || filled(0u8, MIB)));
        assert_eq!(take_overdraft(), 0);
        assert!(fits(2 * MIB, || vec![0u8; MIB]));
        assert!(take_overdraft() >= MIB - FREE_BYTES);
    }
}
