//! A loaded plan: the global scope that every run shares.

use std::cell::RefCell;
use std::sync::Arc;

use bytes::Bytes;
use millrace_ir::{Block, Error, ErrorKind, Plan, Result, Step, Tensor, ValueId};

use crate::prepared::PreparedBlock;
use crate::run::{Call, run_block};
use crate::{Queue, Request, Workspace};

pub struct Model {
    pub(crate) plan: Arc<Plan>,
    pub(crate) root: PreparedBlock,
    /// By `ConstId`. One that is read only in a packed layout has no tensor.
    pub(crate) constants: Vec<Option<Tensor>>,
    pub(crate) weights: Bytes,
    /// By `ConstId`, where the device's weights hold it in its own layout.
    pub(crate) device_constants: Vec<Option<usize>>,
    pub(crate) device_weights: Bytes,
}

impl Model {
    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// The part of the weights that a device must hold, from an address that is a multiple of 256.
    pub fn device_weights(&self) -> &[u8] {
        &self.device_weights
    }

    /// Checks inputs and the names of outputs against the signature. No names means all outputs.
    pub fn request(&self, inputs: Vec<(String, Tensor)>, outputs: &[String]) -> Result<Request> {
        Request::new(&self.plan, inputs, outputs)
    }

    /// Runs requests that were checked against this plan or its outline, as one batch, and answers each exactly once, by its position.
    /// A request that fails is answered at once, and the others go on.
    pub fn run(
        &self,
        workspace: &mut Workspace,
        requests: &[Request],
        answer: &mut dyn FnMut(usize, Result<Vec<Tensor>>),
    ) {
        self.run_on(None, workspace, requests, answer);
    }

    /// As [`Self::run`], with the queue that takes the plan's regions on a device. It is left with no work.
    pub fn run_on(
        &self,
        queue: Option<&dyn Queue>,
        workspace: &mut Workspace,
        requests: &[Request],
        answer: &mut dyn FnMut(usize, Result<Vec<Tensor>>),
    ) {
        debug_assert!(
            requests.iter().all(|request| request.plan.inputs == self.plan.inputs),
            "a request for another plan"
        );
        workspace.begin();
        let calls = requests.iter().enumerate().map(|(position, request)| Call {
            position,
            feeds: request.feeds.iter().map(|feed| feed.as_ref().map(Tensor::view)).collect(),
            fetches: &request.fetches,
            control: &request.control,
            resident: request.resident.as_deref(),
        });
        let root = Site { model: self, block: &self.plan.root, prepared: &self.root, queue };
        run_block(root, &RefCell::new(workspace), &calls.collect::<Vec<_>>(), answer);
    }
}

/// A block of a model, and the device that it runs with.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub model: &'a Model,
    pub block: &'a Block,
    pub prepared: &'a PreparedBlock,
    pub queue: Option<&'a dyn Queue>,
}

impl<'a> Site<'a> {
    pub fn base(self, value: ValueId) -> ValueId {
        self.prepared.bases[value.index()]
    }

    pub fn constant(self, value: ValueId) -> Option<&'a Tensor> {
        self.model.constants[self.block.value(value).constant?.index()].as_ref()
    }

    /// Says which step failed, and on what (E13).
    pub fn blame<'s>(self, step: &Step, shape_of: impl Fn(ValueId) -> Option<&'s [usize]>, error: Error) -> Error {
        let kind = match error.kind {
            ErrorKind::DeadlineExceeded | ErrorKind::Cancelled | ErrorKind::Unavailable => return error,
            ErrorKind::InvalidProgram | ErrorKind::Unsupported => ErrorKind::ExecutionFailed,
            kind => kind,
        };
        let describe = |value| Some(format!("{} {:?}", self.block.fact(value).dtype, shape_of(value)?));
        let operands: Vec<_> = step.operands().take(6).filter_map(describe).collect();
        let on = if operands.is_empty() || !step.blocks.is_empty() {
            String::new()
        } else {
            format!(" on {}", operands.join(", "))
        };
        Error::new(kind, format!("{}{on}: {}", step.label(), error.message))
    }
}
