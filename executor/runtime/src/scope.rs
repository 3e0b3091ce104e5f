//! One request's local values in one block (E5).

use std::sync::Arc;

use millrace_ir::{Data, Tensor, ValueId, View};

use crate::arena::Extent;
use crate::binding::{Binding, Bound};
use crate::model::Site;
use crate::run::Call;
use crate::timeline::{Source, Timeline};
use crate::{Control, Resident, Workspace};

/// Where the data of a value that is not a view is.
#[derive(Default)]
pub(crate) enum Slot<'a> {
    /// A constant, a number in a binding, or not there.
    #[default]
    Empty,
    Fed(Data<'a>),
    /// In the arena that [`crate::memory::Memory`] has for the value.
    Arena(Extent),
    Heap(Tensor),
    /// The offset is an address on the device.
    Device(Extent),
}

/// The step at which a scope's bindings end, from when its turn comes until the next binding has it.
pub(crate) struct Late {
    pub results: Vec<Bound>,
    /// Whether it is left to run. It is not if it is a view, or had to run to be sized.
    pub runs: bool,
}

pub(crate) struct Scope<'a> {
    /// Which request to answer.
    pub position: usize,
    pub control: &'a Control,
    pub resident: Option<&'a Resident>,
    pub feeds: &'a [Option<View<'a>>],
    pub fetches: &'a [usize],
    timeline: &'a Timeline,
    /// Each starts where the one before it ends. The latest is apart, so that a run of one stage needs no list.
    earlier: Vec<Arc<Binding>>,
    latest: Option<Arc<Binding>>,
    pub late: Option<Late>,
    /// By value.
    pub slots: Vec<Slot<'a>>,
    /// A request that has failed keeps its place in its stage's arena, and takes no part in later steps.
    pub answered: bool,
}

impl<'a> Scope<'a> {
    /// It is of no use until it has a binding.
    pub fn new(site: Site<'a>, call: &'a Call<'a>) -> Self {
        let mut slots: Vec<_> = site.block.values.iter().map(|_| Slot::Empty).collect();
        for (input, feed) in site.block.inputs.iter().zip(&call.feeds) {
            slots[input.index()] = feed.map_or(Slot::Empty, |feed| Slot::Fed(feed.raw));
        }
        let Call { position, control, resident, ref feeds, fetches } = *call;
        let (timeline, earlier, latest, late) = (&site.prepared.timeline, Vec::new(), None, None);
        Self { position, control, resident, feeds, fetches, timeline, earlier, latest, late, slots, answered: false }
    }

    pub fn add_binding(&mut self, binding: Arc<Binding>) {
        self.earlier.extend(self.latest.replace(binding));
        self.late = None;
    }

    /// The latest, which has every step of the running stage unless the request is answered.
    pub fn binding(&self) -> &Binding {
        self.latest.as_ref().expect("an open scope is bound")
    }

    /// The time of the first step that is not bound.
    pub fn bound_until(&self) -> usize {
        self.latest.as_ref().map_or(0, |binding| binding.times.end)
    }

    /// Whether the fetches need a step.
    pub fn needs(&self, step: usize) -> bool {
        self.earlier.first().map_or_else(|| self.binding(), Arc::as_ref).needed[step]
    }

    /// Whether a step of the running stage has anything to do for this request.
    pub fn takes(&self, step: usize) -> bool {
        !self.answered && self.binding().runs(self.timeline.time(step))
    }

    /// Whether it [takes](Self::takes) the step that makes a value.
    pub fn makes(&self, value: ValueId) -> bool {
        let source = &self.timeline.life(value).source;
        !self.answered && matches!(*source, Source::Result { time, .. } if self.binding().runs(time))
    }

    pub fn shape(&self, value: ValueId) -> Option<&[usize]> {
        match self.timeline.life(value).source {
            Source::Input(position) => Some(self.feeds.get(position)?.as_ref()?.shape),
            Source::Constant(ref shape) => shape.as_deref(),
            Source::Result { number, .. } => self.result(number)?.shape.as_deref(),
        }
    }

    /// A result of arithmetic on shapes.
    pub fn number(&self, base: ValueId) -> Option<&Tensor> {
        self.result(self.timeline.number(base)?)?.number.as_ref()
    }

    fn result(&self, number: usize) -> Option<&Bound> {
        let mut binding = self.latest.as_ref()?;
        if number < binding.first {
            binding = &self.earlier[self.earlier.partition_point(|it| it.first <= number) - 1];
        }
        let place = number - binding.first;
        binding.results.get(place).or_else(|| self.late.as_ref()?.results.get(place - binding.results.len()))
    }

    pub fn extent(&self, base: ValueId) -> Option<Extent> {
        if let Slot::Arena(extent) | Slot::Device(extent) = self.slots[base.index()] { Some(extent) } else { None }
    }

    /// Forgets a value, and gives back what it has of the heap.
    pub fn end(&mut self, base: ValueId, workspace: &mut Workspace) {
        if let Slot::Heap(tensor) = std::mem::take(&mut self.slots[base.index()]) {
            workspace.refund(tensor.size_bytes());
        }
    }
}
