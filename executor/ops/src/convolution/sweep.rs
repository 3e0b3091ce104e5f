//! Pairs each window with the element of an image that one tap of the kernel touches.

use millrace_ir::heap::Collect;

use crate::number::Number;
use crate::window::{TransposedAxis, WindowAxis, steps_inside};

/// The windows are each axis's `input` and the image is its `output`, since a convolution is its transpose read back.
pub(super) struct Sweep(Vec<TransposedAxis>);

/// Stretches along the last axis in which a tap is inside the image.
pub(super) struct Runs {
    /// Where each starts among the windows and in the image.
    starts: Vec<(usize, usize)>,
    len: usize,
    /// How far apart its elements are in the image.
    step: usize,
}

impl Sweep {
    pub(super) fn of(axes: &[WindowAxis]) -> Self {
        let turn = |&WindowAxis { input, output, kernel, stride, dilation, pad_before, .. }| TransposedAxis {
            input: output,
            output: input,
            kernel,
            stride,
            dilation,
            pad_before: pad_before as isize,
        };
        Self(axes.iter().map(turn).collect())
    }

    pub(super) fn transposed(axes: Vec<TransposedAxis>) -> Self {
        Self(axes)
    }

    pub(super) fn window_count(&self) -> usize {
        self.0.iter().map(|axis| axis.input).product()
    }

    pub(super) fn image_len(&self) -> usize {
        self.0.iter().map(|axis| axis.output).product()
    }

    pub(super) fn tap_count(&self) -> usize {
        self.0.iter().map(|axis| axis.kernel).product()
    }

    /// The runs of a tap, counted in row-major order.
    pub(super) fn runs(&self, tap: usize) -> Runs {
        let mut runs = Runs { starts: vec![(0, 0)], len: 1, step: 1 };
        let mut later_taps = self.tap_count();
        for axis in &self.0 {
            later_taps /= axis.kernel;
            let offset = (tap / later_taps % axis.kernel * axis.dilation) as i64 - axis.pad_before as i64;
            let inside = steps_inside(offset, axis.stride, axis.input, axis.output);
            if inside.is_empty() {
                return Runs { starts: Vec::new(), ..runs };
            }
            let first = ((inside.start * axis.stride) as i64 + offset) as usize;
            // Each element of the runs so far starts a run along this axis.
            let Runs { starts, len, step } = runs;
            let elements =
                starts.iter().flat_map(|&(window, image)| (0..len).map(move |at| (window + at, image + at * step)));
            let starts =
                elements.map(|(window, image)| (window * axis.input + inside.start, image * axis.output + first));
            runs = Runs { starts: starts.collect_reserved(), len: inside.len(), step: axis.stride };
        }
        runs
    }
}

impl Runs {
    /// Copies from the image to the windows, and leaves those alone in which the tap is on padding.
    pub(super) fn gather<T: Copy>(&self, image: &[T], windows: &mut [T]) {
        for &(window, first) in &self.starts {
            let (from, to) = (&image[first..], &mut windows[window..][..self.len]);
            match self.step {
                1 => to.copy_from_slice(&from[..self.len]),
                step => to.iter_mut().zip(from.iter().step_by(step)).for_each(|(to, &from)| *to = from),
            }
        }
    }

    pub(super) fn scatter_add<T: Number>(&self, windows: &[T], image: &mut [T]) {
        let add = |(to, &from): (&mut T, &T)| *to = to.plus(from);
        for &(window, first) in &self.starts {
            let (from, to) = (&windows[window..][..self.len], &mut image[first..]);
            match self.step {
                1 => to.iter_mut().zip(from).for_each(add),
                step => to.iter_mut().step_by(step).zip(from).for_each(add),
            }
        }
    }
}
