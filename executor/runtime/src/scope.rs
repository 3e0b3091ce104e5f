//! One request's local values in one block (E5).

use std::sync::Arc;

use millrace_ir::{Data, Tensor, ValueId};

use crate::arena::{Arena, Extent};
use crate::binding::{Binding, Timing};
use crate::{Control, Resident, Workspace};

/// Where the data of a value that is not a view is.
#[derive(Default)]
pub(crate) enum Slot<'a> {
    /// A constant, a number in the binding, or not there.
    #[default]
    Empty,
    Fed(Data<'a>),
    Arena(Extent),
    /// A large value that was sized too late for the run's arena, and has one to itself.
    Alone(Box<Arena>),
    Heap(Tensor),
    /// The offset is an address on the device.
    Device(Extent),
}

pub(crate) struct Scope<'a> {
    /// Which request to answer.
    pub position: usize,
    pub control: &'a Control,
    pub resident: Option<&'a Resident>,
    pub fetches: &'a [usize],
    pub binding: Arc<Binding>,
    /// By value.
    pub slots: Vec<Slot<'a>>,
    /// By value, shapes that the binding lacks. Empty until there is one.
    late_shapes: Vec<Option<Vec<usize>>>,
    /// A request that has failed keeps its place in the arena, and takes no part in later steps.
    pub answered: bool,
}

impl<'a> Scope<'a> {
    pub fn new(position: usize, control: &'a Control, fetches: &'a [usize], binding: Arc<Binding>) -> Self {
        let slots = binding.shapes.iter().map(|_| Slot::Empty).collect();
        let (resident, late_shapes) = (None, Vec::new());
        Self { position, control, resident, fetches, binding, slots, late_shapes, answered: false }
    }

    /// Whether a step has anything to do for this request.
    pub fn takes(&self, step: usize) -> bool {
        !self.answered && self.binding.timings[step] != Timing::Never
    }

    pub fn shape(&self, value: ValueId) -> Option<&[usize]> {
        self.binding.shapes[value.index()].as_deref().or_else(|| self.late_shapes.get(value.index())?.as_deref())
    }

    pub fn set_late_shape(&mut self, value: ValueId, shape: Vec<usize>) {
        self.late_shapes.resize(self.slots.len(), None);
        self.late_shapes[value.index()] = Some(shape);
    }

    pub fn extent(&self, base: ValueId) -> Option<Extent> {
        if let Slot::Arena(extent) | Slot::Device(extent) = self.slots[base.index()] { Some(extent) } else { None }
    }

    /// Forgets a value, and gives its memory back.
    pub fn end(&mut self, base: ValueId, workspace: &mut Workspace) {
        match std::mem::take(&mut self.slots[base.index()]) {
            Slot::Heap(tensor) => workspace.refund(tensor.size_bytes()),
            Slot::Alone(arena) => workspace.take_back(*arena),
            _ => {}
        }
    }
}
