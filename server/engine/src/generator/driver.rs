//! One version's loop: take in jobs, run a step, sample its rows, and send out what they give.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_generation::{Batcher, Generator, Next, Output, Request, Schedule, SequenceId, Step};
use tokio::sync::{Notify, mpsc};

use super::budget::Budget;
use super::cache::Cache;
use super::sampling::most_rows;
use super::stream::{Event, Outlet};
use crate::catalog::{Assets, Settings, Version};
use crate::devices::Runnable;
use crate::error::{Code, Error, Result};
use crate::inference::Dispatcher;
use crate::loading::Loaded;
use crate::memory::{Charge, Idle};
use crate::runner::{RunParams, Runner};
use crate::scheduler::{Finished, Outcome, QueueSlot};
use crate::sharing::{PromptShare, Sharing, Wait};

/// How long prefixes are kept after the last request.
const IDLE_LIFE: Duration = Duration::from_secs(5 * 60);
/// While all clients are behind, how often it looks whether others want their pages.
const HELD_RECHECK: Duration = Duration::from_millis(100);
/// A step of no more tokens than this is not made smaller while a sequence could give up its pages instead.
const SMALL_STEP_TOKENS: usize = 16;

/// A request's sequences.
pub(super) struct Job {
    pub version: Arc<Version>,
    pub steps: Arc<Loaded>,
    /// Prefixes are shared only among one owner's requests.
    pub owner: Arc<str>,
    pub prompts: Vec<Request>,
    pub choices: u32,
    pub arrived: Instant,
    /// Held until the first token.
    pub slot: Option<QueueSlot>,
    pub outlet: Outlet,
    pub _held: (Arc<Assets>, (Charge, PromptShare)),
}

struct Running {
    job: Job,
    /// Those that have not finished.
    sequences: Vec<SequenceId>,
    is_held: bool,
}

pub(super) struct Sequence {
    job: u64,
    number: usize,
    prompt_tokens: usize,
    /// It is away while it samples.
    pub generator: Option<Generator>,
    last_token: Option<Instant>,
}

pub(super) struct Driver {
    pub runner: Arc<Runner>,
    cache: Arc<Cache>,
    step_timeout: Duration,
    budget: Budget,
    jobs: BTreeMap<u64, Running>,
    pub sequences: HashMap<SequenceId, Sequence>,
    arrivals: u64,
    /// Held while there are jobs, so that they need no store even if their version is deleted.
    model: Option<Arc<Runnable>>,
    generators: Arc<Sharing>,
    clients: Arc<Notify>,
}

impl Driver {
    pub fn new(dispatcher: &Dispatcher, cache: Arc<Cache>) -> Self {
        let (jobs, sequences, arrivals, model, clients) = Default::default();
        let (runner, generators) = (dispatcher.runner.clone(), dispatcher.generators.clone());
        let (step_timeout, budget) = (dispatcher.request_timeout, Budget::new());
        Self { runner, cache, step_timeout, budget, jobs, sequences, arrivals, model, generators, clients }
    }

    pub async fn run(mut self, mut intake: mpsc::UnboundedReceiver<Job>) {
        let mut is_open = true;
        while is_open || !self.jobs.is_empty() {
            while let Ok(job) = intake.try_recv() {
                self.add(job);
            }
            self.follow_clients();
            if self.advance().await {
                continue;
            }
            if self.jobs.is_empty() {
                self.release_model();
            }
            tokio::select! {
                job = intake.recv(), if is_open => match job {
                    Some(job) => self.add(job),
                    None => is_open = false,
                },
                () = self.clients.notified(), if !self.jobs.is_empty() => {}
                () = tokio::time::sleep(HELD_RECHECK), if !self.jobs.is_empty() => {}
                () = tokio::time::sleep(IDLE_LIFE), if is_open => {
                    self.cache.change(|batcher| batcher.evict_idle(usize::MAX));
                }
                else => return,
            }
        }
    }

    fn add(&mut self, mut job: Job) {
        self.arrivals += 1;
        job.outlet.connect(&self.clients);
        let (prompts, mut sequences, mut outcome) = (std::mem::take(&mut job.prompts), Vec::new(), Ok(()));
        for (prompt, choice) in prompts.iter().flat_map(|prompt| (0..job.choices).map(move |choice| (prompt, choice))) {
            let new = prompt.sequence(job.owner.as_bytes(), 0);
            match self.cache.change(|batcher| batcher.add(new)) {
                Ok(id) => {
                    let (number, generator) = (sequences.len(), Some(prompt.choice(choice)));
                    self.sequences.insert(
                        id,
                        Sequence {
                            job: self.arrivals,
                            number,
                            prompt_tokens: new.prompt.len(),
                            generator,
                            last_token: None,
                        },
                    );
                    sequences.push(id);
                }
                Err(error) => outcome = Err(error),
            }
        }
        self.jobs.insert(self.arrivals, Running { job, sequences, is_held: false });
        outcome.unwrap_or_else(|error| self.end(self.arrivals, Some(error.into())));
    }

    /// Ends the jobs whose clients have left, and holds those whose clients are behind.
    fn follow_clients(&mut self) {
        let left =
            Vec::from_iter(self.jobs.iter().filter(|(_, it)| it.job.outlet.is_closed()).map(|(&number, _)| number));
        left.into_iter().for_each(|number| self.end(number, None));
        for Running { job, sequences, is_held } in self.jobs.values_mut() {
            if std::mem::replace(is_held, job.outlet.is_full()) != *is_held {
                self.cache.change(|batcher| sequences.iter().for_each(|&id| batcher.set_held(id, *is_held)));
            }
        }
    }

    fn end(&mut self, job: u64, error: Option<Error>) {
        let Some(Running { job, sequences, .. }) = self.jobs.remove(&job) else { return };
        self.cache.change(|batcher| sequences.iter().for_each(|&id| batcher.remove(id)));
        sequences.iter().for_each(|id| _ = self.sequences.remove(id));
        error.into_iter().for_each(|error| job.outlet.send(Err(error)));
        self.generators.note_end();
    }

    /// Lets the weights be evicted, unless there are jobs that could not load them again.
    fn release_model(&mut self) {
        if !self.jobs.values().any(|it| it.job.version.is_deleted()) && self.model.take().is_some() {
            self.cache.ledger.wake();
        }
    }

    /// After a refusal for want of room that another generator holds, gives up all that this one does, and waits.
    /// Any other error is given back.
    async fn yield_to_others(&mut self, wait: Wait, error: Error) -> Result<()> {
        if !wait.was_contested(self.cache.ledger.patience()) || error.code != Code::Overloaded {
            return Err(error);
        }
        self.cache.change(|batcher| {
            batcher.preempt_all();
            batcher.memory().granted.shrink_to(0);
        });
        self.release_model();
        self.cache.ledger.wake();
        tokio::select! {
            () = self.generators.await_end() => {}
            () = self.clients.notified() => {}
        }
        Ok(())
    }

    pub(super) fn fail(&mut self, sequence: SequenceId, error: Error) {
        if let Some(job) = self.sequences.get(&sequence).map(|sequence| sequence.job) {
            self.end(job, Some(error));
        }
    }

    async fn load_model(&mut self, steps: &Arc<Loaded>) {
        let wait = self.generators.wait();
        let outcome = match self.runner.loader.reload(steps).await {
            Ok(model) => return self.model = Some(model),
            Err(error) => self.yield_to_others(wait, error).await,
        };
        if let Err(error) = outcome {
            Vec::from_iter(self.jobs.keys().copied()).into_iter().for_each(|job| self.end(job, Some(error.clone())));
        }
    }

    /// Says whether there was anything to do.
    async fn advance(&mut self) -> bool {
        let Some(Running { job, .. }) = self.jobs.values().next() else { return false };
        let (version, steps) = (job.version.clone(), job.steps.clone());
        if self.jobs.values().all(|it| it.is_held) {
            if self.cache.ledger.lacking() > 0 {
                self.release_model();
            }
            return self.cache.make_way();
        }
        let Some(model) = self.model.clone() else {
            self.load_model(&steps).await;
            return true;
        };
        match self.schedule(&version.settings, &steps) {
            Schedule::Idle => self.cache.make_way(),
            Schedule::Starved { sequence, pages } => {
                drop(model);
                match self
                    .await_room(&steps, pages.max(1) * self.cache.page_bytes, "the cache of keys and values")
                    .await
                {
                    Ok(Some(room)) => self.cache.change(|batcher| batcher.memory().granted.absorb(room)),
                    Ok(None) => {}
                    Err(error) => self.fail(sequence, error),
                }
                true
            }
            Schedule::Step(step) => {
                match self.run_step(&version, &steps, model, &step).await {
                    Ok(Some(finished)) => {
                        self.cache.change(|batcher| batcher.complete(&step));
                        self.generators.count_step();
                        self.budget.ran(step.tokens.len(), finished.ran);
                        self.sample(&version, &step, finished).await;
                    }
                    Ok(None) => {}
                    Err(error) => {
                        self.cache.change(Batcher::abandon);
                        step.members.iter().for_each(|&id| self.fail(id, error.clone()));
                    }
                }
                self.cache.make_way();
                true
            }
        }
    }

    /// Idle models are evicted before any sequence waits or is computed again.
    fn schedule(&mut self, settings: &Settings, steps: &Loaded) -> Schedule {
        let streams =
            self.sequences.values().filter(|it| it.last_token.is_some() && !self.jobs[&it.job].is_held).count();
        // The default is for whole requests, and would keep streams from starting for as long as others last.
        let is_limited = settings.max_batch_requests != Settings::default().max_batch_requests;
        let budget = self.budget.next(
            streams,
            most_rows(&steps.plan),
            if is_limited { settings.max_batch_requests as usize } else { usize::MAX },
        );
        loop {
            let (schedule, is_short) = self.cache.change(|batcher| {
                let schedule = batcher.schedule(budget);
                if !matches!(schedule, Schedule::Starved { .. }) {
                    batcher.memory().granted.shrink_to(0);
                }
                (schedule, std::mem::take(&mut batcher.memory().has_refused) && batcher.idle_pages() == 0)
            });
            // The arenas are this version's own, as likely as not.
            if !is_short || !self.cache.ledger.evict_one_of(|idle| matches!(idle, Idle::Pages | Idle::Model { .. })) {
                return schedule;
            }
        }
    }

    /// `None` if it is time to look at the jobs again. Meanwhile nobody waits for what this version holds.
    async fn await_room(&mut self, steps: &Loaded, bytes: usize, what: &str) -> Result<Option<Charge>> {
        let ledger = &self.cache.ledger;
        let pages = self.cache.change(|batcher| batcher.used_pages()) * self.cache.page_bytes;
        let (wait, stalled) = (self.generators.wait(), ledger.stall(steps.model_bytes() + pages));
        let taken = tokio::select! {
            biased;
            taken = ledger.take(bytes, what) => taken,
            () = self.clients.notified() => return Ok(None),
        };
        drop(stalled);
        match taken {
            Ok(room) => Ok(Some(room)),
            Err(error) => self.yield_to_others(wait, error).await.map(|()| None),
        }
    }

    /// `None` if there was no room for the step, and the next will need less.
    async fn run_step(
        &mut self,
        version: &Version,
        steps: &Arc<Loaded>,
        model: Arc<Runnable>,
        step: &Step,
    ) -> Result<Option<Finished>> {
        let inputs = self.step_inputs(version, &steps.plan, step).await;
        let request =
            millrace_runtime::Request::new(&steps.plan, inputs, &[])?.with_resident(self.cache.resident.clone())?;
        let (params, tokens) = (RunParams::new(0, self.step_timeout), step.tokens.len());
        let lacked = match self.runner.run_once(version, steps, model, request, params).await {
            Ok(Outcome::Finished(finished)) => return Ok(Some(finished)),
            Ok(Outcome::HandedBack { need, .. }) => need.host,
            Err(error) if error.code == Code::TooLarge && tokens > 1 => 0,
            Err(error) => return Err(error),
        };
        self.cache.change(Batcher::abandon);
        if lacked > 0 && tokens <= SMALL_STEP_TOKENS && self.cache.change(Batcher::preempt_newest) {
            return Ok(None);
        }
        if tokens == 1 {
            // Only others can make room now, on the host or on a GPU.
            match lacked {
                0 => tokio::time::sleep(HELD_RECHECK).await,
                _ => drop(self.await_room(steps, lacked, "a step's working memory").await?),
            }
        }
        self.budget.halve(tokens);
        Ok(None)
    }

    pub(super) fn send(&mut self, id: SequenceId, generator: Generator, outputs: millrace_ir::Result<Vec<Output>>) {
        let outputs = match outputs {
            Ok(outputs) => outputs,
            Err(error) => return self.fail(id, error.into()),
        };
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        let (number, generated, now) = (sequence.job, generator.completion_tokens(), Instant::now());
        let Running { job, sequences, .. } = self.jobs.get_mut(&number).expect("a sequence ends with its job");
        let (metrics, next) = (&self.cache.metrics, outputs.last().map_or(Next::Prompt, |output| output.next));
        let cached = self.cache.change(|batcher| batcher.cached_tokens(id));
        if next != Next::Prompt {
            metrics.generated_tokens.inc_by(u64::from(generated > 0));
            match sequence.last_token.replace(now) {
                Some(last) => metrics.between_tokens.observe((now - last).as_secs_f64()),
                // A prompt's other choices reuse the work of its first.
                None if sequence.number.is_multiple_of(job.choices as usize) => {
                    metrics.first_token.observe((now - job.arrived).as_secs_f64());
                    metrics.prompt_tokens.inc_by(sequence.prompt_tokens as u64);
                    metrics.cached_tokens.inc_by(cached as u64);
                }
                None => {}
            }
        }
        job.slot = None;
        for output in outputs {
            job.outlet.send(Ok(Event { sequence: sequence.number, output, generated, cached }));
        }
        sequence.generator = Some(generator);
        match next {
            Next::Prompt => {}
            Next::Token(token) => {
                self.cache
                    .change(|batcher| batcher.push(id, token))
                    .unwrap_or_else(|error| self.fail(id, error.into()));
            }
            Next::Finished(_) => {
                sequences.retain(|&other| other != id);
                let is_last = sequences.is_empty();
                self.sequences.remove(&id);
                self.cache.change(|batcher| batcher.remove(id));
                if is_last {
                    self.end(number, None);
                }
            }
        }
    }
}
