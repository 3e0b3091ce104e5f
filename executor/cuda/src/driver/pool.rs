//! Every visible GPU, and the running of a batch on one of them.

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::sync::atomic::Ordering::Relaxed;

use millrace_ir::{Error, ErrorKind, Result, Tensor};
use millrace_runtime::{Model, Prepared, Request, Workspace};

use super::context::{Context, start_driver};
use super::gpu::Gpu;
use super::issuer::Code;
use super::libraries::BLAS;
use super::nvrtc::{CubinCache, Nvrtc};
use super::program::{Kernels, Program};
use super::queue::LaneQueue;
use super::{Precision, dnn};

pub(super) type Answer<'a> = dyn FnMut(usize, Result<Vec<Tensor>>) + 'a;

pub struct Pool {
    gpus: Vec<Gpu>,
    nvrtc: Nvrtc,
    /// cuDNN's version, or why it is not used.
    dnn: Result<usize, String>,
}

/// A model as the pool runs it.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub model: &'a Model,
    /// Installed in this pool, from the same [`Prepared`] as the model.
    pub program: &'a Program,
    pub precision: Precision,
    /// Among [`Pool::gpus`].
    pub gpu: usize,
}

impl Pool {
    /// So many runs at once keep a GPU busy: one is copied in, and another out, while a third computes.
    pub const STREAMS_A_GPU: usize = 3;

    /// Takes every GPU that opens, or says why none does. The limit is for each, and defaults to 90% of its memory.
    pub fn open(memory_limit: Option<usize>) -> Result<Self, String> {
        // The driver comes first: where it is absent, the far larger libraries are never loaded.
        let (driver, count) = start_driver()?;
        let nvrtc = Nvrtc::open(driver)?;
        BLAS.open(driver)?;
        let dnn = dnn::open(driver);
        let open = |ordinal| {
            let gpu = Gpu::new(Context::open(ordinal, memory_limit)?, dnn.is_ok());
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
        Ok(Self { gpus, nvrtc, dnn })
    }

    /// Has `trial` run programs, whatever the memory limit, and then frees what they have left. It must drop them.
    pub fn try_out<T>(&self, trial: impl FnOnce() -> T) -> T {
        self.gpus.iter().for_each(|gpu| gpu.context.is_limit_waived.store(true, Relaxed));
        let outcome = trial();
        for gpu in &self.gpus {
            gpu.free_lanes();
            gpu.context.is_limit_waived.store(false, Relaxed);
        }
        outcome
    }

    /// Closes the other GPUs. No program may be installed yet. `None` if no GPU is left.
    pub fn keeping(mut self, is_kept: impl FnMut(&Gpu) -> bool) -> Option<Self> {
        self.gpus.retain(is_kept);
        (!self.gpus.is_empty()).then_some(self)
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

    /// Compiles a plan's kernels as one program, unless the cache has it, and loads that on every GPU.
    pub fn install(&self, kernels: Kernels, prepared: &Prepared, cache: &dyn CubinCache) -> Result<Program> {
        Ok(Program::together(vec![(kernels, prepared)], (&self.gpus, None), &self.nvrtc, cache)?.remove(0))
    }

    /// As [`Self::install`] for one GPU, and for several plans with one compilation.
    pub fn install_on(
        &self,
        gpu: usize,
        plans: Vec<(Kernels, &Prepared)>,
        cache: &dyn CubinCache,
    ) -> Result<Vec<Program>> {
        Program::together(plans, (&self.gpus, Some(gpu)), &self.nvrtc, cache)
    }

    /// Puts a model's weights on a GPU, unless they are there, so that no run has to. It never waits for memory.
    pub fn upload_weights(&self, model: &Model, program: &Program, gpu: usize) -> Result<()> {
        let (installed, gpu) = (program.copies[gpu].as_ref().ok_or_else(|| self.none_left())?, &self.gpus[gpu]);
        let _work = gpu.begin_work();
        let mut lane = gpu.take_lane()?;
        let held = installed.weights.hold(|| lane.load(gpu, model));
        gpu.return_lane(lane);
        held.map(drop)
    }

    /// Whether a GPU works, and can hold the program's weights.
    pub fn can_run(&self, program: &Program, gpu: usize) -> bool {
        program.copies.get(gpu).is_some_and(Option::is_some) && self.gpus[gpu].failure().is_none()
    }

    /// The error for a program that no GPU [can run](Self::can_run).
    pub fn none_left(&self) -> Error {
        let too_large = || Error::new(ErrorKind::Unavailable, "no GPU that can hold this model is left");
        self.check_alive().err().unwrap_or_else(too_large)
    }

    /// As [`Model::run`]. It never waits for memory, and never tries a request again.
    pub fn run(&self, task: Task<'_>, workspace: &mut Workspace, requests: &[Request], answer: &mut Answer<'_>) {
        let (gpu, Task { model, program, precision, .. }) = (&self.gpus[task.gpu], task);
        let installed = program.copies[task.gpu].as_ref().ok_or_else(|| self.none_left());
        let (mut unanswered, mut last) = (requests.len(), None);
        let outcome = installed.and_then(|installed| {
            let mut lane = gpu.take_lane()?;
            let weights = installed.weights.hold(|| lane.load(gpu, model));
            let outcome = weights.map(|weights| {
                let code = Code { module: &installed.module, precision, serials: [program.serial, weights.serial] };
                let (lane, plan, caches) = (RefCell::new(&mut lane), model.plan(), RefCell::default());
                let queue = LaneQueue { gpu, lane, program, code, weights: &weights, plan, caches };
                queue.run(model, workspace, requests, &mut |position, outcome| {
                    unanswered -= 1;
                    match outcome {
                        Ok(outputs) if unanswered == 0 => last = Some((position, outputs)),
                        outcome => answer(position, outcome),
                    }
                });
            });
            gpu.return_lane(lane);
            outcome
        });
        // It waits for the lane's return, so that its client's next request finds that lane, with its graphs.
        if let Some((position, outputs)) = last {
            answer(position, Ok(outputs));
        }
        if let Err(error) = outcome {
            (0..requests.len()).for_each(|position| answer(position, Err(error.clone())));
        }
    }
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
