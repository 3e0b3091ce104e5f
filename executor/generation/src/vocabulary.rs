//! The bytes of each token, from a `tokenizer.json`.

use std::collections::HashMap;
use std::sync::OnceLock;

use millrace_ir::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::decoder::Decoder;
use crate::grammar::TokenTrie;

/// A GPU tests each token against each gap, so for more a mask is quicker.
const MOST_GAPS: usize = 32;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum TokenKind {
    /// The tokeniser has no token with this id.
    #[default]
    Missing,
    Text,
    /// SentencePiece's `<0x41>`.
    Byte,
    Special,
}

/// What becomes of the space that SentencePiece puts before a text.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum LeadingSpace {
    #[default]
    Keep,
    DropOne,
    DropFromFirstToken,
}

/// A model's tokens. Make one for each model, and share it among requests.
pub struct Vocabulary {
    bytes: Vec<u8>,
    /// Where each token starts in `bytes`, and where the last ends.
    offsets: Vec<usize>,
    kinds: Vec<TokenKind>,
    pub(crate) specials: Vec<u32>,
    /// The ranges of ids that have no token, if they are few.
    pub(crate) gaps: Vec<[u32; 2]>,
    /// Otherwise, a bit for each id that has one.
    pub(crate) present: Vec<u32>,
    pub(crate) logits: usize,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) leading_space: LeadingSpace,
    trie: OnceLock<Result<TokenTrie>>,
}

impl Vocabulary {
    /// `logits` is the length of the model's rows, which may be more or less than the tokeniser's count of tokens.
    /// Any of `end_tokens` ends a reply.
    pub fn new(tokenizer_json: &str, logits: usize, end_tokens: &[u32]) -> Result<Self> {
        let (tokens, leading_space) = read(tokenizer_json, logits).map_err(|error| error.within("tokenizer.json"))?;
        let (mut bytes, mut offsets, mut kinds) = (Vec::new(), vec![0], Vec::new());
        for (kind, token) in tokens {
            bytes.extend(token);
            offsets.push(bytes.len());
            kinds.push(kind);
        }
        let bits =
            |kinds: &[TokenKind]| kinds.iter().rfold(0, |bits, &it| bits << 1 | u32::from(it != TokenKind::Missing));
        let (gaps, present) = match gaps(&kinds) {
            gaps if gaps.len() <= MOST_GAPS => (gaps, Vec::new()),
            _ => (Vec::new(), kinds.chunks(32).map(bits).collect()),
        };
        Ok(Self {
            specials: (0..).zip(&kinds).filter(|(_, kind)| **kind == TokenKind::Special).map(|(id, _)| id).collect(),
            gaps,
            present,
            end_tokens: end_tokens.iter().copied().filter(|&id| (id as usize) < kinds.len()).collect(),
            bytes,
            offsets,
            kinds,
            logits,
            leading_space,
            trie: OnceLock::new(),
        })
    }

    /// Ids from this one up are never sampled.
    pub fn token_count(&self) -> usize {
        self.kinds.len()
    }

    /// A token's bytes, which may be part of a character. A special token gives its name, and an unknown id nothing.
    pub fn bytes(&self, token: u32) -> &[u8] {
        match self.offsets.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    /// How many characters start in a token.
    pub fn characters(&self, token: u32) -> usize {
        self.bytes(token).iter().filter(|&&byte| byte & 0xC0 != 0x80).count()
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.kind(token) == TokenKind::Special
    }

    /// A whole text, as the `tokenizers` library decodes it.
    pub fn decode(&self, tokens: &[u32], skip_special: bool) -> String {
        let mut decoder = Decoder::new(self, true, if skip_special { Vec::new() } else { self.specials.clone() });
        let text: String = tokens.iter().map(|&token| decoder.push(self, token)).collect();
        text + &decoder.finish()
    }

    /// What it holds on the heap. This grows once, when the first request with a grammar builds a trie of the tokens.
    pub fn memory_bytes(&self) -> usize {
        let trie = self.trie.get().and_then(|trie| trie.as_ref().ok()).map_or(0, |trie| trie.memory_bytes);
        self.bytes.capacity() + self.offsets.capacity() * size_of::<usize>() + self.kinds.capacity() + trie
    }

    pub(crate) fn kind(&self, token: u32) -> TokenKind {
        self.kinds.get(token as usize).copied().unwrap_or_default()
    }

    pub(crate) fn trie(&self) -> Result<&TokenTrie> {
        self.trie.get_or_init(|| TokenTrie::new(self)).as_ref().map_err(Error::clone)
    }
}

fn gaps(kinds: &[TokenKind]) -> Vec<[u32; 2]> {
    let mut gaps: Vec<[u32; 2]> = Vec::new();
    for (id, _) in (0..).zip(kinds).filter(|(_, kind)| **kind == TokenKind::Missing) {
        match gaps.last_mut() {
            Some([_, end]) if *end == id => *end += 1,
            _ => gaps.push([id, id + 1]),
        }
    }
    gaps
}

type Token = (TokenKind, Vec<u8>);

/// Without the merges, which are most of a file.
#[derive(Default, Deserialize)]
#[serde(default)]
struct File {
    decoder: Value,
    added_tokens: Value,
    model: Model,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    vocab: Value,
}

/// llguidance has such a reader, but it knows neither Metaspace nor Unigram, and panics on a token like `<0x`.
fn read(json: &str, logits: usize) -> Result<(Vec<Token>, LeadingSpace)> {
    let file: File = serde_json::from_str(json).map_err(|error| Error::invalid(error.to_string()))?;
    let mut spelling = Spelling::default();
    spelling.add(&file.decoder)?;

    let mut listed: Vec<(Option<u64>, Option<&str>, bool)> = match &file.model.vocab {
        Value::Object(ids) => ids.iter().map(|(name, id)| (id.as_u64(), Some(name.as_str()), false)).collect(),
        Value::Array(scored) => (0..).zip(scored).map(|(id, pair)| (Some(id), pair[0].as_str(), false)).collect(),
        _ => Vec::new(),
    };
    let added = file.added_tokens.as_array().into_iter().flatten();
    listed.extend(added.map(|it| (it["id"].as_u64(), it["content"].as_str(), it["special"] == true)));

    let mut tokens = Vec::new();
    for (id, name, is_special) in listed {
        let (id, name) = id.zip(name).ok_or_else(|| Error::invalid("a token lacks its id or its text"))?;
        if id < logits as u64 {
            tokens.resize(tokens.len().max(id as usize + 1), Token::default());
            let (kind, bytes) = spelling.token(name);
            tokens[id as usize] = (if is_special { TokenKind::Special } else { kind }, bytes);
        }
    }
    if tokens.is_empty() {
        return Err(Error::invalid("it has no tokens"));
    }
    Ok((tokens, spelling.leading_space))
}

/// How a tokeniser's decoder turns a token's name into bytes.
#[derive(Default)]
struct Spelling {
    byte_of: Option<HashMap<char, u8>>,
    /// The character that stands for a space.
    space: Option<String>,
    has_byte_fallback: bool,
    is_fused: bool,
    leading_space: LeadingSpace,
}

impl Spelling {
    fn add(&mut self, decoder: &Value) -> Result<()> {
        let mark = |value: &Value| value.as_str().filter(|it| !it.is_empty()).map(String::from);
        let strips = |start: u64| decoder["content"] == " " && decoder["start"] == start && decoder["stop"] == 0;
        match decoder["type"].as_str().unwrap_or("none") {
            "Sequence" => decoder["decoders"].as_array().into_iter().flatten().try_for_each(|it| self.add(it))?,
            "ByteLevel" => (self.byte_of, self.is_fused) = (Some(byte_level_alphabet()), true),
            "ByteFallback" => self.has_byte_fallback = true,
            "Fuse" => self.is_fused = true,
            "Strip" if strips(0) => {}
            "Strip" if strips(1) && self.is_fused => self.leading_space = LeadingSpace::DropOne,
            "Replace"
                if self.space.is_none() && decoder["content"] == " " && decoder["pattern"]["String"].is_string() =>
            {
                self.space = mark(&decoder["pattern"]["String"]);
            }
            "Metaspace" if self.space.is_none() && !self.is_fused => {
                self.space = mark(&decoder["replacement"]);
                if decoder["prepend_scheme"] != "never" && decoder["add_prefix_space"] != false {
                    self.leading_space = LeadingSpace::DropFromFirstToken;
                }
            }
            other => return Err(Error::unsupported(format!("text cannot be generated with this decoder: {other}"))),
        }
        Ok(())
    }

    fn token(&self, name: &str) -> Token {
        let digits = name.strip_prefix("<0x").and_then(|it| it.strip_suffix('>')).filter(|it| it.len() == 2);
        if self.has_byte_fallback
            && let Some(byte) = digits.and_then(|it| u8::from_str_radix(it, 16).ok())
        {
            return (TokenKind::Byte, vec![byte]);
        }
        let name = self.space.as_ref().map_or_else(|| name.to_owned(), |space| name.replace(space, " "));
        // An added token may be written in plain text.
        let mapped = self.byte_of.as_ref().and_then(|bytes| name.chars().map(|it| bytes.get(&it).copied()).collect());
        (TokenKind::Text, mapped.unwrap_or_else(|| name.into_bytes()))
    }
}

/// GPT-2 writes a visible Latin-1 byte as itself, and the others as the characters from U+0100 up.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (visible, others): (Vec<u8>, Vec<u8>) = (0..=255).partition(|it| matches!(it, 33..=126 | 161..=172 | 174..));
    visible.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}
