//! `Einsum`, as a chain of batched matrix products from left to right.

use std::borrow::Cow;

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Dim, Element, Error, MAX_RANK, Result, Shape, View, bail, ensure, known_sizes, shape_of};

use super::product::Product;
use crate::number::{Number, converted};
use crate::pointwise::Built;
use crate::reduction::summary::sum;
use crate::strided::{gather, strides_of};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, with_number};

/// A letter's ASCII code. Codes below [`MAX_RANK`] are the axes under an ellipsis, counted from its end.
type Label = usize;

const LABELS: usize = 128;

/// The subscripts of one operand, or of the result.
struct Term {
    letters: Vec<Label>,
    /// How many letters come before the ellipsis.
    ellipsis: Option<usize>,
}

impl Term {
    fn parse(text: &str) -> Result<Self> {
        let letters = text.replacen("...", "", 1);
        let is_valid = letters.bytes().all(|letter| letter.is_ascii_alphabetic());
        ensure!(is_valid, "'{text}' in the equation must be letters and at most one '...'");
        Ok(Self { letters: letters.bytes().map(Label::from).collect(), ellipsis: text.find("...") })
    }

    /// The label of each axis, when an ellipsis stands for `hidden` of them.
    fn labels(&self, hidden: usize) -> Vec<Label> {
        let mut labels = self.letters.clone();
        if let Some(at) = self.ellipsis {
            labels.splice(at..at, (0..hidden).rev());
        }
        labels
    }
}

pub(super) struct Einsum {
    inputs: Vec<Term>,
    output: Term,
}

/// An equation applied to operands of certain shapes.
struct Binding {
    inputs: Vec<Vec<Label>>,
    output: Vec<Label>,
    /// By label, and 1 for those that are not used.
    sizes: Shape,
}

impl Einsum {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let equation = attributes.required("equation", Attributes::text)?.replace(' ', "");
        let (left, right) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
        let inputs = left.split(',').map(Term::parse).collect::<Result<Vec<_>>>()?;
        let mut uses = [0usize; LABELS];
        inputs.iter().flat_map(|term| &term.letters).for_each(|&letter| uses[letter] += 1);
        let output = match right {
            Some(right) => Term::parse(right)?,
            None => Term { letters: (0..LABELS).filter(|&letter| uses[letter] == 1).collect(), ellipsis: Some(0) },
        };
        for &letter in &output.letters {
            let is_fresh = std::mem::take(&mut uses[letter]) > 0;
            ensure!(is_fresh, "the result's subscript '{}' is repeated or in no input", char::from(letter as u8));
        }
        Ok(Box::new(Self { inputs, output }))
    }

    fn bind<'a>(&self, shapes: impl Iterator<Item = &'a [Dim]>) -> Result<Binding> {
        let (mut inputs, mut sizes, mut most_hidden) = (Vec::new(), vec![Dim::ONE; LABELS], 0);
        for (index, (term, shape)) in self.inputs.iter().zip(shapes).enumerate() {
            let (rank, named) = (shape.len(), term.letters.len());
            let fits = rank == named || (term.ellipsis.is_some() && (named..=MAX_RANK).contains(&rank));
            ensure!(fits, "input {index} has {rank} axes, but the equation names {named}");
            most_hidden = most_hidden.max(rank - named);
            let labels = term.labels(rank - named);
            for (axis, (&label, size)) in labels.iter().zip(shape).enumerate() {
                let uneven = (0..axis).any(|other| labels[other] == label && shape[other].differs(size));
                ensure!(!uneven, "input {index} repeats a subscript on axes of different sizes");
                let Some(joint) = sizes[label].broadcast(size) else {
                    bail!("axis {axis} of input {index} has size {size}, but its subscript has size {}", sizes[label])
                };
                sizes[label] = joint;
            }
            inputs.push(labels);
        }
        Ok(Binding { inputs, output: self.output.labels(most_hidden), sizes })
    }
}

/// An operand or a partial result. It has no axes of size 1, which is how those broadcast.
struct Factor<'a, T: Clone> {
    labels: Vec<Label>,
    elements: Cow<'a, [T]>,
}

/// Multiplies factors, given each label's size.
struct Contraction<'a, 'b> {
    sizes: &'a [usize],
    operands: &'a Inputs<'a>,
    result: &'a Output<'b>,
}

impl Contraction<'_, '_> {
    fn shape(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().map(|&label| self.sizes[label]).collect()
    }

    fn count(&self, labels: &[Label]) -> usize {
        self.shape(labels).into_iter().fold(1, usize::saturating_mul)
    }

    /// The elements with their axes in this order. A label that the factor repeats gives its diagonal.
    fn arranged<'f, T: Number>(&self, factor: Factor<'f, T>, order: &[Label]) -> Cow<'f, [T]> {
        if factor.labels == order {
            return factor.elements;
        }
        let mut strides = [0; LABELS];
        let own = strides_of(&self.shape(&factor.labels));
        factor.labels.iter().zip(own).for_each(|(&label, stride)| strides[label] += stride);
        let strides: Vec<_> = order.iter().map(|&label| strides[label]).collect();
        let mut elements = heap::filled(T::ZERO, self.count(order));
        gather(&factor.elements, 0, &strides, &self.shape(order), &mut elements);
        Cow::Owned(elements)
    }

    /// Takes an operand's diagonals, and sums over the labels that are needed nowhere else.
    fn load<'f, T: Number>(
        &self,
        view: View<'f>,
        labels: &[Label],
        is_shared: &dyn Fn(Label) -> bool,
    ) -> Factor<'f, T> {
        let labels: Vec<_> = labels.iter().zip(view.shape).filter(|(_, size)| **size != 1).map(|it| *it.0).collect();
        let distinct = (0..labels.len()).filter(|&axis| !labels[..axis].contains(&labels[axis]));
        let (kept, summed): (Vec<_>, Vec<_>) = distinct.map(|axis| labels[axis]).partition(|&label| is_shared(label));
        let mut elements = self.arranged(Factor { labels, elements: converted(view) }, &[&kept[..], &summed].concat());
        if !summed.is_empty() {
            elements = elements.chunks(self.count(&summed)).map(sum).collect_reserved().into();
        }
        Factor { labels: kept, elements }
    }

    /// Multiplies two factors, and sums over the labels that they share unless those are needed later.
    fn multiply<'f, T: Number>(
        &self,
        a: Factor<'f, T>,
        b: Factor<'f, T>,
        is_needed: &dyn Fn(Label) -> bool,
    ) -> Result<Factor<'f, T>> {
        let (shared, left): (Vec<_>, Vec<_>) = a.labels.iter().partition(|label| b.labels.contains(label));
        let (batch, summed): (Vec<_>, Vec<_>) = shared.iter().partition(|&&label| is_needed(label));
        let right: Vec<_> = b.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let labels = [&batch[..], &left, &right].concat();
        self.result.admit(T::DTYPE, &[self.count(&labels)])?;

        let (rows, depth, columns) = (self.count(&left), self.count(&summed), self.count(&right));
        let a = self.arranged(a, &[&batch[..], &left, &summed].concat());
        let b = self.arranged(b, &[&batch[..], &right, &summed].concat());
        let mut elements = heap::filled(T::ZERO, self.count(&labels));
        let pairs = a.chunks(rows * depth).zip(b.chunks(columns * depth));
        for (to, (a, b)) in elements.chunks_mut(rows * columns).zip(pairs) {
            Product { rows, depth, columns, transposed: true }.write(a, b, to, self.operands.blocks)?;
        }
        Ok(Factor { labels, elements: Cow::Owned(elements) })
    }

    /// The result's elements, when no size is zero.
    fn run<T: Number>(&self, binding: &Binding) -> Result<Vec<T>> {
        // The first and the last operand along which each label varies. The result comes after them all.
        let (mut first, mut last) = ([usize::MAX; LABELS], [0; LABELS]);
        for (index, labels) in binding.inputs.iter().enumerate() {
            for (&label, _) in labels.iter().zip(self.operands.get(index)?.shape).filter(|(_, size)| **size != 1) {
                (first[label], last[label]) = (first[label].min(index), index);
            }
        }
        binding.output.iter().for_each(|&label| last[label] = usize::MAX);
        let load = |index: usize| {
            let is_shared = |label: Label| first[label] != last[label];
            self.operands.get(index).map(|view| self.load::<T>(view, &binding.inputs[index], &is_shared))
        };
        let mut product = load(0)?;
        for index in 1..binding.inputs.len() {
            product = self.multiply(product, load(index)?, &|label| last[label] > index)?;
        }
        Ok(heap::owned(self.arranged(product, &binding.output)))
    }
}

impl Operator for Einsum {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let (terms, count) = (self.inputs.len(), operands.count());
        ensure!(terms == count, "the equation has {terms} terms for {count} inputs");
        Ok(vec![(1..count).try_fold(operands.number(0)?, |dtype, index| operands.exactly(index, dtype))?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let binding = self.bind(operands.present().map(|operand| operand.shape))?;
        Ok(vec![binding.output.iter().map(|&label| binding.sizes[label].clone()).collect()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let shapes: Vec<_> = operands.all().iter().flatten().map(|view| shape_of(view.shape)).collect();
        let binding = self.bind(shapes.iter().map(Vec::as_slice))?;
        let sizes = known_sizes(&binding.sizes).ok_or_else(|| Error::internal("a subscript has no size"))?;
        let (shape, result) = (results[0].shape()?, &mut results[0]);
        if sizes.contains(&0) {
            u8::write(result.raw()?).fill(0);
            return Ok(());
        }
        with_number!(result.dtype(), T => {
            let elements = Contraction { sizes: &sizes, operands, result }.run::<T>(&binding)?;
            result.copy_from(View::of(&shape, &elements))
        })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        let Ok(binding) = self.bind(operands.present().map(|operand| operand.shape)) else { return 0 };
        let is_row = |&(axis, label): &(usize, &Label)| {
            operands.present().zip(&binding.inputs).all(|(operand, labels)| {
                let places = (0..labels.len()).filter(|&place| labels[place] == *label);
                places.eq((!operand.constant).then_some(axis))
            })
        };
        binding.output.iter().enumerate().take_while(is_row).count()
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::pointwise::tests::row_axes;
    use crate::testing::{Case, case, check, counting, floats, ints, list};

    fn einsum(equation: &str) -> Op {
        Op::new("Einsum").with("equation", equation)
    }

    fn of(equation: &str, shapes: &[&[usize]]) -> Case {
        case(einsum(equation), shapes.iter().map(|shape| counting(shape)))
    }

    #[test]
    fn one_operand_is_moved_or_summed() {
        check([
            of("aB", &[&[2, 3]]).gives([floats(&[3, 2], &[0.0, 3.0, 1.0, 4.0, 2.0, 5.0])]),
            of("ij -> j", &[&[2, 3]]).gives([floats(&[3], &[3.0, 5.0, 7.0])]),
            of("ii", &[&[3, 3]]).gives([floats(&[], &[12.0])]),
            of("...ii->...i", &[&[2, 2, 2]]).gives([floats(&[2, 2], &[0.0, 3.0, 4.0, 7.0])]),
            of("->", &[&[]]).gives([counting(&[])]),
        ]);
    }

    #[test]
    fn several_operands_are_contracted() {
        check([
            of("ij,jk", &[&[2, 3], &[3, 2]]).gives([floats(&[2, 2], &[10.0, 13.0, 28.0, 40.0])]),
            of("bi,bi->b", &[&[2, 2], &[2, 2]]).gives([floats(&[2], &[1.0, 13.0])]),
            of("i,j->ji", &[&[2], &[3]]).gives([floats(&[3, 2], &[0.0, 0.0, 0.0, 1.0, 0.0, 2.0])]),
            of("i,i,i", &[&[3], &[3], &[3]]).gives([floats(&[], &[9.0])]),
            of("...i,...i", &[&[2, 1, 2], &[3, 2]]).gives([floats(&[2, 3], &[1.0, 3.0, 5.0, 3.0, 13.0, 23.0])]),
            of("ij,jk", &[&[1, 0], &[0, 2]]).gives([floats(&[1, 2], &[0.0; 2])]),
            case(einsum("i,i"), [list(&[2]), list(&[1, 2, 3])]).gives([ints(&[], &[12])]),
        ]);
        assert_eq!(row_axes(&einsum("bsi,io->bso"), &[counting(&[2, 3, 4]), counting(&[4, 5])], 1), 2);
        assert_eq!(row_axes(&einsum("bsi,bti->bst"), &[counting(&[2, 3, 4]), counting(&[2, 3, 4])], 2), 1);
    }

    #[test]
    fn faults_are_named() {
        check([
            of("i.j", &[&[1, 1]]).fails("must be letters"),
            of("i->ii", &[&[1]]).fails("'i' is repeated or in no input"),
            of("i,j", &[&[1]]).fails("2 terms for 1 inputs"),
            of("ij", &[&[1]]).fails("has 1 axes, but the equation names 2"),
            of("ii", &[&[1, 2]]).fails("different sizes"),
            of("i,i", &[&[2], &[3]]).fails("has size 3"),
            of("i,j,i,j", &[&[4096][..]; 4]).fails("memory limit"),
        ]);
    }
}
