//! The losses of classification.

use millrace_ir::{DType, Op, Result, Shape, View, ensure};

use crate::number::Float;
use crate::pointwise::Built;
use crate::shape::{check_shape, extents};
use crate::{Attributes, Definition, Facts, Inferred, Inputs, Operator, Output, Types, evaluate, with_float};

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("NegativeLogLikelihoodLoss", (2, 3), |attributes| Loss::build(attributes, false)),
    Definition::new("SoftmaxCrossEntropyLoss", (2, 3), |attributes| Loss::build(attributes, true)),
];

#[derive(Clone, Copy, PartialEq)]
enum Reduction {
    Mean,
    Sum,
    None,
}

struct Loss {
    /// Whether the input holds scores, which are not log-probabilities yet.
    takes_scores: bool,
    reduction: Reduction,
    ignored: Option<i64>,
}

impl Loss {
    fn build(attributes: &mut Attributes<'_>, takes_scores: bool) -> Built {
        let reductions = [("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::None)];
        let reduction = attributes.choice("reduction", &reductions)?;
        Ok(Box::new(Self { takes_scores, reduction, ignored: attributes.int("ignore_index")? }))
    }

    fn compute<T: Float>(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (shape, input) = (operands.get(0)?.shape, operands.numbers::<T>(0)?);
        if !self.takes_scores {
            return self.pick(&input, operands, &mut results[0]);
        }
        results[0].admit(T::DTYPE, shape)?;
        let logs = evaluate(&Op::new("LogSoftmax").with("axis", 1), &[Some(View::of(shape, &input))])?;
        self.pick::<T>(logs.data(), operands, &mut results[0])?;
        results.get_mut(1).map_or(Ok(()), |result| result.set(logs))
    }

    fn pick<T: Float>(&self, logs: &[T], operands: &Inputs<'_>, result: &mut Output<'_>) -> Result<()> {
        let (_, classes, inner) = extents(operands.get(0)?.shape, 1);
        let (labels, weights) = (operands.numbers::<i64>(1)?, operands.optional_numbers::<f64>(2));
        result.compute(|to: &mut [T]| {
            let (mut total, mut total_weight) = (0.0, 0.0);
            to.fill(T::ZERO);
            for (at, &label) in labels.iter().enumerate().filter(|(_, label)| Some(**label) != self.ignored) {
                ensure!((0..classes as i64).contains(&label), "label {label} is out of range for {classes} classes");
                let weight = weights.as_ref().map_or(1.0, |weights| weights[label as usize]);
                let loss = -logs[(at / inner * classes + label as usize) * inner + at % inner].as_f64() * weight;
                (total, total_weight) = (total + loss, total_weight + weight);
                if self.reduction == Reduction::None {
                    to[at] = T::from_f64(loss);
                }
            }
            match self.reduction {
                Reduction::Mean => to[0] = T::from_f64(total / total_weight),
                Reduction::Sum => to[0] = T::from_f64(total),
                Reduction::None => {}
            }
            Ok(())
        })
    }
}

impl Operator for Loss {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        let dtype = operands.float(0)?;
        operands.index(1)?;
        operands.optional_exactly(2, dtype)?;
        Ok(vec![dtype; 1 + usize::from(self.takes_scores)])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let input = operands.shape(0)?;
        ensure!(input.len() >= 2, "input 0 must have a batch axis and a class axis, but has {} axes", input.len());
        let samples = [&input[..1], &input[2..]].concat();
        check_shape(operands, 1, &samples)?;
        if operands.has(2) {
            check_shape(operands, 2, &input[1..2])?;
        }
        Ok(vec![if self.reduction == Reduction::None { samples } else { Shape::new() }, input.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        with_float!(results[0].dtype(), T => self.compute::<T>(operands, results))
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::testing::*;

    #[test]
    fn likelihoods_are_picked_weighed_and_reduced() {
        let op = |reduction| Op::new("NegativeLogLikelihoodLoss").with("reduction", reduction);
        let operands = |labels| [counting(&[2, 2, 2]), ints(&[2, 2], labels), floats(&[2], &[1., 3.])];
        check([
            case(op("none"), operands(&[1, 0, 0, 1])).gives([floats(&[2, 2], &[-6., -1., -4., -21.])]),
            case(op("sum"), operands(&[1, 0, 0, 1])).gives([floats(&[], &[-32.])]),
            case(op("mean"), operands(&[1, 0, 0, 1])).gives([floats(&[], &[-4.])]),
            case(op("mean").with("ignore_index", -7), operands(&[1, 0, -7, -7])).gives([floats(&[], &[-1.75])]),
            case(op("mean").with("ignore_index", 0), operands(&[0; 4])).gives([floats(&[], &[f32::NAN])]),
            case(op("sum"), operands(&[0, 0, 0, 2])).fails("label 2 is out of range for 2 classes"),
            case(op("sum"), operands(&[0, 0, 0, -1])).fails("label -1"),
            case(op("sum"), [counting(&[2, 3]), list(&[0])]).fails("must have [2]"),
        ]);
    }

    #[test]
    fn scores_become_log_probabilities_first() {
        let (scores, half) = (floats(&[2, 2], &[5., 5., 1000., 0.]), 0.5f32.ln());
        let results = [floats(&[], &[(1000. - half) / 2.]), floats(&[2, 2], &[half, half, 0., -1000.])];
        check([case(Op::new("SoftmaxCrossEntropyLoss"), [scores, list(&[0, 1])]).gives(results)]);
    }
}
