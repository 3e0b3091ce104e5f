//! One rank's end of an NCCL communicator.
//!
//! No call to NCCL blocks, and every wait here polls. It ends when the caller's watch or the [`Watchdog`] says so.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_ir::{DType, Error, Result};
use millrace_ops::collective::{Collective, Kind, ThreadWatch, Watch};

use super::context::Context;
use super::joint::History;
use super::nccl::{Comm, Config, Nccl, UniqueId, reduction_code, type_code};
use super::stream::Stream;
use super::watchdog::{Limit, Watchdog};
use crate::command::Address;
use crate::{Call, Lowered};

/// For finding the peers, and for the connections that the first use of each algorithm makes.
pub const CONNECTING: Duration = Duration::from_secs(30);
/// For an exchange, beside the time that its bytes take at the slowest rate.
const EXCHANGING: Duration = Duration::from_secs(10);
const SLOWEST_BYTES_A_SECOND: u64 = 10 << 20;
/// Most exchanges are over by then. A longer one sleeps between polls, for a small part of what it has taken.
const SPIN: Duration = Duration::from_millis(2);

pub struct Communicator {
    nccl: &'static Nccl,
    watchdog: Watchdog,
    pub rank: usize,
    pub ranks: usize,
    pub history: History,
    context: Arc<Context>,
}

/// One request's tensors, or those of several whose rows are merged.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    pub operand: Address,
    pub result: Address,
    /// Of the operand.
    pub bytes: usize,
}

/// One collective, for a batch.
#[derive(Debug)]
pub struct Operation {
    pub collective: Collective,
    pub dtype: DType,
    pub parts: Vec<Buffers>,
}

impl Operation {
    pub fn new(kernel: &Lowered, calls: &[Call<'_>]) -> Result<Self> {
        let (Some(collective), [first, ..]) = (kernel.collective, calls) else {
            return Err(Error::internal("the step is not a collective on the GPU"));
        };
        let buffers = |call: &Call<'_>| {
            let operand = call.tensor(0)?;
            Ok(Buffers { operand: operand.address, result: call.results[0].address, bytes: operand.size_bytes() })
        };
        Ok(Self { collective, dtype: first.tensor(0)?.dtype, parts: calls.iter().map(buffers).collect::<Result<_>>()? })
    }

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.bytes).sum()
    }
}

impl Communicator {
    /// The context must be bound.
    pub fn new(
        context: &Arc<Context>,
        id: UniqueId,
        (rank, ranks): (usize, usize),
        lasts: ThreadWatch,
        watch: &mut Watch<'_>,
    ) -> Result<Self> {
        let nccl = Nccl::get()?;
        let watchdog = Watchdog::new(nccl, context.clone(), lasts, |raw| {
            // SAFETY: both pointers are to live values, and NCCL copies the configuration.
            let status =
                unsafe { (nccl.comm_init)(raw, ranks as c_int, id, rank as c_int, &mut Config::non_blocking()) };
            nccl.check("ncclCommInitRankConfig", status).map(drop)
        })?;
        let mut this = Self { nccl, watchdog, rank, ranks, history: History::default(), context: context.clone() };
        let limit = this.limit(CONNECTING);
        let joined = poll(watch, || this.is_settled());
        drop(limit);
        joined.map_err(|error| this.abort(error)).map(|()| this)
    }

    /// Waits for the stream, exchanges, and waits for that.
    pub fn exchange(&mut self, stream: &Stream, operation: &Operation, watch: &mut Watch<'_>) -> Result<()> {
        if operation.bytes() == 0 {
            return Ok(());
        }
        let outcome = stream.wait().and_then(|()| {
            let connecting = self.limit(CONNECTING);
            self.enqueue(stream, operation, watch)?;
            drop(connecting);
            let _limit = self.limit(self.patience_for(operation.bytes()));
            self.wait_for(stream, watch)
        });
        outcome.map_err(|error| self.abort(error))
    }

    pub fn patience_for(&self, bytes: usize) -> Duration {
        EXCHANGING + Duration::from_secs((bytes * self.ranks) as u64 / SLOWEST_BYTES_A_SECOND)
    }

    pub fn limit(&self, patience: Duration) -> Limit<'_> {
        self.watchdog.limit(patience)
    }

    /// Puts a collective on the stream. A thread of NCCL's launches it, and this waits for that thread and not the GPU.
    ///
    /// Its buffers must last until [`Self::wait_for`] has succeeded, or the stream has been waited for after an abort.
    pub fn enqueue(&self, stream: &Stream, operation: &Operation, watch: &mut Watch<'_>) -> Result<()> {
        if operation.bytes() == 0 {
            return Ok(());
        }
        self.watchdog.with(|comm| self.call(comm, stream, operation))?;
        poll(watch, || self.is_settled())
    }

    /// An abort ends kernels early, so an idle stream counts only if there has been none.
    pub fn wait_for(&self, stream: &Stream, watch: &mut Watch<'_>) -> Result<()> {
        poll(watch, || stream.is_idle().and_then(|is_idle| self.is_settled().map(|_| is_idle)))
    }

    fn call(&self, comm: Comm, stream: &Stream, operation: &Operation) -> Result<()> {
        let (nccl, stream, kind) = (self.nccl, stream.raw(), operation.collective.kind);
        let &Operation { dtype, ref parts, .. } = operation;
        let element = if kind.reduction().is_some() { dtype } else { DType::U8 };
        let code = type_code(element).ok_or_else(|| Error::internal(format!("NCCL cannot reduce {dtype}")))?;
        let op = kind.reduction().map_or(0, reduction_code);
        let check = |status| nccl.check(kind.name(), status).map(drop);
        // SAFETY: the buffers have the sizes that the kind implies, and outlive the wait or the abort that follows.
        let add = |&Buffers { operand, result, bytes }: &Buffers| unsafe {
            let (count, share) = (bytes / element.size(), bytes / element.size() / self.ranks);
            match kind {
                Kind::AllReduce { .. } => check((nccl.all_reduce)(operand, result, count, code, op, comm, stream)),
                Kind::AllGather { .. } => check((nccl.all_gather)(operand, result, count, code, comm, stream)),
                Kind::ReduceScatter { .. } => {
                    check((nccl.reduce_scatter)(operand, result, share, code, op, comm, stream))
                }
                Kind::Broadcast { root } => {
                    check((nccl.broadcast)(operand, result, count, code, root as c_int, comm, stream))
                }
                Kind::AllToAll { .. } => (0..self.ranks).try_for_each(|peer| {
                    let offset = (peer * share) as Address;
                    check((nccl.send)(operand + offset, share, code, peer as c_int, comm, stream))?;
                    check((nccl.recv)(result + offset, share, code, peer as c_int, comm, stream))
                }),
            }
        };
        // SAFETY: the group is ended on this thread, whatever happens inside it.
        check(unsafe { (nccl.group_start)() })?;
        let added = parts.iter().filter(|part| part.bytes > 0).try_for_each(add);
        // SAFETY: as above.
        added.and(check(unsafe { (nccl.group_end)() }))
    }

    fn is_settled(&self) -> Result<bool> {
        // SAFETY: the watchdog lends it only while it is live, and to one thread.
        self.watchdog.with(|comm| unsafe { self.nccl.is_settled(comm) })
    }

    /// Ends its kernels too, so that their stream can be waited for again. It gives the first reason.
    pub fn abort(&mut self, why: Error) -> Error {
        let first = self.watchdog.fail(why);
        self.history = History::default();
        self.watchdog.join();
        first
    }
}

impl Drop for Communicator {
    /// A group may be dropped on any thread, and destroying graphs takes a while.
    fn drop(&mut self) {
        if !self.history.is_empty() {
            let (history, context) = (std::mem::take(&mut self.history), self.context.clone());
            let _ = std::thread::Builder::new().spawn(move || {
                let _ = context.bind();
                drop(history);
            });
        }
    }
}

fn poll(watch: &mut Watch<'_>, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        match start.elapsed() {
            waited if waited < SPIN => std::thread::yield_now(),
            waited => {
                watch()?;
                std::thread::sleep((waited / 32).min(10 * SPIN));
            }
        }
    }
    Ok(())
}
