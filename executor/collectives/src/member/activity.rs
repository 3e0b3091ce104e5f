//! Whether a node, or one of its groups, has work in flight.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Group;

/// How many calls or steps are in flight, and when that last changed.
pub(super) struct Activity(Mutex<(usize, Instant)>);

impl Activity {
    pub fn new() -> Self {
        Self(Mutex::new((0, Instant::now())))
    }

    pub fn has_been_idle_for(&self, time: Duration) -> bool {
        let (in_flight, since) = *self.0.lock();
        in_flight == 0 && since.elapsed() >= time
    }

    pub fn in_flight(&self) -> usize {
        self.0.lock().0
    }

    fn count(&self, change: isize) {
        let mut state = self.0.lock();
        *state = (state.0.saturating_add_signed(change), Instant::now());
    }
}

/// Counts as work of a group and of its node, until it is dropped.
pub struct Busy([Arc<Activity>; 2]);

impl Busy {
    /// For a request, from when it is given to the group until it has its answer.
    pub fn new(group: &Group) -> Self {
        Self::counted_in(&group.calls, group)
    }

    pub(super) fn with_step(group: &Group) -> Self {
        Self::counted_in(&group.steps, group)
    }

    fn counted_in(own: &Arc<Activity>, group: &Group) -> Self {
        let activities = [own.clone(), group.contact.activity.clone()];
        activities.iter().for_each(|activity| activity.count(1));
        Self(activities)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.iter().for_each(|activity| activity.count(-1));
    }
}
