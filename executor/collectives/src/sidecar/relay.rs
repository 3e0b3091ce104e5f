//! Passes bytes between two connections. On Linux and without TLS, they stay in the kernel and are never copied.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

const BUFFER_BYTES: usize = 64 << 10;

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// One connection of a link.
pub(super) enum Hop {
    Plain(TcpStream),
    Secure(Box<TlsStream<TcpStream>>),
}

impl Hop {
    pub fn stream(&mut self) -> &mut dyn Stream {
        match self {
            Self::Plain(stream) => stream,
            Self::Secure(stream) => stream,
        }
    }
}

/// Ends when either side does, once what that side sent has been passed on.
pub(super) async fn relay(mut a: Hop, mut b: Hop) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if let (Hop::Plain(a), Hop::Plain(b)) = (&a, &b) {
        return tokio::select! { ended = splice::pump(a, b) => ended, ended = splice::pump(b, a) => ended };
    }
    let ((from_a, to_a), (from_b, to_b)) = (tokio::io::split(a.stream()), tokio::io::split(b.stream()));
    tokio::select! { ended = copy(from_a, to_b) => ended, ended = copy(from_b, to_a) => ended }
}

async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        to.flush().await?;
        buffer.clear();
    }
    to.shutdown().await
}

#[cfg(target_os = "linux")]
mod splice {
    use std::io::{self, PipeReader, PipeWriter};
    use std::os::fd::AsRawFd;
    use std::ptr::null_mut;

    use parking_lot::Mutex;
    use tokio::io::Interest;
    use tokio::net::TcpStream;

    /// The most that an unprivileged process may ask for by default.
    const PIPE_BYTES: usize = 1 << 20;

    /// Empty pipes. A link holds one only while bytes are passing, so idle links cost no descriptors.
    static SPARE: Mutex<Vec<(PipeReader, PipeWriter)>> = Mutex::new(Vec::new());

    fn new_pipe() -> io::Result<(PipeReader, PipeWriter)> {
        let pipe = io::pipe()?;
        // SAFETY: the descriptor is open. If this is refused the pipe keeps its size, and is only slower.
        unsafe { libc::fcntl(pipe.0.as_raw_fd(), libc::F_SETPIPE_SZ, PIPE_BYTES as libc::c_int) };
        Ok(pipe)
    }

    fn splice(from: &impl AsRawFd, to: &impl AsRawFd, len: usize) -> io::Result<usize> {
        let flags = libc::SPLICE_F_MOVE | libc::SPLICE_F_NONBLOCK;
        // SAFETY: both descriptors are open while they are borrowed, and neither kind takes an offset.
        let moved = unsafe { libc::splice(from.as_raw_fd(), null_mut(), to.as_raw_fd(), null_mut(), len, flags) };
        usize::try_from(moved).map_err(|_| io::Error::last_os_error())
    }

    pub async fn pump(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
        loop {
            let fill = || {
                let spare = SPARE.lock().pop();
                let pipe = spare.map_or_else(new_pipe, Ok)?;
                match splice(from, &pipe.1, PIPE_BYTES) {
                    Ok(held) => Ok((pipe, held)),
                    Err(error) => {
                        SPARE.lock().push(pipe);
                        Err(error)
                    }
                }
            };
            let (pipe, mut held) = from.async_io(Interest::READABLE, fill).await?;
            if held == 0 {
                return Ok(());
            }
            while held > 0 {
                held -= to.async_io(Interest::WRITABLE, || splice(&pipe.0, to, held)).await?;
            }
            SPARE.lock().push(pipe);
        }
    }
}
