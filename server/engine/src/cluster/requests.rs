//! A version with several ranks, as the node that a client has reached sees it.

use std::sync::Arc;

use millrace_collectives::member::{Busy, Done, Group, Hold, Work};
use millrace_runtime::Request;

use super::Cluster;
use super::groups::cannot_run;
use crate::catalog::Version;
use crate::error::{Code, Error, Result};
use crate::loading::Loaded;
use crate::memory::Charge;
use crate::runner::{RunParams, traceparent_for_ranks};
use crate::scheduler::{Finished, QueueSlot, work_of};
use crate::trace::Span;

/// A request that finds its group's epoch over has not been run, and is tried in the next.
const MAX_EPOCHS_TRIED: usize = 3;

/// Has the request's next try, and other requests, avoid a group that could not serve it.
fn blame<T>(group: &Group, outcome: Result<T>) -> Result<T> {
    if outcome.as_ref().is_err_and(|error| error.code == Code::Unavailable) {
        group.note_failure();
    }
    outcome
}

impl Cluster {
    /// Runs a request here if this node is rank 0, and otherwise passes it there.
    pub(crate) async fn run_on_ranks(
        &self,
        version: &Arc<Version>,
        loaded: &Arc<Loaded>,
        slot: QueueSlot,
        (request, inputs): (Request, &mut Charge),
        params: RunParams,
    ) -> Result<Finished> {
        for _ in 0..MAX_EPOCHS_TRIED {
            let mut group = inputs.while_waiting(self.group(version)).await?;
            if request.control.profile.is_some() {
                group = self.groups(version).await?.into_iter().find(|group| group.is_here(0)).unwrap_or(group);
            }
            if group.is_here(0) {
                let _busy = Busy::new(&group);
                let run = self.runner.run(version, loaded, slot, (request, inputs), params, Some(group.clone()));
                return blame(&group, run.await);
            }
            if request.control.profile.is_some() {
                let node = group.node(0);
                return Err(Error::invalid(format!("ask the node that is rank 0 of {version}; its sidecar is {node}")));
            }
            let traceparents = Vec::from_iter(traceparent_for_ranks(&slot));
            let work = Work { traceparents, ..work_of(&request, params.priority, params.deadline) };
            // Rank 0 does not say when it begins.
            Span::current().note_run_began();
            let admit = |bytes| self.admit_outputs(bytes, params.overdraft);
            let done = inputs.while_waiting(group.pass_on(&work, admit)).await.map_err(Error::from);
            if let Some(Done { outputs, ran, memory }) = blame(&group, done)? {
                let charge = *memory.and_then(|memory| memory.downcast().ok()).expect("it is what was admitted");
                return Ok(Finished { outputs, charge, queued: params.arrived.elapsed().saturating_sub(ran), ran });
            }
        }
        Err(cannot_run(version, Code::Unavailable.error("its group keeps changing; try again shortly")))
    }

    pub(super) async fn admit_outputs(&self, bytes: usize, overdraft: usize) -> millrace_ir::Result<Hold> {
        let mut charge = self.ledger.nothing();
        charge.allow_overdraft(overdraft);
        charge.grow(bytes, "the request's outputs").await.map_err(super::host::for_peers)?;
        Ok(Box::new(charge))
    }
}
