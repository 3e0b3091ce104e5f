//! A stream of inferences. They run side by side, so that they batch, and are answered in the order that they came.

use std::sync::Arc;
use std::task::Poll;

use axum::http::HeaderMap;
use axum::response::Response;
use bytes::Bytes;
use futures_util::future::{BoxFuture, ready};
use futures_util::{FutureExt, StreamExt, poll, stream};
use http_body::Frame;
use millrace_engine::Engine;
use millrace_engine::error::{Error, Result};
use millrace_engine::keys::Caller;
use millrace_engine::memory::InputCharge;
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::task::JoinSet;
use tokio::task::coop::unconstrained;

use super::frames::Messages;
use super::infer::{Call, Kind, empty_response};
use super::{reply, without_panic};
use crate::api::access::Gate;
use crate::api::body::SizeLimit;
use crate::api::extract::header;
use crate::api::request_log::log_streamed_failure;
use crate::connections::StreamHandle;
use crate::protocol::messages::ModelStreamInferResponse;

/// With this many requests unanswered, a stream is read no further.
const WINDOW: usize = 128;

enum Outcome {
    Answered(Vec<Bytes>),
    /// One request failed, and this is its id.
    Failed(String, Error),
    /// The stream cannot go on.
    Broken(Error),
}

/// Dropping one stops its request.
type Pending = BoxFuture<'static, Outcome>;

pub fn open(gate: Arc<Gate>, headers: HeaderMap, messages: Messages) -> Response {
    let ends_on_failure = header(&headers, "triton_grpc_error") == Some("true");
    let (stream_handle, (sender, pending)) = (messages.stream_handle.clone(), mpsc::channel(WINDOW));
    let mut reading = JoinSet::new();
    reading.spawn(async move {
        if let Err(error) = without_panic(read(&gate, &headers, messages, &sender)).await {
            // This fails only if the client has left.
            let _ = sender.send(ready(Outcome::Broken(error)).boxed()).await;
        }
    });
    let writer = Writer { pending, ends_on_failure, stream_handle, _reading: reading };
    reply::of_frames(stream::unfold(Some(writer), Writer::next).flat_map(stream::iter))
}

async fn read(gate: &Gate, headers: &HeaderMap, mut messages: Messages, pending: &Sender<Pending>) -> Result<()> {
    let limit = SizeLimit::of_requests(&gate.engine);
    while let Ok(place) = pending.reserve().await
        && let Some((message, input_charge)) = messages.next(limit).await?
    {
        // Each time, since a stream can outlive its key.
        let caller = gate.authenticate(headers).await?;
        place.send(begin(gate.engine.clone(), caller, message, input_charge).await);
    }
    Ok(())
}

async fn begin(engine: Arc<Engine>, caller: Arc<Caller>, message: Bytes, input_charge: InputCharge) -> Pending {
    let call = match Call::read(message, input_charge).await {
        Ok(call) => call,
        Err(error) => return ready(Outcome::Failed(String::new(), error)).boxed(),
    };
    let id = call.id.clone();
    let version = match call.find_version(&engine, &caller).await {
        Ok(version) => version,
        Err(error) => return ready(Outcome::Failed(id, error)).boxed(),
    };
    let mut run = Box::pin(async move {
        let ran = without_panic(call.run(&engine, &caller, version, Kind::Streamed)).await;
        ran.map_or_else(|error| Outcome::Failed(id, error), Outcome::Answered)
    });
    // The first poll takes the request's place in its sequence, so it must come before the next request's, and tokio
    // must not cut it short.
    match poll!(unconstrained(&mut run)) {
        Poll::Ready(outcome) => ready(outcome).boxed(),
        Poll::Pending => {
            let mut task = JoinSet::new();
            task.spawn(run);
            task.join_all().map(|mut outcomes| outcomes.remove(0)).boxed()
        }
    }
}

struct Writer {
    pending: Receiver<Pending>,
    ends_on_failure: bool,
    stream_handle: Option<StreamHandle>,
    _reading: JoinSet<()>,
}

impl Writer {
    /// The next reply, or the status that ends the stream.
    async fn next(writer: Option<Self>) -> Option<(Vec<Frame<Bytes>>, Option<Self>)> {
        let mut writer = writer?;
        // This is not called while the client leaves its replies unread, which then counts as a stall.
        let _work = writer.stream_handle.as_ref().map(StreamHandle::work);
        let end = |error: Option<&Error>| Some((vec![Frame::trailers(reply::status(error))], None));
        let Some(pending) = writer.pending.recv().await else { return end(None) };
        let outcome = pending.await;
        if let Outcome::Failed(_, error) | Outcome::Broken(error) = &outcome {
            log_streamed_failure(error);
        }
        let parts = match outcome {
            Outcome::Answered(parts) => Ok(parts),
            Outcome::Failed(id, error) if !writer.ends_on_failure => {
                let infer_response = Some(empty_response(id, Kind::Streamed));
                reply::framed(&ModelStreamInferResponse { error_message: error.message, infer_response })
            }
            Outcome::Failed(_, error) | Outcome::Broken(error) => Err(error),
        };
        match parts {
            Ok(parts) => Some((parts.into_iter().map(Frame::data).collect(), Some(writer))),
            Err(error) => end(Some(&error)),
        }
    }
}
