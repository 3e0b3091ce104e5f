//! Storing the paths that `serve` is given.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{io, iter};

use anyhow::{Context, Result, bail, ensure};
use millrace_engine::Engine;
use millrace_store::Location;

use super::{Found, ModelPath, Warn, callees_first, repository, served_file};
use crate::cli::terminal::printable;

/// The data folder, as a server that is starting finds it.
pub struct DataFolder {
    pub(super) path: PathBuf,
    /// When an earlier server last wrote to the store, if that is in this folder.
    pub(super) last_used: Option<SystemTime>,
    /// Every server on the folder's SQLite store holds a shared lock on this while it runs.
    presence: Option<File>,
    has_other_server: bool,
}

impl DataFolder {
    /// Call it before the store is opened.
    pub fn inspect(path: &Path, location: &Location) -> Self {
        let entries = path.read_dir().into_iter().flatten().filter(|_| matches!(location, Location::Sqlite(_)));
        let last_used = entries.filter_map(|entry| entry.ok()?.metadata().ok()?.modified().ok()).max();
        Self { path: path.into(), last_used, presence: None, has_other_server: false }
    }

    /// Gives a lock that keeps other servers from starting meanwhile.
    async fn join_other_servers(&mut self) -> io::Result<File> {
        // Whoever could read these could lock them.
        let open = |name| File::options().read(true).append(true).create(true).mode(0o600).open(self.path.join(name));
        let starting = open("starting.lock")?;
        let starting = tokio::task::spawn_blocking(move || starting.lock().map(|()| starting)).await??;
        let presence = open("running.lock")?;
        match presence.try_lock() {
            Ok(()) => presence.unlock()?,
            Err(TryLockError::WouldBlock) => self.has_other_server = true,
            Err(TryLockError::Error(error)) => return Err(error),
        }
        presence.lock_shared()?;
        self.presence = Some(presence);
        Ok(starting)
    }

    /// Replicas share a Postgres on purpose. Two servers most likely share a folder because neither named one.
    pub(super) fn check_may_replace(&self, model: &str) -> Result<()> {
        ensure!(
            !self.has_other_server,
            "another server is running on {}, and this would replace its model {model:?}; give this one its own \
             --data-dir, or the model another name with NAME=PATH",
            self.path.display()
        );
        Ok(())
    }
}

/// Gives the models' names, in order.
pub async fn store_all(
    paths: &[ModelPath],
    engine: &Arc<Engine>,
    location: &Location,
    folder: &mut DataFolder,
) -> Result<Vec<String>> {
    let warn = |warning: String| tracing::warn!("{}", printable(warning));
    let mut found = Vec::new();
    for path in paths {
        let sources = path.sources(Some(&folder.path.join("huggingface")), &warn).await;
        found.push((path, sources.with_context(|| format!("cannot serve {path}"))?));
    }
    let mut names = distinct_names(&found)?;
    let _starting = match location {
        Location::Sqlite(_) => Some(folder.join_other_servers().await.context("cannot lock --data-dir")?),
        _ => None,
    };
    for (path, sources) in &mut found {
        if let ModelPath::Folder { path: repository, .. } = path {
            add_removed(repository, sources, &names, engine).await.with_context(|| format!("cannot serve {path}"))?;
        }
    }
    // A callee may be at any of the paths.
    let (origins, models): (Vec<_>, Vec<_>) = found
        .iter()
        .flat_map(|(path, sources)| iter::repeat((*path, sources.iter().any(Found::stands_alone))).zip(sources))
        .unzip();
    for index in callees_first(&models).await? {
        let ((path, has_others), model) = (origins[index], models[index]);
        let is_served = store(path, model, has_others, engine, folder, &warn).await;
        if !is_served.with_context(|| format!("cannot serve {path}"))? {
            names.retain(|name| name != model.name());
        }
    }
    Ok(names)
}

fn distinct_names(found: &[(&ModelPath, Vec<Found>)]) -> Result<Vec<String>> {
    let (mut names, mut paths) = (Vec::new(), HashMap::new());
    for (path, sources) in found {
        for source in sources {
            let name = match source {
                Found::File(file) => &file.name,
                Found::Folder(model) if model.has_versions() => &model.name,
                Found::Folder(_) => continue,
            };
            if let Some(other) = paths.insert(name, path) {
                bail!("{other} and {path} both have a model named {name:?}; name one apart with NAME=PATH");
            }
            names.push(name.clone());
        }
    }
    Ok(names)
}

/// Gives false for an ensemble that is skipped.
async fn store(
    path: &ModelPath,
    model: &Found,
    has_others: bool,
    engine: &Arc<Engine>,
    folder: &DataFolder,
    warn: Warn<'_>,
) -> Result<bool> {
    // Downloads and other servers' starts take time.
    engine.feed.sync().await?;
    match (model, path) {
        (Found::File(file), _) => served_file::store(file, engine, folder, warn).await.map(|()| true),
        (Found::Folder(model), ModelPath::Folder { path, .. }) => {
            repository::serve(model, path, has_others, engine, folder, warn).await
        }
        (Found::Folder(_), _) => unreachable!("only a folder holds models' folders"),
    }
}

/// Adds the models that earlier starts found in a repository. `names` are those of all the paths' models.
async fn add_removed(repository: &Path, models: &mut Vec<Found>, names: &[String], engine: &Engine) -> Result<()> {
    let mut removed = repository::remembered(repository, engine).await?;
    removed.retain(|model| models.iter().all(|found| found.name() != model.name));
    models.extend(removed.into_iter().map(Found::Folder));
    // A model that has moved to another path is that one's.
    models.retain(|model| !matches!(model, Found::Folder(it) if !it.has_versions() && names.contains(&it.name)));
    Ok(())
}
