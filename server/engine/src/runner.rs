//! Owns a request's run on this node: it makes the weights resident, and tries again when the scheduler hands it back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_collectives::member::Group;
use millrace_runtime::Request;

use crate::catalog::Version;
use crate::error::Result;
use crate::loading::{Loaded, Loader};
use crate::memory::{Charge, Kind};
use crate::scheduler::{Finished, Outcome, QueueSlot, Scheduler, Task};

/// What the scheduler needs to know of a request, beside its tensors.
#[derive(Clone, Copy)]
pub struct RunParams {
    pub priority: u64,
    pub arrived: Instant,
    pub deadline: Instant,
    /// What it holds before it runs: its inputs and its state.
    pub input_bytes: usize,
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
        RunParams { priority, arrived, deadline, input_bytes }: RunParams,
        group: Option<Arc<Group>>,
    ) -> Result<Finished> {
        let device = self.scheduler.device(loaded.on_gpus.is_some());
        let weights_bytes = loaded.model_bytes();
        let mut model = match loaded.resident() {
            Some(model) => model,
            None => inputs.while_waiting(self.loader.reload(loaded)).await?,
        };
        let (mut reserved, mut was_short, mut tries) = (None, false, 0);
        loop {
            inputs.set_kind(Kind::InFlight);
            let task = Task {
                slot,
                model,
                weights_bytes,
                input_bytes,
                request,
                priority,
                arrived,
                deadline,
                reserved: reserved.take(),
                group: group.clone(),
            };
            let bytes;
            (request, bytes) = match device.run(task).await? {
                Outcome::Finished(finished) => return Ok(finished),
                Outcome::HandedBack { request, bytes } => (request, bytes),
            };
            slot = version.queue.rejoin();
            // It does not hold its model while it waits its turn, so those ahead of it can evict that.
            inputs.set_kind(Kind::Waiting);
            if group.is_some() && bytes == 0 && tries > 0 {
                // The room that it lacks is on another node, perhaps held by a step that lacks room on this one.
                tokio::time::sleep(Duration::from_millis(fastrand::u64(..=1 << tries.min(8)))).await;
            }
            tries += 1;
            let _retrying = if bytes > 0 { Some(device.retry_lock.lock().await) } else { None };
            model = self.loader.reload(loaded).await?;
            let _stalled = device.ledger.stall(if bytes > 0 { weights_bytes } else { 0 });
            let working_memory = reserved.insert(device.ledger.take(bytes, "the request's working memory").await?);
            if std::mem::replace(&mut was_short, bytes > 0) {
                // With no margin, a run that keeps growing would be begun again for every step.
                working_memory.try_grow(bytes / 2);
            }
        }
    }
}
