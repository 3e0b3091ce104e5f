//! Requests, tensors and errors as they go over links.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use millrace_ir::{DType, Element, Error, ErrorKind, OwnedData, Tensor, Text, byte_size};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::Work;
use crate::proto::failure::Kind;
use crate::proto::{Failure, RequestHead, TensorHead};

/// The other end has shown the secret, so this is only what a length can say.
pub const MESSAGE_BYTES: usize = u32::MAX as usize;

impl TensorHead {
    pub(super) fn new(name: &str, tensor: &Tensor) -> Self {
        Self {
            name: name.into(),
            datatype: tensor.dtype().name().into(),
            shape: tensor.shape().iter().map(|&size| size as u64).collect(),
            texts: if tensor.dtype() == DType::Text { tensor.data::<Text>().to_vec() } else { Vec::new() },
        }
    }

    /// With the bytes that follow the message.
    fn layout(&self) -> io::Result<(DType, Vec<usize>, usize)> {
        let dtype = DType::from_name(&self.datatype).ok_or_else(|| io::Error::other("a tensor has an unknown type"))?;
        let shape: Vec<_> = self.shape.iter().map(|&size| size as usize).collect();
        let bytes = if dtype == DType::Text { 0 } else { byte_size(dtype, &shape).map_err(io::Error::other)? };
        Ok((dtype, shape, bytes))
    }

    pub(super) async fn read(self, link: &mut TcpStream) -> io::Result<(String, Tensor)> {
        let (dtype, shape, bytes) = self.layout()?;
        if dtype == DType::Text {
            return Ok((self.name, Tensor::from_texts(shape, self.texts).map_err(io::Error::other)?));
        }
        let mut data = OwnedData::zeroed(dtype, bytes / dtype.size());
        link.read_exact(u8::write(data.as_mut())).await?;
        Ok((self.name, data.into_tensor(dtype, shape)))
    }
}

/// What follows the message that has these tensors' heads.
pub fn bodies<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> impl Iterator<Item = &'a [u8]> {
    tensors.into_iter().filter_map(Tensor::bytes).map(Bytes::as_ref)
}

pub(super) fn body_bytes(heads: &[TensorHead]) -> io::Result<usize> {
    heads.iter().map(|head| Ok(head.layout()?.2)).sum()
}

pub(super) async fn skip(link: &mut TcpStream, bytes: usize) -> io::Result<()> {
    tokio::io::copy(&mut link.take(bytes as u64), &mut tokio::io::sink()).await.map(drop)
}

impl RequestHead {
    pub(super) fn new(work: &Work) -> Self {
        Self {
            inputs: work.inputs.iter().map(|(name, tensor)| TensorHead::new(name, tensor)).collect(),
            outputs: work.outputs.clone(),
            timeout_micros: work.timeout.as_micros() as u64,
            priority: work.priority,
        }
    }

    pub(super) fn body_bytes(&self) -> io::Result<usize> {
        body_bytes(&self.inputs)
    }

    /// Reads past its tensors, and gives a request that has none.
    pub(super) async fn skip(mut self, link: &mut TcpStream) -> io::Result<Work> {
        skip(link, self.body_bytes()?).await?;
        self.inputs.clear();
        self.read(link).await
    }

    pub(super) async fn read(self, link: &mut TcpStream) -> io::Result<Work> {
        let mut inputs = Vec::with_capacity(self.inputs.len());
        for input in self.inputs {
            inputs.push(input.read(link).await?);
        }
        let timeout = Duration::from_micros(self.timeout_micros);
        Ok(Work { inputs, outputs: self.outputs, timeout, priority: self.priority })
    }
}

impl Work {
    pub(super) fn bodies(&self) -> impl Iterator<Item = &[u8]> {
        bodies(self.inputs.iter().map(|(_, tensor)| tensor))
    }
}

const KINDS: [(ErrorKind, Kind); 8] = [
    (ErrorKind::Unavailable, Kind::Unavailable),
    (ErrorKind::InvalidRequest, Kind::InvalidRequest),
    (ErrorKind::ExecutionFailed, Kind::ExecutionFailed),
    (ErrorKind::TooLarge, Kind::TooLarge),
    (ErrorKind::NoRoom, Kind::NoRoom),
    (ErrorKind::DeadlineExceeded, Kind::DeadlineExceeded),
    (ErrorKind::Cancelled, Kind::Cancelled),
    (ErrorKind::Internal, Kind::Internal),
];

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = KINDS.iter().find(|(ours, _)| *ours == error.kind).map_or(Kind::ExecutionFailed, |pair| pair.1);
        Self { kind: kind.into(), message: error.message }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind =
            KINDS.iter().find(|(_, theirs)| *theirs == failure.kind()).map_or(ErrorKind::Internal, |pair| pair.0);
        Self::new(kind, failure.message)
    }
}
