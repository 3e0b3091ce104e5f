//! Showing what the compiler made of a program.

use std::collections::BTreeMap;

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use millrace_compiler::{ExplainedStep, ExplainedTransfer, Explanation};
use millrace_cpu::CpuTarget;
use millrace_cuda::CudaTarget;
use millrace_engine::catalog::StepOrder;
use millrace_engine::error::{Error, Result};
use millrace_ir::Target;
use millrace_ir::step;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::State;
use super::error::ApiResult;
use super::extract::{InQuery, Stored, VersionPath};
use super::models::PinInfo;
use super::reply::charged;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Cpu,
    Cuda,
}

impl Device {
    fn target(self) -> &'static (dyn Target + Sync) {
        match self {
            Self::Cpu => &CpuTarget,
            Self::Cuda => &CudaTarget,
        }
    }
}

impl From<millrace_ir::Device> for Device {
    fn from(device: millrace_ir::Device) -> Self {
        match device {
            millrace_ir::Device::Cpu => Self::Cpu,
            millrace_ir::Device::Cuda => Self::Cuda,
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct PlanQuery {
    /// By default the one that this server runs. Any server can plan for either.
    #[param(inline)]
    target: Option<Device>,
    /// By default the version's own.
    #[param(inline)]
    order: Option<StepOrder>,
    /// Sizes for the memory figures, over the version's `typical_dims`: `NAME:SIZE`, with commas between. A
    /// version that generates gives the plan of a step, unless these name the dimensions of its own inputs.
    #[param(example = "batch:8")]
    dims: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Plan {
    pub target: Device,
    pub order: StepOrder,
    /// The rest describes one of them.
    pub ranks: u32,
    /// What every rank holds or computes whole although the compiler was to shard it, and why.
    pub unsharded: Vec<String>,
    /// In running order.
    pub steps: Vec<Step>,
    pub regions: Vec<Region>,
    /// Copies between regions.
    pub transfers: Vec<Transfer>,
    pub memory: Memory,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Step {
    /// The main operator.
    pub op: String,
    /// The program's nodes whose work this step does.
    pub nodes: Vec<String>,
    /// The versions that those nodes are from: this one, or those that it calls.
    #[serde(default)]
    #[schema(required)]
    pub models: Vec<PinInfo>,
    pub device: Device,
    /// An index into `regions`.
    pub region: usize,
    /// Whether a batch runs the step once for all its requests.
    pub merged: bool,
    /// The bytes of step results that are needed while it runs, its own included.
    pub live_bytes: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Region {
    pub device: Device,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Transfer {
    pub value: String,
    pub from: Device,
    pub to: Device,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Memory {
    /// The most bytes of step results that are needed at one time.
    pub peak_live_bytes: u64,
    /// What is reserved for them.
    pub arena_bytes: u64,
    /// What they would take if none reused another's memory.
    pub intermediates_bytes: u64,
    pub weights_bytes: u64,
}

/// Get a version's plan
#[utoipa::path(
    get, path = "/v1/models/{name}/versions/{version}/plan", tag = "models", params(VersionPath, PlanQuery),
    responses((status = 200, description = "Its steps and memory", body = Plan))
)]
pub async fn get_plan(
    engine: State,
    Stored(version): Stored,
    InQuery(query): InQuery<PlanQuery>,
) -> ApiResult<impl IntoResponse> {
    let dims = parse_dims(&query.dims.unwrap_or_default())?;
    let order = query.order.unwrap_or(version.settings.order);
    let options = version.settings.compile_options();
    let (loaded, step_dims) =
        (version.load(&engine.loader).await?, [step::TOKENS, step::SEQUENCES, step::PAGES, step::ROWS]);
    let is_of_step = dims.keys().all(|name| step_dims.contains(&name.as_str()));
    let loaded = version.steps().filter(|_| is_of_step).cloned().unwrap_or(loaded);
    let served = if loaded.plan.target == CudaTarget.name() { Device::Cuda } else { Device::Cpu };
    let target = query.target.unwrap_or(served);
    let own = PinInfo { model: version.model.clone(), version: version.number };
    let explained = engine.loader.inspect(loaded, (target != served).then(|| target.target()), move |plan| {
        // The program was accepted, so whatever is wrong now is the query's.
        let explanation = millrace_compiler::explain(plan, &options, order.into(), &dims);
        let explanation = explanation.map_err(|error| match error.kind {
            millrace_ir::ErrorKind::Internal => error.into(),
            _ => Error::invalid(error.message),
        })?;
        Ok(serde_json::to_vec(&describe(plan, explanation, &own, target, order)).expect("a plan is plain data"))
    });
    let (json, mut memory) = explained.await?;
    Ok(([(CONTENT_TYPE, "application/json")], charged(json.into(), &mut memory)))
}

fn describe(
    plan: &millrace_ir::Plan,
    explanation: Explanation,
    own: &PinInfo,
    target: Device,
    order: StepOrder,
) -> Plan {
    let pin = |callee: Option<_>| callee.map_or_else(|| own.clone(), |(model, version)| PinInfo { model, version });
    let step = |(ExplainedStep { op, nodes, models, merged, device, region }, live_bytes)| Step {
        op,
        nodes,
        models: Vec::into_iter(models).map(pin).collect(),
        device: device.into(),
        region,
        merged,
        live_bytes,
    };
    let transfer = |ExplainedTransfer { value, from, to }| Transfer { value, from: from.into(), to: to.into() };
    Plan {
        target,
        order,
        ranks: plan.ranks,
        unsharded: plan.unsharded.clone(),
        steps: explanation.steps.into_iter().zip(explanation.live_bytes).map(step).collect(),
        regions: explanation.regions.into_iter().map(|device| Region { device: device.into() }).collect(),
        transfers: explanation.transfers.into_iter().map(transfer).collect(),
        memory: Memory {
            peak_live_bytes: explanation.peak_live_bytes,
            arena_bytes: explanation.arena_bytes,
            intermediates_bytes: explanation.total_bytes,
            weights_bytes: explanation.weights_bytes,
        },
    }
}

/// The compiler checks the names.
fn parse_dims(text: &str) -> Result<BTreeMap<String, usize>> {
    let parse = |pair: &str| {
        let parsed = pair.rsplit_once(':').and_then(|(name, size)| Some((name, size.parse::<u32>().ok()?)));
        let (name, size) = parsed.ok_or_else(|| {
            Error::invalid(format!("dims: {pair:?} is not NAME:SIZE, as in dims=batch:1,sequence:128"))
        })?;
        Ok((name.to_owned(), size as usize))
    };
    text.split(',').filter(|pair| !pair.is_empty()).map(parse).collect()
}
