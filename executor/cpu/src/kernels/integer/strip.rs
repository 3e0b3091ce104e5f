//! Images with their padding written out, in which every window has its taps at the same distances from its start.
//!
//! Their pixels are counted through all lines and images. A task reads one stretch of those, its *strip*.

use std::ops::Range;

use millrace_ops::window::WindowAxis;

use crate::kernels::image::{Pixel, Sliding};

#[derive(Clone, Copy)]
pub struct Padded {
    pub sliding: Sliding,
    height: usize,
    width: usize,
}

fn extent(axis: &WindowAxis) -> usize {
    (axis.kernel - 1) * axis.dilation + 1
}

impl Padded {
    pub fn new(sliding: Sliding) -> Self {
        let size =
            |axis: &WindowAxis| ((axis.output - 1) * axis.stride + extent(axis)).max(axis.pad_before + axis.input);
        Self { sliding, height: size(&sliding.down), width: size(&sliding.across) }
    }

    pub fn has_padding(&self) -> bool {
        (self.height, self.width) != (self.sliding.down.input, self.sliding.across.input)
    }

    /// The bytes that a strip grows by with each window, on average.
    pub fn bytes_per_window(&self) -> usize {
        let Sliding { channels, down, across, .. } = self.sliding;
        (self.height * self.width).div_ceil(down.output * across.output) * channels
    }

    /// The pixel under an output pixel's first tap.
    #[inline(always)]
    pub fn start(&self, Pixel { image, y, x }: Pixel) -> usize {
        (image * self.height + y * self.sliding.down.stride) * self.width + x * self.sliding.across.stride
    }

    /// How many bytes past a window's start each tap is. With `joined`, only the first of each line counts.
    pub fn taps(&self, joined: bool) -> Vec<usize> {
        let Sliding { channels, down, across, .. } = self.sliding;
        let at = move |y: usize, x: usize| (y * down.dilation * self.width + x * across.dilation) * channels;
        (0..down.kernel).flat_map(|y| (0..if joined { 1 } else { across.kernel }).map(move |x| at(y, x))).collect()
    }

    /// The pixels that these windows reach.
    pub fn strip(&self, windows: &Range<usize>) -> Range<usize> {
        let start = |index| self.sliding.pixels(index..index + 1).next().map_or(0, |pixel| self.start(pixel));
        let span = (extent(&self.sliding.down) - 1) * self.width + extent(&self.sliding.across);
        start(windows.start)..start(windows.end - 1) + span
    }

    /// Copies a strip with `flip` toggled in each byte, and with `zero` as its padding.
    #[inline(always)]
    pub fn copy(&self, images: &[u8], strip: Range<usize>, flip: u8, zero: u8, mut into: &mut [u8]) {
        let Sliding { channels, down, across, .. } = self.sliding;
        for line in strip.start / self.width..strip.end.div_ceil(self.width) {
            let (left, right) = (strip.start.saturating_sub(line * self.width), strip.end - line * self.width);
            let (right, y) = (right.min(self.width), (line % self.height).wrapping_sub(down.pad_before));
            let own = into.split_off_mut(..(right - left) * channels).unwrap_or_default();
            let inside = across.pad_before.max(left)..(across.pad_before + across.input).min(right);
            if y >= down.input || inside.is_empty() {
                own.fill(zero);
                continue;
            }
            let first = (line / self.height * down.input + y) * across.input + inside.start - across.pad_before;
            let (before, rest) = own.split_at_mut((inside.start - left) * channels);
            let (own, after) = rest.split_at_mut(inside.len() * channels);
            let from = &images[first * channels..][..own.len()];
            before.fill(zero);
            match flip {
                0 => own.copy_from_slice(from),
                _ => own.iter_mut().zip(from).for_each(|(to, byte)| *to = byte ^ flip),
            }
            after.fill(zero);
        }
    }
}
