//! Whether the server should be sent requests.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::rollout::RETRY_DELAY;
use crate::error::{Code, Result};
use crate::service::Service;

impl Service {
    /// Anybody may ask, so the error names no model.
    pub fn check_server_ready(&self) -> Result<()> {
        if self.is_starting.load(Relaxed) {
            return Err(Code::Unavailable.error("a model that was named at the start cannot answer yet; see the log"));
        }
        self.devices.check_ready()
    }

    /// A model that was deleted is not waited for.
    async fn load_route(&self, model: &str) -> Result<()> {
        let Ok(model) = self.catalog.model(model) else { return Ok(()) };
        for version in self.catalog.next_route(model.name()).as_ref().unwrap_or(model.route()).versions() {
            version.check_not_unloaded()?;
            self.make_resident(version).await?;
        }
        self.roll_out(model.name()).await;
        Ok(())
    }
}

/// From this call the server is not ready, until the future has loaded each model. It then stays ready, since one
/// model's fault would otherwise take every replica away from all the others.
pub(super) fn load_named_models(service: Arc<Service>, models: Vec<String>) -> impl Future<Output = ()> {
    service.is_starting.store(!models.is_empty(), Relaxed);
    async move {
        for model in models {
            let mut logged = None;
            while let Err(error) = service.load_route(&model).await {
                if logged.as_ref() != Some(&error) {
                    tracing::warn!(model, error = error.message, "not ready until this model can answer");
                }
                logged = Some(error);
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
        service.is_starting.store(false, Relaxed);
    }
}
