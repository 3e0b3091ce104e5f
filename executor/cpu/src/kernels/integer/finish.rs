//! From a band's sums to the result, in one pass unless there is an activation other than ReLU.

use bytemuck::{cast, cast_slice_mut};
use fearless_simd::i32x16;
use millrace_ir::{DType, View};
use millrace_ops::fused::{Ending, Quantization, QuantizedProduct};

use super::tile::{BAND, Line, WIDTH};
use crate::Isa;
use crate::formula::Program;
use crate::kernels::levels::{Levels, lanes_at, put_lanes};
use crate::maths::at_least;
use crate::memory::SharedOut;
use crate::simd::{Bytes, Simd, SimdBase, SimdInt, Wide, prefetch, prefetch_to_write, vectorized};

/// What a launch does with its sums.
pub struct Finish<'a> {
    pub isa: Isa,
    pub step: &'a QuantizedProduct,
    pub activation: Option<&'a Program>,
    /// Empty if the sums keep their bits: they are the result, or are floats already.
    pub scales: &'a [f32],
    pub offsets: Option<View<'a>>,
    pub bias: Option<&'a [f32]>,
    pub residual: Option<View<'a>>,
    pub columns: usize,
    pub out: SharedOut<'a, u8>,
}

/// Neighbouring columns, and what each has of its own.
#[repr(C, align(64))]
pub struct Band {
    /// Added to the sums.
    pub offsets: [Line; BAND],
    /// Each row's total times these is taken from its sums.
    pub zero_points: [Line; BAND],
    scales: [[f32; WIDTH]; BAND],
    float_offsets: [[f32; WIDTH]; BAND],
    bias: [[f32; WIDTH]; BAND],
    pub first: usize,
    pub columns: usize,
}

/// A band's part of values that are one for all columns, or one for each.
#[inline(always)]
pub fn by_column<T: Copy + Default>(values: &[T], first: usize) -> [[T; WIDTH]; BAND] {
    let mut lines = [[T::default(); WIDTH]; BAND];
    match values {
        &[single] => lines.as_flattened_mut().fill(single),
        _ => lines.as_flattened_mut().iter_mut().zip(values.iter().skip(first)).for_each(|(to, from)| *to = *from),
    }
    lines
}

/// Rows of a band.
pub struct Sums<'a> {
    pub first_row: usize,
    pub lines: &'a mut [Line],
    /// By row, or empty if the weights' zero points are 0.
    pub totals: &'a [Line],
    /// How many elements further on the next call's results are.
    pub ahead: usize,
}

impl Finish<'_> {
    #[inline(always)]
    pub fn band(&self, first: usize, columns: usize) -> Band {
        let offsets = |dtype| self.offsets.filter(|it| it.dtype == dtype);
        Band {
            first,
            columns,
            offsets: by_column(offsets(DType::I32).map_or(&[], |it| it.data()), first),
            zero_points: [[0; WIDTH]; BAND],
            scales: by_column(self.scales, first),
            float_offsets: by_column(offsets(DType::F32).map_or(&[], |it| it.data()), first),
            bias: by_column(self.bias.unwrap_or_default(), first),
        }
    }

    /// # Safety
    /// These rows of this band of the result must be the caller's alone.
    pub unsafe fn run(&self, band: &Band, sums: Sums<'_>, scratch: &mut [f32]) {
        // SAFETY: the caller's duty.
        unsafe {
            match band.columns.div_ceil(WIDTH) {
                1 => vectorized!(self.isa, simd => self.rows::<_, 1>(simd, band, sums, scratch)),
                2 => vectorized!(self.isa, simd => self.rows::<_, 2>(simd, band, sums, scratch)),
                3 => vectorized!(self.isa, simd => self.rows::<_, 3>(simd, band, sums, scratch)),
                _ => vectorized!(self.isa, simd => self.rows::<_, 4>(simd, band, sums, scratch)),
            }
        }
    }

    /// The result's parameters, if nothing else follows the scale and the offsets.
    fn only_requantizes(&self) -> Option<Quantization> {
        let Ending::Bytes(result) = self.step.ending else { return None };
        let adds = self.bias.is_some() || self.residual.is_some();
        (result.scale == 1.0 && !adds && self.step.rounding.is_none() && self.activation.is_none()).then_some(result)
    }

    /// Most layers of a convolutional network end so, and some have so few terms that any choice here would show.
    #[inline(always)]
    unsafe fn requantize<S: Simd, const N: usize>(&self, simd: S, band: &Band, sums: Sums<'_>, result: Quantization) {
        let (levels, stride, last) = (Levels::new(simd, result), self.columns, band.columns - (N - 1) * WIDTH);
        let (rows, first) = (sums.lines.as_chunks::<N>().0, sums.first_row * stride + band.first);
        assert!(first + (rows.len() - 1) * stride + band.columns <= self.out.len());
        let mut out = self.out.start().wrapping_add(first);
        for row in rows {
            prefetch_to_write(out.wrapping_add(sums.ahead));
            for (line, &sums) in row.iter().enumerate() {
                let sums = i32x16::load_array(simd, sums) + i32x16::load_array(simd, band.offsets[line]);
                let scaled = sums.to_float::<Wide<S>>() * Wide::load_array(simd, band.scales[line]);
                let bytes = levels.bytes(scaled + Wide::load_array(simd, band.float_offsets[line]));
                let count = if line + 1 < N { WIDTH } else { last };
                // SAFETY: the last row was found to be inside, and the rest is the caller's duty.
                put_lanes(bytes, unsafe { std::slice::from_raw_parts_mut(out.add(line * WIDTH), count) });
            }
            out = out.wrapping_add(stride);
        }
    }

    /// Each choice is made once for a row's `N` vectors.
    #[inline(always)]
    unsafe fn rows<S: Simd, const N: usize>(&self, simd: S, band: &Band, sums: Sums<'_>, scratch: &mut [f32]) {
        if let Some(result) = self.only_requantizes().filter(|_| sums.totals.is_empty()) {
            // SAFETY: the caller's duty.
            return unsafe { self.requantize::<S, N>(simd, band, sums, result) };
        }
        const UNUSED: Quantization = Quantization { scale: 1.0, zero_point: 0, dtype: DType::U8 };
        let (Sums { first_row, lines, totals, ahead }, step, stride) = (sums, self.step, self.columns);
        let (scales, rounds) = (!self.scales.is_empty(), step.rounding.is_some());
        let (rounding, residual_levels) =
            (Levels::new(simd, step.rounding.unwrap_or(UNUSED)), Levels::new(simd, step.residual.unwrap_or(UNUSED)));
        let residual_bytes = self.residual.filter(|_| step.residual.is_some()).map(|it| it.bytes());
        let residual_floats = self.residual.filter(|_| step.residual.is_none()).map(|it| it.data::<f32>());
        let is_relu = self.activation.is_some_and(Program::is_relu);
        let program = self.activation.filter(|_| !is_relu);
        let result = if let Ending::Bytes(result) = step.ending { Some(result) } else { None };
        let writer = Writer {
            out: self.out,
            columns: band.columns,
            levels: Levels::new(simd, result.unwrap_or(UNUSED)),
            has_bytes: result.is_some(),
            divides: result.is_some_and(|result| result.scale != 1.0),
            ahead,
        };

        let (spare_bytes, spare_floats, has_bias) = (&mut [0; WIDTH], &mut [0.0; WIDTH], self.bias.is_some());
        let (rows, first) = (lines.as_chunks_mut::<N>().0, first_row * stride + band.first);
        for (index, row) in rows.iter_mut().enumerate() {
            let (at, mut values) = (first + index * stride, [Wide::splat(simd, 0.0); N]);
            macro_rules! each {
                (|$line:ident, $value:pat_param| $result:expr) => {
                    for ($line, value) in values.iter_mut().enumerate() {
                        let $value = *value;
                        *value = $result;
                    }
                };
            }
            let ints = |line: Line| i32x16::load_array(simd, line);
            let floats = |line: [f32; WIDTH]| Wide::load_array(simd, line);
            each!(|line, _| (ints(row[line]) + ints(band.offsets[line])).bitcast());
            if let Some(&totals) = totals.get(index) {
                each!(
                    |line, sums| (sums.bitcast::<i32x16<S>>() - ints(totals) * ints(band.zero_points[line])).bitcast()
                );
            }
            if scales {
                each!(|line, sums| sums.bitcast::<i32x16<S>>().to_float::<Wide<S>>() * floats(band.scales[line]));
                each!(|line, value| value + floats(band.float_offsets[line]));
            }
            if rounds {
                each!(|_line, value| rounding.round(value));
            }
            if has_bias {
                each!(|line, value| value + floats(band.bias[line]));
            }
            if let Some(residual) = residual_bytes {
                prefetch(residual.as_ptr().wrapping_add(at).wrapping_add(ahead));
                each!(|line, value| value
                    + residual_levels.dequantize(*lanes_at(residual, at + line * WIDTH, spare_bytes)));
            }
            if let Some(residual) = residual_floats {
                (0..N).for_each(|line| prefetch(residual.as_ptr().wrapping_add(at + line * WIDTH).wrapping_add(ahead)));
                each!(|line, value| value + floats(*lanes_at(residual, at + line * WIDTH, spare_floats)));
            }
            if is_relu {
                each!(|_line, value| at_least(value, Wide::splat(simd, 0.0)));
            }
            if program.is_some() {
                row.iter_mut().zip(&values).for_each(|(line, value)| *line = cast(value.to_array()));
            } else {
                // SAFETY: the caller's duty.
                unsafe { writer.write(values, at) };
            }
        }
        let Some(program) = program else { return };
        program.run_in_place(self.isa, cast_slice_mut(rows.as_flattened_mut()), scratch);
        for (index, row) in rows.iter().enumerate() {
            let mut values = [Wide::splat(simd, 0.0); N];
            values.iter_mut().zip(row).for_each(|(value, line)| *value = Wide::load_array(simd, cast(*line)));
            // SAFETY: the caller's duty.
            unsafe { writer.write(values, first + index * stride) };
        }
    }
}

struct Writer<'a, S: Simd> {
    out: SharedOut<'a, u8>,
    columns: usize,
    levels: Levels<S>,
    has_bytes: bool,
    divides: bool,
    ahead: usize,
}

impl<S: Simd> Writer<'_, S> {
    /// # Safety
    /// The band's elements from `at` on must be the caller's alone.
    #[inline(always)]
    unsafe fn write<const N: usize>(&self, mut values: [Wide<S>; N], at: usize) {
        assert!(self.columns > (N - 1) * WIDTH && self.columns <= N * WIDTH);
        let size = if self.has_bytes { 1 } else { 4 };
        // SAFETY: the caller's duty.
        let out = unsafe { self.out.range(size * at..size * (at + self.columns)) };
        if self.divides {
            for value in &mut values {
                *value /= self.levels.scale;
            }
        }
        if self.has_bytes {
            prefetch_to_write(out.as_ptr().wrapping_add(self.ahead));
            for (line, value) in values.iter().enumerate() {
                put_lanes(self.levels.bytes(*value), &mut out[line * WIDTH..]);
            }
        } else {
            // SAFETY: the result's elements have four bytes, and are aligned for that.
            let out = unsafe { std::slice::from_raw_parts_mut(out.as_mut_ptr().cast::<f32>(), self.columns) };
            for (line, value) in values.iter().enumerate() {
                prefetch_to_write(out.as_ptr().wrapping_add(line * WIDTH).wrapping_add(self.ahead));
                put_lanes(*value, &mut out[line * WIDTH..]);
            }
        }
    }
}
