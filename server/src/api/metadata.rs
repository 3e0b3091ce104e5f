//! What the inference protocol says about a model.

use axum::Json;
use serde::Serialize;
use utoipa::ToSchema;

use super::State;
use super::error::ApiResult;
use super::extract::{ModelPath, Served, VersionPath};
use crate::protocol;
use crate::protocol::messages::{ModelConfig, ModelMetadata};

#[derive(Serialize, ToSchema)]
pub struct ModelReady {
    pub name: String,
    pub ready: bool,
}

/// Describe a model's inputs and outputs
#[utoipa::path(
    get, path = "/v2/models/{name}", tag = "inference", params(ModelPath),
    responses((status = 200, description = "The tensors of the version that takes most traffic", body = ModelMetadata))
)]
pub async fn model_metadata(engine: State, Served(version): Served) -> ApiResult<Json<ModelMetadata>> {
    Ok(Json(protocol::model_metadata(&engine, &version)?))
}

/// Describe one version's inputs and outputs
#[utoipa::path(
    get, path = "/v2/models/{name}/versions/{version}", tag = "inference", params(VersionPath),
    responses((status = 200, description = "The version's tensors", body = ModelMetadata))
)]
pub async fn version_metadata(engine: State, version: Served) -> ApiResult<Json<ModelMetadata>> {
    model_metadata(engine, version).await
}

/// Ask whether a model takes requests
///
/// A model that has yet to be loaded is ready. One that this server has failed to compile, or was told to
/// unload, is not.
#[utoipa::path(
    get, path = "/v2/models/{name}/ready", tag = "inference", params(ModelPath),
    responses((status = 200, description = "It does", body = ModelReady))
)]
pub async fn model_ready(engine: State, Served(version): Served) -> ApiResult<Json<ModelReady>> {
    engine.readiness.check_version(&version)?;
    Ok(Json(ModelReady { name: version.model.clone(), ready: true }))
}

/// Ask whether one version takes requests
#[utoipa::path(
    get, path = "/v2/models/{name}/versions/{version}/ready", tag = "inference", params(VersionPath),
    responses((status = 200, description = "It does", body = ModelReady))
)]
pub async fn version_ready(engine: State, version: Served) -> ApiResult<Json<ModelReady>> {
    model_ready(engine, version).await
}

/// Get a model's configuration, as Triton writes it
#[utoipa::path(
    get, path = "/v2/models/{name}/config", tag = "triton", params(ModelPath),
    responses((status = 200, description = "That of the version that takes most traffic", body = ModelConfig))
)]
pub async fn model_config(engine: State, Served(version): Served) -> ApiResult<Json<ModelConfig>> {
    Ok(Json(protocol::model_config(&engine, &version).await?))
}

/// Get one version's configuration, as Triton writes it
#[utoipa::path(
    get, path = "/v2/models/{name}/versions/{version}/config", tag = "triton", params(VersionPath),
    responses((status = 200, description = "The version's", body = ModelConfig))
)]
pub async fn version_config(engine: State, version: Served) -> ApiResult<Json<ModelConfig>> {
    model_config(engine, version).await
}
