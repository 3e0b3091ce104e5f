//! Rounds the rows of a batch's products up to a few sizes, so that batches of other shapes make the same library calls.
//!
//! The buffers that those products touch are laid out first, and apart. So their addresses follow from the rounded
//! rows alone, whatever the other buffers' sizes are.

use std::ops::Range;

use millrace_ir::{Device, ValueId};

use crate::model::Site;
use crate::scope::Scope;

const FEWEST_ROWS: usize = 16;
/// Libraries work in tiles, so a finer step would save nothing.
const FINEST_STEP: usize = 64;
/// From here on, a batch of equal shapes is left as it is: such shapes tend to repeat, and padding would cost most.
const LARGE_ROWS: usize = 2048;

/// Four sizes to each doubling, so that a large product grows by less than a quarter.
fn bucket(rows: usize) -> Option<usize> {
    match rows {
        ..=FINEST_STEP => Some(rows.next_power_of_two().max(FEWEST_ROWS)),
        _ => rows.checked_next_multiple_of((1 << (rows.ilog2() - 2)).max(FINEST_STEP)),
    }
}

#[derive(Default)]
pub(crate) struct Padding {
    /// The time of the stage's first step, and the number of its first result.
    start: (usize, usize),
    /// By step of the stage, the rows that it has room for if it runs once for all the requests. Empty if none pads.
    rows: Vec<Option<usize>>,
    /// By result of the stage, the bytes of a buffer that such a step touches.
    bytes: Vec<Option<usize>>,
}

impl Padding {
    /// `size_of` gives a value's bytes over all the requests. `None` on overflow.
    pub fn new(
        site: Site<'_>,
        times: Range<usize>,
        scopes: &[Scope<'_>],
        size_of: impl Fn(ValueId) -> usize,
    ) -> Option<Self> {
        let (block, timeline) = (site.block, &site.prepared.timeline);
        let padded = || timeline.steps(times.clone()).filter(|&(_, index)| site.prepared.steps[index].pads_rows);
        if site.queue.is_none() || padded().next().is_none() {
            return Some(Self::default());
        }
        let is_uniform = scopes.iter().all(|scope| scope.binding().digest == scopes[0].binding().digest);
        let results = timeline.results(times.clone());
        let (rows, bytes) = (vec![None; times.len()], vec![None; results.len()]);
        let mut padding = Self { start: (times.start, results.start), rows, bytes };
        for (time, index) in padded() {
            let step = &block.steps[index];
            let shapes = scopes.iter().filter(|it| it.takes(index)).filter_map(|it| it.shape(step.outputs[0]));
            let rows_of = |shape: &[usize]| shape[..shape.len() - 1].iter().copied().try_fold(1, usize::checked_mul);
            let rows = shapes.map(rows_of).try_fold(0, |sum: usize, rows| sum.checked_add(rows?))?;
            let bases = || step.operands().chain(step.outputs.iter().copied()).map(|value| site.base(value));
            let on_device = || bases().filter(|&base| block.value(base).device != Device::Cpu);
            let buffers = || on_device().filter_map(|base| Some((base, timeline.number(base)?)));
            // What an earlier stage made has no room for more rows.
            if rows == 0 || buffers().any(|(_, number)| number < results.start) {
                continue;
            }
            let room = if is_uniform && rows >= LARGE_ROWS { rows } else { bucket(rows)? };
            padding.rows[time - times.start] = Some(room);
            for (value, number) in buffers() {
                let bytes = &mut padding.bytes[number - results.start];
                *bytes = (*bytes).max(Some(size_of(value).div_ceil(rows).checked_mul(room)?));
            }
        }
        Some(padding)
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn rows(&self, site: Site<'_>, step: usize) -> Option<usize> {
        *self.rows.get(site.prepared.timeline.time(step) - self.start.0)?
    }

    pub fn bytes(&self, site: Site<'_>, value: ValueId) -> Option<usize> {
        *self.bytes.get(site.prepared.timeline.number(value)? - self.start.1)?
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn buckets_are_few_and_tight() {
        for rows in 1..20_000 {
            let room = bucket(rows).unwrap();
            assert!(room >= rows && room < rows + FINEST_STEP.max(rows / 4) && bucket(room) == Some(room), "{rows}");
        }
        assert_eq!(BTreeSet::from_iter((1..=8192).map(bucket)).len(), 26);
        assert_eq!(bucket(usize::MAX), None);
    }
}
