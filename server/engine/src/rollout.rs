//! Owns rollouts: a model's traffic moves only once this server has loaded the versions that will take it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use crate::catalog::{Catalog, Route, Version};
use crate::cluster::Cluster;
use crate::error::Result;

pub const RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct Rollout {
    pub catalog: Arc<Catalog>,
    pub cluster: Arc<Cluster>,
}

impl Rollout {
    /// Loads the model's next route, if it has one, and switches to it.
    pub async fn roll_out(&self, model: &str) -> Result<()> {
        let Some(route) = self.catalog.next_route(model) else { return Ok(()) };
        for version in route.versions() {
            if let Err(error) = self.load(version).await {
                self.fall_back(model, &route).await;
                return Err(error);
            }
        }
        self.catalog.go_live(model, &route);
        Ok(())
    }

    async fn load(&self, version: &Arc<Version>) -> Result<()> {
        let outcome = self.cluster.make_resident(version).await;
        version.set_stalled(outcome.is_err());
        outcome
    }

    async fn fall_back(&self, model: &str, route: &Arc<Route>) {
        // One that is already loaded answers while a newer one loads.
        self.catalog.fall_back(model, route);
        for version in self.catalog.stand_ins(model, route) {
            let is_loaded = self.load(&version).await.is_ok();
            self.catalog.fall_back(model, route);
            if is_loaded {
                return;
            }
        }
    }

    async fn roll_out_until_done(&self, model: &str) {
        let mut logged = None;
        while let Err(error) = self.roll_out(model).await {
            if logged.as_ref() != Some(&error) {
                tracing::warn!(model, error = error.message, "traffic cannot move yet");
            }
            logged = Some(error);
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
}

/// Rolls out what other replicas change, and what failed. Each model has a task, so that a large one holds up no other.
pub async fn roll_out_changes(rollout: Arc<Rollout>) {
    let mut changes = rollout.catalog.follow();
    let (mut tasks, mut under_way) = (JoinSet::new(), HashSet::new());
    loop {
        let models = tokio::select! {
            Some(Ok(model)) = tasks.join_next() => under_way.take(&model).into_iter().collect(),
            models = changes.next() => models,
        };
        for model in models {
            if rollout.catalog.next_route(&model).is_some() && under_way.insert(model.clone()) {
                let rollout = rollout.clone();
                tasks.spawn(async move {
                    rollout.roll_out_until_done(&model).await;
                    model
                });
            }
        }
    }
}
