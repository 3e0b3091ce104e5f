//! Making the data folder, and keeping what it holds from other users.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// All that a server keeps in its folder.
const FOLDERS: [&str; 6] = ["cache", "cache.kernels", "cache.owners", "cache.plans", "huggingface", "served"];
const FILES: [&str; 7] = [
    "millrace.db",
    "millrace.db-journal",
    "millrace.db-shm",
    "millrace.db-wal",
    "millrace.db.lock",
    "running.lock",
    "starting.lock",
];

const GROUP_AND_OTHERS: u32 = 0o077;
const ANYONE_WRITES: u32 = 0o002;
const STICKY: u32 = 0o1000;

/// A folder that is another user's, or holds other things too, keeps its mode: only the server's part is made private.
/// Uploads are spooled to files that have no name.
pub fn prepare(folder: &Path) -> Result<()> {
    anyhow::ensure!(!folder.is_file(), "cannot create --data-dir {}: it is a file; name a folder", folder.display());
    create(folder).with_context(|| format!("cannot create --data-dir {}", folder.display()))?;
    tempfile::tempfile_in(folder).with_context(|| format!("cannot write in --data-dir {}", folder.display()))?;
    make_private(folder).with_context(|| format!("cannot make --data-dir {} private", folder.display()))
}

fn create(folder: &Path) -> io::Result<()> {
    folder.parent().map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn make_private(folder: &Path) -> Result<()> {
    let user = rustix::process::geteuid().as_raw();
    let about = fs::metadata(folder)?;
    let is_ours = about.uid() == user && about.mode() & STICKY == 0 && holds_nothing_else(folder);
    let is_private = about.mode() & GROUP_AND_OTHERS == 0 || (is_ours && restrict(folder, &about).is_ok());
    if !is_private {
        // Made later, they would take the umask's mode.
        FOLDERS.iter().try_for_each(|name| create(&folder.join(name)).context(*name))?;
    }
    for name in FOLDERS.iter().chain(&FILES) {
        let path = folder.join(name);
        let (Ok(link), Ok(entry)) = (fs::symlink_metadata(&path), fs::metadata(&path)) else { continue };
        // Where anyone may write, a stranger could have put it there in order to read it later.
        let is_planted = about.mode() & ANYONE_WRITES != 0 && ![user, about.uid(), 0].contains(&link.uid());
        ensure!(!is_planted, "anyone may write in it, and {name} there is another user's; choose another folder");
        // Some volumes have no modes of their own, or give every file one owner.
        if let (Err(error), false) = (restrict(&path, &entry), is_private) {
            tracing::warn!("other users may be able to read {}, whose mode cannot be set: {error}", path.display());
        }
    }
    Ok(())
}

fn holds_nothing_else(folder: &Path) -> bool {
    let is_expected = |name: &OsStr| FOLDERS.iter().chain(&FILES).chain(&["lost+found"]).any(|it| name == *it);
    fs::read_dir(folder).is_ok_and(|mut entries| entries.all(|it| it.is_ok_and(|it| is_expected(&it.file_name()))))
}

fn restrict(path: &Path, about: &Metadata) -> io::Result<()> {
    match about.mode() & GROUP_AND_OTHERS {
        0 => Ok(()),
        _ => fs::set_permissions(path, Permissions::from_mode(about.mode() & !GROUP_AND_OTHERS)),
    }
}
