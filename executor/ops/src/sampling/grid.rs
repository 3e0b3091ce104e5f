//! `GridSample` and `AffineGrid`. A grid's coordinates run from -1 to 1, and list the last axis first.

use millrace_ir::{DType, Dim, Result, Shape, ensure};

use super::stencil::{Interpolation, Outside, PLACES, Stencils, check_axes};
use crate::number::Float;
use crate::pace::Pace;
use crate::pointwise::Built;
use crate::shape::{batch_rows, check_shape, listed_sizes, ranked};
use crate::window::spatial;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, with_float, with_width};

pub(super) struct GridSample {
    interpolation: Interpolation,
    outside: Outside,
    align_corners: bool,
}

impl GridSample {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        use {Interpolation::*, Outside::*};
        let align_corners = attributes.flag("align_corners", false)?;
        let reflection = if align_corners { CentreReflection } else { EdgeReflection };
        let paddings = [("zeros", Zeros), ("border", Border), ("reflection", reflection)];
        Ok(Box::new(Self {
            interpolation: attributes.choice("mode", &[("linear", Linear), ("nearest", Nearest), ("cubic", Cubic)])?,
            outside: attributes.choice("padding_mode", &paddings)?,
            align_corners,
        }))
    }

    fn position<T: Float>(&self, coordinate: T, size: usize) -> T {
        let (size, half) = (T::from_u64(size as u64), T::from_f64(0.5));
        match self.align_corners {
            true => (coordinate + T::ONE) * half * (size - T::ONE),
            false => ((coordinate + T::ONE) * size - T::ONE) * half,
        }
    }

    /// Hands `read` each run of places with each plane of its image, and the part of the result that those give.
    fn for_each_run<T: Float, E>(
        &self,
        operands: &Inputs<'_>,
        image: &[E],
        to: &mut [E],
        read: impl Fn(&Stencils<T>, &[E], &mut [E]),
    ) -> Result<()> {
        let (shape, grid) = (operands.get(0)?.shape, operands.numbers::<T>(1)?);
        let (channels, sizes) = (shape[1], &shape[2..]);
        let (axes, plane, places) = (sizes.len(), sizes.iter().product::<usize>(), to.len() / shape[0] / channels);
        let (mut stencils, mut pace) = (Stencils::new(self.interpolation, self.outside), Pace::new(operands));
        for (sample, grid) in grid.chunks_exact(places * axes).enumerate() {
            for (first, run) in (0..).step_by(PLACES).zip(grid.chunks(PLACES * axes)) {
                stencils.clear();
                for place in run.chunks_exact(axes) {
                    stencils.add(sizes, T::ONE, |axis| self.position(place[axes - 1 - axis], sizes[axis]));
                }
                for index in sample * channels..(sample + 1) * channels {
                    read(&stencils, &image[index * plane..], &mut to[index * places + first..]);
                    pace.spend(stencils.work())?;
                }
            }
        }
        Ok(())
    }

    fn interpolate<T: Float>(&self, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        result.compute(|to| self.for_each_run(operands, &operands.numbers::<T>(0)?, to, Stencils::<T>::sample))
    }

    /// The nearest pixel is copied, so that it may be of any type.
    fn copy<T: Float, E: Clone + Default>(&self, operands: &Inputs<'_>, image: &[E], to: &mut [E]) -> Result<()> {
        self.for_each_run(operands, image, to, |stencils: &Stencils<T>, plane, to| {
            for (to, pixel) in to.iter_mut().zip(stencils.first_pixels()) {
                *to = pixel.map_or_else(E::default, |pixel| plane[pixel].clone());
            }
        })
    }
}

impl Operator for GridSample {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.float(1)?;
        Ok(vec![if self.interpolation == Interpolation::Nearest { operands.get(0)? } else { operands.number(0)? }])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let image = operands.shape(0)?;
        let axes = spatial(image)?.len();
        check_axes(axes)?;
        check_shape(operands, 1, &[&image[..1], &vec![Dim::Unknown; axes], &[axes.into()]].concat())?;
        Ok(vec![[&image[..2], &operands.shape(1)?[1..=axes]].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (image, grid, result) = (operands.get(0)?, operands.get(1)?, &mut results[0]);
        if self.interpolation == Interpolation::Nearest {
            return with_float!(grid.dtype, T => with_width!(image.dtype, E => {
                self.copy::<T, E>(operands, image.data(), result.data()?)
            }));
        }
        match image.dtype.is_integer() || [image.dtype, grid.dtype].contains(&DType::F64) {
            true => self.interpolate::<f64>(operands, result),
            false => self.interpolate::<f32>(operands, result),
        }
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        batch_rows(operands, &[0, 1])
    }
}

pub(super) struct AffineGrid {
    align_corners: bool,
}

impl AffineGrid {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self { align_corners: attributes.flag("align_corners", false)? }))
    }

    fn coordinate(&self, at: usize, size: usize) -> f64 {
        match self.align_corners {
            true if size == 1 => -1.0,
            true => 2.0 * at as f64 / (size - 1) as f64 - 1.0,
            false => (2 * at + 1) as f64 / size as f64 - 1.0,
        }
    }

    fn fill<T: Float>(&self, matrices: &[f64], sizes: &[usize], to: &mut [T]) {
        let axes = sizes.len();
        for (mut rest, to) in to.chunks_exact_mut(axes).enumerate() {
            let mut point = [1.0; 4];
            for (coordinate, &size) in point.iter_mut().zip(sizes.iter().rev()) {
                (*coordinate, rest) = (self.coordinate(rest % size, size), rest / size);
            }
            for (to, row) in to.iter_mut().zip(matrices[rest * axes * (axes + 1)..].chunks_exact(axes + 1)) {
                *to = T::from_f64(row.iter().zip(point).map(|(factor, coordinate)| factor * coordinate).sum());
            }
        }
    }
}

impl Operator for AffineGrid {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(1, DType::I64)?;
        Ok(vec![operands.float(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let ([batch, ..], size) = (ranked::<3>(operands, 0)?, listed_sizes(operands, 1)?);
        ensure!(matches!(size.len(), 4 | 5), "input 1 has {} sizes, but must have 4 or 5", size.len());
        let axes = size.len() - 2;
        check_shape(operands, 0, &[size[0].clone(), axes.into(), (axes + 1).into()])?;
        Ok(vec![[&[batch], &size[2..], &[axes.into()]].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (shape, matrices) = (results[0].shape()?, operands.numbers::<f64>(0)?);
        with_float!(results[0].dtype(), T => results[0].compute::<T>(|to| {
            self.fill(&matrices, &shape[1..shape.len() - 1], to);
            Ok(())
        }))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::testing::*;

    #[test]
    fn each_mode_and_padding_along_one_axis() {
        let sample = |mode, padding, corners: i64, grid: [f32; 3], expected: [f32; 3]| {
            let op = Op::new("GridSample").with("mode", mode).with("padding_mode", padding);
            let operands = [floats(&[1, 1, 4], &[1., 2., 4., 8.]), floats(&[1, 3, 1], &grid)];
            case(op.with("align_corners", corners), operands).gives([floats(&[1, 1, 3], &expected)])
        };
        check([
            sample("linear", "zeros", 0, [-1., 0., f32::INFINITY], [0.5, 3., 0.]),
            sample("linear", "zeros", 1, [-1., 0., f32::NAN], [1., 3., f32::NAN]),
            sample("linear", "border", 0, [-9., 0.5, f32::INFINITY], [1., 6., 8.]),
            sample("linear", "reflection", 0, [-1.5, 1.5, 4.], [1.5, 6., 3.]),
            sample("linear", "reflection", 1, [-2., 5. / 3., 3.], [3., 4., 1.]),
            sample("nearest", "zeros", 0, [0., 0.5, 1.], [4., 4., 0.]),
            sample("cubic", "zeros", 0, [-0.25, 0., -1.5], [2., 2.71875, -0.09375]),
        ]);
    }

    #[test]
    fn the_last_axis_comes_first() {
        let op = || Op::new("GridSample").with("align_corners", 1);
        let grid = || floats(&[1, 1, 2, 2], &[1., -1., 0., 0.]);
        let letters = words("a b c d").reshaped(vec![1, 1, 2, 2]).unwrap();
        let picked = words("b a").reshaped(vec![1, 1, 1, 2]).unwrap();
        check([
            case(op(), [counting(&[1, 2, 2, 2]), grid()]).gives([floats(&[1, 2, 1, 2], &[1., 1.5, 5., 5.5])]),
            case(op(), [ints(&[1, 1, 2, 2], &[0, 1, 2, 3]), grid()]).gives([ints(&[1, 1, 1, 2], &[1, 1])]),
            case(op().with("mode", "nearest"), [letters, grid()]).gives([picked]),
            case(op(), [counting(&[2, 1, 2, 2]), grid()]).fails("must have [2, ?, ?, 2]"),
        ]);
    }

    #[test]
    fn affine_grids() {
        let grid = |corners: i64, size| {
            let matrix = floats(&[1, 2, 3], &[2., 0., 1., 0., 1., 0.]);
            case(Op::new("AffineGrid").with("align_corners", corners), [matrix, list(size)])
        };
        check([
            grid(0, &[1, 9, 1, 2]).gives([floats(&[1, 1, 2, 2], &[0., 0., 2., 0.])]),
            grid(1, &[1, 9, 2, 2]).gives([floats(&[1, 2, 2, 2], &[-1., -1., 3., -1., -1., 1., 3., 1.])]),
            grid(0, &[1, 9, 2, 2, 2]).fails("must have [1, 3, 4]"),
        ]);
    }
}
