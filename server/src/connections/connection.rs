//! One connection, HTTP/1.1 or HTTP/2.
//!
//! One rule covers an idle connection, a head that never ends and a reply that is not read: no request is being worked
//! on, and nothing is being written. Reading counts for nothing, so trickling a head does not help.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Request, Version};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::net::TcpStream;
use tokio::time::{Instant, MissedTickBehavior};

use super::socket::Socket;
use super::{Connections, StreamHandle, TICK, body};
use crate::api;

/// What an HTTP/2 client may send ahead: on one stream, and in all.
const STREAM_WINDOW: u32 = 2 << 20;
const CONNECTION_WINDOW: u32 = 8 << 20;
const MAX_FRAME_BYTES: u32 = 256 << 10;
/// A gRPC client sends all its calls over one connection.
const MAX_STREAMS: u32 = 1024;
const LONGEST_PING_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Default)]
pub struct Activity {
    working: AtomicUsize,
    has_progressed: AtomicBool,
}

impl Activity {
    pub fn note_progress(&self) {
        self.has_progressed.store(true, Relaxed);
    }

    fn was_quiet_since_last_asked(&self) -> bool {
        !self.has_progressed.swap(false, Relaxed) && self.working.load(Relaxed) == 0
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
    let activity = Arc::new(Activity::default());
    let service = service_fn(|mut request: Request<Incoming>| {
        let stream_handle = api::is_stream(&request).then(|| StreamHandle::new(all, &activity));
        if let Some(stream_handle) = &stream_handle {
            request.extensions_mut().insert(stream_handle.clone());
        }
        let (all, work) = (all.clone(), Work::begin(&activity));
        async move {
            let is_http1 = request.version() < Version::HTTP_2;
            let mut response = all.api.answer(request.map(|incoming| body::timed(incoming, &all, stream_handle))).await;
            if is_http1 && all.draining_since.get().is_some() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            drop(work);
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http2()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        .timer(TokioTimer::new())
        // Finds the dead peer of a silent stream. An idle connection is closed before its first ping.
        .keep_alive_interval(all.idle_timeout.saturating_add(TICK).saturating_mul(4).min(LONGEST_PING_INTERVAL));
    let socket = TokioIo::new(Socket { stream, activity: activity.clone() });
    let mut connection = pin!(builder.serve_connection(socket, service));

    let mut ticks = tokio::time::interval_at(Instant::now() + TICK, TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut quiet, mut is_closing) = (Duration::ZERO, false);
    loop {
        tokio::select! {
            biased;
            // An error here is the client's, and ends only its own connection.
            _ = connection.as_mut() => return,
            _ = ticks.tick() => {}
        }
        quiet = if activity.was_quiet_since_last_asked() { quiet + TICK } else { Duration::ZERO };
        let has_stalled = quiet > all.patience();
        if has_stalled && is_closing {
            return;
        }
        if !is_closing && (has_stalled || all.is_past_grace()) {
            is_closing = true;
            connection.as_mut().graceful_shutdown();
        }
    }
}
