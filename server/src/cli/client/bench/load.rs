//! Sends requests for a time, and sums up how they fared.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use serde::Serialize;
use tokio::time::{Instant, timeout};

use crate::cli::client::Reply;
use crate::cli::terminal::{milliseconds, table};

/// How long the first request may take, and the last ones beyond `--duration`. With the defaults, all ends in a minute.
pub const PATIENCE: Duration = Duration::from_secs(25);
pub const TOO_SLOW: &str = "a request took too long to measure; choose smaller inputs, or a longer --duration";

/// What one request shows, beside how long it took.
pub enum Sample {
    /// The server's own time for it, in seconds.
    Run(f64),
    Generated {
        tokens: u64,
        first_token: Duration,
    },
}

impl Sample {
    pub fn of(reply: &Reply) -> Result<Self> {
        let timings = reply.headers.get("server-timing").and_then(|timings| timings.to_str().ok()).unwrap_or_default();
        let milliseconds = timings.split(',').find_map(|it| it.trim().strip_prefix("run;dur=")?.parse::<f64>().ok());
        Ok(Self::Run(milliseconds.context("the replies have no Server-Timing header; check --url")? / 1e3))
    }
}

#[derive(Serialize)]
pub struct Measurement {
    concurrency: u16,
    requests: usize,
    requests_per_second: f64,
    p50_seconds: f64,
    p90_seconds: f64,
    p99_seconds: f64,
    /// The median that the server reports, without its queue and the network.
    #[serde(skip_serializing_if = "Option::is_none")]
    run_p50_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tokens_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    first_token_p50_seconds: Option<f64>,
}

/// Each of the senders makes its next request when its last is answered. Gives the time to the last answer.
pub async fn repeat(duration: Duration, senders: u16, send: impl AsyncFn() -> Result<()>) -> Result<Duration> {
    let started = Instant::now();
    let sender = async |_| loop {
        send().await?;
        if started.elapsed() >= duration {
            return anyhow::Ok(());
        }
    };
    let all = try_join_all((0..senders).map(&sender));
    timeout(duration.saturating_add(duration.max(PATIENCE)), all).await.context(TOO_SLOW)??;
    Ok(started.elapsed())
}

pub async fn measure(
    duration: Duration,
    concurrency: u16,
    send: impl AsyncFn() -> Result<Sample>,
) -> Result<Measurement> {
    let samples = RefCell::new(Vec::new());
    let send = async || {
        let (sent, sample) = (Instant::now(), send().await?);
        samples.borrow_mut().push((sent.elapsed().as_secs_f64(), sample));
        Ok(())
    };
    let elapsed = repeat(duration, concurrency, send).await?.as_secs_f64();
    let (mut latencies, mut runs, mut first_tokens, mut all_tokens) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for (latency, sample) in samples.into_inner() {
        latencies.push(latency);
        match sample {
            Sample::Run(seconds) => runs.push(seconds),
            Sample::Generated { tokens, first_token } => {
                first_tokens.push(first_token.as_secs_f64());
                all_tokens += tokens;
            }
        }
    }
    let median = |samples: &mut [f64]| (!samples.is_empty()).then(|| percentile(samples, 50));
    Ok(Measurement {
        concurrency,
        requests: latencies.len(),
        requests_per_second: latencies.len() as f64 / elapsed,
        p50_seconds: percentile(&mut latencies, 50),
        p90_seconds: percentile(&mut latencies, 90),
        p99_seconds: percentile(&mut latencies, 99),
        run_p50_seconds: median(&mut runs),
        tokens_per_second: (!first_tokens.is_empty()).then(|| all_tokens as f64 / elapsed),
        first_token_p50_seconds: median(&mut first_tokens),
    })
}

/// By nearest rank. There must be a sample.
pub fn percentile(samples: &mut [f64], percent: usize) -> f64 {
    *samples.select_nth_unstable_by((samples.len() * percent).div_ceil(100) - 1, f64::total_cmp).1
}

pub fn describe(measurements: &[Measurement]) -> String {
    let (rate, last) = match measurements.iter().any(|it| it.tokens_per_second.is_some()) {
        true => (">TOKENS/S", ">FIRST TOKEN p50 ms"),
        false => (">REQUESTS/S", ">RUN p50 ms"),
    };
    let row = |it: &Measurement| {
        let last = it.first_token_p50_seconds.or(it.run_p50_seconds).unwrap_or_default();
        let [p50, p90, p99, last] = [it.p50_seconds, it.p90_seconds, it.p99_seconds, last].map(milliseconds);
        let rate = format!("{:.1}", it.tokens_per_second.unwrap_or(it.requests_per_second));
        [it.concurrency.to_string(), it.requests.to_string(), rate, p50, p90, p99, last]
    };
    table([">CONCURRENCY", ">REQUESTS", rate, ">p50 ms", ">p90 ms", ">p99 ms", last], measurements.iter().map(row))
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
