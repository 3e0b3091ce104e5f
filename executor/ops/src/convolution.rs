//! Convolutions over any number of spatial axes.

mod causal;
mod columns;
mod deformable;
mod quantized;
mod sweep;

use millrace_ir::heap;
use millrace_ir::{DType, Dim, Result, Shape, ensure, show_shape};

use self::sweep::Sweep;
use crate::number::Number;
use crate::pace::Pace;
use crate::window::{TransposedWindow, Window, spatial};
use crate::{Attributes, Definition, Facts, Inferred, Inputs, Operator, Output, Types, operations, with_float};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("CausalConvWithState", (2, 4), causal::CausalConv::build),
    Definition::new("Col2Im", (3, 3), columns::build),
    Definition::new("Conv", (2, 3), |attributes| Ok(Box::new(Conv::read(attributes)?))),
    Definition::new("ConvInteger", (2, 4), |attributes| Ok(Box::new(quantized::ConvInteger(Conv::read(attributes)?)))),
    Definition::new("ConvTranspose", (2, 3), |attributes| {
        Ok(Box::new(ConvTranspose { window: TransposedWindow::read(attributes)?, groups: read_groups(attributes)? }))
    }),
    Definition::new("DeformConv", (3, 5), deformable::DeformConv::build),
    Definition::new("QLinearConv", (8, 9), |attributes| Ok(Box::new(quantized::QLinearConv(Conv::read(attributes)?)))),
];

fn read_groups(attributes: &mut Attributes<'_>) -> Result<usize> {
    let groups = attributes.int_or("group", 1)?;
    ensure!(groups > 0, "attribute 'group' is {groups}, but must be positive");
    Ok(groups as usize)
}

fn float_types(operands: &Types<'_>) -> Result<Vec<DType>> {
    let dtype = operands.exactly(1, operands.float(0)?)?;
    operands.optional_exactly(2, dtype)?;
    Ok(vec![dtype])
}

fn check_channels(image: &[Dim], weights: &[Dim], expected: &Dim, groups: usize) -> Result<()> {
    let (channels, shown) = (&image[1], show_shape(weights));
    let divides = weights[0].size().is_none_or(|size| size.is_multiple_of(groups));
    ensure!(divides, "weights {shown} do not divide into {groups} groups");
    ensure!(!expected.is_unknown() || weights[1].known().is_none(), "{groups} groups have too many channels");
    ensure!(!channels.differs(expected), "the input has {channels} channels, but weights {shown} take {expected}");
    Ok(())
}

fn check_bias(operands: &Facts<'_>, index: usize, maps: &Dim) -> Result<()> {
    let Some(bias) = operands.optional(index) else { return Ok(()) };
    let fits = matches!(bias.shape, [size] if !size.differs(maps));
    ensure!(fits, "the bias has shape {}, but there are {maps} output channels", show_shape(bias.shape));
    Ok(())
}

/// The operands of one convolution, in the type that it sums in.
struct Terms<'a, T> {
    image: &'a [T],
    weights: &'a [T],
    bias: Option<&'a [T]>,
    image_shape: &'a [usize],
    weights_shape: &'a [usize],
}

impl<T: Number> Terms<'_, T> {
    fn fill_with_bias(&self, result: &mut [T], plane: usize) {
        match self.bias {
            Some(bias) => result.chunks_exact_mut(plane).zip(bias.iter().cycle()).for_each(|(to, &bias)| to.fill(bias)),
            None => result.fill(T::ZERO),
        }
    }
}

/// Hands `convolve` the operands of a float convolution, whose bias is operand `bias`, and its result.
fn eval_floats<T: Number>(
    operands: &Inputs<'_>,
    bias: usize,
    result: &mut Output<'_>,
    convolve: impl FnOnce(&Terms<'_, T>, &mut [T], &mut Pace<'_>) -> Result<()>,
) -> Result<()> {
    let terms = Terms {
        image: &operands.numbers(0)?,
        weights: &operands.numbers(1)?,
        bias: None,
        image_shape: operands.get(0)?.shape,
        weights_shape: operands.get(1)?.shape,
    };
    let bias = operands.optional_numbers(bias);
    result.compute(|result| convolve(&Terms { bias: bias.as_deref(), ..terms }, result, &mut Pace::new(operands)))
}

fn add_scaled<T: Number>(sums: &mut [T], values: &[T], weight: T) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = sum.plus(value.times(weight)));
}

struct Conv {
    window: Window,
    groups: usize,
}

impl Conv {
    fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        Ok(Self { window: Window::read(attributes, Window::CONVOLUTION)?, groups: read_groups(attributes)? })
    }

    fn shape(&self, image: &[Dim], weights: &[Dim]) -> Result<Shape> {
        let output = self.window.output(spatial(image)?, spatial(weights)?)?;
        check_channels(image, weights, &(&weights[1] * self.groups), self.groups)?;
        Ok([vec![image[0].clone(), weights[0].clone()], output].concat())
    }

    /// For each tap, copies what it sees of a channel into one contiguous plane, and adds that to the group's maps.
    fn convolve<T: Number>(&self, terms: &Terms<'_, T>, result: &mut [T], pace: &mut Pace<'_>) -> Result<()> {
        let sweep = Sweep::of(&self.window.axes(&terms.image_shape[2..], &terms.weights_shape[2..])?);
        let (plane, image_plane) = (sweep.window_count(), sweep.image_len());
        terms.fill_with_bias(result, plane);
        if terms.weights.is_empty() {
            return Ok(());
        }
        let (maps, channels, taps) = (terms.weights_shape[0] / self.groups, terms.weights_shape[1], sweep.tap_count());
        let mut seen = heap::filled(T::ZERO, plane);
        for tap in 0..taps {
            let runs = sweep.runs(tap);
            seen.fill(T::ZERO);
            for (index, result) in result.chunks_exact_mut(maps * plane).enumerate() {
                let weights = &terms.weights[index % self.groups * maps * channels * taps..];
                for channel in 0..channels {
                    runs.gather(&terms.image[(index * channels + channel) * image_plane..], &mut seen);
                    for (map, sums) in result.chunks_exact_mut(plane).enumerate() {
                        add_scaled(sums, &seen, weights[(map * channels + channel) * taps + tap]);
                    }
                    pace.spend(result.len())?;
                }
            }
        }
        Ok(())
    }
}

impl Operator for Conv {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        float_types(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = self.shape(operands.shape(0)?, operands.shape(1)?)?;
        check_bias(operands, 2, &shape[1])?;
        Ok(vec![shape])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => {
            eval_floats::<T>(operands, 2, &mut results[0], |terms, result, pace| self.convolve(terms, result, pace))
        })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        operands.constant_from(1).into()
    }

    fn operations(&self, operands: &Inputs<'_>, result: &[usize]) -> u64 {
        operations::convolution(result, operations::shape(operands, 1))
    }
}

struct ConvTranspose {
    window: TransposedWindow,
    groups: usize,
}

impl ConvTranspose {
    /// For each tap and map, sums the group's channels into one contiguous plane, and spreads that over the map.
    fn convolve<T: Number>(&self, terms: &Terms<'_, T>, result: &mut [T], pace: &mut Pace<'_>) -> Result<()> {
        let sweep = Sweep::transposed(self.window.axes(&terms.image_shape[2..], &terms.weights_shape[2..])?);
        let (plane, result_plane) = (sweep.window_count(), sweep.image_len());
        terms.fill_with_bias(result, result_plane);
        if terms.image.is_empty() {
            return Ok(());
        }
        let (channels, maps, taps) = (terms.weights_shape[0] / self.groups, terms.weights_shape[1], sweep.tap_count());
        let mut sums = heap::filled(T::ZERO, plane);
        for tap in 0..taps {
            let runs = sweep.runs(tap);
            let groups = terms.image.chunks_exact(channels * plane).zip(result.chunks_exact_mut(maps * result_plane));
            for (index, (image, result)) in groups.enumerate() {
                let weights = &terms.weights[index % self.groups * channels * maps * taps..];
                for (map, result) in result.chunks_exact_mut(result_plane).enumerate() {
                    sums.fill(T::ZERO);
                    for (channel, values) in image.chunks_exact(plane).enumerate() {
                        add_scaled(&mut sums, values, weights[(channel * maps + map) * taps + tap]);
                    }
                    runs.scatter_add(&sums, result);
                    pace.spend(image.len())?;
                }
            }
        }
        Ok(())
    }
}

impl Operator for ConvTranspose {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        float_types(operands)
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let (image, weights) = (operands.shape(0)?, operands.shape(1)?);
        let output = self.window.output(spatial(image)?, spatial(weights)?)?;
        let maps = &weights[1] * self.groups;
        check_channels(image, weights, &weights[0], self.groups)?;
        check_bias(operands, 2, &maps)?;
        Ok(vec![[vec![image[0].clone(), maps], output].concat()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => {
            eval_floats::<T>(operands, 2, &mut results[0], |terms, result, pace| self.convolve(terms, result, pace))
        })
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        operands.constant_from(1).into()
    }

    fn operations(&self, operands: &Inputs<'_>, _: &[usize]) -> u64 {
        operations::convolution(operations::shape(operands, 0), operations::shape(operands, 1))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{DType, Op, Tensor};

    use crate::testing::{case, cast, check, counting, floats, ints};

    fn ones(shape: &[usize]) -> Tensor {
        floats(shape, &vec![1.0; shape.iter().product()])
    }

    #[test]
    fn conv() {
        let conv = || Op::new("Conv");
        let half = |tensor: Tensor| cast(&tensor, DType::F16);
        check([
            case(conv(), [counting(&[1, 1, 3, 3]), floats(&[1, 1, 2, 2], &[1., 0., 0., 2.]), floats(&[1], &[10.])])
                .gives([floats(&[1, 1, 2, 2], &[18., 21., 27., 30.])]),
            case(
                conv().with("pads", vec![1i64; 4]).with("strides", vec![2i64, 2]),
                [counting(&[1, 1, 3, 3]), ones(&[1, 1, 3, 3])],
            )
            .gives([floats(&[1, 1, 2, 2], &[8., 12., 20., 24.])]),
            case(conv().with("dilations", vec![2i64]), [counting(&[2, 2, 3]), counting(&[1, 2, 2])])
                .gives([floats(&[2, 1, 1], &[23., 59.])]),
            case(conv().with("group", 2), [counting(&[2, 2, 1]), floats(&[4, 1, 1], &[1., 2., 3., 4.])])
                .gives([floats(&[2, 4, 1], &[0., 0., 3., 4., 2., 4., 9., 12.])]),
            case(conv().with("auto_pad", "SAME_LOWER"), [counting(&[1, 1, 3]), ones(&[1, 1, 2])].map(half))
                .gives([half(floats(&[1, 1, 3], &[0., 1., 3.]))]),
            case(conv(), [counting(&[1, 1, 2, 2, 2]), ones(&[1, 1, 2, 1, 2])])
                .gives([floats(&[1, 1, 1, 2, 1], &[10., 18.])]),
            case(conv(), [ones(&[1, 0, 2]), ones(&[1, 0, 1]), floats(&[1], &[7.])])
                .gives([floats(&[1, 1, 2], &[7., 7.])]),
            case(conv().with("pads", vec![1i64, 1]), [ones(&[1, 1, 0]), ones(&[1, 1, 2])])
                .gives([floats(&[1, 1, 1], &[0.])]),
            case(conv(), [ones(&[0, 1, 2]), ones(&[3, 1, 1])]).gives([ones(&[0, 3, 2])]),
            case(conv(), [ones(&[1, 2, 2]), ones(&[1, 3, 1])]).fails("has 2 channels"),
            case(conv().with("group", 2), [ones(&[1, 2, 2]), ones(&[3, 1, 1])]).fails("into 2 groups"),
            case(conv().with("group", i64::MAX), [ones(&[1, 2, 2]), ones(&[0, 2, 1])]).fails("too many channels"),
            case(conv().with("group", 0), [ones(&[1, 1, 1]), ones(&[1, 1, 1])]).fails("must be positive"),
            case(conv(), [ones(&[1, 1, 2]), ones(&[1, 1, 1]), ones(&[2])]).fails("the bias has shape [2]"),
            case(conv(), [ones(&[1, 1]), ones(&[1, 1])]).fails("spatial axis"),
            case(conv(), [ones(&[1, 1, 2]), ones(&[1, 1, 1, 1])]).fails("2 spatial axes"),
            case(conv(), [ints(&[1, 1, 1], &[1]), ints(&[1, 1, 1], &[1])]).fails("a float type"),
            case(conv().with("ceil_mode", 1), [ones(&[1, 1, 1]), ones(&[1, 1, 1])]).fails("no attribute"),
        ]);
    }

    #[test]
    fn conv_transpose() {
        let plain = || Op::new("ConvTranspose");
        let strided = || plain().with("strides", vec![2i64]);
        let operands = || [floats(&[1, 1, 2], &[1., 10.]), floats(&[1, 1, 3], &[1., 2., 3.])];
        check([
            case(strided(), operands()).gives([floats(&[1, 1, 5], &[1., 2., 13., 20., 30.])]),
            case(strided().with("pads", vec![1i64, 0]).with("output_padding", vec![1i64]), operands())
                .gives([floats(&[1, 1, 5], &[2., 13., 20., 30., 0.])]),
            case(strided().with("output_shape", vec![4i64]), operands())
                .gives([floats(&[1, 1, 4], &[2., 13., 20., 30.])]),
            case(strided().with("auto_pad", "SAME_UPPER"), operands()).gives([floats(&[1, 1, 4], &[1., 2., 13., 20.])]),
            case(plain().with("dilations", vec![2i64]), operands())
                .gives([floats(&[1, 1, 6], &[1., 10., 2., 20., 3., 30.])]),
            case(plain(), [ones(&[1, 1, 2, 2]), ones(&[1, 1, 2, 2])])
                .gives([floats(&[1, 1, 3, 3], &[1., 2., 1., 2., 4., 2., 1., 2., 1.])]),
            case(plain().with("group", 2), [counting(&[1, 4, 1]), counting(&[4, 2, 1]), ones(&[4])])
                .gives([floats(&[1, 4, 1], &[3., 4., 27., 32.])]),
            case(plain(), [ones(&[1, 0, 2]), ones(&[0, 1, 1]), ones(&[1])]).gives([ones(&[1, 1, 2])]),
            case(plain().with("pads", vec![3i64, 3]), operands()).fails("with size -2"),
            case(plain().with("strides", vec![1i64 << 30]), operands()).fails("memory limit"),
            case(plain(), [ones(&[1, 2, 2]), ones(&[1, 2, 1])]).fails("has 2 channels"),
        ]);
    }
}
