//! OpenAI's chat completions.

use std::sync::Arc;

use axum::Extension;
use axum::extract::Request;
use axum::response::Response;
use millrace_engine::error::{Error, Result};
use millrace_engine::generator::Event;
use millrace_generation::{Delta, Logprobs, ToolChoice, Vocabulary};
use millrace_tasks::generate::{Messages, Prompt};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::generation::{self, Form, GenerationUsage, finite, spelling};
use super::options::{GenerationOptions, Particulars, UNSUPPORTED};
use super::{Call, body};
use crate::api::error::ApiResult;
use crate::api::{Calling, State};
use crate::connections::StreamHandle;

/// What a chat template is given.
#[derive(Deserialize, ToSchema)]
pub struct Conversation {
    /// Each has a `role` and a `content`, which is a string or a list of text parts.
    #[schema(value_type = Vec<Object>)]
    messages: Vec<Value>,
    /// Each is `{"type": "function", "function": {"name", "description", "parameters"}}`.
    #[serde(default)]
    #[schema(value_type = Vec<Object>)]
    tools: Vec<Value>,
    /// `none`, `auto`, `required`, or `{"type": "function", "function": {"name"}}`.
    #[serde(default)]
    tool_choice: Value,
    parallel_tool_calls: Option<bool>,
    /// Whether the template ends with the start of the assistant's turn. By default it does.
    add_generation_prompt: Option<bool>,
    /// More variables for the template, such as `enable_thinking`.
    #[serde(default)]
    #[schema(value_type = Object)]
    chat_template_kwargs: Map<String, Value>,
    /// For a template that reads it.
    reasoning_effort: Option<String>,
}

#[derive(Deserialize, ToSchema)]
pub struct ChatLogprobOptions {
    #[serde(default)]
    logprobs: bool,
    /// With `logprobs`, how many of the likeliest tokens to give at each place.
    #[schema(maximum = 20)]
    top_logprobs: Option<usize>,
    /// Only completions echo.
    #[serde(default)]
    #[schema(ignore)]
    echo: bool,
}

#[derive(ToSchema)]
#[schema(examples(json!({"model": "chat", "messages": [{"role": "user", "content": "Hello"}]})))]
#[expect(dead_code, reason = "it only describes a body")]
pub struct ChatRequest {
    #[serde(flatten)]
    conversation: Conversation,
    #[serde(flatten)]
    options: GenerationOptions,
    #[serde(flatten)]
    logprobs: ChatLogprobOptions,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes a body")]
pub struct ChatCompletion {
    id: String,
    object: String,
    created: u64,
    model: String,
    choices: Vec<ChatChoice>,
    usage: GenerationUsage,
}

#[derive(Serialize, ToSchema)]
pub struct ChatChoice {
    index: usize,
    message: Message,
    #[schema(required)]
    logprobs: Option<ChatLogprobs>,
    /// `stop`, `length` or `tool_calls`.
    #[schema(value_type = String)]
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
pub struct ChatPiece {
    index: usize,
    delta: MessageDelta,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
pub struct Message {
    role: &'static str,
    /// Null if the reply is only calls.
    #[schema(required)]
    content: Option<String>,
    /// What the model wrote between think tags.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    tool_calls: Vec<ToolCall>,
}

/// The SDKs join deltas field by field, so a role, and a call's id and name, are each sent once.
#[derive(Default, Serialize)]
struct MessageDelta {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
}

#[derive(Serialize, ToSchema)]
pub struct ToolCall {
    id: String,
    r#type: &'static str,
    function: FunctionCall,
}

#[derive(Serialize, ToSchema)]
pub struct FunctionCall {
    name: String,
    /// A JSON object, as text.
    arguments: String,
}

#[derive(Default, Serialize, ToSchema)]
pub struct ChatLogprobs {
    content: Vec<SampledToken>,
}

#[derive(Serialize, ToSchema)]
pub struct SampledToken {
    token: String,
    /// The model's own, before any option of sampling.
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
    top_logprobs: Vec<LikelyToken>,
}

#[derive(Serialize, ToSchema)]
pub struct LikelyToken {
    token: String,
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

/// Continue a chat
///
/// With `stream`, the reply is server-sent events of OpenAI's chunks, and then `[DONE]`.
#[utoipa::path(
    post, path = "/v1/chat/completions", tag = "text", request_body = ChatRequest,
    responses((
        status = 200, description = "The assistant's reply",
        content((ChatCompletion = "application/json"), (String = "text/event-stream")),
    ))
)]
pub async fn create_chat_completion(
    engine: State,
    caller: Calling,
    Extension(connection): Extension<StreamHandle>,
    request: Request,
) -> ApiResult<Response> {
    let parse = |object: &Map<_, _>| -> Result<(GenerationOptions, ChatLogprobOptions, Conversation)> {
        Ok((body::fields(object)?, body::fields(object)?, body::fields(object)?))
    };
    let body = body::read_with(&engine, request, UNSUPPORTED, parse).await?;
    let (options, logprobs, conversation) = body.fields;
    let call = Call::to(&engine, &caller, &options.model).await?;
    let (choices, has_logprobs) = (options.choices(), logprobs.logprobs);
    let form = |_: &_, _: &_| Chat::new(choices, has_logprobs);
    generation::answer(call, (&caller, connection), &options, particulars(conversation, logprobs), form).await
}

fn particulars(conversation: Conversation, options: ChatLogprobOptions) -> Result<Particulars> {
    let ChatLogprobOptions { logprobs, top_logprobs, echo } = options;
    if echo {
        return Err(Error::invalid("a chat has none; /v1/completions has").in_field("echo"));
    }
    if !logprobs && top_logprobs.is_some_and(|count| count > 0) {
        return Err(Error::invalid("it needs \"logprobs\": true").in_field("top_logprobs"));
    }
    let (prompts, logprobs) =
        (vec![Prompt::Chat(conversation.messages()?)], logprobs.then(|| top_logprobs.unwrap_or(0)));
    Ok(Particulars { prompts, logprobs, echo, default_max_tokens: usize::MAX })
}

impl Conversation {
    pub fn messages(self) -> Result<Arc<Messages>> {
        let tool_choice = match (self.tool_choice.as_str(), self.tool_choice["function"]["name"].as_str()) {
            _ if self.tool_choice.is_null() => ToolChoice::Auto,
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("none"), _) => ToolChoice::None,
            (Some("required"), _) => ToolChoice::Required,
            (_, Some(name)) => ToolChoice::Named(name.into()),
            _ => {
                return Err(
                    Error::invalid("it must be none, auto or required, or name a function").in_field("tool_choice")
                );
            }
        };
        Ok(Arc::new(Messages {
            messages: self.messages,
            tools: self.tools,
            tool_choice,
            parallel_tool_calls: self.parallel_tool_calls.unwrap_or(true),
            add_generation_prompt: self.add_generation_prompt.unwrap_or(true),
            reasoning_effort: self.reasoning_effort,
            variables: self.chat_template_kwargs,
        }))
    }
}

struct Chat {
    choices: Vec<ChatChoice>,
    /// By choice, for a stream.
    has_begun: Vec<bool>,
}

impl Chat {
    fn new(count: usize, has_logprobs: bool) -> Self {
        let choice = |index| ChatChoice {
            index,
            message: Message { role: "assistant", content: None, reasoning_content: None, tool_calls: Vec::new() },
            logprobs: has_logprobs.then(ChatLogprobs::default),
            finish_reason: None,
        };
        Self { choices: (0..count).map(choice).collect(), has_begun: vec![false; count] }
    }
}

impl Form for Chat {
    type Choice = ChatChoice;
    type Piece = ChatPiece;

    const ID_PREFIX: &'static str = "chatcmpl";
    const OBJECT: &'static str = "chat.completion";
    const CHUNK_OBJECT: &'static str = "chat.completion.chunk";

    fn pieces(&mut self, Event { sequence: index, output, .. }: Event, vocabulary: &Vocabulary) -> Vec<ChatPiece> {
        let finish_reason = output.finish_reason().map(|reason| reason.as_str());
        let mut deltas = Vec::from_iter(output.deltas.into_iter().map(MessageDelta::of));
        if output.logprobs.is_some() && deltas.is_empty() {
            deltas.push(MessageDelta::default());
        }
        let mut logprobs = output.logprobs.map(|it| ChatLogprobs { content: vec![SampledToken::of(it, vocabulary)] });
        let piece = |delta, logprobs, finish_reason| ChatPiece { index, delta, logprobs, finish_reason };
        let opening = MessageDelta { role: Some("assistant"), content: Some(String::new()), ..MessageDelta::default() };
        let opening = (!std::mem::replace(&mut self.has_begun[index], true)).then(|| piece(opening, None, None));
        let closing = finish_reason.is_some().then(|| piece(MessageDelta::default(), None, finish_reason));
        opening
            .into_iter()
            .chain(deltas.into_iter().map(|delta| piece(delta, logprobs.take(), None)))
            .chain(closing)
            .collect()
    }

    fn add(&mut self, Event { sequence, output, .. }: Event, vocabulary: &Vocabulary) {
        let ChatChoice { message, logprobs, finish_reason, .. } = &mut self.choices[sequence];
        *finish_reason = output.finish_reason().map(|reason| reason.as_str());
        if let Some((all, logprobs)) = logprobs.as_mut().zip(output.logprobs) {
            all.content.push(SampledToken::of(logprobs, vocabulary));
        }
        for delta in output.deltas {
            match delta {
                Delta::Content(text) => *message.content.get_or_insert_default() += &text,
                Delta::Reasoning(text) => *message.reasoning_content.get_or_insert_default() += &text,
                Delta::ToolCall { name, .. } => message.tool_calls.push(ToolCall::of(name)),
                Delta::ToolArguments { index, text } => message.tool_calls[index].function.arguments += &text,
            }
        }
    }

    fn choices(mut self) -> Vec<ChatChoice> {
        for ChatChoice { message, .. } in self.choices.iter_mut().filter(|it| it.message.tool_calls.is_empty()) {
            message.content.get_or_insert_default();
        }
        self.choices
    }
}

impl MessageDelta {
    fn of(delta: Delta) -> Self {
        let call = |index: usize, mut call: Value| {
            call["index"] = index.into();
            Self { tool_calls: vec![call], ..Self::default() }
        };
        match delta {
            Delta::Content(text) => Self { content: Some(text), ..Self::default() },
            Delta::Reasoning(text) => Self { reasoning_content: Some(text), ..Self::default() },
            Delta::ToolCall { index, name } => call(index, serde_json::json!(ToolCall::of(name))),
            Delta::ToolArguments { index, text } => call(index, serde_json::json!({"function": {"arguments": text}})),
        }
    }
}

impl ToolCall {
    /// Mistral's templates take back only an id of nine letters and digits.
    fn of(name: String) -> Self {
        let id = std::iter::repeat_with(fastrand::alphanumeric).take(9).collect();
        Self { id, r#type: "function", function: FunctionCall { name, arguments: String::new() } }
    }
}

impl SampledToken {
    fn of(Logprobs { token, logprob, top }: Logprobs, vocabulary: &Vocabulary) -> Self {
        let likely = |(token, logprob)| LikelyToken {
            token: spelling(vocabulary, token),
            logprob: finite(logprob),
            bytes: vocabulary.bytes(token).to_vec(),
        };
        let LikelyToken { token, logprob, bytes } = likely((token, logprob));
        Self { token, logprob, bytes, top_logprobs: top.into_iter().map(likely).collect() }
    }
}
