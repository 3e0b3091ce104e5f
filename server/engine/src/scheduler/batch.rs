//! Runs one batch, and answers its requests or hands them back.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use millrace_ir::{Block, Error, ErrorKind, Tensor};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::device::{Device, Lane};
use super::steps::{self, RankWaiter};
use super::{Finished, Outcome, Task, VersionQueue};
use crate::error::Result;

/// A batch goes step by step, so one request's endless loop would hold the rest for ever. After this long it is undone.
const LONGEST_SHARED_LOOP: Duration = Duration::from_millis(250);

pub struct Job {
    pub task: Task,
    pub reply: oneshot::Sender<Result<Outcome>>,
}

pub fn run(device: &Device, jobs: Vec<Job>, lane: Arc<Mutex<Lane>>) {
    let Task { slot, model, weights_bytes, group, .. } = &jobs[0].task;
    let (queue, model, weights_bytes, group) = (slot.0.clone(), model.clone(), *weights_bytes, group.clone());
    let (started, is_shared) = (Instant::now(), jobs.len() > 1);
    queue.batch_size.observe(jobs.len() as f64);
    queue.counters.run_began(jobs.len());
    let least_input = jobs.iter().map(|job| job.task.input_bytes).min().unwrap_or(0);
    let limit = device.ledger.limit().saturating_sub(weights_bytes + least_input);
    let params: Vec<_> = group.iter().flat_map(|_| &jobs).map(|job| (job.task.priority, job.task.deadline)).collect();
    let (mut requests, mut waiters, mut reserved) = (Vec::new(), Vec::new(), None);
    for Job { task, reply } in jobs {
        requests.push(task.request);
        waiters.push(Some((reply, task.arrived)));
        reserved = task.reserved;
    }

    let mut pooled = device.workspaces.take(&device.ledger);
    if reserved.is_some() {
        // What is reserved is enough only if no oversized arena eats into it.
        pooled.workspace.release();
    }
    pooled.account.begin_run(limit, reserved);
    let may_be_held_up = is_shared && has_loop(&model.plan().root);
    pooled.workspace.set_pause(Some(Box::new(pause(lane.clone(), may_be_held_up.then(|| queue.clone())))));

    let mut needs = vec![0; requests.len()];
    let mut answer =
        |index: usize, outputs: millrace_ir::Result<Vec<Tensor>>| match outputs.as_ref().map_err(|e| e.kind) {
            Err(ErrorKind::NoRoom) if !is_shared => needs[index] = pooled.account.needed(),
            // Any of these may be the fault of another request in the batch.
            Err(ErrorKind::NoRoom | ErrorKind::TooLarge | ErrorKind::Internal | ErrorKind::Cancelled) if is_shared => {}
            _ => {
                if let Some((reply, arrived)) = waiters[index].take() {
                    // This fails only if the client has left.
                    let _ = reply.send(finish(device, &queue, outputs, arrived, started));
                }
            }
        };
    let run = || match group
        .map(|it| steps::begin(&it, &requests, &params, RankWaiter::new(device, lane, weights_bytes, true)))
    {
        None => model.run(queue.precision, None, &mut pooled.workspace, &requests, &mut answer),
        Some(Ok(step)) => steps::run(&step, (&queue, &model), &mut pooled.workspace, &mut requests, &mut answer),
        Some(Err(error)) => (0..requests.len()).for_each(|index| answer(index, Err(error.clone()))),
    };
    let is_sound = catch_unwind(AssertUnwindSafe(run)).is_ok();
    queue.counters.run_ended(requests.len(), started.elapsed());
    if is_sound {
        device.workspaces.put_back(pooled);
    }
    for ((request, waiter), bytes) in requests.into_iter().zip(waiters).zip(needs) {
        // Dropping a reply's channel reports the panic.
        if let Some((reply, _)) = waiter.filter(|_| is_sound || is_shared) {
            let _ = reply.send(Ok(Outcome::HandedBack { request, bytes }));
        }
    }
}

/// `undoes` is the queue of a batch that must not go on for long.
pub fn pause(
    lane: Arc<Mutex<Lane>>,
    undoes: Option<Arc<VersionQueue>>,
) -> impl FnMut() -> millrace_ir::Result<()> + Send {
    let mut ran = Duration::ZERO;
    move || {
        ran += lane.lock().offer();
        let Some(queue) = undoes.as_ref().filter(|_| ran > LONGEST_SHARED_LOOP) else { return Ok(()) };
        queue.runs_alone.store(true, Relaxed);
        Err(Error::new(ErrorKind::Cancelled, "the batch was undone"))
    }
}

fn has_loop(block: &Block) -> bool {
    block.steps.iter().any(|step| &*step.op.name == "Loop" || step.blocks.iter().any(has_loop))
}

fn finish(
    device: &Device,
    queue: &VersionQueue,
    outputs: millrace_ir::Result<Vec<Tensor>>,
    arrived: Instant,
    started: Instant,
) -> Result<Outcome> {
    let queued = started - arrived;
    queue.queue_duration.observe(queued.as_secs_f64());
    let outputs = outputs?;
    let charge = device.ledger.record(outputs.iter().map(Tensor::size_bytes).sum());
    Ok(Outcome::Finished(Finished { outputs, charge, queued, ran: started.elapsed() }))
}
