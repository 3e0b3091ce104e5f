//! The SQLite file: making it, keeping it whole without its write-ahead log, and copying it.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sqlx::any::AnyConnectOptions;
use sqlx::{AnyConnection, AnyPool, Connection};
use tokio::sync::{Mutex, MutexGuard, Notify};

use crate::connect::{self, connect};
use crate::{Error, Result, schema};

/// The cache is small, since each connection has one and blobs would only pass through it.
pub(crate) const SESSION: &str = "PRAGMA synchronous = FULL; PRAGMA busy_timeout = 30000;
    PRAGMA journal_size_limit = 16777216; PRAGMA cache_size = -512";
/// Large pages suit blobs. The first two can be chosen only while the file is empty.
const NEW_FILE: &str = "PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL";
/// The writes of one upload share a checkpoint.
const CHECKPOINT_DELAY: Duration = Duration::from_millis(100);

fn text(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| Error::Location("the path is not valid UTF-8".into()))
}

/// They open the file, and never create it.
pub(crate) fn options(path: &Path) -> Result<AnyConnectOptions> {
    connect::options(&format!("sqlite:{}?mode=rw", utf8_percent_encode(text(path)?, NON_ALPHANUMERIC)))
}

/// Makes the file if there is none, and keeps other processes from migrating it while the lock is held.
pub(crate) async fn create_and_lock(path: &Path) -> Result<File> {
    let path = path.to_owned();
    let locked = tokio::task::spawn_blocking(move || {
        // SQLite gives its other files the database's mode.
        let create = |path: &Path| OpenOptions::new().append(true).create(true).mode(0o600).open(path);
        let lock = create(&path.with_added_extension("lock"))?;
        lock.lock()?;
        // Opening and closing a database that is in use would drop this process's locks on it.
        if !path.try_exists()? {
            create(&path)?;
        }
        Ok(lock)
    });
    locked.await.map_err(io::Error::other)?
}

pub(crate) async fn set_up_file(connection: &mut AnyConnection) -> Result<()> {
    let journal: String = sqlx::query_scalar("PRAGMA journal_mode").fetch_one(&mut *connection).await?;
    if journal != "wal" {
        sqlx::raw_sql(NEW_FILE).execute(connection).await?;
    }
    Ok(())
}

/// SQLite has one writer, and makes the others poll. Queueing here instead is fair and has no timeout.
#[derive(Default)]
pub(crate) struct Writer {
    turn: Mutex<()>,
    has_written: Notify,
}

impl Writer {
    pub async fn take_turn(&self) -> MutexGuard<'_, ()> {
        let turn = self.turn.lock().await;
        self.has_written.notify_one();
        turn
    }

    /// Left to itself, SQLite keeps up to a thousand pages only in its log, and a copy of the database lacks them.
    pub async fn checkpoint_after_writes(self: Arc<Self>, pool: AnyPool) {
        while !pool.is_closed() {
            tokio::time::sleep(CHECKPOINT_DELAY).await;
            // A reader of an older snapshot, such as a backup, holds pages back until it is done.
            if self.checkpoint(&pool).await.is_ok_and(|is_complete| is_complete) {
                self.has_written.notified().await;
            }
        }
    }

    async fn checkpoint(&self, pool: &AnyPool) -> sqlx::Result<bool> {
        let _turn = self.turn.lock().await;
        let (busy, logged, copied): (i64, i64, i64) = sqlx::query_as("PRAGMA wal_checkpoint").fetch_one(pool).await?;
        Ok(busy == 0 && logged == copied)
    }
}

/// Copies one snapshot of a store into an empty file, at an absolute path. The store may be in use, and is not held up.
pub async fn copy_sqlite(store: &Path, into: &Path) -> Result<()> {
    let mut connection = connect(&options(store)?).await?;
    if !schema::exists(&mut connection).await? {
        return Err(Error::Location("it is not a Millrace store".into()));
    }
    sqlx::query("VACUUM INTO $1").bind(text(into)?).execute(&mut connection).await?;
    Ok(connection.close().await?)
}
