//! A lane, as the runtime sees it during one run of one model.

use std::cell::RefCell;

use millrace_ir::{Error, Result};
use millrace_ops::collective::Group;
use millrace_runtime::{Address, DeviceCall, DeviceOperand, DeviceView, Queue};

use super::communicator::Buffers;
use super::exchange::Exchange;
use super::gpu::{Gpu, Resident};
use super::issuer::Code;
use super::lane::Lane;
use super::program::Program;
use crate::{Call, DeviceTensor, Fault, Operand};

pub struct LaneQueue<'a> {
    pub gpu: &'a Gpu,
    pub lane: RefCell<&'a mut Lane>,
    pub program: &'a Program,
    pub code: Code<'a>,
    pub weights: &'a Resident,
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
        self.lane.borrow_mut().zero(address, bytes)
    }

    fn upload(&self, from: &[u8], to: Address) -> Result<()> {
        self.lane.borrow_mut().upload(self.gpu, from, to)
    }

    fn download(&self, from: Address, bytes: usize) -> Result<()> {
        self.lane.borrow_mut().download(self.gpu, from, bytes)
    }

    fn replay(&self, mut key: Vec<u64>) -> Result<bool> {
        key.extend([self.program.serial, self.weights.serial, self.code.precision as u64]);
        self.lane.borrow_mut().replay(key)
    }

    fn launch(&self, kernel: usize, step: usize, calls: &[DeviceCall<'_>]) -> Result<()> {
        let (kernel, mut lane) = (&self.program.kernels[kernel], self.lane.borrow_mut());
        let calls: Vec<_> = calls.iter().map(call).collect();
        let scratch = lane.scratch(self.gpu, self.code, kernel.scratch_bytes(&calls)?)?;
        lane.enqueue(self.code, kernel.commands(&calls, step as u32, scratch)?)
    }

    fn exchange(&self, kernel: usize, group: &dyn Group, calls: &[DeviceCall<'_>]) -> Result<()> {
        let tensors = calls.iter().map(|call| match (&call.operands[..], &call.results[..]) {
            ([Some(DeviceOperand::Device(operand))], [result]) => Some((*operand, result.address)),
            _ => None,
        });
        let tensors: Option<Vec<_>> = tensors.collect();
        let (Some(collective), Some(tensors @ [(DeviceView { dtype, .. }, _), ..])) =
            (self.program.kernels[kernel].collective, tensors.as_deref())
        else {
            return Err(Error::internal("the step is not a collective on the GPU"));
        };
        let buffers = |(operand, result): &(DeviceView<'_>, Address)| {
            let bytes = operand.shape.iter().product::<usize>() * dtype.size();
            Buffers { operand: operand.address, result: *result, bytes }
        };
        let (mut lane, parts) = (self.lane.borrow_mut(), tensors.iter().map(buffers).collect());
        let mut exchange =
            Exchange { gpu: self.gpu, stream: lane.stream()?, kind: collective.kind, dtype: *dtype, parts };
        let shapes: Vec<_> = tensors.iter().map(|(operand, _)| operand.shape).collect();
        group.exchange_on_device(collective, *dtype, &shapes, &mut exchange)
    }

    fn submit(&self, is_whole: bool) -> Result<()> {
        self.lane.borrow_mut().submit(self.code, is_whole)
    }

    fn wait(&self, deliver: &mut dyn FnMut(&[u8])) -> Result<()> {
        self.lane.borrow_mut().wait(deliver)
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
    }
}
