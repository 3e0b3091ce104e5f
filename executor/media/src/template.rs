//! Chat templates: messages to a prompt's text, as transformers renders them.

mod files;
mod json;
mod limits;
mod list;
mod messages;
mod python;
mod source;

use std::collections::BTreeMap;
use std::fmt::Display;

use millrace_ir::{Error, ErrorKind, Result};
use minijinja::value::Serde;
use minijinja::{Environment, Value};
use serde_json::{Map, Value as Json};

use crate::Files;
use limits::Limits;

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// What a template renders. Its text is only ever printed, and never read as a template.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conversation<'a> {
    /// As OpenAI's clients send them.
    pub messages: &'a [Json],
    pub tools: &'a [Json],
    pub add_generation_prompt: bool,
    /// More variables: a request's `chat_template_kwargs`.
    pub kwargs: Option<&'a Map<String, Json>>,
}

/// A model's chat template, compiled. Encode what it renders without adding special tokens.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    sources: BTreeMap<&'static str, String>,
    special_tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    /// `special_tokens` are variables such as `bos_token`.
    pub fn new(source: &str, special_tokens: BTreeMap<String, String>) -> Result<Self> {
        Self::named(BTreeMap::from([(DEFAULT.into(), source.into())]), special_tokens)
    }

    /// Of several templates, `tool_use` renders a conversation with tools, and `default` any other.
    fn named(mut given: BTreeMap<String, String>, special_tokens: BTreeMap<String, String>) -> Result<Self> {
        let sources: BTreeMap<_, _> =
            [DEFAULT, TOOL_USE].into_iter().filter_map(|name| Some((name, given.remove(name)?))).collect();
        let mut environment = python::environment().map_err(failure)?;
        limits::install(&mut environment);
        for (&name, text) in &sources {
            let prepared = source::prepare(text, environment.syntax()).map_err(failure)?;
            environment.add_template_owned(name, prepared).map_err(failure)?;
        }
        Ok(Self { environment, sources, special_tokens })
    }

    /// The template among a version's files, if there is one, or else `overriding` with the files' special tokens.
    pub fn from_files(files: &Files, overriding: Option<&str>) -> Result<Option<Self>> {
        let (sources, special_tokens) = files::read(files, overriding)?;
        (!sources.is_empty()).then(|| Self::named(sources, special_tokens)).transpose()
    }

    /// The source that renders a conversation with or without tools. It shows how the model writes calls.
    pub fn source(&self, has_tools: bool) -> &str {
        self.sources.get(self.name(has_tools)).map_or("", String::as_str)
    }

    /// Work and memory are bounded, in proportion to the conversation's size. Tools that the template would leave out
    /// are refused.
    pub fn render(&self, conversation: &Conversation<'_>) -> Result<String> {
        let name = self.name(!conversation.tools.is_empty());
        let source = self.sources.get(name).ok_or_else(|| invalid("chat template", "none is named default"))?;
        let reserved = ["messages", "tools", "add_generation_prompt", limits::CHECK, list::APPEND];
        if let Some(key) = reserved.iter().find(|key| conversation.kwargs.is_some_and(|it| it.contains_key(**key))) {
            return Err(invalid("chat_template_kwargs", format!("cannot set {key}")));
        }
        let knows_developer = source.contains("'developer'") || source.contains("\"developer\"");
        let mut messages = messages::normalize(conversation.messages, knows_developer)?;

        let kwargs = conversation.kwargs.into_iter().flat_map(Map::values);
        let limits = Limits::for_input(messages.iter().chain(conversation.tools).chain(kwargs));
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(limits.fuel));
        let template = environment.get_template(name).map_err(failure)?;
        let render = |messages: &[Json], tools: &[Json]| template.render(self.variables(conversation, messages, tools));

        let mut rendered = render(&messages, conversation.tools);
        // Some templates ask whether a message has content, and others fail unless it is a string.
        if rendered.as_ref().is_err_and(|error| !is_out_of_fuel(error)) && messages::fill_content(&mut messages) {
            rendered = render(&messages, conversation.tools);
        }
        let text = rendered.map_err(failure)?;
        if text.len() > limits.output_bytes {
            return Err(invalid("chat template", format!("it wrote more than {} bytes", limits.output_bytes)));
        }
        if !conversation.tools.is_empty() && render(&messages, &[]).is_ok_and(|without| without == text) {
            return Err(invalid(
                "tools",
                "the model's chat template would drop them; set a chat_template that has tools",
            ));
        }
        Ok(text)
    }

    fn name(&self, has_tools: bool) -> &'static str {
        if has_tools && self.sources.contains_key(TOOL_USE) { TOOL_USE } else { DEFAULT }
    }

    fn variables(&self, conversation: &Conversation<'_>, messages: &[Json], tools: &[Json]) -> Value {
        let mut variables = BTreeMap::from([
            ("messages", Value::from(Serde(messages))),
            ("tools", Value::from(Serde((!tools.is_empty()).then_some(tools)))),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(conversation.add_generation_prompt)),
        ]);
        variables.extend(self.special_tokens.iter().map(|(name, token)| (name.as_str(), token.as_str().into())));
        let kwargs = conversation.kwargs.into_iter().flatten();
        variables.extend(kwargs.map(|(name, value)| (name.as_str(), Serde(value).into())));
        Value::from_pairs(variables)
    }
}

/// A refusal, whose message starts with the field and a colon.
fn invalid(field: impl Display, fault: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidRequest, fault).within(field)
}

fn is_out_of_fuel(error: &minijinja::Error) -> bool {
    error.kind() == minijinja::ErrorKind::OutOfFuel
}

fn failure(error: minijinja::Error) -> Error {
    let place = error.line().map_or("chat template".into(), |line| format!("chat template, line {line}"));
    let fault = match error.detail() {
        _ if is_out_of_fuel(&error) => "it takes too much work or memory".into(),
        Some(detail) if error.kind() == minijinja::ErrorKind::InvalidOperation => format!("{detail:.1000}"),
        Some(detail) => format!("{}: {detail:.1000}", error.kind()),
        None => error.kind().to_string(),
    };
    invalid(place, fault)
}

/// An error inside a template.
fn fault(detail: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, detail.into())
}
