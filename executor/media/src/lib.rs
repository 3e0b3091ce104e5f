//! What users send, turned into what a model takes. These are thin wrappers of crates, with no async.

#![forbid(unsafe_code)]

mod feeds;
mod json_keys;
mod picture;
mod pixel_feed;
mod template;
mod text;
mod tokenizer;
mod tokenizer_files;
mod tokenizer_model;

pub use feeds::Feeds;
pub use json_keys::check_json_keys;
pub use picture::{PREPROCESSOR_FILES, Picture, PixelFormat, Preprocessor};
pub use pixel_feed::PixelFeed;
pub use template::{ChatTemplate, Conversation};
pub use text::{decode_text, decoding_bytes};
pub use tokenizer::{Cut, Encoded, Fitted, Length, Side, Source, Text, Tokenizer};
pub use tokenizer_files::{TOKENIZER_FILE, VOCABULARY_FILES, has_tokenizer, pick_tokenizer_files, tokenizer_json};

/// A version's files, by name.
pub type Files = std::collections::BTreeMap<String, bytes::Bytes>;
