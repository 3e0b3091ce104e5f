//! Walks a decoder's graph, and keeps what each of its values has become in the step's.

use std::collections::{HashMap, HashSet};

use millrace_ir::{ConstId, DType, Graph, Node, Result, ValueId};
use millrace_ops::fused::{Attention, PagedAttention};

use super::attention::Scores;
use super::builder::Builder;
use super::masks::Masks;
use super::probes::{Layout, Probes, Span};
use super::refuse;

/// A value in which each token's part depends on no other token of the call, apart from through attention.
#[derive(Clone, Debug)]
pub struct Rows {
    /// In the step's graph: for each of the step's tokens, the elements of its part in their order.
    ///
    /// If the span is all tokens, the past ones had their parts in earlier steps.
    pub value: ValueId,
    pub layout: Layout,
}

#[derive(Clone, Debug)]
pub enum Kind {
    Rows(Rows),
    /// The past tensor at this position.
    Past(usize),
    /// A past tensor, these new rows and some filler, from which `GroupQueryAttention` gathers its cache.
    Padded(usize, Rows),
    Scores(Scores),
    /// Which of these attention weights are NaN.
    IsNan(ValueId),
}

/// In the step's graph.
#[derive(PartialEq)]
pub struct Translation {
    pub logits: ValueId,
    presents: Vec<ValueId>,
    pub layers: Vec<PagedAttention>,
}

pub struct Translator<'a, 'p> {
    pub graph: &'a Graph,
    pub probes: Probes<'a, 'p>,
    pub builder: &'a mut Builder<'p>,
    /// For a prompt, what later tokens gave.
    pub known: Option<&'a Translation>,
    /// A value that follows from the lengths has a kind only if it is a function of each token's position.
    kinds: HashMap<ValueId, Kind>,
    drawn: HashMap<ConstId, ValueId>,
    /// By past tensor, the value that has it and then the new tokens.
    pub joined: HashMap<usize, ValueId>,
    /// Indices that were shown to take a past tensor's rows and then the new ones.
    pub appending: HashSet<ValueId>,
    /// How far back the masks that were probed let a token see.
    pub reaches: HashMap<Masks, Option<usize>>,
    pub layers: Vec<PagedAttention>,
}

impl<'a, 'p> Translator<'a, 'p> {
    pub fn new(
        graph: &'a Graph,
        probes: Probes<'a, 'p>,
        builder: &'a mut Builder<'p>,
        known: Option<&'a Translation>,
    ) -> Self {
        builder.context = builder.context.min(probes.context);
        let (kinds, drawn, joined, appending, reaches, layers) = Default::default();
        Self { graph, probes, builder, known, kinds, drawn, joined, appending, reaches, layers }
    }

    pub fn translate(mut self) -> Result<Translation> {
        let graph = self.graph;
        let tokens = self.builder.cast(self.builder.tokens, DType::I64, self.dtype(graph.inputs[0]));
        let tokens = self.rows_for(graph.inputs[0], tokens, Span::New)?;
        self.kinds.insert(graph.inputs[0], tokens);
        self.kinds.extend(graph.inputs[1..].iter().enumerate().map(|(index, &past)| (past, Kind::Past(index))));
        for (index, node) in graph.nodes.iter().enumerate() {
            self.builder.origins.clone_from(&node.origins);
            let kinds = match self.probes.follows_from_lengths(node) {
                true => self.of_positions(index, node),
                false => self
                    .of_tokens(index, node)
                    .map_err(|error| error.within(node.label()))?
                    .into_iter()
                    .map(Some)
                    .collect(),
            };
            self.kinds.extend(node.outputs.iter().zip(kinds).filter_map(|(&output, kind)| Some((output, kind?))));
        }
        let presents = graph.outputs[1..].iter().enumerate().map(|(index, &output)| self.present(index, output));
        let presents = presents.collect::<Result<_>>()?;
        Ok(Translation { logits: self.logits(graph.outputs[0])?, presents, layers: self.layers })
    }

    fn of_tokens(&mut self, index: usize, node: &Node) -> Result<Vec<Kind>> {
        let any = |is: fn(&Kind) -> bool| node.operands().any(|operand| self.kind(operand).is_some_and(is));
        let kind = if any(|kind| matches!(kind, Kind::Past(_) | Kind::Padded(..))) {
            self.extend_cache(node)?
        } else if any(|kind| matches!(kind, Kind::Scores(_) | Kind::IsNan(_))) {
            self.continue_attention(index, node)?
        } else if let Some(attention) = Attention::of(&node.op) {
            self.fused_attention(node, attention)?
        } else if let Some(scores) = self.begin_attention(node)? {
            Kind::Scores(scores)
        } else {
            return self.tokenwise(index, node);
        };
        Ok(vec![kind])
    }

    fn logits(&mut self, output: ValueId) -> Result<ValueId> {
        let dtype = self.dtype(output);
        let is_row = |it: &Layout| it.shape.last() == Some(&it.elements()) && it.axis != Some(it.shape.len() - 1);
        match self.rows(output).cloned() {
            Some(Rows { value, layout }) if layout.span != Span::All && is_row(&layout) && dtype.is_float() => {
                let logits = self.builder.cast(value, dtype, DType::F32);
                self.builder.reshaped(logits, &[layout.elements()])
            }
            _ => refuse("output 'logits' is not one row of floats for each new token"),
        }
    }

    pub fn kind(&self, value: ValueId) -> Option<&Kind> {
        self.kinds.get(&value)
    }

    pub fn rows(&self, value: ValueId) -> Option<&Rows> {
        if let Some(Kind::Rows(rows)) = self.kind(value) { Some(rows) } else { None }
    }

    pub fn dtype(&self, value: ValueId) -> DType {
        self.graph.fact(value).dtype
    }

    /// The layout of a result, which must be about the same tokens as its operands.
    pub fn layout(&self, result: ValueId, span: Span) -> Result<Layout> {
        let layout = self.probes.layout(result).filter(|layout| layout.span == span);
        layout.map_or_else(|| refuse("it mixes tokens: its result does not have one part for each"), Ok)
    }

    pub fn rows_for(&self, result: ValueId, value: ValueId, span: Span) -> Result<Kind> {
        Ok(Kind::Rows(Rows { value, layout: self.layout(result, span)? }))
    }

    /// A value that is the same in every call, in the step's graph.
    pub fn fixed(&mut self, value: ValueId) -> Result<ValueId> {
        if let Some(constant) = self.graph.value(value).constant {
            return Ok(self.builder.constant(constant, self.probes.constants, &mut self.drawn));
        }
        match self.probes.fixed(value) {
            Some(tensor) => Ok(self.builder.tensor(tensor)),
            None => refuse(format!(
                "its operand '{}' depends on the lengths of the call, and not only on each token's position",
                self.graph.value(value).name
            )),
        }
    }
}
