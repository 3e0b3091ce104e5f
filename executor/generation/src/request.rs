//! Checks a request, and prepares what its choices share.

use std::sync::Arc;

use millrace_ir::Result;
use serde_json::json;

use crate::batcher::NewSequence;
use crate::decoder::Decoder;
use crate::generator::{Generator, Rules};
use crate::grammar::{self, Calls, Grammar};
use crate::invalid;
use crate::options::{Chat, Options, ResponseFormat, ToolChoice};
use crate::reasoning::{self, ReasoningParser};
use crate::sampling::{Sampler, Shared, check_ids};
use crate::stop::StopStrings;
use crate::text::ReplyText;
use crate::tool_form::ToolForm;
use crate::tools::ToolParser;
use crate::vocabulary::{TokenKind, Vocabulary};

const MAX_TOP_LOGPROBS: usize = 20;

/// One prompt with its options, checked. Making one may compile a grammar, which is work for a compute thread.
pub struct Request {
    rules: Arc<Rules>,
    sampling: Arc<Shared>,
    grammar: Option<Grammar>,
    text: ReplyText,
}

impl Request {
    /// A reply that continues the prompt. All its text is content.
    pub fn completion(vocabulary: Arc<Vocabulary>, prompt: Vec<u32>, options: Options) -> Result<Self> {
        Self::new(vocabulary, prompt, options, None)
    }

    /// A reply that starts a new text, in which reasoning and tool calls are told from content.
    pub fn chat(vocabulary: Arc<Vocabulary>, prompt: Vec<u32>, options: Options, chat: &Chat<'_>) -> Result<Self> {
        Self::new(vocabulary, prompt, options, Some(chat))
    }

    /// What to add to the batcher, once for each choice.
    pub fn sequence<'a>(&'a self, owner: &'a [u8], priority: u64) -> NewSequence<'a> {
        let first_row = if self.rules.scores_prompt { 0 } else { self.rules.prompt.len() - 1 };
        NewSequence { prompt: &self.rules.prompt, owner, priority, first_row, source: None }
    }

    /// The generator for one of the choices, which are numbered from 0. Each derives its own seed.
    pub fn choice(&self, index: u32) -> Generator {
        let sampler = Sampler::new(self.sampling.clone(), &self.rules.prompt, index);
        Generator::new(self.rules.clone(), sampler, self.grammar.as_ref().map(Grammar::fork), self.text.clone())
    }

    fn new(vocabulary: Arc<Vocabulary>, prompt: Vec<u32>, options: Options, chat: Option<&Chat<'_>>) -> Result<Self> {
        if prompt.is_empty() {
            return Err(invalid("prompt", "has no tokens"));
        }
        check_ids("prompt", &prompt, vocabulary.logits)?;
        check_ids("stop_token_ids", &options.stop_token_ids, vocabulary.token_count())?;
        options.sampling.check(vocabulary.token_count())?;
        if let Some(count) = options.logprobs.filter(|&count| count > MAX_TOP_LOGPROBS) {
            let field = if chat.is_some() { "top_logprobs" } else { "logprobs" };
            return Err(invalid(field, format!("must be from 0 to {MAX_TOP_LOGPROBS}, not {count}")));
        }
        let stops = StopStrings::new(options.stop)?;
        let schema = match options.response_format {
            ResponseFormat::Text => None,
            ResponseFormat::JsonObject => Some(json!({"type": "object"})),
            ResponseFormat::JsonSchema(schema) => Some(schema),
        };

        let tools = chat.map(Chat::callable_tools).transpose()?.unwrap_or_default();
        let is_forced =
            chat.is_some_and(|chat| matches!(chat.tool_choice, ToolChoice::Required | ToolChoice::Named(_)));
        let calls = match chat {
            Some(chat) if !tools.is_empty() => {
                let is_parallel = chat.parallel_tool_calls && !matches!(chat.tool_choice, ToolChoice::Named(_));
                Some(Calls { form: tool_form(chat, is_forced)?, tools: &tools, is_parallel })
            }
            _ => None,
        };
        let names = tools.iter().map(|(name, _)| name.clone()).collect();
        let tool_parser = calls.as_ref().map(|calls| ToolParser::new(calls.form, names, is_forced, calls.is_parallel));

        let is_reasoning = chat.is_some_and(|chat| reasoning::is_opened_by(chat.rendered));
        let mut markers = calls.as_ref().map_or(Vec::new(), |calls| calls.form.markers().to_vec());
        markers.extend(chat.iter().flat_map(|_| [reasoning::OPEN, reasoning::CLOSE]));
        let mut grammar = None;
        if is_forced || schema.is_some() {
            grammar = Some(Grammar::new(&vocabulary, schema.as_ref().filter(|_| !is_forced), calls, is_reasoning)?);
            // The text must be what the grammar read.
            markers = grammar::markers().collect();
        }

        let is_marker = |&token: &u32| markers.iter().any(|marker| marker.as_bytes() == vocabulary.bytes(token));
        let kept = vocabulary.specials.iter().copied().filter(is_marker).collect();
        let starts_text = chat.is_some() || prompt.iter().all(|&token| vocabulary.kind(token) == TokenKind::Special);
        let decoder = Decoder::new(&vocabulary, starts_text, kept);
        let text = ReplyText::new(decoder, stops, chat.map(|_| ReasoningParser::new(is_reasoning)), tool_parser);

        let mut stop_tokens = options.stop_token_ids;
        // A grammar allows an end token only where the reply is complete.
        if !options.ignore_eos || grammar.is_some() {
            stop_tokens.extend(&vocabulary.end_tokens);
        }
        let rules = Rules {
            vocabulary,
            prompt,
            scores_prompt: options.echo && options.logprobs.is_some(),
            logprobs: options.logprobs,
            max_tokens: options.max_tokens,
            stop_tokens: stop_tokens.into_iter().collect(),
            names_tool: chat.is_some_and(|chat| matches!(chat.tool_choice, ToolChoice::Named(_))),
        };
        Ok(Self { rules: rules.into(), sampling: Arc::new(options.sampling.into()), grammar, text })
    }
}

/// A grammar can hold any model to a form, but a call that the model writes its own way could not be read.
fn tool_form(chat: &Chat<'_>, is_forced: bool) -> Result<ToolForm> {
    ToolForm::of_template(chat.template).or(is_forced.then_some(ToolForm::Tagged)).ok_or_else(|| {
        let known = "<tool_call> with JSON, Llama 3's or Mistral's";
        invalid("tools", format!("the chat template's form of calls is not {known}, so tool_choice must force a call"))
    })
}
