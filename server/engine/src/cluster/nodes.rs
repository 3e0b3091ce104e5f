//! The list of live servers.

use std::sync::Arc;
use std::time::Duration;

use millrace_collectives::PATIENCE;
use serde::{Deserialize, Serialize};

use super::Cluster;
use crate::devices::Devices;
use crate::error::Result;
use crate::host;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct Node {
    /// The host's name, and a number that is drawn when the server starts.
    pub id: String,
    /// The address of its sidecar. Null unless that is live too.
    #[cfg_attr(feature = "schema", schema(required))]
    pub sidecar: Option<String>,
    /// Its GPUs, or else its CPU. Each can be one rank.
    pub devices: Vec<NodeDevice>,
}

#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct NodeDevice {
    #[cfg_attr(feature = "schema", schema(example = "cpu"))]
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

impl Cluster {
    pub async fn nodes(&self) -> Result<Vec<Node>> {
        let own = &self.node;
        let records = if self.store.is_shared() { self.store.nodes(self.name.as_deref()).await? } else { Vec::new() };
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
    pub async fn leave(&self) {
        if self.store.is_shared() {
            let _ = self.store.remove_node(&self.node.id).await;
        }
    }
}

pub(super) async fn stay_listed(cluster: Arc<Cluster>) {
    let Node { id, devices, .. } = &cluster.node;
    let devices = serde_json::json!(devices).to_string();
    // This clears away the rows of servers that were killed.
    cluster.leave().await;
    loop {
        // The feed reports outages.
        let _ = cluster.store.renew_node(id, &devices, PATIENCE).await;
        tokio::time::sleep(RENEWAL_INTERVAL).await;
    }
}
