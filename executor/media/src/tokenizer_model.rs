//! Parses a `tokenizer.json` into a tokeniser whose memory does not grow as it is used.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tokenizers::models::bpe::BPE;
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::{
    DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Result, Token,
    Tokenizer, TokenizerImpl,
};

/// For a model of any type, the library first copies the vocabulary into trees that are several times its size.
pub(crate) fn parse(json: &str) -> Result<Tokenizer> {
    type Of<M> =
        TokenizerImpl<Uncached<M>, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;
    #[derive(Deserialize)]
    struct File {
        model: Outline,
    }
    #[derive(Deserialize)]
    struct Outline {
        r#type: Option<String>,
    }
    let File { model } = serde_json::from_str(json)?;
    Ok(match model.r#type.as_deref() {
        Some("BPE") => serde_json::from_str::<Of<BPE>>(json)?.into(),
        Some("Unigram") => serde_json::from_str::<Of<Unigram>>(json)?.into(),
        Some("WordPiece") => serde_json::from_str::<Of<WordPiece>>(json)?.into(),
        _ => serde_json::from_str::<Of<ModelWrapper>>(json)?.into(),
    })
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
}
