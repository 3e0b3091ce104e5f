//! One device's account of its memory: taking, waiting for room, and evicting.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::{Charge, Kind};
use crate::error::{Code, Error, Result};

/// Not everything that makes a model idle wakes those who wait, so they also look this often.
const RECHECK: Duration = Duration::from_millis(100);
/// For one such period in every [`HOLD_BACK_EVERY`] that somebody waits for room, new requests are held back. A model
/// under constant load would otherwise never be idle.
const HOLD_BACK: Duration = Duration::from_millis(400);
const HOLD_BACK_EVERY: u128 = 5;
const FALL_BYTES: usize = 4 << 20;

/// In the order of eviction.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Idle {
    /// Of a cache of keys and values, kept for their prefixes.
    Pages,
    Arenas,
    Model {
        last_used: Instant,
    },
    /// Bodies that wait for their clients. Their memory comes back once they have moved to the disk.
    Bodies,
}

pub trait Evictable: Send + Sync {
    /// None if evicting would drop nothing now.
    fn idle(&self) -> Option<Idle>;

    fn evict(&self);
}

pub struct Ledger {
    limit: usize,
    /// The flag that sets the limit, for messages.
    flag: &'static str,
    patience: Duration,
    used: AtomicUsize,
    resident_bytes: Gauge,
    /// The most that was used since use last fell.
    high_water: AtomicUsize,
    /// The parts of `used` that waiting would not bring back, by their [`Kind`].
    waiting: AtomicUsize,
    held: AtomicUsize,
    /// The part of `held` that only deleting a model brings back.
    fixed: AtomicUsize,
    /// By address.
    evictables: Mutex<HashMap<usize, Weak<dyn Evictable>>>,
    /// Those who wait for room do so in order of arrival.
    turn: tokio::sync::Mutex<()>,
    /// What the first of them waits for.
    awaited: AtomicUsize,
    freed: Notify,
    is_holding_back: AtomicBool,
}

impl Ledger {
    /// Nobody waits for room for longer than `patience`.
    pub fn new(limit: usize, flag: &'static str, patience: Duration, resident_bytes: Gauge) -> Arc<Self> {
        Arc::new(Self {
            limit,
            flag,
            patience,
            used: AtomicUsize::new(0),
            resident_bytes,
            high_water: AtomicUsize::new(0),
            waiting: AtomicUsize::new(0),
            held: AtomicUsize::new(0),
            fixed: AtomicUsize::new(0),
            evictables: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
            awaited: AtomicUsize::new(0),
            freed: Notify::new(),
            is_holding_back: AtomicBool::new(false),
        })
    }

    /// The most that could ever be free.
    pub fn limit(&self) -> usize {
        self.limit.saturating_sub(self.fixed.load(Relaxed))
    }

    /// With what is fixed.
    pub fn whole_limit(&self) -> usize {
        self.limit
    }

    /// How much must be freed for the first who waits.
    pub fn lacking(&self) -> usize {
        let is_awaited = self.turn.try_lock().is_err();
        if is_awaited { self.awaited.load(SeqCst).saturating_add(self.used()).saturating_sub(self.limit) } else { 0 }
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    pub fn is_overdrawn(&self) -> bool {
        self.used() > self.limit
    }

    /// How much more could be [`Kind::Held`].
    pub fn unheld(&self) -> usize {
        self.limit.saturating_sub(self.held.load(SeqCst))
    }

    /// Whether use has fallen well below its peak since this last said so.
    pub fn has_fallen_from_peak(&self) -> bool {
        let used = self.used();
        self.high_water.fetch_update(Relaxed, Relaxed, |peak| (peak > used + FALL_BYTES).then_some(used)).is_ok()
    }

    /// The flag that sets the limit.
    pub fn flag(&self) -> &'static str {
        self.flag
    }

    pub fn patience(&self) -> Duration {
        self.patience
    }

    pub fn may_evict(&self, evictable: Weak<dyn Evictable>) {
        let mut evictables = self.evictables.lock();
        // Only when the table is full, so that adding one does not cost more with their number.
        if evictables.len() >= evictables.capacity() {
            evictables.retain(|_, each| each.strong_count() > 0);
            let live = evictables.len();
            evictables.reserve(live);
        }
        evictables.insert(evictable.as_ptr().addr(), evictable);
    }

    pub fn nothing(self: &Arc<Self>) -> Charge {
        Charge::new(self.clone(), 0)
    }

    /// Counts memory that exists already, whether or not there is room.
    pub fn record(self: &Arc<Self>, bytes: usize) -> Charge {
        self.used.fetch_add(bytes, SeqCst);
        self.resident_bytes.inc_by(bytes as i64);
        Charge::new(self.clone(), bytes)
    }

    /// Waits for room. `what` names the need in a refusal.
    pub async fn take(self: &Arc<Self>, bytes: usize, what: &str) -> Result<Charge> {
        let mut charge = self.nothing();
        charge.grow(bytes, what).await.map(|()| charge)
    }

    /// Counts shared weights as [`Kind::Waiting`], for a run that keeps them in use and does not own their charge.
    pub fn stall(self: &Arc<Self>, bytes: usize) -> Stalled {
        self.count(Kind::Waiting, bytes);
        Stalled { ledger: self.clone(), bytes }
    }

    /// Counts memory that stays for as long as its model exists.
    pub fn fix(self: &Arc<Self>, bytes: usize) -> Fixed {
        self.fixed.fetch_add(bytes, Relaxed);
        Fixed { ledger: self.clone(), charge: self.record(bytes).held() }
    }

    /// Says that memory has been freed, or has become idle.
    pub fn wake(&self) {
        self.freed.notify_one();
    }

    /// New requests pass through here.
    pub async fn give_way(&self) {
        if self.is_holding_back.load(Relaxed) && timeout(HOLD_BACK, self.turn.lock()).await.is_ok() {
            // Nobody is waiting any more.
            self.is_holding_back.store(false, Relaxed);
        }
    }

    pub fn check_could_fit(&self, bytes: usize, what: &str) -> Result<()> {
        if bytes <= self.limit {
            return Ok(());
        }
        let [size, limit] = [bytes, self.limit].map(|bytes| ByteSize(bytes as u64));
        Err(Code::TooLarge.error(format!("{what} would take {size}, and {} is {limit}", self.flag)))
    }

    pub fn no_room(&self, what: &str) -> Error {
        Code::Overloaded.error(format!(
            "there is no room for {what}: sequences and other requests fill {}; try again shortly",
            self.flag
        ))
    }

    fn total_of(&self, kind: Kind) -> Option<&AtomicUsize> {
        match kind {
            Kind::InFlight => None,
            Kind::Waiting => Some(&self.waiting),
            Kind::Held => Some(&self.held),
        }
    }

    pub(super) fn count(&self, kind: Kind, bytes: usize) {
        if let Some(total) = self.total_of(kind) {
            total.fetch_add(bytes, SeqCst);
        }
    }

    pub(super) fn discount(&self, kind: Kind, bytes: usize) {
        if let Some(total) = self.total_of(kind) {
            total.fetch_sub(bytes, SeqCst);
        }
    }

    pub(super) fn try_take(&self, bytes: usize, overdraft: usize) -> bool {
        while bytes > 0 && !self.take_within(bytes, self.limit) {
            if !self.evict_one() {
                return self.take_within(bytes, self.limit.saturating_add(overdraft));
            }
        }
        true
    }

    pub(super) fn take_within(&self, bytes: usize, limit: usize) -> bool {
        let is_taken =
            self.used.fetch_update(SeqCst, SeqCst, |used| used.checked_add(bytes).filter(|&sum| sum <= limit)).is_ok();
        if is_taken {
            self.resident_bytes.inc_by(bytes as i64);
        }
        is_taken
    }

    pub(super) fn give_back(&self, bytes: usize) {
        self.high_water.fetch_max(self.used.fetch_sub(bytes, SeqCst), Relaxed);
        self.resident_bytes.dec_by(bytes as i64);
        self.wake();
    }

    /// False if nothing is idle.
    pub fn evict_one(&self) -> bool {
        self.evict_one_of(|_| true)
    }

    pub fn evict_one_of(&self, may_go: impl Fn(&Idle) -> bool) -> bool {
        let candidates: Vec<_> = self.evictables.lock().values().filter_map(Weak::upgrade).collect();
        let idlest = candidates
            .iter()
            .filter_map(|each| Some((each.idle().filter(&may_go)?, each)))
            .min_by_key(|(idle, _)| *idle);
        idlest.map(|(_, idlest)| idlest.evict()).is_some()
    }

    /// Repeats `attempt`, which takes up to `bytes` or nothing, in order of arrival and as room is made.
    ///
    /// It is refused as soon as the room could come only from charges that are waiting or held.
    pub async fn wait_for<T>(&self, bytes: usize, what: &str, mut attempt: impl FnMut() -> Option<T>) -> Result<T> {
        let in_turn = async {
            let _turn = self.turn.lock().await;
            self.awaited.store(bytes, SeqCst);
            let started = Instant::now();
            let taken = loop {
                let taken = attempt();
                if taken.is_some() || self.waiting.load(SeqCst).saturating_add(bytes) > self.unheld() {
                    break taken;
                }
                let period = started.elapsed().as_millis() / HOLD_BACK.as_millis();
                self.is_holding_back.store(period % HOLD_BACK_EVERY == 1, Relaxed);
                let _ = timeout(RECHECK, self.freed.notified()).await;
            };
            self.is_holding_back.store(false, Relaxed);
            taken
        };
        timeout(self.patience, in_turn).await.ok().flatten().ok_or_else(|| self.no_room(what))
    }
}

pub struct Stalled {
    ledger: Arc<Ledger>,
    bytes: usize,
}

impl Drop for Stalled {
    fn drop(&mut self) {
        self.ledger.discount(Kind::Waiting, self.bytes);
    }
}

pub struct Fixed {
    ledger: Arc<Ledger>,
    charge: Charge,
}

impl Drop for Fixed {
    fn drop(&mut self) {
        self.ledger.fixed.fetch_sub(self.charge.bytes(), Relaxed);
    }
}

#[cfg(test)]
impl Ledger {
    pub fn of(limit: usize) -> Arc<Self> {
        Self::new(limit, "--memory-limit", Duration::from_secs(120), Gauge::default())
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::poll;

    use super::*;

    struct Cached(Idle, Mutex<Option<Charge>>);

    impl Evictable for Cached {
        fn idle(&self) -> Option<Idle> {
            self.1.lock().as_ref().map(|_| self.0)
        }

        fn evict(&self) {
            self.1.lock().take();
        }
    }

    #[test]
    fn arenas_go_first_and_then_the_model_that_was_used_longest_ago() {
        let (ledger, now) = (Ledger::of(30), Instant::now());
        let held = [Idle::Model { last_used: now + RECHECK }, Idle::Arenas, Idle::Model { last_used: now }];
        let held = held.map(|idle| Arc::new(Cached(idle, Mutex::new(Some(ledger.record(10))))));
        held.iter().for_each(|each| ledger.may_evict(Arc::downgrade(each) as _));
        let mut charge = ledger.nothing();
        for left in [[true, false, true], [true, false, false], [false; 3]] {
            assert!(charge.try_grow(10));
            assert_eq!(held.each_ref().map(|each| each.idle().is_some()), left);
        }
        assert!(!charge.try_grow(1));
    }

    #[tokio::test]
    async fn what_could_fit_waits_and_what_could_not_is_refused() {
        let ledger = Ledger::of(100);
        let first = ledger.take(60, "it").await.unwrap();
        assert_eq!(ledger.take(101, "it").await.err().unwrap().code, Code::TooLarge);
        let mut second = pin!(ledger.take(60, "it"));
        assert!(poll!(&mut second).is_pending());
        drop(first);
        assert_eq!((second.await.unwrap().bytes(), ledger.used()), (60, 60));
    }

    #[tokio::test]
    async fn nobody_waits_for_what_is_held_and_only_an_overdraft_passes_the_limit() {
        let ledger = Ledger::of(100);
        let mut state = ledger.take(100, "it").await.unwrap().held();
        assert_eq!(ledger.take(1, "it").await.err().unwrap().code, Code::Overloaded);
        let mut freeing = ledger.nothing();
        freeing.allow_overdraft(20);
        assert!(freeing.try_grow(20) && !freeing.try_grow(1));
        freeing.absorb(state.split(30));
        assert_eq!((ledger.used(), ledger.unheld()), (120, 30));
        drop((state, freeing));
        assert_eq!((ledger.used(), ledger.unheld()), (0, 100));
    }

    #[tokio::test]
    async fn a_wait_for_room_ends_with_the_ledgers_patience() {
        let ledger = Ledger::new(100, "--memory-limit", Duration::from_millis(1), Gauge::default());
        let _running = ledger.take(100, "it").await.unwrap();
        assert_eq!(ledger.take(1, "it").await.err().unwrap().code, Code::Overloaded);
    }

    #[tokio::test]
    async fn of_two_that_wait_for_each_other_one_is_refused() {
        let ledger = Ledger::of(100);
        let double = |mut charge: Charge| async move { charge.grow(40, "it").await.map_err(|error| error.code) };
        let outcomes = tokio::join!(biased; double(ledger.record(40)), double(ledger.record(40)));
        assert_eq!((outcomes, ledger.used()), ((Err(Code::Overloaded), Ok(())), 0));
    }
}
