//! Making, listing and revoking keys.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::CACHE_CONTROL;
use axum::response::IntoResponse;
use millrace_engine::keys::{Key, Role};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::error::ApiResult;
use super::extract::{InJson, InPath};
use super::{Calling, State};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"name": "search app", "role": "infer", "models": ["team-a-*"]})))]
pub struct KeyRequest {
    /// A label for people. It need not be unique.
    name: String,
    role: Role,
    /// Patterns for the models that the key may use, in which `*` stands for any text. By default `["*"]`.
    #[schema(example = json!(["team-a-*"]), nullable = false)]
    models: Option<Vec<String>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Key)]
struct KeyInfo {
    id: String,
    name: String,
    role: Role,
    models: Vec<String>,
    #[schema(format = DateTime)]
    created_at: String,
}

impl KeyInfo {
    fn of(key: &Key) -> Self {
        Self {
            id: key.caller.id.to_string(),
            name: key.name.clone(),
            role: key.caller.role,
            models: key.caller.models.clone(),
            created_at: humantime::format_rfc3339_millis(key.created_at).to_string(),
        }
    }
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
}

/// Ask what the request's key may do
///
/// On a server with no keys, everybody is an `admin` of every model.
#[utoipa::path(
    get, path = "/v1/whoami", tag = "keys",
    responses((status = 200, description = "Its role and models", body = Rights))
)]
pub async fn whoami(caller: Calling) -> Json<Rights> {
    Json(Rights { role: caller.role, models: caller.models.clone() })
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
    let models = asked.models.unwrap_or_else(|| vec!["*".into()]);
    let (key, text) = engine.keys.create(&caller, asked.name, asked.role, models).await?;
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
