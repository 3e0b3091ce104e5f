//! Showing a text's tokens.

use std::sync::Arc;

use axum::extract::Request;
use axum::response::Response;
use millrace_engine::admitted::Admitted;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Call, body};
use crate::api::error::ApiResult;
use crate::api::extract::{InPath, ModelPath};
use crate::api::{Calling, State};

#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"text": "hello world"})))]
pub struct TokenizeRequest {
    #[schema(value_type = String)]
    text: Arc<str>,
    /// Whether the tokens that the tokeniser puts around a text are there too. By default they are.
    add_special_tokens: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct Tokens {
    tokens: Vec<u32>,
    count: usize,
}

/// Tokenise a text
///
/// It may be longer than the model takes.
#[utoipa::path(
    post, path = "/v1/models/{name}/tokenize", tag = "text", params(ModelPath), request_body = TokenizeRequest,
    responses((status = 200, description = "The tokens' ids", body = Tokens))
)]
pub async fn tokenize(
    engine: State,
    caller: Calling,
    InPath(path): InPath<ModelPath>,
    request: Request,
) -> ApiResult<Response> {
    let call = Call::to(&engine, &caller, &path.name).await?;
    let body = body::read::<TokenizeRequest>(&engine, request, &[]).await?;
    let TokenizeRequest { text, add_special_tokens } = &body.fields;
    let work = |request: Admitted| async move {
        let answered =
            millrace_tasks::tokenize(&request, "text", text.clone(), add_special_tokens.unwrap_or(true)).await?;
        Ok(answered.map(|tokens| Tokens { count: tokens.len(), tokens }))
    };
    call.answer(&[], work).await
}
