//! Gathers a tokeniser's files, in their old and new forms, into one `tokenizer.json`.

use std::collections::BTreeMap;

use millrace_ir::{Error, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::{Files, Side, check_json_keys, decode_text};

pub const TOKENIZER_FILE: &str = "tokenizer.json";
const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
const MODEL_CONFIG_FILE: &str = "config.json";
/// What older checkpoints have in place of [`TOKENIZER_FILE`].
pub const VOCABULARY_FILES: [&str; 4] = ["vocab.txt", "vocab.json", "merges.txt", "added_tokens.json"];

const ADVICE: &str = "`AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)` writes one";
const WORD_PIECE_CLASSES: [&str; 5] = ["Bert", "DistilBert", "Electra", "MobileBert", "MPNet"];
const BYTE_LEVEL_CLASSES: [&str; 2] = ["GPT2", "Roberta"];
const LEFT_PADDING_CLASSES: [&str; 5] = ["CodeLlama", "Cohere", "Gemma", "Llama", "XLNet"];

/// The parts of a `tokenizer.json`. The vocabulary is large, and stays text.
type Parts = BTreeMap<String, Box<RawValue>>;

/// Whether a version with files of these names is meant to have a tokeniser.
pub fn has_tokenizer(has: impl Fn(&str) -> bool) -> bool {
    [TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, "vocab.txt", "vocab.json"].into_iter().any(has)
}

/// The files that a tokeniser is read from, of those that there are, or else the name of the one that is missing.
pub fn pick_tokenizer_files(has: &dyn Fn(&str) -> bool) -> Result<Vec<&'static str>, &'static str> {
    let mut names = match has(TOKENIZER_FILE) {
        true => vec![TOKENIZER_FILE],
        false if has("vocab.txt") || has("vocab.json") => [&VOCABULARY_FILES[..], &[MODEL_CONFIG_FILE]].concat(),
        false => return Err(TOKENIZER_FILE),
    };
    names.extend([TOKENIZER_CONFIG_FILE, SPECIAL_TOKENS_FILE]);
    names.retain(|name| has(name));
    Ok(names)
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct TokenizerConfig {
    tokenizer_class: Option<String>,
    do_lower_case: Option<bool>,
    strip_accents: Option<bool>,
    tokenize_chinese_chars: Option<bool>,
    add_prefix_space: Option<bool>,
    added_tokens_decoder: Option<BTreeMap<u32, AddedToken>>,
    truncation_side: Option<Side>,
    padding_side: Option<Side>,
    model_max_length: Value,
    model_input_names: Option<Vec<String>>,
    eos_token: Option<Token>,
    unk_token: Option<Token>,
    cls_token: Option<Token>,
    sep_token: Option<Token>,
    pad_token: Option<Token>,
    mask_token: Option<Token>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Token {
    Text(String),
    Described { content: String },
}

#[derive(Clone, Default, Deserialize, serde::Serialize)]
#[serde(default)]
struct AddedToken {
    id: u32,
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: bool,
    special: bool,
}

impl TokenizerConfig {
    pub fn read(files: &Files) -> Result<Self> {
        let own: Self = parse(files, TOKENIZER_CONFIG_FILE)?.unwrap_or_default();
        // As in transformers, the older file wins, but is read only beside a configuration of its own age.
        if own.added_tokens_decoder.is_some() {
            return Ok(own);
        }
        let older: Self = parse(files, SPECIAL_TOKENS_FILE)?.unwrap_or_default();
        Ok(Self {
            eos_token: older.eos_token.or(own.eos_token),
            unk_token: older.unk_token.or(own.unk_token),
            cls_token: older.cls_token.or(own.cls_token),
            sep_token: older.sep_token.or(own.sep_token),
            pad_token: older.pad_token.or(own.pad_token),
            mask_token: older.mask_token.or(own.mask_token),
            ..own
        })
    }

    fn class_stem(&self) -> Option<&str> {
        Some(self.tokenizer_class.as_ref()?.trim_end_matches("Fast").trim_end_matches("Tokenizer"))
    }

    /// The class without its ending, if it is one of those `known`. If none is named, it is the model's own.
    fn class(&self, files: &Files, known: &[&'static str], file: &str) -> Result<Option<&'static str>> {
        let Some(class) = &self.tokenizer_class else {
            let model: Value = parse(files, MODEL_CONFIG_FILE)?.unwrap_or_default();
            let family = model["model_type"].as_str().unwrap_or_default();
            return Ok(known.iter().copied().find(|known| known.eq_ignore_ascii_case(family)));
        };
        match known.iter().find(|known| Some(**known) == self.class_stem()) {
            Some(known) => Ok(Some(known)),
            None => Err(Error::unsupported(format!("a {class:.100} needs {TOKENIZER_FILE}, not {file}; {ADVICE}"))),
        }
    }

    /// Fills in what this leaves to `tokenizer.json`: the sides that are cut and padded, and the token that pads.
    pub fn with_defaults(self, files: &Files) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Fitting {
            direction: Option<Side>,
            pad_token: Option<Token>,
        }
        let parts: Parts = parse(files, TOKENIZER_FILE)?.unwrap_or_default();
        let (truncation, padding): (Fitting, Fitting) = (part(&parts, "truncation")?, part(&parts, "padding")?);
        let of_class = self.class_stem().filter(|class| LEFT_PADDING_CLASSES.contains(class)).map(|_| Side::Left);
        Ok(Self {
            truncation_side: self.truncation_side.or(truncation.direction),
            padding_side: self.padding_side.or(padding.direction).or(of_class),
            pad_token: self.pad_token.or(padding.pad_token),
            ..self
        })
    }

    /// The end of a text that is cut, unless a request says.
    pub fn truncation_side(&self) -> Side {
        self.truncation_side.unwrap_or_default()
    }

    pub fn padding_side(&self) -> Side {
        self.padding_side.unwrap_or_default()
    }

    /// A tokeniser with no limit states a vast one.
    pub fn max_tokens(&self) -> Option<usize> {
        self.model_max_length.as_f64().filter(|length| (1.0..1e9).contains(length)).map(|length| length as usize)
    }

    /// Whether a model is told which text of a pair each token is of. The general classes do not tell it.
    pub fn gives_types(&self) -> bool {
        let is_general =
            matches!(self.tokenizer_class.as_deref(), Some("PreTrainedTokenizerFast" | "TokenizersBackend"));
        self.model_input_names.as_ref().map_or(!is_general, |names| names.iter().any(|name| name == "token_type_ids"))
    }

    pub fn unknown_token(&self) -> Option<&str> {
        self.unk_token.as_ref().map(Token::text)
    }

    pub fn end_token(&self) -> Option<&str> {
        self.eos_token.as_ref().map(Token::text)
    }

    pub fn pad_token(&self) -> Option<&str> {
        self.pad_token.as_ref().map(Token::text)
    }
}

impl Token {
    fn text(&self) -> &str {
        let (Self::Text(content) | Self::Described { content }) = self;
        content
    }
}

/// The tokeniser as `transformers` would load it, but with no truncation or padding of its own.
pub fn tokenizer_json(files: &Files, lowercase: bool) -> Result<String> {
    let config = TokenizerConfig::read(files)?;
    let mut parts: Parts = match parse(files, TOKENIZER_FILE)? {
        Some(parts) => parts,
        None if files.contains_key("vocab.txt") => word_piece(files, &config)?,
        None if files.contains_key("vocab.json") => byte_level(files, &config)?,
        None => bail!("there is no {TOKENIZER_FILE}, and a SentencePiece model is not read in its place; {ADVICE}"),
    };
    parts.retain(|name, _| !["truncation", "padding"].contains(&name.as_str()));

    let mut normalizer: Value = part(&parts, "normalizer")?;
    if normalizer["type"] == "BertNormalizer" {
        let TokenizerConfig { do_lower_case, strip_accents, tokenize_chinese_chars, .. } = config;
        let is_word_piece = config.class_stem().is_some_and(|class| WORD_PIECE_CLASSES.contains(&class));
        let options = [
            ("lowercase", do_lower_case.or(is_word_piece.then_some(true))),
            ("strip_accents", strip_accents),
            ("handle_chinese_chars", tokenize_chinese_chars),
        ];
        options
            .into_iter()
            .filter(|(_, value)| value.is_some())
            .for_each(|(key, value)| normalizer[key] = json!(value));
    }
    if lowercase {
        let steps = Vec::from_iter([json!({"type": "Lowercase"}), normalizer].into_iter().filter(|it| !it.is_null()));
        normalizer = json!({"type": "Sequence", "normalizers": steps});
    }
    parts.insert("normalizer".into(), raw(&normalizer));

    if let Some(adds_space) = config.add_prefix_space {
        for name in ["pre_tokenizer", "post_processor"] {
            let mut step: Value = part(&parts, name)?;
            if step["type"] == "ByteLevel" || step["type"] == "RobertaProcessing" {
                step["add_prefix_space"] = adds_space.into();
                parts.insert(name.into(), raw(&step));
            }
        }
    }

    let own: Vec<AddedToken> = part(&parts, "added_tokens")?;
    let listed = config.added_tokens_decoder.into_iter().flatten().map(|(id, token)| AddedToken { id, ..token });
    // The later of two with one id wins.
    let added: BTreeMap<_, _> = listed.chain(own).map(|token| (token.id, token)).collect();
    parts.insert("added_tokens".into(), raw(&Vec::from_iter(added.into_values())));
    Ok(serde_json::to_string(&parts).expect("its keys are strings"))
}

fn word_piece(files: &Files, config: &TokenizerConfig) -> Result<Parts> {
    let class = config.class(files, &WORD_PIECE_CLASSES, "vocab.txt")?;
    let text = text(files, "vocab.txt")?.unwrap_or_default();
    let vocabulary: BTreeMap<&str, u32> = text.lines().zip(0..).collect();
    let is_mpnet = class.map_or(!vocabulary.contains_key("[CLS]"), |class| class == "MPNet");
    let defaults = if is_mpnet {
        ["<s>", "</s>", "[UNK]", "<pad>", "<mask>"]
    } else {
        ["[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]"]
    };
    let special = special_tokens(config, defaults, |token| vocabulary.get(token).copied());
    let [Some(first), Some(separator), Some(unknown), ..] = special else {
        bail!("vocab.txt lacks one of the special tokens, which by default are {}", defaults[..3].join(", "));
    };
    let processor = if is_mpnet { "RobertaProcessing" } else { "BertProcessing" };
    let mut processor = json!({"type": processor, "cls": first, "sep": separator});
    if is_mpnet {
        (processor["trim_offsets"], processor["add_prefix_space"]) = (false.into(), false.into());
    }
    let normalizer = json!({
        "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "strip_accents": null, "lowercase": true,
    });
    let model = json!({
        "type": "WordPiece", "unk_token": unknown.0, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        "vocab": vocabulary,
    });
    Ok(parts([
        ("added_tokens", added_tokens(files, special.into_iter().flatten())?),
        ("normalizer", normalizer),
        ("pre_tokenizer", json!({"type": "BertPreTokenizer"})),
        ("model", model),
        ("post_processor", processor),
        ("decoder", json!({"type": "WordPiece", "prefix": "##", "cleanup": true})),
    ]))
}

fn byte_level(files: &Files, config: &TokenizerConfig) -> Result<Parts> {
    let class = config.class(files, &BYTE_LEVEL_CLASSES, "vocab.json")?;
    let vocabulary: BTreeMap<String, u32> = parse(files, "vocab.json")?.unwrap_or_default();
    let Some(merges) = text(files, "merges.txt")? else {
        bail!("vocab.json needs merges.txt, or else {TOKENIZER_FILE}")
    };
    let merges: Vec<_> = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    ensure!(vocabulary.contains_key("Ġ"), "vocab.json is not of bytes, so it needs {TOKENIZER_FILE}; {ADVICE}");
    let is_roberta = class.map_or(!vocabulary.contains_key("<|endoftext|>"), |class| class == "Roberta");
    let defaults = if is_roberta { ["<s>", "</s>", "<unk>", "<pad>", "<mask>"] } else { ["<|endoftext|>"; 5] };
    let special = special_tokens(config, defaults, |token| vocabulary.get(token).copied());
    let space = config.add_prefix_space.unwrap_or(false);
    let bytes =
        |trims| json!({"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": trims, "use_regex": true});
    let processor = match special {
        _ if !is_roberta => bytes(false),
        [Some(first), Some(separator), ..] => json!({
            "type": "RobertaProcessing", "cls": first, "sep": separator, "trim_offsets": true, "add_prefix_space": space,
        }),
        _ => bail!("vocab.json lacks one of the special tokens, which by default are <s> and </s>"),
    };
    Ok(parts([
        ("added_tokens", added_tokens(files, special.into_iter().flatten())?),
        ("pre_tokenizer", bytes(true)),
        ("model", json!({"type": "BPE", "vocab": vocabulary, "merges": merges})),
        ("post_processor", processor),
        ("decoder", bytes(true)),
    ]))
}

/// The tokens that start a text, end it, and stand for an unknown word, for padding and for a hidden word.
fn special_tokens<'a>(
    config: &'a TokenizerConfig,
    defaults: [&'a str; 5],
    id: impl Fn(&str) -> Option<u32>,
) -> [Option<(&'a str, u32)>; 5] {
    let named = [&config.cls_token, &config.sep_token, &config.unk_token, &config.pad_token, &config.mask_token];
    std::array::from_fn(|index| {
        let token = named[index].as_ref().map_or(defaults[index], Token::text);
        Some((token, id(token)?))
    })
}

fn added_tokens<'a>(files: &Files, special: impl Iterator<Item = (&'a str, u32)>) -> Result<Value> {
    let others: BTreeMap<String, u32> = parse(files, "added_tokens.json")?.unwrap_or_default();
    let others =
        others.into_iter().map(|(content, id)| AddedToken { id, content, normalized: true, ..Default::default() });
    let special = special.map(|(content, id)| AddedToken {
        id,
        content: content.into(),
        lstrip: content == "<mask>",
        special: true,
        ..Default::default()
    });
    Ok(json!(Vec::from_iter(others.chain(special))))
}

fn parts<const N: usize>(parts: [(&str, Value); N]) -> Parts {
    parts.into_iter().map(|(name, part)| (name.to_owned(), raw(&part))).collect()
}

fn raw(value: &impl serde::Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("its keys are strings")
}

fn part<T: DeserializeOwned + Default>(parts: &Parts, name: &str) -> Result<T> {
    let parsed = parts.get(name).map_or(Ok(None), |part| serde_json::from_str(part.get()));
    parsed.map(Option::unwrap_or_default).map_err(|error| damaged(TOKENIZER_FILE, format_args!("{name}: {error}")))
}

pub(crate) fn text<'f>(files: &'f Files, name: &str) -> Result<Option<std::borrow::Cow<'f, str>>> {
    let Some(file) = files.get(name) else { return Ok(None) };
    let text = decode_text(file).map_err(|error| Error::invalid(format!("{name} is {error}")))?;
    if name.ends_with(".json") {
        check_json_keys(&text).map_err(|error| Error::invalid(format!("{name} is {error}")))?;
    }
    let pointer = "is a Git LFS pointer; run `git lfs pull` to get the file that it stands for";
    ensure!(!text.starts_with("version https://git-lfs"), "{name} {pointer}");
    Ok(Some(text))
}

pub(crate) fn parse<T: DeserializeOwned>(files: &Files, name: &str) -> Result<Option<T>> {
    text(files, name)?.map(|text| serde_json::from_str(&text).map_err(|error| damaged(name, error))).transpose()
}

pub(crate) fn damaged(name: &str, why: impl ToString) -> Error {
    Error::invalid(format!("{name} is damaged: {:.200}", why.to_string()))
}
