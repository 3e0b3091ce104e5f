//! Seeded random programs give the plain evaluator's answers however they are compiled, and the same bits alone as in
//! a batch of unequal requests.
//!
//! Most seeds shrink some of the size thresholds, so that small programs reach the code for large ones. That is a
//! setting of the whole process, which is why these tests are an executable of their own.
//!
//! `RANDOM_GRAPHS_SEED` is the first seed. With `RANDOM_GRAPHS_MINUTES` the search goes on for that long, on larger
//! programs too.

mod generator;
mod ledger;
mod mutations;
mod pieces;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fastrand::Rng;
use millrace_compiler::{Options, Quantize, compile};
use millrace_cpu::{Cpu, CpuTarget, Isa};
use millrace_ir::{ErrorKind, Order, Result, Tensor, Threshold};
use millrace_runtime::{Model, Prepared, Request};
use millrace_testing::group::Ranks;
use millrace_testing::mock_device::MockDevice;
use millrace_testing::{difference, request, run_batch};

use crate::generator::RandomProgram;

const QUICK_SEEDS: u64 = 400;

type Answer = Result<Vec<Tensor>>;

/// The thresholds stay so while the guard lives.
fn shrink(selection: u64) -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    Threshold::shrink(selection);
    turn
}

struct Case {
    program: RandomProgram,
    /// By request, the outputs that it asks for. An empty list means all.
    fetches: Vec<Vec<String>>,
}

impl Case {
    fn new(rng: &mut Rng, most_elements: usize) -> Self {
        let program = RandomProgram::new(rng, most_elements);
        let some = |rng: &mut Rng| program.outputs.iter().filter(|_| rng.bool()).cloned().collect();
        let fetches = program.requests.iter().map(|_| if rng.u8(..4) == 0 { some(rng) } else { Vec::new() }).collect();
        Self { program, fetches }
    }

    fn fetches(&self, request: usize) -> Vec<&str> {
        self.fetches[request].iter().map(String::as_str).collect()
    }

    fn requests(&self, model: &Model) -> Vec<Request> {
        let inputs = self.program.requests.iter().enumerate();
        inputs.map(|(index, inputs)| request(model, inputs, &self.fetches(index)).unwrap()).collect()
    }

    fn alone(&self, model: &Model) -> Vec<Answer> {
        self.requests(model).into_iter().map(|request| run_batch(model, &[request]).remove(0)).collect()
    }

    /// Says whether any request has an answer, and not an error.
    fn check(&self, rng: &mut Rng, cpus: &[[Cpu; 2]]) -> bool {
        let source = &self.program.source;
        let expected = self.alone(&source.oracle().unwrap());

        let order = rng.choice([Order::Auto, Order::Program, Order::Memory]).unwrap();
        let (program, options) = (source.import().unwrap(), Options { order, ..Options::default() });
        let plan = Arc::new(compile(&program, &options, &CpuTarget).unwrap());
        let load = |cpu: &Cpu| Prepared::new(plan.clone(), cpu).unwrap().load_in_memory(&program).unwrap();
        let [one_thread, threads] = rng.choice(cpus).unwrap().each_ref().map(load);
        let alone = self.alone(&one_thread);
        assert_close(&alone, &expected, "alone");
        let together = run_batch(&threads, &self.requests(&threads));
        assert_close(&together, &expected, "in a batch");
        assert!(together == alone, "a batch on several threads changed some bits");

        match rng.u8(..4) {
            0 => {
                let device = MockDevice::load(source, &cpus[0][0]);
                assert_close(&device.run(&self.requests(&device.model)), &expected, "in a batch on a device");
            }
            1 if expected[0].is_ok() => {
                let ranks = Ranks::load(&program, 2, &options).unwrap();
                let (answers, _) = ranks.run(&self.program.requests[0], &self.fetches(0));
                assert_close(&answers, &[expected[0].clone(), expected[0].clone()], "on two ranks");
            }
            2 => {
                let quantize = rng.choice([Quantize::Int8, Quantize::Int4]).unwrap();
                let plan = Arc::new(compile(&program, &Options { quantize, ..options }, &CpuTarget).unwrap());
                let load = |cpu: &Cpu| Prepared::new(plan.clone(), cpu).unwrap().load_in_memory(&program).unwrap();
                let [one_thread, threads] = rng.choice(cpus).unwrap().each_ref().map(load);
                // Later steps can magnify what quantising changes without bound, so only the bits are compared.
                let alone = self.alone(&one_thread);
                assert!(alone.iter().filter_map(|it| it.as_ref().err()).all(|it| it.kind != ErrorKind::Internal));
                assert!(run_batch(&threads, &self.requests(&threads)) == alone, "a batch changed quantised bits");
            }
            _ => {}
        }
        expected.iter().any(Result::is_ok)
    }
}

#[track_caller]
fn assert_close(actual: &[Answer], expected: &[Answer], how: &str) {
    for (index, pair) in actual.iter().zip(expected).enumerate() {
        let fault = match pair {
            (Ok(actual), Ok(expected)) => difference(actual, expected),
            (Err(actual), Err(expected)) if actual.kind == expected.kind && actual.kind != ErrorKind::Internal => None,
            (actual, expected) => Some(format!("{:?} is not {:?}", actual.as_ref().err(), expected.as_ref().err())),
        };
        assert!(fault.is_none(), "answer {index}, {how}: {:.600}", fault.unwrap_or_default());
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect(name))
}

#[test]
fn optimising_and_batching_keep_answers() {
    let first = setting("RANDOM_GRAPHS_SEED").unwrap_or(0);
    let end = setting("RANDOM_GRAPHS_MINUTES").map(|minutes| Instant::now() + Duration::from_secs(60 * minutes));
    let goes_on = |&seed: &u64| seed == first || end.map_or(seed < first + QUICK_SEEDS, |end| Instant::now() < end);
    let cpus: Vec<_> = Isa::available().map(|isa| [1, 3].map(|threads| Cpu::with_isa(threads, isa))).collect();
    let (mut tried, mut answered, mut failed) = (0, 0, Vec::new());
    for seed in (first..).take_while(goes_on) {
        let mut rng = Rng::with_seed(seed);
        let _thresholds = shrink([0, u64::MAX, rng.u64(..), rng.u64(..)][rng.usize(..4)]);
        let case = Case::new(&mut rng, if seed >= QUICK_SEEDS && seed % 8 == 0 { 6000 } else { 300 });
        if catch_unwind(AssertUnwindSafe(|| answered += usize::from(case.check(&mut rng, &cpus)))).is_err() {
            let shapes: Vec<_> = case.program.requests.iter().map(|inputs| inputs[0].1.shape()).collect();
            eprintln!("seed {seed} failed on {shapes:?}:\n{}", case.program);
            failed.push(seed);
        }
        tried += 1;
        if failed.len() == 20 {
            break;
        }
    }
    eprintln!("tried {tried} programs from seed {first}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    assert!(2 * answered > tried, "only {answered} programs gave any answer");
}
