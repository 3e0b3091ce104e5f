//! Memory that tasks share or reuse.

mod scratch;

use std::marker::PhantomData;
use std::ops::Range;

pub use self::scratch::{Scratch, admit_scratch, with_scratch};

/// A result that several tasks write at once, each in places of its own that need not be contiguous.
#[derive(Clone, Copy)]
pub struct SharedOut<'a, T = f32> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: elements are reached only in unsafe code, through `range` or `start`, which keeps to disjoint ones.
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
