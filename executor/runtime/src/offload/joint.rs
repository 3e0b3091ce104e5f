//! Collectives whose tensors are on the device.
//!
//! Where the bindings decide their sizes, they are part of a stretch. All that can fail one request comes before the
//! ranks agree on that, and they then run all of it. Otherwise each collective is checked and run alone.

use std::ops::Range;

use millrace_ir::{Error, Result};
use millrace_ops::collective::{Agreement, Group};

use super::{Offload, missing};
use crate::DeviceCall;
use crate::merge::Merged;
use crate::scope::Scope;

pub(super) fn takes_stretches(scopes: &[Scope<'_>]) -> bool {
    scopes.first().and_then(|scope| scope.control.group()).is_some_and(Group::takes_stretches)
}

impl Offload<'_, '_, '_, '_> {
    /// Runs the step for all its requests together. Each then learns from its group how it fared.
    pub(super) fn exchange(&mut self, index: usize) {
        let takers: Vec<_> = self.takers(index).collect();
        let outcome = self.exchange_for(index, &takers);
        for scope in takers {
            if let Err(error) = outcome.clone().and_then(|()| self.scopes[scope].control.check()) {
                self.fail(scope, Some(index), error);
            }
        }
    }

    fn exchange_for(&self, index: usize, takers: &[usize]) -> Result<()> {
        if takers.is_empty() {
            return Ok(());
        }
        let (kernel, calls) = (self.kernel(index)?, self.calls_apart(index)?);
        self.with_group(index, |group| self.queue.exchange(kernel, group, &calls))
    }

    fn calls_apart(&self, index: usize) -> Result<Vec<DeviceCall<'_>>> {
        self.takers(index).map(|scope| self.call(index, scope, None).ok_or_else(missing)).collect()
    }

    /// Lends the group of all the requests that take a step.
    fn with_group<T>(&self, index: usize, work: impl FnOnce(&dyn Group) -> Result<T>) -> Result<T> {
        let alone = || Error::internal("a plan for several ranks was run without a group");
        let takers: Vec<_> = self.takers(index).map(|scope| &self.scopes[scope]).collect();
        let own = takers.first().and_then(|scope| scope.control.group()).ok_or_else(alone)?;
        if takers.len() == 1 {
            return work(own);
        }
        let result = self.site.block.steps[index].outputs[0];
        let requests = takers.iter().map(|scope| Some((scope.position, scope.shape(result)?.to_vec())));
        work(&*own.merged(requests.collect::<Option<_>>().ok_or_else(missing)?).ok_or_else(alone)?)
    }

    /// Those of the steps that are collectives which some request takes.
    pub(super) fn collectives(&self, steps: Range<usize>) -> impl Iterator<Item = usize> {
        steps.filter(|&index| {
            self.joins && self.site.block.steps[index].op.is_joint() && self.takers(index).next().is_some()
        })
    }

    /// Whether the steps have run. If not, a request has failed, memory has moved or `joins` is off, and they can be
    /// tried again.
    pub(super) fn joint_stretch(&mut self, steps: Range<usize>) -> Result<bool> {
        let (collectives, answered) = (Vec::from_iter(self.collectives(steps.clone())), self.answered());
        if !self.queue.recall_joint(self.stretch_key(steps.clone()))? {
            let lowered = steps.clone().try_for_each(|index| {
                if collectives.binary_search(&index).is_ok() {
                    return self.launch_collective(index);
                }
                self.launch(index);
                Ok(())
            });
            let is_ready = self.queue.ready_joint(lowered.is_ok() && self.answered() == answered);
            if !lowered.and(is_ready)? {
                return Ok(false);
            }
        }
        let (first, mut digest) = (collectives[0], blake3::Hasher::new());
        for &index in &collectives {
            for scope in self.takers(index) {
                let shape = self.operand_shape(index, scope)?;
                let words = [self.scopes[scope].position, shape.len()].into_iter().chain(shape.iter().copied());
                words.for_each(|word| _ = digest.update(&(word as u64).to_le_bytes()));
            }
            digest.update(&u64::MAX.to_le_bytes());
        }
        let shapes = self.takers(first).map(|scope| self.operand_shape(first, scope)).collect::<Result<Vec<_>>>()?;
        match self.with_group(first, |group| self.queue.run_joint(group, &shapes, digest.finalize().into()))? {
            Agreement::Ran => return Ok(true),
            Agreement::Apart => self.joins = false,
            Agreement::Lost => {
                for scope in 0..self.scopes.len() {
                    if let Err(error) = self.scopes[scope].control.check() {
                        self.fail(scope, Some(first), error);
                    }
                }
            }
        }
        Ok(false)
    }

    fn operand_shape(&self, index: usize, scope: usize) -> Result<&[usize]> {
        let operand = self.site.block.steps[index].operands().next();
        operand.and_then(|operand| self.scopes[scope].shape(operand)).ok_or_else(missing)
    }

    /// The whole batch goes in one call where it can.
    fn launch_collective(&self, index: usize) -> Result<()> {
        let (kernel, result) = (self.kernel(index)?, self.site.block.steps[index].outputs[0]);
        let merged = match &*self.scopes {
            _ if self.site.block.steps[index].row_axes == 0 => None,
            [only] => Merged::alone(self.site, index, only),
            all => Merged::find(self.site, index, all).filter(|merged| merged.requests == all.len()),
        };
        let Some(mut merged) = merged else { return self.queue.launch(kernel, index, &self.calls_apart(index)?) };
        // Batches share a graph only if they send as many rows. Powers of two keep the smallest from sending many more.
        let width = |scope: &Scope<'_>| scope.shape(result)?.last().copied();
        let width =
            width(&self.scopes[0]).filter(|&it| it > 0 && self.scopes.iter().all(|scope| width(scope) == Some(it)));
        if let Some((room, width)) = self.run.stage.padding.rows(self.site, index).zip(width) {
            for (_, shape, _) in &mut merged.tensors {
                let rows = shape.iter().product::<usize>() / width;
                *shape = vec![room.min(rows.next_power_of_two()), width];
            }
        }
        self.queue.launch(kernel, index, &[self.call(index, 0, Some(&merged)).ok_or_else(missing)?])
    }
}
