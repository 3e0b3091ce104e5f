//! Downloads the tokeniser or preprocessor, and the descriptions, that go with an ONNX file, from that file's commit.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::endpoint::{Endpoint, NoSuchFile, Outage};
use super::settings::is_offline;
use super::transfer::Transfer;
use super::{HubFile, PATIENCE_WITH_A_COPY};
use crate::cli::sources::checkpoint::Search;
use crate::cli::sources::descriptions::Folders;
use crate::cli::sources::hub_cache::HubCache;
use crate::cli::sources::{Warn, map};

impl HubFile {
    /// Gives the folders that hold them, or `None` if the hub could not be asked. `program` is this file, in the cache.
    pub(super) async fn descriptions(&self, cache: &HubCache, program: &Path, warn: Warn<'_>) -> Folders {
        let root = program.ancestors().nth(self.path.split('/').count()).unwrap_or(program);
        let (commit, folders) =
            (&*root.file_name().unwrap_or_default().to_string_lossy(), [program.parent().unwrap_or(root), root]);
        if is_offline() {
            // Other clients leave no mark for a file that the repository lacks, so the cache is taken as it is.
            return Some(folders.map(PathBuf::from).into());
        }
        // A commit never changes, but a mirror that names none may have.
        let may_be_stale = commit == self.nameless_commit();
        let mut outcome = self.search(cache, commit, may_be_stale).await;
        if may_be_stale && outcome.as_ref().is_err_and(anyhow::Error::is::<Outage>) {
            outcome = self.search(cache, commit, false).await;
        }
        let Err(error) = outcome else { return Some(folders.map(PathBuf::from).into()) };
        // Some of them would be worse than none, since one that is missing may change the answers.
        warn(format!(
            "going without the tokeniser or preprocessor of {self}, which could not be downloaded: {error:#}"
        ));
        (!error.is::<Outage>()).then(Vec::new)
    }

    /// Nothing enters the snapshot until all is downloaded, since a start with no network takes that as it is.
    async fn search(&self, cache: &HubCache, commit: &str, refreshes: bool) -> Result<()> {
        let (mut search, folder, mut received) = (Search::for_descriptions(), self.folder(), Vec::new());
        while let Some(name) = search.next_name() {
            let mut found = None;
            for file in [format!("{folder}{name}")].into_iter().chain((!folder.is_empty()).then(|| name.clone())) {
                let mut path = Some(cache.snapshot(commit, &file));
                if refreshes || !(cache.snapshot(commit, &file).exists() || cache.is_absent(commit, &file)) {
                    let blob = self.fetch_description(cache, commit, &file).await?;
                    path = blob.as_ref().map(|blob| cache.blob(blob));
                    received.push((file, blob));
                }
                found = path.and_then(|path| map(&path).ok());
                if found.is_some() {
                    break;
                }
            }
            search.note(&name, found.as_deref())?;
        }
        let noted = received.iter().rev().try_for_each(|(file, blob)| match blob {
            Some(blob) => cache.link(commit, file, blob),
            None => cache.unlink(commit, file).and_then(|()| cache.note_absent(commit, file)),
        });
        noted.with_context(|| cache.unwritable())
    }

    /// Gives the file's blob, or `None` if the commit has no such file.
    async fn fetch_description(&self, cache: &HubCache, commit: &str, file: &str) -> Result<Option<String>> {
        let (endpoint, named) =
            (&Endpoint::new(self)?, Some(commit).filter(|&commit| commit != self.nameless_commit()));
        match (Transfer { endpoint, cache, file, is_program: false, patience: PATIENCE_WITH_A_COPY }).run().await {
            Ok(received) => received.check_commit(file, named).map(|()| Some(received.blob)),
            Err(error) => {
                let Some(absent) = error.downcast_ref::<NoSuchFile>() else { return Err(error) };
                let is_same = absent.commit.is_none() || named.is_none() || absent.commit.as_deref() == named;
                ensure!(is_same, "the repository changed during the download; try again");
                Ok(None)
            }
        }
    }
}
