//! What the runtime asks of a device that has memory of its own.

use std::sync::Arc;

use millrace_ir::{DType, Error, Op, Result, Value, View};
use millrace_ops::collective::{Agreement, Group};

use crate::{Packing, Resident};

/// A place in a device's memory.
pub type Address = u64;

/// Builds the kernels of one plan.
pub trait DeviceBackend {
    fn prepare(&mut self, op: &Op, operands: &[Option<&Value>]) -> Result<DeviceKernel>;
}

pub struct DeviceKernel {
    /// The back end's own number, which [`Queue::launch`] is given.
    pub id: usize,
    pub packing: Option<Arc<dyn Packing>>,
    /// Whether its launches repeat only if its rows and addresses do. It is then offered [`DeviceCall::padded_rows`].
    pub pads_rows: bool,
}

/// A packed operand has its own shape and the packed bytes.
#[derive(Clone, Copy, Debug)]
pub struct DeviceView<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub address: Address,
}

#[derive(Clone, Copy, Debug)]
pub enum DeviceOperand<'a> {
    Device(DeviceView<'a>),
    Host(View<'a>),
}

/// A step's work for one request, or for the rows of several that are merged. Some result is not empty.
#[derive(Debug)]
pub struct DeviceCall<'a> {
    pub operands: Vec<Option<DeviceOperand<'a>>>,
    pub results: Vec<DeviceView<'a>>,
    /// The record in which a kernel fails this request.
    pub fault: Address,
    /// For a kernel that pads: how many rows its results, and its operands that are not constant, have room for. The
    /// rows beyond their own hold anything, and may be overwritten.
    pub padded_rows: Option<usize>,
    /// For a step that writes a resident value, what [`Queue::open_cache`] gave.
    pub cache: Option<Address>,
}

/// Names a stretch of launches. With one model, equal keys mean equal calls.
pub type StretchKey = [u8; 32];

/// Work for a device that holds one model's weights and kernels. It runs in order, while the host goes on.
pub trait Queue {
    /// Where [`crate::Model::device_weights`] are.
    fn weights(&self) -> Address;

    /// The memory is dirty. A debug build must fill it with [`crate::poison::BYTE`].
    fn allocate(&self, bytes: usize) -> Result<Address>;

    /// Work that is already enqueued may still use the memory.
    fn free(&self, address: Address);

    fn zero(&self, address: Address, bytes: usize) -> Result<()>;

    /// `from` is free to change once this returns.
    fn upload(&self, from: &[u8], to: Address) -> Result<()>;

    /// The bytes arrive with the next [`Self::wait`].
    fn download(&self, from: Address, bytes: usize) -> Result<()>;

    /// Readies a cache for this run, given the host operands that all the steps which write it share. Those steps must
    /// take nothing else from them but their shapes. It gives an address that describes the cache to the kernels.
    fn open_cache(&self, _resident: &Resident, _operands: &[View<'_>]) -> Result<Address> {
        Err(Error::internal("the device keeps no resident values"))
    }

    /// Offers to skip a stretch of launches. `true` if the queue has enqueued them all from memory. Otherwise they
    /// follow, and then [`Self::submit`].
    fn replay(&self, key: StretchKey) -> Result<bool>;

    /// `step` is what a fault will name. After an error the calls may be launched again, apart.
    fn launch(&self, kernel: usize, step: usize, calls: &[DeviceCall<'_>]) -> Result<()>;

    /// Runs a collective, outside any stretch, with a call for each of the group's requests, even if it is empty.
    fn exchange(&self, _kernel: usize, _group: &dyn Group, _calls: &[DeviceCall<'_>]) -> Result<()> {
        Err(Error::internal("the device has no collectives"))
    }

    /// Begins a *joint* stretch, which has collectives. `true` if the queue has it ready. Otherwise its launches
    /// follow, with those of the collectives, and then [`Self::ready_joint`]. None of them is enqueued.
    fn recall_joint(&self, _key: StretchKey) -> Result<bool> {
        Err(Error::internal("the device has no collectives"))
    }

    /// Whether the stretch is ready. If not, because it is not whole or memory has moved, it must be begun again.
    fn ready_joint(&self, _is_whole: bool) -> Result<bool> {
        Err(Error::internal("the device has no collectives"))
    }

    /// Offers the stretch that is ready to the other ranks, as [`Group::run_stretch`].
    fn run_joint(&self, _group: &dyn Group, _shapes: &[&[usize]], _digest: [u8; 32]) -> Result<Agreement> {
        Err(Error::internal("the device has no collectives"))
    }

    /// Starts anything that was held back, and ends a stretch. It may be replayed only if it `is_whole`.
    fn submit(&self, is_whole: bool) -> Result<()>;

    /// Waits for all the work, and hands over each download in turn.
    fn wait(&self, deliver: &mut dyn FnMut(&[u8])) -> Result<()>;

    /// The size of a fault record, a multiple of its alignment. Zeros mean no fault.
    fn fault_bytes(&self) -> usize;

    /// The step that a record names, and its error.
    fn read_fault(&self, record: &[u8]) -> Option<(usize, Error)>;
}
