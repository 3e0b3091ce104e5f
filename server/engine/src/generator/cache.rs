//! A version's pages of keys and values, on the ledger.

use std::sync::Arc;

use millrace_generation::{Batcher, PageMemory};
use millrace_ir::step::PAGE_TOKENS;
use millrace_runtime::Resident;
use parking_lot::Mutex;

use crate::error::Result;
use crate::loading::Loaded;
use crate::memory::{Charge, Evictable, Idle, Ledger};
use crate::metrics::GenerationMetrics;

/// Pages leave one part in so many of the room beside their model, for steps and for requests as they arrive.
const HEADROOM_PARTS: usize = 8;
/// Pages that are kept only for their prefixes take no more than one part in so many of the limit.
const IDLE_PARTS: usize = 4;
/// About how much one eviction frees.
const EVICTED_BYTES: usize = 4 << 20;

/// How many pages could be had, beside the model and `other_bytes`.
pub(super) fn max_pages(ledger: &Ledger, steps: &Loaded, other_bytes: usize) -> usize {
    let room = ledger.limit().saturating_sub(steps.model_bytes() + other_bytes);
    ((room - room / HEADROOM_PARTS) / page_bytes(steps)).min(u32::MAX as usize)
}

fn page_bytes(steps: &Loaded) -> usize {
    steps.plan.page_bytes().unwrap_or(usize::MAX)
}

pub(super) struct Pages {
    resident: Arc<Resident>,
    page_bytes: usize,
    headroom: usize,
    pub charge: Charge,
    /// Room that was waited for, and that the next pages take.
    pub granted: Charge,
    /// Since this was last cleared.
    pub has_refused: bool,
}

impl PageMemory for Pages {
    /// It evicts nothing, since an eviction may need the batcher.
    fn acquire(&mut self, _: u32) -> bool {
        if self.granted.bytes() >= self.page_bytes {
            self.charge.absorb(self.granted.split(self.page_bytes));
            return true;
        }
        let is_acquired = self.charge.grow_leaving(self.page_bytes, self.headroom);
        self.has_refused |= !is_acquired;
        is_acquired
    }

    fn release(&mut self, page: u32) {
        self.resident.release(page as usize);
        self.charge.shrink_to(self.charge.bytes() - self.page_bytes);
    }
}

pub(super) struct Cache {
    pub ledger: Arc<Ledger>,
    pub resident: Arc<Resident>,
    pub page_bytes: usize,
    /// Whoever holds it must do nothing that could evict.
    pub batcher: Mutex<Batcher<Pages>>,
    pub metrics: GenerationMetrics,
    /// The pages in use, the idle ones, and the preemptions, as the metrics have them.
    reported: Mutex<(usize, usize, u64)>,
}

impl Cache {
    pub fn new(ledger: &Arc<Ledger>, steps: &Loaded, metrics: GenerationMetrics) -> Result<Arc<Self>> {
        // Other models come and go, and only addresses are set aside.
        let (page_bytes, count) =
            (page_bytes(steps), (ledger.whole_limit() / page_bytes(steps)).clamp(1, u32::MAX as usize));
        let resident = Arc::new(Resident::new(&steps.plan, count)?);
        let pages = Pages {
            resident: resident.clone(),
            page_bytes,
            headroom: ledger.limit().saturating_sub(steps.model_bytes()) / HEADROOM_PARTS,
            charge: ledger.nothing(),
            granted: ledger.nothing(),
            has_refused: false,
        };
        let batcher = Mutex::new(Batcher::new(pages, PAGE_TOKENS, count as u32));
        let cache = Arc::new(Self {
            ledger: ledger.clone(),
            resident,
            page_bytes,
            batcher,
            metrics,
            reported: Mutex::default(),
        });
        ledger.may_evict(Arc::downgrade(&cache) as _);
        Ok(cache)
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

    /// If a request waits for room that pages could give it, the newest sequence gives its own up. Says whether one did.
    pub fn make_way(&self) -> bool {
        let lacking = self.ledger.lacking().div_ceil(self.page_bytes);
        let would_help = |batcher: &Batcher<_>| {
            (batcher.idle_pages() + 1..=batcher.idle_pages() + batcher.used_pages()).contains(&lacking)
        };
        let has_made_way = lacking > 0 && self.change(|batcher| would_help(batcher) && batcher.preempt_newest());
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
        (self.batcher.lock().idle_pages() > 0).then_some(Idle::Pages)
    }

    fn evict(&self) {
        self.change(|batcher| batcher.evict_idle(EVICTED_BYTES.div_ceil(self.page_bytes)));
    }
}
