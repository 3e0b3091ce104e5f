//! Owns a request's run on this node, and the one rule for work that does not fit.
//!
//! A run never waits for room. It is handed back, holding only its inputs, and runs again alone once its weights and
//! the working memory that it lacked can be had together.

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_collectives::member::Group;
use millrace_runtime::Request;

use crate::catalog::Version;
use crate::devices::Runnable;
use crate::error::{Code, Result};
use crate::loading::{Loaded, Loader};
use crate::memory::Charge;
use crate::scheduler::{Device, Finished, Need, Outcome, QueueSlot, Reserved, Scheduler, Task};
use crate::trace::Span;

const WHAT: &str = "the request, with its model and its working memory,";
/// Keeps a deadline within what a clock can hold.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// What the scheduler needs to know of a request, beside its tensors.
#[derive(Clone, Copy)]
pub struct RunParams {
    pub priority: u64,
    pub arrived: Instant,
    pub deadline: Instant,
    /// What it holds before it runs: its inputs and its state.
    pub input_bytes: usize,
    /// How far past the limit it may go, since it frees memory.
    pub overdraft: usize,
}

impl RunParams {
    /// For a request that arrives now. Among priorities 1 is first, and 0 is last.
    pub fn new(priority: u64, timeout: Duration) -> Self {
        let arrived = Instant::now();
        let deadline = arrived + timeout.min(LONGEST_TIMEOUT);
        Self { priority: priority.wrapping_sub(1), arrived, deadline, input_bytes: 0, overdraft: 0 }
    }

    /// For one rank, with nothing reserved.
    pub fn task(self, slot: QueueSlot, loaded: &Loaded, model: Arc<Runnable>, request: Request) -> Task {
        let Self { priority, arrived, deadline, input_bytes, overdraft } = self;
        let (weights_bytes, reserved, group, cache) = (loaded.model_bytes(), None, None, None);
        Task {
            slot,
            model,
            weights_bytes,
            input_bytes,
            overdraft,
            request,
            priority,
            arrived,
            deadline,
            reserved,
            group,
            cache,
            span: Span::current(),
            traceparents: Vec::new(),
        }
    }
}

pub struct Runner {
    pub scheduler: Arc<Scheduler>,
    pub loader: Arc<Loader>,
}

impl Runner {
    /// Runs a request, and runs it again if it is handed back, once there is room. With a group, this is its rank 0.
    pub async fn run(
        &self,
        version: &Version,
        loaded: &Arc<Loaded>,
        mut slot: QueueSlot,
        (mut request, inputs): (Request, &mut Charge),
        params: RunParams,
        group: Option<Arc<Group>>,
    ) -> Result<Finished> {
        let (mut need, mut tries, is_counted) = (None, 0, slot.is_counted);
        loop {
            tries += 1;
            let device = self.scheduler.choose(loaded.on_gpus.as_deref(), group.as_ref().map(|it| it.device(0)))?;
            if need.is_none() {
                device.give_way().await;
            }
            let resident = need.is_none().then(|| loaded.resident()).flatten();
            let ready = match resident {
                Some(model) => Ok((model, None)),
                None => Box::pin(inputs.while_waiting(self.make_room(device, loaded, need, params))).await,
            };
            let (model, mut reserved) = match ready {
                // The ledger does not wait for a step that is waiting for other ranks, but that step will end.
                Err(error) if error.code == Code::Overloaded && group.is_some() && Instant::now() < params.deadline => {
                    inputs.while_waiting(back_off(tries)).await;
                    continue;
                }
                ready => ready?,
            };
            if let Some(Reserved { host, .. }) = reserved.as_mut().filter(|_| tries > 2) {
                // With no margin, a run that keeps growing would be begun again for every step.
                host.grow_if_free(host.bytes() / 2);
            }
            let traceparents = Vec::from_iter(group.as_ref().and_then(|_| traceparent_for_ranks(&slot)));
            let task =
                Task { reserved, group: group.clone(), traceparents, ..params.task(slot, loaded, model, request) };
            let lacked;
            (request, lacked) = match device.run(task).await? {
                Outcome::Finished(finished) => return Ok(finished),
                Outcome::HandedBack { request, need } => (request, need),
            };
            slot = if is_counted { version.queue.rejoin() } else { version.queue.uncounted() };
            if lacked == Need::default() && need.is_some() {
                // The room that it lacks is on another node, perhaps held by a step that lacks room on this one.
                inputs.while_waiting(back_off(tries)).await;
            }
            let before: Need = need.unwrap_or_default();
            need = Some(Need { host: lacked.host.max(before.host), gpu: lacked.gpu.max(before.gpu) });
        }
    }

    /// Runs a task on its `own` GPU or on any, and leaves it to the caller to make room if it is handed back.
    pub async fn run_once(&self, loaded: &Loaded, own: Option<usize>, task: Task) -> Result<Outcome> {
        self.scheduler.choose(loaded.on_gpus.as_deref(), own)?.run(task).await
    }

    /// Makes the model resident, and reserves what a request that was handed back needs.
    async fn make_room(
        &self,
        device: &Device,
        loaded: &Arc<Loaded>,
        need: Option<Need>,
        RunParams { input_bytes, overdraft, .. }: RunParams,
    ) -> Result<(Arc<Runnable>, Option<Reserved>)> {
        let (ledger, together) = (&device.ledger, need.map_or(0, |it| it.host).saturating_add(loaded.model_bytes()));
        ledger.check_could_fit(together.saturating_add(input_bytes).saturating_sub(overdraft), WHAT)?;
        let Some(need) = need else { return Ok((self.loader.reload(loaded).await?, None)) };
        // Always the GPU first: nobody waits for room there while holding any that the host is waiting for.
        let gpu = device.reserve_on_gpu(need.gpu).await?;
        let mut host = ledger.nothing();
        host.allow_overdraft(overdraft);
        loop {
            let model = self.loader.reload(loaded).await?;
            if host.try_grow(need.host) {
                return Ok((model, Some(Reserved { host, gpu })));
            }
            // Those ahead of it may evict the model meanwhile.
            drop(model);
            let attempt = || {
                let model = loaded.resident();
                host.try_grow(if model.is_some() { need.host } else { together }).then_some(model)
            };
            let what = "the request's working memory";
            if let Some(model) = ledger.wait_for(together.saturating_sub(overdraft), what, attempt).await? {
                return Ok((model, Some(Reserved { host, gpu })));
            }
            // There is room for both now, and a load takes its own.
            host.shrink_to(0);
        }
    }
}

/// Of a request's many runs, only the one that has its place in the queue is traced on other ranks.
pub(crate) fn traceparent_for_ranks(slot: &QueueSlot) -> Option<String> {
    slot.is_counted.then(Span::current)?.traceparent()
}

async fn back_off(tries: u32) {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..=1 << tries.min(8)))).await;
}
