//! `millrace backup`.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use millrace_store::{Location, copy_sqlite};
use tempfile::{Builder, NamedTempFile};

use super::serve::Stops;
use super::storage::Storage;
use super::terminal::{line, print, size};

#[derive(Args)]
#[command(after_help = "Examples:
  millrace backup models.db
  millrace backup /backups/monday.db --data-dir /var/lib/millrace

The server may be running. To restore, copy FILE into an empty data folder as millrace.db.")]
pub struct Arguments {
    /// The file to make, which must not exist
    file: PathBuf,

    #[command(flatten)]
    storage: Storage,
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        let location = self.storage.location(&self.storage.folder()?)?;
        let Location::Sqlite(store) = &location else {
            bail!("the store is {location}, and this command copies only SQLite; use pg_dump");
        };
        let is_there = store.try_exists().with_context(|| format!("cannot open {location}"))?;
        ensure!(is_there, "there is no store at {}; name the server's folder with --data-dir", store.display());

        let mut stops = Stops::listen()?;
        let bytes = tokio::select! {
            copied = copy(store, &self.file) => {
                copied.with_context(|| format!("cannot back up {location} to {}", self.file.display()))?
            }
            () = stops.next() => bail!("stopped, with no backup made"),
        };
        print(&line(format_args!("Backed up {} to {}", size(bytes), self.file.display())))
    }
}

/// The file gets its name only once it is whole and on disk. Gives its size.
async fn copy(store: &Path, file: &Path) -> Result<u64> {
    let file = std::path::absolute(file)?;
    ensure!(file.symlink_metadata().is_err(), "it exists already; name a new file");
    let folder = file.parent().context("it is a folder")?;
    // Dropping it deletes the copy, and the journal that SQLite puts beside that.
    let scratch =
        Builder::new().prefix(".millrace-backup-").permissions(Permissions::from_mode(0o700)).tempdir_in(folder)?;
    let partial = NamedTempFile::new_in(&scratch)?;
    copy_sqlite(store, partial.path()).await?;
    partial.as_file().sync_all()?;
    let whole = partial.persist_noclobber(&file).map_err(|failure| failure.error)?;
    File::open(folder)?.sync_all()?;
    Ok(whole.metadata()?.len())
}
