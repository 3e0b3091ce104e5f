//! The sidecar's client: a server's part in the cluster.
//!
//! A request goes to rank 0 of its group, which batches it and begins a [`Step`] on every rank.

mod activity;
mod call;
mod circuit;
mod group;
mod link;
mod ring;
mod rounds;
mod step;
mod tensors;
mod wire;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use millrace_ir::{Error, Result, Tensor};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use self::activity::Activity;
pub use self::group::Group;
pub use self::step::{Part, Step};
pub use self::wire::Waiter;
use crate::proto::event::Kind;
use crate::proto::sidecar_client::SidecarClient;
use crate::proto::{self, FindGroupRequest, Node, NodeId, Presence, View};
use crate::sidecar::placement::place;
use crate::{Secret, beat, endpoint, reason, unavailable};

/// A node that is leaving waits for so long with no work, in which the others hear of it and what they sent arrives.
const QUIET_BEFORE_LEAVING: Duration = Duration::from_millis(500);

/// One request, as every rank gets it.
#[derive(Clone, Default)]
pub struct Work {
    pub inputs: Vec<(String, Tensor)>,
    pub outputs: Vec<String>,
    pub timeout: Duration,
    pub priority: u64,
    pub cache: Option<proto::CacheUse>,
}

#[derive(Default)]
pub struct Done {
    pub outputs: Vec<Tensor>,
    pub ran: Duration,
    /// The outputs' memory.
    pub memory: Option<Hold>,
}

/// Memory that is accounted for until this is dropped.
pub type Hold = Box<dyn std::any::Any + Send + Sync>;

/// What a server does for its groups.
#[tonic::async_trait]
pub trait Host: Send + Sync {
    /// Loads a rank's share ahead of its first step.
    async fn prepare(&self, group: &Arc<Group>, rank: usize) -> Result<()>;

    /// Waits for room for a request that another node is passing on.
    async fn admit(&self, bytes: usize) -> Result<Hold>;

    /// Takes room for a step's inputs. It must not wait, since the other ranks hold theirs meanwhile.
    fn admit_step(&self, bytes: usize) -> Result<Hold>;

    /// As rank 0, runs a request in a step from [`Group::begin`]. It is dropped if nobody wants the answer any more.
    async fn lead(&self, group: &Arc<Group>, work: Work, memory: Hold) -> Result<Done>;

    /// As another rank, runs the batch and closes the step. It must not wait for other steps to end.
    ///
    /// If the batch was refused its memory, its requests have no inputs, and must be failed.
    async fn follow(&self, group: &Arc<Group>, step: Arc<Step>, batch: Vec<Work>, memory: Result<Hold>);
}

pub struct Config {
    /// `HOST:PORT`.
    pub sidecar: String,
    pub secret: Secret,
    /// Without its id.
    pub node: Node,
    pub patience: Duration,
}

pub struct Member {
    config: Config,
    /// Or why there is none.
    session: Mutex<Result<Arc<Session>, String>>,
    sent_bytes: Arc<AtomicU64>,
    turns: Turns,
}

/// By device, what a step holds while it may use NCCL there.
type Turns = Vec<Arc<tokio::sync::Mutex<()>>>;

/// One stay with the sidecar.
struct Session {
    contact: Arc<Contact>,
    nodes: Mutex<Vec<Node>>,
    /// The latest epoch of each, by key (C2).
    groups: Mutex<HashMap<String, Arc<Group>>>,
}

/// What groups need of their session.
struct Contact {
    own: NodeId,
    sidecar: String,
    secret: Secret,
    client: SidecarClient<InterceptedService<Channel, Secret>>,
    patience: Duration,
    life: CancellationToken,
    /// The sidecar has told the cluster that this node is leaving.
    leaving: CancellationToken,
    activity: Arc<Activity>,
    runtime: tokio::runtime::Handle,
    sent_bytes: Arc<AtomicU64>,
    turns: Turns,
}

impl Member {
    pub fn new(config: Config) -> Self {
        let turns = (0..config.node.device_count).map(|_| Arc::default()).collect();
        Self { turns, config, session: Mutex::new(Err("it has yet to answer".into())), sent_bytes: Arc::default() }
    }

    /// Tensors' bytes that collectives have sent to other ranks.
    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes.load(Ordering::Relaxed)
    }

    /// Stays attached to the sidecar for ever, whenever that is there.
    pub async fn serve(&self, host: Arc<dyn Host>) {
        loop {
            let why = self.attend(&host).await.map_or_else(|status| reason(&status), |()| "it stopped".into());
            if std::mem::replace(&mut *self.session.lock(), Err(why.clone())).err().as_ref() != Some(&why) {
                tracing::warn!(sidecar = self.config.sidecar, why, "cannot reach the sidecar, and will keep trying");
            }
            tokio::time::sleep(beat(self.config.patience) / 5).await;
        }
    }

    async fn attend(&self, host: &Arc<dyn Host>) -> Result<(), Status> {
        let Config { sidecar, secret, node, patience } = &self.config;
        let channel = async { endpoint(format!("http://{sidecar}"), *patience)?.connect().await };
        let channel = channel.await.map_err(|error| Status::from_error(error.into()))?;
        let mut client = SidecarClient::with_interceptor(channel, secret.clone());
        let mut events = client.attach(node.clone()).await?.into_inner();
        let Some(Kind::View(View { own: Some(own), nodes })) = events.message().await?.and_then(|it| it.kind) else {
            return Err(Status::internal("its first event is not a view"));
        };
        tracing::info!(sidecar, node = own.address, "joined the cluster");
        let contact = Arc::new(Contact {
            own,
            sidecar: sidecar.clone(),
            secret: secret.clone(),
            client,
            patience: *patience,
            life: CancellationToken::new(),
            leaving: CancellationToken::new(),
            activity: Arc::new(Activity::new()),
            runtime: tokio::runtime::Handle::current(),
            sent_bytes: self.sent_bytes.clone(),
            turns: self.turns.clone(),
        });
        let _life = contact.life.clone().drop_guard();
        let session = Arc::new(Session { contact, nodes: Mutex::new(nodes), groups: Mutex::default() });
        *self.session.lock() = Ok(session.clone());
        let mut drained = std::pin::pin!(session.contact.drained());
        loop {
            let event = tokio::select! {
                event = events.message() => event?,
                () = &mut drained => None,
            };
            let Some(event) = event else { return Ok(()) };
            match event.kind {
                Some(Kind::View(view)) => session.see(view.nodes),
                Some(Kind::Invitation(group)) => session.contact.spawn(session.remember(group).join()),
                Some(Kind::Offer(offer)) => session.contact.spawn(session.clone().take(offer, host.clone())),
                None => {}
            }
        }
    }

    /// Has groups form without this node, and waits until it has finished its part of the requests in flight.
    pub async fn leave(&self) {
        let Ok(session) = self.session() else { return };
        let contact = &session.contact;
        let leave = async {
            if contact.client.clone().leave(contact.own.clone()).await.is_ok() {
                contact.leaving.cancel();
                contact.drained().await;
            }
        };
        contact.life.run_until_cancelled(leave).await;
    }

    fn session(&self) -> Result<Arc<Session>> {
        let lost = |why| unavailable(format!("this server cannot reach its sidecar at {}: {why}", self.config.sidecar));
        self.session.lock().clone().map_err(lost)
    }

    /// A node that is leaving takes on no new request, or it might never be idle.
    fn open_session(&self) -> Result<Arc<Session>> {
        let session = self.session()?;
        if session.contact.leaving.is_cancelled() {
            return Err(unavailable("this node is leaving the cluster"));
        }
        Ok(session)
    }

    /// Whether enough devices are live for a group, as far as this node can tell with no call.
    pub fn check_size(&self, size: u32) -> Result<()> {
        let presence = |node: &Node| Presence { node: Some(node.clone()), unheard: Vec::new() };
        let presences: Vec<_> = self.open_session()?.nodes.lock().iter().map(presence).collect();
        place(proto::GroupId::default(), size as usize, &presences).map(drop).map_err(unavailable)
    }

    /// The key's group, which is formed if need be. Once it is known, this makes no call (C9).
    pub async fn group(&self, key: &str, size: u32) -> Result<Arc<Group>> {
        let session = self.open_session()?;
        let known = session.groups.lock().get(key).cloned();
        let after_epoch = match known {
            Some(group) if !group.retired.is_cancelled() => return Ok(group),
            retired => retired.map_or(0, |group| group.epoch()),
        };
        let find = async |after_epoch| {
            let request = FindGroupRequest { key: key.into(), size, after_epoch };
            session.contact.client.clone().find_group(request).await.map(tonic::Response::into_inner).map_err(refusal)
        };
        let mut table = find(after_epoch).await?;
        // A member is invited only once, so an epoch that it has let go of is over.
        if table.nodes().contains(&session.contact.own) && !session.groups.lock().contains_key(key) {
            table = find(table.id().epoch).await?;
        }
        Ok(session.remember(table))
    }

    /// Lets go of the groups that are no longer wanted. Their steps in flight go on.
    pub fn retain_groups(&self, is_wanted: impl Fn(&Group) -> bool) {
        if let Ok(session) = self.session() {
            let _unwanted: Vec<_> =
                session.groups.lock().extract_if(|_, group| !is_wanted(group)).map(|it| it.1.retire()).collect();
        }
    }
}

impl Session {
    /// Ends the epochs of the nodes that have gone (C10), and retires those of the nodes that are leaving.
    fn see(&self, nodes: Vec<Node>) {
        let before = std::mem::replace(&mut *self.nodes.lock(), nodes.clone());
        let gone = before
            .into_iter()
            .filter_map(|node| node.id)
            .filter(|id| nodes.iter().all(|it| it.id.as_ref() != Some(id)));
        for node in gone {
            let groups = self.groups.lock();
            groups.values().filter(|group| group.table.nodes().contains(&node)).for_each(|group| group.lose(&node));
        }
        self.groups.lock().values().for_each(|group| self.retire_if_left(group));
        if nodes.iter().any(|node| node.is_leaving && node.id.as_ref() == Some(&self.contact.own)) {
            self.contact.leaving.cancel();
        }
    }

    fn retire_if_left(&self, group: &Group) {
        let is_member = |node: &Node| group.table.devices.iter().any(|device| device.node == node.id);
        if self.nodes.lock().iter().any(|node| node.is_leaving && is_member(node)) {
            group.retire();
        }
    }

    /// Gives the latest epoch of the group. One from a leader that has been replaced is not taken up (C13).
    fn remember(&self, table: proto::Group) -> Arc<Group> {
        let (id, mut groups) = (table.id(), self.groups.lock());
        match groups.get(&id.key) {
            Some(known) if known.epoch() == id.epoch || (known.epoch() > id.epoch && !known.has_ended()) => {
                known.clone()
            }
            _ => {
                let group = Group::new(table, self.contact.clone());
                self.retire_if_left(&group);
                groups.insert(id.key, group.clone()).inspect(|replaced| replaced.retire());
                group
            }
        }
    }

    /// The group, if this is its present epoch and the rank is on this node.
    fn current(&self, id: Option<&proto::GroupId>, rank: u32) -> Option<Arc<Group>> {
        let group = self.groups.lock().get(&id?.key).cloned()?;
        (group.epoch() == id?.epoch && !group.has_ended() && group.is_here(rank as usize)).then_some(group)
    }
}

impl Contact {
    /// Waits until the node is leaving, and has no work left.
    async fn drained(&self) {
        self.leaving.cancelled().await;
        tokio::time::sleep(QUIET_BEFORE_LEAVING).await;
        while !self.activity.has_been_idle_for(QUIET_BEFORE_LEAVING) {
            tokio::time::sleep(QUIET_BEFORE_LEAVING / 10).await;
        }
    }

    /// The task ends with the session.
    fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        self.runtime.spawn(self.life.clone().run_until_cancelled_owned(task));
    }
}

fn refusal(status: Status) -> Error {
    match std::error::Error::source(&status) {
        Some(_) => unavailable(format!("this server has lost its sidecar: {}", reason(&status))),
        None => unavailable(status.message()),
    }
}
