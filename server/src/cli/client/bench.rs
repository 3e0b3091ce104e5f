//! `millrace bench`.

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{Args, value_parser};
use futures_util::future::try_join_all;
use reqwest::Url;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::made_up::{self, Shapes, parse_shape};
use super::request::RequestBody;
use super::{Client, Refusal, Remote, Reply, Target, parse_dim, profile, typed};
use crate::api::VersionInfo;
use crate::cli::positive_duration;
use crate::cli::terminal::{line, list, milliseconds, table};

/// How long the first request may take, and the last ones beyond `--duration`. With the defaults, all ends in a minute.
const PATIENCE: Duration = Duration::from_secs(25);
const TOO_SLOW: &str = "a request took too long to measure; choose smaller shapes, or a longer --duration";

#[derive(Args)]
#[command(after_help = "Examples:
  millrace bench embed
  millrace bench embed --dims batch:8,sequence:128 --concurrency 1,4,16
  millrace bench resnet --shape pixels:1,3,224,224 --profile
  millrace bench speech --input inputs.npz --duration 20s --json")]
pub struct Arguments {
    /// The model, and by default its newest version
    #[arg(value_name = "NAME[:VERSION]", value_parser = Target::parse)]
    model: Target,

    /// Sizes of named dimensions [default: the version's typical_dims; else 1 for a leading one, and 128]
    #[arg(long, env = "MILLRACE_DIMS", value_name = "NAME:SIZE", value_delimiter = ',', value_parser = parse_dim)]
    dims: Vec<(String, usize)>,

    /// One input's whole shape, as in pixels:1,3,224,224; repeat it for more
    #[arg(long, env = "MILLRACE_SHAPE", value_name = "INPUT:SIZES", value_parser = parse_shape)]
    shape: Vec<(String, Vec<usize>)>,

    /// A JSON request, an .npz or an .npy to send, in place of made-up inputs
    #[arg(long, env = "MILLRACE_INPUT", value_name = "FILE", conflicts_with_all = ["dims", "shape"])]
    input: Option<PathBuf>,

    /// Requests in flight. Each number in a list is measured in turn
    #[arg(long, env = "MILLRACE_CONCURRENCY", value_name = "COUNT", value_delimiter = ',', default_value = "1")]
    #[arg(value_parser = value_parser!(u16).range(1..=4096))]
    concurrency: Vec<u16>,

    /// How long each measurement sends requests
    #[arg(long, env = "MILLRACE_DURATION", value_name = "TIME", default_value = "5s", value_parser = positive_duration)]
    duration: Duration,

    /// Also show each step's time, GFLOP/s and bytes a second, and their sums by operator
    #[arg(long, env = "MILLRACE_PROFILE", value_parser = BoolishValueParser::new())]
    profile: bool,

    #[command(flatten)]
    remote: Remote,
}

#[derive(Serialize)]
struct Measurement {
    concurrency: u16,
    requests: usize,
    requests_per_second: f64,
    p50_seconds: f64,
    p90_seconds: f64,
    p99_seconds: f64,
    /// The median that the server reports, without its queue and the network.
    run_p50_seconds: f64,
}

impl Arguments {
    pub async fn run(mut self) -> Result<()> {
        let client = self.remote.connect()?;
        let version = self.model.pin(&client).await?;
        let url = client.route(&self.model.served(&["infer"]));
        let described = typed(&version)?;
        let warm_up = timeout(self.duration.max(PATIENCE), self.warm_up(&client, &url, &described));
        let (body, shapes) = warm_up.await.context(TOO_SLOW)??;

        let load = Load { client: &client, body, duration: self.duration };
        let mut measurements = Vec::new();
        for &concurrency in &self.concurrency {
            measurements.push(load.measure(&url, concurrency).await?);
        }
        let mut profile = None;
        if self.profile {
            let (url, mut median) = (client.route(&self.model.stored(&["profile"])), profile::Median::default());
            load.repeat(&url, 1, |reply, _| reply.json().map(|profile| median.add(profile))).await?;
            profile = median.finish();
        }

        let inputs: Vec<_> = shapes.iter().map(|(name, shape)| json!({"name": name, "shape": shape})).collect();
        let json = json!({
            "name": self.model.name, "version": version["version"], "inputs": inputs,
            "measurements": measurements, "profile": profile,
        });
        self.remote.show(&json, || {
            let made_up = list(shapes.iter().map(|(name, shape)| format!("{name} {shape:?}")), 6);
            let inputs = self.input.as_ref().map_or(made_up, |path| path.display().to_string());
            let headings = [">CONCURRENCY", ">REQUESTS", ">REQUESTS/S", ">p50 ms", ">p90 ms", ">p99 ms", ">RUN p50 ms"];
            let figures = table(headings, measurements.iter().map(Measurement::row));
            let profile = profile.as_ref().map(profile::describe).unwrap_or_default();
            Ok(line(format!("{}, on {inputs}", self.model)) + "\n" + &figures + &profile)
        })
    }

    /// Finds a request that the model takes. That loads it, which is then no part of any measurement.
    async fn warm_up(&self, client: &Client, url: &Url, version: &VersionInfo) -> Result<(RequestBody, Shapes)> {
        if let Some(path) = &self.input {
            let body = RequestBody::read(path, &version.inputs, true)?;
            return body.post(client, url).await.map(|_| (body, Shapes::new()));
        }
        let shapes = made_up::choose_shapes(version, &self.dims, &self.shape)?;
        let attempt = async |whole| {
            let body = RequestBody::of(&made_up::tensors(version, &shapes, whole)?, true)?;
            body.post(client, url).await.map(|_| body)
        };
        let advice =
            "the made-up inputs do not suit the model; choose --dims or --shape, or give real ones with --input";
        let body = match attempt(1).await {
            // Only 0 is an index into everything.
            Err(error) if Refusal::is(&error, "execution_failed") => {
                attempt(0).await.map_err(|_| error.context(advice))
            }
            outcome => outcome,
        };
        Ok((body?, shapes))
    }
}

struct Load<'a> {
    client: &'a Client,
    body: RequestBody,
    duration: Duration,
}

impl Load<'_> {
    /// Each of the senders makes its next request when its last is answered. Gives the time to the last answer.
    async fn repeat(
        &self,
        url: &Url,
        senders: u16,
        take: impl FnMut(Reply, Duration) -> Result<()>,
    ) -> Result<Duration> {
        let (started, take) = (Instant::now(), RefCell::new(take));
        let sender = async |_| loop {
            let sent = Instant::now();
            let reply = self.body.post(self.client, url).await?;
            take.borrow_mut()(reply, sent.elapsed())?;
            if started.elapsed() >= self.duration {
                return anyhow::Ok(());
            }
        };
        let all = try_join_all((0..senders).map(&sender));
        timeout(self.duration.saturating_add(self.duration.max(PATIENCE)), all).await.context(TOO_SLOW)??;
        Ok(started.elapsed())
    }

    async fn measure(&self, url: &Url, concurrency: u16) -> Result<Measurement> {
        let (mut latencies, mut runs) = (Vec::new(), Vec::new());
        let take = |reply: Reply, latency: Duration| {
            latencies.push(latency.as_secs_f64());
            runs.extend(run_seconds(&reply));
            Ok(())
        };
        let elapsed = self.repeat(url, concurrency, take).await?;
        ensure!(!runs.is_empty(), "the replies have no Server-Timing header; check --url");
        Ok(Measurement {
            concurrency,
            requests: latencies.len(),
            requests_per_second: latencies.len() as f64 / elapsed.as_secs_f64(),
            p50_seconds: percentile(&mut latencies, 50),
            p90_seconds: percentile(&mut latencies, 90),
            p99_seconds: percentile(&mut latencies, 99),
            run_p50_seconds: percentile(&mut runs, 50),
        })
    }
}

fn run_seconds(reply: &Reply) -> Option<f64> {
    let timings = reply.headers.get("server-timing")?.to_str().ok()?;
    let milliseconds: f64 = timings.split(',').find_map(|it| it.trim().strip_prefix("run;dur="))?.parse().ok()?;
    Some(milliseconds / 1e3)
}

/// By nearest rank. There must be a sample.
pub(super) fn percentile(samples: &mut [f64], percent: usize) -> f64 {
    *samples.select_nth_unstable_by((samples.len() * percent).div_ceil(100) - 1, f64::total_cmp).1
}

impl Measurement {
    fn row(&self) -> [String; 7] {
        let [p50, p90, p99, run] =
            [self.p50_seconds, self.p90_seconds, self.p99_seconds, self.run_p50_seconds].map(milliseconds);
        let rate = format!("{:.1}", self.requests_per_second);
        [self.concurrency.to_string(), self.requests.to_string(), rate, p50, p90, p99, run]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let mut samples: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        assert_eq!([50, 90, 99].map(|percent| percentile(&mut samples, percent)), [100.0, 180.0, 198.0]);
        assert_eq!([50, 99].map(|percent| percentile(&mut [7.0], percent)), [7.0, 7.0]);
    }
}
