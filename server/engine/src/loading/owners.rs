//! Which versions each cached file was made for, so that it can be deleted with the last of them.
//!
//! An empty file `KEY.OWNER` says so. It is on disk because the versions may never be loaded again.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::files::{FileCache, remove};

/// Keeps an upload's files while it is not yet a version.
pub struct Claim(#[expect(dead_code, reason = "it counts while it is held")] Arc<str>);

pub struct Owners {
    folder: PathBuf,
    claims: Mutex<Vec<Weak<str>>>,
}

impl Owners {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, claims: Mutex::default() }
    }

    pub fn claim(&self, owner: &str) -> Claim {
        let (claim, mut claims) = (Arc::from(owner), self.claims.lock());
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&claim));
        Claim(claim)
    }

    /// Call it before the file is made.
    pub fn add(&self, key: &str, owner: &str) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        File::create(self.folder.join(format!("{key}.{owner}"))).map(drop)
    }

    /// Deletes the files that have no owner which is claimed or `stored`.
    pub fn delete_unowned(&self, files: &FileCache, stored: impl FnOnce() -> HashSet<String>) -> io::Result<()> {
        // In this order, an upload that is under way is never missed.
        let mut unowned = files.keys()?;
        fs::create_dir_all(&self.folder)?;
        let records = fs::read_dir(&self.folder)?.collect::<io::Result<Vec<_>>>()?;
        let claimed: Vec<Arc<str>> = self.claims.lock().iter().filter_map(Weak::upgrade).collect();
        let stored = stored();

        let lives = |owner: &str| stored.contains(owner) || claimed.iter().any(|claim| **claim == *owner);
        for record in records {
            match record.file_name().to_str().and_then(|name| name.rsplit_once('.')) {
                Some((key, owner)) if lives(owner) => _ = unowned.remove(key),
                _ => remove(&record.path()),
            }
        }
        unowned.iter().for_each(|key| files.delete(key));
        Ok(())
    }
}
