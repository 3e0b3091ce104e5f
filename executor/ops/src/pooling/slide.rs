//! Folds every window of an image, an axis at a time, so that a window costs the sum of its sides.

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Result};

use crate::pace::Pace;
use crate::window::{WindowAxis, steps_inside};
use crate::{Inputs, Output};

/// The taps of one window that are inside the image.
#[derive(Clone, Copy)]
struct Span {
    first: usize,
    count: usize,
}

/// Pools one axis of a plane whose later axes are pooled already.
struct Pass {
    axis: WindowAxis,
    spans: Vec<Span>,
    /// Elements across the axes before and after this one.
    outer: usize,
    inner: usize,
}

pub(super) struct Slider<'a> {
    /// The last axis first, so that ties go to the earliest element in row-major order.
    passes: Vec<Pass>,
    pace: Pace<'a>,
}

impl Pass {
    fn result_len(&self) -> usize {
        self.outer * self.axis.output * self.inner
    }

    fn fold<E: Copy>(
        &self,
        from: &[E],
        to: &mut [E],
        empty: E,
        join: &impl Fn(E, E) -> E,
        pace: &mut Pace<'_>,
    ) -> Result<()> {
        let (inner, dilation) = (self.inner, self.axis.dilation);
        for (index, to) in to.chunks_exact_mut(self.axis.output * inner).enumerate() {
            let from = &from[index * self.axis.input * inner..];
            for (to, &Span { first, count }) in to.chunks_exact_mut(inner).zip(&self.spans) {
                let taps = (0..count).map(|tap| (first + tap * dilation) * inner);
                if let [to] = to {
                    *to = taps.map(|at| from[at]).fold(empty, join);
                } else {
                    to.fill(empty);
                    taps.for_each(|at| to.iter_mut().zip(&from[at..]).for_each(|(to, &from)| *to = join(*to, from)));
                }
                pace.spend(count * inner)?;
            }
        }
        Ok(())
    }
}

impl<'a> Slider<'a> {
    /// `result` must not be empty. It is asked for room.
    pub(super) fn new(axes: &[WindowAxis], operands: &Inputs<'a>, result: &Output<'_>) -> Result<Self> {
        let mut passes = Vec::new();
        let mut inner = 1;
        for (index, &axis) in axes.iter().enumerate().rev() {
            let outer = axes[..index].iter().map(|axis| axis.input).product();
            // A span, and the widest element that is folded, are two words each.
            result.admit(DType::I64, &[2, usize::max(outer, 1), axis.output, inner])?;
            let span = |at: usize| {
                let start = (at * axis.stride) as i64 - axis.pad_before as i64;
                let taps = steps_inside(start, axis.dilation, axis.kernel, axis.input);
                Span { first: (start + (taps.start * axis.dilation) as i64).max(0) as usize, count: taps.len() }
            };
            passes.push(Pass { axis, spans: (0..axis.output).map(span).collect_reserved(), outer, inner });
            inner *= axis.output;
        }
        Ok(Self { passes, pace: Pace::new(operands) })
    }

    /// `join` must be associative, with `empty` as its identity.
    pub(super) fn fold<E: Copy>(
        &mut self,
        image: &[E],
        to: &mut [E],
        empty: E,
        join: impl Fn(E, E) -> E,
    ) -> Result<()> {
        let Some((last, earlier)) = self.passes.split_last() else { return Ok(()) };
        let plane: usize = self.passes.iter().map(|pass| pass.axis.input).product();
        let (mut done, mut next) = (Vec::new(), Vec::new());
        for (index, to) in to.chunks_exact_mut(last.result_len()).enumerate() {
            let mut from = &image[index * plane..];
            for pass in earlier {
                heap::resize(&mut next, pass.result_len(), empty);
                pass.fold(from, &mut next, empty, &join, &mut self.pace)?;
                std::mem::swap(&mut done, &mut next);
                from = &done;
            }
            last.fold(from, to, empty, &join, &mut self.pace)?;
        }
        Ok(())
    }
}
