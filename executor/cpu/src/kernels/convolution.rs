//! Channels-last convolution as a product whose rows point at the pixels under each window, with no im2col copy.

use std::sync::Arc;

use millrace_ir::{Dim, Result};
use millrace_ops::fused::ChannelsLast;
use millrace_ops::window::Window;
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::depthwise::Depthwise;
use super::finite_weights::FiniteWeights;
use super::image::{MAX_TAPS, Sliding, Windows};
use super::one_filter::OneFilter;
use super::winograd::Winograd;
use super::{Operands, epilogue, packing, weights_shape};
use crate::Cpu;
use crate::formula::Program;
use crate::gemm::{Epilogue, Packed, Panels, Product, left_scratch_len};
use crate::memory::{SharedOut, admit_scratch};
use crate::simd::MAX_LANES;

struct Convolution {
    cpu: Cpu,
    window: Window,
    kernel: Vec<usize>,
    groups: usize,
    /// Of one group. Its depth is taps, then channels.
    panels: Panels,
    /// One tap of padding.
    zeros: Vec<f32>,
    activation: Option<Program>,
}

pub fn choose(cpu: Cpu, step: &ChannelsLast, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let op = &step.inner;
    let shape = weights_shape(operands).filter(|shape| matches!(shape.len(), 3 | 4))?;
    let (filters, channels, kernel) = (shape[0], shape[1], shape[2..].to_vec());
    let taps = Some(kernel.iter().product::<usize>()).filter(|&taps| taps <= MAX_TAPS)?;
    let groups = usize::try_from(op.int("group").unwrap_or(1)).ok().filter(|&groups| filters.is_multiple_of(groups))?;
    let (window, activation) = (Window::of(op).ok()?, Program::of_activation(step.activation.as_ref())?);
    if matches!(channels, 1 | 2 | 4) && filters == groups * channels && groups > 1 {
        let depthwise = Depthwise { cpu, window, kernel, group: channels, zeros: vec![0.0; filters], activation };
        return Some(FiniteWeights::around(depthwise, &step.op()));
    }
    if filters == 1 && channels >= MAX_LANES {
        return Some(FiniteWeights::around(OneFilter { cpu, window, kernel, channels, activation }, &step.op()));
    }
    let unit = |name| op.ints(name).unwrap_or_default().iter().all(|&size| size == 1);
    let dense = kernel == [3, 3] && groups == 1 && unit("strides") && unit("dilations");
    let pixels = || Dim::product(operands[0]?.fact.shape.as_ref()?.get(1..3)?).size();
    if dense && Winograd::pays(channels, filters, pixels()) {
        let panels = Panels { isa: cpu.isa, depth: channels, columns: filters };
        return Some(Box::new(Winograd { cpu, window, panels, zeros: vec![0.0; channels], activation }));
    }
    let panels = Panels { isa: cpu.isa, depth: taps * channels, columns: filters / groups };
    Some(Box::new(Convolution { cpu, window, kernel, groups, panels, zeros: vec![0.0; channels], activation }))
}

/// Packs one group's filters, with taps and then channels as the depth.
pub fn pack_filters(panels: Panels, channels: usize, filters: &[f32], into: &mut [f32]) {
    let taps = panels.depth / channels;
    let within_filter: Vec<_> = (0..panels.depth).map(|row| row % channels * taps + row / channels).collect();
    panels.pack_with(|row, filter| filters[filter * panels.depth + within_filter[row]], into);
}

impl Kernel for Convolution {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        let (panels, channels) = (self.panels, self.zeros.len());
        let layout = format!("filters in {}, {} groups", panels.layout(), self.groups);
        packing(layout, self.groups * panels.len(), move |weights, into| {
            let groups = weights.data::<f32>().chunks(panels.depth * panels.columns);
            for (filters, into) in groups.zip(into.chunks_mut(panels.len())) {
                pack_filters(panels, channels, filters, into);
            }
        })
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (input, packed) = (operands.get(0)?, operands.get(1)?.data::<f32>());
        let sliding = Sliding::new(&self.window, input.shape, &self.kernel)?;
        let (rows, windows) = (sliding.output_pixels(), Windows { sliding, first: 0, pixels: &[], zeros: &self.zeros });
        let threads = self.cpu.threads().min(rows.saturating_mul(self.groups * self.panels.count()));
        admit_scratch(&mut results[0], left_scratch_len(&windows, rows, self.panels), threads)?;
        let (whole, out) = (epilogue(operands, &self.activation), SharedOut::new(results[0].data()?));
        // With several groups to share out, each one's product finds the pool busy and stays on its thread.
        self.cpu.pool.run(self.groups, &|group| {
            let first = group * self.panels.columns;
            let pixels = input.data::<f32>().get(group * self.zeros.len()..).unwrap_or_default();
            let product = Product {
                rows,
                left: &Windows { pixels, ..windows },
                panels: self.panels,
                packed: Packed::floats(&packed[group * self.panels.len()..]),
                epilogue: Epilogue {
                    bias: whole.bias.map(|it| &it[first..]),
                    residual: whole.residual.map(|it| &it[first..]),
                    ..whole
                },
                out: out.skip(first),
                out_stride: self.groups * self.panels.columns,
            };
            // SAFETY: each group has columns of its own.
            unsafe { product.run(&self.cpu.pool) };
        });
        Ok(())
    }
}
