//! For each operator, how to compute a part of its result from parts of its operands.

use millrace_ir::{Dim, Graph, Node, ValueId};
use millrace_ops::fused::{Attention, PagedAttention, RotaryEmbedding};
use millrace_ops::number::converted;
use millrace_ops::{Role, axis_index, axis_indices};

use super::cut::Cut;
use super::heads::Heads;
use super::product::Product;
use super::role;
use crate::constants::Constants;
use crate::passes::transposes::permutation;

pub struct Rule {
    /// By operand. One with no cut is read whole.
    pub operands: Vec<Option<Cut>>,
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// The same operator gives the part of each of its results.
    Same,
    /// The part is the first operand's part.
    Alias,
    /// The same operator, once the sizes in its second operand are those of the part.
    Resized,
    /// Paged attention over fewer heads, with a cache of only those.
    Paged(Heads),
}

/// `None` if the part cannot be had without the whole.
pub fn rule(
    graph: &Graph,
    constants: &Constants<'_>,
    node: &Node,
    (result, cut): (ValueId, Cut),
    ranks: usize,
) -> Option<Rule> {
    let shape = graph.fact(result).shape.as_deref()?;
    let is_ranked = node.operands().all(|operand| graph.fact(operand).shape.is_some());
    (is_ranked && node.blocks.is_empty()).then_some(())?;
    Question { graph, constants, node, result, shape, cut, ranks }.answer()
}

struct Question<'a, 'p> {
    graph: &'a Graph,
    constants: &'a Constants<'p>,
    node: &'a Node,
    result: ValueId,
    /// Of the whole result.
    shape: &'a [Dim],
    cut: Cut,
    ranks: usize,
}

impl Question<'_, '_> {
    fn answer(&self) -> Option<Rule> {
        let (node, cut, rank) = (self.node, self.cut, self.shape.len());
        if let Some(product) = Product::of(self.graph, node) {
            return self.columns(product);
        }
        if let Some(attention) = Attention::of(&node.op) {
            return self.attention(attention);
        }
        if let Some(layer) = PagedAttention::of(&node.op) {
            return self.paged_attention(layer);
        }
        if let Some(rotary) = RotaryEmbedding::of(&node.op) {
            return self.first(cut).filter(|_| cut.axis == rotary.heads_axis());
        }
        let axis = |default| axis_index(node.op.int("axis").unwrap_or(default), rank).ok();
        match node.op.standard_name() {
            _ if role(node) == Some(Role::Pointwise) => self.broadcast(),
            "MatMul" if cut.axis + 2 < rank && self.shape_of(0)?.len().min(self.shape_of(1)?.len()) >= 2 => {
                self.broadcast()
            }
            "Einsum" => self.einsum(),
            "LayerNormalization" | "RMSNormalization" if cut.axis < axis(-1)? => self.broadcast(),
            "Softmax" | "LogSoftmax" if node.op.flag("$flatten") => {
                self.first(cut).filter(|_| Some(cut.axis) < axis(1))
            }
            "Softmax" | "LogSoftmax" if cut.axis != axis(-1)? => self.first(cut),
            "Transpose" => self.first(cut.on(permutation(node, Some(rank))?[cut.axis] as usize)),
            "Concat" if cut.axis != axis(0)? => self.each(|_| Some(Some(cut))),
            "Split" if cut.axis != axis(0)? => self.first(cut),
            "Split" => self.piece(),
            "Slice" => self.slice(),
            "Gather" => self.gather(),
            "GatherND" if (cut.axis as i64) < node.op.int("batch_dims")? => {
                self.each(|at| self.stretched(at, Some(cut.axis)).filter(Option::is_some))
            }
            "Tile" if self.shape_of(0)?[cut.axis].same(&self.shape[cut.axis]) => self.first(cut),
            "Expand" if self.shape[cut.axis].known().is_some() => {
                let operand = self.aligned(0)?;
                Some(Rule { form: Form::Resized, ..self.each(|at| Some(operand.filter(|_| at == 0)))? })
            }
            "Reshape" => Some(Rule { form: Form::Resized, ..self.first(self.regrouped()?)? }),
            // With no list of axes, it would also drop one that the cut has left with size 1.
            "Squeeze" if node.input(1).is_none() => None,
            "Squeeze" | "Unsqueeze" | "Flatten" | "Identity" => self.first(self.regrouped()?),
            name if name.starts_with("Reduce") => self.reduction(),
            _ => None,
        }
    }

    fn shape_of(&self, operand: usize) -> Option<&[Dim]> {
        self.graph.fact(self.node.input(operand)?).shape.as_deref()
    }

    fn ints(&self, operand: usize) -> Option<Vec<i64>> {
        let constant = self.graph.value(self.node.input(operand)?).constant?;
        Some(converted::<i64>(self.constants.get(constant).inline()?.view()).into_owned())
    }

    /// Asks for the cut of each operand that is there.
    fn each(&self, cut_of: impl Fn(usize) -> Option<Option<Cut>>) -> Option<Rule> {
        let inputs = self.node.inputs.iter().enumerate();
        let operands = inputs.map(|(at, input)| input.map_or(Some(None), |_| cut_of(at))).collect::<Option<_>>()?;
        Some(Rule { operands, form: Form::Same })
    }

    fn first(&self, cut: Cut) -> Option<Rule> {
        self.each(|at| Some((at == 0).then_some(cut)))
    }

    /// The cut of an operand whose `axis` stretches to the one that is cut. It is read whole if it has size 1.
    fn stretched(&self, operand: usize, axis: Option<usize>) -> Option<Option<Cut>> {
        let shape = self.shape_of(operand)?;
        match axis.filter(|&axis| !shape[axis].is(1)) {
            None => Some(None),
            Some(axis) => shape[axis].same(&self.shape[self.cut.axis]).then_some(Some(self.cut.on(axis))),
        }
    }

    fn aligned(&self, operand: usize) -> Option<Option<Cut>> {
        self.stretched(operand, (self.cut.axis + self.shape_of(operand)?.len()).checked_sub(self.shape.len()))
    }

    fn broadcast(&self) -> Option<Rule> {
        self.each(|operand| self.aligned(operand))
    }

    /// Whatever follows the matrix has an element for each column, except the left factor's zero point.
    fn columns(&self, product: Product) -> Option<Rule> {
        (self.cut.axis + 1 == self.shape.len()).then_some(())?;
        self.each(|operand| match operand {
            0 => Some(None),
            1 => Some(Some(self.cut.on(product.column_axis))),
            2 if self.node.op.is("MatMulInteger") => Some(None),
            _ => self.aligned(operand),
        })
    }

    /// By batch or by heads.
    fn attention(&self, attention: Attention) -> Option<Rule> {
        let outer = Some(attention.out_perm[self.cut.axis]).filter(|&axis| axis < 2)?;
        self.each(|operand| match operand {
            1 | 2 if outer == 1 && attention.shares_heads => self.shared_heads(operand, attention.perms[operand][1]),
            0..Attention::MASK => self.stretched(operand, Some(attention.perms[operand][outer])),
            Attention::MASK => self.stretched(operand, (outer + self.shape_of(operand)?.len()).checked_sub(4)),
            _ => self.stretched(operand, (outer == 0).then_some(0)),
        })
    }

    /// The heads of keys or values that the cut's heads of queries share. A single one is read whole.
    fn shared_heads(&self, operand: usize, axis: usize) -> Option<Option<Cut>> {
        let shared = self.shape_of(operand)?[axis].size()?;
        if shared == 1 {
            return Some(None);
        }
        let group = self.shape[self.cut.axis].size()?.checked_div(shared)?;
        let period = self.cut.period.checked_div(group).filter(|_| self.cut.period.is_multiple_of(group))?;
        let Cut { first, len, sharers, .. } = self.cut;
        let within_one = || {
            let is_within = first.is_multiple_of(group) && group.is_multiple_of(len);
            is_within.then_some(Cut { axis, period, first: first / group, len: 1, sharers: sharers * (group / len) })
        };
        Some(Some(self.cut.rescaled(period).or_else(within_one)?.on(axis)))
    }

    /// Only by equal shares of all its heads, since a layer has one cache and so runs once.
    fn paged_attention(&self, layer: PagedAttention) -> Option<Rule> {
        let is_even =
            self.cut.axis + 1 == self.shape.len() && self.cut.is_even(self.graph.fact(self.result), self.ranks);
        let heads = Heads::new(layer, self.ranks).filter(|_| is_even)?;
        let rule = self.each(|operand| match operand {
            1 | 2 if layer.key_heads == 1 => Some(None),
            0..PagedAttention::POSITIONS => heads.cut(operand, self.shape_of(operand)?.len().checked_sub(1)?).map(Some),
            _ => Some(None),
        });
        Some(Rule { form: Form::Paged(heads), ..rule? })
    }

    fn einsum(&self) -> Option<Rule> {
        let equation = self.node.op.text("equation")?.replace(' ', "");
        let (operands, result) = equation.split_once("->")?;
        // Letters after an ellipsis count from the end.
        let position = |term: &str, letter, rank: usize| {
            let at = term.find(letter)?;
            Some(if term[..at].contains('.') { rank - (term.len() - at) } else { at })
        };
        let mut letters = result.chars().filter(|&letter| letter != '.');
        let letter = letters.find(|&letter| position(result, letter, self.shape.len()) == Some(self.cut.axis))?;
        self.each(|operand| {
            let term = operands.split(',').nth(operand).filter(|term| term.matches(letter).count() < 2)?;
            self.stretched(operand, position(term, letter, self.shape_of(operand)?.len()))
        })
    }

    /// The result is a run of the operand's axis that starts at `offset`.
    fn run_from(&self, offset: usize) -> Option<Rule> {
        let cut = self.cut.within(&self.shape[self.cut.axis], offset, &self.shape_of(0)?[self.cut.axis])?;
        Some(Rule { form: Form::Alias, ..self.first(cut)? })
    }

    fn piece(&self) -> Option<Rule> {
        let earlier = self.node.outputs.iter().take_while(|&&output| output != self.result);
        let sizes = earlier.map(|&output| self.graph.fact(output).shape.as_ref()?[self.cut.axis].size());
        self.run_from(sizes.sum::<Option<usize>>()?)
    }

    fn slice(&self) -> Option<Rule> {
        let leading = || Some((0..self.shape_of(1)?.first()?.known()?).collect());
        let axes = self.node.input(3).map_or_else(leading, |_| self.ints(3))?;
        let axes = axis_indices(&axes, self.shape.len()).ok()?;
        if !axes.contains(&self.cut.axis) {
            return self.first(self.cut);
        }
        let [start] = self.ints(1)?[..] else { return None };
        let size = self.shape_of(0)?[self.cut.axis].known()?;
        let is_run = self.node.input(4).is_none() || self.ints(4)? == [1];
        self.run_from(if start < 0 { (start + size).max(0) } else { start.min(size) } as usize).filter(|_| is_run)
    }

    fn gather(&self) -> Option<Rule> {
        let (cut, indices) = (self.cut, self.shape_of(1)?.len());
        let axis = axis_index(self.node.op.int("axis").unwrap_or(0), self.shape_of(0)?.len()).ok()?;
        // A table is split by its vocabulary instead.
        self.graph.value(self.node.input(0)?).constant.is_none().then_some(())?;
        match cut.axis {
            at if at < axis => self.first(cut),
            at if at >= axis + indices => self.first(cut.on(at + 1 - indices)),
            _ => None,
        }
    }

    fn reduction(&self) -> Option<Rule> {
        let rank = self.shape_of(0)?.len();
        let reduced = axis_indices(&self.ints(1)?, rank).ok().filter(|axes| !axes.is_empty())?;
        let mut kept = (0..rank).filter(|axis| rank == self.shape.len() || !reduced.contains(axis));
        self.first(self.cut.on(kept.nth(self.cut.axis).filter(|axis| !reduced.contains(axis))?))
    }

    /// The cut of a view's operand: on the axis that spans the same run of elements, if its indices are not parted.
    fn regrouped(&self) -> Option<Cut> {
        let (cut, operand) = (self.cut, self.shape_of(0)?);
        let span: Vec<_> = self.shape[cut.axis + 1..].iter().cloned().chain([cut.period.into()]).collect();
        let found = (0..operand.len()).find_map(|axis| {
            let period = quotient(&span, &operand[axis + 1..])?;
            let divides = (operand[axis].div_floor(&period.into()) * period).same(&operand[axis]);
            cut.rescaled(period).filter(|_| divides).map(|cut| cut.on(axis))
        })?;
        // A size of 0 copies the operand's at that position, and only one of the two would be cut.
        let may_copy = |axis| {
            operand
                .get(axis)
                .zip(self.shape.get(axis))
                .is_some_and(|(a, b): (&Dim, _)| a.known().is_none() && a.same(b))
        };
        (found.axis == cut.axis || !(may_copy(found.axis) || may_copy(cut.axis))).then_some(found)
    }
}

/// One product over another, if that is a known whole number.
fn quotient(above: &[Dim], below: &[Dim]) -> Option<usize> {
    let (mut above, mut below) = (above.to_vec(), below.to_vec());
    below.retain(|size| above.iter().position(|other| other.same(size)).map(|at| above.swap_remove(at)).is_none());
    let (above, below) = (Dim::product(&above), Dim::product(&below));
    above.div_floor(&below).size().filter(|&times| times > 0 && (&below * times).same(&above))
}
