//! When each result of a compute step or transfer holds memory (M6).

use millrace_ir::{Block, Step, StepKind, ValueId};

use super::Bytes;

/// A result is live from the start of step `first` to the end of step `last`.
#[derive(Clone, Copy)]
pub(super) struct Lifetime {
    pub value: ValueId,
    pub first: usize,
    pub last: usize,
    pub size: Bytes,
}

/// The most bytes of step results that are needed at one time, in the block's current order.
pub fn peak_live_bytes(block: &Block, sizes: &[u64]) -> u64 {
    peak(&lifetimes(block, sizes)).try_into().unwrap_or(u64::MAX)
}

/// The bytes of step results that are needed during each step.
pub fn live_bytes(block: &Block, sizes: &[u64]) -> Vec<u64> {
    let mut loads = loads(&lifetimes(block, sizes));
    loads.resize(block.steps.len(), 0);
    loads.into_iter().map(|load| load.try_into().unwrap_or(u64::MAX)).collect()
}

/// The values whose memory a step needs. A view needs all its operands, since a computed shape is data too.
pub(super) fn data_read<'a>(step: &'a Step, bases: &'a [ValueId]) -> impl Iterator<Item = usize> + 'a {
    let reads_data = step.kind.has_buffers() || step.kind == StepKind::View;
    step.operands().filter(move |_| reads_data).map(|operand| bases[operand.index()].index())
}

/// In the order in which they start.
pub(super) fn lifetimes(block: &Block, sizes: &[u64]) -> Vec<Lifetime> {
    let bases = block.bases();
    let mut last_read = vec![0; block.values.len()];
    for (time, step) in block.steps.iter().enumerate() {
        data_read(step, &bases).for_each(|value| last_read[value] = time);
    }
    for output in &block.outputs {
        last_read[bases[output.index()].index()] = block.steps.len().saturating_sub(1);
    }
    let mut lifetimes = Vec::new();
    for (first, step) in block.steps.iter().enumerate().filter(|(_, step)| step.kind.has_buffers()) {
        for &value in &step.outputs {
            let last = last_read[value.index()].max(first);
            lifetimes.push(Lifetime { value, first, last, size: sizes[value.index()].into() });
        }
    }
    lifetimes
}

/// The bytes that are live during each step.
pub(super) fn loads(lifetimes: &[Lifetime]) -> Vec<Bytes> {
    let steps = lifetimes.iter().map(|lifetime| lifetime.last + 1).max().unwrap_or(0);
    let mut changes = vec![(0, 0); steps];
    for lifetime in lifetimes {
        changes[lifetime.first].0 += lifetime.size;
        changes[lifetime.last].1 += lifetime.size;
    }
    let mut live = 0;
    let during = |(made, freed): (Bytes, Bytes)| {
        let load = live + made;
        live = load - freed;
        load
    };
    changes.into_iter().map(during).collect()
}

pub(super) fn peak(lifetimes: &[Lifetime]) -> Bytes {
    loads(lifetimes).into_iter().max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Sketch, X, greedy_trap};
    use super::*;

    fn held(sketch: &Sketch) -> Vec<Bytes> {
        loads(&lifetimes(&sketch.block, &sketch.sizes))
    }

    #[test]
    fn a_step_holds_its_operands_and_results_together() {
        assert_eq!(held(&greedy_trap()), [2, 8, 16, 17, 7]);
    }

    #[test]
    fn a_view_keeps_its_base_alive_and_a_measure_does_not() {
        for (kind, expected) in [(StepKind::View, [100, 110, 110, 111]), (StepKind::Measure, [100, 10, 10, 11])] {
            let mut sketch = Sketch::new();
            let big = sketch.compute("big", &[X], 100);
            let other = sketch.compute("other", &[X], 10);
            let free = sketch.step(kind, "free", &[big], &[100])[0];
            sketch.finish("y", &[free, other], 1);
            assert_eq!(held(&sketch), expected);
        }
    }

    #[test]
    fn outputs_live_to_the_end_and_unread_results_for_one_step() {
        let mut sketch = Sketch::new();
        let kept = sketch.step(StepKind::Compute, "split", &[X], &[10, 100])[0];
        let view = sketch.step(StepKind::View, "view", &[kept], &[10])[0];
        sketch.block.outputs.extend([view, X]);
        sketch.finish("y", &[X], 1);
        assert_eq!(held(&sketch), [110, 10, 11]);
    }

    #[test]
    fn a_computed_shape_lives_until_its_view_is_made() {
        let mut sketch = Sketch::new();
        let (shape, data) = (sketch.compute("shape", &[X], 8), sketch.compute("data", &[X], 100));
        let view = sketch.step(StepKind::View, "view", &[data, shape], &[100])[0];
        sketch.finish("y", &[view], 1);
        assert_eq!(held(&sketch), [8, 108, 108, 101]);
    }
}
