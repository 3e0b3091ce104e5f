//! A reply's body, which tells its connection whose turn it is: the server's to make a part, or the client's to read.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::HttpBody;
use bytes::Buf;
use http_body::{Frame, SizeHint};

use super::connection::{Activity, Unread, Work};

pub struct Reply<B> {
    body: B,
    activity: Arc<Activity>,
    /// Held while the next part is awaited. No part is asked for while the client leaves earlier ones unread.
    work: Option<Work>,
    /// Over HTTP/2 the connection's other streams may thrive while this one is not read.
    is_multiplexed: bool,
    unread: Option<Unread>,
}

impl<B> Reply<B> {
    pub fn new(body: B, activity: Arc<Activity>, is_multiplexed: bool) -> Self {
        Self { body, activity, work: None, is_multiplexed, unread: None }
    }
}

impl<B: HttpBody + Unpin> HttpBody for Reply<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let Self { body, activity, work, is_multiplexed, unread } = self.get_mut();
        let frame = Pin::new(body).poll_frame(context);
        *work = frame.is_pending().then(|| work.take().unwrap_or_else(|| Work::begin(activity)));
        *unread = match &frame {
            Poll::Ready(Some(Ok(frame))) if *is_multiplexed => {
                frame.data_ref().map(|part| Unread::begin(activity, part.remaining()))
            }
            _ => None,
        };
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
