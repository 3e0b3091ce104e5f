//! Owns a request that has many inputs, such as texts to embed: one deadline, one place in the queue, and many runs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use millrace_ir::Tensor;
use millrace_runtime::Request;
use parking_lot::Mutex;

use crate::catalog::{Assets, Version, Which};
use crate::error::Result;
use crate::failover::MAX_TRIES;
use crate::inference::{Dispatcher, by_deadline};
use crate::keys::Quota;
use crate::loading::Loaded;
use crate::memory::{Charge, Kind};
use crate::runner::RunParams;
use crate::scheduler::{Finished, QueueSlot};
use crate::trace::Span;

/// A request queues no more runs than this at once, so that others get their turns between them.
const MAX_QUEUED_RUNS: usize = 1024;

/// A request that has its place in a version's queue.
pub struct Admitted {
    pub version: Arc<Version>,
    pub loaded: Arc<Loaded>,
    pub assets: Arc<Assets>,
    /// That of its key.
    pub quota: Arc<Quota>,
    /// Its tries share this.
    has_taken_tokens: Arc<AtomicBool>,
    pub(crate) dispatcher: Arc<Dispatcher>,
    pub(crate) params: RunParams,
    /// The last run takes it.
    pub(crate) slot: Mutex<Option<QueueSlot>>,
}

pub struct RunInputs {
    pub tensors: Vec<(String, Tensor)>,
    /// If they are charged already.
    pub charge: Option<Charge>,
}

/// What a request's runs gave.
pub struct Outcomes {
    /// For each run, the outputs that were asked for.
    pub outputs: Vec<Vec<Tensor>>,
    pub charge: Charge,
    pub timing: Timing,
}

/// From a request's arrival to the start of its first run, and from then to the end of its last.
#[derive(Clone, Copy, Default)]
pub struct Timing {
    pub queued: Duration,
    pub ran: Duration,
}

impl Dispatcher {
    /// `work` is begun again if another version has to take the request over.
    pub async fn admit<T, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        quota: &Arc<Quota>,
        version: &mut Arc<Version>,
        which: Option<Which>,
        work: impl Fn(Admitted) -> F,
    ) -> Result<T> {
        let params = RunParams::new(0, self.request_timeout);
        Span::current().note_queued(params.arrived);
        let has_taken_tokens = Arc::default();
        let tries = async {
            for tries in 1.. {
                let began = Instant::now();
                let outcome =
                    async { work(self.admit_once(quota, &has_taken_tokens, version, params).await?).await }.await;
                let Some(error) = outcome.as_ref().err().filter(|_| tries < MAX_TRIES) else { return outcome };
                let Some(next) = Box::pin(self.failover.next(version, which, error, began)).await else {
                    return outcome;
                };
                *version = next;
            }
            unreachable!("the last try returns")
        };
        by_deadline(params, "--request-timeout", tries).await
    }

    async fn admit_once(
        self: &Arc<Self>,
        quota: &Arc<Quota>,
        has_taken_tokens: &Arc<AtomicBool>,
        version: &Arc<Version>,
        params: RunParams,
    ) -> Result<Admitted> {
        version.check_not_unloaded()?;
        let slot = Mutex::new(Some(version.join_queue()?));
        self.ledger.give_way().await;
        let loaded = version.load(&self.loader).await?;
        let assets = version.assets(&loaded.plan).await?;
        Ok(Admitted {
            version: version.clone(),
            loaded,
            assets,
            quota: quota.clone(),
            has_taken_tokens: has_taken_tokens.clone(),
            dispatcher: self.clone(),
            params,
            slot,
        })
    }
}

impl Admitted {
    /// An empty charge, for what the request holds while it waits for its runs.
    pub fn memory(&self) -> Charge {
        let mut charge = self.dispatcher.ledger.nothing();
        charge.set_kind(Kind::Waiting);
        charge
    }

    /// Takes its input's tokens from its key. Only the first try does, or a later one would be refused for that debt.
    pub fn take_tokens(&self, count: usize) -> Result<()> {
        if !self.has_taken_tokens.load(Relaxed) {
            self.quota.take_tokens(count)?;
            self.has_taken_tokens.store(true, Relaxed);
        }
        Ok(())
    }

    pub fn lanes(&self) -> usize {
        self.dispatcher.runner.scheduler.cpu().lanes()
    }

    /// Does work other than a run, such as tokenising, on a lane of the CPU and in the model's share of its time.
    pub async fn compute<T: Send + 'static>(
        &self,
        need: (usize, &str),
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.compute_charged(need, move |_memory| work()).await
    }

    /// As [`Self::compute`], for work whose result keeps some of its memory.
    pub async fn compute_charged<T: Send + 'static>(
        &self,
        (bytes, what): (usize, &str),
        work: impl FnOnce(Charge) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.dispatcher.ledger.check_could_fit(bytes.saturating_add(self.assets.size_bytes()), what)?;
        let memory = self.dispatcher.ledger.take(bytes, what).await?;
        let work = move || work(memory);
        self.dispatcher.runner.scheduler.cpu().compute(&self.version.queue, self.params.priority, work).await?
    }

    /// Runs the model `count` times, and fails as soon as one run does. `inputs` makes a run's inputs when its turn nears.
    pub async fn run_all<F: Future<Output = Result<RunInputs>>>(
        &self,
        count: usize,
        inputs: impl Fn(usize) -> F + Sync,
        outputs: &[String],
    ) -> Result<Outcomes> {
        // Enough to fill a batch on each lane.
        let at_once = (self.version.settings.max_batch_requests as usize * self.lanes()).min(MAX_QUEUED_RUNS);
        let inputs = &inputs;
        let run = |index| async move {
            let inputs = inputs(index).await?;
            let counted = (index + 1 == count).then(|| self.slot.lock().take()).flatten();
            let slot = counted.unwrap_or_else(|| self.version.queue.uncounted());
            self.run(inputs, outputs, slot).await.map(|finished| (index, finished))
        };
        let mut runs = stream::iter(0..count).map(run).buffer_unordered(at_once);
        let mut all = Outcomes { outputs: vec![Vec::new(); count], charge: self.memory(), timing: Timing::default() };
        let mut first_queued = Duration::MAX;
        while let Some((index, Finished { outputs, charge, queued, .. })) = runs.next().await.transpose()? {
            all.outputs[index] = outputs;
            all.charge.absorb(charge);
            first_queued = first_queued.min(queued);
        }
        Ok(Outcomes { timing: self.count(count, first_queued), ..all })
    }

    /// Counts work that `began` then and has just ended, in the version's statistics.
    pub fn count_as_run(&self, began: Instant) -> Timing {
        self.count(1, began - self.params.arrived)
    }

    fn count(&self, rows: usize, queued: Duration) -> Timing {
        let took = self.params.arrived.elapsed();
        let timing = Timing { queued: queued.min(took), ran: took.saturating_sub(queued) };
        self.version.computed(&Span::current(), rows, timing.queued, timing.ran);
        timing
    }

    async fn run(&self, inputs: RunInputs, outputs: &[String], slot: QueueSlot) -> Result<Finished> {
        let input_bytes: usize = inputs.tensors.iter().map(|(_, input)| input.size_bytes()).sum();
        let mut memory = match inputs.charge {
            Some(charge) => charge,
            None => self.dispatcher.ledger.take(input_bytes, "the request's inputs").await?,
        };
        let request = Request::new(&self.loaded.plan, inputs.tensors, outputs)?;
        let params = RunParams { input_bytes, ..self.params };
        self.dispatcher.run(&self.version, &self.loaded, slot, (request, &mut memory), params).await
    }
}
