//! One device's lanes, and the threads that run batches on them.
//!
//! A lane is the right to compute. A run that pauses gives up its lane and keeps its thread, so threads are started as they
//! are needed, and end when they have long been idle.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use millrace_ir::{DType, Tensor};
use millrace_runtime::{Control, Request};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::batch::{self, Job};
use super::gpu_memory::{Claim, GpuMemory};
use super::hardware::Hardware;
use super::queues::{BatchKey, Next, Position, Queues, Run};
use super::scratch::KeptScratch;
use super::steps::{self, Following};
use super::workspaces::WorkspacePool;
use super::{Outcome, Task, VersionQueue};
use crate::error::{Code, Error, Result};
use crate::host::LARGE_STACK_BYTES;
use crate::memory::Ledger;

/// How often a run asks whether somebody else should have its lane.
const SLICE: Duration = Duration::from_millis(5);
/// How often a paused run looks whether it is still wanted.
const PAUSED_CHECK: Duration = Duration::from_millis(50);
const THREAD_IDLE_LIFE: Duration = Duration::from_secs(10);

type Batch = (Run, Vec<Work>);

enum Work {
    Request(Box<Job>),
    /// A whole batch, from rank 0. The sender is dropped when it has been run.
    Step(Following, oneshot::Sender<Error>),
    /// Work around a run, such as tokenising. It is given an error if it cannot be done.
    Call(Box<dyn FnOnce(Result<()>) + Send>),
}

impl Work {
    fn requests(&self) -> &[Request] {
        match self {
            Self::Request(job) => std::slice::from_ref(&job.task.request),
            Self::Step(following, _) => &following.requests,
            Self::Call(_) => &[],
        }
    }
}

pub struct Device {
    /// The host's, on which runs on a GPU hold memory too.
    pub ledger: Arc<Ledger>,
    pub(super) gpu: Option<Arc<GpuMemory>>,
    hardware: Box<dyn Hardware>,
    pub(super) workspaces: Arc<WorkspacePool>,
    scratch: Arc<KeptScratch>,
    state: Mutex<DeviceState>,
}

struct DeviceState {
    queues: Queues<Work, Sender<()>>,
    lanes_in_use: usize,
    /// The warmest last.
    idle_threads: Vec<(ThreadId, Sender<Batch>)>,
}

impl Device {
    pub(super) fn new(
        hardware: impl Hardware + 'static,
        ledger: Arc<Ledger>,
        scratch: Arc<KeptScratch>,
        gpu: Option<Arc<GpuMemory>>,
    ) -> Arc<Self> {
        let workspaces = Arc::new(WorkspacePool::default());
        ledger.may_evict(Arc::downgrade(&workspaces) as _);
        let queues = Queues::new(hardware.lanes(), hardware.max_batch_bytes());
        let state = DeviceState { queues, lanes_in_use: 0, idle_threads: Vec::new() };
        Arc::new(Self { ledger, gpu, hardware: Box::new(hardware), workspaces, scratch, state: Mutex::new(state) })
    }

    /// How many requests are waiting or running here.
    pub(super) fn requests(&self) -> usize {
        self.state.lock().queues.requests()
    }

    pub(super) fn gpu_index(&self) -> usize {
        self.gpu.as_ref().map_or(0, |gpu| gpu.index)
    }

    /// New requests pass through here, so that one which waits for room on a GPU is not starved.
    pub async fn give_way(&self) {
        if let Some(gpu) = &self.gpu {
            Box::pin(gpu.ledger.give_way()).await;
        }
    }

    /// Waits for room on the GPU, if any is needed.
    pub async fn reserve_on_gpu(&self, bytes: usize) -> Result<Option<Claim>> {
        match self.gpu.as_ref().filter(|_| bytes > 0) {
            Some(gpu) => gpu.reserve(bytes).await.map(Some),
            None => Ok(None),
        }
    }

    /// Dropping the future takes the request off its queue, or stops its run.
    pub async fn run(self: &Arc<Self>, mut task: Task) -> Result<Outcome> {
        let control = task.request.control.renewed(Some(task.deadline));
        task.request.control = control.clone();
        let (queue, priority) = (task.slot.queue.clone(), task.priority);
        let key = BatchKey {
            // A task keeps its queue and its group alive, so the address names no other.
            kind: task.group.as_ref().map_or(Arc::as_ptr(&queue).addr(), |group| Arc::as_ptr(group).addr()),
            max_requests: if task.reserved.is_some() || control.profile.is_some() { 1 } else { queue.max_batch() },
            bytes: task.request.size_bytes(),
            rows: task.request.inputs().map(|(_, input)| rows(input)).max().unwrap_or(0),
        };
        // A generator's step is a batch already, and of another plan than the version's other requests.
        let key = if task.model.plan().resident.is_empty() { key } else { BatchKey::ALONE };
        let (reply, answer) = oneshot::channel();
        let job = Work::Request(Box::new(Job { task, reply }));
        let position = self.rearrange(|state| state.queues.push(&queue.model, priority, key, job));

        let mut guard = CancelGuard { device: self, model: &queue.model, control, position: Some(position) };
        let answer = answer.await;
        guard.position = None;
        answer.map_err(|_| Error::panicked("this request"))?
    }

    /// Does short work on a lane, in a model's share of the time. Dropping the future takes it off the queue.
    pub async fn compute<T: Send + 'static>(
        self: &Arc<Self>,
        queue: &VersionQueue,
        priority: u64,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let call = Work::Call(Box::new(move |allowed| _ = reply.send(allowed.map(|()| work()))));
        let position = self.rearrange(|state| state.queues.push(&queue.model, priority, BatchKey::ALONE, call));
        let mut guard =
            CancelGuard { device: self, model: &queue.model, control: Control::default(), position: Some(position) };
        let answer = answer.await;
        guard.position = None;
        answer.map_err(|_| Error::panicked("this request"))?
    }

    pub fn lanes(&self) -> usize {
        self.hardware.lanes()
    }

    /// Runs this node's part of a step that another leads.
    pub async fn follow(self: &Arc<Self>, following: Following, priority: u64) -> Result<()> {
        // In a queue of its own, since the steps that this node leads may be waiting for it.
        let queue = format!("{}/{}", following.queue.model, following.step.rank()).into();
        let (refusal, refused) = oneshot::channel();
        self.rearrange(|state| state.queues.push(&queue, priority, BatchKey::ALONE, Work::Step(following, refusal)));
        refused.await.map_or(Ok(()), Err)
    }

    /// Gives back arenas and scratch memory that have gone cold.
    pub fn trim(&self) {
        self.workspaces.trim();
        if self.gpu.is_none() && self.requests() == 0 {
            self.scratch.release();
        }
    }

    /// Makes a change, and then gives out the lanes that are free.
    fn rearrange<T>(self: &Arc<Self>, change: impl FnOnce(&mut DeviceState) -> T) -> T {
        let mut state = self.state.lock();
        let changed = change(&mut state);
        while state.lanes_in_use < self.hardware.lanes()
            && let Some(next) = state.queues.next()
        {
            self.hardware.lanes_in_use(state.lanes_in_use + 1);
            match next {
                Next::Resume(waker) => waker.send(()).expect("a paused run waits"),
                Next::Start(run, jobs) => match self.free_thread(&mut state) {
                    Ok(thread) => thread.send((run, jobs)).expect("a free thread waits"),
                    Err(error) => {
                        state.queues.finish(&run, Duration::ZERO);
                        let error = Code::Overloaded.error(format!("cannot start a thread: {error}"));
                        jobs.into_iter().for_each(|work| match work {
                            Work::Request(job) => _ = job.reply.send(Err(error.clone())),
                            Work::Step(_, refusal) => _ = refusal.send(error.clone()),
                            Work::Call(call) => call(Err(error.clone())),
                        });
                        continue;
                    }
                },
            }
            state.lanes_in_use += 1;
        }
        self.hardware.lanes_in_use(state.lanes_in_use);
        changed
    }

    fn free_thread(self: &Arc<Self>, state: &mut DeviceState) -> std::io::Result<Sender<Batch>> {
        if let Some((_, thread)) = state.idle_threads.pop() {
            return Ok(thread);
        }
        let (sender, batches) = mpsc::channel();
        let (device, own) = (self.clone(), sender.clone());
        let thread = thread::Builder::new().name("lane".into()).stack_size(LARGE_STACK_BYTES);
        thread.spawn(move || device.serve(&own, &batches)).map(|_| sender)
    }

    fn serve(self: Arc<Self>, own: &Sender<Batch>, batches: &Receiver<Batch>) {
        let id = thread::current().id();
        loop {
            let Ok((run, jobs)) = batches.recv_timeout(THREAD_IDLE_LIFE) else {
                // If it is no longer listed, a batch is on its way.
                if self.state.lock().idle_threads.extract_if(.., |(idle, _)| *idle == id).count() > 0 {
                    return;
                }
                continue;
            };
            self.hardware.enter_lane();
            let controls = jobs.iter().flat_map(Work::requests).map(|request| request.control.clone()).collect();
            let lane = Arc::new(Mutex::new(Lane { device: self.clone(), run, controls, slice_began: Instant::now() }));
            let mut requests = Vec::with_capacity(jobs.len());
            for work in jobs {
                match work {
                    Work::Request(job) => requests.push(*job),
                    Work::Step(following, _done) => steps::follow(&self, following, lane.clone()),
                    // Dropping the reply's channel reports a panic.
                    Work::Call(call) => _ = catch_unwind(AssertUnwindSafe(|| call(Ok(())))),
                }
            }
            if !requests.is_empty() {
                batch::run(&self, requests, lane.clone());
            }
            self.scratch.settle();
            // The batch's model and arena are idle now.
            self.ledger.wake();

            let lane = lane.lock();
            self.rearrange(|state| {
                state.queues.finish(&lane.run, lane.slice_began.elapsed());
                state.lanes_in_use -= 1;
                // So this thread takes the next batch itself, without sleeping.
                state.idle_threads.push((id, own.clone()));
            });
        }
    }
}

/// Each whole number may be a token, which becomes a row of its own.
fn rows(input: &Tensor) -> usize {
    match input.dtype() {
        DType::I32 | DType::I64 => input.shape().iter().product(),
        _ => input.shape().first().copied().unwrap_or(1),
    }
}

/// A run's hold on a lane.
pub struct Lane {
    device: Arc<Device>,
    run: Run,
    controls: Vec<Control>,
    slice_began: Instant,
}

impl Lane {
    /// Blocks for as long as others have the better claim. Gives the length of the slice if one has ended.
    pub fn offer(&mut self) -> Duration {
        let ran = self.slice_began.elapsed();
        if ran < SLICE {
            return Duration::ZERO;
        }
        self.device.scratch.settle();
        let resumed = self.device.rearrange(|state| {
            state.queues.should_pause(&mut self.run, ran).then(|| {
                let (waker, resumed) = mpsc::channel();
                state.queues.pause(&self.run, waker);
                state.lanes_in_use -= 1;
                resumed
            })
        });
        self.resume(resumed);
        ran
    }

    /// Gives the lane up until [`Self::reacquire_lane`].
    pub fn release_lane(&mut self, is_leading: bool) {
        self.device.rearrange(|state| {
            state.queues.release_lane(&self.run, self.slice_began.elapsed(), is_leading);
            state.lanes_in_use -= 1;
        });
    }

    pub fn reacquire_lane(&mut self, is_leading: bool) {
        let (waker, resumed) = mpsc::channel();
        self.device.rearrange(|state| state.queues.reacquire_lane(&self.run, waker, is_leading));
        self.resume(Some(resumed));
    }

    /// Starts a slice, after waiting for a lane if it has paused.
    fn resume(&mut self, resumed: Option<Receiver<()>>) {
        if let Some(resumed) = resumed {
            while resumed.recv_timeout(PAUSED_CHECK) == Err(RecvTimeoutError::Timeout) {
                if self.controls.iter().all(|control| control.check().is_err()) {
                    self.device.state.lock().queues.hurry(&mut self.run);
                }
            }
            self.device.hardware.enter_lane();
        }
        self.slice_began = Instant::now();
    }
}

/// Frees a request's slot in the queue, or stops its run, if nobody waits for its answer any more.
struct CancelGuard<'a> {
    device: &'a Device,
    model: &'a str,
    control: Control,
    position: Option<Position>,
}

impl Drop for CancelGuard<'_> {
    fn drop(&mut self) {
        if let Some(position) = self.position {
            self.control.cancel();
            // Bound to a name so that the job's tensors are freed after the lock is.
            let _job = self.device.state.lock().queues.withdraw(self.model, position);
        }
    }
}
