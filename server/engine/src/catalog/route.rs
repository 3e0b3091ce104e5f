//! Which versions take the requests that name none.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use millrace_store::TrafficShares;

use super::Version;

pub struct Route {
    serial: u64,
    /// Oldest first, never empty, and each above 0.
    shares: Vec<(Arc<Version>, u64)>,
}

impl Route {
    /// None if there are no versions.
    pub fn new(versions: &[Arc<Version>], weights: &TrafficShares) -> Option<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let share = |version: &Arc<Version>| {
            let weight = weights.get(&version.number).filter(|&&weight| weight > 0)?;
            Some((version.clone(), u64::from(*weight)))
        };
        let mut shares: Vec<_> = versions.iter().filter_map(share).collect();
        if shares.is_empty() {
            shares.push((versions.last()?.clone(), 1));
        }
        Some(Self { serial: SERIAL.fetch_add(1, Ordering::Relaxed), shares })
    }

    /// What is left of it without its deleted versions, if anything.
    pub(super) fn without_deleted(&self) -> Option<Self> {
        let shares: Vec<_> = self.shares.iter().filter(|(version, _)| !version.is_deleted()).cloned().collect();
        (!shares.is_empty()).then_some(Self { serial: self.serial, shares })
    }

    pub fn is_later_than(&self, other: &Self) -> bool {
        self.serial > other.serial
    }

    pub fn versions(&self) -> impl Iterator<Item = &Arc<Version>> {
        self.shares.iter().map(|(version, _)| version)
    }

    /// One at random, by weight.
    pub fn draw(&self) -> &Arc<Version> {
        let mut left = fastrand::u64(..self.shares.iter().map(|(_, weight)| weight).sum::<u64>());
        for (version, weight) in &self.shares {
            match left.checked_sub(*weight) {
                Some(rest) => left = rest,
                None => return version,
            }
        }
        self.newest()
    }

    /// The newest of those with the largest weight.
    pub fn heaviest(&self) -> &Arc<Version> {
        &self.shares.iter().max_by_key(|(_, weight)| weight).expect("a route is never empty").0
    }

    pub fn newest(&self) -> &Arc<Version> {
        &self.shares.last().expect("a route is never empty").0
    }
}
