//! A version with several ranks, as the node that a client has reached sees it.

use std::sync::Arc;

use millrace_collectives::member::{Done, Group, Hold, Member};
use millrace_runtime::Request;

use super::Cluster;
use crate::catalog::Version;
use crate::error::{Code, Error, Result};
use crate::loading::Loaded;
use crate::memory::Charge;
use crate::runner::RunParams;
use crate::scheduler::{Finished, QueueSlot, work_of};

/// A request that finds its group's epoch over has not been run, and is tried in the next.
const MAX_EPOCHS_TRIED: usize = 3;

/// Each version has a group of its own. The digest tells it from its namesake in a database that was restored.
pub(super) fn group_key(version: &Version) -> String {
    format!("{}/{}/{}", version.model, version.number, &version.content.digest().as_str()["sha256:".len()..][..12])
}

fn cannot_run(version: &Version, why: impl Into<Error>) -> Error {
    why.into().within(format_args!("{version} cannot run on its {} ranks", version.settings.ranks))
}

impl Cluster {
    fn member(&self, version: &Version) -> Result<&Member> {
        let alone = || Code::Unavailable.error("this server was started without --sidecar, so it is alone");
        self.member.as_ref().ok_or_else(|| cannot_run(version, alone()))
    }

    async fn group(&self, version: &Arc<Version>) -> Result<Arc<Group>> {
        let group = self.member(version)?.group(&group_key(version), version.settings.ranks).await;
        let group = group.map_err(|error| cannot_run(version, error))?;
        group.kept.get_or_init(|| Box::new(version.clone()));
        Ok(group)
    }

    /// Fails while too few devices are live for the version.
    pub fn check_ranks(&self, version: &Version) -> Result<()> {
        match version.settings.ranks {
            1 => Ok(()),
            ranks => self.member(version)?.check_size(ranks).map_err(|error| cannot_run(version, error)),
        }
    }

    /// Loads a version wherever its requests will run, so that the first of them need not wait.
    pub async fn make_resident(&self, version: &Arc<Version>) -> Result<()> {
        let loaded = version.load(&self.loader).await?;
        match version.settings.ranks {
            1 => self.loader.reload(&loaded).await.map(drop),
            _ => self.group(version).await?.prepare().await.map_err(|error| cannot_run(version, error)),
        }
    }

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

    async fn admit_outputs(&self, bytes: usize, overdraft: usize) -> millrace_ir::Result<Hold> {
        let mut charge = self.ledger.nothing();
        charge.allow_overdraft(overdraft);
        charge.grow(bytes, "the request's outputs").await.map_err(super::host::for_peers)?;
        Ok(Box::new(charge))
    }
}
