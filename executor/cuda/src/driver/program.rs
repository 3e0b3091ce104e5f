//! A plan's kernels: lowered while the plan is prepared, and then compiled and loaded on each GPU.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use millrace_ir::{Error, ErrorKind, Op, Result, Value};
use millrace_runtime::{DeviceBackend, DeviceKernel, Prepared};

use super::gpu::{Gpu, Weights, next_serial};
use super::module::Module;
use super::nvrtc::{CubinCache, Nvrtc};
use crate::source::BYTES;
use crate::{Lowered, lower, program};

/// Collects a plan's kernels from [`Prepared::with_device`], for [`super::Pool::install`].
#[derive(Default)]
pub struct Kernels(Vec<Lowered>);

impl Kernels {
    /// Whether the whole plan runs on the host.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl DeviceBackend for Kernels {
    fn prepare(&mut self, op: &Op, operands: &[Option<&Value>]) -> Result<DeviceKernel> {
        let lowered =
            lower(op, operands).ok_or_else(|| Error::internal("it is placed on the GPU, but has no kernel"))?;
        let kernel = DeviceKernel { id: self.0.len(), packing: lowered.packing(), pads_rows: lowered.pads_rows };
        self.0.push(lowered);
        Ok(kernel)
    }
}

/// A plan's kernels and weights, across the pool.
pub struct Program {
    /// What its weights take of each GPU.
    pub weights_bytes: usize,
    pub(super) serial: u64,
    pub(super) kernels: Vec<Lowered>,
    /// In the order of the pool's GPUs. `None` for one that had failed, was not asked for, or is too small.
    pub(super) copies: Vec<Option<Installed>>,
}

pub(super) struct Installed {
    pub module: Arc<Module>,
    pub weights: Arc<Weights>,
}

impl Program {
    /// A program for each plan, with all their kernels in one module. It is for every GPU, or `only` one.
    pub(super) fn together(
        plans: Vec<(Kernels, &Prepared)>,
        (gpus, only): (&[Gpu], Option<usize>),
        nvrtc: &Nvrtc,
        cache: &dyn CubinCache,
    ) -> Result<Vec<Self>> {
        let len = plans.iter().map(|(_, prepared)| prepared.device_weights().len()).max().unwrap_or(0);
        if !gpus.iter().any(|gpu| gpu.context.could_hold(len)) {
            let limit = gpus.iter().map(|gpu| gpu.context.limit).max().unwrap_or(0);
            let message = format!("the program's weights take {len} bytes of a GPU, and --gpu-memory-limit is {limit}");
            return Err(Error::too_large(message));
        }
        let sources = || plans.iter().flat_map(|(kernels, _)| &kernels.0).flat_map(Lowered::sources).chain([&*BYTES]);
        let names = Vec::from_iter(sources().map(|source| source.name.clone()).collect::<BTreeSet<_>>());
        let (source, mut cubins) = (program(sources()), HashMap::new());
        let mut load = |gpu: &Gpu| {
            let cubin = match cubins.entry(gpu.context.architecture) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(nvrtc.cubin(&source, gpu.context.architecture, cache)?),
            };
            // SAFETY: NVRTC made it, as its checksum shows if it came from the cache.
            let module = unsafe { Module::load(&gpu.context, cubin, &names) };
            // Kernels are small, so a lack of memory for them says nothing about this program.
            module.map_err(|error| match error.kind {
                ErrorKind::TooLarge => Error::new(ErrorKind::Unavailable, error.message),
                _ => error,
            })
        };
        let mut modules = Vec::new();
        for (index, gpu) in gpus.iter().enumerate() {
            let is_wanted = only.is_none_or(|only| only == index) && gpu.context.could_hold(len);
            let is_usable = || is_wanted && gpu.failure().is_none();
            // Loading may be what shows that a GPU has failed, and then the others still serve.
            modules.push(is_usable().then(|| load(gpu).map(Arc::new)).filter(|_| is_usable()).transpose()?);
        }
        let program = |(Kernels(kernels), prepared): (Kernels, &Prepared)| {
            let copy = |(module, gpu): (&Option<Arc<Module>>, &Gpu)| {
                Some(Installed { module: module.clone()?, weights: gpu.weights(prepared.weights_key()) })
            };
            Self {
                weights_bytes: prepared.device_weights().len(),
                serial: next_serial(),
                kernels,
                copies: modules.iter().zip(gpus).map(copy).collect(),
            }
        };
        Ok(plans.into_iter().map(program).collect())
    }

    /// Keeps the weights that are on a GPU from being evicted, until the result is dropped.
    pub fn hold_weights(&self, gpu: usize) -> Option<Arc<dyn Send + Sync>> {
        Some(self.copies.get(gpu)?.as_ref()?.weights.uploaded()?)
    }

    /// Takes the weights off every GPU, once no run holds them. The next run sends them again.
    pub fn release_weights(&self) {
        self.copies.iter().flatten().for_each(|copy| copy.weights.release());
    }
}
