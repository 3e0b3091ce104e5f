//! Text to tokens, within a length, in work and memory that the length bounds.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use millrace_ir::{Error, ErrorKind, Result};
use serde::Deserialize;
use tokenizers::utils::truncation::truncate_encodings;
use tokenizers::{
    Decoder, Encoding, ModelWrapper, PostProcessor, PostProcessorWrapper, TruncationDirection, TruncationParams,
    TruncationStrategy,
};

use crate::Files;
use crate::tokenizer_files::{TOKENIZER_FILE, TokenizerConfig, damaged, tokenizer_json};
use crate::tokenizer_model::parse;

/// Of a longer text only this much is read, or more for a model that takes many tokens.
const LEAST_READ_BYTES: usize = 64 << 10;
const MOST_REREAD_BYTES: usize = 4 << 20;
const READ_BYTES_A_TOKEN: usize = 32;
/// Those at the end of a part of a text may differ from the whole text's.
const UNSURE_TOKENS: usize = 16;
/// The most heap that tokenising takes for each byte of a text, and for each character that could start a word.
const BYTE_BYTES: usize = 128;
const WORD_BYTES: usize = 640;

/// The end of a text from which tokens are dropped, or at which padding is added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    #[serde(alias = "Left")]
    Left,
    #[default]
    #[serde(alias = "Right")]
    Right,
}

/// One input: a text, or a pair such as a query and a document.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub first: &'a str,
    pub second: Option<&'a str>,
}

/// What is done to an input that is too long.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Cut {
    #[default]
    Nothing,
    /// A pair loses tokens from its longer text.
    Longer,
    Second,
}

/// How long an input may be, and how it is made so.
#[derive(Clone, Copy, Default)]
pub struct Length {
    /// With the special tokens.
    pub most: usize,
    pub cut: Cut,
    /// By default, the tokeniser's own.
    pub side: Option<Side>,
    /// The second text is first cut to this many tokens.
    pub most_of_second: Option<usize>,
    /// For a text that has its own, as a rendered chat does.
    pub omits_special_tokens: bool,
    pub least_read_bytes: usize,
}

impl Length {
    /// The same for a text that was [`Fitted::Unread`], with more of it read. `None` if that would be too much.
    pub fn reading_further(self) -> Option<Self> {
        (self.read_bytes() < MOST_REREAD_BYTES).then_some(Self { least_read_bytes: 4 * self.read_bytes(), ..self })
    }

    fn read_bytes(self) -> usize {
        // Offsets are kept in 32 bits.
        self.most.saturating_mul(READ_BYTES_A_TOKEN).max(self.least_read_bytes).clamp(LEAST_READ_BYTES, 1 << 30)
    }
}

pub enum Fitted {
    /// The part of a long text that was read has too few tokens to tell, as if it held one endless word.
    Unread {
        bytes: usize,
    },
    Fits(Encoded),
    /// If it is not exact, there are more tokens than this.
    TooLong {
        tokens: usize,
        is_exact: bool,
    },
}

/// Each list has an entry for each token.
pub struct Encoded {
    pub ids: Vec<u32>,
    pub types: Vec<u32>,
    /// Where each token comes from. It is `None` for those that the tokeniser adds.
    pub sources: Vec<Option<Source>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    pub is_second: bool,
    /// In bytes.
    pub start: u32,
    pub end: u32,
    /// Tokens of one word have the same number.
    pub word: u32,
}

impl Encoded {
    pub fn size_bytes(&self) -> usize {
        size_of_val(&*self.ids) + size_of_val(&*self.types) + size_of_val(&*self.sources)
    }
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// It is kept apart, since `inner` would trim offsets with it before a pair is joined, and then again.
    processor: Option<PostProcessorWrapper>,
    side: Side,
    padding_side: Side,
    max_tokens: Option<usize>,
    has_types: bool,
    unknown: Option<u32>,
    pad: u32,
    end: Option<u32>,
}

/// The tokens of as much of a text as was read.
struct Part {
    encoding: Encoding,
    /// The bytes before it.
    skipped: usize,
    is_whole: bool,
}

impl Tokenizer {
    /// About the most heap that a byte of its files takes in [`Self::read`].
    pub const READING_BYTES: usize = 24;

    pub fn read(files: &Files, lowercase: bool) -> Result<Self> {
        let (json, config) = (tokenizer_json(files, lowercase)?, TokenizerConfig::read(files)?.with_defaults(files)?);
        let mut inner = guarded(|| parse(&json)).map_err(|why| damaged(TOKENIZER_FILE, why))?;
        drop(json);
        let id =
            |named: Option<&str>, usual: [&str; 2]| named.into_iter().chain(usual).find_map(|it| inner.token_to_id(it));
        let (unknown, pad) =
            (id(config.unknown_token(), ["[UNK]", "<unk>"]), id(config.pad_token(), ["[PAD]", "<pad>"]));
        let end = config.end_token().and_then(|token| inner.token_to_id(token));
        let processor = inner.get_post_processor().cloned();
        inner.with_post_processor(None::<PostProcessorWrapper>);
        let tokenizer = Self {
            inner,
            processor,
            side: config.truncation_side(),
            padding_side: config.padding_side(),
            max_tokens: config.max_tokens(),
            has_types: config.gives_types(),
            unknown,
            pad: pad.unwrap_or(0),
            end,
        };
        // A template that names a token which it lacks fails only when it is used.
        let trial = tokenizer.encode(Text { first: "a", second: None }, Length { most: 64, ..Length::default() });
        trial.map_err(|error| damaged(TOKENIZER_FILE, error)).map(|_| tokenizer)
    }

    /// The most heap that [`Self::encode`] takes for a text.
    pub fn working_bytes(&self, text: &str, length: Length) -> usize {
        let read = &text[self.range_to_read(text, length)];
        BYTE_BYTES * read.len() + WORD_BYTES * read.chars().filter(|it| !it.is_ascii_alphabetic()).count()
    }

    pub fn encode(&self, text: Text<'_>, length: Length) -> Result<Fitted> {
        let failed = |why| Error::new(ErrorKind::InvalidRequest, format!("it cannot be tokenised: {why}"));
        guarded(|| self.fit(text, length)).map_err(failed)
    }

    fn fit(&self, text: Text<'_>, length: Length) -> tokenizers::Result<Fitted> {
        let Length { most, cut, side, most_of_second, omits_special_tokens, .. } = length;
        let side = side.unwrap_or(self.side);
        let direction = if side == Side::Left { TruncationDirection::Left } else { TruncationDirection::Right };
        let first = self.read_part(text.first, length)?;
        let mut second = text.second.map(|text| self.read_part(text, length)).transpose()?;
        let is_unsure = |part: &Part| !part.is_whole && part.encoding.len() < most + UNSURE_TOKENS;
        if is_unsure(&first) || second.as_ref().is_some_and(is_unsure) {
            return Ok(Fitted::Unread { bytes: length.read_bytes() });
        }
        if let Some((second, most)) = second.as_mut().zip(most_of_second) {
            second.is_whole |= second.encoding.len() >= most;
            second.encoding.truncate(most, 0, direction);
        }

        let processor = self.processor.as_ref().filter(|_| !omits_special_tokens);
        let added = processor.map_or(0, |processor| processor.added_tokens(second.is_some()));
        let parts = || [&first].into_iter().chain(&second);
        let tokens = added + parts().map(|part| part.encoding.len()).sum::<usize>();
        let uncut = added + if cut == Cut::Second { first.encoding.len() } else { 0 };
        if tokens > most && (cut == Cut::Nothing || uncut >= most) {
            let unsure = parts().filter(|part| !part.is_whole).count() * UNSURE_TOKENS;
            return Ok(Fitted::TooLong { tokens: most.max(tokens - unsure), is_exact: unsure == 0 });
        }

        let skipped = [first.skipped, second.as_ref().map_or(0, |part| part.skipped)];
        let strategy =
            if cut == Cut::Second { TruncationStrategy::OnlySecond } else { TruncationStrategy::LongestFirst };
        let params = TruncationParams { direction, max_length: most - added, strategy, stride: 0 };
        let (mut first, mut second) = truncate_encodings(first.encoding, second.map(|part| part.encoding), &params)?;
        // What was cut off would be paired with all that the other text lost.
        for (encoding, kind) in [&mut first].into_iter().chain(&mut second).zip(0..) {
            encoding.take_overflowing();
            encoding.set_type_ids(vec![kind; encoding.len()]);
        }
        let joined = match &self.processor {
            Some(processor) => processor.process(first, second, !omits_special_tokens)?,
            None => self.inner.post_process(first, second, false)?,
        };
        let sequences = joined.get_sequence_ids();
        let source = |token: usize| {
            let (sequence, (start, end)) = (sequences[token]?, joined.get_offsets()[token]);
            let [start, end] = [start, end].map(|offset| (offset + skipped[sequence.min(1)]) as u32);
            let word = joined.get_word_ids()[token].unwrap_or(u32::MAX);
            (joined.get_special_tokens_mask()[token] == 0).then_some(Source {
                is_second: sequence == 1,
                start,
                end,
                word,
            })
        };
        Ok(Fitted::Fits(Encoded {
            ids: joined.get_ids().to_vec(),
            types: if self.has_types { joined.get_type_ids().to_vec() } else { vec![0; joined.len()] },
            sources: (0..joined.len()).map(source).collect(),
        }))
    }

    fn range_to_read(&self, text: &str, length: Length) -> Range<usize> {
        match length.side.unwrap_or(self.side) {
            Side::Right => 0..text.floor_char_boundary(length.read_bytes()),
            Side::Left => text.ceil_char_boundary(text.len().saturating_sub(length.read_bytes()))..text.len(),
        }
    }

    fn read_part(&self, text: &str, length: Length) -> tokenizers::Result<Part> {
        let range = self.range_to_read(text, length);
        let (skipped, is_whole) = (range.start, range.len() == text.len());
        Ok(Part { encoding: self.inner.encode(&text[range], false)?, skipped, is_whole })
    }

    /// Cuts tokens that are given as such, if `length` says to.
    pub fn cut<'a>(&self, ids: &'a [u32], length: Length) -> &'a [u32] {
        match (length.cut, length.side.unwrap_or(self.side)) {
            (Cut::Nothing, _) => ids,
            (_, Side::Right) => &ids[..length.most.min(ids.len())],
            (_, Side::Left) => &ids[ids.len().saturating_sub(length.most)..],
        }
    }

    /// As the vocabulary spells it.
    pub fn spelling(&self, id: u32) -> String {
        self.inner.id_to_token(id).unwrap_or_default()
    }

    /// The text that spellings stand for.
    pub fn join(&self, spellings: Vec<String>) -> Result<String> {
        let Some(decoder) = self.inner.get_decoder() else { return Ok(spellings.join(" ")) };
        guarded(|| decoder.decode(spellings)).map_err(|why| damaged(TOKENIZER_FILE, why))
    }

    /// Whether the spelling of a token shows that it continues a word, as WordPiece's `##` does.
    pub fn marks_continuations(&self) -> bool {
        match self.inner.get_model() {
            ModelWrapper::WordPiece(model) => !model.continuing_subword_prefix.is_empty(),
            ModelWrapper::BPE(model) => model.continuing_subword_prefix.as_ref().is_some_and(|it| !it.is_empty()),
            _ => false,
        }
    }

    pub fn is_unknown(&self, id: u32) -> bool {
        self.unknown == Some(id)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().is_special_token(&self.spelling(id))
    }

    /// The token that ends a text.
    pub fn end(&self) -> Option<u32> {
        self.end
    }

    pub fn pad(&self) -> u32 {
        self.pad
    }

    pub fn padding_side(&self) -> Side {
        self.padding_side
    }

    /// The longest input that its files allow, with the special tokens.
    pub fn max_tokens(&self) -> Option<usize> {
        self.max_tokens
    }
}

/// The library panics on some faults in a tokeniser's file.
fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T, String> {
    let outcome = catch_unwind(AssertUnwindSafe(work)).map_err(|_| "its parts do not agree".to_owned())?;
    outcome.map_err(|error| error.to_string())
}
