//! Reading request bodies within the limits, and refusing them politely.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::header::EXPECT;
use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::StreamExt;
use http_body::{Frame, SizeHint};
use millrace_engine::Engine;
use millrace_engine::error::{Code, Error, Result};
use millrace_engine::memory::{Charge, InputCharge};
use tokio::runtime::Handle;

use crate::wire::{Admit, Coding};

/// How long the rest of a refused body is read and thrown away.
const LINGER: Duration = Duration::from_secs(5);
/// More to parse or write than this would hold up the other connections of a tokio worker; less is done sooner than
/// handed over.
pub const INLINE_BYTES: usize = 64 << 10;
/// Memory is set aside on a client's word only up to this.
const TRUSTED_LENGTH: u64 = 8 << 20;

#[derive(Clone, Copy)]
pub struct SizeLimit {
    pub bytes: u64,
    pub flag: &'static str,
}

impl SizeLimit {
    pub fn of_requests(engine: &Engine) -> Self {
        Self { bytes: engine.limits.request_bytes, flag: "--max-request-bytes" }
    }

    pub fn exceeded(self) -> Error {
        Code::TooLarge.error(format!("the body is larger than {}, which is {}", self.flag, ByteSize(self.bytes)))
    }
}

pub struct Chunks {
    stream: BodyDataStream,
    limit: SizeLimit,
    received: u64,
}

impl Chunks {
    /// Refuses at once a body that says it is too long.
    pub fn new(body: Body, limit: SizeLimit) -> Result<Self> {
        if body.size_hint().lower() > limit.bytes {
            return Err(limit.exceeded());
        }
        Ok(Self { stream: body.into_data_stream(), limit, received: 0 })
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let chunk = self.stream.next().await.transpose();
        let chunk = chunk.map_err(cut_short)?;
        self.received += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        if self.received > self.limit.bytes {
            return Err(self.limit.exceeded());
        }
        Ok(chunk)
    }
}

pub fn cut_short(error: axum::Error) -> Error {
    Error::invalid(format!("the body was cut short: {error}"))
}

/// How far into its buffer a body must start for this offset in it to suit any element, which saves a copy.
pub fn padding_to_align(offset: usize) -> usize {
    offset.wrapping_neg() % align_of::<u64>()
}

/// Holds only its padding so far.
pub fn buffer(padding: usize, declared_len: u64) -> Vec<u8> {
    let mut buffer = Vec::with_capacity(padding + declared_len.min(TRUSTED_LENGTH) as usize);
    buffer.resize(padding, 0);
    buffer
}

/// A whole body after `padding`, counted against the memory limit as it arrives.
pub async fn receive(engine: &Engine, body: Body, padding: usize, limit: SizeLimit) -> Result<(Vec<u8>, InputCharge)> {
    let (mut buffer, mut input_charge) = (buffer(padding, body.size_hint().lower()), engine.admission.enter());
    let mut chunks = Chunks::new(body, limit)?;
    while let Some(chunk) = chunks.next().await? {
        input_charge.grow(chunk.len()).await?;
        buffer.extend_from_slice(&chunk);
    }
    Ok((buffer, input_charge))
}

/// Both buffers start with `padding`.
pub async fn expand(
    coding: Coding,
    buffer: Vec<u8>,
    padding: usize,
    limit: SizeLimit,
    input_charge: InputCharge,
) -> Result<(Vec<u8>, InputCharge)> {
    let packed_len = buffer.len() - padding;
    let expand = move |admit: &mut Admit<'_>| {
        // Measured first, so that a body which expands without end costs no memory.
        let packed = &buffer[padding..];
        let len = coding.expand(packed, limit.bytes.saturating_add(1), &mut io::sink())?;
        if len > limit.bytes {
            return Err(limit.exceeded().within("decompressed"));
        }
        admit(len as usize)?;
        let mut expanded = Vec::with_capacity(padding + len as usize);
        expanded.resize(padding, 0);
        coding.expand(packed, len, &mut expanded).map(|_| expanded)
    };
    let (expanded, mut input_charge) = decode(true, input_charge, expand).await?;
    input_charge.shrink(packed_len);
    Ok((expanded, input_charge))
}

/// Counts what `work` makes. Heavy work runs on a thread that may block, and waits there for room.
pub async fn decode<T: Send + 'static>(
    is_heavy: bool,
    mut input_charge: InputCharge,
    work: impl FnOnce(&mut Admit<'_>) -> Result<T> + Send + 'static,
) -> Result<(T, InputCharge)> {
    if is_heavy {
        let runtime = Handle::current();
        let work =
            move || work(&mut |bytes| runtime.block_on(input_charge.grow(bytes))).map(|made| (made, input_charge));
        return tokio::task::spawn_blocking(work).await?;
    }
    let mut total = 0;
    let made = work(&mut |bytes| {
        total += bytes;
        Ok(())
    })?;
    input_charge.grow(total).await?;
    Ok((made, input_charge))
}

/// Part of a reply, which keeps its share of `charge` until it has been sent.
pub fn unsent(part: Bytes, charge: &mut Charge) -> Bytes {
    Bytes::from_owner(Unsent { _memory: charge.split(part.len()), part })
}

struct Unsent {
    part: Bytes,
    _memory: Charge,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.part
    }
}

/// Many clients send a whole body before they read. If it is left unread, they get a reset in place of the error.
pub fn linger(request: Request) -> Request {
    if request.body().is_end_stream() {
        return request;
    }
    // This client sends nothing until the body is first read.
    let is_arriving = !request.headers().contains_key(EXPECT);
    request.map(|body| Body::new(Lingering { body, is_arriving }))
}

struct Lingering {
    body: Body,
    is_arriving: bool,
}

impl HttpBody for Lingering {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        self.is_arriving = true;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.is_arriving = matches!(frame, Some(Ok(_)));
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if self.is_arriving
            && let Ok(runtime) = Handle::try_current()
        {
            let mut rest = std::mem::take(&mut self.body).into_data_stream();
            runtime.spawn(async {
                tokio::time::timeout(LINGER, async move { while let Some(Ok(_)) = rest.next().await {} }).await
            });
        }
    }
}
