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
const GPU_CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Serialize, Deserialize)]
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
    /// Without the GPUs that have failed.
    fn own_node(&self) -> Node {
        let works = |index: usize| self.devices.gpus().get(index).is_none_or(|gpu| gpu.failure().is_none());
        let devices = self.node.devices.iter().enumerate().filter(|&(index, _)| works(index));
        Node { devices: devices.map(|(_, device)| device.clone()).collect(), ..self.node.clone() }
    }

    pub async fn nodes(&self) -> Result<Vec<Node>> {
        let own = self.own_node();
        let records = if self.store.is_shared() { self.store.nodes(self.name.as_deref()).await? } else { Vec::new() };
        let nodes = records.into_iter().map(|record| {
            let devices = serde_json::from_str(&record.devices).unwrap_or_default();
            Node { id: record.id, sidecar: record.sidecar, devices }
        });
        let mut nodes: Vec<_> = nodes.collect();
        match nodes.iter_mut().find(|node| node.id == own.id) {
            Some(listed) => listed.devices = own.devices,
            None => nodes.push(own),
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
    // This clears away the rows of servers that were killed.
    cluster.leave().await;
    loop {
        let Node { id, devices, .. } = cluster.own_node();
        // The feed reports outages.
        let _ = cluster.store.renew_node(&id, &serde_json::json!(devices).to_string(), PATIENCE).await;
        tokio::time::sleep(RENEWAL_INTERVAL).await;
    }
}

pub(super) async fn withdraw_failed_gpus(cluster: Arc<Cluster>) {
    let (Some(member), gpus @ [_, ..]) = (&cluster.member, cluster.devices.gpus()) else { return };
    loop {
        (0..gpus.len()).filter(|&index| gpus[index].failure().is_some()).for_each(|index| member.withdraw(index));
        tokio::time::sleep(GPU_CHECK_INTERVAL).await;
    }
}
