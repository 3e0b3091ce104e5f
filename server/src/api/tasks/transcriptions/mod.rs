//! OpenAI's transcriptions.

mod form;
mod plain;

use std::sync::Arc;

use axum::Extension;
use axum::extract::Request;
use axum::response::Response;
use bytes::Bytes;
use millrace_checkpoints::Task;
use millrace_engine::error::{Error, Result};
use millrace_engine::keys::Caller;
use millrace_tasks::Answered;
use millrace_tasks::transcribe::{self, Options, Transcript};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use self::plain::Plain;
use super::Call;
use super::body::Unsupported;
use crate::api::error::ApiResult;
use crate::api::{Calling, State};
use crate::connections::StreamHandle;

/// OpenAI's newer models take the first seven, and other servers the rest.
const UNSUPPORTED: &[Unsupported] = &[
    Unsupported::unless("chunking_strategy", "\"auto\""),
    Unsupported::new("include"),
    Unsupported::new("keywords"),
    Unsupported::new("known_speaker_names"),
    Unsupported::new("known_speaker_references"),
    Unsupported::new("languages"),
    Unsupported::unless("stream", "false"),
    Unsupported::unless("beam_size", "1"),
    Unsupported::unless("best_of", "1"),
    Unsupported::unless("diarize", "false"),
    Unsupported::unless("frequency_penalty", "0"),
    Unsupported::new("hotwords"),
    Unsupported::new("max_completion_tokens"),
    Unsupported::unless("min_p", "0"),
    Unsupported::unless("n", "1"),
    Unsupported::unless("presence_penalty", "0"),
    Unsupported::unless("repetition_penalty", "1"),
    Unsupported::unless("task", "\"transcribe\""),
    Unsupported::new("to_language"),
    Unsupported::new("top_k"),
    Unsupported::unless("top_p", "1"),
    Unsupported::unless("translate", "false"),
    Unsupported::unless("use_beam_search", "false"),
    Unsupported::unless("vad_filter", "false"),
    Unsupported::unless("word_timestamps", "false"),
];

/// Parts may come in any order. One that is empty is absent.
#[derive(Deserialize, ToSchema)]
pub struct TranscriptionRequest {
    /// WAV, MP3, FLAC, Ogg, M4A, MP4, WebM, AAC or AIFF, of up to 4 hours. It is told by its content.
    #[serde(rename = "file")]
    #[schema(value_type = String, format = Binary, required)]
    _file: Option<IgnoredAny>,
    /// `NAME` or `NAME:VERSION`.
    model: String,
    /// A code such as `en`, or an English name. By default it is detected.
    #[schema(nullable = false, example = "")]
    language: Option<String>,
    /// Text that the speech is taken to follow, for its spellings and style. Whisper reads its last 223 tokens.
    #[schema(value_type = Option<String>, nullable = false, example = "")]
    prompt: Option<Arc<str>>,
    #[serde(default)]
    response_format: TranscriptFormat,
    /// 0 picks the likeliest token.
    #[serde(default)]
    #[schema(minimum = 0, maximum = 2, default = 0)]
    temperature: f32,
    /// Makes a temperature's draws repeatable.
    #[schema(nullable = false)]
    seed: Option<i64>,
    /// Only `segment`.
    #[serde(default)]
    #[schema(example = json!([]))]
    timestamp_granularities: Vec<String>,
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum TranscriptFormat {
    #[default]
    Json,
    Text,
    VerboseJson,
    Srt,
    Vtt,
}

/// All but `text` are only in `verbose_json`.
#[derive(Default, Serialize, ToSchema)]
pub struct Transcription {
    text: String,
    /// Its English name, in lower case, or `unknown` for digital silence.
    #[serde(skip_serializing_if = "Option::is_none")]
    language: Option<String>,
    /// In seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    duration: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    segments: Option<Vec<TranscriptionSegment>>,
}

/// The last three figures are those of its whole window of 30 seconds.
#[derive(Serialize, ToSchema)]
pub struct TranscriptionSegment {
    id: usize,
    /// Where its window starts, in hundredths of a second.
    seek: usize,
    /// In seconds.
    start: f64,
    end: f64,
    text: String,
    tokens: Vec<u32>,
    temperature: f32,
    avg_logprob: f32,
    compression_ratio: f32,
    no_speech_prob: f32,
}

impl Transcription {
    fn brief(transcript: Transcript) -> Self {
        Self { text: transcript.text().trim().into(), ..Self::default() }
    }

    fn verbose(transcript: Transcript) -> Self {
        let segment = |(id, it): (usize, transcribe::Segment)| TranscriptionSegment {
            id,
            seek: it.seek,
            start: it.start,
            end: it.end,
            text: it.text,
            tokens: it.tokens,
            temperature: it.temperature,
            avg_logprob: it.avg_logprob,
            compression_ratio: it.compression_ratio,
            no_speech_prob: it.no_speech_prob,
        };
        Self {
            text: transcript.text().trim().into(),
            language: Some(transcript.language.unwrap_or_else(|| "unknown".into())),
            duration: Some(transcript.seconds),
            segments: Some(transcript.segments.into_iter().enumerate().map(segment).collect()),
        }
    }
}

/// Transcribe a recording
///
/// The formats `text`, `srt` and `vtt` give plain text. `--request-timeout` bounds the wait for each token, and not the
/// whole recording.
#[utoipa::path(
    post, path = "/v1/audio/transcriptions", tag = "text",
    request_body(content = TranscriptionRequest, content_type = "multipart/form-data"),
    responses((
        status = 200, description = "The transcript",
        content((Transcription = "application/json"), (String = "text/plain"), (String = "text/vtt"))
    ))
)]
pub async fn create_transcription(
    engine: State,
    caller: Calling,
    Extension(connection): Extension<StreamHandle>,
    request: Request,
) -> ApiResult<Response> {
    let body = form::read(&engine, request).await?;
    let (file, fields) = &body.fields;
    let format = fields.response_format;
    if fields.timestamp_granularities.iter().any(|granularity| granularity != "segment") {
        let refusal = Error::invalid("only segment is supported, and not word; leave it out");
        return Err(refusal.in_field("timestamp_granularities").into());
    }
    let options = Options {
        language: fields.language.clone(),
        task: None,
        prompt: fields.prompt.clone(),
        temperature: fields.temperature,
        seed: fields.seed.map(i64::cast_unsigned),
        has_timestamps: !matches!(format, TranscriptFormat::Json | TranscriptFormat::Text),
    };
    let mut call = Call::to(&engine, &caller, &fields.model).await?;
    let answered = call.transcribe(&caller, &connection, (form::FILE, file), &options).await;
    let (plain, content_type): (fn(Transcript) -> Plain, _) = match format {
        TranscriptFormat::Json => return call.reply(answered.map(|it| it.map(Transcription::brief))).await,
        TranscriptFormat::VerboseJson => return call.reply(answered.map(|it| it.map(Transcription::verbose))).await,
        TranscriptFormat::Text => (Plain::Text, "text/plain; charset=utf-8"),
        TranscriptFormat::Srt => (Plain::Srt, "text/plain; charset=utf-8"),
        TranscriptFormat::Vtt => (Plain::Vtt, "text/vtt; charset=utf-8"),
    };
    call.reply_as(content_type, answered.map(|it| it.map(plain)), super::body::write_text).await
}

impl Call<'_> {
    /// The request's deadline ends once the first window has been read.
    pub(super) async fn transcribe(
        &mut self,
        caller: &Caller,
        connection: &StreamHandle,
        file: (&str, &Bytes),
        options: &Options,
    ) -> Result<Answered<Transcript>> {
        let start = |request| transcribe::Transcription::start(request, file, options);
        self.admit(&[Task::Transcribe], start).await?.finish(caller, || connection.check_not_overdue()).await
    }
}
