//! Winograd's F(4×4, 3×3) for wide 3×3 convolutions at stride 1: a quarter of the multiplications.
//!
//! Each 6×6 patch of the input is evaluated at 36 points, each point is one product with its own weights, and the 36
//! results are interpolated to 4×4 pixels. A patch that is out of [`balance`] is convolved directly instead.

mod balance;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use millrace_ir::{Result, Threshold};
use millrace_ops::window::{Window, WindowAxis};
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::convolution::pack_filters;
use super::image::{Pixel, Sliding, Windows};
use super::{epilogue, packing};
use crate::Cpu;
use crate::formula::Program;
use crate::gemm::{Epilogue, Matrix, Packed, Panels, Product};
use crate::interrupt;
use crate::maths::at_least;
use crate::memory::{SharedOut, admit_scratch, part, with_scratch};
use crate::simd::{MAX_LANES, Simd, SimdBase, SimdFloat, read, splat, vectorized, write};

/// The points are 0, ±NEAR, ±FAR and infinity. These round several times less than the textbook's 1 and 2.
const NEAR: f32 = 0.625;
const FAR: f32 = 1.5;
const POINTS: usize = 36;
/// Patches that go through the three stages together.
const MOST_PATCHES: usize = 30;
const BLOCK_PATCHES: Threshold = Threshold::new(MOST_PATCHES, 2);
const FEWEST_CHANNELS: Threshold = Threshold::new(32, MAX_LANES);
const FEWEST_PIXELS: Threshold = Threshold::new(12 * 12, 4);

pub struct Winograd {
    pub cpu: Cpu,
    pub window: Window,
    /// Of one point: channels by filters.
    pub panels: Panels,
    /// One tap of padding.
    pub zeros: Vec<f32>,
    pub activation: Option<Program>,
}

impl Winograd {
    /// Whether the saving outweighs the transforms, and reading weights that are four times as large. It must not
    /// depend on the request, or the batch would change the bits.
    pub fn pays(channels: usize, filters: usize, pixels: Option<usize>) -> bool {
        let wide =
            [channels, filters].iter().all(|&count| count >= FEWEST_CHANNELS.get() && count.is_multiple_of(MAX_LANES));
        wide && pixels.map_or(channels * filters <= 256 * 256, |pixels| pixels >= FEWEST_PIXELS.get())
    }

    /// Between the points of so many patches, before and after the product. The extra line keeps the 36 points out of
    /// each other's cache sets.
    fn strides(&self, patches: usize) -> [usize; 2] {
        [self.panels.depth, self.panels.columns].map(|width| patches * width + MAX_LANES)
    }

    /// Of the direct convolution.
    fn direct_panels(&self) -> Panels {
        Panels { depth: 9 * self.panels.depth, ..self.panels }
    }
}

impl Kernel for Winograd {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        let (panels, direct) = (self.panels, self.direct_panels());
        let layout = format!("channels' energies, Winograd at {NEAR} and {FAR}, and filters in {}", panels.layout());
        packing(layout, panels.depth + POINTS * panels.len() + direct.len(), move |weights, into| {
            let (factors, into) = into.split_at_mut(panels.depth);
            let (into, direct_filters) = into.split_at_mut(POINTS * panels.len());
            pack_filters(direct, panels.depth, weights.data(), direct_filters);
            let (near, far) = (f64::from(NEAR), f64::from(FAR));
            let row = |point: f64, other: f64| {
                [1.0, point, point * point].map(|it| it / (2.0 * point * point * (point * point - other * other)))
            };
            let rows = [
                [(near * far).powi(-2), 0.0, 0.0],
                row(near, far),
                row(-near, far),
                row(far, near),
                row(-far, near),
                [0.0, 0.0, 1.0],
            ];
            let filters = weights.data::<f32>().as_chunks::<9>().0;
            balance::weigh_channels(filters, factors);
            for (point, into) in into.chunks_exact_mut(panels.len()).enumerate() {
                let factors: [f64; 9] = std::array::from_fn(|tap| rows[point / 6][tap / 3] * rows[point % 6][tap % 3]);
                let at_point = |taps: &[f32; 9]| {
                    taps.iter().zip(factors).map(|(&tap, factor)| f64::from(tap) * factor).sum::<f64>()
                };
                panels.pack_with(|channel, filter| at_point(&filters[filter * panels.depth + channel]) as f32, into);
            }
        })
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        let pixels = Sliding::new(&self.window, input.shape, &[3, 3])?;
        let widen = |axis: WindowAxis| WindowAxis { output: axis.output.div_ceil(4), kernel: 6, stride: 4, ..axis };
        let (factors, packed) = operands.get(1)?.data().split_at(self.panels.depth);
        let (packed, direct_filters) = packed.split_at(POINTS * self.panels.len());
        let patches = Sliding { down: widen(pixels.down), across: widen(pixels.across), ..pixels };
        let count = patches.output_pixels();
        let (blocks, threads) =
            (count.div_ceil(BLOCK_PATCHES.get()), self.cpu.pool.threads_for(count * POINTS * self.panels.len()));
        let floats = POINTS * self.strides(count.min(BLOCK_PATCHES.get())).iter().sum::<usize>();
        admit_scratch(&mut results[0], floats, if blocks < threads { 1 } else { threads })?;
        let launch = Launch {
            kernel: self,
            input: input.data(),
            factors,
            packed,
            direct_filters,
            pixels,
            patches,
            epilogue: epilogue(operands, &self.activation),
            out: SharedOut::new(results[0].data()?),
        };
        // Threads take whole blocks if there are enough, and otherwise share each stage of one block after another.
        if blocks < threads {
            (0..blocks).for_each(|block| launch.block(part(count, blocks, block)));
        } else {
            let blocks = blocks.next_multiple_of(threads);
            self.cpu.pool.run(blocks, &|block| launch.block(part(count, blocks, block)));
        }
        Ok(())
    }
}

struct Launch<'a> {
    kernel: &'a Winograd,
    input: &'a [f32],
    /// Of each channel's energy.
    factors: &'a [f32],
    packed: &'a [f32],
    direct_filters: &'a [f32],
    pixels: Sliding,
    patches: Sliding,
    epilogue: Epilogue<'a>,
    out: SharedOut<'a>,
}

impl Launch<'_> {
    fn block(&self, patches: Range<usize>) {
        let (Cpu { isa, pool }, panels, rows) = (&self.kernel.cpu, self.kernel.panels, patches.len());
        let [in_stride, out_stride] = self.kernel.strides(rows);
        if interrupt::stops_after(rows * POINTS * (panels.depth + panels.columns)) {
            return;
        }
        let patches: Vec<_> = self.patches.pixels(patches).collect();
        let balanced = &[const { AtomicBool::new(false) }; MOST_PATCHES][..rows];
        with_scratch(POINTS * (in_stride + out_stride), |scratch| {
            let (evaluated, products) = scratch.split_at_mut(POINTS * in_stride);
            let shared = SharedOut::new(evaluated);
            pool.run(rows, &|row| {
                // SAFETY: each patch has its own row at every point.
                let found = vectorized!(*isa, simd => unsafe { self.evaluate(simd, patches[row], shared.skip(row * panels.depth), in_stride) });
                balanced[row].store(found, Relaxed);
            });
            let shared = SharedOut::new(products);
            let is_needed = balanced.iter().any(|it| it.load(Relaxed));
            pool.run(if is_needed { POINTS } else { 0 }, &|point| {
                let left = &Matrix { elements: &evaluated[point * in_stride..], stride: panels.depth };
                let (packed, out) = (&self.packed[point * panels.len()..], shared.skip(point * out_stride));
                let product = Product {
                    rows,
                    left,
                    panels,
                    packed: Packed::floats(packed),
                    epilogue: Epilogue::default(),
                    out,
                    out_stride: panels.columns,
                };
                // SAFETY: each point has its own matrix.
                unsafe { product.run_here() };
            });
            pool.run(rows, &|row| {
                if !balanced[row].load(Relaxed) {
                    // SAFETY: each patch has its own pixels of the result.
                    return unsafe { self.convolve_directly(patches[row]) };
                }
                // SAFETY: as above.
                vectorized!(*isa, simd => unsafe { self.interpolate(simd, patches[row], &products[row * panels.columns..], out_stride) });
            });
        });
    }

    /// The lines of the result that a patch gives, and the pixels in each.
    #[inline(always)]
    fn size(&self, patch: Pixel) -> [usize; 2] {
        [4.min(self.pixels.down.output - 4 * patch.y), 4.min(self.pixels.across.output - 4 * patch.x)]
    }

    /// The pixel of the result with which one of a patch's lines starts.
    #[inline(always)]
    fn first_pixel(&self, patch: Pixel, line: usize) -> usize {
        (patch.image * self.pixels.down.output + 4 * patch.y + line) * self.pixels.across.output + 4 * patch.x
    }

    /// # Safety
    /// The patch's pixels of the result must be the caller's alone.
    #[cold]
    unsafe fn convolve_directly(&self, patch: Pixel) {
        let ([lines, rows], panels) = (self.size(patch), self.kernel.direct_panels());
        for first in (0..lines).map(|line| self.first_pixel(patch, line)) {
            let start = first * panels.columns;
            let product = Product {
                rows,
                left: &Windows { sliding: self.pixels, first, pixels: self.input, zeros: &self.kernel.zeros },
                panels,
                packed: Packed::floats(self.direct_filters),
                epilogue: Epilogue { residual: self.epilogue.residual.map(|it| &it[start..]), ..self.epilogue },
                out: self.out.skip(start),
                out_stride: panels.columns,
            };
            // SAFETY: the caller's duty.
            unsafe { product.run_here() };
        }
    }

    /// Also says whether the patch is balanced.
    ///
    /// # Safety
    /// One row of channels at each of the points, `stride` apart in `to`, must be the caller's alone.
    #[inline(always)]
    unsafe fn evaluate<S: Simd>(&self, simd: S, patch: Pixel, to: SharedOut<'_>, stride: usize) -> bool {
        static ZEROS: [f32; MAX_LANES] = [0.0; MAX_LANES];
        let channels = self.patches.channels;
        assert!((POINTS - 1) * stride + channels <= to.len());
        let mut pixels: balance::Patch = [[(ZEROS.as_ptr(), 0); 6]; 6];
        let (down, across) = self.patches.taps_inside(patch);
        for y in down {
            for x in across.clone() {
                pixels[x][y] = (self.input[self.patches.offset(patch, y, x)..][..channels].as_ptr(), 1);
            }
        }
        let (mut total, mut centre) = (splat(simd, 0.0), [[splat(simd, 0.0); 2]; 2]);
        for at in (0..channels).step_by(S::f32s::LEN) {
            let factors = S::f32s::from_slice(simd, &self.factors[at..][..S::f32s::LEN]);
            let mut rows = [[splat(simd, 0.0); 6]; 6];
            for (x, pixels) in pixels.iter().enumerate() {
                let mut column = [splat(simd, 0.0); 6];
                for (value, (start, step)) in column.iter_mut().zip(pixels) {
                    // SAFETY: channels are whole vectors.
                    *value = unsafe { read(simd, start.add(at * step)) };
                }
                let mut squares = column[0] * column[0];
                for value in &column[1..] {
                    squares = value.mul_add(*value, squares);
                }
                total = squares.mul_add(factors, total);
                for (row, value) in rows.iter_mut().zip(to_points(simd, column)) {
                    row[x] = value;
                }
            }
            for (energies, pixels) in centre.iter_mut().zip(&pixels[2..]) {
                for (energy, (start, step)) in energies.iter_mut().zip(&pixels[2..]) {
                    // SAFETY: as above.
                    let value: S::f32s = unsafe { read(simd, start.add(at * step)) };
                    *energy = (value * value).mul_add(factors, *energy);
                }
            }
            for (y, row) in rows.iter().enumerate() {
                for (x, value) in to_points(simd, *row).into_iter().enumerate() {
                    // SAFETY: checked above.
                    unsafe { write(value, to.start().add((6 * y + x) * stride + at)) };
                }
            }
        }
        let ([[a, b], [c, d]], size) = (centre, self.size(patch));
        let centre = [[a.reduce_sum(), b.reduce_sum()], [c.reduce_sum(), d.reduce_sum()]];
        balance::centre_suffices(total.reduce_sum(), centre, size)
            // SAFETY: there is a factor for each channel.
            || unsafe { balance::is_balanced(simd, &pixels, self.factors, size) }
    }

    /// # Safety
    /// The patch's pixels of the result must be the caller's alone.
    #[inline(always)]
    unsafe fn interpolate<S: Simd>(&self, simd: S, patch: Pixel, from: &[f32], stride: usize) {
        let (filters, [lines, pixels], Epilogue { bias, residual, activation }) =
            (self.kernel.panels.columns, self.size(patch), self.epilogue);
        let (first, line_len) = (self.first_pixel(patch, 0) * filters, self.pixels.across.output * filters);
        let line_start = |y: usize| first + y * line_len;
        let end = line_start(lines - 1) + pixels * filters;
        assert!(
            (POINTS - 1) * stride + filters <= from.len()
                && end <= self.out.len()
                && residual.is_none_or(|it| end <= it.len())
        );
        let floor = splat(simd, if activation.is_some_and(Program::is_relu) { 0.0 } else { f32::NEG_INFINITY });
        for at in (0..filters).step_by(S::f32s::LEN) {
            let mut rows = [[splat(simd, 0.0); 6]; 4];
            for x in 0..6 {
                let mut column = [splat(simd, 0.0); 6];
                for (y, value) in column.iter_mut().enumerate() {
                    // SAFETY: checked above; filters are whole vectors.
                    *value = unsafe { read(simd, from.as_ptr().add((6 * y + x) * stride + at)) };
                }
                for (row, value) in rows.iter_mut().zip(from_points(simd, column)) {
                    row[x] = value;
                }
            }
            let bias = if let Some(bias) = bias {
                S::f32s::from_slice(simd, &bias[at..][..S::f32s::LEN])
            } else {
                splat(simd, 0.0)
            };
            for (y, row) in rows.iter().enumerate().take(lines) {
                for (x, &value) in from_points(simd, *row).iter().enumerate().take(pixels) {
                    let (place, sum) = (line_start(y) + x * filters + at, value + bias);
                    // SAFETY: checked above.
                    unsafe {
                        let sum = if let Some(residual) = residual {
                            sum + read::<S, S::f32s>(simd, residual.as_ptr().add(place))
                        } else {
                            sum
                        };
                        write(at_least(sum, floor), self.out.start().add(place));
                    }
                }
            }
        }
        let Some(program) = activation.filter(|program| !program.is_relu()) else { return };
        with_scratch(program.scratch_len(), |scratch| {
            for start in (0..lines).map(line_start) {
                // SAFETY: the caller's duty.
                program.run_in_place(
                    self.kernel.cpu.isa,
                    unsafe { self.out.range(start..start + pixels * filters) },
                    scratch,
                );
            }
        });
    }
}

#[inline(always)]
fn to_points<S: Simd>(simd: S, [d0, d1, d2, d3, d4, d5]: [S::f32s; 6]) -> [S::f32s; 6] {
    let (near, far) = (splat(simd, NEAR), splat(simd, FAR));
    let (near2, far2) = (splat(simd, -NEAR * NEAR), splat(simd, -FAR * FAR));
    let (near_even, near_odd) = (d2.mul_add(far2, d4), d1.mul_add(far2, d3));
    let (far_even, far_odd) = (d2.mul_add(near2, d4), d1.mul_add(near2, d3));
    [
        d0.mul_add(far2, d2).mul_add(near2, near_even),
        near_odd.mul_add(near, near_even),
        near_odd.mul_add(-near, near_even),
        far_odd.mul_add(far, far_even),
        far_odd.mul_add(-far, far_even),
        near_odd.mul_add(near2, d3.mul_add(far2, d5)),
    ]
}

#[inline(always)]
fn from_points<S: Simd>(simd: S, [m0, m1, m2, m3, m4, m5]: [S::f32s; 6]) -> [S::f32s; 4] {
    let (near_even, near_odd, far_even, far_odd) = (m1 + m2, m1 - m2, m3 + m4, m3 - m4);
    [
        m0 + near_even + far_even,
        near_odd.mul_add(splat(simd, NEAR), far_odd * splat(simd, FAR)),
        near_even.mul_add(splat(simd, NEAR * NEAR), far_even * splat(simd, FAR * FAR)),
        near_odd.mul_add(splat(simd, NEAR * NEAR * NEAR), far_odd.mul_add(splat(simd, FAR * FAR * FAR), m5)),
    ]
}
