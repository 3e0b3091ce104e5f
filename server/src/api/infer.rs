//! Inference over HTTP.

use std::fmt::Write;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::response::Builder;
use axum::http::{HeaderName, HeaderValue};
use axum::response::Response;
use bytes::Bytes;
use millrace_engine::Engine;
use millrace_engine::catalog::{Version, Which};
use millrace_engine::error::{Error, Result};
use millrace_engine::inference::Answer;
use millrace_engine::keys::Caller;
use millrace_engine::memory::{Decoded, InputCharge};

use super::State;
use super::body::{self, INLINE_BYTES, Received};
use super::error::ApiResult;
use super::extract::{ModelPath, Resolved, VersionPath, header};
use super::models::Binary;
use super::reply::{Parts, charged, joined_if_small};
use super::unanswered::Unanswered;
use crate::protocol::DecodedRequest;
use crate::wire::{self, Coding, InferRequest, InferResponse, ReplyForm};

const JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");
pub const SERVER_TIMING: HeaderName = HeaderName::from_static("server-timing");
const BINARY: HeaderValue = HeaderValue::from_static("application/octet-stream");
const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// Binary numbers are not even copied, but flags and text are walked.
const INLINE_BINARY_BYTES: usize = 1 << 20;
/// Smaller replies gain nothing, and Triton's client refuses to expand larger ones.
const COMPRESSED_SIZES: RangeInclusive<usize> = 1024..=32 << 20;

/// Run a model
///
/// A request that names no version follows the traffic weights. Binary tensors follow the JSON, both ways, and its
/// length is then in the `Inference-Header-Content-Length` header.
#[utoipa::path(
    post, path = "/v2/models/{name}/infer", tag = "inference", params(ModelPath), request_body = InferRequest,
    responses((
        status = 200, description = "The outputs",
        content((InferResponse = "application/json"), (Binary = "application/octet-stream")),
        headers(("Server-Timing" = String, description = "`queue;dur=MS, run;dur=MS`")),
    ))
)]
pub async fn infer(engine: State, Resolved(version, which): Resolved, request: Request) -> ApiResult<Response> {
    let mut unanswered = Unanswered::new(version, Instant::now());
    let (head, parts) = match answer(&engine, &mut unanswered.version, which, request).await {
        Ok((head, parts)) => (head, Ok(parts)),
        Err(error) => (Builder::new(), Err(error)),
    };
    Ok(head.body(unanswered.reply(parts)?.into_body()).expect("the headers are ASCII"))
}

/// Run one version of a model
#[utoipa::path(
    post, path = "/v2/models/{name}/versions/{version}/infer", tag = "inference", params(VersionPath),
    request_body = InferRequest,
    responses((
        status = 200, description = "The outputs",
        content((InferResponse = "application/json"), (Binary = "application/octet-stream")),
        headers(("Server-Timing" = String, description = "`queue;dur=MS, run;dur=MS`")),
    ))
)]
pub async fn infer_version(engine: State, resolved: Resolved, request: Request) -> ApiResult<Response> {
    infer(engine, resolved, request).await
}

async fn answer(
    engine: &Engine,
    version: &mut Arc<Version>,
    which: Option<Which>,
    request: Request,
) -> Result<(Builder, Parts)> {
    let caller = request.extensions().get::<Arc<Caller>>().cloned().expect("the guard admits every request");
    let accepted = header(request.headers(), ACCEPT_ENCODING).and_then(Coding::from_accept_encoding);
    let (mut decoded, form, input_charge) = read(engine, request, version.clone()).await?;
    decoded.inference.which = which;
    let encode = |answer| {
        drop(input_charge);
        reply(answer, form, accepted)
    };
    decoded.submit(engine, &caller, version, encode).await
}

async fn reply(mut answer: Answer, form: ReplyForm, accepted: Option<Coding>) -> Result<(Builder, Parts)> {
    let to_write = form.bytes_to_write(&answer.outputs);
    answer.charge.grow(to_write, "the reply (which is smaller with binary outputs)").await?;
    let is_heavy =
        to_write > INLINE_BYTES || (accepted.is_some() && answer.charge.bytes() >= *COMPRESSED_SIZES.start());
    let write = move || write(answer, &form, accepted);
    if is_heavy { tokio::task::spawn_blocking(write).await? } else { write() }
}

pub(super) async fn read(
    engine: &Engine,
    request: Request,
    version: Arc<Version>,
) -> Result<(DecodedRequest, ReplyForm, InputCharge)> {
    let (head, body) = request.into_parts();
    let coding = Coding::from_content_encoding(header(&head.headers, CONTENT_ENCODING).unwrap_or_default())?;
    let json_len = header(&head.headers, JSON_LENGTH).map(|text| {
        let invalid = |_| Error::invalid(format!("Inference-Header-Content-Length is {text:?}, which is not a length"));
        text.parse::<usize>().map_err(invalid)
    });
    let json_len = json_len.transpose()?;

    let received = Received::read(engine, body, coding, body::padding_to_align(json_len.unwrap_or(0))).await?;
    let len = received.body.received();
    let is_heavy = json_len.unwrap_or(len) > INLINE_BYTES || len > INLINE_BINARY_BYTES;
    let decode = move |body: Bytes, admit: &mut wire::Admit<'_>| {
        // Binary tensors stay in the body, and a body that is all JSON is freed once it is decoded.
        let freed = if json_len.is_none() { body.len() } else { 0 };
        Ok(Decoded { made: wire::decode(body, json_len, &version.signature, admit)?, freed })
    };
    let ((mut decoded, form), mut input_charge) = received.decode(is_heavy, decode).await?;
    decoded.inference.memory = Some(input_charge.hand_over());
    Ok((decoded, form, input_charge))
}

fn write(mut answer: Answer, form: &ReplyForm, accepted: Option<Coding>) -> Result<(Builder, Parts)> {
    let mut parts = form.encode(&answer.version.model, answer.version.number, &answer.outputs)?;
    let mut response = Response::builder().header(SERVER_TIMING, server_timing(answer.queued, answer.ran));
    response = match &parts[..] {
        [json, _, ..] => response.header(CONTENT_TYPE, BINARY).header(JSON_LENGTH, json.len()),
        _ => response.header(CONTENT_TYPE, JSON),
    };

    let size = |parts: &[Bytes]| parts.iter().map(Bytes::len).sum::<usize>();
    // With no room for the compressed copy, the reply goes as it is.
    if let Some(coding) = accepted
        && COMPRESSED_SIZES.contains(&size(&parts))
        && answer.charge.try_grow(Coding::bytes_to_compress(size(&parts)))
    {
        parts = vec![coding.compress(&parts)];
        response = response.header(CONTENT_ENCODING, coding.name());
    }
    let response = response.header(CONTENT_LENGTH, size(&parts));
    let parts = joined_if_small(parts).into_iter().map(|part| charged(part, &mut answer.charge));
    Ok((response, Parts::new(parts.collect())))
}

/// In milliseconds. Formatting floats would take a fiftieth of a small request's time.
pub fn server_timing(queued: Duration, ran: Duration) -> String {
    let [(queued, a), (ran, b)] = [queued, ran].map(|it| (it.as_millis() as u64, it.subsec_micros() % 1000));
    let mut text = String::with_capacity(48);
    write!(text, "queue;dur={queued}.{a:03}, run;dur={ran}.{b:03}").expect("a String accepts every write");
    text
}
