//! Shares out an integer product in blocks of rows and bands, and takes each from its strip to its results.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use millrace_ir::{DType, Result, Threshold};
use millrace_ops::fused::{BIAS, QuantizedProduct, RESIDUAL};
use millrace_ops::{Inputs, Output};

use super::finish::{Band, Finish, Sums, by_column};
use super::strip::Padded;
use super::tile::{BAND, Line, Method, Panels, Rows, WIDTH, widen_panel, widen_row};
use super::{IntegerProduct, depthwise};
use crate::formula::Program;
use crate::interrupt;
use crate::kernels::image::Sliding;
use crate::kernels::levels::lanes_at;
use crate::memory::{SharedOut, admit_scratch, part, parts, with_scratch};
use crate::simd::vectorized;

/// Bytes of a strip that a task keeps in cache, and the most rows.
const BLOCK_BYTES: Threshold = Threshold::new(200 << 10, 30);
const BLOCK_ROWS: Threshold = Threshold::new(480, 17);
/// Rows whose sums are finished together. More share the cost of widening a panel.
const CHUNK_ROWS: Threshold = Threshold::new(48, 7);
const WIDENED_CHUNK_ROWS: Threshold = Threshold::new(160, 11);
/// A task with fewer rows would mostly wait for its weights.
const FEWEST_ROWS: Threshold = Threshold::new(24, 2);
/// How far a segment may be read past its last byte.
const SLACK: usize = WIDTH;

struct Launch<'a> {
    kernel: &'a IntegerProduct,
    method: Method,
    padded: Padded,
    segments: Vec<usize>,
    left: &'a [u8],
    /// Gives the left factor the sign that the method takes. Its zero point is for those bytes.
    flip: u8,
    left_zero: i32,
    packed: &'a [u8],
    /// For signed weights.
    weights_zeros: Vec<i32>,
    /// Whether those make each row's total count.
    needs_totals: bool,
    finish: Finish<'a>,
}

pub fn run(kernel: &IntegerProduct, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
    let (left, packed, layout) = (operands.get(0)?, operands.get(1)?.bytes(), &kernel.layout);
    let as_image = [1, left.len() / layout.channels, layout.channels];
    let shape = if layout.is_matrix { &as_image } else { left.shape };
    let padded = Padded::new(Sliding::new(&kernel.window, shape, &kernel.kernel)?);
    let widens = kernel.is_depthwise || layout.must_widen(packed);
    let method = if widens { Method::Widened(kernel.cpu.isa) } else { kernel.method };
    let shift = 128 * (i32::from(left.dtype == DType::I8) - i32::from(method.is_signed()));
    let given = operands.optional_numbers::<i32>(kernel.zero_points[1]).unwrap_or(vec![0].into());
    let weights_zeros: Vec<_> = given.iter().map(|zero| zero - i32::from(kernel.weights_flip)).collect();
    // `MatMulInteger` has its zero points where the others have their addends.
    let own = |index| operands.optional(index).filter(|_| !kernel.zero_points.contains(&index));
    let launch = Launch {
        kernel,
        method,
        padded,
        segments: padded.taps(layout.segments < layout.taps),
        left: left.bytes(),
        flip: shift as u8,
        left_zero: operands.optional_scalar::<i32>(kernel.zero_points[0])?.unwrap_or(0) + shift,
        packed,
        needs_totals: !kernel.is_depthwise && weights_zeros.iter().any(|&zero| zero != 0),
        weights_zeros,
        finish: Finish {
            isa: kernel.cpu.isa,
            step: &kernel.step,
            activation: kernel.activation.as_ref(),
            scales: own(QuantizedProduct::SCALE).map_or(&[], |it| it.data()),
            offsets: own(QuantizedProduct::OFFSET),
            bias: own(BIAS).map(|it| it.data()),
            residual: own(RESIDUAL),
            columns: layout.groups * layout.columns(),
            out: SharedOut::new(&mut []),
        },
    };

    let (rows, bands, pool) = (padded.sliding.output_pixels(), launch.bands(), &kernel.cpu.pool);
    let threads = pool.threads_for(rows.max(6).saturating_mul(bands * launch.band_work()));
    let wanted = if threads == 1 { 1 } else { 2 * threads };
    let block_rows = (BLOCK_BYTES.get() / padded.bytes_per_window().max(1)).max(FEWEST_ROWS.get());
    let (fewest, most) = (rows.div_ceil(block_rows.min(BLOCK_ROWS.get())), rows / FEWEST_ROWS.get());
    // Threads share the smaller factor, and each reads only its own part of the larger.
    let by_columns = packed.len() > left.len();
    let row_blocks = if by_columns { wanted.div_ceil(bands) } else { fewest.max(wanted).next_multiple_of(threads) };
    let row_blocks = row_blocks.min(most).max(fewest);
    let column_blocks = if by_columns { wanted } else { wanted.div_ceil(row_blocks) }.min(bands);
    let scratch = |block| launch.scratch_lens(&part(rows, row_blocks, block)).iter().sum();
    admit_scratch(result, (0..row_blocks).map(scratch).max().unwrap_or(0), kernel.cpu.threads().min(wanted))?;

    let out = SharedOut::new(millrace_ir::Element::write(result.raw()?));
    let launch = Launch { finish: Finish { out, ..launch.finish }, ..launch };
    pool.run(row_blocks * column_blocks, &|task| {
        let (down, across) = match by_columns {
            true => (task % row_blocks, task / row_blocks),
            false => (task / column_blocks, task % column_blocks),
        };
        // SAFETY: each task has its own block of the result.
        unsafe { launch.block(part(rows, row_blocks, down), part(bands, column_blocks, across)) }
    });
    Ok(())
}

/// A block's rows, as bytes and as its method takes them.
#[derive(Clone, Copy)]
struct Left<'a> {
    rows: Rows<'a>,
    widened: &'a [u8],
}

impl Left<'_> {
    fn only(self, rows: Range<usize>) -> Self {
        Self { rows: Rows { starts: &self.rows.starts[rows], ..self.rows }, ..self }
    }

    fn past(self, channels: usize) -> Self {
        let widened = self.widened.get(2 * channels..).unwrap_or_default();
        Self { rows: Rows { bytes: &self.rows.bytes[channels..], ..self.rows }, widened }
    }
}

impl Launch<'_> {
    /// The columns that are cut into bands together.
    fn group_columns(&self) -> usize {
        if self.kernel.is_depthwise { self.finish.columns } else { self.kernel.layout.columns() }
    }

    fn group_bands(&self) -> usize {
        self.group_columns().div_ceil(BAND * WIDTH)
    }

    fn bands(&self) -> usize {
        self.finish.columns / self.group_columns() * self.group_bands()
    }

    /// What one row of a band costs, in multiply-adds of floats.
    fn band_work(&self) -> usize {
        let layout = &self.kernel.layout;
        let summing = if self.kernel.is_depthwise { 2 * layout.taps } else { layout.padded_depth() / 2 };
        (summing + 12) * self.group_columns().min(BAND * WIDTH)
    }

    fn widens(&self) -> bool {
        matches!(self.method, Method::Widened(_)) && !self.kernel.is_depthwise
    }

    fn chunk_rows(&self) -> usize {
        if self.widens() { WIDENED_CHUNK_ROWS.get() } else { CHUNK_ROWS.get() }
    }

    /// The bytes of the padded images that these rows may read.
    fn reach(&self, rows: &Range<usize>) -> Range<usize> {
        let (strip, channels) = (self.padded.strip(rows), self.padded.sliding.channels);
        let is_exact = (self.kernel.layout.merged * self.kernel.layout.channels).is_multiple_of(WIDTH);
        strip.start * channels..strip.end * channels + if is_exact { 0 } else { SLACK }
    }

    /// Those bytes, if the operand has them as they are needed.
    fn in_place(&self, rows: &Range<usize>) -> Option<&[u8]> {
        self.left.get(self.reach(rows)).filter(|_| self.flip == 0 && !self.padded.has_padding())
    }

    /// In words: sums, totals, the activation's terms, widened weights, the strip, and that widened.
    fn scratch_lens(&self, rows: &Range<usize>) -> [usize; 6] {
        let (layout, reach) = (&self.kernel.layout, self.reach(rows).len());
        let weights = match (self.kernel.is_depthwise, self.widens()) {
            (true, _) => layout.taps * BAND * WIDTH,
            (false, widens) => usize::from(widens) * layout.padded_depth() * WIDTH / 2,
        };
        let lens = [
            rows.len().min(self.chunk_rows()) * BAND * WIDTH,
            usize::from(self.needs_totals) * rows.len() * WIDTH,
            self.finish.activation.map_or(0, Program::scratch_len),
            weights,
            usize::from(self.in_place(rows).is_none()) * reach.div_ceil(4),
            usize::from(self.widens()) * reach.div_ceil(2),
        ];
        lens.map(|len| len.next_multiple_of(WIDTH))
    }

    /// # Safety
    /// These rows and bands of the result must be the caller's alone.
    unsafe fn block(&self, rows: Range<usize>, bands: Range<usize>) {
        let (isa, layout, padded) = (self.kernel.cpu.isa, &self.kernel.layout, &self.padded);
        let (strip, lens) = (padded.strip(&rows), self.scratch_lens(&rows));
        let mut starts = Vec::with_capacity(rows.len());
        let start = |pixel| (padded.start(pixel) - strip.start) * padded.sliding.channels;
        starts.extend(padded.sliding.pixels(rows.clone()).map(start));
        with_scratch(lens.iter().sum(), |mut scratch| {
            let [sums, totals, formula, weights, copy, widened] =
                lens.map(|len| scratch.split_off_mut(..len).unwrap_or_default());
            let [sums, totals, weights] = [sums, totals, weights].map(cast_slice_mut::<_, Line>);
            let bytes = self.in_place(&rows).unwrap_or_else(|| {
                let copy = cast_slice_mut(copy);
                vectorized!(isa, _simd => padded.copy(self.left, strip.clone(), self.flip, self.left_zero as u8, copy));
                copy
            });
            vectorized!(isa, _simd => widen_row(bytes, cast_slice_mut(widened)));
            let whole = Rows { bytes, starts: &starts, segments: &self.segments, len: layout.segment_len() };
            let whole = Left { rows: whole, widened: cast_slice(widened) };

            for index in bands.clone() {
                let (group, within) = (index / self.group_bands(), index % self.group_bands());
                let columns = (self.group_columns() - within * BAND * WIDTH).min(BAND * WIDTH);
                let (first, lines) = (group * self.group_columns() + within * BAND * WIDTH, columns.div_ceil(WIDTH));
                let panel = group * layout.group_panels() + within * BAND;
                let left =
                    whole.past(if self.kernel.is_depthwise { first } else { group * layout.merged * layout.channels });
                let band = vectorized!(isa, _simd => self.band(first, columns, panel, weights));
                if self.needs_totals && (within == 0 || index == bands.start) {
                    self.multiply(left, layout.mask()..layout.mask() + 1, &[], weights, totals);
                }
                let later = self.packed.get((panel + lines) * layout.panel_len()..).unwrap_or_default();
                let later = &later[..later.len().min(BAND * layout.panel_len())];
                let chunks = rows.len().div_ceil(self.chunk_rows());
                for (chunk, own) in parts(rows.len(), self.chunk_rows()).enumerate() {
                    if interrupt::stops_after(own.len().max(6) * self.band_work()) {
                        return;
                    }
                    let (left, sums) = (left.only(own.clone()), &mut sums[..own.len() * lines]);
                    if self.kernel.is_depthwise {
                        let weights = &weights[..lines * layout.taps];
                        vectorized!(isa, simd => depthwise::convolve(simd, left.rows, weights, lines, sums));
                    } else {
                        self.multiply(
                            left,
                            panel..panel + lines,
                            &later[part(later.len(), chunks, chunk)],
                            weights,
                            sums,
                        );
                    }
                    let ahead = match own.end < rows.len() {
                        true => own.len() * self.finish.columns,
                        false => columns.wrapping_sub(own.start * self.finish.columns),
                    };
                    let (first_row, totals) = (rows.start + own.start, totals.get(own).unwrap_or_default());
                    // SAFETY: the caller's duty.
                    unsafe { self.finish.run(&band, Sums { first_row, lines: sums, totals, ahead }, formula) };
                }
            }
        });
    }

    /// Σ (a − x)(b − y) is Σ a b − x Σ (b − y) − y Σ a. Depthwise weights have `y` taken off as they go to `centred`.
    #[inline(always)]
    fn band(&self, first: usize, columns: usize, panel: usize, centred: &mut [Line]) -> Band {
        let (layout, mut band) = (&self.kernel.layout, self.finish.band(first, columns));
        band.zero_points = by_column(&self.weights_zeros, first);
        for line in 0..columns.div_ceil(WIDTH) {
            let (mut totals, zero_points) = ([0i32; WIDTH], band.zero_points[line]);
            if self.kernel.is_depthwise {
                for (tap, centred) in centred[line * layout.taps..][..layout.taps].iter_mut().enumerate() {
                    let at = tap * self.finish.columns + first + line * WIDTH;
                    let weights = *lanes_at(self.packed, at, &mut [0; WIDTH]);
                    for lane in 0..WIDTH {
                        centred[lane] = i32::from(weights[lane] as i8).wrapping_sub(zero_points[lane]);
                        totals[lane] = totals[lane].wrapping_add(centred[lane]);
                    }
                }
            } else {
                let (stored, depth) = (layout.panel(self.packed, panel + line).totals, layout.taps * layout.channels);
                for lane in 0..WIDTH {
                    totals[lane] = stored[lane].wrapping_sub(zero_points[lane].wrapping_mul(depth as i32));
                }
            }
            for (offset, total) in band.offsets[line].iter_mut().zip(&totals) {
                *offset = offset.wrapping_sub(total.wrapping_mul(self.left_zero));
            }
        }
        band
    }

    /// Gives each row a line of sums for each of these panels.
    fn multiply(&self, left: Left<'_>, panels: Range<usize>, ahead: &[u8], widened: &mut [Line], sums: &mut [Line]) {
        let (layout, count, Left { rows, .. }) = (&self.kernel.layout, panels.len(), left);
        let stride = layout.panel_len();
        if !self.widens() {
            let bytes = &self.packed[panels.start * stride..];
            self.method.multiply(rows, Panels { bytes, count, stride, ahead }, sums, count);
        }
        for (line, panel) in panels.map(|index| layout.panel(self.packed, index)).enumerate() {
            if self.widens() {
                vectorized!(self.kernel.cpu.isa, simd => widen_panel(simd, panel.quads, widened.as_chunks_mut().0));
                let ahead = &ahead[part(ahead.len(), count, line)];
                let panel = Panels { bytes: cast_slice(widened), count: 1, stride, ahead };
                self.method.multiply(Rows { bytes: left.widened, ..rows }, panel, &mut sums[line..], count);
            }
            for &[segment, place, rest] in panel.outliers {
                let bytes = &rows.bytes[rows.segments[segment as usize] + place as usize..];
                for (sums, &start) in sums[line..].iter_mut().step_by(count).zip(rows.starts) {
                    let sum = &mut sums[rest as usize % WIDTH];
                    *sum = sum.wrapping_add((rest >> 8) * i32::from(bytes[start]));
                }
            }
        }
    }
}
