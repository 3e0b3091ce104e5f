//! Runs one block for a list of requests.
//!
//! Each value is stored request after request in one buffer. A merged step runs once over neighbouring requests'
//! rows, and any other step once a request. Steps whose sizes depend on data cut the run into [stages](crate::stage).

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use millrace_ir::heap::{self, Unlimited};
use millrace_ir::{DType, Data, Error, Fact, Result, Tensor, ValueId, View};
use millrace_ops::collective::Group;
use millrace_ops::{Inputs, Output, Pages, RunContext};

use crate::arena::{Extent, Temporaries};
use crate::memory::Memory;
use crate::merge::Merged;
use crate::model::Site;
use crate::phases::has_device_region;
use crate::scope::{Scope, Slot};
use crate::stage::Stage;
use crate::{Control, Resident, Workspace, offload, poison};

/// How long a merged launch goes on after one of its requests is no longer wanted. It then starts again without that one.
const MERGED_GRACE: Duration = Duration::from_millis(50);

pub(crate) type Answer<'a> = dyn FnMut(usize, Result<Vec<Tensor>>) + 'a;

/// One request's call of a block (E2).
pub(crate) struct Call<'a> {
    pub position: usize,
    pub feeds: Vec<Option<View<'a>>>,
    pub fetches: &'a [usize],
    pub control: &'a Control,
    pub resident: Option<&'a Resident>,
}

pub(crate) fn run_block(
    site: Site<'_>,
    workspace: &RefCell<&mut Workspace>,
    calls: &[Call<'_>],
    answer: &mut Answer<'_>,
) {
    let (mut scopes, tables) = (Vec::with_capacity(calls.len()), Temporaries::new(workspace));
    for call in calls {
        let wanted = workspace.borrow_mut().pause().and_then(|()| call.control.check());
        let open = || {
            heap::reserve(site.prepared.scope_bytes);
            let mut scope = Scope::new(site, call);
            scope.add_binding(site.prepared.bindings.bind(site, &scope)?);
            Ok(scope)
        };
        match wanted.and_then(|()| heap::within(&tables, open)?) {
            Ok(scope) => scopes.push(scope),
            Err(error) => answer(call.position, Err(error)),
        }
    }
    let mut run = Run { site, workspace, tables, memory: Memory::new(site, workspace), stage: Stage::default() };
    run.next_stage(&mut scopes, answer);
    if scopes.iter().all(|scope| scope.answered) {
        return;
    }
    match site.queue.filter(|_| has_device_region(site.block)) {
        Some(queue) => offload::all_phases(&mut run, queue, &mut scopes, answer),
        None => run.steps(0..site.block.steps.len(), &mut scopes, answer),
    }
    run.fetch_all(&mut scopes, answer);
}

pub(crate) struct Run<'a, 'w> {
    pub site: Site<'a>,
    pub workspace: &'a RefCell<&'w mut Workspace>,
    /// The account of the scopes' tables and bindings.
    pub tables: Temporaries<'a, 'w>,
    pub memory: Memory<'a, 'w>,
    pub stage: Stage,
}

impl Run<'_, '_> {
    /// Runs steps on the host.
    pub fn steps(&mut self, steps: Range<usize>, scopes: &mut [Scope<'_>], answer: &mut Answer<'_>) {
        for index in steps {
            if self.is_past_stage(index) {
                self.next_stage(scopes, answer);
            }
            self.step_for_all(index, scopes, answer);
            self.end_values(index, scopes);
            if scopes.iter().all(|scope| scope.answered) {
                return;
            }
        }
    }

    fn step_for_all(&self, index: usize, scopes: &mut [Scope<'_>], answer: &mut Answer<'_>) {
        let mut rest = scopes;
        while !rest.is_empty() {
            let merged = Merged::find(self.site, index, rest);
            let (group, later) = rest.split_at_mut(merged.as_ref().map_or(1, |merged| merged.requests));
            rest = later;
            if !group[0].takes(index) {
                continue;
            }
            let (first, others) = group.split_first_mut().expect("a group has a request");
            let outcome = self.recorded_step(index, first, others, merged.as_ref());
            if outcome.is_err() && merged.is_some_and(|it| it.control.is_none()) && self.drop_unwanted(group, answer) {
                // No step overwrites its operands, so it can run again for the requests that are left. Each runs
                // alone, or every further departure would undo their work once more.
                group.chunks_mut(1).for_each(|alone| self.step_for_all(index, alone, answer));
                continue;
            }
            let outcome = outcome.and_then(|()| self.workspace.borrow_mut().pause());
            for scope in group {
                let blame = |error| self.site.blame(&self.site.block.steps[index], |value| scope.shape(value), error);
                if let Err(error) = outcome.clone().map_err(blame).and_then(|()| scope.control.check()) {
                    self.finish(scope, Err(error), answer);
                }
            }
        }
    }

    /// As [`Self::step`], and into the request's profile if it has one.
    pub fn recorded_step(
        &self,
        index: usize,
        scope: &mut Scope<'_>,
        others: &[Scope<'_>],
        merged: Option<&Merged>,
    ) -> Result<()> {
        let step = |scope: &mut Scope<'_>| self.step(index, scope, others, merged);
        match &scope.control.profile {
            None => step(scope),
            Some(profile) => profile.record(self, index, scope, step),
        }
    }

    /// Answers the requests that have expired or been cancelled, and says whether there were any.
    fn drop_unwanted(&self, scopes: &mut [Scope<'_>], answer: &mut Answer<'_>) -> bool {
        for scope in scopes.iter_mut() {
            if let Err(error) = scope.control.check() {
                self.finish(scope, Err(error), answer);
            }
        }
        scopes.iter().any(|scope| scope.answered)
    }

    /// Forgets the values that nothing needs after this step.
    pub fn end_values(&self, index: usize, scopes: &mut [Scope<'_>]) {
        for scope in scopes {
            let workspace = &mut self.workspace.borrow_mut();
            for &value in &self.site.prepared.steps[index].ends {
                if let Slot::Arena(extent) = scope.slots[value.index()] {
                    // SAFETY: no step is running, and the space is this value's until now.
                    unsafe { self.memory.arena(value).discard(extent) };
                }
                scope.end(value, workspace);
            }
        }
    }

    fn fetch_all(&self, scopes: &mut [Scope<'_>], answer: &mut Answer<'_>) {
        for scope in scopes.iter_mut().filter(|scope| !scope.answered) {
            let mut copied = 0;
            let fetch = |&fetch| self.fetch(scope, self.site.block.outputs[fetch], &mut copied);
            let results = scope.fetches.iter().map(fetch).collect();
            self.finish(scope, results, answer);
            self.workspace.borrow_mut().refund(copied);
        }
    }

    pub fn finish(&self, scope: &mut Scope<'_>, results: Result<Vec<Tensor>>, answer: &mut Answer<'_>) {
        scope.answered = true;
        // Results stay on the run's account until whoever is answered has put them on its own.
        answer(scope.position, results);
        let workspace = &mut self.workspace.borrow_mut();
        (0..scope.slots.len() as u32).for_each(|value| scope.end(ValueId(value), workspace));
    }

    /// Results outlive the run (E7), so those in the arena are copied.
    fn fetch(&self, scope: &Scope<'_>, value: ValueId, copied: &mut usize) -> Result<Tensor> {
        let view = self.view(scope, value).ok_or_else(|| Error::internal("an output was not computed"))?;
        match &scope.slots[self.site.base(value).index()] {
            Slot::Heap(tensor) => tensor.clone().reshaped(view.shape.to_vec()),
            _ => {
                let bytes = view.len() * view.dtype.size();
                self.workspace.borrow_mut().charge(bytes)?;
                *copied += bytes;
                Ok(view.to_tensor())
            }
        }
    }

    /// `None` for a value that is on the device.
    pub fn view<'s>(&'s self, scope: &'s Scope<'_>, value: ValueId) -> Option<View<'s>> {
        let base = self.site.base(value);
        let raw = match &scope.slots[base.index()] {
            Slot::Fed(data) => *data,
            // SAFETY: the only writers are the results of the running step, which `step` checks against its operands.
            Slot::Arena(extent) => Data::Bytes(unsafe { self.memory.arena(base).read(*extent) }),
            Slot::Heap(tensor) => tensor.view().raw,
            Slot::Device(_) => return None,
            Slot::Empty => self.site.constant(base).or_else(|| scope.number(base))?.view().raw,
        };
        Some(View { dtype: self.site.block.fact(value).dtype, shape: scope.shape(value)?, raw })
    }

    pub fn operand<'s>(
        &'s self,
        index: usize,
        position: usize,
        scope: &'s Scope<'_>,
        merged: Option<&'s Merged>,
    ) -> Option<View<'s>> {
        let step = &self.site.block.steps[index];
        let value = step.inputs[position]?;
        let dtype = self.site.block.fact(value).dtype;
        if let Some((shape, extent)) = merged.and_then(|merged| merged.get(value)) {
            // SAFETY: as in `view`.
            let bytes = unsafe { self.memory.arena(self.site.base(value)).read(extent) };
            return Some(View { dtype, shape, raw: Data::Bytes(bytes) });
        }
        let bytes = match &self.site.prepared.steps[index].packed {
            Some((packed, section)) if *packed == position => &self.site.model.sections[*section][..],
            _ => return self.view(scope, value),
        };
        Some(View { dtype, shape: scope.shape(value)?, raw: Data::Bytes(bytes) })
    }

    fn operands<'s>(&'s self, index: usize, scope: &'s Scope<'_>, merged: Option<&'s Merged>) -> Vec<Option<View<'s>>> {
        let count = self.site.block.steps[index].inputs.len();
        (0..count).map(|position| self.operand(index, position, scope, merged)).collect()
    }

    /// Runs a step for one request, and for the `others` that are merged with it.
    fn step(&self, index: usize, scope: &mut Scope<'_>, others: &[Scope<'_>], merged: Option<&Merged>) -> Result<()> {
        let (step, prepared) = (&self.site.block.steps[index], &self.site.prepared.steps[index]);
        let operands = self.operands(index, scope, merged);
        let place = |value| {
            merged.and_then(|it| it.get(value)).or_else(|| scope.shape(value).zip(scope.extent(self.site.base(value))))
        };

        let room = self.workspace.borrow().room();
        let mut results = Vec::with_capacity(step.outputs.len());
        let mut on_heap = Vec::new();
        for (position, &output) in step.outputs.iter().enumerate() {
            let dtype = self.site.block.fact(output).dtype;
            let Some((shape, extent)) = place(output).filter(|_| dtype != DType::Text) else {
                results.push(Output::on_heap(dtype, scope.shape(output).map(<[_]>::to_vec), room));
                on_heap.push(position);
                continue;
            };
            let arena = self.memory.arena(output);
            let is_under = |value| {
                let overlaps = |(_, other): (_, Extent)| other.overlaps(extent);
                place(value).is_some_and(overlaps) && std::ptr::eq(self.memory.arena(self.site.base(value)), arena)
            };
            let mut live = step.operands().chain(step.outputs[..position].iter().copied());
            if step.outputs.len() * step.inputs.len() < 1 << 16 && live.any(is_under) {
                return Err(Error::internal("the plan puts a result on top of a live value"));
            }
            // SAFETY: the plan keeps live values apart (M9), as was just checked for all but the widest steps.
            results.push(Output::lent(dtype, shape.to_vec(), unsafe { arena.write(extent) }, room));
        }

        // The other ranks wait for a merged collective, so no request's deadline may stop it.
        let joint = merged.and_then(|merged| merged.control.as_ref());
        let (control, others) = joint.map_or((scope.control, others), |joint| (joint, &[]));
        let unwanted_since = Cell::new(None);
        let blocks = Nested { run: self, index, control, resident: scope.resident, others, unwanted_since };
        let inputs = Inputs::new(&operands, &blocks);
        let launch = |results: &mut [Output<'_>]| match &prepared.kernel {
            Some(kernel) if !results.iter().all(Output::is_known_empty) => kernel.launch(&inputs, results),
            _ => prepared.operator.eval(&inputs, results),
        };
        let checked_launch = |results: &mut [Output<'_>]| {
            if !poison::IS_ON {
                return launch(results);
            }
            let is_repeatable = prepared.operator.role().is_pure() && step.blocks.is_empty();
            poison::checked_launch(results, |at| on_heap.binary_search(&at).is_err(), is_repeatable, launch)
        };
        let make = || {
            checked_launch(&mut results)?;
            let made = results.into_iter().enumerate().filter(|(position, _)| on_heap.binary_search(position).is_ok());
            made.map(|(position, result)| Ok((position, result.into_tensor()?))).collect::<Result<Vec<_>>>()
        };
        let temporaries = Temporaries::new(self.workspace);
        let made = catch_unwind(AssertUnwindSafe(|| heap::within(&temporaries, make)?));
        for (position, tensor) in
            made.unwrap_or_else(|_| Err(Error::internal("the operator panicked, which is a bug")))?
        {
            temporaries.keep(tensor.size_bytes())?;
            if let Some(late) = &mut scope.late {
                late.results[position].shape = Some(tensor.shape().to_vec());
            }
            scope.slots[step.outputs[position].index()] = Slot::Heap(tensor);
        }
        Ok(())
    }
}

/// Runs the blocks of one step through the same executor (E10).
struct Nested<'a, 'w> {
    run: &'a Run<'a, 'w>,
    index: usize,
    control: &'a Control,
    resident: Option<&'a Resident>,
    /// The other requests of a merged launch.
    others: &'a [Scope<'a>],
    unwanted_since: Cell<Option<Instant>>,
}

impl Nested<'_, '_> {
    fn resident(&self) -> Result<&Resident> {
        self.resident.ok_or_else(Resident::missing)
    }

    fn site(&self, block: usize) -> Site<'_> {
        let Site { model, block: parent, prepared, queue } = self.run.site;
        Site {
            model,
            queue,
            block: &parent.steps[self.index].blocks[block],
            prepared: &prepared.steps[self.index].blocks[block],
        }
    }
}

impl RunContext for Nested<'_, '_> {
    fn run(&self, block: usize, inputs: &[View<'_>]) -> Result<Vec<Tensor>> {
        let site = self.site(block);
        let fetches: Vec<_> = (0..site.block.outputs.len()).collect();
        let call = Call {
            position: 0,
            feeds: inputs.iter().copied().map(Some).collect(),
            fetches: &fetches,
            control: self.control,
            resident: None,
        };
        let mut outcome = Err(Error::internal("a block gave no answer"));
        // What the operator has gathered is charged before each turn. The block keeps its own account.
        heap::try_reserve(0)?;
        heap::within(&Unlimited, || run_block(site, self.run.workspace, &[call], &mut |_, results| outcome = results))?;
        outcome
    }

    fn output_facts(&self, block: usize) -> Vec<Fact> {
        let block = self.site(block).block;
        block.outputs.iter().map(|&output| block.fact(output).clone()).collect()
    }

    fn compiled(&self, block: usize) -> Option<(&millrace_ir::Block, &[Option<Tensor>])> {
        Some((self.site(block).block, &self.run.site.model.constants))
    }

    fn check_wanted(&self) -> Result<()> {
        self.run.workspace.borrow_mut().pause()?;
        let wanted = self.others.iter().fold(self.control.check(), |wanted, other| wanted.and(other.control.check()));
        if wanted.is_ok() || self.others.is_empty() {
            return wanted;
        }
        let since = self.unwanted_since.get().unwrap_or_else(Instant::now);
        self.unwanted_since.set(Some(since));
        if since.elapsed() < MERGED_GRACE { Ok(()) } else { wanted }
    }

    fn weights_bytes(&self) -> usize {
        self.run.site.model.host_weights_len()
    }

    fn group(&self) -> Option<&dyn Group> {
        self.control.group()
    }

    fn resident_pages(&self) -> Result<usize> {
        self.resident().map(Resident::max_pages)
    }

    fn with_resident(
        &self,
        value: usize,
        written: &[usize],
        work: &mut dyn FnMut(Pages<'_>) -> Result<()>,
    ) -> Result<()> {
        self.resident()?.with_value(value, written, work)
    }
}
