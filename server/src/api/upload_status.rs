//! Uploads that are answered before they end, as `Prefer: respond-async` asks (RFC 7240).

use std::time::Duration;

use axum::Json;
use axum::http::header::LOCATION;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use millrace_engine::deploy::Outcome;
use millrace_engine::error::Error;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::State;
use super::error::ApiResult;
use super::extract::InPath;

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum UploadState {
    Running,
    /// It made a new version.
    Stored,
    /// The model has a version that equals it.
    Unchanged,
    Failed,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct UploadStatus {
    pub id: String,
    pub state: UploadState,
    /// Once it is `stored` or `unchanged`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub version: Option<u64>,
    /// If it has `failed`: the reply that it would have had.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub failure: Option<Error>,
}

impl UploadStatus {
    fn of(id: String, outcome: Option<Outcome>) -> Self {
        let (state, version, failure) = match outcome {
            None => (UploadState::Running, None, None),
            Some(Outcome::Stored { version, is_new: true }) => (UploadState::Stored, Some(version), None),
            Some(Outcome::Stored { version, is_new: false }) => (UploadState::Unchanged, Some(version), None),
            Some(Outcome::Refused(error)) => (UploadState::Failed, None, Some(error)),
        };
        Self { id, state, version, failure }
    }
}

/// How long the client would wait for the usual reply, if it takes a 202.
pub fn preferred_wait(headers: &HeaderMap) -> Option<Duration> {
    let values = headers.get_all("prefer").iter().filter_map(|value| value.to_str().ok());
    let preferences = Vec::from_iter(values.flat_map(|value| value.split(',')).map(|it| it.trim().to_lowercase()));
    let seconds = preferences.iter().find_map(|it| it.strip_prefix("wait=")?.parse::<u32>().ok());
    preferences.iter().any(|it| it == "respond-async").then(|| Duration::from_secs(seconds.unwrap_or(0).into()))
}

pub fn accepted(model: &str, id: String) -> Response {
    let location = [(LOCATION, format!("/v1/models/{model}/uploads/{id}"))];
    (StatusCode::ACCEPTED, location, Json(UploadStatus::of(id, None))).into_response()
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct UploadPath {
    /// The model's name.
    #[param(example = "digits")]
    name: String,
    /// From the upload's 202.
    id: String,
}

/// Follow an upload
///
/// Any replica can answer, for a day after the upload has ended.
#[utoipa::path(
    get, path = "/v1/models/{name}/uploads/{id}", tag = "models", params(UploadPath),
    responses((status = 200, description = "How far it has come", body = UploadStatus))
)]
pub async fn get_upload(
    engine: State,
    InPath(UploadPath { name, id }): InPath<UploadPath>,
) -> ApiResult<Json<UploadStatus>> {
    millrace_engine::catalog::check_model_name(&name)?;
    let outcome = engine.uploads.outcome(&name, &id).await?;
    Ok(Json(UploadStatus::of(id, outcome)))
}
