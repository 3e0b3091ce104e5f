//! Triton's model repository and statistics.

use axum::Json;
use axum::extract::Request;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use millrace_engine::error::{Error, Result};
use millrace_engine::memory::Decoded;
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::body::Received;
use super::error::ApiResult;
use super::extract::{InJson, InPath, ModelPath, Named, VersionPath};
use super::metadata::ModelReady;
use super::{Calling, State};
use crate::protocol;
use crate::protocol::messages::{IndexEntry, Statistics};
use crate::protocol::{Expected, Override};
use crate::wire::{Admit, Pairs, admit_text, decode_text};

const MAX_PARAMETERS: usize = 1 << 16;

#[derive(Deserialize, ToSchema)]
pub struct IndexRequest {
    /// List only what is ready.
    #[serde(default)]
    ready: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
#[schema(examples(json!({"parameters": {"config": "{}", "file:1/model.onnx": "CAo..."}})))]
pub struct LoadRequest<'a> {
    /// `file:1/model.onnx` and the files beside it, in base64; and `config`, a string of Triton's configuration as JSON.
    #[serde(borrow)]
    #[schema(value_type = Option<std::collections::BTreeMap<String, String>>, nullable = false)]
    parameters: Option<Pairs<&'a RawValue, MAX_PARAMETERS>>,
}

#[derive(Deserialize, ToSchema)]
pub struct UnloadRequest {
    #[schema(nullable = false)]
    parameters: Option<UnloadParameters>,
}

#[derive(Deserialize, ToSchema)]
pub struct UnloadParameters {
    /// Also unload the models that it calls, such as an ensemble's members, unless a loaded version calls them too.
    #[serde(default)]
    unload_dependents: bool,
}

/// List every version, and whether it is ready here
#[utoipa::path(
    post, path = "/v2/repository/index", tag = "triton", request_body = Option<IndexRequest>,
    responses((status = 200, description = "By name and version", body = Vec<IndexEntry>))
)]
pub async fn repository_index(
    engine: State,
    caller: Calling,
    InJson(asked): InJson<IndexRequest>,
) -> Json<Vec<IndexEntry>> {
    Json(protocol::repository_index(&engine, &caller, asked.ready).await)
}

/// Load a model on this server
///
/// With files, this adds a version as an upload does. The body is bounded by `--max-request-bytes`.
#[utoipa::path(
    post, path = "/v2/repository/models/{name}/load", tag = "triton", params(ModelPath),
    request_body = Option<LoadRequest>, responses((status = 200, description = "It is ready", body = ModelReady))
)]
pub async fn load_model(
    engine: State,
    caller: Calling,
    InPath(ModelPath { name }): InPath<ModelPath>,
    request: Request,
) -> ApiResult<Json<ModelReady>> {
    let read =
        |json: Bytes, admit: &mut Admit<'_>| Ok(Decoded { made: read_override(&json, admit)?, freed: json.len() });
    let (sent, input_charge) = Received::read(&engine, request.into_body(), None, 0).await?.decode(true, read).await?;
    protocol::load_model(&engine, &caller, &name, sent, input_charge).await?;
    Ok(Json(ModelReady { name, ready: true }))
}

fn read_override(json: &[u8], admit: &mut Admit<'_>) -> Result<Override> {
    let mut sent = Override::default();
    admit_text(json, admit)?;
    let json = decode_text(json).map_err(|error| error.within("the body"))?;
    if json.trim_ascii().is_empty() {
        return Ok(sent);
    }
    // Each file as a string, and then as bytes.
    admit(2 * json.len())?;
    let request: LoadRequest =
        serde_json::from_str(&json).map_err(|error| Error::invalid(format!("the body: {error}")))?;
    for (key, value) in request.parameters.into_iter().flat_map(|pairs| pairs.0) {
        sent.add(&key, |expected| {
            let text: String = serde_json::from_str(value.get()).map_err(|_| Error::invalid("it must be a string"))?;
            let mut bytes = text.into_bytes();
            if let Expected::File = expected {
                // Some encoders break lines.
                bytes.retain(|byte| !byte.is_ascii_whitespace());
                bytes = STANDARD.decode(bytes).map_err(|error| Error::invalid(format!("it is not base64: {error}")))?;
            }
            Ok(Bytes::from(bytes))
        })?;
    }
    Ok(sent)
}

/// Unload a model from this server
///
/// It is not ready here until the next load or upload. Nothing is deleted.
#[utoipa::path(
    post, path = "/v2/repository/models/{name}/unload", tag = "triton", params(ModelPath),
    request_body = Option<UnloadRequest>, responses((status = 200, description = "It is unloaded", body = ModelReady))
)]
pub async fn unload_model(
    engine: State,
    caller: Calling,
    InPath(ModelPath { name }): InPath<ModelPath>,
    InJson(asked): InJson<UnloadRequest>,
) -> ApiResult<Json<ModelReady>> {
    let with_dependents = asked.parameters.is_some_and(|it| it.unload_dependents);
    protocol::unload_model(&engine, &caller, &name, with_dependents).await?;
    Ok(Json(ModelReady { name, ready: false }))
}

/// Get every model's statistics
#[utoipa::path(
    get, path = "/v2/models/stats", tag = "triton",
    responses((status = 200, description = "By name and version", body = Statistics))
)]
pub async fn all_statistics(engine: State, caller: Calling) -> ApiResult<Json<Statistics>> {
    Ok(Json(protocol::statistics(&engine, &caller, None).await?))
}

/// Get a model's statistics
#[utoipa::path(
    get, path = "/v2/models/{name}/stats", tag = "triton", params(ModelPath),
    responses((status = 200, description = "By version", body = Statistics))
)]
pub async fn model_statistics(
    engine: State,
    caller: Calling,
    Named(name, which): Named,
) -> ApiResult<Json<Statistics>> {
    Ok(Json(protocol::statistics(&engine, &caller, Some((&name, which))).await?))
}

/// Get one version's statistics
#[utoipa::path(
    get, path = "/v2/models/{name}/versions/{version}/stats", tag = "triton", params(VersionPath),
    responses((status = 200, description = "The version's", body = Statistics))
)]
pub async fn version_statistics(engine: State, caller: Calling, version: Named) -> ApiResult<Json<Statistics>> {
    model_statistics(engine, caller, version).await
}
