//! Lowers the stretches that have collectives, and takes all the memory that they need before any rank starts one.

use std::sync::Arc;

use millrace_ir::{Error, Result};
use millrace_ops::collective::{Agreement, Group};
use millrace_runtime::StretchKey;

use super::Lane;
use crate::driver::communicator::Operation;
use crate::driver::exchange::Endpoint;
use crate::driver::gpu::Gpu;
use crate::driver::issuer::Code;
use crate::driver::joint::{JointRun, JointStretch};
use crate::driver::recent::Recent;
use crate::{Call, Command, Lowered};

/// Of the stretches that are kept lowered. Each counts as having some more.
const MOST_COMMANDS: usize = 1 << 14;
const COMMANDS_OF_ENTRY: usize = 8;

struct Draft {
    key: StretchKey,
    commands: Vec<Command>,
    /// Each with the number of commands before it.
    collectives: Vec<(usize, Operation)>,
    scratch_bytes: usize,
}

pub struct Drafts {
    open: Option<Draft>,
    ready: Option<Arc<JointStretch>>,
    recent: Recent<Arc<JointStretch>>,
    begun: u64,
}

impl Drafts {
    pub fn new() -> Self {
        Self { open: None, ready: None, recent: Recent::new(), begun: 0 }
    }
}

impl Lane {
    /// Differs once the lane's memory has moved.
    fn at_addresses(&self, code: Code<'_>, key: &StretchKey) -> StretchKey {
        let words = [self.graphs.serial, self.scratch().0, self.table.address()];
        code.hasher().update(bytemuck::bytes_of(&words)).update(key).finalize().into()
    }

    pub fn recall_joint(&mut self, code: Code<'_>, key: StretchKey) -> bool {
        let (key, drafts) = (self.at_addresses(code, &key), &mut self.drafts);
        drafts.begun += 1;
        drafts.ready = drafts.recent.touch(&key, drafts.begun).map(|(stretch, _)| stretch.clone());
        let draft = || Draft { key, commands: Vec::new(), collectives: Vec::new(), scratch_bytes: 0 };
        drafts.open = drafts.ready.is_none().then(draft);
        drafts.ready.is_some()
    }

    /// `false` if no joint stretch is being lowered.
    pub fn add_to_draft(&mut self, kernel: &Lowered, step: u32, calls: &[Call<'_>]) -> Result<bool> {
        let scratch = self.scratch().0;
        let Some(draft) = &mut self.drafts.open else { return Ok(false) };
        if kernel.collective.is_some() {
            // There are none once its requests have all failed, and then the draft is not kept.
            let operation = (!calls.is_empty()).then(|| Operation::new(kernel, calls)).transpose()?;
            draft.collectives.extend(operation.map(|operation| (draft.commands.len(), operation)));
        } else {
            let (commands, scratch_bytes) = kernel.commands(calls, step, scratch)?;
            draft.commands.extend(commands);
            draft.scratch_bytes = draft.scratch_bytes.max(scratch_bytes);
        }
        Ok(true)
    }

    pub fn ready_joint(&mut self, gpu: &Gpu, code: Code<'_>, is_whole: bool) -> Result<bool> {
        let Some(draft) = self.drafts.open.take().filter(|_| is_whole) else { return Ok(false) };
        if draft.scratch_bytes > self.scratch().1 {
            return self.grow_scratch(gpu, code, draft.scratch_bytes).map(|()| false);
        }
        let size = COMMANDS_OF_ENTRY + draft.commands.len() + draft.collectives.len();
        let (stretch, drafts) = (Arc::new(JointStretch::new(draft.commands, draft.collectives)?), &mut self.drafts);
        drafts.recent.insert(draft.key, size, drafts.begun, stretch.clone());
        drafts.recent.trim(MOST_COMMANDS);
        drafts.ready = Some(stretch);
        Ok(true)
    }

    /// It returns with the stream idle, so no other wait on this lane depends on a peer.
    pub fn run_joint(
        &mut self,
        gpu: &Gpu,
        code: Code<'_>,
        group: &dyn Group,
        shapes: &[&[usize]],
        digest: [u8; 32],
    ) -> Result<Agreement> {
        let stretch = self.drafts.ready.take().ok_or_else(|| Error::internal("no joint stretch is ready"))?;
        self.write_table(gpu, &stretch.table)?;
        let (outline, table) = (self.at_addresses(code, &stretch.outline), self.table.address());
        let Self { stream, issuer, .. } = self;
        let issue = &mut |commands: &[Command]| issuer.issue(stream, code, table, commands);
        let mut run = JointRun { endpoint: Endpoint { gpu, stream }, issue, stretch: &stretch, outline, failure: None };
        let agreement = group.run_stretch(shapes, digest, &mut run);
        run.failure.map_or(Ok(agreement), Err)
    }
}
