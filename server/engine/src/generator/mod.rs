//! Owns generation: for each place where a version has a cache, one loop that runs steps for all the sequences there,
//! and the streams that it feeds.
//!
//! A step is an ordinary request to the version's step plan, and waits for a lane like any other, so models stay fair.

mod budget;
mod cache;
mod drafting;
mod driver;
mod pages;
mod places;
mod prompt;
mod room;
mod sampling;
mod speech;
mod stepping;
mod stream;

use std::sync::Arc;
use std::time::Instant;

use millrace_generation::Request;
use millrace_ir::step::PAGE_TOKENS;

use self::driver::Job;
use self::prompt::Prompt;
pub use self::speech::{Decoded, Decoding, Window};
pub use self::stream::{Event, Stream};
use crate::admitted::Admitted;
use crate::error::{Error, Result};
use crate::keys::Caller;
use crate::loading::Loaded;
use crate::memory::Charge;
use crate::scheduler::QueueSlot;
pub use crate::sharing::PromptShare;
use crate::trace::Span;

impl Admitted {
    fn steps(&self) -> Result<&Arc<Loaded>> {
        self.version.steps().ok_or_else(|| Error::invalid(format!("{} does not generate", self.version)))
    }

    /// The most tokens of a prompt and its reply. An export may have fewer positions than its files say.
    pub fn context_tokens(&self) -> Result<usize> {
        let stated = self.assets.task.as_ref().map_err(Error::clone)?.max_tokens;
        Ok(stated.min(self.steps()?.plan.max_context.unwrap_or(usize::MAX)))
    }

    /// The most tokens that one sequence could have within a memory limit, and the flag that sets that.
    pub fn cache_tokens(&self) -> Result<(usize, &'static str)> {
        self.max_pages(self.steps()?).map(|(pages, flag)| (pages * PAGE_TOKENS, flag))
    }

    /// Waits until the requests that are generating leave room for prompts of about this size.
    pub async fn prompt_share(&self, bytes: usize) -> PromptShare {
        self.dispatcher.generators.share(bytes).await
    }

    /// Starts `choices` sequences for each prompt. They are numbered through, prompt after prompt.
    ///
    /// `memory` is held until the last has ended. Dropping the stream ends them all.
    pub async fn generate(
        &self,
        caller: &Caller,
        prompts: Vec<Request>,
        choices: u32,
        memory: (Charge, PromptShare),
    ) -> Result<Stream> {
        let (prompts, slot) = (prompts.into_iter().map(Prompt::Text).collect(), self.slot.lock().take());
        self.start(caller, prompts, choices, memory, (self.params.arrived, slot)).await
    }

    async fn start(
        &self,
        caller: &Caller,
        prompts: Vec<Prompt>,
        choices: u32,
        memory: (Charge, PromptShare),
        (arrived, slot): (Instant, Option<QueueSlot>),
    ) -> Result<Stream> {
        let (steps, dispatcher) = (self.steps()?, &self.dispatcher);
        self.assets.charge_growth(&dispatcher.ledger);
        let places = self.places(steps).await?;
        let (outlet, stream) = stream::channel(prompts.len() * choices as usize, dispatcher);
        let job = Job {
            version: self.version.clone(),
            steps: steps.clone(),
            owner: caller.id.clone(),
            prompts,
            choices,
            arrived,
            slot,
            outlet,
            span: Span::current(),
            load: Arc::default(),
            _held: (self.assets.clone(), memory),
        };
        self.hand_over(job, places).map(|()| stream)
    }
}
