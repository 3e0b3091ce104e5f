//! Owns sequences: requests that run in order, each on the state that the last one left. A failure leaves it as it was.

mod headroom;
mod state;
mod step;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use millrace_ir::Tensor;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

pub(crate) use self::headroom::ENDING_OVERDRAFT;
use self::headroom::{Headroom, StateMemory};
pub(crate) use self::state::{feed_state, fetch_state_too, next_state};
pub use self::step::{SequenceId, SequenceStep};
use crate::catalog::{Version, Which};
use crate::error::{Error, Result};
use crate::memory::{Charge, Ledger};

/// What a sequence costs beyond its tensors, so that empty ones meet the limit too.
const OVERHEAD_BYTES: usize = 1024;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    owner: Arc<str>,
    model: String,
    id: SequenceId,
}

struct State {
    version: Arc<Version>,
    /// In the order of the version's `state` setting.
    tensors: Vec<Tensor>,
    last_used: Instant,
    memory: StateMemory,
}

/// Its lock is fair, which gives requests their order of arrival.
type Slot = Arc<tokio::sync::Mutex<Option<State>>>;

#[derive(Default)]
pub struct Sequences {
    slots: Mutex<HashMap<Key, Slot>>,
    headroom: Headroom,
}

impl Sequences {
    /// Waits for the sequence's earlier requests. None if there is no state to carry.
    ///
    /// `which` is what the request named. With a number, no other version may answer it.
    pub async fn turn(
        &self,
        owner: &Arc<str>,
        version: &Version,
        which: Option<Which>,
        step: Option<SequenceStep>,
    ) -> Result<Option<Turn<'_>>> {
        let has_state = !version.settings.state.is_empty();
        let Some(SequenceStep { id, starts, ends }) = step else {
            let advice = "send sequence_id, and sequence_start with the first request";
            return if has_state { Err(Error::invalid(format!("{version} has state; {advice}"))) } else { Ok(None) };
        };
        let is_pinned = matches!(which, Some(Which::Number(_)));
        if is_pinned && !has_state {
            return Ok(None);
        }
        let key = Key { owner: owner.clone(), model: version.model.clone(), id };
        let slot = self.slots.lock().entry(key.clone()).or_default().clone();
        let mut turn = Turn { sequences: self, key, state: slot.lock_owned().await, starts, ends };
        turn.state.take_if(|state| state.version.is_deleted());
        if let Some(state) = &mut *turn.state {
            if is_pinned && !starts && state.version.number != version.number {
                return Err(Error::invalid(format!(
                    "{} is on {}, not on version {}; give each version's sequences their own ids",
                    turn.key.id, state.version, version.number
                )));
            }
            state.last_used = Instant::now();
        } else if has_state && !starts {
            return Err(Error::invalid(format!(
                "{} has not started, has ended, was idle for {:?}, or was on a version that is deleted; send \
                 sequence_start to begin it",
                turn.key.id,
                version.settings.sequence_idle_life()
            )));
        }
        Ok((has_state || turn.state.is_some()).then_some(turn))
    }

    /// Drops the sequences that have been idle too long by `now`, and those whose version is deleted.
    pub fn expire(&self, now: Instant) {
        let is_over = |_: &Key, slot: &mut Slot| {
            let is_live = |state: &State| {
                now.duration_since(state.last_used) < state.version.settings.sequence_idle_life()
                    && !state.version.is_deleted()
            };
            Arc::strong_count(slot) == 1 && slot.try_lock().is_ok_and(|state| !state.as_ref().is_some_and(is_live))
        };
        // Bound to a name so that the tensors are freed after the lock is.
        let _over: Vec<_> = self.slots.lock().extract_if(is_over).collect();
    }
}

/// One request's hold on its sequence. Dropping it leaves the state as it was.
pub struct Turn<'a> {
    sequences: &'a Sequences,
    key: Key,
    state: OwnedMutexGuard<Option<State>>,
    starts: bool,
    ends: bool,
}

impl Turn<'_> {
    /// The version that the sequence is on, and its state. None if this request starts it.
    pub fn carried(&self) -> Option<(&Arc<Version>, &[Tensor])> {
        self.state.as_ref().filter(|_| !self.starts).map(|state| (&state.version, &state.tensors[..]))
    }

    pub fn ends(&self) -> bool {
        self.ends
    }

    /// Moves the state on only if the reply can be made. `charge` is the tensors' memory.
    pub(crate) async fn succeed_after<T>(
        mut self,
        reply: impl Future<Output = Result<T>>,
        version: Arc<Version>,
        NextState { tensors, model_bytes }: NextState,
        mut charge: Charge,
        ledger: &Arc<Ledger>,
    ) -> Result<T> {
        let goes_on = !self.ends && !tensors.is_empty();
        if goes_on {
            charge.grow(OVERHEAD_BYTES, "the sequence's state").await?;
        }
        let reply = charge.while_waiting(reply).await?;
        let old_bytes = self.state.as_ref().map_or(0, |state| state.memory.charge.bytes());
        let memory =
            goes_on.then(|| self.sequences.headroom.hold(ledger, charge, old_bytes, model_bytes)).transpose()?;
        *self.state = memory.map(|memory| State { version, tensors, last_used: Instant::now(), memory });
        Ok(reply)
    }
}

/// What a request leaves for the next one of its sequence.
pub(crate) struct NextState {
    pub tensors: Vec<Tensor>,
    /// What its model takes of the ledger.
    pub model_bytes: usize,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let Some(state) = &mut *self.state {
            state.last_used = Instant::now();
            return;
        }
        let mut slots = self.sequences.slots.lock();
        // The map and this turn hold it, so no other request is waiting.
        if Arc::strong_count(OwnedMutexGuard::mutex(&self.state)) == 2 {
            slots.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use millrace_store::{Blob, Content, Location, Store, VersionRecord};

    use super::*;
    use crate::catalog::Catalog;
    use crate::feed::Feed;
    use crate::metrics::Metrics;

    #[tokio::test]
    async fn a_sequence_expires_when_idle_and_not_while_a_request_holds_it() {
        let record = VersionRecord {
            version: 1,
            content: Content { program: Blob::of(b""), files: Default::default() },
            settings: r#"{"state": [{"input": "x", "output": "y"}]}"#.into(),
            signature: r#"{"inputs": [], "outputs": []}"#.into(),
            calls: Default::default(),
            created_at: SystemTime::now(),
        };
        let (folder, metrics) = (tempfile::tempdir().unwrap(), Arc::new(Metrics::new()));
        let store = Store::open(&Location::Sqlite(folder.path().join("store"))).await.unwrap();
        let (sequences, ledger, owner) = (Sequences::default(), Ledger::of(1 << 20), "owner".into());
        let catalog = Catalog::new(Feed::new(store.clone(), metrics.clone()), store, ledger.clone(), metrics);
        let version = Arc::new(catalog.make_version("m", record, Vec::new()).unwrap());
        let turn = |starts| {
            sequences.turn(&owner, &version, None, SequenceStep::new(SequenceId::Number(1), starts, false).unwrap())
        };
        let first = turn(true).await.unwrap().unwrap();
        let next = NextState { tensors: vec![Tensor::scalar(1i64)], model_bytes: 0 };
        let charge = ledger.take(8, "it").await.unwrap();
        first.succeed_after(async { Ok(()) }, version.clone(), next, charge, &ledger).await.unwrap();

        sequences.expire(Instant::now());
        let second = turn(false).await.unwrap();
        sequences.expire(Instant::now() + version.settings.sequence_idle_life());
        drop(second);
        assert_eq!(ledger.used(), 8 + OVERHEAD_BYTES);

        sequences.expire(Instant::now() + version.settings.sequence_idle_life());
        assert!(turn(false).await.is_err());
        assert_eq!((ledger.used(), sequences.slots.lock().len()), (0, 0));
    }
}
