//! Owns a charge: bytes on a ledger, and whether waiting would bring them back.

use std::sync::Arc;

use super::Ledger;
use crate::error::Result;

/// What a charge's holder is doing, which tells those who lack room whether to wait for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Its work will end by itself, or it can be evicted.
    InFlight,
    /// Its holder is waiting too, perhaps for the one who lacks room.
    Waiting,
    /// It stays until a client lets it go, as a sequence's state does.
    Held,
}

/// Bytes on a ledger, until this is dropped. It begins in flight.
pub struct Charge {
    ledger: Arc<Ledger>,
    bytes: usize,
    kind: Kind,
    /// How far past the limit it may take the ledger.
    overdraft: usize,
}

impl Charge {
    /// The ledger has counted `bytes` already.
    pub(super) fn new(ledger: Arc<Ledger>, bytes: usize) -> Self {
        Self { ledger, bytes, kind: Kind::InFlight, overdraft: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn set_kind(&mut self, kind: Kind) {
        if kind != self.kind {
            self.ledger.count(kind, self.bytes);
            self.ledger.discount(std::mem::replace(&mut self.kind, kind), self.bytes);
        }
    }

    #[must_use]
    pub fn held(mut self) -> Self {
        self.set_kind(Kind::Held);
        self
    }

    /// Awaits something that may itself need room. Meanwhile nobody waits for this charge.
    pub async fn while_waiting<T>(&mut self, wait: impl Future<Output = T>) -> T {
        struct Restore<'a>(Kind, &'a mut Charge);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.1.set_kind(self.0);
            }
        }
        let restore = Restore(self.kind, self);
        if restore.0 == Kind::InFlight {
            restore.1.set_kind(Kind::Waiting);
        }
        wait.await
    }

    /// For work that frees memory: it may go so far past the limit, once nothing is left to evict.
    pub fn allow_overdraft(&mut self, bytes: usize) {
        self.overdraft = bytes;
    }

    /// Evicts if it must, and never waits.
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        let is_taken = self.ledger.try_take(bytes, self.overdraft);
        if is_taken {
            self.add(bytes);
        }
        is_taken
    }

    /// For memory that is not needed, and so is worth no eviction.
    pub fn grow_if_free(&mut self, bytes: usize) -> bool {
        self.ledger.used().saturating_add(bytes) <= self.ledger.limit() && self.try_grow(bytes)
    }

    /// Takes only room that is free, and only if `spare` more would still be. It evicts nothing.
    pub fn grow_leaving(&mut self, bytes: usize, spare: usize) -> bool {
        let is_taken = self.ledger.take_within(bytes, self.ledger.whole_limit().saturating_sub(spare));
        if is_taken {
            self.add(bytes);
        }
        is_taken
    }

    /// Waits for room. `what` names the need in a refusal.
    pub async fn grow(&mut self, bytes: usize, what: &str) -> Result<()> {
        self.ledger.check_could_fit(self.bytes.saturating_add(bytes).saturating_sub(self.overdraft), what)?;
        if self.try_grow(bytes) {
            return Ok(());
        }
        let (ledger, overdraft) = (self.ledger.clone(), self.overdraft);
        let attempt = || ledger.try_take(bytes, overdraft).then_some(());
        self.while_waiting(ledger.wait_for(bytes.saturating_sub(overdraft), what, attempt)).await?;
        self.add(bytes);
        Ok(())
    }

    fn add(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.ledger.count(self.kind, bytes);
    }

    /// Moves up to `bytes` to a charge of their own, of the same kind.
    pub fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { ledger: self.ledger.clone(), bytes, kind: self.kind, overdraft: self.overdraft }
    }

    /// The other's bytes take this charge's kind.
    pub fn absorb(&mut self, mut other: Self) {
        debug_assert!(Arc::ptr_eq(&self.ledger, &other.ledger), "a charge on another ledger");
        other.set_kind(self.kind);
        self.bytes += std::mem::take(&mut other.bytes);
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        let freed = self.bytes.saturating_sub(bytes);
        if freed > 0 {
            self.bytes = bytes;
            self.ledger.discount(self.kind, freed);
            self.ledger.give_back(freed);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
