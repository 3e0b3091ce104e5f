//! Products of bytes with a constant matrix, on AVX2. Sums are exact, and wrap at 32 bits.

mod tile;
mod weights;

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use millrace_ir::{DType, Op, Result, Threshold, View};
use millrace_ops::fused::QuantizedLinear;
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};
use tile::{NARROW_ROWS, Row, WIDE_ROWS};
use weights::{Layout, WIDTH};

use super::{Operands, epilogue, packing, weights_shape};
use crate::formula::Program;
use crate::gemm::Epilogue;
use crate::interrupt;
use crate::memory::{SharedOut, admit_scratch, part, parts, with_scratch};
use crate::simd::{prefetch, prefetch_to_write};
use crate::{Cpu, Isa};

/// Elements of the left factor that a task keeps in cache, and the most rows.
const BLOCK_ELEMENTS: Threshold = Threshold::new(200 << 10, 30);
const BLOCK_ROWS: Threshold = Threshold::new(192, 7);

struct IntegerProduct {
    cpu: Cpu,
    layout: Layout,
    /// Unsigned weights are stored 128 lower, so that all are signed.
    shift: i32,
    /// Whether this is `QuantizedLinear`, and not `MatMulInteger`.
    scaled: bool,
    /// The positions of the two zero points.
    zeros: [usize; 2],
    activation: Option<Program>,
}

pub fn choose(cpu: Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let [depth, columns] = weights_shape(operands)?[..] else { return None };
    let step = QuantizedLinear::of(op);
    let (scaled, step) = (step.is_some(), step.unwrap_or_default());
    let zeros = if scaled { QuantizedLinear::ZERO_POINTS } else { [2, 3] };
    let single =
        |zero: &&millrace_ir::Value| zero.fact.sizes().is_some_and(|sizes| sizes.iter().all(|&size| size == 1));
    let one_zero = operands.get(zeros[0]).copied().flatten().as_ref().is_none_or(single);
    let usable = !matches!(cpu.isa, Isa::Baseline(_)) && one_zero && i32::try_from(depth).is_ok();
    let shift = if operands[1]?.fact.dtype == DType::U8 { 128 } else { 0 };
    let (layout, activation) = (Layout { depth, columns }, Program::of_activation(step.activation.as_ref())?);
    usable.then(|| Box::new(IntegerProduct { cpu, layout, shift, scaled, zeros, activation }) as _)
}

impl IntegerProduct {
    /// The parts of the scratch memory of a task with so many rows.
    fn scratch_lens(&self, rows: usize, widens: bool) -> [usize; 6] {
        let words = self.layout.padded_depth() / 4;
        let wide_words = if widens { 2 * words } else { 0 };
        let formula = self.activation.as_ref().map_or(0, Program::scratch_len);
        [rows * WIDTH, formula, WIDTH * wide_words, rows * wide_words, rows * words, rows]
    }
}

impl Kernel for IntegerProduct {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        let (layout, flip) = (self.layout, self.shift as u8);
        let name = format!("byte quads in panels of {WIDTH}, with outliers");
        packing(name, layout.len(), move |weights, into| layout.pack(weights.bytes(), flip, into))
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (left, layout, padded) = (operands.get(0)?, self.layout, self.layout.panels() * WIDTH);
        let flip = if left.dtype == DType::I8 { 128 } else { 0 };
        let given = operands.optional_numbers::<i32>(self.zeros[1]).unwrap_or(vec![0].into());
        let scales = operands.optional_numbers::<f32>(QuantizedLinear::SCALE).unwrap_or_default();
        let rows = left.len() / layout.depth;
        let block_rows = (BLOCK_ELEMENTS.get() / layout.depth).clamp(WIDE_ROWS, BLOCK_ROWS.get());
        let threads = self.cpu.pool.threads_for(rows.max(WIDE_ROWS).saturating_mul(layout.len() / 2));
        let lens = self.scratch_lens(rows.min(block_rows), layout.must_widen(operands.get(1)?.bytes()));
        admit_scratch(&mut results[0], lens.iter().sum(), self.cpu.threads().min(2 * threads))?;
        let launch = Launch {
            kernel: self,
            left,
            flip,
            left_zero: operands.optional_scalar::<i32>(self.zeros[0])?.unwrap_or(0) + i32::from(flip),
            packed: operands.get(1)?.bytes(),
            right_zeros: given.iter().cycle().take(padded).map(|zero| zero - self.shift).collect(),
            scales: scales.iter().copied().cycle().take(padded).collect(),
            epilogue: if self.scaled { epilogue(operands, &self.activation) } else { Epilogue::default() },
            out: SharedOut::new(results[0].data()?),
        };
        let mut row_blocks = rows.div_ceil(block_rows);
        // Each task copies its rows, so there are only as many as the threads need.
        let wanted = if threads == 1 { 1 } else { 2 * threads };
        row_blocks = row_blocks.max(wanted.min(rows / 64));
        let column_blocks = wanted.div_ceil(row_blocks).min(layout.panels());
        self.cpu.pool.run(row_blocks * column_blocks, &|task| {
            let panels = part(layout.panels(), column_blocks, task % column_blocks);
            // SAFETY: `choose` found AVX2, and each task has its own block of the result.
            unsafe { launch.block(part(rows, row_blocks, task / column_blocks), panels) }
        });
        Ok(())
    }
}

struct Launch<'a> {
    kernel: &'a IntegerProduct,
    left: View<'a>,
    /// Makes the left factor unsigned.
    flip: u8,
    left_zero: i32,
    packed: &'a [u8],
    right_zeros: Vec<i32>,
    scales: Vec<f32>,
    epilogue: Epilogue<'a>,
    /// The bits of integers or of floats.
    out: SharedOut<'a, i32>,
}

impl Launch<'_> {
    #[target_feature(enable = "avx2,fma")]
    unsafe fn block(&self, rows: Range<usize>, panels: Range<usize>) {
        let (layout, count) = (self.kernel.layout, rows.len());
        let (words, widens) = (layout.padded_depth() / 4, layout.must_widen(self.packed));
        let wide_words = if widens { 2 * words } else { 0 };
        let lens = self.kernel.scratch_lens(count, widens);
        with_scratch(lens.iter().sum(), |mut scratch| {
            let [sums, formula, wide_panel, wide_left, left, row_totals] =
                lens.map(|len| cast_slice_mut::<_, i32>(scratch.split_off_mut(..len).unwrap_or_default()));
            self.copy_rows(rows.start, cast_slice_mut(left), row_totals);
            tile::widen_row(cast_slice(left), cast_slice_mut(wide_left));
            let sums = cast_slice_mut::<_, Row>(sums);
            for index in panels {
                if interrupt::stops_after(count.max(WIDE_ROWS) * layout.depth * WIDTH) {
                    return;
                }
                let panel = layout.panel(self.packed, index);
                tile::widen_panel(panel.weights, cast_slice_mut(wide_panel));
                let tiles = parts(count, if widens { WIDE_ROWS } else { NARROW_ROWS });
                let lines = parts(panel.weights.len() / 64, (panel.weights.len() / 64).div_ceil(tiles.len()));
                let (mut lines, next) =
                    (lines.fuse(), self.packed.as_ptr().wrapping_add((index + 1) * layout.panel_len()));
                for own in tiles {
                    lines.next().into_iter().flatten().for_each(|line| prefetch(next.wrapping_add(64 * line)));
                    let sums = &mut sums[own.clone()];
                    if widens {
                        let multiply =
                            [tile::wide::<1>, tile::wide::<2>, tile::wide::<3>, tile::wide::<4>, tile::wide::<5>];
                        let left = &wide_left[own.start * wide_words..own.end * wide_words];
                        multiply[own.len() - 1](left, cast_slice(wide_panel), sums);
                    } else {
                        let multiply = [tile::narrow::<1>, tile::narrow::<2>, tile::narrow::<3>, tile::narrow::<4>];
                        multiply[own.len() - 1](&left[own.start * words..own.end * words], panel.weights, sums);
                    }
                }
                for (depth, column, weight) in panel.outliers() {
                    for (sums, row) in sums.iter_mut().zip(cast_slice::<_, u8>(left).chunks_exact(4 * words)) {
                        sums[column % WIDTH] = sums[column % WIDTH].wrapping_add(weight * i32::from(row[depth]));
                    }
                }
                self.centre(index * WIDTH, panel.totals, row_totals, sums);
                // SAFETY: the caller's duty.
                unsafe { self.finish(rows.start, index * WIDTH, sums, cast_slice_mut(formula)) };
            }
        });
    }

    /// Copies rows as unsigned bytes, and totals each less its zero point. The padding meets weights of 0.
    #[inline(always)]
    fn copy_rows(&self, first: usize, into: &mut [u8], totals: &mut [i32]) {
        let (layout, flip) = (self.kernel.layout, self.flip);
        let rows = self.left.bytes().chunks_exact(layout.depth).skip(first);
        for ((copy, row), total) in into.chunks_exact_mut(layout.padded_depth()).zip(rows).zip(totals) {
            let mut sum = 0i32;
            for (copy, byte) in copy.iter_mut().zip(row) {
                *copy = byte ^ flip;
                sum = sum.wrapping_add((*copy).into());
            }
            *total = sum.wrapping_sub(self.left_zero.wrapping_mul(layout.depth as i32));
        }
    }

    /// Σ (a − x)(b − y) is Σ a b − x Σ b − y Σ (a − x).
    #[inline(always)]
    fn centre(&self, first: usize, column_totals: &[i32], row_totals: &[i32], sums: &mut [Row]) {
        let (mut offsets, mut zeros) = ([0; WIDTH], [0; WIDTH]);
        for column in 0..WIDTH {
            offsets[column] = column_totals[column].wrapping_mul(self.left_zero);
            zeros[column] = self.right_zeros[first + column];
        }
        for (sums, &total) in sums.iter_mut().zip(row_totals) {
            for column in 0..WIDTH {
                sums[column] =
                    sums[column].wrapping_sub(offsets[column]).wrapping_sub(zeros[column].wrapping_mul(total));
            }
        }
    }

    /// # Safety
    /// These rows and this panel of the result must be the caller's alone.
    #[inline(always)]
    unsafe fn finish(&self, row: usize, first: usize, sums: &mut [Row], scratch: &mut [f32]) {
        let (stride, Epilogue { bias, residual, activation }) = (self.kernel.layout.columns, self.epilogue);
        let (columns, starts) = (WIDTH.min(stride - first), (row * stride + first..).step_by(stride));
        let padded = |values: Option<&[f32]>, at: usize| {
            let mut lanes = [0.0; WIDTH];
            match values.map(|values| &values[at..]) {
                Some(values) if columns == WIDTH => lanes.copy_from_slice(&values[..WIDTH]),
                Some(values) => lanes[..columns].copy_from_slice(&values[..columns]),
                None => {}
            }
            lanes
        };
        if self.kernel.scaled {
            let (scales, bias) = (padded(Some(&self.scales), first), padded(bias, first));
            for (sums, at) in sums.iter_mut().zip(starts.clone()) {
                let residual = padded(residual, at);
                for column in 0..WIDTH {
                    sums[column] =
                        (sums[column] as f32 * scales[column] + bias[column] + residual[column]).to_bits() as i32;
                }
            }
            activation.inspect(|program| program.run_in_place(self.kernel.cpu.isa, cast_slice_mut(sums), scratch));
        }
        for (sums, at) in sums.iter().zip(starts) {
            // SAFETY: the caller's duty.
            let out = unsafe { self.out.range(at..at + columns) };
            match out.first_chunk_mut() {
                Some(whole) => *whole = *sums,
                None => out.copy_from_slice(&sums[..columns]),
            }
            // The next panel's results and residual are each on a line of their own.
            prefetch_to_write(out.as_ptr().wrapping_add(WIDTH));
            residual.inspect(|residual| prefetch(residual.as_ptr().wrapping_add(at + WIDTH)));
        }
    }
}
