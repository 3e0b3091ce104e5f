//! What a server does in the background.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use millrace_store::Collected;
use tokio::task::JoinSet;

use crate::host;
use crate::service::Service;

const COLLECTION_INTERVAL: Duration = Duration::from_secs(10 * 60);
/// Lets a burst of changes settle, and keeps collection out of the way of a start.
const COLLECTION_DELAY: Duration = Duration::from_secs(2);

/// The work stops when the set is dropped. The server is ready once the `named` models can answer.
pub fn start(service: &Arc<Service>, named: Vec<String>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn(follow_the_store(service.clone()));
    tasks.spawn(super::rollout::roll_out_changes(service.clone()));
    tasks.spawn(super::readiness::load_named_models(service.clone(), named));
    tasks.spawn(load_live_versions(service.clone()));
    tasks.spawn(collect_garbage(service.clone()));
    tasks.spawn(delete_unused_weights(service.clone()));
    tasks
}

async fn follow_the_store(service: Arc<Service>) {
    service.catalog.follow().await;
}

/// Loads ahead of the first request, which is then quick and needs no store. Other versions load when asked for.
async fn load_live_versions(service: Arc<Service>) {
    let mut changes = service.catalog.watch();
    loop {
        for version in service.catalog.live_versions() {
            let size: u64 = version.content.blobs().map(|blob| blob.size_bytes).sum();
            let fits = service.metrics.resident_bytes.get() as u64 + size <= service.limits.memory_bytes;
            if fits
                && version.check_not_unloaded().is_ok()
                && version.load_outcome().is_none()
                && let Err(error) = version.load(&service.loader).await
            {
                tracing::warn!(error = error.message, "could not load a model ahead of its requests");
            }
        }
        if changes.changed().await.is_err() {
            return;
        }
    }
}

/// A version may be deleted by another replica, while this one is down, or while its weights are being packed.
async fn delete_unused_weights(service: Arc<Service>) {
    let mut changes = service.catalog.watch();
    loop {
        service.delete_unused_weights().await;
        tokio::select! {
            _ = changes.changed() => {}
            () = service.loader.weights_packed() => {}
        }
        tokio::time::sleep(COLLECTION_DELAY).await;
        changes.mark_unchanged();
    }
}

async fn collect_garbage(service: Arc<Service>) {
    let mut changes = service.catalog.watch();
    loop {
        tokio::time::sleep(COLLECTION_DELAY).await;
        changes.mark_unchanged();
        match service.store.collect_garbage(SystemTime::now(), millrace_compiler::BUILD).await {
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
