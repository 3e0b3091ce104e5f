//! Passes bytes between two connections. On Linux and without TLS, they stay in the kernel and are never copied.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

const BUFFER_BYTES: usize = 64 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// One connection of a link.
pub enum Hop {
    Plain(TcpStream),
    Secure(Box<TlsStream<TcpStream>>),
}

impl Hop {
    /// Whether the other end has shown a certificate from the authority.
    pub fn is_certified(&self) -> bool {
        matches!(self, Self::Secure(stream) if stream.get_ref().1.peer_certificates().is_some())
    }

    pub fn stream(&mut self) -> &mut dyn Stream {
        match self {
            Self::Plain(stream) => stream,
            Self::Secure(stream) => stream,
        }
    }
}

/// Ends when either side does, once what that side sent has been passed on.
pub async fn relay(mut a: Hop, mut b: Hop) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if let (Hop::Plain(a), Hop::Plain(b)) = (&a, &b) {
        return tokio::select! { ended = splice(a, b) => ended, ended = splice(b, a) => ended };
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
async fn splice(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    use tokio::io::Interest;

    loop {
        let mut pipe = from.async_io(Interest::READABLE, || crate::pipe::Pipe::from_socket(from)).await?;
        if pipe.is_empty() {
            return Ok(());
        }
        while !pipe.is_empty() {
            to.async_io(Interest::WRITABLE, || pipe.drain(to)).await?;
        }
    }
}
