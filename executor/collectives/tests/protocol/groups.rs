//! Several groups with one key.

use std::collections::BTreeSet;

use millrace_collectives::member::Busy;

use crate::harness::{Cluster, eventually, work};
use crate::steps::sum_of_ranks;

/// Waits until a node knows so many groups of two, which must share no device, and gives their epochs.
fn pairs(cluster: &Cluster, node: usize, count: usize) -> Vec<u64> {
    let groups = eventually("the groups form", || cluster.groups(node, 2).ok().filter(|it| it.len() == count));
    let devices = groups.iter().flat_map(|group| [0, 1].map(|rank| (group.node(rank), group.device(rank))));
    assert_eq!(BTreeSet::from_iter(devices).len(), 2 * count);
    groups.iter().map(|group| group.epoch()).collect()
}

#[test]
fn groups_fill_the_cluster_as_it_grows_and_outlive_their_leader() {
    let mut cluster = Cluster::of(&[0, 1, 1, 1]);
    let first = pairs(&cluster, 1, 1);
    cluster.add_sidecar();
    cluster.start_server(4, 1);
    let second = pairs(&cluster, 1, 2);
    assert!(second[0] == first[0] && (2..5).all(|node| pairs(&cluster, node, 2) == second));

    cluster.nodes[0].sidecar = None;
    cluster.add_sidecar();
    eventually("another leads", || cluster.directory.roster().lease.filter(|lease| lease.term > 1));
    cluster.start_server(5, 2);
    let third = pairs(&cluster, 1, 3);
    assert!(third[..2] == second && third[2] >> 32 > 1 && pairs(&cluster, 5, 3) == third);
}

#[test]
fn a_failed_device_ends_only_its_group_and_a_spare_takes_its_place() {
    let cluster = Cluster::of(&[5]);
    let (before, hurt) = (pairs(&cluster, 0, 2), cluster.group(0, 2).unwrap());
    let member = &cluster.nodes[0].server.as_ref().unwrap().1;
    member.withdraw(hurt.device(1));
    eventually("its group ends", || hurt.has_ended().then_some(()));
    assert_eq!(pairs(&cluster, 0, 2)[0], before[1]);
    let healed = cluster.groups(0, 2).unwrap().remove(1);
    assert_eq!([healed.device(0), healed.device(1)], [hurt.device(0), 4]);
    assert!(member.check_size(4).is_ok() && member.check_size(5).unwrap_err().message.contains("has 4 live"));
    assert_eq!(cluster.ask(0, 2, &work(|step, _| vec![sum_of_ranks(step)]).0).unwrap().unwrap().data::<i64>(), [3]);
}

#[test]
fn a_node_prefers_its_own_group_unless_that_is_busier_or_has_failed() {
    let cluster = Cluster::of(&[1; 4]);
    for node in 0..4 {
        pairs(&cluster, node, 2);
        let (process, member) = cluster.nodes[node].server.as_ref().unwrap();
        for group in cluster.groups(node, 2).unwrap() {
            process.runtime().block_on(group.prepare()).unwrap();
        }
        let choose = || process.runtime().block_on(member.group("2", 2)).unwrap();
        let own = choose();
        assert!(own.is_here(0) || own.is_here(1));
        let busy = Busy::new(&own);
        assert_ne!(choose().epoch(), own.epoch());
        drop(busy);
        own.note_failure();
        assert_ne!(choose().epoch(), own.epoch());
        eventually("it is tried again", || (choose().epoch() == own.epoch()).then_some(()));
    }
}
