//! Reads a decoder's inputs and outputs by their names, and computes the inputs that follow from its lengths.

use std::collections::HashMap;

use millrace_ir::{
    Axis, DType, Dim, Fact, Graph, Node, Op, Program, Result, Symbol, Tensor, TensorSpec, Value, ValueId,
};

use super::probes::Calls;
use super::refuse;

/// How many tokens a call brings.
pub const NEW: Symbol = Symbol(0);
/// How many came before them.
pub const PAST: Symbol = Symbol(1);

const TOKENS: [&str; 3] = ["input_ids", "tokens", "ids"];
const BRANCH: &str = "use_cache_branch";

/// Positions among a program's inputs and outputs.
pub struct Decoder {
    tokens: usize,
    logits: usize,
    /// Each past input, with its present output.
    caches: Vec<(usize, usize)>,
    pub calls: Calls,
}

/// What is left of the name of a past or present tensor when that word is gone: `0key` of `past_key_values.0.key`.
fn slot(name: &str, word: &str) -> Option<String> {
    let rest = name.strip_prefix(word)?.replace("key_values", "");
    Some(rest.chars().filter(char::is_ascii_alphanumeric).collect())
}

impl Decoder {
    pub fn of(program: &Program) -> Option<Self> {
        let are_ids = |spec: &TensorSpec| matches!(spec.dtype, DType::I64 | DType::I32);
        let tokens = program.inputs.iter().position(|spec| TOKENS.contains(&&*spec.name) && are_ids(spec))?;
        let logits = program.outputs.iter().position(|output| output.name == "logits")?;
        let inputs = program.inputs.iter().enumerate().filter(|(_, spec)| spec.dtype.is_float());
        let pasts: Vec<_> = inputs.filter_map(|(index, spec)| Some((slot(&spec.name, "past")?, index))).collect();
        let outputs = program.outputs.iter().enumerate();
        let presents: Vec<_> = outputs.filter_map(|(index, it)| Some((slot(&it.name, "present")?, index))).collect();
        if pasts.is_empty() || pasts.len() != presents.len() {
            return None;
        }
        let by_slot: HashMap<_, _> = presents.iter().cloned().collect();
        let by_name = pasts.iter().map(|(slot, past)| Some((*past, *by_slot.get(slot)?))).collect::<Option<_>>();
        let in_order = || pasts.iter().zip(&presents).map(|(past, present)| (past.1, present.1)).collect();
        let calls = match program.inputs[tokens].shape.as_deref() {
            _ if program.inputs.iter().any(|spec| spec.name == BRANCH) => Calls::Continuing,
            Some([_, Axis::Fixed(1)]) => Calls::OneToken,
            _ => Calls::Any,
        };
        Some(Self { tokens, logits, caches: by_name.unwrap_or_else(in_order), calls })
    }

    /// Makes the program's graph run on one sequence with no padding, and gives the facts of its inputs. Those are then
    /// the tokens and the past tensors, and its outputs are the logits and the present tensors.
    pub fn keep_to_one_sequence(&self, graph: &mut Graph, program: &Program, calls: Calls) -> Result<Vec<Fact>> {
        let spec = &program.inputs[self.tokens];
        if !matches!(spec.shape.as_deref(), Some([_, Axis::Named(_) | Axis::Free | Axis::Fixed(1)])) {
            return refuse(format!("input '{}' must be [batch, length], with a length that is not fixed", spec.name));
        }
        let mut facts = vec![Fact::new(spec.dtype, vec![Dim::ONE, Dim::symbol(NEW)])];
        for &(past, _) in &self.caches {
            facts.push(past_fact(&program.inputs[past])?);
        }

        let (body, inputs) = (std::mem::take(&mut graph.nodes), std::mem::take(&mut graph.inputs));
        let kept: Vec<_> = [self.tokens].into_iter().chain(self.caches.iter().map(|cache| cache.0)).collect();
        graph.inputs = kept.iter().map(|&input| inputs[input]).collect();
        let outputs = [self.logits].into_iter().chain(self.caches.iter().map(|cache| cache.1));
        graph.outputs = outputs.map(|output| graph.outputs[output]).collect();

        let past_axis = facts[1].shape.iter().flatten().position(|dim| dim.as_symbol() == Some(PAST)).unwrap_or(0);
        let mut is_kept = vec![false; inputs.len()];
        kept.iter().for_each(|&input| is_kept[input] = true);
        for ((spec, input), _) in program.inputs.iter().zip(inputs).zip(is_kept).filter(|(_, is_kept)| !is_kept) {
            let value = Feeder { graph, past_axis }.feed(spec, calls)?;
            graph.nodes.push(Node::new(Op::new("Cast").with("to", spec.dtype.onnx_code()), [value], input));
        }
        graph.nodes.extend(body);
        Ok(facts)
    }
}

/// The first axis is the batch, and the next that is not fixed is the past. Any other takes its size from the graph.
fn past_fact(spec: &TensorSpec) -> Result<Fact> {
    let axes = spec.shape.as_deref().unwrap_or_default();
    let Some(growing) = (1..axes.len()).find(|&axis| !matches!(axes[axis], Axis::Fixed(_))) else {
        return refuse(format!("input '{}' has no axis that can grow", spec.name));
    };
    let dim = |(index, axis): (usize, &Axis)| match axis {
        Axis::Fixed(size) => Dim::from(*size),
        _ if index == 0 => Dim::ONE,
        _ if index == growing => Dim::symbol(PAST),
        _ => Dim::Unknown,
    };
    Ok(Fact::new(spec.dtype, axes.iter().enumerate().map(dim).collect()))
}

/// Adds the nodes that compute an input.
struct Feeder<'g> {
    graph: &'g mut Graph,
    past_axis: usize,
}

impl Feeder<'_> {
    fn add<const N: usize>(&mut self, op: Op, inputs: [ValueId; N]) -> ValueId {
        let output = self.graph.add_value(Value::default());
        self.graph.nodes.push(Node::new(op, inputs, output));
        output
    }

    fn constant(&mut self, tensor: Tensor) -> ValueId {
        self.add(Op::new("Constant").with("value", tensor), [])
    }

    fn size(&mut self, input: usize, axis: usize) -> ValueId {
        let (shape, axis) = (self.add(Op::new("Shape"), [self.graph.inputs[input]]), Tensor::scalar(axis as i64));
        let axis = self.constant(axis);
        self.add(Op::new("Gather"), [shape, axis])
    }

    fn feed(&mut self, spec: &TensorSpec, calls: Calls) -> Result<ValueId> {
        let (new, past) = (self.size(0, 1), self.size(1, self.past_axis));
        let total = self.add(Op::new("Add"), [past, new]);
        let [zero, one] = [0i64, 1].map(|number| self.constant(Tensor::scalar(number)));
        // Each has its usual rank, unless it declares another.
        let (value, own_rank, usual_rank) = match &*spec.name {
            "attention_mask" => {
                let first = self.constant(Tensor::vector(vec![0i64]));
                let shape = self.add(Op::new("Unsqueeze"), [total, first]);
                (self.add(Op::new("Expand"), [one, shape]), 1, 2)
            }
            "position_ids" => (self.add(Op::new("Range"), [past, total, one]), 1, 2),
            "cache_position" => (self.add(Op::new("Range"), [past, total, one]), 1, 1),
            "seqlens_k" => (self.add(Op::new("Sub"), [total, one]), 0, 1),
            "total_sequence_length" | "total_seq_len" => (total, 0, 0),
            "num_logits_to_keep" | "logits_to_keep" => (zero, 0, 0),
            BRANCH => (if calls == Calls::First { zero } else { one }, 0, 1),
            name => return refuse(format!("it has the input '{name}', which does not follow from the tokens")),
        };
        let rank = spec.shape.as_ref().map_or(usual_rank, Vec::len);
        if rank < own_rank || (own_rank == 1 && rank > 2) {
            return refuse(format!("input '{}' has {rank} axes, where {usual_rank} are usual", spec.name));
        }
        if rank == own_rank {
            return Ok(value);
        }
        let axes = self.constant(Tensor::vector((0..(rank - own_rank) as i64).collect()));
        Ok(self.add(Op::new("Unsqueeze"), [value, axes]))
    }
}
