//! Reading the messages of a call. Each is a flag for compression, a 32-bit length, and its bytes.

use std::sync::Arc;

use axum::body::{Body, BodyDataStream};
use axum::http::HeaderMap;
use bytes::Bytes;
use futures_util::StreamExt;
use millrace_engine::Engine;
use millrace_engine::error::{Code, Error, Result};
use millrace_engine::memory::{IncomingBody, InputAdmission};

use crate::api::body::{self, Received, SizeLimit};
use crate::api::extract::header;
use crate::connections::StreamHandle;
use crate::wire::Coding;

const PREFIX_BYTES: usize = 5;

pub struct Messages {
    chunks: BodyDataStream,
    /// What is left of the last chunk.
    unread: Bytes,
    coding: Option<Coding>,
    admission: Arc<InputAdmission>,
}

impl Messages {
    pub fn new(body: Body, headers: &HeaderMap, engine: &Engine) -> Result<Self> {
        let name = header(headers, "grpc-encoding").unwrap_or_default();
        let unknown = |_| Code::MethodNotAllowed.error(format!("grpc-encoding {name:?} is not gzip or deflate"));
        let coding = Coding::from_content_encoding(name).map_err(unknown)?;
        Ok(Self { chunks: body.into_data_stream(), unread: Bytes::new(), coding, admission: engine.admission.clone() })
    }

    /// The message of a call that has exactly one.
    pub async fn only(mut self, limit: SizeLimit) -> Result<Received> {
        if !self.has_more().await? {
            return Err(Error::invalid("the call has no message"));
        }
        let mut message = self.read(limit).await?;
        if message.body.await_client(self.has_more()).await?? {
            return Err(Error::invalid("the call has more than one message"));
        }
        Ok(message)
    }

    /// Whether a stream's next message has begun, and the client has not sent all. Between messages it may be silent for as long as
    /// it likes, until the server needs it gone.
    pub async fn has_next(&mut self, stream_handle: &StreamHandle) -> Result<bool> {
        let resting = stream_handle.rest();
        let has_more = if stream_handle.is_draining() { None } else { self.has_more().await.ok() };
        drop(resting);
        let gone =
            || Code::Unavailable.error("the server is stopping, or has too many connections; open the stream again");
        has_more.ok_or_else(gone)
    }

    pub async fn read(&mut self, limit: SizeLimit) -> Result<Received> {
        let (mut prefix, mut filled) = ([0; PREFIX_BYTES], 0);
        while filled < PREFIX_BYTES {
            let piece = self.take(PREFIX_BYTES - filled).await?;
            prefix[filled..][..piece.len()].copy_from_slice(&piece);
            filled += piece.len();
        }
        let [flag, len @ ..] = prefix;
        let coding = match (flag, self.coding) {
            (0, _) => None,
            (1, Some(coding)) => Some(coding),
            _ => {
                return Err(Error::invalid(format!(
                    "a message starts with {flag}, which grpc-encoding does not explain"
                )));
            }
        };
        let len = u32::from_be_bytes(len) as usize;
        if len as u64 > limit.bytes {
            return Err(limit.exceeded());
        }

        // Raw inputs come last, so ending on a boundary aligns the last of them, and it needs no copy.
        let padding = body::padding_to_align(len);
        self.admission.check_could_fit(len)?;
        let mut body = IncomingBody::new(&self.admission, padding, len);
        while let missing @ 1.. = len - body.received() {
            let piece = body.await_client(self.take(missing)).await??;
            body.append(piece).await?;
        }
        Ok(Received { body, coding, padding, limit })
    }

    async fn has_more(&mut self) -> Result<bool> {
        while self.unread.is_empty() {
            let Some(chunk) = self.chunks.next().await else { return Ok(false) };
            self.unread = chunk.map_err(body::cut_short)?;
        }
        Ok(true)
    }

    /// At least one byte.
    async fn take(&mut self, most: usize) -> Result<Bytes> {
        if !self.has_more().await? {
            return Err(Error::invalid("the call ends in the middle of a message"));
        }
        Ok(self.unread.split_to(most.min(self.unread.len())))
    }
}
