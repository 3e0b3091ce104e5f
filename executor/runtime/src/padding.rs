//! Rounds the rows of a batch's products up to a few sizes, so that batches of other shapes make the same library calls.
//!
//! The buffers that those products touch are laid out first, and apart. So their addresses follow from the rounded
//! rows alone, whatever the other buffers' sizes are.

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
    /// By step, the rows that it has room for if it runs once for all the requests. Empty if no step pads.
    rows: Vec<Option<usize>>,
    /// By value, the bytes of a buffer that such a step touches.
    bytes: Vec<Option<usize>>,
}

impl Padding {
    /// `size_of` gives a value's bytes over all the requests. `None` on overflow.
    pub fn new(site: Site<'_>, scopes: &[Scope<'_>], size_of: impl Fn(ValueId) -> usize) -> Option<Self> {
        if site.prepared.padded.is_empty() {
            return Some(Self::default());
        }
        let is_uniform = scopes.iter().all(|scope| scope.binding.digest == scopes[0].binding.digest);
        let mut padding = Self { rows: vec![None; site.block.steps.len()], bytes: vec![None; site.block.values.len()] };
        for &index in &site.prepared.padded {
            let step = &site.block.steps[index];
            let shapes = scopes.iter().filter_map(|scope| scope.binding.shapes[step.outputs[0].index()].as_ref());
            let rows_of = |shape: &Vec<usize>| shape[..shape.len() - 1].iter().copied().try_fold(1, usize::checked_mul);
            let rows = shapes.map(rows_of).try_fold(0, |sum: usize, rows| sum.checked_add(rows?))?;
            if rows == 0 {
                continue;
            }
            let room = if is_uniform && rows >= LARGE_ROWS { rows } else { bucket(rows)? };
            padding.rows[index] = Some(room);
            let values = step.operands().chain(step.outputs.iter().copied()).map(|value| site.base(value));
            for value in values.filter(|&value| site.block.value(value).device != Device::Cpu) {
                let bytes = size_of(value).div_ceil(rows).checked_mul(room)?;
                padding.bytes[value.index()] = padding.bytes[value.index()].max(Some(bytes));
            }
        }
        Some(padding)
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn rows(&self, step: usize) -> Option<usize> {
        *self.rows.get(step)?
    }

    pub fn bytes(&self, value: ValueId) -> Option<usize> {
        *self.bytes.get(value.index())?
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
