//! A reply's body, which tells its connection whose turn it is: the server's to make a part, or the client's to read.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::HttpBody;
use http_body::{Frame, SizeHint};

use super::connection::{Activity, Work};

pub struct Reply<B> {
    body: B,
    activity: Arc<Activity>,
    /// Held while the next part is awaited. No part is asked for while the client leaves earlier ones unread.
    work: Option<Work>,
}

impl<B> Reply<B> {
    pub fn new(body: B, activity: Arc<Activity>) -> Self {
        Self { body, activity, work: None }
    }
}

impl<B: HttpBody + Unpin> HttpBody for Reply<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let Self { body, activity, work } = self.get_mut();
        let frame = Pin::new(body).poll_frame(context);
        *work = frame.is_pending().then(|| work.take().unwrap_or_else(|| Work::begin(activity)));
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
