//! One connection, HTTP/1.1 or HTTP/2.
//!
//! One rule covers an idle connection, a head that never ends and a reply that is not read: no request is being worked
//! on, and nothing is being written. Reading counts for nothing, so trickling a head does not help.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::Duration;

use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Request, Version};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::net::TcpStream;
use tokio::time::{Instant, MissedTickBehavior};

use super::backlog::Backlogs;
use super::reply::Reply;
use super::socket::Socket;
use super::{Connections, StreamHandle, TICK, body, handshake};

/// What an HTTP/2 client may send ahead on one stream is on no ledger. So it is this divided by the number of such
/// clients, within the bounds.
const SHARED_WINDOW: u32 = 8 << 20;
const LEAST_STREAM_WINDOW: u32 = 128 << 10;
const MOST_STREAM_WINDOW: u32 = 2 << 20;
/// A connection's window is as large as this many streams'.
const WINDOWS: u32 = 4;
const MAX_FRAME_BYTES: u32 = 256 << 10;
/// An HTTP/1 connection keeps a buffer of up to this, which must hold a request's head.
const BUFFER_BYTES: usize = 64 << 10;
/// A gRPC client sends all its calls over one connection.
const MAX_STREAMS: u32 = 1024;
const LONGEST_PING_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Default)]
pub struct Activity {
    working: AtomicUsize,
    has_progressed: AtomicBool,
    pub(super) backlogs: Backlogs,
}

impl Activity {
    pub fn note_progress(&self) {
        self.has_progressed.store(true, Relaxed);
    }

    fn is_working(&self) -> bool {
        self.working.load(Relaxed) > 0
    }
}

/// Counts a connection among those with HTTP/2's windows, until it ends or turns out to speak HTTP/1.
struct Http2Count<'a> {
    count: &'a AtomicU32,
    is_counted: AtomicBool,
}

impl<'a> Http2Count<'a> {
    /// Also gives the connection's stream window.
    fn join(count: &'a AtomicU32) -> (Self, u32) {
        let window = SHARED_WINDOW / (count.fetch_add(1, Relaxed) + 1);
        (Self { count, is_counted: AtomicBool::new(true) }, window.clamp(LEAST_STREAM_WINDOW, MOST_STREAM_WINDOW))
    }

    fn leave(&self) {
        if self.is_counted.swap(false, Relaxed) {
            self.count.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for Http2Count<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}

/// A request that is being worked on.
pub struct Work(Arc<Activity>);

impl Work {
    pub(super) fn begin(activity: &Arc<Activity>) -> Self {
        activity.working.fetch_add(1, Relaxed);
        Self(activity.clone())
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        self.0.note_progress();
        self.0.working.fetch_sub(1, Relaxed);
    }
}

pub async fn serve(all: &Arc<Connections>, stream: TcpStream) {
    // A connection that refuses this is already broken, as its first read will show.
    let _ = stream.set_nodelay(true);
    let accepted = match &all.tls {
        // Boxed, so that a connection does not keep the handshake's state.
        Some(tls) => Box::pin(handshake::accept(all, tls, stream)).await,
        None => Some((Box::new(stream) as _, None)),
    };
    let Some((stream, cleartext)) = accepted else { return };
    let activity = Arc::new(Activity::default());
    let (http2, stream_window) = Http2Count::join(&all.http2);
    let service = service_fn(|mut request: Request<Incoming>| {
        let is_http1 = request.version() < Version::HTTP_2;
        if is_http1 {
            http2.leave();
        }
        let (stream_handle, work) = (StreamHandle::new(all), Work::begin(&activity));
        request.extensions_mut().insert(stream_handle.clone());
        if let Some(cleartext) = cleartext {
            request.extensions_mut().insert(cleartext);
        }
        async move {
            let all = stream_handle.all();
            let mut response = all.api.answer(request.map(|body| body::timed(body, stream_handle.clone()))).await;
            if is_http1 && all.draining_since.get().is_some() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            let activity = work.0.clone();
            drop(work);
            Ok::<_, Infallible>(response.map(|body| Reply::new(body, activity, !is_http1)))
        }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(BUFFER_BYTES);
    builder
        .http2()
        .initial_stream_window_size(stream_window)
        .initial_connection_window_size(WINDOWS * stream_window)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        .timer(TokioTimer::new())
        // Finds the dead peer of a silent stream. An idle connection is closed before its first ping.
        .keep_alive_interval(all.idle_timeout.saturating_add(TICK).saturating_mul(4).min(LONGEST_PING_INTERVAL));
    let socket = TokioIo::new(Socket { stream, activity: activity.clone() });
    let mut connection = pin!(builder.serve_connection(socket, service));

    let mut ticks = tokio::time::interval_at(Instant::now() + TICK, TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // How long nothing has happened, and how long nothing has been worked on.
    let (mut quiet, mut unworked, mut is_closing) = (Duration::ZERO, Duration::ZERO, false);
    loop {
        tokio::select! {
            biased;
            // An error here is the client's, and ends only its own connection.
            _ = connection.as_mut() => return,
            _ = ticks.tick() => {}
        }
        let (is_working, has_progressed) = (activity.is_working(), activity.has_progressed.swap(false, Relaxed));
        quiet = if is_working || has_progressed { Duration::ZERO } else { quiet + TICK };
        unworked = if is_working { Duration::ZERO } else { unworked + TICK };
        let has_stalled = quiet.max(activity.backlogs.tick()) > all.patience();
        // A reply that was made late in a stop still gets a moment to be read.
        let holds_up_a_stop = all.is_overdue() && unworked > all.patience().min(all.drain_timeout).max(TICK);
        if (has_stalled || holds_up_a_stop) && is_closing {
            return;
        }
        if !is_closing && (has_stalled || all.is_past_grace()) {
            is_closing = true;
            connection.as_mut().graceful_shutdown();
        }
    }
}
