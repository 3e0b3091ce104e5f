//! Opens a pool for a test, loads programs on it, and compares their results.

use std::env;
use std::process::Command;
use std::sync::Arc;

use millrace_compiler::{Options, compile, compile_unoptimised};
use millrace_cpu::CpuTarget;
use millrace_cuda::CudaTarget;
use millrace_cuda::driver::{self, CubinCache, Kernels, Pool, Precision, Task};
use millrace_ir::{Device, Program, Result, StepKind, Tensor};
use millrace_ops::number::converted;
use millrace_runtime::{Model, Plain, Prepared, Request, Workspace};
use millrace_testing::MEMORY_LIMIT;

/// The stand-in must be there when a process starts. So the test runs again in two others, with threads in either
/// order, and `None` says that it has passed there.
pub fn pool() -> Option<Pool> {
    if env::var_os("STANDIN").is_some() || env::var_os("TEST_REAL_GPU").is_some() {
        return Some(Pool::open(None).unwrap());
    }
    if !cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        millrace_needs::skip("the stand-in runs only on x86-64 Linux");
        return None;
    }
    for order in ["forward", "reverse"] {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/cuda/standin/run"));
        command.arg(env::current_exe().unwrap()).args(["--exact", std::thread::current().name().unwrap()]);
        let faults = tempfile::tempdir().unwrap();
        command.env("STANDIN_FAULTS", faults.path());
        let output = command.env("STANDIN_ORDER", order).env("STANDIN_LOG", log.path()).output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(said.contains(" 1 passed") && !said.contains("CUDA stand-in:"), "in {order} order:\n{said}");
    }
    None
}

/// By how much to multiply the number of random cases.
pub fn rounds() -> usize {
    env::var("TEST_KERNEL_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap())
}

/// The stand-in's log of each call whose name starts so. `None` on a real GPU.
pub fn calls(name: &str) -> Option<Vec<String>> {
    let log = std::fs::read_to_string(env::var_os("STANDIN_LOG")?).unwrap();
    Some(log.lines().filter(|line| line.starts_with(name)).map(String::from).collect())
}

/// Does some work while the stand-in has a fault. On a real GPU it is skipped.
pub fn with_fault(name: &str, work: impl FnOnce()) {
    let Some(folder) = env::var_os("STANDIN_FAULTS") else { return eprintln!("skipped: only the stand-in has faults") };
    let file = std::path::Path::new(&folder).join(name);
    std::fs::write(&file, "").unwrap();
    work();
    std::fs::remove_file(file).unwrap();
}

struct NoCache;

impl CubinCache for NoCache {
    fn get(&self, _: &str) -> Option<Vec<u8>> {
        None
    }

    fn put(&self, _: &str, _: Vec<u8>) {}
}

pub struct OnGpu<'a> {
    pool: &'a Pool,
    pub model: Model,
    program: driver::Program,
    pub precision: Precision,
}

impl<'a> OnGpu<'a> {
    /// It fails if the plan computes anything on the CPU.
    pub fn load(pool: &'a Pool, program: &Program, options: &Options) -> Self {
        let (plan, mut kernels) = (Arc::new(compile(program, options, &CudaTarget).unwrap()), Kernels::default());
        for step in plan.root.steps.iter().filter(|step| step.kind == StepKind::Compute) {
            assert_eq!(plan.root.device(step), Device::Cuda, "{}", step.label());
        }
        let prepared = Prepared::with_device(plan, &Plain, Some(&mut kernels)).unwrap();
        let installed = pool.install(kernels, &prepared, &NoCache).unwrap();
        Self { pool, model: prepared.load_in_memory(program).unwrap(), program: installed, precision: Precision::Exact }
    }

    /// As one batch.
    pub fn run(&self, requests: &[Request]) -> Vec<Result<Vec<Tensor>>> {
        let task = Task { model: &self.model, program: &self.program, precision: self.precision, gpu: 0 };
        let mut answers = vec![None; requests.len()];
        self.pool.run(task, &mut Workspace::new(MEMORY_LIMIT), requests, &mut |position, answer| {
            assert!(answers[position].replace(answer).is_none(), "answered twice");
        });
        answers.into_iter().map(|answer| answer.expect("never answered")).collect()
    }
}

/// Every node as written, evaluated plainly.
pub fn oracle(program: &Program) -> Model {
    let plan = compile_unoptimised(program, &Options::default(), &CpuTarget).unwrap();
    Prepared::new(Arc::new(plan), &Plain).unwrap().load_in_memory(program).unwrap()
}

/// `tolerance` is a share of the largest finite element that is expected. The others must match.
#[track_caller]
pub fn assert_close(actual: &[Tensor], expected: &[Tensor], tolerance: f64, case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    for (actual, expected) in actual.iter().zip(expected) {
        assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()), "{case}");
        let (actual, expected) = (converted::<f64>(actual.view()), converted::<f64>(expected.view()));
        let scale = expected.iter().filter(|value| value.is_finite()).fold(0.0, |most, value| value.abs().max(most));
        for (at, (a, b)) in actual.iter().zip(expected.iter()).enumerate() {
            let is_close = a == b || (a - b).abs() <= tolerance * scale || (a.is_nan() && b.is_nan());
            assert!(is_close, "{case}: element {at} is {a}, not {b}");
        }
    }
}
