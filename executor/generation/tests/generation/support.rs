//! A small byte-level vocabulary, and ways to drive a generator.

use std::sync::{Arc, LazyLock};

use millrace_generation::*;
use millrace_ir::{ErrorKind, Result};
use serde_json::{Map, Value, json};

const WORDS: [&str; 12] =
    ["hello", " world", "{\"", "\": ", "\"}", "}}", "\n\n", "    ", "name", ">\n", "晴れ", "\", \""];
const SPECIAL: [&str; 8] =
    ["<|end|>", "<|user|>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "</think>"];
pub const END: u32 = 256 + WORDS.len() as u32;
pub const TOKENS: usize = END as usize + SPECIAL.len();
/// The model has more logits than there are tokens.
pub const LOGITS: usize = TOKENS + 9;

pub const TAGGED: &str = "<tool_call>";
pub const LLAMA: &str = r#"ipython "parameters": "#;
pub const MISTRAL: &str = "[TOOL_CALLS]";
pub const MISTRAL_NAMED: &str = "[TOOL_CALLS] [ARGS]";

/// Token N, below 256, is the byte N.
pub fn vocabulary() -> Arc<Vocabulary> {
    static VOCABULARY: LazyLock<Arc<Vocabulary>> = LazyLock::new(|| {
        let letter = |byte: u8| match byte {
            0..=32 => char::from_u32(256 + u32::from(byte)).unwrap(),
            127..=160 => char::from_u32(162 + u32::from(byte)).unwrap(),
            173 => 'Ń',
            _ => char::from(byte),
        };
        let names = (0..=255).map(|it| letter(it).to_string()).chain(WORDS.map(|it| it.bytes().map(letter).collect()));
        let ids: Map<_, _> = names.zip((0..).map(Value::from)).collect();
        let added: Vec<_> =
            (END..).zip(SPECIAL).map(|(id, it)| json!({"id": id, "content": it, "special": true})).collect();
        let file = json!({"decoder": {"type": "ByteLevel"}, "model": {"vocab": ids}, "added_tokens": added});
        Vocabulary::new(&file.to_string(), LOGITS, &[END]).unwrap().into()
    });
    VOCABULARY.clone()
}

/// One of the ways to write a text in tokens.
pub fn spell(text: &str, random: &mut fastrand::Rng) -> Vec<u32> {
    let (vocabulary, mut rest, mut tokens) = (vocabulary(), text.as_bytes(), Vec::new());
    while !rest.is_empty() {
        let fitting: Vec<u32> = (0..TOKENS as u32).filter(|&it| rest.starts_with(vocabulary.bytes(it))).collect();
        tokens.push(*random.choice(&fitting).unwrap());
        rest = &rest[vocabulary.bytes(tokens[tokens.len() - 1]).len()..];
    }
    tokens
}

pub fn favouring(token: u32, logits: usize) -> Vec<f32> {
    (0..logits as u32).map(|id| if id == token { 50.0 } else { 0.0 }).collect()
}

pub fn greedy() -> Options {
    Options { sampling: Sampling { temperature: 0.0, ..Sampling::default() }, max_tokens: 2000, ..Options::default() }
}

pub fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

pub fn chat<'a>(template: &'a str, tools: &'a [Value]) -> Chat<'a> {
    Chat { template, rendered: "", tools, tool_choice: ToolChoice::Auto, parallel_tool_calls: true }
}

#[derive(Debug)]
pub struct Reply {
    /// Joined.
    pub deltas: Vec<Delta>,
    pub pieces: usize,
    pub reason: FinishReason,
}

impl Reply {
    pub fn content(&self) -> String {
        self.deltas.iter().filter_map(|it| if let Delta::Content(text) = it { Some(&text[..]) } else { None }).collect()
    }
}

pub fn run(mut generator: Generator, mut logits: impl FnMut() -> Vec<f32>) -> Reply {
    let (mut deltas, mut pieces) = (Vec::new(), 0);
    loop {
        let output = generator.advance(&logits()).unwrap();
        pieces += output.deltas.len();
        output.deltas.into_iter().for_each(|delta| delta.append_to(&mut deltas));
        if let Next::Finished(reason) = output.next {
            return Reply { deltas, pieces, reason };
        }
    }
}

/// The reply of a model that wants to say these tokens, and then to end.
pub fn say(request: &Request, tokens: &[u32]) -> Reply {
    let mut tokens = tokens.iter();
    run(request.choice(0), || favouring(*tokens.next().unwrap_or(&END), LOGITS))
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, words: &str) {
    let error = outcome.err().unwrap_or_else(|| panic!("no refusal with {words}"));
    assert!(error.kind == ErrorKind::InvalidRequest && error.message.contains(words), "{words}: {error:?}");
}
