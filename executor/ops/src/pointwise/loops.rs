//! The loops of pointwise operators. Broadcasting is compiled once for each type, and leaves each operator a single
//! loop over slices of equal length.

use std::ops::Range;

use millrace_ir::heap;
use millrace_ir::{DType, Result, View};

use crate::broadcast::broadcast_walk;
use crate::number::{Number, converted};
use crate::pace::Pace;
use crate::strided::Walk;
use crate::{Inputs, Output};

/// The most elements handled at once, so that a repeated element's copies stay in the cache.
const PIECE: usize = 512;

/// The pieces of a result, and where each starts in operands that are broadcast to it.
pub(crate) struct Pieces(Walk);

impl Pieces {
    pub fn new(shape: &[usize], operands: &[&[usize]]) -> Self {
        Self(broadcast_walk(shape, operands))
    }

    pub fn reader<'a, T>(&self, operand: usize, elements: &'a [T]) -> Reader<'a, T> {
        Reader { elements, operand, repeats: self.0.step(operand) == 0, copies: Vec::new(), copied: None }
    }

    pub fn for_each(&self, visit: &mut dyn FnMut(&Piece<'_>)) {
        let len = self.0.run_len();
        self.0.for_each_run(&mut |run, offsets| {
            for skipped in (0..len).step_by(PIECE) {
                let start = run * len + skipped;
                visit(&Piece { start, len: PIECE.min(len - skipped), offsets, skipped });
            }
        });
    }
}

pub(crate) struct Piece<'a> {
    start: usize,
    len: usize,
    /// Where the piece's run starts in each operand, and how much of that run comes before the piece.
    offsets: &'a [isize],
    skipped: usize,
}

impl Piece<'_> {
    /// The piece's place in the result.
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

/// Reads an operand as if it had the result's shape.
pub(crate) struct Reader<'a, T> {
    elements: &'a [T],
    operand: usize,
    repeats: bool,
    copies: Vec<T>,
    /// Which element `copies` holds.
    copied: Option<usize>,
}

impl<T: Clone> Reader<'_, T> {
    pub fn read(&mut self, piece: &Piece<'_>) -> &[T] {
        let offset = piece.offsets[self.operand] as usize;
        if !self.repeats {
            return &self.elements[offset + piece.skipped..][..piece.len];
        }
        // The first piece of a run is its longest.
        if self.copied.replace(offset) != Some(offset) {
            self.copies.clear();
            heap::resize(&mut self.copies, piece.len, self.elements[offset].clone());
        }
        &self.copies[..piece.len]
    }
}

/// Like [`Output::compute`], for a `fill` that gives a `BOOL` result only 0 and 1.
fn write<T: Number>(result: &mut Output<'_>, fill: &mut dyn FnMut(&mut [T])) -> Result<()> {
    let mut fill = |elements: &mut [T]| {
        fill(elements);
        Ok(())
    };
    if result.dtype() == DType::Bool { fill(result.data()?) } else { result.compute(fill) }
}

/// Applies a function to the first operand.
pub(crate) fn map<T: Number, R: Number>(
    operands: &Inputs<'_>,
    result: &mut Output<'_>,
    apply: impl Fn(T) -> R,
) -> Result<()> {
    map_slices(operands, result, &|input, to| to.iter_mut().zip(input).for_each(|(to, &x)| *to = apply(x)))
}

fn map_slices<T: Number, R: Number>(
    operands: &Inputs<'_>,
    result: &mut Output<'_>,
    apply: &dyn Fn(&[T], &mut [R]),
) -> Result<()> {
    let (input, mut pace) = (operands.numbers::<T>(0)?, Pace::new(operands));
    write(result, &mut |to| {
        for (input, to) in input.chunks(PIECE).zip(to.chunks_mut(PIECE)) {
            pace.unless_stopped(to.len(), || apply(input, to));
        }
    })?;
    pace.outcome()
}

/// Applies a function to the first two operands, broadcast.
pub(crate) fn zip<A: Number, B: Number, R: Number>(
    operands: &Inputs<'_>,
    result: &mut Output<'_>,
    apply: impl Fn(A, B) -> R,
) -> Result<()> {
    zip_slices(operands, result, &|a, b, to| to.iter_mut().zip(a).zip(b).for_each(|((to, &a), &b)| *to = apply(a, b)))
}

type SliceZip<'a, A, B, R> = dyn Fn(&[A], &[B], &mut [R]) + 'a;

fn zip_slices<A: Number, B: Number, R: Number>(
    operands: &Inputs<'_>,
    result: &mut Output<'_>,
    apply: &SliceZip<'_, A, B, R>,
) -> Result<()> {
    let pieces = Pieces::new(&result.shape()?, &[operands.get(0)?.shape, operands.get(1)?.shape]);
    let (a, b) = (operands.numbers::<A>(0)?, operands.numbers::<B>(1)?);
    let (mut a, mut b) = (pieces.reader(0, &a), pieces.reader(1, &b));
    let mut pace = Pace::new(operands);
    write(result, &mut |to| {
        pieces.for_each(&mut |piece| {
            pace.unless_stopped(piece.len, || apply(a.read(piece), b.read(piece), &mut to[piece.range()]));
        });
    })?;
    pace.outcome()
}

/// Replaces each element of `to`, which has `shape`, by a function of it and of a broadcast operand.
pub(crate) fn update<T: Number>(to: &mut [T], shape: &[usize], operand: View<'_>, apply: impl Fn(T, T) -> T) {
    let (pieces, elements) = (Pieces::new(shape, &[operand.shape]), converted::<T>(operand));
    let mut reader = pieces.reader(0, &elements);
    pieces.for_each(&mut |piece| {
        to[piece.range()].iter_mut().zip(reader.read(piece)).for_each(|(to, &x)| *to = apply(*to, x));
    });
}

/// Combines all operands from left to right, starting from an element that `combine` leaves the other unchanged by.
pub(crate) fn fold<T: Number>(
    operands: &Inputs<'_>,
    result: &mut Output<'_>,
    identity: T,
    combine: impl Fn(T, T) -> T,
) -> Result<()> {
    let (shape, mut pace) = (result.shape()?, Pace::new(operands));
    result.compute(|to| {
        to.fill(identity);
        operands.all().iter().flatten().try_for_each(|&operand| {
            update(to, &shape, operand, &combine);
            pace.spend(to.len())
        })
    })
}
