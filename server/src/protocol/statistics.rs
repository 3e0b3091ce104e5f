//! Triton's statistics, from the scheduler's.

use std::collections::BTreeMap;

use millrace_engine::Engine;
use millrace_engine::catalog::{Version, Which};
use millrace_engine::error::Result;
use millrace_engine::keys::Caller;
use millrace_engine::scheduler::Timing;

use super::ensemble::is_ensemble;
use super::messages::{BatchStatistics, MemoryUsage, RequestStatistics, Statistics, Tally, VersionStatistics};

/// With no model, all that the caller may use. With no version, all of a model's.
pub async fn statistics(engine: &Engine, caller: &Caller, of: Option<(&str, Option<Which>)>) -> Result<Statistics> {
    let versions = match of {
        None => engine.catalog.all_versions(|model| caller.may_use(model)),
        Some((model, which)) => {
            let version = engine.catalog.describing(model, which).await?;
            if which.is_some() { vec![version] } else { engine.catalog.versions(model)? }
        }
    };
    let all = engine.catalog.all_versions(|model| caller.may_use(model));
    let mut ensembles: BTreeMap<_, Vec<&Version>> = BTreeMap::new();
    for ensemble in all.iter().filter(|version| is_ensemble(version)) {
        for pin in ensemble.reached() {
            ensembles.entry((&pin.model, pin.version)).or_default().push(ensemble);
        }
    }
    let around = |version: &Version| ensembles.get(&(&version.model, version.number)).cloned().unwrap_or_default();
    Ok(Statistics { model_stats: versions.iter().map(|version| report(version, &around(version))).collect() })
}

/// As in Triton, a member also counts the requests of its `ensembles`. perf_analyzer fails if its queue seems idle.
fn report(version: &Version, ensembles: &[&Version]) -> VersionStatistics {
    let mut counters = version.queue.counters.read();
    for outer in ensembles.iter().map(|ensemble| ensemble.queue.counters.read()) {
        counters.rows += outer.rows;
        for (own, more) in [(&mut counters.success, outer.success), (&mut counters.queue, outer.queue)] {
            *own = Timing { count: own.count + more.count, nanos: own.nanos + more.nanos };
        }
    }
    let tally = |Timing { count, nanos }| Tally { count, ns: nanos };
    let instant = |of: Tally| Some(Tally { ns: 0, ..of });
    let runs = (1..).zip(counters.runs.into_iter().map(tally)).filter(|(_, runs)| runs.count > 0);
    let (runs, compute): (Vec<(u64, Tally)>, _) = (runs.collect(), tally(counters.compute));
    let batch = |&(batch_size, runs): &(u64, Tally)| BatchStatistics {
        batch_size,
        compute_input: instant(runs),
        compute_infer: Some(runs),
        compute_output: instant(runs),
    };
    let resident = version.steps().or(version.loaded()).filter(|loaded| loaded.is_resident());
    let weights =
        resident.map(|loaded| MemoryUsage { r#type: "CPU".into(), id: 0, byte_size: loaded.weights_bytes as u64 });
    VersionStatistics {
        name: version.model.clone(),
        version: version.number.to_string(),
        last_inference: counters.last_answer_millis,
        inference_count: counters.rows,
        execution_count: runs.iter().map(|(_, runs)| runs.count).sum(),
        inference_stats: Some(RequestStatistics {
            success: Some(tally(counters.success)),
            fail: Some(tally(counters.fail)),
            queue: Some(tally(counters.queue)),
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
