//! A plan with its operators and kernels built (E12), before its weights are loaded.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use millrace_ir::heap::{self, Collect};
use millrace_ir::{ALIGNMENT, Block, DType, Device, Error, Plan, Program, Result, Step, StepKind, Tensor, ValueId};
use millrace_ops::Instance;

use crate::binding::BindingCache;
use crate::phases::{Phase, phases};
use crate::scope::Slot;
use crate::weights::{DEVICE_ALIGNMENT, Unload, WeightLayout};
use crate::{Backend, DeviceBackend, Kernel, Model};

pub struct Prepared {
    plan: Arc<Plan>,
    root: PreparedBlock,
    /// The weights are the host's, and then the device's.
    layout: WeightLayout,
    device_layout: Option<WeightLayout>,
    key: String,
}

pub(crate) struct PreparedBlock {
    /// Tells the plan's blocks apart, alike each time that it is prepared.
    pub number: u64,
    pub steps: Vec<PreparedStep>,
    pub phases: Vec<Phase>,
    /// By value, the one whose memory it is.
    pub bases: Vec<ValueId>,
    /// Inputs that a merged step reads. A batch copies them side by side into its arena.
    pub staged: Vec<ValueId>,
    /// The steps whose rows are [padded](crate::padding).
    pub padded: Vec<usize>,
    pub bindings: BindingCache,
    /// What each request's tables of values and buffers take.
    pub scope_bytes: usize,
}

impl PreparedBlock {
    fn binding_bytes(&self) -> usize {
        self.bindings.own_bytes
            + self.steps.iter().flat_map(|step| &step.blocks).map(Self::binding_bytes).sum::<usize>()
    }
}

pub(crate) struct PreparedStep {
    pub operator: Instance,
    pub kernel: Option<Box<dyn Kernel>>,
    pub device_kernel: Option<usize>,
    pub pads_rows: bool,
    /// The operand that the kernel reads packed, and where that is in its device's weights.
    pub packed: Option<(usize, Range<usize>)>,
    pub blocks: Vec<PreparedBlock>,
    /// Values that nothing needs after this step.
    pub ends: Vec<ValueId>,
}

impl Prepared {
    pub fn new(plan: Arc<Plan>, backend: &dyn Backend) -> Result<Self> {
        Self::with_device(plan, backend, None)
    }

    /// For a plan that may have regions on a device. Its model is run with [`Model::run_on`].
    pub fn with_device(plan: Arc<Plan>, backend: &dyn Backend, device: Option<&mut dyn DeviceBackend>) -> Result<Self> {
        let layout = WeightLayout::new(&plan, Device::Cpu);
        let mut preparer = Preparer { plan: &plan, backend, device, layout, device_layout: None, blocks: 0 };
        let root = preparer.block(&plan.root)?;
        let Preparer { layout, device_layout, .. } = preparer;
        let key = match &device_layout {
            Some(device_layout) => blake3::hash((layout.key() + &device_layout.key()).as_bytes()).to_hex().to_string(),
            None => layout.key(),
        };
        Ok(Self { plan, root, layout, device_layout, key })
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// Names the packed weights by content, recipes and layouts: equal keys mean equal bytes.
    pub fn weights_key(&self) -> &str {
        &self.key
    }

    pub fn weights_len(&self) -> usize {
        self.device_weights().end
    }

    /// What its heap may grow by as it is loaded and run: a handle for each constant, and a cached binding a block.
    pub fn growth_bytes(&self) -> usize {
        self.plan.constants.len() * (size_of::<Tensor>() + 32) + self.root.binding_bytes()
    }

    /// The part of the weights that a device must hold.
    pub fn device_weights(&self) -> Range<usize> {
        let Some(device_layout) = &self.device_layout else { return self.layout.len()..self.layout.len() };
        let start = self.layout.len().next_multiple_of(DEVICE_ALIGNMENT);
        start..start + device_layout.len()
    }

    /// Writes the packed weights into zeroed memory that is aligned to [`ALIGNMENT`].
    ///
    /// Its pages are charged to the thread's budget as they are written. With `unload`, the device's are given back.
    pub fn pack_weights(&self, program: &Program, into: &mut [u8], unload: Option<&Unload<'_>>) -> Result<()> {
        self.check_fit(into)?;
        self.layout.pack(&self.plan, program, into, None)?;
        let (into, start) = (&mut into[self.device_weights()], self.device_weights().start);
        let unload = unload.map(|unload| move |bytes: Range<usize>| unload(start + bytes.start..start + bytes.end));
        let unload = unload.as_ref().map(|unload| unload as &Unload<'_>);
        self.device_layout.iter().try_for_each(|it| it.pack(&self.plan, program, into, unload))
    }

    /// With `unload`, the device's weights take the host's memory only while they are read.
    pub fn load(self, weights: Bytes, unload: Option<Box<Unload<'static>>>) -> Result<Model> {
        self.check_fit(&weights)?;
        let constants = self.layout.tensors(&self.plan, &weights)?;
        let device_constants = self.device_layout.as_ref().map(WeightLayout::offsets).unwrap_or_default();
        let device_weights = weights.slice(self.device_weights());
        Ok(Model { plan: self.plan, root: self.root, constants, weights, device_constants, device_weights, unload })
    }

    /// Packs into anonymous memory and loads that, for callers that keep no files.
    pub fn load_in_memory(self, program: &Program) -> Result<Model> {
        let len = self.weights_len();
        let mut memory = memmap2::MmapMut::map_anon(len.max(1)).map_err(|error| Error::too_large(error.to_string()))?;
        self.pack_weights(program, &mut memory[..len], None)?;
        self.load(Bytes::from_owner(memory).slice(..len), None)
    }

    fn check_fit(&self, weights: &[u8]) -> Result<()> {
        let aligned = weights.is_empty() || weights.as_ptr().addr().is_multiple_of(ALIGNMENT);
        if aligned && weights.len() == self.weights_len() {
            return Ok(());
        }
        Err(Error::internal(format!("the weights need {} aligned bytes", self.weights_len())))
    }
}

struct Preparer<'a, 'd> {
    plan: &'a Plan,
    backend: &'a dyn Backend,
    device: Option<&'d mut dyn DeviceBackend>,
    layout: WeightLayout,
    device_layout: Option<WeightLayout>,
    blocks: u64,
}

impl Preparer<'_, '_> {
    fn layout(&mut self, device: Device) -> &mut WeightLayout {
        match device {
            Device::Cpu => &mut self.layout,
            _ => self.device_layout.get_or_insert_with(|| WeightLayout::new(self.plan, device)),
        }
    }

    fn block(&mut self, block: &Block) -> Result<PreparedBlock> {
        let prepare = |step| self.step(block, step).map_err(|error| error.within(step.label()));
        let mut steps = block.steps.iter().map(prepare).try_collect_reserved()?;
        for constant in block.outputs.iter().filter_map(|&output| block.value(output).constant) {
            self.layout.add_plain(self.plan, constant);
        }

        heap::reserve(96 * (block.values.len() + block.steps.len()));
        let (bases, phases) = (block.bases(), phases(block));
        let mut last_step = vec![None; block.values.len()];
        let mut read_merged = vec![false; block.values.len()];
        for index in phases.iter().flat_map(Phase::steps) {
            let step = &block.steps[index];
            let read = step.operands().filter(|_| step.kind != StepKind::Measure);
            for value in read.chain(step.outputs.iter().copied()) {
                last_step[bases[value.index()].index()] = Some(index);
                read_merged[bases[value.index()].index()] |= step.row_axes > 0 && block.device(step) == Device::Cpu;
            }
        }
        block.outputs.iter().for_each(|output| last_step[bases[output.index()].index()] = None);
        for (value, last) in (0..).map(ValueId).zip(last_step) {
            if let Some(last) = last {
                steps[last].ends.push(value);
            }
        }
        let stageable = |input: &ValueId| read_merged[input.index()] && block.fact(*input).dtype != DType::Text;
        let staged = block.inputs.iter().copied().filter(stageable).collect();
        let scope_bytes = block.values.len() * size_of::<Slot<'_>>() + block.buffers.len() * 4 * size_of::<usize>();
        let padded = (0..steps.len()).filter(|&index| steps[index].pads_rows).collect();
        self.blocks += 1;
        let (number, bindings) = (self.blocks, BindingCache::new(block));
        Ok(PreparedBlock { number, steps, phases, bases, staged, padded, bindings, scope_bytes })
    }

    fn step(&mut self, block: &Block, step: &Step) -> Result<PreparedStep> {
        let operator = millrace_ops::build(&step.op, step.inputs.len(), step.outputs.len())?;
        let operands: Vec<_> = step.inputs.iter().map(|input| input.map(|id| block.value(id))).collect();
        let (mut kernel, mut device_kernel, mut packing, mut pads_rows) = (None, None, None, false);
        if step.kind == StepKind::Compute && block.device(step) == Device::Cpu {
            kernel = self.backend.prepare(&step.op, &operands)?;
            packing = kernel.as_ref().and_then(|kernel| kernel.packing());
        } else if step.kind == StepKind::Compute {
            let device =
                self.device.as_mut().ok_or_else(|| Error::internal("the plan needs a device, and has none"))?;
            let prepared = device.prepare(&step.op, &operands)?;
            (device_kernel, packing) = (Some(prepared.id), prepared.packing);
            let rank = block.fact(step.outputs[0]).rank();
            // A collective that merges treats even its last axis as rows.
            let has_rows = rank == Some(step.row_axes as usize + 1) || (step.op.is_joint() && rank > Some(1));
            pads_rows = prepared.pads_rows && step.row_axes > 0 && has_rows;
        }
        let (plan, mut packed) = (self.plan, None);
        for (index, operand) in operands.iter().enumerate() {
            let Some((constant, device)) = operand.and_then(|it| Some((it.constant?, it.device))) else { continue };
            match packing.take_if(|packing| packing.operand() == index) {
                Some(packing) => packed = Some((index, self.layout(device).add_packed(constant, packing))),
                None => self.layout(device).add_plain(plan, constant),
            }
        }
        if packing.is_some() {
            return Err(Error::internal("a kernel wants to pack an operand that is not constant"));
        }
        let blocks = step.blocks.iter().map(|nested| self.block(nested)).collect::<Result<_>>()?;
        Ok(PreparedStep { operator, kernel, device_kernel, pads_rows, packed, blocks, ends: Vec::new() })
    }
}
