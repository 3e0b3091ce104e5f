//! OpenAI's form of an error, without which its clients lose the message.

use axum::Json;
use axum::http::HeaderValue;
use axum::http::header::CONTENT_LENGTH;
use axum::response::{IntoResponse, Response};
use millrace_engine::error::{Code, Error};
use serde::Serialize;
use utoipa::ToSchema;

/// A request may be refused before it is routed, so these are known by their paths.
const ROUTES: [&str; 4] = ["/v1/audio/transcriptions", "/v1/chat/completions", "/v1/completions", "/v1/embeddings"];

pub fn is_route(path: &str) -> bool {
    ROUTES.contains(&path)
}

#[derive(Serialize, ToSchema)]
pub struct OpenAiError {
    error: OpenAiErrorDetail,
}

#[derive(Serialize, ToSchema)]
pub struct OpenAiErrorDetail {
    /// What is wrong, where, and what to do.
    message: String,
    r#type: &'static str,
    code: Code,
    /// The field of the request that is at fault.
    #[schema(required)]
    param: Option<String>,
}

impl From<Error> for OpenAiError {
    fn from(Error { message, code, field, .. }: Error) -> Self {
        let r#type = match code.status() {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        Self { error: OpenAiErrorDetail { message, r#type, code, param: field.map(String::from) } }
    }
}

/// Gives a refusal OpenAI's body, and leaves any other response as it is.
pub fn reword(mut response: Response) -> Response {
    let Some(error) = response.extensions().get::<Error>().cloned() else { return response };
    if error.code == Code::DeadlineExceeded {
        // The SDKs would otherwise wait for it twice more.
        response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
    }
    response.headers_mut().remove(CONTENT_LENGTH);
    response.map(|_| Json(OpenAiError::from(error)).into_response().into_body())
}
