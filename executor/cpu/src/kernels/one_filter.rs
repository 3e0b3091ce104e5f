//! Channels-last convolution down to one channel, as a vocoder or a mask ends with. A product would waste all lanes
//! but one on it, so here the lanes run along the channels.

use std::sync::Arc;

use millrace_ir::Result;
use millrace_ops::window::Window;
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::depthwise::taps_then_filters;
use super::epilogue;
use super::image::{Pixel, Sliding};
use crate::Cpu;
use crate::formula::Program;
use crate::memory::with_scratch;
use crate::simd::{MAX_LANES, Simd, SimdBase, SimdFloat, Wide, load_as, vectorized};

pub struct OneFilter {
    pub cpu: Cpu,
    pub window: Window,
    pub kernel: Vec<usize>,
    pub channels: usize,
    pub activation: Option<Program>,
}

impl Kernel for OneFilter {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        taps_then_filters(self.channels, 1, &self.kernel)
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (input, weights) = (operands.get(0)?, operands.get(1)?.data::<f32>());
        let sliding = Sliding::new(&self.window, input.shape, &self.kernel)?;
        let (epilogue, pixels, out) = (epilogue(operands, &self.activation), input.data(), results[0].data()?);
        let bias = epilogue.bias.map_or(0.0, |bias| bias[0]);
        self.cpu.pool.split(out, 1, out.len().saturating_mul(4 * weights.len()), &|first, out: &mut [f32]| {
            let places = (first..).zip(sliding.pixels(first..first + out.len())).zip(&mut *out);
            vectorized!(self.cpu.isa, simd => for ((index, pixel), out) in places {
                let residual = epilogue.residual.map_or(0.0, |residual| residual[index]);
                *out = window_sum(simd, &sliding, pixels, weights, pixel) + bias + residual;
            });
            if let Some(program) = epilogue.activation {
                with_scratch(program.scratch_len(), |scratch| program.run_in_place(self.cpu.isa, out, scratch));
            }
        });
        Ok(())
    }
}

#[inline(always)]
fn window_sum<S: Simd>(simd: S, sliding: &Sliding, pixels: &[f32], weights: &[f32], pixel: Pixel) -> f32 {
    let ((down, across), mut sum) = (sliding.taps_inside(pixel), Wide::splat(simd, 0.0));
    let joined = if sliding.across.dilation == 1 { across.len().max(1) } else { 1 };
    for y in down {
        for x in across.clone().step_by(joined) {
            let values = &pixels[sliding.offset(pixel, y, x)..][..joined * sliding.channels];
            let filter = &weights[(y * sliding.across.kernel + x) * sliding.channels..][..values.len()];
            for at in (0..values.len()).step_by(MAX_LANES) {
                let [value, weight]: [Wide<S>; 2] = [load_as(simd, values, at, 0.0), load_as(simd, filter, at, 0.0)];
                sum = value.mul_add(weight, sum);
            }
        }
    }
    sum.reduce_sum()
}
