//! A Hugging Face checkpoint's `config.json` and safetensors to a program of standard operators.
//!
//! A family draws its body from the [`layers`] that all share, and [`heads`] turns the body's result into the outputs.
//! Defaults and tensors' names are those of `transformers`.
//!
//! The files around the weights say what a model does with text, pictures or sound, which is its [`Description`]. They may
//! lie beside an ONNX file too.

#![forbid(unsafe_code)]

mod config;
mod description;
mod families;
mod generation;
mod heads;
mod layers;
mod modules;
mod picture_pooling;
mod pooling;
mod rotary;
mod speech;
mod step;
mod task;
mod weights;

use std::collections::BTreeMap;

use bytes::Bytes;
use millrace_ir::{Axis, DType, Program, Result, TensorSpec};
use millrace_media::{PREPROCESSOR_FILES, has_tokenizer};
use millrace_ops::composite::draw_program;

use crate::config::Config;
pub use crate::config::{MAX_FILE_BYTES, is_config};
pub use crate::description::{Description, Scoring};
use crate::families::{Family, Kind};
pub use crate::generation::GenerationConfig;
use crate::generation::{BUILDER_FILE, GENERATION_FILE};
use crate::heads::Head;
use crate::layers::Network;
use crate::modules::{MODEL_FILE, TRANSFORMER_FILE};
pub use crate::modules::{MODULES_FILE, check_module_weights, module_folders};
pub use crate::pooling::{EMBEDDING, POOLING_MASK};
use crate::speech::Features;
pub use crate::speech::{Speech, language_name};
pub use crate::step::import_step;
pub use crate::task::{Choices, Medium, Pooling, Task};
use crate::weights::Weights;
pub use crate::weights::{ADAPTER_FILE, INDEX_FILE, WEIGHTS_FILE, is_weights, refuse_adapter, shard_names};

/// A version's files, by name.
pub type Files = BTreeMap<String, Bytes>;

/// A checkpoint's program, or the file that describes the checkpoint which an ONNX file was exported from.
pub const CONFIG_FILE: &str = "config.json";
/// The other files that say how a model is used, beside its vocabulary and its modules' own.
pub const DESCRIPTIONS: [&str; 11] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    PREPROCESSOR_FILES[0],
    PREPROCESSOR_FILES[1],
    GENERATION_FILE,
    BUILDER_FILE,
    MODULES_FILE,
    TRANSFORMER_FILE,
    MODEL_FILE,
];

/// Whether a version has a tokeniser or a preprocessor, without which it takes only tensors.
pub fn is_described(has: impl Fn(&str) -> bool) -> bool {
    PREPROCESSOR_FILES.into_iter().any(&has) || has_tokenizer(has)
}

/// Reads a version's program, in any format. One that [`is_described`] also gets the nodes that its task needs.
pub fn import_version(source: Bytes, files: &Files, choices: Choices, is_described: bool) -> Result<Program> {
    let (is_checkpoint, chosen) = (is_config(&source, files), choices.task()?);
    let (mut program, config) = match is_checkpoint {
        true => (import_with_head(&source, files, chosen)?, Config::parse(CONFIG_FILE, &source)),
        false => (millrace_formats::import(source, files)?, Config::of_file(files, CONFIG_FILE)),
    };
    if !is_described {
        return Ok(program);
    }
    let added = config.and_then(|config| {
        let outputs: Vec<_> = program.outputs.iter().map(|output| output.name.as_str()).collect();
        let medium = Medium::of(&program.inputs);
        match Task::of(&config, files, choices, medium, &outputs)? {
            Some(Task::Embed) if medium == Medium::Picture => {
                picture_pooling::add_embedding(&mut program, &config, choices)
            }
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
    draw_program(inputs(family, &config)?, |trace| {
        let network = match family.kind {
            Kind::Vision { .. } | Kind::Speech { .. } => Network::new(trace, config, weights),
            _ => Network::for_text(trace, config, weights)?,
        };
        head.draw(&network, family, (family.body)(&network)?)
    })
}

/// Refuses what `config` alone rules out, so that a client can ask before it fetches any weights.
pub fn check_family(config: &[u8]) -> Result<()> {
    Family::of(&Config::parse(CONFIG_FILE, config)?).map(drop)
}

/// In the order in which [`Network`] reads them.
fn inputs(family: &Family, config: &Config) -> Result<Vec<TensorSpec>> {
    let named = |axis: &str| Axis::Named(axis.into());
    if let Kind::Vision { size, .. } = family.kind {
        let [height, width] = size(config)?.map_or(["height", "width"].map(named), |size| size.map(Axis::Fixed));
        let shape = Some(vec![named("batch"), Axis::Fixed(config.size("num_channels", 3)?), height, width]);
        return Ok(vec![TensorSpec { name: "pixel_values".into(), dtype: DType::F32, shape, default: None }]);
    }
    let input = |name: &str, default| TensorSpec {
        name: name.to_owned(),
        dtype: DType::I64,
        shape: Some(vec![named("batch"), named("sequence")]),
        default,
    };
    if let Kind::Speech { .. } = family.kind {
        let (bands, frames) = Features::shape(config)?;
        let shape = Some(vec![named("batch"), Axis::Fixed(bands), Axis::Fixed(frames)]);
        let features = TensorSpec { name: "input_features".into(), dtype: DType::F32, shape, default: None };
        return Ok(vec![features, input("decoder_input_ids", None)]);
    }
    let mut inputs = vec![input("input_ids", None), input("attention_mask", Some(1))];
    inputs.extend(family.has_token_types.then(|| input("token_type_ids", Some(0))));
    Ok(inputs)
}
