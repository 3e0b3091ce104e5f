//! Bytes that grow at their end without moving, while every shorter version of them stays as it was.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;

pub(crate) struct Room {
    /// Words, so that every element type is aligned.
    words: Box<[UnsafeCell<u64>]>,
    /// Bytes that are written, or being written. They never change afterwards.
    claimed: AtomicUsize,
}

// SAFETY: each byte is written once, by whoever claimed it, before any `Prefix` that covers it exists.
unsafe impl Sync for Room {}

struct Prefix(Arc<Room>, usize);

impl AsRef<[u8]> for Prefix {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: these bytes are inside the room, and will not be written again.
        unsafe { std::slice::from_raw_parts(self.0.start(), self.1) }
    }
}

impl Room {
    pub fn capacity(&self) -> usize {
        size_of_val(&*self.words)
    }

    fn start(&self) -> *mut u8 {
        UnsafeCell::raw_get(self.words.as_ptr()).cast()
    }

    /// Writes `more` after the first `len` bytes, unless there is no space or something follows them already.
    fn try_append(self: &Arc<Self>, len: usize, more: &[u8]) -> Option<Bytes> {
        let end = len.checked_add(more.len()).filter(|&end| end <= self.capacity())?;
        self.claimed.compare_exchange(len, end, Ordering::AcqRel, Ordering::Relaxed).ok()?;
        // SAFETY: this call alone has claimed these bytes, and they are inside the room.
        unsafe { self.start().add(len).copy_from_nonoverlapping(more.as_ptr(), more.len()) };
        Some(Bytes::from_owner(Prefix(self.clone(), end)))
    }

    /// `bytes` and then `more`. If `bytes` came from here with a `room`, they are rarely copied.
    pub fn append(room: Option<&Arc<Self>>, bytes: &[u8], more: &[u8]) -> (Bytes, Arc<Self>) {
        if let Some(room) = room
            && let Some(longer) = room.try_append(bytes.len(), more)
        {
            return (longer, room.clone());
        }
        let len = bytes.len() + more.len();
        crate::heap::reserve(len + len / 4);
        let words = (0..(len + len / 4).div_ceil(8)).map(|_| UnsafeCell::new(0)).collect();
        let room = Arc::new(Self { words, claimed: AtomicUsize::new(0) });
        let longer = room.try_append(0, bytes).and_then(|_| room.try_append(bytes.len(), more));
        (longer.expect("a new room has space"), room)
    }
}

#[cfg(test)]
mod tests {
    use crate::Tensor;

    #[test]
    fn a_tensor_grows_in_place_and_a_second_branch_is_a_copy() {
        let grow = |tensor: &Tensor, value: i32| {
            tensor.appended(Tensor::vector(vec![value]).view(), vec![tensor.shape()[0] + 1]).unwrap()
        };
        let stem = grow(&Tensor::vector(vec![7; 99]), 1);
        let (first, second) = (grow(&stem, 2), grow(&stem, 3));
        let tails = [&stem, &first, &second].map(|tensor| &tensor.data::<i32>()[98..]);
        assert_eq!(tails, [&[7, 1][..], &[7, 1, 2], &[7, 1, 3]]);
        assert_eq!(tails.map(|tail| tail.as_ptr() == tails[0].as_ptr()), [true, true, false]);
    }
}
