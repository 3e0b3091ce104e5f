//! Runs a driver's step where its cache is.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use millrace_collectives::member::Work;
use millrace_generation::Step;
use millrace_ir::step::ENCODED;
use millrace_runtime::Request;

use super::budget::Budget;
use super::driver::Driver;
use crate::catalog::Version;
use crate::cluster::SharedCache;
use crate::devices::Runnable;
use crate::error::{Code, Error};
use crate::loading::Loaded;
use crate::runner::RunParams;
use crate::scheduler::{Device, Finished, Outcome, Tenancy};

pub(super) enum Stepper {
    Local {
        /// Whose memory has the cache.
        device: Arc<Device>,
        /// Held while there are jobs, so that they need no store even if their version is deleted.
        model: Option<Arc<Runnable>>,
        tenancy: Option<Tenancy>,
    },
    Ranks(SharedCache),
}

/// Why a step gave nothing.
pub(super) enum Setback {
    /// Others hold the memory. It lacked so many bytes of the host's, if it was those that it lacked.
    NoRoom(usize),
    /// It would not fit even if they did not.
    TooLarge(Error),
    Failed(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        if error.code == Code::TooLarge { Self::TooLarge(error) } else { Self::Failed(error) }
    }
}

impl Stepper {
    pub fn local(device: Arc<Device>) -> Self {
        Self::Local { device, model: None, tenancy: None }
    }

    /// One that has measured nothing yet.
    pub fn budget(&self) -> Budget {
        Budget::new(matches!(self, Self::Local { device, .. } if device.gpu().is_none()))
    }

    /// Why no more steps can run.
    pub fn failure(&self) -> Option<Error> {
        match self {
            Self::Local { device, .. } => device.failure(),
            Self::Ranks(shared) => shared.failure(),
        }
    }

    /// Whether later requests could come to it.
    pub fn has_future(&self) -> bool {
        match self {
            Self::Local { device, .. } => device.failure().is_none(),
            Self::Ranks(shared) => shared.has_future(),
        }
    }
}

impl Driver {
    /// Runs a step once.
    pub(super) async fn run_step(
        &mut self,
        version: &Version,
        steps: &Loaded,
        step: &Step,
    ) -> Result<Finished, Setback> {
        let inputs = self.step_inputs(version, &steps.plan, step).await;
        let output = if step.encodes() { ENCODED } else { &steps.plan.outputs[0].name };
        let (params, outputs) = (RunParams::new(0, self.step_timeout), vec![output.to_owned()]);
        let traceparents = if matches!(self.stepper, Stepper::Ranks(_)) { self.traceparents(step) } else { Vec::new() };
        self.pass_on_released();
        match &mut self.stepper {
            Stepper::Local { device, model, tenancy } => {
                let (model, resident) = model.clone().zip(self.cache.resident.clone()).expect("it has been loaded");
                let request = Request::new(&steps.plan, inputs, &outputs).and_then(|it| it.with_resident(resident));
                let task = params.task(version.queue.uncounted(), steps, model, request.map_err(Error::from)?);
                *tenancy = tenancy.take().or_else(|| device.tenancy());
                self.cache.is_open.store(device.gpu().is_some(), SeqCst);
                let outcome = self.runner.run_once(steps, device.gpu(), task).await;
                self.cache.is_open.store(false, SeqCst);
                tenancy.iter_mut().for_each(|tenancy| tenancy.hold_weights(steps.on_gpus.as_deref()));
                match outcome? {
                    Outcome::Finished(finished) => Ok(finished),
                    Outcome::HandedBack { need, .. } => Err(Setback::NoRoom(need.host)),
                }
            }
            Stepper::Ranks(shared) => {
                let timeout = params.deadline - params.arrived;
                let work = Work { inputs, outputs, timeout, priority: params.priority, cache: None, traceparents };
                let refusal =
                    |error: Error| if error.code == Code::Overloaded { Setback::NoRoom(0) } else { error.into() };
                shared.run(step, work).await.map_err(refusal)
            }
        }
    }

    /// Tells the ranks that no step is coming for now.
    pub(super) async fn pause(&mut self) {
        self.pass_on_released();
        if let Stepper::Ranks(shared) = &mut self.stepper {
            shared.pause().await;
        }
    }

    /// Frees every page. The sequences will be computed again.
    pub(super) async fn forget_pages(&mut self) {
        self.cache.change(|batcher| batcher.forget_pages());
        self.cache.with_remote(|pages| {
            pages.released.clear();
            pages.raise_ceiling(usize::MAX);
        });
        match &mut self.stepper {
            Stepper::Local { .. } => self.cache.resident.iter().for_each(|resident| resident.trim()),
            Stepper::Ranks(shared) => shared.close().await,
        }
    }

    /// Takes the sequences to another group, if a node is leaving this one.
    pub(super) async fn follow_group(&mut self) {
        if let Stepper::Ranks(shared) = &mut self.stepper
            && shared.move_on().await
        {
            self.forget_pages().await;
        }
    }

    fn pass_on_released(&mut self) {
        if let Stepper::Ranks(shared) = &mut self.stepper {
            self.cache.with_remote(|pages| shared.release(pages.released.drain(..)));
        }
    }
}
