//! A model together with the devices that run it.

use std::sync::Arc;

use millrace_cuda::driver::{self, Pool, Program, Task};
use millrace_ir::{DType, Plan, Result, Tensor};
use millrace_runtime::{Model, Request, Workspace};
use serde::{Deserialize, Serialize};

use crate::memory::Charge;

/// How a GPU computes an FP32 model. `tf32` rounds the operands of products, and `fp16` and `bf16` turn its weights and
/// activations to 16 bits. The CPU is always exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    Exact,
    Tf32,
    Fp16,
    Bf16,
}

impl Precision {
    /// The type that the compiler gives products.
    pub fn half(self) -> Option<DType> {
        match self {
            Self::Exact | Self::Tf32 => None,
            Self::Fp16 => Some(DType::F16),
            Self::Bf16 => Some(DType::BF16),
        }
    }
}

/// A plan's kernels and weights on the GPUs. It outlasts the model's eviction from the host.
pub struct OnGpus {
    pub pool: Arc<Pool>,
    pub program: Program,
}

pub struct Runnable {
    pub model: Model,
    /// `None` if the whole plan runs on the host.
    pub on_gpus: Option<Arc<OnGpus>>,
    pub(crate) _plan_memory: Option<Charge>,
}

impl Runnable {
    pub fn plan(&self) -> &Arc<Plan> {
        self.model.plan()
    }

    /// Puts the weights on every GPU that can run it, or on `only` one. Where that fails, a run tries again.
    pub fn upload_weights(&self, only: Option<usize>) {
        let Some(OnGpus { pool, program }) = self.on_gpus.as_deref() else { return };
        let is_wanted = |&gpu: &usize| only.is_none_or(|only| only == gpu) && pool.can_run(program, gpu);
        let upload = |gpu: usize| {
            if let Err(error) = pool.upload_weights(&self.model, program, gpu) {
                tracing::info!(gpu = pool.gpus()[gpu].label(), %error, "weights will go to the GPU with a request");
            }
        };
        std::thread::scope(|scope| {
            for gpu in (0..pool.gpus().len()).filter(is_wanted) {
                if std::thread::Builder::new().spawn_scoped(scope, move || upload(gpu)).is_err() {
                    upload(gpu);
                }
            }
        });
    }

    /// As [`Model::run`]. `gpu` matters only if the plan has steps on one.
    pub fn run(
        &self,
        precision: Precision,
        gpu: usize,
        workspace: &mut Workspace,
        requests: &[Request],
        answer: &mut dyn FnMut(usize, Result<Vec<Tensor>>),
    ) {
        let Some(OnGpus { pool, program }) = self.on_gpus.as_deref() else {
            return self.model.run(workspace, requests, answer);
        };
        let precision = match precision {
            Precision::Exact => driver::Precision::Exact,
            Precision::Fp16 | Precision::Bf16 => driver::Precision::Narrowed,
            Precision::Tf32 => driver::Precision::Tf32,
        };
        pool.run(Task { model: &self.model, program, precision, gpu }, workspace, requests, answer);
    }
}
