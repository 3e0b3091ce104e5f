//! One rank's end of an NCCL communicator.
//!
//! NCCL's kernels wait for their peers for ever, so nothing here blocks on one. The caller's thread is the watchdog: it
//! polls, and aborts the communicator at an error, at a deadline, or when its watch says so.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_ir::{DType, Error, Result};
use millrace_ops::collective::{Kind, Watch};

use super::context::Context;
use super::nccl::{Comm, Config, Nccl, UniqueId, reduction_code, type_code, unavailable};
use super::stream::Stream;
use crate::command::Address;

/// For finding the peers, and for the connections that the first use of each algorithm makes.
const CONNECTING: Duration = Duration::from_secs(30);
/// For an exchange, beside the time that its bytes take at the slowest rate.
const EXCHANGING: Duration = Duration::from_secs(10);
const SLOWEST_BYTES_A_SECOND: u64 = 10 << 20;
/// Most exchanges are over by then. A longer one sleeps between polls, for a small part of what it has taken.
const SPIN: Duration = Duration::from_millis(2);

pub struct Communicator {
    nccl: &'static Nccl,
    /// Null once it is aborted.
    raw: Comm,
    pub rank: usize,
    pub ranks: usize,
    context: Arc<Context>,
}

// SAFETY: any one thread at a time may use a communicator.
unsafe impl Send for Communicator {}

/// One request's tensors.
#[derive(Clone, Copy)]
pub struct Buffers {
    pub operand: Address,
    pub result: Address,
    /// Of the operand.
    pub bytes: usize,
}

impl Communicator {
    /// The context must be bound.
    pub fn new(context: &Arc<Context>, id: UniqueId, rank: usize, ranks: usize, watch: &mut Watch<'_>) -> Result<Self> {
        let nccl = Nccl::get()?;
        let mut this = Self { nccl, raw: null_mut(), rank, ranks, context: context.clone() };
        // SAFETY: both pointers are to live values, and NCCL copies the configuration.
        let status =
            unsafe { (nccl.comm_init)(&mut this.raw, ranks as c_int, id, rank as c_int, &mut Config::non_blocking()) };
        let joined = nccl.check("ncclCommInitRankConfig", status).and_then(|_| this.settle(watch));
        joined.inspect_err(|_| this.abort()).map(|()| this)
    }

    /// Waits for the stream, exchanges, and waits for that.
    pub fn exchange(
        &mut self,
        stream: &Stream,
        (kind, dtype): (Kind, DType),
        parts: &[Buffers],
        watch: &mut Watch<'_>,
    ) -> Result<()> {
        let bytes: usize = parts.iter().map(|part| part.bytes).sum();
        if bytes == 0 {
            return Ok(());
        }
        let patience = EXCHANGING + Duration::from_secs((bytes * self.ranks) as u64 / SLOWEST_BYTES_A_SECOND);
        let outcome = stream.wait().and_then(|()| {
            self.enqueue(stream, kind, dtype, parts)?;
            self.settle(watch)?;
            poll(patience, watch, || Ok(stream.is_idle()? || self.is_settled().map(|_| false)?))?;
            self.is_settled().map(drop)
        });
        outcome.inspect_err(|_| self.abort())
    }

    fn enqueue(&self, stream: &Stream, kind: Kind, dtype: DType, parts: &[Buffers]) -> Result<()> {
        let (nccl, comm, stream) = (self.nccl, self.live()?, stream.raw());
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

    fn live(&self) -> Result<Comm> {
        Some(self.raw).filter(|raw| !raw.is_null()).ok_or_else(|| unavailable("NCCL has been aborted"))
    }

    /// Whether the last call has done its work on the host. It fails if anything has since the start.
    fn is_settled(&self) -> Result<bool> {
        let mut state = 0;
        // SAFETY: the communicator is live, and the pointer is to a status.
        self.nccl.check("ncclCommGetAsyncError", unsafe { (self.nccl.comm_state)(self.live()?, &mut state) })?;
        self.nccl.check("NCCL", state)
    }

    fn settle(&self, watch: &mut Watch<'_>) -> Result<()> {
        poll(CONNECTING, watch, || self.is_settled())
    }

    /// Ends its kernels too, so that their stream can be waited for again.
    pub fn abort(&mut self) {
        if let Ok(raw) = self.live() {
            self.raw = null_mut();
            // SAFETY: it was live, and is not used again.
            unsafe { (self.nccl.comm_abort)(raw) };
        }
    }
}

impl Drop for Communicator {
    /// Destroying it would wait for the peers. Even aborting takes a while, and a group may be dropped on any thread.
    fn drop(&mut self) {
        if self.live().is_ok() {
            let raw = std::mem::replace(&mut self.raw, null_mut());
            let last = Self { raw, context: self.context.clone(), ..*self };
            let mut last = std::mem::ManuallyDrop::new(last);
            let _ = std::thread::Builder::new().name("nccl-abort".into()).spawn(move || {
                last.abort();
                drop(std::mem::ManuallyDrop::into_inner(last));
            });
        }
    }
}

fn poll(patience: Duration, watch: &mut Watch<'_>, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        match start.elapsed() {
            waited if waited < SPIN => std::thread::yield_now(),
            waited if waited < patience => {
                watch()?;
                std::thread::sleep((waited / 32).min(10 * SPIN));
            }
            _ => return Err(unavailable(format!("NCCL did not finish in {} s", patience.as_secs()))),
        }
    }
    Ok(())
}
