//! What importing, compiling, loading and running charge covers the real heap, and not by much more.

#![cfg(debug_assertions)]

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use millrace_compiler::{Options, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_ir::heap::{self, Budget};
use millrace_ir::{Error, ErrorKind, Order, Plan, Result, Tensor};
use millrace_runtime::{Backend, Ledger, Model, Plain, Prepared, Request, Workspace};
use millrace_testing::{Source, noise, request};

use crate::{Case, shrink};

/// What may be held before it is charged, whatever the size of the program and its inputs.
const SLACK: usize = 256 << 10;

struct Account {
    limit: usize,
    used: AtomicUsize,
    peak: AtomicUsize,
}

impl Account {
    fn new(limit: usize) -> Self {
        Self { limit, used: AtomicUsize::new(0), peak: AtomicUsize::new(0) }
    }
}

impl Budget for Account {
    fn take(&self, bytes: usize) -> Result<()> {
        let used = self.used.fetch_add(bytes, Relaxed) + bytes;
        self.peak.fetch_max(used, Relaxed);
        if used <= self.limit { Ok(()) } else { Err(Error::too_large("no room")) }
    }
}

impl Ledger for Account {
    fn limit(&self) -> usize {
        self.limit
    }

    fn take(&self, bytes: usize, _: usize) -> Result<()> {
        Budget::take(self, bytes)
    }

    fn give_back(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }
}

#[track_caller]
fn charged<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let account = Account::new(usize::MAX);
    heap::take_overdraft();
    let (outcome, held) = heap::measure_peak(|| heap::within(&account, work).unwrap());
    let (unpaid, paid) = (heap::take_overdraft(), account.peak.into_inner());
    assert!(unpaid <= SLACK, "{what} held {held} bytes, {unpaid} of them before they were charged");
    assert!(paid <= 2 * held + 4 * SLACK, "{what} held {held} bytes, and charged {paid}");
    outcome
}

fn load(source: &Source, options: &Options, backend: &dyn Backend) -> Model {
    let text = source.0.to_string().into();
    let program = charged("importing", || millrace_formats::import(text, &Default::default()).unwrap());
    let bytes = charged("compiling", || compile(&program, options, &CpuTarget).unwrap().to_bytes());
    let prepared =
        charged("preparing", || Prepared::new(Arc::new(Plan::from_bytes(&bytes).unwrap()), backend).unwrap());
    charged("packing", || prepared.load_in_memory(&program).unwrap())
}

fn run(model: &Model, requests: &[Request], limit: usize) -> Result<()> {
    let account = Arc::new(Account::new(limit));
    let (mut workspace, mut outcome) = (Workspace::with_ledger(account.clone()), Ok(()));
    heap::take_overdraft();
    let mut answer = |_, results: Result<Vec<Tensor>>| outcome = outcome.clone().and(results.map(drop));
    let ((), held) = heap::measure_peak(|| model.run(&mut workspace, requests, &mut answer));
    let (unpaid, paid) = (heap::take_overdraft(), account.peak.load(Relaxed));
    assert!(unpaid <= SLACK && held <= paid + SLACK, "a run held {held} bytes, charged {paid}, and {unpaid} late");
    workspace.release();
    assert_eq!(account.used.load(Relaxed), 0, "a run kept some of its charge");
    outcome
}

#[test]
fn the_ledger_covers_the_heap_of_random_programs() {
    let _thresholds = shrink(0);
    for seed in 0..40 {
        let case = Case::new(&mut Rng::with_seed(seed), if seed % 4 == 0 { 50_000 } else { 3000 });
        eprintln!("seed {seed}");
        for backend in [&Cpu::new(1) as &dyn Backend, &Plain] {
            let model = load(&case.program.source, &Options::default(), backend);
            // Some random requests are meant to fail.
            let _ = run(&model, &case.requests(&model), 1 << 30);
        }
    }
}

#[test]
fn the_ledger_covers_the_heap_of_long_programs() {
    const NODES: usize = 3000;
    let _thresholds = shrink(0);
    let lines: [fn(usize) -> String; 5] = [
        |at| format!("v{} = Add v{at} {at}.5", at + 1),
        |at| format!("v{} = {} v{at} axis=0", at + 1, ["Softmax", "LogSoftmax"][at % 2]),
        |at| format!("v{} = Sub v{at} v{}", at + 1, at / 2),
        |at| format!("s{at} = Shape v{at}; t{at} = Softmax v{at}; v{} = Reshape t{at} s{at}", at + 1),
        |at| format!("v{} = Unique v{at}", at + 1),
    ];
    for (line, order) in lines.into_iter().zip([Order::Auto, Order::Auto, Order::Memory, Order::Auto, Order::Auto]) {
        let source = Source::new("v0:FP32[n]", &format!("v{NODES}"));
        let source = source.ops(&(0..NODES).map(line).collect::<Vec<_>>().join(";"));
        let model = load(&source, &Options { order, ..Options::default() }, &Cpu::new(1));
        let requests: Vec<_> = (1..5).map(|len| request(&model, &[("v0", noise(&[len], 1))], &[]).unwrap()).collect();
        run(&model, &requests, 1 << 30).unwrap();
    }
}

#[test]
fn the_temporaries_of_one_operator_add_up() {
    let _thresholds = shrink(0);
    // Each FP16 operand takes 1 MiB, and 2 MiB more as FP32.
    let source = Source::new("x:FP32[1,n]", "y").ops("h = Cast x to=10; g = Neg h; t = Transpose g; y = MatMul h t");
    let model = source.oracle().unwrap();
    let requests = [request(&model, &[("x", noise(&[1, 1 << 19], 1))], &[]).unwrap()];
    assert_eq!(run(&model, &requests, 6 << 20).unwrap_err().kind, ErrorKind::TooLarge);
    run(&model, &requests, 8 << 20).unwrap();
}

#[test]
fn a_budget_ends_compiling_or_leaves_the_plan_as_it_is() {
    let _thresholds = shrink(0);
    let source = Source::new("x:FP32[1]", "y").weights("w", &[1000]);
    let program =
        source.ops("t = Tile w [2000]; s = ReduceSum t; m = CumSum t #0; e = ReduceMax m; y = Sum s e x").import();
    let plan = |limit| {
        heap::within(&Account::new(limit), || compile(program.as_ref().unwrap(), &Options::default(), &CpuTarget))
    };
    assert_eq!(plan(4 << 20).unwrap_err().kind, ErrorKind::TooLarge);
    assert_eq!(plan(64 << 20).unwrap(), plan(usize::MAX).unwrap());
}
