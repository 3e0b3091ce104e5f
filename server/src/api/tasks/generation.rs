//! A generated reply, whole or as a stream of events, for OpenAI's chat and plain completions alike.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use millrace_checkpoints::Task;
use millrace_engine::admitted::{Admitted, Timing};
use millrace_engine::error::{Error, Result};
use millrace_engine::generator::{Event, Stream};
use millrace_engine::keys::{Caller, Quota};
use millrace_engine::memory::Kind;
use millrace_generation::{Delta, Vocabulary};
use millrace_tasks::Answered;
use millrace_tasks::generate::{self, Started};
use serde::Serialize;
use utoipa::ToSchema;

use super::Call;
use super::openai::OpenAiError;
use super::options::{GenerationOptions, Particulars};
use crate::api::error::ApiResult;
use crate::api::request_log::log_streamed_failure;
use crate::api::unanswered::Unanswered;
use crate::connections::StreamHandle;

/// What a whole reply holds for a token beside its text, and for each of the likeliest tokens in its place.
const EVENT_BYTES: usize = 16;
const LOGPROB_BYTES: usize = 192;
/// Events that are ready go out together, up to about this much.
const WRITE_BYTES: usize = 16 << 10;

/// How a route writes its choices.
pub trait Form: Send + 'static {
    type Choice: Serialize + Send + 'static;
    type Piece: Serialize;

    const ID_PREFIX: &'static str;
    const OBJECT: &'static str;
    const CHUNK_OBJECT: &'static str;

    /// For a stream: the pieces that an event adds to its choice, each of which is a chunk.
    fn pieces(&mut self, event: Event, vocabulary: &Vocabulary) -> Vec<Self::Piece>;

    /// For a whole reply.
    fn add(&mut self, event: Event, vocabulary: &Vocabulary);

    fn choices(self) -> Vec<Self::Choice>;
}

#[derive(Serialize)]
struct Reply<T> {
    id: Arc<str>,
    object: &'static str,
    created: u64,
    model: Arc<str>,
    choices: Vec<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<GenerationUsage>>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct GenerationUsage {
    prompt_tokens: usize,
    /// An end token counts.
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct PromptTokensDetails {
    /// Those that an earlier request with the same key had computed.
    cached_tokens: usize,
}

/// A reply that is under way.
struct Writer<F> {
    form: F,
    first: Option<Event>,
    stream: Stream,
    vocabulary: Arc<Vocabulary>,
    head: Reply<()>,
    choices: usize,
    usage: GenerationUsage,
    queued: Duration,
    quota: Arc<Quota>,
    /// By sequence, the generated tokens that the quota has been told of.
    counted: Vec<usize>,
}

impl<F: Form> Writer<F> {
    async fn next(&mut self) -> Option<Result<Event>> {
        let event = if self.first.is_some() { self.first.take().map(Ok) } else { self.stream.next().await };
        event.map(|event| event.inspect(|event| self.count(event)))
    }

    fn ready(&mut self) -> Option<Result<Event>> {
        self.stream.ready().map(|event| event.inspect(|event| self.count(event)))
    }

    fn count(&mut self, event: &Event) {
        self.quota
            .count_tokens(event.generated - std::mem::replace(&mut self.counted[event.sequence], event.generated));
        if event.output.finish_reason().is_some() {
            self.usage.completion_tokens += event.generated;
            self.usage.total_tokens += event.generated;
            // A prompt's other choices reuse the work of its first.
            self.usage.prompt_tokens_details.cached_tokens +=
                if event.sequence.is_multiple_of(self.choices) { event.cached } else { 0 };
        }
    }

    /// Once the last event has come.
    fn count_run(&self, request: &Unanswered) -> Timing {
        let (queued, ran) = (self.queued, request.arrived.elapsed().saturating_sub(self.queued));
        request.version.computed(&request.span, 1, queued, ran);
        Timing { queued, ran }
    }
}

impl Reply<()> {
    fn with<T>(&self, object: &'static str, choices: Vec<T>, usage: Option<Option<GenerationUsage>>) -> Reply<T> {
        Reply { id: self.id.clone(), object, created: self.created, model: self.model.clone(), choices, usage }
    }
}

/// `form` is given the prompts' tokens.
pub(super) async fn answer<F: Form>(
    mut call: Call<'_>,
    (caller, connection): (&Caller, StreamHandle),
    options: &GenerationOptions,
    particulars: Result<Particulars>,
    form: impl FnOnce(&[Vec<u32>], &Vocabulary) -> F,
) -> ApiResult<Response> {
    let particulars = &particulars;
    let start = |request: Admitted| async move {
        let particulars = particulars.as_ref().map_err(Error::clone)?;
        let asked = options.asked(generate::default_sampling(&request)?, particulars)?;
        generate::start(&request, caller, &particulars.prompts, asked).await
    };
    let Started { first, stream, prompts, vocabulary } = match call.admit(&[Task::Generate], start).await {
        Ok(started) => started,
        Err(error) => return call.reply::<()>(Err(error)).await,
    };
    let prompt_tokens = prompts.iter().map(Vec::len).sum();
    let queued = first.began.saturating_duration_since(call.request.arrived);
    let writer = Writer {
        quota: caller.quota.clone(),
        counted: vec![0; prompts.len() * options.choices()],
        form: form(&prompts, &vocabulary),
        first: Some(first),
        stream,
        vocabulary,
        head: Reply {
            id: format!("{}-{:032x}", F::ID_PREFIX, fastrand::u128(..)).into(),
            object: F::OBJECT,
            created: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            model: call.request.version.model.as_str().into(),
            choices: Vec::new(),
            usage: None,
        },
        choices: options.choices(),
        usage: GenerationUsage { prompt_tokens, total_tokens: prompt_tokens, ..GenerationUsage::default() },
        queued,
    };
    if !options.stream {
        let whole = whole(writer, &call, &connection).await;
        return call.reply(whole).await;
    }
    let (has_usage, request) = (options.streams_usage(), call.request);
    let events = Events { writer, connection, has_usage, request, has_ended: false };
    let body = futures_util::stream::unfold(events, |mut events| async {
        events.next().await.map(|part| (Ok::<_, Infallible>(part), events))
    });
    // The last asks a proxy such as nginx not to gather the events.
    let headers = [
        (CONTENT_TYPE.as_str(), "text/event-stream"),
        (CACHE_CONTROL.as_str(), "no-cache"),
        ("x-accel-buffering", "no"),
    ];
    Ok((headers, Body::from_stream(body)).into_response())
}

async fn whole<F: Form>(
    mut writer: Writer<F>,
    call: &Call<'_>,
    connection: &StreamHandle,
) -> Result<Answered<Reply<F::Choice>>> {
    let mut charge = call.engine.ledger.nothing();
    // The generator must not wait for this room, which only its own progress frees.
    charge.set_kind(Kind::Waiting);
    while let Some(event) = writer.next().await.transpose()? {
        connection.check_not_overdue()?;
        let text = |delta: &Delta| match delta {
            Delta::Content(text) | Delta::Reasoning(text) | Delta::ToolArguments { text, .. } => text.len(),
            Delta::ToolCall { name, .. } => name.len(),
        };
        let logprobs = event.output.logprobs.as_ref().map_or(0, |logprobs| 1 + logprobs.top.len());
        let bytes = EVENT_BYTES + 2 * event.output.deltas.iter().map(text).sum::<usize>() + LOGPROB_BYTES * logprobs;
        charge.grow(bytes, "the reply").await?;
        writer.form.add(event, &writer.vocabulary);
    }
    let timing = writer.count_run(&call.request);
    let Writer { form, head, usage, .. } = writer;
    Ok(Answered {
        value: head.with(F::OBJECT, form.choices(), Some(Some(usage))),
        tokens: usage.total_tokens,
        charge,
        timing,
    })
}

/// Server-sent events. The request is counted in its version's metrics when they end, or their client leaves.
struct Events<F> {
    writer: Writer<F>,
    connection: StreamHandle,
    has_usage: bool,
    request: Unanswered,
    /// Whether the last has been written.
    has_ended: bool,
}

impl<F: Form> Events<F> {
    async fn next(&mut self) -> Option<Bytes> {
        let mut text = Vec::new();
        while text.is_empty() && !self.has_ended {
            let mut event = self.writer.next().await;
            while let Some(next) = event.take() {
                match self.connection.check_not_overdue().and(next) {
                    Ok(next) => self.write(&mut text, next),
                    Err(error) => self.finish(&mut text, Err(error)),
                }
                event = (text.len() < WRITE_BYTES && !self.has_ended).then(|| self.writer.ready()).flatten();
            }
            // With the last event, since a client may leave as soon as it has that.
            if !self.has_ended && self.writer.stream.has_ended() {
                self.finish(&mut text, Ok(()));
            }
        }
        (!text.is_empty()).then(|| text.into())
    }

    fn write(&mut self, text: &mut Vec<u8>, event: Event) {
        for piece in self.writer.form.pieces(event, &self.writer.vocabulary) {
            write_event(text, &self.writer.head.with(F::CHUNK_OBJECT, vec![piece], self.has_usage.then_some(None)));
        }
    }

    /// A stream that merely ended would look complete, so a failure is an event. The request is counted before the last
    /// part goes, so that a client which has its answer finds it counted.
    fn finish(&mut self, text: &mut Vec<u8>, outcome: Result<()>) {
        match outcome {
            Err(error) => {
                log_streamed_failure(&error);
                self.request.span.note_failure(error.code);
                self.request.fail(&error);
                write_event(text, &OpenAiError::from(error));
            }
            Ok(()) => {
                self.writer.count_run(&self.request);
                self.request.succeed();
                if self.has_usage {
                    let usage = Some(Some(self.writer.usage));
                    write_event(text, &self.writer.head.with::<()>(F::CHUNK_OBJECT, Vec::new(), usage));
                }
            }
        }
        text.extend_from_slice(b"data: [DONE]\n\n");
        self.has_ended = true;
    }
}

fn write_event(text: &mut Vec<u8>, data: &impl Serialize) {
    text.extend_from_slice(b"data: ");
    serde_json::to_writer(&mut *text, data).expect("an event is plain data");
    text.extend_from_slice(b"\n\n");
}

/// JSON has no minus infinity, and OpenAI writes this for it.
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// A token that is part of a character is spelt by its bytes, as OpenAI does, so that no two have one name.
pub fn spelling(vocabulary: &Vocabulary, token: u32) -> String {
    let bytes = vocabulary.bytes(token);
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), String::from)
}
