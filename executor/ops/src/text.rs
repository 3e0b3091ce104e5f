//! Operators on strings. `StringConcat` is with the pointwise operators.

mod ngrams;
mod normalizer;
mod pattern;
mod split;
mod tokenize;
pub(crate) mod tokenizer;

use millrace_ir::{Error, Result};

use crate::Definition;

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("RegexFullMatch", (1, 1), pattern::RegexFullMatch::build),
    Definition::new("StringNormalizer", (1, 1), normalizer::StringNormalizer::build),
    Definition::new("StringSplit", (1, 1), split::StringSplit::build),
    Definition::new("TfIdfVectorizer", (1, 1), ngrams::TfIdfVectorizer::build),
];

/// In the domain `millrace`.
pub(crate) const OWN_TABLE: &[Definition] = &[Definition::new("Tokenize", (1, 2), tokenize::build)];

/// What that is drawn with.
pub(crate) const PARTS: &[Definition] = &[Definition::new("Tokens", (1, 2), tokenize::Tokens::build)];

fn utf8(text: &[u8]) -> Result<&str> {
    std::str::from_utf8(text).map_err(|error| Error::invalid(format!("a string is not UTF-8: {error}")))
}
