//! Binds a block to one request's shapes, in one pass.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use millrace_ir::{
    Block, Data, NEEDED_BY, Result, StepKind, Tensor, ValueId, View, element_count, heap, known_sizes, shape_of,
};
use millrace_ops::{Facts, OPERAND_BYTES, Operand};

use crate::model::Site;

/// More than any arithmetic on shapes can need.
const ARITHMETIC_LIMIT: usize = 1 << 20;
/// What a binding takes for a value of ordinary rank.
const VALUE_BYTES: usize = size_of::<Option<Vec<usize>>>() + size_of::<Option<Tensor>>() + 64;
/// What a cache takes to find one binding.
const ENTRY_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Timing {
    /// Pruned, a view, or arithmetic that binding did: nothing is left to run.
    Never,
    /// Its results are sized, so they have places in the arena.
    Bound,
    /// Some size depends on data. It is bound when its turn comes, and its results go on the heap.
    Late,
}

pub(crate) struct Binding {
    /// A hash of the shapes fed and the outputs fetched, which within one block decide all the rest.
    pub digest: [u8; 32],
    /// By step.
    pub timings: Vec<Timing>,
    /// By value.
    pub shapes: Vec<Option<Vec<usize>>>,
    /// By value, the results of arithmetic on shapes.
    pub numbers: Vec<Option<Tensor>>,
}

impl Binding {
    fn new(site: Site<'_>, feeds: &[Option<View<'_>>], fetches: &[usize], key: &[usize]) -> Result<Self> {
        let block = site.block;
        let constant_shape = |value: &millrace_ir::Value| value.constant.and_then(|_| value.fact.sizes());
        let mut hasher = blake3::Hasher::new();
        key.iter().for_each(|word| _ = hasher.update(&word.to_le_bytes()));
        let mut binding = Self {
            digest: hasher.finalize().into(),
            timings: needed_steps(block, fetches),
            shapes: block.values.iter().map(constant_shape).collect(),
            numbers: vec![None; block.values.len()],
        };
        let mut absent = vec![false; block.values.len()];
        for (input, feed) in block.inputs.iter().zip(feeds) {
            binding.shapes[input.index()] = feed.map(|feed| feed.shape.to_vec());
            absent[input.index()] = feed.is_none();
        }
        for (index, step) in block.steps.iter().enumerate() {
            // A measure names every input that has the size it wants, and needs only one of them.
            let inputs: Vec<_> = step.inputs.iter().map(|input| input.filter(|id| !absent[id.index()])).collect();
            let sized = inputs.iter().flatten().all(|id| binding.shapes[id.index()].is_some());
            if binding.timings[index] == Timing::Late && sized {
                heap::reserve((inputs.len() + step.outputs.len()) * OPERAND_BYTES);
                let timing = binding.bind_step(site, index, &inputs);
                let blame = |error| site.blame(step, |id| binding.shapes[id.index()].as_deref(), error);
                binding.timings[index] = timing.map_err(blame)?;
            }
        }
        Ok(binding)
    }

    fn bind_step(&mut self, site: Site<'_>, index: usize, inputs: &[Option<ValueId>]) -> Result<Timing> {
        let (step, operator) = (&site.block.steps[index], &site.prepared.steps[index].operator);
        let sizes = |id: ValueId| self.shapes[id.index()].as_deref().unwrap_or_default();
        let data = |id: ValueId| {
            let base = site.base(id);
            let tensor = site.constant(base).or(self.numbers[base.index()].as_ref());
            let raw = if step.kind == StepKind::Measure { Data::Bytes(&[]) } else { tensor?.view().raw };
            Some(View { dtype: site.block.fact(id).dtype, shape: sizes(id), raw })
        };

        if matches!(step.kind, StepKind::Measure | StepKind::Arithmetic) {
            if inputs.iter().flatten().any(|&id| data(id).is_none()) {
                return Ok(Timing::Late);
            }
            let operands: Vec<_> = inputs.iter().map(|input| input.and_then(data)).collect();
            for (output, tensor) in step.outputs.iter().zip(operator.evaluate(&operands, ARITHMETIC_LIMIT)?) {
                self.shapes[output.index()] = Some(tensor.shape().to_vec());
                self.numbers[output.index()] = Some(tensor);
            }
            return Ok(Timing::Never);
        }

        let Some(shapes) = result_shapes(site, index, inputs, sizes, data)? else { return Ok(Timing::Late) };
        for (output, shape) in step.outputs.iter().zip(shapes) {
            self.shapes[output.index()] = Some(shape);
        }
        Ok(if step.kind == StepKind::View { Timing::Never } else { Timing::Bound })
    }

    /// Bytes of a value, or 0 if it is not sized.
    pub fn size_bytes(&self, block: &Block, value: ValueId) -> usize {
        self.shapes[value.index()]
            .as_ref()
            .map_or(0, |shape| shape.iter().product::<usize>() * block.fact(value).dtype.size())
    }
}

/// The shapes of a step's results, from its operands' shapes and whatever data is at hand. `None` if that is too little.
pub(crate) fn result_shapes<'a>(
    site: Site<'_>,
    index: usize,
    inputs: &[Option<ValueId>],
    sizes: impl Fn(ValueId) -> &'a [usize],
    data: impl Fn(ValueId) -> Option<View<'a>>,
) -> Result<Option<Vec<Vec<usize>>>> {
    let dims: Vec<_> = inputs.iter().map(|input| input.map(|id| shape_of(sizes(id)))).collect();
    let operands = inputs.iter().zip(&dims).map(|(input, dims)| {
        let id = (*input)?;
        Some(Operand { tensor: data(id), ..Operand::shaped(site.block.fact(id).dtype, dims.as_ref()?) })
    });
    let shapes = site.prepared.steps[index].operator.shapes(&Facts::new(&operands.collect::<Vec<_>>()))?;
    let shapes: Option<Vec<_>> = shapes.and_then(|shapes| shapes.iter().map(|it| known_sizes(it)).collect());
    shapes.iter().flatten().try_for_each(|shape| element_count(shape).map(drop))?;
    Ok(shapes)
}

/// A run is pruned to the steps that its fetches need, alike on every rank, and those that write resident values.
fn needed_steps(block: &Block, fetches: &[usize]) -> Vec<Timing> {
    let mut needed = vec![false; block.values.len()];
    fetches.iter().for_each(|&fetch| needed[block.outputs[fetch].index()] = true);
    let mut timings = vec![Timing::Never; block.steps.len()];
    for (step, timing) in block.steps.iter().zip(&mut timings).rev() {
        let is_fetched = |outputs: &[i64]| fetches.iter().any(|&fetch| outputs.binary_search(&(fetch as i64)).is_ok());
        let is_read = step.outputs.iter().any(|output| needed[output.index()]);
        if is_read || step.op.ints(NEEDED_BY).is_some_and(is_fetched) || step.op.writes_resident() {
            *timing = Timing::Late;
            step.operands().for_each(|operand| needed[operand.index()] = true);
        }
    }
    timings
}

/// The most that all caches of the process hold together, beyond the one binding a block that is charged with its plan.
const SHARED_BYTES: usize = 8 << 20;

type Entries = Mutex<HashMap<Vec<usize>, Arc<Binding>>>;

/// The caches that have some of [`SHARED_BYTES`], and how much of it they have.
static SHARERS: Mutex<(Vec<Weak<Entries>>, usize)> = Mutex::new((Vec::new(), 0));

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Recent bindings of one block, by the shapes fed and the outputs fetched.
pub(crate) struct BindingCache {
    /// Enough for one ordinary binding.
    pub own_bytes: usize,
    entries: Arc<Entries>,
}

impl BindingCache {
    pub fn new(block: &Block) -> Self {
        let numbers = block.steps.iter().filter(|step| matches!(step.kind, StepKind::Measure | StepKind::Arithmetic));
        Self { own_bytes: 1024 + VALUE_BYTES * (block.values.len() + numbers.count()), entries: Arc::default() }
    }

    pub fn bind(&self, site: Site<'_>, feeds: &[Option<View<'_>>], fetches: &[usize]) -> Result<Arc<Binding>> {
        let mut key = Vec::with_capacity(4 * feeds.len() + fetches.len());
        for feed in feeds {
            key.push(feed.map_or(usize::MAX, |feed| feed.rank()));
            key.extend(feed.map_or(&[][..], |feed| feed.shape));
        }
        key.extend(fetches);
        if let Some(binding) = lock(&self.entries).get(&key) {
            return Ok(binding.clone());
        }
        heap::reserve(self.own_bytes);
        let (binding, bytes) = heap::measure(|| Binding::new(site, feeds, fetches, &key).map(Arc::new));
        let (binding, bytes) = (binding?, bytes + key.capacity() * size_of::<usize>() + ENTRY_BYTES);
        heap::uncounted(|| self.keep(key, binding.clone(), bytes));
        Ok(binding)
    }

    fn keep(&self, key: Vec<usize>, binding: Arc<Binding>, bytes: usize) {
        let beyond_own = bytes.saturating_sub(self.own_bytes);
        if beyond_own > SHARED_BYTES {
            return;
        }
        let (sharers, used) = &mut *lock(&SHARERS);
        let mut shared = if lock(&self.entries).is_empty() { beyond_own } else { bytes };
        // Binding costs far less than running, so starting afresh is as good as any eviction rule.
        if *used + shared > SHARED_BYTES {
            let all = sharers.drain(..).filter_map(|entries| entries.upgrade()).chain([self.entries.clone()]);
            all.for_each(|entries| *lock(&entries) = HashMap::new());
            (*used, shared) = (0, beyond_own);
        }
        if shared > 0 {
            sharers.push(Arc::downgrade(&self.entries));
            *used += shared + ENTRY_BYTES;
        }
        lock(&self.entries).insert(key, binding);
    }
}
