//! Hugging Face's `{"inputs", "parameters"}`, whose meaning depends on the model's task.

mod files;
mod pictures;
mod sound;
mod text;

use std::num::NonZeroUsize;

use axum::Extension;
use axum::extract::Request;
use axum::response::Response;
use millrace_checkpoints::{Medium, Scoring, Task};
use millrace_engine::error::{Error, Result};
use millrace_tasks::{classify, embed};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{Call, TruncationDirection, body, check_task};
use crate::api::error::ApiResult;
use crate::api::extract::{InPath, ModelPath};
use crate::api::models::Binary;
use crate::api::{Calling, State};
use crate::connections::StreamHandle;

const FIELD: &str = "inputs";
/// The parameters that each task takes for text, beside those of truncation.
const PARAMETERS: [(Task, &[&str]); 4] = [
    (Task::Embed, &["dimensions", "encoding_format", "normalize", "prompt_name"]),
    (Task::Classify, &["function_to_apply", "top_k"]),
    (Task::Tag, &["aggregation_strategy", "ignore_labels"]),
    (Task::Answer, &["align_to_words", "handle_impossible_answer", "max_answer_len", "top_k"]),
];
/// What Hugging Face's and TEI's servers take, and no task here does.
const UNSUPPORTED: [&str; 8] = [
    "candidate_labels",
    "doc_stride",
    "max_length",
    "max_question_len",
    "max_seq_len",
    "prompt",
    "raw_scores",
    "stride",
];

#[derive(Default, Deserialize, ToSchema)]
#[schema(examples(json!({"inputs": "It was fine, I suppose.", "parameters": {"top_k": 1}})))]
pub struct PredictRequest {
    /// A text or a list of them. A classifier also takes `{"text", "text_pair"}`, a model that answers takes
    /// `{"question", "context"}`, and one that embeds compares `{"source_sentence", "sentences"}`. A picture or
    /// a sound is its file in base64.
    inputs: Value,
    /// They may also stand beside `inputs`.
    #[serde(default)]
    #[schema(value_type = Parameters)]
    parameters: Map<String, Value>,
    #[serde(flatten)]
    #[schema(ignore, value_type = Object)]
    others: Map<String, Value>,
}

/// Each is for the tasks that it names, and any other refuses it.
#[derive(Deserialize, ToSchema)]
pub struct Parameters {
    /// Whether an input that is too long is cut. By default, the version's setting.
    #[serde(alias = "truncation")]
    truncate: Option<bool>,
    truncation_direction: Option<TruncationDirection>,
    /// `embed`: keeps this many numbers of each vector, and then scales it to a length of 1.
    #[schema(minimum = 1)]
    dimensions: Option<usize>,
    /// `embed`: with true, scales each vector to a length of 1, even if the model does not.
    normalize: Option<bool>,
    /// `embed`: one of the checkpoint's prompts, which is put before each text.
    prompt_name: Option<String>,
    /// `embed`: only `float`.
    encoding_format: Option<String>,
    /// `classify`: by default, all classes of a text and 5 of a picture. `answer`: by default, 1.
    #[schema(value_type = Option<usize>, minimum = 1)]
    top_k: Option<NonZeroUsize>,
    function_to_apply: Option<Function>,
    aggregation_strategy: Option<AggregationStrategy>,
    /// `tag`: by default, `["O"]`.
    ignore_labels: Option<Vec<String>>,
    /// `answer`: in tokens, and by default 15.
    #[schema(value_type = Option<usize>, minimum = 1)]
    max_answer_len: Option<NonZeroUsize>,
    /// `answer`: lets the empty answer compete.
    #[serde(default)]
    handle_impossible_answer: bool,
    /// `answer`: widens an answer to whole words.
    #[serde(default)]
    align_to_words: bool,
    /// `transcribe`: adds `chunks`, each with its start and end. Those of words are not supported.
    #[serde(default)]
    return_timestamps: bool,
    #[serde(alias = "generation_parameters")]
    generate_kwargs: Option<sound::SpeechParameters>,
}

/// `classify`: what turns logits into scores. By default, the model's configuration decides.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Function {
    Softmax,
    Sigmoid,
    None,
}

/// `tag`: how tokens are joined into entities. By default, `simple`.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum AggregationStrategy {
    None,
    Simple,
    First,
    Average,
    Max,
}

/// For `embed`, and to `classify` text, a list with an entry for each input. Otherwise one input's own result, or for a
/// list of inputs a list of those.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Prediction {
    Vectors(Vec<Vec<f32>>),
    Similarities(Vec<f32>),
    Classes(Vec<Vec<Class>>),
    PictureClasses(Vec<Class>),
    Entities(Vec<Entity>),
    Answer(Answer),
    Answers(Vec<Answer>),
    Several(Vec<Prediction>),
}

#[derive(Serialize)]
pub struct Class {
    label: String,
    score: f32,
}

/// It has `entity` and `index` if it is one token, with the strategy `none`, and otherwise `entity_group`.
#[derive(Serialize)]
pub struct Entity {
    #[serde(skip_serializing_if = "Option::is_none")]
    entity_group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    entity: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    score: f32,
    word: String,
    /// In characters.
    start: usize,
    end: usize,
}

#[derive(Serialize)]
pub struct Answer {
    answer: String,
    score: f32,
    /// In characters of the context.
    start: usize,
    end: usize,
}

/// Embed, classify, tag, answer or transcribe, as Hugging Face's clients ask
///
/// The name may be `NAME:VERSION`. The reply's form is that of the model's task: `[[number]]` for `embed`,
/// `[[{"label", "score"}]]` for `classify`, `[{"entity_group", "score", "word", "start", "end"}]` for `tag`, and
/// `{"answer", "score", "start", "end"}` for `answer`. For a list of inputs, the last two give a list of those.
///
/// A picture or a sound may be the whole body, with any Content-Type. One picture's classes are `[{"label", "score"}]`,
/// and a sound gives `{"text"}`, with `"chunks": [{"text", "timestamp"}]` if they are asked for.
#[utoipa::path(
    post, path = "/v1/models/{name}/predict", tag = "text", params(ModelPath),
    request_body(content((PredictRequest = "application/json"), (Binary = "application/octet-stream"))),
    responses((status = 200, description = "What the model's task gives", body = Value))
)]
pub async fn predict(
    engine: State,
    caller: Calling,
    InPath(path): InPath<ModelPath>,
    Extension(connection): Extension<StreamHandle>,
    request: Request,
) -> ApiResult<Response> {
    let mut call = Call::to(&engine, &caller, &path.name).await?;
    let tasks = PARAMETERS.map(|(task, _)| task);
    match call.request.version.signature.medium {
        Medium::Picture => {
            let sent = &call.check(files::read(&engine, request).await)?;
            call.has_pictures = true;
            call.answer(&tasks, |request| async move { pictures::predict(&request, &sent.fields).await }).await
        }
        Medium::Sound => {
            let sent = call.check(files::read(&engine, request).await)?;
            let answered = sound::predict(&mut call, &caller, &connection, &sent.fields).await;
            call.reply(answered).await
        }
        _ => {
            let body = body::read::<PredictRequest>(&engine, request, &[]).await;
            // Who sends a picture to a model with no task should hear why it has none, and not that a picture is no text.
            let body = body.map_err(|error| check_task(&call.request.version, &tasks, false).err().unwrap_or(error));
            let body = &call.check(body)?;
            call.answer(&tasks, |request| async move { text::predict(&request, &body.fields).await }).await
        }
    }
}

impl PredictRequest {
    /// Refuses any but the model's `own`.
    fn parameters(&self, own: &[&str]) -> Result<Parameters> {
        let is_known =
            |name: &&str| PARAMETERS.iter().any(|(_, names)| names.contains(name)) || UNSUPPORTED.contains(name);
        let beside = self.others.iter().filter(|(name, _)| own.contains(&name.as_str()) || is_known(&name.as_str()));
        let given = beside.chain(&self.parameters).filter(|(_, value)| !value.is_null());
        let given = given.filter(|(name, value)| !(*name == "raw_scores" && **value == false));
        if let Some((name, _)) = given.clone().find(|(name, _)| !own.contains(&name.as_str())) {
            return Err(
                Error::invalid(format!("this model does not take it; it takes {}", own.join(", "))).in_field(name)
            );
        }
        body::fields(&given.map(|(name, value)| (name.clone(), value.clone())).collect())
    }
}

impl Parameters {
    fn embedding(&self) -> Result<embed::Options> {
        if self.encoding_format.as_ref().is_some_and(|format| format != "float") {
            return Err(
                Error::invalid("only float is given here; /v1/embeddings has base64").in_field("encoding_format")
            );
        }
        Ok(embed::Options {
            prompt_name: self.prompt_name.clone(),
            dimensions: self.dimensions,
            normalize: self.normalize,
        })
    }

    fn classification(&self) -> classify::Options {
        let scoring = self.function_to_apply.map(|function| match function {
            Function::Softmax => Scoring::Softmax,
            Function::Sigmoid => Scoring::Sigmoid,
            Function::None => Scoring::None,
        });
        classify::Options { top_k: self.top_k.map(usize::from), scoring }
    }
}

impl Class {
    fn all(classes: Vec<classify::Class>) -> Vec<Self> {
        classes.into_iter().map(|classify::Class { label, score }| Self { label, score }).collect()
    }
}

/// A list of results for a list of inputs, and otherwise the one.
fn as_given<T>(is_list: bool, results: Vec<T>, prediction: impl Fn(T) -> Prediction) -> Prediction {
    let mut predictions = Vec::from_iter(results.into_iter().map(prediction));
    if is_list { Prediction::Several(predictions) } else { predictions.remove(0) }
}
