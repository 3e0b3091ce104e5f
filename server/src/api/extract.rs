//! Parts of a request. axum's own extractors refuse in plain text, so they are wrapped to keep the error contract.

use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::HeaderMap;
use axum::http::header::AsHeaderName;
use axum::http::request::Parts;
use millrace_engine::Engine;
use millrace_engine::catalog::{Version, Which};
use millrace_engine::error::Error;
use millrace_engine::keys::Caller;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use utoipa::IntoParams;

use super::body::{Chunks, HeldText, SizeLimit};
use super::error::{ApiError, ApiResult};
use crate::wire::decode_json;

/// So that ordinary management calls work however full the memory is.
const UNCOUNTED_JSON_BYTES: usize = 2 << 10;

/// A value that is not ASCII reads as one that matches nothing.
pub fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("(not ASCII)"))
}

#[derive(FromRequestParts)]
#[from_request(via(Path), rejection(ApiError))]
pub struct InPath<T>(pub T);

#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Query), rejection(ApiError))]
pub struct InQuery<T>(pub T);

/// A small JSON object, whatever its Content-Type, since `curl -d` calls it a form. No body is `{}`.
pub struct InJson<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Engine>> for InJson<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, engine: &Arc<Engine>) -> ApiResult<Self> {
        let invalid = |why: &dyn std::fmt::Display| Error::invalid(format!("the body: {why}"));
        let (mut chunks, mut json) = (Chunks::new(request.into_body(), SizeLimit::SMALL)?, Vec::new());
        let mut held = HeldText::new(engine, UNCOUNTED_JSON_BYTES);
        while let Some(chunk) = chunks.next().await? {
            held.add(chunk.len())?;
            json.extend_from_slice(&chunk);
        }
        let json = decode_json(&json).map_err(|error| invalid(&error))?;
        let json = if json.is_empty() { "{}" } else { &json };
        let object: Map<String, Value> = serde_json::from_str(json).map_err(|error| invalid(&error))?;
        Ok(Self(serde_path_to_error::deserialize(object).map_err(|error| invalid(&error))?))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct ModelPath {
    /// The model's name.
    #[param(example = "digits")]
    pub name: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct VersionPath {
    /// The model's name.
    #[param(example = "digits")]
    name: String,
    /// A number, or `latest`.
    #[param(value_type = String, example = "latest")]
    version: Option<String>,
}

/// The model that the path names, and the version if it names one.
pub struct Named(pub String, pub Option<Which>);

impl<S: Send + Sync> FromRequestParts<S> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let Path(VersionPath { name, version }) = Path::from_request_parts(parts, state).await?;
        Ok(Self(name, version.map(|version| version.parse()).transpose()?))
    }
}

/// The version that the path names, or else one that takes its traffic. Finding it needs no database.
pub struct Served(pub Arc<Version>);

impl FromRequestParts<Arc<Engine>> for Served {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, engine: &Arc<Engine>) -> ApiResult<Self> {
        let Named(name, which) = Named::from_request_parts(parts, engine).await?;
        Ok(Self(engine.catalog.describing(&name, which).await?))
    }
}

/// The version that is to run the request, and what the path asked for.
pub struct Resolved(pub Arc<Version>, pub Option<Which>);

impl FromRequestParts<Arc<Engine>> for Resolved {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, engine: &Arc<Engine>) -> ApiResult<Self> {
        let Named(name, which) = Named::from_request_parts(parts, engine).await?;
        let caller = parts.extensions.get::<Arc<Caller>>().expect("the guard admits every request");
        Ok(Self(engine.resolve(caller, &name, which).await?, which))
    }
}

/// The version that the path names, after hearing from the store, so that replicas agree on what `latest` is.
pub struct Stored(pub Arc<Version>);

impl FromRequestParts<Arc<Engine>> for Stored {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, engine: &Arc<Engine>) -> ApiResult<Self> {
        let Named(name, which) = Named::from_request_parts(parts, engine).await?;
        engine.feed.catch_up().await;
        Ok(Self(engine.catalog.get(&name, which.unwrap_or(Which::Latest))?))
    }
}
