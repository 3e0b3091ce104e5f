//! Reads a checkpoint's JSON files, one value at a time, so that an error names its key.

use std::collections::BTreeMap;

use millrace_formats::is_json;
use millrace_ir::{Error, Result, ensure, heap};
use millrace_media::{decode_text, decoding_bytes};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;

use crate::Files;

/// Several times the largest in use, which lists 21,843 labels.
pub const MAX_FILE_BYTES: usize = 8 << 20;
/// The most heap that a byte of JSON takes as a map or a list of strings.
const PARSED_BYTES: usize = 32;
/// Larger than any vocabulary or width. It keeps a product of two sizes from overflowing.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1024;

/// Whether an upload's program is a checkpoint's `config.json`, and neither ONNX nor a JSON program.
pub fn is_config(program: &[u8], files: &Files) -> bool {
    #[derive(Deserialize)]
    struct Keys {
        model_type: Option<IgnoredAny>,
        ops: Option<IgnoredAny>,
    }

    if program.len() > MAX_FILE_BYTES || !is_json(program) {
        return false;
    }
    // The parser keeps a byte for each open bracket, or a copy of one string.
    heap::reserve(decoding_bytes(program) + 2 * program.len());
    match decode_text(program).ok().and_then(|text| serde_json::from_str(&text).ok()) {
        Some(Keys { ops: Some(_), .. }) => false,
        Some(Keys { model_type: Some(_), .. }) => true,
        _ => files.keys().any(|name| name.ends_with(".safetensors")),
    }
}

/// `T` must not hold `serde_json::Value`, which takes more heap than is reserved here.
pub(crate) fn parse_file<T: DeserializeOwned>(name: &str, file: &[u8]) -> Result<T> {
    ensure!(file.len() <= MAX_FILE_BYTES, "{name} has {} bytes, and the limit is {MAX_FILE_BYTES}", file.len());
    heap::reserve(decoding_bytes(file) + PARSED_BYTES * file.len());
    let text = decode_text(file).map_err(|error| Error::invalid(format!("{name} is {error}")))?;
    serde_json::from_str(&text)
        .map_err(|error| Error::invalid(format!("{name} is damaged: {:.200}", error.to_string())))
}

/// A JSON object. Unless a method says otherwise, a key that is null counts as absent.
#[derive(Default)]
pub(crate) struct Config {
    /// What errors call it.
    place: String,
    values: BTreeMap<String, Box<RawValue>>,
}

impl Config {
    pub fn parse(name: &str, file: &[u8]) -> Result<Self> {
        Ok(Self { place: name.to_owned(), values: parse_file(name, file)? })
    }

    /// It is empty if there is no such file.
    pub fn of_file(files: &Files, name: &str) -> Result<Self> {
        files.get(name).map_or(Ok(Self::default()), |file| Self::parse(name, file))
    }

    /// The class of `transformers` that saved the checkpoint.
    pub fn architecture(&self) -> Result<Option<String>> {
        Ok(self.get::<Vec<String>>("architectures", "a list of strings")?.unwrap_or_default().into_iter().next())
    }

    pub fn label_count(&self) -> Result<usize> {
        match self.get::<BTreeMap<String, IgnoredAny>>("id2label", "an object")? {
            Some(labels) if !labels.is_empty() => Ok(labels.len()),
            _ => self.size("num_labels", 2),
        }
    }

    /// Even if it is null.
    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// `wanted` says what a `T` is, for the error.
    pub fn get<T: DeserializeOwned>(&self, key: &str, wanted: &str) -> Result<Option<T>> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        heap::reserve(PARSED_BYTES * value.get().len());
        serde_json::from_str(value.get()).map_err(|_| self.invalid(key, wanted))
    }

    /// An object inside this one, which is empty if it is absent.
    pub fn section(&self, key: &str) -> Result<Self> {
        Ok(Self { place: format!("{}: {key}", self.place), values: self.get(key, "an object")?.unwrap_or_default() })
    }

    /// With the other's values over its own.
    pub fn updated(mut self, other: Self) -> Self {
        if !other.values.is_empty() {
            heap::reserve_for::<(String, Box<RawValue>)>(3 * other.values.len());
            self.values.extend(other.values);
            self.place = other.place;
        }
        self
    }

    pub fn text(&self, key: &str) -> Result<Option<String>> {
        self.get(key, "a string")
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.get(key, "true or false")?.unwrap_or(default))
    }

    /// A whole number that may be 0.
    pub fn index(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.whole(key, 0, MAX_SIZE)?.unwrap_or(default))
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.whole(key, 1, MAX_SIZE)
    }

    pub fn size(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.optional_size(key)?.unwrap_or(default))
    }

    pub fn required_size(&self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| self.invalid(key, "a whole number"))
    }

    /// A list of sizes, such as one for each stage.
    pub fn sizes(&self, key: &str, default: &[usize]) -> Result<Vec<usize>> {
        let wanted = format!("a list of up to {MAX_LAYERS} whole numbers from 1 to {MAX_SIZE}");
        let sizes = self.get::<Vec<usize>>(key, &wanted)?.unwrap_or_else(|| default.into());
        let fits = (1..=MAX_LAYERS).contains(&sizes.len()) && sizes.iter().all(|size| (1..=MAX_SIZE).contains(size));
        if fits { Ok(sizes) } else { Err(self.invalid(key, &wanted)) }
    }

    /// A height and a width, which one number may stand for.
    pub fn extent(&self, key: &str, default: usize) -> Result<[usize; 2]> {
        let sizes = self.size(key, default).map(|size| vec![size; 2]).or_else(|_| self.sizes(key, &[]));
        let extent = sizes.ok().and_then(|sizes| sizes.try_into().ok());
        extent.ok_or_else(|| self.invalid(key, &format!("one or two whole numbers from 1 to {MAX_SIZE}")))
    }

    /// A size for which null means something other than the default.
    pub fn nullable_size(&self, key: &str, default: Option<usize>) -> Result<Option<usize>> {
        if self.has(key) { self.optional_size(key) } else { Ok(default) }
    }

    /// A family's own name for a value, unless the file has the common one, which `transformers` prefers.
    pub fn either<'k>(&self, common: &'k str, own: &'k str) -> &'k str {
        if self.has(common) { common } else { own }
    }

    pub fn layers(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.whole(key, 1, MAX_LAYERS)?.unwrap_or(default))
    }

    /// A number of heads, which must divide `whole`.
    pub fn heads(&self, key: &str, default: usize, whole: usize) -> Result<usize> {
        let heads = self.size(key, default)?;
        ensure!(whole.is_multiple_of(heads), "{}: '{key}' is {heads}, which does not divide {whole}", self.place);
        Ok(heads)
    }

    fn whole(&self, key: &str, least: usize, most: usize) -> Result<Option<usize>> {
        let wanted = format!("a whole number from {least} to {most}");
        match self.get::<f64>(key, &wanted)? {
            Some(value) if value.fract() != 0.0 || value < least as f64 || value > most as f64 => {
                Err(self.invalid(key, &wanted))
            }
            value => Ok(value.map(|value| value as usize)),
        }
    }

    /// A number that is positive in FP32 too.
    pub fn optional_number(&self, key: &str) -> Result<Option<f64>> {
        let wanted = "a positive number";
        match self.get::<f64>(key, wanted)? {
            Some(value) if value < 0.0 || !(value as f32).is_normal() => Err(self.invalid(key, wanted)),
            value => Ok(value),
        }
    }

    pub fn number(&self, key: &str, default: f64) -> Result<f64> {
        Ok(self.optional_number(key)?.unwrap_or(default))
    }

    pub fn required_number(&self, key: &str) -> Result<f64> {
        self.optional_number(key)?.ok_or_else(|| self.invalid(key, "a positive number"))
    }

    /// Refuses a value that would change the computation, unless it is absent or is written as one of `harmless`.
    pub fn refuse_unless(&self, key: &str, harmless: &[&str]) -> Result<()> {
        let is_harmless = |written: &str| written == "null" || harmless.contains(&written);
        match self.values.get(key) {
            Some(value) if !is_harmless(value.get()) => Err(self.unsupported(key, "")),
            _ => Ok(()),
        }
    }

    /// `advice` follows the message as it is.
    pub fn unsupported(&self, key: &str, advice: &str) -> Error {
        Error::unsupported(format!("{}, which is not supported{advice}", self.describe(key)))
    }

    pub fn invalid(&self, key: &str, wanted: &str) -> Error {
        Error::invalid(format!("{}, but must be {wanted}", self.describe(key)))
    }

    fn describe(&self, key: &str) -> String {
        let written = self.values.get(key).map_or("missing", |value| value.get());
        let start: String = written.chars().take(200).collect();
        let cut = if start.len() < written.len() { "..." } else { "" };
        format!("{}: '{key:.100}' is {}{cut}", self.place, start.split_whitespace().collect::<Vec<_>>().join(" "))
    }
}
