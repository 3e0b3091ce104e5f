//! Turns a node that reads only constants into constants, so that it runs at load and not with each request.
//!
//! Following a recipe must neither fail nor take long. So a node is evaluated while compiling, which proves both,
//! unless it is large and of a kind for which both are certain. One that fails or is over a limit stays a step.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};

use millrace_ir::{
    ConstId, Constant, DType, Error, Fact, Op, Result, Source, Tensor, Threshold, View, byte_size, known_sizes,
    shape_of,
};
use millrace_ops::{Facts, Inputs, Instance, Operand, Role, RunContext, Types};

use super::{Constants, INLINE_BYTES};

/// A fold that reads and writes no more than this is small: it is evaluated, and its results are remembered.
const SMALL_BYTES: Threshold = Threshold::new(1 << 20, 200);
/// A literal of floats that is larger is weights. Inference has no use for those, so their folds wait if they can.
const WEIGHTS_BYTES: Threshold = Threshold::new(64 << 10, 100);
/// The most by which one fold's results may exceed four times its operands.
const EXPANSION_BYTES: Threshold = Threshold::new(32 << 20, 300);
/// What each budget of bytes starts with.
const BUDGET_BYTES: Threshold = Threshold::new(256 << 20, 4000);
/// Real models fold in proportion to their weights: dequantising makes them four times as large, and later folds copy
/// them.
const BUDGET_PER_BYTE: Threshold = Threshold::new(16, 0);

/// Beside pointwise operators and views, those that take time in proportion to their size and cannot fail on data.
const DEFERRABLE: &[&str] = &[
    "Cast",
    "Concat",
    "ConstantOfShape",
    "DequantizeLinear",
    "Expand",
    "QuantizeLinear",
    "ReduceL2",
    "ReduceMean",
    "ReduceSum",
    "Slice",
    "Split",
    "Tile",
    "Transpose",
    "Trilu",
];

/// A result's type, and its shape if that follows without evaluating.
type Predicted = (DType, Option<Vec<usize>>);

/// What folding may still spend. It counts work and not time, so plans are reproducible.
pub(super) struct Folding {
    /// Bytes that small folds may read and write. Inference depends on these, so large ones cannot use them up.
    small_bytes: usize,
    /// Bytes that evaluating large folds may read and write.
    large_bytes: usize,
    /// Bytes that large folds may add to the constants.
    growth: usize,
    /// The part of that which may go beyond four times a fold's operands.
    expansion: usize,
    operations: Operations,
    /// The results of small folds that are too large to inline.
    small_results: HashMap<ConstId, Tensor>,
    /// Those of the last large evaluation, which the next one often reads.
    last_results: HashMap<ConstId, Tensor>,
}

impl Folding {
    pub fn new(literal_bytes: usize) -> Self {
        let base = BUDGET_BYTES.get();
        let proportional = base.saturating_add(literal_bytes.saturating_mul(BUDGET_PER_BYTE.get()));
        Self {
            small_bytes: base,
            large_bytes: proportional,
            growth: proportional,
            expansion: base,
            operations: Operations(Cell::new((literal_bytes as u64).saturating_mul(1024).saturating_add(1 << 34))),
            small_results: HashMap::new(),
            last_results: HashMap::new(),
        }
    }

    /// The most bytes that a large fold may write.
    fn room(&self, read: usize) -> usize {
        read.saturating_mul(4).saturating_add(self.expansion.min(EXPANSION_BYTES.get())).min(self.growth)
    }

    fn grow(&mut self, read: usize, written: usize) -> Option<()> {
        let growth = self.growth.checked_sub(written.max(read / 4)).filter(|_| written <= self.room(read))?;
        self.growth = growth;
        self.expansion -= written.saturating_sub(read.saturating_mul(4));
        Some(())
    }
}

/// The arithmetic operations that evaluations may still do.
struct Operations(Cell<u64>);

impl Operations {
    fn spend(&self, count: u64) -> Result<()> {
        self.0.set(self.0.get().checked_sub(count).ok_or_else(|| Error::too_large("too much to fold"))?);
        Ok(())
    }

    fn evaluate(&self, operator: &Instance, operands: &[Option<View<'_>>], limit: usize) -> Result<Vec<Tensor>> {
        let shape = operator.sizes(operands)?.into_iter().next().flatten();
        let counted = shape.map_or(0, |shape| operator.operations(&Inputs::new(operands, self), &shape));
        if counted == 0 {
            return operator.evaluate_within(&Inputs::new(operands, self), limit);
        }
        self.spend(counted)?;
        operator.evaluate(operands, limit)
    }
}

/// An operator that does not count its operations still looks at the deadline after about every million.
impl RunContext for Operations {
    fn run(&self, _: usize, _: &[View<'_>]) -> Result<Vec<Tensor>> {
        Err(Error::internal("a node with blocks is never folded"))
    }

    fn output_facts(&self, _: usize) -> Vec<Fact> {
        Vec::new()
    }

    fn check_wanted(&self) -> Result<()> {
        self.spend(1 << 21)
    }
}

impl Constants<'_> {
    /// The results of an operator on constants. `None` if it fails, which is then for a request to find, or if it is
    /// over a limit.
    pub fn fold(&mut self, op: &Op, operator: &Instance, inputs: &[Option<ConstId>]) -> Option<Vec<ConstId>> {
        let read = inputs.iter().flatten().map(|&id| self.get(id).size_bytes()).fold(0, usize::saturating_add);
        let predicted = self.predict(operator, inputs)?;
        let bytes = |(dtype, shape): &Predicted| byte_size(*dtype, shape.as_ref()?).ok();
        let written = predicted.iter().try_fold(0usize, |sum, result| sum.checked_add(bytes(result)?));
        let outputs = predicted.len() as u32;
        let recipe = |output| Source::Derived { op: op.clone(), inputs: inputs.to_vec(), outputs, output };
        // A recipe that is already kept has been paid for.
        let kept = (0..outputs).map(|output| self.by_source.get(&recipe(output)).copied()).collect::<Option<_>>();
        if kept.is_some() {
            return kept;
        }
        let is_small = read.saturating_add(written.unwrap_or(0)) <= SMALL_BYTES.get().min(self.folding.small_bytes)
            && inputs.iter().flatten().all(|&id| !self.needs_recipe(id));

        let is_weights = |constant: &Constant| {
            matches!(constant.source, Source::Literal { .. })
                && constant.dtype.is_float()
                && constant.size_bytes() > WEIGHTS_BYTES.get()
        };
        let may_wait = !is_small
            || (written > Some(INLINE_BYTES.get()) && inputs.iter().flatten().any(|&id| is_weights(self.get(id))));
        if may_wait && let Some(written) = written.filter(|_| self.is_deferrable(op, operator, inputs, &predicted)) {
            if operator.role() == Role::Pointwise && written <= self.folding.room(read) {
                // Each operand is broadcast to the result, however small it is.
                let elements = (written / predicted.first()?.0.size()) as u64;
                self.folding.operations.spend(elements.saturating_mul(inputs.len() as u64)).ok()?;
            }
            self.folding.grow(read, written)?;
            let add = |(output, (dtype, shape)): (u32, Predicted)| Some(self.add(dtype, shape?, recipe(output)));
            return (0..).zip(predicted).map(add).collect();
        }

        let room = self.folding.room(read).max(if is_small { SMALL_BYTES.get() } else { 0 });
        // Plans hold text themselves, so it must stay small.
        let has_text = predicted.iter().any(|result| result.0 == DType::Text);
        let room = if has_text { room.min(SMALL_BYTES.get()) } else { room };
        if written > Some(room) {
            return None;
        }
        let budget = if is_small { &mut self.folding.small_bytes } else { &mut self.folding.large_bytes };
        *budget = budget.checked_sub(read.saturating_add(written.unwrap_or(0)))?;
        let tensors = self.tensors(inputs)?;
        let views: Vec<_> = inputs.iter().map(|input| input.map(|id| tensors[&id].view())).collect();
        let results = self.folding.operations.evaluate(operator, &views, room).ok()?;
        let size = results.iter().map(Tensor::size_bytes).sum();
        let is_small = is_small && size <= SMALL_BYTES.get();
        if has_text && size > SMALL_BYTES.get() {
            return None;
        }
        if is_small {
            self.folding.small_bytes = self.folding.small_bytes.saturating_sub(size - written.unwrap_or(0).min(size));
        } else {
            self.folding.grow(read, size)?;
            self.folding.last_results.clear();
        }
        Some((0..).zip(results).map(|(output, tensor)| self.keep(tensor, recipe(output), is_small)).collect())
    }

    /// A constant's value, if making it is within the budget.
    pub fn tensor(&mut self, id: ConstId) -> Option<Tensor> {
        self.tensors(&[Some(id)])?.remove(&id)
    }

    /// Evaluates an operator at the cost of the budget for arithmetic. A result above `limit` bytes is an error.
    pub fn evaluate(&self, operator: &Instance, operands: &[Option<View<'_>>], limit: usize) -> Result<Vec<Tensor>> {
        self.folding.operations.evaluate(operator, operands, limit)
    }

    fn is_deferrable(&self, op: &Op, operator: &Instance, inputs: &[Option<ConstId>], results: &[Predicted]) -> bool {
        let integer_division = matches!(op.standard_name(), "Div" | "Mod" | "Pow") && !results[0].0.is_float();
        let simple = matches!(operator.role(), Role::Pointwise | Role::View)
            || DEFERRABLE.contains(&op.standard_name())
            || op.is_fused("JoinBlocks");
        let mut types = inputs.iter().flatten().map(|&id| self.get(id).dtype).chain(results.iter().map(|it| it.0));
        simple && !integer_division && types.all(|dtype| dtype != DType::Text)
    }

    fn keep(&mut self, tensor: Tensor, recipe: Source, is_small: bool) -> ConstId {
        if tensor.size_bytes() <= INLINE_BYTES.get() || tensor.dtype() == DType::Text {
            return self.inline(tensor);
        }
        let id = self.add(tensor.dtype(), tensor.shape().to_vec(), recipe);
        if is_small { &mut self.folding.small_results } else { &mut self.folding.last_results }.insert(id, tensor);
        id
    }

    fn remembered(&self, id: ConstId) -> Option<&Tensor> {
        self.folding.small_results.get(&id).or_else(|| self.folding.last_results.get(&id))
    }

    fn needs_recipe(&self, id: ConstId) -> bool {
        matches!(self.get(id).source, Source::Derived { .. }) && self.remembered(id).is_none()
    }

    /// These constants' values. Those that have only a recipe are made, at the cost of the budget for large folds.
    pub(super) fn tensors(&mut self, wanted: &[Option<ConstId>]) -> Option<HashMap<ConstId, Tensor>> {
        // By constant, the last one that is made from it. Each comes after its ingredients.
        let mut last_uses: BTreeMap<_, _> = wanted.iter().flatten().map(|&id| (id, None)).collect();
        let mut next = last_uses.keys().next_back().copied();
        while let Some(id) = next {
            if let (Source::Derived { inputs, .. }, true) = (&self.entries[id.index()].source, self.needs_recipe(id)) {
                let touched = inputs.iter().flatten().chain([&id]).map(|&id| self.get(id).size_bytes());
                // The floor keeps walks along chains of tiny recipes within the budget too.
                let touched = touched.fold(SMALL_BYTES.get() / 256, usize::saturating_add);
                self.folding.large_bytes = self.folding.large_bytes.checked_sub(touched)?;
                inputs.iter().flatten().for_each(|&input| _ = last_uses.entry(input).or_insert(Some(id)));
            }
            next = last_uses.range(..id).next_back().map(|(&id, _)| id);
        }
        let mut held: HashMap<_, Tensor> = HashMap::new();
        for &id in last_uses.keys() {
            let tensor = match (&self.get(id).source, self.remembered(id)) {
                (Source::Inline(tensor), _) | (_, Some(tensor)) => tensor.clone(),
                (Source::Literal { index, .. }, _) => self.literals[*index as usize].to_tensor().ok()?,
                (Source::Derived { op, inputs, outputs, output }, _) => {
                    let operator = millrace_ops::build(op, inputs.len(), *outputs as usize).ok()?;
                    let views: Vec<_> = inputs.iter().map(|input| input.map(|id| held[&id].view())).collect();
                    let mut results = self.folding.operations.evaluate(&operator, &views, usize::MAX).ok()?;
                    let spent = inputs.iter().flatten().filter(|&input| last_uses[input] == Some(id));
                    spent.for_each(|input| _ = held.remove(input));
                    results.swap_remove(*output as usize)
                }
            };
            held.insert(id, tensor);
        }
        Some(held)
    }

    fn predict(&self, operator: &Instance, inputs: &[Option<ConstId>]) -> Option<Vec<Predicted>> {
        let constants: Vec<_> = inputs.iter().map(|input| input.map(|id| self.get(id))).collect();
        let dtypes: Vec<_> = constants.iter().map(|constant| constant.map(|constant| constant.dtype)).collect();
        let types = operator.types(&Types::new(&dtypes, &[])).ok()?;
        let shapes: Vec<_> = constants.iter().map(|constant| constant.map(|it| shape_of(&it.shape))).collect();
        let operands = constants.iter().zip(&shapes).map(|(constant, shape)| {
            let constant = (*constant)?;
            Some(Operand {
                tensor: constant.inline().map(Tensor::view),
                ..Operand::shaped(constant.dtype, shape.as_ref()?)
            })
        });
        let shapes = operator.shapes(&Facts::new(&operands.collect::<Vec<_>>())).ok()?;
        let sizes = |index: usize| known_sizes(&shapes.as_ref()?[index]);
        Some(types.into_iter().enumerate().map(|(index, dtype)| (dtype, sizes(index))).collect())
    }
}
