//! Which of a key's groups takes a request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::select_all;
use millrace_ir::Result;

use super::{Group, Member};

/// A group that has failed is asked to load again after a time, which doubles with each failure to do so.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// Rank 0 tells its backlog only in replies, so an old figure would keep requests away for ever.
const BACKLOG_LIFE: Duration = Duration::from_secs(1);

/// How a group has served this node.
#[derive(Clone, Copy, Default)]
pub(super) struct Standing {
    /// Every rank has loaded its share, and the group has failed no request since.
    is_loaded: bool,
    is_loading: bool,
    failed_at: Option<Instant>,
    failed_loads: u32,
    backlog: Option<(usize, Instant)>,
}

impl Member {
    /// The group for the next request: the least busy of those that have loaded, and of equals the nearest.
    pub async fn group(&self, key: &str, size: u32) -> Result<Arc<Group>> {
        let groups = self.groups(key, size).await?;
        groups.iter().for_each(Group::load_soon);
        // A request waits for a first load only to learn which group can take it.
        while groups.len() > 1 && !groups.iter().any(|group| group.standing().is_loaded) {
            let untried: Vec<_> = groups.iter().filter(|group| !group.has_been_tried() && !group.has_ended()).collect();
            if untried.is_empty() {
                break;
            }
            select_all(untried.into_iter().map(|group| Box::pin(group.tried())).collect::<Vec<_>>()).await;
        }
        let preference = |group: &Arc<Group>| {
            let Standing { is_loaded, failed_loads, failed_at, .. } = group.standing();
            let nearest_rank = (0..group.size()).find(|&rank| group.is_here(rank));
            let distance = nearest_rank.map_or(2, |rank| rank.min(1));
            let trouble = (!is_loaded).then_some((failed_loads, failed_at));
            (group.is_retired(), trouble, group.requests(), distance, fastrand::u32(..))
        };
        Ok(groups.into_iter().min_by_key(preference).expect("there is a group"))
    }
}

impl Group {
    fn standing(&self) -> Standing {
        *self.standing.borrow()
    }

    /// How many it has in flight, as far as this node can tell.
    fn requests(&self) -> usize {
        let told = self.standing().backlog.filter(|(_, at)| at.elapsed() < BACKLOG_LIFE).map_or(0, |(count, _)| count);
        self.calls.in_flight().max(self.steps.in_flight()).max(told)
    }

    pub(super) fn note_backlog(&self, requests: usize) {
        self.standing.send_modify(|it| it.backlog = Some((requests, Instant::now())));
    }

    /// Has this node's requests prefer other groups, until this one has loaded again.
    pub fn note_failure(&self) {
        self.standing.send_modify(|it| (it.is_loaded, it.failed_at) = (false, Some(Instant::now())));
    }

    pub fn has_failed_since(&self, time: Instant) -> bool {
        self.standing().failed_at.is_some_and(|at| at >= time)
    }

    pub(super) fn note_load(&self, is_loaded: bool) {
        self.standing.send_modify(|it| {
            (it.is_loaded, it.is_loading) = (is_loaded, false);
            it.failed_loads = if is_loaded { 0 } else { it.failed_loads + 1 };
            it.failed_at = if is_loaded { it.failed_at } else { Some(Instant::now()) };
        });
    }

    pub(super) fn has_been_tried(&self) -> bool {
        self.standing().has_been_tried()
    }

    async fn tried(&self) {
        let mut standing = self.standing.subscribe();
        self.ended.run_until_cancelled(async { standing.wait_for(Standing::has_been_tried).await.is_ok() }).await;
    }

    /// Has the ranks load in the background, if that is due.
    fn load_soon(self: &Arc<Self>) {
        let is_due = self.standing.send_if_modified(|it| {
            let delay = LONGEST_RETRY.min(FIRST_RETRY * (1 << it.failed_loads.min(16)));
            let is_due = !it.is_loaded && !it.is_loading && it.failed_at.is_none_or(|at| at.elapsed() >= delay);
            it.is_loading |= is_due;
            is_due
        });
        if is_due {
            let group = self.clone();
            self.contact.spawn(async move {
                if let Err(why) = group.prepare().await {
                    tracing::warn!(
                        group = group.key(),
                        epoch = group.epoch(),
                        why = why.message,
                        "a group cannot load"
                    );
                }
            });
        }
    }
}

impl Standing {
    fn has_been_tried(&self) -> bool {
        self.is_loaded || self.failed_at.is_some()
    }
}
