//! Pillow's resize of 8-bit pictures, bit for bit: one axis and then the other, with filters that widen as the picture
//! shrinks, weights of 22 bits, and rounding to 8 bits after each axis. Only a window of the result is computed.

use std::f64::consts::PI;
use std::ops::Range;

use bytemuck::cast;
use wide::{i16x8, i32x4, u8x16};

use super::raster::{Grid, Raster};

const WEIGHT_BITS: u32 = 22;
/// A weight is split here, so that both parts fit the 16-bit multiply-adds that every CPU has.
const LOW_BITS: u32 = 11;
/// Rows are resized side by side, as the lanes of vectors: 16 of RGB, or 48 of grey.
const LANES: usize = 48;
/// Rows are copied in pieces of this many pixels, whose copies stay in the cache.
const TILE: usize = 128;
/// Outputs are taken in groups with about this many weights, so that a very long line needs little memory.
const GROUP_WEIGHTS: usize = if cfg!(test) { 1 << 8 } else { 1 << 16 };

/// In the order of Pillow's numbers.
pub const FILTERS: [Filter; 6] =
    [Filter::Nearest, Filter::Lanczos, Filter::Bilinear, Filter::Bicubic, Filter::Box, Filter::Hamming];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Nearest,
    Lanczos,
    Bilinear,
    Bicubic,
    Box,
    Hamming,
}

impl Filter {
    fn support(self) -> f64 {
        match self {
            Self::Nearest | Self::Box => 0.5,
            Self::Bilinear | Self::Hamming => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    /// The order of the arithmetic, and Hamming's single precision, decide the last bit.
    fn weight(self, x: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        match (self, x.abs()) {
            (Self::Nearest, _) | (Self::Hamming, 0.0) => 1.0,
            (Self::Box, _) if x > -0.5 && x <= 0.5 => 1.0,
            (Self::Bilinear, x @ ..1.0) => 1.0 - x,
            (Self::Hamming, x @ ..1.0) => sinc(x) * (f64::from(0.54f32) + f64::from(0.46f32) * (x * PI).cos()),
            (Self::Bicubic, x @ ..1.0) => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x @ ..2.0) => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            (Self::Lanczos, _) if (-3.0..3.0).contains(&x) => sinc(x) * sinc(x / 3.0),
            _ => 0.0,
        }
    }
}

/// An axis of `from` pixels becomes one of `to`, of which `window` is wanted.
#[derive(Clone, Debug)]
pub struct Axis {
    from: usize,
    to: usize,
    pub window: Range<usize>,
    filter: Filter,
    scale: f64,
}

impl Axis {
    pub fn new(from: usize, to: usize, window: Range<usize>, filter: Filter) -> Self {
        if from == to {
            return Self { from, to, window, filter: Filter::Nearest, scale: 1.0 };
        }
        Self { from, to, window, filter, scale: f64::from(from as f32) / to as f64 }
    }

    fn support(&self) -> f64 {
        self.filter.support() * self.scale.max(1.0)
    }

    /// The inputs that some outputs read. Those of `Nearest` are found by adding, which may drift by one.
    fn span(&self, outputs: Range<usize>) -> Range<usize> {
        let reach = if self.filter == Filter::Nearest { 1.5 } else { self.support() };
        let [first, last] = [outputs.start, outputs.end - 1].map(|output| (output as f64 + 0.5) * self.scale);
        ((first - reach + 0.5) as usize).min(self.from - 1)..((last + reach + 0.5) as usize).min(self.from)
    }

    fn most_taps(&self) -> usize {
        ((2.0 * self.support()) as usize + 2).min(self.from).next_multiple_of(2)
    }

    fn group_len(&self) -> usize {
        (GROUP_WEIGHTS / self.most_taps()).clamp(1, self.window.len())
    }

    /// For the weights of a group and the columns that it reads.
    fn scratch_bytes(&self) -> usize {
        let (taps, group) = (self.most_taps(), self.group_len());
        let span = ((group as f64 * self.scale) as usize + taps + 4).min(self.from) + 1;
        group * (4 * taps + size_of::<Taps>()) + 8 * taps + span * size_of::<Column>()
    }
}

/// The weights of one output: which input is the first, and where they lie in the group's list.
struct Taps {
    first: usize,
    weights: Range<usize>,
}

/// The high and the low bits of two neighbours' weights.
struct Pair {
    high: [i16; 2],
    low: [i16; 2],
}

struct Group {
    span: Range<usize>,
    taps: Vec<Taps>,
    weights: Vec<Pair>,
}

impl Group {
    /// `centres` gives those of `outputs` for `Nearest`.
    fn new(axis: &Axis, outputs: Range<usize>, centres: &mut impl Iterator<Item = f64>) -> Self {
        let (span, most) = (axis.span(outputs.clone()), axis.most_taps());
        let mut weights = Vec::with_capacity(outputs.len() * most / 2);
        let (mut exact, narrowing) = (Vec::with_capacity(most), 1.0 / axis.scale.max(1.0));
        let taps = outputs.map(|output| {
            let centre = (output as f64 + 0.5) * axis.scale;
            let inputs = if axis.filter == Filter::Nearest {
                let input = (centres.next().unwrap_or(centre) as usize).clamp(span.start, span.end - 1);
                input..input + 1
            } else {
                axis.span(output..output + 1)
            };
            exact.clear();
            exact.extend(inputs.clone().map(|input| axis.filter.weight((input as f64 - centre + 0.5) * narrowing)));
            let (total, start) = (exact.iter().sum::<f64>(), weights.len());
            let fixed = |index: usize| {
                let scaled = exact.get(index).map_or(0.0, |weight| weight / total) * f64::from(1 << WEIGHT_BITS);
                (scaled + 0.5f64.copysign(scaled)) as i32
            };
            weights.extend((0..exact.len()).step_by(2).map(|index| {
                let pair = [fixed(index), fixed(index + 1)];
                Pair {
                    high: pair.map(|it| (it >> LOW_BITS) as i16),
                    low: pair.map(|it| (it & ((1 << LOW_BITS) - 1)) as i16),
                }
            }));
            Taps { first: inputs.start - span.start, weights: start..weights.len() }
        });
        let taps = taps.collect();
        Self { span, taps, weights }
    }
}

/// The samples of some rows at one place along them.
type Column = [u8; LANES];

/// Adds up columns two at a time, as a multiply-add takes pairs. Compilers do not find this form by themselves.
fn weighted(columns: &[Column], weights: &[Pair]) -> Column {
    let mut result = [0; LANES];
    for (part, result) in result.as_chunks_mut().0.iter_mut().enumerate() {
        let (mut upper, mut lower) = ([i32x4::ZERO; 4], [i32x4::splat(1 << (WEIGHT_BITS - 1)); 4]);
        for ([left, right], pair) in columns.as_chunks().0.iter().zip(weights) {
            let (left, right) =
                (u8x16::from_array(left.as_chunks().0[part]), u8x16::from_array(right.as_chunks().0[part]));
            let (high, low): (i16x8, i16x8) = (cast([pair.high; 4]), cast([pair.low; 4]));
            for (half, pairs) in [(0, u8x16::interleave_low(left, right)), (2, u8x16::interleave_high(left, right))] {
                for (at, pairs) in [(half, i16x8::from_u8x16_low(pairs)), (half + 1, i16x8::from_u8x16_high(pairs))] {
                    upper[at] += pairs.dot(high);
                    lower[at] += pairs.dot(low);
                }
            }
        }
        let sum = |at: usize| ((upper[at] << LOW_BITS) + lower[at]) >> WEIGHT_BITS;
        let half = |at: usize| i16x8::from_i32x8_saturate(cast([sum(at), sum(at + 1)]));
        *result = u8x16::narrow_i16x8(half(0), half(2)).to_array();
    }
    result
}

/// Copies the columns of `rows` from `left` on.
fn gather<const C: usize>(grid: Grid, rows: Range<usize>, left: usize, columns: &mut [Column]) {
    for (left, columns) in (left..).step_by(TILE).zip(columns.chunks_mut(TILE)) {
        for (lane, y) in (0..LANES / C).zip(rows.clone()) {
            let mut at = grid.origin + y as isize * grid.strides[0] + left as isize * grid.strides[1];
            for column in columns.iter_mut() {
                column[lane * C..][..C].copy_from_slice(&grid.samples[at as usize..][..C]);
                at += grid.strides[1];
            }
        }
    }
}

/// Resizes some rows, each of which becomes a column of the result.
fn resize_rows<const C: usize>(grid: Grid, rows: Range<usize>, axis: &Axis) -> Vec<u8> {
    // Pillow adds up the steps. So far along, the whole result would not fit in its memory.
    const MOST_STEPS: usize = 1 << 24;
    let skipped = if axis.filter == Filter::Nearest && axis.window.start < MOST_STEPS { 0 } else { axis.window.start };
    let centres = std::iter::successors(Some((skipped as f64 + 0.5) * axis.scale), |at| Some(at + axis.scale));
    let mut centres = centres.skip(axis.window.start - skipped);

    let row_len = rows.len() * C;
    let mut result = vec![0; axis.window.len() * row_len];
    let firsts = axis.window.clone().step_by(axis.group_len());
    for (first, result) in firsts.zip(result.chunks_mut(axis.group_len() * row_len)) {
        let group = Group::new(axis, first..first + result.len() / row_len, &mut centres);
        // One more completes the last pair.
        let mut columns = vec![[0; LANES]; group.span.len() + 1];
        for top in rows.clone().step_by(LANES / C) {
            let block = top..rows.end.min(top + LANES / C);
            gather::<C>(grid, block.clone(), group.span.start, &mut columns[..group.span.len()]);
            for (taps, result) in group.taps.iter().zip(result.chunks_exact_mut(row_len)) {
                let column = weighted(&columns[taps.first..], &group.weights[taps.weights.clone()]);
                result[(top - rows.start) * C..][..block.len() * C].copy_from_slice(&column[..block.len() * C]);
            }
        }
    }
    result
}

/// The vertical axis and the horizontal one. Neither window is empty.
pub struct Resize(pub [Axis; 2]);

impl Resize {
    /// Pillow shrinks a very tall picture down its columns first.
    fn is_vertical_first(&self) -> bool {
        let [y, x] = &self.0;
        y.from > 100 * x.from && y.to < y.from
    }

    fn passes(&self) -> [&Axis; 2] {
        let [y, x] = &self.0;
        if self.is_vertical_first() { [y, x] } else { [x, y] }
    }

    /// The most heap that [`Self::apply`] takes, with its result.
    pub fn working_bytes(&self) -> usize {
        let [first, second] = self.passes();
        let (rows, columns) = (second.span(second.window.clone()).len(), first.window.len());
        3 * columns * (rows + second.window.len()) + first.scratch_bytes().max(second.scratch_bytes())
    }

    /// The windows' pixels, and whether they are transposed.
    pub fn apply(&self, grid: Grid) -> (Raster, bool) {
        let ([first, second], channels) = (self.passes(), grid.channels);
        let resize = if channels == 1 { resize_rows::<1> } else { resize_rows::<3> };
        let rows = second.span(second.window.clone());
        let half = resize(if self.is_vertical_first() { grid.transposed() } else { grid }, rows.clone(), first);
        let strides = [(rows.len() * channels) as isize, channels as isize];
        let half = Grid { samples: &half, channels, origin: -((rows.start * channels) as isize), strides };
        let samples = resize(half, 0..first.window.len(), second);
        (Raster { size: [second.window.len(), first.window.len()], channels, samples }, self.is_vertical_first())
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use image::metadata::Orientation;
    use image::{DynamicImage, GrayImage, RgbImage};
    use millrace_ir::heap;

    use super::*;

    fn plain_line(line: &[u8], to: usize, filter: Filter) -> Vec<u8> {
        let scale = line.len() as f64 / to as f64;
        if to == line.len() || filter == Filter::Nearest {
            let centres = std::iter::successors(Some(scale / 2.0), |at| Some(at + scale));
            return centres.take(to).map(|at| line[at as usize]).collect();
        }
        let (support, narrowing) = (filter.support() * scale.max(1.0), 1.0 / scale.max(1.0));
        let sample = |output: usize| {
            let centre = (output as f64 + 0.5) * scale;
            let inputs = (centre - support + 0.5) as usize..((centre + support + 0.5) as usize).min(line.len());
            let weight = |input: usize| filter.weight((input as f64 - centre + 0.5) * narrowing);
            let total: f64 = inputs.clone().map(weight).sum();
            let term = |input| (weight(input) / total * f64::from(1 << 22)).round() as i64 * i64::from(line[input]);
            ((inputs.map(term).sum::<i64>() + (1 << 21)) >> 22).clamp(0, 255) as u8
        };
        (0..to).map(sample).collect()
    }

    /// The whole of one channel, a line at a time.
    fn plain(mut rows: Vec<Vec<u8>>, [height, width]: [usize; 2], filter: Filter) -> Vec<Vec<u8>> {
        let across = |rows: Vec<Vec<u8>>, to| Vec::from_iter(rows.iter().map(|row| plain_line(row, to, filter)));
        let flipped =
            |rows: Vec<Vec<u8>>| (0..rows[0].len()).map(|x| rows.iter().map(|row| row[x]).collect()).collect();
        let down = |rows| flipped(across(flipped(rows), height));
        if rows.len() > 100 * rows[0].len() && height < rows.len() {
            rows = down(rows);
        }
        down(across(rows, width))
    }

    #[test]
    fn any_window_of_a_turned_picture_is_as_in_a_plain_resize() {
        for seed in 0..400 {
            let rng = &mut Rng::with_seed(seed);
            let mut size = || {
                let most = [[24, 24], [24, 24], [2, 400], [400, 2], [60, 5]][rng.usize(..5)];
                most.map(|most| rng.usize(1..=most))
            };
            let (stored, mut to, channels) = (size(), size(), if rng.bool() { 1 } else { 3 });
            // Black beside white makes the filters overshoot.
            let samples = (0..stored[0] * stored[1] * channels).map(|_| [0, 255, rng.u8(..)][rng.usize(..3)]);
            let raster = Raster { size: stored, channels, samples: samples.collect() };
            let (orientation, filter) = (Orientation::from_exif(rng.u8(1..=8)).unwrap(), FILTERS[rng.usize(..6)]);

            let ([height, width], samples) = (stored.map(|len| len as u32), raster.samples.clone());
            let mut upright: DynamicImage = match channels {
                1 => GrayImage::from_raw(width, height, samples).unwrap().into(),
                _ => RgbImage::from_raw(width, height, samples).unwrap().into(),
            };
            upright.apply_orientation(orientation);
            let from = [upright.height() as usize, upright.width() as usize];
            if let axis @ ..2 = rng.usize(..8) {
                to[axis] = from[axis];
            }
            let windows = to.map(|len| {
                let start = if rng.bool() { 0 } else { rng.usize(..len) };
                start..if rng.bool() { len } else { rng.usize(start..len) + 1 }
            });
            let resize = Resize([0, 1].map(|axis| Axis::new(from[axis], to[axis], windows[axis].clone(), filter)));
            let ((got, is_transposed), peak) = heap::measure_peak(|| resize.apply(raster.grid(orientation)));
            // The allocator rounds each block up.
            assert!(peak <= resize.working_bytes() + 256, "seed {seed} took {peak} bytes");

            let got = got.grid(Orientation::NoTransforms);
            let got = if is_transposed { got.transposed() } else { got };
            for channel in 0..channels {
                let rows = upright.as_bytes().chunks(from[1] * channels);
                let rows = rows.map(|row| row[channel..].iter().step_by(channels).copied().collect());
                for (y, want) in plain(rows.collect(), to, filter)[windows[0].clone()].iter().enumerate() {
                    let got = Vec::from_iter((0..windows[1].len()).map(|x| got.pixel(y, x)[channel]));
                    assert_eq!(got, want[windows[1].clone()], "seed {seed}, row {y}");
                }
            }
        }
    }
}
