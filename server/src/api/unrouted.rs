//! Answers for a path or a method that no route has, which name what was probably meant.

use axum::http::{Method, Uri};
use axum::response::{IntoResponse, Response};
use millrace_engine::error::{Code, Error};

use super::error::ApiError;
use super::tasks::openai;

/// What OpenAI's clients add to their base URL.
const OPENAI_ENDINGS: [&str; 5] = ["/completions", "/embeddings", "/models", "/responses", "/transcriptions"];

/// `routes` are each path of the spec, with its methods.
pub fn no_such_route<'a>(uri: &Uri, routes: impl Iterator<Item = (&'a str, String)>) -> Response {
    let path = uri.path();
    let own = Vec::from_iter(path.split('/').filter(|segment| !segment.is_empty()).take(16));
    let has = |route: &str, segment: &&str| route.split('/').any(|known| known == *segment);
    let shared = |route: &str| own.iter().filter(|segment| has(route, segment)).count();
    let near = routes.filter(|(route, _)| own.last().is_some_and(|last| has(route, last)));
    let nearest = near.min_by_key(|&(route, _)| (std::cmp::Reverse(shared(route)), route.len(), route));
    let advice = match nearest {
        Some((route, methods)) => format!("the nearest is {methods} {route}"),
        None if path.ends_with("/responses") => "there is no Responses API, so use POST /v1/chat/completions".into(),
        None => "/openapi.json lists those that there are".into(),
    };
    let response = ApiError(Code::NotFound.error(format!("there is no route {path}; {advice}"))).into_response();
    // Those clients drop a message in any other form, and a wrong base URL brings them here.
    let is_openai = !path.starts_with("/v2/") && OPENAI_ENDINGS.iter().any(|ending| path.ends_with(ending));
    if is_openai { openai::reword(response) } else { response }
}

pub fn no_such_method(method: &Method, uri: &Uri, methods: &str) -> Error {
    Code::MethodNotAllowed.error(format!("{} does not take {method}; use {methods}", uri.path()))
}
