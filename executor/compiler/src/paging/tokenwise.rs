//! Draws the nodes that treat each token alone.
//!
//! Where it can, a value keeps the axes that it has for one token, with the step's tokens in place of its batch axis.
//! Changes of shape are drawn only when a node needs them, so most reshapes and transposes go.

use millrace_ir::{DType, Node, Op, Result, Tensor, ValueId, shape_of};
use millrace_ops::fused::RotaryEmbedding;
use millrace_ops::{Facts, Operand, Role};

use super::builder::Derivation;
use super::probes::{Layout, Span};
use super::refuse;
use super::translate::{Kind, Rows, Translator};
use crate::passes::transposes::permutation;

const MIXES: &str = "it may mix tokens, so that an answer would depend on how they are split into steps";

/// How many axes follow the tokens', for a pointwise node or a product whose result has this shape for one token.
fn step_rank(shape: &[usize]) -> usize {
    (shape.len() - usize::from(shape.first() == Some(&1))).max(2)
}

/// The same elements with so many axes. Any that go must be 1.
fn with_rank(shape: &[usize], rank: usize) -> Vec<usize> {
    let kept = &shape[shape.len().saturating_sub(rank)..];
    [&vec![1; rank - kept.len()], kept].concat()
}

impl Translator<'_, '_> {
    pub fn tokenwise(&mut self, index: usize, node: &Node) -> Result<Vec<Kind>> {
        if let Some(selected) = self.selection(index, node)? {
            return Ok(vec![selected]);
        }
        let spans: Vec<_> = node.operands().filter_map(|operand| Some(self.rows(operand)?.layout.span)).collect();
        let role = self.probes.operator(index).role();
        let Some(&span) = spans.first().filter(|_| role != Role::Measure) else { return refuse(MIXES) };
        let layouts = node.outputs.iter().map(|&output| self.layout(output, span)).collect::<Result<Vec<_>>>()?;
        let first = node.input(0).and_then(|operand| self.rows(operand)).cloned();
        let are_sizes = node.operands().skip(1).all(|operand| self.probes.is_from_lengths(operand));
        let values = match (node.op.standard_name(), first) {
            (_, Some(first)) if role == Role::View && are_sizes => vec![view(&first, &layouts[0])?],
            ("Transpose", Some(first)) => vec![self.transpose(node, &first, &layouts[0])?],
            ("Expand", Some(first)) if are_sizes => vec![self.expand(&first, &layouts[0])?],
            _ if spans.iter().any(|&other| other != span) => {
                return refuse("it mixes tokens: its operands are about different ones");
            }
            ("MatMul", _) => vec![self.product(node, &layouts[0])?],
            _ if role == Role::Pointwise => vec![self.pointwise(node, &layouts[0])?],
            _ => self.by_rows(index, node, span, &layouts)?,
        };
        Ok(values.into_iter().zip(layouts).map(|(value, layout)| Kind::Rows(Rows { value, layout })).collect())
    }

    fn transpose(&mut self, node: &Node, x: &Rows, result: &Layout) -> Result<ValueId> {
        let shape = &x.layout.shape;
        let Some(perm) = permutation(node, Some(shape.len())) else { return refuse(MIXES) };
        if perm.iter().filter(|&&axis| shape[axis as usize] != 1).is_sorted() {
            return Ok(x.value);
        }
        let perm: Vec<_> = [0].into_iter().chain(perm.into_iter().map(|axis| axis + 1)).collect();
        let x = self.builder.reshaped(x.value, shape)?;
        Ok(self.builder.add(Op::new("Transpose").with("perm", perm), [x], result.shape.clone()))
    }

    fn expand(&mut self, x: &Rows, result: &Layout) -> Result<ValueId> {
        let (from, to) = (with_rank(&x.layout.shape, result.shape.len()), &result.shape);
        let axes: Vec<_> = (0..to.len()).filter(|&axis| from[axis] != to[axis]).collect();
        if axes.is_empty() {
            return Ok(x.value);
        }
        let operand = self.builder.reshaped(x.value, &from)?;
        let sizes = self.builder.sizes([1].into_iter().chain(to.iter().copied()));
        let value = self.builder.add(Op::new("Expand"), [operand, sizes], to.clone());
        if let [axis] = axes[..] {
            let (run, times) = (to[axis + 1..].iter().product(), to[axis]);
            self.builder.derivations.insert(value, Derivation::Repeated { base: x.value, run, times });
        }
        Ok(value)
    }

    /// Draws a node whose operands broadcast. Its result's shape shows that their tokens meet only each other.
    fn broadcast(&mut self, node: &Node, result: &Layout) -> Result<ValueId> {
        let (rank, mut inputs) = (step_rank(&result.shape), Vec::new());
        for input in &node.inputs {
            let mut operand = |id| match self.rows(id).cloned() {
                Some(rows) => self.builder.reshaped(rows.value, &with_rank(&rows.layout.shape, rank)),
                None => self.fixed(id),
            };
            inputs.push(input.map(&mut operand).transpose()?);
        }
        Ok(self.builder.add_for(node.op.copied(), inputs, vec![with_rank(&result.shape, rank)])[0])
    }

    fn pointwise(&mut self, node: &Node, result: &Layout) -> Result<ValueId> {
        let value = self.broadcast(node, result)?;
        let base = |id| self.rows(id).filter(|rows| rows.layout.elements() == result.elements()).map(|rows| rows.value);
        let derivation = match (node.op.standard_name(), node.input(0)) {
            ("Cast", Some(x)) if self.dtype(x) == DType::F16 && self.dtype(node.outputs[0]) == DType::F32 => {
                base(x).map(Derivation::Widened)
            }
            _ => self.as_scaled(node).and_then(|(x, factor)| Some(Derivation::Scaled(base(x)?, factor))),
        };
        self.builder.derivations.extend(derivation.map(|derivation| (value, derivation)));
        Ok(value)
    }

    /// The operand of a `Mul` or `Div` of floats by a constant number, and the factor.
    pub fn as_scaled(&self, node: &Node) -> Option<(ValueId, f64)> {
        let number = |id| self.probes.constants.scalar(self.graph.value(id).constant?);
        let (a, b) = node.input(0).zip(node.input(1)).filter(|&(a, _)| self.dtype(a).is_float())?;
        match node.op.standard_name() {
            "Mul" => number(b).map(|factor| (a, factor)).or_else(|| Some((b, number(a)?))),
            "Div" => Some((a, number(b)?.recip())),
            _ => None,
        }
    }

    fn product(&mut self, node: &Node, result: &Layout) -> Result<ValueId> {
        // The sums run along the last axis of the first operand, and the one before it of the second.
        for (operand, back) in node.operands().zip([1, 2]) {
            let rank = self.probes.shape(0, operand).len();
            if rank < 2 || self.rows(operand).is_some_and(|rows| rows.layout.axis == Some(rank - back)) {
                return refuse(MIXES);
            }
        }
        self.broadcast(node, result)
    }

    /// Draws a node whose operator says that its leading axes, among which are the tokens, are independent rows.
    fn by_rows(&mut self, index: usize, node: &Node, span: Span, results: &[Layout]) -> Result<Vec<ValueId>> {
        let (mut inputs, mut layouts) = (Vec::new(), results.to_vec());
        for &input in &node.inputs {
            match input.map(|id| (id, self.rows(id).cloned())) {
                // Rotating all of a head leaves an empty rest to join on.
                Some((_, Some(rows))) if node.op.is("Concat") && rows.layout.elements() == 0 => {}
                Some((_, Some(Rows { value, layout }))) => {
                    inputs.push(Some(self.builder.reshaped(value, after_batch(&layout)?)?));
                    layouts.push(layout);
                }
                other => inputs.push(other.map(|(id, _)| self.fixed(id)).transpose()?),
            }
        }
        let are_apart = match RotaryEmbedding::of(&node.op) {
            Some(rotary) => layouts[0].axis.is_none_or(|axis| axis == 3 - rotary.heads_axis()),
            None => {
                let (axis, first) = (layouts[0].axis.unwrap_or(0), &layouts[0]);
                let agrees = |it: &Layout| it.axis == first.axis && it.shape.get(..=axis) == first.shape.get(..=axis);
                axis < self.row_axes(index, node) && layouts.iter().all(agrees)
            }
        };
        if !are_apart || layouts.iter().any(|layout| layout.span != span) || layouts.len() == results.len() {
            return refuse(MIXES);
        }
        let shapes = results.iter().map(|layout| after_batch(layout).map(<[usize]>::to_vec)).collect::<Result<_>>()?;
        Ok(self.builder.add_for(node.op.copied(), inputs, shapes))
    }

    fn row_axes(&mut self, index: usize, node: &Node) -> usize {
        let mut describe = |id| {
            let constant = self.rows(id).is_none();
            let tensor = if constant { self.probes.fixed(id) } else { None };
            (self.dtype(id), shape_of(self.probes.shape(0, id)), tensor, constant)
        };
        let described: Vec<_> = node.inputs.iter().map(|input| input.map(&mut describe)).collect();
        let operands = described.iter().map(|operand| {
            let (dtype, shape, tensor, constant) = operand.as_ref()?;
            Some(Operand {
                tensor: tensor.as_ref().map(Tensor::view),
                constant: *constant,
                ..Operand::shaped(*dtype, shape)
            })
        });
        self.probes.operator(index).row_axes(&Facts::new(&operands.collect::<Vec<_>>()))
    }
}

/// A change of shape keeps each token's elements together if as many runs of them come before the tokens' axis.
fn view(x: &Rows, result: &Layout) -> Result<ValueId> {
    let runs = |layout: &Layout| layout.shape[..layout.axis.unwrap_or(0)].iter().product::<usize>();
    if runs(&x.layout) == runs(result) { Ok(x.value) } else { refuse("it mixes tokens, by regrouping their axis") }
}

fn after_batch(layout: &Layout) -> Result<&[usize]> {
    if let [1, rest @ ..] = &layout.shape[..] {
        Ok(rest)
    } else {
        refuse("its operands do not start with a batch axis")
    }
}
