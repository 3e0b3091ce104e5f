//! The web console's files, which are built into the binary. They hold no data, so they need no key.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{Method, Uri};
use axum::routing::get;
use millrace_engine::error::Code;

use crate::api::ApiError;

/// Only these files may run, and the browser refuses to turn any string into markup. A blob is a file that the user chose.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; media-src blob:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($path:literal),* $(,)?) => { &[$((concat!("/console/", $path), include_str!($path))),*] };
}

const FILES: &[(&str, &str)] = files![
    "icon.svg",
    "scripts/api.js",
    "scripts/chart.js",
    "scripts/dom.js",
    "scripts/files.js",
    "scripts/format.js",
    "scripts/main.js",
    "scripts/metrics.js",
    "scripts/tensors.js",
    "scripts/widgets.js",
    "styles/charts.css",
    "styles/controls.css",
    "styles/layout.css",
    "styles/theme.css",
    "views/activity.js",
    "views/chat.js",
    "views/comparison.js",
    "views/keys.js",
    "views/media.js",
    "views/model.js",
    "views/models.js",
    "views/nodes.js",
    "views/overview.js",
    "views/plan.js",
    "views/request.js",
    "views/sign-in.js",
    "views/text.js",
    "views/traffic.js",
    "views/upload.js",
];
const PAGE: (&str, &str) = ("/", include_str!("index.html"));
const EXAMPLE: (&str, &str) = ("/console/digits.json", include_str!("../../../examples/digits.json"));

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().chain([&PAGE, &EXAMPLE]).fold(Router::new(), |router, &(path, text)| {
        let headers = [
            (CONTENT_TYPE, content_type(path)),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)).fallback(only_get))
    })
}

fn content_type(path: &str) -> &'static str {
    match path.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("json") => "application/json",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    }
}

async fn only_get(method: Method, uri: Uri) -> ApiError {
    Code::MethodNotAllowed.error(format!("{} is the web console, and does not take {method}", uri.path())).into()
}
