//! `millrace plan`.

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Remote, Target, parse_dim, typed};
use crate::api::{Plan, Step, VersionInfo};
use crate::cli::terminal::{line, list, size, table};

#[derive(Args)]
#[command(after_help = "Examples:
  millrace plan embed
  millrace plan embed --dims batch:8,sequence:512 --order memory
  millrace plan embed:2 --target cuda      # needs no GPU")]
pub struct Arguments {
    /// The model, and by default its newest version
    #[arg(value_name = "NAME[:VERSION]", value_parser = Target::parse)]
    model: Target,

    /// What to plan for [default: what the server runs on]
    #[arg(long, env = "MILLRACE_TARGET", value_parser = ["cpu", "cuda"])]
    target: Option<String>,

    /// The order of steps [default: the version's own]
    #[arg(long, env = "MILLRACE_ORDER", value_parser = ["auto", "program", "priority", "memory"])]
    order: Option<String>,

    /// Sizes of named dimensions, for the memory figures [default: the version's typical_dims]
    #[arg(long, env = "MILLRACE_DIMS", value_name = "NAME:SIZE", value_delimiter = ',', value_parser = parse_dim)]
    dims: Vec<(String, usize)>,

    #[command(flatten)]
    remote: Remote,
}

impl Arguments {
    pub async fn run(mut self) -> Result<()> {
        let client = self.remote.connect()?;
        let version: VersionInfo = typed(&self.model.pin(&client).await?)?;
        let dims: Vec<_> = self.dims.iter().map(|(name, size)| format!("{name}:{size}")).collect();
        let query = [("target", self.target), ("order", self.order), ("dims", Some(dims.join(",")))];
        let mut url = client.route(&self.model.stored(&["plan"]));
        url.query_pairs_mut().extend_pairs(query.into_iter().filter_map(|(name, value)| Some((name, value?))));
        let plan: Value = client.send(client.http.get(url)).await?.json()?;
        self.remote.show(&plan, || Ok(describe(&typed(&plan)?, &self.model, !version.calls.is_empty())))
    }
}

/// A device or an order, as the API spells it.
fn word(choice: impl Serialize) -> String {
    json!(choice).as_str().unwrap_or_default().into()
}

fn without_models<T>([number, op, _, device, region, batched, nodes]: [T; 7]) -> [T; 6] {
    [number, op, device, region, batched, nodes]
}

fn describe(plan: &Plan, model: &Target, is_pipeline: bool) -> String {
    let Plan { target, order, ranks, steps, transfers, memory, .. } = plan;
    let each = if *ranks > 1 { format!(", on each of {ranks} ranks") } else { String::new() };
    let mut text = line(format!("{model}, for {}, in {} order{each}", word(target), word(order))) + "\n";
    let rows = steps.iter().zip(1..).map(|(step, number): (&Step, usize)| {
        let batched = if step.merged { "merged" } else { "apart" };
        let (device, region) = (word(step.device), step.region.to_string());
        let models = list(&step.models, 3);
        [number.to_string(), step.op.clone(), models, device, region, batched.into(), list(&step.nodes, 3)]
    });
    let headings = [">STEP", "OPERATOR", "MODELS", "DEVICE", ">REGION", "BATCH", "NODES"];
    text +=
        &if is_pipeline { table(headings, rows) } else { table(without_models(headings), rows.map(without_models)) };
    if !transfers.is_empty() {
        let rows = transfers.iter().map(|it| [word(it.from), word(it.to), it.value.clone()]);
        text = text + "\n" + &table(["FROM", "TO", "VALUE COPIED"], rows);
    }
    let figures = [
        ("weights", memory.weights_bytes),
        ("results that are live at the peak", memory.peak_live_bytes),
        ("the arena that holds them", memory.arena_bytes),
        ("all results, if none were reused", memory.intermediates_bytes),
    ];
    text + "\n" + &table(["MEMORY", ">SIZE"], figures.map(|(what, bytes)| [what.into(), size(bytes)]))
}
