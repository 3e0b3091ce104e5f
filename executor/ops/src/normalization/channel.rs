//! Normalisations of tensors whose second axis is their channels.

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Dim, Result, Shape, View, ensure, show_shape};

use super::{read_epsilon, read_stash_type, rescale};
use crate::number::Float;
use crate::pointwise::{Built, rows_if_configured};
use crate::reduction::rows::Rows;
use crate::reduction::summary::Moments;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, with_float};

fn channels<'a>(operands: &Facts<'a>) -> Result<&'a Dim> {
    let shape = operands.shape(0)?;
    ensure!(shape.len() >= 2, "input 0 must have a batch axis and a channel axis, but has {} axes", shape.len());
    Ok(&shape[1])
}

/// Refuses operands after the first that are not vectors of this length.
fn check_parameters(operands: &Facts<'_>, len: &Dim) -> Result<()> {
    (1..operands.count()).try_for_each(|index| {
        let shape = operands.shape(index)?;
        let fits = matches!(shape, [size] if !size.differs(len));
        ensure!(fits, "input {index} has shape {}, but must have shape [{len}]", show_shape(shape));
        Ok(())
    })
}

/// The elements in one channel of one sample.
fn plane_len(input: View<'_>) -> usize {
    input.shape.iter().skip(2).product()
}

pub(super) struct BatchNorm {
    epsilon: f64,
    momentum: f64,
    training: bool,
}

impl BatchNorm {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let (epsilon, momentum) = (read_epsilon(attributes)?, attributes.float_or("momentum", 0.9)?.into());
        Ok(Box::new(Self { epsilon, momentum, training: attributes.flag("training_mode", false)? }))
    }

    fn normalize<T: Float>(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (input, numbers) = (operands.get(0)?, |index| operands.numbers::<f64>(index));
        let (scales, biases, mut statistics) = (numbers(1)?, numbers(2)?, [numbers(3)?, numbers(4)?]);
        if self.training {
            let rows = Rows::along(input.shape, &(0..input.rank()).filter(|&axis| axis != 1).collect::<Vec<_>>());
            let elements = rows.read::<T>(input);
            heap::reserve_for::<[f64; 2]>(rows.count);
            let (means, variances): (Vec<_>, Vec<_>) =
                rows.split(&elements).map(|row| Moments::of(row, true).unscaled()).unzip();
            let running = std::mem::replace(&mut statistics, [means.into(), variances.into()]);
            for (result, (old, new)) in results[1..].iter_mut().zip(running.iter().zip(&statistics)) {
                let blend = |(old, new): (&f64, &f64)| old * self.momentum + new * (1.0 - self.momentum);
                let blended: Vec<_> = old.iter().zip(new.iter()).map(blend).collect_reserved();
                result.copy_from(View::of(&[blended.len()], &blended))?;
            }
        }
        let [means, variances] = statistics;
        let factor = |(scale, variance): (&f64, &f64)| scale / (variance + self.epsilon).sqrt();
        let factors: Vec<_> = scales.iter().zip(variances.iter()).map(factor).collect_reserved();
        let (elements, len) = (operands.numbers::<T>(0)?, plane_len(input).max(1));
        results[0].compute(|to| {
            for ((to, plane), channel) in to.chunks_mut(len).zip(elements.chunks(len)).zip((0..factors.len()).cycle()) {
                rescale(plane, means[channel], factors[channel], biases[channel], to);
            }
            Ok(())
        })
    }
}

impl Operator for BatchNorm {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.exactly(2, operands.float(1)?)?;
        let (dtype, statistics) = (operands.float(0)?, operands.exactly(4, operands.float(3)?)?);
        Ok(if self.training { vec![dtype, statistics, statistics] } else { vec![dtype] })
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        // A vector is a batch with one channel.
        check_parameters(operands, if operands.rank(0) == 1 { &Dim::ONE } else { channels(operands)? })?;
        Ok([0, 3, 4].into_iter().map(|index| operands.shape(index).map(<[Dim]>::to_vec)).collect::<Result<_>>()?)
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => self.normalize::<T>(operands, results))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        rows_if_configured(operands, usize::from(!self.training))
    }
}

pub(super) struct GroupNorm {
    epsilon: f64,
    /// `None` for a group for each channel, which is `InstanceNormalization`.
    groups: Option<usize>,
    /// Whether scale and bias have an element for each group, as in opset 18, not for each channel.
    per_group: bool,
}

impl GroupNorm {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        read_stash_type(attributes)?;
        let groups = attributes.required("num_groups", Attributes::int)?;
        ensure!(groups > 0, "attribute 'num_groups' is {groups}, but must be positive");
        let (epsilon, per_group) = (read_epsilon(attributes)?, attributes.flag("$per_group", false)?);
        Ok(Box::new(Self { epsilon, groups: Some(groups as usize), per_group }))
    }

    pub fn build_instance(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self { epsilon: read_epsilon(attributes)?, groups: None, per_group: false }))
    }

    fn normalize<T: Float>(&self, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let (input, elements) = (operands.get(0)?, operands.numbers::<T>(0)?);
        let (scales, biases) = (operands.numbers::<f64>(1)?, operands.numbers::<f64>(2)?);
        let sample_len = input.shape[1] * plane_len(input);
        let group_len = sample_len / self.groups.unwrap_or(input.shape[1]);
        // The elements that share a scale and a bias.
        let span_len = sample_len / scales.len();
        let mut parameters = scales.iter().zip(biases.iter()).cycle();
        result.compute(|to| {
            for (to, group) in to.chunks_mut(group_len).zip(elements.chunks(group_len)) {
                let moments = Moments::of(group, true);
                let deviation = moments.deviation(self.epsilon);
                let spans = to.chunks_mut(span_len).zip(group.chunks(span_len));
                for ((to, span), (scale, &bias)) in spans.zip(&mut parameters) {
                    moments.rescale(span, scale / deviation, bias, to);
                }
            }
            Ok(())
        })
    }
}

impl Operator for GroupNorm {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.exactly(2, operands.exactly(1, operands.float(0)?)?)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let channels = channels(operands)?;
        if let Some((count, groups)) = channels.size().zip(self.groups) {
            ensure!(count % groups == 0, "{count} channels do not split into {groups} groups");
        }
        check_parameters(operands, &self.groups.filter(|_| self.per_group).map_or(channels.clone(), Dim::from))?;
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => self.normalize::<T>(operands, &mut results[0]))
    }

    fn row_axes(&self, operands: &Facts<'_>) -> usize {
        rows_if_configured(operands, 1)
    }
}

pub(super) struct LocalResponse {
    alpha: f64,
    beta: f64,
    bias: f64,
    size: usize,
}

impl LocalResponse {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let size = attributes.required("size", Attributes::int)?;
        ensure!(size > 0, "attribute 'size' is {size}, but must be positive");
        Ok(Box::new(Self {
            alpha: attributes.float_or("alpha", 1e-4)?.into(),
            beta: attributes.float_or("beta", 0.75)?.into(),
            bias: attributes.float_or("bias", 1.0)?.into(),
            size: size as usize,
        }))
    }

    fn normalize<T: Float>(&self, operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let (input, elements) = (operands.get(0)?, operands.numbers::<T>(0)?);
        let (channels, len) = (input.shape[1], plane_len(input));
        let [scale, bias, beta] = [self.alpha / self.size as f64, self.bias, self.beta].map(T::from_f64);
        result.compute(|to: &mut [T]| {
            for (index, to) in to.chunks_mut(len).enumerate() {
                operands.blocks.check_wanted()?;
                let channel = index % channels;
                let (before, after) = (channel.min((self.size - 1) / 2), (channels - 1 - channel).min(self.size / 2));
                to.fill(T::ZERO);
                for neighbour in elements[(index - before) * len..(index + after + 1) * len].chunks(len) {
                    to.iter_mut().zip(neighbour).for_each(|(squares, &x)| *squares += x * x);
                }
                to.iter_mut()
                    .zip(&elements[index * len..])
                    .for_each(|(to, &x)| *to = x / (bias + scale * *to).powf(beta));
            }
            Ok(())
        })
    }
}

impl Operator for LocalResponse {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![operands.float(0)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        channels(operands)?;
        Ok(vec![operands.shape(0)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => self.normalize::<T>(operands, &mut results[0]))
    }

    fn row_axes(&self, _: &Facts<'_>) -> usize {
        1
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::{case, check, counting, floats};

    fn pair(a: f32, b: f32) -> Tensor {
        floats(&[2], &[a, b])
    }

    #[test]
    fn batches_use_given_or_measured_statistics() {
        let batch = || Op::new("BatchNormalization").with("epsilon", 0);
        let operands = |x| [x, pair(1.0, 2.0), pair(0.0, 10.0), pair(1.0, 3.0), pair(4.0, 16.0)];
        let single = |value| floats(&[1], &[value]);
        check([
            case(batch(), operands(counting(&[2, 2, 1]))).gives([floats(&[2, 2, 1], &[-0.5, 9.0, 0.5, 10.0])]),
            case(batch().with("training_mode", 1).with("momentum", 0.75), operands(counting(&[2, 2]))).gives([
                floats(&[2, 2], &[-1.0, 8.0, 1.0, 12.0]),
                pair(1.0, 2.75),
                pair(3.25, 12.25),
            ]),
            case(batch(), [pair(1.0, 5.0), single(1.0), single(0.0), single(1.0), single(4.0)]).gives([pair(0.0, 2.0)]),
            case(batch(), operands(counting(&[0, 2]))).gives([counting(&[0, 2])]),
            case(batch(), operands(counting(&[1, 3]))).fails("must have shape [3]"),
            case(batch(), operands(counting(&[]))).fails("channel axis"),
        ]);
    }

    #[test]
    fn groups_and_instances_are_normalised_apart() {
        let group = |groups| Op::new("GroupNormalization").with("num_groups", groups).with("epsilon", 0);
        let operands = |shape: &[usize]| [counting(shape), pair(1.0, 2.0), pair(0.0, 10.0)];
        check([
            case(Op::new("InstanceNormalization").with("epsilon", 0), operands(&[1, 2, 2]))
                .gives([floats(&[1, 2, 2], &[-1.0, 1.0, 8.0, 12.0])]),
            case(group(1), operands(&[2, 2])).gives([floats(&[2, 2], &[-1.0, 12.0, -1.0, 12.0])]),
            case(group(2).with("$per_group", 1), operands(&[1, 4])).gives([floats(&[1, 4], &[-1.0, 1.0, 8.0, 12.0])]),
            case(group(1), [pair(f32::MAX, f32::MIN).reshaped(vec![1, 2]).unwrap(), pair(1.0, 2.0), pair(0.0, 10.0)])
                .gives([floats(&[1, 2], &[1.0, 8.0])]),
            case(group(2), operands(&[1, 4])).fails("must have shape [4]"),
            case(group(3), operands(&[1, 2])).fails("do not split"),
            case(group(0), operands(&[1, 2])).fails("positive"),
        ]);
    }

    #[test]
    fn local_responses_lean_towards_later_channels() {
        let lrn = |size: i64| Op::new("LRN").with("size", size).with("alpha", size as f32).with("beta", 1);
        let x = || [floats(&[1, 3, 1], &[1.0, 2.0, 3.0])];
        check([
            case(lrn(2), x()).gives([floats(&[1, 3, 1], &[1.0 / 6.0, 2.0 / 14.0, 0.3])]),
            case(lrn(i64::MAX), x()).gives([floats(&[1, 3, 1], &[1.0 / 15.0, 2.0 / 15.0, 0.2])]),
            case(lrn(0), x()).fails("positive"),
        ]);
    }
}
