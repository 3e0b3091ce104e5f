//! The cluster's nodes.

use axum::Json;
use millrace_engine::cluster::Node;
use serde::Serialize;
use utoipa::ToSchema;

use super::State;
use super::error::ApiResult;

#[derive(Serialize, ToSchema)]
pub struct NodeList {
    nodes: Vec<Node>,
}

/// List the live servers that share this one's database
#[utoipa::path(
    get, path = "/v1/nodes", tag = "operations",
    responses((status = 200, description = "Each with its sidecar and devices", body = NodeList))
)]
pub async fn list_nodes(engine: State) -> ApiResult<Json<NodeList>> {
    Ok(Json(NodeList { nodes: engine.cluster.nodes().await? }))
}
