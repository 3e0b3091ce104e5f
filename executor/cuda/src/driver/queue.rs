//! A lane, as the runtime sees it during one run of one model.

use std::cell::RefCell;

use millrace_ir::{Error, Plan, Result, View};
use millrace_ops::collective::{Agreement, Group};
use millrace_runtime::{Address, DeviceCall, DeviceOperand, DeviceView, Model, Queue, Request, StretchKey, Workspace};

use super::cache::OpenCache;
use super::communicator::Operation;
use super::exchange::{Endpoint, Exchange};
use super::gpu::{Gpu, Resident};
use super::issuer::Code;
use super::lane::Lane;
use super::pool::Answer;
use super::program::Program;
use crate::paging::Paging;
use crate::{Call, DeviceTensor, Fault, Operand};

pub struct LaneQueue<'a> {
    pub gpu: &'a Gpu,
    pub lane: RefCell<&'a mut Lane>,
    pub program: &'a Program,
    pub code: Code<'a>,
    pub weights: &'a Resident,
    pub plan: &'a Plan,
    pub caches: RefCell<Vec<OpenCache>>,
}

impl LaneQueue<'_> {
    /// Closes the caches before it answers, since an answer may at once bring the next step.
    pub fn run(&self, model: &Model, workspace: &mut Workspace, requests: &[Request], answer: &mut Answer<'_>) {
        let mut failures = Vec::new();
        model.run_on(Some(self), workspace, requests, &mut |position, outcome| {
            // Results come when the GPU has done all its work, but an error may come sooner.
            if outcome.is_ok() {
                self.caches.take();
            }
            match self.caches.borrow().is_empty() {
                true => answer(position, outcome),
                false => failures.push((position, outcome)),
            }
        });
        self.caches.take();
        failures.into_iter().for_each(|(position, outcome)| answer(position, outcome));
    }
}

impl Queue for LaneQueue<'_> {
    fn weights(&self) -> Address {
        self.weights.memory.address
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.lane.borrow_mut().allocate(self.gpu, bytes)
    }

    fn free(&self, address: Address) {
        self.lane.borrow_mut().free(address);
    }

    fn zero(&self, address: Address, bytes: usize) -> Result<()> {
        self.lane.borrow_mut().fill(address, 0, bytes)
    }

    fn upload(&self, from: &[u8], to: Address) -> Result<()> {
        self.lane.borrow_mut().upload(self.gpu, from, to)
    }

    fn download(&self, from: Address, bytes: usize) -> Result<()> {
        self.lane.borrow_mut().download(self.gpu, from, bytes)
    }

    fn open_cache(&self, resident: &millrace_runtime::Resident, operands: &[View<'_>]) -> Result<Address> {
        let page_bytes = self.plan.page_bytes().ok_or_else(|| Error::internal("the plan has no resident values"))?;
        let paging = Paging::new(operands, resident.max_pages())?;
        let cache = OpenCache::new(self.gpu, resident, page_bytes)?;
        let described = cache.describe(self.gpu, &mut self.lane.borrow_mut(), &paging, &self.plan.resident);
        self.caches.borrow_mut().push(cache);
        described
    }

    fn replay(&self, key: StretchKey) -> Result<bool> {
        self.lane.borrow_mut().replay(self.gpu, self.code.hasher().update(&key).finalize().into())
    }

    fn launch(&self, kernel: usize, step: usize, calls: &[DeviceCall<'_>]) -> Result<()> {
        let (kernel, calls) = (&self.program.kernels[kernel], Vec::from_iter(calls.iter().map(call)));
        if self.lane.borrow_mut().add_to_draft(kernel, step as u32, &calls)? {
            return Ok(());
        }
        self.lane.borrow_mut().launch(self.gpu, self.code, kernel, step as u32, &calls)
    }

    fn exchange(&self, kernel: usize, group: &dyn Group, calls: &[DeviceCall<'_>]) -> Result<()> {
        let calls = Vec::from_iter(calls.iter().map(call));
        let operation @ Operation { collective, dtype, .. } = Operation::new(&self.program.kernels[kernel], &calls)?;
        let shapes = calls.iter().map(|call| Ok(&call.tensor(0)?.shape[..])).collect::<Result<Vec<_>>>()?;
        let mut lane = self.lane.borrow_mut();
        let endpoint = Endpoint { gpu: self.gpu, stream: lane.stream()? };
        group.exchange_on_device(collective, dtype, &shapes, &mut Exchange { endpoint, operation })
    }

    fn recall_joint(&self, key: StretchKey) -> Result<bool> {
        Ok(self.lane.borrow_mut().recall_joint(self.code, key))
    }

    fn ready_joint(&self, is_whole: bool) -> Result<bool> {
        self.lane.borrow_mut().ready_joint(self.gpu, self.code, is_whole)
    }

    fn run_joint(&self, group: &dyn Group, shapes: &[&[usize]], digest: [u8; 32]) -> Result<Agreement> {
        self.lane.borrow_mut().run_joint(self.gpu, self.code, group, shapes, digest)
    }

    fn submit(&self, is_whole: bool) -> Result<()> {
        self.lane.borrow_mut().submit(self.gpu, self.code, is_whole)
    }

    fn wait(&self, deliver: &mut dyn FnMut(&[u8])) -> Result<()> {
        self.lane.borrow_mut().wait(self.gpu, deliver)
    }

    fn fault_bytes(&self) -> usize {
        Fault::BYTES
    }

    fn read_fault(&self, record: &[u8]) -> Option<(usize, Error)> {
        Fault::read(record.first_chunk()?).map(|fault| (fault.step as usize, fault.error))
    }
}

fn call<'a>(call: &DeviceCall<'a>) -> Call<'a> {
    let tensor =
        |view: &DeviceView<'_>| DeviceTensor { dtype: view.dtype, shape: view.shape.to_vec(), address: view.address };
    let operand = |operand: &DeviceOperand<'a>| match operand {
        DeviceOperand::Device(view) => Operand::Device(tensor(view)),
        DeviceOperand::Host(view) => Operand::Host(*view),
    };
    Call {
        operands: call.operands.iter().map(|it| it.as_ref().map(operand)).collect(),
        results: call.results.iter().map(tensor).collect(),
        fault: call.fault,
        padded_rows: call.padded_rows,
        cache: call.cache,
    }
}
