//! A driver's batcher, with its pages of keys and values as the ledger and the metrics see them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use millrace_generation::Batcher;
use millrace_ir::step::PAGE_TOKENS;
use millrace_runtime::Resident;
use parking_lot::Mutex;

use super::pages::{HostPages, Pages, RemotePages};
use crate::error::Result;
use crate::loading::Loaded;
use crate::memory::{Evictable, Idle, Ledger};
use crate::metrics::GenerationMetrics;
use crate::scheduler::{Device, HEADROOM_PARTS, page_bytes};

/// Pages that are kept only for their prefixes take no more than one part in so many of the limit.
const IDLE_PARTS: usize = 4;
/// About how much one eviction frees.
const EVICTED_BYTES: usize = 4 << 20;

pub(super) struct Cache {
    /// The host's or a GPU's. Ranks have their own, whose limits are taken to be like this one's.
    pub ledger: Arc<Ledger>,
    /// `None` if ranks have the pages.
    pub resident: Option<Arc<Resident>>,
    pub page_bytes: usize,
    /// Whoever holds it must do nothing that could evict.
    pub batcher: Mutex<Batcher<Pages>>,
    pub metrics: GenerationMetrics,
    /// Whether a step has it on a GPU, where no memory can be freed meanwhile.
    pub is_open: AtomicBool,
    /// The pages in use, the idle ones, and the preemptions, as the metrics have them.
    reported: Mutex<(usize, usize, u64)>,
}

impl Cache {
    /// In a device's own memory.
    pub fn on_device(device: &Device, steps: &Loaded, metrics: GenerationMetrics) -> Result<Arc<Self>> {
        let (ledger, page_bytes) = (device.own_ledger(), page_bytes(steps));
        let count = match device.gpu() {
            Some(_) => device.max_pages(steps, 0),
            // Other models come and go, and only addresses are set aside.
            None => ledger.whole_limit() / page_bytes,
        };
        let resident = Arc::new(Resident::new(&steps.plan, count.clamp(1, u32::MAX as usize))?);
        let pages = match device.gpu() {
            Some(_) => Pages::Remote(RemotePages::new(Some(resident.clone()))),
            None => Pages::Host(HostPages {
                resident: resident.clone(),
                page_bytes,
                headroom: ledger.limit().saturating_sub(steps.model_bytes()) / HEADROOM_PARTS,
                charge: ledger.nothing(),
                granted: ledger.nothing(),
                has_refused: false,
            }),
        };
        let batcher = Batcher::new(pages, PAGE_TOKENS, resident.max_pages() as u32);
        let cache = Self::new(ledger, Some(resident), steps, batcher, metrics);
        ledger.may_evict(Arc::downgrade(&cache) as _);
        Ok(cache)
    }

    /// `device` is this node's counterpart of a rank's.
    pub fn on_ranks(device: &Device, steps: &Loaded, count: u32, metrics: GenerationMetrics) -> Arc<Self> {
        let batcher = Batcher::new(Pages::Remote(RemotePages::new(None)), PAGE_TOKENS, count);
        Self::new(device.own_ledger(), None, steps, batcher, metrics)
    }

    fn new(
        ledger: &Arc<Ledger>,
        resident: Option<Arc<Resident>>,
        steps: &Loaded,
        batcher: Batcher<Pages>,
        metrics: GenerationMetrics,
    ) -> Arc<Self> {
        let (ledger, page_bytes, batcher) = (ledger.clone(), page_bytes(steps), Mutex::new(batcher));
        Arc::new(Self {
            ledger,
            resident,
            page_bytes,
            batcher,
            metrics,
            is_open: false.into(),
            reported: Mutex::default(),
        })
    }

    /// `None` on the host.
    pub fn with_remote<T>(&self, change: impl FnOnce(&mut RemotePages) -> T) -> Option<T> {
        self.batcher.lock().memory().remote().map(change)
    }

    /// Changes the batcher, and then keeps the idle pages within their share and the metrics true.
    pub fn change<T>(&self, change: impl FnOnce(&mut Batcher<Pages>) -> T) -> T {
        let mut batcher = self.batcher.lock();
        let changed = change(&mut batcher);
        let excess = batcher.idle_pages().saturating_sub(self.ledger.limit() / IDLE_PARTS / self.page_bytes);
        if excess > 0 {
            batcher.evict_idle(excess);
        }
        self.report((batcher.used_pages(), batcher.idle_pages(), batcher.preemptions()));
        changed
    }

    /// If a request waits for room that pages could give it, preempts the newest sequence. Says whether it did.
    pub fn make_way(&self) -> bool {
        let lacking = self.ledger.lacking().div_ceil(self.page_bytes);
        let would_help = |batcher: &Batcher<_>| {
            (batcher.idle_pages() + 1..=batcher.idle_pages() + batcher.used_pages()).contains(&lacking)
        };
        let is_in_way = lacking > 0 && self.resident.is_some();
        let has_made_way = is_in_way && self.change(|batcher| would_help(batcher) && batcher.preempt_newest());
        // On a GPU, whoever waits may never come between two steps.
        if is_in_way && self.with_remote(|_| ()).is_some() && self.idle().is_some() {
            self.evict();
            self.with_remote(RemotePages::lower_ceiling);
        }
        if has_made_way {
            self.ledger.wake();
        }
        has_made_way
    }

    /// A model's versions share its gauges, so only changes are reported.
    fn report(&self, now: (usize, usize, u64)) {
        let before = std::mem::replace(&mut *self.reported.lock(), now);
        let change = |now: usize, before: usize| (now as i64 - before as i64) * self.page_bytes as i64;
        self.metrics.cache_used_bytes.inc_by(change(now.0, before.0));
        self.metrics.cache_idle_bytes.inc_by(change(now.1, before.1));
        self.metrics.preemptions.inc_by(now.2.saturating_sub(before.2));
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.report((0, 0, 0));
    }
}

impl Evictable for Cache {
    fn idle(&self) -> Option<Idle> {
        (!self.is_open.load(SeqCst) && self.batcher.lock().idle_pages() > 0).then_some(Idle::Pages)
    }

    fn evict(&self) {
        self.change(|batcher| batcher.evict_idle(EVICTED_BYTES.div_ceil(self.page_bytes)));
        self.resident.iter().for_each(|resident| resident.trim());
    }
}
