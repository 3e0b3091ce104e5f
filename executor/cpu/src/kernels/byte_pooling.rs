//! Channels-last maximum pooling of bytes.

use millrace_ir::{DType, Op, Result};
use millrace_ops::window::Window;
use millrace_ops::{Inputs, Output};
use millrace_runtime::Kernel;

use super::Operands;
use super::image::Sliding;
use crate::Cpu;
use crate::simd::vectorized;

struct BytePooling {
    cpu: Cpu,
    window: Window,
    kernel: Vec<usize>,
}

pub fn choose(cpu: Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let kernel = op.ints("kernel_shape")?.iter().map(|&size| size as usize).collect();
    let usable = op.is("MaxPool") && matches!(operands[0]?.fact.rank(), Some(3 | 4));
    Some(Box::new(BytePooling { cpu, window: Window::of(op).ok().filter(|_| usable)?, kernel }))
}

impl Kernel for BytePooling {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (input, out) = (operands.get(0)?, results[0].data::<u8>()?);
        let sliding = Sliding::new(&self.window, input.shape, &self.kernel)?;
        let flip = if input.dtype == DType::I8 { 128 } else { 0 };
        self.cpu.pool.split(out, sliding.channels, out.len().saturating_mul(sliding.taps()), &|first, out| {
            vectorized!(self.cpu.isa, _simd => pool(&sliding, input.bytes(), flip, first, out));
        });
        Ok(())
    }
}

#[inline(always)]
fn pool(sliding: &Sliding, input: &[u8], flip: u8, first: usize, out: &mut [u8]) {
    let channels = sliding.channels;
    let steps =
        [sliding.down.dilation.wrapping_mul(sliding.across.input * channels), sliding.across.dilation * channels];
    for (pixel, out) in sliding.pixels(first..first + out.len() / channels).zip(out.chunks_exact_mut(channels)) {
        let (down, across) = sliding.taps_inside(pixel);
        if down.is_empty() || across.is_empty() {
            out.fill(flip);
            continue;
        }
        let pixels = &input[sliding.offset(pixel, down.start, across.start)..];
        let window = Taps { pixels, counts: [down.len(), across.len()], steps, flip };
        let done = window.maxima::<64>(0, out);
        let done = window.maxima::<16>(done, out);
        window.maxima::<1>(done, out);
    }
}

/// Those of one window that are inside the image.
struct Taps<'a> {
    pixels: &'a [u8],
    counts: [usize; 2],
    steps: [usize; 2],
    /// Makes a byte unsigned.
    flip: u8,
}

impl Taps<'_> {
    /// Writes the channels from `at` on while there are `N` more, and says how far that got.
    #[inline(always)]
    fn maxima<const N: usize>(&self, mut at: usize, out: &mut [u8]) -> usize {
        for out in out[at..].as_chunks_mut::<N>().0 {
            let mut most = [0; N];
            for y in 0..self.counts[0] {
                for x in 0..self.counts[1] {
                    let bytes = &self.pixels[y * self.steps[0] + x * self.steps[1] + at..][..N];
                    most.iter_mut().zip(bytes).for_each(|(most, byte)| *most = (byte ^ self.flip).max(*most));
                }
            }
            out.iter_mut().zip(&most).for_each(|(out, most)| *out = most ^ self.flip);
            at += N;
        }
        at
    }
}
