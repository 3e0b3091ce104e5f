//! Runs one case on the CPU and on a GPU, and compares the answers.

use std::sync::Arc;

use millrace_compiler::{Options, compile};
use millrace_cpu::{Cpu, CpuTarget};
use millrace_cuda::CudaTarget;
use millrace_cuda::driver::{self, CubinCache, Kernels, Pool, Precision, Task};
use millrace_ir::{DType, Device, Error, Plan, Program, Result, StepKind, Tensor};
use millrace_ops::number::converted;
use millrace_runtime::{Model, Prepared, Request, Resident, Workspace};

use super::cases::{Case, PAGES, Turn};

const WORKSPACE_BYTES: usize = 64 << 20;

type Answer<'a> = dyn FnMut(usize, Result<Vec<Tensor>>) + 'a;

pub struct Trial {
    pub case: &'static Case,
    program: Program,
    options: Options,
    /// The CPU's outputs, for each request of each batch in turn.
    pub expected: Vec<Vec<Tensor>>,
}

pub struct Installed {
    model: Model,
    program: driver::Program,
}

impl Trial {
    pub fn new(case: &'static Case, cpu: &Cpu) -> Result<Self> {
        let (program, options) = ((case.draw)(case.dtype)?, (case.options)());
        let plan = Arc::new(compile(&program, &options, &CpuTarget)?);
        let model = Prepared::new(plan, cpu)?.load_in_memory(&program)?;
        let expected = answers(case, &model, |workspace, requests, answer| model.run(workspace, requests, answer))?;
        Ok(Self { case, program, options, expected })
    }

    /// It fails if the CPU would do any of the work, which would leave that unchecked.
    pub fn plan_for_gpu(&self) -> Result<Plan> {
        let plan = compile(&self.program, &self.options, &CudaTarget)?;
        let mut computing = plan.root.steps.iter().filter(|step| step.kind == StepKind::Compute);
        match computing.find(|step| plan.root.device(step) == Device::Cpu) {
            Some(step) => Err(Error::internal(format!("{} has no kernel for {}", self.case.title(), step.label()))),
            None => Ok(plan),
        }
    }

    pub fn run(&self, pool: &Pool, gpu: usize, Installed { model, program }: &Installed) -> Result<()> {
        let task = Task { model, program, precision: self.case.precision, gpu };
        let found = answers(self.case, model, |workspace, batch, answer| pool.run(task, workspace, batch, answer))?;
        // TF32 has as many digits as FP16.
        let is_rounded = self.case.dtype == DType::F32 && self.case.precision != Precision::Exact;
        let computed_in = if is_rounded { DType::F16 } else { self.case.dtype };
        let mut requests = (1..).zip(found.iter().zip(&self.expected));
        requests.try_for_each(|(number, (found, expected))| {
            let compared = found.iter().zip(expected).try_for_each(|(a, b)| compare(a, b, computed_in));
            compared.map_err(|error| error.within(format_args!("request {number} of {}", self.expected.len())))
        })
    }
}

pub fn install(
    trials: &[Trial],
    pool: &Pool,
    gpu: usize,
    cpu: &Cpu,
    cubins: &dyn CubinCache,
) -> Result<Vec<Installed>> {
    let mut kernels = Vec::from_iter(trials.iter().map(|_| Kernels::default()));
    let prepare = |(trial, kernels): (&Trial, &mut Kernels)| {
        Prepared::with_device(Arc::new(trial.plan_for_gpu()?), cpu, Some(kernels))
    };
    let prepared = trials.iter().zip(&mut kernels).map(prepare).collect::<Result<Vec<_>>>()?;
    let programs = pool.install_on(gpu, kernels.into_iter().zip(&prepared).collect(), cubins)?;
    let load = |((trial, prepared), program): ((&Trial, Prepared), _)| {
        Ok(Installed { model: prepared.load_in_memory(&trial.program)?, program })
    };
    trials.iter().zip(prepared).zip(programs).map(load).collect()
}

/// Makes the case's requests, which are the same every time, and gives the outputs of each.
fn answers(
    case: &Case,
    model: &Model,
    run: impl Fn(&mut Workspace, &[Request], &mut Answer<'_>),
) -> Result<Vec<Vec<Tensor>>> {
    let (plan, places) = (model.plan(), case.batches.iter().map(|lengths| lengths.len()).max().unwrap_or(0));
    let caches = (0..places).filter(|_| !plan.resident.is_empty()).map(|_| Resident::new(plan, PAGES).map(Arc::new));
    let (caches, mut pasts) = (caches.collect::<Result<Vec<_>>>()?, vec![0; places]);
    let (mut workspace, mut random, mut all) = (Workspace::new(WORKSPACE_BYTES), fastrand::Rng::with_seed(0), vec![]);
    for lengths in case.batches {
        let mut requests = Vec::new();
        for (place, &length) in lengths.iter().enumerate() {
            let turn = Turn { length, past: pasts[place] };
            pasts[place] += length;
            let inputs = plan.inputs.iter().map(|input| (input.name.clone(), (case.feed)(input, turn, &mut random)));
            let request = model.request(inputs.collect(), &[])?;
            requests.push(match caches.get(place) {
                Some(cache) => request.with_resident(cache.clone())?,
                None => request,
            });
        }
        let mut answers = vec![Err(Error::internal("a request had no answer")); requests.len()];
        run(&mut workspace, &requests, &mut |place, answer| answers[place] = answer);
        all.extend(answers);
    }
    all.into_iter().collect()
}

/// Floats may differ by a share of the largest that is expected, as rounding to `computed_in` explains.
///
/// That counts as at least 1, the size of the inputs, since a lone result may be small only because its terms cancel.
pub fn compare(found: &Tensor, expected: &Tensor, computed_in: DType) -> Result<()> {
    if (found.dtype(), found.shape()) != (expected.dtype(), expected.shape()) {
        let [found, expected] = [found, expected].map(|it| format!("{} {:?}", it.dtype(), it.shape()));
        return Err(Error::internal(format!("a result is {found}, and the CPU's is {expected}")));
    }
    let share = match computed_in {
        _ if !expected.dtype().is_float() => 0.0,
        DType::BF16 => 4e-2,
        DType::F16 => 5e-3,
        _ => 1e-4,
    };
    let [found, expected] = [found, expected].map(|tensor| converted::<f64>(tensor.view()));
    let largest = expected.iter().filter(|it| it.is_finite()).fold(1.0, |most, it| it.abs().max(most));
    let agrees = |a: f64, b: f64| a == b || (a - b).abs() <= share * largest || (a.is_nan() && b.is_nan());
    match found.iter().zip(expected.iter()).enumerate().find(|(_, (a, b))| !agrees(**a, **b)) {
        Some((at, (&a, &b))) => {
            Err(Error::internal(format!("element {at} is {:?}, and the CPU's is {:?}", a as f32, b as f32)))
        }
        None => Ok(()),
    }
}
