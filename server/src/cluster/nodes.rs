//! The list of live servers.

use std::sync::Arc;
use std::time::Duration;

use millrace_collectives::PATIENCE;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::devices::Devices;
use crate::error::Result;
use crate::host;
use crate::service::Service;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, ToSchema)]
pub struct Node {
    /// The host's name, and a number that is drawn when the server starts.
    pub id: String,
    /// The address of its sidecar. Null unless that is live too.
    #[schema(required)]
    pub sidecar: Option<String>,
    /// Its GPUs, or else its CPU. Each can be one rank.
    pub devices: Vec<NodeDevice>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct NodeDevice {
    #[schema(example = "cpu")]
    pub kind: String,
    pub name: String,
}

impl Node {
    pub(super) fn own(devices: &Devices) -> Self {
        let gpus = devices.gpus().iter().map(|gpu| NodeDevice { kind: "cuda".into(), name: gpu.name().into() });
        let mut listed: Vec<_> = gpus.collect();
        if listed.is_empty() {
            let name = format!("{}, {} threads", devices.cpu.instruction_set(), devices.cpu.threads());
            listed.push(NodeDevice { kind: "cpu".into(), name });
        }
        Self { id: format!("{}-{:08x}", host::name(), fastrand::u32(..)), sidecar: None, devices: listed }
    }
}

impl Service {
    pub async fn nodes(&self) -> Result<Vec<Node>> {
        let own = &self.cluster.node;
        let records =
            if self.store.is_shared() { self.store.nodes(self.cluster.name.as_deref()).await? } else { Vec::new() };
        let nodes = records.into_iter().map(|record| {
            let devices = serde_json::from_str(&record.devices).unwrap_or_default();
            Node { id: record.id, sidecar: record.sidecar, devices }
        });
        let mut nodes: Vec<_> = nodes.collect();
        if nodes.iter().all(|node| node.id != own.id) {
            nodes.push(own.clone());
        }
        Ok(nodes)
    }

    /// If this fails, the entry soon expires.
    pub async fn leave_cluster(&self) {
        if self.store.is_shared() {
            let _ = self.store.remove_node(&self.cluster.node.id).await;
        }
    }
}

pub(super) async fn stay_listed(service: Arc<Service>) {
    let Node { id, devices, .. } = &service.cluster.node;
    let devices = serde_json::json!(devices).to_string();
    // This clears away the rows of servers that were killed.
    service.leave_cluster().await;
    loop {
        // The catalog reports outages.
        let _ = service.store.renew_node(id, &devices, PATIENCE).await;
        tokio::time::sleep(RENEWAL_INTERVAL).await;
    }
}
