//! Lost nodes, and a bad network.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use millrace_collectives::member::Work;
use millrace_ir::{ErrorKind, Tensor};

use crate::harness::{Cluster, PATIENCE, eventually, exchange, work};
use crate::network::Weather;
use crate::steps::{kinds, noise, plainly, sum_of_ranks};

fn recovers(cluster: &Cluster, node: usize) {
    let (work, _) = work(|step, _| vec![sum_of_ranks(step)]);
    let sum = eventually("the group forms again", || cluster.ask(node, 3, &work).ok().flatten());
    assert_eq!(sum.data::<i64>(), [6]);
}

#[test]
fn service_returns_after_a_member_and_then_the_leader_are_killed_in_mid_step() {
    let mut cluster = Cluster::of(&[1; 3]);
    for (victim, is_leader) in [(1, false), (0, true)] {
        let (old, survivor) = (cluster.led(3), 2);
        let (begun, killed) = (Arc::new(Barrier::new(4)), Arc::new(Barrier::new(4)));
        let gates = (begun.clone(), killed.clone());
        let (work, _) = work(move |step, _| {
            gates.0.wait();
            gates.1.wait();
            vec![sum_of_ranks(step)]
        });
        let group = cluster.group(survivor, 3).unwrap();
        let runtime = cluster.nodes[survivor].server.as_ref().unwrap().0.runtime().handle().clone();
        let in_flight = std::thread::spawn(move || runtime.block_on(group.pass_on(&work, crate::harness::admit)).err());
        begun.wait();
        cluster.nodes[victim].server = None;
        cluster.nodes[victim].sidecar.take_if(|_| is_leader);
        // The step must not go on before the victim has stopped.
        let error = in_flight.join().unwrap();
        killed.wait();
        assert_eq!(error.unwrap().kind, ErrorKind::Unavailable);

        if is_leader {
            cluster.add_sidecar();
        }
        cluster.start_server(if is_leader { 3 } else { victim }, 1);
        recovers(&cluster, survivor);
        let epoch = cluster.group(survivor, 3).unwrap().epoch();
        assert!(epoch > old.epoch() && (epoch >> 32 > old.epoch() >> 32) == is_leader);
        assert!(old.begin(&[Work::default()], Box::new(())).is_err(), "an old epoch began a step");
    }
}

#[test]
fn a_member_refuses_work_and_links_from_an_epoch_that_it_has_left() {
    let cluster = Cluster::of(&[1; 3]);
    let (work, _) = work(|step, _| vec![sum_of_ranks(step)]);
    let (first, led) = (cluster.holder(&cluster.led(3), 0), cluster.led(3));
    led.end(millrace_ir::Error::internal("a test"));
    assert_eq!(cluster.ask((first + 1) % 3, 3, &work), Ok(None));
    recovers(&cluster, first);

    // This group has no circuit yet.
    let pair = cluster.led(2);
    cluster.group(cluster.holder(&pair, 1), 2).unwrap().end(millrace_ir::Error::internal("a test"));
    let refusal = pair.begin(&[work], Box::new(())).err().unwrap();
    assert!(refusal.message.contains("left that epoch"), "{refusal}");
}

#[test]
fn a_member_that_has_left_does_not_attach_again() {
    let cluster = Cluster::of(&[1]);
    let (process, member) = cluster.nodes[0].server.as_ref().unwrap();
    process.runtime().block_on(member.leave());
    cluster.await_servers(0);
    std::thread::sleep(PATIENCE / 5);
    let error = member.check_size(1).unwrap_err();
    assert!(error.message.ends_with("has left the cluster"), "{error}");
}

#[test]
fn a_rank_that_never_comes_is_named_and_only_that_step_ends() {
    let (cluster, given_up) = (Cluster::of(&[1; 3]), Arc::new(Barrier::new(2)));
    let (epoch, gate) = (cluster.led(3).epoch(), given_up.clone());
    let (stuck, _) = work(move |step, _| {
        (step.rank() == 2).then(|| gate.wait());
        vec![sum_of_ranks(step)]
    });
    let error = cluster.ask(0, 3, &Work { timeout: Duration::ZERO, ..stuck }).unwrap_err();
    assert!(error.message.contains("rank 2") && !error.message.contains("rank 1"), "{error}");
    given_up.wait();
    recovers(&cluster, 0);
    assert_eq!(cluster.led(3).epoch(), epoch);
}

#[test]
fn under_delays_and_losses_an_answer_is_right_or_refused_and_service_returns() {
    for seed in 1..=2 {
        let weather = Arc::new(Weather { seed, ..Weather::default() });
        let cluster = Cluster { weather: Some(weather.clone()), ..Cluster::default() }.with(&[1; 4]);
        // The input says what to run, so an answer that was meant for another request would be wrong.
        let case = |number: u64| (kinds(3)[number as usize % 6], [3, 30, 9000][number as usize / 6 % 3]);
        let (work, _) = work(move |step, batch| {
            let number = batch[0].inputs[0].1.data::<u64>()[0];
            let (kind, len) = case(number);
            vec![exchange(step, 0, kind, Tensor::vector(noise(number, step.rank(), len)).view())]
        });
        let is_answered = |node: usize, number: u64| {
            let work = Work { inputs: vec![("number".into(), Tensor::scalar(number))], ..work.clone() };
            let answer = cluster.ask(node, 3, &work).map_err(|error| assert_eq!(error.kind, ErrorKind::Unavailable));
            let (kind, len) = case(number);
            let check = |answer: &Tensor| assert!(*answer == plainly(kind, number, 0, 3, len), "seed {seed}: {number}");
            answer.ok().flatten().inspect(check).is_some()
        };
        let from_every_node = |ask: &(dyn Fn(usize, u64) + Sync)| {
            let client = |node: usize| (0..18).for_each(|turn| ask(node, seed * 1000 + node as u64 * 100 + turn));
            std::thread::scope(|scope| (0..4).for_each(|node| _ = scope.spawn(move || client(node))));
        };

        weather.delays.store(true, Relaxed);
        from_every_node(&|node, number| assert!(is_answered(node, number), "seed {seed}: a delay failed {number}"));
        weather.loses.store(true, Relaxed);
        while weather.losses.load(Relaxed) < 8 {
            from_every_node(&|node, number| _ = is_answered(node, number));
        }
        weather.loses.store(false, Relaxed);
        from_every_node(&|node, number| eventually("service returns", || is_answered(node, number).then_some(())));
    }
}
