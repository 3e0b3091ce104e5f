//! Channels-last convolution with one filter for each channel.

use std::sync::Arc;

use millrace_ir::Result;
use millrace_ops::window::Window;
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::image::Sliding;
use super::{epilogue, packing};
use crate::Cpu;
use crate::formula::Program;
use crate::gemm::Epilogue;
use crate::memory::with_scratch;
use crate::simd::{Simd, SimdBase, SimdFloat, load, splat, store, vectorized};

pub struct Depthwise {
    pub cpu: Cpu,
    pub window: Window,
    pub kernel: Vec<usize>,
    pub channels: usize,
    pub activation: Option<Program>,
}

/// Packs weights that have one number for each channel and tap.
pub fn taps_then_channels(channels: usize, kernel: &[usize]) -> Option<Arc<dyn Packing>> {
    let taps = kernel.iter().product::<usize>();
    packing("taps, then channels".to_owned(), taps * channels, move |weights, into: &mut [f32]| {
        millrace_ops::strided::gather(weights.data(), 0, &[1, taps as isize], &[taps, channels], into);
    })
}

impl Kernel for Depthwise {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        taps_then_channels(self.channels, &self.kernel)
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (input, weights) = (operands.get(0)?, operands.get(1)?.data());
        let sliding = Sliding::new(&self.window, input.shape, &self.kernel)?;
        let (epilogue, out) = (epilogue(operands, &self.activation), results[0].data()?);
        let work = out.len().saturating_mul(4 * sliding.taps());
        self.cpu.pool.split(out, self.channels, work, &|first, out| {
            with_scratch(epilogue.activation.map_or(0, Program::scratch_len), |scratch| {
                // Small enough that the activation finds the results in cache.
                let pixels = (4096 / self.channels).max(1);
                for (first, out) in (first..).step_by(pixels).zip(out.chunks_mut(pixels * self.channels)) {
                    vectorized!(self.cpu.isa, simd => convolve(simd, &sliding, input.data(), weights, epilogue, first, out));
                    epilogue.activation.inspect(|program| program.run_in_place(self.cpu.isa, out, scratch));
                }
            });
        });
        Ok(())
    }
}

#[inline(always)]
fn convolve<S: Simd>(
    simd: S,
    sliding: &Sliding,
    input: &[f32],
    weights: &[f32],
    epilogue: Epilogue<'_>,
    first: usize,
    out: &mut [f32],
) {
    let channels = sliding.channels;
    let mut taps = Vec::with_capacity(sliding.taps());
    let pixels = sliding.pixels(first..first + out.len() / channels);
    for ((index, pixel), out) in (first..).zip(pixels).zip(out.chunks_exact_mut(channels)) {
        let (down, across) = sliding.taps_inside(pixel);
        taps.clear();
        for y in down {
            for x in across.clone() {
                let filter = &weights[(y * sliding.across.kernel + x) * channels..][..channels];
                taps.push((&input[sliding.offset(pixel, y, x)..][..channels], filter));
            }
        }
        for at in (0..channels).step_by(S::f32s::LEN) {
            let mut sum = if let Some(bias) = epilogue.bias { load(simd, bias, at, 0.0) } else { splat(simd, 0.0) };
            for (values, filter) in &taps {
                sum = load(simd, values, at, 0.0).mul_add(load(simd, filter, at, 0.0), sum);
            }
            if let Some(residual) = epilogue.residual {
                sum += load(simd, residual, index * channels + at, 0.0);
            }
            store(sum, out, at);
        }
    }
}
