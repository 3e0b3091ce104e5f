//! Owns rollouts: a model's traffic moves only once this server has loaded the versions that will take it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use crate::catalog::Catalog;
use crate::cluster::Cluster;
use crate::feed::Feed;

pub const RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct Rollout {
    pub feed: Arc<Feed>,
    pub catalog: Arc<Catalog>,
    pub cluster: Arc<Cluster>,
}

impl Rollout {
    /// Loads the model's next route, if it has one, and switches to it. False if that is worth trying again.
    pub async fn roll_out(&self, model: &str) -> bool {
        let Some(route) = self.catalog.next_route(model) else { return true };
        for version in route.versions() {
            if let Err(error) = self.cluster.make_resident(version).await {
                tracing::warn!(model, version = version.number, error = error.message, "traffic cannot move yet");
                let is_hopeless = matches!(version.load_outcome(), Some(Err(_)));
                if is_hopeless {
                    self.catalog.settle(model, &route, false);
                }
                return is_hopeless;
            }
        }
        self.catalog.settle(model, &route, true);
        true
    }
}

/// Rolls out what other replicas change. Each model has a task, so that a large one holds up no other.
pub async fn roll_out_changes(rollout: Arc<Rollout>) {
    let mut changes = rollout.feed.watch();
    let (mut tasks, mut under_way) = (JoinSet::new(), HashSet::new());
    loop {
        for model in rollout.catalog.models_to_roll_out() {
            if under_way.insert(model.clone()) {
                let rollout = rollout.clone();
                tasks.spawn(async move {
                    if !rollout.roll_out(&model).await {
                        tokio::time::sleep(RETRY_DELAY).await;
                    }
                    model
                });
            }
        }
        tokio::select! {
            Some(Ok(model)) = tasks.join_next() => drop(under_way.take(&model)),
            _ = changes.changed() => {}
        }
    }
}
