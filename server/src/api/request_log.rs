//! Gives each request an id, and logs how it ended.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, Method, Uri};
use axum::response::Response;
use millrace_engine::error::{Code, Error};
use millrace_engine::keys::Caller;
use tracing::Level;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_ID_BYTES: usize = 128;
const MAX_LOGGED_BYTES: usize = 1024;

pub struct Exchange {
    id: HeaderValue,
    method: Method,
    uri: Uri,
    began: Instant,
    has_ended: bool,
}

impl Exchange {
    pub fn begin(request: &Request) -> Self {
        let given = request.headers().get(REQUEST_ID).filter(|id| is_sane(id.as_bytes())).cloned();
        let id = given.unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)).try_into().expect("hex is ASCII"));
        Self {
            id,
            method: request.method().clone(),
            uri: request.uri().clone(),
            began: Instant::now(),
            has_ended: false,
        }
    }

    pub fn end(mut self, mut response: Response) -> Response {
        self.has_ended = true;
        self.log(Some(&response));
        response.headers_mut().insert(REQUEST_ID, self.id.clone());
        response
    }

    fn log(&self, response: Option<&Response>) {
        let error = response.and_then(|response| response.extensions().get::<Error>());
        // A macro, since an event's level must be a constant.
        macro_rules! log {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    request_id = self.id.to_str().ok(),
                    method = clip(self.method.as_str()),
                    path = clip(self.uri.path()),
                    status = response.map(|response| response.status().as_u16()),
                    micros = self.began.elapsed().as_micros() as u64,
                    key = response.and_then(|response| response.extensions().get::<Arc<Caller>>()).map(|by| &*by.id),
                    error = error.map(|error| clip(&error.message)),
                    "{}",
                    if response.is_some() { "answered" } else { "the client left" }
                )
            };
        }
        match error.map(|error| error.code) {
            Some(Code::Internal) => log!(Level::ERROR),
            Some(Code::Unavailable | Code::DeadlineExceeded) => log!(Level::WARN),
            // A line for each would add to the overload.
            Some(Code::Overloaded) => log!(Level::DEBUG),
            Some(_) => log!(Level::INFO),
            None if !self.method.is_safe() && self.uri.path().starts_with("/v1/") => log!(Level::INFO),
            None => log!(Level::DEBUG),
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if !self.has_ended {
            self.log(None);
        }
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
