//! Owns what one attempt at a load has on the ledger.
//!
//! An attempt never waits for room. When there is none it ends, gives everything back, and is begun again once the
//! ledger has set aside what it is known to need.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use bytesize::ByteSize;
use millrace_ir::heap::{self, Budget};
use millrace_ir::{Error, ErrorKind};
use tokio::runtime::Handle;

use crate::error::Result;
use crate::host;
use crate::memory::{Charge, Ledger};

const WHAT: &str = "compiling and loading the program";

pub(super) struct Account {
    ledger: Arc<Ledger>,
    charge: RefCell<Charge>,
    /// The most that the attempt has held, or was about to.
    peak: Cell<usize>,
    /// The part of that which need not be charged.
    waived: Cell<usize>,
    /// Bytes that have gone to charges which outlast the attempt.
    handed_over: Cell<usize>,
    /// What it needed in all when it found no room.
    lacked: Cell<usize>,
    was_short: bool,
}

impl Account {
    /// Runs `attempt` with this thread's heap charged to the ledger, as often as it takes to find room.
    pub fn run<T>(ledger: &Arc<Ledger>, runtime: &Handle, mut attempt: impl FnMut(&Self) -> Result<T>) -> Result<T> {
        let (mut charge, mut was_short) = (ledger.nothing(), false);
        loop {
            let (peak, waived, handed_over, lacked) = Default::default();
            let account = Self {
                ledger: ledger.clone(),
                charge: RefCell::new(charge),
                peak,
                waived,
                handed_over,
                lacked,
                was_short,
            };
            let outcome = heap::within(&account, || attempt(&account)).unwrap_or_else(|error| Err(error.into()));
            let lacked = account.lacked.get();
            if outcome.is_ok() || lacked == 0 {
                return outcome;
            }
            host::trim_heap();
            drop(account);
            // With no margin, a load that keeps growing would be begun again for every node.
            let spare = ledger.unheld().saturating_sub(lacked);
            let margin = if std::mem::replace(&mut was_short, true) { lacked.min(spare) / 2 } else { 0 };
            charge = match runtime.block_on(ledger.take(lacked + margin, WHAT)) {
                Err(_) if margin > 0 => runtime.block_on(ledger.take(lacked, WHAT)),
                taken => taken,
            }?;
        }
    }

    /// Whether an earlier attempt found no room.
    pub fn was_short(&self) -> bool {
        self.was_short
    }

    /// Lets the attempt hold this much uncharged. What it keeps is still charged in full.
    pub fn waive(&self, bytes: usize) {
        self.waived.set(bytes);
    }

    /// Makes sure that `bytes` could be handed over.
    pub fn set_aside(&self, bytes: usize) -> Result<()> {
        Ok(heap::uncounted(|| self.cover(self.handed_over.get().saturating_add(bytes)))?)
    }

    /// A charge of its own for bytes that the attempt holds, and that are to stay.
    pub fn hand_over(&self, bytes: usize) -> Result<Charge> {
        self.set_aside(bytes)?;
        self.handed_over.set(self.handed_over.get() + bytes);
        Ok(self.charge.borrow_mut().split(bytes))
    }

    fn cover(&self, needed: usize) -> millrace_ir::Result<()> {
        let (mut charge, limit) = (self.charge.borrow_mut(), self.ledger.limit());
        let more = needed.saturating_sub(self.handed_over.get() + charge.bytes());
        if more > 0 && needed > limit {
            let [needed, limit] = [needed.max(self.peak.get()), limit].map(|bytes| ByteSize(bytes as u64));
            return Err(Error::too_large(format!("{WHAT} needs at least {needed}, and --memory-limit leaves {limit}")));
        }
        if more > 0 && !charge.try_grow(more) {
            self.lacked.set(needed);
            return Err(Error::new(ErrorKind::NoRoom, format!("there is no room for {WHAT}")));
        }
        Ok(())
    }
}

impl Budget for Account {
    fn take(&self, bytes: usize) -> millrace_ir::Result<()> {
        self.peak.set(self.peak.get().saturating_add(bytes));
        self.cover(self.peak.get().saturating_sub(self.waived.get()))
    }

    fn drop_mapped_pages(&self) {
        host::unload_mapped_files();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Code;

    const MIB: usize = 1 << 20;

    #[tokio::test]
    async fn a_load_holds_nothing_while_it_waits_and_is_refused_what_could_never_fit() {
        let (ledger, runtime) = (Ledger::of(8 * MIB), Handle::current());
        let other = ledger.take(5 * MIB, "it").await.unwrap();
        let (attempts, mut begun) = tokio::sync::mpsc::unbounded_channel();
        let load = |parts: usize| {
            let (ledger, runtime, attempts) = (ledger.clone(), runtime.clone(), attempts.clone());
            tokio::task::spawn_blocking(move || {
                Account::run(&ledger, &runtime, |account| {
                    let mut held = vec![heap::filled(0u8, 2 * MIB)];
                    attempts.send(()).unwrap();
                    held.extend((1..parts).map(|_| heap::filled(0u8, 2 * MIB)));
                    account.hand_over(MIB)
                })
            })
        };
        let waiting = load(3);
        begun.recv().await;
        while ledger.used() > other.bytes() {
            tokio::task::yield_now().await;
        }
        assert!(!waiting.is_finished());
        drop(other);
        let kept = waiting.await.unwrap().unwrap();
        assert_eq!((kept.bytes(), ledger.used()), (MIB, MIB));
        drop(kept);

        let refusal = load(5).await.unwrap().err().unwrap();
        assert!(refusal.code == Code::TooLarge && refusal.message.contains("needs at least 8.0 MiB"), "{refusal}");
        assert_eq!(ledger.used(), 0);
    }
}
