//! Catches memory that is read or returned before it is written, in debug builds and so in all tests.
//!
//! Arenas are reused across requests and models, so such a fault would hand one client's numbers to another.

use std::collections::BTreeMap;

use millrace_ir::{DType, DataMut, Error, Result};
use millrace_ops::Output;

use crate::arena::Extent;

pub const IS_ON: bool = cfg!(debug_assertions);

/// Fills reused memory. No `BOOL` has this byte, and no likely number of 32 bits or more has only this byte.
pub const BYTE: u8 = 0xFE;

/// Makes a NaN of any width, which survives arithmetic. It also makes -1, so it is no proof by itself.
pub const NAN_BYTE: u8 = 0xFF;

/// Refuses elements that were left as [`BYTE`], as far as one look can tell.
pub(crate) fn check(dtype: DType, bytes: &[u8]) -> Result<()> {
    let is_telling = dtype.size() >= 4 || dtype == DType::Bool;
    if IS_ON && is_telling { poisoned(dtype, bytes, BYTE).next().map_or(Ok(()), unwritten) } else { Ok(()) }
}

/// Launches a step on poisoned results, and fails if it leaves an element unwritten. `lent` picks the results that are
/// in reused memory.
///
/// A result may equal the poison by chance. So a step that `is_repeatable` is given a second poison, which an element
/// that was written cannot equal too.
pub(crate) fn checked_launch(
    results: &mut [Output<'_>],
    lent: impl Fn(usize) -> bool,
    is_repeatable: bool,
    launch: impl Fn(&mut [Output<'_>]) -> Result<()>,
) -> Result<()> {
    let lent: Vec<_> = (0..results.len()).filter(|&position| lent(position)).collect();
    let launch_on = |results: &mut [Output<'_>], byte| {
        lent.iter().for_each(|&position| memory(&mut results[position]).fill(byte));
        launch(results)
    };
    if !is_repeatable || lent.len() < results.len() {
        launch_on(results, BYTE)?;
        return lent.iter().try_for_each(|&position| check(results[position].dtype(), memory(&mut results[position])));
    }
    let left = |result: &mut Output<'_>, byte| poisoned(result.dtype(), memory(result), byte).collect::<Vec<_>>();
    launch_on(results, NAN_BYTE)?;
    let suspects: Vec<_> =
        results.iter_mut().map(|result| millrace_ir::heap::uncounted(|| left(result, NAN_BYTE))).collect();
    if suspects.iter().all(Vec::is_empty) {
        return Ok(());
    }
    launch_on(results, BYTE)?;
    for (result, suspects) in results.iter_mut().zip(suspects) {
        let (size, bytes) = (result.dtype().size(), memory(result));
        let has_changed = |&index: &usize| bytes[index * size..][..size].iter().any(|&byte| byte != NAN_BYTE);
        suspects.into_iter().find(has_changed).map_or(Ok(()), unwritten)?;
    }
    Ok(())
}

fn memory<'a>(result: &'a mut Output<'_>) -> &'a mut [u8] {
    if let Ok(DataMut::Bytes(bytes)) = result.raw() { bytes } else { &mut [] }
}

/// The positions of the elements that have only this byte.
fn poisoned(dtype: DType, bytes: &[u8], poison: u8) -> impl Iterator<Item = usize> {
    let elements = bytes.chunks_exact(dtype.size()).enumerate();
    elements.filter(move |(_, element)| element.iter().all(|&byte| byte == poison)).map(|(index, _)| index)
}

fn unwritten(index: usize) -> Result<()> {
    Err(Error::internal(format!("element {index} of a result was not written, or came from memory that was not")))
}

/// The parts of an arena that hold live values: by start, the end.
#[derive(Default)]
pub(crate) struct Written(BTreeMap<usize, usize>);

impl Written {
    pub fn insert(&mut self, extent: Extent) {
        self.remove(extent);
        if extent.len > 0 {
            self.0.insert(extent.offset, extent.end());
        }
    }

    pub fn remove(&mut self, extent: Extent) {
        for (start, end) in self.overlapping(extent).collect::<Vec<_>>() {
            self.0.remove(&start);
            self.0.extend([(start, extent.offset), (extent.end(), end)].into_iter().filter(|(start, end)| start < end));
        }
    }

    pub fn covers(&self, extent: Extent) -> bool {
        let shared = |(start, end): (usize, usize)| end.min(extent.end()) - start.max(extent.offset);
        self.overlapping(extent).map(shared).sum::<usize>() == extent.len
    }

    fn overlapping(&self, extent: Extent) -> impl Iterator<Item = (usize, usize)> {
        let before = self.0.range(..extent.end()).rev().map(|(&start, &end)| (start, end));
        before.take_while(move |&(_, end)| extent.len > 0 && end > extent.offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Launches `write` on four bytes.
    fn launched(dtype: DType, is_repeatable: bool, write: fn(&mut [u8])) -> Result<()> {
        let mut bytes = [0; 4];
        let mut results = [Output::lent(dtype, vec![4 / dtype.size()], &mut bytes, 0)];
        let launch = |results: &mut [Output<'_>]| {
            write(memory(&mut results[0]));
            Ok(())
        };
        checked_launch(&mut results, |_| true, is_repeatable, launch)
    }

    #[test]
    fn one_unwritten_byte_is_found_and_a_result_that_equals_the_poison_is_not() {
        assert!(launched(DType::U8, true, |to| to[..3].fill(7)).unwrap_err().message.contains("element 3"));
        assert!(launched(DType::U8, true, |to| to.iter_mut().for_each(|byte| *byte |= 0x80)).is_err());
        assert_eq!(launched(DType::U8, true, |to| to.copy_from_slice(&[BYTE, NAN_BYTE, 0, 1])), Ok(()));
        assert_eq!(launched(DType::I32, true, |to| to.fill(NAN_BYTE)), Ok(()));
    }

    #[test]
    fn a_step_that_cannot_be_repeated_is_judged_at_one_look() {
        assert_eq!(launched(DType::F32, false, |_| {}).is_err(), IS_ON);
        assert_eq!(launched(DType::U8, false, |to| to.fill(BYTE)), Ok(()));
    }

    #[test]
    fn written_extents_agree_with_a_flag_for_each_byte() {
        let mut rng = fastrand::Rng::with_seed(0);
        let (mut written, mut flags) = (Written::default(), [false; 48]);
        for _ in 0..3000 {
            let extent = Extent { offset: rng.usize(..32), len: rng.usize(..16) };
            let flags = &mut flags[extent.offset..extent.end()];
            assert_eq!(written.covers(extent), !flags.contains(&false));
            let is_write = rng.u8(..3) > 0;
            flags.fill(is_write);
            if is_write { written.insert(extent) } else { written.remove(extent) }
        }
    }
}
