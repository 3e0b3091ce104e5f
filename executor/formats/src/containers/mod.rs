//! Turns sequences and optionals into tensors, so that the compiler and the runtime never meet one.
//!
//! A sequence is its chunks and an empty tensor of its elements' type. An optional is its value and a flag.

mod blocks;
mod operators;

use std::collections::HashMap;
use std::mem::take;

use millrace_ir::{DType, Graph, Literal, Node, Op, Origin, Result, Tensor, Value, ValueId, bail, ensure};

pub(crate) use self::operators::names;
use crate::written::Import;

pub(crate) fn lower(root: &mut Graph, import: &mut Import<'_>) -> Result<()> {
    if !has_containers(root) {
        return Ok(());
    }
    let tensors = vec![Kind::default(); root.inputs.len()];
    let outputs = Lowering::new(root, import).run(&tensors)?;
    Lowering::new(root, import).give(outputs, &[])
}

fn has_containers(graph: &Graph) -> bool {
    graph.nodes.iter().any(|node| names().any(|name| node.op.is(name)) || node.blocks.iter().any(has_containers))
}

#[derive(Clone, Copy, Default)]
struct Kind {
    sequence: bool,
    optional: bool,
}

/// The tensors that stand for one written value.
#[derive(Clone)]
struct Held {
    /// The tensor itself, or a sequence's chunks.
    value: ValueId,
    /// For a sequence, a tensor of its elements' type.
    like: Option<ValueId>,
    /// For an optional, whether it has a value.
    present: Option<ValueId>,
    source: Source,
}

/// What a sequence was made from. Reading that instead keeps shapes known, and often leaves the sequence unused.
#[derive(Clone, Default)]
enum Source {
    #[default]
    Unknown,
    Items(Vec<ValueId>),
    /// A `SplitPart`, and its first two operands.
    Split(Op, ValueId, Option<ValueId>),
}

impl Held {
    fn tensor(value: ValueId) -> Self {
        Self { value, like: None, present: None, source: Source::Unknown }
    }

    fn kind(&self) -> Kind {
        Kind { sequence: self.like.is_some(), optional: self.present.is_some() }
    }

    fn parts(&self) -> impl Iterator<Item = ValueId> + use<> {
        [Some(self.value), self.like, self.present].into_iter().flatten()
    }
}

struct Lowering<'a, 'text> {
    /// Holds the nodes that are finished.
    graph: &'a mut Graph,
    import: &'a mut Import<'text>,
    /// Every value that is not just itself.
    held: HashMap<ValueId, Held>,
    /// Those of the node that is being lowered.
    origins: Vec<Origin>,
}

impl<'a, 'text> Lowering<'a, 'text> {
    fn new(graph: &'a mut Graph, import: &'a mut Import<'text>) -> Self {
        Self { graph, import, held: HashMap::new(), origins: Vec::new() }
    }

    /// Lowers the graph for inputs of these kinds, and leaves its outputs for [`Self::give`].
    fn run(mut self, inputs: &[Kind]) -> Result<Vec<Held>> {
        let written = take(&mut self.graph.inputs);
        self.graph.inputs = self.define(&written, inputs);
        for node in take(&mut self.graph.nodes) {
            let label = node.label();
            self.origins.clone_from(&node.origins);
            self.visit(node).map_err(|error| error.within(label))?;
        }
        Ok(self.graph.outputs.iter().map(|&output| self.get(output)).collect())
    }

    /// Sets the graph's outputs, as values of these kinds. Those after the last kind are tensors.
    fn give(mut self, outputs: Vec<Held>, kinds: &[Kind]) -> Result<()> {
        let written = take(&mut self.graph.outputs);
        for (index, (output, written)) in outputs.into_iter().zip(written).enumerate() {
            let coerced = self.coerce(output, kinds.get(index).copied().unwrap_or_default());
            let coerced =
                coerced.map_err(|it| it.within(format_args!("output '{}'", self.graph.value(written).name)))?;
            self.graph.outputs.extend(coerced.parts());
        }
        Ok(())
    }

    fn visit(&mut self, mut node: Node) -> Result<()> {
        if !node.blocks.is_empty() {
            return if node.op.is("SequenceMap") { self.map(node) } else { self.control(node) };
        }
        if let Some(result) = self.operator(&node)? {
            self.held.insert(node.outputs[0], result);
            return Ok(());
        }
        for input in node.inputs.iter_mut().flatten() {
            *input = self.tensor(*input)?;
        }
        self.graph.nodes.push(node);
        Ok(())
    }

    /// Makes written values of these kinds, and gives all their parts. Those after the last kind are tensors.
    fn define(&mut self, values: &[ValueId], kinds: &[Kind]) -> Vec<ValueId> {
        let mut parts = Vec::new();
        for (index, &value) in values.iter().enumerate() {
            let kind = kinds.get(index).copied().unwrap_or_default();
            let [like, present] = [kind.sequence, kind.optional].map(|has| has.then(|| self.new_value()));
            let held = Held { like, present, ..Held::tensor(value) };
            parts.extend(held.parts());
            self.held.insert(value, held);
        }
        parts
    }

    fn get(&self, value: ValueId) -> Held {
        self.held.get(&value).cloned().unwrap_or_else(|| Held::tensor(value))
    }

    /// An optional may stand where its value is wanted, and the other way round, as exporters mix them in loops.
    fn coerce(&mut self, mut held: Held, kind: Kind) -> Result<Held> {
        let noun = |sequence| if sequence { "a sequence" } else { "a tensor" };
        let is_sequence = held.kind().sequence;
        ensure!(is_sequence == kind.sequence, "it is {}, but must be {}", noun(is_sequence), noun(kind.sequence));
        match (held.present, kind.optional) {
            (None, true) => held.present = Some(self.flag(true)?),
            (Some(present), false) => {
                let value = self.emit(Op::fused("OptionalGetElement"), vec![Some(held.value), Some(present)])?;
                held = Held { like: held.like, ..Held::tensor(value) };
            }
            _ => {}
        }
        Ok(held)
    }

    fn operand(&mut self, value: ValueId, sequence: bool) -> Result<Held> {
        let held = self.coerce(self.get(value), Kind { sequence, optional: false });
        held.map_err(|error| error.within(format_args!("input '{}'", self.graph.value(value).name)))
    }

    fn tensor(&mut self, value: ValueId) -> Result<ValueId> {
        Ok(self.operand(value, false)?.value)
    }

    fn new_value(&mut self) -> ValueId {
        let name = self.origins.first().map(|origin| format!("{:.100}", origin.name)).unwrap_or_default();
        self.graph.add_value(Value { name, ..Value::default() })
    }

    /// Counts one more node or constant, since a written node can become many.
    fn spend(&mut self) -> Result<()> {
        let names: usize = self.origins.iter().map(|origin| origin.name.len()).sum();
        self.import.allowance.spend_bytes(4 * size_of::<Node>() + names)
    }

    fn emit(&mut self, op: Op, inputs: Vec<Option<ValueId>>) -> Result<ValueId> {
        self.spend()?;
        let (output, origins) = (self.new_value(), self.origins.clone());
        self.graph.nodes.push(Node { op, inputs, outputs: vec![output], blocks: Vec::new(), origins });
        Ok(output)
    }

    fn constant(&mut self, tensor: Tensor) -> Result<ValueId> {
        self.spend()?;
        let constant = Some(self.import.add_literal(Literal::Tensor(tensor)));
        Ok(self.graph.add_value(Value { constant, ..Value::default() }))
    }

    fn flag(&mut self, holds: bool) -> Result<ValueId> {
        self.constant(Tensor::from_bools(Vec::new(), [holds]))
    }

    fn empty(&mut self, dtype: DType) -> Result<ValueId> {
        self.constant(millrace_ir::OwnedData::zeroed(dtype, 0).into_tensor(dtype, vec![0]))
    }

    /// An empty tensor of a value's type, which is not known yet. The compiler folds it.
    fn empty_like(&mut self, value: ValueId) -> Result<ValueId> {
        let empty = self.empty(DType::F32)?;
        self.emit(Op::new("CastLike"), vec![Some(empty), Some(value)])
    }

    fn required(&mut self, node: &Node, index: usize, sequence: bool) -> Result<Held> {
        let Some(input) = node.input(index) else { bail!("input {index} is required") };
        self.operand(input, sequence)
    }
}
