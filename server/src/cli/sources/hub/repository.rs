//! Downloads `hf://OWNER/REPO[@REVISION]`: its checkpoint, or else its ONNX model.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use millrace_checkpoints::{CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, check_family};

use super::HubFile;
use super::endpoint::{Endpoint, NoSuchFile, Outage};
use super::settings::is_offline;
use super::transfer::Transfer;
use crate::cli::sources::checkpoint::{NO_WEIGHTS, Search};
use crate::cli::sources::descriptions::Folders;
use crate::cli::sources::hub_cache::HubCache;
use crate::cli::sources::{Warn, map};

const ONNX_FILES: [&str; 2] = ["onnx/model.onnx", "model.onnx"];

/// What a repository has at one commit.
enum Holding {
    /// The path of its configuration in the cache.
    Checkpoint(PathBuf),
    /// The commit, or what stands in for it.
    NoCheckpoint(String),
}

impl Holding {
    fn after(search: &Search, cache: &HubCache, commit: &str) -> Self {
        if search.has_weights {
            Self::Checkpoint(cache.snapshot(commit, CONFIG_FILE))
        } else {
            Self::NoCheckpoint(commit.into())
        }
    }
}

impl HubFile {
    pub(super) async fn download_repository(&self, cache: &HubCache, warn: Warn<'_>) -> Result<(PathBuf, Folders)> {
        let cached = self.known_commits(cache).find_map(|commit| cached_holding(cache, &commit));
        let fetch = |patience| self.fetch_checkpoint(cache, patience);
        let searched = match self.fresh_or_cached(cache, cached, fetch, warn).await? {
            Holding::Checkpoint(config) => return Ok((config, Some(Vec::new()))),
            Holding::NoCheckpoint(commit) => commit,
        };
        for path in ONNX_FILES {
            let file = Self { path: path.into(), ..self.clone() };
            let error = match file.download_file(cache, warn).await {
                Ok(program) => return file.described(cache, program, warn).await,
                Err(error) => error,
            };
            // What is missing may be the model's external data.
            if let Some(absent) = error.downcast_ref::<NoSuchFile>().filter(|absent| absent.file == path) {
                let commit = absent.commit.as_deref().unwrap_or(&searched);
                cache.note_absent(commit, path).with_context(|| cache.unwritable())?;
                continue;
            }
            // If the hub cannot be asked, it may have said so before.
            let was_absent = cache.is_absent(&searched, path)
                || cache.commit(&self.revision).is_some_and(|commit| cache.is_absent(&commit, path));
            if !(was_absent && (is_offline() || error.is::<Outage>())) {
                return Err(error);
            }
        }
        bail!("{NO_WEIGHTS}; nor has it {}. Name another ONNX file as {self}/FILE", ONNX_FILES.join(" or "))
    }

    async fn fetch_checkpoint(&self, cache: &HubCache, patience: Duration) -> Result<Holding> {
        let endpoint = &Endpoint::new(self)?;
        let (mut search, mut family, mut received) = (Search::new(), Ok(()), Vec::new());
        let mut commit: Option<String> = None;
        while let Some(file) = search.next_name() {
            let outcome = match &family {
                // Weights that cannot be run are not worth downloading. It only matters whether there are any.
                Err(refusal) if [WEIGHTS_FILE, INDEX_FILE].contains(&&*file) => match endpoint.offer(&file, 0).await {
                    Ok(_) => bail!("{refusal}"),
                    Err(error) => Err(error),
                },
                _ => Transfer { endpoint, cache, file: &file, is_program: false, patience }.run().await,
            };
            let found = match outcome {
                Ok(found) => Some(found),
                Err(error) => {
                    let Some(absent) = error.downcast_ref::<NoSuchFile>() else { return Err(error) };
                    if file == CONFIG_FILE {
                        commit.clone_from(&absent.commit);
                    }
                    let is_same = absent.commit.is_none() || commit.is_none() || absent.commit == commit;
                    ensure!(is_same, "the repository changed during the download; try again");
                    None
                }
            };
            let bytes = found.as_ref().map(|found| map(&cache.blob(&found.blob))).transpose()?;
            match found.as_ref().zip(bytes.as_ref()) {
                Some((found, config)) if file == CONFIG_FILE => {
                    (commit, family) = (found.commit.clone(), check_family(config))
                }
                Some((found, _)) => found.check_commit(&file, commit.as_deref())?,
                None => {}
            }
            search.note(&file, bytes.as_deref())?;
            received.push((file, found.map(|found| found.blob)));
        }

        // The configuration goes last, so that it is never found beside another's weights.
        let snapshot = commit.clone().unwrap_or_else(|| self.nameless_commit());
        let linked = received.iter().rev().try_for_each(|(file, blob)| match blob {
            Some(blob) => cache.link(&snapshot, file, blob),
            None if commit.is_some() => cache.note_absent(&snapshot, file),
            // A mirror that names no commits has one snapshot, which may hold the file from before.
            None => cache.unlink(&snapshot, file).and_then(|()| cache.note_absent(&snapshot, file)),
        });
        // With no weights, the revision moves only once the ONNX model is there, so that the last one stays in reach.
        let commit = commit.filter(|_| search.has_weights);
        let noted = linked.and_then(|()| commit.map_or(Ok(()), |commit| cache.set_commit(&self.revision, &commit)));
        noted.with_context(|| cache.unwritable())?;
        Ok(Holding::after(&search, cache, &snapshot))
    }
}

/// `None` unless each file is either there or known to be absent. Another client may have wanted only some.
fn cached_holding(cache: &HubCache, commit: &str) -> Option<Holding> {
    let mut search = Search::new();
    while let Some(name) = search.next_name() {
        let file = map(&cache.snapshot(commit, &name)).ok();
        if file.is_none() && !cache.is_absent(commit, &name) {
            return None;
        }
        search.note(&name, file.as_deref()).ok()?;
    }
    Some(Holding::after(&search, cache, commit))
}
