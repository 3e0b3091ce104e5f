//! Batches that several ranks run together. Rank 0 forms them, and the others run what they are sent.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_collectives::member::{Hold, Step, Waiter, Work};
use millrace_ir::Error;
use millrace_ir::step::PAGES;
use millrace_runtime::{Request, Workspace};
use parking_lot::Mutex;

use super::batch::{Outputs, pause};
use super::device::{Device, Lane};
use super::workspaces::Account;
use super::{Task, VersionQueue};
use crate::devices::Runnable;
use crate::memory::{Ledger, Stalled};
use crate::trace;

/// After so long, the rank that is awaited may itself be waiting for room that only this step's end would make.
const LONG_WAIT: Duration = Duration::from_secs(1);

type Answer<'a> = dyn FnMut(usize, Outputs) + 'a;

/// A step for a rank other than 0.
pub struct Following {
    pub queue: Arc<VersionQueue>,
    pub model: Arc<Runnable>,
    pub weights_bytes: usize,
    pub step: Arc<Step>,
    pub requests: Vec<Request>,
    pub arrived: Instant,
    pub traceparents: Vec<String>,
}

/// A run that waits for other ranks holds no lane, so steps that nodes started in different orders cannot deadlock.
pub(super) struct RankWaiter {
    lane: Arc<Mutex<Lane>>,
    ledger: Arc<Ledger>,
    account: Arc<Account>,
    weights_bytes: usize,
    is_leading: bool,
    stalled: Option<Stalled>,
}

impl RankWaiter {
    pub fn new(
        device: &Device,
        lane: Arc<Mutex<Lane>>,
        account: &Arc<Account>,
        weights_bytes: usize,
        is_leading: bool,
    ) -> Box<Self> {
        Box::new(Self {
            lane,
            ledger: device.ledger.clone(),
            account: account.clone(),
            weights_bytes,
            is_leading,
            stalled: None,
        })
    }
}

impl Waiter for RankWaiter {
    fn step_aside(&mut self) {
        self.lane.lock().release_lane(self.is_leading);
    }

    fn still_waiting(&mut self, waited: Duration) {
        if waited > LONG_WAIT {
            self.stalled.get_or_insert_with(|| self.ledger.stall(self.weights_bytes));
        }
    }

    fn hold(&mut self, bytes: usize) -> millrace_ir::Result<Hold> {
        self.account.hold(bytes)
    }

    fn come_back(&mut self) {
        self.stalled = None;
        self.lane.lock().reacquire_lane(self.is_leading);
    }
}

/// What rank 0 sends the other ranks for a task.
pub(super) fn for_followers(task: &Task) -> Work {
    let (cache, traceparents) = (task.cache.clone(), task.traceparents.clone());
    let mut work = Work { cache, traceparents, ..work_of(&task.request, task.priority, task.deadline) };
    // They make the page tables from the last step's, as this rank did.
    work.inputs.retain(|(name, _)| task.cache.is_none() || name != PAGES);
    work
}

/// Failures are answered at once, and results only when every rank has succeeded, since one rank's failure fails all.
pub(super) fn run(
    step: &Arc<Step>,
    (queue, model): (&VersionQueue, &Runnable),
    (workspace, account): (&mut Workspace, &Account),
    requests: &mut [Request],
    answer: &mut Answer<'_>,
) {
    for (position, request) in requests.iter_mut().enumerate() {
        request.control = request.control.clone().with_group(step.seat(position));
    }
    let (gpu, mut results) = (step.group().device(step.rank()), Vec::new());
    let ran = catch_unwind(AssertUnwindSafe(|| {
        model.run(queue.precision, gpu, workspace, requests, &mut |position, outputs| match outputs
            .and_then(|outputs| account.hand_over(outputs))
        {
            Ok(outputs) => results.push((position, outputs)),
            Err(error) => answer(position, Err(step.fail(position, error))),
        });
    }));
    if ran.is_err() {
        (0..requests.len()).for_each(|position| _ = step.fail(position, Error::internal("the run panicked")));
    }
    step.close();
    ran.unwrap_or_else(|panic| resume_unwind(panic));
    results.into_iter().for_each(|(position, outputs)| answer(position, step.check(position).map(|()| outputs)));
}

pub(super) fn follow(device: &Device, following: Following, lane: Arc<Mutex<Lane>>) {
    let Following { queue, model, weights_bytes, step, mut requests, arrived, traceparents } = following;
    let began = Instant::now();
    let least_input = requests.iter().map(Request::size_bytes).min().unwrap_or(0);
    let mut pooled = device.workspaces.take(&device.ledger);
    step.set_waiter(RankWaiter::new(device, lane.clone(), &pooled.account, weights_bytes, false));
    let _claim = device.gpu.as_ref().map(|memory| memory.claim_for(model.plan()).enter(&pooled.account));
    pooled.account.begin_run(device.ledger.limit().saturating_sub(weights_bytes + least_input), 0, None);
    pooled.workspace.set_pause(Some(Box::new(pause(lane, false))));
    let run = || run(&step, (&queue, &model), (&mut pooled.workspace, &pooled.account), &mut requests, &mut |_, _| {});
    if catch_unwind(AssertUnwindSafe(run)).is_ok() {
        device.workspaces.put_back(pooled, &device.ledger);
    }
    trace::record_rank(&traceparents, step.rank(), arrived, began.elapsed());
}

/// A request as it is sent to another rank.
pub fn work_of(request: &Request, priority: u64, deadline: Instant) -> Work {
    Work {
        inputs: request.inputs().map(|(name, tensor)| (name.into(), tensor.clone())).collect(),
        outputs: request.output_names().map(String::from).collect(),
        timeout: deadline.saturating_duration_since(Instant::now()),
        priority,
        ..Work::default()
    }
}
