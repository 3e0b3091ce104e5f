//! Resizes one axis at a time, from a table that is made once for each.

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Element, Result, Tensor, View};

use super::sampling::{Axis, Sampling};
use crate::number::{Float, Number};
use crate::{Inputs, Output, with_float, with_integer, with_width};

/// Resizes one axis of a whole tensor, given how many elements lie across the axes after it.
type Pass<T> = fn(&Sampling, &Axis, usize, &[T], &mut [T]);

fn pick<T: Clone>(sampling: &Sampling, axis: &Axis, inner: usize, from: &[T], to: &mut [T]) {
    let sources: Vec<_> = (0..axis.output).map(|at| sampling.nearest(axis, at) * inner).collect_reserved();
    for (from, to) in from.chunks_exact(axis.input * inner).zip(to.chunks_exact_mut(axis.output * inner)) {
        if inner == 1 {
            to.iter_mut().zip(&sources).for_each(|(to, &at)| *to = from[at].clone());
        } else {
            to.chunks_exact_mut(inner).zip(&sources).for_each(|(to, &at)| to.clone_from_slice(&from[at..][..inner]));
        }
    }
}

fn blend<T: Float>(sampling: &Sampling, axis: &Axis, inner: usize, from: &[T], to: &mut [T]) {
    let mut taps = Vec::new();
    let span = |at| {
        let first = taps.len();
        heap::reserve_for::<(usize, f64)>(taps.capacity());
        sampling.push_taps(axis, at, &mut taps);
        first..taps.len()
    };
    let spans: Vec<_> = (0..axis.output).map(span).collect_reserved();
    let taps: Vec<_> =
        taps.into_iter().map(|(element, weight)| (element * inner, T::from_f64(weight))).collect_reserved();
    for (from, to) in from.chunks_exact(axis.input * inner).zip(to.chunks_exact_mut(axis.output * inner)) {
        for (to, span) in to.chunks_exact_mut(inner).zip(&spans) {
            let taps = taps[span.clone()].iter();
            if let [to] = to {
                *to = taps.map(|&(at, weight)| from[at] * weight).sum();
                continue;
            }
            to.fill(T::ZERO);
            for &(at, weight) in taps {
                to.iter_mut().zip(&from[at..]).for_each(|(to, &from)| *to += from * weight);
            }
        }
    }
}

fn run<T: Element>(sampling: &Sampling, axes: &[Axis], pass: Pass<T>, shape: &[usize], from: &[T], to: &mut [T]) {
    let (mut shape, mut done) = (shape.to_vec(), None::<Vec<T>>);
    for (step, axis) in axes.iter().enumerate() {
        shape[axis.index] = axis.output;
        let (from, inner) = (done.as_deref().unwrap_or(from), shape[axis.index + 1..].iter().product());
        if step + 1 == axes.len() {
            return pass(sampling, axis, inner, from, to);
        }
        let mut next = heap::filled(T::default(), shape.iter().product());
        pass(sampling, axis, inner, from, &mut next);
        done = Some(next);
    }
}

/// Writes the result, but for what a crop puts outside the input.
pub(super) fn resample(
    sampling: &Sampling,
    axes: &mut [Axis],
    operands: &Inputs<'_>,
    result: &mut Output<'_>,
) -> Result<()> {
    let input = operands.get(0)?;
    if axes.is_empty() {
        return result.copy_from(input);
    }
    // Shrinking first keeps every step within the size of the input or the result. The last axis is the slowest to
    // resize, so its turn comes when there is least data.
    axes.sort_by_key(|axis| if axis.output < axis.input { axis.index } else { usize::MAX - axis.index });
    for axis in &*axes {
        let words = if sampling.blends() { 4 * sampling.reach(axis) + 2 } else { 1 };
        result.admit(DType::I64, &[axis.output, words])?;
    }
    match input.dtype {
        dtype if !sampling.blends() => {
            with_width!(dtype, T => run::<T>(sampling, axes, pick, input.shape, input.data(), result.data()?));
            Ok(())
        }
        dtype if dtype.is_float() => with_float!(dtype, T => result.compute(|to| {
            run::<T>(sampling, axes, blend, input.shape, &operands.numbers(0)?, to);
            Ok(())
        })),
        dtype => {
            let shape = result.shape()?;
            result.admit(DType::F64, &shape)?;
            let mut blended = vec![0.0; shape.iter().product()];
            run::<f64>(sampling, axes, blend, input.shape, &operands.numbers(0)?, &mut blended);
            with_integer!(dtype, T => {
                let pairs = result.data::<T>()?.iter_mut().zip(&blended);
                pairs.for_each(|(to, value)| *to = T::from_f64(value.round_ties_even()));
            });
            Ok(())
        }
    }
}

/// Overwrites with `value` what a crop puts outside the input. For `BYTES` that is the empty string.
pub(super) fn extrapolate(sampling: &Sampling, axes: &[Axis], value: f32, result: &mut Output<'_>) -> Result<()> {
    fn fill<T: Element>(to: &mut [T], inner: usize, outside: &[bool], value: &Tensor) {
        let slices = to.chunks_exact_mut(inner).zip(outside.iter().cycle()).filter(|(_, outside)| **outside);
        slices.for_each(|(to, _)| to.fill(value.data::<T>()[0].clone()));
    }
    let (dtype, shape) = (result.dtype(), result.shape()?);
    let mut filler = Output::on_heap(dtype, Some(Vec::new()), usize::MAX);
    filler.raw()?;
    if dtype != DType::Text {
        filler.copy_from(View::of(&[], &[value]))?;
    }
    let filler = filler.into_tensor()?;
    for axis in axes {
        let outside: Vec<_> = (0..axis.output).map(|at| sampling.position(axis, at).is_none()).collect_reserved();
        with_width!(dtype, T => fill::<T>(result.data()?, shape[axis.index + 1..].iter().product(), &outside, &filler));
    }
    Ok(())
}
