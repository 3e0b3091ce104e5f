//! The gRPC service, with servers that a test plays by hand.

use std::io::{Read, Write};
use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use millrace_collectives::Secret;
use millrace_collectives::proto::event::Kind;
use millrace_collectives::proto::sidecar_client::SidecarClient;
use millrace_collectives::proto::*;
use prost::Message;
use tokio::task::JoinHandle;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status, Streaming};

use crate::harness::{Cluster, PATIENCE, Process, run, secret};
use crate::steps::sum_of_ranks;

type Client = SidecarClient<InterceptedService<Channel, Secret>>;

async fn connect(address: &str, secret: Secret) -> Client {
    let channel = Endpoint::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap();
    SidecarClient::with_interceptor(channel, secret)
}

struct Server {
    client: Client,
    events: Streaming<Event>,
    id: NodeId,
}

impl Server {
    async fn attach(address: &str, device_count: u32) -> Self {
        let mut client = connect(address, secret()).await;
        let node = Node { device_kind: "cpu".into(), device_count, ..Node::default() };
        let mut events = client.attach(node).await.unwrap().into_inner();
        let Some(Kind::View(view)) = events.message().await.unwrap().unwrap().kind else { panic!("no view") };
        Self { client, events, id: view.own.unwrap() }
    }

    fn find(&self, size: usize) -> JoinHandle<Result<Group, Status>> {
        let (mut client, request) =
            (self.client.clone(), FindGroupRequest { key: "g".into(), size: size as u32, ..Default::default() });
        tokio::spawn(async move { Ok(client.find_group(request).await?.into_inner()) })
    }

    async fn invitation(&mut self) -> Group {
        loop {
            if let Some(Kind::Invitation(group)) = self.events.message().await.unwrap().unwrap().kind {
                return group;
            }
        }
    }

    fn joining(&self, group: &Group, index: u32) -> CompleteGroupRequest {
        let (size, devices) = (group.devices.len() as u32, vec![Device { node: Some(self.id.clone()), index }]);
        CompleteGroupRequest { group: group.id.clone(), size, device_kind: "cpu".into(), devices }
    }

    fn join(&self, request: CompleteGroupRequest) -> JoinHandle<Result<Group, Status>> {
        let mut client = self.client.clone();
        tokio::spawn(async move { Ok(client.complete_group(request).await?.into_inner()) })
    }
}

/// Runs a test on servers in the order of their ranks.
fn with_servers(nodes: usize, devices: u32, test: impl AsyncFnOnce(&mut [Server], &Cluster)) {
    let (mut cluster, process) = (Cluster::of(&vec![0; nodes]), Process::new());
    cluster.nodes.sort_by_key(|node| node.address.clone());
    let attach = cluster.nodes.iter().map(|node| Server::attach(&node.listen, devices));
    let mut servers = process.runtime().block_on(join_all(attach));
    cluster.await_servers(nodes);
    // The leader may hear of a server just after it is listed. A first view never has the server's own node.
    for server in &mut servers {
        let mut next = || process.runtime().block_on(server.events.message()).unwrap().unwrap().kind;
        while !matches!(next(), Some(Kind::View(view)) if view.nodes.len() == nodes) {}
    }
    process.runtime().block_on(test(&mut servers, &cluster));
}

async fn form(servers: &mut [Server]) -> Group {
    let found = servers[0].find(servers.len());
    for server in servers {
        let invitation = server.invitation().await;
        server.join(server.joining(&invitation, 0));
    }
    found.await.unwrap().unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Status>, code: Code, naming: &[&str]) {
    let status = outcome.unwrap_err();
    assert_eq!(status.code(), code, "{status}");
    assert!(naming.iter().all(|word| status.message().contains(word)), "{status} does not name {naming:?}");
}

#[test]
fn devices_that_join_in_any_order_get_one_table_and_one_step_sequence() {
    for (nodes, devices) in [(1, 1), (2, 2), (4, 3)] {
        with_servers(nodes, devices, async |servers, _| {
            let found = servers[0].find(nodes * devices as usize);
            let invitation = servers[0].invitation().await;
            let in_order: Vec<_> = servers.iter().flat_map(|it| (0..devices).map(move |index| (it, index))).collect();
            let mut joiners = in_order.clone();
            fastrand::Rng::with_seed(1).shuffle(&mut joiners);
            joiners.insert(0, joiners[0]);
            let joins = joiners.iter().map(|(server, index)| server.join(server.joining(&invitation, *index)));
            let tables = join_all(joins.chain([found])).await;

            let ranks = in_order.iter().map(|(server, index)| Device { node: Some(server.id.clone()), index: *index });
            let expected = Group { devices: ranks.collect(), node_count: nodes as u32, ..invitation };
            assert!(tables.into_iter().all(|table| table.unwrap().unwrap() == expected));

            let request = GetStepSequenceRequest { group: expected.id, graph_keys: vec!["a".into(), "b".into()] };
            let mut sequences = Vec::new();
            for server in servers {
                sequences.push(server.client.get_step_sequence(request.clone()).await.unwrap().into_inner().next_steps);
            }
            assert!(sequences.iter().all(|it| *it == sequences[0] && it[0] != it[1]), "{sequences:?}");
        });
    }
}

#[test]
fn a_warm_step_needs_neither_the_leader_nor_the_database() {
    let mut cluster = Cluster::of(&[0, 2, 1]);
    let first = run(&cluster.led(3), sum_of_ranks);
    cluster.directory.is_down.store(true, Ordering::Relaxed);
    cluster.nodes[0].sidecar = None;
    assert_eq!(run(&cluster.led(3), sum_of_ranks), first);
    assert!(first[0].is_ok() && cluster.group(1, 2).is_err());
}

#[test]
fn a_stray_is_refused_alone() {
    with_servers(3, 1, async |servers, cluster| {
        let found = servers[0].find(2);
        let invitations = servers.iter_mut().map(|server| Box::pin(server.invitation()));
        let group = futures_util::future::select_all(invitations).await.0;
        let is_member = |server: &&Server| group.devices.iter().any(|it| it.node.as_ref() == Some(&server.id));
        let (members, others): (Vec<_>, Vec<_>) = servers.iter().partition(is_member);
        let (first, sound) = (members[0].join(members[0].joining(&group, 0)), members[1].joining(&group, 0));

        let wrong_size = members[1].join(CompleteGroupRequest { size: 3, ..sound.clone() });
        assert_refused(wrong_size.await.unwrap(), Code::InvalidArgument, &["2, not 3"]);
        let wrong_kind = members[1].join(CompleteGroupRequest { device_kind: "cuda".into(), ..sound.clone() });
        assert_refused(wrong_kind.await.unwrap(), Code::InvalidArgument, &["cpu", "cuda"]);
        let mut stranger = connect(&members[1].id.address, Secret::new("another")).await;
        assert_refused(stranger.complete_group(sound.clone()).await, Code::Unauthenticated, &["secret"]);
        assert_refused(members[1].client.clone().attach(Node::default()).await, Code::AlreadyExists, &["a server"]);

        let leader = cluster.directory.roster().lease.unwrap().address;
        let mut decide = Request::new(sound.clone());
        decide.metadata_mut().insert("millrace-decide", "1".parse().unwrap());
        let mut follower = servers.iter().find(|server| server.id.address != leader).unwrap().client.clone();
        assert_refused(follower.complete_group(decide).await, Code::FailedPrecondition, &["not the leader"]);

        assert!(!first.is_finished());
        let joined = join_all([members[1].join(sound), first, found]).await;
        assert!(joined.into_iter().all(|table| table.unwrap().unwrap() == group));
        let third = others[0].join(others[0].joining(&group, 0));
        assert_refused(third.await.unwrap(), Code::InvalidArgument, &["full", &others[0].id.address]);
        assert_eq!(others[0].find(2).await.unwrap().unwrap(), group);
    });
}

#[test]
fn a_link_needs_the_secret() {
    let cluster = Cluster::of(&[1]);
    let hello = Hello { token: "0".repeat(64), ..Hello::default() }.encode_to_vec();
    let mut link = std::net::TcpStream::connect(&cluster.nodes[0].listen).unwrap();
    link.write_all(&[b"M", &(hello.len() as u32).to_le_bytes()[..], &hello].concat()).unwrap();
    let mut answer = Vec::new();
    link.read_to_end(&mut answer).unwrap();
    assert_eq!(Welcome::decode(&answer[4..]).unwrap().refusal(), "the cluster secrets differ");
}

#[test]
fn a_connection_that_stalls_is_closed() {
    let cluster = Cluster::of(&[0]);
    let preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    let stalled = ["", "M", "P", &preface[..23], preface].map(|start| {
        let mut stream = std::net::TcpStream::connect(&cluster.nodes[0].listen).unwrap();
        stream.write_all(start.as_bytes()).unwrap();
        (start, stream)
    });
    for (start, mut stream) in stalled {
        stream.set_read_timeout(Some(PATIENCE * 6)).unwrap();
        assert!(stream.read_to_end(&mut Vec::new()).is_ok(), "still open after {start:?}");
    }
}

#[test]
fn those_who_wait_for_an_absent_member_name_it_and_can_try_again() {
    with_servers(3, 1, async |servers, _| {
        let found = servers[0].find(3);
        let old = join_all(servers.iter_mut().map(Server::invitation)).await.remove(0);
        let joins = servers[..2].iter().map(|server| server.join(server.joining(&old, 0)));
        for outcome in join_all(joins.chain([found])).await {
            assert_refused(outcome.unwrap(), Code::DeadlineExceeded, &["rank 2", &servers[2].id.address]);
        }
        let new = form(servers).await;
        assert!(new.id.unwrap().epoch > old.id.as_ref().unwrap().epoch);
        assert_refused(servers[2].join(servers[2].joining(&old, 0)).await.unwrap(), Code::Aborted, &["is over"]);
    });
}

#[test]
fn a_disagreement_fails_every_rank_and_the_next_step_works() {
    type Change = fn(&mut CompleteInstanceRequest);
    let cases: [(&[u32], Change, Result<u32, &str>); 6] = [
        (&[0], |it| it.shape = vec![5], Err("shape: rank 0 has [4], and rank 3 has [5]")),
        (&[0], |it| it.instance.as_mut().unwrap().datatype = "INT64".into(), Err("FP32, and rank 3 has INT64")),
        (&[], |_| {}, Err("no rank is")),
        (&[1, 2], |_| {}, Err("ranks 1 and 2 are both")),
        (&[0], |_| {}, Ok(0)),
        (&[3], |_| {}, Ok(3)),
    ];
    with_servers(4, 1, async |servers, _| {
        let group = form(servers).await.id;
        for (step, (sources, change_last, expected)) in (0..).zip(cases) {
            let declare = (0..).zip(servers.iter_mut()).map(|(rank, server)| {
                let instance =
                    Some(Instance { kind: "Broadcast".into(), datatype: "FP32".into(), ..Instance::default() });
                let (group, source) = (group.clone(), sources.contains(&rank).then(|| vec![rank as u8].into()));
                let mut request = CompleteInstanceRequest { group, step, rank, instance, shape: vec![4], source };
                (rank == 3).then(|| change_last(&mut request));
                server.client.complete_instance(request)
            });
            for outcome in join_all(declare).await {
                match expected {
                    Err(words) => assert_refused(outcome, Code::InvalidArgument, &[words]),
                    Ok(source_rank) => {
                        let source = vec![source_rank as u8].into();
                        assert_eq!(outcome.unwrap().into_inner(), CompleteInstanceResponse { source_rank, source });
                    }
                }
            }
        }
    });
}
