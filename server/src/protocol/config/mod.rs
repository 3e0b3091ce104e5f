//! Triton's model configuration, from a `config.pbtxt` or from the JSON of a load.

mod pbtxt;
mod schema;
mod settings;
mod steps;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use millrace_engine::catalog::check_file_name;
use millrace_ir::DType;

use self::pbtxt::Field;
use self::schema::Review;
use super::messages::{DataType, EnsembleStep};
use crate::wire::{decode_json, decode_text};

pub const DEFAULT_PROGRAM: &str = "model.onnx";
pub const MAX_CONFIG_BYTES: usize = 1 << 20;
/// Where a model's folder has the files that states start from.
pub const INITIAL_STATE_FOLDER: &str = "initial_state";
pub const ENSEMBLE: &str = "ensemble";
/// Back ends and platforms that give an ONNX file's own results. The last two are what `/config` says.
const RUNS_ONNX: [&str; 6] = ["", "onnxruntime", "onnxruntime_onnx", "openvino", "millrace", "onnx_onnxv1"];

#[derive(Default)]
pub struct Config {
    /// Whether it says anything at all.
    pub is_set: bool,
    pub name: String,
    /// A back end or platform that does more than run an ONNX file.
    pub other_backend: Option<String>,
    default_model_filename: Option<String>,
    pub policy: Option<Policy>,
    pub is_ensemble: bool,
    /// An ensemble's, as they are written.
    pub steps: Vec<EnsembleStep>,
    pub(super) max_batch_size: u32,
    pub(super) inputs: Vec<Tensor>,
    pub(super) outputs: Vec<Tensor>,
    state: Vec<State>,
    max_queue_size: u32,
    max_sequence_idle_microseconds: u64,
    review: Review,
}

pub(super) struct Tensor {
    pub name: String,
    pub dtype: Option<DType>,
    /// What clients see. Like `reshape`, it leaves out any batch axis.
    pub dims: Vec<i64>,
    /// What the program sees.
    pub reshape: Option<Vec<i64>>,
    pub label_file: Option<String>,
    pub is_optional: bool,
}

struct State {
    input: String,
    output: String,
    dtype: Option<DType>,
    dims: Vec<i64>,
    initial: Option<Initial>,
}

struct Initial {
    dtype: Option<DType>,
    dims: Vec<i64>,
    /// By its path in the model's folder. None means zeros.
    file: Option<String>,
}

pub enum Policy {
    All,
    Latest(usize),
    Specific(BTreeSet<u64>),
}

impl Policy {
    /// `numbers` rise.
    pub fn choose(&self, numbers: &[u64]) -> Vec<u64> {
        match self {
            Self::All => numbers.into(),
            Self::Latest(count) => numbers[numbers.len().saturating_sub(*count)..].into(),
            Self::Specific(named) => numbers.iter().copied().filter(|number| named.contains(number)).collect(),
        }
    }

    fn read(message: &Field) -> Result<Self> {
        ensure!(message.fields().count() <= 1, "it takes one of latest, all and specific");
        Ok(match message.fields().next() {
            Some(("latest", latest)) => Self::Latest(count::<usize>(latest, "num_versions")?.max(1)),
            Some(("specific", specific)) => Self::Specific(integers(specific, "versions")?),
            _ => Self::All,
        })
    }
}

impl Config {
    pub fn from_text(file: &[u8]) -> Result<Self> {
        ensure!(file.len() <= MAX_CONFIG_BYTES, "it is larger than 1 MiB");
        Self::read(&pbtxt::parse(&decode_text(file)?)?)
    }

    pub fn from_json(json: &[u8]) -> Result<Self> {
        let object = serde_json::Value::Object(serde_json::from_str(&decode_json(json)?)?);
        Self::read(&schema::from_json("", &object))
    }

    fn read(root: &Field) -> Result<Self> {
        let mut review = Review::default();
        review.read("", root)?;
        let max_batch_size = count(root, "max_batch_size")?;
        if max_batch_size > 0 {
            review.ignored.insert("max_batch_size is ignored as a limit: a request may have more rows".into());
        }
        // ONNX Runtime's back end reads only those that tune threads and memory.
        let parameters = root.list("parameters").map(|entry| format!("parameters {:?} is ignored", text(entry, "key")));
        review.ignored.extend(parameters);

        let none = Field::Message(Vec::new());
        let queue = root.get("dynamic_batching").and_then(|it| it.get("default_queue_policy")).unwrap_or(&none);
        let sequences = root.get("sequence_batching").unwrap_or(&none);
        let tensors = |side: &'static str| -> Result<Vec<Tensor>> {
            let mut names = BTreeSet::new();
            let read = |message| {
                let name = text(message, "name");
                ensure!(names.insert(name), "{side} {name:?} is listed twice");
                Tensor::read(message).with_context(|| format!("{side} {name:?}"))
            };
            root.list(side).map(read).collect()
        };
        let state =
            |it| State::read(it).with_context(|| format!("sequence_batching.state {:?}", text(it, "input_name")));
        let is_ensemble = text(root, "platform") == ENSEMBLE;
        let backends = [text(root, "backend"), if is_ensemble { "" } else { text(root, "platform") }];
        let steps = root.get("ensemble_scheduling").unwrap_or(&none).list("step").zip(1..);
        let steps = steps.map(|(step, number): (_, usize)| {
            EnsembleStep::read(step).with_context(|| format!("ensemble_scheduling: step {number}"))
        });
        Ok(Self {
            is_set: schema::is_set(root) || root.get("version_policy").is_some(),
            name: text(root, "name").into(),
            other_backend: backends.into_iter().find(|it| !RUNS_ONNX.contains(it)).map(String::from),
            default_model_filename: file_name(root, "default_model_filename")?,
            policy: root.get("version_policy").map(Policy::read).transpose().context("version_policy")?,
            is_ensemble,
            steps: steps.collect::<Result<_>>()?,
            max_batch_size,
            inputs: tensors("input")?,
            outputs: tensors("output")?,
            state: sequences.list("state").map(state).collect::<Result<_>>()?,
            max_queue_size: count(queue, "max_queue_size")?,
            max_sequence_idle_microseconds: count(sequences, "max_sequence_idle_microseconds")?,
            review,
        })
    }

    /// Refuses what would change answers and is not honoured. Gives a sentence for each field that has no effect.
    pub fn check(&self) -> Result<&BTreeSet<String>> {
        if let Some(backend) = &self.other_backend {
            bail!("the backend or platform {backend:?} is not supported, and the program alone may answer otherwise");
        }
        ensure!(self.is_ensemble || self.steps.is_empty(), "ensemble_scheduling needs platform: {ENSEMBLE:?}");
        ensure!(self.review.refused.is_empty(), "{}", Vec::from_iter(self.review.refused.clone()).join("; "));
        Ok(&self.review.ignored)
    }

    /// The program's name in each version's folder.
    pub fn program(&self) -> &str {
        self.default_model_filename.as_deref().unwrap_or(DEFAULT_PROGRAM)
    }

    /// The files that it names, by their paths in the model's folder, each after the field that names it.
    pub fn files(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let labels = self.outputs.iter().filter_map(|it| Some(("label_filename", it.label_file.as_deref()?)));
        labels.chain(self.state.iter().filter_map(|it| Some(("data_file", it.initial.as_ref()?.file.as_deref()?))))
    }
}

impl Tensor {
    fn read(message: &Field) -> Result<Self> {
        Ok(Self {
            name: text(message, "name").into(),
            dtype: data_type(message)?,
            dims: integers(message, "dims")?,
            reshape: message.get("reshape").map(|reshape| integers(reshape, "shape")).transpose().context("reshape")?,
            label_file: file_name(message, "label_filename")?,
            is_optional: message.get("optional").is_some_and(schema::is_set),
        })
    }
}

impl State {
    fn read(message: &Field) -> Result<Self> {
        let name = |side| Some(text(message, side)).filter(|it| !it.is_empty()).context(format!("it has no {side}"));
        ensure!(message.list("initial_state").count() <= 1, "it has more than one initial_state");
        Ok(Self {
            input: name("input_name")?.into(),
            output: name("output_name")?.into(),
            dtype: data_type(message)?,
            dims: integers(message, "dims")?,
            initial: message.get("initial_state").map(Initial::read).transpose().context("initial_state")?,
        })
    }
}

impl Initial {
    fn read(message: &Field) -> Result<Self> {
        let file = file_name(message, "data_file")?.map(|name| format!("{INITIAL_STATE_FOLDER}/{name}"));
        ensure!(file.is_some() != message.get("zero_data").is_some(), "it needs either zero_data or data_file");
        let dims: Vec<i64> = integers(message, "dims")?;
        ensure!(dims.iter().all(|&size| size >= 0), "its dims must be fixed, and are {dims:?}");
        Ok(Self { dtype: data_type(message)?, dims, file })
    }
}

fn text<'a>(message: &'a Field, name: &str) -> &'a str {
    message.get(name).map_or("", Field::text)
}

fn file_name(message: &Field, name: &'static str) -> Result<Option<String>> {
    let file = Some(text(message, name)).filter(|file| !file.is_empty());
    file.map(|file| check_file_name(file).context(name).map(|()| file.into())).transpose()
}

fn data_type(message: &Field) -> Result<Option<DType>> {
    let Some(written) = message.get("data_type").map(Field::text) else { return Ok(None) };
    let known = DataType::from_str_name(written).or_else(|| written.parse::<i32>().ok()?.try_into().ok());
    let name = known.with_context(|| format!("data_type {written:?} is not a type"))?.as_str_name();
    Ok(DType::from_name(&name.replace("STRING", "BYTES")["TYPE_".len()..]))
}

/// As in C, a leading `0x` means hexadecimal and a leading 0 octal.
fn integer<T: TryFrom<i128>>(name: &str, field: &Field) -> Result<T> {
    let written = field.text();
    let number = match written.strip_prefix("0x").or(written.strip_prefix("0X")) {
        Some(digits) => i128::from_str_radix(digits, 16),
        None => i128::from_str_radix(written, if written.starts_with('0') { 8 } else { 10 }),
    };
    number.ok().and_then(|number| number.try_into().ok()).with_context(|| format!("{name} cannot be {written:?}"))
}

fn integers<T: TryFrom<i128>, All: FromIterator<T>>(message: &Field, name: &'static str) -> Result<All> {
    message.list(name).map(|field| integer(name, field)).collect()
}

fn count<T: TryFrom<i128> + Default>(message: &Field, name: &str) -> Result<T> {
    message.get(name).map_or(Ok(T::default()), |field| integer(name, field))
}
