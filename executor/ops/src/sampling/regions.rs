//! Pooling of regions of interest to a fixed number of bins.

use std::ops::Range;

use millrace_ir::heap::Collect;
use millrace_ir::{DType, Dim, Result, Shape, bail, ensure};

use crate::number::Float;
use crate::pace::Pace;
use crate::pointwise::Built;
use crate::shape::{check_shape, ranked};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, with_float};

/// The most samples along one side of a region. No feature map comes near it, and it bounds the work of one bin.
const MAX_SAMPLES: usize = 1 << 14;

/// The result's shape, for regions that are rows of `columns` numbers.
fn pooled_shape(operands: &Facts<'_>, columns: usize, bins: [usize; 2]) -> Result<Shape> {
    let [_, channels, ..] = ranked::<4>(operands, 0)?;
    check_shape(operands, 1, &[Dim::Unknown, columns.into()])?;
    Ok(vec![operands.shape(1)?[0].clone(), channels, bins[0].into(), bins[1].into()])
}

/// Each channel of the image that a region names.
fn planes<'a, T>(images: &'a [T], shape: &[usize], index: i64) -> Result<impl Iterator<Item = &'a [T]>> {
    let (count, channels, plane) = (shape[0], shape[1], shape[2] * shape[3]);
    ensure!((0..count as i64).contains(&index), "batch index {index} is out of range for {count} images");
    Ok((0..channels).map(move |channel| &images[(index as usize * channels + channel) * plane..][..plane]))
}

/// The two pixels around a sample along one axis, with their weights. `None` for a sample outside the image.
type Sample<T> = Option<[(usize, T); 2]>;

pub(super) struct RoiAlign {
    bins: [usize; 2],
    /// Along each side of a bin, or 0 for about one a pixel.
    samples: usize,
    scale: f32,
    half_pixel: bool,
    takes_max: bool,
}

impl RoiAlign {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let samples = attributes.int_or("sampling_ratio", 0)?;
        ensure!(samples >= 0, "attribute 'sampling_ratio' is {samples}, but cannot be negative");
        let coordinates = [("half_pixel", true), ("output_half_pixel", false)];
        Ok(Box::new(Self {
            bins: [attributes.count_or("output_height", 1)?, attributes.count_or("output_width", 1)?],
            samples: samples as usize,
            scale: attributes.float_or("spatial_scale", 1.0)?,
            half_pixel: attributes.choice("coordinate_transformation_mode", &coordinates)?,
            takes_max: attributes.choice("mode", &[("avg", false), ("max", true)])?,
        }))
    }

    /// The samples along one side of a region, bin after bin.
    fn side<T: Float>(&self, edges: [T; 2], bins: usize, size: usize) -> Result<Vec<Sample<T>>> {
        let (number, half) = (|count: usize| T::from_u64(count as u64), T::from_f64(0.5));
        let shift = if self.half_pixel { half } else { T::ZERO };
        let [start, end] = edges.map(|edge| edge * T::from_f64(self.scale.into()) - shift);
        let bin = if self.half_pixel { end - start } else { (end - start).max(T::ONE) } / number(bins);
        let each = if self.samples > 0 { self.samples } else { bin.as_f64().ceil() as usize };
        let count = each.saturating_mul(bins);
        ensure!(count <= MAX_SAMPLES, "a region from {start} to {end} needs over {MAX_SAMPLES} samples a side");
        let sample = |index: usize| {
            let at = start + number(index / each) * bin + (number(index % each) + half) * bin / number(each);
            (size > 0 && at >= -T::ONE && at <= number(size)).then(|| {
                let at = at.max(T::ZERO).min(number(size - 1));
                let low = (at.as_f64() as usize).min(size - 1);
                [(low, T::ONE - (at - number(low))), ((low + 1).min(size - 1), at - number(low))]
            })
        };
        Ok((0..count).map(sample).collect_reserved())
    }

    fn pool<T: Float>(&self, plane: &[T], width: usize, rows: &[Sample<T>], columns: &[Sample<T>]) -> T {
        let terms = rows.iter().flat_map(|row| {
            columns.iter().map(move |column| {
                let Some(([top, bottom], [left, right])) = row.zip(*column) else { return [T::ZERO; 4] };
                let corners = [(top, left), (top, right), (bottom, left), (bottom, right)];
                corners.map(|(y, x)| y.1 * x.1 * plane[y.0 * width + x.0])
            })
        });
        // ONNX's runtimes take the greatest weighted corner, not the greatest interpolated sample.
        match self.takes_max {
            true => terms.flatten().reduce(T::greatest).unwrap_or(T::ZERO),
            false => {
                let count = T::from_u64((rows.len() * columns.len()).max(1) as u64);
                terms.map(|[a, b, c, d]| a + b + c + d).fold(T::ZERO, T::plus) / count
            }
        }
    }

    fn align<T: Float>(&self, operands: &Inputs<'_>, to: &mut [T]) -> Result<()> {
        let (shape, images, boxes) = (operands.get(0)?.shape, operands.numbers::<T>(0)?, operands.numbers::<T>(1)?);
        let ([high, wide], mut pace) = (self.bins, Pace::new(operands));
        let mut pooled = to.chunks_exact_mut(high * wide);
        for (&[left, top, right, bottom], &index) in boxes.as_chunks().0.iter().zip(&*operands.numbers::<i64>(2)?) {
            let (rows, columns) =
                (self.side([top, bottom], high, shape[2])?, self.side([left, right], wide, shape[3])?);
            let (down, across) = (rows.len() / high, columns.len() / wide);
            pace.spend(rows.len() + columns.len())?;
            for (plane, to) in planes(&images, shape, index)?.zip(&mut pooled) {
                for (bin, to) in to.iter_mut().enumerate() {
                    pace.spend(8 * down * across)?;
                    let (rows, columns) =
                        (&rows[bin / wide * down..][..down], &columns[bin % wide * across..][..across]);
                    *to = self.pool(plane, shape[3], rows, columns);
                }
            }
        }
        Ok(())
    }
}

impl Operator for RoiAlign {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.index(2)?;
        Ok(vec![operands.exactly(1, operands.float(0)?)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = pooled_shape(operands, 4, self.bins)?;
        check_shape(operands, 2, &shape[..1])?;
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => results[0].compute::<T>(|to| self.align(operands, to)))
    }
}

pub(super) struct MaxRoiPool {
    bins: [usize; 2],
    scale: f32,
}

impl MaxRoiPool {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let [high @ 1..=i64::MAX, wide @ 1..=i64::MAX] = attributes.required("pooled_shape", Attributes::ints)?[..]
        else {
            bail!("attribute 'pooled_shape' must hold two positive sizes");
        };
        Ok(Box::new(Self { bins: [high as usize, wide as usize], scale: attributes.float_or("spatial_scale", 1.0)? }))
    }

    /// The pixels of one bin along one side of a region, whose edges are both inside it.
    fn span(&self, edges: [f32; 2], bin: usize, bins: usize, size: usize) -> Range<usize> {
        let [start, end] = edges.map(|edge| (edge * self.scale).round());
        let each = (end - start + 1.0).max(1.0) / bins as f32;
        let pixel = |offset: f32| ((start + offset) as usize).min(size);
        pixel((bin as f32 * each).floor())..pixel(((bin + 1) as f32 * each).ceil())
    }

    fn pool<T: Float>(&self, operands: &Inputs<'_>, to: &mut [T]) -> Result<()> {
        let (shape, images) = (operands.get(0)?.shape, operands.numbers::<T>(0)?);
        let ([high, wide], mut pace) = (self.bins, Pace::new(operands));
        let mut pooled = to.chunks_exact_mut(high * wide);
        for &[index, left, top, right, bottom] in operands.numbers::<f32>(1)?.as_chunks().0 {
            for (plane, to) in planes(&images, shape, index as i64)?.zip(&mut pooled) {
                for (bin, to) in to.iter_mut().enumerate() {
                    let columns = self.span([left, right], bin % wide, wide, shape[3]);
                    let rows =
                        self.span([top, bottom], bin / wide, high, if columns.is_empty() { 0 } else { shape[2] });
                    pace.spend(rows.len() * columns.len())?;
                    let pixels = rows.flat_map(|row| &plane[row * shape[3]..][columns.clone()]);
                    *to = pixels.copied().reduce(T::greatest).unwrap_or(T::ZERO);
                }
            }
        }
        Ok(())
    }
}

impl Operator for MaxRoiPool {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.exactly(1, operands.float(0)?)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![pooled_shape(operands, 5, self.bins)?])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => results[0].compute::<T>(|to| self.pool(operands, to)))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::testing::*;

    #[test]
    fn regions_are_aligned() {
        let op = || Op::new("RoiAlign").with("output_width", 2);
        let align =
            |op, edges: [f32; 4], index| case(op, [counting(&[2, 1, 2, 4]), floats(&[1, 4], &edges), list(&[index])]);
        let pair = |a, b| [floats(&[1, 1, 1, 2], &[a, b])];
        let unshifted = op().with("coordinate_transformation_mode", "output_half_pixel").with("sampling_ratio", 1);
        check([
            align(op(), [0., 0., 4., 2.], 0).gives(pair(2.5, 4.5)),
            align(op().with("spatial_scale", 0.5f32), [0., 0., 8., 4.], 1).gives(pair(10.5, 12.5)),
            align(op().with("mode", "max"), [0., 0., 4., 2.], 0).gives(pair(5., 7.)),
            align(unshifted, [1., 0., 1., 0.], 0).gives(pair(3.25, 3.75)),
            align(op(), [2., 0., 10., 1.], 0).gives(pair(2., 0.)),
            align(op(), [3., 1., 0., 0.], 0).gives(pair(0., 0.)),
            align(op(), [0., 0., 1e30, 1.], 0).fails("samples a side"),
            align(op(), [0.; 4], 2).fails("batch index 2 is out of range"),
            align(op().with("output_height", 0), [0.; 4], 0).fails("'output_height'"),
        ]);
    }

    #[test]
    fn regions_are_pooled() {
        let pool = |row: [f32; 5]| {
            let op = Op::new("MaxRoiPool").with("pooled_shape", vec![1i64, 2]);
            case(op, [counting(&[2, 1, 2, 4]), floats(&[1, 5], &row)])
        };
        check([
            pool([1., 0., 0., 2., 0.]).gives([floats(&[1, 1, 1, 2], &[9., 10.])]),
            pool([0., 2., -5., 9., 5.]).gives([floats(&[1, 1, 1, 2], &[7., 0.])]),
            pool([-1., 0., 0., 0., 0.]).fails("batch index -1"),
        ]);
    }
}
