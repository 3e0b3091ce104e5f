//! What uploads and deletions do about calls.

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_store::{Duplicates, Pin};

use super::{Deployer, Upload};
use crate::catalog::Version;
use crate::error::{Code, Error, Result};
use crate::keys::Caller;
use crate::loading::{LocalBlobs, Recipe};

impl Deployer {
    /// Pins an upload's calls unless they are pinned, checks them, and gives the recipe that `model` would have.
    pub async fn recipe(&self, caller: &Caller, model: &str, upload: &mut Upload) -> Result<Recipe> {
        let pins = match upload.pins.take() {
            Some(pins) => pins,
            None => self.pin(caller, model, upload).await?,
        };
        let callees = self.catalog.callees(caller, model, upload.pins.insert(pins))?;
        Ok(upload.settings.recipe(&upload.content, callees))
    }

    async fn pin(&self, caller: &Caller, model: &str, upload: &Upload) -> Result<BTreeSet<Pin>> {
        let calls =
            self.loader.calls(upload.settings.recipe(&upload.content, Vec::new()), upload.bytes.clone()).await?;
        if !calls.is_empty() {
            // Another replica may have stored a callee a moment ago.
            self.feed.sync().await?;
        }
        self.catalog.pin(caller, model, &calls)
    }

    pub(crate) async fn repin(self: &Arc<Self>, caller: &Caller, version: &Version) -> Result<Option<Arc<Version>>> {
        if version.recipe().callees.is_empty() {
            return Ok(None);
        }
        let (content, settings) = (version.content.clone(), version.settings.clone());
        let mut upload = Upload { content, bytes: LocalBlobs::new(), settings, pins: None };
        upload.pins = Some(self.pin(caller, &version.model, &upload).await?);
        if upload.pins == Some(version.calls()) {
            return Ok(None);
        }
        Ok(Some(self.deploy(caller, version.model.clone(), upload, Duplicates::Newest).await?.0))
    }
}

/// Names only the callers that the key may use.
pub(super) fn refused_deletion(
    error: millrace_store::Error,
    caller: &Caller,
    model: &str,
    version: Option<u64>,
) -> Error {
    let millrace_store::Error::IsCalled(callers) = error else { return error.into() };
    let mut names: Vec<_> = callers.iter().filter(|pin| caller.may_use(&pin.model)).map(Pin::to_string).collect();
    names.extend((names.len() < callers.len()).then(|| "a model that this key may not use".into()));
    let version = version.map(|number| format!(" version {number}")).unwrap_or_default();
    Code::Conflict
        .error(format!("model {model:?}{version} is called by {}; first delete what calls it", names.join(", ")))
}
