//! Operators that write by index into a copy of their first operand.

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Dim, Result, Shape, View, ensure};

use super::locate::{check_elements, check_tuples, element_offsets, slice_numbers};
use crate::number::{Number, converted};
use crate::reduction::summary;
use crate::shape::{check_shape, data_and_indices, extents, if_known};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, axis_index, with_number, with_width};

#[derive(Clone, Copy, PartialEq)]
enum Reduction {
    Add,
    Mul,
    Max,
    Min,
    Mean,
}

/// Where updates go: the number of the slice that each one is for, and how many elements a slice has.
struct Targets {
    slices: Vec<usize>,
    len: usize,
}

impl Targets {
    fn combine<T>(&self, to: &mut [T], updates: &[T], combine: impl Fn(&mut T, &T)) {
        for (slice, update) in self.slices.iter().zip(updates.chunks_exact(self.len)) {
            to[slice * self.len..][..self.len].iter_mut().zip(update).for_each(|(to, update)| combine(to, update));
        }
    }

    fn assign(&self, data: View<'_>, updates: View<'_>, result: &mut Output<'_>) -> Result<()> {
        result.copy_from(data)?;
        with_width!(data.dtype, T => self.combine::<T>(result.data()?, updates.data(), T::clone_from));
        Ok(())
    }

    fn reduce<T: Number>(&self, how: Reduction, data: View<'_>, updates: &[T], result: &mut Output<'_>) -> Result<()> {
        result.compute(|to: &mut [T]| {
            to.copy_from_slice(&converted(data));
            match how {
                Reduction::Add => self.combine(to, updates, |to, &update| *to = to.plus(update)),
                Reduction::Mul => self.combine(to, updates, |to, &update| *to = to.times(update)),
                Reduction::Max => self.combine(to, updates, |to, &update| *to = to.greatest(update)),
                Reduction::Min => self.combine(to, updates, |to, &update| *to = to.least(update)),
                Reduction::Mean => self.average(to, updates),
            }
            Ok(())
        })
    }

    /// Update numbers, with those for one slice side by side and in their order.
    fn by_slice(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.slices.len()).collect_reserved();
        order.sort_unstable_by_key(|&update| (self.slices[update], update));
        order
    }

    fn average<T: Number>(&self, to: &mut [T], updates: &[T]) {
        let mut terms = Vec::new();
        for group in self.by_slice().chunk_by(|&a, &b| self.slices[a] == self.slices[b]) {
            for (at, to) in to[self.slices[group[0]] * self.len..][..self.len].iter_mut().enumerate() {
                heap::resize(&mut terms, 1 + group.len(), *to);
                terms.clear();
                terms.push(*to);
                terms.extend(group.iter().map(|update| updates[update * self.len + at]));
                *to = mean(&terms);
            }
        }
    }
}

/// A mean whose sum cannot overflow. That of integers is rounded down.
fn mean<T: Number>(terms: &[T]) -> T {
    match T::DTYPE.is_float() {
        true => T::from_f64(summary::mean(terms)),
        false => T::from_i64(summary::exact_sum(terms).div_euclid(terms.len() as i128) as i64),
    }
}

/// `ScatterElements`, which has an axis, and `ScatterND`. Where plain updates collide, the last one wins.
pub struct Scatter {
    axis: Option<i64>,
    reduction: Option<Reduction>,
}

impl Scatter {
    pub fn elements(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        Self::build(Some(attributes.int_or("axis", 0)?), attributes)
    }

    pub fn slices(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        Self::build(None, attributes)
    }

    fn build(axis: Option<i64>, attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        let choices = [
            ("none", None),
            ("add", Some(Reduction::Add)),
            ("mul", Some(Reduction::Mul)),
            ("max", Some(Reduction::Max)),
            ("min", Some(Reduction::Min)),
            ("mean", Some(Reduction::Mean)),
        ];
        Ok(Box::new(Self { axis, reduction: attributes.choice("reduction", &choices)? }))
    }
}

impl Operator for Scatter {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let dtype = match self.reduction {
            None => operands.get(0)?,
            Some(Reduction::Mean) => operands.number(0)?,
            Some(_) => operands.expect(0, "a number type or BOOL", |dtype| dtype != DType::Text)?,
        };
        operands.exactly(2, dtype)?;
        data_and_indices(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        if let Some(axis) = self.axis {
            check_elements(operands, axis)?;
            check_shape(operands, 2, operands.shape(1)?)?;
        } else if let Some(named) = if_known(check_tuples(operands, 0))? {
            check_shape(operands, 2, &named)?;
        }
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (data, indices, updates) = (operands.get(0)?, operands.get(1)?, operands.get(2)?);
        let (slices, len) = match self.axis {
            Some(axis) => (element_offsets(data.shape, indices, axis)?, 1),
            None => slice_numbers(data.shape, indices, 0)?,
        };
        let targets = Targets { slices, len };
        let how = match (self.reduction, data.dtype) {
            (None, _) => return targets.assign(data, updates, &mut results[0]),
            (Some(Reduction::Add), DType::Bool) => Reduction::Max,
            (Some(how), _) => how,
        };
        with_number!(data.dtype, T => targets.reduce::<T>(how, data, &converted(updates), &mut results[0]))
    }
}

pub struct TensorScatter {
    axis: i64,
    circular: bool,
}

impl TensorScatter {
    pub fn build(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        let circular = attributes.choice("mode", &[("linear", false), ("circular", true)])?;
        Ok(Box::new(Self { axis: attributes.int_or("axis", -2)?, circular }))
    }
}

impl Operator for TensorScatter {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.optional_index(2)?;
        Ok(vec![operands.exactly(1, operands.get(0)?)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let cache = operands.shape(0)?;
        let axis = axis_index(self.axis, cache.len())?;
        ensure!(axis > 0, "axis {} is the batch axis", self.axis);
        check_shape(operands, 1, &[&cache[..axis], &[Dim::Unknown], &cache[axis + 1..]].concat())?;
        let (room, length) = (&cache[axis], &operands.shape(1)?[axis]);
        ensure!(!(room + 1).at_most(length), "an update of length {length} does not fit a cache of {room}");
        if operands.has(2) {
            check_shape(operands, 2, &cache[..1])?;
        }
        Ok(vec![cache.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (cache, update, starts) = (operands.get(0)?, operands.get(1)?, operands.optional_numbers::<i64>(2));
        let axis = axis_index(self.axis, cache.rank())?;
        let ((lines, room, len), length) = (extents(cache.shape, axis), update.shape[axis]);
        let mut slices = heap::with_capacity(lines * length);
        for line in 0..lines {
            let start = starts.as_ref().map_or(0, |starts| starts[line / (lines / starts.len())]);
            let fits = self.circular || (0..=(room - length) as i64).contains(&start);
            ensure!(fits, "an update of length {length} at index {start} does not fit a cache of {room}");
            let start = start.rem_euclid(room as i64) as usize;
            slices.extend((start..room).chain(0..start).take(length).map(|at| line * room + at));
        }
        Targets { slices, len }.assign(cache, update, &mut results[0])
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::*;

    #[test]
    fn reductions() {
        let thrice = |how: &str, data: Tensor, updates: Tensor| {
            case(Op::new("ScatterElements").with("reduction", how), [data, list(&[0, -1, 0]), updates])
        };
        let reduce = |how| thrice(how, list(&[2, 5, 4]), list(&[-7, 1, 3]));
        let vast = |value: f64, len| Tensor::vector(vec![value; len]);
        check([
            reduce("none").gives([list(&[3, 5, 1])]),
            reduce("add").gives([list(&[-2, 5, 5])]),
            reduce("mul").gives([list(&[-42, 5, 4])]),
            reduce("max").gives([list(&[3, 5, 4])]),
            reduce("min").gives([list(&[-7, 5, 1])]),
            reduce("mean").gives([list(&[-1, 5, 2])]),
            thrice("mean", list(&[i64::MAX; 2]), list(&[i64::MAX; 3])).gives([list(&[i64::MAX; 2])]),
            thrice("mean", vast(1e308, 2), vast(1e308, 3)).gives([vast(1e308, 2)]),
            thrice("add", bools(&[2], &[1, 0]), bools(&[3], &[1, 0, 1])).gives([bools(&[2], &[1, 0])]),
            thrice("none", words("a b c"), words("x y z")).gives([words("z b y")]),
            thrice("add", words("a b c"), words("x y z")).fails("BYTES"),
            thrice("none", list(&[1]), list(&[1])).fails("must have [3]"),
        ]);
    }

    #[test]
    fn placing() {
        let elements = Op::new("ScatterElements").with("axis", 1);
        let nd = |how: &str, indices, updates| {
            case(Op::new("ScatterND").with("reduction", how), [counting(&[2, 2]), indices, updates])
        };
        check([
            case(elements, [counting(&[2, 2]), ints(&[2, 1], &[1, 0]), floats(&[2, 1], &[8., 9.])])
                .gives([floats(&[2, 2], &[0., 8., 9., 3.])]),
            nd("none", list(&[1, -2]), floats(&[], &[9.])).gives([floats(&[2, 2], &[0., 1., 9., 3.])]),
            nd("mean", ints(&[2, 1], &[1, 1]), floats(&[2, 2], &[3., 4., 4., 5.]))
                .gives([floats(&[2, 2], &[0., 1., 3., 4.])]),
            nd("add", ints(&[1, 0], &[]), counting(&[1, 2, 2])).gives([floats(&[2, 2], &[0., 2., 4., 6.])]),
            nd("none", ints(&[0, 1], &[]), counting(&[0, 2])).gives([counting(&[2, 2])]),
            nd("none", list(&[2]), counting(&[2])).fails("index 2 is out of range"),
            nd("none", list(&[1]), counting(&[3])).fails("must have [2]"),
        ]);
    }

    #[test]
    fn tensor_scatter() {
        let write = |mode: &str, starts: Option<&[i64]>| {
            let operands = [Some(ints(&[2, 3, 1], &[0; 6])), Some(ints(&[2, 2, 1], &[1, 2, 3, 4])), starts.map(list)];
            case(Op::new("TensorScatter").with("mode", mode), operands)
        };
        check([
            write("linear", None).gives([ints(&[2, 3, 1], &[1, 2, 0, 3, 4, 0])]),
            write("linear", Some(&[1, 0])).gives([ints(&[2, 3, 1], &[0, 1, 2, 3, 4, 0])]),
            write("circular", Some(&[2, 4])).gives([ints(&[2, 3, 1], &[2, 0, 1, 0, 3, 4])]),
            write("linear", Some(&[2, 0])).fails("at index 2"),
            write("linear", Some(&[0])).fails("must have [2]"),
            case(Op::new("TensorScatter"), [counting(&[1, 1, 1]), counting(&[1, 2, 1])]).fails("does not fit"),
            case(Op::new("TensorScatter"), [counting(&[1, 1]), counting(&[1, 1])]).fails("batch axis"),
        ]);
    }
}
