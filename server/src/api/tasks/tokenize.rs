//! Showing a text's tokens.

use std::sync::Arc;

use axum::extract::Request;
use axum::response::Response;
use millrace_engine::admitted::Admitted;
use millrace_engine::error::Error;
use millrace_tasks::generate::{Prompt, render};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Map;
use utoipa::ToSchema;

use super::body::Unsupported;
use super::chat::Conversation;
use super::{Call, body};
use crate::api::error::ApiResult;
use crate::api::extract::{InPath, ModelPath};
use crate::api::{Calling, State};

const UNSUPPORTED: &[Unsupported] = &[Unsupported::new("prompt_name")];

#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"text": "hello world"})))]
pub struct TokenizeRequest {
    /// This, or else the `messages` of a chat with the other fields that a chat template reads.
    #[schema(value_type = Option<String>)]
    text: Option<Arc<str>>,
    /// Whether the tokens that the tokeniser puts around a text are there too. By default, a text has them and a chat not.
    add_special_tokens: Option<bool>,
    #[schema(value_type = Option<Vec<Object>>)]
    messages: Option<IgnoredAny>,
}

#[derive(Serialize, ToSchema)]
pub struct Tokens {
    tokens: Vec<u32>,
    count: usize,
}

/// Tokenise a text or a chat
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
    let mut call = Call::to(&engine, &caller, &path.name).await?;
    let parse = |object: &Map<_, _>| match body::fields(object)? {
        TokenizeRequest { text: Some(text), messages: None, add_special_tokens } => {
            Ok((Prompt::Text(text), add_special_tokens))
        }
        TokenizeRequest { text: None, messages: Some(_), add_special_tokens } => {
            Ok((Prompt::Chat(body::fields::<Conversation>(object)?.messages()?), add_special_tokens))
        }
        _ => Err(Error::invalid("the body needs either text or messages")),
    };
    let body = call.check(body::read_with(&engine, request, UNSUPPORTED, parse).await)?;
    let (prompt, adds_special) = &body.fields;
    let work = |request: Admitted| async move {
        let answered = match prompt {
            Prompt::Chat(chat) => {
                millrace_tasks::tokenize(
                    &request,
                    "messages",
                    render(&request, chat).await?,
                    adds_special.unwrap_or(false),
                )
                .await
            }
            Prompt::Text(text) => {
                millrace_tasks::tokenize(&request, "text", text.clone(), adds_special.unwrap_or(true)).await
            }
            Prompt::Tokens(_) => unreachable!("the body has none"),
        }?;
        Ok(answered.map(|tokens| Tokens { count: tokens.len(), tokens }))
    };
    call.answer(&[], work).await
}
