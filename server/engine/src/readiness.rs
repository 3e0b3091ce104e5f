//! Owns readiness: whether the server, or one version, should be sent requests.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::catalog::{Catalog, Version};
use crate::cluster::Cluster;
use crate::devices::Devices;
use crate::error::{Code, Result};
use crate::rollout::{RETRY_DELAY, Rollout};

pub struct Readiness {
    devices: Devices,
    catalog: Arc<Catalog>,
    cluster: Arc<Cluster>,
    rollout: Arc<Rollout>,
    /// Until the models that were named at the start can answer.
    is_starting: AtomicBool,
}

impl Readiness {
    pub(crate) fn new(
        devices: Devices,
        catalog: Arc<Catalog>,
        cluster: Arc<Cluster>,
        rollout: Arc<Rollout>,
    ) -> Arc<Self> {
        Arc::new(Self { devices, catalog, cluster, rollout, is_starting: AtomicBool::new(false) })
    }

    /// Anybody may ask, so the error names no model.
    pub fn check_server(&self) -> Result<()> {
        if self.is_starting.load(Relaxed) {
            return Err(Code::Unavailable.error("a model that was named at the start cannot answer yet; see the log"));
        }
        self.check_alive()
    }

    /// Fails once only a restart can help.
    pub fn check_alive(&self) -> Result<()> {
        self.devices.check_alive()
    }

    /// A version that has yet to be loaded is ready. One that this server has failed to compile is not.
    pub fn check_version(&self, version: &Version) -> Result<()> {
        version.check_not_unloaded()?;
        version.refusal().map_or_else(|| self.cluster.check_ranks(version), Err)
    }

    /// A model that was deleted is not waited for.
    async fn load_route(&self, model: &str) -> Result<()> {
        let Ok(model) = self.catalog.model(model) else { return Ok(()) };
        for version in self.catalog.next_route(model.name()).as_ref().unwrap_or(model.route()).versions() {
            version.check_not_unloaded()?;
            self.cluster.make_resident(version).await?;
        }
        self.rollout.roll_out(model.name()).await
    }
}

/// From this call the server is not ready, until the future has loaded each model. It then stays ready, since one
/// model's fault would otherwise take every replica away from all the others.
pub(crate) fn load_named_models(readiness: Arc<Readiness>, models: Vec<String>) -> impl Future<Output = ()> {
    readiness.is_starting.store(!models.is_empty(), Relaxed);
    async move {
        for model in models {
            let mut logged = None;
            while let Err(error) = readiness.load_route(&model).await {
                if logged.as_ref() != Some(&error) {
                    tracing::warn!(model, error = error.message, "not ready until this model can answer");
                }
                logged = Some(error);
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
        readiness.is_starting.store(false, Relaxed);
    }
}
