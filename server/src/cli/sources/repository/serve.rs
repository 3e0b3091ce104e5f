//! `serve FOLDER`. The store records which versions came from folders, and which of them last took the traffic, so a
//! start can tell a folder that was removed from a version that was uploaded.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use millrace_engine::Engine;
use millrace_engine::catalog::Which;
use millrace_engine::deploy::{Upload, pinned};
use millrace_engine::error::{Code, Error};
use millrace_store::{Digest, Digester, Duplicates, ServedFiles, TrafficShares};

use super::{Destination, ModelFolder, Stored, StoredModel};
use crate::cli::sources::served_file::Note;
use crate::cli::sources::{DataFolder, Warn, operator};

const HAD_FOLDER: &str = "a version's folder";
/// Numbers are never reused, but one that was passed while its folder was not stored is still free for that folder.
const SKIPPED: &str = "a folder that was passed";
const ANSWERED: &str = "the folder that answers";
const ENSEMBLE: &str = "an ensemble, with its pins and folders";
const IN_REPOSITORY: &str = "a model of the repository at";

/// The models that earlier starts found in a repository, each as a folder with no versions.
pub async fn remembered(repository: &Path, engine: &Engine) -> Result<Vec<ModelFolder>> {
    let names = engine.store.models_served(&membership(repository)?).await?;
    Ok(names.into_iter().map(|name| ModelFolder::empty(name, repository)).collect())
}

fn membership(repository: &Path) -> Result<Digest> {
    let path: PathBuf = std::path::absolute(repository)?.components().collect();
    Ok(record(IN_REPOSITORY, path.display()))
}

/// `has_others` is whether the repository has more than ensembles. Gives false for an ensemble that is skipped.
pub async fn serve(
    model: &ModelFolder,
    repository: &Path,
    has_others: bool,
    engine: &Arc<Engine>,
    folder: &DataFolder,
    warn: Warn<'_>,
) -> Result<bool> {
    if !model.is_ensemble() {
        serve_versions(model, repository, engine, folder, warn).await?;
    } else if let Some(upload) = model.ensemble_upload(&**engine, has_others, warn).await? {
        serve_ensemble(model, upload, repository, engine, folder, warn).await?;
    } else {
        serve_versions(&ModelFolder::empty(model.name.clone(), repository), repository, engine, folder, warn).await?;
        return Ok(false);
    }
    Ok(true)
}

async fn serve_versions(
    model: &ModelFolder,
    repository: &Path,
    engine: &Arc<Engine>,
    folder: &DataFolder,
    warn: Warn<'_>,
) -> Result<()> {
    let name = &model.name;
    let own = OwnStore { name, engine, folder, history: engine.store.served_files(name).await? };
    let left_out = model.store(&own, warn).await?;

    let choice = record(ANSWERED, model.chosen.last().copied().unwrap_or(0));
    if own.is_superseded(&choice, warn) {
        return Ok(());
    }
    if !model.has_versions() && !left_out.is_empty() && left_out.len() == own.model().await?.versions.len() {
        warn(format!("model {name:?} is stored, but is not served, since its folder is gone or has no version"));
    } else {
        model.route(&own, &left_out, !own.is_last(&choice) && own.last_revision() > Some(0), warn).await?;
    }
    left_out.iter().flat_map(|&number| engine.catalog.get(name, Which::Number(number))).for_each(|it| it.leave_out());
    if !model.has_versions() {
        return Ok(());
    }

    let folders =
        model.chosen.iter().filter(|&&number| own.is_stored(number) || own.may_be_deleted(number)).chain(&left_out);
    let passed = own.history.last_version + 1..model.answering(&own.model().await?).unwrap_or(0);
    let skipped = model.numbers.iter().filter(|&&it| passed.contains(&it) && !own.is_stored(it));
    let records = folders.map(|&it| record(HAD_FOLDER, it)).chain(skipped.map(|&it| record(SKIPPED, it)));
    own.record_start(records.collect(), repository, &choice).await
}

async fn serve_ensemble(
    model: &ModelFolder,
    upload: Upload,
    repository: &Path,
    engine: &Arc<Engine>,
    folder: &DataFolder,
    warn: Warn<'_>,
) -> Result<()> {
    let name = &model.name;
    let own = OwnStore { name, engine, folder, history: engine.store.served_files(name).await? };
    let choice =
        record(ENSEMBLE, format!("{} {} {:?}", upload.content.digest(), upload.settings.to_stored(), model.chosen));
    if own.is_superseded(&choice, warn) {
        return Ok(());
    }
    // With nothing changed, a restart undoes no upload or deletion.
    let numbers = if own.is_last(&choice) { Vec::new() } else { model.store_ensemble(&own, upload, warn).await? };
    let StoredModel { versions, weights } = own.model().await?;
    if versions.is_empty() {
        warn(format!(
            "ensemble {name:?} was deleted, and a restart does not undo that; `millrace push` stores it again"
        ));
    }
    // It was left out, and is back.
    if pinned(&weights).is_some() {
        own.set_traffic(TrafficShares::new()).await?;
    }
    let records = numbers.into_iter().map(|number| record(HAD_FOLDER, number));
    own.record_start(records.collect(), repository, &choice).await
}

/// Stands for a folder where a file would have the digest of its content.
fn record(kind: &str, which: impl ToString) -> Digest {
    let mut digester = Digester::default();
    digester.field(kind);
    digester.field(&which.to_string());
    digester.finish()
}

struct OwnStore<'a> {
    name: &'a str,
    engine: &'a Arc<Engine>,
    folder: &'a DataFolder,
    history: ServedFiles,
}

impl OwnStore<'_> {
    fn is_stored(&self, number: u64) -> bool {
        self.engine.catalog.get(self.name, Which::Number(number)).is_ok()
    }

    /// Before there were records.
    fn may_be_deleted(&self, number: u64) -> bool {
        self.history.unrecorded.is_some() && number <= self.history.last_version
    }

    fn last_revision(&self) -> Option<u64> {
        self.history.revisions.values().copied().max()
    }

    /// Whether the last start that changed anything made this choice.
    fn is_last(&self, choice: &Digest) -> bool {
        self.history.revisions.get(choice).is_some_and(|&revision| Some(revision) == self.last_revision())
    }

    /// In a rolling restart, a replica that still has the old folders may restart after another has brought new ones.
    fn is_superseded(&self, choice: &Digest, warn: Warn<'_>) -> bool {
        let (name, revision) = (self.name, self.history.revisions.get(choice).copied());
        let noted = Note::of(name, self.folder).revision_of(choice);
        let is_superseded = !self.is_last(choice) && noted.is_some_and(|noted| Some(noted) <= revision);
        if is_superseded {
            warn(format!("model {name:?} is left as it is, since another server has been given other folders for it"));
        }
        is_superseded
    }

    /// It comes last, so that a start which is killed half way is done again.
    async fn record_start(&self, mut records: Vec<Digest>, repository: &Path, choice: &Digest) -> Result<()> {
        let (store, note) = (&self.engine.store, Note::of(self.name, self.folder));
        records.push(membership(repository)?);
        records.retain(|record| !self.history.revisions.contains_key(record));
        for record in &records {
            store.record_served_file(self.name, record).await?;
        }
        let revision = match self.last_revision() {
            Some(revision) if self.is_last(choice) && records.is_empty() => revision,
            _ => store.record_served_file(self.name, choice).await?,
        };
        note.write(choice, revision).with_context(|| note.failure())
    }

    fn has_record(&self, kind: &str, number: u64) -> bool {
        self.history.revisions.contains_key(&record(kind, number))
    }
}

impl Destination for OwnStore<'_> {
    async fn model(&self) -> Result<StoredModel> {
        let Ok(model) = self.engine.catalog.model(self.name) else { return Ok(StoredModel::default()) };
        Ok(StoredModel { versions: model.versions.iter().map(|it| it.number).collect(), weights: model.weights })
    }

    async fn version(&self, number: u64) -> Result<Stored> {
        let version = self.engine.catalog.get(self.name, Which::Number(number))?;
        Ok(Stored {
            program: version.content.program.digest.to_string(),
            files: version.content.files.iter().map(|(name, blob)| (name.clone(), blob.digest.to_string())).collect(),
            settings: version.settings.clone(),
            signature: version.signature.clone(),
        })
    }

    async fn add(&self, number: u64, upload: Upload) -> Result<()> {
        if self.engine.catalog.get(self.name, Which::Latest).is_ok_and(|newest| newest.number < number) {
            self.folder.check_may_replace(self.name)?;
        }
        let is_free = self.has_record(SKIPPED, number) && !self.has_record(HAD_FOLDER, number);
        let duplicates = if is_free { Duplicates::Skipped(number) } else { Duplicates::Numbered(number) };
        self.engine.deploy(&operator(), self.name.into(), upload, duplicates).await?;
        Ok(())
    }

    async fn add_newest(&self, upload: Upload) -> Result<u64> {
        if self.engine.catalog.model(self.name).is_ok() {
            self.folder.check_may_replace(self.name)?;
        }
        Ok(self.engine.deploy(&operator(), self.name.into(), upload, Duplicates::Newest).await?.0.number)
    }

    async fn set_traffic(&self, weights: TrafficShares) -> Result<()> {
        self.folder.check_may_replace(self.name)?;
        Ok(self.engine.deployer.set_traffic(self.name.into(), weights).await?)
    }

    fn code(error: &anyhow::Error) -> Option<Code> {
        error.downcast_ref::<Error>().map(|error| error.code)
    }

    async fn had_folder(&self, number: u64) -> Result<bool> {
        Ok(self.has_record(HAD_FOLDER, number))
    }

    fn may_lack(&self, number: u64, has_left_out: bool) -> bool {
        self.has_record(HAD_FOLDER, number) || (self.may_be_deleted(number) && !has_left_out)
    }
}
