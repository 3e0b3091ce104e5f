//! OpenAI's embeddings.

use axum::extract::Request;
use axum::response::Response;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use millrace_checkpoints::Task;
use millrace_engine::admitted::Admitted;
use millrace_engine::error::{Error, Result};
use millrace_tasks::embed::{Options, embed};
use millrace_tasks::{Input, Inputs, MAX_INPUTS, Truncation};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use utoipa::ToSchema;

use super::body::{self, Unsupported};
use super::{Call, TruncationDirection};
use crate::api::error::ApiResult;
use crate::api::{Calling, State};

const UNSUPPORTED: &[Unsupported] = &[
    Unsupported::unless("add_special_tokens", "true"),
    Unsupported::unless("embed_dtype", "\"float32\""),
    Unsupported::unless("embedding_type", "\"float\""),
    Unsupported::unless("late_chunking", "false"),
    Unsupported::unless("output_dtype", "\"float\""),
    Unsupported::new("input_type"),
    Unsupported::new("instruction"),
    Unsupported::new("max_length"),
    Unsupported::new("messages"),
    Unsupported::new("normalized"),
    Unsupported::new("output_dimension"),
    Unsupported::new("pooling"),
    Unsupported::new("prompt"),
    Unsupported::new("task"),
    Unsupported::new("truncate_prompt_tokens"),
];

/// One text, or several.
#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes a field")]
pub enum Texts {
    One(String),
    Several(Vec<String>),
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum EncodingFormat {
    #[default]
    Float,
    /// Little-endian FP32.
    Base64,
}

#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"model": "embed", "input": "hello world"})))]
pub struct EmbeddingRequest {
    /// `NAME` or `NAME:VERSION`.
    model: String,
    #[schema(value_type = Texts)]
    input: Value,
    #[serde(default)]
    encoding_format: EncodingFormat,
    /// Keeps this many numbers of each vector, and then scales it to a length of 1.
    #[schema(minimum = 1)]
    dimensions: Option<usize>,
    /// With true, scales each vector to a length of 1, even if the model does not.
    normalize: Option<bool>,
    /// One of the checkpoint's prompts, which is put before each text.
    prompt_name: Option<String>,
    /// Whether a text that is too long is cut. By default, the version's setting.
    truncate: Option<bool>,
    truncation_direction: Option<TruncationDirection>,
}

#[derive(Serialize, ToSchema)]
pub struct EmbeddingList {
    object: &'static str,
    model: String,
    data: Vec<Embedding>,
    usage: Usage,
}

#[derive(Serialize, ToSchema)]
pub struct Embedding {
    object: &'static str,
    index: usize,
    #[schema(value_type = VectorForm)]
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
pub struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
}

impl Usage {
    pub fn of(tokens: usize) -> Self {
        Self { prompt_tokens: tokens, total_tokens: tokens }
    }
}

struct Vector(Vec<f32>, EncodingFormat);

/// Numbers, or their base64.
#[derive(ToSchema)]
#[serde(untagged)]
#[schema(as = Vector)]
#[expect(dead_code, reason = "it only describes a field")]
enum VectorForm {
    Float(Vec<f32>),
    Base64(String),
}

impl Serialize for Vector {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = || Vec::from_iter(self.0.iter().flat_map(|number| number.to_le_bytes()));
        match self.1 {
            EncodingFormat::Float => self.0.serialize(serializer),
            EncodingFormat::Base64 => BASE64_STANDARD.encode(bytes()).serialize(serializer),
        }
    }
}

/// Embed texts
#[utoipa::path(
    post, path = "/v1/embeddings", tag = "text", request_body = EmbeddingRequest,
    responses((status = 200, description = "A vector for each text, in their order", body = EmbeddingList))
)]
pub async fn create_embeddings(engine: State, caller: Calling, request: Request) -> ApiResult<Response> {
    let body = body::read::<EmbeddingRequest>(&engine, request, UNSUPPORTED).await?;
    let fields = &body.fields;
    let call = Call::to(&engine, &caller, &fields.model).await?;
    let work = |request: Admitted| async move {
        let truncation = Truncation { is_wanted: fields.truncate, side: fields.truncation_direction.map(Into::into) };
        let inputs = Inputs::new("input", texts("input", &fields.input)?, truncation)?;
        let EmbeddingRequest { dimensions, normalize, encoding_format, .. } = *fields;
        let answered =
            embed(&request, &inputs, &Options { prompt_name: fields.prompt_name.clone(), dimensions, normalize })
                .await?;
        let embedding =
            |(index, vector)| Embedding { object: "embedding", index, embedding: Vector(vector, encoding_format) };
        let (model, usage) = (request.version.model.clone(), Usage::of(answered.tokens));
        let data = |vectors: Vec<_>| vectors.into_iter().enumerate().map(embedding).collect();
        Ok(answered.map(|vectors| EmbeddingList { object: "list", model, data: data(vectors), usage }))
    };
    call.answer(&[Task::Embed], work).await
}

/// A string, or a list of them.
pub fn texts(field: &str, value: &Value) -> Result<Vec<Input>> {
    let text = |item: &Value| match item {
        Value::String(text) => Ok(Input::of(text.as_str())),
        _ if item.is_number() || item[0].is_number() => Err(Error::invalid(
            "token ids are not taken, since they may be of another vocabulary. Send text: in LangChain, set \
             check_embedding_ctx_length=False. The model's own ids go to /v2/models/NAME/infer",
        )),
        _ => Err(Error::invalid("it must be a string, or a list of strings")),
    };
    let texts =
        items(value).iter().take(MAX_INPUTS).map(text).collect::<Result<_>>().map_err(|error| error.in_field(field))?;
    Inputs::check_count(field, items(value).len()).map(|()| texts)
}

/// A value that is not a list stands for a list of one.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
