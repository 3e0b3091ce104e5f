//! Collectives, and the failures that ranks share.

use std::sync::{Arc, Barrier};

use millrace_collectives::member::{Group, Hold, Step, Waiter};
use millrace_ir::{DType, Error, ErrorKind, Result, Tensor, View};
use millrace_ops::collective::{
    Agreement, Collective, Connection, Connector, DeviceStretch, DeviceTensors, Kind, Offer, Peers, Reduction, Terms,
    ThreadWatch, Watch,
};

use crate::harness::{Cluster, eventually, exchange, run, run_batch};

pub const SUM: Kind = Kind::AllReduce { reduction: Reduction::Sum };

pub fn sum_of_ranks(step: &Arc<Step>) -> Result<Tensor> {
    exchange(step, 0, SUM, Tensor::vector(vec![step.rank() as i64 + 1]).view())
}

pub fn kinds(ranks: usize) -> [Kind; 6] {
    [
        SUM,
        Kind::ReduceScatter { reduction: Reduction::Max, axis: 0 },
        Kind::AllGather { axis: 0 },
        Kind::AllToAll { axis: 0 },
        Kind::Broadcast { root: 0 },
        Kind::Broadcast { root: ranks - 1 },
    ]
}

pub fn noise(seed: u64, rank: usize, len: usize) -> Vec<i64> {
    let mut rng = fastrand::Rng::with_seed(seed << 8 | rank as u64);
    (0..len).map(|_| rng.i64(-1 << 50..1 << 50)).collect()
}

/// What a rank should get when each has its [`noise`].
pub fn plainly(kind: Kind, seed: u64, rank: usize, ranks: usize, len: usize) -> Tensor {
    let all: Vec<_> = (0..ranks).map(|rank| noise(seed, rank, len)).collect();
    let (own, column) = (rank * len / ranks..(rank + 1) * len / ranks, |at: usize| all.iter().map(move |it| it[at]));
    Tensor::vector(match kind {
        Kind::AllReduce { .. } => (0..len).map(|at| column(at).sum()).collect(),
        Kind::ReduceScatter { .. } => own.filter_map(|at| column(at).max()).collect(),
        Kind::AllGather { .. } => all.concat(),
        Kind::AllToAll { .. } => all.iter().flat_map(|it| &it[own.clone()]).copied().collect(),
        Kind::Broadcast { root } => all[root].clone(),
    })
}

#[test]
fn each_kind_matches_its_plain_meaning_inline_and_on_the_ring() {
    let cluster = Cluster::of(&[1, 2, 1]);
    for ranks in 1..=4 {
        for (kind, len) in kinds(ranks).into_iter().flat_map(|kind| [0, 12, 24_000].map(|len| (kind, len))) {
            let program =
                move |step: &Arc<Step>| exchange(step, 0, kind, Tensor::vector(noise(1, step.rank(), len)).view());
            let expected: Vec<_> = (0..ranks).map(|rank| Ok(plainly(kind, 1, rank, ranks, len))).collect();
            assert!(run(&cluster.led(ranks), program) == expected, "{kind:?} of {len} on {ranks} ranks");
        }
    }
}

#[test]
fn memory_that_was_lent_may_change_as_soon_as_the_collective_returns() {
    const LEN: usize = 3 << 16;
    let cluster = Cluster::of(&[1; 3]);
    for kind in kinds(3) {
        let operands: Vec<_> = (0..3).map(|rank| noise(3, rank, LEN)).collect();
        let expected: Vec<_> = (0..3).map(|rank| plainly(kind, 3, rank, 3, LEN)).collect();
        let result_bytes = expected[0].size_bytes();
        let results = run(&cluster.led(3), move |step| {
            let (mut operand, mut result) = (operands[step.rank()].clone(), vec![0; result_bytes]);
            step.seat(0).exchange(Collective { instance: 0, kind }, View::of(&[LEN], &operand), &mut result)?;
            let kept = Tensor::from_bytes(DType::I64, vec![result_bytes / 8], result.clone().into());
            operand.fill(0);
            result.fill(0);
            kept
        });
        assert!(results.into_iter().eq(expected.into_iter().map(Ok)), "{kind:?}");
    }
}

#[test]
fn a_ring_sums_any_length_with_two_steps_at_once() {
    let cluster = Cluster::of(&[1; 4]);
    for ranks in 2..=4 {
        for len in [0, 1, ranks - 1, 1_000_003] {
            let (group, all_have_begun) = (cluster.led(ranks), Arc::new(Barrier::new(2 * ranks)));
            let step = |scale: i32| {
                let all_have_begun = all_have_begun.clone();
                let results = run(&group, move |step| {
                    all_have_begun.wait();
                    exchange(step, 0, SUM, Tensor::vector([scale * (step.rank() as i32 + 1)].repeat(len)).view())
                });
                let sum = Tensor::vector([scale * (1..=ranks as i32).sum::<i32>()].repeat(len));
                assert!(results == vec![Ok(sum); ranks], "{len} elements on {ranks} ranks");
            };
            std::thread::scope(|scope| {
                [1, 100].map(|scale| scope.spawn(move || step(scale))).map(|it| it.join().unwrap())
            });
        }
    }

    let before = cluster.sent_bytes();
    run(&cluster.led(4), |step| exchange(step, 0, SUM, Tensor::vector(vec![0f32; 1 << 20]).view()));
    assert_eq!(cluster.sent_bytes(), before.iter().map(|sent| sent + (6 << 20)).collect::<Vec<_>>());
}

#[test]
fn a_sum_has_the_same_bits_alone_as_in_a_batch_that_takes_the_ring() {
    let floats = |rank, len| noise(2, rank, len).into_iter().map(|it| it as f32).collect::<Vec<_>>();
    let cluster = Cluster::of(&[1; 3]);
    let alone =
        run(&cluster.led(3), move |step| exchange(step, 0, SUM, Tensor::vector(floats(step.rank(), 100)).view()));
    let batched = run_batch(&cluster.led(3), 2, move |step| {
        let (operand, mut result) = (Tensor::vector(floats(step.rank(), 50_100)), vec![0; 4 * 50_100]);
        let merged = step.seat(0).merged(vec![(0, vec![100]), (1, vec![50_000])]).unwrap();
        merged.exchange(Collective { instance: 0, kind: SUM }, operand.view(), &mut result).unwrap();
        vec![Tensor::from_bytes(operand.dtype(), vec![100], result[..400].to_vec().into()); 2]
    });
    assert!(alone[0].is_ok() && alone.iter().chain(batched.iter().flatten()).all(|sum| *sum == alone[0]));
}

#[test]
fn ranks_that_disagree_in_a_step_all_fail_and_the_next_step_works() {
    let cluster = Cluster::of(&[1; 3]);
    let max = Kind::AllReduce { reduction: Reduction::Max };
    let cases = [
        (Some((SUM, Tensor::vector(vec![0f32; 5]))), "shape: rank 0 has [4], and rank 2 has [5]"),
        (Some((SUM, Tensor::vector(vec![0f32; 50_000]))), "shape: rank 0 has [4], and rank 2 has [50000]"),
        (Some((SUM, Tensor::vector(vec![0i64; 4]))), "element type: rank 0 has FP32, and rank 2 has INT64"),
        (Some((max, Tensor::vector(vec![0f32; 4]))), "reduction: rank 0 has sum, and rank 2 has max"),
        (None, "rank 0 is at AllReduce, and rank 2 is not"),
    ];
    for (last, words) in cases {
        let program = move |step: &Arc<Step>| match &last {
            _ if step.rank() < 2 => exchange(step, 0, SUM, Tensor::vector(vec![0f32; 4]).view()),
            Some((kind, operand)) => exchange(step, 0, *kind, operand.view()),
            None => Ok(Tensor::scalar(0f32)),
        };
        for error in run(&cluster.led(3), program).into_iter().map(Result::unwrap_err) {
            assert!(error.kind == ErrorKind::ExecutionFailed && error.message.contains(words), "{error}");
        }
        assert_eq!(run(&cluster.led(3), sum_of_ranks), vec![Ok(Tensor::vector(vec![6i64])); 3]);
    }
}

#[test]
fn a_request_that_fails_on_one_rank_fails_on_all_and_its_batch_goes_on() {
    let cluster = Cluster::of(&[1; 3]);
    // Each of 3 requests has 2 collectives, and may fail before either or after both.
    for (culprit, doomed, when) in (0..27).map(|case| (case / 9, case / 3 % 3, case % 3)) {
        let results = run_batch(&cluster.led(3), 3, move |step| {
            let mut values: Vec<Result<_>> = (1..4i64).map(|it| Ok(Tensor::vector(vec![it]))).collect();
            for (turn, position) in (0..9).map(|it| (it / 3, it % 3)) {
                values[position] = values[position].clone().and_then(|value| match turn {
                    _ if (step.rank(), position, turn) == (culprit, doomed, when) => {
                        Err(step.fail(position, Error::too_large("the cause")))
                    }
                    2 => Ok(value),
                    _ => exchange(step, position, SUM, value.view()),
                });
            }
            values
        });
        for (position, result) in results.into_iter().flat_map(|it| it.into_iter().enumerate()) {
            match result {
                Ok(sum) => assert!(position != doomed && sum.data::<i64>() == [9 * (position as i64 + 1)]),
                Err(error) => {
                    assert_eq!((position, error.kind), (doomed, ErrorKind::TooLarge), "{error}");
                    assert!(error.message.ends_with("the cause"), "{error}");
                }
            }
        }
    }
}

#[test]
fn a_rank_that_is_computing_hears_of_a_failure_with_no_collective() {
    let results = run(&Cluster::of(&[1; 2]).led(2), |step| match step.rank() {
        0 => Err(eventually("rank 0 hears of it", || step.check(0).err())),
        _ => Err(Error::too_large("the cause")),
    });
    assert_eq!(results[0], Err(Error::too_large("on rank 1: the cause")));
}

#[test]
fn an_error_keeps_its_kind_on_other_ranks_and_a_long_one_is_cut() {
    let cluster = Cluster::of(&[1; 2]);
    for kind in [ErrorKind::InvalidProgram, ErrorKind::Unsupported, ErrorKind::ExecutionFailed] {
        let results = run(&cluster.led(2), move |step| match step.rank() {
            0 => sum_of_ranks(step),
            _ => Err(Error::new(kind, "é".repeat(5000))),
        });
        assert_eq!(results[0], Err(Error::new(kind, format!("on rank 1: {}", "é".repeat(4096)))));
    }
}

#[test]
fn a_rank_with_no_room_for_scratch_fails_the_request_on_every_rank() {
    struct Full;
    impl Waiter for Full {
        fn hold(&mut self, bytes: usize) -> Result<Hold> {
            Err(Error::new(ErrorKind::NoRoom, format!("no room for {bytes} bytes")))
        }
    }
    let cluster = Cluster::of(&[1; 3]);
    let results = run(&cluster.led(3), |step| {
        if step.rank() == 1 {
            step.set_waiter(Box::new(Full));
        }
        let kind = Kind::ReduceScatter { reduction: Reduction::Sum, axis: 0 };
        exchange(step, 0, kind, Tensor::vector(vec![1i64; 30_000]).view())
    });
    for error in results.into_iter().map(Result::unwrap_err) {
        assert!(error.kind == ErrorKind::NoRoom && error.message.ends_with("no room for 80000 bytes"), "{error}");
    }
    assert!(run(&cluster.led(3), sum_of_ranks).iter().all(Result::is_ok));
}

/// One byte on a GPU whose library, unlike the ring, gives a sum of 0.
struct OnGpu(u8);

impl Connector for OnGpu {
    fn library(&self) -> Result<String> {
        Ok("a stand-in".into())
    }

    fn new_id(&self) -> Result<Vec<u8>> {
        Ok(vec![7])
    }

    fn connect(&self, id: &[u8], _: usize, _: usize, _: ThreadWatch, _: &mut Watch<'_>) -> Result<Connection> {
        assert_eq!(id, [7]);
        Ok(Box::new(()))
    }
}

impl DeviceStretch for OnGpu {
    fn connector(&self) -> &dyn Connector {
        self
    }

    /// The byte stands for the schedule.
    fn offer(&self) -> Offer {
        let first = (Collective { instance: 0, kind: SUM }, DType::U8);
        Offer { first, schedule: [self.0; 32], outline: [0; 32], may_capture: true }
    }

    fn run(&mut self, _: &mut Connection, _: Terms, _: &mut dyn Peers) -> Result<()> {
        self.0 = 0;
        Ok(())
    }
}

impl DeviceTensors for OnGpu {
    fn connector(&self) -> &dyn Connector {
        self
    }

    fn exchange(&mut self, _: &mut Connection, _: &[usize], _: &mut Watch<'_>) -> Result<()> {
        self.0 = 0;
        Ok(())
    }

    fn read_operand(&mut self, _: usize, into: &mut [u8]) -> Result<()> {
        into.fill(self.0);
        Ok(())
    }

    fn write_result(&mut self, _: usize, from: &[u8]) -> Result<()> {
        self.0 = from[0];
        Ok(())
    }
}

fn sum_on_gpus(step: &Arc<Step>) -> Result<Tensor> {
    let mut byte = OnGpu(step.rank() as u8 + 1);
    step.seat(0).exchange_on_device(Collective { instance: 0, kind: SUM }, DType::U8, &[&[1]], &mut byte)?;
    Ok(Tensor::scalar(byte.0))
}

#[test]
fn gpus_connect_without_the_leader() {
    let mut cluster = Cluster::of(&[0, 1, 1]);
    let group = cluster.led(2);
    // After a step, every rank has finished joining.
    run(&group, sum_of_ranks);
    cluster.nodes[0].sidecar = None;
    assert_eq!(run(&group, sum_on_gpus), vec![Ok(Tensor::scalar(0u8)); 2]);
}

#[test]
fn a_connection_that_is_in_use_when_its_epoch_ends_is_dropped() {
    /// It ends the epoch, and leaves a count of references in the connection.
    struct Ending(Arc<Group>, Arc<()>);
    impl DeviceTensors for Ending {
        fn connector(&self) -> &dyn Connector {
            &OnGpu(0)
        }

        fn exchange(&mut self, connection: &mut Connection, _: &[usize], _: &mut Watch<'_>) -> Result<()> {
            *connection = Box::new(self.1.clone());
            self.0.end(Error::internal("a test"));
            Ok(())
        }

        fn read_operand(&mut self, _: usize, _: &mut [u8]) -> Result<()> {
            unreachable!()
        }

        fn write_result(&mut self, _: usize, _: &[u8]) -> Result<()> {
            unreachable!()
        }
    }
    let cluster = Cluster::of(&[1]);
    let mut gpu = Ending(cluster.led(1), Arc::default());
    let step = gpu.0.begin(&[Default::default()], Box::new(())).unwrap();
    step.seat(0).exchange_on_device(Collective { instance: 0, kind: SUM }, DType::U8, &[&[1]], &mut gpu).unwrap();
    assert!(gpu.0.has_ended());
    assert_eq!(Arc::strong_count(&gpu.1), 1);
}

#[test]
fn a_step_that_never_gets_its_turn_at_nccl_goes_through_the_host() {
    let cluster = Cluster::of(&[1; 2]);
    let (group, gate) = (cluster.led(2), Arc::new(Barrier::new(3)));
    let [direct, staged] = [0u8, 3].map(|sum| vec![Ok(Tensor::scalar(sum)); 2]);
    std::thread::scope(|scope| {
        let held = gate.clone();
        let holder = scope.spawn(|| run(&group, move |step| (sum_on_gpus(step), held.wait(), held.wait()).0));
        gate.wait();
        let second = run(&group, sum_on_gpus);
        gate.wait();
        assert_eq!((&holder.join().unwrap(), &second), (&direct, &staged));
    });
    assert_eq!(run(&group, sum_on_gpus), direct);
}

#[test]
fn a_stretch_runs_on_every_rank_or_on_none() {
    let cluster = Cluster::of(&[1; 3]);
    // Rank 2 has this schedule and shape, if it offers a stretch at all. A rank that is refused goes on alone.
    let case = |last: Option<(u8, usize)>, expected: Agreement| {
        run(&cluster.led(3), move |step| {
            let (seat, own) = (step.seat(0), if step.rank() == 2 { last } else { Some((1, 1)) });
            let mut byte = OnGpu(own.map_or(1, |own| own.0));
            if let Some((_, size)) = own {
                assert_eq!(seat.run_stretch(&[&[size]], [0; 32], &mut byte), expected);
                assert_eq!(byte.0 == 0, expected == Agreement::Ran);
            } else if expected == Agreement::Lost {
                return Err(Error::too_large("the cause"));
            }
            if expected == Agreement::Apart {
                seat.exchange_on_device(Collective { instance: 0, kind: SUM }, DType::U8, &[&[1]], &mut byte)?;
            }
            Ok(Tensor::scalar(byte.0))
        })
    };
    for (last, expected) in [(Some((2, 1)), Agreement::Apart), (None, Agreement::Apart), (Some((1, 1)), Agreement::Ran)]
    {
        assert_eq!(case(last, expected), vec![Ok(Tensor::scalar(0u8)); 3]);
    }
    for (last, words) in [(None, "the cause"), (Some((1, 5)), "rank 0 has [1], and rank 2 has [5]")] {
        assert!(case(last, Agreement::Lost).into_iter().all(|result| result.unwrap_err().message.contains(words)));
    }
}
