//! Owns the one poll of the store, and hands its changes to the parts that keep a copy: the keys and the catalog.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use millrace_store::{Changes, Store};
use parking_lot::RwLock;
use tokio::sync::{Mutex, Notify, watch};

use crate::error::Result;
use crate::metrics::Metrics;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A reader waits for news until the store has been silent for so long, and then answers from memory. A store that is
/// only busy must not make another replica's new model or key look absent.
const LONGEST_SILENCE: Duration = Duration::from_secs(3);
/// The least that a reader waits, however long the store has been silent.
const LEAST_PATIENCE: Duration = Duration::from_millis(250);
/// A restore fills the tables one by one and raises no revision, so the whole catalog is read again from time to time:
/// soon after any sign of one, and then ever less often.
const FIRST_REREAD: Duration = Duration::from_secs(1);
const LONGEST_REREAD: Duration = Duration::from_secs(60);

pub(crate) trait Subscriber: Send + Sync {
    /// Takes its own part of the changes, and says whether those who watch the feed should hear of it.
    fn apply(&self, changes: &mut Changes) -> bool;
}

#[derive(Clone, Copy)]
struct Poll {
    began: Instant,
    ended: Instant,
    succeeded: bool,
}

/// How far the store has been read.
struct Progress {
    revision: u64,
    read_whole_at: Instant,
    reread_after: Duration,
}

pub struct Feed {
    store: Store,
    metrics: Arc<Metrics>,
    subscribers: RwLock<Vec<Weak<dyn Subscriber>>>,
    /// Locked for the length of a sync, so that changes are applied in order.
    progress: Mutex<Progress>,
    poll_now: Notify,
    last_poll: watch::Sender<Poll>,
    changed: watch::Sender<()>,
}

impl Feed {
    pub fn new(store: Store, metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self {
            store,
            metrics,
            subscribers: RwLock::default(),
            progress: Mutex::new(Progress { revision: 0, read_whole_at: Instant::now(), reread_after: Duration::ZERO }),
            poll_now: Notify::new(),
            last_poll: watch::Sender::new(Poll { began: Instant::now(), ended: Instant::now(), succeeded: true }),
            changed: watch::Sender::new(()),
        })
    }

    /// Subscribers get each change in the order that they subscribed.
    pub(crate) fn subscribe(&self, subscriber: Weak<dyn Subscriber>) {
        self.subscribers.write().push(subscriber);
    }

    pub(crate) fn watch(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Waits for a poll that begins after this call, unless the store is down or silent. Any number of callers share one.
    pub async fn catch_up(&self) {
        let (asked, mut polls) = (Instant::now(), self.last_poll.subscribe());
        let mut last = *polls.borrow_and_update();
        if last.succeeded {
            self.poll_now.notify_one();
        }
        while last.succeeded && last.began < asked {
            let until = (last.ended + LONGEST_SILENCE).max(asked + LEAST_PATIENCE);
            if tokio::time::timeout_at(until.into(), polls.changed()).await.is_err() {
                return;
            }
            last = *polls.borrow_and_update();
        }
    }

    pub(crate) async fn catch_up_within(&self, patience: Duration) {
        let (asked, mut polls) = (Instant::now(), self.last_poll.subscribe());
        if polls.borrow().succeeded {
            self.poll_now.notify_one();
            let _ = tokio::time::timeout(patience, polls.wait_for(|poll| poll.began >= asked)).await;
        }
    }

    /// Polls the store for ever.
    pub async fn follow(&self) {
        loop {
            let _ = tokio::time::timeout(POLL_INTERVAL, self.poll_now.notified()).await;
            let (began, outcome) = (Instant::now(), self.poll().await);
            let previous =
                self.last_poll.send_replace(Poll { began, ended: Instant::now(), succeeded: outcome.is_ok() });
            match outcome {
                Err(error) if previous.succeeded => tracing::warn!(%error, "serving loaded models from memory"),
                Ok(()) if !previous.succeeded => tracing::info!("the store is back"),
                _ => {}
            }
        }
    }

    /// Reads a change that this server has just made. If that fails, the next poll will bring it.
    pub async fn read_back(&self) {
        if let Err(error) = self.sync().await {
            tracing::warn!(%error, "could not read back a change");
        }
    }

    /// Reads whatever has changed in the store.
    pub async fn sync(&self) -> Result<()> {
        self.read(&mut *self.progress.lock().await, false).await
    }

    /// The changes are read first, so that whatever else a reread finds is a sign of a restore.
    async fn poll(&self) -> Result<()> {
        let mut progress = self.progress.lock().await;
        self.read(&mut progress, false).await?;
        if progress.read_whole_at.elapsed() >= progress.reread_after {
            self.read(&mut progress, true).await?;
        }
        Ok(())
    }

    async fn read(&self, progress: &mut Progress, is_reread: bool) -> Result<()> {
        let changes = self.store.changes_since(if is_reread { 0 } else { progress.revision }).await;
        self.metrics.store_up.set(changes.is_ok().into());
        let changes = changes.inspect_err(|_| progress.reread_after = Duration::ZERO)?;
        let (is_complete, has_moved) = (changes.is_complete, changes.revision != progress.revision);
        progress.revision = changes.revision;
        let has_changed = self.apply(changes);
        if is_complete {
            let longer = (2 * progress.reread_after).clamp(FIRST_REREAD, LONGEST_REREAD);
            progress.reread_after = if is_reread && (has_moved || !has_changed) { longer } else { FIRST_REREAD };
            progress.read_whole_at = Instant::now();
        }
        if has_changed {
            self.changed.send_replace(());
        }
        Ok(())
    }

    fn apply(&self, mut changes: Changes) -> bool {
        let mut has_changed = false;
        for subscriber in self.subscribers.read().iter().filter_map(Weak::upgrade) {
            has_changed |= subscriber.apply(&mut changes);
        }
        has_changed
    }
}
