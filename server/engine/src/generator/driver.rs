//! A version's loop for one place: take in jobs, run a step, sample its rows, and send out what they give.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_generation::{Next, Schedule, SequenceId, Step};
use tokio::sync::{Notify, mpsc};

use super::budget::Budget;
use super::cache::Cache;
use super::drafting::Drafting;
use super::pages::RemotePages;
use super::prompt::{Decoder, Prompt};
use super::room::Trouble;
use super::sampling::{Read, most_rows};
use super::speech::Encoded;
use super::stepping::Stepper;
use super::stream::{Event, Outlet};
use crate::catalog::{Assets, Settings, Version};
use crate::error::Error;
use crate::inference::Dispatcher;
use crate::loading::Loaded;
use crate::memory::{Charge, Idle, Ledger};
use crate::runner::Runner;
use crate::scheduler::QueueSlot;
use crate::sharing::{PromptShare, Sharing};
use crate::trace::Span;

/// How long prefixes are kept after the last request.
const IDLE_LIFE: Duration = Duration::from_secs(5 * 60);
/// While all clients are behind, how often it looks whether others want their pages.
pub(super) const HELD_RECHECK: Duration = Duration::from_millis(100);
/// How often an idle one looks whether its group and its version are still there.
const IDLE_RECHECK: Duration = Duration::from_secs(1);

/// A request's sequences.
pub(super) struct Job {
    pub version: Arc<Version>,
    pub steps: Arc<Loaded>,
    /// Prefixes are shared only among one owner's requests.
    pub owner: Arc<str>,
    pub prompts: Vec<Prompt>,
    pub choices: u32,
    pub arrived: Instant,
    /// Held until the first token.
    pub slot: Option<QueueSlot>,
    pub outlet: Outlet,
    pub span: Span,
    /// Counts it among its driver's jobs.
    pub load: Arc<()>,
    pub _held: (Arc<Assets>, (Charge, PromptShare)),
}

pub(super) struct Running {
    pub job: Job,
    /// Those that have not finished.
    sequences: Vec<SequenceId>,
    is_held: bool,
    began: Option<Instant>,
}

pub(super) struct Sequence {
    job: u64,
    number: usize,
    prompt_tokens: usize,
    /// It is away while it samples.
    pub generator: Option<Decoder>,
    pub encoded: Option<Arc<Encoded>>,
    last_token: Option<Instant>,
    /// Whether a GPU or a rank has refused it even alone.
    pub was_too_large: bool,
}

pub(super) struct Driver {
    pub runner: Arc<Runner>,
    /// The host's.
    pub ledger: Arc<Ledger>,
    pub cache: Arc<Cache>,
    pub stepper: Stepper,
    pub step_timeout: Duration,
    pub budget: Budget,
    pub drafting: Drafting,
    pub trouble: Trouble,
    /// Whether the last refusal by a GPU or a rank was met with a smaller step.
    pub was_halved: bool,
    pub jobs: BTreeMap<u64, Running>,
    pub sequences: HashMap<SequenceId, Sequence>,
    arrivals: u64,
    pub generators: Arc<Sharing>,
    pub clients: Arc<Notify>,
}

impl Driver {
    pub fn new(dispatcher: &Dispatcher, cache: Arc<Cache>, stepper: Stepper) -> Self {
        Self {
            runner: dispatcher.runner.clone(),
            ledger: dispatcher.ledger.clone(),
            cache,
            step_timeout: dispatcher.request_timeout,
            budget: stepper.budget(),
            stepper,
            drafting: Drafting::new(),
            trouble: Trouble::default(),
            was_halved: false,
            jobs: BTreeMap::new(),
            sequences: HashMap::new(),
            arrivals: 0,
            generators: dispatcher.generators.clone(),
            clients: Arc::default(),
        }
    }

    pub async fn run(mut self, mut intake: mpsc::UnboundedReceiver<Job>) {
        let (mut is_open, mut last_busy) = (true, Instant::now());
        while is_open || !self.jobs.is_empty() {
            while let Ok(job) = intake.try_recv() {
                self.add(job);
            }
            self.follow_clients();
            if self.advance().await {
                last_busy = Instant::now();
                continue;
            }
            let is_idle = self.jobs.is_empty();
            if is_idle {
                self.release_model();
                self.trouble = Trouble::default();
                self.cache.with_remote(|pages| pages.raise_ceiling(usize::MAX));
                if last_busy.elapsed() >= IDLE_LIFE || !self.stepper.has_future() {
                    // The jobs that are on their way are still taken.
                    intake.close();
                }
            }
            let recheck = match self.stepper {
                Stepper::Local { .. } if is_idle => IDLE_LIFE,
                Stepper::Ranks(_) if is_idle && last_busy.elapsed() >= HELD_RECHECK => IDLE_RECHECK,
                _ => HELD_RECHECK,
            };
            tokio::select! {
                job = intake.recv(), if is_open => match job {
                    Some(job) => self.add(job),
                    None => is_open = false,
                },
                () = self.clients.notified(), if !is_idle => {}
                () = tokio::time::sleep(recheck), if is_open || !is_idle => self.pause().await,
                else => break,
            }
        }
        self.forget_pages().await;
    }

    fn add(&mut self, mut job: Job) {
        self.arrivals += 1;
        job.outlet.connect(&self.clients);
        let has_drafts = self.may_draft(&job.version.settings, &job.steps);
        let (prompts, mut sequences, mut outcome) = (std::mem::take(&mut job.prompts), Vec::new(), Ok(()));
        for (prompt, choice) in prompts.iter().flat_map(|prompt| (0..job.choices).map(move |choice| (prompt, choice))) {
            let new = prompt.sequence(&job.owner);
            let encoded = prompt.encoded().inspect(|encoded| encoded.note_cache(&self.cache)).cloned();
            match self.cache.change(|batcher| batcher.add(new)) {
                Ok(id) => {
                    let (number, generator) = (sequences.len(), Some(prompt.choice(choice, has_drafts)));
                    self.sequences.insert(
                        id,
                        Sequence {
                            job: self.arrivals,
                            number,
                            prompt_tokens: new.prompt.len(),
                            generator,
                            encoded,
                            last_token: None,
                            was_too_large: false,
                        },
                    );
                    sequences.push(id);
                }
                Err(error) => outcome = Err(error),
            }
        }
        self.jobs.insert(self.arrivals, Running { job, sequences, is_held: false, began: None });
        outcome.unwrap_or_else(|error| self.end(self.arrivals, Some(error.into())));
    }

    /// Ends the jobs whose clients have left, and holds those whose clients are behind.
    fn follow_clients(&mut self) {
        let left =
            Vec::from_iter(self.jobs.iter().filter(|(_, it)| it.job.outlet.is_closed()).map(|(&number, _)| number));
        left.into_iter().for_each(|number| self.end(number, None));
        for Running { job, sequences, is_held, .. } in self.jobs.values_mut() {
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

    pub(super) fn end_all(&mut self, error: &Error) {
        Vec::from_iter(self.jobs.keys().copied()).into_iter().for_each(|job| self.end(job, Some(error.clone())));
    }

    pub(super) fn fail(&mut self, sequence: SequenceId, error: Error) {
        if let Some(job) = self.sequences.get(&sequence).map(|sequence| sequence.job) {
            self.end(job, Some(error));
        }
    }

    /// Of the requests whose prompts a step reads. Spans for each later token would swamp a trace.
    pub(super) fn traceparents(&self, step: &Step) -> Vec<String> {
        let starting = step.members.iter().filter_map(|id| self.sequences.get(id)).filter(|it| it.last_token.is_none());
        let parents = starting.filter_map(|sequence| self.jobs[&sequence.job].job.span.traceparent());
        BTreeSet::from_iter(parents).into_iter().collect()
    }

    /// Says whether there was anything to do.
    async fn advance(&mut self) -> bool {
        let Some(Running { job, .. }) = self.jobs.values().next() else { return false };
        let (version, steps) = (job.version.clone(), job.steps.clone());
        if let Some(error) = self.stepper.failure() {
            self.end_all(&error);
            return false;
        }
        self.follow_group().await;
        if self.jobs.values().all(|it| it.is_held) {
            if self.ledger.lacking() + self.cache.ledger.lacking() > 0 {
                self.release_model();
            }
            return self.cache.make_way();
        }
        if !self.has_model(&steps).await {
            return true;
        }
        match self.schedule(&version.settings, &steps) {
            Schedule::Idle => return self.cache.make_way(),
            Schedule::Starved { sequence, pages } => self.find_pages(&steps, sequence, pages).await,
            Schedule::Step(step) => {
                self.take_step(&version, &steps, &step).await;
                self.cache.make_way();
            }
        }
        true
    }

    async fn take_step(&mut self, version: &Version, steps: &Loaded, step: &Step) {
        for sequence in step.members.iter().filter_map(|id| self.sequences.get(id)) {
            if let Some(Running { job, began: began @ None, .. }) = self.jobs.get_mut(&sequence.job) {
                *began = Some(Instant::now());
                job.span.note_run_began();
            }
        }
        let new_pages = self.cache.with_remote(|pages| pages.write(step)).unwrap_or_default();
        match self.run_step(version, steps, step).await {
            Ok(finished) => {
                self.cache.change(|batcher| batcher.complete(step));
                self.cache.with_remote(RemotePages::found_room);
                self.generators.count_step();
                self.cache.metrics.drafted_tokens.inc_by(step.drafted as u64);
                self.drafting.ran(step, finished.ran);
                if step.encodes() {
                    return self.budget.encoded(finished.ran);
                }
                self.budget.ran(step.tokens.len(), finished.ran);
                if !step.row_sequences.is_empty() {
                    self.trouble = Trouble::default();
                }
                self.sample(version, step, finished).await;
            }
            Err(setback) => {
                if let Err(error) = self.recover(steps, step, &new_pages, setback).await {
                    step.members.iter().for_each(|&id| self.fail(id, error.clone()));
                }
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
                let Some(pages) = batcher.memory().host() else { return (schedule, false) };
                if !matches!(schedule, Schedule::Starved { .. }) {
                    pages.granted.shrink_to(0);
                }
                (schedule, std::mem::take(&mut pages.has_refused) && batcher.idle_pages() == 0)
            });
            if is_short {
                self.drafting.pause();
            }
            // The arenas are this version's own, as likely as not.
            if !is_short || !self.cache.ledger.evict_one_of(|idle| matches!(idle, Idle::Pages | Idle::Model { .. })) {
                return match schedule {
                    Schedule::Step(step) => Schedule::Step(self.add_drafts(step, budget)),
                    other => other,
                };
            }
        }
    }

    pub(super) fn send(&mut self, id: SequenceId, generator: Decoder, Read { outputs, error }: Read) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        let (number, generated, now) = (sequence.job, generator.completion_tokens(), Instant::now());
        let Running { job, sequences, began, .. } = self.jobs.get_mut(&number).expect("a sequence ends with its job");
        // All but the last of these are tokens of its draft.
        let nexts = Vec::from_iter(outputs.iter().map(|output| output.next).filter(|&next| next != Next::Prompt));
        if let Some(error) = error.as_ref().filter(|_| nexts.is_empty()) {
            return self.fail(id, error.clone().into());
        }
        let (metrics, count) = (&self.cache.metrics, nexts.len());
        let cached = self.cache.change(|batcher| batcher.cached_tokens(id));
        if count > 0 {
            metrics.generated_tokens.inc_by(count.min(generated) as u64);
            metrics.accepted_tokens.inc_by(count as u64 - 1);
            match sequence.last_token.replace(now) {
                // Tokens that come together share the wait.
                Some(last) => {
                    (0..count).for_each(|_| metrics.between_tokens.observe((now - last).as_secs_f64() / count as f64))
                }
                // A prompt's other choices reuse the work of its first.
                None if sequence.number.is_multiple_of(job.choices as usize) => {
                    metrics.first_token.observe((now - job.arrived).as_secs_f64());
                    job.version.metrics.gave_first_token(now - job.arrived);
                    metrics.prompt_tokens.inc_by(sequence.prompt_tokens as u64);
                    metrics.cached_tokens.inc_by(cached as u64);
                }
                None => {}
            }
        }
        job.slot = None;
        for output in outputs {
            let began = began.unwrap_or(now);
            job.outlet.send(Ok(Event { sequence: sequence.number, output, generated, cached, began }));
        }
        sequence.generator = Some(generator);
        let mut tokens =
            nexts.iter().filter_map(|&next| if let Next::Token(token) = next { Some(token) } else { None });
        let pushed = self.cache.change(|batcher| tokens.try_for_each(|token| batcher.push(id, token)));
        if let Some(error) = error.or(pushed.err()) {
            self.fail(id, error.into());
        } else if let Some(Next::Finished(_)) = nexts.last() {
            sequences.retain(|&other| other != id);
            let is_last = sequences.is_empty();
            // In this order, since the last hold on a source frees only the pages that are idle by then.
            self.cache.change(|batcher| batcher.remove(id));
            self.sequences.remove(&id);
            if is_last {
                self.end(number, None);
            }
        }
    }
}
