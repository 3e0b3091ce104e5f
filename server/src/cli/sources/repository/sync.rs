//! Makes a store agree with a model's folder. Nothing is deleted: a version that is left out only loses its traffic.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use millrace_engine::catalog::{Settings, Signature};
use millrace_engine::deploy::{Upload, pin, pinned};
use millrace_engine::error::Code;
use millrace_store::TrafficShares;

use super::ModelFolder;
use crate::cli::sources::Warn;
use crate::protocol::config::Policy;

#[derive(Default)]
pub struct StoredModel {
    /// Rising.
    pub versions: Vec<u64>,
    pub weights: TrafficShares,
}

impl StoredModel {
    /// The newest of the versions that take most traffic.
    pub fn heaviest(&self) -> Option<u64> {
        self.versions.iter().copied().max_by_key(|number| self.weights.get(number).copied().unwrap_or(0))
    }
}

/// A version, with its bytes named by their digests.
pub struct Stored {
    pub program: String,
    pub files: BTreeMap<String, String>,
    pub settings: Settings,
    pub signature: Signature,
}

/// One model, in this server's store or behind another's API.
pub trait Destination {
    async fn model(&self) -> Result<StoredModel>;

    async fn version(&self, number: u64) -> Result<Stored>;

    async fn add(&self, number: u64, upload: Upload) -> Result<()>;

    /// Under the next free number, unless the newest version is the same. Gives the number.
    async fn add_newest(&self, upload: Upload) -> Result<u64>;

    async fn set_traffic(&self, weights: TrafficShares) -> Result<()>;

    /// The code with which a server refused something.
    fn code(error: &anyhow::Error) -> Option<Code>;

    /// Whether a stored version came from a folder, though there is none of its number now.
    async fn had_folder(&self, number: u64) -> Result<bool>;

    /// Whether the model may go without its highest folder, whose number it has passed.
    fn may_lack(&self, number: u64, has_left_out: bool) -> bool;

    /// Settings to use over the configuration's.
    fn adjust(&self, settings: Settings) -> Result<Settings> {
        Ok(settings)
    }

    /// Told of each version that was stored already.
    async fn has_already(&self, _number: u64) -> Result<()> {
        Ok(())
    }
}

impl ModelFolder {
    /// Stores the chosen versions, and gives the stored ones that the folder leaves out.
    pub async fn store<To: Destination>(&self, to: &To, warn: Warn<'_>) -> Result<BTreeSet<u64>> {
        let (stored, mut left_out) = (to.model().await?.versions, BTreeSet::new());
        for &number in stored.iter().filter(|number| !self.chosen.contains(number)) {
            if self.numbers.contains(&number) || to.had_folder(number).await? {
                left_out.insert(number);
            }
        }
        for &number in &self.chosen {
            let version = format!("model {:?} version {number}", self.name);
            let is_highest = self.chosen.last() == Some(&number);
            // With no policy, Triton loads only the highest.
            let is_needed = is_highest || self.config.policy.is_some();
            let skip = |error: anyhow::Error| warn(format!("{version} is skipped: {error:#}"));
            let mut upload = match self.upload(number).await {
                Err(error) if !is_needed => {
                    skip(error);
                    continue;
                }
                outcome => outcome.context(version.clone())?,
            };
            upload.settings = to.adjust(upload.settings)?;
            if stored.contains(&number) {
                let warn = |warning| warn(format!("{version} {warning}"));
                self.compare(number, &upload, &to.version(number).await?, is_needed, &warn).context(version.clone())?;
                to.has_already(number).await?;
                continue;
            }
            let Err(error) = to.add(number, upload).await else { continue };
            match To::code(&error) {
                // Most likely it was deleted, which must not be undone.
                Some(Code::Conflict) if !is_highest || to.may_lack(number, !left_out.is_empty()) => {
                    warn(format!("model {:?}: {error}", self.name));
                }
                Some(Code::Conflict) => bail!("{version}: {error}; give the folder a higher number"),
                Some(code) if !is_needed && matches!(code.status(), 400 | 413) => skip(error),
                _ => return Err(error.context(version)),
            }
        }
        Ok(left_out)
    }

    /// Fails if the stored version would not answer as its folder says.
    fn compare(&self, number: u64, new: &Upload, stored: &Stored, is_needed: bool, warn: Warn<'_>) -> Result<()> {
        let is_configured = |name: &str| self.config.files().any(|(_, file)| file == name);
        let files = new.content.files.iter();
        let changed = files.filter(|(name, blob)| stored.files.get(*name).is_none_or(|it| it != blob.digest.as_str()));
        let (configured, external): (Vec<_>, Vec<_>) = changed.map(|(name, _)| name).partition(|it| is_configured(it));
        ensure!(
            stored.program == new.content.program.digest.as_str() && external.is_empty(),
            "it is stored with other content than {}, and versions never change; give the folder a higher number",
            self.program(number).display()
        );
        let setting = new.settings.other_answers(&stored.settings, &stored.signature);
        let setting = setting.map(|name| format!("another setting for {name}"));
        match setting.or_else(|| configured.first().map(|name| format!("another file {name:?}"))) {
            Some(difference) if is_needed => bail!(
                "it is stored with {difference} than its configuration gives now, and versions never change; give \
                 the folder a higher number"
            ),
            Some(difference) => {
                warn(format!("keeps the configuration that it was stored with, which has {difference}"))
            }
            None if new.settings.amount_to(&stored.settings, &stored.signature) => {}
            None => warn("keeps the settings that it was stored with; new ones need a new number".into()),
        }
        Ok(())
    }

    /// The highest chosen version that is stored.
    pub(super) fn answering(&self, model: &StoredModel) -> Option<u64> {
        self.chosen.iter().copied().rfind(|number| model.versions.contains(number))
    }

    pub fn names_its_versions(&self) -> bool {
        matches!(self.config.policy, Some(Policy::Specific(_)))
    }

    /// Takes the traffic from the versions that are left out. With `outranks_uploads`, the folder's own version also
    /// takes it from those uploaded since. Weights that a user set are kept unless they use a version that is left out.
    pub async fn route(
        &self,
        to: &impl Destination,
        left_out: &BTreeSet<u64>,
        outranks_uploads: bool,
        warn: Warn<'_>,
    ) -> Result<()> {
        let (name, model) = (&self.name, to.model().await?);
        let StoredModel { versions, weights } = &model;
        let is_users = !weights.is_empty() && pinned(weights).is_none();
        let uses_left_out = weights.iter().any(|(number, &weight)| weight > 0 && left_out.contains(number));
        if versions.is_empty() || (is_users && !uses_left_out) {
            return Ok(());
        }
        let own = self.answering(&model);
        let newest = versions.iter().copied().rfind(|number| !left_out.contains(number));
        let target = own.filter(|&own| outranks_uploads || pinned(weights) == Some(own)).or(newest);
        let Some(target) = target else {
            bail!(
                "model {name:?} has only the versions {versions:?}, which its folder leaves out; add one with a higher number, or delete the model"
            );
        };
        let wanted = if versions.last() == Some(&target) { TrafficShares::new() } else { pin(target) };
        if wanted != *weights {
            to.set_traffic(wanted).await.with_context(|| format!("model {name:?}"))?;
            let replaced = if is_users { format!(", in place of the weights {weights:?}") } else { String::new() };
            if is_users || versions.last() != Some(&target) {
                warn(format!("model {name:?} now answers with version {target}, as its folder says{replaced}"));
            }
        }
        if own.is_some_and(|own| own != target) {
            warn(format!("model {name:?} answers with version {target}, which is later than those in its folder"));
        }
        Ok(())
    }
}
