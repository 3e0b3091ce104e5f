//! Making, listing and revoking keys.

use std::time::SystemTime;

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::CACHE_CONTROL;
use axum::response::IntoResponse;
use millrace_engine::error::{Error, Result};
use millrace_engine::keys::{self, Key, KeyLimits, Role};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::error::ApiResult;
use super::extract::{InJson, InPath};
use super::{Calling, State};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"name": "search app", "role": "infer", "models": ["team-a-*"]})))]
pub struct KeyRequest {
    /// A label for people and for metrics. It need not be unique.
    name: String,
    role: Role,
    /// Patterns for the models that the key may use, in which `*` stands for any text. By default `["*"]`.
    #[schema(example = json!(["team-a-*"]), nullable = false)]
    models: Option<Vec<String>>,
    /// When it stops working. By default it never does.
    #[schema(format = DateTime)]
    expires_at: Option<String>,
    #[schema(nullable = false)]
    limits: Option<KeyLimits>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Key)]
pub struct KeyInfo {
    pub id: String,
    pub name: String,
    pub role: Role,
    pub models: Vec<String>,
    #[schema(format = DateTime)]
    created_at: String,
    /// A key that has expired is listed until it is revoked.
    #[schema(format = DateTime, required)]
    pub expires_at: Option<String>,
    pub limits: KeyLimits,
}

impl KeyInfo {
    fn of(key: &Key) -> Self {
        Self {
            id: key.caller.id.to_string(),
            name: key.name.clone(),
            role: key.caller.role,
            models: key.caller.models.clone(),
            created_at: show_time(key.created_at),
            expires_at: key.caller.expires_at.map(show_time),
            limits: key.caller.quota.limits,
        }
    }
}

fn show_time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

fn parse_expiry(text: &str) -> Result<SystemTime> {
    let invalid = |_| Error::invalid("expires_at: write a time with its offset, as in 2030-01-31T00:00:00Z");
    text.parse::<jiff::Timestamp>().map(SystemTime::from).map_err(invalid)
}

#[derive(Serialize, ToSchema)]
struct NewKey {
    id: String,
    /// Shown only this once.
    key: String,
}

#[derive(Serialize, ToSchema)]
pub struct KeyList {
    /// Oldest first.
    keys: Vec<KeyInfo>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct KeyPath {
    /// The key's id.
    id: String,
}

#[derive(Serialize, ToSchema)]
pub struct Rights {
    role: Role,
    /// Patterns for the models that it may use.
    models: Vec<String>,
    #[schema(format = DateTime, required)]
    expires_at: Option<String>,
    limits: KeyLimits,
}

/// Ask what the request's key may do
///
/// On a server with no keys, everybody is an `admin` of every model.
#[utoipa::path(
    get, path = "/v1/whoami", tag = "keys",
    responses((status = 200, description = "Its role, models, expiry and limits", body = Rights))
)]
pub async fn whoami(caller: Calling) -> Json<Rights> {
    let (expires_at, limits) = (caller.expires_at.map(show_time), caller.quota.limits);
    Json(Rights { role: caller.role, models: caller.models.clone(), expires_at, limits })
}

/// Make a key
#[utoipa::path(
    post, path = "/v1/keys", tag = "keys", request_body = KeyRequest,
    responses((status = 201, description = "The key", body = NewKey))
)]
pub async fn create_key(
    engine: State,
    caller: Calling,
    InJson(asked): InJson<KeyRequest>,
) -> ApiResult<impl IntoResponse> {
    let new = keys::NewKey {
        name: asked.name,
        role: asked.role,
        models: asked.models.unwrap_or_else(|| vec!["*".into()]),
        expires_at: asked.expires_at.as_deref().map(parse_expiry).transpose()?,
        limits: asked.limits.unwrap_or_default(),
    };
    let (key, text) = engine.keys.create(&caller, new).await?;
    Ok((StatusCode::CREATED, [(CACHE_CONTROL, "no-store")], Json(NewKey { id: key.caller.id.to_string(), key: text })))
}

/// List keys
#[utoipa::path(
    get, path = "/v1/keys", tag = "keys",
    responses((status = 200, description = "Those within the caller's models", body = KeyList))
)]
pub async fn list_keys(engine: State, caller: Calling) -> Json<KeyList> {
    Json(KeyList { keys: engine.keys.list(&caller).await.iter().map(|key| KeyInfo::of(key)).collect() })
}

/// Revoke a key
///
/// It stops working at once on this server, and within 2 s on other replicas.
#[utoipa::path(
    delete, path = "/v1/keys/{id}", tag = "keys", params(KeyPath),
    responses((status = 204, description = "Revoked"))
)]
pub async fn revoke_key(engine: State, caller: Calling, InPath(path): InPath<KeyPath>) -> ApiResult<StatusCode> {
    engine.keys.revoke(&caller, &path.id).await?;
    Ok(StatusCode::NO_CONTENT)
}
