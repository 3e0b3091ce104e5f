//! Owns the background tasks: following the store, loading ahead of requests, and collecting garbage.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use millrace_store::Collected;
use tokio::task::JoinSet;

use crate::engine::Engine;
use crate::{host, readiness, rollout};

const COLLECTION_INTERVAL: Duration = Duration::from_secs(10 * 60);
/// Lets a burst of changes settle, and keeps collection out of the way of a start.
const COLLECTION_DELAY: Duration = Duration::from_secs(2);

const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(30);

/// The work stops when the set is dropped. The server is ready once the `named` models can answer.
pub fn start(engine: &Arc<Engine>, named: Vec<String>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn(follow_the_store(engine.clone()));
    tasks.spawn(rollout::roll_out_changes(engine.rollout.clone()));
    tasks.spawn(readiness::load_named_models(engine.readiness.clone(), named));
    tasks.spawn(load_live_versions(engine.clone()));
    tasks.spawn(collect_garbage(engine.clone()));
    tasks.spawn(delete_unused_weights(engine.clone()));
    tasks
}

async fn follow_the_store(engine: Arc<Engine>) {
    engine.feed.follow().await;
}

/// Loads ahead of the first request, which is then quick and needs no store. Other versions load when asked for.
async fn load_live_versions(engine: Arc<Engine>) {
    let mut changes = engine.feed.watch();
    let mut delay = rollout::RETRY_DELAY;
    loop {
        let mut is_worth_retrying = false;
        for version in engine.catalog.live_versions() {
            let size: u64 = version.content.blobs().map(|blob| blob.size_bytes).sum();
            let fits = engine.metrics.resident_bytes.get() as u64 + size <= engine.limits.memory_bytes;
            if fits
                && version.check_not_unloaded().is_ok()
                && version.load_outcome().is_none()
                && let Err(error) = version.load(&engine.loader).await
            {
                tracing::warn!(error = error.message, "could not load a model ahead of its requests");
                is_worth_retrying |= version.load_outcome().is_none();
            }
        }
        if is_worth_retrying {
            let _ = tokio::time::timeout(delay, changes.changed()).await;
            delay = LONGEST_RETRY_DELAY.min(2 * delay);
        } else if changes.changed().await.is_ok() {
            delay = rollout::RETRY_DELAY;
        } else {
            return;
        }
    }
}

/// A version may be deleted by another replica, while this one is down, or while its weights are being packed.
async fn delete_unused_weights(engine: Arc<Engine>) {
    let mut changes = engine.feed.watch();
    loop {
        engine.deployer.delete_unused_weights().await;
        tokio::select! {
            _ = changes.changed() => {}
            () = engine.loader.weights_packed() => {}
        }
        tokio::time::sleep(COLLECTION_DELAY).await;
        changes.mark_unchanged();
    }
}

async fn collect_garbage(engine: Arc<Engine>) {
    let mut changes = engine.feed.watch();
    loop {
        tokio::time::sleep(COLLECTION_DELAY).await;
        changes.mark_unchanged();
        match engine.store.collect_garbage(SystemTime::now(), engine.build).await {
            Ok(Collected { blobs: 0, plans: 0 }) => {}
            Ok(Collected { blobs, plans }) => {
                tracing::info!(blobs, plans, "collected");
                tokio::task::spawn_blocking(host::trim_heap);
            }
            Err(error) => tracing::warn!(%error, "could not collect unused blobs"),
        }
        let _ = tokio::time::timeout(COLLECTION_INTERVAL, changes.changed()).await;
    }
}
