//! A Hugging Face checkpoint's `config.json` and safetensors to a program of standard operators.
//!
//! A family draws its body from the [`layers`] that all share, and [`heads`] turns the body's result into the outputs.
//! Defaults and tensors' names are those of `transformers`.
//!
//! The files around the weights say what a model does with text, which is its [`Description`]. They may lie beside an
//! ONNX file too.

#![forbid(unsafe_code)]

mod config;
mod description;
mod families;
mod generation;
mod heads;
mod layers;
mod modules;
mod pooling;
mod rotary;
mod step;
mod task;
mod weights;

use std::collections::BTreeMap;

use bytes::Bytes;
use millrace_ir::{Axis, DType, Program, Result, TensorSpec};
use millrace_ops::composite::draw_program;

use crate::config::Config;
pub use crate::config::{MAX_FILE_BYTES, is_config};
pub use crate::description::{Description, Scoring};
use crate::families::Family;
pub use crate::generation::GenerationConfig;
use crate::generation::{BUILDER_FILE, GENERATION_FILE};
use crate::heads::Head;
use crate::layers::Network;
use crate::modules::{MODEL_FILE, TRANSFORMER_FILE};
pub use crate::modules::{MODULES_FILE, check_module_weights, module_folders};
pub use crate::pooling::{EMBEDDING, POOLING_MASK};
pub use crate::step::import_step;
pub use crate::task::{Choices, Pooling, Task};
use crate::weights::Weights;
pub use crate::weights::{ADAPTER_FILE, INDEX_FILE, WEIGHTS_FILE, is_weights, refuse_adapter, shard_names};

/// A version's files, by name.
pub type Files = BTreeMap<String, Bytes>;

/// A checkpoint's program, or the file that describes the checkpoint which an ONNX file was exported from.
pub const CONFIG_FILE: &str = "config.json";
/// The other files that say how a model is used, beside its vocabulary and its modules' own.
pub const DESCRIPTIONS: [&str; 9] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    GENERATION_FILE,
    BUILDER_FILE,
    MODULES_FILE,
    TRANSFORMER_FILE,
    MODEL_FILE,
];

/// Reads a version's program, in any format. One that `has_tokenizer` also gets the nodes that its task needs.
pub fn import_version(source: Bytes, files: &Files, choices: Choices, has_tokenizer: bool) -> Result<Program> {
    let (is_checkpoint, chosen) = (is_config(&source, files), choices.task()?);
    let (mut program, config) = match is_checkpoint {
        true => (import_with_head(&source, files, chosen)?, Config::parse(CONFIG_FILE, &source)),
        false => (millrace_formats::import(source, files)?, Config::of_file(files, CONFIG_FILE)),
    };
    if !has_tokenizer {
        return Ok(program);
    }
    let added = config.and_then(|config| {
        let outputs: Vec<_> = program.outputs.iter().map(|output| output.name.as_str()).collect();
        match Task::of(&config, files, choices, &outputs)? {
            Some(Task::Embed) => pooling::add_embedding(&mut program, &config, files, choices),
            Some(Task::Rerank) if pooling::pooled_output(&outputs).is_some() && !outputs.contains(&"logits") => {
                pooling::add_embedding(&mut program, &config, files, choices)
            }
            _ => Ok(()),
        }
    });
    // An ONNX file is whole without what happens to lie beside it.
    if is_checkpoint || chosen.is_some() { added.map(|()| program) } else { Ok(program) }
}

/// Draws the network that `config` describes. Its weights stay where they lie in `files`.
pub fn import(config: &[u8], files: &Files) -> Result<Program> {
    import_with_head(config, files, None)
}

fn import_with_head(config: &[u8], files: &Files, task: Option<Task>) -> Result<Program> {
    let config = Config::parse(CONFIG_FILE, config)?;
    let family = Family::of(&config)?;
    let head = Head::of(&config, family, files, task)?;
    let weights = Weights::read(files, family.prefix)?;
    draw_program(inputs(family), |trace| {
        let network = Network::new(trace, config, weights)?;
        head.draw(&network, family, (family.body)(&network)?)
    })
}

/// Refuses what `config` alone rules out, so that a client can ask before it fetches any weights.
pub fn check_family(config: &[u8]) -> Result<()> {
    Family::of(&Config::parse(CONFIG_FILE, config)?).map(drop)
}

/// In the order in which [`Network`] reads them.
fn inputs(family: &Family) -> Vec<TensorSpec> {
    let input = |name: &str, default| TensorSpec {
        name: name.to_owned(),
        dtype: DType::I64,
        shape: Some(vec![Axis::Named("batch".into()), Axis::Named("sequence".into())]),
        default,
    };
    let mut inputs = vec![input("input_ids", None), input("attention_mask", Some(1))];
    inputs.extend(family.has_token_types.then(|| input("token_type_ids", Some(0))));
    inputs
}
