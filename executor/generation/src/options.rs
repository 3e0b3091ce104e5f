//! What a request may ask for.

use millrace_ir::Result;
use serde_json::{Value, json};

use crate::invalid;
use crate::sampling::Sampling;

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Debug)]
pub struct Options {
    pub sampling: Sampling,
    /// The caller keeps this within the model's context. It may be 0, to score a prompt.
    pub max_tokens: usize,
    pub stop: Vec<String>,
    /// These end the reply even with `ignore_eos`, and are not in its text.
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    /// Asks for each token's log-probability, and for so many of the likeliest tokens in its place.
    pub logprobs: Option<usize>,
    /// With `logprobs`, the prompt's tokens are scored too, from the second on.
    pub echo: bool,
    pub response_format: ResponseFormat,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            max_tokens: 16,
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            logprobs: None,
            echo: false,
            response_format: ResponseFormat::Text,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub enum ResponseFormat {
    #[default]
    Text,
    JsonObject,
    /// The schema itself, without OpenAI's `name` and `strict` around it.
    JsonSchema(Value),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Named(String),
}

/// What a chat has beyond a plain completion.
#[derive(Clone, Debug)]
pub struct Chat<'a> {
    /// The source of the chat template, which shows how the model writes calls.
    pub template: &'a str,
    /// What the template rendered, which shows whether the reply starts inside a think tag.
    pub rendered: &'a str,
    /// As OpenAI's clients send them.
    pub tools: &'a [Value],
    pub tool_choice: ToolChoice,
    /// If false, the reply ends with its first call.
    pub parallel_tool_calls: bool,
}

impl Chat<'_> {
    /// The name, and the schema of the arguments, of each tool that the reply may call.
    pub(crate) fn callable_tools(&self) -> Result<Vec<(String, Value)>> {
        if self.tools.len() > MAX_TOOLS {
            return Err(invalid("tools", format!("takes at most {MAX_TOOLS} tools, not {}", self.tools.len())));
        }
        let mut tools: Vec<(String, Value)> = Vec::new();
        for (index, tool) in self.tools.iter().enumerate() {
            let fault = |part: &str, what: &str| invalid(format!("tools[{index}].{part}"), what);
            if tool["type"] != "function" {
                return Err(fault("type", "must be \"function\""));
            }
            let name = tool["function"]["name"].as_str().filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()));
            let name = name.filter(|name| !name.contains(char::is_control) && tools.iter().all(|it| it.0 != *name));
            let name = name.ok_or_else(|| fault("function.name", "must be a short name that no other tool has"))?;
            let mut schema = match &tool["function"]["parameters"] {
                Value::Null => json!({"additionalProperties": false}),
                given @ Value::Object(keywords) if keywords.get("type").is_none_or(|it| it == "object") => {
                    given.clone()
                }
                _ => return Err(fault("function.parameters", "must be the schema of an object")),
            };
            schema["type"] = "object".into();
            tools.push((name.to_owned(), schema));
        }
        match &self.tool_choice {
            ToolChoice::None => tools.clear(),
            ToolChoice::Required if tools.is_empty() => return Err(invalid("tool_choice", "there are no tools")),
            ToolChoice::Auto | ToolChoice::Required => {}
            ToolChoice::Named(name) => {
                tools.retain(|tool| tool.0 == *name);
                if tools.is_empty() {
                    return Err(invalid("tool_choice", format!("no tool is named {name:.100}")));
                }
            }
        }
        Ok(tools)
    }
}
