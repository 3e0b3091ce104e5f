//! Who is alive. Each sidecar watches every other, and itself, so losing the database loses no peer.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::Sidecar;
use crate::proto::{Node, NodeId, Presence, WatchRequest};
use crate::{Client, connect, reason};

/// How long a peer that has just turned up is waited for.
const MEETING_BEATS: u32 = 3;

#[derive(Clone)]
pub(super) struct Peer {
    pub heard: Option<Heard>,
    /// It has shown signs of life, and has not had time to answer.
    is_expected: bool,
    retry: Arc<Notify>,
    forgotten: CancellationToken,
}

#[derive(Clone)]
pub(super) struct Heard {
    pub client: Client,
    pub presence: Presence,
    /// Ends when the node is lost or restarts.
    life: CancellationToken,
}

impl Peer {
    pub fn is_new(&self) -> bool {
        self.heard.is_none() && self.is_expected
    }

    pub fn node(&self) -> Option<&Node> {
        self.heard.as_ref()?.presence.node.as_ref()
    }
}

pub(super) type PeerMap = BTreeMap<String, Peer>;

/// By address.
#[derive(Default)]
pub(super) struct Peers(watch::Sender<PeerMap>);

impl Peers {
    pub fn all(&self) -> PeerMap {
        self.0.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<PeerMap> {
        self.0.subscribe()
    }

    pub fn contact(&self, address: &str) -> Option<Client> {
        Some(self.0.borrow().get(address)?.heard.as_ref()?.client.clone())
    }

    fn change(&self, address: &str, change: impl FnOnce(&mut Peer)) {
        self.0.send_if_modified(|peers| peers.get_mut(address).map(change).is_some());
    }
}

impl Sidecar {
    /// Watches those that the directory lists, and forgets those that are neither listed nor heard.
    pub(super) fn keep_peers(self: &Arc<Self>, listed: HashSet<&str>) {
        self.peers.0.send_if_modified(|peers| {
            let is_gone = |address: &String, peer: &mut Peer| {
                !listed.contains(address.as_str()) && peer.heard.is_none() && !peer.is_expected
            };
            peers.extract_if(.., is_gone).map(|(_, peer)| peer.forgotten.cancel()).count() > 0
        });
        for address in listed {
            if !self.peers.0.borrow().contains_key(address) {
                self.meet(address);
            }
        }
    }

    /// Tries a peer now, unless it is heard already.
    pub(super) fn meet(self: &Arc<Self>, address: &str) {
        self.peers.0.send_if_modified(|peers| {
            let peer = peers.entry(address.into()).or_insert_with(|| {
                let (retry, forgotten) = (Arc::new(Notify::new()), CancellationToken::new());
                let watching = self.clone().watch_peer(address.to_owned(), retry.clone());
                self.spawn(forgotten.clone().run_until_cancelled_owned(watching));
                Peer { heard: None, is_expected: false, retry, forgotten }
            });
            if peer.heard.is_some() || peer.is_expected {
                return false;
            }
            peer.is_expected = true;
            peer.retry.notify_one();
            let (sidecar, address) = (self.clone(), address.to_owned());
            self.spawn(async move {
                tokio::time::sleep(sidecar.beat() * MEETING_BEATS).await;
                sidecar.peers.change(&address, |peer| peer.is_expected = false);
            });
            true
        });
    }

    /// Waits briefly for the peers to be as wanted, and gives them either way.
    pub(super) async fn peers_when(&self, wanted: impl FnMut(&PeerMap) -> bool) -> PeerMap {
        let mut peers = self.peers.subscribe();
        let _ = tokio::time::timeout(self.beat() * MEETING_BEATS, peers.wait_for(wanted)).await;
        self.peers.all()
    }

    /// A token that ends when this incarnation of the node is lost. Another sidecar may have heard of it first.
    pub(super) async fn life_of(self: &Arc<Self>, node: &NodeId) -> Result<CancellationToken, String> {
        let life = |peers: &PeerMap| {
            let peer =
                peers.get(&node.address).filter(|peer| peer.node().is_some_and(|it| it.id.as_ref() == Some(node)));
            Some(peer?.heard.as_ref()?.life.clone())
        };
        self.meet(&node.address);
        let peers = self.peers_when(|peers| life(peers).is_some()).await;
        life(&peers)
            .ok_or_else(|| format!("{} cannot reach {}, or that has restarted", self.config.address, node.address))
    }

    async fn watch_peer(self: Arc<Self>, address: String, retry: Arc<Notify>) {
        let mut last_reason = None;
        loop {
            let why = self.listen_to(&address).await.map_or_else(|status| reason(&status), |()| "it stopped".into());
            let mut was_heard = false;
            self.peers.change(&address, |peer| {
                was_heard = peer.heard.take().map(|heard| heard.life.cancel()).is_some();
                peer.is_expected = false;
            });
            if was_heard || last_reason.as_ref() != Some(&why) {
                tracing::warn!(sidecar = address, why, "cannot reach a peer");
            }
            last_reason = Some(why);
            let _ = tokio::time::timeout(self.beat() / 2, retry.notified()).await;
        }
    }

    async fn listen_to(&self, address: &str) -> Result<(), Status> {
        let config = &self.config;
        let mut client =
            connect(address, &config.secret, config.tls.as_ref().map(|tls| &tls.client), config.patience).await?;
        let mut presences = client.watch(WatchRequest { address: config.address.clone() }).await?.into_inner();
        while let Some(presence) = presences.message().await? {
            self.peers.change(address, |peer| {
                let is_same = peer.node().map(|it| &it.id) == presence.node.as_ref().map(|it| &it.id);
                if !is_same {
                    let server = presence.node.as_ref().map(|node| node.server.as_str());
                    tracing::info!(sidecar = address, server, "a node has {}", server.map_or("left", |_| "joined"));
                }
                let kept = peer.heard.take().map(|heard| heard.life);
                let life = kept.inspect(|life| _ = (!is_same).then(|| life.cancel())).filter(|_| is_same);
                peer.heard = Some(Heard { client: client.clone(), presence, life: life.unwrap_or_default() });
            });
        }
        Ok(())
    }

    pub(super) fn presence(&self) -> Presence {
        let peers = self.peers.0.borrow();
        let unheard = peers.iter().filter(|(_, peer)| peer.heard.is_none() && !peer.is_expected);
        let node = self.attachment.borrow().as_ref().map(|attachment| Node {
            is_leaving: attachment.is_leaving.load(Ordering::Relaxed),
            failed_devices: attachment.failed_devices.lock().clone(),
            ..attachment.node.clone()
        });
        Presence { node, unheard: unheard.map(|(address, _)| address.clone()).collect() }
    }
}
