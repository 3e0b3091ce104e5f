//! Writing a call's messages and its status.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use axum::response::Response;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http_body::Frame;
use http_body_util::StreamBody;
use millrace_engine::error::{Code, Error, Result};
use prost::Message;
use tonic::Status;

use crate::api::reply::{Parts, joined_if_small};

const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");
/// The `code` that the same error has over HTTP.
const ERROR_CODE: HeaderName = HeaderName::from_static("millrace-error-code");
/// When a client that has a retry policy is to try again.
const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
/// Clients drop a status of more than 8 KiB, and escaping can triple a message.
const MAX_MESSAGE_BYTES: usize = 2048;

/// Puts the prefix before the parts of a message.
pub fn frame(mut parts: Vec<Bytes>) -> Result<Parts> {
    let len: usize = parts.iter().map(Bytes::len).sum();
    let too_large = |_| Code::TooLarge.error("the reply is over 4 GiB, which gRPC cannot carry; use HTTP");
    let [a, b, c, d] = u32::try_from(len).map_err(too_large)?.to_be_bytes();
    parts.insert(0, Bytes::copy_from_slice(&[0, a, b, c, d]));
    Ok(Parts::new(joined_if_small(parts)))
}

pub fn framed(message: &impl Message) -> Result<Parts> {
    frame(vec![message.encode_to_vec().into()])
}

pub fn of(message: &impl Message) -> Response {
    framed(message).map_or_else(refusal, of_parts)
}

pub fn of_parts(parts: Parts) -> Response {
    of_frames(stream::iter(parts.map(Frame::data).chain([Frame::trailers(status(None))])))
}

pub fn of_frames(frames: impl Stream<Item = Frame<Bytes>> + Send + 'static) -> Response {
    respond(HeaderMap::new(), Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>))))
}

/// A call that fails before any message has its status among its headers.
pub fn refusal(error: Error) -> Response {
    let mut response = respond(status(Some(&error)), Body::empty());
    // For the log.
    response.extensions_mut().insert(error);
    response
}

fn respond(mut headers: HeaderMap, body: Body) -> Response {
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity,deflate,gzip"));
    let mut response = Response::new(body);
    *response.headers_mut() = headers;
    response
}

/// None is success.
pub fn status(error: Option<&Error>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let Some(Error { message, code, retry_after_seconds, .. }) = error else {
        headers.insert(Status::GRPC_STATUS, HeaderValue::from_static("0"));
        return headers;
    };
    let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
    Status::new(grpc_code(*code), message).add_header(&mut headers).expect("the message is escaped");
    headers.insert(ERROR_CODE, code.name().parse().expect("a code is a word"));
    if let Some(seconds) = retry_after_seconds.map(|seconds| u64::from(seconds.get())) {
        headers.extend([(RETRY_AFTER, seconds.into()), (PUSHBACK, (1000 * seconds).into())]);
    }
    headers
}

fn grpc_code(code: Code) -> tonic::Code {
    match code {
        Code::InvalidRequest
        | Code::ContextLengthExceeded
        | Code::InvalidProgram
        | Code::UnsupportedOperator
        | Code::ExecutionFailed => tonic::Code::InvalidArgument,
        Code::Unauthenticated => tonic::Code::Unauthenticated,
        Code::Forbidden => tonic::Code::PermissionDenied,
        Code::NotFound => tonic::Code::NotFound,
        Code::MethodNotAllowed => tonic::Code::Unimplemented,
        Code::Conflict => tonic::Code::FailedPrecondition,
        Code::TooLarge => tonic::Code::ResourceExhausted,
        // As Triton has it, so that clients try again.
        Code::Overloaded | Code::Unavailable => tonic::Code::Unavailable,
        Code::Internal => tonic::Code::Internal,
        Code::DeadlineExceeded => tonic::Code::DeadlineExceeded,
    }
}
