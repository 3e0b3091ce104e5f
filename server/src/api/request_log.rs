//! Gives each request an id and a span, and logs how it ended once its reply's body has.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header::CONTENT_LENGTH;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use axum::response::Response;
use bytes::Bytes;
use http_body::{Frame, SizeHint};
use millrace_engine::error::{Code, Error};
use millrace_engine::keys::{Caller, Permit};
use millrace_engine::trace::{KeyValue, Span};
use tracing::Level;

use super::body::cause;
use super::extract::header;
use super::operations::is_probe;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_ID_BYTES: usize = 128;
const MAX_LOGGED_BYTES: usize = 1024;

/// In a request's extensions. A route that changes what is stored sets it, and is then logged even if it succeeds.
#[derive(Clone, Default)]
pub struct ChangeMark(Arc<AtomicBool>);

impl ChangeMark {
    pub fn set(&self) {
        self.0.store(true, Relaxed);
    }
}

/// It is logged when it is dropped.
pub struct Exchange {
    id: HeaderValue,
    method: Method,
    uri: Uri,
    began: Instant,
    is_change: ChangeMark,
    status: Option<u16>,
    caller: Option<Arc<Caller>>,
    error: Option<Error>,
    ending: &'static str,
    pub span: Span,
    permit: Option<Arc<Permit>>,
}

impl Exchange {
    pub fn begin(request: &mut Request) -> Self {
        let given = request.headers().get(REQUEST_ID).filter(|id| is_sane(id.as_bytes())).cloned();
        let id = given.unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)).try_into().expect("hex is ASCII"));
        let is_change = ChangeMark::default();
        request.extensions_mut().insert(is_change.clone());
        // Probes, scrapes and the console's files would swamp the rest.
        let path = request.uri().path();
        let is_traced = (path.starts_with("/v") || path.starts_with("/inference.")) && !is_probe(path);
        let span = if is_traced { Span::of_request(|name| header(request.headers(), name)) } else { Span::default() };
        Self {
            span,
            permit: None,
            id,
            method: request.method().clone(),
            uri: request.uri().clone(),
            began: Instant::now(),
            is_change,
            status: None,
            caller: None,
            error: None,
            ending: "the client left",
        }
    }

    pub fn reply(mut self, mut response: Response) -> Response<Logged> {
        response.headers_mut().insert(REQUEST_ID, self.id.clone());
        self.status = Some(response.status().as_u16());
        self.note_grpc_status(response.headers());
        self.caller = response.extensions_mut().remove();
        self.permit = response.extensions_mut().remove();
        self.error = response.extensions_mut().remove();
        let unsent = header(response.headers(), CONTENT_LENGTH).and_then(|length| length.parse().ok());
        response.map(|body| {
            let mut logged = Logged { body, unsent, exchange: Some(self) };
            logged.end_if_sent();
            logged
        })
    }

    /// A call that fails at once has its status among its headers, and any other among its trailers.
    fn note_grpc_status(&self, headers: &HeaderMap) {
        self.span.describe(|| {
            let status = header(headers, "grpc-status").and_then(|status| status.parse::<i64>().ok());
            status.map(|status| KeyValue::new("rpc.grpc.status_code", status))
        });
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let error = self.error.as_ref();
        self.span.describe(|| {
            let status = self.status.map(|status| KeyValue::new("http.response.status_code", i64::from(status)));
            let key = self.caller.as_ref().map(|by| KeyValue::new("millrace.key", by.id.clone()));
            let id = self.id.to_str().ok().map(|id| KeyValue::new("millrace.request_id", id.to_owned()));
            [status, key, id, Some(KeyValue::new("millrace.ending", self.ending))].into_iter().flatten()
        });
        error.inspect(|error| self.span.note_failure(error.code));
        self.span.end();
        // A macro, since an event's level must be a constant.
        macro_rules! log {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    request_id = self.id.to_str().ok(),
                    trace_id = self.span.trace_id().map(tracing::field::display),
                    method = clip(self.method.as_str()),
                    path = clip(self.uri.path()),
                    status = self.status,
                    micros = self.began.elapsed().as_micros() as u64,
                    key = self.caller.as_ref().map(|by| &*by.id),
                    error = error.map(|error| clip(&error.message)),
                    "{}",
                    self.ending
                )
            };
        }
        match error.map(|error| error.code) {
            Some(Code::Internal) => log!(Level::ERROR),
            Some(Code::Unavailable | Code::DeadlineExceeded) => log!(Level::WARN),
            // A line for each would add to the overload.
            Some(Code::Overloaded) => log!(Level::DEBUG),
            Some(_) => log!(Level::INFO),
            None if self.is_change.0.load(Relaxed) => log!(Level::INFO),
            None => log!(Level::DEBUG),
        }
    }
}

/// A reply's body, which ends its exchange.
pub struct Logged {
    body: Body,
    /// A body with a declared length is not asked for more once it has given that much.
    unsent: Option<usize>,
    exchange: Option<Exchange>,
}

impl Logged {
    fn end_if_sent(&mut self) {
        if self.unsent == Some(0) || self.body.is_end_stream() {
            self.end(None);
        }
    }

    fn end(&mut self, failure: Option<Error>) {
        if let Some(mut exchange) = self.exchange.take() {
            exchange.ending = if failure.is_some() { "the reply was cut short" } else { "answered" };
            exchange.error = failure.or(exchange.error.take());
        }
    }
}

impl HttpBody for Logged {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let (Some(Ok(frame)), Some(exchange)) = (&frame, &self.exchange) {
            frame.trailers_ref().inspect(|trailers| exchange.note_grpc_status(trailers));
        }
        match frame.as_ref().map(|frame| frame.as_ref().map(Frame::data_ref)) {
            Some(Ok(Some(part))) => {
                self.unsent = self.unsent.map(|unsent| unsent.saturating_sub(part.len()));
                self.end_if_sent();
            }
            Some(Err(error)) => self.end(Some(cause(error).unwrap_or_else(|| Code::Internal.error(error.to_string())))),
            None | Some(Ok(None)) => self.end(None),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A stream's requests have no exchange of their own.
pub fn log_streamed_failure(error: &Error) {
    let message = clip(&error.message);
    match error.code {
        Code::Internal => tracing::error!(error = message, "a request in a stream failed"),
        Code::Overloaded => tracing::debug!(error = message, "a request in a stream failed"),
        _ => tracing::info!(error = message, "a request in a stream failed"),
    }
}

fn is_sane(id: &[u8]) -> bool {
    (1..=MAX_ID_BYTES).contains(&id.len())
        && id.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/+=@".contains(byte))
}

fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_LOGGED_BYTES)]
}
