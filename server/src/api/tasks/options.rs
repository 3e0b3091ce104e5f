//! The options that OpenAI's chat and plain completions share.

use std::collections::BTreeMap;

use millrace_engine::error::{Error, Result};
use millrace_generation::{Options, ResponseFormat, Sampling};
use millrace_tasks::Truncation;
use millrace_tasks::generate::{Asked, Prompt};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::TruncationDirection;
use super::body::Unsupported;

pub const UNSUPPORTED: &[Unsupported] = &[
    Unsupported::unless("best_of", "1"),
    Unsupported::unless("continue_final_message", "false"),
    Unsupported::unless("dry_multiplier", "0"),
    Unsupported::unless("include_stop_str_in_output", "false"),
    Unsupported::unless("length_penalty", "1"),
    Unsupported::unless("min_tokens", "0"),
    Unsupported::unless("mirostat", "0"),
    Unsupported::unless("modalities", "[\"text\"]"),
    Unsupported::unless("n_predict", "-1"),
    Unsupported::unless("no_repeat_ngram_size", "0"),
    Unsupported::unless("num_beams", "1"),
    Unsupported::unless("repeat_penalty", "1"),
    Unsupported::unless("skip_special_tokens", "true"),
    Unsupported::unless("suffix", "\"\""),
    Unsupported::unless("typical_p", "1"),
    Unsupported::unless("use_beam_search", "false"),
    Unsupported::unless("bad_words", "[]"),
    Unsupported::new("add_special_tokens"),
    Unsupported::new("allowed_token_ids"),
    Unsupported::new("audio"),
    Unsupported::new("chat_template"),
    Unsupported::new("documents"),
    Unsupported::new("function_call"),
    Unsupported::new("functions"),
    Unsupported::new("grammar"),
    Unsupported::new("guided_choice"),
    Unsupported::new("guided_grammar"),
    Unsupported::new("guided_json"),
    Unsupported::new("guided_regex"),
    Unsupported::new("json_schema"),
    Unsupported::new("prompt_logprobs"),
    Unsupported::new("structured_outputs"),
    Unsupported::new("truncate_prompt_tokens"),
    Unsupported::new("verbosity"),
    Unsupported::new("web_search_options"),
];

/// Sampling that is left out follows the checkpoint's `generation_config.json`, and then OpenAI's defaults.
#[derive(Deserialize, ToSchema)]
pub struct GenerationOptions {
    /// `NAME` or `NAME:VERSION`.
    pub model: String,
    /// By default the checkpoint's; else 16 for a completion, and for a chat as many as the context has room for.
    max_tokens: Option<usize>,
    /// The same as `max_tokens`, which it overrides.
    max_completion_tokens: Option<usize>,
    /// 0 takes the likeliest token.
    #[schema(minimum = 0, maximum = 2)]
    temperature: Option<f32>,
    #[schema(minimum = 0, maximum = 1)]
    top_p: Option<f32>,
    /// 0 or -1 keeps every token.
    #[schema(minimum = -1)]
    top_k: Option<i64>,
    #[schema(minimum = 0, maximum = 1)]
    min_p: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    frequency_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    presence_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    /// By token id, a number from -100 to 100 that is added to its logit.
    #[serde(default)]
    logit_bias: BTreeMap<String, f32>,
    /// With one, the same request gets the same tokens.
    #[schema(value_type = Option<i64>)]
    seed: Option<i128>,
    stop: Option<Stop>,
    #[serde(default)]
    stop_token_ids: Vec<u32>,
    /// How many choices to generate for each prompt.
    #[schema(minimum = 1, maximum = 128)]
    n: Option<u32>,
    /// Goes on past the model's end tokens.
    #[serde(default)]
    ignore_eos: bool,
    response_format: Option<Format>,
    /// Whether the reply is server-sent events.
    #[serde(default)]
    pub stream: bool,
    stream_options: Option<StreamOptions>,
    /// Whether a prompt that is too long is cut. By default, the version's setting.
    truncate: Option<bool>,
    truncation_direction: Option<TruncationDirection>,
}

/// Text at which the reply ends, and which is left out of it.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "it must be a string, or a list of strings")]
pub enum Stop {
    One(String),
    Several(Vec<String>),
}

/// A form that is enforced while sampling.
#[derive(Deserialize, ToSchema)]
#[schema(as = ResponseFormat)]
pub struct Format {
    r#type: FormatType,
    json_schema: Option<JsonSchema>,
    /// The same as `json_schema.schema`, as llama.cpp's clients send it.
    #[schema(value_type = Option<Object>)]
    schema: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FormatType {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize, ToSchema)]
pub struct JsonSchema {
    #[schema(value_type = Object)]
    schema: Value,
}

#[derive(Deserialize, ToSchema)]
pub struct StreamOptions {
    /// Adds a last chunk with no choices and the usage.
    include_usage: Option<bool>,
}

/// What is particular to a chat, or to a plain completion.
pub struct Particulars {
    pub prompts: Vec<Prompt>,
    pub logprobs: Option<usize>,
    pub echo: bool,
    pub default_max_tokens: usize,
}

impl GenerationOptions {
    pub fn asked(&self, defaults: Sampling, particulars: &Particulars) -> Result<Asked> {
        let invalid = |field, why: &str| Error::invalid(why).in_field(field);
        let bias = |(token, &bias): (&String, &f32)| Some((token.parse().ok()?, bias));
        let logit_bias = self.logit_bias.iter().map(bias).collect::<Option<_>>();
        if self.top_k.is_some_and(|count| count < -1) {
            return Err(invalid("top_k", "it must be at least 1, or 0 or -1 for every token"));
        }
        let sampling = Sampling {
            logit_bias: logit_bias.ok_or_else(|| invalid("logit_bias", "each key must be a token's id"))?,
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.map_or(defaults.top_k, |count| count.max(0) as usize),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            seed: self.seed.map(|seed| seed as u64),
        };
        let response_format = match &self.response_format {
            None | Some(Format { r#type: FormatType::Text, .. }) => ResponseFormat::Text,
            Some(Format { json_schema: Some(JsonSchema { schema }), .. } | Format { schema: Some(schema), .. }) => {
                ResponseFormat::JsonSchema(schema.clone())
            }
            Some(Format { r#type: FormatType::JsonObject, .. }) => ResponseFormat::JsonObject,
            Some(_) => return Err(invalid("response_format", "the type json_schema needs json_schema.schema")),
        };
        let options = Options {
            sampling,
            stop: match &self.stop {
                Some(Stop::One(stop)) => vec![stop.clone()],
                Some(Stop::Several(stops)) => stops.clone(),
                None => Vec::new(),
            },
            stop_token_ids: self.stop_token_ids.clone(),
            ignore_eos: self.ignore_eos,
            logprobs: particulars.logprobs,
            echo: particulars.echo,
            response_format,
            ..Options::default()
        };
        Ok(Asked {
            options,
            max_tokens: self.max_completion_tokens.or(self.max_tokens),
            default_max_tokens: particulars.default_max_tokens,
            choices: self.choices() as u32,
            truncation: Truncation { is_wanted: self.truncate, side: self.truncation_direction.map(Into::into) },
        })
    }

    pub fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    pub fn choices(&self) -> usize {
        self.n.unwrap_or(1) as usize
    }
}
