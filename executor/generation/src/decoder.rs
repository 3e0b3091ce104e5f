//! Turns tokens into text as they come, in whole characters.

use std::char::REPLACEMENT_CHARACTER;

use crate::vocabulary::{LeadingSpace, TokenKind, Vocabulary};

/// Joined, its pieces are what the `tokenizers` library makes of all the tokens at once.
#[derive(Clone)]
pub(crate) struct Decoder {
    /// The special tokens that are not skipped, in order.
    kept: Vec<u32>,
    leading_space: LeadingSpace,
    /// The start of a character.
    partial: Vec<u8>,
    /// Byte tokens in a row. That library replaces them all if any is invalid, so they wait for the row's end.
    byte_run: Vec<u8>,
}

impl Decoder {
    pub fn new(vocabulary: &Vocabulary, starts_text: bool, kept: Vec<u32>) -> Self {
        let leading_space = if starts_text { vocabulary.leading_space } else { LeadingSpace::Keep };
        Self { kept, leading_space, partial: Vec::new(), byte_run: Vec::new() }
    }

    pub fn push(&mut self, vocabulary: &Vocabulary, token: u32) -> String {
        let kind = vocabulary.kind(token);
        if kind == TokenKind::Missing || (kind == TokenKind::Special && self.kept.binary_search(&token).is_err()) {
            return String::new();
        }
        let is_first = self.leading_space == LeadingSpace::DropFromFirstToken;
        if is_first {
            self.leading_space = LeadingSpace::Keep;
        }
        if kind == TokenKind::Byte {
            self.byte_run.extend(vocabulary.bytes(token));
            return String::new();
        }
        let mut text = self.end_byte_run();
        self.partial.extend(vocabulary.bytes(token).iter().filter(|&&byte| !(is_first && byte == b' ')));
        let last = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if is_unfinished { last.len() } else { 0 };
        text += &String::from_utf8_lossy(self.partial.drain(..whole).as_slice());
        self.strip(text)
    }

    pub fn finish(&mut self) -> String {
        let text = self.end_byte_run() + &String::from_utf8_lossy(&std::mem::take(&mut self.partial));
        self.strip(text)
    }

    fn end_byte_run(&mut self) -> String {
        String::from_utf8(std::mem::take(&mut self.byte_run))
            .unwrap_or_else(|error| error.as_bytes().iter().map(|_| REPLACEMENT_CHARACTER).collect())
    }

    fn strip(&mut self, mut text: String) -> String {
        if self.leading_space == LeadingSpace::DropOne && !text.is_empty() {
            self.leading_space = LeadingSpace::Keep;
            if text.starts_with(' ') {
                text.remove(0);
            }
        }
        text
    }
}
