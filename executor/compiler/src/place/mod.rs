//! Splits a block between the target's device and the CPU, in three passes.

mod annotate;
mod cost;
mod cut;
mod merge;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};

use millrace_ir::{Block, Device, Origin, Step, StepKind, Symbol, Target, Value, ValueId};

use crate::sizes;

/// What decides where a step may run.
#[derive(Clone, Copy)]
pub struct Policy<'a> {
    pub target: &'a dyn Target,
    pub cpu_ops: &'a BTreeSet<String>,
}

impl Policy<'_> {
    /// Whether `cpu_ops` keeps the work of any of these nodes off the target's device.
    pub fn keeps_on_cpu(&self, origins: &[Origin]) -> bool {
        self.target.device() != Device::Cpu && origins.iter().any(|origin| self.cpu_ops.contains(&origin.op))
    }

    /// The target is asked about a whole step: its operator, attributes, types and shapes.
    fn is_willing(&self, block: &Block, step: &Step) -> bool {
        let operands: Vec<_> = step.inputs.iter().map(|input| input.map(|id| block.value(id))).collect();
        let is_text = |value: &Value| value.fact.dtype == millrace_ir::DType::Text;
        step.kind == StepKind::Compute
            && step.blocks.is_empty()
            && !self.keeps_on_cpu(&step.origins)
            && !step.operands().chain(step.outputs.iter().copied()).any(|id| is_text(block.value(id)))
            && self.target.supports(&step.op, &operands)
    }

    /// Where a step whose results are on `device` needs an operand. `None` if it takes it wherever it is.
    fn reads_on(&self, step: &Step, device: Device, position: usize) -> Option<Device> {
        match step.kind {
            StepKind::Measure | StepKind::Transfer => None,
            StepKind::View if position == 0 => Some(device),
            StepKind::Compute if !self.target.host_operands(&step.op).contains(&position) => Some(device),
            _ => Some(Device::Cpu),
        }
    }
}

/// Places a block that is all on the CPU, and each block inside it on its own.
pub fn place(root: &mut Block, symbols: &HashMap<Symbol, usize>, policy: Policy<'_>) {
    if policy.target.device() != Device::Cpu {
        place_block(root, symbols, policy, false);
    }
}

/// Only marks the results of each step with the device that [`place`] would give it.
pub fn foresee(block: &mut Block, symbols: &HashMap<Symbol, usize>, policy: Policy<'_>, is_nested: bool) {
    for nested in block.steps.iter_mut().flat_map(|step| &mut step.blocks) {
        foresee(nested, &HashMap::new(), policy, true);
    }
    let shapes = sizes::typical_shapes(block, symbols);
    annotate::annotate(block, &shapes, policy, is_nested);
}

fn place_block(block: &mut Block, symbols: &HashMap<Symbol, usize>, policy: Policy<'_>, is_nested: bool) {
    for nested in block.steps.iter_mut().flat_map(|step| &mut step.blocks) {
        place_block(nested, &HashMap::new(), policy, true);
    }
    let shapes = sizes::typical_shapes(block, symbols);
    annotate::annotate(block, &shapes, policy, is_nested);
    if block.values.iter().any(|value| value.device != Device::Cpu) {
        merge::merge(block);
        cut::cut(block, policy);
    }
}

/// By value, the step that makes it.
fn makers(block: &Block) -> Vec<Option<usize>> {
    let mut makers = vec![None; block.values.len()];
    for (index, step) in block.steps.iter().enumerate() {
        step.outputs.iter().for_each(|output| makers[output.index()] = Some(index));
    }
    makers
}

/// The operands that are not left out, with their positions.
fn operands(step: &Step) -> impl Iterator<Item = (usize, ValueId)> + '_ {
    step.inputs.iter().enumerate().filter_map(|(position, input)| Some((position, (*input)?)))
}

/// Disjoint sets of steps, each named by its earliest.
struct Sets(Vec<usize>);

impl Sets {
    fn new(len: usize) -> Self {
        Self((0..len).collect())
    }

    fn find(&mut self, mut member: usize) -> usize {
        while self.0[member] != member {
            self.0[member] = self.0[self.0[member]];
            member = self.0[member];
        }
        member
    }

    /// Returns the name of the union.
    fn unite(&mut self, a: usize, b: usize) -> usize {
        let (a, b) = (self.find(a), self.find(b));
        self.0[a.max(b)] = a.min(b);
        a.min(b)
    }
}
