//! The sidecar's client: a server's part in the cluster.
//!
//! A request goes to rank 0 of one of its groups, which batches it and begins a [`Step`] on every rank.

mod activity;
mod call;
mod choice;
mod circuit;
mod group;
mod known;
mod link;
mod ring;
mod rounds;
mod step;
mod tensors;
mod wire;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use millrace_ir::{Error, Result, Tensor};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use self::activity::Activity;
pub use self::activity::Busy;
pub use self::group::Group;
use self::known::Known;
pub use self::step::Step;
pub use self::wire::Waiter;
use crate::proto::event::Kind;
use crate::proto::{self, Node, NodeId, Presence, View, WithdrawRequest};
use crate::sidecar::placement::place;
use crate::{Client, ClientTls, Secret, beat, connect, reason, unavailable};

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
    pub traceparents: Vec<String>,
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
    pub tls: Option<ClientTls>,
    /// Without its id.
    pub node: Node,
    pub patience: Duration,
}

pub struct Member {
    config: Config,
    /// Or why there is none.
    session: Mutex<Result<Arc<Session>, String>>,
    /// By its own choice. A server that its sidecar sends away attaches to the next.
    is_leaving: AtomicBool,
    failed_devices: watch::Sender<Vec<u32>>,
    sent_bytes: Arc<AtomicU64>,
    turns: Turns,
}

/// By device, what a step holds while it may use NCCL there.
type Turns = Vec<Arc<tokio::sync::Mutex<()>>>;

/// One stay with the sidecar.
struct Session {
    contact: Arc<Contact>,
    nodes: Mutex<Vec<Node>>,
    /// By key (C2).
    groups: Mutex<HashMap<String, Known>>,
}

/// What groups need of their session.
struct Contact {
    own: NodeId,
    sidecar: String,
    secret: Secret,
    tls: Option<ClientTls>,
    client: Client,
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
        let session = Mutex::new(Err("it has yet to answer".into()));
        Self {
            turns,
            config,
            session,
            is_leaving: AtomicBool::new(false),
            failed_devices: watch::Sender::default(),
            sent_bytes: Arc::default(),
        }
    }

    /// Tensors' bytes that collectives have sent to other ranks.
    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes.load(Ordering::Relaxed)
    }

    /// Stays attached to the sidecar whenever that is there, until [`Self::leave`].
    pub async fn serve(&self, host: Arc<dyn Host>) {
        while !self.is_leaving.load(Ordering::Relaxed) {
            let why = self.attend(&host).await.map_or_else(|status| reason(&status), |()| "it stopped".into());
            if self.is_leaving.load(Ordering::Relaxed) {
                break;
            }
            if std::mem::replace(&mut *self.session.lock(), Err(why.clone())).err().as_ref() != Some(&why) {
                let advice = match self.config.tls {
                    Some(_) => "it must run, with a certificate for that host from the authority of --sidecar-ca",
                    None => "`millrace sidecar` must run there, with the same --cluster-secret",
                };
                tracing::warn!(
                    sidecar = self.config.sidecar,
                    why,
                    "cannot reach the sidecar, and will keep trying; {advice}"
                );
            }
            tokio::time::sleep(beat(self.config.patience) / 5).await;
        }
        *self.session.lock() = Err("the server has left the cluster".into());
    }

    async fn attend(&self, host: &Arc<dyn Host>) -> Result<(), Status> {
        let Config { sidecar, secret, tls, node, patience } = &self.config;
        let mut client = connect(sidecar, secret, tls.as_ref(), *patience).await?;
        let mut failures = self.failed_devices.subscribe();
        let failed_devices = failures.borrow_and_update().clone();
        let mut events = client.attach(Node { failed_devices, ..node.clone() }).await?.into_inner();
        let Some(Kind::View(View { own: Some(own), nodes })) = events.message().await?.and_then(|it| it.kind) else {
            return Err(Status::internal("its first event is not a view"));
        };
        tracing::info!(sidecar, node = own.address, "joined the cluster");
        let contact = Arc::new(Contact {
            own,
            sidecar: sidecar.clone(),
            secret: secret.clone(),
            tls: tls.clone(),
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
        // `leave` may have come too early to find the session.
        if self.is_leaving.load(Ordering::Relaxed) {
            return Ok(());
        }
        let mut drained = std::pin::pin!(session.contact.drained());
        loop {
            let event = tokio::select! {
                event = events.message() => event?,
                () = &mut drained => None,
                _ = failures.changed() => {
                    let (node, failed_devices) = (Some(session.contact.own.clone()), failures.borrow().clone());
                    session.contact.client.clone().withdraw(WithdrawRequest { node, failed_devices }).await?;
                    continue;
                }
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
        self.is_leaving.store(true, Ordering::Relaxed);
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

    /// Ends the groups of one of this node's devices, and has others form without it.
    pub fn withdraw(&self, device: usize) {
        self.failed_devices.send_if_modified(|failed| {
            let is_news = !failed.contains(&(device as u32));
            failed.extend(is_news.then_some(device as u32));
            is_news
        });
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
        let presences = self.open_session()?.presences();
        place(proto::GroupId::default(), size as usize, &presences, []).map(drop).map_err(unavailable)
    }
}

impl Session {
    /// As far as this node can tell, all reach each other.
    fn presences(&self) -> Vec<Presence> {
        self.nodes.lock().iter().map(|node| Presence { node: Some(node.clone()), unheard: Vec::new() }).collect()
    }

    /// Ends the epochs of the nodes that have gone (C10).
    fn see(&self, nodes: Vec<Node>) {
        let before = std::mem::replace(&mut *self.nodes.lock(), nodes.clone());
        let is_gone = |id: &NodeId| nodes.iter().all(|it| it.id.as_ref() != Some(id));
        let gone: Vec<_> = before.into_iter().filter_map(|node| node.id).filter(is_gone).collect();
        for group in self.groups.lock().values().flat_map(|known| &known.groups) {
            gone.iter().filter(|node| group.table.nodes().contains(node)).for_each(|node| group.lose(node));
            self.review(group);
        }
        if nodes.iter().any(|node| node.is_leaving && node.id.as_ref() == Some(&self.contact.own)) {
            self.contact.leaving.cancel();
        }
    }

    /// Ends a group that has a failed device, and retires one that has a node which is leaving.
    fn review(&self, group: &Group) {
        for node in self.nodes.lock().iter() {
            if let Some(rank) = group.table.devices.iter().position(|device| node.has_lost(device)) {
                group.end(group.lost(rank, "its device has failed"));
            }
            if node.is_leaving && group.table.devices.iter().any(|device| device.node == node.id) {
                group.retire();
            }
        }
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
