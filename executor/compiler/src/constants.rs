//! The constants of the program being compiled: small ones by value, large ones by recipe.

mod folding;
mod magnitude;
mod narrowing;
mod quantizing;

use std::collections::HashMap;

use millrace_ir::heap;
use millrace_ir::{
    Block, ConstId, Constant, DType, Fact, Graph, Literal, Op, Result, Source, Tensor, Threshold, Value, ValueId,
    byte_size, shape_of,
};
use millrace_ops::number::converted;

use self::folding::Folding;
pub use self::magnitude::Magnitude;

/// The most bytes of a constant that a plan holds itself.
const INLINE_BYTES: Threshold = Threshold::new(1 << 10, 32);

pub struct Constants<'a> {
    literals: &'a [Literal],
    entries: Vec<Constant>,
    by_source: HashMap<Source, ConstId>,
    /// By literal, its entry. Equal small literals share one.
    imported: Vec<ConstId>,
    folding: Folding,
    /// FP32 numbers that stand in for 16-bit ones, and the type of each of those.
    widened: HashMap<ConstId, DType>,
    /// For those that a `DequantizeLinear` made, that and its operands. A small one has no recipe to tell.
    dequantized: HashMap<ConstId, (Op, [Option<ConstId>; 3])>,
    /// For those that have been read, whether all their numbers are finite.
    finite: HashMap<ConstId, bool>,
    /// For those that have been read, how they fit a 16-bit type.
    magnitudes: HashMap<(ConstId, DType), Magnitude>,
}

impl<'a> Constants<'a> {
    pub fn new(literals: &'a [Literal]) -> Result<Self> {
        let sizes = literals.iter().map(|it| byte_size(it.dtype(), it.shape())).collect::<Result<Vec<_>>>()?;
        let folding = Folding::new(sizes.iter().copied().fold(0, usize::saturating_add));
        let (entries, by_source, imported, widened, dequantized, finite, magnitudes) = Default::default();
        let mut this =
            Self { literals, entries, by_source, imported, folding, widened, dequantized, finite, magnitudes };
        for ((index, literal), size) in (0..).zip(literals).zip(sizes) {
            let source = match size <= INLINE_BYTES.get() || literal.dtype() == DType::Text {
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

    /// Adds a value that is this constant.
    pub fn value(&self, graph: &mut Graph, id: ConstId) -> ValueId {
        graph.add_value(Value { fact: self.fact(id), constant: Some(id), ..Value::default() })
    }

    /// Adds a value that is this list of integers.
    pub fn vector(&mut self, graph: &mut Graph, elements: Vec<i64>) -> ValueId {
        let constant = self.inline(Tensor::vector(elements));
        self.value(graph, constant)
    }

    pub fn inline(&mut self, tensor: Tensor) -> ConstId {
        self.add(tensor.dtype(), tensor.shape().to_vec(), Source::Inline(tensor))
    }

    fn add(&mut self, dtype: DType, shape: Vec<usize>, source: Source) -> ConstId {
        if self.by_source.len() == self.by_source.capacity() {
            heap::reserve_for::<(Source, ConstId)>(3 * self.by_source.len());
        }
        *self.by_source.entry(source).or_insert_with_key(|source| {
            heap::push(&mut self.entries, Constant { dtype, shape, source: source.clone() });
            ConstId(self.entries.len() as u32 - 1)
        })
    }

    /// [`Constants::fold`] for an operator with one result.
    pub fn apply(&mut self, op: Op, inputs: &[ConstId]) -> Option<ConstId> {
        let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
        self.fold(&op, &millrace_ops::build(&op, inputs.len(), 1).ok()?, &inputs).map(|results| results[0])
    }

    pub fn note_dequantizing(&mut self, op: &Op, operands: &[Option<ConstId>], result: ConstId) {
        self.dequantized.insert(result, (op.clone(), [0, 1, 2].map(|index| *operands.get(index)?)));
    }

    /// The `DequantizeLinear` that made a constant, and its operands.
    pub fn dequantized_from(&self, id: ConstId) -> Option<(Op, [Option<ConstId>; 3])> {
        self.dequantized.get(&id).cloned()
    }

    pub fn reshape(&mut self, id: ConstId, shape: &[usize]) -> Option<ConstId> {
        if self.get(id).shape == shape {
            return Some(id);
        }
        let shape = self.inline(Tensor::vector(shape.iter().map(|&size| size as i64).collect()));
        self.apply(Op::new("Reshape").with("allowzero", true), &[id, shape])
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
                    let mut hasher = blake3::Hasher::new();
                    let bytes = self.literals[*index as usize].bytes().map_or(&[][..], |bytes| bytes);
                    heap::mapped_parts(bytes).for_each(|part| _ = hasher.update(part));
                    *digest = hasher.finalize().into();
                }
                Source::Derived { inputs, .. } => {
                    inputs.iter_mut().flatten().for_each(|id| *id = renumbered[id.index()])
                }
            }
            heap::push(&mut kept, constant);
        }
        for_each_constant(root, &mut |id| *id = renumbered[id.index()]);
        kept
    }
}

fn for_each_constant(block: &mut Block, visit: &mut dyn FnMut(&mut ConstId)) {
    block.values.iter_mut().filter_map(|value| value.constant.as_mut()).for_each(&mut *visit);
    block.steps.iter_mut().flat_map(|step| &mut step.blocks).for_each(|nested| for_each_constant(nested, visit));
}
