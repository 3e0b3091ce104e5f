//! Where a batch's values go in its arenas: each is stored request after request, on the host and on the device alike.

use millrace_ir::{ALIGNMENT, Data, Device, ValueId};

use crate::Address;
use crate::arena::{Arena, Extent};
use crate::model::Site;
use crate::padding::Padding;
use crate::scope::{Scope, Slot};

pub(crate) struct Layout {
    starts: Vec<(ValueId, usize)>,
    pub host_len: usize,
    pub device_len: usize,
    pub padding: Padding,
}

impl Layout {
    /// `None` on overflow.
    pub fn new(site: Site<'_>, scopes: &[Scope<'_>]) -> Option<Self> {
        let size =
            |value| scopes.iter().map(|it| it.binding.size_bytes(site.block, value)).fold(0, usize::saturating_add);
        let padding = Padding::new(site, scopes, size)?;
        let unpadded = |value| if padding.bytes(value).is_some() { 0 } else { size(value) };
        let (offsets, [mut host_len, mut device_len]) = site.block.lay_out(unpadded)?;
        let mut starts: Vec<_> = site.block.buffers.iter().map(|buffer| buffer.value).zip(offsets).collect();
        if !padding.is_empty() {
            let (offsets, [_, padded_len]) = site.block.lay_out(|value| padding.bytes(value).unwrap_or(0))?;
            device_len = device_len.checked_add(padded_len)?;
            for ((value, start), offset) in starts.iter_mut().zip(offsets) {
                if site.block.value(*value).device != Device::Cpu {
                    *start = if padding.bytes(*value).is_some() { offset } else { padded_len + *start };
                }
            }
        }
        for &input in site.prepared.staged.iter().filter(|_| scopes.len() > 1) {
            starts.push((input, host_len));
            host_len = host_len.checked_add(size(input).checked_next_multiple_of(ALIGNMENT)?)?;
        }
        Some(Self { starts, host_len, device_len, padding })
    }

    pub fn place(&self, site: Site<'_>, arena: &Arena, device_arena: Address, scopes: &mut [Scope<'_>]) {
        for &(value, mut offset) in &self.starts {
            let on_host = site.block.value(value).device == Device::Cpu;
            for scope in scopes.iter_mut().filter(|scope| scope.binding.shapes[value.index()].is_some()) {
                let extent = Extent { offset, len: scope.binding.size_bytes(site.block, value) };
                if let Slot::Fed(Data::Bytes(fed)) = scope.slots[value.index()] {
                    // SAFETY: no step has started, so nothing else uses the arena.
                    unsafe { arena.write(extent) }.copy_from_slice(fed);
                }
                scope.slots[value.index()] = match on_host {
                    true => Slot::Arena(extent),
                    false => Slot::Device(Extent { offset: device_arena as usize + offset, ..extent }),
                };
                offset += extent.len;
            }
        }
    }
}
