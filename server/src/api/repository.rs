//! Triton's model repository and statistics.

use axum::Json;
use axum::extract::Request;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::body::{self, SizeLimit};
use super::extract::{InJson, InPath, ModelPath, Named, VersionPath};
use super::metadata::ModelReady;
use super::{Calling, State};
use crate::error::{Error, Result};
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

/// List every version, and whether it is ready here
#[utoipa::path(
    post, path = "/v2/repository/index", tag = "triton", request_body = Option<IndexRequest>,
    responses((status = 200, description = "By name and version", body = Vec<IndexEntry>))
)]
pub async fn repository_index(
    service: State,
    caller: Calling,
    InJson(asked): InJson<IndexRequest>,
) -> Json<Vec<IndexEntry>> {
    Json(service.repository_index(&caller, asked.ready).await)
}

/// Load a model on this server
///
/// With files, this adds a version as an upload does. The body is bounded by `--max-request-bytes`.
#[utoipa::path(
    post, path = "/v2/repository/models/{name}/load", tag = "triton", params(ModelPath),
    request_body = Option<LoadRequest>, responses((status = 200, description = "It is ready", body = ModelReady))
)]
pub async fn load_model(
    service: State,
    InPath(ModelPath { name }): InPath<ModelPath>,
    request: Request,
) -> Result<Json<ModelReady>> {
    let (json, intake) = body::receive(&service, request.into_body(), 0, SizeLimit::of_requests(&service)).await?;
    let (sent, intake) = body::decode(true, intake, move |admit| read_override(&json, admit)).await?;
    service.load_model(&name, sent, intake).await?;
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
    responses((status = 200, description = "It is unloaded", body = ModelReady))
)]
pub async fn unload_model(service: State, InPath(ModelPath { name }): InPath<ModelPath>) -> Result<Json<ModelReady>> {
    service.unload_model(&name).await?;
    Ok(Json(ModelReady { name, ready: false }))
}

/// Get every model's statistics
#[utoipa::path(
    get, path = "/v2/models/stats", tag = "triton",
    responses((status = 200, description = "By name and version", body = Statistics))
)]
pub async fn all_statistics(service: State, caller: Calling) -> Result<Json<Statistics>> {
    service.statistics(&caller, None).await.map(Json)
}

/// Get a model's statistics
#[utoipa::path(
    get, path = "/v2/models/{name}/stats", tag = "triton", params(ModelPath),
    responses((status = 200, description = "By version", body = Statistics))
)]
pub async fn model_statistics(service: State, caller: Calling, Named(name, which): Named) -> Result<Json<Statistics>> {
    service.statistics(&caller, Some((&name, which))).await.map(Json)
}

/// Get one version's statistics
#[utoipa::path(
    get, path = "/v2/models/{name}/versions/{version}/stats", tag = "triton", params(VersionPath),
    responses((status = 200, description = "The version's", body = Statistics))
)]
pub async fn version_statistics(service: State, caller: Calling, version: Named) -> Result<Json<Statistics>> {
    model_statistics(service, caller, version).await
}
