//! A stream of inferences. They run side by side, so that they batch, and are answered in the order that they came.
//! A request may have any number of replies, which are sent as they come, ahead of those of later requests.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use axum::http::HeaderMap;
use axum::response::Response;
use bytes::Bytes;
use futures_util::future::ready;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt, poll, stream};
use http_body::Frame;
use millrace_engine::Engine;
use millrace_engine::error::{Code, Error, Result};
use millrace_engine::keys::Caller;
use millrace_engine::trace::Span;
use tokio::sync::mpsc::{self, Sender};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::task::coop::unconstrained;
use tokio::time::timeout;

use super::frames::Messages;
use super::infer::{Call, Kind, empty_response};
use super::{reply, without_panic};
use crate::api::access::Gate;
use crate::api::body::{Received, SizeLimit};
use crate::api::extract::header;
use crate::api::reply::Parts;
use crate::api::request_log::log_streamed_failure;
use crate::connections::StreamHandle;
use crate::protocol::messages::ModelStreamInferResponse;

/// With this many requests unanswered, a stream is read no further.
const WINDOW: usize = 128;
/// A reply cannot go before earlier ones. After so long, their requests may be waiting for its memory.
const LONG_WAIT: Duration = Duration::from_secs(1);
/// A failure is on no ledger, so it keeps no more of its request's id.
const MAX_FAILED_ID_BYTES: usize = 4 << 10;

enum Outcome {
    Answered(Parts),
    /// One request failed, and this is its id.
    Failed(String, Error),
    /// The stream cannot go on.
    Broken(Error),
}

/// One request's replies. Dropping them stops it.
type Replies = BoxStream<'static, Outcome>;

fn only(outcome: Outcome) -> Replies {
    stream::once(ready(outcome)).boxed()
}

pub fn open(gate: Arc<Gate>, headers: HeaderMap, messages: Messages, stream_handle: StreamHandle) -> Response {
    let ends_on_failure = header(&headers, "triton_grpc_error") == Some("true");
    let (sender, mut requests) = mpsc::channel(WINDOW);
    let mut reading = JoinSet::new();
    let span = Span::current();
    reading.spawn(async move {
        if let Err(error) = without_panic(read(&gate, &headers, messages, &stream_handle, &sender, &span)).await {
            span.note_failure(error.code);
            // This fails only if the client has left.
            let _ = sender.send(only(Outcome::Broken(error))).await;
        }
    });
    let requests = stream::poll_fn(move |context| {
        let _stops_with_the_reply = &reading;
        requests.poll_recv(context)
    });
    reply::of_frames(write(requests.flatten().boxed(), ends_on_failure))
}

async fn read(
    gate: &Gate,
    headers: &HeaderMap,
    mut messages: Messages,
    stream_handle: &StreamHandle,
    requests: &Sender<Replies>,
    span: &Span,
) -> Result<()> {
    let limit = SizeLimit::of_requests(&gate.engine);
    let (_, mut earlier) = oneshot::channel();
    while let Ok(place) = requests.reserve().await
        && messages.has_next(stream_handle).await?
    {
        // Each time, since a stream can outlive its key.
        let caller = gate.authenticate(headers).await?;
        // A limit ends the stream: the request's id is not known yet, and a sequence's later steps must not run.
        let (mut permit, span) = (caller.quota.admit()?, span.child());
        span.name(|| "ModelStreamInfer request".into());
        let replies =
            begin(gate.engine.clone(), caller, messages.read(limit).await?, &mut earlier, span.clone()).await?;
        let end = move |mut outcome| {
            match (&mut outcome, permit.take()) {
                (Outcome::Answered(parts), permit) => parts.hold(permit),
                (Outcome::Failed(_, error) | Outcome::Broken(error), _) => span.note_failure(error.code),
            }
            span.end();
            outcome
        };
        place.send(replies.map(end).boxed());
    }
    Ok(())
}

/// `earlier` closes once the requests so far have all been run.
async fn begin(
    engine: Arc<Engine>,
    caller: Arc<Caller>,
    message: Received,
    earlier: &mut oneshot::Receiver<()>,
    span: Span,
) -> Result<Replies> {
    let is_compressed = message.coding.is_some();
    let call = match Call::read(message).await {
        Ok(call) => call,
        // As when a message is over a limit before it is expanded.
        Err(error) if is_compressed && error.code == Code::TooLarge => return Err(error),
        // Its id was never read, so the client could not tell which request to send again.
        Err(error) if matches!(error.code, Code::Overloaded | Code::Unavailable) => return Err(error),
        Err(error) => return Ok(only(Outcome::Failed(String::new(), error))),
    };
    let id = call.id[..call.id.floor_char_boundary(MAX_FAILED_ID_BYTES)].to_owned();
    let version = match span.around(pin!(call.find_version(&engine, &caller))).await {
        Ok(version) => version,
        Err(error) => return Ok(only(Outcome::Failed(id, error))),
    };
    let (has_run, these) = oneshot::channel();
    let mut earlier = std::mem::replace(earlier, these);
    let mut run = Box::pin(async move {
        let ran = span.around(pin!(without_panic(call.run(&engine, &caller, version, Kind::Streamed)))).await;
        if timeout(LONG_WAIT, &mut earlier).await.is_err() {
            let _stalled = engine.ledger.stall(ran.as_ref().map_or(0, Parts::size_bytes));
            let _ = earlier.await;
        }
        drop(has_run);
        ran.map_or_else(|error| Outcome::Failed(id, error), Outcome::Answered)
    });
    // The first poll takes the request's place in its sequence, so it must come before the next request's, and tokio
    // must not cut it short.
    Ok(match poll!(unconstrained(&mut run)) {
        Poll::Ready(outcome) => only(outcome),
        Poll::Pending => {
            let mut task = JoinSet::new();
            task.spawn(run);
            task.join_all().map(stream::iter).flatten_stream().boxed()
        }
    })
}

/// Each reply's message, and then the status that ends the stream.
fn write(replies: Replies, ends_on_failure: bool) -> impl Stream<Item = Frame<Bytes>> {
    let next = move |replies: Option<Replies>| async move {
        let mut replies = replies?;
        let (parts, status) = match replies.next().await.map(|outcome| message(outcome, ends_on_failure)).transpose() {
            Ok(Some(parts)) => (Some(parts), None),
            ended => (None, Some(Frame::trailers(reply::status(ended.err().as_ref())))),
        };
        let rest = status.is_none().then_some(replies);
        Some((stream::iter(parts.into_iter().flatten().map(Frame::data).chain(status)), rest))
    };
    stream::unfold(Some(replies), next).flatten()
}

/// An error ends the stream.
fn message(outcome: Outcome, ends_on_failure: bool) -> Result<Parts> {
    if let Outcome::Failed(_, error) | Outcome::Broken(error) = &outcome {
        log_streamed_failure(error);
    }
    match outcome {
        Outcome::Answered(parts) => Ok(parts),
        Outcome::Failed(id, error) if !ends_on_failure => {
            let infer_response = Some(empty_response(id, Kind::Streamed));
            reply::framed(&ModelStreamInferResponse { error_message: error.message, infer_response })
        }
        Outcome::Failed(_, error) | Outcome::Broken(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_request_s_replies_go_out_as_they_come_and_before_the_next_request_s() {
        let answer = |text: &'static str| Outcome::Answered(Parts::new(vec![text.into()]));
        let (first, mut replies) = mpsc::channel(1);
        let requests = [stream::poll_fn(move |context| replies.poll_recv(context)).boxed(), only(answer("next"))];
        let mut frames = pin!(write(stream::iter(requests).flatten().boxed(), false));
        for text in ["one", "two", "three"] {
            assert!(poll!(frames.next()).is_pending());
            assert!(first.send(answer(text)).await.is_ok());
            assert_eq!(frames.next().await.unwrap().into_data().unwrap(), text);
        }
        drop(first);
        assert_eq!(frames.next().await.unwrap().into_data().unwrap(), "next");
        assert_eq!(frames.next().await.unwrap().into_trailers().unwrap()["grpc-status"], "0");
        assert!(frames.next().await.is_none());
    }
}
