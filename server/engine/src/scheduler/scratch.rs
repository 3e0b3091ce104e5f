//! Owns the charge for the scratch memory that threads keep between steps.
//!
//! Kernels never ask the ledger for it. The charge follows it between slices, and it is freed when there is no room.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use millrace_cpu::Scratch;
use parking_lot::Mutex;

use crate::memory::{Charge, Evictable, Idle, Ledger};

/// What all threads together may keep beyond the limit.
const UNCHARGED_BYTES: usize = 2 << 20;

pub(super) struct KeptScratch {
    ledger: Arc<Ledger>,
    charge: Mutex<Charge>,
    /// The charge's bytes, to be read without the lock.
    charged: AtomicUsize,
}

fn chargeable() -> usize {
    Scratch::kept_bytes().saturating_sub(UNCHARGED_BYTES)
}

impl KeptScratch {
    pub fn new(ledger: &Arc<Ledger>) -> Arc<Self> {
        let this = Arc::new(Self { ledger: ledger.clone(), charge: Mutex::new(ledger.nothing()), charged: 0.into() });
        ledger.may_evict(Arc::downgrade(&this) as _);
        this
    }

    /// Makes the charge what the threads keep.
    pub fn settle(&self) {
        let (kept, charged) = (chargeable(), self.charged.load(Relaxed));
        if kept != charged {
            // Growing may evict the scratch memory itself, so it is done outside the lock.
            let mut more = self.ledger.nothing();
            if kept > charged && !more.grow_if_free(kept - charged) {
                Scratch::free_idle();
            }
            self.update(more);
        }
    }

    /// Frees the idle memory, unless it is too little to be charged.
    pub fn release(&self) {
        if chargeable() > 0 {
            Scratch::free_idle();
        }
        self.update(self.ledger.nothing());
    }

    fn update(&self, more: Charge) {
        let mut charge = self.charge.lock();
        charge.absorb(more);
        charge.shrink_to(chargeable());
        self.charged.store(charge.bytes(), Relaxed);
    }
}

impl Evictable for KeptScratch {
    fn idle(&self) -> Option<Idle> {
        (self.charged.load(Relaxed) > 0 && Scratch::has_idle()).then_some(Idle::Arenas)
    }

    fn evict(&self) {
        self.release();
    }
}
