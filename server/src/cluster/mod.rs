//! This server among others: the list of nodes, and requests that run on several ranks.

mod directory;
mod host;
mod nodes;
mod requests;

use std::sync::Arc;

use millrace_collectives::member::{self, Member};
use millrace_collectives::{PATIENCE, Secret, proto};
use tokio::task::JoinSet;

pub use self::directory::StoredDirectory;
pub use self::nodes::Node;
pub use self::requests::work_of;
use crate::devices::Devices;
use crate::service::Service;

pub struct SidecarContact {
    /// `HOST:PORT`.
    pub address: String,
    pub secret: Secret,
}

pub struct Cluster {
    node: Node,
    /// Both are there if the server has a sidecar.
    member: Option<Member>,
    name: Option<String>,
}

impl Cluster {
    pub fn new(devices: &Devices, sidecar: Option<SidecarContact>) -> Self {
        let (node, name) = (Node::own(devices), sidecar.as_ref().map(|it| it.secret.cluster().to_owned()));
        let member = sidecar.map(|SidecarContact { address, secret }| {
            let node = proto::Node {
                id: None,
                server: node.id.clone(),
                device_kind: node.devices[0].kind.clone(),
                device_count: node.devices.len() as u32,
                build: format!("{} {}", env!("CARGO_PKG_VERSION"), millrace_compiler::BUILD),
            };
            Member::new(member::Config { sidecar: address, secret, node, patience: PATIENCE })
        });
        Self { node, member, name }
    }

    pub fn sent_bytes(&self) -> u64 {
        self.member.as_ref().map_or(0, Member::sent_bytes)
    }
}

/// The server is in the cluster until the set is dropped.
pub fn start(service: &Arc<Service>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    if service.store.is_shared() {
        tasks.spawn(nodes::stay_listed(service.clone()));
    }
    if service.cluster.member.is_some() {
        tasks.spawn(host::serve(service.clone()));
    }
    tasks
}
