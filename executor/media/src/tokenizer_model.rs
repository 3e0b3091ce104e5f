//! Parses a `tokenizer.json` into a tokeniser whose memory does not grow as it is used.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokenizers::models::bpe::BPE;
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::{
    DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Result, Token,
    Tokenizer, TokenizerImpl,
};

/// A Unigram's trie has a level for each byte of a piece, and is dropped by recursion.
const MAX_PIECE_BYTES: usize = 1024;

/// For a model of any type, the library first copies the vocabulary into trees that are several times its size.
pub(crate) fn parse(json: &str) -> Result<Tokenizer> {
    type Of<M> =
        TokenizerImpl<Uncached<M>, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;
    #[derive(Deserialize)]
    struct File<'a> {
        #[serde(borrow)]
        model: Outline<'a>,
    }
    #[derive(Deserialize)]
    struct Outline<'a> {
        r#type: Option<String>,
        #[serde(borrow)]
        vocab: Option<&'a RawValue>,
    }
    let File { model } = serde_json::from_str(json)?;
    // Only a Unigram's vocabulary is a list, and older files do not name the type.
    if let Some(list) = model.vocab.map(RawValue::get).filter(|vocab| vocab.starts_with('[')) {
        let pieces: Vec<(String, f64)> = serde_json::from_str(list)?;
        if let Some(id) = pieces.iter().position(|(piece, _)| piece.len() > MAX_PIECE_BYTES) {
            return Err(format!("token {id} is longer than {MAX_PIECE_BYTES} bytes").into());
        }
    }
    fn read<M: DeserializeOwned + Model + Into<ModelWrapper>>(json: &str) -> serde_json::Result<Tokenizer> {
        serde_json::from_str::<Of<M>>(json).map(Into::into)
    }
    let typed = match model.r#type.as_deref() {
        Some("BPE") => read::<BPE>(json).ok(),
        Some("Unigram") => read::<Unigram>(json).ok(),
        Some("WordPiece") => read::<WordPiece>(json).ok(),
        _ => None,
    };
    // Only the reader for any type passes over a key that it does not know.
    Ok(typed.map_or_else(|| read::<ModelWrapper>(json), Ok)?)
}

/// A model that loses its cache of words, which no ledger would count, as it becomes a [`Tokenizer`]'s. After that it
/// could be changed only in a copy, and a Unigram's trie may take hundreds of megabytes.
#[derive(Deserialize)]
#[serde(transparent)]
struct Uncached<M>(M);

impl<M: Into<ModelWrapper>> From<Uncached<M>> for ModelWrapper {
    fn from(model: Uncached<M>) -> Self {
        let mut model: Self = model.0.into();
        match &mut model {
            Self::BPE(model) => {
                model.resize_cache(0);
                // Dropout is for training.
                model.dropout = None;
            }
            Self::Unigram(model) => model.resize_cache(0),
            Self::WordPiece(_) | Self::WordLevel(_) => {}
        }
        model
    }
}

impl<M: Model> Model for Uncached<M> {
    type Trainer = M::Trainer;

    fn tokenize(&self, sequence: &str) -> Result<Vec<Token>> {
        self.0.tokenize(sequence)
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.0.id_to_token(id)
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        self.0.get_vocab()
    }

    fn get_vocab_size(&self) -> usize {
        self.0.get_vocab_size()
    }

    fn save(&self, folder: &Path, prefix: Option<&str>) -> Result<Vec<PathBuf>> {
        self.0.save(folder, prefix)
    }

    fn get_trainer(&self) -> Self::Trainer {
        self.0.get_trainer()
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::heap;
    use serde_json::json;

    use super::*;

    #[test]
    fn no_model_keeps_the_words_that_it_has_read() {
        let scored = json!([["?", 0.0], ["0", -1.0], ["1", -1.0], ["10", -1.5]]);
        let (ids, merges) = (json!({"?": 0, "0": 1, "1": 2, "10": 3}), json!(["1 0"]));
        for model in [
            json!({"type": "Unigram", "unk_id": 0, "vocab": scored}),
            json!({"unk_id": 0, "vocab": scored}),
            json!({"type": "BPE", "vocab": ids, "merges": merges}),
            json!({"type": "BPE", "vocab": ids, "merges": merges, "dropout": 1.0}),
        ] {
            let tokenizer = parse(&json!({"model": model}).to_string()).unwrap();
            let encode = |word: u32| tokenizer.encode(format!("{word:b}"), false).unwrap();
            assert_eq!(encode(0b1100).get_ids(), [2, 3, 1], "{model}");
            let ((), kept) = heap::measure(|| (0..500).for_each(|word| drop(encode(word))));
            assert_eq!(kept, 0, "{model}");
        }
    }

    #[test]
    fn a_piece_that_would_exhaust_the_stack_is_refused() {
        let read = |bytes| parse(&json!({"model": {"vocab": [["?", 0.0], ["a".repeat(bytes), -1.0]]}}).to_string());
        assert_eq!(read(MAX_PIECE_BYTES).unwrap().token_to_id(&"a".repeat(MAX_PIECE_BYTES)), Some(1));
        assert_eq!(read(100_000).err().unwrap().to_string(), "token 1 is longer than 1024 bytes");
    }

    #[test]
    fn a_model_is_read_with_or_without_its_type_and_keys_that_are_not_known() {
        let word_piece = r#""unk_token": "b", "continuing_subword_prefix": "", "max_input_chars_per_word": 9"#;
        for (kind, own) in [("BPE", r#""merges": []"#), ("WordPiece", word_piece)] {
            for more in [format!(r#""type": "{kind}","#), format!(r#""type": "{kind}", "new": [1],"#), String::new()] {
                let json = format!(r#"{{"model": {{{more} {own}, "vocab": {{"b": 0, "a": 1}}}}}}"#);
                assert_eq!(parse(&json).unwrap().encode("ab", false).unwrap().get_ids(), [1, 0], "{json}");
            }
        }
    }
}
