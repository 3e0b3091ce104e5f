//! Models, blobs, plans, keys and leases in SQL: Postgres for replicas, SQLite for one node, behind one set of queries.
//!
//! The schema, with the reasons for it, is in `migrations/`. Settings, signatures and plans are opaque here.

#![forbid(unsafe_code)]

mod blobs;
mod calls;
mod collect;
mod connect;
mod content;
mod error;
mod follow;
mod keys;
mod members;
mod plans;
mod pool;
mod postgres;
mod publish;
mod schema;
mod served;
mod sqlite;
mod traffic;
mod uploads;
mod versions;

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use blobs::BlobReader;
pub use calls::Pin;
pub use collect::Collected;
pub use connect::Location;
pub use content::{Blob, Content, Digest, Digester};
pub use error::{Error, Result};
pub use follow::Changes;
pub use keys::KeyRecord;
pub use members::{LeaseRecord, NodeRecord, SidecarRecord};
pub use plans::StoredPlan;
pub use postgres::PostgresUrl;
pub use publish::{Duplicates, NewVersion, Published};
pub use served::{ServedFiles, UnrecordedDeletions};
pub use sqlite::copy_sqlite;
pub use traffic::TrafficShares;
pub use uploads::UploadRecord;
pub use versions::{ModelRecord, VersionRecord};

/// A pool of connections to one database. Clones share it.
#[derive(Clone)]
pub struct Store {
    pool: pool::Pool,
    follower: Arc<follow::Follower>,
    /// The ids of blobs that this process leased for uploads which then failed.
    abandoned: Arc<parking_lot::Mutex<Vec<String>>>,
    /// Only SQLite has one.
    single_writer: Option<Arc<sqlite::Writer>>,
    /// SQLite's checkpoints, or the tunnel to Postgres. They stop with the last clone.
    _tasks: Arc<tokio::task::JoinSet<()>>,
}

/// The longest that one step may take, so that a database which stops answering fails its callers.
const STEP_TIMEOUT: Duration = Duration::from_secs(60);

impl Store {
    async fn read<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            outage = self.follower.outage() => Err(outage),
            outcome = within(STEP_TIMEOUT, step) => outcome,
        }
    }

    async fn write<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let _turn = match &self.single_writer {
            Some(writer) => Some(writer.take_turn().await),
            None => None,
        };
        self.read(step).await
    }

    /// Closes every connection, once the work on it is done.
    pub async fn close(&self) {
        self.follower.close().await;
        self.pool.close().await;
    }
}

async fn within<T>(limit: Duration, step: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, step).await.map_err(|_| Error::Timeout(limit))?
}

fn to_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

fn from_millis(millis: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis.max(0) as u64)
}
