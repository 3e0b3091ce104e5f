//! Recognises attention over a cache, whole or spelled out, and draws it as paged attention.

use millrace_ir::{DType, Node, Result, ValueId, step};
use millrace_ops::fused::{self, Attention, PagedAttention};
use millrace_ops::{Role, axis_index};

use super::builder::Derivation;
use super::masks::{HIDDEN, Mask, Masks};
use super::probes::{Calls, Span};
use super::refuse;
use super::translate::{Kind, Rows, Translator};
use crate::editor::either_way;

const NOT_ATTENTION: &str = "it is not attention of each new token to the keys and values of its sequence";
const UNKNOWN_STEP: &str = "it does something to attention's scores other than scale, mask and normalise them";
const UNEVEN: &str = "its heads of queries, keys and values do not form equal groups";

/// The products of the new tokens' queries with all keys, on their way to being attention.
#[derive(Clone, Debug)]
pub struct Scores {
    q: Heads,
    k: Heads,
    scale: f64,
    masks: Masks,
    is_normalised: bool,
}

/// Queries, keys or values.
#[derive(Clone, Debug)]
struct Heads {
    /// In the step's graph.
    value: ValueId,
    dtype: DType,
    /// The axes before the matrices, over which they broadcast.
    outer: Vec<usize>,
    depth: usize,
}

impl Heads {
    fn count(&self) -> usize {
        self.outer.iter().product()
    }

    /// Whether broadcasting these against those axes lets neighbouring heads share one.
    fn are_shared_by(&self, outer: &[usize]) -> bool {
        let Some(missing) = outer.len().checked_sub(self.outer.len()) else { return false };
        let own = [&vec![1; missing], &self.outer[..]].concat();
        outer.starts_with(&own[..own.iter().rposition(|&size| size != 1).map_or(0, |last| last + 1)])
    }
}

impl Translator<'_, '_> {
    /// Without a past, all tokens are the new ones.
    pub fn span_of_keys(&self) -> Span {
        if self.probes.calls == Calls::First { Span::New } else { Span::All }
    }

    /// An operand whose last two axes are its tokens and the depth, or the other way round if it `is_transposed`.
    fn heads(&self, operand: Option<ValueId>, span: Span, is_transposed: bool) -> Result<Heads> {
        if let Some((operand, Rows { value, layout })) = operand.and_then(|id| Some((id, self.rows(id)?)))
            && let [outer @ .., rows, columns] = &layout.shape[..]
            && let (tokens, depth) = if is_transposed { (*columns, *rows) } else { (*rows, *columns) }
            && layout.axis.is_none_or(|axis| axis == outer.len() + usize::from(is_transposed))
            && (layout.span, tokens) == (span, 1)
            && layout.elements() > 0
            && self.dtype(operand).is_float()
        {
            return Ok(Heads { value: *value, dtype: self.dtype(operand), outer: outer.to_vec(), depth });
        }
        refuse(NOT_ATTENTION)
    }

    /// `None` unless the node multiplies the new tokens by all of them.
    pub fn begin_attention(&self, node: &Node) -> Result<Option<Scores>> {
        let has = |index, span| node.input(index).and_then(|id| self.rows(id)).is_some_and(|it| it.layout.span == span);
        let is_square = || self.span_of_keys() == Span::All || self.probes.layout(node.outputs[0]).is_none();
        if !(node.op.is("MatMul") && has(0, Span::New) && has(1, self.span_of_keys()) && is_square()) {
            return Ok(None);
        }
        let (q, k) =
            (self.heads(node.input(0), Span::New, false)?, self.heads(node.input(1), self.span_of_keys(), true)?);
        Ok(Some(Scores { q, k, scale: 1.0, masks: Masks::default(), is_normalised: false }))
    }

    /// For a node that reads scores or their softmax.
    pub fn continue_attention(&mut self, index: usize, node: &Node) -> Result<Kind> {
        let scores_of =
            |id| if let Some(Kind::Scores(scores)) = self.kind(id) { Some((id, scores.clone())) } else { None };
        let Some((source, mut scores)) = node.operands().find_map(scores_of) else { return refuse(UNKNOWN_STEP) };
        let (result, is_first) = (node.outputs[0], node.input(0) == Some(source));
        if node.op.is("MatMul") && scores.is_normalised && is_first {
            let (v, shape) = (self.heads(node.input(1), self.span_of_keys(), false)?, self.probes.shape(0, source));
            let outer = shape[..shape.len() - 2].to_vec();
            return self.attend(scores, v, &outer, result);
        }
        let keeps_matrices = self.probes.all().all(|probe| {
            let [from, to] = [source, result].map(|value| self.probes.shape(probe, value));
            to.ends_with(&from[from.len() - 2..]) && to.iter().product::<usize>() == from.iter().product::<usize>()
        });
        let number = |index| self.probes.constants.scalar(self.graph.value(node.input(index)?).constant?);
        let hides = |index| number(index).is_some_and(|number| number <= HIDDEN);
        let other = either_way(node).find(|pair| pair.0 == source).map(|pair| pair.1);
        let is_guard = |id| matches!(self.kind(id), Some(Kind::IsNan(tested)) if *tested == source);
        match (node.op.standard_name(), scores.is_normalised, node.input(0)) {
            _ if !keeps_matrices => return refuse(UNKNOWN_STEP),
            _ if self.probes.operator(index).role() == Role::View && is_first => {}
            ("Cast", ..) if self.dtype(result).is_float() => {}
            ("Mul" | "Div", false, _) if scores.masks.0.is_empty() => match self.as_scaled(node) {
                Some((_, factor)) => scores.scale *= factor,
                None => return refuse(UNKNOWN_STEP),
            },
            ("Add", false, _) => scores.masks.0.extend(other.map(Mask::Added)),
            ("Where", false, Some(flags)) if hides(1) || hides(2) => scores.masks.0.push(Mask::Flags(flags, hides(2))),
            // Sums of masks are kept from overflowing.
            ("Max", false, _) if node.inputs.len() == 2 && (hides(0) || hides(1)) => {}
            ("Softmax", false, _) if self.is_over_keys(node, source) => scores.is_normalised = true,
            // A causal row always has a key, so the guard against rows that have none does nothing.
            ("IsNaN", true, _) => return Ok(Kind::IsNan(source)),
            ("Where", true, Some(flags)) if is_guard(flags) && number(1) == Some(0.0) => {}
            _ => return refuse(UNKNOWN_STEP),
        }
        Ok(Kind::Scores(scores))
    }

    fn is_over_keys(&self, softmax: &Node, scores: ValueId) -> bool {
        let (rank, default) = (self.probes.shape(0, scores).len(), if softmax.op.flag("$flatten") { 1 } else { -1 });
        axis_index(softmax.op.int("axis").unwrap_or(default), rank) == Ok(rank - 1)
    }

    pub fn fused_attention(&mut self, node: &Node, step: Attention) -> Result<Kind> {
        let span = self.span_of_keys();
        let [q, k, v] =
            [(0, Span::New), (1, span), (2, span)].map(|(index, span)| self.heads(node.input(index), span, false));
        let (q, mut k, mut v) = (q?, k?, v?);
        let is_one_sequence = [&q, &k, &v].iter().all(|heads| matches!(heads.outer[..], [1, _]));
        if !is_one_sequence || step.perms != [Attention::UNMOVED; 3] || step.out_perm != Attention::UNMOVED {
            return refuse(NOT_ATTENTION);
        }
        let bounds = [Attention::OFFSETS, Attention::LENGTHS].map(|index| node.input(index));
        let window = Mask::Window(Attention { window: step.window, ..Attention::default() }.op(), bounds);
        let masks = Masks(node.input(Attention::MASK).map(Mask::Added).into_iter().chain([window]).collect());
        // The step shares heads as broadcasting would if they were on two axes.
        let outer = vec![k.count(), q.count() / k.count()];
        (k.outer, v.outer) = (vec![k.count(), 1], vec![v.count(), 1]);
        if outer[0] * outer[1] != q.count() {
            return refuse(UNEVEN);
        }
        let q = Heads { outer: outer.clone(), ..q };
        self.attend(Scores { q, k, scale: step.scale.into(), masks, is_normalised: true }, v, &outer, node.outputs[0])
    }

    /// Draws paged attention. `outer` has the axes of the weights over which the values broadcast.
    fn attend(&mut self, scores: Scores, v: Heads, outer: &[usize], result: ValueId) -> Result<Kind> {
        let Scores { q, k, scale, masks, .. } = scores;
        let (layout, heads) = (self.layout(result, Span::New)?, q.count());
        if !k.are_shared_by(&q.outer) || !v.are_shared_by(outer) || layout.elements() != heads * v.depth {
            return refuse(UNEVEN);
        }
        let reach = self.reach(masks)?;
        let ((q, q_scale), (k, k_scale)) = (self.unscaled(q), self.unscaled(k));
        // Keys and values that the graph repeats for each head of a group are stored once.
        let (k, v) = match (self.unrepeated(&k), self.unrepeated(&v)) {
            (Some(k), Some(v)) if k.count() == v.count() => (k, v),
            _ => (k, v),
        };
        let scale = (scale * q_scale * k_scale) as f32;
        if k.count() != v.count() || !scale.is_finite() {
            return refuse(UNEVEN);
        }
        let (resident, key_heads, depth, value_depth) = (self.layers.len(), k.count(), q.depth, v.depth);
        let layer = PagedAttention {
            resident,
            heads,
            key_heads,
            depth,
            value_depth,
            scale,
            reach,
            span: fused::Span::ALL,
            has_half_cache: false,
        };
        let [q, k, v] = [q, k, v].map(|it| {
            let value = self.builder.cast(it.value, it.dtype, DType::F32);
            self.builder.reshaped(value, &[1, it.count() * it.depth])
        });
        let [sequences, pages] = [step::SEQUENCES, step::PAGES].map(|name| self.builder.input(name));
        let operands = [q?, k?, v?, self.builder.positions, sequences, pages];
        let value = self.builder.add(layer.op(), operands, vec![1, heads * value_depth]);
        self.layers.push(layer);
        Ok(Kind::Rows(Rows { value: self.builder.cast(value, DType::F32, self.dtype(result)), layout }))
    }

    fn unscaled(&self, mut heads: Heads) -> (Heads, f64) {
        let mut scale = 1.0;
        while let Some(&Derivation::Scaled(base, factor)) = self.builder.derivations.get(&heads.value) {
            (heads.value, scale) = (base, scale * factor);
        }
        (heads, scale)
    }

    fn unrepeated(&self, heads: &Heads) -> Option<Heads> {
        let (value, dtype) = match self.builder.derivations.get(&heads.value)? {
            Derivation::Widened(base) => (*base, DType::F16),
            _ => (heads.value, heads.dtype),
        };
        let &Derivation::Repeated { base, run, times } = self.builder.derivations.get(&value)? else { return None };
        (run == heads.depth).then(|| Heads { value: base, dtype, outer: vec![heads.count() / times], depth: run })
    }
}
