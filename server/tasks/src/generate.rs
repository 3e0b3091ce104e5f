//! Prompts and chats to generated text.

use std::sync::Arc;

use millrace_checkpoints::GenerationConfig;
use millrace_engine::admitted::Admitted;
use millrace_engine::catalog::{Assets, Generating};
use millrace_engine::error::{Code, Error, Result};
use millrace_engine::generator::{Event, Stream};
use millrace_engine::keys::Caller;
use millrace_engine::text::parsed_bytes;
use millrace_generation::{Chat, Options, Request, ResponseFormat, Sampling, ToolChoice, Vocabulary};
use millrace_media::{ChatTemplate, Conversation, Cut, Length, Text};
use serde_json::{Map, Value};

use crate::inputs::{encode, task_of, too_long};
use crate::{MAX_INPUTS, Truncation};

pub const MAX_CHOICES: u32 = 128;
/// What a sequence holds for each token of its prompt, and beside them.
const TOKEN_BYTES: usize = 32;
const SEQUENCE_BYTES: usize = 4 << 10;
/// About what a grammar's parser takes for each sequence, and what a template takes beyond its text.
const GRAMMAR_BYTES: usize = 256 << 10;
const TEMPLATE_BYTES: usize = 1 << 20;
/// A prompt that is cut leaves one part in so many of the context to a reply of no stated length.
const REPLY_PARTS: usize = 4;
const BYTES_A_TOKEN: usize = 3;

/// A conversation, as OpenAI's clients send it.
pub struct Messages {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    pub parallel_tool_calls: bool,
    pub add_generation_prompt: bool,
    pub reasoning_effort: Option<String>,
    /// For the template.
    pub variables: Map<String, Value>,
}

#[derive(Clone)]
pub enum Prompt {
    Text(Arc<str>),
    Tokens(Arc<[u32]>),
    Chat(Arc<Messages>),
}

/// What a request asks beside its prompts.
#[derive(Clone)]
pub struct Asked {
    /// Its `max_tokens` is not read.
    pub options: Options,
    /// By default, the checkpoint's, or else `default_max_tokens` or as many as fit.
    pub max_tokens: Option<usize>,
    pub default_max_tokens: usize,
    pub choices: u32,
    pub truncation: Truncation,
}

/// A reply that has had its first event.
pub struct Started {
    pub first: Event,
    pub stream: Stream,
    pub prompts: Vec<Vec<u32>>,
    pub vocabulary: Arc<Vocabulary>,
}

/// The sampling that a request gets where it does not say.
pub fn default_sampling(request: &Admitted) -> Result<Sampling> {
    let (GenerationConfig { temperature, top_k, top_p, min_p, repetition_penalty, .. }, plain) =
        (&task_of(&request.assets)?.description.generation, Sampling::default());
    Ok(Sampling {
        temperature: temperature.unwrap_or(plain.temperature),
        top_k: top_k.unwrap_or(plain.top_k),
        top_p: top_p.unwrap_or(plain.top_p),
        min_p: min_p.unwrap_or(plain.min_p),
        repetition_penalty: repetition_penalty.unwrap_or(plain.repetition_penalty),
        ..plain
    })
}

/// Checks everything, and waits for the first event, so that whatever can be refused is refused before a reply begins.
pub async fn start(request: &Admitted, caller: &Caller, prompts: &[Prompt], asked: Asked) -> Result<Started> {
    if !(1..=MAX_CHOICES).contains(&asked.choices) {
        return Err(Error::invalid(format!("it must be from 1 to {MAX_CHOICES}, not {}", asked.choices)).in_field("n"));
    }
    if !(1..=MAX_INPUTS).contains(&(prompts.len() * asked.choices as usize)) {
        let message = format!("a request takes at least one, and with their choices at most {MAX_INPUTS}");
        return Err(Error::invalid(message).in_field("prompt"));
    }
    let limits = Limits {
        context: request.context_tokens()?,
        cache: request.cache_tokens()?,
        is_cut: asked.truncation.is_wanted.unwrap_or(request.version.settings.truncate),
    };
    if let Some(reply) = asked.max_tokens.filter(|&reply| reply >= limits.context) {
        let remedy = "that is max_tokens and one token of the prompt, so lower it";
        return Err(too_long(reply.saturating_add(1), true, limits.context, remedy).in_field("max_tokens"));
    }
    let asked = Arc::new(asked);
    let held = |prompt: &Prompt, tokens: usize| {
        let grammar = if prompt.has_grammar(&asked.options) { GRAMMAR_BYTES } else { 0 };
        options_bytes(&asked.options) + (SEQUENCE_BYTES + TOKEN_BYTES * tokens + grammar) * asked.choices as usize
    };
    let likely = prompts.iter().map(|prompt| held(prompt, prompt.likely_tokens().min(limits.context)));
    let (share, mut memory) = (request.prompt_share(likely.sum()).await, request.memory());
    let (mut requests, mut tokens) = (Vec::new(), Vec::new());
    for (index, prompt) in prompts.iter().enumerate() {
        let field = match prompt {
            Prompt::Chat(_) => "messages".into(),
            _ if prompts.len() == 1 => "prompt".into(),
            _ => format!("prompt[{index}]"),
        };
        let rendered = match prompt {
            Prompt::Chat(chat) => Some(render(request, chat).await?),
            _ => None,
        };
        let text = if let Prompt::Text(text) = prompt { Some(text.clone()) } else { rendered };
        let length = limits.length(&asked, matches!(prompt, Prompt::Chat(_)));
        let tokenizer = request.assets.tokenizer()?;
        let bytes = text.as_ref().map_or(0, |text| text.len() + tokenizer.working_bytes(text, length));
        let (assets, own, shared) = (request.assets.clone(), prompt.clone(), asked.clone());
        let work = move || {
            let text = text.as_deref().unwrap_or_default();
            let ids = match &own {
                Prompt::Tokens(ids) => Ok(assets.tokenizer()?.cut(ids, length).to_vec()),
                _ => {
                    encode(&assets, Text { first: text, second: None }, length, "shorten it").map(|encoded| encoded.ids)
                }
            };
            let fitted = ids.and_then(|ids| Ok((limits.max_tokens(&assets, ids.len(), &shared)?, ids)));
            let (max_tokens, ids) = fitted.map_err(|error| error.in_field(field))?;
            let options = Options { max_tokens, ..shared.options.clone() };
            prepare(&assets, &own, text, ids.clone(), options).map(|prepared| (prepared, ids))
        };
        let (prepared, ids) = request.compute((bytes, "preparing the prompt"), work).await?;
        memory.grow(held(prompt, ids.len()), "the prompts").await?;
        requests.push(prepared);
        tokens.push(ids);
    }
    let vocabulary = generating(&request.assets)?.vocabulary.clone();
    request.take_tokens(tokens.iter().map(Vec::len).sum())?;
    let mut stream = request.generate(caller, requests, asked.choices, (memory, share)).await?;
    let first = stream.next().await.unwrap_or_else(|| Err(Error::panicked("generating")))?;
    Ok(Started { first, stream, prompts: tokens, vocabulary })
}

#[derive(Clone, Copy)]
struct Limits {
    /// The most tokens of a prompt and its reply that the model takes.
    context: usize,
    /// The most that the memory could hold, and the flag that limits that.
    cache: (usize, &'static str),
    is_cut: bool,
}

impl Limits {
    /// A rendered chat has its own special tokens.
    fn length(self, asked: &Asked, is_chat: bool) -> Length {
        let reply = asked.max_tokens.unwrap_or(asked.default_max_tokens.min(self.context.div_ceil(REPLY_PARTS)));
        Length {
            most: self.context.saturating_sub(if self.is_cut { reply } else { 0 }),
            cut: if self.is_cut { Cut::Longer } else { Cut::Nothing },
            side: asked.truncation.side,
            omits_special_tokens: is_chat,
            ..Length::default()
        }
    }

    /// How long the reply to a prompt of so many tokens may be.
    fn max_tokens(self, assets: &Assets, prompt: usize, asked: &Asked) -> Result<usize> {
        let (Self { context, cache: (cache, flag), .. }, reply) = (self, asked.max_tokens.unwrap_or(1));
        let both = prompt.saturating_add(reply);
        if both > context {
            let remedy =
                format!("that is {prompt} of the prompt and {reply} for the reply, so shorten it or lower max_tokens");
            return Err(too_long(both, true, context, &remedy));
        }
        if both > cache {
            let message =
                format!("with its reply it needs a cache of {both} tokens, and {flag} leaves room for {cache}");
            return Err(Code::TooLarge.error(message));
        }
        let default = task_of(assets)?.description.generation.max_new_tokens.unwrap_or(asked.default_max_tokens);
        Ok(asked.max_tokens.unwrap_or(default.min(context.min(cache) - prompt)))
    }
}

/// Each prompt has its own copy.
fn options_bytes(options: &Options) -> usize {
    let entries = options.sampling.logit_bias.len() + options.stop_token_ids.len() + options.stop.len();
    entries * size_of::<String>() + options.stop.iter().map(String::len).sum::<usize>()
}

impl Prompt {
    fn likely_tokens(&self) -> usize {
        match self {
            Self::Text(text) => text.len() / BYTES_A_TOKEN,
            Self::Tokens(ids) => ids.len(),
            Self::Chat(chat) => chat.messages.iter().chain(&chat.tools).map(size_bytes).sum::<usize>() / BYTES_A_TOKEN,
        }
    }

    fn has_grammar(&self, options: &Options) -> bool {
        let forces_call =
            matches!(self, Self::Chat(chat) if matches!(chat.tool_choice, ToolChoice::Required | ToolChoice::Named(_)));
        forces_call || !matches!(options.response_format, ResponseFormat::Text)
    }
}

/// The prompt that the model's chat template makes of a conversation.
pub async fn render(request: &Admitted, chat: &Arc<Messages>) -> Result<Arc<str>> {
    let size = chat.messages.iter().chain(&chat.tools).chain(chat.variables.values()).map(size_bytes).sum::<usize>();
    let size = size + chat.messages.iter().map(arguments_bytes).sum::<usize>();
    let (assets, chat) = (request.assets.clone(), chat.clone());
    let work = move || {
        let Messages { messages, tools, add_generation_prompt, reasoning_effort, variables, .. } = &*chat;
        let (template, mut variables) = (template(&assets)?, variables.clone());
        if let Some(effort) = reasoning_effort {
            if !template.source(!tools.is_empty()).contains("reasoning_effort") {
                return Err(Error::invalid("the model's chat template does not read it; leave it out")
                    .in_field("reasoning_effort"));
            }
            variables.insert("reasoning_effort".into(), effort.as_str().into());
        }
        let conversation =
            Conversation { messages, tools, add_generation_prompt: *add_generation_prompt, kwargs: Some(&variables) };
        Ok(template.render(&conversation).map_err(refusal)?.into())
    };
    // The messages are copied for the template, which copies them again as it writes.
    request.compute((TEMPLATE_BYTES + 6 * size, "the chat template"), work).await
}

/// What a message's tool calls take once their arguments, which are JSON in a string, are parsed for the template.
fn arguments_bytes(message: &Value) -> usize {
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    calls.filter_map(|call| call["function"]["arguments"].as_str()).map(parsed_bytes).sum()
}

fn size_bytes(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(size_bytes).sum(),
            Value::Object(fields) => fields.iter().map(|(key, value)| key.len() + size_bytes(value)).sum(),
            _ => 0,
        }
}

fn template(assets: &Assets) -> Result<&ChatTemplate> {
    generating(assets)?.template.as_ref().map_err(Error::clone)
}

fn generating(assets: &Assets) -> Result<&Generating> {
    task_of(assets)?
        .generating
        .as_ref()
        .ok_or_else(|| Error::invalid("the model does not generate, so it takes no chat"))
}

fn prepare(assets: &Assets, prompt: &Prompt, text: &str, ids: Vec<u32>, mut options: Options) -> Result<Request> {
    options.stop.extend(task_of(assets)?.description.generation.stop_strings.iter().cloned());
    let vocabulary = generating(assets)?.vocabulary.clone();
    let Prompt::Chat(chat) = prompt else { return Request::completion(vocabulary, ids, options).map_err(refusal) };
    let chat = Chat {
        template: template(assets)?.source(!chat.tools.is_empty()),
        rendered: text,
        tools: &chat.tools,
        tool_choice: chat.tool_choice.clone(),
        parallel_tool_calls: chat.parallel_tool_calls,
    };
    Request::chat(vocabulary, ids, options, &chat).map_err(refusal)
}

/// The executor starts such a message with the field at fault.
fn refusal(error: millrace_ir::Error) -> Error {
    let field = error.message.split_once(": ").map(|(field, _)| field).filter(|field| !field.contains(' '));
    Error { field: field.map(Into::into), ..error.clone().into() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn arguments_in_a_string_count_for_as_much_as_they_do_parsed() {
        let arguments = json!({"a": vec![0; 1000]});
        let message = json!({"tool_calls": [{"function": {"arguments": arguments.to_string()}}]});
        assert!(arguments_bytes(&message) >= size_bytes(&arguments));
    }
}
