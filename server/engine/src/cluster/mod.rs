//! Owns this server's membership among others: the list of nodes, and requests that run on several ranks.

mod caches;
mod directory;
mod generation;
mod groups;
mod host;
mod nodes;
mod rank_cache;
mod requests;
mod tables;

use std::sync::Arc;

use millrace_collectives::member::{self, Member};
use millrace_collectives::{ClientTls, PATIENCE, Secret, proto};
use millrace_store::Store;
use tokio::task::JoinSet;

use self::caches::Caches;
pub use self::directory::StoredDirectory;
pub(crate) use self::generation::SharedCache;
pub use self::nodes::Node;
use crate::catalog::Catalog;
use crate::devices::Devices;
use crate::feed::Feed;
use crate::loading::Loader;
use crate::memory::Ledger;
use crate::runner::Runner;

pub struct SidecarContact {
    /// `HOST:PORT`.
    pub address: String,
    pub secret: Secret,
    pub tls: Option<ClientTls>,
}

pub struct Cluster {
    store: Store,
    feed: Arc<Feed>,
    ledger: Arc<Ledger>,
    loader: Arc<Loader>,
    catalog: Arc<Catalog>,
    runner: Arc<Runner>,
    caches: Caches,
    devices: Devices,
    /// As it was at the start.
    node: Node,
    /// Both are there if the server has a sidecar.
    member: Option<Member>,
    name: Option<String>,
}

/// The parts of the engine with which a node runs its ranks.
pub(crate) struct Parts {
    pub store: Store,
    pub feed: Arc<Feed>,
    pub ledger: Arc<Ledger>,
    pub loader: Arc<Loader>,
    pub catalog: Arc<Catalog>,
    pub runner: Arc<Runner>,
}

impl Cluster {
    /// Only nodes of one `build` run a request together.
    pub(crate) fn new(parts: Parts, devices: &Devices, build: &str, sidecar: Option<SidecarContact>) -> Arc<Self> {
        let Parts { store, feed, ledger, loader, catalog, runner } = parts;
        let (node, name) = (Node::own(devices), sidecar.as_ref().map(|it| it.secret.cluster().to_owned()));
        let member = sidecar.map(|SidecarContact { address, secret, tls }| {
            let node = proto::Node {
                id: None,
                server: node.id.clone(),
                device_kind: node.devices[0].kind.clone(),
                device_count: node.devices.len() as u32,
                build: format!("{} {build}", env!("CARGO_PKG_VERSION")),
                is_leaving: false,
                failed_devices: Vec::new(),
            };
            Member::new(member::Config { sidecar: address, secret, tls, node, patience: PATIENCE })
        });
        let (caches, devices) = (Caches::default(), devices.clone());
        Arc::new(Self { store, feed, ledger, loader, catalog, runner, caches, devices, node, member, name })
    }

    /// The server is in the cluster until the set is dropped.
    pub fn join(self: &Arc<Self>) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        if self.store.is_shared() {
            tasks.spawn(nodes::stay_listed(self.clone()));
        }
        if self.member.is_some() {
            tasks.spawn(host::serve(self.clone()));
            tasks.spawn(caches::free_abandoned(self.clone()));
            tasks.spawn(groups::forget_deleted(self.clone()));
            tasks.spawn(nodes::withdraw_failed_gpus(self.clone()));
        }
        tasks
    }

    /// Has groups form without this node, and waits until it has finished its part of other nodes' requests.
    pub async fn drain(&self) {
        if let Some(member) = &self.member {
            member.leave().await;
        }
    }

    pub fn sent_bytes(&self) -> u64 {
        self.member.as_ref().map_or(0, Member::sent_bytes)
    }
}
