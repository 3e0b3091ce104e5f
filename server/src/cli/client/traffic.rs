//! `millrace traffic` and `millrace rollback`.

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use millrace_engine::catalog::parse_version_number;
use millrace_store::TrafficShares;
use serde_json::{Value, json};

use super::{Client, NOT_OURS, Remote, Target, model_name, typed};
use crate::api::Model;
use crate::cli::terminal::{line, table};

#[derive(Args)]
#[command(after_help = "Examples:
  millrace traffic ranker             # show the shares
  millrace traffic ranker 1=90 2=10   # a canary
  millrace traffic ranker 2           # all to one version, whatever is pushed later
  millrace traffic ranker --newest")]
pub struct Arguments {
    #[arg(value_name = "NAME", value_parser = model_name)]
    model: String,

    /// The versions that are to take the requests which name none. Weights need not add up to 100
    #[arg(value_name = "VERSION[=WEIGHT]", value_parser = parse_weight, value_delimiter = ',', conflicts_with = "newest")]
    weights: Vec<(u64, u32)>,

    /// Send them to the newest version, from now on
    #[arg(long, env = "MILLRACE_NEWEST", value_parser = BoolishValueParser::new())]
    newest: bool,

    #[command(flatten)]
    remote: Remote,
}

fn parse_weight(text: &str) -> Result<(u64, u32)> {
    let (version, weight) = text.split_once('=').unwrap_or((text, "100"));
    parse_version_number(version).ok().zip(weight.parse().ok()).context("write VERSION=WEIGHT, as in 1=90 2=10")
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        let (client, weights) = (self.remote.connect()?, TrafficShares::from_iter(self.weights.iter().copied()));
        ensure!(weights.len() == self.weights.len(), "a version is named twice; give each one weight");
        if let [(version, weight)] = self.weights[..] {
            let advice = "name the others too, as in 1=90 2=10, or give no weight";
            ensure!(weight == 100, "alone, version {version} would take all the traffic whatever its weight; {advice}");
        }
        let model = match self.newest || !weights.is_empty() {
            true => client.set_traffic(&self.model, &weights).await?,
            false => client.get(&["v1", "models", &self.model]).await?,
        };
        self.remote.show(&model, || Ok(describe(&typed(&model)?)))
    }
}

#[derive(Args)]
#[command(after_help = "Examples:
  millrace rollback ranker      # end a canary, or go back one version
  millrace rollback ranker:3

No version is deleted. Later pushes get no traffic until `millrace traffic` gives them some.")]
pub struct Rollback {
    /// By default the oldest of the versions that share the traffic, or the one before the version that has it all
    #[arg(value_name = "NAME[:VERSION]", value_parser = Target::parse)]
    model: Target,

    #[command(flatten)]
    remote: Remote,
}

impl Rollback {
    pub async fn run(mut self) -> Result<()> {
        self.roll_back().await.inspect_err(|error| self.remote.show_refusal(error))
    }

    async fn roll_back(&mut self) -> Result<()> {
        let client = self.remote.connect()?;
        let version = match self.model.version {
            Some(_) => typed(&self.model.pin(&client).await?["version"])?,
            None => previous(&typed(&client.get(&["v1", "models", &self.model.name]).await?)?)?,
        };
        let model = client.set_traffic(&self.model.name, &[(version, 100)].into()).await?;
        self.remote.show(&model, || Ok(describe(&typed(&model)?)))
    }
}

impl Client {
    /// Gives the model.
    pub(super) async fn set_traffic(&self, model: &str, weights: &TrafficShares) -> Result<Value> {
        let url = self.route(&["v1", "models", model, "traffic"]);
        self.send(self.http.put(url).json(&json!({"weights": weights}))).await?.json()
    }
}

/// Of the versions that take any traffic.
fn shares(model: &Model) -> TrafficShares {
    match model.weights.is_empty() {
        true => model.versions.last().map(|&newest| (newest, 1)).into_iter().collect(),
        false => model.weights.clone().into_iter().filter(|&(_, weight)| weight > 0).collect(),
    }
}

fn previous(model: &Model) -> Result<u64> {
    let shares = shares(model);
    let oldest = *shares.keys().next().context(NOT_OURS)?;
    let before = model.versions.iter().copied().rfind(|&version| version < oldest);
    let none = || {
        format!(
            "{} has no version before {oldest}, which has all its traffic; push the earlier model again",
            model.name
        )
    };
    if shares.len() > 1 { Ok(oldest) } else { before.with_context(none) }
}

fn describe(model: &Model) -> String {
    let shares = shares(model);
    let total: f64 = shares.values().copied().map(f64::from).sum();
    let row = |version: &u64| {
        let share = f64::from(shares.get(version).copied().unwrap_or(0)) / total;
        [version.to_string(), format!("{:.1}%", 100.0 * share)]
    };
    let rule = match model.weights.is_empty() {
        true => "A new version takes all the traffic.".into(),
        false => format!("A new version gets none, until `millrace traffic {} --newest`.", model.name),
    };
    table([">VERSION", ">TRAFFIC"], model.versions.iter().rev().map(row)) + &line(rule)
}
