//! Downloads `hf://OWNER/REPO[@REVISION]/FILE`, with its external data.

use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use millrace_store::{Digest, Digester};
use reqwest::{Method, Response, StatusCode, Url};

use super::Warn;
use super::hub_cache::{self, HubCache, is_hash, variable};
use crate::cli::client::http::{self, cause, header};
use crate::cli::terminal;
use crate::host;
use crate::models::check_file_name;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const MAX_REDIRECTS: usize = 10;
const LONGEST_STALL: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubFile {
    /// `OWNER/REPO`.
    repository: String,
    revision: String,
    path: String,
}

impl HubFile {
    /// Reads what follows `hf://`.
    pub fn parse(text: &str) -> Result<Self> {
        let usage = "write hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE, as in hf://acme/bert/onnx/model.onnx";
        let [owner, repository, mut path] = text.splitn(3, '/').collect::<Vec<_>>()[..] else { bail!(usage) };
        let (repository, revision) = repository.split_once('@').unwrap_or((repository, "main"));
        let mut revision = revision.replace("%2F", "/").replace("%2f", "/");
        if revision == "refs" {
            let [kind, name, rest] = path.splitn(3, '/').collect::<Vec<_>>()[..] else { bail!(usage) };
            (revision, path) = (format!("refs/{kind}/{name}"), rest);
        }
        let repository = format!("{owner}/{repository}");
        ensure!([&repository, &revision, path].into_iter().all(|part: &str| check_file_name(part).is_ok()), usage);
        Ok(Self { repository, revision, path: path.into() })
    }

    /// Gives the program's path in the cache, where its external data lies beside it.
    pub async fn download(&self, spare_cache: Option<&Path>, warn: Warn<'_>) -> Result<PathBuf> {
        let cache = HubCache::open(&self.repository, spare_cache)?;
        let cached = self.cached(&cache).await;
        let is_offline =
            variable("HF_HUB_OFFLINE").is_some_and(|it| !["0", "false", "no", "off"].contains(&&*it.to_lowercase()));
        match cached {
            Some(path) if is_offline || is_hash(&self.revision) => return Ok(path),
            _ => ensure!(!is_offline, "it is not in {cache}, and HF_HUB_OFFLINE is set"),
        }
        match (Hub::new(self, &cache)?.download().await, cached) {
            (Err(error), Some(path)) if error.is::<Outage>() => {
                warn(format!("using the copy of {self} that was downloaded before: {error:#}"));
                Ok(path)
            }
            (outcome, _) => outcome,
        }
    }

    /// The last download, if all its files are there.
    async fn cached(&self, cache: &HubCache) -> Option<PathBuf> {
        for commit in cache.commit(&self.revision).into_iter().chain([self.nameless_commit()]) {
            let program = cache.snapshot(&commit, &self.path);
            let is_whole = |files: Vec<String>| files.iter().all(|file| cache.snapshot(&commit, file).exists());
            if self.companions(program.clone()).await.is_ok_and(is_whole) {
                return Some(program);
            }
        }
        None
    }

    /// Stands in for the commit that a plain mirror does not name. Other clients never look there.
    fn nameless_commit(&self) -> String {
        hex(&Digest::of(self.to_string().as_bytes())).into()
    }

    /// The paths in the repository of the program's external data.
    async fn companions(&self, program: PathBuf) -> Result<Vec<String>> {
        let names = host::on_large_stack(move || Ok(super::map(&program).and_then(|it| super::external_files(&it))));
        let folder = &self.path[..self.path.rfind('/').map_or(0, |slash| slash + 1)];
        Ok(names.await??.iter().map(|name| format!("{folder}{name}")).collect())
    }
}

impl fmt::Display for HubFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let revision = if self.revision == "main" { String::new() } else { format!("@{}", self.revision) };
        write!(f, "hf://{}{revision}/{}", self.repository, self.path)
    }
}

/// The hub gave no verdict, so an earlier download may stand in.
#[derive(Debug)]
struct Outage(String);

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Outage {}

struct Hub<'a> {
    wanted: &'a HubFile,
    cache: &'a HubCache,
    client: reqwest::Client,
    endpoint: Url,
    token: Option<String>,
}

/// A file whose body is yet to be read, and what the hub itself said of it.
struct Offer {
    response: Response,
    commit: Option<String>,
    hash: Option<String>,
    size: Option<u64>,
}

impl<'a> Hub<'a> {
    fn new(wanted: &'a HubFile, cache: &'a HubCache) -> Result<Self> {
        let endpoint = variable("HF_ENDPOINT");
        let endpoint = http::parse_url(endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT)).context("HF_ENDPOINT")?;
        let saved = || Some(std::fs::read_to_string(hub_cache::home()?.join("token")).ok()?.trim().to_owned());
        let token = variable("HF_TOKEN").or_else(saved).filter(|token| !token.is_empty());
        let client = http::builder(&endpoint).read_timeout(LONGEST_STALL).build();
        let client = client.map_err(|error| Outage(format!("cannot use TLS: {}", cause(&error))))?;
        Ok(Self { wanted, cache, client, endpoint, token })
    }

    async fn download(&self) -> Result<PathBuf> {
        let HubFile { revision, path, .. } = self.wanted;
        let offer = self.offer(path).await?;
        let commit = offer.commit.clone();
        let mut received = vec![(path.clone(), self.receive(path, offer).await?)];
        for file in self.wanted.companions(self.cache.blob(&received[0].1)).await? {
            let offer = self.offer(&file).await.context("its external data")?;
            ensure!(offer.commit == commit, "the repository changed during the download; try again");
            received.push((file.clone(), self.receive(&file, offer).await?));
        }

        // Only now, so that a program is never found beside another's data.
        let snapshot = commit.clone().unwrap_or_else(|| self.wanted.nameless_commit());
        let linked = received.iter().try_for_each(|(file, hash)| self.cache.link(&snapshot, file, hash));
        let noted = linked.and_then(|()| commit.map_or(Ok(()), |commit| self.cache.set_commit(revision, &commit)));
        noted.with_context(|| format!("cannot write in {}", self.cache))?;
        Ok(self.cache.snapshot(&snapshot, path))
    }

    /// Some mirrors describe a file only in their answer to HEAD, and some do not answer that.
    async fn offer(&self, file: &str) -> Result<Offer> {
        let mut offer = self.ask(Method::GET, file).await?;
        if offer.commit.is_none()
            && let Ok(described) = self.ask(Method::HEAD, file).await
        {
            (offer.commit, offer.hash) = (described.commit, offer.hash.or(described.hash));
        }
        Ok(offer)
    }

    /// Follows redirects itself, so that the token goes to the endpoint and nowhere else.
    async fn ask(&self, method: Method, file: &str) -> Result<Offer> {
        let HubFile { repository, revision, .. } = self.wanted;
        let path = repository.split('/').chain(["resolve", revision]).chain(file.split('/'));
        let mut url = http::join(&self.endpoint, path);
        let (mut commit, mut hash, mut size) = (None, None, None);
        for _ in 0..MAX_REDIRECTS {
            let (is_hub, host) = (url.origin() == self.endpoint.origin(), url.origin().ascii_serialization());
            let mut request = self.client.request(method.clone(), url.clone());
            if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
                request = request.bearer_auth(token);
            }
            let response = request.send().await.map_err(|it| Outage(format!("cannot reach {host}: {}", cause(&it))))?;
            let (status, location) = (response.status(), header(&response, "location"));
            if is_hub {
                let hash_in =
                    |name| header(&response, name).map(|it| it.trim_start_matches("W/").trim_matches('"').to_owned());
                let own_tag = hash_in("etag").filter(|_| status.is_success());
                commit = commit.or(hash_in("x-repo-commit").filter(|it| is_hash(it)));
                hash = hash.or(hash_in("x-linked-etag").or(own_tag).filter(|it| is_hash(it)));
                size = size.or(header(&response, "x-linked-size").and_then(|size| size.parse().ok()));
            }
            match location.filter(|_| status.is_redirection()) {
                Some(location) => url = url.join(location).with_context(|| format!("{host} sent a bad redirect"))?,
                None if status == StatusCode::OK => {
                    return Ok(Offer { size: size.or(response.content_length()), response, commit, hash });
                }
                None => return Err(self.refusal(&host, file, &response)),
            }
        }
        bail!("the hub redirected {file} more than {MAX_REDIRECTS} times")
    }

    fn refusal(&self, host: &str, file: &str, response: &Response) -> anyhow::Error {
        let (HubFile { repository, revision, .. }, status) = (self.wanted, response.status());
        let why = match (status.as_u16(), header(response, "x-error-code")) {
            (_, Some("RevisionNotFound")) => format!("{repository} has no revision {revision}"),
            (_, Some("GatedRepo")) => format!("{repository} is gated; accept its terms, and set HF_TOKEN"),
            (401 | 403, _) | (_, Some("RepoNotFound")) => match self.token {
                Some(_) => format!("{repository} does not exist, or HF_TOKEN gives no access to it"),
                None => format!("{repository} does not exist, or it needs HF_TOKEN"),
            },
            (404, _) => format!("{repository} has no file {file} at {revision}"),
            _ => return Outage(format!("{host} answered {status}")).into(),
        };
        anyhow!("{host} answered {status}: {why}")
    }

    /// Makes sure that the cache has the file, whole, and gives the name of its blob.
    async fn receive(&self, file: &str, Offer { mut response, hash, size, .. }: Offer) -> Result<String> {
        if let Some(hash) = hash.as_ref().filter(|hash| self.cache.has_blob(hash, size)) {
            return Ok(hash.clone());
        }
        let disk = || format!("cannot write in {}", self.cache);
        let (mut blob, mut digester) = (self.cache.begin_blob().with_context(disk)?, Digester::default());
        let bar = terminal::progress(&format!("Downloading {file}"), size);
        let broke_off = |why: &str| format!("the download of {file} broke off after {} bytes: {why}", bar.position());
        while let Some(chunk) = response.chunk().await.map_err(|error| Outage(broke_off(&cause(&error))))? {
            digester.update(&chunk);
            blob.write_all(&chunk).with_context(disk)?;
            bar.inc(chunk.len() as u64);
            ensure!(size.is_none_or(|size| bar.position() <= size), "{file} is longer than the hub said");
        }
        ensure!(size.is_none_or(|size| bar.position() == size), Outage(broke_off("the connection closed")));
        let digest = digester.finish();
        let sha256 = hex(&digest);
        // A shorter hash is Git's, of a small file.
        let hash = hash.unwrap_or_else(|| sha256.into());
        ensure!(hash.len() < sha256.len() || hash == sha256, "{file} arrived damaged: its SHA-256 is not the hub's");
        self.cache.keep_blob(&blob, &hash).with_context(disk)?;
        Ok(hash)
    }
}

fn hex(digest: &Digest) -> &str {
    digest.as_str().trim_start_matches("sha256:")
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
        }
        for text in ["a/b", "a/b/", "/b/c", "a/b@/c", "a/b@refs/pr/7", "a/b/../c", "a/b@..%2Fx/c", "../b/c"] {
            assert!(HubFile::parse(text).is_err(), "{text}");
        }
    }
}
