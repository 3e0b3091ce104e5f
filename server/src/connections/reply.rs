//! A reply's body, which tells its connection whose turn it is: the server's to make a part, or the client's to read.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::HttpBody;
use bytes::Bytes;
use http_body::{Frame, SizeHint};

use super::backlog::{Backlog, Part};
use super::connection::{Activity, Work};

pub struct Reply<B> {
    body: B,
    activity: Arc<Activity>,
    /// Held while the next part is awaited. No part is asked for while the client leaves earlier ones unread.
    work: Option<Work>,
    backlog: Option<Arc<Backlog>>,
}

impl<B> Reply<B> {
    pub fn new(body: B, activity: Arc<Activity>, is_multiplexed: bool) -> Self {
        Self { body, backlog: is_multiplexed.then(|| activity.backlogs.add()), activity, work: None }
    }
}

impl<B: HttpBody<Data = Bytes> + Unpin> HttpBody for Reply<B> {
    type Data = Part;
    type Error = B::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Part>, B::Error>>> {
        let Self { body, activity, work, backlog } = self.get_mut();
        let frame = Pin::new(body).poll_frame(context);
        *work = frame.is_pending().then(|| work.take().unwrap_or_else(|| Work::begin(activity)));
        frame.map_ok(|frame| frame.map_data(|bytes| Part::new(bytes, backlog.clone())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
