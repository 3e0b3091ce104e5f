//! `serve NAME=FILE`. A file that has changed takes the model's traffic. One that has not changes nothing, so a restart
//! undoes no upload, deletion or traffic weight.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fs, io};

use anyhow::{Context, Result};
use millrace_engine::Engine;
use millrace_engine::catalog::{Settings, Version, Which};
use millrace_engine::deploy::Upload;
use millrace_store::{Content, Digest, Duplicates, TrafficShares};

use super::{DataFolder, Source, Warn, checkpoint_lacks, operator};
use crate::cli::terminal;

pub async fn store(source: &Source, engine: &Arc<Engine>, folder: &DataFolder, warn: Warn<'_>) -> Result<()> {
    let (name, (mut upload, bare)) = (&source.name, source.read(warn).await?);
    let (history, note) = (engine.store.served_files(name).await?, Note::of(name, folder));
    // Without all its files, it cannot be told whether the model has changed.
    if source.folders.is_none() && !history.revisions.is_empty() {
        return Ok(());
    }
    // A tokeniser beside a file that was served without it is no reason to undo what was done to the model since.
    if let Some(bare) = bare.filter(|_| !history.revisions.contains_key(&upload.content.digest())) {
        let versions = engine.catalog.versions(name).unwrap_or_default();
        let is_stored = |content| versions.iter().any(|version| holds(version, content));
        let was_served = history.revisions.contains_key(&bare.digest()) || history.unrecorded.is_some();
        if (was_served || is_stored(&bare)) && !is_stored(&upload.content) && !is_untouched(engine, name, &bare) {
            let path = source.program.display();
            warn(format!(
                "model {name:?} stays without the tokeniser beside it; `millrace push {name}={path}` adds that"
            ));
            upload.content = bare;
        }
    }
    let (content, digest) = (upload.content.clone(), upload.content.digest());
    let (revision, last) = (history.revisions.get(&digest).copied(), history.revisions.values().copied().max());

    // In a rolling restart, a replica that still has the old file may restart after another has brought the new one.
    let had_it = |revision: &u64| note.revision_of(&digest).is_some_and(|noted| noted <= *revision);
    let unchanged = revision.filter(|revision| Some(*revision) == last || had_it(revision));
    // Only its age tells a new file from a version whose deletion left no record.
    let was_deleted = history.unrecorded.is_some_and(|deletions| {
        let stored_before = deletions.stored_before.or(folder.last_used).unwrap_or_else(SystemTime::now);
        !is_modified_after(stored_before, &source.program, &content)
    });

    if !answers_with(engine, name, &content) {
        if unchanged.is_some() || was_deleted {
            let path = source.program.display();
            warn(format!(
                "model {name:?} does not answer with {path} alone: the model was changed or deleted after that file \
                 was stored, and a restart does not undo that; `millrace push {name}={path}` stores it again"
            ));
        } else {
            if engine.catalog.model(name).is_ok() {
                folder.check_may_replace(name)?;
            }
            note.remove().with_context(|| note.failure())?;
            take_traffic(engine, name, upload, warn).await?;
        }
    }
    let has_followed = answers_with(engine, name, &content) && follow_callees(engine, name, last, folder, warn).await?;
    // Last, so that a start which is killed half way is done again.
    let revision = match unchanged {
        Some(revision @ 1..) if !has_followed => revision,
        _ => engine.store.record_served_file(name, &digest).await?,
    };
    note.write(&digest, revision).with_context(|| note.failure())
}

/// Pins a model's calls again if a callee has been given another file since the revision `last`, and says whether one has.
async fn follow_callees(
    engine: &Engine,
    name: &str,
    last: Option<u64>,
    folder: &DataFolder,
    warn: Warn<'_>,
) -> Result<bool> {
    let model = engine.catalog.model(name)?;
    let (version, mut changed) = (model.route().heaviest(), None);
    for pin in version.calls() {
        let has_newer = engine.catalog.get(&pin.model, Which::Latest).is_ok_and(|newest| newest.number > pin.version);
        if has_newer && engine.store.served_files(&pin.model).await?.revisions.into_values().max() > last {
            changed = Some(pin);
        }
    }
    let Some(pin) = changed else { return Ok(false) };
    if model.weights.is_empty() {
        folder.check_may_replace(name)?;
        engine.repin(&operator(), version).await?;
    } else {
        warn(format!(
            "model {name:?} still calls {pin}, since it has traffic weights; upload it again to move its pins"
        ));
    }
    Ok(true)
}

/// A version may have been given more files, such as labels, and other settings.
fn holds(version: &Version, content: &Content) -> bool {
    version.content.program == content.program
        && content.files.iter().all(|(name, file)| version.content.files.get(name) == Some(file))
        && !version.content.files.keys().any(|name| checkpoint_lacks(content, name))
}

/// Whether the model is just as serving this content left it.
fn is_untouched(engine: &Engine, name: &str, content: &Content) -> bool {
    engine.catalog.model(name).is_ok_and(|model| {
        let is_as_served =
            |version: &Arc<Version>| version.content == *content && version.settings == Settings::default();
        model.weights.is_empty() && model.versions.last().is_some_and(is_as_served)
    })
}

fn answers_with(engine: &Engine, name: &str, content: &Content) -> bool {
    engine.catalog.model(name).is_ok_and(|model| model.route().versions().all(|version| holds(version, content)))
}

async fn take_traffic(engine: &Arc<Engine>, name: &str, mut upload: Upload, warn: Warn<'_>) -> Result<()> {
    if !engine.catalog.get(name, Which::Latest).is_ok_and(|newest| holds(&newest, &upload.content)) {
        let replaced = engine.catalog.model(name).map(|model| model.route().heaviest().settings.clone());
        let replaced = replaced.unwrap_or_default();
        // The others may not suit the new program, but an output that was hidden must stay so.
        upload.settings.outputs = replaced.outputs.clone();
        let dropped = (replaced != upload.settings).then(|| replaced.to_stored());
        let _notice = terminal::notice(format_args!("Compiling and storing {name}"));
        engine.deploy(&operator(), name.into(), upload, Duplicates::Newest).await?;
        if let Some(dropped) = dropped {
            warn(format!("model {name:?} has a new file, which keeps none of the settings {dropped} but `outputs`"));
        }
    }
    let weights = engine.catalog.model(name)?.weights;
    if !weights.is_empty() {
        engine.deployer.set_traffic(name.into(), TrafficShares::new()).await?;
        warn(format!("model {name:?} has a new file, which replaces its traffic weights {weights:?}"));
    }
    Ok(())
}

fn is_modified_after(time: SystemTime, program: &Path, content: &Content) -> bool {
    let mut paths = content.files.keys().map(|name| program.with_file_name(name)).chain([program.to_owned()]);
    paths.any(|path| path.metadata().and_then(|found| found.modified()).is_ok_and(|modified| modified > time))
}

/// A file in this server's data folder: the content that it was last given for a model, and that content's revision.
pub(super) struct Note(PathBuf);

impl Note {
    pub fn of(model: &str, folder: &DataFolder) -> Self {
        Self(folder.path.join("served").join(model))
    }

    pub fn revision_of(&self, content: &Digest) -> Option<u64> {
        fs::read_to_string(&self.0).ok()?.strip_prefix(content.as_str())?.trim().parse().ok()
    }

    pub fn write(&self, content: &Digest, revision: u64) -> io::Result<()> {
        self.0.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(&self.0, format!("{content} {revision}\n"))
    }

    fn remove(&self) -> io::Result<()> {
        fs::remove_file(&self.0)
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    pub fn failure(&self) -> String {
        format!("cannot write {}", self.0.display())
    }
}
