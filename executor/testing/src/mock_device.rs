//! A device that is a thread with memory of its own, on which operators are evaluated plainly.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use millrace_compiler::{Options, compile};
use millrace_ir::{Device, Error, Op, Plan, Program, Result, Speeds, Target, Tensor, Value, byte_size};
use millrace_runtime::{
    Address, Backend, DeviceBackend, DeviceCall, DeviceKernel, DeviceOperand, DeviceView, Model, Prepared, Queue,
    Request, StretchKey, Workspace, poison,
};

use crate::{MEMORY_LIMIT, Source};

/// Takes these operators, and is so quick that placement always gives them to it.
struct MockTarget;

impl Target for MockTarget {
    fn name(&self) -> &str {
        "mock"
    }

    fn supports(&self, op: &Op, _: &[Option<&Value>]) -> bool {
        ["MatMul", "Add", "Sub", "Neg", "Gather", "Slice", "CumSum"].iter().any(|name| op.is(name))
    }

    fn device(&self) -> Device {
        Device::Cuda
    }

    fn host_operands(&self, op: &Op) -> &[usize] {
        if op.is("Slice") || op.is("CumSum") { &[1, 2, 3, 4] } else { &[] }
    }

    fn speeds(&self) -> Speeds {
        let fast = 1 << 30;
        Speeds { operations_per_ns: fast, bytes_per_ns: fast, launch_ns: 0, copied_bytes_per_ns: fast, copy_ns: 0 }
    }
}

struct Ops(Vec<Op>);

impl DeviceBackend for Ops {
    fn prepare(&mut self, op: &Op, _: &[Option<&Value>]) -> Result<DeviceKernel> {
        self.0.push(op.clone());
        Ok(DeviceKernel { id: self.0.len() - 1, packing: None, pads_rows: op.is("MatMul") })
    }
}

/// An address is a block's number and then 32 bits of offset. The weights are block 0.
struct Memory {
    blocks: HashMap<Address, Vec<u8>>,
    downloads: Vec<Vec<u8>>,
}

impl Memory {
    fn at(&mut self, address: Address, len: usize) -> &mut [u8] {
        &mut self.blocks.get_mut(&(address >> 32)).expect("freed memory")[address as u32 as usize..][..len]
    }
}

type Job = Arc<dyn Fn(&mut Memory) + Send + Sync>;

/// A step's number plus one, and then the error's words.
const FAULT_BYTES: usize = 128;

pub struct MockDevice {
    pub model: Model,
    /// The most that one allocation may take.
    pub limit: usize,
    /// Called on the device's thread before each kernel.
    pub before_kernel: Arc<dyn Fn() + Send + Sync>,
    /// How many calls each launch had.
    pub launches: RefCell<Vec<usize>>,
    pub replays: Cell<usize>,
    ops: Vec<Op>,
    jobs: Sender<Job>,
    allocated: RefCell<BTreeSet<Address>>,
    recording: RefCell<Option<(StretchKey, Vec<Job>)>>,
    recorded: RefCell<HashMap<StretchKey, Vec<Job>>>,
}

impl MockDevice {
    pub fn load(source: &Source, host: &dyn Backend) -> Self {
        Self::load_program(&source.import().unwrap(), host)
    }

    pub fn load_program(program: &Program, host: &dyn Backend) -> Self {
        Self::load_plan(compile(program, &Options::default(), &MockTarget).unwrap(), program, host)
    }

    pub fn load_plan(plan: Plan, program: &Program, host: &dyn Backend) -> Self {
        let (plan, mut ops) = (Arc::new(plan), Ops(Vec::new()));
        let model = Prepared::with_device(plan, host, Some(&mut ops)).unwrap().load_in_memory(program).unwrap();
        let mut memory = Memory { blocks: [(0, model.device_weights().to_vec())].into(), downloads: Vec::new() };
        let (jobs, inbox) = channel::<Job>();
        std::thread::spawn(move || inbox.iter().for_each(|job| job(&mut memory)));
        Self {
            model,
            limit: usize::MAX,
            before_kernel: Arc::new(|| ()),
            launches: RefCell::default(),
            replays: Cell::new(0),
            ops: ops.0,
            jobs,
            allocated: RefCell::default(),
            recording: RefCell::default(),
            recorded: RefCell::default(),
        }
    }

    pub fn run(&self, requests: &[Request]) -> Vec<Result<Vec<Tensor>>> {
        let mut answers = vec![None; requests.len()];
        self.model.run_on(Some(self), &mut Workspace::new(MEMORY_LIMIT), requests, &mut |position, answer| {
            assert!(answers[position].replace(answer).is_none(), "answered twice");
        });
        assert!(self.allocated.borrow().is_empty(), "device memory leaked");
        answers.into_iter().map(|answer| answer.expect("never answered")).collect()
    }

    fn enqueue(&self, job: impl Fn(&mut Memory) + Send + Sync + 'static) {
        let job: Job = Arc::new(job);
        self.recording.borrow_mut().iter_mut().for_each(|(_, jobs)| jobs.push(job.clone()));
        self.jobs.send(job).unwrap();
    }
}

fn reader(operand: &DeviceOperand<'_>) -> Box<dyn Fn(&mut Memory) -> Tensor + Send + Sync> {
    match *operand {
        DeviceOperand::Host(view) => {
            let tensor = view.to_tensor();
            Box::new(move |_| tensor.clone())
        }
        DeviceOperand::Device(DeviceView { dtype, shape, address }) => {
            let (len, shape) = (byte_size(dtype, shape).unwrap(), shape.to_vec());
            Box::new(move |memory| {
                Tensor::from_bytes(dtype, shape.clone(), memory.at(address, len).to_vec().into()).unwrap()
            })
        }
    }
}

impl Queue for MockDevice {
    fn weights(&self) -> Address {
        0
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        if bytes > self.limit {
            return Err(Error::too_large("the mock is out of memory"));
        }
        let block = (1..).find(|&block| self.allocated.borrow_mut().insert(block)).unwrap();
        self.enqueue(move |memory| drop(memory.blocks.insert(block, vec![poison::BYTE; bytes])));
        Ok(block << 32)
    }

    fn free(&self, address: Address) {
        assert!(self.allocated.borrow_mut().remove(&(address >> 32)), "freed twice");
        self.enqueue(move |memory| drop(memory.blocks.remove(&(address >> 32))));
    }

    fn zero(&self, address: Address, bytes: usize) -> Result<()> {
        self.upload(&vec![0; bytes], address)
    }

    fn upload(&self, from: &[u8], to: Address) -> Result<()> {
        let staged = from.to_vec();
        self.enqueue(move |memory| memory.at(to, staged.len()).copy_from_slice(&staged));
        Ok(())
    }

    fn download(&self, from: Address, bytes: usize) -> Result<()> {
        self.enqueue(move |memory| {
            let staged = memory.at(from, bytes).to_vec();
            memory.downloads.push(staged);
        });
        Ok(())
    }

    fn replay(&self, key: StretchKey) -> Result<bool> {
        let Some(jobs) = self.recorded.borrow().get(&key).cloned() else {
            self.recording.replace(Some((key, Vec::new())));
            return Ok(false);
        };
        self.replays.set(self.replays.get() + 1);
        jobs.into_iter().for_each(|job| self.jobs.send(job).unwrap());
        Ok(true)
    }

    fn launch(&self, kernel: usize, step: usize, calls: &[DeviceCall<'_>]) -> Result<()> {
        self.launches.borrow_mut().push(calls.len());
        for call in calls {
            let operator = millrace_ops::build(&self.ops[kernel], call.operands.len(), call.results.len())?;
            let readers: Vec<_> = call.operands.iter().map(|operand| operand.as_ref().map(reader)).collect();
            let (result, fault, before) = (call.results[0].address, call.fault, self.before_kernel.clone());
            let DeviceView { dtype, shape, .. } = call.results[0];
            let padded_bytes = call.padded_rows.map_or(0, |rows| rows * shape[shape.len() - 1] * dtype.size());
            self.enqueue(move |memory| {
                before();
                let operands: Vec<_> = readers.iter().map(|read| read.as_ref().map(|read| read(memory))).collect();
                let views: Vec<_> = operands.iter().map(|operand| operand.as_ref().map(Tensor::view)).collect();
                let (to, bytes) = match operator.evaluate(&views, usize::MAX) {
                    Ok(results) => (result, results[0].view().bytes().to_vec()),
                    Err(_) if memory.at(fault, 1) != [0] => return,
                    Err(error) => (fault, [&[step as u8 + 1], error.message.as_bytes()].concat()),
                };
                // A kernel that pads overwrites the spare rows.
                memory.at(result, padded_bytes).fill(poison::NAN_BYTE);
                memory.at(to, bytes.len()).copy_from_slice(&bytes);
            });
        }
        Ok(())
    }

    fn submit(&self, is_whole: bool) -> Result<()> {
        self.recorded.borrow_mut().extend(self.recording.take().filter(|_| is_whole));
        Ok(())
    }

    fn wait(&self, deliver: &mut dyn FnMut(&[u8])) -> Result<()> {
        let (sender, downloads) = channel();
        self.enqueue(move |memory| sender.send(std::mem::take(&mut memory.downloads)).unwrap());
        downloads.recv().expect("the device panicked").iter().for_each(|bytes| deliver(bytes));
        Ok(())
    }

    fn fault_bytes(&self) -> usize {
        FAULT_BYTES
    }

    fn read_fault(&self, record: &[u8]) -> Option<(usize, Error)> {
        let words = String::from_utf8_lossy(&record[1..]);
        Some((usize::from(record[0].checked_sub(1)?), Error::invalid(words.trim_end_matches('\0'))))
    }
}
