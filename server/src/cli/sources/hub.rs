//! Downloads `hf://OWNER/REPO[@REVISION]/FILE`, with its external data and its tokeniser.

mod descriptions;
mod endpoint;
mod repository;
mod settings;
mod transfer;

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use millrace_checkpoints::{Files, is_config};
use millrace_engine::catalog::check_file_name;
use millrace_engine::host;
use millrace_store::Digest;

use self::endpoint::{Endpoint, Outage};
use self::transfer::{Received, Transfer};
use super::Warn;
use super::descriptions::Folders;
use super::hub_cache::{HubCache, is_hash};

const PATIENCE: Duration = Duration::from_secs(120);
/// A restart during an outage should not wait long for what it already has.
const PATIENCE_WITH_A_COPY: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubFile {
    /// `OWNER/REPO`.
    repository: String,
    revision: String,
    /// Empty for the repository's own model.
    path: String,
}

impl HubFile {
    /// Reads what follows `hf://`.
    pub fn parse(text: &str) -> Result<Self> {
        let usage = "write hf://OWNER/REPO[@REVISION][/FILE], as in hf://acme/bert or hf://acme/bert/onnx/model.onnx";
        let mut parts = text.split('/');
        let (Some(owner), Some(repository)) = (parts.next(), parts.next()) else { bail!(usage) };
        let (repository, revision) = repository.split_once('@').unwrap_or((repository, "main"));
        let mut revision = revision.replace("%2F", "/").replace("%2f", "/");
        if revision == "refs" {
            let (Some(kind), Some(name)) = (parts.next(), parts.next()) else { bail!(usage) };
            revision = format!("refs/{kind}/{name}");
        }
        let (repository, path) = (format!("{owner}/{repository}"), parts.collect::<Vec<_>>().join("/"));
        let is_name = |part: &str| check_file_name(part).is_ok();
        ensure!(is_name(&repository) && is_name(&revision) && (path.is_empty() || is_name(&path)), usage);
        Ok(Self { repository, revision, path })
    }

    /// The repository's name, unless the file has a better one. Most are called `model.onnx` or the like.
    pub fn name(&self) -> Option<String> {
        let (repository, file) = (self.repository.split('/').nth(1)?, self.path.rsplit('/').next()?);
        (file.is_empty() || (file.starts_with("model") && file.ends_with(".onnx"))).then(|| repository.into())
    }

    /// Gives the program's path in the cache, where its files lie beside it, and the folders of its descriptions.
    pub async fn download(&self, spare_cache: Option<&Path>, warn: Warn<'_>) -> Result<(PathBuf, Folders)> {
        let cache = HubCache::open(&self.repository, [settings::cache_folder().as_deref(), spare_cache])?;
        if self.path.is_empty() {
            return self.download_repository(&cache, warn).await;
        }
        let program = self.download_file(&cache, warn).await?;
        // Beside it lies only what happens to be in the cache.
        if is_config(&super::map(&program)?, &Files::new()) {
            let whole = Self { path: String::new(), ..self.clone() };
            bail!("it is a checkpoint's configuration; write {whole} for the repository's checkpoint");
        }
        self.described(&cache, program, warn).await
    }

    async fn described(&self, cache: &HubCache, program: PathBuf, warn: Warn<'_>) -> Result<(PathBuf, Folders)> {
        let mapped = super::map(&program)?;
        let has_descriptions =
            host::on_large_stack(move || Ok(super::descriptions::takes_tokens_or_pixels(&mapped))).await?;
        let folders = if has_descriptions { self.descriptions(cache, &program, warn).await } else { Some(Vec::new()) };
        Ok((program, folders))
    }

    async fn download_file(&self, cache: &HubCache, warn: Warn<'_>) -> Result<PathBuf> {
        self.fresh_or_cached(cache, self.cached(cache).await, |patience| self.fetch(cache, patience), warn).await
    }

    async fn fresh_or_cached<T, F: Future<Output = Result<T>>>(
        &self,
        cache: &HubCache,
        cached: Option<T>,
        fetch: impl FnOnce(Duration) -> F,
        warn: Warn<'_>,
    ) -> Result<T> {
        let is_offline = settings::is_offline();
        match cached {
            Some(copy) if is_offline || is_hash(&self.revision) => return Ok(copy),
            _ => ensure!(!is_offline, "it is not in {cache}, and HF_HUB_OFFLINE is set"),
        }
        let patience = if cached.is_some() { PATIENCE_WITH_A_COPY } else { PATIENCE };
        match (fetch(patience).await, cached) {
            (Err(error), Some(copy)) if error.is::<Outage>() => {
                warn(format!("using the copy of {self} that was downloaded before: {error:#}"));
                Ok(copy)
            }
            (outcome, _) => outcome,
        }
    }

    async fn fetch(&self, cache: &HubCache, patience: Duration) -> Result<PathBuf> {
        let endpoint = &Endpoint::new(self)?;
        let program = Transfer { endpoint, cache, file: &self.path, is_program: true, patience };
        let Received { blob, commit } = program.run().await?;
        let mut received = Vec::new();
        for file in self.companions(cache.blob(&blob)).await? {
            let data =
                Transfer { file: &file, is_program: false, ..program }.run().await.context("its external data")?;
            data.check_commit(&file, commit.as_deref())?;
            received.push((file, data.blob));
        }
        received.push((self.path.clone(), blob));

        // Only now, so that a program is never found beside another's data.
        let snapshot = commit.clone().unwrap_or_else(|| self.nameless_commit());
        let linked = received.iter().try_for_each(|(file, blob)| cache.link(&snapshot, file, blob));
        let noted = linked.and_then(|()| commit.map_or(Ok(()), |commit| cache.set_commit(&self.revision, &commit)));
        noted.with_context(|| cache.unwritable())?;
        Ok(cache.snapshot(&snapshot, &self.path))
    }

    /// The last download, if all its files are there.
    async fn cached(&self, cache: &HubCache) -> Option<PathBuf> {
        for commit in self.known_commits(cache) {
            let program = cache.snapshot(&commit, &self.path);
            let is_whole = |files: Vec<String>| files.iter().all(|file| cache.snapshot(&commit, file).exists());
            if self.companions(program.clone()).await.is_ok_and(is_whole) {
                return Some(program);
            }
        }
        None
    }

    fn known_commits(&self, cache: &HubCache) -> impl Iterator<Item = String> {
        cache.commit(&self.revision).into_iter().chain([self.nameless_commit()])
    }

    /// Stands in for the commit that a plain mirror does not name. Other clients never look there.
    fn nameless_commit(&self) -> String {
        Digest::of(self.to_string().as_bytes()).as_str().trim_start_matches("sha256:").into()
    }

    /// The paths in the repository of the program's external data.
    async fn companions(&self, program: PathBuf) -> Result<Vec<String>> {
        let names = host::on_large_stack(move || Ok(super::map(&program).and_then(|it| super::external_files(&it))));
        Ok(names.await??.iter().map(|name| format!("{}{name}", self.folder())).collect())
    }

    /// With its last slash.
    fn folder(&self) -> &str {
        &self.path[..self.path.rfind('/').map_or(0, |slash| slash + 1)]
    }
}

impl fmt::Display for HubFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let revision = if self.revision == "main" { String::new() } else { format!("@{}", self.revision) };
        write!(f, "hf://{}{revision}{}{}", self.repository, if self.path.is_empty() { "" } else { "/" }, self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_names_its_repository_revision_and_file() {
        for (text, revision) in
            [("a/b", "main"), ("a/b@v1", "v1"), ("a/b@refs/pr/7", "refs/pr/7"), ("a/b@team%2Fwip", "team/wip")]
        {
            let expected = HubFile { repository: "a/b".into(), revision: revision.into(), path: "c/d@e.onnx".into() };
            assert_eq!(HubFile::parse(&format!("{text}/c/d@e.onnx")).unwrap(), expected);
            assert_eq!(HubFile::parse(text).unwrap(), HubFile { path: String::new(), ..expected });
        }
        for text in ["a", "a/", "/b/c", "a/b@/c", "a/b@refs/pr", "a/b/../c", "a/b@..%2Fx/c", "../b/c"] {
            assert!(HubFile::parse(text).is_err(), "{text}");
        }
    }
}
