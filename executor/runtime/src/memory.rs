//! What one run of a block holds, on the host and on the device. Dropping it gives all of that back.
//!
//! A stage has an arena on each, which ends with it. A value that outlasts its stage has memory to itself, so it keeps
//! nothing else alive.

use std::cell::RefCell;
use std::collections::BTreeMap;

use millrace_ir::{Device, Error, Result, ValueId};

use crate::arena::Arena;
use crate::layout::Layout;
use crate::model::Site;
use crate::phases::has_device_region;
use crate::{Address, Queue, Workspace};

enum Piece {
    Host(Arena),
    Device(Address),
}

pub(crate) struct Memory<'a, 'w> {
    site: Site<'a>,
    workspace: &'a RefCell<&'w mut Workspace>,
    arena: Arena,
    device_arena: Option<Address>,
    /// By the last time at which the value is needed.
    lasting: BTreeMap<(usize, ValueId), Piece>,
    /// With a device, one record for each scope. They follow the arena's values, unless there are several stages.
    pub faults: Address,
    faults_apart: Option<Address>,
}

impl<'a, 'w> Memory<'a, 'w> {
    pub fn new(site: Site<'a>, workspace: &'a RefCell<&'w mut Workspace>) -> Self {
        let (arena, lasting) = (Arena::empty(), BTreeMap::new());
        Self { site, workspace, arena, device_arena: None, lasting, faults: 0, faults_apart: None }
    }

    /// Takes the memory of a stage, once that of the one before is released.
    pub fn admit(&mut self, layout: &Layout<'_>, scopes: usize) -> Result<()> {
        if has_device_region(self.site.block) {
            self.admit_on_device(layout, scopes)?;
        }
        if layout.host_len > 0 {
            self.arena = self.workspace.borrow_mut().lend(layout.host_len)?;
        }
        for &(value, bytes) in &layout.lasting {
            let memory = match self.site.block.value(value).device {
                Device::Cpu => Piece::Host(self.workspace.borrow_mut().lend_for_value(bytes)?),
                _ => Piece::Device(self.queue()?.allocate(bytes)?),
            };
            self.lasting.insert(self.key(value), memory);
        }
        Ok(())
    }

    fn admit_on_device(&mut self, layout: &Layout<'_>, scopes: usize) -> Result<()> {
        let (queue, len) = (self.queue()?, layout.device_len);
        let fault_bytes = scopes * queue.fault_bytes();
        if layout.is_whole_block {
            self.faults = *self.device_arena.insert(queue.allocate(len.saturating_add(fault_bytes))?) + len as Address;
            return Ok(());
        }
        if self.faults_apart.is_none() {
            self.faults = *self.faults_apart.insert(queue.allocate(fault_bytes)?);
        }
        self.device_arena = (len > 0).then(|| queue.allocate(len)).transpose()?;
        Ok(())
    }

    pub fn queue(&self) -> Result<&'a dyn Queue> {
        self.site.queue.ok_or_else(|| Error::internal("a plan for a device was run without one"))
    }

    /// Gives back the stage's arenas, and the values that nothing needs from this time on.
    pub fn release_before(&mut self, time: usize) {
        let arena = std::mem::replace(&mut self.arena, Arena::empty());
        self.release(Piece::Host(arena));
        self.device_arena.take().into_iter().for_each(|arena| self.release(Piece::Device(arena)));
        while let Some(first) = self.lasting.first_entry().filter(|first| first.key().0 < time) {
            let memory = first.remove();
            self.release(memory);
        }
    }

    fn release(&self, memory: Piece) {
        match memory {
            Piece::Host(arena) => self.workspace.borrow_mut().take_back(arena),
            Piece::Device(address) => self.site.queue.iter().for_each(|queue| queue.free(address)),
        }
    }

    fn key(&self, base: ValueId) -> (usize, ValueId) {
        (self.site.prepared.timeline.life(base).last, base)
    }

    /// The arena that a value on the host is in, if it is in any.
    pub fn arena(&self, base: ValueId) -> &Arena {
        let lasting = if self.has_lasting() { self.lasting.get(&self.key(base)) } else { None };
        if let Some(Piece::Host(arena)) = lasting { arena } else { &self.arena }
    }

    pub fn device_arena(&self) -> Address {
        self.device_arena.unwrap_or(0)
    }

    pub fn has_lasting(&self) -> bool {
        !self.lasting.is_empty()
    }

    pub fn lasting_on_device(&self, base: ValueId) -> Option<Address> {
        if let Piece::Device(address) = self.lasting.get(&self.key(base))? { Some(*address) } else { None }
    }
}

impl Drop for Memory<'_, '_> {
    fn drop(&mut self) {
        self.release_before(0);
        let lasting = std::mem::take(&mut self.lasting).into_values();
        lasting.chain(self.faults_apart.map(Piece::Device)).for_each(|memory| self.release(memory));
    }
}
