//! What a version's files say of how its inputs are put to it, and of what its outputs mean.

use std::collections::BTreeMap;

use millrace_ir::{Axis, Result, TensorSpec, bail, ensure};

use crate::config::Config;
use crate::generation::{BUILDER_FILE, GenerationConfig};
use crate::modules::{MODEL_FILE, Modules, TRANSFORMER_FILE};
use crate::pooling::EMBEDDING;
use crate::task::{Choices, Medium, Task};
use crate::{CONFIG_FILE, Files};

/// For a model whose files give no length.
const DEFAULT_MAX_TOKENS: usize = 512;
/// A model with one of these keys computes its positions, and has no table of them.
const ROTARY_KEYS: [&str; 4] = ["rope_theta", "rope_parameters", "rope_scaling", "global_rope_theta"];
/// Options of sentence-transformers' first module, each of which could change an answer.
const UNSUPPORTED_OPTIONS: [&str; 10] = [
    "config_args",
    "config_kwargs",
    "document_length",
    "model_args",
    "model_kwargs",
    "processing_kwargs",
    "processor_kwargs",
    "query_expansion",
    "query_length",
    "tokenizer_args",
];

/// What turns a classifier's logits into scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    None,
}

#[derive(Debug)]
pub struct Description {
    pub task: Task,
    pub medium: Medium,
    /// The outputs that the task reads.
    pub outputs: Vec<String>,
    /// The longest input that the publisher intends, with its special tokens.
    pub max_tokens: usize,
    /// The longest that can be run at all, if positions come from a table.
    pub positions: Option<usize>,
    pub labels: Vec<String>,
    pub scoring: Scoring,
    /// Text to put before an input, by name.
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    /// Whether a prompt's tokens count in the embedding.
    pub pools_prompt: bool,
    /// Whether text is put in lower case before it is tokenised.
    pub is_lowercased: bool,
    /// How many of an embedding's numbers are kept.
    pub kept_dimensions: Option<usize>,
    /// For a model that generates: how many logits it gives for a token, and how it generates.
    pub logits: usize,
    pub generation: GenerationConfig,
}

impl Description {
    /// `None` if nothing says what the model is for. `files` has a checkpoint's program too, and `outputs` are its plan's.
    pub fn read(files: &Files, choices: Choices, medium: Medium, outputs: &[TensorSpec]) -> Result<Option<Self>> {
        let config = Config::of_file(files, CONFIG_FILE)?;
        let names: Vec<_> = outputs.iter().map(|output| output.name.as_str()).collect();
        let Some(task) = Task::of(&config, files, choices, medium, &names)? else { return Ok(None) };
        let read = outputs_of(task, outputs)?;
        let (model, network) = (Config::of_file(files, MODEL_FILE)?, Config::of_file(files, TRANSFORMER_FILE)?);
        let is_sentence_model = matches!(task, Task::Embed | Task::Rerank);
        if is_sentence_model {
            UNSUPPORTED_OPTIONS.iter().try_for_each(|key| network.refuse_unless(key, &["{}"]))?;
            if network.section("modality_config")?.has("message") {
                return Err(network.unsupported("modality_config", ", since it puts texts through a chat template"));
            }
        }

        let (positions, built) = (positions(&config)?, Config::of_file(files, BUILDER_FILE)?.section("model")?);
        let stated = Config::of_file(files, "tokenizer_config.json")?.get::<f64>("model_max_length", "a number")?;
        // A tokeniser with no limit states a vast one.
        let stated = stated.filter(|length| (1.0..1e9).contains(length)).map(|length| length as usize);
        let max_tokens = match task {
            Task::Generate => positions.or(built.optional_size("context_length")?).or(stated),
            _ => network.optional_size("max_seq_length")?.or(stated.into_iter().chain(positions).min()),
        };
        let positions = positions.filter(|_| !ROTARY_KEYS.iter().any(|key| config.has(key)));

        let prompts = model.get::<BTreeMap<String, Option<String>>>("prompts", "an object of strings")?;
        let prompts: BTreeMap<_, _> =
            prompts.into_iter().flatten().map(|(name, text)| (name, text.unwrap_or_default())).collect();
        // sentence-transformers has these two even if they are not listed.
        let named =
            |name: String| prompts.get(&name).cloned().or(["query", "document"].contains(&&*name).then(String::new));
        let unknown = || model.invalid("default_prompt_name", "the name of one of the prompts");
        let default_prompt =
            model.text("default_prompt_name")?.map(|name| named(name).ok_or_else(unknown)).transpose()?;
        let labels = if matches!(task, Task::Classify | Task::Tag) { labels(&config, read[0])? } else { Vec::new() };
        Ok(Some(Self {
            task,
            medium,
            outputs: read.iter().map(|output| output.name.clone()).collect(),
            max_tokens: max_tokens.unwrap_or(DEFAULT_MAX_TOKENS).min(positions.unwrap_or(usize::MAX)),
            positions,
            scoring: match config.text("problem_type")?.as_deref() {
                Some("regression") => Scoring::None,
                kind if kind == Some("multi_label_classification") || labels.len() == 1 => Scoring::Sigmoid,
                _ => Scoring::Softmax,
            },
            labels,
            prompts,
            default_prompt,
            pools_prompt: Modules::read(files)?.pools_prompt,
            is_lowercased: is_sentence_model && network.flag("do_lower_case", false)?,
            kept_dimensions: model.optional_size("truncate_dim")?,
            logits: last_size(read[0])
                .or(config.optional_size("vocab_size")?)
                .or(built.optional_size("vocab_size")?)
                .unwrap_or(0),
            generation: if task == Task::Generate {
                GenerationConfig::read(&config, files)?
            } else {
                GenerationConfig::default()
            },
        }))
    }
}

/// Finds the outputs that a task reads, and checks their shapes.
fn outputs_of(task: Task, outputs: &[TensorSpec]) -> Result<Vec<&TensorSpec>> {
    let named = |name| outputs.iter().find(|output| output.name == name);
    let logits = named("logits").or(outputs.first().filter(|_| outputs.len() == 1));
    let (read, wanted, rank) = match task {
        Task::Embed => {
            (vec![named(EMBEDDING)], "hidden states that can be pooled as its files or the setting pooling say", 2)
        }
        Task::Rerank => (vec![named(EMBEDDING).or(logits)], "logits of shape [batch, 1]", 2),
        Task::Classify => (vec![logits], "logits of shape [batch, labels]", 2),
        Task::Tag => (vec![logits], "logits of shape [batch, sequence, labels]", 3),
        Task::Answer => (vec![named("start_logits"), named("end_logits")], "start_logits and end_logits", 2),
        Task::Generate | Task::Transcribe => (vec![logits], "logits of shape [batch, sequence, vocabulary]", 3),
    };
    let fits = |output: &TensorSpec| {
        let has_one_score = task != Task::Rerank || last_size(output).is_none_or(|size| size == 1);
        output.dtype.is_float() && output.shape.as_ref().is_none_or(|axes| axes.len() == rank) && has_one_score
    };
    match read.into_iter().map(|output| output.filter(|output| fits(output))).collect() {
        Some(read) => Ok(read),
        None => bail!("to {task}, a model must give {wanted}"),
    }
}

fn last_size(output: &TensorSpec) -> Option<usize> {
    match output.shape.as_ref()?.last()? {
        Axis::Fixed(size) => Some(*size),
        _ => None,
    }
}

/// How many tokens the configuration has positions for.
fn positions(config: &Config) -> Result<Option<usize>> {
    let rows = config.optional_size(config.either("max_position_embeddings", "n_positions"))?;
    let first = match config.text("model_type")?.as_deref() {
        Some("roberta" | "xlm-roberta" | "camembert") => config.index("pad_token_id", 1)? + 1,
        Some("mpnet") => 2,
        _ => 0,
    };
    Ok(rows.map(|rows| rows.saturating_sub(first)))
}

fn labels(config: &Config, logits: &TensorSpec) -> Result<Vec<String>> {
    let mut named: BTreeMap<usize, String> =
        config.get("id2label", "an object of numbers to names")?.unwrap_or_default();
    let count = last_size(logits).map_or_else(|| config.label_count(), Ok)?;
    ensure!(count <= 1 << 20, "the model has {count} labels, and the limit is {}", 1 << 20);
    if !named.is_empty() && !named.keys().copied().eq(0..count) {
        return Err(config.invalid("id2label", &format!("a name for each of the model's {count} labels, from 0")));
    }
    Ok((0..count).map(|label| named.remove(&label).unwrap_or_else(|| format!("LABEL_{label}"))).collect())
}
