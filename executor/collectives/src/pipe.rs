//! Linux's pipes, through which pages reach a socket by reference and are not copied.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use parking_lot::Mutex;

/// The most that an unprivileged process may ask for by default.
const CAPACITY: usize = 1 << 20;
/// Each keeps two descriptors, and counts in full against the 64 MiB that a user's pipes may have by default.
const MAX_SPARE: usize = 16;

/// Empty ones. A link has one only while bytes are passing, so idle links cost no descriptors.
static SPARE: Mutex<Vec<(PipeReader, PipeWriter)>> = Mutex::new(Vec::new());

pub struct Pipe {
    /// Taken only when it is dropped.
    ends: Option<(PipeReader, PipeWriter)>,
    held: usize,
}

impl Pipe {
    fn filled(fill: impl FnOnce(&PipeWriter) -> isize) -> io::Result<Self> {
        let spare = SPARE.lock().pop();
        let ends = spare.map_or_else(new_ends, Ok)?;
        let (filled, mut pipe) = (count(fill(&ends.1)), Self { ends: Some(ends), held: 0 });
        pipe.held = filled?;
        Ok(pipe)
    }

    /// What has come on a socket. It is empty at the end of the stream.
    pub fn from_socket(socket: &impl AsRawFd) -> io::Result<Self> {
        Self::filled(|pipe| splice(socket, pipe, CAPACITY))
    }

    /// The start of `bytes`. Whoever receives them gets what is in that memory when they read it.
    pub fn from_memory(bytes: &[u8]) -> io::Result<Self> {
        let span = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: the span is a live slice, which the kernel only reads, and whose pages it keeps for itself.
        Self::filled(|pipe| unsafe { libc::vmsplice(pipe.as_raw_fd(), &span, 1, libc::SPLICE_F_NONBLOCK) })
    }

    pub fn is_empty(&self) -> bool {
        self.held == 0
    }

    /// Sends what the socket takes now.
    pub fn drain(&mut self, socket: &impl AsRawFd) -> io::Result<usize> {
        let sent = count(self.ends.as_ref().map_or(0, |ends| splice(&ends.0, socket, self.held)))?;
        self.held -= sent;
        Ok(sent)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        let mut spare = SPARE.lock();
        if self.is_empty() && spare.len() < MAX_SPARE {
            spare.extend(self.ends.take());
        }
    }
}

fn new_ends() -> io::Result<(PipeReader, PipeWriter)> {
    let ends = io::pipe()?;
    // SAFETY: the descriptor is open. If this is refused the pipe keeps its size, and is only slower.
    unsafe { libc::fcntl(ends.0.as_raw_fd(), libc::F_SETPIPE_SZ, CAPACITY as libc::c_int) };
    Ok(ends)
}

fn splice(from: &impl AsRawFd, to: &impl AsRawFd, len: usize) -> isize {
    // SAFETY: both descriptors are open while they are borrowed, and neither kind takes an offset.
    unsafe { libc::splice(from.as_raw_fd(), null_mut(), to.as_raw_fd(), null_mut(), len, libc::SPLICE_F_NONBLOCK) }
}

fn count(returned: isize) -> io::Result<usize> {
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_pipes_are_kept_after_a_burst() {
        drop(Vec::from_iter((0..MAX_SPARE + 4).map(|_| Pipe::filled(|_| 0).unwrap())));
        assert_eq!(SPARE.lock().len(), MAX_SPARE);
    }
}
