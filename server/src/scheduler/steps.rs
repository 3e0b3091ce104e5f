//! Batches that several ranks run together. Rank 0 forms them, and the others run what they are sent.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_collectives::member::{Group, Step, Waiter};
use millrace_ir::{Error, Tensor};
use millrace_runtime::{Request, Workspace};
use parking_lot::Mutex;

use super::Line;
use super::batch::pause;
use super::device::{Device, Lane};
use crate::cluster::work_of;
use crate::devices::Runnable;
use crate::memory::{Ledger, Tied};

/// After so long, the rank that is awaited may itself be waiting for room that only this step's end would make.
const LONG_WAIT: Duration = Duration::from_secs(1);

type Answer<'a> = dyn FnMut(usize, millrace_ir::Result<Vec<Tensor>>) + 'a;

/// A step for a rank other than 0.
pub struct Following {
    pub line: Arc<Line>,
    pub model: Arc<Runnable>,
    pub weights_bytes: usize,
    pub step: Arc<Step>,
    pub requests: Vec<Request>,
}

/// A run that waits for other ranks holds no lane, so steps that nodes started in different orders cannot deadlock.
pub(super) struct Aside {
    lane: Arc<Mutex<Lane>>,
    ledger: Arc<Ledger>,
    weights_bytes: usize,
    is_leading: bool,
    tied: Option<Tied>,
}

impl Aside {
    pub fn new(device: &Device, lane: Arc<Mutex<Lane>>, weights_bytes: usize, is_leading: bool) -> Box<Self> {
        Box::new(Self { lane, ledger: device.ledger.clone(), weights_bytes, is_leading, tied: None })
    }
}

impl Waiter for Aside {
    fn step_aside(&mut self) {
        self.lane.lock().step_aside(self.is_leading);
    }

    fn still_waiting(&mut self, waited: Duration) {
        if waited > LONG_WAIT {
            self.tied.get_or_insert_with(|| self.ledger.tie(self.weights_bytes));
        }
    }

    fn come_back(&mut self) {
        self.tied = None;
        self.lane.lock().come_back(self.is_leading);
    }
}

/// Sends a batch to the other ranks. `terms` has each request's priority and deadline.
pub(super) fn begin(
    group: &Arc<Group>,
    requests: &[Request],
    terms: &[(u64, Instant)],
    aside: Box<Aside>,
) -> millrace_ir::Result<Arc<Step>> {
    let batch = requests.iter().zip(terms).map(|(request, &(priority, deadline))| work_of(request, priority, deadline));
    group.begin(&batch.collect::<Vec<_>>(), aside)
}

/// Failures are answered at once, and results only when every rank has succeeded (C11).
pub(super) fn run(
    step: &Arc<Step>,
    (line, model): (&Line, &Runnable),
    workspace: &mut Workspace,
    requests: &mut [Request],
    answer: &mut Answer<'_>,
) {
    for (position, request) in requests.iter_mut().enumerate() {
        request.control = request.control.clone().with_group(step.seat(position));
    }
    let (gpu, mut results) = (step.group().device(step.rank()), Vec::new());
    let ran = catch_unwind(AssertUnwindSafe(|| {
        model.run(line.precision, Some(gpu), workspace, requests, &mut |position, outputs| match outputs {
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
    let Following { line, model, weights_bytes, step, mut requests } = following;
    step.set_waiter(Aside::new(device, lane.clone(), weights_bytes, false));
    let least_input = requests.iter().map(Request::size_bytes).min().unwrap_or(0);
    let mut desk = device.desks.take(&*device.hardware, &device.ledger);
    desk.account.begin_run(device.ledger.limit().saturating_sub(weights_bytes + least_input), None);
    desk.workspace.set_pause(Some(Box::new(pause(lane, None))));
    let run = || run(&step, (&line, &model), &mut desk.workspace, &mut requests, &mut |_, _| {});
    if catch_unwind(AssertUnwindSafe(run)).is_ok() {
        device.desks.put_back(desk);
    }
}
