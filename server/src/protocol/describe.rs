//! The server's and a model's metadata, and the configuration that Triton would have been given.

use super::messages::{
    ConfigInput, ConfigOutput, DataType, DynamicBatching, ModelConfig, ModelMetadata, SequenceBatching, ServerMetadata,
    TensorMetadata,
};
use crate::error::Result;
use crate::models::{Dimension, TensorInfo, Version};
use crate::sequences::IDLE_LIFE;
use crate::service::Service;

const PLATFORM: &str = "onnx_onnxv1";
/// Only memory limits a request's rows, but perf_analyzer sends no more than the configuration allows.
const MAX_BATCH_SIZE: i32 = 1024;
const EXTENSIONS: [&str; 10] = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "sequence(string_id)",
    "statistics",
];

pub fn server_metadata() -> ServerMetadata {
    let extensions = EXTENSIONS.map(String::from).into();
    ServerMetadata { name: "millrace".into(), version: env!("CARGO_PKG_VERSION").into(), extensions }
}

impl Service {
    pub fn model_metadata(&self, version: &Version) -> Result<ModelMetadata> {
        let describe = |info: &TensorInfo| TensorMetadata {
            name: info.name.clone(),
            datatype: info.datatype.clone(),
            shape: sizes(info),
        };
        Ok(ModelMetadata {
            name: version.model.clone(),
            versions: self.catalog.versions(&version.model)?.iter().map(|each| each.number.to_string()).collect(),
            platform: PLATFORM.into(),
            inputs: version.signature.inputs.iter().map(describe).collect(),
            outputs: version.signature.outputs.iter().map(describe).collect(),
        })
    }

    /// A version that has yet to be loaded is ready. One that this server has failed to compile is not.
    pub fn check_ready(&self, version: &Version) -> Result<()> {
        version.check_not_unloaded()?;
        match version.load_outcome() {
            Some(Err(error)) => Err(error.clone()),
            _ => self.check_ranks(version),
        }
    }
}

pub fn model_config(version: &Version) -> ModelConfig {
    let Version { signature, settings, has_batch_axis, .. } = version;
    let dims = |info| sizes(info).split_off(usize::from(*has_batch_axis));
    let input = |info| ConfigInput { dims: dims(info), data_type: data_type(info), name: info.name.clone() };
    let output = |info| ConfigOutput { dims: dims(info), data_type: data_type(info), name: info.name.clone() };
    let has_state = !settings.state.is_empty();
    ModelConfig {
        name: version.model.clone(),
        platform: PLATFORM.into(),
        backend: "millrace".into(),
        max_batch_size: if *has_batch_axis { MAX_BATCH_SIZE } else { 0 },
        input: signature.inputs.iter().map(input).collect(),
        output: signature.outputs.iter().map(output).collect(),
        dynamic_batching: (!has_state && settings.max_batch_requests > 1).then(DynamicBatching::default),
        sequence_batching: has_state
            .then_some(SequenceBatching { max_sequence_idle_microseconds: IDLE_LIFE.as_micros() as u64 }),
    }
}

fn sizes(info: &TensorInfo) -> Vec<i64> {
    let size = |axis: &Dimension| axis.fixed_size().map_or(-1, |size| size as i64);
    // The protocol cannot say that the number of axes varies.
    info.shape.as_ref().map_or_else(|| vec![-1], |axes| axes.iter().map(size).collect())
}

fn data_type(info: &TensorInfo) -> i32 {
    let name = if info.datatype == "BYTES" { "STRING" } else { &info.datatype };
    DataType::from_str_name(&format!("TYPE_{name}")).unwrap_or_default().into()
}
