//! Runs one block for a list of requests.
//!
//! Each value is stored request after request in one buffer. A merged step runs once over neighbouring requests'
//! rows, and any other step once a request.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use millrace_ir::heap::{self, Unlimited};
use millrace_ir::{DType, Data, Error, ErrorKind, Fact, Result, StepKind, Tensor, Threshold, ValueId, View, byte_size};
use millrace_ops::collective::Group;
use millrace_ops::{Inputs, Output, Pages, RunContext};

use crate::arena::{Arena, Temporaries};
use crate::binding::{Timing, result_shapes};
use crate::layout::Layout;
use crate::merge::Merged;
use crate::model::Site;
use crate::offload::{self, Holdings};
use crate::phases::has_device_region;
use crate::scope::{Scope, Slot};
use crate::{Control, Resident, Workspace, poison};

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
            let binding = site.prepared.bindings.bind(site, &call.feeds, call.fetches)?;
            heap::reserve(site.prepared.scope_bytes);
            Ok(Scope::new(call.position, call.control, call.fetches, binding))
        };
        match wanted.and_then(|()| heap::within(&tables, open)?) {
            Ok(mut scope) => {
                scope.resident = call.resident;
                for (input, feed) in site.block.inputs.iter().zip(&call.feeds) {
                    scope.slots[input.index()] = feed.map_or(Slot::Empty, |feed| Slot::Fed(feed.raw));
                }
                scopes.push(scope);
            }
            Err(error) => answer(call.position, Err(error)),
        }
    }
    run_scopes(site, workspace, &mut scopes, answer);
}

fn run_scopes(site: Site<'_>, workspace: &RefCell<&mut Workspace>, scopes: &mut [Scope<'_>], answer: &mut Answer<'_>) {
    if scopes.is_empty() {
        return;
    }
    // M10: the arena is admitted before it is allocated.
    let layout = Layout::new(site, scopes).ok_or_else(|| Error::too_large("the request's working memory overflows"));
    let placed = layout.and_then(|layout| {
        let held = has_device_region(site.block).then(|| Holdings::new(site, layout.device_len, scopes.len()));
        Ok((held.transpose()?, workspace.borrow_mut().lend(layout.host_len)?, layout))
    });
    match placed {
        Ok((held, arena, layout)) => {
            layout.place(site, &arena, held.as_ref().map_or(0, |held| held.arena), scopes);
            let run = Run { site, workspace, arena: &arena };
            match held {
                Some(held) => offload::all_phases(&run, held, &layout.padding, scopes, answer),
                None => run.steps(0..site.block.steps.len(), scopes, answer),
            }
            run.fetch_all(scopes, answer);
            workspace.borrow_mut().take_back(arena);
        }
        // Whether to try them again, and apart, is for the caller to decide.
        Err(error) => scopes.iter().for_each(|scope| answer(scope.position, Err(error.clone()))),
    }
}

pub(crate) struct Run<'a, 'w> {
    pub site: Site<'a>,
    pub workspace: &'a RefCell<&'w mut Workspace>,
    pub arena: &'a Arena,
}

impl Run<'_, '_> {
    /// Runs steps on the host.
    pub fn steps(&self, steps: Range<usize>, scopes: &mut [Scope<'_>], answer: &mut Answer<'_>) {
        for index in steps {
            self.step_for_all(index, scopes, answer);
            self.end_values(index, scopes);
            if scopes.iter().all(|scope| scope.answered) {
                return;
            }
        }
    }

    pub fn step_for_all(&self, index: usize, scopes: &mut [Scope<'_>], answer: &mut Answer<'_>) {
        let mut rest = scopes;
        while !rest.is_empty() {
            let merged = Merged::find(self.site, index, rest);
            let (group, later) = rest.split_at_mut(merged.as_ref().map_or(1, |merged| merged.requests));
            rest = later;
            if !group[0].takes(index) {
                continue;
            }
            let (first, others) = group.split_first_mut().expect("a group has a request");
            let step = |scope: &mut Scope<'_>| self.step(index, scope, others, merged.as_ref());
            let outcome = match &first.control.profile {
                None => step(first),
                Some(profile) => profile.record(self, index, first, step),
            };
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
                    unsafe { self.arena.discard(extent) };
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
            Slot::Arena(extent) => Data::Bytes(unsafe { self.arena.read(*extent) }),
            // SAFETY: only the step that makes the value writes it.
            Slot::Alone(arena) => Data::Bytes(unsafe { arena.read(arena.whole()) }),
            Slot::Heap(tensor) => tensor.view().raw,
            Slot::Device(_) => return None,
            Slot::Empty => self.site.constant(base).or(scope.binding.numbers[base.index()].as_ref())?.view().raw,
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
            return Some(View { dtype, shape, raw: Data::Bytes(unsafe { self.arena.read(extent) }) });
        }
        let bytes = match &self.site.prepared.steps[index].packed {
            Some((packed, bytes)) if *packed == position => &self.site.model.weights[bytes.clone()],
            // What a measure measures may be dead by now.
            _ if step.kind == StepKind::Measure => &[],
            _ => return self.view(scope, value),
        };
        Some(View { dtype, shape: scope.shape(value)?, raw: Data::Bytes(bytes) })
    }

    /// Sizes a late step's results without reading any operand that is on the device.
    pub fn late_shapes(&self, index: usize, scope: &Scope<'_>) -> Result<Vec<Vec<usize>>> {
        let (inputs, sizes) = (&self.site.block.steps[index].inputs, |value| scope.shape(value).unwrap_or_default());
        let shapes = result_shapes(self.site, index, inputs, sizes, |value| self.view(scope, value))?;
        shapes.ok_or_else(|| Error::too_large("the size of a result overflows"))
    }

    fn operands<'s>(&'s self, index: usize, scope: &'s Scope<'_>, merged: Option<&'s Merged>) -> Vec<Option<View<'s>>> {
        let count = self.site.block.steps[index].inputs.len();
        (0..count).map(|position| self.operand(index, position, scope, merged)).collect()
    }

    /// Gives a late step's large results memory that is reused, since fresh pages cost more than most kernels do.
    /// The block's outputs stay on the heap, from where they leave without a copy.
    fn place_alone(&self, index: usize, sizes: &[Option<Vec<usize>>], scope: &mut Scope<'_>) -> Result<()> {
        const LARGE_BYTES: Threshold = Threshold::new(1 << 20, 96);
        let (block, step) = (self.site.block, &self.site.block.steps[index]);
        for (&output, shape) in step.outputs.iter().zip(sizes).filter(|_| step.blocks.is_empty()) {
            let (dtype, Some(shape)) = (block.fact(output).dtype, shape) else { continue };
            let (bytes, leaves) = (byte_size(dtype, shape)?, |&it: &ValueId| self.site.base(it) == output);
            if bytes >= LARGE_BYTES.get() && dtype != DType::Text && !block.outputs.iter().any(leaves) {
                scope.slots[output.index()] = Slot::Alone(Box::new(self.workspace.borrow_mut().lend(bytes)?));
                scope.set_late_shape(output, shape.clone());
            }
        }
        Ok(())
    }

    /// Runs a step for one request, and for the `others` that are merged with it.
    fn step(&self, index: usize, scope: &mut Scope<'_>, others: &[Scope<'_>], merged: Option<&Merged>) -> Result<()> {
        let (step, prepared) = (&self.site.block.steps[index], &self.site.prepared.steps[index]);
        if step.kind == StepKind::View {
            let shape = self.late_shapes(index, scope)?.swap_remove(0);
            scope.set_late_shape(step.outputs[0], shape);
            return Ok(());
        }
        let mut late_sizes = match scope.binding.timings[index] {
            Timing::Late => prepared.operator.sizes(&self.operands(index, scope, merged))?,
            _ => Vec::new(),
        };
        self.place_alone(index, &late_sizes, scope)?;
        let operands = self.operands(index, scope, merged);
        let place = |value| {
            merged.and_then(|it| it.get(value)).or_else(|| scope.shape(value).zip(scope.extent(self.site.base(value))))
        };

        let room = self.workspace.borrow().room();
        let mut results = Vec::with_capacity(step.outputs.len());
        let mut on_heap = Vec::new();
        for (position, &output) in step.outputs.iter().enumerate() {
            let dtype = self.site.block.fact(output).dtype;
            if let (Slot::Alone(arena), Some(shape)) = (&scope.slots[output.index()], scope.shape(output)) {
                // SAFETY: the arena is this result's alone, and nothing reads it before this step ends.
                results.push(Output::lent(dtype, shape.to_vec(), unsafe { arena.write(arena.whole()) }, room));
                continue;
            }
            let Some((shape, extent)) = place(output).filter(|_| dtype != DType::Text) else {
                let shape =
                    late_sizes.get_mut(position).map_or_else(|| scope.shape(output).map(<[_]>::to_vec), Option::take);
                results.push(Output::on_heap(dtype, shape, room));
                on_heap.push(position);
                continue;
            };
            let mut live = step.operands().chain(step.outputs[..position].iter().copied()).filter_map(place);
            if step.outputs.len() * step.inputs.len() < 1 << 16 && live.any(|(_, other)| other.overlaps(extent)) {
                return Err(Error::internal("the plan puts a result on top of a live value"));
            }
            // SAFETY: the plan keeps live values apart (M9), as was just checked for all but the widest steps.
            results.push(Output::lent(dtype, shape.to_vec(), unsafe { self.arena.write(extent) }, room));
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
            made.map(|(position, result)| Ok((step.outputs[position], result.into_tensor()?)))
                .collect::<Result<Vec<_>>>()
        };
        let temporaries = Temporaries::new(self.workspace);
        let made = catch_unwind(AssertUnwindSafe(|| heap::within(&temporaries, make)?));
        for (output, tensor) in
            made.unwrap_or_else(|_| Err(Error::internal("the operator panicked, which is a bug")))?
        {
            temporaries.keep(tensor.size_bytes())?;
            scope.set_late_shape(output, tensor.shape().to_vec());
            scope.slots[output.index()] = Slot::Heap(tensor);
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
        let mut outcome = Err(Error::new(ErrorKind::Internal, "a block gave no answer"));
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
