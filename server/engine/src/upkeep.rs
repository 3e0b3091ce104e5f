//! Owns the background tasks: following the store, loading ahead of requests, and collecting garbage.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use millrace_store::Collected;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::catalog::Version;
use crate::engine::Engine;
use crate::error::Result;
use crate::{host, readiness, rollout};

const COLLECTION_INTERVAL: Duration = Duration::from_secs(10 * 60);
/// Lets a burst of changes settle, and keeps collection out of the way of a start.
const COLLECTION_DELAY: Duration = Duration::from_secs(2);
const COLLECTION_RETRY_DELAY: Duration = Duration::from_secs(10);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(30);

/// The work stops when the set is dropped. The server is ready once the `named` models can answer.
pub fn start(engine: &Arc<Engine>, named: Vec<String>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn(follow_the_store(engine.clone()));
    tasks.spawn(rollout::roll_out_changes(engine.rollout.clone()));
    tasks.spawn(readiness::load_named_models(engine.readiness.clone(), named));
    tasks.spawn(load_live_versions(engine.clone()));
    tasks.spawn(collect_garbage(engine.clone()));
    tasks
}

async fn follow_the_store(engine: Arc<Engine>) {
    engine.feed.follow().await;
}

/// Loads ahead of the first request, which is then quick and needs no store. Other versions load when asked for.
async fn load_live_versions(engine: Arc<Engine>) {
    let (mut changes, mut garbage) = (engine.catalog.follow(), engine.catalog.watch_garbage());
    let (mut failed, mut crowded_out) = (HashSet::new(), HashSet::new());
    let (mut delay, mut retry_at) = (rollout::RETRY_DELAY, Instant::now());
    loop {
        if failed.is_empty() {
            delay = rollout::RETRY_DELAY;
        }
        let models = tokio::select! {
            models = changes.next() => models,
            Ok(()) = garbage.changed() => std::mem::take(&mut crowded_out),
            () = tokio::time::sleep_until(retry_at), if !failed.is_empty() => {
                delay = LONGEST_RETRY_DELAY.min(2 * delay);
                std::mem::take(&mut failed)
            }
        };
        for version in models.iter().flat_map(|model| engine.catalog.live_versions(model)) {
            let size: u64 = version.content.blobs().map(|blob| blob.size_bytes).sum();
            let fits = engine.metrics.resident_bytes.get() as u64 + size <= engine.limits.memory_bytes;
            if version.is_whole() || version.check_not_unloaded().is_err() {
                continue;
            }
            let was_refused = version.refusal().is_some();
            if !fits {
                crowded_out.insert(version.model.clone());
            } else if let Err(error) = load_whole(&engine, &version).await {
                if !was_refused {
                    tracing::warn!(error = error.message, "could not load a model ahead of its requests");
                }
                if failed.is_empty() {
                    retry_at = Instant::now() + delay;
                }
                failed.insert(version.model.clone());
            }
        }
    }
}

async fn load_whole(engine: &Engine, version: &Arc<Version>) -> Result<()> {
    version.load(&engine.loader).await?;
    // Labels that can never be read leave the version whole.
    version.labels().await.map(drop).or_else(|error| if version.is_whole() { Ok(()) } else { Err(error) })
}

/// This reads the whole store and cache folder, so it follows deletions and failed uploads, and no other change.
async fn collect_garbage(engine: Arc<Engine>) {
    let mut garbage = engine.catalog.watch_garbage();
    // Versions may have been deleted while this server was down.
    engine.deployer.delete_unused_weights().await;
    loop {
        tokio::time::sleep(COLLECTION_DELAY).await;
        garbage.mark_unchanged();
        engine.deployer.delete_unused_weights().await;
        let collected = engine.store.collect_garbage(SystemTime::now(), engine.build).await;
        match &collected {
            Ok(Collected { blobs: 0, plans: 0 }) => {}
            Ok(Collected { blobs, plans }) => {
                tracing::info!(blobs, plans, "collected");
                tokio::task::spawn_blocking(host::trim_heap);
            }
            Err(error) => tracing::warn!(%error, "could not collect unused blobs"),
        }
        let interval = if collected.is_ok() { COLLECTION_INTERVAL } else { COLLECTION_RETRY_DELAY };
        let _ = tokio::time::timeout(interval, garbage.changed()).await;
    }
}
