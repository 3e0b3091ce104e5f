//! Runs one batch, and answers its requests or hands them back.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_ir::{Block, Error, ErrorKind, Tensor};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::device::{Device, Lane};
use super::steps::{self, RankWaiter};
use super::{Finished, Need, Outcome, Task, VersionQueue};
use crate::error::Result;
use crate::memory::Charge;

/// A batch goes step by step, so one request's endless loop would hold the rest for ever. After this long it is undone.
const LONGEST_SHARED_LOOP: Duration = Duration::from_millis(250);

/// One request's results, with their memory.
pub type Outputs = millrace_ir::Result<(Vec<Tensor>, Charge)>;

pub struct Job {
    pub task: Task,
    pub reply: oneshot::Sender<Result<Outcome>>,
}

pub fn run(device: &Device, jobs: Vec<Job>, lane: Arc<Mutex<Lane>>) {
    let Task { slot, model, weights_bytes, group, .. } = &jobs[0].task;
    let (queue, model, weights_bytes, group) = (slot.queue.clone(), model.clone(), *weights_bytes, group.clone());
    if group.is_none() && device.gpu.as_ref().is_some_and(|memory| memory.gpu().failure().is_some()) {
        // It failed while they were waiting, and another may work.
        for Job { task, reply } in jobs {
            let _ = reply.send(Ok(Outcome::HandedBack { request: task.request, need: Need::default() }));
        }
        return;
    }
    let (started, is_shared) = (Instant::now(), jobs.len() > 1);
    let least_input = jobs.iter().map(|job| job.task.input_bytes).min().unwrap_or(0);
    let overdraft = jobs.iter().map(|job| job.task.overdraft).min().unwrap_or(0);
    let limit = device.ledger.limit().saturating_add(overdraft).saturating_sub(weights_bytes + least_input);
    let batch: Vec<_> = group.iter().flat_map(|_| &jobs).map(|job| steps::for_followers(&job.task)).collect();
    let (mut requests, mut waiters, mut reserved) = (Vec::new(), Vec::new(), None);
    for Job { task, reply } in jobs {
        task.span.note_run_began();
        requests.push(task.request);
        waiters.push(Some((reply, task.arrived)));
        reserved = task.reserved;
    }
    // Only now, so that whoever sees the run also finds its places in the queue free.
    queue.batch_size.observe(requests.len() as f64);
    queue.counters.run_began(requests.len());

    let mut pooled = device.workspaces.take(&device.ledger);
    // What is reserved is enough only if no oversized arena eats into it.
    pooled.workspace.set_frugal(reserved.is_some());
    let (on_host, on_gpu) = reserved.map_or((None, None), |reserved| (Some(reserved.host), reserved.gpu));
    let claim = device.gpu.as_ref().map(|memory| on_gpu.unwrap_or_else(|| memory.claim_for(model.plan())));
    let claim = claim.map(|claim| claim.enter(&pooled.account));
    pooled.account.begin_run(limit, overdraft, on_host);
    let may_be_held_up = is_shared && has_loop(&model.plan().root);
    pooled.workspace.set_pause(Some(Box::new(pause(lane.clone(), may_be_held_up))));

    let mut needs = vec![Need::default(); requests.len()];
    // A step of generation is answered last, so that the next finds its cache, its stream and its arena free.
    let (is_step, mut late) = (!model.plan().resident.is_empty(), None);
    let mut answer = |index: usize, outputs: Outputs| match outputs.as_ref().map_err(|error| error.kind) {
        Err(ErrorKind::NoRoom) if !is_shared => {
            needs[index] = Need { host: pooled.account.needed(), gpu: claim.as_ref().map_or(0, |it| it.needed()) };
        }
        // Any of these may be the fault of another request in the batch.
        Err(ErrorKind::NoRoom | ErrorKind::TooLarge | ErrorKind::Internal | ErrorKind::Cancelled) if is_shared => {}
        _ => {
            if let Some((reply, arrived)) = waiters[index].take() {
                match finish(&queue, outputs, arrived, started) {
                    outcome if is_step => late = Some((reply, outcome)),
                    // This fails only if the client has left.
                    outcome => _ = reply.send(outcome),
                }
            }
        }
    };
    let (workspace, account) = (&mut pooled.workspace, &pooled.account);
    let waiter = || RankWaiter::new(device, lane, account, weights_bytes, true);
    let run = || match group.map(move |group| group.begin(&batch, waiter())) {
        None => model.run(queue.precision, device.gpu_index(), workspace, &requests, &mut |index, outputs| {
            answer(index, outputs.and_then(|outputs| account.hand_over(outputs)));
        }),
        Some(Ok(step)) => steps::run(&step, (&queue, &model), (workspace, account), &mut requests, &mut answer),
        Some(Err(error)) => (0..requests.len()).for_each(|index| answer(index, Err(error.clone()))),
    };
    let is_sound = catch_unwind(AssertUnwindSafe(run)).is_ok();
    drop(claim);
    let took = started.elapsed();
    queue.counters.run_ended(requests.len(), took);
    if (may_be_held_up && took > LONGEST_SHARED_LOOP) || queue.is_batch_limited() {
        queue.fit_batches_to(LONGEST_SHARED_LOOP / 2, requests.len(), took);
    }
    if is_sound {
        device.workspaces.put_back(pooled, &device.ledger);
    }
    // A request that is handed back must not keep its model from being evicted.
    drop(model);
    late.into_iter().for_each(|(reply, outcome)| _ = reply.send(outcome));
    for ((request, waiter), need) in requests.into_iter().zip(waiters).zip(needs) {
        // Dropping a reply's channel reports the panic.
        if let Some((reply, _)) = waiter.filter(|_| is_sound || is_shared) {
            let _ = reply.send(Ok(Outcome::HandedBack { request, need }));
        }
    }
}

/// A batch that `may_be_undone` must not go on for long.
pub fn pause(lane: Arc<Mutex<Lane>>, may_be_undone: bool) -> impl FnMut() -> millrace_ir::Result<()> + Send {
    let mut ran = Duration::ZERO;
    move || {
        ran += lane.lock().offer();
        if may_be_undone && ran > LONGEST_SHARED_LOOP {
            return Err(Error::new(ErrorKind::Cancelled, "the batch was undone"));
        }
        Ok(())
    }
}

fn has_loop(block: &Block) -> bool {
    block.steps.iter().any(|step| &*step.op.name == "Loop" || step.blocks.iter().any(has_loop))
}

fn finish(queue: &VersionQueue, outputs: Outputs, arrived: Instant, started: Instant) -> Result<Outcome> {
    let queued = started - arrived;
    queue.queue_duration.observe(queued.as_secs_f64());
    let (outputs, charge) = outputs?;
    Ok(Outcome::Finished(Finished { outputs, charge, queued, ran: started.elapsed() }))
}
