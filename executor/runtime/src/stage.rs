//! Cuts a batch's run of a block into stages, at the steps whose sizes depend on data.
//!
//! A stage goes as far as all its requests are bound, and is laid out for the whole batch. So a block with no such step
//! is one stage, and the steps after one are merged and replayed as any others are.

use std::ops::Range;

use millrace_ir::heap::{self, Budget};
use millrace_ir::{Device, Error, Result, StepKind};
use millrace_ops::Output;

use crate::arena::Temporaries;
use crate::binding::size_results;
use crate::layout::Layout;
use crate::padding::Padding;
use crate::run::{Answer, Run};
use crate::scope::{Late, Scope};

#[derive(Default)]
pub(crate) struct Stage {
    pub times: Range<usize>,
    pub padding: Padding,
    /// With a device, a hash of all that decides the shapes and addresses of the stage's launches.
    pub digest: [u8; 32],
}

impl Run<'_, '_> {
    /// Whether [`Self::next_stage`] must come before this step.
    pub fn is_past_stage(&self, index: usize) -> bool {
        self.site.prepared.timeline.time(index) >= self.stage.times.end
    }

    /// Ends the stage and begins the next. Any download that its first step reads must have arrived.
    pub fn next_stage(&mut self, scopes: &mut [Scope<'_>], answer: &mut Answer<'_>) {
        let (timeline, start) = (&self.site.prepared.timeline, self.stage.times.end);
        let Some(index) = timeline.step(start) else { return };
        self.memory.release_before(start);
        for scope in scopes.iter_mut().filter(|scope| !scope.answered && scope.bound_until() == start) {
            if let Err(error) = self.bind_again(index, scope) {
                self.finish(scope, Err(error), answer);
            }
        }
        if !scopes.iter().any(|scope| scope.takes(index)) {
            // What only this step still needed need not last through the stage.
            self.end_values(index, scopes);
            self.memory.release_before(start + 1);
        }
        // It stays so if no request is left.
        self.stage = Stage { times: start..timeline.end(), ..Stage::default() };
        let Some(end) = scopes.iter().filter(|scope| !scope.answered).map(Scope::bound_until).min() else { return };
        if let Err(error) = self.admit(start..end, scopes) {
            // Whether to try them again, and apart, is for the caller to decide.
            for scope in scopes.iter_mut().filter(|scope| !scope.answered) {
                self.finish(scope, Err(error.clone()), answer);
            }
        }
    }

    fn bind_again(&self, index: usize, scope: &mut Scope<'_>) -> Result<()> {
        let sized = self.size_late_step(index, scope);
        sized.map_err(|error| self.site.blame(&self.site.block.steps[index], |value| scope.shape(value), error))?;
        scope.control.check()?;
        let bind = || self.site.prepared.bindings.bind(self.site, scope);
        let binding = heap::within(&Temporaries::new(self.workspace), bind)??;
        // The request holds it to the end, even if the cache does not.
        self.tables.take(binding.bytes)?;
        scope.add_binding(binding);
        Ok(())
    }

    /// Sizes a late step from its operands' data. If only running it can, it runs now, with its results on the heap.
    fn size_late_step(&self, index: usize, scope: &mut Scope<'_>) -> Result<()> {
        let (block, step) = (self.site.block, &self.site.block.steps[index]);
        let results = size_results(self.site, index, |value| scope.shape(value), |value| self.view(scope, value))?;
        let is_sized = results.iter().all(|result| result.shape.is_some());
        let computes_on_host = step.kind == StepKind::Compute && block.device(step) == Device::Cpu;
        if !is_sized && !computes_on_host {
            return Err(Error::too_large("the size of a result overflows"));
        }
        // A result that could never fit fails its own request, and not the stage.
        let room = self.workspace.borrow().room();
        for (&output, result) in step.outputs.iter().zip(&results).filter(|_| computes_on_host) {
            let fits = |shape: &Vec<usize>| Output::on_heap(block.fact(output).dtype, None, room).set_shape(shape);
            result.shape.iter().try_for_each(fits)?;
        }
        scope.late = Some(Late { results, runs: is_sized && step.kind.has_buffers() });
        if !is_sized {
            self.recorded_step(index, scope, &[], None)?;
        }
        self.workspace.borrow_mut().pause()
    }

    /// M10: a stage's memory is admitted before it is allocated.
    fn admit(&mut self, times: Range<usize>, scopes: &mut [Scope<'_>]) -> Result<()> {
        let layout = Layout::new(self.site, times.clone(), scopes);
        let layout = layout.ok_or_else(|| Error::too_large("the request's working memory overflows"))?;
        self.memory.admit(&layout, scopes.len())?;
        layout.place(&self.memory, &mut self.workspace.borrow_mut(), scopes);
        let digest = self.site.queue.map_or([0; 32], |_| self.digest(times.clone(), scopes));
        self.stage = Stage { times, padding: layout.padding, digest };
        Ok(())
    }

    /// The list of bindings decides every offset in the stage's arena. Values that outlast a stage lie elsewhere.
    fn digest(&self, times: Range<usize>, scopes: &[Scope<'_>]) -> [u8; 32] {
        let (site, mut hasher) = (self.site, blake3::Hasher::new());
        let (start, end) = (times.start as u64, times.end as u64);
        let place = [site.prepared.number, start, end, self.memory.device_arena(), self.memory.faults];
        hasher.update(bytemuck::bytes_of(&place));
        for scope in scopes {
            hasher.update(&[scope.answered.into()]).update(&scope.binding().digest);
        }
        let steps = site.prepared.timeline.steps(if self.memory.has_lasting() { times } else { 0..0 });
        for step in steps.map(|(_, index)| &site.block.steps[index]) {
            let bases = step.operands().chain(step.outputs.iter().copied()).map(|value| site.base(value));
            for base in bases.filter(|&base| self.memory.lasting_on_device(base).is_some()) {
                let address = |scope: &Scope<'_>| scope.extent(base).map_or(0, |extent| extent.offset);
                scopes.iter().for_each(|scope| _ = hasher.update(&address(scope).to_le_bytes()));
            }
        }
        hasher.finalize().into()
    }
}
