//! Keeps a reply to a JSON Schema or to tool calls, with llguidance.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use millrace_ir::{Error, Result, heap};
use serde_json::{Value, json};

use crate::tool_form::ToolForm;
use crate::vocabulary::{TokenKind, Vocabulary};
use crate::{invalid, reasoning, schema};

/// Without a bound, a model that is kept from what it wants to say writes white space for ever.
const WHITE_SPACE: &str = r"[\x20\x0A\x0D\x09]{1,8}";
/// llguidance recurses along references and properties, further than a caller's stack may allow.
const COMPILER_STACK_BYTES: usize = 64 << 20;
/// The trie cannot hold a longer token.
const MAX_TOKEN_BYTES: usize = 1000;
/// Each takes 1 or 2 kB.
const MAX_LEXER_STATES: usize = 50_000;

/// The special tokens that a grammar reads as text. It allows no other.
pub(crate) fn markers() -> impl Iterator<Item = &'static str> {
    ToolForm::ALL.iter().flat_map(|form| form.markers()).copied().chain([reasoning::OPEN, reasoning::CLOSE])
}

/// A vocabulary as llguidance searches it.
pub(crate) struct TokenTrie {
    factory: ParserFactory,
    pub memory_bytes: usize,
}

impl TokenTrie {
    pub fn new(vocabulary: &Vocabulary) -> Result<Self> {
        let word = |token: u32| {
            let bytes = vocabulary.bytes(token);
            let is_text = vocabulary.kind(token) != TokenKind::Special || markers().any(|it| it.as_bytes() == bytes);
            let fits = bytes.len() <= MAX_TOKEN_BYTES && !bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER);
            if is_text && fits && !vocabulary.end_tokens.contains(&token) { bytes.to_vec() } else { Vec::new() }
        };
        let build = || {
            // llguidance needs an end token, and a model may have none. So it gets its own, after the real ones.
            let count = vocabulary.token_count() as u32;
            let words: Vec<Vec<u8>> = (0..count).map(word).chain([b"\xFF<end>".to_vec()]).collect();
            let trie = TokTrie::from(&TokRxInfo::new(count + 1, count), &words);
            ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))
        };
        let (factory, memory_bytes) = heap::measure(|| catch_unwind(AssertUnwindSafe(build)));
        let mut factory = factory.map_err(|error| Error::internal(summary(error)).within("the trie of tokens"))?;
        let limits = factory.quiet().limits_mut();
        (limits.verbose_errors, limits.max_lexer_states) = (false, MAX_LEXER_STATES);
        Ok(Self { factory, memory_bytes })
    }
}

/// Calls that a reply may consist of.
pub(crate) struct Calls<'a> {
    pub form: ToolForm,
    /// Each tool's name and the schema of its arguments.
    pub tools: &'a [(String, Value)],
    pub is_parallel: bool,
}

/// One sequence's place in a grammar.
pub(crate) struct Grammar {
    matcher: Matcher,
    /// The request's field that errors name.
    field: &'static str,
}

impl Grammar {
    /// A grammar for a value of `schema`, or for `calls`, or for either.
    pub fn new(
        vocabulary: &Vocabulary,
        schema: Option<&Value>,
        calls: Option<Calls<'_>>,
        starts_in_reasoning: bool,
    ) -> Result<Self> {
        let field = match (schema, &calls) {
            (Some(_), Some(_)) => "response_format and tools",
            (Some(_), None) => "response_format",
            (None, _) => "tools",
        };
        let arguments = calls.iter().flat_map(|calls| calls.tools).map(|(_, schema)| schema);
        schema::check(arguments.chain(schema)).map_err(|fault| invalid(field, fault))?;
        let source = lark(schema, calls, starts_in_reasoning).map_err(|fault| invalid(field, fault))?;

        let factory = &vocabulary.trie()?.factory;
        let compile = || catch_unwind(AssertUnwindSafe(|| factory.create_parser(TopLevelGrammar::from_lark(source))));
        let parser = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            let thread = thread.map_err(|error| Error::internal(format!("no thread to compile a grammar: {error}")))?;
            thread.join().map_err(|_| Error::internal("compiling a grammar panicked"))
        })?;
        let mut grammar = Self { matcher: Matcher::new(parser), field };
        // Some faults show only in a mask, and a refusal should come before the reply starts.
        grammar.allowed(vocabulary)?;
        Ok(grammar)
    }

    /// A copy that shares no cache, so that one choice's work never counts against another's limits.
    pub fn fork(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), field: self.field }
    }

    /// The tokens that may come next. End tokens are among them only if the reply is complete as it is.
    pub fn allowed(&mut self, vocabulary: &Vocabulary) -> Result<SimpleVob> {
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(|error| self.fault(error))?;
        let may_end = allowed.is_allowed(vocabulary.token_count() as u32);
        vocabulary.end_tokens.iter().for_each(|&token| allowed.set(token as usize, may_end));
        Ok(allowed)
    }

    /// Takes an allowed token other than an end token, and says whether nothing can follow it.
    pub fn push(&mut self, token: u32) -> Result<bool> {
        self.matcher.consume_token(token).map_err(|error| self.fault(error))?;
        Ok(self.matcher.is_stopped())
    }

    fn fault(&self, error: impl Display) -> Error {
        invalid(self.field, format!("the schema cannot be enforced: {}", summary(error)))
    }
}

/// llguidance follows the cause with a listing of the grammar, or a backtrace.
fn summary(error: impl Display) -> String {
    error.to_string().lines().next().unwrap_or_default().chars().take(300).collect()
}

/// The grammar, in llguidance's dialect of Lark.
fn lark(schema: Option<&Value>, calls: Option<Calls<'_>>, starts_in_reasoning: bool) -> Result<String, &'static str> {
    let literal = |text: &str| if text.is_empty() { String::new() } else { Value::from(text).to_string() };
    let (mut rules, mut answers) = (Vec::new(), Vec::new());
    if let Some(schema) = schema {
        answers.push("value");
        rules.push(format!("value: {}", json_rule(schema)?));
    }
    if let Some(Calls { form, tools, is_parallel }) = calls {
        answers.push("calls");
        let frame = form.frame();
        let more = if is_parallel { format!("({} call)*", literal(frame.separator)) } else { String::new() };
        rules.push(format!("calls: {} call {more} {}", literal(frame.open), literal(frame.close)));
        let mut choices = Vec::new();
        for (index, (name, schema)) in tools.iter().enumerate() {
            choices.push(format!("{} arguments_{index}", literal(&form.head(name))));
            rules.push(format!("arguments_{index}: {}", json_rule(schema)?));
        }
        rules.push(format!("call: ({}) {}", choices.join(" | "), literal(frame.tail)));
    }
    let mut before = String::new();
    if starts_in_reasoning {
        rules.push(format!("reasoning[lazy]: /(?s:.*)/ {}", literal(reasoning::CLOSE)));
        before = format!("reasoning /{WHITE_SPACE}/?");
    }
    Ok(format!("start: {before} ({})\n{}\n", answers.join(" | "), rules.join("\n")))
}

fn json_rule(schema: &Value) -> Result<String, &'static str> {
    let mut keywords = match schema {
        Value::Object(keywords) => keywords.clone(),
        Value::Bool(true) => serde_json::Map::new(),
        _ => return Err("a schema must be an object"),
    };
    // This replaces any options of the caller's, which could switch checks off.
    keywords.insert("x-guidance".into(), json!({"whitespace_pattern": WHITE_SPACE}));
    Ok(format!("%json {}", Value::Object(keywords)))
}
