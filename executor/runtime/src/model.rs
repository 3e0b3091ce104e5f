//! A loaded plan: the global scope that every run shares.

use std::cell::RefCell;
use std::sync::Arc;

use bytes::Bytes;
use millrace_ir::{Block, Error, ErrorKind, Plan, Result, Step, Tensor, ValueId, heap};

use crate::prepared::PreparedBlock;
use crate::run::{Call, run_block};
use crate::{Queue, Request, Unload, Workspace};

pub struct Model {
    pub(crate) plan: Arc<Plan>,
    pub(crate) root: PreparedBlock,
    /// By `ConstId`. One that is read only in a packed layout has no tensor.
    pub(crate) constants: Vec<Option<Tensor>>,
    pub(crate) weights: Bytes,
    /// The host's sections, which are within `weights` or within those of another plan.
    pub(crate) sections: Vec<Bytes>,
    /// The size of the other plans' weights that this keeps.
    pub(crate) borrowed_len: usize,
    /// Where each of the device's sections starts.
    pub(crate) device_sections: Vec<usize>,
    /// By `ConstId`, where the device's weights hold it in its own layout.
    pub(crate) device_constants: Vec<Option<usize>>,
    pub(crate) device_weights: Bytes,
    pub(crate) unload: Option<Box<Unload<'static>>>,
}

impl Model {
    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// The part of the weights that a device must hold, from an address that is a multiple of 256.
    pub fn device_weights(&self) -> &[u8] {
        &self.device_weights
    }

    /// Hands over [`Self::device_weights`] in parts, each with its offset, so that their pages do not pile up.
    pub fn read_device_weights(&self, mut take: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        let start = self.weights.len() - self.device_weights.len();
        let mut parts = (0..).step_by(heap::MAPPED_BYTES).zip(self.device_weights.chunks(heap::MAPPED_BYTES));
        parts.try_for_each(|(offset, part)| {
            let taken = take(offset, part);
            self.unload.iter().for_each(|unload| unload(start + offset..start + offset + part.len()));
            taken
        })
    }

    /// What its weights keep of the host's memory.
    pub fn host_weights_len(&self) -> usize {
        self.borrowed_len + self.weights.len() - self.unload.as_ref().map_or(0, |_| self.device_weights.len())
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
