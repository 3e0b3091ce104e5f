//! Runs a block that has regions on a device.
//!
//! Steps are enqueued, and the host waits only when it needs a result. A kernel's failure therefore shows at the next
//! wait, before anything that was computed from it is read.

mod joint;

use std::ops::Range;

use millrace_ir::{Device, Error, ErrorKind, Result, Step, StepKind, Tensor, ValueId, byte_size};

use crate::arena::Extent;
use crate::binding::Timing;
use crate::merge::Merged;
use crate::model::Site;
use crate::padding::Padding;
use crate::phases::Phase;
use crate::run::{Answer, Run};
use crate::scope::{Scope, Slot};
use crate::{Address, DeviceCall, DeviceOperand, DeviceView, Queue, Resident, StretchKey, poison};

/// What one run of a block holds on the device. Dropping it frees that.
pub(crate) struct Holdings<'a> {
    queue: &'a dyn Queue,
    pub arena: Address,
    /// One record for each scope, after the arena's values.
    faults: Address,
    /// The results of late steps.
    late: Vec<(ValueId, Address)>,
}

impl<'a> Holdings<'a> {
    pub fn new(site: Site<'a>, arena_bytes: usize, scopes: usize) -> Result<Self> {
        let queue = site.queue.ok_or_else(|| Error::internal("a plan for a device was run without one"))?;
        let arena = queue.allocate(arena_bytes.saturating_add(scopes * queue.fault_bytes()))?;
        Ok(Self { queue, arena, faults: arena + arena_bytes as Address, late: Vec::new() })
    }
}

impl Drop for Holdings<'_> {
    fn drop(&mut self) {
        self.late.iter().for_each(|&(_, address)| self.queue.free(address));
        self.queue.free(self.arena);
    }
}

pub(crate) fn all_phases(
    run: &Run<'_, '_>,
    held: Holdings<'_>,
    padding: &Padding,
    scopes: &mut [Scope<'_>],
    answer: &mut Answer<'_>,
) {
    let (site, queue, caches, awaited) = (run.site, held.queue, Vec::new(), Vec::new());
    let joins = joint::takes_stretches(scopes);
    let mut offload =
        Offload { run, site, queue, held, padding, scopes, answer, caches, awaited, is_busy: false, joins };
    let outcome = offload.phases();
    // Even when every request has its answer, the queue is left empty for the next run.
    if let Err(error) = outcome.and(offload.wait()) {
        (0..offload.scopes.len()).for_each(|scope| offload.fail(scope, None, error.clone()));
    }
}

struct Offload<'a, 'w, 's> {
    run: &'a Run<'a, 'w>,
    site: Site<'a>,
    queue: &'a dyn Queue,
    held: Holdings<'a>,
    padding: &'a Padding,
    scopes: &'a mut [Scope<'s>],
    answer: &'a mut Answer<'a>,
    /// By scope, what describes its cache to the kernels. Empty if no step on the device writes one.
    caches: Vec<Option<Address>>,
    /// The scope and the host's value for each download that has not arrived.
    awaited: Vec<(usize, ValueId)>,
    is_busy: bool,
    /// Whether collectives are part of stretches.
    joins: bool,
}

/// An error from these methods is the queue's, and fails every request. Others are answered where they arise.
impl Offload<'_, '_, '_> {
    fn phases(&mut self) -> Result<()> {
        self.is_busy = true;
        self.queue.zero(self.held.faults, self.scopes.len() * self.queue.fault_bytes())?;
        self.open_caches();
        for phase in &self.site.prepared.phases {
            if self.scopes.iter().all(|scope| scope.answered) {
                break;
            }
            match phase {
                Phase::Host(steps) => self.run.steps(steps.clone(), self.scopes, self.answer),
                Phase::Device(steps) => self.enqueue(steps.clone())?,
                Phase::Wait => self.wait()?,
            }
        }
        Ok(())
    }

    fn open_caches(&mut self) {
        let block = self.site.block;
        let Some(index) = block.steps.iter().position(|it| it.op.writes_resident() && block.device(it) != Device::Cpu)
        else {
            return;
        };
        for position in 0..self.scopes.len() {
            let scope = &self.scopes[position];
            let operands = self.host_operands(&block.steps[index]).map(|operand| self.run.view(scope, operand));
            let opened = match (scope.resident, operands.collect::<Option<Vec<_>>>()) {
                (Some(resident), Some(operands)) => self.queue.open_cache(resident, &operands),
                (None, _) => Err(Resident::missing()),
                (_, None) => Err(missing()),
            };
            let cache = opened.map_err(|error| self.fail(position, Some(index), error)).ok();
            self.caches.push(cache);
        }
    }

    fn enqueue(&mut self, mut steps: Range<usize>) -> Result<()> {
        while !steps.is_empty() {
            self.is_busy = true;
            let foreseen = steps.clone().take_while(|&index| self.is_foreseen(index)).count();
            let taken = steps.start..steps.start + foreseen.max(1);
            if foreseen == 0 {
                self.single(taken.start)?;
            } else if self.collectives(taken.clone()).next().is_none() {
                self.stretch(taken.clone())?;
            } else if !self.joint_stretch(taken.clone())? {
                continue;
            }
            steps.start = taken.end;
            for index in taken {
                let ends = &self.site.prepared.steps[index].ends;
                self.held.late.extract_if(.., |(value, _)| ends.contains(value)).for_each(|it| self.queue.free(it.1));
                self.run.end_values(index, self.scopes);
            }
            for scope in 0..self.scopes.len() {
                if let Err(error) = self.scopes[scope].control.check() {
                    self.fail(scope, None, error);
                }
            }
        }
        self.queue.submit(false)
    }

    /// The scopes for which a step has something to do.
    fn takers(&self, index: usize) -> impl Iterator<Item = usize> {
        (0..self.scopes.len()).filter(move |&scope| self.scopes[scope].takes(index))
    }

    fn host_operands(&self, step: &Step) -> impl Iterator<Item = ValueId> {
        step.operands().filter(|&operand| self.site.block.value(operand).device == Device::Cpu)
    }

    /// Whether the bindings alone decide what a step enqueues.
    fn is_foreseen(&self, index: usize) -> bool {
        let step = &self.site.block.steps[index];
        self.takers(index).map(|scope| &self.scopes[scope]).all(|scope| {
            let is_in_binding = |operand| matches!(scope.slots[self.site.base(operand).index()], Slot::Empty);
            step.kind == StepKind::Compute
                && (self.joins || !step.op.is_joint())
                && scope.binding.timings[index] == Timing::Bound
                && (step.op.writes_resident() || self.host_operands(step).all(is_in_binding))
        })
    }

    fn stretch_key(&self, steps: Range<usize>) -> StretchKey {
        // The list of bindings decides every offset.
        let mut key = blake3::Hasher::new();
        let place = [self.site.prepared.number, self.held.arena, steps.start as u64, steps.end as u64];
        for word in place.into_iter().chain(self.caches.iter().map(|cache| cache.unwrap_or(0))) {
            key.update(&word.to_le_bytes());
        }
        for scope in self.scopes.iter() {
            key.update(&scope.binding.digest).update(&[scope.answered.into()]);
        }
        key.finalize().into()
    }

    fn stretch(&mut self, steps: Range<usize>) -> Result<()> {
        if steps.clone().all(|index| self.takers(index).next().is_none()) {
            return Ok(());
        }
        if self.queue.replay(self.stretch_key(steps.clone()))? {
            return Ok(());
        }
        let answered = |scopes: &[Scope<'_>]| scopes.iter().filter(|scope| scope.answered).count();
        let before = answered(self.scopes);
        steps.for_each(|index| self.launch(index));
        self.queue.submit(answered(self.scopes) == before)
    }

    fn single(&mut self, index: usize) -> Result<()> {
        let step = &self.site.block.steps[index];
        let is_awaited = |operand| self.awaited.iter().any(|&(_, value)| value == self.site.base(operand));
        if step.kind != StepKind::Measure && step.operands().any(is_awaited) {
            self.wait()?;
            self.is_busy = true;
        }
        if !step.kind.has_buffers() {
            self.run.step_for_all(index, self.scopes, self.answer);
            return Ok(());
        }
        for scope in self.takers(index).collect::<Vec<_>>() {
            let mut outcome = self.bind_late(index, scope);
            if step.kind == StepKind::Transfer {
                outcome = outcome.and_then(|()| self.transfer(step, scope));
            }
            if let Err(error) = outcome {
                self.fail(scope, Some(index), error);
            }
        }
        match step.kind {
            StepKind::Compute if step.op.is_joint() => self.exchange(index),
            StepKind::Compute => self.launch(index),
            _ => {}
        }
        Ok(())
    }

    /// Sizes the results of a step that the binding could not, and finds memory for those on the device.
    fn bind_late(&mut self, index: usize, scope: usize) -> Result<()> {
        let scope = &mut self.scopes[scope];
        if scope.binding.timings[index] != Timing::Late {
            return Ok(());
        }
        for (&output, shape) in self.site.block.steps[index].outputs.iter().zip(self.run.late_shapes(index, scope)?) {
            let value = self.site.block.value(output);
            let len = byte_size(value.fact.dtype, &shape)?;
            scope.set_late_shape(output, shape);
            if value.device != Device::Cpu {
                let address = self.queue.allocate(len)?;
                self.held.late.push((output, address));
                scope.slots[output.index()] = Slot::Device(Extent { offset: address as usize, len });
            }
        }
        Ok(())
    }

    fn transfer(&mut self, step: &Step, position: usize) -> Result<()> {
        let (scope, result) = (&self.scopes[position], step.outputs[0]);
        let operand = step.operands().next().ok_or_else(missing)?;
        if let Slot::Device(to) = scope.slots[result.index()] {
            return self.queue.upload(self.run.view(scope, operand).ok_or_else(missing)?.bytes(), to.offset as Address);
        }
        let from = scope.extent(self.site.base(operand)).ok_or_else(missing)?;
        if scope.extent(result).is_none() {
            // The queue stages a download on the host, so it is admitted first.
            let mut workspace = self.run.workspace.borrow_mut();
            workspace.charge(from.len)?;
            workspace.refund(from.len);
        }
        self.queue.download(from.offset as Address, from.len)?;
        self.awaited.push((position, result));
        Ok(())
    }

    /// Hands over all the requests' calls of a step together.
    fn launch(&mut self, index: usize) {
        let step = &self.site.block.steps[index];
        let may_merge = self.host_operands(step).all(|operand| self.site.block.value(operand).constant.is_some());
        let (mut groups, mut first) = (Vec::new(), 0);
        while first < self.scopes.len() {
            let merged = may_merge.then(|| Merged::find(self.site, index, &self.scopes[first..])).flatten();
            let requests = merged.as_ref().map_or(1, |merged| merged.requests);
            groups.extend(self.scopes[first].takes(index).then_some((first, merged)));
            first += requests;
        }
        let Err(error) = self.launch_groups(index, &groups) else { return };
        // Launching them apart shows whose fault it is. A lack of memory is nobody's, and the caller decides on that.
        let takers: Vec<_> = self.takers(index).collect();
        let needs_blame = takers.len() > 1 && !matches!(error.kind, ErrorKind::NoRoom | ErrorKind::TooLarge);
        for &scope in &takers {
            let outcome = if needs_blame { self.launch_groups(index, &[(scope, None)]) } else { Err(error.clone()) };
            if let Err(error) = outcome {
                self.fail(scope, Some(index), error);
            }
        }
    }

    fn launch_groups(&self, index: usize, groups: &[(usize, Option<Merged>)]) -> Result<()> {
        let calls = groups.iter().map(|(first, merged)| self.call(index, *first, merged.as_ref()));
        let mut calls = calls.collect::<Option<Vec<_>>>().ok_or_else(missing)?;
        calls.retain(|call| call.results.iter().any(|result| !result.shape.contains(&0)));
        if calls.is_empty() {
            return Ok(());
        }
        self.queue.launch(self.site.prepared.steps[index].device_kernel.ok_or_else(missing)?, index, &calls)
    }

    fn call<'c>(&'c self, index: usize, first: usize, merged: Option<&'c Merged>) -> Option<DeviceCall<'c>> {
        let (site, scope) = (self.site, &self.scopes[first]);
        let (step, packed) = (&site.block.steps[index], &site.prepared.steps[index].packed);
        let view = |value, packed_at: Option<usize>| {
            let (dtype, base) = (site.block.fact(value).dtype, site.base(value));
            if let Some((shape, extent)) = merged.and_then(|merged| merged.get(value)) {
                return Some(DeviceView { dtype, shape, address: extent.offset as Address });
            }
            let address = match site.block.value(base).constant {
                Some(id) => self.queue.weights() + packed_at.or(site.model.device_constants[id.index()])? as Address,
                None => scope.extent(base)?.offset as Address,
            };
            Some(DeviceView { dtype, shape: scope.shape(value)?, address })
        };
        let operand = |(position, input): (usize, &Option<ValueId>)| match *input {
            None => Some(None),
            Some(value) if site.block.value(value).device == Device::Cpu => {
                Some(Some(DeviceOperand::Host(self.run.view(scope, value)?)))
            }
            Some(value) => {
                let packed_at = packed.as_ref().filter(|packed| packed.0 == position).map(|packed| packed.1.start);
                Some(Some(DeviceOperand::Device(view(value, packed_at)?)))
            }
        };
        // Only the last rows of a buffer have room after them.
        let has_all_rows = || match merged {
            Some(merged) => merged.requests == self.scopes.len(),
            None => self.scopes.len() == 1 && Merged::alone(site, index, scope).is_some(),
        };
        Some(DeviceCall {
            padded_rows: self.padding.rows(index).filter(|_| has_all_rows()),
            cache: self.caches.get(first).copied().flatten().filter(|_| step.op.writes_resident()),
            operands: step.inputs.iter().enumerate().map(operand).collect::<Option<_>>()?,
            results: step.outputs.iter().map(|&output| view(output, None)).collect::<Option<_>>()?,
            fault: self.held.faults + (first * self.queue.fault_bytes()) as Address,
        })
    }

    /// Waits for the device, takes in the downloads, and answers the requests that a kernel has failed.
    fn wait(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_busy) {
            return Ok(());
        }
        let (run, queue, record) = (self.run, self.queue, self.queue.fault_bytes());
        let asked = queue.download(self.held.faults, self.scopes.len() * record);
        let mut awaited = std::mem::take(&mut self.awaited).into_iter();
        let (mut faults, mut refusals) = (Vec::new(), Vec::new());
        let waited = queue.wait(&mut |bytes| match awaited.next() {
            Some((scope, value)) => {
                refusals.extend(receive(run, &mut self.scopes[scope], value, bytes).err().map(|error| (scope, error)))
            }
            None => faults.extend(bytes.chunks(record).map(|record| queue.read_fault(record))),
        });
        waited.and(asked)?;
        for (scope, fault) in faults.into_iter().enumerate() {
            if let Some((step, error)) = fault {
                self.fail(scope, Some(step), error);
            }
        }
        refusals.into_iter().for_each(|(scope, error)| self.fail(scope, None, error));
        Ok(())
    }

    /// Answers a request with an error, unless it has its answer.
    fn fail(&mut self, scope: usize, step: Option<usize>, mut error: Error) {
        let scope = &mut self.scopes[scope];
        if let Some(step) = step.and_then(|step| self.site.block.steps.get(step)) {
            error = self.site.blame(step, |value| scope.shape(value), error);
        }
        if !scope.answered {
            self.run.finish(scope, Err(error), self.answer);
        }
    }
}

fn receive(run: &Run<'_, '_>, scope: &mut Scope<'_>, value: ValueId, bytes: &[u8]) -> Result<()> {
    if scope.answered {
        return Ok(());
    }
    poison::check(run.site.block.fact(value).dtype, bytes)?;
    if let Some(extent) = scope.extent(value) {
        // SAFETY: no step is running, and the plan keeps this space for the value from its transfer on (M10).
        unsafe { run.arena.write(extent) }.copy_from_slice(bytes);
        return Ok(());
    }
    let (dtype, shape) = (run.site.block.fact(value).dtype, scope.shape(value).ok_or_else(missing)?.to_vec());
    let tensor = Tensor::from_bytes(dtype, shape, bytes.to_vec().into())?;
    run.workspace.borrow_mut().charge(bytes.len())?;
    scope.slots[value.index()] = Slot::Heap(tensor);
    Ok(())
}

fn missing() -> Error {
    Error::internal("a value or kernel is not where the plan puts it")
}
