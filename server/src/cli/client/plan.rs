//! `millrace plan`.

use anyhow::Result;
use clap::Args;
use serde::Deserialize;
use serde_json::Value;

use super::{Remote, Target, parse_dim, typed};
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

#[derive(Deserialize)]
struct Plan {
    target: String,
    order: String,
    ranks: u32,
    steps: Vec<Step>,
    transfers: Vec<Transfer>,
    memory: Memory,
}

#[derive(Deserialize)]
struct Step {
    op: String,
    nodes: Vec<String>,
    device: String,
    region: usize,
    merged: bool,
}

#[derive(Deserialize)]
struct Transfer {
    value: String,
    from: String,
    to: String,
}

#[derive(Deserialize)]
struct Memory {
    peak_live_bytes: u64,
    arena_bytes: u64,
    intermediates_bytes: u64,
    weights_bytes: u64,
}

impl Arguments {
    pub async fn run(mut self) -> Result<()> {
        let client = self.remote.connect()?;
        self.model.pin(&client).await?;
        let dims: Vec<_> = self.dims.iter().map(|(name, size)| format!("{name}:{size}")).collect();
        let query = [("target", self.target), ("order", self.order), ("dims", Some(dims.join(",")))];
        let mut url = client.route(&self.model.stored(&["plan"]));
        url.query_pairs_mut().extend_pairs(query.into_iter().filter_map(|(name, value)| Some((name, value?))));
        let plan: Value = client.send(client.http.get(url)).await?.json()?;
        self.remote.show(&plan, || Ok(typed::<Plan>(&plan)?.describe(&self.model)))
    }
}

impl Plan {
    fn describe(&self, model: &Target) -> String {
        let Self { target, order, ranks, steps, transfers, memory } = self;
        let each = if *ranks > 1 { format!(", on each of {ranks} ranks") } else { String::new() };
        let mut text = line(format!("{model}, for {target}, in {order} order{each}")) + "\n";
        let rows = steps.iter().zip(1..).map(|(step, number): (_, usize)| {
            let Step { op, nodes, device, region, merged } = step;
            let batched = if *merged { "merged" } else { "apart" };
            [number.to_string(), op.clone(), device.clone(), region.to_string(), batched.into(), list(nodes, 3)]
        });
        text += &table([">STEP", "OPERATOR", "DEVICE", ">REGION", "BATCH", "NODES"], rows);
        if !transfers.is_empty() {
            let rows = transfers.iter().map(|it| [it.from.clone(), it.to.clone(), it.value.clone()]);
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
}
