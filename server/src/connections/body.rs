//! A request's body that fails if it stalls, only trickles, or holds up a stop.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::BoxError;
use axum::body::{Body, HttpBody};
use bytes::Bytes;
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;
use tokio::time::{Instant, Sleep};

use super::{StreamHandle, TICK};

/// Each byte makes up for this much waiting, so a body must average 1 kB a second.
pub const CREDIT_PER_BYTE: Duration = Duration::from_millis(1);

pub fn timed(body: Incoming, stream_handle: StreamHandle) -> Body {
    if body.is_end_stream() {
        return Body::empty();
    }
    Body::new(Timed { body, stream_handle, tick: None, waited: Duration::ZERO })
}

struct Timed {
    body: Incoming,
    stream_handle: StreamHandle,
    tick: Option<Pin<Box<Sleep>>>,
    /// Counted in ticks while a reader waits, so the time that the server itself takes adds next to nothing.
    waited: Duration,
}

impl HttpBody for Timed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, stream_handle, tick, waited } = self.get_mut();
        if let Poll::Ready(frame) = Pin::new(body).poll_frame(context) {
            let bytes = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()).map_or(0, Bytes::len);
            *waited = waited.saturating_sub(CREDIT_PER_BYTE * bytes as u32);
            return Poll::Ready(frame.map(|frame| frame.map_err(Into::into)));
        }
        let all = stream_handle.all();
        let tick = tick.get_or_insert_with(|| Box::pin(tokio::time::sleep(TICK)));
        while *waited <= all.patience() {
            ready!(tick.as_mut().poll(context));
            tick.as_mut().reset(Instant::now() + TICK);
            *waited += TICK;
            stream_handle.check_not_overdue()?;
            if stream_handle.is_resting() {
                if all.is_past_grace() {
                    break;
                } else if !all.is_crowded() {
                    *waited = Duration::ZERO;
                }
            }
        }
        Poll::Ready(Some(Err("it stalled, or came at under 1 kB a second, for longer than --idle-timeout".into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
