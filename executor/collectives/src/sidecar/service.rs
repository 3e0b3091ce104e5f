//! The gRPC service: passes a server's questions to the leader, and answers them when it is the leader.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::{select_ok, try_join_all};
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::metadata::MetadataValue;
use tonic::{Code, Request, Response, Status};

use super::Sidecar;
use super::leader::{Found, Record};
use super::peers::PeerMap;
use crate::proto::event::Kind;
use crate::proto::{
    CompleteGroupRequest, CompleteInstanceRequest, CompleteInstanceResponse, Event, FindGroupRequest,
    GetStepSequenceRequest, GetStepSequenceResponse, Group, Invited, Left, Node, NodeId, Presence, WatchRequest,
    WithdrawRequest, sidecar_server,
};
use crate::{Client, reason};

const DECIDE_KEY: &str = "millrace-decide";
/// How long an invitation waits for this sidecar to read of the leader that sent it.
const NEW_LEADER_BEATS: u32 = 3;

type Answer<T> = Result<Response<T>, Status>;

pub(super) struct Service {
    pub sidecar: Arc<Sidecar>,
    /// Whether its clients have shown a certificate.
    pub is_certified: bool,
}

impl Service {
    fn check_peer(&self) -> Result<(), Status> {
        self.sidecar.check_certified(self.is_certified).map_err(Status::permission_denied)
    }

    /// Decides if asked to, and otherwise asks the leader, even when that is this sidecar (C2).
    async fn resolve<Q, A, Asked: Future<Output = Answer<A>>, Decided: Future<Output = Result<A, Status>>>(
        &self,
        request: Request<Q>,
        ask: impl FnOnce(Client, Request<Q>) -> Asked,
        decide: impl FnOnce(Q) -> Decided,
    ) -> Answer<A> {
        let sidecar = &self.sidecar;
        let leadership = sidecar.leadership.borrow().clone();
        if request.metadata().contains_key(DECIDE_KEY) {
            self.check_peer()?;
            let refusal = || Status::failed_precondition(format!("{} is not the leader", sidecar.config.address));
            leadership.own_until.ok_or_else(refusal)?;
            return decide(request.into_inner()).await.map(Response::new);
        }
        let leader = leadership.address.ok_or_else(|| Status::unavailable("the cluster has no leader yet"))?;
        sidecar.peers_when(|peers| peers.get(&leader).is_none_or(|peer| !peer.is_new())).await;
        let lost = || Status::unavailable(format!("the leader, {leader}, is lost, and another will take over shortly"));
        let mut request = Request::new(request.into_inner());
        request.metadata_mut().insert(DECIDE_KEY, MetadataValue::from_static("1"));
        let answer = ask(sidecar.peers.contact(&leader).ok_or_else(lost)?, request).await;
        answer.map_err(|status| if std::error::Error::source(&status).is_some() { lost() } else { status })
    }
}

impl Sidecar {
    async fn find_group(self: &Arc<Self>, request: FindGroupRequest) -> Result<Group, Status> {
        let find = |peers: PeerMap| {
            let presences: Vec<_> = peers.into_values().filter_map(|peer| Some(peer.heard?.presence)).collect();
            let leadership = self.leadership.borrow().clone();
            let may_form = leadership.own_until.is_some_and(|until| Instant::now() < until);
            self.leader.find(&request, leadership.term, may_form, &presences)
        };
        let Found { mut all, new } = match find(self.peers.all()) {
            Err(too_few) if too_few.code() == Code::ResourceExhausted => {
                find(self.peers_when(|peers| !peers.values().any(|peer| peer.is_new())).await)
            }
            found => found,
        }?;
        new.into_iter().for_each(|record| self.spawn(self.clone().invite_members(record)));
        let is_news = |record: &Arc<Record>| !request.known.contains(&record.group);
        if all.iter().any(is_news) {
            all.retain(is_news);
        }
        // A group that is slow to form holds up no other.
        let forming: Vec<_> = all.iter().map(|record| Box::pin(self.leader.formed(record))).collect();
        Ok(select_ok(forming).await?.0)
    }

    async fn invite_members(self: Arc<Self>, record: Arc<Record>) {
        let invite = async |address: String| {
            let invited = match self.peers.contact(&address) {
                Some(mut client) => client.invite(record.group.clone()).await.map_err(|status| reason(&status)),
                None => Err("it is lost".into()),
            };
            invited.map_err(|why| Status::unavailable(format!("{address} cannot join the group: {why}")))
        };
        let (id, nodes) = (record.group.id(), record.group.nodes());
        let addresses: Vec<_> = nodes.into_iter().map(|node| node.address).collect();
        tracing::info!(group = id.key, epoch = id.epoch, nodes = addresses.join(" "), "forming a group");
        let invitations: Vec<_> = addresses.into_iter().map(invite).collect();
        if let Err(error) = try_join_all(invitations).await {
            record.abort(error);
        }
    }
}

#[tonic::async_trait]
impl sidecar_server::Sidecar for Service {
    type AttachStream = UnboundedReceiverStream<Result<Event, Status>>;
    type WatchStream = ReceiverStream<Result<Presence, Status>>;

    async fn attach(&self, request: Request<Node>) -> Answer<Self::AttachStream> {
        Ok(Response::new(self.sidecar.attach(request.into_inner())?.into()))
    }

    async fn leave(&self, request: Request<NodeId>) -> Answer<Left> {
        if self.sidecar.attached().is_ok_and(|it| it.node.id.as_ref() == Some(request.get_ref())) {
            self.sidecar.leave();
        }
        Ok(Response::new(Left {}))
    }

    async fn withdraw(&self, request: Request<WithdrawRequest>) -> Answer<Left> {
        let WithdrawRequest { node, failed_devices } = request.into_inner();
        self.sidecar.attachment.send_modify(|held| {
            if let Some(attachment) = held.as_ref().filter(|it| it.node.id == node) {
                *attachment.failed_devices.lock() = failed_devices;
            }
        });
        Ok(Response::new(Left {}))
    }

    async fn find_group(&self, request: Request<FindGroupRequest>) -> Answer<Group> {
        let ask = |mut leader: Client, request| async move { leader.find_group(request).await };
        self.resolve(request, ask, |request| self.sidecar.find_group(request)).await
    }

    async fn complete_group(&self, request: Request<CompleteGroupRequest>) -> Answer<Group> {
        let ask = |mut leader: Client, request| async move { leader.complete_group(request).await };
        self.resolve(request, ask, |request| self.sidecar.leader.complete_group(request)).await
    }

    async fn complete_instance(&self, request: Request<CompleteInstanceRequest>) -> Answer<CompleteInstanceResponse> {
        let ask = |mut leader: Client, request| async move { leader.complete_instance(request).await };
        self.resolve(request, ask, |request| self.sidecar.leader.complete_instance(request)).await
    }

    async fn get_step_sequence(&self, request: Request<GetStepSequenceRequest>) -> Answer<GetStepSequenceResponse> {
        let ask = |mut leader: Client, request| async move { leader.get_step_sequence(request).await };
        let decide =
            |request| async { Ok(GetStepSequenceResponse { next_steps: self.sidecar.leader.step_sequence(request)? }) };
        self.resolve(request, ask, decide).await
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Answer<Self::WatchStream> {
        self.check_peer()?;
        let (sidecar, (sender, presences)) = (self.sidecar.clone(), mpsc::channel(1));
        sidecar.meet(&request.into_inner().address);
        self.sidecar.spawn(async move {
            let (mut attachment, mut peers) = (sidecar.attachment.subscribe(), sidecar.peers.subscribe());
            let mut shown = None;
            while let Ok(permit) = sender.reserve().await {
                let presence = sidecar.presence();
                if shown.replace(presence.clone()).as_ref() != Some(&presence) {
                    permit.send(Ok(presence));
                }
                tokio::select! {
                    _ = attachment.changed() => {}
                    _ = peers.changed() => {}
                    () = sender.closed() => {}
                }
            }
        });
        Ok(Response::new(presences.into()))
    }

    async fn invite(&self, request: Request<Group>) -> Answer<Invited> {
        self.check_peer()?;
        let group = request.into_inner();
        // A new leader may invite before this sidecar has read of it, and the server's answer must reach that one.
        let (term, mut leadership) = ((group.id().epoch >> 32) as u32, self.sidecar.leadership.subscribe());
        let _ = tokio::time::timeout(self.sidecar.beat() * NEW_LEADER_BEATS, leadership.wait_for(|it| it.term >= term))
            .await;
        for node in group.nodes() {
            self.sidecar.life_of(&node).await.map_err(Status::unavailable)?;
        }
        self.sidecar.attached().map_err(Status::unavailable)?.tell(Kind::Invitation(group));
        Ok(Response::new(Invited {}))
    }
}
