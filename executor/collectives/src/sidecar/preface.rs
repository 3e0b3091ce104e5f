//! HTTP/2 waits for a client's preface with no deadline, and pings only after it. So the sidecar reads that first.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

use crate::relay::Stream;

const PREFACE_BYTES: usize = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".len();

/// A connection whose preface has come. It gives those bytes again, for HTTP/2 to check.
pub struct Prefaced {
    unread: Bytes,
    stream: Box<dyn Stream>,
}

impl Prefaced {
    pub async fn read(mut stream: impl Stream + 'static) -> io::Result<Self> {
        let mut preface = vec![0; PREFACE_BYTES];
        stream.read_exact(&mut preface).await?;
        Ok(Self { unread: preface.into(), stream: Box::new(stream) })
    }
}

impl Connected for Prefaced {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

impl AsyncRead for Prefaced {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, into);
        }
        let len = self.unread.len().min(into.remaining());
        into.put_slice(&self.unread.split_to(len));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Prefaced {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
