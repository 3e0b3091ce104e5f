//! A cache that a group's ranks keep, as the node that drives its steps sees it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_collectives::PATIENCE;
use millrace_collectives::member::{Done, Group, Work};
use millrace_collectives::proto::cache_use::Purpose;
use millrace_collectives::proto::{CacheUse, PageTables};
use millrace_generation::Step;
use millrace_ir::step::PAGES;

use super::Cluster;
use super::caches::LEASE;
use super::groups::cannot_run;
use super::tables::Sent;
use crate::catalog::Version;
use crate::error::{Error, Result};
use crate::scheduler::Finished;

/// How often a driver whose group is retired asks for another.
const MOVE_INTERVAL: Duration = Duration::from_secs(1);
/// For so long, a group that has failed or could not load is taken only if any other request would take it too.
const AVOIDED_FOR: Duration = Duration::from_secs(90);

impl Cluster {
    /// The groups that a request which generates may go to, with the one that any other request would take first.
    pub(crate) async fn groups_for_cache(&self, version: &Arc<Version>) -> Result<Vec<Arc<Group>>> {
        let (first, lately) = (self.group(version).await?, Instant::now().checked_sub(AVOIDED_FOR));
        let mut groups = self.groups(version).await?;
        let has_failed =
            |group: &Group| group.is_retired() || lately.is_some_and(|since| group.has_failed_since(since));
        groups.retain(|group| !Arc::ptr_eq(group, &first) && !has_failed(group));
        groups.insert(0, first);
        Ok(groups)
    }
}

/// One use is in flight at a time.
pub(crate) struct SharedCache {
    cluster: Arc<Cluster>,
    version: Arc<Version>,
    group: Arc<Group>,
    max_pages: u32,
    id: u64,
    serial: u64,
    sent: Sent,
    /// Until a use that names them has succeeded.
    released: BTreeSet<u32>,
    /// When the ranks were told that it is paused, unless it has had a step since.
    paused: Option<Instant>,
    tried_moving: Option<Instant>,
}

impl SharedCache {
    pub fn new(cluster: &Arc<Cluster>, version: &Arc<Version>, group: Arc<Group>, max_pages: u32) -> Self {
        let (cluster, version, id, sent) = (cluster.clone(), version.clone(), fastrand::u64(..), Sent::new());
        let (serial, released, paused, tried_moving) = Default::default();
        Self { cluster, version, group, max_pages, id, serial, sent, released, paused, tried_moving }
    }

    /// Why no more steps can run.
    pub fn failure(&self) -> Option<Error> {
        self.group.has_ended().then(|| cannot_run(&self.version, self.group.why_ended()))
    }

    pub fn is_retired(&self) -> bool {
        self.group.is_retired()
    }

    /// Has new requests avoid the group.
    pub fn note_failure(&self) {
        self.group.note_failure();
    }

    /// Whether it is worth keeping for requests to come.
    pub fn has_future(&self) -> bool {
        !self.is_retired() && self.tried_moving.is_none() && !self.version.is_deleted()
    }

    /// The ranks hear of it with the next use.
    pub fn release(&mut self, pages: impl IntoIterator<Item = u32>) {
        self.released.extend(pages);
    }

    /// `work` has all the inputs of `step`. It fails as overloaded or too large if a rank has no room for it.
    pub async fn run(&mut self, step: &Step, mut work: Work) -> Result<Finished> {
        work.inputs.retain(|(name, _)| name != PAGES);
        let tables = self.sent.advance(self.serial + 1, &step.members, &step.pages, step.pages_shape[1]);
        let began = Instant::now();
        self.paused = None;
        let done = self.send(Purpose::Step, Some(tables), work).await;
        // Some ranks may have had these tables, and others not.
        let Done { outputs, ran, memory } = done.inspect_err(|_| self.sent = Sent::new())?;
        let charge = *memory.and_then(|memory| memory.downcast().ok()).expect("it is what was admitted");
        Ok(Finished { outputs, charge, queued: began.elapsed().saturating_sub(ran), ran })
    }

    /// While there are no steps, passes on the released pages, lets ranks evict the rest, and renews their lease.
    pub async fn pause(&mut self) {
        let is_due = self.paused.is_none_or(|since| since.elapsed() > LEASE / 3) || !self.released.is_empty();
        if is_due && self.serial > 0 && self.notify(Purpose::Pause).await {
            self.paused = Some(Instant::now());
        }
    }

    /// Frees it on every rank. The next step begins a new one.
    pub async fn close(&mut self) {
        // If they do not hear, the lease runs out.
        if self.serial > 0 {
            self.notify(Purpose::Close).await;
        }
        (self.id, self.serial, self.sent) = (fastrand::u64(..), 0, Sent::new());
        self.released.clear();
    }

    /// Leaves a retired group, as one is when a node of it is stopping, if there is another. Says whether it did.
    pub async fn move_on(&mut self) -> bool {
        if !self.is_retired() || self.tried_moving.is_some_and(|tried| tried.elapsed() < MOVE_INTERVAL) {
            return false;
        }
        let next = self.cluster.group(&self.version).await;
        self.tried_moving = Some(Instant::now());
        let Some(next) = next.ok().filter(|next| !next.is_retired()) else { return false };
        // The old ranks may have let go of the epoch, and then free the cache by themselves.
        (self.group, self.serial) = (next, 0);
        self.close().await;
        true
    }

    async fn notify(&mut self, purpose: Purpose) -> bool {
        let work = Work { timeout: PATIENCE, ..Work::default() };
        !self.group.has_ended() && self.send(purpose, None, work).await.is_ok()
    }

    async fn send(&mut self, purpose: Purpose, tables: Option<PageTables>, mut work: Work) -> Result<Done> {
        self.serial += 1;
        let (Self { cluster, group, id, serial, max_pages, .. }, purpose) = (&*self, purpose.into());
        let released = self.released.iter().copied().collect();
        work.cache = Some(CacheUse { purpose, id: *id, serial: *serial, max_pages: *max_pages, released, tables });
        let done = match group.is_here(0) {
            true => cluster.lead(group, work, &mut cluster.ledger.nothing()).await?,
            false => {
                let done = group.pass_on(&work, |bytes| cluster.admit_outputs(bytes, 0)).await?;
                done.ok_or_else(|| group.why_ended())?
            }
        };
        self.released.clear();
        Ok(done)
    }
}
