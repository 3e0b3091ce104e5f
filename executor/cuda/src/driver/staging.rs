//! Copies between host and GPU through a ring of pinned chunks, so that they overlap the work of both.
//!
//! A *position* counts the bytes that have been staged since the last wait. A chunk is sent as soon as it is full, with
//! an event behind it, and is filled again once that has passed. A run that fills no chunk uses no event.

use std::ops::Range;

use millrace_ir::{Error, Result, heap};
use millrace_runtime::poison;

use super::budget::Hold;
use super::event::Event;
use super::gpu::Gpu;
use super::memory::PinnedMemory;
use super::stream::Stream;
use crate::command::Address;

const CHUNK: usize = 1 << 20;
/// One chunk is filled while another is sent.
const FEWEST_CHUNKS: usize = 2;
/// Results that fit the ring are read straight from it.
const MOST_CHUNKS: usize = 16;
/// No more of the overflow's memory is kept between runs.
const LARGEST_KEPT: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Up,
    Down,
}

/// Its owner passes the same stream to every call, and waits for that before dropping it.
#[derive(Default)]
pub struct Staging {
    /// Pinned by the first copy.
    ring: Option<PinnedMemory>,
    /// By chunk, up to the last that was ever full.
    events: Vec<Event>,
    /// The next position.
    end: usize,
    /// The last copy is held back, since the next request's usually continues it. It is within one chunk.
    held: Option<(Direction, Range<usize>, Address)>,
    downloads: Vec<Range<usize>>,
    overflow: Overflow,
    /// After one, no copy is taken until [`Self::finish`] has reported it.
    failure: Option<Error>,
}

/// The downloads whose chunks were needed again before the wait, end to end.
#[derive(Default)]
struct Overflow {
    bytes: Vec<u8>,
    holds: Vec<Hold>,
    /// How many downloads it has whole.
    whole: usize,
    /// It has all that was downloaded before this position.
    end: usize,
}

impl Staging {
    pub fn holds_memory(&self) -> bool {
        self.ring.is_some()
    }

    /// `from` is free to change once this returns.
    pub fn upload(&mut self, gpu: &Gpu, stream: &Stream, from: &[u8], to: Address) -> Result<()> {
        self.unless_failed(|staging| staging.add(gpu, stream, Some(from), to, from.len()))
    }

    /// The bytes arrive with [`Self::finish`].
    pub fn download(&mut self, gpu: &Gpu, stream: &Stream, from: Address, bytes: usize) -> Result<()> {
        self.downloads.push(self.end..self.end + bytes);
        self.unless_failed(|staging| staging.add(gpu, stream, None, from, bytes))
    }

    fn unless_failed(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.failure.clone().map_or_else(|| work(self), Err).inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// With no `source` it is a download.
    fn add(&mut self, gpu: &Gpu, stream: &Stream, source: Option<&[u8]>, address: Address, len: usize) -> Result<()> {
        let (direction, mut done) = (if source.is_some() { Direction::Up } else { Direction::Down }, 0);
        while done < len {
            if self.end.is_multiple_of(CHUNK) {
                self.begin_chunk(gpu, stream)?;
            }
            let (piece, address) = ((len - done).min(CHUNK - self.end % CHUNK), address + done as Address);
            // SAFETY: the piece is inside a chunk that has been begun, and no copy has been given it since.
            unsafe {
                match source {
                    Some(source) => self.at(self.end).copy_from_nonoverlapping(source[done..].as_ptr(), piece),
                    None if poison::IS_ON => self.at(self.end).write_bytes(poison::BYTE, piece),
                    None => {}
                }
            }
            match &mut self.held {
                Some((way, held, start)) if (*way, *start + held.len() as Address) == (direction, address) => {
                    held.end += piece;
                }
                _ => {
                    self.flush(stream)?;
                    self.held = Some((direction, self.end..self.end + piece, address));
                }
            }
            (self.end, done) = (self.end + piece, done + piece);
            if self.end.is_multiple_of(CHUNK) {
                self.end_chunk(stream)?;
            }
        }
        Ok(())
    }

    /// Waits until the GPU has finished with the next chunk, and saves what was downloaded to it.
    fn begin_chunk(&mut self, gpu: &Gpu, stream: &Stream) -> Result<()> {
        if self.ring.is_none() {
            self.ring = Some(gpu.pin(CHUNK * (gpu.staging_bytes() / CHUNK).clamp(FEWEST_CHUNKS, MOST_CHUNKS))?);
        }
        let Some(last_turn) = self.end.checked_sub(self.ring_len()) else { return Ok(()) };
        self.events[self.offset(last_turn) / CHUNK].wait(stream)?;
        self.save(gpu, last_turn + CHUNK)
    }

    fn end_chunk(&mut self, stream: &Stream) -> Result<()> {
        self.flush(stream)?;
        let chunk = self.offset(self.end - CHUNK) / CHUNK;
        if chunk == self.events.len() {
            self.events.push(Event::new(stream)?);
        }
        self.events[chunk].record(stream)
    }

    /// Moves the downloads before a position to the overflow. They must have arrived.
    fn save(&mut self, gpu: &Gpu, end: usize) -> Result<()> {
        while let Some(download) = self.downloads.get(self.overflow.whole).filter(|it| it.start < end).cloned() {
            let mut position = download.start.max(self.overflow.end);
            self.overflow.reserve(gpu, download.end - position)?;
            while position < download.end.min(end) {
                let len = (download.end.min(end) - position).min(self.ring_len() - self.offset(position));
                // SAFETY: the bytes are inside the ring, and the stream has finished writing them.
                self.overflow.bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(self.at(position), len) });
                position += len;
            }
            self.overflow.end = position;
            if position < download.end {
                break;
            }
            self.overflow.whole += 1;
        }
        Ok(())
    }

    /// Enqueues the copy that is held back. Any other work for the stream must come after this.
    pub fn flush(&mut self, stream: &Stream) -> Result<()> {
        let Some((direction, piece, address)) = self.held.take() else { return Ok(()) };
        // SAFETY: the host leaves a piece alone until it has waited for its chunk's event, or for the stream.
        unsafe {
            match direction {
                Direction::Up => stream.upload(self.at(piece.start), address, piece.len()),
                Direction::Down => stream.download(address, self.at(piece.start), piece.len()),
            }
        }
    }

    /// Waits for the stream and, if that and all `so_far` went well, hands over the downloads in order.
    pub fn finish(
        &mut self,
        gpu: &Gpu,
        stream: &Stream,
        so_far: Result<()>,
        deliver: &mut dyn FnMut(&[u8]),
    ) -> Result<()> {
        let (flushed, failure) = (self.flush(stream), self.failure.take().map_or(Ok(()), Err));
        let outcome = stream.wait().and(so_far).and(failure).and(flushed).and_then(|()| self.deliver(gpu, deliver));
        self.end = 0;
        self.downloads.clear();
        self.overflow.clear();
        outcome
    }

    fn deliver(&mut self, gpu: &Gpu, deliver: &mut dyn FnMut(&[u8])) -> Result<()> {
        let is_in_one_piece =
            |it: &Range<usize>| it.start >= self.overflow.end && self.offset(it.start) + it.len() <= self.ring_len();
        if let Some(last) = self.downloads.iter().rfind(|it| !it.is_empty() && !is_in_one_piece(it)) {
            self.save(gpu, last.end)?;
        }
        let mut saved = &self.overflow.bytes[..];
        for (number, download) in self.downloads.iter().enumerate() {
            if number < self.overflow.whole || download.is_empty() {
                let (own, rest) = saved.split_at(download.len());
                deliver(own);
                saved = rest;
            } else {
                // SAFETY: the bytes are inside the ring, and the stream has finished writing them.
                deliver(unsafe { std::slice::from_raw_parts(self.at(download.start), download.len()) });
            }
        }
        Ok(())
    }

    fn ring_len(&self) -> usize {
        self.ring.as_ref().map_or(0, |ring| ring.len)
    }

    /// This and [`Self::at`] are for a position that something has been staged at, or is about to be.
    fn offset(&self, position: usize) -> usize {
        position % self.ring_len()
    }

    fn at(&self, position: usize) -> *mut u8 {
        self.ring.as_ref().expect("the first copy pins the ring").start.wrapping_add(self.offset(position))
    }
}

impl Overflow {
    fn reserve(&mut self, gpu: &Gpu, more: usize) -> Result<()> {
        let lacking = more.saturating_sub(self.bytes.capacity() - self.bytes.len());
        if lacking > 0 {
            self.holds.extend(gpu.hold_on_host(lacking)?);
            heap::uncounted(|| self.bytes.reserve_exact(more));
        }
        Ok(())
    }

    fn clear(&mut self) {
        if self.bytes.capacity() > LARGEST_KEPT {
            heap::uncounted(|| *self = Self::default());
        }
        self.bytes.clear();
        (self.whole, self.end) = (0, 0);
    }
}
