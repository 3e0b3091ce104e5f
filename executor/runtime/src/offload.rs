//! Runs a block that has regions on a device.
//!
//! Steps are enqueued, and the host waits only when it needs a result. A kernel's failure therefore shows at the next
//! wait, before anything that was computed from it is read.

mod joint;

use std::ops::Range;

use millrace_ir::{Device, Error, ErrorKind, Result, Step, StepKind, ValueId};

use crate::merge::Merged;
use crate::model::Site;
use crate::phases::Phase;
use crate::run::{Answer, Run};
use crate::scope::{Scope, Slot};
use crate::{Address, DeviceCall, DeviceOperand, DeviceView, Queue, Resident, StretchKey, poison};

pub(crate) fn all_phases(run: &mut Run<'_, '_>, queue: &dyn Queue, scopes: &mut [Scope<'_>], answer: &mut Answer<'_>) {
    let (site, caches, awaited, joins) = (run.site, Vec::new(), Vec::new(), joint::takes_stretches(scopes));
    let mut offload = Offload { run, site, queue, scopes, answer, caches, awaited, is_busy: false, joins };
    let outcome = offload.phases();
    // Even when every request has its answer, the queue is left empty for the next run.
    if let Err(error) = outcome.and(offload.wait()) {
        (0..offload.scopes.len()).for_each(|scope| offload.fail(scope, None, error.clone()));
    }
}

struct Offload<'a, 'r, 'w, 's> {
    run: &'a mut Run<'r, 'w>,
    site: Site<'a>,
    queue: &'a dyn Queue,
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
impl Offload<'_, '_, '_, '_> {
    fn phases(&mut self) -> Result<()> {
        self.is_busy = true;
        self.queue.zero(self.run.memory.faults, self.scopes.len() * self.queue.fault_bytes())?;
        self.open_caches();
        for phase in &self.site.prepared.phases {
            if self.scopes.iter().all(|scope| scope.answered) {
                // A stage may have taken memory on the device since the last wait.
                self.is_busy = true;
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
            if self.run.is_past_stage(steps.start) {
                self.wait_for_operands(steps.start)?;
                self.run.next_stage(self.scopes, self.answer);
            }
            self.is_busy = true;
            let goes_on = |&index: &usize| !self.run.is_past_stage(index) && self.is_foreseen(index);
            let foreseen = steps.clone().take_while(goes_on).count();
            let taken = steps.start..steps.start + foreseen.max(1);
            if foreseen == 0 {
                self.single(taken.start)?;
            } else if self.collectives(taken.clone()).next().is_none() {
                self.stretch(taken.clone())?;
            } else if !self.joint_stretch(taken.clone())? {
                continue;
            }
            steps.start = taken.end;
            taken.for_each(|index| self.run.end_values(index, self.scopes));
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

    fn answered(&self) -> usize {
        self.scopes.iter().filter(|scope| scope.answered).count()
    }

    fn kernel(&self, index: usize) -> Result<usize> {
        self.site.prepared.steps[index].device_kernel.ok_or_else(missing)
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
                && (step.op.writes_resident() || self.host_operands(step).all(is_in_binding))
        })
    }

    fn stretch_key(&self, steps: Range<usize>) -> StretchKey {
        let mut key = blake3::Hasher::new();
        key.update(&self.run.stage.digest);
        let caches = self.caches.iter().map(|cache| cache.unwrap_or(0));
        caches.chain([steps.start as u64, steps.end as u64]).for_each(|word| _ = key.update(&word.to_le_bytes()));
        self.scopes.iter().for_each(|scope| _ = key.update(&[scope.answered.into()]));
        key.finalize().into()
    }

    fn stretch(&mut self, steps: Range<usize>) -> Result<()> {
        if steps.clone().all(|index| self.takers(index).next().is_none()) {
            return Ok(());
        }
        if self.queue.replay(self.stretch_key(steps.clone()))? {
            return Ok(());
        }
        let before = self.answered();
        steps.for_each(|index| self.launch(index));
        self.queue.submit(self.answered() == before)
    }

    /// Waits if a step reads a download that has not arrived.
    fn wait_for_operands(&mut self, index: usize) -> Result<()> {
        let is_awaited = |operand| self.awaited.iter().any(|&(_, value)| value == self.site.base(operand));
        if self.site.block.steps[index].operands().any(is_awaited) {
            self.wait()?;
            self.is_busy = true;
        }
        Ok(())
    }

    fn single(&mut self, index: usize) -> Result<()> {
        self.wait_for_operands(index)?;
        let step = &self.site.block.steps[index];
        match step.kind {
            StepKind::Transfer => {
                for scope in self.takers(index).collect::<Vec<_>>() {
                    if let Err(error) = self.transfer(step, scope) {
                        self.fail(scope, Some(index), error);
                    }
                }
            }
            _ if step.op.is_joint() => self.exchange(index),
            _ => self.launch(index),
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
        self.queue.launch(self.kernel(index)?, index, &calls)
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
                let packed_at = packed
                    .as_ref()
                    .filter(|packed| packed.0 == position)
                    .map(|packed| site.model.device_sections[packed.1]);
                Some(Some(DeviceOperand::Device(view(value, packed_at)?)))
            }
        };
        // Only the last rows of a buffer have room after them.
        let has_all_rows = || match merged {
            Some(merged) => merged.requests == self.scopes.len(),
            None => self.scopes.len() == 1 && Merged::alone(site, index, scope).is_some(),
        };
        Some(DeviceCall {
            padded_rows: self.run.stage.padding.rows(site, index).filter(|_| has_all_rows()),
            cache: self.caches.get(first).copied().flatten().filter(|_| step.op.writes_resident()),
            operands: step.inputs.iter().enumerate().map(operand).collect::<Option<_>>()?,
            results: step.outputs.iter().map(|&output| view(output, None)).collect::<Option<_>>()?,
            fault: self.run.memory.faults + (first * self.queue.fault_bytes()) as Address,
        })
    }

    /// Waits for the device, takes in the downloads, and answers the requests that a kernel has failed.
    fn wait(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_busy) {
            return Ok(());
        }
        let (run, queue, record) = (&*self.run, self.queue, self.queue.fault_bytes());
        let asked = queue.download(run.memory.faults, self.scopes.len() * record);
        let mut awaited = std::mem::take(&mut self.awaited).into_iter();
        let (mut faults, mut refusals) = (Vec::new(), Vec::new());
        let waited = queue.wait(&mut |bytes| match awaited.next() {
            Some((scope, value)) => {
                refusals.extend(receive(run, &self.scopes[scope], value, bytes).err().map(|error| (scope, error)))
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

fn receive(run: &Run<'_, '_>, scope: &Scope<'_>, value: ValueId, bytes: &[u8]) -> Result<()> {
    // A request that has its answer has no values.
    let Some(extent) = scope.extent(value) else { return Ok(()) };
    poison::check(run.site.block.fact(value).dtype, bytes)?;
    // SAFETY: no step is running, and the layout keeps this space for the value from its transfer on (M10).
    unsafe { run.memory.arena(value).write(extent) }.copy_from_slice(bytes);
    Ok(())
}

fn missing() -> Error {
    Error::internal("a value or kernel is not where the plan puts it")
}
