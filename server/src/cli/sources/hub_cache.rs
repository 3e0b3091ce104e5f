//! One repository's downloads, laid out as Hugging Face's own clients lay them out, so that both use one copy.
//!
//! `blobs/HASH` holds a file, `snapshots/COMMIT/PATH` links to it, and `refs/REVISION` holds a commit.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::host;

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// `HF_HOME`, or its default.
pub fn home() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

/// A Git object's name or a SHA-256. Nothing else that a hub sends is used in a path.
pub fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub struct HubCache(PathBuf);

impl HubCache {
    pub fn open(repository: &str, spare: Option<&Path>) -> Result<Self> {
        let chosen = variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
        let usable = [chosen.as_deref(), spare].into_iter().flatten().find(|it| fs::create_dir_all(it).is_ok());
        let folder = usable.context("cannot make a folder for downloads; set HF_HOME to one that is writable")?;
        Ok(Self(folder.join(format!("models--{}", repository.replace('/', "--")))))
    }

    /// The commit that a revision named when it was last downloaded.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let recorded = fs::read_to_string(self.0.join("refs").join(revision)).unwrap_or_else(|_| revision.into());
        Some(recorded.trim().to_owned()).filter(|commit| is_hash(commit))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.0.join("refs").join(revision);
        let mut file = tempfile::NamedTempFile::new_in(make_parent(&path)?)?;
        file.write_all(commit.as_bytes())?;
        file.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
        Ok(file.persist(path).map(drop)?)
    }

    pub fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.0.join("snapshots").join(commit).join(file)
    }

    pub fn has_blob(&self, hash: &str, size: Option<u64>) -> bool {
        self.blob(hash).metadata().is_ok_and(|found| size.is_none_or(|size| size == found.len()))
    }

    /// It has no name, so it vanishes however the process ends.
    pub fn begin_blob(&self) -> io::Result<File> {
        tempfile::tempfile_in(make_parent(&self.blob("any"))?)
    }

    pub fn keep_blob(&self, file: &File, hash: &str) -> io::Result<()> {
        file.sync_all()?;
        host::name_file(file, &self.blob(hash))
    }

    pub fn link(&self, commit: &str, file: &str, hash: &str) -> io::Result<()> {
        let path = self.snapshot(commit, file);
        let target = PathBuf::from(format!("{}blobs/{hash}", "../".repeat(Path::new(file).iter().count() + 1)));
        if path.read_link().is_ok_and(|present| present == target) {
            return Ok(());
        }
        let link =
            tempfile::Builder::new().make_in(make_parent(&path)?, |at| std::os::unix::fs::symlink(&target, at))?;
        Ok(link.persist(path)?)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.0.join("blobs").join(hash)
    }
}

fn make_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map(|()| parent)
}

impl std::fmt::Display for HubCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.display().fmt(f)
    }
}
