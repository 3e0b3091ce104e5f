//! Copies between host and GPU through pinned memory, so that they overlap the work of both.

use millrace_ir::Result;
use millrace_runtime::poison;

use super::gpu::Gpu;
use super::memory::PinnedMemory;
use super::stream::Stream;
use crate::command::Address;

const SMALLEST_CHUNK: usize = 1 << 20;

/// Pinned pages cannot be swapped, so no more than this is kept between runs.
const LARGEST_KEPT: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Up,
    Down,
}

/// Bytes of one chunk.
#[derive(Clone, Copy)]
struct Piece {
    chunk: usize,
    offset: usize,
    len: usize,
}

/// Its owner passes the same stream to every call, and waits for that before dropping it.
#[derive(Default)]
pub struct Staging {
    chunks: Vec<PinnedMemory>,
    /// Bytes of the last chunk.
    used: usize,
    /// The last copy is held back, since the next request's usually continues it.
    held: Option<(Direction, Piece, Address)>,
    /// `None` for an empty one.
    downloads: Vec<Option<Piece>>,
}

impl Staging {
    /// Makes room for a copy, which must come next. Failing harms no other copy.
    pub fn reserve(&mut self, gpu: &Gpu, bytes: usize) -> Result<()> {
        let last = self.chunks.last().map_or(0, |chunk| chunk.len);
        if bytes > last - self.used {
            let len = bytes.max((2 * last).clamp(SMALLEST_CHUNK, LARGEST_KEPT));
            self.chunks.push(gpu.pin(len).or_else(|_| gpu.pin(bytes))?);
            self.used = 0;
        }
        Ok(())
    }

    pub fn holds_memory(&self) -> bool {
        !self.chunks.is_empty()
    }

    pub fn upload(&mut self, stream: &Stream, from: &[u8], to: Address) -> Result<()> {
        if let Some(piece) = self.add(stream, Direction::Up, to, from.len())? {
            // SAFETY: the piece is inside its chunk, and its copy is still held back.
            unsafe { self.start(piece).copy_from_nonoverlapping(from.as_ptr(), piece.len) };
        }
        Ok(())
    }

    pub fn download(&mut self, stream: &Stream, from: Address, bytes: usize) -> Result<()> {
        let piece = self.add(stream, Direction::Down, from, bytes)?;
        self.downloads.push(piece);
        Ok(())
    }

    fn add(&mut self, stream: &Stream, direction: Direction, address: Address, len: usize) -> Result<Option<Piece>> {
        if len == 0 {
            return Ok(None);
        }
        let piece = Piece { chunk: self.chunks.len() - 1, offset: self.used, len };
        assert!(piece.offset + len <= self.chunks[piece.chunk].len, "a copy was not reserved");
        self.used += len;
        if poison::IS_ON {
            // SAFETY: the piece is inside its chunk, and no copy has been given it yet.
            unsafe { self.start(piece).write_bytes(poison::BYTE, len) };
        }
        match &mut self.held {
            Some((way, held, start))
                if (*way, held.chunk, *start + held.len as Address) == (direction, piece.chunk, address) =>
            {
                held.len += len
            }
            _ => {
                self.flush(stream)?;
                self.held = Some((direction, piece, address));
            }
        }
        Ok(Some(piece))
    }

    /// Enqueues the copy that is held back. Any other work for the stream must come after this.
    pub fn flush(&mut self, stream: &Stream) -> Result<()> {
        let Some((direction, piece, address)) = self.held.take() else { return Ok(()) };
        // SAFETY: the host leaves a piece alone until `finish` has waited.
        unsafe {
            match direction {
                Direction::Up => stream.upload(self.start(piece), address, piece.len),
                Direction::Down => stream.download(address, self.start(piece), piece.len),
            }
        }
    }

    /// Waits for the stream and, if that and all `so_far` went well, hands over the downloads in order.
    pub fn finish(&mut self, stream: &Stream, so_far: Result<()>, deliver: &mut dyn FnMut(&[u8])) -> Result<()> {
        let flushed = self.flush(stream);
        let outcome = stream.wait().and(so_far).and(flushed);
        for piece in std::mem::take(&mut self.downloads).into_iter().filter(|_| outcome.is_ok()) {
            // SAFETY: the piece is inside its chunk, and the stream has finished writing it.
            deliver(piece.map_or(&[], |piece| unsafe { std::slice::from_raw_parts(self.start(piece), piece.len) }));
        }
        let kept = self.chunks.pop().filter(|chunk| chunk.len <= LARGEST_KEPT);
        self.chunks.clear();
        self.chunks.extend(kept);
        self.used = 0;
        outcome
    }

    fn start(&self, piece: Piece) -> *mut u8 {
        self.chunks[piece.chunk].start.wrapping_add(piece.offset)
    }
}
