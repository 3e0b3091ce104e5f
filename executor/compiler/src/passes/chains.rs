//! Fuses pointwise FP32 or 16-bit operators into formulas, which read and write memory once.

use millrace_ir::{Formula, Graph, Node, Term, Threshold, ValueId};
use millrace_ops::fused::Pointwise;

use super::Context;
use crate::editor::{Editor, Replacement};

/// Bounds a kernel's working set, and keeps this pass linear.
const MAX_TERMS: Threshold = Threshold::new(40, 6);

pub fn fuse(graph: &mut Graph, context: &mut Context<'_, '_>) {
    Editor::rewrite(graph, context, |editor, node| match Pointwise::of(&node.op) {
        None => single(editor, node),
        Some(step) => node.operands().find_map(|operand| absorb(editor, node, &step.formula, operand)),
    });
}

/// One node as a formula, if the target can compute it in one.
fn single(editor: &Editor<'_, '_>, node: &Node) -> Option<Replacement> {
    let result = node.outputs[0];
    let is_number = |id| editor.scalar(id).is_some();
    if !node.op.domain.is_empty() || !editor.is_fusable(result) || node.operands().all(is_number) {
        return None;
    }
    let is_alike = |id| editor.fact(id).dtype == editor.fact(result).dtype;
    // A constant with one element can still raise the result's rank.
    let rank = node.operands().filter(|&id| !is_number(id)).filter_map(|id| editor.fact(id).rank()).max().unwrap_or(0);
    let mut builder = Builder::default();
    let mut arguments = Vec::new();
    for index in 0..if node.op.is("Clip") { 3 } else { node.inputs.len() } {
        let number = match node.input(index) {
            Some(id) => editor
                .scalar(id)
                .filter(|_| (is_alike(id) || editor.is_fp32(id)) && editor.fact(id).rank() <= Some(rank)),
            None => Some(if index == 1 { f64::NEG_INFINITY } else { f64::INFINITY }),
        };
        arguments.push(match number {
            Some(number) => builder.push(Term::Scalar(number as f32)),
            // Clip's bounds are scalars and do not broadcast.
            None => {
                builder.operand(node.input(index).filter(|&id| is_alike(id) && (index == 0 || !node.op.is("Clip")))?)
            }
        });
        if arguments.len() > 3 {
            return None;
        }
    }
    builder.push(Term::Apply(node.op.clone(), arguments));
    builder.finish(editor, result)
}

/// Inlines the formula that makes `operand`.
fn absorb(editor: &Editor<'_, '_>, node: &Node, formula: &Formula, operand: ValueId) -> Option<Replacement> {
    let maker = editor.sole_maker(operand)?;
    let inner = Pointwise::of(&maker.op)
        .map(|it| it.formula)
        .filter(|inner| inner.terms.len() + formula.terms.len() <= MAX_TERMS.get())?;
    // What is broadcast would be computed again for every copy.
    if let (Some(part), Some(whole)) = (editor.shape(operand), editor.shape(node.outputs[0]))
        && (part.len() < whole.len() || part.iter().zip(whole).any(|(part, whole)| part.is(1) && !whole.is(1)))
    {
        return None;
    }
    let mut builder = Builder::default();
    let absorbed = builder.append(&inner, maker, None);
    builder.append(formula, node, Some((operand, absorbed)));
    builder.finish(editor, operand)
}

#[derive(Default)]
struct Builder {
    terms: Vec<Term>,
    /// Each operand, and the term that reads it.
    operands: Vec<(ValueId, usize)>,
}

impl Builder {
    fn push(&mut self, term: Term) -> usize {
        self.terms.push(term);
        self.terms.len() - 1
    }

    fn operand(&mut self, value: ValueId) -> usize {
        if let Some(&(_, term)) = self.operands.iter().find(|operand| operand.0 == value) {
            return term;
        }
        let term = self.push(Term::Operand(self.operands.len()));
        self.operands.push((value, term));
        term
    }

    /// Copies a node's formula and gives the term of its result. `computed` is an operand that is a term already.
    fn append(&mut self, formula: &Formula, node: &Node, computed: Option<(ValueId, usize)>) -> usize {
        let operands: Vec<_> = node.operands().collect();
        let mut moved: Vec<usize> = Vec::with_capacity(formula.terms.len());
        for term in &formula.terms {
            moved.push(match (term, computed) {
                (Term::Operand(index), Some((value, term))) if operands[*index] == value => term,
                (Term::Operand(index), _) => self.operand(operands[*index]),
                (Term::Scalar(value), _) => self.push(Term::Scalar(*value)),
                (Term::Apply(op, arguments), _) => {
                    self.push(Term::Apply(op.clone(), arguments.iter().map(|&at| moved[at]).collect()))
                }
            });
        }
        self.terms.len() - 1
    }

    fn finish(self, editor: &Editor<'_, '_>, main: ValueId) -> Option<Replacement> {
        let op = Pointwise { formula: Formula { terms: self.terms } }.op();
        Some(Replacement::new(op, self.operands.into_iter().map(|operand| operand.0), main))
            .filter(|it| editor.supported(it))
    }
}
