//! A window that slides over channels-last images. A sequence is an image one pixel high.

use std::ops::Range;

use millrace_ir::{Result, Threshold};
use millrace_ops::window::{Window, WindowAxis};

use crate::gemm::{Left, Segments};

/// With fewer channels, a tap is too short for a loop of its own, and each task assembles its few windows instead.
const FEWEST_POINTED_CHANNELS: Threshold = Threshold::new(16, 3);
/// Bounds what a task holds for its windows.
pub const MAX_TAPS: usize = 1 << 14;

#[derive(Clone, Copy)]
pub struct Sliding {
    pub images: usize,
    pub channels: usize,
    pub down: WindowAxis,
    pub across: WindowAxis,
}

/// An output pixel.
#[derive(Clone, Copy)]
pub struct Pixel {
    pub image: usize,
    pub y: usize,
    pub x: usize,
}

impl Sliding {
    /// For a shape of rank 3 or 4.
    pub fn new(window: &Window, shape: &[usize], kernel: &[usize]) -> Result<Self> {
        const FLAT: WindowAxis =
            WindowAxis { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 };
        let mut axes = window.axes(&shape[1..shape.len() - 1], kernel)?;
        let (across, down) = (axes.pop().unwrap_or(FLAT), axes.pop().unwrap_or(FLAT));
        Ok(Self { images: shape[0], channels: shape[shape.len() - 1], down, across })
    }

    pub fn taps(&self) -> usize {
        self.down.kernel * self.across.kernel
    }

    pub fn output_pixels(&self) -> usize {
        self.images * self.down.output * self.across.output
    }

    /// These output pixels, counted through all images.
    pub fn pixels(&self, range: Range<usize>) -> impl Iterator<Item = Pixel> + use<> {
        let (height, width) = (self.down.output, self.across.output);
        let first =
            Pixel { image: range.start / width / height, y: range.start / width % height, x: range.start % width };
        let next = move |&Pixel { image, y, x }: &Pixel| match (x + 1 < width, y + 1 < height) {
            (true, _) => Some(Pixel { image, y, x: x + 1 }),
            (false, true) => Some(Pixel { image, y: y + 1, x: 0 }),
            (false, false) => Some(Pixel { image: image + 1, y: 0, x: 0 }),
        };
        std::iter::successors(Some(first), next).take(range.len())
    }

    /// The taps of a pixel's window that fall on the image and not on padding, down and across.
    #[inline(always)]
    pub fn taps_inside(&self, pixel: Pixel) -> (Range<usize>, Range<usize>) {
        (inside(&self.down, pixel.y), inside(&self.across, pixel.x))
    }

    /// Where the channels under a tap that is inside start.
    #[inline(always)]
    pub fn offset(&self, pixel: Pixel, tap_y: usize, tap_x: usize) -> usize {
        let at =
            |axis: &WindowAxis, output: usize, tap: usize| output * axis.stride + tap * axis.dilation - axis.pad_before;
        let (y, x) = (at(&self.down, pixel.y, tap_y), at(&self.across, pixel.x, tap_x));
        ((pixel.image * self.down.input + y) * self.across.input + x) * self.channels
    }
}

#[inline(always)]
fn inside(axis: &WindowAxis, output: usize) -> Range<usize> {
    let taps_before = |position: usize| {
        let distance = position.saturating_sub(output * axis.stride);
        axis.kernel.min(if axis.dilation == 1 { distance } else { distance.div_ceil(axis.dilation) })
    };
    taps_before(axis.pad_before)..taps_before(axis.pad_before + axis.input)
}

/// One row for each output pixel: one group's channels under each tap of its window.
pub struct Windows<'a> {
    pub sliding: Sliding,
    /// The output pixel of row 0.
    pub first: usize,
    /// Starts at the group's first channel.
    pub pixels: &'a [f32],
    /// One tap of padding.
    pub zeros: &'a [f32],
}

impl Windows<'_> {
    fn assembles(&self) -> bool {
        self.zeros.len() < FEWEST_POINTED_CHANNELS.get() && self.sliding.taps() > 1
    }

    fn assemble(&self, rows: Range<usize>, staging: &mut [f32]) {
        let (sliding, channels) = (&self.sliding, self.zeros.len());
        let adjacent = sliding.across.dilation == 1 && sliding.channels == channels;
        for (pixel, row) in sliding.pixels(rows).zip(staging.chunks_exact_mut(self.staging())) {
            let (down, across) = sliding.taps_inside(pixel);
            if down.len() * across.len() < sliding.taps() {
                row.fill(0.0);
            }
            let joined = if adjacent { across.len().max(1) } else { 1 };
            for y in down {
                for x in across.clone().step_by(joined) {
                    let from = &self.pixels[sliding.offset(pixel, y, x)..][..joined * channels];
                    row[(y * sliding.across.kernel + x) * channels..][..from.len()].copy_from_slice(from);
                }
            }
        }
    }
}

impl Left for Windows<'_> {
    fn segments(&self) -> usize {
        if self.assembles() { 1 } else { self.sliding.taps() }
    }

    fn staging(&self) -> usize {
        if self.assembles() { self.sliding.taps() * self.zeros.len() } else { 0 }
    }

    fn point<'s>(&'s self, rows: Range<usize>, staging: &'s mut [f32], found: &mut Segments<'s>) {
        let rows = self.first + rows.start..self.first + rows.end;
        if self.assembles() {
            self.assemble(rows, staging);
            return staging.chunks_exact(self.staging()).for_each(|row| found.push(row));
        }
        for pixel in self.sliding.pixels(rows) {
            let (down, across) = self.sliding.taps_inside(pixel);
            for y in 0..self.sliding.down.kernel {
                for x in 0..self.sliding.across.kernel {
                    let inside = down.contains(&y) && across.contains(&x);
                    found.push(if inside { &self.pixels[self.sliding.offset(pixel, y, x)..] } else { self.zeros });
                }
            }
        }
    }
}
