//! One device's account of its memory: taking, waiting for room, and evicting.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;
use tokio::time::timeout;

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
    Arenas,
    Model { last_used: Instant },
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
    /// The part of `used` that waiting would not bring back.
    tied: AtomicUsize,
    /// The part of `tied` that only deleting a model brings back.
    fixed: AtomicUsize,
    evictables: Mutex<Vec<Weak<dyn Evictable>>>,
    /// Those who wait for room do so in order of arrival.
    turn: tokio::sync::Mutex<()>,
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
            tied: AtomicUsize::new(0),
            fixed: AtomicUsize::new(0),
            evictables: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
            freed: Notify::new(),
            is_holding_back: AtomicBool::new(false),
        })
    }

    /// The most that could ever be free.
    pub fn limit(&self) -> usize {
        self.limit.saturating_sub(self.fixed.load(Relaxed))
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// Whether use has fallen well below its peak since this last said so.
    pub fn has_fallen_from_peak(&self) -> bool {
        let used = self.used();
        self.high_water.fetch_update(Relaxed, Relaxed, |peak| (peak > used + FALL_BYTES).then_some(used)).is_ok()
    }

    pub fn patience(&self) -> Duration {
        self.patience
    }

    pub fn may_evict(&self, evictable: Weak<dyn Evictable>) {
        let mut evictables = self.evictables.lock();
        evictables.retain(|each| each.strong_count() > 0 && !each.ptr_eq(&evictable));
        evictables.push(evictable);
    }

    pub fn nothing(self: &Arc<Self>) -> Charge {
        Charge { ledger: self.clone(), bytes: 0 }
    }

    /// Counts memory that exists already, whether or not there is room.
    pub fn record(self: &Arc<Self>, bytes: usize) -> Charge {
        self.used.fetch_add(bytes, SeqCst);
        self.resident_bytes.inc_by(bytes as i64);
        Charge { ledger: self.clone(), bytes }
    }

    /// Waits for room. `what` names the need in a refusal.
    pub async fn take(self: &Arc<Self>, bytes: usize, what: &str) -> Result<Charge> {
        let mut charge = self.nothing();
        charge.grow(bytes, what).await.map(|()| charge)
    }

    /// Marks charged bytes as not worth waiting for: they are never evicted, or their holder is itself waiting.
    pub fn tie(self: &Arc<Self>, bytes: usize) -> Tied {
        self.tied.fetch_add(bytes, SeqCst);
        Tied { ledger: self.clone(), bytes }
    }

    /// Counts memory that stays for as long as its model exists.
    pub fn fix(self: &Arc<Self>, bytes: usize) -> Fixed {
        self.fixed.fetch_add(bytes, Relaxed);
        Fixed { charge: self.record(bytes), _tied: self.tie(bytes) }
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

    fn try_take(&self, bytes: usize) -> bool {
        let with_bytes = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= self.limit);
        while bytes > 0 && self.used.fetch_update(SeqCst, SeqCst, with_bytes).is_err() {
            if !self.evict_one() {
                return false;
            }
        }
        self.resident_bytes.inc_by(bytes as i64);
        true
    }

    fn evict_one(&self) -> bool {
        let candidates: Vec<_> = self.evictables.lock().iter().filter_map(Weak::upgrade).collect();
        let idlest = candidates.iter().filter_map(|each| Some((each.idle()?, each))).min_by_key(|(idle, _)| *idle);
        idlest.map(|(_, idlest)| idlest.evict()).is_some()
    }

    /// False if the room could come only from others who are waiting too.
    async fn take_in_turn(&self, bytes: usize) -> bool {
        let _turn = self.turn.lock().await;
        let started = Instant::now();
        let is_taken = loop {
            if self.try_take(bytes) {
                break true;
            }
            if self.tied.load(SeqCst) + bytes > self.limit {
                break false;
            }
            let period = started.elapsed().as_millis() / HOLD_BACK.as_millis();
            self.is_holding_back.store(period % HOLD_BACK_EVERY == 1, Relaxed);
            let _ = timeout(RECHECK, self.freed.notified()).await;
        };
        self.is_holding_back.store(false, Relaxed);
        is_taken
    }
}

/// Bytes on a ledger, until this is dropped.
pub struct Charge {
    ledger: Arc<Ledger>,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Evicts if it must, and never waits.
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        let is_taken = self.ledger.try_take(bytes);
        self.bytes += if is_taken { bytes } else { 0 };
        is_taken
    }

    pub async fn grow(&mut self, bytes: usize, what: &str) -> Result<()> {
        self.ledger.check_could_fit(self.bytes.saturating_add(bytes), what)?;
        if self.try_grow(bytes) {
            return Ok(());
        }
        let _tied = self.ledger.tie(self.bytes);
        if timeout(self.ledger.patience, self.ledger.take_in_turn(bytes)).await != Ok(true) {
            return Err(self.ledger.no_room(what));
        }
        self.bytes += bytes;
        Ok(())
    }

    /// Moves up to `bytes` to a charge of their own.
    pub fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { ledger: self.ledger.clone(), bytes }
    }

    pub fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        let freed = self.bytes.saturating_sub(bytes);
        if freed > 0 {
            self.bytes = bytes;
            self.ledger.high_water.fetch_max(self.ledger.used.fetch_sub(freed, SeqCst), Relaxed);
            self.ledger.resident_bytes.dec_by(freed as i64);
            self.ledger.wake();
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

pub struct Tied {
    ledger: Arc<Ledger>,
    bytes: usize,
}

impl Drop for Tied {
    fn drop(&mut self) {
        self.ledger.tied.fetch_sub(self.bytes, SeqCst);
    }
}

pub struct Fixed {
    charge: Charge,
    _tied: Tied,
}

impl Drop for Fixed {
    fn drop(&mut self) {
        self.charge.ledger.fixed.fetch_sub(self.charge.bytes, Relaxed);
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

    struct Held(Idle, Mutex<Option<Charge>>);

    impl Evictable for Held {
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
        let held = held.map(|idle| Arc::new(Held(idle, Mutex::new(Some(ledger.record(10))))));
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
    async fn of_two_that_wait_for_each_other_one_is_refused() {
        let ledger = Ledger::of(100);
        let double = |mut charge: Charge| async move { charge.grow(40, "it").await.map_err(|error| error.code) };
        let outcomes = tokio::join!(biased; double(ledger.record(40)), double(ledger.record(40)));
        assert_eq!((outcomes, ledger.used()), ((Err(Code::Overloaded), Ok(())), 0));
    }
}
