//! A version with several ranks, as the node that a client has reached sees it.

use std::sync::Arc;

use millrace_collectives::member::{Done, Hold};
use millrace_runtime::Request;

use super::Cluster;
use super::groups::cannot_run;
use crate::catalog::Version;
use crate::error::{Code, Error, Result};
use crate::loading::Loaded;
use crate::memory::Charge;
use crate::runner::RunParams;
use crate::scheduler::{Finished, QueueSlot, work_of};

/// A request that finds its group's epoch over has not been run, and is tried in the next.
const MAX_EPOCHS_TRIED: usize = 3;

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
            let group = self.group(version).await?;
            if group.is_here(0) {
                return self.runner.run(version, loaded, slot, (request, inputs), params, Some(group)).await;
            }
            if request.control.profile.is_some() {
                let node = group.node(0);
                return Err(Error::invalid(format!("ask the node that is rank 0 of {version}; its sidecar is {node}")));
            }
            let work = work_of(&request, params.priority, params.deadline);
            let admit = |bytes| self.admit_outputs(bytes, params.overdraft);
            if let Some(Done { outputs, ran, memory }) = inputs.while_waiting(group.pass_on(&work, admit)).await? {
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
