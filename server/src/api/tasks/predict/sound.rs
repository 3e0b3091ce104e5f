//! The parameters and the reply of a model that transcribes.

use millrace_engine::error::{Error, Result};
use millrace_engine::keys::Caller;
use millrace_tasks::Answered;
use millrace_tasks::transcribe::{Options, Transcript};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::files::Sent;
use super::{Call, FIELD};
use crate::connections::StreamHandle;

pub(super) const PARAMETERS: &[&str] = &["generate_kwargs", "generation_parameters", "return_timestamps"];

/// `transcribe`: any other key is refused.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SpeechParameters {
    /// A code such as `en`, or an English name. By default it is detected.
    language: Option<String>,
    /// `transcribe`, or `translate` into English.
    task: Option<String>,
    /// By default 0, which picks the likeliest token.
    temperature: Option<f32>,
    /// Only 1.
    num_beams: Option<u32>,
}

#[derive(Serialize)]
pub(super) struct Heard {
    text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    chunks: Option<Vec<Chunk>>,
}

#[derive(Serialize)]
struct Chunk {
    text: String,
    /// Its start and its end, in seconds.
    timestamp: [f64; 2],
}

pub(super) async fn predict(
    call: &mut Call<'_>,
    caller: &Caller,
    connection: &StreamHandle,
    sent: &Sent,
) -> Result<Answered<Heard>> {
    let ([(place, file)], false) = (&sent.files[..], sent.is_list) else {
        return Err(Error::invalid("it is a list; send one recording in each request").in_field(FIELD));
    };
    let parameters = sent.asked.parameters(PARAMETERS)?;
    let SpeechParameters { language, task, temperature, num_beams } = parameters.generate_kwargs.unwrap_or_default();
    if num_beams.is_some_and(|beams| beams != 1) {
        return Err(Error::invalid("beam search is not supported; leave it out").in_field("num_beams"));
    }
    let (temperature, has_timestamps) = (temperature.unwrap_or(0.0), parameters.return_timestamps);
    let options = Options { language, task, temperature, has_timestamps, ..Options::default() };
    let answered = call.transcribe(caller, connection, (place, file), &options).await?;
    Ok(answered.map(|transcript: Transcript| {
        let text = transcript.text();
        let chunks = transcript.segments.into_iter().map(|it| Chunk { text: it.text, timestamp: [it.start, it.end] });
        Heard { text, chunks: has_timestamps.then(|| chunks.collect()) }
    }))
}
