//! Downloads the tokeniser and descriptions that go with an ONNX file, from that file's commit.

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
        warn(format!("going without the tokeniser of {self}, which could not be downloaded: {error:#}"));
        (!error.is::<Outage>()).then(Vec::new)
    }

    async fn search(&self, cache: &HubCache, commit: &str, refreshes: bool) -> Result<()> {
        let (mut search, folder) = (Search::for_descriptions(), self.folder());
        while let Some(name) = search.next_name() {
            let mut found = None;
            for file in [format!("{folder}{name}")].into_iter().chain((!folder.is_empty()).then(|| name.clone())) {
                if refreshes || !(cache.snapshot(commit, &file).exists() || cache.is_absent(commit, &file)) {
                    self.fetch_description(cache, commit, &file).await?;
                }
                found = map(&cache.snapshot(commit, &file)).ok();
                if found.is_some() {
                    break;
                }
            }
            search.note(&name, found.as_deref())?;
        }
        Ok(())
    }

    async fn fetch_description(&self, cache: &HubCache, commit: &str, file: &str) -> Result<()> {
        let (endpoint, named) =
            (&Endpoint::new(self)?, Some(commit).filter(|&commit| commit != self.nameless_commit()));
        let noted =
            match (Transfer { endpoint, cache, file, is_program: false, patience: PATIENCE_WITH_A_COPY }).run().await {
                Ok(received) => {
                    received.check_commit(file, named)?;
                    cache.link(commit, file, &received.blob)
                }
                Err(error) => {
                    let Some(absent) = error.downcast_ref::<NoSuchFile>() else { return Err(error) };
                    let is_same = absent.commit.is_none() || named.is_none() || absent.commit.as_deref() == named;
                    ensure!(is_same, "the repository changed during the download; try again");
                    cache.unlink(commit, file).and_then(|()| cache.note_absent(commit, file))
                }
            };
        noted.with_context(|| cache.unwritable())
    }
}
