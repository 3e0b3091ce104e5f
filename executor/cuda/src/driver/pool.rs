//! Every visible GPU, and which of them takes a batch.

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use millrace_ir::{Error, ErrorKind, Result, Tensor};
use millrace_runtime::{Model, Prepared, Request, Workspace};
use parking_lot::Mutex;

use super::context::{Context, start_driver};
use super::gpu::Gpu;
use super::issuer::Code;
use super::libraries::BLAS;
use super::nvrtc::{CubinCache, Nvrtc};
use super::program::{Installed, Kernels, Program};
use super::queue::LaneQueue;
use super::{Precision, dnn};

/// One batch can be copied in, and another out, while a third computes.
const STREAMS_A_GPU: usize = 3;

/// Longer than most runs, since a run that wants a GPU to itself holds new ones off only while it tries.
const PATIENCE: Duration = Duration::from_millis(250);

type Answer<'a> = dyn FnMut(usize, Result<Vec<Tensor>>) + 'a;

pub struct Pool {
    gpus: Vec<Gpu>,
    nvrtc: Nvrtc,
    /// cuDNN's version, or why it is not used.
    dnn: Result<usize, String>,
    /// The GPU that wins a tie.
    next: Mutex<usize>,
}

/// A model as the pool runs it.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub model: &'a Model,
    /// Installed in this pool, from the same [`Prepared`] as the model.
    pub program: &'a Program,
    pub precision: Precision,
    /// For one of several ranks, its GPU.
    pub gpu: Option<usize>,
}

impl Pool {
    /// Takes every GPU that works, or says why none does. The limit is for each, and defaults to 90% of its memory.
    pub fn open(memory_limit: Option<usize>) -> Result<Self, String> {
        // The driver comes first: where it is absent, the far larger libraries are never loaded.
        let (driver, count) = start_driver()?;
        let nvrtc = Nvrtc::open(driver)?;
        BLAS.open(driver)?;
        let dnn = dnn::open(driver);
        let open = |ordinal| {
            let gpu = Gpu::new(Context::open(ordinal, memory_limit)?, dnn.is_ok());
            let compiled = nvrtc.compile(&crate::program([]), gpu.context.architecture);
            compiled.map_err(|error| format!("NVRTC cannot compile for {}: {error}", gpu.name()))?;
            gpu.return_lane(gpu.take_lane().map_err(|error| error.message)?);
            Ok::<_, String>(gpu)
        };
        let (mut gpus, mut reasons) = (Vec::new(), Vec::new());
        for ordinal in 0..count {
            match open(ordinal) {
                Ok(gpu) => gpus.push(gpu),
                Err(reason) => reasons.push(format!("cuda:{ordinal}: {reason}")),
            }
        }
        if gpus.is_empty() {
            return Err(format!("none of the NVIDIA driver's GPUs works; {}", reasons.join("; ")));
        }
        reasons.iter().for_each(|reason| tracing::warn!("leaving out GPU {reason}"));
        Ok(Self { gpus, nvrtc, dnn, next: Mutex::new(0) })
    }

    /// With those that have failed since the pool opened.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// Fails once every GPU has, saying why.
    pub fn check_alive(&self) -> Result<()> {
        let failures = self.gpus.iter().map(|gpu| Some(format!("{}: {}", gpu.label(), gpu.failure()?)));
        match failures.collect::<Option<Vec<_>>>() {
            Some(all) => Err(Error::new(ErrorKind::Unavailable, format!("every GPU has failed; {}", all.join("; ")))),
            None => Ok(()),
        }
    }

    /// How many threads should call [`Self::run`] at once to keep the GPUs busy.
    pub fn streams(&self) -> usize {
        STREAMS_A_GPU * self.gpus.len()
    }

    /// Compiles a plan's kernels as one program, unless the cache has it, and loads that on every GPU.
    pub fn install(&self, kernels: Kernels, prepared: &Prepared, cache: &dyn CubinCache) -> Result<Program> {
        Program::new(kernels, prepared, &self.gpus, &self.nvrtc, cache)
    }

    /// As [`Model::run`], on the least busy GPU.
    pub fn run(&self, task: Task<'_>, workspace: &mut Workspace, requests: &[Request], answer: &mut Answer<'_>) {
        let Some(visit) = self.choose(task) else {
            let too_large = || Error::new(ErrorKind::Unavailable, "no GPU that can hold this model is left");
            return refuse(requests, &self.check_alive().err().unwrap_or_else(too_large), answer);
        };
        let (gpu, mut crowded_out) = (visit.gpu, Vec::new());
        let shared = match wait_for(workspace, requests, || gpu.floor.try_read_for(PATIENCE)) {
            Ok(shared) => shared,
            Err(error) => return refuse(requests, &error, answer),
        };
        let crowdings = gpu.crowdings.load(Relaxed);
        visit.run(workspace, requests, &mut |position, results| match results {
            Err(error) if error.kind == ErrorKind::TooLarge && gpu.crowdings.load(Relaxed) != crowdings => {
                match task.gpu {
                    // One rank cannot run a request again by itself.
                    Some(_) => answer(position, Err(Error::new(ErrorKind::NoRoom, error.message))),
                    None => crowded_out.push(position),
                }
            }
            results => answer(position, results),
        });
        drop(shared);
        // A request that could fit waits for room, holding none meanwhile.
        for position in crowded_out {
            let request = &requests[position..=position];
            match wait_for(workspace, request, || gpu.floor.try_write_for(PATIENCE)) {
                Ok(_alone) => visit.run(workspace, request, &mut |_, results| answer(position, results)),
                Err(error) => answer(position, Err(error)),
            }
        }
    }

    fn choose<'a>(&'a self, task: Task<'a>) -> Option<Visit<'a>> {
        let mut next = self.next.lock();
        let in_turn = (*next..self.gpus.len()).chain(0..*next).filter(|&index| task.gpu.is_none_or(|it| it == index));
        let usable = in_turn.filter_map(|index| Some((index, &self.gpus[index], task.program.copies[index].as_ref()?)));
        let working = usable.filter(|(_, gpu, _)| gpu.failure().is_none());
        let (index, gpu, installed) = working.min_by_key(|(_, gpu, _)| gpu.runs.load(Relaxed))?;
        *next = index + 1;
        gpu.runs.fetch_add(1, Relaxed);
        Some(Visit { gpu, installed, task })
    }
}

/// Whoever has what is wanted may be paused, waiting for this run's leave to compute, so that is offered between tries.
fn wait_for<T>(workspace: &mut Workspace, requests: &[Request], attempt: impl Fn() -> Option<T>) -> Result<T> {
    loop {
        if let Some(got) = attempt() {
            return Ok(got);
        }
        workspace.pause()?;
        requests.iter().map(|request| request.control.check()).reduce(Result::or).transpose()?;
    }
}

fn refuse(requests: &[Request], error: &Error, answer: &mut Answer<'_>) {
    (0..requests.len()).for_each(|position| answer(position, Err(error.clone())));
}

impl Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Context { label, name, architecture, limit, .. } in self.gpus.iter().map(|gpu| &*gpu.context) {
            write!(f, "{label} ({name}, sm_{architecture}, up to {} MiB), ", limit >> 20)?;
        }
        write!(f, "with NVRTC {}.{} and ", self.nvrtc.version.0, self.nvrtc.version.1)?;
        match &self.dnn {
            Ok(version) => write!(f, "cuDNN {}.{}", version / 10000, version / 100 % 100),
            Err(reason) => write!(f, "slower convolutions, without cuDNN: {reason}"),
        }
    }
}

/// A batch's stay on one GPU, which counts it among its runs.
struct Visit<'a> {
    gpu: &'a Gpu,
    installed: &'a Installed,
    task: Task<'a>,
}

impl Visit<'_> {
    fn run(&self, workspace: &mut Workspace, requests: &[Request], answer: &mut Answer<'_>) {
        let (gpu, Task { model, program, precision, .. }) = (self.gpu, self.task);
        let outcome = gpu.take_lane().and_then(|mut lane| {
            let weights = self.installed.weights.hold(|| lane.load(gpu, model.device_weights()));
            let outcome = weights.map(|weights| {
                let code = Code { module: self.installed.module.as_ref(), precision };
                let queue = LaneQueue { gpu, lane: RefCell::new(&mut lane), program, code, weights: &weights };
                model.run_on(Some(&queue), workspace, requests, answer);
            });
            gpu.return_lane(lane);
            outcome
        });
        if let Err(error) = outcome {
            refuse(requests, &error, answer);
        }
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.gpu.runs.fetch_sub(1, Relaxed);
    }
}
