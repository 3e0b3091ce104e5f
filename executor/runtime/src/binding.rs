//! Binds steps to one request's shapes, in one pass, as far as those decide their sizes.
//!
//! A request's first binding starts from its feeds. One that stops short of the block's end stops at a *late* step, whose
//! sizes depend on data. The next binding starts with that step, once its results are sized.

mod cache;

use std::ops::Range;

use millrace_ir::{
    Block, Data, Device, NEEDED_BY, Result, StepKind, Tensor, ValueId, View, element_count, heap, known_sizes, shape_of,
};
use millrace_ops::{Facts, OPERAND_BYTES, Operand};

pub(crate) use self::cache::BindingCache;
use crate::model::Site;
use crate::scope::Scope;

/// More than any arithmetic on shapes can need.
const ARITHMETIC_LIMIT: usize = 1 << 20;

/// What binding finds of one result. A pruned step's have neither.
#[derive(Clone, Default)]
pub(crate) struct Bound {
    pub shape: Option<Vec<usize>>,
    /// The result itself, if it is arithmetic on shapes.
    pub number: Option<Tensor>,
}

pub(crate) struct Binding {
    /// The times of its steps.
    pub times: Range<usize>,
    /// A hash of all that it decides about the work of a device. Zeros if it gives one none.
    pub digest: [u8; 32],
    /// The number of its first result.
    pub first: usize,
    pub results: Vec<Bound>,
    /// By time from its first, whether the step is left to run. It is not if it is pruned, a view or done already.
    runs: Vec<bool>,
    /// In a request's first binding only: by step of the whole block, whether the fetches need it.
    pub needed: Vec<bool>,
    /// What it takes of the heap, with its entry in a cache.
    pub bytes: usize,
}

impl Binding {
    /// Goes on from where the scope's bindings end.
    fn new(site: Site<'_>, scope: &Scope<'_>) -> Result<Self> {
        let (timeline, start) = (&site.prepared.timeline, scope.bound_until());
        let (first, results, runs, needed) = (timeline.results(start..start).start, Vec::new(), Vec::new(), Vec::new());
        let mut binding = Self { times: start..start, digest: [0; 32], first, results, runs, needed, bytes: 0 };
        match &scope.late {
            Some(late) => binding.push(late.runs, late.results.iter().cloned()),
            None => binding.needed = needed_steps(site.block, scope.fetches),
        }
        let after_late = binding.times.end;
        while let Some(index) = timeline.step(binding.times.end) {
            let step = &site.block.steps[index];
            heap::reserve((step.inputs.len() + step.outputs.len()) * OPERAND_BYTES);
            if !binding.needed.get(index).copied().unwrap_or_else(|| scope.needs(index)) {
                binding.push(false, step.outputs.iter().map(|_| Bound::default()));
                continue;
            }
            let known = Known { site, scope, binding: &binding };
            let blame = |error| site.blame(step, |value| known.shape(value), error);
            let Some(results) = known.bind_step(index).map_err(blame)? else { break };
            binding.push(step.kind.has_buffers(), results.into_iter());
        }
        binding.results.shrink_to_fit();
        if site.queue.is_some() {
            binding.digest = Known { site, scope, binding: &binding }.device_digest(after_late);
        }
        Ok(binding)
    }

    fn push(&mut self, runs: bool, results: impl ExactSizeIterator<Item = Bound>) {
        if self.results.len() + results.len() > self.results.capacity() {
            heap::reserve_for::<Bound>(self.results.len() + results.len());
        }
        self.times.end += 1;
        self.runs.push(runs);
        self.results.extend(results);
    }

    pub fn runs(&self, time: usize) -> bool {
        self.runs[time - self.times.start]
    }
}

/// What a scope knows, together with the binding that it will have next.
#[derive(Clone, Copy)]
struct Known<'a> {
    site: Site<'a>,
    scope: &'a Scope<'a>,
    binding: &'a Binding,
}

impl<'a> Known<'a> {
    fn new_result(self, value: ValueId) -> Option<&'a Bound> {
        self.binding.results.get(self.site.prepared.timeline.number(value)?.checked_sub(self.binding.first)?)
    }

    fn shape(self, value: ValueId) -> Option<&'a [usize]> {
        self.new_result(value).map_or_else(|| self.scope.shape(value), |result| result.shape.as_deref())
    }

    fn number(self, base: ValueId) -> Option<&'a Tensor> {
        self.new_result(base).map_or_else(|| self.scope.number(base), |result| result.number.as_ref())
    }

    /// `None` for a late step.
    fn bind_step(self, index: usize) -> Result<Option<Vec<Bound>>> {
        let (site, step) = (self.site, &self.site.block.steps[index]);
        let data = |id: ValueId| {
            let tensor = || site.constant(site.base(id)).or_else(|| self.number(site.base(id)));
            let raw = if step.kind == StepKind::Measure { Data::Bytes(&[]) } else { tensor()?.view().raw };
            Some(View { dtype: site.block.fact(id).dtype, shape: self.shape(id)?, raw })
        };
        if !matches!(step.kind, StepKind::Measure | StepKind::Arithmetic) {
            let results = size_results(site, index, |id| self.shape(id), data)?;
            return Ok(results.iter().all(|result| result.shape.is_some()).then_some(results));
        }
        // A measure names every input that has the size it wants, and needs only one of them. Arithmetic reads only
        // constants and other such steps.
        let operands: Vec<_> = step.inputs.iter().map(|input| input.and_then(data)).collect();
        let tensors = site.prepared.steps[index].operator.evaluate(&operands, ARITHMETIC_LIMIT)?;
        Ok(Some(tensors.into_iter().map(|it| Bound { shape: Some(it.shape().to_vec()), number: Some(it) }).collect()))
    }

    /// It leaves out the host's sizes, so that pictures of any size that are scaled to one share their launches.
    /// A late step's launch is never replayed, so operands count only from `after_late` on.
    fn device_digest(self, after_late: usize) -> [u8; 32] {
        let (block, mut words) = (self.site.block, Vec::new());
        for (time, index) in self.site.prepared.timeline.steps(self.binding.times.clone()) {
            let step = &block.steps[index];
            if self.binding.runs(time) && block.device(step) != Device::Cpu {
                words.push(time);
                for value in step.operands().filter(|_| time >= after_late).chain(step.outputs.iter().copied()) {
                    describe(&mut words, self.shape(value), self.number(self.site.base(value)));
                }
                heap::reserve(0);
            }
        }
        if words.is_empty() { [0; 32] } else { blake3::hash(bytemuck::cast_slice(&words)).into() }
    }
}

/// Appends words from which the shape and the number could be read back. The first is never [`usize::MAX`] - 1.
fn describe(words: &mut Vec<usize>, shape: Option<&[usize]>, number: Option<&Tensor>) {
    words.push(shape.map_or(usize::MAX, |shape| 2 * shape.len() + usize::from(number.is_some())));
    words.extend(shape.unwrap_or_default());
    let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | usize::from(byte));
    words.extend(number.iter().flat_map(|number| number.view().bytes().chunks(size_of::<usize>())).map(word));
}

/// Sizes a step's results from its operands' shapes and whatever data is at hand. One gets no shape if that is too little.
pub(crate) fn size_results<'a>(
    site: Site<'_>,
    index: usize,
    sizes: impl Fn(ValueId) -> Option<&'a [usize]>,
    data: impl Fn(ValueId) -> Option<View<'a>>,
) -> Result<Vec<Bound>> {
    let step = &site.block.steps[index];
    let dims: Vec<_> = step.inputs.iter().map(|input| input.and_then(&sizes).map(shape_of)).collect();
    let operands = step.inputs.iter().zip(&dims).map(|(input, dims)| {
        let id = (*input)?;
        Some(Operand { tensor: data(id), ..Operand::shaped(site.block.fact(id).dtype, dims.as_ref()?) })
    });
    let Some(shapes) = site.prepared.steps[index].operator.shapes(&Facts::new(&operands.collect::<Vec<_>>()))? else {
        return Ok(vec![Bound::default(); step.outputs.len()]);
    };
    let checked = |sizes: Vec<usize>| element_count(&sizes).map(|_| sizes);
    shapes.iter().map(|shape| Ok(Bound { shape: known_sizes(shape).map(checked).transpose()?, number: None })).collect()
}

/// A run is pruned to the steps that its fetches need, alike on every rank.
fn needed_steps(block: &Block, fetches: &[usize]) -> Vec<bool> {
    heap::reserve(block.values.len() + block.steps.len());
    let mut is_read = vec![false; block.values.len()];
    fetches.iter().for_each(|&fetch| is_read[block.outputs[fetch].index()] = true);
    let mut needed = vec![false; block.steps.len()];
    for (step, is_needed) in block.steps.iter().zip(&mut needed).rev() {
        let is_fetched = |outputs: &[i64]| fetches.iter().any(|&fetch| outputs.binary_search(&(fetch as i64)).is_ok());
        *is_needed = step.outputs.iter().any(|output| is_read[output.index()])
            || step.op.ints(NEEDED_BY).is_some_and(is_fetched);
        if *is_needed {
            step.operands().for_each(|operand| is_read[operand.index()] = true);
        }
    }
    needed
}
