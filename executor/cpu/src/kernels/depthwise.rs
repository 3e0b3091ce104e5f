//! Channels-last convolution whose groups are narrower than a vector: one channel, or two or four with as many filters.
//!
//! A tile is a few neighbouring pixels, with a pointer for each one's taps. Padding points at zeros, so every pixel adds
//! the same terms in the same order.

use std::sync::Arc;

use fearless_simd::u8x64;
use millrace_ir::Result;
use millrace_ops::window::Window;
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::image::{Pixel, Sliding};
use super::{epilogue, packing};
use crate::Cpu;
use crate::formula::Program;
use crate::gemm::Epilogue;
use crate::memory::with_scratch;
use crate::simd::{Bytes, MAX_LANES, Simd, SimdBase, SimdFloat, Wide, load_as, read, store, vectorized};

/// Their sums fill half of AVX2's registers.
const PIXELS: usize = 4;
/// So few results are still in cache for the activation.
const CHUNK_FLOATS: usize = 4096;

pub struct Depthwise {
    pub cpu: Cpu,
    pub window: Window,
    pub kernel: Vec<usize>,
    /// The channels of one group: 1, 2 or 4.
    pub group: usize,
    /// One tap of padding.
    pub zeros: Vec<f32>,
    pub activation: Option<Program>,
}

/// Packs weights by tap, then by the channel within a group, and then by filter.
pub fn taps_then_filters(filters: usize, group: usize, kernel: &[usize]) -> Option<Arc<dyn Packing>> {
    let taps = kernel.iter().product::<usize>();
    packing("taps, then channels, then filters".to_owned(), taps * group * filters, move |weights, into: &mut [f32]| {
        let strides = [1, taps, taps * group].map(|stride| stride as isize);
        millrace_ops::strided::gather(weights.data(), 0, &strides, &[taps, group, filters], into);
    })
}

impl Kernel for Depthwise {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        taps_then_filters(self.zeros.len(), self.group, &self.kernel)
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (input, channels) = (operands.get(0)?, self.zeros.len());
        let sliding = Sliding::new(&self.window, input.shape, &self.kernel)?;
        let weights = &operands.get(1)?.data()[..sliding.taps() * self.group * channels];
        let (epilogue, out) = (epilogue(operands, &self.activation), results[0].data()?);
        let launch = Launch { sliding, input: input.data(), zeros: &self.zeros, weights, epilogue };
        let work = out.len().saturating_mul(4 * sliding.taps() * self.group);
        self.cpu.pool.split(out, channels, work, &|first, out| {
            let mut taps = vec![[self.zeros.as_ptr(); PIXELS]; sliding.taps()];
            with_scratch(epilogue.activation.map_or(0, Program::scratch_len), |scratch| {
                let pixels = (CHUNK_FLOATS / channels).max(1).next_multiple_of(PIXELS);
                for (first, out) in (first..).step_by(pixels).zip(out.chunks_mut(pixels * channels)) {
                    vectorized!(self.cpu.isa, simd => match self.group {
                        1 => launch.convolve::<_, 1>(simd, first, &mut taps, out),
                        2 => launch.convolve::<_, 2>(simd, first, &mut taps, out),
                        _ => launch.convolve::<_, 4>(simd, first, &mut taps, out),
                    });
                    epilogue.activation.inspect(|program| program.run_in_place(self.cpu.isa, out, scratch));
                }
            });
        });
        Ok(())
    }
}

/// Where the channels under one tap start, for each of a tile's pixels.
type Tap = [*const f32; PIXELS];

struct Launch<'a> {
    sliding: Sliding,
    input: &'a [f32],
    zeros: &'a [f32],
    weights: &'a [f32],
    epilogue: Epilogue<'a>,
}

impl Launch<'_> {
    /// `taps` must all point at whole pixels. A last tile's spare pixels keep what they point at.
    #[inline(always)]
    fn convolve<S: Simd, const GROUP: usize>(&self, simd: S, first: usize, taps: &mut [Tap], out: &mut [f32]) {
        let channels = self.zeros.len();
        let mut pixels = self.sliding.pixels(first..first + out.len() / channels);
        for (start, out) in (first * channels..).step_by(PIXELS * channels).zip(out.chunks_mut(PIXELS * channels)) {
            for (index, pixel) in (0..PIXELS).zip(&mut pixels) {
                self.point(pixel, index, taps);
            }
            for at in (0..channels).step_by(MAX_LANES) {
                // The last vector overlaps the one before it, by whole groups.
                let at = at.min(channels.saturating_sub(MAX_LANES));
                let sums = match channels >= MAX_LANES {
                    true => self.sums::<S, GROUP, true>(simd, taps, at),
                    false => self.sums::<S, GROUP, false>(simd, taps, at),
                };
                for (index, (mut sum, out)) in sums.into_iter().zip(out.chunks_exact_mut(channels)).enumerate() {
                    if let Some(residual) = self.epilogue.residual {
                        sum += load_as::<S, Wide<S>>(simd, residual, start + index * channels + at, 0.0);
                    }
                    store(sum, out, at);
                }
            }
        }
    }

    #[inline(always)]
    fn point(&self, pixel: Pixel, index: usize, taps: &mut [Tap]) {
        let (sliding, (down, across)) = (&self.sliding, self.sliding.taps_inside(pixel));
        if down.len() * across.len() < taps.len() {
            taps.iter_mut().for_each(|tap| tap[index] = self.zeros.as_ptr());
        }
        if across.is_empty() {
            return;
        }
        let step = sliding.across.dilation.wrapping_mul(sliding.channels);
        for y in down {
            let line = &self.input[sliding.offset(pixel, y, across.start)..];
            let line = line[..(across.len() - 1) * step + sliding.channels].as_ptr();
            for (x, tap) in taps[y * sliding.across.kernel..][across.clone()].iter_mut().enumerate() {
                tap[index] = line.wrapping_add(x * step);
            }
        }
    }

    /// Of sixteen filters from `at` on, which are all there if `WHOLE`.
    #[inline(always)]
    fn sums<S: Simd, const GROUP: usize, const WHOLE: bool>(
        &self,
        simd: S,
        taps: &[Tap],
        at: usize,
    ) -> [Wide<S>; PIXELS] {
        let channels = self.zeros.len();
        assert!(self.weights.len() == taps.len() * GROUP * channels && (!WHOLE || at + MAX_LANES <= channels));
        let bias = load_as::<S, Wide<S>>(simd, self.epilogue.bias.unwrap_or(self.zeros), at, 0.0);
        let (mut sums, mut filters) = ([bias; PIXELS], self.weights.as_ptr());
        for tap in taps {
            for member in 0..GROUP {
                // SAFETY: each tap has a row of filters for each member of a group, and points at whole pixels.
                unsafe {
                    let weights = lanes::<S, WHOLE>(simd, filters, at, channels);
                    for pixel in 0..PIXELS {
                        let values = lanes::<S, WHOLE>(simd, tap[pixel], at, channels);
                        sums[pixel] = spread::<S, GROUP>(simd, values, member).mul_add(weights, sums[pixel]);
                    }
                    filters = filters.add(channels);
                }
            }
        }
        sums
    }
}

/// # Safety
/// `row` must have `len` floats, which if `WHOLE` reach to the vector's end.
#[inline(always)]
unsafe fn lanes<S: Simd, const WHOLE: bool>(simd: S, row: *const f32, at: usize, len: usize) -> Wide<S> {
    // SAFETY: the caller's duty.
    unsafe {
        if WHOLE { read(simd, row.add(at)) } else { load_as(simd, std::slice::from_raw_parts(row, len), at, 0.0) }
    }
}

/// Gives each lane one member of its own group.
#[inline(always)]
fn spread<S: Simd, const GROUP: usize>(simd: S, values: Wide<S>, member: usize) -> Wide<S> {
    const fn orders(group: usize) -> [[u8; 64]; 4] {
        let (mut orders, mut at) = ([[0; 64]; 4], 0);
        while at < 256 {
            orders[at / 64][at % 64] = ((at / 4 % 4 / group * group + at / 64) % 4 * 4 + at % 4) as u8;
            at += 1;
        }
        orders
    }
    if GROUP == 1 {
        return values;
    }
    values
        .bitcast::<u8x64<S>>()
        .swizzle_dyn_within_blocks(u8x64::load_array(simd, const { orders(GROUP) }[member]))
        .bitcast()
}
