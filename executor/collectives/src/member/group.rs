//! One epoch of a group, as a node knows it.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use millrace_ir::{Error, Result};
use millrace_ops::collective::Connection;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::{SetOnce, mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::activity::Activity;
use super::choice::Standing;
use super::circuit::Circuit;
use super::{Contact, refusal};
use crate::proto::{self, CompleteGroupRequest, GetStepSequenceRequest, NodeId};
use crate::unavailable;

/// Takes the links from lower ranks, each with its rank.
pub(super) type Assembly = mpsc::UnboundedSender<(usize, TcpStream)>;

pub struct Group {
    pub(super) table: proto::Group,
    pub(super) contact: Arc<Contact>,
    /// The epoch is over, and so is all that waits in it.
    pub(super) ended: CancellationToken,
    why_ended: OnceLock<Error>,
    /// New requests go to another epoch, and those in flight go on.
    pub(super) retired: CancellationToken,
    pub(super) calls: Arc<Activity>,
    pub(super) steps: Arc<Activity>,
    /// Every member has joined, and so will take calls.
    pub(super) is_formed: AtomicBool,
    pub(super) standing: watch::Sender<Standing>,
    /// Set once this node has joined.
    first_step: SetOnce<u64>,
    steps_begun: AtomicU64,
    /// Rank 0's.
    pub(super) idle_circuits: Mutex<Vec<Circuit>>,
    /// By circuit and the rank here that is putting it together.
    pub(super) assemblies: Mutex<HashMap<(u64, usize), Assembly>>,
    /// Links to rank 0 that no call is using.
    pub(super) idle_links: Mutex<Vec<TcpStream>>,
    /// By rank here, once its GPU has tried to connect to the others. `None` if they could not.
    pub(super) connections: Mutex<HashMap<usize, Option<Connection>>>,
    /// For whatever the host keeps for as long as the epoch lasts.
    pub kept: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Group {
    pub(super) fn new(table: proto::Group, contact: Arc<Contact>) -> Arc<Self> {
        let ended = contact.life.child_token();
        Arc::new(Self {
            table,
            contact,
            retired: ended.child_token(),
            ended,
            why_ended: OnceLock::new(),
            calls: Arc::new(Activity::new()),
            steps: Arc::new(Activity::new()),
            is_formed: AtomicBool::new(false),
            standing: watch::Sender::default(),
            first_step: SetOnce::new(),
            steps_begun: AtomicU64::new(0),
            idle_circuits: Mutex::default(),
            assemblies: Mutex::default(),
            idle_links: Mutex::default(),
            connections: Mutex::default(),
            kept: OnceLock::new(),
        })
    }

    pub fn key(&self) -> &str {
        self.table.id.as_ref().map_or("", |id| &id.key)
    }

    pub fn epoch(&self) -> u64 {
        self.table.id.as_ref().map_or(0, |id| id.epoch)
    }

    pub fn size(&self) -> usize {
        self.table.devices.len()
    }

    /// The address of the rank's sidecar.
    pub fn node(&self, rank: usize) -> String {
        self.table.devices[rank].node().address
    }

    /// The rank's device, counted within its node.
    pub fn device(&self, rank: usize) -> usize {
        self.table.devices[rank].index as usize
    }

    pub fn is_here(&self, rank: usize) -> bool {
        self.table.devices.get(rank).is_some_and(|device| device.node.as_ref() == Some(&self.contact.own))
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    /// Whether new requests should go to another group. One that has ended is retired too.
    pub fn is_retired(&self) -> bool {
        self.retired.is_cancelled()
    }

    /// Whether this node has had no part in a request of the group for so long.
    pub fn has_been_idle_for(&self, time: Duration) -> bool {
        self.calls.has_been_idle_for(time) && self.steps.has_been_idle_for(time)
    }

    /// Ends the epoch on this node, and gives the first reason (C11). The next request forms the group again (C13).
    pub fn end(&self, why: Error) -> Error {
        if !self.has_ended() && self.why_ended.set(why).is_ok() {
            tracing::warn!(
                group = self.key(),
                epoch = self.epoch(),
                why = self.why_ended().message,
                "an epoch has ended"
            );
        }
        self.ended.cancel();
        self.connections.lock().clear();
        self.retire();
        self.why_ended()
    }

    /// Drops the connection if the epoch has ended, since nothing else would while the group is held.
    pub(super) fn keep_connection(&self, rank: usize, connection: Option<Connection>) {
        let mut connections = self.connections.lock();
        if !self.has_ended() {
            connections.insert(rank, connection);
        }
    }

    pub(super) fn retire(&self) {
        self.retired.cancel();
        self.idle_circuits.lock().clear();
        self.idle_links.lock().clear();
    }

    pub fn why_ended(&self) -> Error {
        self.why_ended.get().cloned().unwrap_or_else(|| unavailable("this server has lost its sidecar"))
    }

    pub(super) fn lose(&self, node: &NodeId) {
        let ranks = (0..self.size()).filter(|&rank| self.table.devices[rank].node.as_ref() == Some(node));
        self.end(unavailable(format!("lost {}", self.table.name_ranks(ranks))));
    }

    pub(super) fn lost(&self, rank: usize, why: impl std::fmt::Display) -> Error {
        unavailable(format!("lost {}: {why}", self.table.name_ranks([rank])))
    }

    pub(super) fn lost_link(&self, rank: usize) -> Error {
        self.lost(rank, "the link to it closed")
    }

    /// Gives up when the epoch ends.
    pub(super) async fn while_alive<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.ended.run_until_cancelled(work).await.unwrap_or_else(|| Err(self.why_ended()))
    }

    /// Answers an invitation.
    pub(super) async fn join(self: Arc<Self>) {
        let (mut client, table) = (self.contact.client.clone(), &self.table);
        let joined = async {
            let devices = (0..self.size()).filter(|&rank| self.is_here(rank)).map(|rank| table.devices[rank].clone());
            let (group, size, device_kind) = (table.id.clone(), self.size() as u32, table.device_kind.clone());
            client
                .complete_group(CompleteGroupRequest { group, size, device_kind, devices: devices.collect() })
                .await?;
            self.is_formed.store(true, Ordering::Relaxed);
            let request = GetStepSequenceRequest { group: table.id.clone(), graph_keys: vec![self.key().into()] };
            Ok(client.get_step_sequence(request).await?.into_inner().next_steps.first().copied().unwrap_or(0))
        };
        match joined.await {
            Ok(first_step) => _ = self.first_step.set(first_step),
            Err(status) => _ = self.end(refusal(status)),
        }
    }

    pub(super) async fn first_step(&self) -> Result<u64> {
        self.while_alive(async {
            let joined = tokio::time::timeout(self.contact.patience, self.first_step.wait()).await;
            joined.copied().map_err(|_| self.end(unavailable("this node has not joined the group")))
        })
        .await
    }

    /// Only for one who has waited for the first (C7).
    pub(super) fn next_step(&self) -> u64 {
        self.first_step.get().unwrap_or(&0) + self.steps_begun.fetch_add(1, Ordering::Relaxed)
    }
}
