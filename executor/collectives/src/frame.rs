//! Messages on a link, each after its length.

use std::io;

use bytes::Bytes;
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::proto::Hello;

/// Sets a link apart from gRPC and TLS, which share its port.
pub const LINK_BYTE: u8 = b'M';
/// For what is read before the other end has shown the token.
pub const GREETING_BYTES: usize = 16 << 10;

pub fn encode(message: &impl Message) -> Vec<u8> {
    let len = message.encoded_len();
    let mut frame = Vec::with_capacity(4 + len);
    frame.extend((len as u32).to_le_bytes());
    message.encode(&mut frame).expect("a Vec grows");
    frame
}

pub async fn write(link: &mut (impl AsyncWrite + Unpin), message: &impl Message) -> io::Result<()> {
    link.write_all(&encode(message)).await?;
    link.flush().await
}

pub async fn greet(link: &mut (impl AsyncWrite + Unpin), hello: &Hello) -> io::Result<()> {
    link.write_all(&[&[LINK_BYTE], &encode(hello)[..]].concat()).await?;
    link.flush().await
}

/// Reads no byte past the message.
pub async fn read<M: Message + Default>(link: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<M> {
    let len = link.read_u32_le().await? as usize;
    if len > limit {
        return Err(io::Error::other(format!("a message has {len} bytes, and the limit is {limit}")));
    }
    let mut frame = vec![0; len];
    link.read_exact(&mut frame).await?;
    Ok(M::decode(Bytes::from(frame))?)
}
