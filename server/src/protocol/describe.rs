//! The server's and a model's metadata, and the configuration that Triton would have been given.

use millrace_engine::Engine;
use millrace_engine::catalog::{Dimension, InitialState, StatePair, TensorInfo, Version};
use millrace_engine::error::Result;

use super::config::{Config, ENSEMBLE, INITIAL_STATE_FOLDER, Tensor};
use super::ensemble::{is_ensemble, stored_config};
use super::messages::{
    ConfigInitialState, ConfigInput, ConfigOutput, ConfigReshape, ConfigState, DataType, DynamicBatching,
    EnsembleScheduling, ModelConfig, ModelMetadata, SequenceBatching, ServerMetadata, TensorMetadata,
};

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

pub fn model_metadata(engine: &Engine, version: &Version) -> Result<ModelMetadata> {
    let describe = |info: &TensorInfo| TensorMetadata {
        name: info.name.clone(),
        datatype: info.datatype.clone(),
        shape: sizes(info),
    };
    let model = engine.catalog.model(&version.model)?;
    Ok(ModelMetadata {
        name: version.model.clone(),
        versions: model.versions.iter().filter(|each| model.serves(each)).map(|each| each.number.to_string()).collect(),
        platform: if is_ensemble(version) { ENSEMBLE } else { PLATFORM }.into(),
        inputs: version.signature.inputs.iter().map(describe).collect(),
        outputs: version.signature.outputs.iter().map(describe).collect(),
    })
}

pub async fn model_config(engine: &Engine, version: &Version) -> Result<ModelConfig> {
    let Some(stored) = stored_config(engine, version).await? else { return Ok(program_config(version)) };
    let mut config = ModelConfig { name: version.model.clone(), ..ensemble_config(&stored) };
    config.output.retain(|output| version.signature.outputs.iter().any(|shown| shown.name == output.name));
    Ok(config)
}

/// All of an ensemble's configuration that decides its program, so that equal ones are stored alike.
pub(super) fn ensemble_config(config: &Config) -> ModelConfig {
    let type_of = |tensor: &Tensor| data_type(tensor.dtype.map_or("", |dtype| dtype.name()));
    let reshape = |tensor: &Tensor| tensor.reshape.clone().map(|shape| ConfigReshape { shape });
    let input = |it: &Tensor| ConfigInput {
        name: it.name.clone(),
        data_type: type_of(it),
        dims: it.dims.clone(),
        reshape: reshape(it),
        optional: it.is_optional,
    };
    let output = |it: &Tensor| ConfigOutput {
        name: it.name.clone(),
        data_type: type_of(it),
        dims: it.dims.clone(),
        reshape: reshape(it),
        label_filename: it.label_file.clone(),
    };
    ModelConfig {
        platform: ENSEMBLE.into(),
        max_batch_size: if config.max_batch_size > 0 { MAX_BATCH_SIZE } else { 0 },
        input: config.inputs.iter().map(input).collect(),
        output: config.outputs.iter().map(output).collect(),
        ensemble_scheduling: Some(EnsembleScheduling { step: config.steps.clone() }),
        ..ModelConfig::default()
    }
}

fn program_config(version: &Version) -> ModelConfig {
    let Version { signature, settings, has_batch_axis, .. } = version;
    let unbatched = |sizes: &[i64]| sizes.iter().copied().skip(usize::from(*has_batch_axis)).collect::<Vec<_>>();
    let input = |info: &TensorInfo| ConfigInput {
        name: info.name.clone(),
        data_type: data_type(&info.datatype),
        dims: unbatched(&sizes(info)),
        reshape: settings.reshape_inputs.get(&info.name).map(|it| ConfigReshape { shape: unbatched(&it.to) }),
        optional: info.optional,
    };
    let output = |info: &TensorInfo| ConfigOutput {
        name: info.name.clone(),
        data_type: data_type(&info.datatype),
        dims: unbatched(&sizes(info)),
        reshape: settings.reshape_outputs.get(&info.name).map(|it| ConfigReshape { shape: unbatched(&it.from) }),
        label_filename: settings.labels.get(&info.name).cloned(),
    };
    let initial = |InitialState { shape, file }: &InitialState| ConfigInitialState {
        dims: unbatched(shape),
        zero_data: file.is_none().then_some(true),
        data_file: file
            .as_ref()
            .map(|file| file.strip_prefix(&format!("{INITIAL_STATE_FOLDER}/")).unwrap_or(file).into()),
    };
    let state = |pair: &StatePair| {
        // Triton's initial_state cannot have a size that varies, but the dims of a state that has none can.
        let (fixed, varying) = pair.initial.iter().map(initial).partition::<Vec<_>, _>(|it| !it.dims.contains(&-1));
        let dims = fixed.iter().chain(&varying).flat_map(|it| it.dims.clone()).collect();
        ConfigState { input_name: pair.input.clone(), output_name: pair.output.clone(), dims, initial_state: fixed }
    };
    let has_state = !settings.state.is_empty();
    ModelConfig {
        name: version.model.clone(),
        platform: PLATFORM.into(),
        backend: "millrace".into(),
        max_batch_size: if *has_batch_axis { MAX_BATCH_SIZE } else { 0 },
        input: signature.inputs.iter().map(input).collect(),
        output: signature.outputs.iter().map(output).collect(),
        dynamic_batching: (!has_state && settings.max_batch_requests > 1).then(DynamicBatching::default),
        sequence_batching: has_state.then(|| SequenceBatching {
            max_sequence_idle_microseconds: settings.max_sequence_idle_microseconds,
            state: settings.state.iter().map(state).collect(),
        }),
        ensemble_scheduling: None,
    }
}

pub(super) fn sizes(info: &TensorInfo) -> Vec<i64> {
    let size = |axis: &Dimension| axis.fixed_size().map_or(-1, |size| size as i64);
    // The protocol cannot say that the number of axes varies.
    info.shape.as_ref().map_or_else(|| vec![-1], |axes| axes.iter().map(size).collect())
}

fn data_type(datatype: &str) -> i32 {
    let name = if datatype == "BYTES" { "STRING" } else { datatype };
    DataType::from_str_name(&format!("TYPE_{name}")).unwrap_or_default().into()
}
