//! A cluster whose processes are stopped, killed, frozen or cut off.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use serde_json::json;

use crate::cluster::{answer, ask, sum};
use crate::harness::programs::{Dense, spinner};
use crate::harness::{Database, Node, SECRET, Server, await_nodes, eventually, together};

/// False for a 503. Anything else must be the right answer.
fn is_served(server: &Server, model: &str, factor: f32) -> bool {
    let reply = ask(server, model, &[2.0; 20_000]);
    if reply.status == 503 {
        return false;
    }
    assert_eq!(answer(reply), [2.0 * factor; 20_000]);
    true
}

#[test]
fn a_killed_server_sidecar_or_leader_gives_503_until_it_is_back() {
    let Some(database) = Database::postgres() else { return };
    let [mut leader, mut other, Node { server, sidecar: _sidecar }] = Node::several(&database, &[], &[]);
    server.upload_with("three", sum(), json!({"ranks": 3}));
    for victim in ["server", "sidecar", "leader"] {
        let answered = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            let client = |_| {
                while is_served(&server, "three", 6.0) {
                    answered.fetch_add(1, Relaxed);
                }
            };
            scope.spawn(move || together(3, client));
            eventually("requests are in flight", || answered.load(Relaxed) > 3);
            match victim {
                "server" => other.server.kill(),
                "sidecar" => other.sidecar.kill(),
                _ => leader.sidecar.kill(),
            }
        });
        match victim {
            "server" => other.server.restart(),
            "sidecar" => other.sidecar.restart(),
            _ => leader.sidecar.restart(),
        }
        eventually("the group forms again", || is_served(&server, "three", 6.0));
    }
}

#[test]
fn a_frozen_server_or_sidecar_hangs_nothing_and_a_spare_takes_over() {
    let databases = [Database::postgres(), Database::postgres()];
    together(2, |case| {
        let Some(database) = &databases[case] else { return };
        let [Node { server, .. }, frozen, _spare] = &Node::several(database, &[], &[]);
        let signal = |signal| if case == 0 { frozen.server.signal(signal) } else { frozen.sidecar.signal(signal) };
        server.upload_with("three", sum(), json!({"ranks": 3}));
        let sent = || frozen.server.metric("collective_sent_bytes_total");
        let pair = (0..).map(|number| format!("two-{number}")).find(|name| {
            let before = sent();
            server.upload_with(name, sum(), json!({"ranks": 2}));
            is_served(server, name, 3.0) && sent() > before
        });
        signal(libc::SIGSTOP);
        assert!(!is_served(server, "three", 6.0));
        eventually("the spare takes over", || is_served(server, pair.as_ref().unwrap(), 3.0));
        signal(libc::SIGCONT);
        eventually("it rejoins", || is_served(&frozen.server, "three", 6.0));
    });
}

#[test]
fn a_formed_group_serves_while_the_database_is_down() {
    let Some(database) = Database::postgres() else { return };
    let nodes: [_; 3] = Node::several(&database, &[], &[]);
    nodes[0].server.upload_with("two", sum(), json!({"ranks": 2}));
    let all_serve = || nodes.iter().all(|node| is_served(&node.server, "two", 3.0));
    assert!(all_serve());
    database.set_reachable(false);
    // Longer than any lease.
    let until = std::time::Instant::now() + std::time::Duration::from_secs(8);
    while std::time::Instant::now() < until {
        assert!(all_serve());
        std::thread::sleep(std::time::Duration::from_millis(500));
    }
    assert!(nodes[0].sidecar.log().contains("until the database is back"));
    database.set_reachable(true);
    eventually("uploads work", || nodes[1].server.get("/v1/nodes").status == 200);
    nodes[1].server.upload_with("three", sum(), json!({"ranks": 3}));
    eventually("a new group forms", || is_served(&nodes[1].server, "three", 6.0));
}

/// The leader still reaches the database, so it must give up its lease of its own accord.
#[cfg(target_os = "linux")]
#[test]
fn the_larger_side_of_a_partition_serves_and_the_other_rejoins() {
    use crate::harness::network::Network;
    use crate::harness::say_skipped;

    let Some(database) = Database::postgres() else { return };
    let url = database.url();
    let network = match Network::new(3, url.rsplit_once('@').unwrap().1.split_once('/').unwrap().0) {
        Ok(network) => network,
        Err(error) => return say_skipped(&format!("it needs root and iproute2 to make network namespaces: {error}")),
    };
    let start = |host: usize| {
        let node = Node::start(&database, &Network::address(host), SECRET, &[], &[]);
        await_nodes(&node.server, host + 1);
        node
    };
    let nodes = [0, 1, 2].map(|host| network.hosts[host].enter(|| start(host)));
    let serves =
        |host: usize, model, factor| network.hosts[host].enter(|| is_served(&nodes[host].server, model, factor));
    let upload =
        |model, ranks| network.hosts[1].enter(|| nodes[1].server.upload_with(model, sum(), json!({"ranks": ranks})));
    upload("three", 3);
    assert!((0..3).all(|host| serves(host, "three", 6.0)));

    network.set_connected(0, false);
    assert_eq!(together(3, |host| serves(host, "three", 6.0)), [false; 3]);
    upload("two", 2);
    eventually("the larger side forms a group", || serves(1, "two", 3.0) && serves(2, "two", 3.0));
    assert!(!serves(0, "two", 3.0));

    network.set_connected(0, true);
    eventually("the whole forms again", || (0..3).all(|host| serves(host, "three", 6.0) && serves(host, "two", 3.0)));
}

/// Runs `change` while clients ask each server for `m`, whose answers must all be right. `change` gets a function that
/// waits for some more of them.
fn under_load(servers: &[&Server], change: impl FnOnce(&dyn Fn()) + Send) {
    let (answered, has_failed) = (AtomicUsize::new(0), AtomicBool::new(false));
    let await_answers = || {
        let before = answered.load(Relaxed);
        eventually("requests are answered", || has_failed.load(Relaxed) || answered.load(Relaxed) > before + 10);
    };
    std::thread::scope(|scope| {
        let changing = scope.spawn(|| change(&await_answers));
        together(2 * servers.len(), |client| {
            while !changing.is_finished() {
                let reply = ask(servers[client % servers.len()], "m", &[2.0]);
                has_failed.fetch_or(reply.status != 200, Relaxed);
                assert_eq!(answer(reply), [6.0]);
                answered.fetch_add(1, Relaxed);
            }
        });
    });
}

#[test]
fn no_request_fails_while_sharded_versions_come_and_go() {
    let Some(database) = Database::postgres() else { return };
    let nodes: [_; 3] = Node::several(&database, &[], &[]);
    let servers = nodes.each_ref().map(|node| &node.server);
    // Spaces make each upload a new version.
    let upload = |number: usize| servers[number % 3].upload_with("m", sum() + &" ".repeat(number), json!({"ranks": 2}));
    upload(1);
    under_load(&servers, |await_answers| {
        let mut old = 1;
        for new in 2..9 {
            upload(new);
            let other = servers[(new + 1) % 3];
            if new % 2 == 0 {
                other.put_traffic("m", json!({old.to_string(): 1, new.to_string(): 1})).json(200);
                await_answers();
                other.put_traffic("m", json!({})).json(200);
            }
            let deleted = if new % 3 == 0 { new } else { std::mem::replace(&mut old, new) };
            assert_eq!(other.delete(&format!("/v1/models/m/versions/{deleted}")).status, 204);
            await_answers();
        }
    });
}

#[test]
fn a_rolling_restart_of_nodes_loses_no_request() {
    let Some(database) = Database::postgres() else { return };
    let [mut leader, mut other, asked] = Node::several(&database, &[], &[]);
    let server = &asked.server;
    server.upload_with("m", sum(), json!({"ranks": 2}));
    under_load(&[server], |await_answers| {
        for node in [&mut other, &mut leader] {
            await_answers();
            node.sidecar.signal(libc::SIGTERM);
            node.server.signal(libc::SIGTERM);
            assert!(node.server.wait().success());
            node.sidecar.wait();
            await_answers();
            node.sidecar.restart();
            node.server.restart();
            await_nodes(server, 3);
        }
    });
}

#[test]
fn nodes_that_join_make_another_group_and_losing_one_fails_no_request() {
    let Some(database) = Database::postgres() else { return };
    let [first, second] = &Node::several(&database, &[], &[]);
    first.server.upload_with("m", sum(), json!({"ranks": 2}));
    under_load(&[&first.server, &second.server], |await_answers| {
        await_answers();
        let mut joined = [(); 2].map(|()| Node::start(&database, "127.0.0.1", SECRET, &[], &[]));
        let sent = |node: &Node| node.server.metric("collective_sent_bytes_total");
        eventually("the new nodes take requests", || joined.iter().all(|node| sent(node) > Some(0.0)));
        assert_eq!(first.sidecar.log().matches("forming a group").count(), 2);
        joined[0].server.kill();
        await_answers();
    });
    let has_first = |line: &&str| line.contains("forming a group") && line.contains(&first.sidecar.address);
    assert_eq!(first.sidecar.log().lines().filter(has_first).count(), 1);
}

#[test]
fn a_group_that_cannot_load_is_passed_over() {
    let Some(database) = Database::postgres() else { return };
    let nodes: [_; 3] = Node::several(&database, &[], &[]);
    let _small = Node::start(&database, "127.0.0.1", SECRET, &[], &["--memory-limit", "1MiB"]);
    await_nodes(&nodes[0].server, 4);
    let dense = Dense::new(1024, 1);
    nodes[0].server.upload_with("m", dense.onnx(), json!({"ranks": 2}));
    assert!(nodes[0].server.log().contains("a group cannot load"));
    together(6, |client| (0..3).for_each(|_| dense.assert_served(&nodes[client % 3].server, "m", 1)));
}

#[test]
fn a_node_that_is_stopped_finishes_its_part_though_there_is_no_spare() {
    let Some(database) = Database::postgres() else { return };
    let [asked, mut stopped] = Node::several(&database, &[], &[]);
    let mut program: serde_json::Value = serde_json::from_str(&spinner()).unwrap();
    let reduce = |from, to| json!({"op": "AllReduce", "domain": "millrace", "inputs": [from], "outputs": [to]});
    // The bytes of the first show that a rank is in the step.
    program["ops"][0]["inputs"][0] = json!("all_turns");
    program["ops"] = json!([reduce("turns", "all_turns"), program["ops"][0], reduce("y", "sum")]);
    program["outputs"] = json!(["sum"]);
    asked.server.upload_with("m", program.to_string(), json!({"ranks": 2}));
    let inputs = json!([{"name": "turns", "datatype": "INT64", "shape": [], "data": [1u64 << 61]}]);
    std::thread::scope(|scope| {
        let client =
            scope.spawn(|| asked.server.infer("m", json!({"inputs": inputs, "parameters": {"timeout": 4_000_000}})));
        eventually("the other rank has begun", || stopped.server.metric("collective_sent_bytes_total") > Some(0.0));
        stopped.server.signal(libc::SIGTERM);
        // It runs to its deadline, and does not lose a rank.
        assert_eq!(client.join().unwrap().status, 504);
    });
    assert!(stopped.server.wait().success());
}

#[test]
fn a_sidecar_that_is_stopped_alone_exits_though_its_server_is_still_asked() {
    let Some(database) = Database::postgres() else { return };
    let [_leader, _other, Node { server, mut sidecar }] = Node::several(&database, &[], &[]);
    server.upload_with("m", sum(), json!({"ranks": 2}));
    sidecar.signal(libc::SIGTERM);
    eventually("the node takes no more", || !is_served(&server, "m", 3.0));
    sidecar.wait();
}
