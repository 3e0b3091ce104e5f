//! The traffic weights by which a Triton repository sends requests to a version that is not the newest.

use millrace_store::TrafficShares;

use super::Deployer;
use crate::error::Result;

/// It tells these weights from a user's, which nothing replaces unasked.
const WEIGHT: u32 = u32::MAX;

/// They last until the model has a new version.
pub fn pin(version: u64) -> TrafficShares {
    TrafficShares::from([(version, WEIGHT)])
}

pub fn pinned(weights: &TrafficShares) -> Option<u64> {
    weights.keys().next().copied().filter(|&version| *weights == pin(version))
}

impl Deployer {
    /// Lets an upload take the traffic.
    pub(super) async fn unpin(&self, model: &str) -> Result<()> {
        self.feed.read_back().await;
        if self.catalog.model(model).is_ok_and(|model| pinned(&model.weights).is_some()) {
            self.store.set_traffic(model, &TrafficShares::new()).await?;
        }
        Ok(())
    }

    /// Keeps the deletion of an upload from giving the traffic to a version that is left out.
    pub(super) async fn pass_over_left_out(&self, name: &str) -> Result<()> {
        let Ok(model) = self.catalog.model(name) else { return Ok(()) };
        let is_exposed = model.weights.is_empty() && model.versions.last().is_some_and(|newest| newest.is_left_out());
        if is_exposed && let Some(version) = model.versions.iter().rfind(|version| !version.is_left_out()) {
            self.store.set_traffic(name, &pin(version.number)).await?;
            self.take_up_change(name).await;
        }
        Ok(())
    }
}
