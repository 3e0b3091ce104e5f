//! Cuts merged regions apart: each reads only values on its own device, and says which regions it needs.
//!
//! A value is copied once, and only if the other device reads it. A constant is named again there, and a view is taken
//! again of its base's copy.

use millrace_ir::{Block, Device, Step, StepKind, Value, ValueId};
use millrace_ops::fused::Transfer;

use super::{Policy, makers, operands};

/// Stands for the end of the block, where its outputs are read.
const END: Option<u32> = Some(u32::MAX);

/// By [`Device::index`], the first region that reads a value there, if anything does.
type Readers = [Option<Option<u32>>; 2];

pub fn cut(block: &mut Block, policy: Policy<'_>) {
    let readers = first_readers(block, policy);
    let steps = std::mem::take(&mut block.steps);
    let versions = (0..block.values.len() as u32).map(|id| [ValueId(id); 2]).collect();
    let mut cutter = Cutter { block, policy, readers, versions };
    for id in (0..cutter.block.values.len() as u32).map(ValueId) {
        if cutter.block.value(id).constant.is_some() {
            cutter.spread(id);
        }
    }
    cutter.block.inputs.clone().into_iter().for_each(|input| cutter.copy(input, None));
    steps.into_iter().for_each(|step| cutter.add(step));
    let Cutter { versions, .. } = cutter;
    block.outputs.iter_mut().for_each(|output| *output = versions[output.index()][Device::Cpu.index()]);
    block.steps.sort_by_key(|step| step.region);
    link_regions(block);
}

fn first_readers(block: &Block, policy: Policy<'_>) -> Vec<Readers> {
    fn note(readers: &mut Readers, device: Device, region: Option<u32>) {
        let first = &mut readers[device.index()];
        *first = Some(first.map_or(region, |first| first.min(region)));
    }
    let mut readers = vec![Readers::default(); block.values.len()];
    block.outputs.iter().for_each(|output| note(&mut readers[output.index()], Device::Cpu, END));
    for step in block.steps.iter().rev() {
        let (result, home) = (step.outputs[0], block.value(step.outputs[0]).device);
        let mut places = vec![(home, step.region)];
        if step.kind == StepKind::View && readers[result.index()] != Readers::default() {
            let read = Device::ALL.into_iter().zip(readers[result.index()]);
            places = read.filter_map(|(device, first)| Some((device, first?))).collect();
        }
        for (device, region) in places {
            for (position, operand) in operands(step) {
                let device = policy.reads_on(step, device, position).unwrap_or(block.value(operand).device);
                note(&mut readers[operand.index()], device, region);
            }
        }
    }
    readers
}

struct Cutter<'a> {
    block: &'a mut Block,
    policy: Policy<'a>,
    readers: Vec<Readers>,
    /// By value and device.
    versions: Vec<[ValueId; 2]>,
}

impl Cutter<'_> {
    /// The other device and the first region that reads the value there.
    fn read_abroad(&self, value: ValueId) -> Option<(Device, Option<u32>)> {
        let other = Device::ALL[1 - self.block.value(value).device.index()];
        Some((other, self.readers[value.index()][other.index()]?))
    }

    fn add_version(&mut self, value: ValueId, device: Device) -> ValueId {
        let version = ValueId(self.block.values.len() as u32);
        self.block.values.push(Value { device, ..self.block.value(value).clone() });
        self.versions[value.index()][device.index()] = version;
        version
    }

    /// Puts a constant or a view on the devices that read it, and returns those.
    fn spread(&mut self, value: ValueId) -> Vec<Device> {
        let home = self.block.value(value).device;
        let Some((other, _)) = self.read_abroad(value) else { return vec![home] };
        if self.readers[value.index()][home.index()].is_none() {
            self.block.values[value.index()].device = other;
            return vec![other];
        }
        self.add_version(value, other);
        vec![home, other]
    }

    fn copy(&mut self, value: ValueId, made_in: Option<u32>) {
        let Some((device, first_reader)) = self.read_abroad(value) else { return };
        let copy = self.add_version(value, device);
        self.block.steps.push(Step {
            op: Transfer.op(),
            kind: StepKind::Transfer,
            inputs: vec![Some(value)],
            outputs: vec![copy],
            blocks: Vec::new(),
            origins: Vec::new(),
            position: 0,
            row_axes: 0,
            region: if device == Device::Cpu { made_in } else { first_reader },
        });
    }

    fn add(&mut self, step: Step) {
        let (results, region) = (step.outputs.clone(), step.region);
        let home = self.block.value(results[0]).device;
        if step.kind != StepKind::View {
            self.add_on(step, home);
            results.into_iter().for_each(|result| self.copy(result, region));
            return;
        }
        let abroad = self.read_abroad(results[0]).filter(|(device, _)| *device != Device::Cpu);
        for device in self.spread(results[0]) {
            // A view of an upload cannot come before the upload.
            let region = abroad.filter(|(other, _)| *other == device).map_or(region, |(_, first_reader)| first_reader);
            let outputs = vec![self.versions[results[0].index()][device.index()]];
            self.add_on(Step { outputs, region, ..step.clone() }, device);
        }
    }

    fn add_on(&mut self, mut step: Step, device: Device) {
        let version = |(position, input): (usize, &Option<ValueId>)| {
            let place = self.policy.reads_on(&step, device, position);
            input.map(|id| place.map_or(id, |place| self.versions[id.index()][place.index()]))
        };
        step.inputs = step.inputs.iter().enumerate().map(version).collect();
        self.block.steps.push(step);
    }
}

fn link_regions(block: &mut Block) {
    let makers = makers(block);
    for (step, joint) in block.steps.iter().zip(block.joint_predecessors()) {
        let Some(region) = step.region else { continue };
        let before = step.operands().filter_map(|operand| makers[operand.index()]).chain(joint);
        let read = before.filter_map(|earlier| block.steps[earlier].region);
        block.regions[region as usize].needs.extend(read.filter(|&other| other != region));
    }
    let mut latest = [None; 2];
    for (region, index) in block.regions.iter_mut().zip(0..) {
        region.needs.extend(latest[region.device.index()].replace(index));
        region.needs.sort_unstable();
        region.needs.dedup();
    }
}
