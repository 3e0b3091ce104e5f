//! One repository's downloads, laid out as Hugging Face's own clients lay them out, so that both use one copy.
//!
//! `blobs/HASH` holds a file, `snapshots/COMMIT/PATH` links to it, and `refs/REVISION` holds a commit.
//! `.no_exist/COMMIT/PATH` says that there is no such file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use millrace_engine::host;

/// A Git object's name or a SHA-256. Nothing else that a hub sends is used in a path.
pub fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub struct HubCache(PathBuf);

/// A download in progress.
pub struct PartialBlob {
    pub file: File,
    /// Where a later run finds it. With none, it vanishes however the process ends.
    path: Option<PathBuf>,
}

impl PartialBlob {
    pub fn discard(self) -> io::Result<()> {
        self.path.as_ref().map_or(Ok(()), fs::remove_file)
    }
}

impl HubCache {
    /// In the first of the folders that can be made.
    pub fn open(repository: &str, folders: [Option<&Path>; 2]) -> Result<Self> {
        let usable = folders.into_iter().flatten().find(|folder| fs::create_dir_all(folder).is_ok());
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

    /// Takes up what an earlier run left of this blob. If another process is at work on that, this one downloads a copy
    /// of its own, so that neither waits for the other.
    pub fn begin_blob(&self, hash: Option<&str>) -> io::Result<PartialBlob> {
        let folder = self.0.join("blobs");
        fs::create_dir_all(&folder)?;
        // Not `HASH.incomplete`, which other clients write under a lock of their own.
        let path = hash.map(|hash| folder.join(format!("{hash}.millrace.incomplete")));
        match path.as_deref().and_then(open_alone) {
            Some(file) => Ok(PartialBlob { file, path }),
            None => Ok(PartialBlob { file: tempfile::tempfile_in(folder)?, path: None }),
        }
    }

    pub fn keep_blob(&self, partial: PartialBlob, hash: &str) -> io::Result<()> {
        partial.file.sync_all()?;
        match &partial.path {
            Some(path) => fs::rename(path, self.blob(hash)),
            None => host::name_file(&partial.file, &self.blob(hash)),
        }
    }

    pub fn unwritable(&self) -> String {
        format!("cannot write in {self}")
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

    pub fn unlink(&self, commit: &str, file: &str) -> io::Result<()> {
        let path = self.snapshot(commit, file);
        if path.is_symlink() { fs::remove_file(path) } else { Ok(()) }
    }

    /// Does nothing if the snapshot has the file, which a mark would hide from other clients.
    pub fn note_absent(&self, commit: &str, file: &str) -> io::Result<()> {
        let mark = self.absence(commit, file);
        if mark.exists() || self.snapshot(commit, file).exists() {
            Ok(())
        } else {
            make_parent(&mark).and_then(|_| fs::write(&mark, ""))
        }
    }

    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).is_file()
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.0.join(".no_exist").join(commit).join(file)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.0.join("blobs").join(hash)
    }
}

/// Opens or makes a file, and locks it until it is closed.
fn open_alone(path: &Path) -> Option<File> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path).ok()?;
    file.try_lock().ok()?;
    // The lock's last holder may have renamed or removed the file since it was opened here.
    (file.metadata().ok()?.ino() == path.symlink_metadata().ok()?.ino()).then_some(file)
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
