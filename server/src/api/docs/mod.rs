//! `/docs`: Swagger UI, from inside the binary. The page may load and call nothing but this server.

use axum::Router;
use axum::http::header::{
    ACCEPT_ENCODING, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_SECURITY_POLICY, CONTENT_TYPE, VARY,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderMap, Method, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use millrace_engine::error::Error;

use super::error::{ApiError, ApiResult};
use super::extract::header;
use super::unrouted::no_such_method;
use crate::wire::Coding;

/// Swagger UI's style sheet has its icons as data URLs.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const BUNDLE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/swagger-ui-bundle.js.gz"));
const STYLE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/swagger-ui.css.gz"));

/// They need no key, and are no part of the spec. Their links are relative, so a proxy may put them under a prefix.
pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new()
        .route("/docs", get(async || file("text/html; charset=utf-8", include_str!("index.html"))))
        .route("/docs/", get(async || Redirect::permanent("../docs")))
        .route("/docs/start.js", get(async || file(SCRIPT, include_str!("start.js"))))
        .route("/docs/swagger-ui-bundle.js", get(|headers| packed_file(SCRIPT, BUNDLE, headers)))
        .route("/docs/swagger-ui.css", get(|headers| packed_file("text/css; charset=utf-8", STYLE, headers)))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| ApiError(no_such_method(&method, &uri, "GET")))
}

fn file(kind: &'static str, content: impl IntoResponse) -> Response {
    let safety = [(CONTENT_SECURITY_POLICY, POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (safety, [(CONTENT_TYPE, kind), (CACHE_CONTROL, "max-age=3600"), (VARY, "accept-encoding")], content)
        .into_response()
}

async fn packed_file(kind: &'static str, gzip: &'static [u8], headers: HeaderMap) -> ApiResult<Response> {
    if header(&headers, ACCEPT_ENCODING).and_then(Coding::from_accept_encoding) == Some(Coding::Gzip) {
        return Ok(file(kind, ([(CONTENT_ENCODING, "gzip")], gzip)));
    }
    let expand = move || {
        let mut plain = Vec::new();
        Coding::Gzip.expand(gzip, u64::MAX, &mut plain).map(|_| file(kind, plain))
    };
    Ok(tokio::task::spawn_blocking(expand).await.map_err(Error::from)??)
}
