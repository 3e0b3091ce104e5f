//! Requests, tensors and errors as they go over links.

use std::borrow::Cow;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use millrace_ir::{DType, Element, Error, ErrorKind, OwnedData, Tensor, Text, byte_size, element_count};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::Work;
use crate::proto::failure::Kind;
use crate::proto::{Failure, RequestHead, TensorHead};

/// The other end has shown the secret, so this is only what a length can say.
pub const MESSAGE_BYTES: usize = u32::MAX as usize;

const LENGTH_BYTES: usize = size_of::<u64>();
/// Strings' lengths are written out this many at a time, so that sending takes no memory to speak of.
const LENGTHS_A_PIECE: usize = 128;

fn texts(tensor: &Tensor) -> &[Text] {
    if tensor.dtype() == DType::Text { tensor.data() } else { &[] }
}

impl TensorHead {
    pub(super) fn new(name: &str, tensor: &Tensor) -> Self {
        Self {
            name: name.into(),
            datatype: tensor.dtype().name().into(),
            shape: tensor.shape().iter().map(|&size| size as u64).collect(),
            text_bytes: texts(tensor).iter().map(|text| text.len() as u64).sum(),
        }
    }

    /// With the bytes that follow the message.
    fn layout(&self) -> io::Result<(DType, Vec<usize>, usize)> {
        let dtype = DType::from_name(&self.datatype).ok_or_else(|| io::Error::other("a tensor has an unknown type"))?;
        if dtype != DType::Text && self.text_bytes != 0 {
            return Err(io::Error::other("a tensor of numbers has text"));
        }
        let shape: Vec<_> = self.shape.iter().map(|&size| size as usize).collect();
        let fixed = byte_size(if dtype == DType::Text { DType::U64 } else { dtype }, &shape);
        Ok((dtype, shape, fixed.map_err(io::Error::other)?.saturating_add(self.text_bytes as usize)))
    }

    /// What reading it takes. The list of strings is copied once.
    fn memory_bytes(&self) -> io::Result<usize> {
        let (dtype, shape, bytes) = self.layout()?;
        let strings = if dtype == DType::Text { element_count(&shape).map_err(io::Error::other)? } else { 0 };
        Ok(bytes.saturating_add(strings.saturating_mul(2 * size_of::<Text>())))
    }

    pub(super) async fn read(self, link: &mut TcpStream) -> io::Result<(String, Tensor)> {
        let (dtype, shape, bytes) = self.layout()?;
        if dtype == DType::Text {
            let mut body = vec![0; bytes];
            link.read_exact(&mut body).await?;
            let mut lengths = Bytes::from(body);
            let mut rest = lengths.split_off(bytes - self.text_bytes as usize);
            let lengths = lengths.as_chunks::<LENGTH_BYTES>().0.iter().map(|len| u64::from_le_bytes(*len) as usize);
            let texts = lengths.map(|len| rest.split_to(len.min(rest.len()))).collect();
            return Ok((self.name, Tensor::from_texts(shape, texts).map_err(io::Error::other)?));
        }
        let mut data = OwnedData::zeroed(dtype, bytes / dtype.size());
        link.read_exact(u8::write(data.as_mut())).await?;
        Ok((self.name, data.into_tensor(dtype, shape)))
    }
}

pub type Pieces<'a> = Box<dyn Iterator<Item = Cow<'a, [u8]>> + Send + 'a>;

/// What follows the message that has these tensors' heads.
pub fn bodies<'a, I: IntoIterator<Item = &'a Tensor>>(tensors: I) -> Pieces<'a>
where
    I::IntoIter: Send + 'a,
{
    let lengths = |texts: &[Text]| texts.iter().flat_map(|text| (text.len() as u64).to_le_bytes()).collect();
    Box::new(tensors.into_iter().flat_map(move |tensor| {
        let elements = tensor.bytes().into_iter().chain(texts(tensor)).map(|bytes| Cow::Borrowed(&bytes[..]));
        texts(tensor).chunks(LENGTHS_A_PIECE).map(lengths).map(Cow::Owned).chain(elements)
    }))
}

/// Refuses what no memory could hold, so a message's own length can be added to the sum.
pub(super) fn total(mut sizes: impl Iterator<Item = io::Result<usize>>) -> io::Result<usize> {
    sizes.try_fold(0usize, |sum, size| {
        let sum = sum.checked_add(size?).filter(|&sum| isize::try_from(sum).is_ok());
        sum.ok_or_else(|| io::Error::other("a message's tensors are too large"))
    })
}

pub(super) fn memory_bytes(heads: &[TensorHead]) -> io::Result<usize> {
    total(heads.iter().map(TensorHead::memory_bytes))
}

pub(super) fn body_bytes(heads: &[TensorHead]) -> io::Result<usize> {
    total(heads.iter().map(|head| Ok(head.layout()?.2)))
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
            cache: work.cache.clone(),
            traceparents: work.traceparents.clone(),
        }
    }

    pub(super) fn memory_bytes(&self) -> io::Result<usize> {
        memory_bytes(&self.inputs)
    }

    /// Reads past its tensors, and gives a request that has none.
    pub(super) async fn skip(mut self, link: &mut TcpStream) -> io::Result<Work> {
        skip(link, body_bytes(&self.inputs)?).await?;
        self.inputs.clear();
        self.read(link).await
    }

    pub(super) async fn read(self, link: &mut TcpStream) -> io::Result<Work> {
        let mut inputs = Vec::with_capacity(self.inputs.len());
        for input in self.inputs {
            inputs.push(input.read(link).await?);
        }
        let timeout = Duration::from_micros(self.timeout_micros);
        let Self { outputs, priority, cache, traceparents, .. } = self;
        Ok(Work { inputs, outputs, timeout, priority, cache, traceparents })
    }
}

impl Work {
    pub(super) fn bodies(&self) -> Pieces<'_> {
        bodies(self.inputs.iter().map(|(_, tensor)| tensor))
    }
}

const KINDS: [(ErrorKind, Kind); 10] = [
    (ErrorKind::Unavailable, Kind::Unavailable),
    (ErrorKind::InvalidRequest, Kind::InvalidRequest),
    (ErrorKind::ExecutionFailed, Kind::ExecutionFailed),
    (ErrorKind::TooLarge, Kind::TooLarge),
    (ErrorKind::NoRoom, Kind::NoRoom),
    (ErrorKind::DeadlineExceeded, Kind::DeadlineExceeded),
    (ErrorKind::Cancelled, Kind::Cancelled),
    (ErrorKind::Internal, Kind::Internal),
    (ErrorKind::InvalidProgram, Kind::InvalidProgram),
    (ErrorKind::Unsupported, Kind::Unsupported),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn impossible_lengths_are_refused() {
        let head = |dtype: DType, text_bytes| TensorHead {
            datatype: dtype.name().into(),
            shape: vec![2],
            text_bytes,
            ..TensorHead::default()
        };
        assert_eq!(body_bytes(&[head(DType::U8, 0), head(DType::Text, 3)]).unwrap(), 21);
        for heads in [vec![head(DType::U8, 4)], vec![head(DType::Text, u64::MAX)], vec![head(DType::Text, 1 << 62); 4]]
        {
            assert!(body_bytes(&heads).is_err() && memory_bytes(&heads).is_err(), "{heads:?}");
        }
    }
}
