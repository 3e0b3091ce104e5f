//! What a decoder's files say of how it generates: where a reply ends, and how tokens are drawn unless a request says.

use millrace_ir::Result;
use serde::Deserialize;

use crate::Files;
use crate::config::Config;

pub(crate) const GENERATION_FILE: &str = "generation_config.json";
/// ONNX Runtime's model builder writes it in place of both configurations.
pub(crate) const BUILDER_FILE: &str = "genai_config.json";

/// Each would change replies, with the values that do not.
const UNSUPPORTED: [(&str, &[&str]); 14] = [
    ("bad_words_ids", &["[]"]),
    ("begin_suppress_tokens", &["[]"]),
    ("epsilon_cutoff", &["0", "0.0"]),
    ("eta_cutoff", &["0", "0.0"]),
    ("forced_bos_token_id", &[]),
    ("guidance_scale", &["1", "1.0"]),
    ("min_length", &["0"]),
    ("min_new_tokens", &["0"]),
    ("no_repeat_ngram_size", &["0"]),
    ("num_beams", &["1"]),
    ("penalty_alpha", &["0", "0.0"]),
    ("sequence_bias", &["[]"]),
    ("suppress_tokens", &["[]"]),
    ("typical_p", &["1", "1.0"]),
];

#[derive(Debug, Default)]
pub struct GenerationConfig {
    /// Beside the tokeniser's own.
    pub end_tokens: Vec<u32>,
    pub stop_strings: Vec<String>,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub max_new_tokens: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore<T> {
    One(T),
    More(Vec<T>),
}

fn list<T: serde::de::DeserializeOwned>(config: &Config, key: &str, each: &str) -> Result<Vec<T>> {
    Ok(match config.get(key, &format!("{each}, or a list of them"))? {
        Some(OneOrMore::One(one)) => vec![one],
        Some(OneOrMore::More(more)) => more,
        None => Vec::new(),
    })
}

impl GenerationConfig {
    pub(crate) fn read(config: &Config, files: &Files) -> Result<Self> {
        Self::read_beside(&[], config, files)
    }

    /// For a caller that itself implements the keys `taken`.
    pub(crate) fn read_beside(taken: &[&str], config: &Config, files: &Files) -> Result<Self> {
        let built = Config::of_file(files, BUILDER_FILE)?;
        let own = if files.contains_key(GENERATION_FILE) {
            Config::of_file(files, GENERATION_FILE)?
        } else {
            built.section("search")?
        };
        UNSUPPORTED
            .iter()
            .filter(|(key, _)| !taken.contains(key))
            .try_for_each(|(key, harmless)| own.refuse_unless(key, harmless))?;
        let mut end_tokens = Vec::new();
        for file in [&own, config, &built.section("model")?] {
            // Some write -1 for none.
            end_tokens.extend(list::<i64>(file, "eos_token_id", "a token's id")?.into_iter().flat_map(u32::try_from));
        }
        let number = |key| own.get::<f32>(key, "a number");
        Ok(Self {
            end_tokens,
            stop_strings: list(&own, "stop_strings", "a string")?,
            temperature: if own.flag("do_sample", true)? { number("temperature")? } else { Some(0.0) },
            top_k: own.get::<i64>("top_k", "a whole number")?.map(|count| count.max(0) as usize),
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repetition_penalty: number("repetition_penalty")?,
            max_new_tokens: own.optional_size("max_new_tokens")?,
        })
    }
}
