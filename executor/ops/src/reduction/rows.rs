//! Sees a tensor as contiguous rows along any of its axes.
//!
//! Every row then goes through the same arithmetic, so its bits depend neither on the layout nor on the other rows.

use std::borrow::Cow;

use millrace_ir::heap;
use millrace_ir::{Result, View};

use crate::number::{Number, converted};
use crate::pace::Pace;
use crate::strided::{gather, strides_of};
use crate::{Inputs, Output};

pub(crate) struct Rows<'a> {
    shape: &'a [usize],
    /// The axes that tell rows apart, then those that they run along.
    order: Vec<usize>,
    pub count: usize,
    pub len: usize,
}

impl<'a> Rows<'a> {
    pub fn along(shape: &'a [usize], axes: &[usize]) -> Self {
        let (inner, outer): (Vec<_>, Vec<_>) = (0..shape.len()).partition(|axis| axes.contains(axis));
        let size = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).product();
        Self { shape, count: size(&outer), len: size(&inner), order: [outer, inner].concat() }
    }

    fn is_in_order(&self) -> bool {
        self.shape.contains(&0) || self.order.iter().filter(|&&axis| self.shape[axis] != 1).is_sorted()
    }

    fn ordered<T: Copy>(&self, per_axis: &[T]) -> Vec<T> {
        self.order.iter().map(|&axis| per_axis[axis]).collect()
    }

    /// The elements of a tensor of this shape, row after row.
    pub fn read<'v, T: Number>(&self, tensor: View<'v>) -> Cow<'v, [T]> {
        let elements = converted::<T>(tensor);
        if self.is_in_order() {
            return elements;
        }
        let mut rows = heap::filled(T::ZERO, elements.len());
        gather(&elements, 0, &self.ordered(&strides_of(self.shape)), &self.ordered(self.shape), &mut rows);
        Cow::Owned(rows)
    }

    /// Each row of what [`Rows::read`] gave, even if they are empty.
    pub fn split<'e, T>(&self, elements: &'e [T]) -> impl Iterator<Item = &'e [T]> + use<'e, T> {
        let len = self.len;
        (0..self.count).map(move |row| &elements[row * len..][..len])
    }

    /// Writes a result of this shape, which is not empty, by calling `fill` with each row and its number.
    pub fn write<T: Number>(&self, result: &mut Output<'_>, fill: &mut dyn FnMut(usize, &mut [T])) -> Result<()> {
        let mut fill_all = |rows: &mut [T]| rows.chunks_mut(self.len).enumerate().for_each(|(row, to)| fill(row, to));
        result.compute(|to| {
            if self.is_in_order() {
                fill_all(to);
                return Ok(());
            }
            let mut rows = heap::filled(T::ZERO, to.len());
            fill_all(&mut rows);
            let mut strides = vec![0; self.shape.len()];
            for (&axis, stride) in self.order.iter().zip(strides_of(&self.ordered(self.shape))) {
                strides[axis] = stride;
            }
            gather(&rows, 0, &strides, self.shape, to);
            Ok(())
        })
    }
}

/// Writes a result of the first operand's shape, each of whose rows along `axes` follows from that operand's.
pub(crate) fn map_rows<T: Number>(
    operands: &Inputs<'_>,
    axes: &[usize],
    result: &mut Output<'_>,
    apply: &dyn Fn(&[T], &mut [T]),
) -> Result<()> {
    let (input, mut pace) = (operands.get(0)?, Pace::new(operands));
    let rows = Rows::along(input.shape, axes);
    let elements = rows.read::<T>(input);
    rows.write(result, &mut |row, to| {
        pace.unless_stopped(rows.len, || apply(&elements[row * rows.len..][..rows.len], to))
    })?;
    pace.outcome()
}

/// Writes one element for each of the first operand's rows along `axes`.
pub(crate) fn reduce_rows<T: Number, R: Number>(
    operands: &Inputs<'_>,
    axes: &[usize],
    result: &mut Output<'_>,
    reduce: impl Fn(&[T]) -> R,
) -> Result<()> {
    let (input, mut pace) = (operands.get(0)?, Pace::new(operands));
    let rows = Rows::along(input.shape, axes);
    let elements = rows.read::<T>(input);
    result.compute(|to| {
        to.iter_mut().zip(rows.split(&elements)).try_for_each(|(to, row)| {
            *to = reduce(row);
            pace.spend(row.len())
        })
    })
}
