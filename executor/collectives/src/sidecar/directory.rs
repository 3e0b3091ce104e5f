//! Membership and the leader's lease, which a database keeps on its own clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Sidecar;

/// How many beats an entry or a lease lasts.
const LIFE_BEATS: u32 = 6;
/// How many beats a reason to change leaders must last. Sidecars notice things up to a beat apart.
const DOUBT_BEATS: u32 = 3;

/// A live sidecar.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub address: String,
    pub incarnation: u64,
    /// The id of its server.
    pub server: Option<String>,
    /// How many sidecars it hears.
    pub reach: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub address: String,
    pub incarnation: u64,
    /// Rises whenever the holder changes.
    pub term: u32,
    pub is_expired: bool,
}

pub struct Roster {
    pub sidecars: Vec<Entry>,
    pub lease: Option<Lease>,
}

/// One cluster's rows. An error is its reason.
#[tonic::async_trait]
pub trait Directory: Send + Sync {
    /// Keeps the entry for `life`, and then reads.
    async fn announce(&self, entry: &Entry, life: Duration) -> Result<Roster, String>;

    /// Takes the lease for `life` if it is absent, expired or held under the entry's address, and gives its term.
    async fn claim(&self, entry: &Entry, life: Duration) -> Result<Option<u32>, String>;

    /// Ends the entry now, and the lease if it has that.
    async fn leave(&self, entry: &Entry) -> Result<(), String>;
}

/// Who led when the directory was last read.
#[derive(Clone, Default)]
pub(super) struct Leadership {
    pub address: Option<String>,
    pub term: u32,
    /// If it is this sidecar, a time before which the lease cannot have expired.
    pub own_until: Option<Instant>,
}

/// For how many beats in a row each has been so.
#[derive(Default)]
struct Doubts {
    outreached: u32,
    expired: u32,
}

impl Sidecar {
    pub(super) fn entry(&self) -> Entry {
        let peers = self.peers.all();
        // A server is listed only when the others know of it, so that a group can form as soon as it is.
        let is_known = peers.contains_key(&self.config.address) && !peers.values().any(|peer| peer.is_new());
        let server = self.attachment.borrow().as_ref().filter(|_| is_known).map(|it| it.node.server.clone());
        let reach = peers.values().filter(|peer| peer.heard.is_some()).count() as u32;
        Entry { address: self.config.address.clone(), incarnation: self.incarnation, server, reach }
    }

    pub(super) async fn follow(self: &Arc<Self>, directory: &dyn Directory) {
        let (mut attachment, mut peers) = (self.attachment.subscribe(), self.peers.subscribe());
        let (mut doubts, mut is_down) = (Doubts::default(), false);
        loop {
            let entry = self.entry();
            let renewed = tokio::time::timeout(self.beat() * LIFE_BEATS, self.renew(directory, &entry, &mut doubts));
            let error = renewed.await.unwrap_or_else(|_| Err("it does not answer".into())).err();
            match (&error, std::mem::replace(&mut is_down, error.is_some())) {
                (Some(error), false) => tracing::warn!(error, "no group can form until the database is back"),
                (None, true) => tracing::info!("the database is back"),
                _ => {}
            }
            let server_changed = async {
                while self.entry().server == entry.server {
                    let _ = tokio::select! { it = attachment.changed() => it, it = peers.changed() => it };
                }
            };
            let _ = tokio::time::timeout(self.beat(), server_changed).await;
        }
    }

    async fn renew(
        self: &Arc<Self>,
        directory: &dyn Directory,
        own: &Entry,
        doubts: &mut Doubts,
    ) -> Result<(), String> {
        let life = self.beat() * LIFE_BEATS;
        let Roster { sidecars, lease } = directory.announce(own, life).await?;
        self.keep_peers(sidecars.iter().map(|entry| entry.address.as_str()).collect());

        // A leader that reaches the database but not its peers must give way to one that reaches more of them.
        let count = |beats: u32, holds: bool| if holds { beats + 1 } else { 0 };
        doubts.outreached = count(doubts.outreached, sidecars.iter().any(|entry| entry.reach > own.reach));
        doubts.expired = count(doubts.expired, lease.as_ref().is_some_and(|lease| lease.is_expired));
        let should_claim = match &lease {
            None => true,
            Some(lease) if lease.address == own.address => doubts.outreached <= DOUBT_BEATS,
            // After an outage every lease has expired, and a holder that is still there should keep its groups.
            Some(lease) if self.peers.contact(&lease.address).is_some() => {
                doubts.expired > DOUBT_BEATS && doubts.outreached == 0
            }
            Some(lease) => lease.is_expired && doubts.outreached == 0,
        };

        let asked = Instant::now();
        let claimed = if should_claim { directory.claim(own, life).await? } else { None };
        let leadership = match (claimed, lease) {
            (Some(term), _) => Leadership { address: Some(own.address.clone()), term, own_until: Some(asked + life) },
            (None, Some(lease)) if lease.incarnation == own.incarnation && !should_claim => return Ok(()),
            (None, lease) => {
                // Having lost a race, it reads who won.
                let lease = if should_claim { directory.announce(own, life).await?.lease } else { lease };
                let (address, term) = lease.map(|lease| (lease.address, lease.term)).unzip();
                Leadership { address, term: term.unwrap_or(0), own_until: None }
            }
        };
        if self.leadership.send_replace(leadership.clone()).term != leadership.term {
            tracing::info!(leader = leadership.address, term = leadership.term, "the cluster has a leader");
        }
        Ok(())
    }
}
