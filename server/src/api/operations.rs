//! Routes about the server itself.

use std::sync::atomic::Ordering;

use axum::Json;
use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use super::error::ApiResult;
use super::extract::header;
use super::{Calling, State};
use crate::protocol::{self, messages::ServerMetadata};

#[derive(Serialize, ToSchema)]
pub struct Health {
    live: bool,
    ready: bool,
}

#[derive(Serialize, ToSchema)]
pub struct OperatorList {
    operators: Vec<Operator>,
}

#[derive(Serialize, ToSchema, PartialEq, Eq, PartialOrd, Ord)]
struct Operator {
    /// Empty for ONNX's own.
    domain: &'static str,
    name: &'static str,
    devices: Vec<&'static str>,
}

pub fn is_probe(path: &str) -> bool {
    matches!(path, "/v2/health/live" | "/v2/health/ready") || super::grpc::is_probe(path)
}

/// Name the server and its protocol extensions
#[utoipa::path(
    get, path = "/v2", tag = "operations", responses((status = 200, description = "The server", body = ServerMetadata))
)]
pub async fn server_metadata() -> Json<ServerMetadata> {
    Json(protocol::server_metadata())
}

/// Ask whether the server is running
///
/// Once all its GPUs have failed it is not, since only a restart brings them back.
#[utoipa::path(
    get, path = "/v2/health/live", tag = "operations", responses((status = 200, description = "It is", body = Health))
)]
pub async fn server_live(engine: State) -> ApiResult<Json<Health>> {
    engine.readiness.check_alive()?;
    Ok(Json(Health { live: true, ready: engine.readiness.check_server().is_ok() }))
}

/// Ask whether the server takes requests
///
/// It does from when the models that were named at its start can answer, until all its GPUs have failed.
#[utoipa::path(
    get, path = "/v2/health/ready", tag = "operations",
    responses((status = 200, description = "It does", body = Health))
)]
pub async fn server_ready(engine: State) -> ApiResult<Json<Health>> {
    engine.readiness.check_server()?;
    Ok(Json(Health { live: true, ready: true }))
}

/// List the operators that programs may use
#[utoipa::path(
    get, path = "/v1/operators", tag = "operations",
    responses((status = 200, description = "By domain and name", body = OperatorList))
)]
pub async fn list_operators() -> Json<OperatorList> {
    let on_gpu = millrace_cuda::operators();
    let devices = |domain: &str, name| {
        let runs_on_gpu = match name {
            "Constant" => true,
            "Scatter" => on_gpu.contains(&"ScatterElements"),
            "Upsample" => on_gpu.contains(&"Resize"),
            _ => on_gpu.contains(&name),
        };
        if domain.is_empty() && runs_on_gpu { vec!["cpu", "cuda"] } else { vec!["cpu"] }
    };
    let names = millrace_formats::operators().into_iter();
    let operators = names.map(|(domain, name)| Operator { domain, name, devices: devices(domain, name) }).collect();
    Json(OperatorList { operators })
}

/// Read the metrics
#[utoipa::path(
    get, path = "/metrics", tag = "operations",
    responses(
        (status = 200, description = "For Prometheus", content((String = "text/plain"), (String = "application/openmetrics-text"))),
    )
)]
pub async fn metrics(engine: State, caller: Calling, headers: HeaderMap) -> impl IntoResponse {
    for gpu in engine.devices.gpus() {
        engine.metrics.set_gpu_resident_bytes(gpu.label(), gpu.resident_bytes());
    }
    engine.metrics.collective_sent_bytes.inner().store(engine.cluster.sent_bytes(), Ordering::Relaxed);
    let text = engine.metrics.render(|model| caller.may_use(model), &engine.keys.metrics(&caller));
    let kind = match header(&headers, ACCEPT) {
        Some("text/plain") => "text/plain; charset=utf-8",
        _ => "application/openmetrics-text; version=1.0.0; charset=utf-8",
    };
    ([(CONTENT_TYPE, kind)], text)
}
