//! Operators whose results' sizes depend on data: `Compress`, `NonZero` and `Unique`.

use std::borrow::Cow;
use std::ops::Range;

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, DataMut, Dim, Result, Shape, Tensor, Text, View, ensure};

use super::gather::take_along;
use super::locate::position;
use crate::number::{convert, converted, sort_key};
use crate::shape::{check_shape, extents};
use crate::strided::strides_of;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, axis_index, with_number};

/// The axis along which slices are chosen. Without one, the tensor is read as a vector.
#[derive(Clone, Copy)]
struct Along(Option<i64>);

impl Along {
    /// The result's shape, and how many slices there are to choose from.
    fn infer(self, shape: &[Dim]) -> Result<(Shape, Dim)> {
        let mut shape = if self.0.is_some() { shape.to_vec() } else { vec![Dim::product(shape)] };
        let axis = axis_index(self.0.unwrap_or(0), shape.len())?;
        let count = std::mem::replace(&mut shape[axis], Dim::Unknown);
        Ok((shape, count))
    }

    /// The shape that a tensor is read as, and the axis in it.
    fn resolve(self, x: View<'_>) -> Result<(Vec<usize>, usize)> {
        let shape = if self.0.is_some() { x.shape.to_vec() } else { vec![x.len()] };
        axis_index(self.0.unwrap_or(0), shape.len()).map(|axis| (shape, axis))
    }

    fn keep(self, x: View<'_>, positions: &[usize], result: &mut Output<'_>) -> Result<()> {
        let (shape, axis) = self.resolve(x)?;
        result.set_shape(&[&shape[..axis], &[positions.len()], &shape[axis + 1..]].concat())?;
        take_along(View { shape: &shape, ..x }, axis, positions, result)
    }
}

/// One byte for each element, which is 1 unless the element is zero, false or empty.
fn truths(x: View<'_>) -> Cow<'_, [u8]> {
    match x.dtype {
        DType::Bool => x.data().into(),
        DType::Text => x.data::<Text>().iter().map(|text| u8::from(!text.is_empty())).collect_reserved().into(),
        _ => {
            let mut truths = heap::filled(0, x.len());
            convert(x, DType::Bool, DataMut::Bytes(&mut truths));
            truths.into()
        }
    }
}

/// The offsets of the elements that are true. They can take eight times the operand's memory.
fn true_offsets(x: View<'_>, result: &Output<'_>) -> Result<Vec<usize>> {
    let truths = truths(x);
    result.admit(DType::U64, &[truths.iter().map(|&truth| usize::from(truth)).sum()])?;
    Ok((0..truths.len()).filter(|&at| truths[at] != 0).collect_reserved())
}

pub struct Compress(Along);

impl Compress {
    pub fn build(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Self(Along(attributes.int("axis")?))))
    }
}

impl Operator for Compress {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(1, DType::Bool)?;
        Ok(vec![operands.get(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        check_shape(operands, 1, &[Dim::Unknown])?;
        Ok(vec![self.0.infer(operands.shape(0)?)?.0])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (x, positions) = (operands.get(0)?, true_offsets(operands.get(1)?, &results[0])?);
        let (shape, axis) = self.0.resolve(x)?;
        if let Some(&last) = positions.last() {
            position(last as i64, axis, shape[axis])?;
        }
        self.0.keep(x, &positions, &mut results[0])
    }
}

pub struct NonZero;

impl NonZero {
    pub fn build(_: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Self))
    }
}

impl Operator for NonZero {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.get(0).map(|_| vec![DType::I64])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![vec![operands.rank(0).into(), Dim::Unknown]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let x = operands.get(0)?;
        let offsets = true_offsets(x, &results[0])?;
        results[0].set_shape(&[x.rank(), offsets.len()])?;
        let rows = results[0].data::<i64>()?.chunks_exact_mut(offsets.len().max(1));
        for ((row, stride), size) in rows.zip(strides_of(x.shape)).zip(x.shape) {
            row.iter_mut().zip(&offsets).for_each(|(to, offset)| *to = (offset / stride as usize % size) as i64);
        }
        Ok(())
    }
}

pub struct Unique {
    along: Along,
    sorted: bool,
}

impl Unique {
    pub fn build(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        let sorted = attributes.int_or("sorted", 1)?;
        ensure!(matches!(sorted, 0 | 1), "attribute 'sorted' is {sorted}, but must be 0 or 1");
        Ok(Box::new(Self { along: Along(attributes.int("axis")?), sorted: sorted == 1 }))
    }
}

fn sort_keys(x: View<'_>) -> Vec<u64> {
    with_number!(x.dtype, T => converted::<T>(x).iter().copied().map(sort_key).collect_reserved())
}

/// The positions of `count` slices in rising order of their contents, and where each run of equal ones lies in it.
fn sort_slices<K: Ord>(keys: &[K], count: usize, inner: usize) -> (Vec<usize>, Vec<Range<usize>>) {
    let slice = |at: usize| keys.chunks_exact((count * inner).max(1)).map(move |block| &block[at * inner..][..inner]);
    let mut order: Vec<_> = (0..count).collect_reserved();
    heap::reserve_for::<usize>(count);
    order.sort_by(|&a, &b| slice(a).cmp(slice(b)));
    let runs = order.chunk_by(|&a, &b| slice(a).eq(slice(b)));
    let runs = runs.scan(0, |end, run| Some(std::mem::replace(end, *end + run.len())..*end)).collect_reserved();
    (order, runs)
}

impl Operator for Unique {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.get(0)?, DType::I64, DType::I64, DType::I64])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (shape, count) = self.along.infer(operands.shape(0)?)?;
        Ok(vec![shape, vec![Dim::Unknown], vec![count], vec![Dim::Unknown]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let x = operands.get(0)?;
        let (shape, axis) = self.along.resolve(x)?;
        let (_, count, inner) = extents(&shape, axis);
        // A key for each element, and several numbers for each slice.
        results[0].admit(DType::I64, &[x.len() + 4 * count])?;
        let (order, mut runs) = match x.dtype {
            DType::Text => sort_slices(x.data::<Text>(), count, inner),
            _ => sort_slices(&sort_keys(x), count, inner),
        };
        if !self.sorted {
            runs.sort_unstable_by_key(|run| order[run.start]);
        }
        let firsts: Vec<_> = runs.iter().map(|run| order[run.start]).collect_reserved();
        self.along.keep(x, &firsts, &mut results[0])?;
        let mut inverse = heap::filled(0, count);
        for (number, run) in runs.iter().enumerate() {
            order[run.clone()].iter().for_each(|&at| inverse[at] = number);
        }
        for (result, list) in
            results[1..].iter_mut().zip([firsts, inverse, runs.iter().map(Range::len).collect_reserved()])
        {
            result.set(Tensor::vector(list.into_iter().map(|entry| entry as i64).collect_reserved()))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::*;

    #[test]
    fn compress() {
        let keep = |op: Op, flags: &[u8]| case(op, [counting(&[2, 3]), bools(&[flags.len()], flags)]);
        let along = |axis: i64| Op::new("Compress").with("axis", axis);
        check([
            keep(along(-1), &[1, 0, 1]).gives([floats(&[2, 2], &[0., 2., 3., 5.])]),
            keep(along(0), &[0]).gives([counting(&[0, 3])]),
            keep(Op::new("Compress"), &[0, 1, 0, 0, 1]).gives([floats(&[2], &[1., 4.])]),
            keep(along(0), &[1, 0, 1]).fails("index 2 is out of range"),
        ]);
    }

    #[test]
    fn non_zero() {
        let of = |x| case(Op::new("NonZero"), [x]);
        check([
            of(floats(&[2, 2], &[-0., f32::NAN, 2., 0.])).gives([ints(&[2, 2], &[0, 1, 1, 0])]),
            of(bools(&[2], &[0, 0])).gives([ints(&[1, 0], &[])]),
            of(words("a  b")).gives([ints(&[1, 2], &[0, 2])]),
            of(ints(&[], &[3])).gives([ints(&[0, 1], &[])]),
        ]);
    }

    #[test]
    fn unique() {
        let op = || Op::new("Unique");
        check([
            case(op(), [list(&[4, -1, 4, 2])]).gives([
                list(&[-1, 2, 4]),
                list(&[1, 3, 0]),
                list(&[2, 0, 2, 1]),
                list(&[1, 1, 2]),
            ]),
            case(op().with("sorted", 0), [words("b a b")]).gives([words("b a"), list(&[0, 1]), list(&[0, 1, 0])]),
            case(op().with("axis", 1), [ints(&[2, 3], &[1, 1, 1, 5, 3, 5])]).gives([ints(&[2, 2], &[1, 1, 3, 5])]),
            case(op(), [floats(&[6], &[f32::NAN, 0., -2., -0., -3., -f32::NAN])])
                .gives([floats(&[4], &[-3., -2., 0., f32::NAN])]),
            case(op(), [Tensor::vector(vec![u64::MAX, 1])]).gives([Tensor::vector(vec![1, u64::MAX])]),
            case(op().with("sorted", 2), [list(&[1])]).fails("must be 0 or 1"),
            case(op(), [counting(&[2, 0])]).gives([counting(&[0]), list(&[]), list(&[]), list(&[])]),
            case(op().with("axis", 0), [counting(&[1 << 40, 0])]).fails("memory limit"),
        ]);
    }
}
