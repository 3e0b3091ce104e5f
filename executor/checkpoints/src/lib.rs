//! A Hugging Face checkpoint's `config.json` and safetensors to a program of standard operators.
//!
//! A family draws its body from the [`layers`] that all share, and [`heads`] turns the body's result into the outputs.
//! Defaults and tensors' names are those of `transformers`.

#![forbid(unsafe_code)]

mod config;
mod families;
mod heads;
mod layers;
mod rotary;
mod weights;

use std::collections::BTreeMap;

use bytes::Bytes;
use millrace_ir::{Axis, DType, Program, Result, TensorSpec};
use millrace_ops::composite::draw_program;

use crate::config::Config;
pub use crate::config::is_config;
use crate::families::Family;
use crate::heads::Head;
use crate::layers::Network;
use crate::weights::Weights;
pub use crate::weights::{ADAPTER_FILE, INDEX_FILE, WEIGHTS_FILE, refuse_adapter, shard_names};

/// A version's files, by name.
pub type Files = BTreeMap<String, Bytes>;

/// Draws the network that `config` describes. Its weights stay where they lie in `files`.
pub fn import(config: &[u8], files: &Files) -> Result<Program> {
    let config = Config::parse("config.json", config)?;
    let family = Family::of(&config)?;
    let head = Head::of(&config, family, files)?;
    let weights = Weights::read(files, family.prefix)?;
    draw_program(inputs(family), |trace| {
        let network = Network::new(trace, config, weights)?;
        head.draw(&network, family, (family.body)(&network)?)
    })
}

/// Refuses what `config` alone rules out, so that a client can ask before it fetches any weights.
pub fn check_family(config: &[u8]) -> Result<()> {
    Family::of(&Config::parse("config.json", config)?).map(drop)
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
