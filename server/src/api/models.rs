//! Listing, reading and deleting what is stored.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::{StreamExt, stream};
use millrace_checkpoints::{Medium, Task};
use millrace_engine::catalog::schema::{MediumName, TaskName};
use millrace_engine::catalog::{self, Settings, TensorInfo, Version, Which, check_model_name};
use millrace_engine::error::{Code, Error, Result};
use millrace_store::{Blob, Pin, TrafficShares};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::{IntoParams, ToSchema};

use super::error::ApiResult;
use super::extract::{InJson, InPath, InQuery, ModelPath, Named, Stored, VersionPath};
use super::reply::charged;
use super::tasks::without_owner;
use super::{Calling, State};
use crate::connections::StreamHandle;

const DEFAULT_PAGE: usize = 100;
const LARGEST_PAGE: usize = 1000;
/// The store reads no more at once.
const CHUNK_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(examples(json!({
    "name": "digits", "versions": [1, 2], "weights": {"1": 90, "2": 10},
    "id": "digits", "object": "model", "created": 1769851800, "owned_by": "millrace",
})))]
pub struct Model {
    pub name: String,
    /// Oldest first.
    pub versions: Vec<u64>,
    /// By version, shares of the requests that name none. If it is empty they go to the newest.
    #[schema(value_type = BTreeMap<String, u32>)]
    pub weights: TrafficShares,
    /// The name again. This and the next three are for OpenAI's clients.
    #[serde(default)]
    id: String,
    #[serde(default)]
    object: String,
    /// When its oldest version was stored, in seconds since 1970.
    #[serde(default)]
    created: u64,
    #[serde(default)]
    owned_by: String,
}

impl Model {
    fn of(model: &catalog::Model) -> Self {
        let created = model.versions.first().and_then(|oldest| oldest.created_at.duration_since(UNIX_EPOCH).ok());
        Self {
            name: model.name().into(),
            versions: model.versions.iter().map(|version| version.number).collect(),
            weights: model.weights.clone(),
            id: model.name().into(),
            object: "model".into(),
            created: created.unwrap_or_default().as_secs(),
            owned_by: "millrace".into(),
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Traffic {
    /// By version, shares of the requests that name none. Empty weights follow the newest version.
    #[schema(example = json!({"1": 90, "2": 10}))]
    weights: BTreeMap<String, u32>,
}

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    models: Vec<Model>,
    /// The `after` of the next page, or null on the last.
    #[schema(required)]
    next: Option<String>,
    /// `list`, for OpenAI's clients.
    object: &'static str,
    /// The page again. With no `limit` or `after` it has every model, since OpenAI's clients never ask for more.
    data: Vec<Model>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Version)]
#[schema(examples(json!({
    "name": "digits", "version": 1, "size_bytes": 1413, "created_at": "2026-01-31T09:30:00.000Z",
    "digest": "sha256:f696557a9d36e9457d092647b1ee7fbb5038ed533dfe8464d5d017aa8df9d10d",
    "inputs": [{"name": "pixels", "datatype": "FP32", "shape": ["batch", 5, 3]}],
    "outputs": [{"name": "digit", "datatype": "INT64", "shape": ["batch"]}],
    "settings": {"max_batch_requests": 32, "order": "auto"}, "files": [], "calls": [], "task": null, "takes": null,
})))]
pub struct VersionInfo {
    pub name: String,
    pub version: u64,
    /// `sha256:` and the hash of the program's bytes.
    pub digest: String,
    pub size_bytes: u64,
    #[schema(format = DateTime)]
    pub created_at: String,
    pub inputs: Vec<TensorInfo>,
    pub outputs: Vec<TensorInfo>,
    /// What it does with text, pictures or sound, if it takes any.
    #[schema(required, value_type = Option<TaskName>)]
    pub task: Option<Task>,
    /// What its task is done on.
    #[schema(required, value_type = Option<MediumName>)]
    pub takes: Option<Medium>,
    // Untyped, so that a client can read the settings of a later server.
    #[schema(value_type = Settings)]
    pub settings: Map<String, Value>,
    pub files: Vec<FileInfo>,
    /// The versions that its program's calls are pinned to, each once.
    #[serde(default)]
    #[schema(required)]
    pub calls: Vec<PinInfo>,
}

/// One version of one model.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Pin)]
pub struct PinInfo {
    pub model: String,
    pub version: u64,
}

impl std::fmt::Display for PinInfo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.model, self.version)
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct FileInfo {
    pub name: String,
    pub digest: String,
    pub size_bytes: u64,
}

impl VersionInfo {
    pub fn of(version: &Version) -> Self {
        let describe = |(name, blob): (&String, &Blob)| FileInfo {
            name: name.clone(),
            digest: blob.digest.to_string(),
            size_bytes: blob.size_bytes,
        };
        Self {
            name: version.model.clone(),
            version: version.number,
            digest: version.content.program.digest.to_string(),
            size_bytes: version.content.program.size_bytes,
            created_at: humantime::format_rfc3339_millis(version.created_at).to_string(),
            inputs: version.signature.inputs.clone(),
            outputs: version.signature.outputs.clone(),
            task: version.signature.task,
            takes: version.signature.task.map(|_| version.signature.medium),
            settings: json!(version.settings).as_object().cloned().expect("settings are an object"),
            files: version.content.files.iter().map(describe).collect(),
            calls: version.calls().into_iter().map(|Pin { model, version }| PinInfo { model, version }).collect(),
        }
    }
}

/// Any bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(#[expect(dead_code, reason = "it only describes a body")] Vec<u8>);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Page {
    /// Models on a page: 100 by default, and 1000 at most.
    #[param(minimum = 1)]
    limit: Option<usize>,
    /// Start after this name.
    after: Option<String>,
}

/// List models by name
#[utoipa::path(
    get, path = "/v1/models", tag = "models", params(Page),
    responses((status = 200, description = "One page", body = ModelList))
)]
pub async fn list_models(engine: State, caller: Calling, InQuery(page): InQuery<Page>) -> ApiResult<Json<ModelList>> {
    let limit = page.limit.unwrap_or(DEFAULT_PAGE).min(LARGEST_PAGE);
    if limit == 0 {
        return Err(Error::invalid("limit must be at least 1").into());
    }
    engine.feed.catch_up().await;
    let listed = if page.limit.is_none() && page.after.is_none() { usize::MAX - 1 } else { limit };
    let found = engine.catalog.page(&page.after.unwrap_or_default(), listed + 1, |name| caller.may_use(name));
    let models: Vec<Model> = found.iter().take(limit).map(Model::of).collect();
    let next = (found.len() > limit).then(|| models[limit - 1].name.clone());
    Ok(Json(ModelList { models, next, object: "list", data: found.iter().take(listed).map(Model::of).collect() }))
}

/// Get a model
#[utoipa::path(
    get, path = "/v1/models/{name}", tag = "models", params(ModelPath),
    responses((status = 200, description = "The model", body = Model))
)]
pub async fn get_model(engine: State, InPath(path): InPath<ModelPath>) -> ApiResult<Json<Model>> {
    engine.feed.catch_up().await;
    Ok(Json(Model::of(&engine.catalog.model(without_owner(&path.name))?)))
}

/// Delete a model with all its versions
///
/// While another model calls one of them, the reply is 409.
#[utoipa::path(
    delete, path = "/v1/models/{name}", tag = "models", params(ModelPath),
    responses((status = 204, description = "Deleted"))
)]
pub async fn delete_model(
    engine: State,
    Extension(caller): Calling,
    InPath(path): InPath<ModelPath>,
) -> ApiResult<StatusCode> {
    check_model_name(&path.name)?;
    engine.deployer.delete(caller, path.name, None).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Share a model's traffic among its versions
///
/// The reply comes once this server has loaded those versions and routes to them. It is 409 if their inputs differ.
#[utoipa::path(
    put, path = "/v1/models/{name}/traffic", tag = "models", params(ModelPath), request_body = Traffic,
    responses((status = 200, description = "The model", body = Model))
)]
pub async fn set_traffic(
    engine: State,
    InPath(ModelPath { name }): InPath<ModelPath>,
    InJson(traffic): InJson<Traffic>,
) -> ApiResult<Json<Model>> {
    check_model_name(&name)?;
    let parse = |(version, weight): (String, u32)| match version.parse::<u64>() {
        Ok(number) if number.to_string() == version => Ok((number, weight)),
        _ => Err(Error::invalid(format!("weights: {version:?} is not a version's number"))),
    };
    let weights: TrafficShares = traffic.weights.into_iter().map(parse).collect::<Result<_>>()?;
    engine.deployer.set_traffic(name.clone(), weights.clone()).await?;
    Ok(Json(Model { weights, ..Model::of(&engine.catalog.model(&name)?) }))
}

/// Get a version
#[utoipa::path(
    get, path = "/v1/models/{name}/versions/{version}", tag = "models", params(VersionPath),
    responses((status = 200, description = "The version", body = VersionInfo))
)]
pub async fn get_version(Stored(version): Stored) -> Json<VersionInfo> {
    Json(VersionInfo::of(&version))
}

/// Delete a version
///
/// Requests that it has accepted are still answered. While traffic weights name it, or another model calls it, the reply
/// is 409.
#[utoipa::path(
    delete, path = "/v1/models/{name}/versions/{version}", tag = "models", params(VersionPath),
    responses((status = 204, description = "Deleted"))
)]
pub async fn delete_version(
    engine: State,
    Extension(caller): Calling,
    Named(name, which): Named,
) -> ApiResult<StatusCode> {
    // However slow the store is: another replica may just have stored this version, or a later one.
    engine.feed.sync().await?;
    let version = engine.catalog.get(&name, which.unwrap_or(Which::Latest))?;
    engine.deployer.delete(caller, version.model.clone(), Some(version.number)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a version's program
#[utoipa::path(
    get, path = "/v1/models/{name}/versions/{version}/program", tag = "models", params(VersionPath),
    responses((status = 200, description = "As uploaded", body = Binary, content_type = "application/octet-stream"))
)]
pub async fn download_program(
    engine: State,
    Extension(stream_handle): Extension<StreamHandle>,
    Stored(version): Stored,
) -> ApiResult<Response> {
    Ok(download(&engine, stream_handle, &version.content.program).await?)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct FilePath {
    /// The file's name, with any `/` written as `%2F`.
    file: String,
}

/// Download one of a version's files
#[utoipa::path(
    get, path = "/v1/models/{name}/versions/{version}/files/{file}", tag = "models", params(VersionPath, FilePath),
    responses((status = 200, description = "As uploaded", body = Binary, content_type = "application/octet-stream"))
)]
pub async fn download_file(
    engine: State,
    Extension(stream_handle): Extension<StreamHandle>,
    Stored(version): Stored,
    InPath(path): InPath<FilePath>,
) -> ApiResult<Response> {
    let missing = || Code::NotFound.error(format!("{version} has no file {:?}", path.file));
    Ok(download(&engine, stream_handle, version.content.files.get(&path.file).ok_or_else(missing)?).await?)
}

async fn download(engine: &State, stream_handle: StreamHandle, blob: &Blob) -> Result<Response> {
    let chunk_bytes = blob.size_bytes.min(CHUNK_BYTES) as usize;
    let source = (engine.store.read_blob(blob), engine.ledger.clone(), stream_handle);
    let mut chunks = Box::pin(stream::try_unfold(source, move |(mut reader, ledger, stream_handle)| async move {
        stream_handle.check_not_overdue()?;
        let mut charge = ledger.take(chunk_bytes, "the download").await?;
        let chunk = reader.next_chunk().await?.map(|chunk| charged(chunk, &mut charge));
        Ok::<_, Error>(chunk.map(|chunk| (chunk, (reader, ledger, stream_handle))))
    }));
    // Read now, while a failure can still be an error reply. A later one can only cut the body short.
    let first = chunks.next().await.transpose()?;
    let body = first.map_or_else(Body::empty, |first| Body::from_stream(stream::iter([Ok(first)]).chain(chunks)));
    let opaque = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((opaque, [(CONTENT_LENGTH, blob.size_bytes)], body).into_response())
}
