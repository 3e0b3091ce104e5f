//! Owns generation: for each version, one loop that runs steps for all its sequences, and the streams that it feeds.
//!
//! A step is an ordinary request to the version's step plan, and waits for a lane like any other, so models stay fair.

mod budget;
mod cache;
mod driver;
mod sampling;
mod stream;

use std::sync::Arc;

use millrace_generation::Request;
use millrace_ir::step::PAGE_TOKENS;
use tokio::sync::mpsc;

use self::cache::{Cache, max_pages};
use self::driver::{Driver, Job};
pub use self::stream::{Event, Stream};
use crate::admitted::Admitted;
use crate::error::{Error, Result};
use crate::keys::Caller;
use crate::loading::Loaded;
use crate::memory::Charge;
pub use crate::sharing::PromptShare;

/// Takes jobs to a version's driver, which ends once this is dropped and its jobs are done.
type Intake = mpsc::UnboundedSender<Job>;

impl Admitted {
    fn steps(&self) -> Result<&Arc<Loaded>> {
        self.version.steps().ok_or_else(|| Error::invalid(format!("{} does not generate", self.version)))
    }

    /// The most tokens of a prompt and its reply. An export may have fewer positions than its files say.
    pub fn context_tokens(&self) -> Result<usize> {
        let stated = self.assets.task.as_ref().map_err(Error::clone)?.max_tokens;
        Ok(stated.min(self.steps()?.plan.max_context.unwrap_or(usize::MAX)))
    }

    /// The most tokens that one sequence could have within the memory limit.
    pub fn cache_tokens(&self) -> Result<usize> {
        Ok(max_pages(&self.dispatcher.ledger, self.steps()?, self.assets.size_bytes()) * PAGE_TOKENS)
    }

    /// Waits until the requests that are generating leave room for prompts of about this size.
    pub async fn prompt_share(&self, bytes: usize) -> PromptShare {
        self.dispatcher.generators.share(bytes).await
    }

    /// Starts `choices` sequences for each prompt. They are numbered through, prompt after prompt.
    ///
    /// `memory` is held until the last has ended. Dropping the stream ends them all.
    pub fn generate(
        &self,
        caller: &Caller,
        prompts: Vec<Request>,
        choices: u32,
        memory: (Charge, PromptShare),
    ) -> Result<Stream> {
        let (steps, dispatcher) = (self.steps()?, &self.dispatcher);
        self.assets.charge_growth(&dispatcher.ledger);
        let mut kept = self.version.generator.lock();
        // A driver that has panicked is replaced.
        let running = kept.as_ref().and_then(|kept| kept.downcast_ref::<Intake>()).filter(|it| !it.is_closed());
        let intake = match running {
            Some(intake) => intake.clone(),
            None => {
                let cache = Cache::new(&dispatcher.ledger, steps, self.version.metrics.generation())?;
                let (intake, jobs) = mpsc::unbounded_channel();
                tokio::spawn(Driver::new(dispatcher, cache).run(jobs));
                *kept = Some(Box::new(intake.clone()));
                intake
            }
        };
        let (outlet, stream) = stream::channel(prompts.len() * choices as usize, dispatcher);
        let job = Job {
            version: self.version.clone(),
            steps: steps.clone(),
            owner: caller.id.clone(),
            prompts,
            choices,
            arrived: self.params.arrived,
            slot: self.slot.lock().take(),
            outlet,
            _held: (self.assets.clone(), memory),
        };
        intake.send(job).map_err(|_| Error::panicked("generating"))?;
        Ok(stream)
    }
}
