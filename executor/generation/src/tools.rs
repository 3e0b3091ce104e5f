//! Finds tool calls in a reply. It reads a character at a time, so it does not matter where tokens end.
//!
//! A call that the model chose to make is held until it is whole, since a stream cannot take back one that turns out
//! malformed. A forced call is kept well formed by a grammar, so its arguments leave as they come.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;

use serde_json::value::RawValue;

use crate::delta::Delta;
use crate::stop::partial_start;
use crate::tool_form::{ARGS, CLOSE_TAG, ToolForm};

/// The most text between Mistral's opener and the arguments.
const MAX_HEAD_BYTES: usize = 512;

/// Finds the end of a JSON object or array, without checking what is inside.
#[derive(Clone, Default)]
struct Brackets {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Brackets {
    /// Whether this character closes the value.
    fn push(&mut self, next: char) -> bool {
        match (self.in_string, next) {
            _ if self.is_escaped => self.is_escaped = false,
            (true, '\\') => self.is_escaped = true,
            (_, '"') => self.in_string = !self.in_string,
            (false, '{' | '[') => self.depth += 1,
            (false, '}' | ']') if self.depth > 0 => {
                self.depth -= 1;
                return self.depth == 0;
            }
            _ => {}
        }
        false
    }
}

#[derive(Clone)]
struct Call {
    name: String,
    arguments: String,
}

/// Offsets are into the text that is held.
#[derive(Clone, Default)]
enum State {
    #[default]
    Text,
    /// After an opener, which ends at `start`.
    Head {
        start: usize,
    },
    Json {
        start: usize,
        brackets: Brackets,
        name: Option<String>,
    },
    /// Before the closing tag, of which so many bytes have come.
    Closing {
        calls: Vec<Call>,
        matched: usize,
    },
    ForcedArguments(Brackets),
}

#[derive(Clone)]
pub(crate) struct ToolParser {
    form: ToolForm,
    names: Arc<[String]>,
    /// The head of each name's call, if calls are forced.
    forced_heads: Option<Arc<[String]>>,
    max_calls: usize,
    calls: usize,
    state: State,
    /// What may be part of a call, with the white space before it.
    held: String,
    /// Whether content has come since the start, or since the last call.
    follows_content: bool,
}

impl ToolParser {
    pub fn new(form: ToolForm, names: Vec<String>, is_forced: bool, is_parallel: bool) -> Self {
        Self {
            form,
            forced_heads: is_forced.then(|| names.iter().map(|name| form.head(name)).collect()),
            names: names.into(),
            max_calls: if is_parallel { usize::MAX } else { 1 },
            calls: 0,
            state: State::Text,
            held: String::new(),
            follows_content: false,
        }
    }

    /// Whether there have been calls, and none is unfinished.
    pub fn has_called(&self) -> bool {
        self.calls > 0 && !matches!(self.state, State::ForcedArguments(_))
    }

    /// Whether the reply has all the calls that it may.
    pub fn is_full(&self) -> bool {
        self.calls == self.max_calls && self.has_called()
    }

    pub fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        for next in text.chars() {
            if self.is_full() {
                return;
            }
            self.state = match take(&mut self.state) {
                State::Text if self.forced_heads.is_some() => self.read_forced_head(next, deltas),
                state => self.read(state, next, deltas),
            };
        }
    }

    pub fn finish(&mut self, deltas: &mut Vec<Delta>) {
        // Models often end without the closing tag.
        if let State::Closing { calls, .. } = &mut self.state {
            let calls = take(calls);
            self.state = self.accept(calls, deltas);
        }
        let is_frame = self.forced_heads.is_some() || self.is_between_calls();
        if self.calls == 0 || !is_frame {
            self.reject(deltas);
        }
    }

    fn read(&mut self, state: State, next: char, deltas: &mut Vec<Delta>) -> State {
        let is_mistral = matches!(self.form, ToolForm::MistralList | ToolForm::MistralNamed);
        match state {
            State::Text if next == '{' && self.form == ToolForm::Llama && self.is_between_calls() => {
                self.start_json(None, next)
            }
            State::Text => self.read_text(next, deltas),
            State::Head { start } => {
                let head = self.held[start..].trim();
                if head.is_empty() && (next == '{' || (next == '[' && is_mistral)) {
                    self.start_json(None, next)
                } else if next == '{' && head.ends_with(ARGS) {
                    self.start_json(head.split('[').next().map(|name| name.trim().to_owned()), next)
                } else if (is_mistral || next.is_whitespace()) && self.held.len() - start < MAX_HEAD_BYTES {
                    self.held.push(next);
                    State::Head { start }
                } else {
                    self.reject(deltas);
                    self.read_text(next, deltas)
                }
            }
            // A tag shows that a bracket was left open.
            State::Json { brackets, .. } if next == '<' && !brackets.in_string => {
                self.reject(deltas);
                self.read_text(next, deltas)
            }
            State::Json { start, mut brackets, name } => {
                self.held.push(next);
                if !brackets.push(next) {
                    return State::Json { start, brackets, name };
                }
                match self.parse(name, &self.held[start..]) {
                    Some(calls) if self.form == ToolForm::Tagged => State::Closing { calls, matched: 0 },
                    Some(calls) => self.accept(calls, deltas),
                    None => self.reject(deltas),
                }
            }
            State::Closing { calls, matched } => {
                let is_next = CLOSE_TAG[matched..].starts_with(next);
                if !(is_next || (matched == 0 && next.is_whitespace())) {
                    // What looked like the start of the closing tag may start an opening one.
                    self.held.truncate(self.held.len() - matched);
                    self.reject(deltas);
                    self.held += &CLOSE_TAG[..matched];
                    return self.read_text(next, deltas);
                }
                self.held.push(next);
                let matched = matched + usize::from(is_next);
                if matched == CLOSE_TAG.len() { self.accept(calls, deltas) } else { State::Closing { calls, matched } }
            }
            State::ForcedArguments(mut brackets) => {
                Delta::ToolArguments { index: self.calls - 1, text: next.into() }.append_to(deltas);
                if brackets.push(next) { State::Text } else { State::ForcedArguments(brackets) }
            }
        }
    }

    fn read_text(&mut self, next: char, deltas: &mut Vec<Delta>) -> State {
        self.held.push(next);
        if self.held.ends_with(self.form.opener()) {
            return State::Head { start: self.held.len() };
        }
        if !next.is_whitespace() {
            let before = self.held[..partial_start(&self.held, self.form.opener())].trim_end();
            if !before.is_empty() && !self.is_separator(before) {
                Delta::Content(self.held.drain(..before.len()).collect()).append_to(deltas);
                self.follows_content = true;
            }
        }
        State::Text
    }

    fn read_forced_head(&mut self, next: char, deltas: &mut Vec<Delta>) -> State {
        self.held.push(next);
        let mut heads = self.forced_heads.iter().flat_map(|heads| heads.iter());
        let Some(tool) = heads.position(|head| self.held.ends_with(head)) else { return State::Text };
        deltas.push(Delta::ToolCall { index: self.calls, name: self.names[tool].clone() });
        self.calls += 1;
        self.held.clear();
        State::ForcedArguments(Brackets::default())
    }

    fn is_between_calls(&self) -> bool {
        self.is_separator(&self.held)
    }

    /// Whether this is only what may come before the first call or after another.
    fn is_separator(&self, text: &str) -> bool {
        let is_semicolon = self.form == ToolForm::Llama && self.calls > 0 && text.trim() == ";";
        !self.follows_content && (is_semicolon || text.trim().is_empty())
    }

    fn start_json(&mut self, name: Option<String>, bracket: char) -> State {
        self.held.push(bracket);
        State::Json { start: self.held.len() - 1, brackets: Brackets { depth: 1, ..Brackets::default() }, name }
    }

    /// The calls in a JSON value, if each names one of the tools and has an object for its arguments.
    fn parse(&self, name: Option<String>, json: &str) -> Option<Vec<Call>> {
        let checked = |name: String, arguments: &str| {
            (self.names.contains(&name) && arguments.starts_with('{'))
                .then(|| Call { name, arguments: arguments.into() })
        };
        let call = |json: &RawValue| {
            let fields: HashMap<String, &RawValue> = serde_json::from_str(json.get()).ok()?;
            let arguments = fields.get("arguments").or(fields.get("parameters")).map(|it| it.get());
            let arguments = arguments.or((fields.len() == 1 && self.form != ToolForm::Llama).then_some("{}"))?;
            checked(serde_json::from_str(fields.get("name")?.get()).ok()?, arguments)
        };
        let value: &RawValue = serde_json::from_str(json).ok()?;
        match (name, serde_json::from_str::<Vec<&RawValue>>(json)) {
            (Some(name), _) => Some(vec![checked(name, json)?]),
            (None, Ok(list)) if !list.is_empty() => list.into_iter().map(call).collect(),
            (None, _) => Some(vec![call(value)?]),
        }
    }

    fn accept(&mut self, calls: Vec<Call>, deltas: &mut Vec<Delta>) -> State {
        for Call { name, arguments } in calls.into_iter().take(self.max_calls - self.calls) {
            deltas.push(Delta::ToolCall { index: self.calls, name });
            deltas.push(Delta::ToolArguments { index: self.calls, text: arguments });
            self.calls += 1;
        }
        self.held.clear();
        self.follows_content = false;
        State::Text
    }

    /// Lets what was held out as content.
    fn reject(&mut self, deltas: &mut Vec<Delta>) -> State {
        Delta::Content(take(&mut self.held)).append_to(deltas);
        self.follows_content = true;
        State::Text
    }
}
