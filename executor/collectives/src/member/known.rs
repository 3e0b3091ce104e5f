//! The groups that a node knows of, and when it asks the leader for more.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use millrace_ir::Result;
use tokio_util::sync::CancellationToken;

use super::{Group, Member, Session, refusal};
use crate::proto::{self, FindGroupRequest};
use crate::sidecar::placement::place;
use crate::{beat, unavailable};

/// How often a key's requests look whether the cluster has room for another group. That makes no call.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// After the leader has not filled room that this node sees.
const SEARCH_INTERVAL_BEATS: u32 = 2;
/// How long the first requests wait to hear of more groups than one.
const SEARCH_PATIENCE_BEATS: u32 = 3;
/// A retired group is kept until it has been idle so long, for the requests that others have already given it.
const RETIREMENT: Duration = Duration::from_secs(2);

/// One key's groups.
#[derive(Default)]
pub(super) struct Known {
    pub groups: Vec<Arc<Group>>,
    /// While the leader is being asked for more, what ends with that.
    search: Option<CancellationToken>,
    next_look: Option<Instant>,
}

impl Known {
    fn live(&self) -> Vec<Arc<Group>> {
        let is_live = |group: &&Arc<Group>| group.is_formed.load(Ordering::Relaxed) && !group.is_retired();
        self.groups.iter().filter(is_live).cloned().collect()
    }
}

impl Member {
    /// The key's groups, of which there is at least one. Once they fill the cluster, this makes no call (C9).
    pub async fn groups(&self, key: &str, size: u32) -> Result<Vec<Arc<Group>>> {
        let session = self.open_session()?;
        // The leader's first answer may be a group that this node knows to be over, which the next question tells it.
        for _ in 0..2 {
            if session.live(key).is_empty() {
                session.ask(key, size).await?;
                session.groups.lock().entry(key.into()).or_default().next_look = None;
            }
        }
        if let Some(search) = session.search_if_room(key, size)
            && !session.live(key).iter().any(|group| group.has_been_tried())
        {
            let _ = tokio::time::timeout(beat(self.config.patience) * SEARCH_PATIENCE_BEATS, search.cancelled()).await;
        }
        Some(session.live(key)).filter(|live| !live.is_empty()).ok_or_else(|| unavailable("its groups keep changing"))
    }

    /// Lets go of the groups that are no longer wanted, or long retired. Their steps in flight go on.
    pub fn retain_groups(&self, is_wanted: impl Fn(&Group) -> bool) {
        let Ok(session) = self.session() else { return };
        let is_over = |group: &Group| !is_wanted(group) || (group.is_retired() && group.has_been_idle_for(RETIREMENT));
        let mut over = Vec::new();
        session.groups.lock().retain(|_, known| {
            over.extend(known.groups.extract_if(.., |group| is_over(group)));
            !known.groups.is_empty()
        });
        over.iter().for_each(|group| group.retire());
    }
}

impl Session {
    fn live(&self, key: &str) -> Vec<Arc<Group>> {
        self.groups.lock().get(key).map(Known::live).unwrap_or_default()
    }

    fn has_room(&self, key: &str, size: u32, live: &[Arc<Group>]) -> bool {
        let id = proto::GroupId { key: key.into(), epoch: 0 };
        place(id, size as usize, &self.presences(), live.iter().map(|group| &group.table)).is_ok()
    }

    /// Asks for more groups in the background, while devices are in none. It gives what ends with the search.
    fn search_if_room(self: &Arc<Self>, key: &str, size: u32) -> Option<CancellationToken> {
        let mut groups = self.groups.lock();
        let (known, now) = (groups.get_mut(key)?, Instant::now());
        known.search.take_if(|search| search.is_cancelled());
        if known.search.is_none() && known.next_look.is_none_or(|next| now >= next) {
            known.next_look = Some(now + LOOK_INTERVAL);
            if self.has_room(key, size, &known.live()) {
                let under_way = known.search.insert(CancellationToken::new()).clone().drop_guard();
                let (session, key) = (self.clone(), key.to_owned());
                self.contact.spawn(async move {
                    session.search(&key, size).await;
                    drop(under_way);
                });
            }
        }
        known.search.clone()
    }

    async fn search(&self, key: &str, size: u32) {
        let mut heard = Vec::from_iter(self.live(key).iter().map(|group| group.epoch()));
        // No cluster has more groups than devices, however often they end.
        let devices: u32 = self.nodes.lock().iter().map(|node| node.device_count).sum();
        for _ in 0..devices {
            if !self.has_room(key, size, &self.live(key)) {
                return;
            }
            match self.ask(key, size).await {
                Ok(epoch) if !heard.contains(&epoch) => heard.push(epoch),
                _ => break,
            }
        }
        if let Some(known) = self.groups.lock().get_mut(key) {
            known.next_look = Some(Instant::now() + beat(self.contact.patience) * SEARCH_INTERVAL_BEATS);
        }
    }

    /// Tells the leader what this node knows of the key, and learns of one group.
    async fn ask(&self, key: &str, size: u32) -> Result<u64> {
        let mut request = FindGroupRequest { key: key.into(), size, ..FindGroupRequest::default() };
        if let Some(known) = self.groups.lock().get(key) {
            request.ended = known.groups.iter().filter(|group| group.is_retired()).map(|group| group.epoch()).collect();
            request.known = known.live().iter().map(|group| group.table.clone()).collect();
        }
        let table = self.contact.client.clone().find_group(request).await.map_err(refusal)?.into_inner();
        // A member is invited only once, so an epoch that it has let go of is over.
        let is_over = table.nodes().contains(&self.contact.own) && self.find(&table.id()).is_none();
        let group = self.remember(table);
        if is_over {
            group.end(unavailable("this node has left the epoch"));
        }
        group.is_formed.store(true, Ordering::Relaxed);
        Ok(group.epoch())
    }

    /// Of two groups that share a device, the later replaces the earlier, whichever this node hears of first (C13).
    pub(super) fn remember(&self, table: proto::Group) -> Arc<Group> {
        let (id, mut groups) = (table.id(), self.groups.lock());
        let known = &mut groups.entry(id.key).or_default().groups;
        if let Some(same) = known.iter().find(|group| group.epoch() == id.epoch) {
            return same.clone();
        }
        let group = Group::new(table, self.contact.clone());
        self.review(&group);
        for other in known.iter().filter(|other| !other.is_retired() && other.table.overlaps(&group.table)) {
            if other.epoch() < id.epoch { other } else { &group }.retire();
        }
        known.push(group.clone());
        group
    }

    fn find(&self, id: &proto::GroupId) -> Option<Arc<Group>> {
        self.groups.lock().get(&id.key)?.groups.iter().find(|group| group.epoch() == id.epoch).cloned()
    }

    /// The group, if the epoch has not ended and the rank is on this node.
    pub(super) fn current(&self, id: Option<&proto::GroupId>, rank: u32) -> Option<Arc<Group>> {
        self.find(id?).filter(|group| !group.has_ended() && group.is_here(rank as usize))
    }
}
