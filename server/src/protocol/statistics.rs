//! Triton's statistics. Counting takes no lock, so a report may catch a request half counted.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, UNIX_EPOCH};

use super::messages::{BatchStatistics, MemoryUsage, RequestStatistics, Statistics, Tally, VersionStatistics};
use crate::error::Result;
use crate::keys::Caller;
use crate::models::{Version, Which};
use crate::service::Service;

/// Runs of more requests are counted with those of this many.
const LARGEST_BATCH: usize = 256;

#[derive(Default)]
struct Total {
    count: AtomicU64,
    ns: AtomicU64,
}

impl Total {
    fn add(&self, took: Duration) {
        self.count.fetch_add(1, Relaxed);
        self.lengthen(took);
    }

    fn lengthen(&self, took: Duration) {
        self.ns.fetch_add(took.as_nanos() as u64, Relaxed);
    }

    fn read(&self) -> Tally {
        Tally { count: self.count.load(Relaxed), ns: self.ns.load(Relaxed) }
    }
}

/// One version's.
#[derive(Default)]
pub struct Counters {
    last_answer_millis: AtomicU64,
    rows: AtomicU64,
    success: Total,
    fail: Total,
    queue: Total,
    compute: Total,
    /// By the requests in a run, from 1.
    runs: Box<[Total]>,
}

impl Counters {
    pub fn new(max_batch: usize) -> Self {
        Self { runs: (0..max_batch.clamp(1, LARGEST_BATCH)).map(|_| Total::default()).collect(), ..Self::default() }
    }

    pub fn answered(&self, has_succeeded: bool, took: Duration) {
        if has_succeeded { &self.success } else { &self.fail }.add(took);
        self.last_answer_millis.store(UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64), Relaxed);
    }

    pub fn computed(&self, rows: usize, queued: Duration, ran: Duration) {
        self.rows.fetch_add(rows as u64, Relaxed);
        self.queue.add(queued);
        self.compute.add(ran);
    }

    /// Counted as it begins, since its requests are answered before it ends.
    pub fn run_began(&self, requests: usize) {
        self.runs_of(requests).count.fetch_add(1, Relaxed);
    }

    pub fn run_ended(&self, requests: usize, took: Duration) {
        self.runs_of(requests).lengthen(took);
    }

    fn runs_of(&self, requests: usize) -> &Total {
        &self.runs[requests.clamp(1, self.runs.len()) - 1]
    }
}

impl Service {
    /// With no model, all that the caller may use. With no version, all of a model's.
    pub async fn statistics(&self, caller: &Caller, of: Option<(&str, Option<Which>)>) -> Result<Statistics> {
        let versions = match of {
            None => self.catalog.all_versions(|model| caller.may_use(model)),
            Some((model, which)) => {
                let version = self.catalog.describing(model, which).await?;
                if which.is_some() { vec![version] } else { self.catalog.versions(model)? }
            }
        };
        Ok(Statistics { model_stats: versions.iter().map(report).collect() })
    }
}

fn report(version: &Arc<Version>) -> VersionStatistics {
    let counters = &version.line.counters;
    let instant = |of: Tally| Some(Tally { ns: 0, ..of });
    let runs = (1..).zip(counters.runs.iter().map(Total::read)).filter(|(_, runs)| runs.count > 0);
    let (runs, compute): (Vec<(u64, Tally)>, _) = (runs.collect(), counters.compute.read());
    let batch = |&(batch_size, runs): &(u64, Tally)| BatchStatistics {
        batch_size,
        compute_input: instant(runs),
        compute_infer: Some(runs),
        compute_output: instant(runs),
    };
    let resident = version.load_outcome().and_then(Result::ok).filter(|loaded| loaded.is_resident());
    let weights =
        resident.map(|loaded| MemoryUsage { r#type: "CPU".into(), id: 0, byte_size: loaded.weights_bytes as u64 });
    VersionStatistics {
        name: version.model.clone(),
        version: version.number.to_string(),
        last_inference: counters.last_answer_millis.load(Relaxed),
        inference_count: counters.rows.load(Relaxed),
        execution_count: runs.iter().map(|(_, runs)| runs.count).sum(),
        inference_stats: Some(RequestStatistics {
            success: Some(counters.success.read()),
            fail: Some(counters.fail.read()),
            queue: Some(counters.queue.read()),
            compute_input: instant(compute),
            compute_infer: Some(compute),
            compute_output: instant(compute),
            cache_hit: Some(Tally::default()),
            cache_miss: Some(Tally::default()),
        }),
        batch_stats: runs.iter().map(batch).collect(),
        memory_usage: weights.into_iter().collect(),
    }
}
