//! An operator that reads slices of its operands where they lie.

use std::ops::Range;

use millrace_ir::{DType, Dim, Error, Op, RESIDENT, Result, Shape, Tensor, View, ensure, show_shape};

use super::apply;
use crate::{Attributes, Facts, Inferred, Inputs, Instance, Operand, Operator, Output, Role, Stop, Types, build};

/// Which part of each of an operator's first operands it reads. The default is all of each.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Slices {
    pub axis: usize,
    pub ranges: Vec<Range<usize>>,
}

impl Slices {
    /// `None` if the operand is read whole along this axis.
    pub fn range(&self, operand: usize, axis: usize) -> Option<Range<usize>> {
        self.ranges.get(operand).filter(|_| axis == self.axis).cloned()
    }

    fn narrow(&self, operand: usize, shape: &[usize]) -> Vec<usize> {
        shape.iter().enumerate().map(|(axis, &size)| self.range(operand, axis).map_or(size, |it| it.len())).collect()
    }
}

/// A fused operator with one result, after a `Slice` of each of its first operands.
#[derive(Clone, Debug, PartialEq)]
pub struct Sliced {
    pub inner: Op,
    pub slices: Slices,
}

impl Sliced {
    const INNER: [&'static str; 3] = ["Attention", "PagedAttention", "RotaryEmbedding"];

    /// `None` for any other operator.
    pub fn of(op: &Op) -> Option<Self> {
        op.is_fused("Sliced").then(|| Self::read(&mut Attributes::new(op, 1)).ok())?
    }

    /// Any operator as one that reads slices.
    pub fn or_whole(op: &Op) -> Self {
        Self::of(op).unwrap_or_else(|| Self { inner: op.clone(), slices: Slices::default() })
    }

    /// Attribute `$op` names the inner operator, and those that do not start with `$` are its own, as is its resident value.
    pub(super) fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        attributes.delegate();
        let name = attributes.required("$op", Attributes::text)?;
        ensure!(Self::INNER.contains(&name), "only attention and rotary embedding read slices");
        let mut inner = Op { attributes: attributes.op().attributes.clone(), ..Op::fused(name) };
        inner.attributes.retain(|name, _| !name.starts_with('$') || name == RESIDENT);
        let index = |number: i64| usize::try_from(number).map_err(|_| Error::invalid("a slice has a negative bound"));
        let axis = index(attributes.required("$axis", Attributes::int)?)?;
        let bounds = attributes.required("$bounds", Attributes::ints)?;
        let (pairs, rest) = bounds.as_chunks();
        ensure!(rest.is_empty() && pairs.iter().all(|[start, end]| start < end), "each slice must start and then end");
        let ranges = pairs.iter().map(|&[start, end]| Ok(index(start)?..index(end)?)).collect::<Result<_>>()?;
        Ok(Self { inner, slices: Slices { axis, ranges } })
    }

    pub fn op(&self) -> Op {
        let bounds = self.slices.ranges.iter().flat_map(|range| [range.start as i64, range.end as i64]);
        let op = Op { attributes: self.inner.attributes.clone(), ..Op::fused("Sliced") };
        let op = op.with("$op", self.inner.name.as_str()).with("$axis", self.slices.axis as i64);
        op.with("$bounds", Vec::from_iter(bounds))
    }

    fn operator(&self, operands: usize) -> Result<Instance> {
        build(&self.inner, operands, 1)
    }

    /// Asks the inner operator about the operands that it sees.
    fn with_facts<T>(&self, operands: &Facts<'_>, ask: impl FnOnce(&Instance, &Facts<'_>) -> T) -> Inferred<T> {
        let mut shapes = Vec::new();
        for (index, range) in self.slices.ranges.iter().enumerate() {
            let mut shape = operands.shape(index)?.to_vec();
            let fits = shape.get(self.slices.axis).is_some_and(|size| !size.at_most(&Dim::from(range.end - 1)));
            ensure!(fits, "input {index} has shape {}, which its slice does not fit", show_shape(&shape));
            shape[self.slices.axis] = range.len().into();
            shapes.push(shape);
        }
        let mut inner: Vec<_> = (0..operands.count()).map(|index| operands.optional(index)).collect();
        for (operand, shape) in inner.iter_mut().zip(&shapes) {
            *operand = operand.map(|it| Operand { constant: it.constant, ..Operand::shaped(it.dtype, shape) });
        }
        Ok(ask(&self.operator(operands.count())?, &Facts::new(&inner)))
    }
}

impl Operator for Sliced {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        self.operator(operands.count())?.types(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        self.with_facts(operands, |inner, facts| inner.shapes(facts))??.ok_or(Stop::Unknown)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let slice = |(index, range): (usize, &Range<usize>)| {
            let [start, end, axis] =
                [range.start, range.end, self.slices.axis].map(|it| Tensor::vector(vec![it as i64]));
            apply(Op::new("Slice"), [operands.get(index)?, start.view(), end.view(), axis.view()])
        };
        let parts = self.slices.ranges.iter().enumerate().map(slice).collect::<Result<Vec<_>>>()?;
        let mut inner = operands.all().to_vec();
        inner.iter_mut().zip(&parts).for_each(|(operand, part)| *operand = Some(part.view()));
        self.operator(inner.len())?.eval(&Inputs::new(&inner, operands.blocks), results)
    }

    fn role(&self) -> Role {
        if self.inner.writes_resident() { Role::Stateful } else { Role::Compute }
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        self.with_facts(operands, |inner, facts| inner.row_axes(facts)).map_or(0, |axes| axes.min(self.slices.axis))
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        let given = operands.all().iter().enumerate();
        let shapes = Vec::from_iter(given.map(|(index, it)| it.map(|it| self.slices.narrow(index, it.shape))));
        // Only the shapes are read, so they need not match the data.
        let inner = Vec::from_iter(
            operands.all().iter().zip(&shapes).map(|(view, shape)| Some(View { shape: shape.as_deref()?, ..(*view)? })),
        );
        self.operator(inner.len()).map_or(0, |it| it.operations(&Inputs::new(&inner, operands.blocks), result))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fused::Attention;
    use crate::testing::{case, check, counting, floats};

    #[test]
    fn attention_reads_its_own_heads() {
        let by_token = [0, 2, 1, 3];
        let inner = Attention { perms: [by_token; 3], out_perm: by_token, scale: 0.0, ..Attention::default() }.op();
        let sliced =
            |axis, last| Sliced { inner: inner.clone(), slices: Slices { axis, ranges: vec![0..1, 1..2, last] } };
        assert_eq!(Sliced::of(&sliced(2, 2..3).op()), Some(sliced(2, 2..3)));
        let on_joined = |sliced: Sliced| case(sliced.op(), [0; 3].map(|_| counting(&[1, 2, 3, 1])));
        check([
            on_joined(sliced(2, 2..3)).gives([floats(&[1, 2, 1, 1], &[3.5; 2])]),
            on_joined(sliced(2, 3..4)).fails("does not fit"),
            on_joined(sliced(4, 2..3)).fails("does not fit"),
            on_joined(sliced(2, 2..2)).fails("start and then end"),
        ]);
    }
}
