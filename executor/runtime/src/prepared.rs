//! A plan with its operators and kernels built (E12), before its weights are loaded.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use millrace_ir::heap::{self, Collect};
use millrace_ir::{ALIGNMENT, Block, Device, Error, Plan, Program, Result, Step, StepKind, Tensor, ValueId};
use millrace_ops::Instance;

use crate::binding::BindingCache;
use crate::phases::{Phase, phases};
use crate::scope::Slot;
use crate::timeline::Timeline;
use crate::weights::{DEVICE_ALIGNMENT, Unload, WeightLayout};
use crate::{Backend, DeviceBackend, Kernel, Model};

pub struct Prepared {
    plan: Arc<Plan>,
    root: PreparedBlock,
    /// The weights are the host's, and then the device's.
    layout: WeightLayout,
    device_layout: Option<WeightLayout>,
    key: String,
    /// The size of each lender's weights.
    lenders: Vec<usize>,
}

pub(crate) struct PreparedBlock {
    /// Tells the plan's blocks apart, alike each time that it is prepared.
    pub number: u64,
    pub steps: Vec<PreparedStep>,
    pub phases: Vec<Phase>,
    /// By value, the one whose memory it is.
    pub bases: Vec<ValueId>,
    pub timeline: Timeline,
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
    /// The operand that the kernel reads packed, and which section of its device's weights that is.
    pub packed: Option<(usize, usize)>,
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
        let key = key(&layout, device_layout.as_ref());
        Ok(Self { plan, root, layout, device_layout, key, lenders: Vec::new() })
    }

    /// Leaves out of its own weights what another plan's hold on the host, and says whether it did. The model will keep
    /// all of the lender's weights, so it borrows only if it reads at least half of them.
    pub fn borrow_weights(&mut self, lender: &Self) -> bool {
        let borrows = self.layout.borrow(&lender.layout, self.lenders.len(), lender.weights_len() / 2);
        if borrows {
            self.lenders.push(lender.weights_len());
            self.key = key(&self.layout, self.device_layout.as_ref());
        }
        borrows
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

    /// What its heap may grow by as it is loaded and run: a handle for each constant and each section of its weights,
    /// and a cached binding a block.
    pub fn growth_bytes(&self) -> usize {
        let sections = self.layout.section_count() * size_of::<Bytes>();
        self.plan.constants.len() * (size_of::<Tensor>() + 32) + sections + self.root.binding_bytes()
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

    /// `lent` has the packed weights of each plan that it has borrowed from, in that order. With `unload`, the device's
    /// weights take the host's memory only while they are read.
    pub fn load(self, weights: Bytes, lent: &[Bytes], unload: Option<Box<Unload<'static>>>) -> Result<Model> {
        self.check_fit(&weights)?;
        if !lent.iter().map(Bytes::len).eq(self.lenders.iter().copied()) {
            return Err(Error::internal("the lent weights are not those that were borrowed"));
        }
        let sections = self.layout.slices(&weights, lent);
        let constants = self.layout.tensors(&self.plan, &sections)?;
        let device_sections = self.device_layout.as_ref().map(WeightLayout::starts).unwrap_or_default();
        let device_constants = self.device_layout.as_ref().map(WeightLayout::offsets).unwrap_or_default();
        let device_weights = weights.slice(self.device_weights());
        Ok(Model {
            plan: self.plan,
            root: self.root,
            constants,
            weights,
            sections,
            borrowed_len: self.lenders.iter().sum(),
            device_sections,
            device_constants,
            device_weights,
            unload,
        })
    }

    /// Packs into anonymous memory and loads that, for callers that keep no files.
    pub fn load_in_memory(self, program: &Program) -> Result<Model> {
        let len = self.weights_len();
        let mut memory = memmap2::MmapMut::map_anon(len.max(1)).map_err(|error| Error::too_large(error.to_string()))?;
        self.pack_weights(program, &mut memory[..len], None)?;
        self.load(Bytes::from_owner(memory).slice(..len), &[], None)
    }

    fn check_fit(&self, weights: &[u8]) -> Result<()> {
        let aligned = weights.is_empty() || weights.as_ptr().addr().is_multiple_of(ALIGNMENT);
        if aligned && weights.len() == self.weights_len() {
            return Ok(());
        }
        Err(Error::internal(format!("the weights need {} aligned bytes", self.weights_len())))
    }
}

fn key(layout: &WeightLayout, device_layout: Option<&WeightLayout>) -> String {
    match device_layout {
        Some(device_layout) => blake3::hash((layout.key() + &device_layout.key()).as_bytes()).to_hex().to_string(),
        None => layout.key(),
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

        heap::reserve(160 * (block.values.len() + block.steps.len()));
        let (bases, phases) = (block.bases(), phases(block));
        let timeline = Timeline::new(block, &phases, &bases);
        for value in (0..block.values.len() as u32).map(ValueId) {
            timeline.step(timeline.life(value).last).into_iter().for_each(|last| steps[last].ends.push(value));
        }
        let scope_bytes = block.values.len() * size_of::<Slot<'_>>() + block.buffers.len() * 4 * size_of::<usize>();
        self.blocks += 1;
        let (number, bindings) = (self.blocks, BindingCache::new(block));
        Ok(PreparedBlock { number, steps, phases, bases, timeline, bindings, scope_bytes })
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
