//! Where a stage's values go: each is stored request after request, on the host and on the device alike.

use std::borrow::Cow;
use std::ops::Range;

use millrace_ir::{ALIGNMENT, Buffer, Data, Device, ValueId, pile_up};

use crate::Workspace;
use crate::arena::Extent;
use crate::memory::Memory;
use crate::model::Site;
use crate::padding::Padding;
use crate::scope::{Scope, Slot};

pub(crate) struct Layout<'a> {
    site: Site<'a>,
    pub is_whole_block: bool,
    /// The values in the stage's arenas, with their offsets.
    starts: Vec<(ValueId, usize)>,
    pub host_len: usize,
    pub device_len: usize,
    /// The values that outlast the stage, with their bytes.
    pub lasting: Vec<(ValueId, usize)>,
    pub padding: Padding,
}

impl<'a> Layout<'a> {
    /// `None` on overflow.
    pub fn new(site: Site<'a>, times: Range<usize>, scopes: &[Scope<'_>]) -> Option<Self> {
        let (block, timeline) = (site.block, &site.prepared.timeline);
        let parts = |value| scopes.iter().filter_map(move |scope| part_bytes(site, scope, value, scopes.len() > 1));
        let (size, is_placed) = (|value| parts(value).fold(0, usize::saturating_add), |it| parts(it).next().is_some());
        let outlasts = |value| times.end < timeline.end() && timeline.life(value).last >= times.end;
        let padding = Padding::new(site, times.clone(), scopes, size)?;

        let (is_whole_block, mut lasting) = (times == (0..timeline.end()), Vec::new());
        let mut buffers = Cow::Borrowed(&block.buffers[..]);
        if !is_whole_block {
            let mut own = Vec::new();
            for (time, index) in timeline.steps(times.clone()) {
                let has_buffer = |&value: &ValueId| timeline.life(value).buffer.is_some() && is_placed(value);
                for value in block.steps[index].outputs.iter().copied().filter(has_buffer) {
                    match outlasts(value) {
                        true => lasting.push((value, padding.bytes(site, value).unwrap_or_else(|| size(value)))),
                        false => own.push((value, time)),
                    }
                }
            }
            buffers = Cow::Owned(pile(site, own));
        }

        let unpadded = |value| if padding.bytes(site, value).is_some() { 0 } else { size(value) };
        let (offsets, [mut host_len, mut device_len]) = block.lay_out_pile(&buffers, unpadded)?;
        let mut starts: Vec<_> = buffers.iter().map(|buffer| buffer.value).zip(offsets).collect();
        if !padding.is_empty() {
            let padded = |value| padding.bytes(site, value).unwrap_or(0);
            let (offsets, [_, padded_len]) = block.lay_out_pile(&buffers, padded)?;
            device_len = device_len.checked_add(padded_len)?;
            for ((value, start), offset) in starts.iter_mut().zip(offsets) {
                if block.value(*value).device != Device::Cpu {
                    *start = if padding.bytes(site, *value).is_some() { offset } else { padded_len + *start };
                }
            }
        }
        let inputs = if times.start == 0 && scopes.len() > 1 { &block.inputs[..] } else { &[] };
        for &input in inputs.iter().filter(|&&input| is_placed(input)) {
            if outlasts(input) {
                lasting.push((input, size(input)));
            } else {
                starts.push((input, host_len));
                host_len = host_len.checked_add(size(input).checked_next_multiple_of(ALIGNMENT)?)?;
            }
        }
        Some(Self { site, is_whole_block, starts, host_len, device_len, lasting, padding })
    }

    /// Tells each request where its parts are, and moves there those that it has already.
    pub fn place(&self, memory: &Memory<'_, '_>, workspace: &mut Workspace, scopes: &mut [Scope<'_>]) {
        let is_batch = scopes.len() > 1;
        let on_host = |value| self.site.block.value(value).device == Device::Cpu;
        let base = |value| if on_host(value) { 0 } else { memory.device_arena() as usize };
        let in_arenas = self.starts.iter().map(|&(value, offset)| (value, base(value) + offset));
        let apart = self.lasting.iter().map(|&(it, _)| (it, memory.lasting_on_device(it).unwrap_or(0) as usize));
        for (value, mut offset) in in_arenas.chain(apart) {
            for scope in scopes.iter_mut() {
                let Some(len) = part_bytes(self.site, scope, value, is_batch) else { continue };
                let extent = Extent { offset, len };
                let held = match &scope.slots[value.index()] {
                    Slot::Fed(data) => Some(*data),
                    Slot::Heap(tensor) => Some(tensor.view().raw),
                    _ => None,
                };
                if let Some(Data::Bytes(bytes)) = held {
                    // SAFETY: no step of the stage has started, so nothing else uses this memory.
                    unsafe { memory.arena(value).write(extent) }.copy_from_slice(bytes);
                    scope.end(value, workspace);
                }
                scope.slots[value.index()] = if on_host(value) { Slot::Arena(extent) } else { Slot::Device(extent) };
                offset += len;
            }
        }
    }
}

/// The bytes of a request's part of a value, if that is to have a place. One that was fed, or that a late step left on
/// the heap, moves only so that a batch can merge its readers.
fn part_bytes(site: Site<'_>, scope: &Scope<'_>, value: ValueId, is_batch: bool) -> Option<usize> {
    let has_place = match scope.slots[value.index()] {
        Slot::Fed(_) | Slot::Heap(_) => is_batch && site.prepared.timeline.life(value).is_read_merged,
        _ => scope.makes(value),
    };
    let shape = scope.shape(value).filter(|_| has_place)?;
    Some(shape.iter().product::<usize>().saturating_mul(site.block.fact(value).dtype.size()))
}

/// Piles up some of a block's buffers in the plan's order (M11). Each comes with the time at which it is made.
fn pile(site: Site<'_>, mut made: Vec<(ValueId, usize)>) -> Vec<Buffer> {
    let (life, mut buffers) = (|value| site.prepared.timeline.life(value), Vec::with_capacity(made.len()));
    made.sort_unstable_by_key(|&(value, _)| life(value).buffer);
    let span = |&(value, first): &(ValueId, usize)| (value, first..=life(value).last.min(site.block.steps.len()));
    for on_one_device in made.chunk_by(|a, b| site.block.value(a.0).device == site.block.value(b.0).device) {
        pile_up(on_one_device.iter().map(span), &mut buffers);
    }
    buffers
}
