//! Polling for changes, which also tells whether the database is there.

use std::time::Duration;

use sqlx::any::AnyConnectOptions;
use sqlx::{AnyConnection, AssertSqlSafe, ConnectOptions, Connection, Executor, FromRow};
use tokio::sync::{Mutex, watch};

use crate::keys::all_keys;
use crate::versions::changed_models;
use crate::{Error, KeyRecord, ModelRecord, Result, STEP_TIMEOUT, Store, within};

/// A database that cannot give one row in this long is down.
const POLL_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Changes {
    /// What to pass to the next call of [`Store::changes_since`].
    pub revision: u64,
    /// True if `models` is the whole catalog, so that any other model is gone.
    pub is_complete: bool,
    pub models: Vec<ModelRecord>,
    /// All of them, if any has changed.
    pub keys: Option<Vec<KeyRecord>>,
}

/// Has a connection of its own, so that a pool which is busy with uploads cannot delay a revocation.
pub(crate) struct Follower {
    options: AnyConnectOptions,
    connection: Mutex<Option<AnyConnection>>,
    /// The revision that was last given out, and its stamp.
    given: Mutex<(u64, Option<i64>)>,
    /// Why the last poll failed.
    outage: watch::Sender<Option<String>>,
}

impl Follower {
    pub fn new(options: AnyConnectOptions) -> Self {
        Self { options, connection: Mutex::default(), given: Mutex::default(), outage: watch::Sender::new(None) }
    }

    /// Waits until the last poll is one that failed.
    pub async fn outage(&self) -> Error {
        let mut outages = self.outage.subscribe();
        let why = outages.wait_for(Option::is_some).await.ok().and_then(|why| why.clone());
        Error::Down(why.unwrap_or_default())
    }

    pub async fn close(&self) {
        if let Some(connection) = self.connection.lock().await.take() {
            // It is closed either way.
            let _ = connection.close().await;
        }
    }

    async fn poll(&self, kept: Option<AnyConnection>, seen: u64) -> Result<(AnyConnection, Revisions)> {
        // A connection that a restart of the database has cut is no sign of an outage now.
        if let Some(mut connection) = kept
            && let Ok(revisions) = revisions(&mut connection, seen).await
        {
            return Ok((connection, revisions));
        }
        let mut connection = self.options.connect().await?;
        let revisions = revisions(&mut connection, seen).await?;
        Ok((connection, revisions))
    }
}

#[derive(Clone, Copy, FromRow)]
struct Revisions {
    revision: i64,
    keys_revision: i64,
    stamp: Option<i64>,
    /// The stamp that the revision which the caller has seen has now.
    seen_stamp: Option<i64>,
}

async fn revisions(connection: &mut AnyConnection, seen: u64) -> Result<Revisions> {
    // Raw, so that it needs no transaction and takes one round trip.
    let select = sqlx::raw_sql(AssertSqlSafe(format!(
        "SELECT c.revision, c.keys_revision, latest.stamp, seen.stamp AS seen_stamp FROM catalog c
         LEFT JOIN revision_stamps latest ON latest.revision = c.revision
         LEFT JOIN revision_stamps seen ON seen.revision = {seen}"
    )));
    Ok(Revisions::from_row(&connection.fetch_one(select).await?)?)
}

impl Revisions {
    /// Whether the database has come from the state that had this revision and stamp, and was not restored since.
    fn follow_from(self, seen: u64, stamp: Option<i64>) -> bool {
        let revision = self.revision as u64;
        self.seen_stamp == stamp && if stamp.is_some() { revision >= seen } else { revision == seen }
    }
}

/// The revisions were read first, so a change that has landed since is given twice, never missed.
async fn changes(connection: &mut AnyConnection, since: u64, revisions: Revisions) -> Result<Changes> {
    let (revision, is_complete) = (revisions.revision as u64, since == 0);
    if revision == since && !is_complete {
        return Ok(Changes { revision, is_complete, models: Vec::new(), keys: None });
    }
    let has_keys = is_complete || revisions.keys_revision as u64 > since;
    let mut transaction = crate::pool::begin(connection).await?;
    let keys = if has_keys { Some(all_keys(&mut transaction).await?) } else { None };
    let models = changed_models(&mut transaction, since).await?;
    transaction.commit().await?;
    Ok(Changes { revision, is_complete, models, keys })
}

impl Store {
    /// What changed after `seen`, which is 0 at first. When nothing has, this reads one row. If the database was
    /// restored since the call that gave `seen`, everything has.
    ///
    /// From when this fails to reach Postgres until it next succeeds, every other call fails at once.
    pub async fn changes_since(&self, seen: u64) -> Result<Changes> {
        let follower = &self.follower;
        let mut kept = follower.connection.lock().await;
        let polled = within(POLL_TIMEOUT, follower.poll(kept.take(), seen)).await;
        if self.single_writer.is_none() {
            follower.outage.send_replace(polled.as_ref().err().map(Error::to_string));
        }
        let (mut connection, revisions) = polled?;
        let mut given = follower.given.lock().await;
        let stamp = if given.0 == seen { given.1 } else { revisions.seen_stamp };
        let since = if revisions.follow_from(seen, stamp) { seen } else { 0 };
        let changes = within(STEP_TIMEOUT, changes(&mut connection, since, revisions)).await?;
        *given = (changes.revision, revisions.stamp);
        *kept = Some(connection);
        Ok(changes)
    }
}
