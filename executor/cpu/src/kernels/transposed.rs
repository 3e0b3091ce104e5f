//! Channels-last transposed convolution, where the stride divides the kernel.
//!
//! The output is cut into cells of one stride each way. A cell depends on a small window of the input, so all its
//! pixels are one row of an ordinary convolution with more filters, and are then copied to their places.

use std::sync::Arc;

use millrace_ir::{Op, Result, Threshold};
use millrace_ops::fused::ChannelsLast;
use millrace_ops::window::{TransposedAxis, WindowAxis, transposed_axes};
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::finite_weights::FiniteWeights;
use super::image::{MAX_TAPS, Pixel, Sliding, Windows};
use super::{Operands, epilogue, packing, weights_shape};
use crate::Cpu;
use crate::formula::Program;
use crate::gemm::{Epilogue, Packed, Panels, Product, left_scratch_len};
use crate::memory::{SharedOut, admit_scratch, part, with_scratch};

/// Floats of cells that a task holds before it copies them out.
const BLOCK_FLOATS: Threshold = Threshold::new(48 << 10, 1);

struct Transposed {
    cpu: Cpu,
    op: Op,
    /// As the weights have it: one or two sizes.
    kernel: Vec<usize>,
    strides: [usize; 2],
    /// Its depth is taps, then channels. Its columns are a cell's pixels, then filters.
    panels: Panels,
    zeros: Vec<f32>,
    activation: Option<Program>,
}

/// Sizes down and across.
fn pair(sizes: &[usize]) -> [usize; 2] {
    [if sizes.len() == 2 { sizes[0] } else { 1 }, sizes[sizes.len() - 1]]
}

pub fn choose(cpu: Cpu, step: &ChannelsLast, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let op = &step.inner;
    let shape = weights_shape(operands).filter(|shape| matches!(shape.len(), 3 | 4))?;
    let (channels, filters, kernel) = (shape[0], shape[1], shape[2..].to_vec());
    let strides: Vec<_> =
        op.ints("strides").map_or(vec![1; kernel.len()], |it| it.iter().map(|&size| size as usize).collect());
    let divides =
        strides.len() == kernel.len() && kernel.iter().zip(&strides).all(|(size, &stride)| size.is_multiple_of(stride));
    let dense =
        op.int("group").unwrap_or(1) == 1 && op.ints("dilations").unwrap_or_default().iter().all(|&size| size == 1);
    let taps: usize = kernel.iter().product();
    if !(divides && dense && taps <= MAX_TAPS && op.ints("output_shape").is_none()) {
        return None;
    }
    let (cell, activation) = (strides.iter().product::<usize>(), Program::of_activation(step.activation.as_ref())?);
    let panels = Panels { isa: cpu.isa, depth: taps / cell * channels, columns: cell * filters };
    let (inner, strides, zeros) = (op.clone(), pair(&strides), vec![0.0; channels]);
    Some(FiniteWeights::around(Transposed { cpu, op: inner, kernel, strides, panels, zeros, activation }, &step.op()))
}

/// The window over the input that makes each cell along an axis.
fn cells_along(axis: &TransposedAxis) -> WindowAxis {
    let kernel = axis.kernel / axis.stride;
    let output = axis.output.saturating_add_signed(axis.pad_before).div_ceil(axis.stride);
    WindowAxis { input: axis.input, output, kernel, stride: 1, dilation: 1, pad_before: kernel - 1, pad_after: 0 }
}

impl Kernel for Transposed {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        let (panels, channels, [height, width], [down, across]) =
            (self.panels, self.zeros.len(), pair(&self.kernel), self.strides);
        packing(format!("cells of {down} by {across} in {}", panels.layout()), panels.len(), move |weights, into| {
            let (weights, filters, taps_across) =
                (weights.data::<f32>(), panels.columns / down / across, width / across);
            let element = |row: usize, column: usize| {
                let (tap, channel, pixel, filter) =
                    (row / channels, row % channels, column / filters, column % filters);
                // A later input pixel reaches the cell with an earlier part of the kernel.
                let y = height - (tap / taps_across + 1) * down + pixel / across;
                let x = width - (tap % taps_across + 1) * across + pixel % across;
                weights[((channel * filters + filter) * height + y) * width + x]
            };
            panels.pack_with(element, into);
        })
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        const FLAT: TransposedAxis =
            TransposedAxis { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, pad_before: 0 };
        let (input, packed) = (operands.get(0)?, operands.get(1)?.data());
        let mut axes = transposed_axes(&self.op, &input.shape[1..input.rank() - 1], &self.kernel)?;
        let (across, down) = (axes.pop().unwrap_or(FLAT), axes.pop().unwrap_or(FLAT));
        let sliding = Sliding {
            images: input.shape[0],
            channels: self.zeros.len(),
            down: cells_along(&down),
            across: cells_along(&across),
        };
        let (cells, panels, epilogue) = (sliding.output_pixels(), self.panels, epilogue(operands, &self.activation));
        let wanted = self.cpu.pool.tasks_for(cells.saturating_mul(panels.len())).min(cells.div_ceil(24));
        let blocks = cells.div_ceil((BLOCK_FLOATS.get() / panels.columns).max(24)).max(wanted);
        let windows = Windows { sliding, first: 0, pixels: input.data(), zeros: &self.zeros };
        let block_cells = cells.div_ceil(blocks.max(1));
        let floats = block_cells * panels.columns + left_scratch_len(&windows, block_cells, panels);
        admit_scratch(&mut results[0], floats, self.cpu.threads().min(blocks))?;
        let placer = Placer { kernel: self, down, across, epilogue, out: SharedOut::new(results[0].data()?) };
        self.cpu.pool.run(blocks, &|block| {
            let range = part(cells, blocks, block);
            with_scratch(
                range.len() * panels.columns + epilogue.activation.map_or(0, Program::scratch_len),
                |scratch| {
                    let (sums, scratch) = scratch.split_at_mut(range.len() * panels.columns);
                    let left = &Windows { first: range.start, ..windows };
                    let (rows, out, epilogue) = (range.len(), SharedOut::new(sums), Epilogue::default());
                    // SAFETY: the sums are this task's own.
                    unsafe {
                        Product {
                            rows,
                            left,
                            panels,
                            packed: Packed::floats(packed),
                            epilogue,
                            out,
                            out_stride: panels.columns,
                        }
                        .run_here()
                    };
                    for (cell, sums) in sliding.pixels(range).zip(sums.chunks_exact(panels.columns)) {
                        // SAFETY: each cell belongs to one task.
                        unsafe { placer.place(cell, sums, scratch) };
                    }
                },
            );
        });
        Ok(())
    }
}

struct Placer<'a> {
    kernel: &'a Transposed,
    down: TransposedAxis,
    across: TransposedAxis,
    epilogue: Epilogue<'a>,
    out: SharedOut<'a>,
}

impl Placer<'_> {
    /// Finishes those of a cell's pixels that the padding does not cut off.
    ///
    /// # Safety
    /// Nothing else may use that cell of the result meanwhile.
    unsafe fn place(&self, cell: Pixel, sums: &[f32], scratch: &mut [f32]) {
        // The first pixel of the cell that is kept, and where the kept ones are in the result.
        let kept = |axis: &TransposedAxis, cell: usize| {
            let start = (cell * axis.stride) as isize - axis.pad_before;
            let clamp = |position: isize| position.clamp(0, axis.output as isize) as usize;
            (start.min(0).unsigned_abs(), clamp(start)..clamp(start + axis.stride as isize))
        };
        let ((top, ys), (left, xs)) = (kept(&self.down, cell.y), kept(&self.across, cell.x));
        let filters = sums.len() / self.down.stride / self.across.stride;
        for (line, y) in (top..).zip(ys).filter(|_| !xs.is_empty()) {
            let at = ((cell.image * self.down.output + y) * self.across.output + xs.start) * filters;
            // SAFETY: the caller's duty.
            let out = unsafe { self.out.range(at..at + xs.len() * filters) };
            out.copy_from_slice(&sums[(line * self.across.stride + left) * filters..][..out.len()]);
            let add = |to: &mut [f32], from: &[f32]| to.iter_mut().zip(from).for_each(|(to, from)| *to += from);
            self.epilogue.bias.inspect(|bias| out.chunks_exact_mut(filters).for_each(|pixel| add(pixel, bias)));
            self.epilogue.residual.inspect(|residual| add(out, &residual[at..]));
            self.epilogue.activation.inspect(|program| program.run_in_place(self.kernel.cpu.isa, out, scratch));
        }
    }
}
