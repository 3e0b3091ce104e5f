//! `SplitToSequence`, and `SplitPart`, which is one element of that sequence without the others.

use millrace_ir::{DType, Dim, Result, Shape, View, ensure, shape_of, show_shape};

use super::chunks::{collect, record};
use super::{chunks_shape, position_index};
use crate::pace::Pace;
use crate::pointwise::{Built, rows_if_configured};
use crate::shape::{if_known, listed_sizes, positive_dim};
use crate::strided::{gather, strides_of};
use crate::{Attributes, Facts, Inferred, Inputs, Operand, Operator, Output, Types, axis_index, with_width};

/// Where the parts lie along the axis.
enum Cuts {
    /// The last part may be shorter.
    Even { each: Dim, whole: Dim },
    /// From 0 to the whole size.
    Listed(Vec<Dim>),
}

impl Cuts {
    fn count(&self) -> Dim {
        match self {
            Self::Even { each, whole } => whole.div_ceil(each),
            Self::Listed(edges) => (edges.len() - 1).into(),
        }
    }

    /// The start and length of the part at a position, which may count from the end.
    fn span(&self, position: i64) -> Result<(Dim, Dim)> {
        let index = match self.count().size() {
            Some(count) => position_index(position, count, count)?.into(),
            None if position < 0 => self.count() + position,
            None => Dim::from(position),
        };
        Ok(match (self, index.size()) {
            (Self::Even { each, .. }, _) if each.is(1) => (index, Dim::ONE),
            (Self::Even { each, whole }, _) => (&index * each, each.lesser(&(whole - &index * each))),
            (Self::Listed(edges), Some(index)) => (edges[index].clone(), &edges[index + 1] - &edges[index]),
            (Self::Listed(_), None) => (Dim::Unknown, Dim::Unknown),
        })
    }
}

struct Splitter {
    axis: i64,
    keeps_axis: bool,
}

impl Splitter {
    fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        Ok(Self { axis: attributes.int_or("axis", 0)?, keeps_axis: attributes.flag("keepdims", true)? })
    }

    fn cuts(&self, operands: &Facts<'_>) -> Inferred<Cuts> {
        let whole = operands.shape(0)?[axis_index(self.axis, operands.rank(0))?].clone();
        if operands.rank(1) == 0 {
            let each = if operands.has(1) { positive_dim(operands, 1, "split")? } else { Dim::ONE };
            return Ok(Cuts::Even { each, whole });
        }
        let (sizes, mut edges) = (listed_sizes(operands, 1)?, vec![Dim::ZERO]);
        sizes.iter().enumerate().for_each(|(index, size)| edges.push(&edges[index] + size));
        let sum = &edges[sizes.len()];
        let overflows = sum.is_unknown() && sizes.iter().all(|size| size.known().is_some());
        ensure!(!overflows && !sum.differs(&whole), "sizes {} do not add up to {whole}", show_shape(&sizes));
        Ok(Cuts::Listed(edges))
    }

    fn real_cuts(&self, operands: &Inputs<'_>) -> Result<Cuts> {
        let views = [operands.optional(0), operands.optional(1)];
        let shapes = views.map(|view| view.map(|view| shape_of(view.shape)));
        let known = [0, 1].map(|index| Some(Operand::of(views[index]?, shapes[index].as_ref()?)));
        if_known(self.cuts(&Facts::new(&known)))?.ok_or_else(|| millrace_ir::Error::internal("a split is not known"))
    }

    /// A part's shape. Only parts of the default length may lose their axis.
    fn part_shape<T: Clone>(&self, whole: &[T], length: T, has_sizes: bool) -> Result<Vec<T>> {
        let (mut shape, axis) = (whole.to_vec(), axis_index(self.axis, whole.len())?);
        shape.splice(axis..=axis, (self.keeps_axis || has_sizes).then_some(length));
        Ok(shape)
    }

    fn write_part(&self, operands: &Inputs<'_>, cuts: &Cuts, position: i64, result: &mut Output<'_>) -> Result<()> {
        let (data, (start, length)): (View<'_>, _) = (operands.get(0)?, cuts.span(position)?);
        let (axis, strides) = (axis_index(self.axis, data.rank())?, strides_of(data.shape));
        let [start, length] = [start, length].map(|dim| dim.size().unwrap_or(0));
        result.set_shape(&self.part_shape(data.shape, length, operands.optional(1).is_some())?)?;
        let (start, shape) = (start * strides[axis] as usize, self.part_shape(data.shape, length, true)?);
        with_width!(data.dtype, T => gather(data.data::<T>(), start, &strides, &shape, result.data()?));
        Ok(())
    }
}

/// Takes a tensor, and perhaps the parts' lengths.
pub(super) struct Whole(Splitter);

impl Whole {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self(Splitter::read(attributes)?)))
    }
}

impl Operator for Whole {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.get(0)?;
        operands.optional_index(1).map(|()| vec![DType::Text])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        if_known(self.0.cuts(operands))?;
        chunks_shape()
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (cuts, mut pace) = (self.0.real_cuts(operands)?, Pace::new(operands));
        let part = |position| {
            pace.spend(1 << 10)?;
            let mut part = Output::on_heap(operands.get(0)?.dtype, None, usize::MAX);
            self.0.write_part(operands, &cuts, position, &mut part)?;
            Ok(record(part.into_tensor()?.view()))
        };
        collect((0..cuts.count().known().unwrap_or(0)).map(part), &mut results[0])
    }
}

/// Takes the same, and a position.
pub(super) struct Part(Splitter);

impl Part {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self(Splitter::read(attributes)?)))
    }
}

impl Operator for Part {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.optional_index(1)?;
        operands.index(2)?;
        Ok(vec![operands.get(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let length = match (if_known(self.0.cuts(operands))?, operands.dim(2)?.known()) {
            (Some(cuts), Some(position)) => cuts.span(position)?.1,
            _ => Dim::Unknown,
        };
        Ok(vec![self.0.part_shape(operands.shape(0)?, length, operands.has(1))?])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        self.0.write_part(operands, &self.0.real_cuts(operands)?, operands.scalar(2)?, &mut results[0])
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        rows_if_configured(operands, axis_index(self.0.axis, operands.rank(0)).unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::sequence::tests::of;
    use crate::testing::*;

    #[test]
    fn a_part_is_that_element_of_the_whole() {
        let (data, at) = (|| Some(ints(&[2, 3], &[0, 1, 2, 3, 4, 5])), |at: i64| Some(Tensor::scalar(at)));
        let op = |name| Op::fused(name).with("axis", -1).with("keepdims", 0);
        let table = [
            (None, vec![list(&[0, 3]), list(&[1, 4]), list(&[2, 5])]),
            (at(2), vec![ints(&[2, 2], &[0, 1, 3, 4]), ints(&[2, 1], &[2, 5])]),
            (Some(list(&[3, 0])), vec![data().unwrap(), ints(&[2, 0], &[])]),
        ];
        for (split, parts) in table {
            let part = |position| case(op("SplitPart"), [data(), split.clone(), at(position)]);
            check([
                case(op("SplitToSequence"), [data(), split.clone()]).gives([of(&parts)]),
                part(0).gives([parts[0].clone()]),
                part(-1).gives([parts[parts.len() - 1].clone()]),
                part(parts.len() as i64).fails("out of range"),
            ]);
        }
        check([
            case(op("SplitToSequence"), [data(), at(0)]).fails("split is 0"),
            case(op("SplitToSequence"), [data(), Some(list(&[1, 1]))]).fails("do not add up to 3"),
            case(op("SplitToSequence"), [counting(&[0, 0])]).gives([of(&[])]),
        ]);
    }
}
