//! What a `config.pbtxt` asks for, and what of that has no effect here.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::Warn;
use super::pbtxt::{self, Field};
use crate::models::check_file_name;

pub const DEFAULT_PROGRAM: &str = "model.onnx";
const MAX_BYTES: usize = 1 << 20;

/// What to tell those who relied on a setting, by the start of its path.
const INSTEAD: [(&str, &str); 9] = [
    ("max_batch_size", "a request may have any shape that the program takes"),
    ("dynamic_batching", "requests that are waiting are batched, with no delay or padding"),
    ("instance_group", "--device and --threads say where models run"),
    ("optimization", "Millrace's own compiler optimises every model"),
    ("model_warmup", "a model is compiled and loaded when it is stored"),
    ("input.reshape", "send the shape that the program takes"),
    ("output.reshape", "the reply has the shape that the program gives"),
    ("sequence_batching.control_input", "the client must send these inputs"),
    ("sequence_batching.state.initial_state", "a state starts as zeros"),
];

pub struct Config {
    /// The program's name in each version's folder.
    pub program: String,
    /// A back end or platform that is not ONNX Runtime.
    pub other_backend: Option<String>,
    pub policy: Policy,
    pub settings: Map<String, Value>,
    /// A sentence for each setting that has no effect.
    pub ignored: BTreeSet<String>,
}

pub enum Policy {
    All,
    Latest(usize),
    Specific(Vec<u64>),
}

impl Policy {
    /// `versions` rise.
    pub fn choose<T>(&self, mut versions: Vec<(u64, T)>, warn: Warn<'_>) -> Vec<(u64, T)> {
        match self {
            Self::All => {}
            Self::Latest(count) => drop(versions.drain(..versions.len().saturating_sub(*count))),
            Self::Specific(numbers) => {
                versions.retain(|version| numbers.contains(&version.0));
                for lost in numbers.iter().filter(|&&number| versions.iter().all(|version| version.0 != number)) {
                    warn(format!("version_policy names version {lost}, which has no folder"));
                }
            }
        }
        versions
    }
}

impl Default for Config {
    fn default() -> Self {
        let (settings, ignored) = Default::default();
        Self { program: DEFAULT_PROGRAM.into(), other_backend: None, policy: Policy::All, settings, ignored }
    }
}

impl Config {
    pub fn parse(file: &[u8], folder_name: &str) -> Result<Self> {
        ensure!(file.len() <= MAX_BYTES, "it is larger than 1 MiB");
        let mut config = Self::default();
        for (name, field) in pbtxt::parse(&encoding_rs::UTF_8.decode(file).0)?.fields() {
            if (name, field.text()) != ("name", folder_name) {
                config.take(name, field)?;
            }
        }
        Ok(config)
    }

    fn take(&mut self, path: &str, field: &Field) -> Result<()> {
        let text = field.text();
        let number = || text.parse::<u32>().with_context(|| format!("{path} is {text:?}, which is not a count"));
        match path {
            "platform" | "backend" if matches!(text, "" | "onnxruntime_onnx" | "onnxruntime") => {}
            "platform" | "backend" => self.other_backend = Some(text.into()),
            "default_model_filename" if text.is_empty() => {}
            "default_model_filename" => {
                check_file_name(text).context("default_model_filename")?;
                self.program = text.into();
            }
            "max_batch_size" if number()? == 0 => {}
            "version_policy.all" => self.policy = Policy::All,
            "version_policy.latest.num_versions" => self.policy = Policy::Latest(number()?.max(1) as usize),
            "version_policy.specific" => {
                let numbers = field.fields().map(|(_, number)| number.text().parse()).collect::<Result<_, _>>();
                self.policy = Policy::Specific(numbers.context("version_policy.specific must list numbers")?);
            }
            "dynamic_batching.default_queue_policy.max_queue_size" if number()? > 0 => {
                self.settings.insert("max_queue".into(), number()?.into());
            }
            "sequence_batching.state" => {
                let name = |side| field.get(side).map(Field::text).with_context(|| format!("{path} has no {side}"));
                let pair = json!({"input": name("input_name")?, "output": name("output_name")?});
                let state = self.settings.entry("state").or_insert(json!([]));
                state.as_array_mut().expect("it is a list").push(pair);
                if field.get("initial_state").is_some_and(|initial| initial.get("data_file").is_some()) {
                    self.ignore("sequence_batching.state.initial_state.data_file");
                }
            }
            "parameters" => self.ignore(&format!("parameters {:?}", field.get("key").map_or("", Field::text))),
            // The program itself says these, and every priority is honoured.
            "input.name" | "input.data_type" | "input.dims" | "output.name" | "output.data_type" | "output.dims" => {}
            "dynamic_batching.priority_levels" => {}
            "input"
            | "output"
            | "version_policy"
            | "version_policy.latest"
            | "dynamic_batching"
            | "dynamic_batching.default_queue_policy"
            | "sequence_batching" => {
                return field.fields().try_for_each(|(name, field)| self.take(&format!("{path}.{name}"), field));
            }
            // Files that Triton wrote spell out what is off.
            _ if matches!(text, "false" | "FORMAT_NONE") => {}
            _ => self.ignore(path),
        }
        Ok(())
    }

    fn ignore(&mut self, path: &str) {
        self.ignored.insert(match INSTEAD.iter().find(|(start, _)| path.starts_with(start)) {
            Some((_, instead)) => format!("{path} is ignored: {instead}"),
            None => format!("{path} is ignored"),
        });
    }
}
