//! Memory that tasks share or reuse.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use millrace_ir::{DType, Result, heap};
use millrace_ops::Output;

/// A result that several tasks write at once, each in places of its own that need not be contiguous.
#[derive(Clone, Copy)]
pub struct SharedOut<'a, T = f32> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: every access is through `range`, whose callers keep to disjoint elements.
unsafe impl<T: Send> Sync for SharedOut<'_, T> {}

impl<'a, T> SharedOut<'a, T> {
    pub fn new(elements: &'a mut [T]) -> Self {
        Self { start: elements.as_mut_ptr(), len: elements.len(), borrow: PhantomData }
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn skip(self, count: usize) -> Self {
        assert!(count <= self.len);
        Self { start: self.start.wrapping_add(count), len: self.len - count, ..self }
    }

    pub fn start(self) -> *mut T {
        self.start
    }

    /// # Safety
    /// Nothing else may use these elements while the slice lives.
    pub unsafe fn range(self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: in bounds, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// Floats in a cache line.
const LINE: usize = millrace_ir::ALIGNMENT / size_of::<f32>();
/// A thread frees scratch memory above this many floats once it is done with it.
const MOST_KEPT: usize = 1 << 20;

/// Charges the request for scratch memory that grows with its operands: so many floats on each of `threads`.
pub fn admit_scratch(result: &Output<'_>, floats: usize, threads: usize) -> Result<()> {
    /// This much belongs to a thread as its stack does, so ordinary steps never ask the ledger.
    const UNCHARGED: usize = 1 << 16;
    if floats <= UNCHARGED { Ok(()) } else { result.admit(DType::F32, &[threads, floats]) }
}

/// Lends this thread's dirty, aligned scratch memory. Calls may nest.
///
/// Debug builds fill it with NaN, so that a result which depends on what it held fails the tests.
pub fn with_scratch<R>(len: usize, work: impl FnOnce(&mut [f32]) -> R) -> R {
    thread_local!(static IDLE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) });
    if len == 0 {
        return work(&mut []);
    }
    let mut memory = IDLE.with_borrow_mut(Vec::pop).unwrap_or_default();
    if memory.len() < len + LINE {
        // It is the thread's, unless `admit_scratch` has charged it.
        heap::uncounted(|| {
            drop(std::mem::take(&mut memory));
            memory = vec![0.0; len + LINE];
        });
    }
    let skipped = memory.as_ptr().align_offset(millrace_ir::ALIGNMENT).min(LINE);
    let lent = &mut memory[skipped..][..len];
    if cfg!(debug_assertions) {
        lent.fill(f32::from_bits(u32::MAX));
    }
    let result = work(lent);
    if memory.len() <= MOST_KEPT {
        IDLE.with_borrow_mut(|idle| idle.push(memory));
    } else {
        heap::uncounted(|| drop(memory));
    }
    result
}

/// Part `index` of `count` nearly equal parts of `0..len`.
pub fn part(len: usize, count: usize, index: usize) -> Range<usize> {
    len * index / count..len * (index + 1) / count
}

/// `0..len` in the fewest nearly equal parts of at most `most`.
#[inline(always)]
pub fn parts(len: usize, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let count = len.div_ceil(most);
    let (fewest, longer) = (len / count.max(1), len % count.max(1));
    let start = move |index: usize| index * fewest + index.min(longer);
    (0..count).map(move |index| start(index)..start(index + 1))
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    fn scratch_memory_keeps_nothing_of_its_last_use() {
        with_scratch(40, |scratch| scratch.fill(7.0));
        assert!(with_scratch(30, |scratch| scratch.iter().all(|value| value.is_nan())));
    }
}
