//! Owns one GPU's ledger, and what each run there has set aside on it.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use millrace_cuda::driver::{Budget, Gpu, Hold, Pool};
use millrace_ir::{ErrorKind, Plan};

use super::paging::is_cache_on_gpu;
use super::workspaces::Account;
use crate::error::Result;
use crate::memory::{Charge, Evictable, Idle, Ledger};

/// A stream pins no more than one part in so many of the host's limit, unless that is too little to work with.
const STAGING_PARTS: usize = 128;

thread_local! {
    /// A run allocates only on its lane's thread.
    static RUNNING: RefCell<Option<Claim>> = const { RefCell::new(None) };
    /// That run's account on the host.
    static ON_HOST: RefCell<Option<Arc<Account>>> = const { RefCell::new(None) };
}

pub(super) struct GpuMemory {
    pub ledger: Arc<Ledger>,
    pub index: usize,
    pool: Arc<Pool>,
    host: Arc<Ledger>,
    claims: AtomicUsize,
    staging: Arc<Staging>,
}

/// The pinned memory that a GPU's lanes keep, which is on the host's ledger.
struct Staging(Arc<Pool>, usize);

impl Evictable for Staging {
    fn idle(&self) -> Option<Idle> {
        self.0.gpus()[self.1].has_idle_staging().then_some(Idle::Arenas)
    }

    fn evict(&self) {
        self.0.gpus()[self.1].free_idle_staging();
    }
}

impl GpuMemory {
    pub fn new(pool: &Arc<Pool>, index: usize, host: &Arc<Ledger>) -> Arc<Self> {
        let gpu = &pool.gpus()[index];
        let ledger = Ledger::new(gpu.limit(), "--gpu-memory-limit", host.patience(), Default::default());
        let staging = Arc::new(Staging(pool.clone(), index));
        let claims = AtomicUsize::new(0);
        let memory = Arc::new(Self { ledger, index, pool: pool.clone(), host: host.clone(), claims, staging });
        host.may_evict(Arc::downgrade(&memory.staging) as _);
        memory.ledger.may_evict(Arc::downgrade(&memory) as _);
        gpu.set_budget(Arc::downgrade(&memory) as _);
        memory
    }

    pub fn gpu(&self) -> &Gpu {
        &self.pool.gpus()[self.index]
    }

    /// A claim with nothing set aside.
    pub fn claim(self: &Arc<Self>) -> Claim {
        self.claims.fetch_add(1, SeqCst);
        self.new_claim(1)
    }

    /// For a run of this plan. A step whose cache is here is counted already, by the claim that the cache has.
    pub fn claim_for(self: &Arc<Self>, plan: &Plan) -> Claim {
        if is_cache_on_gpu(plan) { self.new_claim(0) } else { self.claim() }
    }

    fn new_claim(self: &Arc<Self>, counts: usize) -> Claim {
        Claim {
            memory: self.clone(),
            counts,
            left: self.ledger.nothing(),
            reserved: 0,
            taken: 0,
            needed: 0,
            was_refused: false,
        }
    }

    /// Waits for room for a run's weights, arena and scratch memory together.
    pub async fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Claim> {
        let mut claim = self.claim();
        claim.left.grow(bytes, "the request's memory on the GPU").await?;
        claim.reserved = bytes;
        Ok(claim)
    }

    fn has_company(&self) -> bool {
        self.claims.load(SeqCst) > 1
    }

    /// `had_company` is read before the attempt, since a run that ended during it was still in its way.
    fn refusal(&self, bytes: usize, had_company: bool) -> ErrorKind {
        let limit = self.ledger.limit();
        RUNNING.with_borrow_mut(|claim| claim.iter_mut().for_each(|claim| claim.was_refused = true));
        RUNNING.with_borrow_mut(|claim| match claim {
            Some(claim) if (had_company || self.has_company()) && bytes <= limit && claim.reserved < limit => {
                // Scratch memory shows only as steps run, so the need is doubled until it is enough.
                claim.needed = (2 * (claim.taken + bytes).max(claim.reserved)).min(limit);
                ErrorKind::NoRoom
            }
            _ => ErrorKind::TooLarge,
        })
    }
}

impl Budget for GpuMemory {
    fn take(&self, bytes: usize) -> Result<Hold, ErrorKind> {
        let had_company = self.has_company();
        let taken = RUNNING.with_borrow_mut(|claim| {
            let Some(claim) = claim else {
                let mut charge = self.ledger.nothing();
                return charge.try_grow(bytes).then_some(charge);
            };
            let lacking = bytes.saturating_sub(claim.left.bytes());
            (bytes <= self.ledger.limit() && claim.left.try_grow(lacking)).then(|| {
                claim.taken += bytes;
                claim.left.split(bytes)
            })
        });
        taken.map(|charge| Box::new(charge) as Hold).ok_or_else(|| self.refusal(bytes, had_company))
    }

    fn take_on_host(&self, bytes: usize) -> millrace_ir::Result<Hold> {
        if let Some(account) = ON_HOST.with_borrow(Clone::clone) {
            return Ok(Box::new(account.detach(bytes)?));
        }
        // Weights are sent outside any run.
        let mut charge = self.host.nothing();
        match charge.try_grow(bytes) {
            true => Ok(Box::new(charge)),
            false => Err(millrace_ir::Error::new(ErrorKind::NoRoom, "requests hold the host's memory")),
        }
    }

    fn begin_work(self: Arc<Self>) -> Hold {
        Box::new(self.claim())
    }

    fn staging_bytes(&self) -> usize {
        self.host.whole_limit() / STAGING_PARTS
    }

    fn make_room(&self, bytes: usize) -> Result<(), ErrorKind> {
        let had_company = self.has_company();
        if self.ledger.evict_one() { Ok(()) } else { Err(self.refusal(bytes, had_company)) }
    }
}

impl Evictable for GpuMemory {
    fn idle(&self) -> Option<Idle> {
        if self.gpu().has_spare_memory() {
            return Some(Idle::Arenas);
        }
        self.gpu().idle_weights().map(|last_used| Idle::Model { last_used })
    }

    fn evict(&self) {
        self.gpu().evict();
    }
}

/// One run's place on a GPU, from when it reserves or starts until it ends.
pub struct Claim {
    memory: Arc<GpuMemory>,
    /// Its part of the GPU's count of claims.
    counts: usize,
    /// The part of `reserved` that it has not allocated.
    left: Charge,
    reserved: usize,
    taken: usize,
    needed: usize,
    was_refused: bool,
}

impl Claim {
    /// Has this thread's allocations draw on the claim and on the host's account, until the result is dropped.
    pub(super) fn enter(self, on_host: &Arc<Account>) -> Entered {
        ON_HOST.set(Some(on_host.clone()));
        RUNNING.set(Some(self));
        Entered
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.memory.claims.fetch_sub(self.counts, SeqCst);
        // Its lane and weights are idle now.
        self.memory.ledger.wake();
    }
}

pub(super) struct Entered;

impl Entered {
    /// What to reserve for the next attempt, if the run was refused.
    pub fn needed(&self) -> usize {
        RUNNING.with_borrow(|claim| claim.as_ref().map_or(0, |claim| claim.needed))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // A step's stream may have kept a larger step's arena, which no eviction could reach while it ran.
        if let Some(step) = RUNNING.take().filter(|claim| claim.was_refused && claim.counts == 0) {
            while step.memory.ledger.evict_one_of(|idle| *idle == Idle::Arenas) {}
        }
        ON_HOST.take();
    }
}
