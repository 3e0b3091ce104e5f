//! The rules that every placed block keeps, checked the slow and obvious way.

use std::collections::{BTreeSet, HashSet};

use millrace_ir::{Block, DType, Device, Step, StepKind, Target, ValueId};

pub fn check(block: &Block, target: &dyn Target) {
    check_devices(block, target);
    check_order(block);
    check_nothing_can_merge(block);
    check_memory(block);
    block.steps.iter().flat_map(|step| &step.blocks).for_each(|nested| check(nested, target));
}

fn maker(block: &Block, value: ValueId) -> Option<&Step> {
    block.steps.iter().find(|step| step.outputs.contains(&value))
}

fn check_devices(block: &Block, target: &dyn Target) {
    let device = |value: ValueId| block.value(value).device;
    assert!(block.inputs.iter().chain(&block.outputs).all(|&value| device(value) == Device::Cpu));
    let is_read =
        |value| block.outputs.contains(&value) || block.steps.iter().any(|it| it.operands().any(|id| id == value));
    let mut copied = HashSet::new();
    for step in &block.steps {
        let home = device(step.outputs[0]);
        let operands = step.inputs.iter().enumerate().filter_map(|(position, id)| Some((position, device((*id)?))));
        let is_right = |(position, found): (usize, Device)| match step.kind {
            StepKind::Measure => home == Device::Cpu,
            StepKind::Arithmetic => home == Device::Cpu && found == home,
            StepKind::View => found == if position == 0 { home } else { Device::Cpu },
            StepKind::Transfer => found != home,
            StepKind::Compute if target.host_operands(&step.op).contains(&position) => found == Device::Cpu,
            StepKind::Compute => found == home,
        };
        assert!(operands.into_iter().all(is_right), "{step:?}");
        if step.kind == StepKind::Compute {
            assert!(step.region.is_some() && step.outputs.iter().all(|&result| device(result) == block.device(step)));
        }
        if step.kind == StepKind::Transfer {
            let original = step.inputs[0].unwrap();
            assert_eq!(block.device(step), Device::Cuda);
            assert!(block.value(original).constant.is_none() && copied.insert(original) && is_read(step.outputs[0]));
            assert!(maker(block, original).is_none_or(|it| !matches!(it.kind, StepKind::View | StepKind::Transfer)));
        }
    }
    let computing = block.steps.iter().filter(|step| step.kind == StepKind::Compute);
    let computing: BTreeSet<_> = computing.map(|step| step.region).collect();
    assert!(computing.len() == block.regions.len() || block.regions.len() == 1, "a region computes nothing");
}

// Regions need only earlier ones, so they form no cycle.
fn check_order(block: &Block) {
    assert!(block.steps.is_sorted_by_key(|step| step.region));
    assert!(block.regions.iter().zip(0..).all(|(region, index)| region.needs.iter().all(|&need| need < index)));
    for (index, step) in block.steps.iter().enumerate() {
        for operand in step.operands() {
            assert!(!block.steps[index..].iter().any(|later| later.outputs.contains(&operand)));
            let made_in = maker(block, operand).and_then(|maker| maker.region);
            let needs = |other| block.regions[step.region.unwrap() as usize].needs.contains(&other);
            assert!(made_in == step.region || made_in.is_none_or(needs));
        }
    }
}

/// By region, all that come before it, given those that come just before.
fn ancestors(needs: &[BTreeSet<usize>]) -> Vec<BTreeSet<usize>> {
    let mut ancestors: Vec<BTreeSet<usize>> = Vec::new();
    for direct in needs {
        ancestors.push(direct.iter().flat_map(|&need| &ancestors[need]).chain(direct).copied().collect());
    }
    ancestors
}

fn check_nothing_can_merge(block: &Block) {
    let mut reads = vec![BTreeSet::new(); block.regions.len()];
    for step in block.steps.iter().filter(|step| step.region.is_some()) {
        for mut operand in step.operands() {
            // Sharing an upload does not make two regions neighbours.
            while let Some(maker) =
                maker(block, operand).filter(|it| matches!(it.kind, StepKind::Transfer | StepKind::View))
            {
                operand = maker.inputs[0].unwrap();
            }
            let made_in = maker(block, operand).and_then(|it| it.region).filter(|&it| Some(it) != step.region);
            reads[step.region.unwrap() as usize].extend(made_in.map(|region| region as usize));
        }
    }
    let ancestors = ancestors(&reads);
    for (region, direct) in block.regions.iter().zip(&reads) {
        for &near in direct.iter().filter(|&&near| block.regions[near].device == region.device) {
            assert!(direct.iter().any(|&third| ancestors[third].contains(&near)), "two regions could merge");
        }
    }
}

// M9, M10: two buffers share bytes only if every use of one is ordered before every use of the other.
fn check_memory(block: &Block) {
    let needs = block.regions.iter().map(|region| region.needs.iter().map(|&need| need as usize).collect());
    let (ancestors, bases) = (ancestors(&needs.collect::<Vec<_>>()), block.bases());
    let region = |step: usize| block.steps[step].region.unwrap() as usize;
    let precedes =
        |a: usize, b: usize| if region(a) == region(b) { a < b } else { ancestors[region(b)].contains(&region(a)) };
    let uses = |value: ValueId| -> Vec<usize> {
        let uses = |step: &Step| match step.kind {
            StepKind::Measure => false,
            StepKind::View => step.operands().skip(1).any(|id| bases[id.index()] == value),
            _ => step.operands().chain(step.outputs.clone()).any(|id| bases[id.index()] == value),
        };
        (0..block.steps.len()).filter(|&index| uses(&block.steps[index])).collect()
    };
    let ends_before = |a: ValueId, b: ValueId| {
        !block.outputs.iter().any(|output| bases[output.index()] == a)
            && uses(a).into_iter().all(|early| uses(b).into_iter().all(|late| precedes(early, late)))
    };
    let size = |value: ValueId| 64 * (1 + value.index() * 7 % 5);
    let (offsets, _) = block.lay_out(size).unwrap();
    let spans: Vec<_> = block.buffers.iter().zip(offsets).map(|(buffer, offset)| (buffer.value, offset)).collect();
    let results = block.steps.iter().filter(|step| step.kind.has_buffers()).flat_map(|step| &step.outputs);
    assert_eq!(spans.len(), results.filter(|&&result| block.fact(result).dtype != DType::Text).count());
    for (index, &(a, a_start)) in spans.iter().enumerate() {
        for &(b, b_start) in spans[..index].iter().filter(|(b, _)| block.value(*b).device == block.value(a).device) {
            let are_apart = a_start + size(a) <= b_start || b_start + size(b) <= a_start;
            assert!(are_apart || ends_before(a, b) || ends_before(b, a), "{a:?} and {b:?} share memory");
        }
    }
}
