//! `DeformConv`, whose taps each move by an offset of their own.

use millrace_ir::{DType, Dim, Result, Shape, ensure};

use super::{Conv, add_scaled, check_bias, eval_floats, read_groups};
use crate::number::Float;
use crate::pace::Pace;
use crate::pointwise::Built;
use crate::sampling::stencil::{Interpolation, Outside, PLACES, Stencils, check_axes};
use crate::shape::{batch_rows, check_shape};
use crate::window::{Window, WindowAxis};
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, with_float};

const OFFSETS: usize = 2;
const BIAS: usize = 3;
const MASK: usize = 4;

pub(super) struct DeformConv {
    conv: Conv,
    offset_groups: usize,
}

/// Where a tap of a window lies along one axis before it moves. Both count in row-major order.
fn resting_position(axes: &[WindowAxis], axis: usize, window: usize, tap: usize) -> i64 {
    let (window, tap) =
        axes[axis + 1..].iter().fold((window, tap), |(w, t), inner| (w / inner.output, t / inner.kernel));
    let WindowAxis { output, kernel, stride, dilation, pad_before, .. } = axes[axis];
    (window % output * stride + tap % kernel * dilation) as i64 - pad_before as i64
}

impl DeformConv {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let window = Window::read(attributes, &["dilations", "kernel_shape", "pads", "strides"])?;
        let conv = Conv { window, groups: read_groups(attributes)? };
        Ok(Box::new(Self { conv, offset_groups: attributes.count_or("offset_group", 1)? }))
    }

    fn convolve<T: Float>(&self, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let (offsets, mask) = (operands.numbers::<T>(OFFSETS)?, operands.optional_numbers::<T>(MASK));
        eval_floats(operands, BIAS, result, |terms, to: &mut [T], pace: &mut Pace<'_>| {
            let (sizes, kernel) = (&terms.image_shape[2..], &terms.weights_shape[2..]);
            let axes = self.conv.window.axes(sizes, kernel)?;
            let windows: usize = axes.iter().map(|axis| axis.output).product();
            terms.fill_with_bias(to, windows);
            if terms.weights.is_empty() {
                return Ok(());
            }
            let (plane, taps) = (sizes.iter().product::<usize>(), kernel.iter().product::<usize>());
            let (channels, maps, depth) = (terms.image_shape[1], terms.weights_shape[0], terms.weights_shape[1]);
            let (moved_together, group_maps) = (channels / self.offset_groups, maps / self.conv.groups);
            let (mut stencils, mut seen) = (Stencils::new(Interpolation::Linear, Outside::Zeros), [T::ZERO; PLACES]);
            // A field is the offsets of one tap, for one group of one sample's channels.
            for field in 0..terms.image_shape[0] * self.offset_groups * taps {
                let (first_plane, tap) = (field / taps * moved_together, field % taps);
                for first in (0..windows).step_by(PLACES) {
                    let run = first..windows.min(first + PLACES);
                    stencils.clear();
                    for window in run.clone() {
                        let scale = mask.as_ref().map_or(T::ONE, |mask| mask[field * windows + window]);
                        stencils.add(sizes, scale, |axis| {
                            let offset = offsets[(field * axes.len() + axis) * windows + window];
                            T::from_i64(resting_position(&axes, axis, window, tap)) + offset
                        });
                    }
                    for index in first_plane..first_plane + moved_together {
                        stencils.sample(&terms.image[index * plane..], &mut seen);
                        let (sample, group) = (index / channels, index % channels / depth);
                        for map in group * group_maps..(group + 1) * group_maps {
                            let weight = terms.weights[(map * depth + index % depth) * taps + tap];
                            add_scaled(&mut to[(sample * maps + map) * windows..][run.clone()], &seen, weight);
                        }
                        pace.spend(stencils.work() + group_maps * run.len())?;
                    }
                }
            }
            Ok(())
        })
    }
}

impl Operator for DeformConv {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let dtype = operands.exactly(OFFSETS, operands.exactly(1, operands.float(0)?)?)?;
        [BIAS, MASK].into_iter().try_for_each(|index| operands.optional_exactly(index, dtype))?;
        Ok(vec![dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (image, weights, groups) = (operands.shape(0)?, operands.shape(1)?, self.offset_groups);
        let shape = self.conv.shape(image, weights)?;
        check_axes(shape.len() - 2)?;
        check_bias(operands, BIAS, &shape[1])?;
        let divides = image[1].size().is_none_or(|channels| channels.is_multiple_of(groups));
        ensure!(divides, "{} channels do not divide into {groups} offset groups", image[1]);
        let fields = Dim::product(&weights[2..]) * groups;
        for (index, each) in [(OFFSETS, shape.len() - 2), (MASK, 1)].into_iter().filter(|it| operands.has(it.0)) {
            check_shape(operands, index, &[&shape[..1], &[&fields * each], &shape[2..]].concat())?;
        }
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => self.convolve::<T>(operands, &mut results[0]))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        batch_rows(operands, &[0, OFFSETS, MASK])
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::testing::*;

    #[test]
    fn taps_that_stay_give_a_plain_convolution() {
        let with =
            |name| Op::new(name).with("group", 2).with("pads", vec![1i64, 0, 0, 1]).with("strides", vec![2i64, 1]);
        let (image, weights) = (counting(&[2, 4, 3, 3]), counting(&[4, 2, 2, 2]));
        let plain = crate::evaluate(&with("Conv"), &[Some(image.view()), Some(weights.view())]).unwrap();
        let offsets = floats(&[2, 32, 2, 3], &[0.; 384]);
        check([case(with("DeformConv").with("offset_group", 4), [image, weights, offsets]).gives([plain])]);
    }

    #[test]
    fn taps_move_and_are_masked() {
        let deform = |offsets: &[f32]| {
            let (offsets, mask) = (floats(&[1, offsets.len() / 2, 1, 2], offsets), floats(&[1, 1, 1, 2], &[1., 4.]));
            let operands =
                [floats(&[1, 1, 1, 2], &[2., 6.]), floats(&[1; 4], &[1.]), offsets, floats(&[1], &[10.]), mask];
            case(Op::new("DeformConv"), operands)
        };
        check([
            deform(&[0., 0., 0.25, 0.5]).gives([floats(&[1, 1, 1, 2], &[13., 22.])]),
            deform(&[-0.5, 1e30, 0., 0.]).gives([floats(&[1, 1, 1, 2], &[11., 10.])]),
            deform(&[0., 0.]).fails("must have [1, 2, 1, 2]"),
        ]);
    }
}
