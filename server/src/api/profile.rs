//! Showing where a request's time goes.

use std::sync::Arc;

use axum::Json;
use axum::extract::Request;
use millrace_compiler::{ExplainedStep, explain_step};
use millrace_engine::inference::Answer;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::ApiResult;
use super::extract::{Resolved, VersionPath};
use super::{Calling, State, infer};
use crate::wire::InferRequest;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Profile {
    /// The whole run. What no step accounts for went on binding shapes, copying results, profiling and any GPU.
    pub run_seconds: f64,
    /// Those that ran on this server's CPU, in the plan's order.
    pub steps: Vec<ProfiledStep>,
}

/// Its figures are sums over its runs.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct ProfiledStep {
    /// The main operator.
    pub op: String,
    /// The program's nodes whose work this step does.
    pub nodes: Vec<String>,
    /// How many `If`, `Loop` and `Scan` steps are around it.
    pub depth: usize,
    /// Above 1 only in a loop.
    pub runs: u64,
    /// Of its operands, in its last run.
    pub shapes: Vec<Vec<usize>>,
    /// Without the time of the steps inside it.
    pub seconds: f64,
    /// 2 for each multiply-add in the definition of a product, convolution or attention, and otherwise 0.
    pub operations: u64,
    /// The size of its operands and results.
    pub bytes: u64,
}

/// Profile a request
///
/// Runs an inference request in a batch of its own, and gives each step's time in place of the outputs.
#[utoipa::path(
    post, path = "/v1/models/{name}/versions/{version}/profile", tag = "models", params(VersionPath),
    request_body = InferRequest,
    responses((status = 200, description = "Where the time went", body = Profile))
)]
pub async fn profile_version(
    engine: State,
    caller: Calling,
    Resolved(mut version, which): Resolved,
    request: Request,
) -> ApiResult<Json<Profile>> {
    let (mut decoded, _, _input_charge) = infer::read(&engine, request, version.clone()).await?;
    let recorded = Arc::new(millrace_runtime::Profile::default());
    decoded.inference.which = which;
    decoded.inference.profile = Some(recorded.clone());
    let ran = decoded.submit(&engine, &caller, &mut version, async |answer: Answer| Ok(answer.ran)).await?;

    let mut steps = Vec::new();
    recorded.visit(|block, step, depth, record| {
        let ExplainedStep { op, nodes, .. } = explain_step(block, step);
        steps.push(ProfiledStep {
            op,
            nodes,
            depth,
            runs: record.runs,
            shapes: record.operand_shapes.clone(),
            seconds: record.time.as_secs_f64(),
            operations: record.operations,
            bytes: record.bytes,
        });
    });
    Ok(Json(Profile { run_seconds: ran.as_secs_f64(), steps }))
}
