//! Owns the room that sequences must leave free, so that any of them can be ended.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::Result;
use crate::memory::{Charge, Kind, Ledger};

/// How far past the limit the requests that end sequences may go, together.
pub(crate) const ENDING_OVERDRAFT: usize = 16 << 20;
/// A request is read before it is known to end a sequence, so this much of a large limit is always left.
const READING_BYTES: usize = 4 << 20;

/// How many sequences need each amount.
#[derive(Clone, Default)]
pub(super) struct Headroom(Arc<Mutex<BTreeMap<usize, usize>>>);

impl Headroom {
    /// Makes `state` held, in place of `old_bytes`. It may grow only if that leaves room to end every sequence: for its
    /// model, and for a copy of its state.
    pub fn hold(
        &self,
        ledger: &Ledger,
        mut state: Charge,
        old_bytes: usize,
        model_bytes: usize,
    ) -> Result<StateMemory> {
        let working = state.bytes().saturating_sub(ENDING_OVERDRAFT).max(READING_BYTES.min(ledger.limit() / 16));
        let (needed, growth, mut counts) =
            (model_bytes + working, state.bytes().saturating_sub(old_bytes), self.0.lock());
        let most = counts.last_key_value().map_or(needed, |(&most, _)| most.max(needed));
        if growth > 0 && growth + most > ledger.unheld() {
            return Err(ledger.no_room("the sequence's state"));
        }
        *counts.entry(needed).or_default() += 1;
        state.set_kind(Kind::Held);
        Ok(StateMemory { charge: state, headroom: self.clone(), needed })
    }
}

/// One sequence's state on the ledger, and its claim on the headroom.
pub(super) struct StateMemory {
    pub charge: Charge,
    headroom: Headroom,
    needed: usize,
}

impl Drop for StateMemory {
    fn drop(&mut self) {
        let mut counts = self.headroom.0.lock();
        if let Some(count) = counts.remove(&self.needed).filter(|&count| count > 1) {
            counts.insert(self.needed, count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[tokio::test]
    async fn small_sequences_leave_room_to_end_a_large_one() {
        let (ledger, headroom) = (Ledger::of(1000 * MIB), Headroom::default());
        let hold = async |mib: usize| headroom.hold(&ledger, ledger.take(mib * MIB, "it").await?, 0, 100 * MIB);
        let large = hold(316).await.unwrap();
        let _small = [hold(142).await.unwrap(), hold(142).await.unwrap()];
        assert!(hold(1).await.is_err());
        drop(large);
        assert!(hold(200).await.is_ok());
    }
}
