//! Owns the share of memory that requests' inputs may take, so that they leave room to run them.
//!
//! A request either takes more at once, or waits for all that it needs while it holds nothing.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::{Charge, Evictable, Idle, Ledger};
use crate::error::{Code, Error, Result};
use crate::host;

/// So much of each request is outside the share, so that large requests never hold up small ones.
const SMALL_BYTES: usize = 64 << 10;
const PERMIT_BYTES: usize = 4 << 10;
/// Bodies may take this much of the disk, or as much as the memory limit if that is more.
const DISK_BYTES: usize = 4 << 30;
/// What bodies that are too small to be worth a file may hold, together, on no ledger.
const UNCOUNTED_BYTES: usize = 2 << 20;
/// How long a request waits for the share before bodies that are still arriving must give theirs up.
const EVICTION_INTERVAL: Duration = Duration::from_millis(100);
const WHAT: &str = "the request's inputs";

pub struct InputAdmission {
    ledger: Arc<Ledger>,
    /// A quarter of the limit.
    share: Arc<Semaphore>,
    /// A request counts for no more than this. So one of any size can be admitted, beside smaller ones.
    most_permits: usize,
    /// Where bodies go that find no room.
    pub(super) folder: PathBuf,
    disk: Arc<Semaphore>,
    disk_bytes: usize,
    files: Arc<Semaphore>,
    uncounted: Arc<Semaphore>,
    /// Whether a body has waited for its client, in memory, since the last eviction.
    has_idle_bodies: AtomicBool,
    eviction: Notify,
}

impl InputAdmission {
    pub fn new(ledger: Arc<Ledger>, folder: &Path) -> Arc<Self> {
        let permits = ledger.limit() / 4 / PERMIT_BYTES;
        let disk_bytes = ledger.limit().clamp(DISK_BYTES, Semaphore::MAX_PERMITS);
        let admission = Arc::new(Self {
            share: Arc::new(Semaphore::new(permits)),
            most_permits: (permits / 4 * 3).min(u32::MAX as usize),
            folder: folder.into(),
            disk: Arc::new(Semaphore::new(disk_bytes)),
            disk_bytes,
            files: Arc::new(Semaphore::new((host::raise_open_file_limit() / 8).min(1 << 20) as usize)),
            uncounted: Arc::new(Semaphore::new(UNCOUNTED_BYTES)),
            has_idle_bodies: AtomicBool::new(false),
            eviction: Notify::new(),
            ledger,
        });
        admission.ledger.may_evict(Arc::downgrade(&admission) as _);
        admission
    }

    /// Waits, in order of arrival, until there is room for all of `bytes`.
    pub async fn admit(self: &Arc<Self>, bytes: usize) -> Result<InputCharge> {
        self.check_could_fit(bytes)?;
        let admitted = async {
            let share = tokio::select! {
                biased;
                share = self.share.clone().acquire_many_owned(self.permits_for(bytes) as u32) => share.ok(),
                never = self.keep_evicting() => match never {},
            };
            Ok(InputCharge { charge: self.ledger.take(bytes, WHAT).await?, share, admission: self.clone() })
        };
        timeout(self.ledger.patience(), admitted).await.unwrap_or_else(|_| Err(self.ledger.no_room(WHAT)))
    }

    pub fn check_could_fit(&self, bytes: usize) -> Result<()> {
        self.ledger.check_could_fit(bytes, WHAT)
    }

    pub(super) fn nothing(self: &Arc<Self>) -> InputCharge {
        InputCharge { charge: self.ledger.nothing(), admission: self.clone(), share: None }
    }

    pub(super) fn share_bytes(&self) -> usize {
        self.ledger.limit() / 4
    }

    pub(super) fn take_disk(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let permits = u32::try_from(bytes).ok().and_then(|bytes| self.disk.clone().try_acquire_many_owned(bytes).ok());
        permits.ok_or_else(too_many_waiting)
    }

    pub(super) fn take_file(&self) -> Result<OwnedSemaphorePermit> {
        self.files.clone().try_acquire_owned().map_err(|_| too_many_waiting())
    }

    /// Bodies take no more of a disk than they leave free, since the store may be on it.
    pub(super) fn check_free_space(&self, file: &File) -> Result<()> {
        let free = host::free_bytes(file).map_err(Error::disk)?;
        if (self.disk_bytes - self.disk.available_permits()) as u64 > free { Err(too_many_waiting()) } else { Ok(()) }
    }

    pub(super) fn take_uncounted(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.uncounted.clone().try_acquire_many_owned(bytes as u32).ok()
    }

    /// Ends when somebody needs the memory of the bodies that are waiting for their clients.
    pub(super) async fn evicted(&self) {
        let eviction = self.eviction.notified();
        self.has_idle_bodies.store(true, Relaxed);
        eviction.await;
    }

    async fn keep_evicting(&self) -> std::convert::Infallible {
        loop {
            sleep(EVICTION_INTERVAL).await;
            self.evict();
        }
    }

    fn permits_for(&self, bytes: usize) -> usize {
        bytes.saturating_sub(SMALL_BYTES).div_ceil(PERMIT_BYTES).min(self.most_permits)
    }
}

fn too_many_waiting() -> Error {
    Code::Overloaded.error("too many large requests are waiting for memory; try again shortly")
}

impl Evictable for InputAdmission {
    fn idle(&self) -> Option<Idle> {
        self.has_idle_bodies.load(Relaxed).then_some(Idle::Bodies)
    }

    fn evict(&self) {
        self.has_idle_bodies.store(false, Relaxed);
        self.eviction.notify_waiters();
    }
}

/// The memory of one request's body and inputs.
pub struct InputCharge {
    admission: Arc<InputAdmission>,
    charge: Charge,
    share: Option<OwnedSemaphorePermit>,
}

impl InputCharge {
    pub fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    /// The memory, for the engine to hold with the inputs. The place in the share stays here.
    pub fn hand_over(&mut self) -> Charge {
        self.charge.split(usize::MAX)
    }

    /// Never waits, and takes none of the share that others are waiting for.
    pub(super) fn try_grow_to(&mut self, total: usize) -> bool {
        let held = self.share.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let wanted = self.admission.permits_for(total).saturating_sub(held);
        if wanted > 0 {
            let Ok(more) = self.admission.share.clone().try_acquire_many_owned(wanted as u32) else { return false };
            match &mut self.share {
                Some(held) => held.merge(more),
                None => self.share = Some(more),
            }
        }
        total <= self.bytes() || self.charge.try_grow(total - self.bytes())
    }

    pub(super) fn shrink_to(&mut self, total: usize) {
        self.charge.shrink_to(total);
        if let Some(share) = &mut self.share {
            drop(share.split(share.num_permits().saturating_sub(self.admission.permits_for(total))));
        }
    }
}
