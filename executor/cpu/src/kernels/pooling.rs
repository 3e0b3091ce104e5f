//! Channels-last maximum and average pooling.

use millrace_ir::Result;
use millrace_ops::fused::ChannelsLast;
use millrace_ops::window::{Window, WindowAxis};
use millrace_ops::{Inputs, Output};
use millrace_runtime::Kernel;

use super::Operands;
use super::image::{Pixel, Sliding};
use crate::Cpu;
use crate::maths::greatest;
use crate::simd::{MAX_LANES, Simd, SimdBase, Wide, load_as, store, vectorized};

#[derive(Clone, Copy, PartialEq)]
enum Summary {
    Max,
    Mean,
    /// Padding counts as zeros.
    PaddedMean,
}

struct Pooling {
    cpu: Cpu,
    window: Window,
    /// `None` for the whole image.
    kernel: Option<Vec<usize>>,
    summary: Summary,
}

pub fn choose(cpu: Cpu, step: &ChannelsLast, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let op = &step.inner;
    let summary = match op.name.as_str() {
        "MaxPool" | "GlobalMaxPool" => Summary::Max,
        "AveragePool" if op.flag("count_include_pad") => Summary::PaddedMean,
        "AveragePool" | "GlobalAveragePool" => Summary::Mean,
        _ => return None,
    };
    let kernel = op.ints("kernel_shape").map(|sizes| sizes.iter().map(|&size| size as usize).collect());
    let window = Window::of(op).ok().filter(|_| matches!(operands[0].and_then(|it| it.fact.rank()), Some(3 | 4)))?;
    Some(Box::new(Pooling { cpu, window, kernel, summary }))
}

impl Kernel for Pooling {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        let out = results[0].data::<f32>()?;
        if input.is_empty() && self.kernel.is_none() {
            out.fill(if self.summary == Summary::Max { f32::NEG_INFINITY } else { f32::NAN });
            return Ok(());
        }
        let sliding = Sliding::new(
            &self.window,
            input.shape,
            self.kernel.as_deref().unwrap_or(&input.shape[1..input.rank() - 1]),
        )?;
        let work = out.len().saturating_mul(sliding.taps()).saturating_mul(4);
        self.cpu.pool.split(out, sliding.channels, work, &|first, out| {
            let pixels = sliding.pixels(first..first + out.len() / sliding.channels);
            let mut line = vec![0.0; sliding.channels];
            let input = input.data();
            vectorized!(self.cpu.isa, simd => for (pixel, out) in pixels.zip(out.chunks_exact_mut(sliding.channels)) {
                match self.summary {
                    Summary::Max => maximum(simd, &sliding, input, pixel, out),
                    _ => mean(&sliding, input, pixel, self.summary, &mut line, out),
                }
            });
        });
        Ok(())
    }
}

#[inline(always)]
fn maximum<S: Simd>(simd: S, sliding: &Sliding, input: &[f32], pixel: Pixel, out: &mut [f32]) {
    let (down, across) = sliding.taps_inside(pixel);
    if down.is_empty() || across.is_empty() {
        return out.fill(f32::NEG_INFINITY);
    }
    let window = &input[sliding.offset(pixel, down.start, across.start)..];
    let x_step = sliding.across.dilation * sliding.channels;
    let y_step = sliding.down.dilation.wrapping_mul(sliding.across.input * sliding.channels);
    for at in (0..out.len()).step_by(MAX_LANES) {
        let mut most = Wide::splat(simd, f32::NEG_INFINITY);
        for y in 0..down.len() {
            for x in 0..across.len() {
                most = greatest(load_as(simd, window, y * y_step + x * x_step + at, 0.0), most);
            }
        }
        store(most, out, at);
    }
}

/// Sums in FP64, since a global window can be very large.
#[inline(always)]
fn mean(sliding: &Sliding, input: &[f32], pixel: Pixel, summary: Summary, sums: &mut [f64], out: &mut [f32]) {
    let (down, across) = sliding.taps_inside(pixel);
    let count = match summary {
        Summary::PaddedMean => padded_taps(&sliding.down, pixel.y) * padded_taps(&sliding.across, pixel.x),
        _ => down.len() * across.len(),
    };
    sums.fill(0.0);
    for y in down {
        for x in across.clone() {
            for (sum, &value) in sums.iter_mut().zip(&input[sliding.offset(pixel, y, x)..]) {
                *sum += f64::from(value);
            }
        }
    }
    let share = 1.0 / count.max(1) as f64;
    for (out, sum) in out.iter_mut().zip(sums) {
        *out = (*sum * share) as f32;
    }
}

/// Taps on the image or its padding. What `ceil_mode` lets a window overhang is neither.
fn padded_taps(axis: &WindowAxis, output: usize) -> usize {
    let room = (axis.pad_before + axis.input + axis.pad_after).saturating_sub(output * axis.stride);
    axis.kernel.min(room.div_ceil(axis.dilation))
}
