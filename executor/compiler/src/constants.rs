//! The constants of the program being compiled: small ones by value, large ones by recipe.

use std::collections::HashMap;

use millrace_ir::{
    Block, ConstId, Constant, DType, Fact, Graph, Literal, Op, Result, Source, Tensor, Value, ValueId, byte_size,
    known_sizes, shape_of,
};
use millrace_ops::number::converted;
use millrace_ops::{Facts, Instance, Operand, Role, Types};

/// The most bytes of a constant that a plan holds itself.
const INLINE_BYTES: usize = 1 << 10;
/// A fold that reads and writes no more than this is evaluated while compiling, which proves that it succeeds.
const EAGER_BYTES: usize = 1 << 20;
/// The most bytes that those evaluations may touch in all, and the most by which folding may grow the constants.
/// What is over either limit is not folded, and runs with the request under its memory limit.
const BUDGET_BYTES: usize = 256 << 20;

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

pub struct Constants<'a> {
    literals: &'a [Literal],
    entries: Vec<Constant>,
    by_source: HashMap<Source, ConstId>,
    /// By literal, its entry. Equal small literals share one.
    imported: Vec<ConstId>,
    /// Results of eager folds that are too large to inline.
    evaluated: HashMap<ConstId, Tensor>,
    work_left: usize,
    growth_left: usize,
}

impl<'a> Constants<'a> {
    pub fn new(literals: &'a [Literal]) -> Result<Self> {
        let (entries, by_source, imported, evaluated) = Default::default();
        let mut this = Self {
            literals,
            entries,
            by_source,
            imported,
            evaluated,
            work_left: BUDGET_BYTES,
            growth_left: BUDGET_BYTES,
        };
        for (index, literal) in (0..).zip(literals) {
            let size = byte_size(literal.dtype(), literal.shape())?;
            // Dequantising weights makes them four times as large, and later folds copy them.
            this.growth_left = this.growth_left.saturating_add(16 * size);
            let source = match size <= INLINE_BYTES || literal.dtype() == DType::Text {
                true => Source::Inline(literal.to_tensor()?),
                false => Source::Literal { index, digest: [0; 32] },
            };
            let id = this.add(literal.dtype(), literal.shape().to_vec(), source);
            this.imported.push(id);
        }
        Ok(this)
    }

    /// The entry for a `ConstId` of the imported program.
    pub fn imported(&self, literal: ConstId) -> ConstId {
        self.imported[literal.index()]
    }

    pub fn get(&self, id: ConstId) -> &Constant {
        &self.entries[id.index()]
    }

    pub fn fact(&self, id: ConstId) -> Fact {
        Fact::new(self.get(id).dtype, shape_of(&self.get(id).shape))
    }

    /// The value of a small constant that has one number.
    pub fn scalar(&self, id: ConstId) -> Option<f64> {
        let tensor = self.get(id).inline().filter(|tensor| tensor.dtype().is_number() && tensor.view().len() == 1)?;
        Some(converted::<f64>(tensor.view())[0])
    }

    /// Adds a value that is this list of integers.
    pub fn vector(&mut self, graph: &mut Graph, elements: Vec<i64>) -> ValueId {
        let constant = self.inline(Tensor::vector(elements));
        graph.add_value(Value { fact: self.fact(constant), constant: Some(constant), ..Value::default() })
    }

    pub fn inline(&mut self, tensor: Tensor) -> ConstId {
        self.add(tensor.dtype(), tensor.shape().to_vec(), Source::Inline(tensor))
    }

    fn add(&mut self, dtype: DType, shape: Vec<usize>, source: Source) -> ConstId {
        *self.by_source.entry(source).or_insert_with_key(|source| {
            self.entries.push(Constant { dtype, shape, source: source.clone() });
            ConstId(self.entries.len() as u32 - 1)
        })
    }

    fn tensor(&self, id: ConstId) -> Option<Tensor> {
        match &self.get(id).source {
            Source::Inline(tensor) => Some(tensor.clone()),
            Source::Literal { index, .. } => self.literals[*index as usize].to_tensor().ok(),
            Source::Derived { .. } => self.evaluated.get(&id).cloned(),
        }
    }

    /// [`Constants::fold`] for an operator with one result.
    pub fn apply(&mut self, op: Op, inputs: &[ConstId]) -> Option<ConstId> {
        let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
        self.fold(&op, &millrace_ops::build(&op, inputs.len(), 1).ok()?, &inputs).map(|results| results[0])
    }

    pub fn reshape(&mut self, id: ConstId, shape: &[usize]) -> Option<ConstId> {
        if self.get(id).shape == shape {
            return Some(id);
        }
        let shape = self.inline(Tensor::vector(shape.iter().map(|&size| size as i64).collect()));
        self.apply(Op::new("Reshape").with("allowzero", true), &[id, shape])
    }

    /// The results of an operator on constants. `None` if it fails, which is then for a request to find, or if it is
    /// over a limit.
    pub fn fold(&mut self, op: &Op, operator: &Instance, inputs: &[Option<ConstId>]) -> Option<Vec<ConstId>> {
        let read = inputs.iter().flatten().map(|&id| self.get(id).size_bytes()).fold(0, usize::saturating_add);
        let predicted = self.predict(operator, inputs)?;
        let bytes = |(dtype, shape): &(DType, Option<Vec<usize>>)| byte_size(*dtype, shape.as_ref()?).ok();
        let written = predicted.iter().try_fold(0usize, |sum, result| sum.checked_add(bytes(result)?));
        let outputs = predicted.len() as u32;
        let recipe = |output| Source::Derived { op: op.clone(), inputs: inputs.to_vec(), outputs, output };

        if read.saturating_add(written.unwrap_or(0)) <= EAGER_BYTES.min(self.work_left)
            && let Some(tensors) = inputs
                .iter()
                .map(|id| id.map_or(Some(None), |id| self.tensor(id).map(Some)))
                .collect::<Option<Vec<_>>>()
        {
            self.work_left -= read;
            let views: Vec<_> = tensors.iter().map(|tensor| tensor.as_ref().map(Tensor::view)).collect();
            let results = operator.evaluate(&views, EAGER_BYTES).ok()?;
            let written = results.iter().map(Tensor::size_bytes).sum();
            self.work_left = self.work_left.saturating_sub(written);
            if written > EAGER_BYTES {
                return None;
            }
            return Some((0..).zip(results).map(|(output, tensor)| self.keep(tensor, recipe(output))).collect());
        }

        let integer_division = matches!(op.standard_name(), "Div" | "Mod" | "Pow") && !predicted[0].0.is_float();
        let simple = matches!(operator.role(), Role::Pointwise | Role::View)
            || DEFERRABLE.contains(&op.standard_name())
            || op.is_fused("JoinBlocks");
        let mut types =
            inputs.iter().flatten().map(|&id| self.get(id).dtype).chain(predicted.iter().map(|result| result.0));
        if !simple || integer_division || types.any(|dtype| dtype == DType::Text) {
            return None;
        }
        let written = written.filter(|&written| written <= read.saturating_mul(4).saturating_add(EAGER_BYTES))?;
        self.growth_left = self.growth_left.checked_sub(written.max(read / 4))?;
        (0..).zip(predicted).map(|(output, (dtype, shape))| Some(self.add(dtype, shape?, recipe(output)))).collect()
    }

    fn keep(&mut self, tensor: Tensor, recipe: Source) -> ConstId {
        if tensor.size_bytes() <= INLINE_BYTES || tensor.dtype() == DType::Text {
            return self.inline(tensor);
        }
        let id = self.add(tensor.dtype(), tensor.shape().to_vec(), recipe);
        self.evaluated.insert(id, tensor);
        id
    }

    /// Each result's type, and its shape if that follows without evaluating.
    fn predict(&self, operator: &Instance, inputs: &[Option<ConstId>]) -> Option<Vec<(DType, Option<Vec<usize>>)>> {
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

    /// Keeps what the plan uses, and renumbers the plan to match.
    pub fn finish(self, root: &mut Block) -> Vec<Constant> {
        let mut used = vec![false; self.entries.len()];
        for_each_constant(root, &mut |id| used[id.index()] = true);
        for (index, constant) in self.entries.iter().enumerate().rev() {
            if let (true, Source::Derived { inputs, .. }) = (used[index], &constant.source) {
                inputs.iter().flatten().for_each(|input| used[input.index()] = true);
            }
        }
        let mut renumbered = Vec::with_capacity(used.len());
        let mut kept = Vec::new();
        for (mut constant, used) in self.entries.into_iter().zip(used) {
            renumbered.push(ConstId(kept.len() as u32));
            if !used {
                continue;
            }
            match &mut constant.source {
                Source::Inline(_) => {}
                Source::Literal { index, digest } => {
                    *digest = blake3::hash(self.literals[*index as usize].bytes().map_or(&[], |bytes| bytes)).into();
                }
                Source::Derived { inputs, .. } => {
                    inputs.iter_mut().flatten().for_each(|id| *id = renumbered[id.index()])
                }
            }
            kept.push(constant);
        }
        for_each_constant(root, &mut |id| *id = renumbered[id.index()]);
        kept
    }
}

fn for_each_constant(block: &mut Block, visit: &mut dyn FnMut(&mut ConstId)) {
    block.values.iter_mut().filter_map(|value| value.constant.as_mut()).for_each(&mut *visit);
    block.steps.iter_mut().flat_map(|step| &mut step.blocks).for_each(|nested| for_each_constant(nested, visit));
}
