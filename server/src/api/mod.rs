//! The HTTP API. Each route is registered together with its description, which makes `/openapi.json`.

mod access;
mod body;
mod extract;
mod guard;
mod infer;
mod keys;
mod metadata;
mod models;
mod operations;
mod plans;
mod request_log;
mod upload;

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};

use axum::extract::Request;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json, Router, middleware};
use tower_http::catch_panic::CatchPanicLayer;
use tower_service::Service as _;
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::access::Gate;
pub use self::guard::{Origin, Sites};
use self::request_log::Exchange;
use crate::error::{Code, Error};
use crate::keys::{AdminKey, Caller, Role};
use crate::service::Service;

type State = axum::extract::State<Arc<Service>>;
type Calling = Extension<Arc<Caller>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Millrace"),
    tags(
        (name = "models", description = "Upload, inspect and delete models"),
        (name = "inference", description = "The Open Inference Protocol (KServe v2), with binary tensors"),
        (name = "keys", description = "Make and revoke keys"),
        (name = "operations", description = "Health, metrics and what this server supports"),
    )
)]
struct Spec;

fn routes() -> OpenApiRouter<Arc<Service>> {
    let open = OpenApiRouter::default()
        .routes(routes!(operations::server_live))
        .routes(routes!(operations::server_ready))
        .routes(routes!(get_spec));
    let infer = OpenApiRouter::default()
        .routes(routes!(keys::whoami))
        .routes(routes!(models::list_models))
        .routes(routes!(models::get_model))
        .routes(routes!(models::get_version))
        .routes(routes!(plans::get_plan))
        .routes(routes!(metadata::model_metadata))
        .routes(routes!(metadata::version_metadata))
        .routes(routes!(metadata::model_ready))
        .routes(routes!(metadata::version_ready))
        .routes(routes!(infer::infer))
        .routes(routes!(infer::infer_version))
        .routes(routes!(operations::server_metadata))
        .routes(routes!(operations::list_operators));
    let deploy = OpenApiRouter::default()
        .routes(routes!(upload::upload_version))
        .routes(routes!(models::set_traffic))
        .routes(routes!(models::delete_model))
        .routes(routes!(models::delete_version))
        .routes(routes!(models::download_program))
        .routes(routes!(models::download_file));
    let admin = OpenApiRouter::default()
        .routes(routes!(keys::create_key, keys::list_keys))
        .routes(routes!(keys::revoke_key))
        .routes(routes!(operations::metrics));

    let groups = [(None, open), (Some(Role::Infer), infer), (Some(Role::Deploy), deploy), (Some(Role::Admin), admin)];
    let all = OpenApiRouter::with_openapi(access::with_key_scheme(Spec::openapi()));
    groups.into_iter().fold(all, |all, (role, group)| all.merge(access::needing(role, group)))
}

/// Answers requests. Clones share everything.
#[derive(Clone)]
pub struct Api {
    router: Router,
    sites: Arc<Sites>,
}

impl Api {
    /// With no admin key, everybody may do everything.
    pub fn new(service: Arc<Service>, admin_key: Option<AdminKey>, sites: Sites) -> Self {
        let (router, spec) = routes().split_for_parts();
        let gate = Arc::new(Gate::new(service.clone(), admin_key, &spec));
        let mut router = router.fallback(no_such_route).layer((
            CatchPanicLayer::custom(|_| Error::panicked("this request").into_response()),
            middleware::from_fn_with_state(gate, access::admit),
        ));
        router = router.merge(crate::console::routes());
        if let Some(cors) = sites.cors() {
            router = router.layer(cors);
        }
        Self { router: router.with_state(service), sites: Arc::new(sites) }
    }

    pub async fn answer(mut self, request: Request) -> Response {
        let exchange = Exchange::begin(&request);
        let request = body::linger(request);
        let response: Result<Response, Infallible> = match guard::check(&request, &self.sites) {
            Ok(()) => self.router.call(request).await,
            Err(refusal) => Ok(refusal.into_response()),
        };
        exchange.end(response.into_response())
    }
}

/// Get this description
#[utoipa::path(
    get, path = "/openapi.json", tag = "operations",
    responses((status = 200, description = "OpenAPI 3.1", body = Object))
)]
async fn get_spec() -> impl IntoResponse {
    static SPEC: LazyLock<String> =
        LazyLock::new(|| routes().get_openapi().to_pretty_json().expect("the spec is plain data") + "\n");
    ([(CONTENT_TYPE, "application/json")], SPEC.as_str())
}

async fn no_such_route(uri: Uri) -> Error {
    Code::NotFound.error(format!("there is no route {}; /openapi.json lists those that there are", uri.path()))
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.code.status()).expect("every code has a valid status");
        let mut response = (status, Json(&self)).into_response();
        match self.code {
            Code::Overloaded => response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1")),
            Code::Unauthenticated => {
                response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
            }
            _ => None,
        };
        // For the log.
        response.extensions_mut().insert(self);
        response
    }
}
