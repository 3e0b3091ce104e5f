//! Reading request bodies within the limits, and refusing them politely.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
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
use millrace_engine::memory::{Charge, Decoded, IncomingBody, InputCharge, Ledger};
use tokio::runtime::Handle;

use crate::wire::{Admit, Coding};

/// How long the rest of a refused body is read and thrown away.
const LINGER: Duration = Duration::from_secs(5);
/// More to parse or write than this would hold up the other connections of a tokio worker; less is done sooner than
/// handed over.
pub const INLINE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub struct SizeLimit {
    pub bytes: u64,
    pub flag: &'static str,
}

impl SizeLimit {
    /// For what carries no tensors or files.
    pub const SMALL: Self = Self { bytes: 64 << 10, flag: "this call's limit" };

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

/// The charge for a body's text that is read outside the inputs' share. It never waits.
pub struct HeldText {
    ledger: Arc<Ledger>,
    charge: Charge,
    uncounted: usize,
    len: usize,
}

impl HeldText {
    pub fn new(engine: &Engine, uncounted: usize) -> Self {
        Self { ledger: engine.ledger.clone(), charge: engine.ledger.nothing(), uncounted, len: 0 }
    }

    /// Gives the length so far.
    pub fn add(&mut self, bytes: usize) -> Result<usize> {
        self.len += bytes;
        let more = self.len.saturating_sub(self.uncounted) - self.charge.bytes();
        if self.charge.try_grow(more) { Ok(self.len) } else { Err(self.ledger.no_room("the body")) }
    }

    pub fn clear(&mut self) {
        self.len = 0;
        self.charge.shrink_to(0);
    }
}

pub fn cut_short(error: axum::Error) -> Error {
    cause(&error).unwrap_or_else(|| Error::invalid(format!("the body was cut short: {error}")))
}

/// The server's own reason for ending a body, which each layer around it has wrapped.
pub fn cause(error: &axum::Error) -> Option<Error> {
    let mut chain = std::iter::successors(Some(error as &(dyn std::error::Error + 'static)), |error| error.source());
    chain.find_map(|error| error.downcast_ref::<Error>()).cloned()
}

/// How far into its buffer a body must start for this offset in it to suit any element, which saves a copy.
pub fn padding_to_align(offset: usize) -> usize {
    offset.wrapping_neg() % align_of::<u64>()
}

/// A whole body or gRPC message, as it was sent.
pub struct Received {
    pub body: IncomingBody,
    pub coding: Option<Coding>,
    /// See [`padding_to_align`].
    pub padding: usize,
    pub limit: SizeLimit,
}

impl Received {
    pub async fn read(engine: &Engine, body: Body, coding: Option<Coding>, padding: usize) -> Result<Self> {
        let (limit, declared_len) = (SizeLimit::of_requests(engine), body.size_hint().lower() as usize);
        let mut chunks = Chunks::new(body, limit)?;
        let mut body = IncomingBody::new(&engine.admission, padding, declared_len);
        while let Some(chunk) = body.await_client(chunks.next()).await?? {
            body.append(chunk).await?;
        }
        Ok(Self { body, coding, padding, limit })
    }

    /// As [`IncomingBody::decode`], on the expanded body.
    pub async fn decode<T: Send + 'static>(
        self,
        is_heavy: bool,
        work: impl Fn(Bytes, &mut Admit<'_>) -> Result<Decoded<T>> + Send + 'static,
    ) -> Result<(T, InputCharge)> {
        let Self { body, coding, padding, limit } = self;
        let expand_and_work = move |sent: Bytes, admit: &mut Admit<'_>| {
            let Some(coding) = coding else { return work(sent, admit) };
            // Measured first, so that a body which expands without end costs no memory.
            let len = coding.expand(&sent, limit.bytes.saturating_add(1), &mut io::sink())?;
            if len > limit.bytes {
                return Err(limit.exceeded().within("decompressed"));
            }
            admit(len as usize)?;
            let mut expanded = Vec::with_capacity(padding + len as usize);
            expanded.resize(padding, 0);
            coding.expand(&sent, len, &mut expanded)?;
            let Decoded { made, freed } = work(Bytes::from(expanded).slice(padding..), admit)?;
            Ok(Decoded { made, freed: freed + sent.len() })
        };
        body.decode(is_heavy || coding.is_some(), expand_and_work).await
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
