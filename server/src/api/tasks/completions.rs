//! OpenAI's plain completions.

use std::ops::Range;

use axum::Extension;
use axum::extract::Request;
use axum::response::Response;
use millrace_engine::error::{Error, Result};
use millrace_engine::generator::Event;
use millrace_generation::{Delta, Logprobs, Vocabulary};
use millrace_tasks::generate::Prompt;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::embeddings::items;
use super::generation::{self, Form, GenerationUsage, finite, spelling};
use super::options::{GenerationOptions, Particulars, UNSUPPORTED};
use super::{Call, body};
use crate::api::error::ApiResult;
use crate::api::{Calling, State};
use crate::connections::StreamHandle;

const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize, ToSchema)]
pub struct PromptOptions {
    /// A text, the ids of the model's tokens, or a list of either.
    prompt: Value,
    /// Puts the prompt before the reply. With `logprobs`, its tokens are scored too.
    #[serde(default)]
    echo: bool,
    /// Gives each token's log-probability, and those of so many of the likeliest tokens in its place.
    #[schema(maximum = 20)]
    logprobs: Option<usize>,
}

#[derive(ToSchema)]
#[schema(examples(json!({"model": "chat", "prompt": "Once upon a time"})))]
#[expect(dead_code, reason = "it only describes a body")]
pub struct CompletionRequest {
    #[serde(flatten)]
    prompt: PromptOptions,
    #[serde(flatten)]
    options: GenerationOptions,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes a body")]
pub struct Completion {
    id: String,
    object: String,
    created: u64,
    model: String,
    /// Each prompt's choices, prompt after prompt.
    choices: Vec<CompletionChoice>,
    usage: GenerationUsage,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct CompletionChoice {
    index: usize,
    text: String,
    #[schema(required)]
    logprobs: Option<CompletionLogprobs>,
    /// `stop` or `length`.
    #[schema(value_type = String)]
    finish_reason: Option<&'static str>,
}

/// Each list has an entry for each token. The first of an echoed prompt has no score.
#[derive(Clone, Default, Serialize, ToSchema)]
pub struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    /// By token, the likeliest and the one that was taken.
    #[schema(value_type = Vec<Option<Object>>)]
    top_logprobs: Vec<Option<Likeliest>>,
    /// How many characters the tokens before it have.
    text_offset: Vec<usize>,
}

#[derive(Clone)]
struct Likeliest(Vec<(String, f32)>);

impl Serialize for Likeliest {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(token, logprob)| (token, logprob)))
    }
}

/// Continue a text
///
/// With `stream`, the reply is server-sent events of OpenAI's chunks, and then `[DONE]`.
#[utoipa::path(
    post, path = "/v1/completions", tag = "text", request_body = CompletionRequest,
    responses((
        status = 200, description = "What follows each prompt",
        content((Completion = "application/json"), (String = "text/event-stream")),
    ))
)]
pub async fn create_completion(
    engine: State,
    caller: Calling,
    Extension(connection): Extension<StreamHandle>,
    request: Request,
) -> ApiResult<Response> {
    let parse = |object: &Map<_, _>| -> Result<(GenerationOptions, PromptOptions)> {
        Ok((body::fields(object)?, body::fields(object)?))
    };
    let body = body::read_with(&engine, request, UNSUPPORTED, parse).await?;
    let (options, PromptOptions { prompt, echo, logprobs }) = &body.fields;
    let call = Call::to(&engine, &caller, &options.model).await?;
    let particulars = prompts(prompt).map(|prompts| Particulars {
        prompts,
        logprobs: *logprobs,
        echo: *echo,
        default_max_tokens: DEFAULT_MAX_TOKENS,
    });
    let form = |prompts: &[Vec<u32>], vocabulary: &Vocabulary| {
        let echoed = |(tokens, given): (&Vec<u32>, &Value)| echo.then(|| Echo::of(tokens, given.as_str(), vocabulary));
        Completions {
            echoes: prompts.iter().zip(items(prompt)).map(echoed).collect(),
            has_logprobs: logprobs.is_some(),
            written: vec![None; prompts.len() * options.choices()],
            choices: Vec::new(),
        }
    };
    generation::answer(call, (&caller, connection), options, particulars, form).await
}

fn prompts(given: &Value) -> Result<Vec<Prompt>> {
    let prompt = |item: &Value| match item {
        Value::String(text) => Some(Prompt::Text(text.as_str().into())),
        _ => item.as_array()?.iter().map(|id| id.as_u64()?.try_into().ok()).collect::<Option<_>>().map(Prompt::Tokens),
    };
    let each = if given[0].is_number() { std::slice::from_ref(given) } else { items(given) };
    let invalid = || Error::invalid("it must be a string, the ids of tokens, or a list of either").in_field("prompt");
    each.iter().map(prompt).collect::<Option<_>>().ok_or_else(invalid)
}

struct Echo {
    text: String,
    first: u32,
    /// The places of the tokens that are in the text even if they are special.
    spelt: Range<usize>,
}

impl Echo {
    /// A text gets back the special tokens that it had, but not one that the tokeniser put before it.
    fn of(tokens: &[u32], given: Option<&str>, vocabulary: &Vocabulary) -> Self {
        let first = tokens[0];
        let Some(given) = given else { return Self { text: vocabulary.decode(tokens, true), first, spelt: 0..0 } };
        let (spelling, repeats) = (vocabulary.bytes(first), tokens.iter().take_while(|&&token| token == first).count());
        let is_added = vocabulary.is_special(first) && !given.as_bytes().starts_with(&spelling.repeat(repeats));
        let spelt = usize::from(is_added)..tokens.len();
        Self { text: vocabulary.decode(&tokens[spelt.clone()], false), first, spelt }
    }
}

struct Completions {
    /// By prompt.
    echoes: Vec<Option<Echo>>,
    has_logprobs: bool,
    /// By choice, once it has begun: how many tokens have been scored, and how many characters they have.
    written: Vec<Option<(usize, usize)>>,
    /// For a whole reply.
    choices: Vec<Option<CompletionChoice>>,
}

impl Completions {
    fn piece(&mut self, Event { sequence: index, output, .. }: Event, vocabulary: &Vocabulary) -> CompletionChoice {
        let choices = self.written.len() / self.echoes.len();
        let echo = self.echoes[index / choices].as_ref();
        let spelt = echo.map_or(0..0, |echo| echo.spelt.clone());
        let echo = echo.filter(|_| self.written[index].is_none());
        let finish_reason = output.finish_reason().map(|reason| reason.as_str());
        let mut text = echo.map_or_else(String::new, |echo| echo.text.clone());
        text.extend(
            output.deltas.into_iter().filter_map(|it| if let Delta::Content(text) = it { Some(text) } else { None }),
        );

        let ((place, characters), mut all) =
            (self.written[index].get_or_insert_default(), CompletionLogprobs::default());
        let scored = output.logprobs.map(|scored| (scored.token, Some(scored)));
        for (token, scored) in echo.map(|echo| (echo.first, None)).into_iter().chain(scored) {
            all.tokens.push(spelling(vocabulary, token));
            all.token_logprobs.push(scored.as_ref().map(|scored| finite(scored.logprob)));
            all.top_logprobs.push(scored.map(|scored| Likeliest::of(scored, vocabulary)));
            all.text_offset.push(*characters);
            if spelt.contains(place) || !vocabulary.is_special(token) {
                *characters += vocabulary.characters(token);
            }
            *place += 1;
        }
        CompletionChoice { index, text, logprobs: self.has_logprobs.then_some(all), finish_reason }
    }
}

impl Likeliest {
    fn of(Logprobs { token, logprob, mut top }: Logprobs, vocabulary: &Vocabulary) -> Self {
        if top.iter().all(|&(likely, _)| likely != token) {
            top.push((token, logprob));
        }
        Self(top.into_iter().map(|(token, logprob)| (spelling(vocabulary, token), finite(logprob))).collect())
    }
}

impl Form for Completions {
    type Choice = CompletionChoice;
    type Piece = CompletionChoice;

    const ID_PREFIX: &'static str = "cmpl";
    const OBJECT: &'static str = "text_completion";
    const CHUNK_OBJECT: &'static str = Self::OBJECT;

    fn pieces(&mut self, event: Event, vocabulary: &Vocabulary) -> Vec<CompletionChoice> {
        let piece = self.piece(event, vocabulary);
        let says_something = !piece.text.is_empty() || piece.logprobs.is_some() || piece.finish_reason.is_some();
        Vec::from_iter(says_something.then_some(piece))
    }

    fn add(&mut self, event: Event, vocabulary: &Vocabulary) {
        let piece = self.piece(event, vocabulary);
        self.choices.resize(self.written.len(), None);
        let Some(choice) = &mut self.choices[piece.index] else {
            let index = piece.index;
            return self.choices[index] = Some(piece);
        };
        choice.text += &piece.text;
        choice.finish_reason = piece.finish_reason;
        if let Some((all, more)) = choice.logprobs.as_mut().zip(piece.logprobs) {
            all.tokens.extend(more.tokens);
            all.token_logprobs.extend(more.token_logprobs);
            all.top_logprobs.extend(more.top_logprobs);
            all.text_offset.extend(more.text_offset);
        }
    }

    fn choices(self) -> Vec<CompletionChoice> {
        self.choices.into_iter().flatten().collect()
    }
}
