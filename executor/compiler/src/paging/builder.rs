//! The step's graph as it is drawn. Equal nodes are made once, so equal values have one id.

use std::collections::{BTreeSet, HashMap};

use millrace_ir::{
    ConstId, DType, DeclaredOutput, Graph, Literal, Node, Op, Origin, Program, Result, Source, Tensor, Value, ValueId,
    heap, step,
};
use millrace_ops::fused::PagedAttention;

use super::refuse;
use crate::constants::Constants;

/// How many of a literal's first bytes are hashed, to find an equal one.
const HASHED_BYTES: usize = 256;

/// What a value is, in terms of an earlier one.
#[derive(Clone, Copy, Debug)]
pub enum Derivation {
    /// Each token's position, plus this.
    Position(i64),
    Scaled(ValueId, f64),
    Widened(ValueId),
    /// Each run of so many elements is there several times over.
    Repeated {
        base: ValueId,
        run: usize,
        times: usize,
    },
}

type NodeKey = (Op, Vec<Option<ValueId>>, usize);
/// A type, a shape and the first bytes.
type LiteralKey<'p> = (DType, &'p [usize], &'p [u8]);

pub struct Builder<'p> {
    literals: &'p [Literal],
    graph: Graph,
    /// The most tokens that a sequence may have.
    pub context: usize,
    /// The written nodes whose work the next nodes do.
    pub origins: Vec<Origin>,
    /// The inputs of these names, once they are checked.
    pub tokens: ValueId,
    pub positions: ValueId,
    made: HashMap<NodeKey, Vec<ValueId>>,
    /// By literal, its value. The branches of a merged decoder may each have a copy of one.
    copies: HashMap<LiteralKey<'p>, Vec<(usize, ValueId)>>,
    /// For each value that is not constant, its axes after the first, which is the tokens'.
    shapes: HashMap<ValueId, Vec<usize>>,
    pub derivations: HashMap<ValueId, Derivation>,
}

impl<'p> Builder<'p> {
    pub fn new(literals: &'p [Literal], context: usize) -> Self {
        let mut graph = Graph::default();
        let mut named = |name: &str| graph.add_value(Value { name: name.to_owned(), ..Value::default() });
        let inputs = step::inputs().iter().map(|spec| named(&spec.name)).collect();
        let [tokens, positions] = [step::TOKENS, step::POSITIONS].map(named);
        graph.inputs = inputs;
        let shapes = HashMap::from([(tokens, Vec::new()), (positions, Vec::new())]);
        let derivations = HashMap::from([(positions, Derivation::Position(0))]);
        let (origins, made, copies) = Default::default();
        Self { literals, graph, context, origins, tokens, positions, made, copies, shapes, derivations }
    }

    pub fn input(&self, name: &str) -> ValueId {
        let named = self.graph.inputs.iter().find(|&&input| self.graph.value(input).name == name);
        *named.expect("a step has this input")
    }

    fn node(&mut self, op: Op, inputs: Vec<Option<ValueId>>, results: usize) -> Vec<ValueId> {
        heap::reserve(2 * op.list_bytes() + self.made.len() * crate::TABLE_BYTES);
        let Self { made, graph, origins, .. } = self;
        let add = |(op, inputs, _): &NodeKey| {
            let name = origins.first().map(|origin| origin.name.clone()).unwrap_or_default();
            let value = Value { name, ..Value::default() };
            let outputs: Vec<_> = (0..results).map(|_| graph.add_value(value.clone())).collect();
            let (op, inputs, origins) = (op.clone(), inputs.clone(), origins.clone());
            heap::push(&mut graph.nodes, Node { op, inputs, outputs: outputs.clone(), blocks: Vec::new(), origins });
            outputs
        };
        made.entry((op, inputs, results)).or_insert_with_key(add).clone()
    }

    /// A node whose results have the tokens and then these axes.
    pub fn add_for(&mut self, op: Op, inputs: Vec<Option<ValueId>>, shapes: Vec<Vec<usize>>) -> Vec<ValueId> {
        let outputs = self.node(op, inputs, shapes.len());
        self.shapes.extend(outputs.iter().copied().zip(shapes));
        outputs
    }

    pub fn add<const N: usize>(&mut self, op: Op, inputs: [ValueId; N], shape: Vec<usize>) -> ValueId {
        self.add_for(op, inputs.map(Some).into(), vec![shape])[0]
    }

    fn apply<const N: usize>(&mut self, op: Op, inputs: [ValueId; N]) -> ValueId {
        self.node(op, inputs.map(Some).into(), 1)[0]
    }

    pub fn tensor(&mut self, tensor: Tensor) -> ValueId {
        self.apply(Op::new("Constant").with("value", tensor), [])
    }

    pub fn sizes(&mut self, sizes: impl IntoIterator<Item = usize>) -> ValueId {
        self.tensor(Tensor::vector(sizes.into_iter().map(|size| size as i64).collect()))
    }

    /// Draws a constant's recipe. `drawn` has those of the same table that are there already.
    pub fn constant(&mut self, id: ConstId, table: &Constants<'_>, drawn: &mut HashMap<ConstId, ValueId>) -> ValueId {
        let (mut missing, mut wanted) = (BTreeSet::new(), vec![id]);
        while let Some(next) = wanted.pop() {
            if let (true, Source::Derived { inputs, .. }) =
                (!drawn.contains_key(&next) && missing.insert(next), &table.get(next).source)
            {
                wanted.extend(inputs.iter().flatten());
            }
        }
        // Each constant comes after its ingredients.
        for next in missing {
            let value = match &table.get(next).source {
                Source::Inline(tensor) => self.tensor(tensor.clone()),
                Source::Literal { index, .. } => self.literal(*index as usize),
                Source::Derived { op, inputs, outputs, output } => {
                    let inputs = inputs.iter().map(|input| input.map(|id| drawn[&id])).collect();
                    self.node(op.copied(), inputs, *outputs as usize)[*output as usize]
                }
            };
            drawn.insert(next, value);
        }
        drawn[&id]
    }

    fn literal(&mut self, index: usize) -> ValueId {
        let literals = self.literals;
        let (literal, bytes) = (&literals[index], |index: usize| literals[index].bytes().map_or(&[][..], |it| &it[..]));
        let key = (literal.dtype(), literal.shape(), &bytes(index)[..bytes(index).len().min(HASHED_BYTES)]);
        let copies = self.copies.entry(key).or_default();
        // Many literals that start alike must not each be compared with all the others.
        if let Some((_, value)) =
            copies.iter().take(8).find(|(other, _)| *other == index || bytes(*other) == bytes(index))
        {
            return *value;
        }
        let value = self.graph.add_value(Value { constant: Some(ConstId(index as u32)), ..Value::default() });
        copies.push((index, value));
        value
    }

    /// The axes after the tokens' of a value that is not constant.
    pub fn shape(&self, value: ValueId) -> &[usize] {
        &self.shapes[&value]
    }

    /// A value with these axes after the tokens'.
    pub fn reshaped(&mut self, value: ValueId, shape: &[usize]) -> Result<ValueId> {
        if self.shape(value) == shape {
            return Ok(value);
        } else if shape.contains(&0) {
            return refuse("an operand is empty");
        }
        let sizes = self.sizes([0].into_iter().chain(shape.iter().copied()));
        Ok(self.add(Op::new("Reshape"), [value, sizes], shape.to_vec()))
    }

    pub fn reshaped_constant(&mut self, value: ValueId, shape: &[usize]) -> ValueId {
        let sizes = self.sizes(shape.iter().copied());
        self.apply(Op::new("Reshape").with("allowzero", true), [value, sizes])
    }

    pub fn cast(&mut self, value: ValueId, from: DType, to: DType) -> ValueId {
        if from == to {
            return value;
        }
        self.add(Op::new("Cast").with("to", to.onnx_code()), [value], self.shape(value).to_vec())
    }

    /// `logits` are FP32 `[tokens, vocabulary]`.
    pub fn finish(mut self, logits: ValueId) -> Result<Program> {
        let body = std::mem::take(&mut self.graph.nodes);
        self.made.clear();
        let rows = self.check_inputs();
        let (mut selected, last) = (HashMap::new(), body.iter().rposition(|node| node.op.writes_resident()));
        let Some(last) = last else { return refuse("it has no attention over its past") };
        // Once the last layer has stored its keys and values, only the wanted rows matter.
        for (index, mut node) in body.into_iter().enumerate() {
            if index > last && self.shapes.contains_key(&node.outputs[0]) {
                node.inputs.iter_mut().flatten().for_each(|input| *input = self.select(*input, rows, &mut selected));
                selected.extend(node.outputs.iter().map(|&output| (output, output)));
            }
            heap::push(&mut self.graph.nodes, node);
        }
        self.graph.outputs = vec![self.select(logits, rows, &mut selected)];
        crate::passes::dead::prune(&mut self.graph);
        self.attend_by_given_positions();
        let outputs = vec![DeclaredOutput { name: step::LOGITS.to_owned(), dtype: Some(DType::F32), shape: None }];
        heap::reserve_for::<[Literal; 2]>(self.literals.len());
        Ok(Program { graph: self.graph, literals: self.literals.to_vec(), inputs: step::inputs(), outputs })
    }

    /// A GPU lays out its cache from the request's own positions. That needs another node to keep their check alive.
    fn attend_by_given_positions(&mut self) {
        let (given, checked) = (self.input(step::POSITIONS), self.positions);
        let (layers, others): (Vec<_>, Vec<_>) = self.graph.nodes.iter_mut().partition(|it| it.op.writes_resident());
        if others.iter().any(|node| node.operands().any(|operand| operand == checked)) {
            layers.into_iter().for_each(|layer| layer.inputs[PagedAttention::POSITIONS] = Some(given));
        }
    }

    fn select(&mut self, value: ValueId, rows: ValueId, selected: &mut HashMap<ValueId, ValueId>) -> ValueId {
        match self.shapes.contains_key(&value) {
            true => *selected.entry(value).or_insert_with(|| self.apply(Op::new("Gather"), [value, rows])),
            false => value,
        }
    }

    /// Makes the tokens and the positions, which fail past the context, and gives the rows.
    fn check_inputs(&mut self) -> ValueId {
        let origin = |name: String| vec![Origin { name, op: "Gather".to_owned(), position: 0, callee: None }];
        self.origins = origin(format!("positions in a context of {}", self.context));
        let [zero, one, end, lowest] = [0, 1, self.context as i64, i64::MIN].map(|it| self.tensor(Tensor::scalar(it)));
        // `Gather` would count a negative index from the end, so it gets one that is out of every range.
        let [tokens, positions, rows] = [step::TOKENS, step::POSITIONS, step::ROWS].map(|name| {
            let is_negative = self.apply(Op::new("Less"), [self.input(name), zero]);
            self.apply(Op::new("Where"), [is_negative, lowest, self.input(name)])
        });
        let allowed = self.apply(Op::new("Range"), [zero, end, one]);
        let positions = self.apply(Op::new("Gather"), [allowed, positions]);
        for (from, to) in [(tokens, self.tokens), (positions, self.positions)] {
            self.graph.nodes.push(Node::new(Op::new("Identity"), [from], to));
        }
        self.origins = origin(step::ROWS.to_owned());
        rows
    }
}
