//! The HTTP API, and gRPC beside it. Each route is registered together with its description, which makes
//! `/openapi.json`.

mod access;
mod body;
mod docs;
mod error;
mod extract;
mod grpc;
mod guard;
mod infer;
mod keys;
mod kind;
mod metadata;
mod models;
mod nodes;
mod operations;
mod plans;
mod profile;
mod reply;
mod repository;
mod request_log;
mod spec;
mod tasks;
mod unanswered;
mod unrouted;
mod upload;
mod upload_status;

use std::future::ready;
use std::pin::pin;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router, middleware};
use millrace_engine::Engine;
use millrace_engine::keys::{AdminKey, Caller, Role};
use tower_service::Service as _;
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::access::Gate;
pub use self::error::ApiError;
pub use self::guard::{Origin, Sites};
pub use self::keys::KeyInfo;
use self::kind::Kind;
pub use self::models::{Model, VersionInfo};
pub use self::plans::{Plan, Step};
pub use self::profile::{Profile, ProfiledStep};
use self::request_log::{Exchange, Logged};
pub use self::tasks::route_of;
pub use self::upload_status::{UploadState, UploadStatus};

type State = axum::extract::State<Arc<Engine>>;
type Calling = Extension<Arc<Caller>>;

fn routes() -> OpenApiRouter<Arc<Engine>> {
    let open = OpenApiRouter::default()
        .routes(Kind::Probe.of(routes!(operations::server_live)))
        .routes(Kind::Probe.of(routes!(operations::server_ready)))
        .routes(Kind::Plain.of(routes!(spec::get_spec)));
    let infer = OpenApiRouter::default()
        .routes(Kind::Plain.of(routes!(keys::whoami)))
        .routes(Kind::Plain.of(routes!(models::list_models)))
        .routes(Kind::Plain.of(routes!(models::get_model)))
        .routes(Kind::Plain.of(routes!(models::get_version)))
        .routes(Kind::Load.of(routes!(plans::get_plan)))
        .routes(Kind::Run.of(routes!(profile::profile_version)))
        .routes(Kind::Plain.of(routes!(metadata::model_metadata)))
        .routes(Kind::Plain.of(routes!(metadata::version_metadata)))
        .routes(Kind::Plain.of(routes!(metadata::model_ready)))
        .routes(Kind::Plain.of(routes!(metadata::version_ready)))
        .routes(Kind::Plain.of(routes!(metadata::model_config)))
        .routes(Kind::Plain.of(routes!(metadata::version_config)))
        .routes(Kind::Plain.of(routes!(repository::repository_index)))
        .routes(Kind::Plain.of(routes!(repository::all_statistics)))
        .routes(Kind::Plain.of(routes!(repository::model_statistics)))
        .routes(Kind::Plain.of(routes!(repository::version_statistics)))
        .routes(Kind::Run.of(routes!(infer::infer)))
        .routes(Kind::Run.of(routes!(infer::infer_version)))
        .routes(Kind::Text.of(routes!(tasks::chat::create_chat_completion)))
        .routes(Kind::Text.of(routes!(tasks::completions::create_completion)))
        .routes(Kind::Text.of(routes!(tasks::embeddings::create_embeddings)))
        .routes(Kind::Text.of(routes!(tasks::transcriptions::create_transcription)))
        .routes(Kind::Text.of(routes!(tasks::rerank::rerank_documents)))
        .routes(Kind::Text.of(routes!(tasks::rerank::rerank_documents_v2)))
        .routes(Kind::Text.of(routes!(tasks::predict::predict)))
        .routes(Kind::Text.of(routes!(tasks::tokenize::tokenize)))
        .routes(Kind::Plain.of(routes!(operations::server_metadata)))
        .routes(Kind::Plain.of(routes!(operations::list_operators)));
    let deploy = OpenApiRouter::default()
        .routes(Kind::Upload.of(routes!(upload::upload_version)))
        .routes(Kind::Plain.of(routes!(upload_status::get_upload)))
        .routes(Kind::Load.of(routes!(repository::load_model)))
        .routes(Kind::Plain.of(routes!(repository::unload_model)))
        .routes(Kind::CheckedChange.of(routes!(models::set_traffic)))
        .routes(Kind::Change.of(routes!(models::delete_model)))
        .routes(Kind::CheckedChange.of(routes!(models::delete_version)))
        .routes(Kind::Plain.of(routes!(models::download_program)))
        .routes(Kind::Plain.of(routes!(models::download_file)));
    let admin = OpenApiRouter::default()
        .routes(Kind::Change.of(routes!(keys::create_key)))
        .routes(Kind::Plain.of(routes!(keys::list_keys)))
        .routes(Kind::Change.of(routes!(keys::revoke_key)))
        .routes(Kind::Plain.of(routes!(nodes::list_nodes)));
    let monitor = OpenApiRouter::default().routes(Kind::Plain.of(routes!(operations::metrics)));

    let groups = [
        (None, open),
        (Some(Role::Monitor), monitor),
        (Some(Role::Infer), infer),
        (Some(Role::Deploy), deploy),
        (Some(Role::Admin), admin),
    ];
    let all = OpenApiRouter::with_openapi(access::with_key_scheme(spec::Spec::openapi()));
    groups.into_iter().fold(all, |all, (role, group)| all.merge(access::needing(role, group)))
}

/// Answers requests.
pub struct Api {
    router: Router,
    sites: Sites,
    gate: Arc<Gate>,
}

impl Api {
    /// With no admin key and no stored keys, everybody may do everything.
    pub fn new(engine: Arc<Engine>, admin_key: Option<AdminKey>, sites: Sites) -> Self {
        let (router, spec) = routes().split_for_parts();
        let gate = Arc::new(Gate::new(engine.clone(), admin_key, &spec));
        let known = gate.clone();
        let no_such_route = move |uri: Uri| ready(unrouted::no_such_route(&uri, known.routes()));
        let mut router =
            router.fallback(no_such_route).layer(middleware::from_fn_with_state(gate.clone(), access::admit));
        router = router.merge(crate::console::routes()).merge(docs::routes());
        if let Some(cors) = sites.cors() {
            router = router.layer(cors);
        }
        Self { router: router.with_state(engine), sites, gate }
    }

    pub async fn answer(&self, mut request: Request) -> Response<Logged> {
        let exchange = Exchange::begin(&mut request);
        let (is_grpc, request) = (grpc::is_call(&request), body::linger(request));
        let is_openai = tasks::openai::is_route(request.uri().path());
        let response = match guard::check(&request, &self.sites) {
            // Boxed, so that HTTP requests do not carry its state.
            Ok(()) if is_grpc => exchange.span.around(Box::pin(grpc::answer(&self.gate, request)).as_mut()).await,
            Ok(()) => exchange.span.around(pin!(self.router.clone().call(request))).await.into_response(),
            Err(refusal) if is_grpc => grpc::refusal(refusal),
            Err(refusal) => ApiError(refusal).into_response(),
        };
        exchange.reply(if is_openai && !is_grpc { tasks::openai::reword(response) } else { response })
    }
}
