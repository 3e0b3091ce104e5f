//! Chooses each step's device, and marks it on the step's results.
//!
//! Steps that the target is willing to take, joined by the data that they pass each other, form an *island*. An island
//! goes to the device whole or not at all, since any line through it would add a copy.

use std::collections::HashSet;

use millrace_ir::{Block, Device, Speeds, StepKind, ValueId};

use super::cost::{Sizes, Work};
use super::{Policy, Sets, makers, operands};

#[derive(Clone, Default)]
struct Island {
    /// The time that it would take on the CPU, less that on the device with its copies.
    saved_ns: f64,
    has_large_weights: bool,
    has_cache: bool,
    has_half_product: bool,
    /// Whether it exchanges data with work on the host, and not only with the caller.
    borders_host: bool,
}

impl Island {
    /// An island that only the caller feeds and reads is not weighed: the sizes are guesses, and the device was asked for.
    fn goes_to_device(&self) -> bool {
        self.has_large_weights || self.has_cache || self.has_half_product || !self.borders_host || self.saved_ns > 0.0
    }
}

/// `shapes` are the typical ones, by value. The inputs and outputs of a nested block are its owner's, on the host.
pub fn annotate(block: &mut Block, shapes: &[Vec<u64>], policy: Policy<'_>, is_nested: bool) {
    let chosen = choose(block, shapes, policy, is_nested);
    for (step, is_chosen) in block.steps.iter().zip(chosen) {
        let device = match (step.kind, step.inputs.first()) {
            (StepKind::View, Some(Some(base))) => block.values[base.index()].device,
            _ if is_chosen => policy.target.device(),
            _ => Device::Cpu,
        };
        step.outputs.iter().for_each(|output| block.values[output.index()].device = device);
    }
}

/// A page holds all resident values, so they share a device. There, one description of the step serves them all.
fn keep_cache_together(block: &Block, policy: Policy<'_>, willing: &mut [bool]) {
    let writers = Vec::from_iter((0..block.steps.len()).filter(|&index| block.steps[index].op.writes_resident()));
    let host_operands = |index: usize| {
        let step = &block.steps[index];
        policy.target.host_operands(&step.op).iter().map(|&position| step.inputs[position])
    };
    let is_fed = |operand: Option<ValueId>| operand.is_some_and(|operand| block.inputs.contains(&operand));
    let fits = |&index: &usize| {
        willing[index] && host_operands(index).all(is_fed) && host_operands(index).eq(host_operands(writers[0]))
    };
    if !writers.iter().all(fits) {
        writers.into_iter().for_each(|index| willing[index] = false);
    }
}

/// By step, whether it goes to the target's device.
fn choose(block: &Block, shapes: &[Vec<u64>], policy: Policy<'_>, is_nested: bool) -> Vec<bool> {
    let mut willing: Vec<_> = block.steps.iter().map(|step| policy.is_willing(block, step)).collect();
    keep_cache_together(block, policy, &mut willing);
    let (bases, makers) = (block.bases(), makers(block));
    let willing_maker = |value: ValueId| makers[value.index()].filter(|&maker| willing[maker]);
    let mut sets = Sets::new(block.steps.len());
    // A step of an island, a value that it would copy, and whether work on the host is at the other end.
    let mut copies = Vec::new();
    for (index, step) in block.steps.iter().enumerate() {
        let device = if willing[index] { policy.target.device() } else { Device::Cpu };
        for (position, operand) in operands(step).skip(usize::from(step.kind == StepKind::View)) {
            let base = bases[operand.index()];
            match (policy.reads_on(step, device, position), willing_maker(base)) {
                (None, _) | (Some(Device::Cpu), None) => {}
                (Some(Device::Cpu), Some(maker)) => copies.push((maker, base, true)),
                (Some(_), Some(maker)) => _ = sets.unite(maker, index),
                (Some(_), None) if block.value(base).constant.is_some() => {}
                (Some(_), None) => {
                    let is_computed = makers[base.index()].is_some_and(|it| block.steps[it].kind == StepKind::Compute);
                    copies.push((index, base, is_computed));
                }
            }
        }
    }
    let outputs = block.outputs.iter().map(|output| bases[output.index()]);
    copies.extend(outputs.filter_map(|base| Some((willing_maker(base)?, base, false))));

    let (host, device) = (Speeds::of(Device::Cpu), policy.target.speeds());
    let sizes = Sizes { block, shapes, bases: &bases };
    let mut islands = vec![Island { borders_host: is_nested, ..Island::default() }; block.steps.len()];
    for (index, step) in block.steps.iter().enumerate().filter(|(index, _)| willing[*index]) {
        let (island, work) = (&mut islands[sets.find(index)], Work::of(step, &sizes));
        island.saved_ns += work.time_ns(host) - work.time_ns(device);
        island.has_large_weights |= work.has_large_weights;
        island.has_half_product |= work.is_half_product;
        island.has_cache |= step.op.writes_resident();
    }
    // Between convolutions of bytes on the host, a trip for a few light steps would cost a wait at each layer.
    let convolves_bytes =
        |index: usize| ["ConvInteger", "QLinearConv"].iter().any(|name| block.steps[index].op.is(name));
    if (0..block.steps.len()).any(|index| !willing[index] && convolves_bytes(index)) {
        let products = (0..block.steps.len()).filter(|&index| sizes.multiplications(&block.steps[index]).is_some());
        let heavy: HashSet<_> = products.map(|index| sets.find(index)).collect();
        (0..islands.len()).filter(|name| !heavy.contains(name)).for_each(|name| islands[name].saved_ns = 0.0);
    }
    let mut counted = HashSet::new();
    for (step, value, borders_host) in copies {
        let name = sets.find(step);
        islands[name].borders_host |= borders_host;
        if counted.insert((name, value)) {
            islands[name].saved_ns -= sizes.copy_ns(value, device);
        }
    }
    (0..block.steps.len()).map(|index| willing[index] && islands[sets.find(index)].goes_to_device()).collect()
}
