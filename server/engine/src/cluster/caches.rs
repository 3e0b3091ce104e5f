//! The caches that this node keeps as a rank, for drivers on any node: finding, evicting and freeing them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use millrace_collectives::member::{Group, Work};
use millrace_collectives::proto::cache_use::Purpose;
use millrace_runtime::Resident;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::Cluster;
use super::rank_cache::RankCache;
use crate::devices::Runnable;
use crate::error::{Error, Result};
use crate::loading::Loaded;
use crate::memory::{Evictable, Idle};

/// A cache is freed when its driver has said nothing for so long.
pub(super) const LEASE: Duration = Duration::from_secs(30);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// By id and rank.
#[derive(Default)]
pub(super) struct Caches(Mutex<HashMap<(u64, usize), Arc<Entry>>>);

struct Entry {
    group: Weak<Group>,
    heard: Mutex<Instant>,
    /// A step holds it until it has ended on this rank, which may be just after the driver has sent the next.
    cache: Arc<tokio::sync::Mutex<RankCache>>,
}

/// A step's hold on its cache.
pub(super) struct OpenCache(Arc<Entry>, OwnedMutexGuard<RankCache>);

impl OpenCache {
    pub fn close(mut self, steps: &Loaded) {
        self.1.hold_weights(steps);
        *self.0.heard.lock() = Instant::now();
    }
}

impl Entry {
    async fn lock(&self) -> OwnedMutexGuard<RankCache> {
        *self.heard.lock() = Instant::now();
        self.cache.clone().lock_owned().await
    }

    fn is_abandoned(&self) -> bool {
        let has_lapsed = self.heard.lock().elapsed() > LEASE && self.cache.try_lock().is_ok();
        has_lapsed || self.group.upgrade().is_none_or(|group| group.has_ended())
    }
}

impl Evictable for Entry {
    fn idle(&self) -> Option<Idle> {
        self.cache.try_lock().is_ok_and(|cache| cache.is_evictable()).then_some(Idle::Pages)
    }

    fn evict(&self) {
        self.cache.try_lock().into_iter().filter(|cache| cache.is_evictable()).for_each(|mut cache| cache.evict());
    }
}

impl Cluster {
    /// Readies a rank's cache for a step, and adds the page tables to its inputs.
    pub(super) async fn open_cache(
        &self,
        group: &Arc<Group>,
        rank: usize,
        (steps, model): (&Loaded, &Arc<Runnable>),
        work: &mut Work,
    ) -> Result<(OpenCache, Arc<Resident>)> {
        let how = work.cache.as_ref().ok_or_else(|| Error::invalid("the step names no cache"))?;
        let device = self.runner.scheduler.choose_for_cache(steps, Some(group.device(rank)))?;
        let new = || {
            let entry =
                Arc::new(Entry { group: Arc::downgrade(group), heard: Instant::now().into(), cache: Arc::default() });
            device.own_ledger().may_evict(Arc::downgrade(&entry) as _);
            entry
        };
        let entry = self.caches.0.lock().entry((how.id, rank)).or_insert_with(new).clone();
        let mut cache = entry.lock().await;
        let resident = cache.prepare(device, (steps, model), how, &mut work.inputs)?;
        Ok((OpenCache(entry, cache), resident))
    }

    /// Pauses or closes a rank's cache, if it has that one.
    pub(super) async fn take_notice(&self, rank: usize, work: &Work) {
        let Some(how) = &work.cache else { return };
        if how.purpose() == Purpose::Close {
            let closed = self.caches.0.lock().remove(&(how.id, rank));
            return free(closed).await;
        }
        let entry = self.caches.0.lock().get(&(how.id, rank)).cloned();
        if let Some(entry) = entry {
            entry.lock().await.pause(how);
            self.ledger.wake();
        }
    }
}

/// Freeing a GPU's memory waits for that GPU.
async fn free(entries: impl Send + 'static) {
    let _ = tokio::task::spawn_blocking(move || drop(entries)).await;
}

pub(super) async fn free_abandoned(cluster: Arc<Cluster>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let abandoned: Vec<_> = cluster.caches.0.lock().extract_if(|_, entry| entry.is_abandoned()).collect();
        if !abandoned.is_empty() {
            free(abandoned).await;
        }
    }
}
