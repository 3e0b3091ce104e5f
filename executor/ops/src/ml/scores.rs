//! From a model's raw scores to what it answers.

use std::f64::consts::{PI, SQRT_2};

use millrace_ir::heap;
use millrace_ir::{DType, Dim, Op, Result, Shape, Tensor, ensure, show_shape};

use super::read_labels;
use crate::activation::sigmoid;
use crate::composite::{Wire, composite};
use crate::indexing::take;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transform {
    None,
    Softmax,
    Logistic,
    /// A softmax in which scores of zero stay zero.
    SoftmaxZero,
    Probit,
}

impl Transform {
    /// In the order in which `TreeEnsemble` numbers them.
    pub const ALL: [(&str, Self); 5] = [
        ("NONE", Self::None),
        ("SOFTMAX", Self::Softmax),
        ("LOGISTIC", Self::Logistic),
        ("SOFTMAX_ZERO", Self::SoftmaxZero),
        ("PROBIT", Self::Probit),
    ];

    pub fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        attributes.choice("post_transform", &Self::ALL)
    }

    fn op(self) -> Op {
        Op::fused("Scores").with("post_transform", Self::ALL[self as usize].0)
    }

    pub fn draw(self, raw: Wire<'_>) -> Inferred<Wire<'_>> {
        if self == Self::None { Ok(raw) } else { raw.then(self.op()) }
    }

    /// A classifier's labels and scores. If it has one raw score `s` for two classes, the first has `total - s`.
    pub fn classify<'t>(self, raw: Wire<'t>, labels: &Tensor, total: f32) -> Inferred<Vec<Wire<'t>>> {
        let [scores, labels] =
            raw.trace.apply_for(self.op().with("labels", labels.clone()).with("total", total), [raw])?;
        Ok(vec![labels, scores])
    }

    fn apply(self, scores: &mut [f64]) {
        match self {
            Self::None => {}
            Self::Logistic => scores.iter_mut().for_each(|score| *score = sigmoid(*score)),
            Self::Probit => scores.iter_mut().for_each(|score| *score = probit(*score)),
            Self::Softmax | Self::SoftmaxZero => {
                let stays = |score: f64| self == Self::SoftmaxZero && score.abs() <= 1e-7;
                let most = scores.iter().copied().filter(|&score| !stays(score)).fold(f64::NEG_INFINITY, f64::max);
                scores.iter_mut().for_each(|score| *score = if stays(*score) { 0.0 } else { (*score - most).exp() });
                let total: f64 = scores.iter().sum();
                scores.iter_mut().for_each(|score| *score /= total);
            }
        }
    }
}

/// With Winitzki's approximation of the inverse error function, which ONNX's reference and ONNX Runtime both use.
fn probit(probability: f64) -> f64 {
    const A: f64 = 0.147;
    let x = 2.0 * probability - 1.0;
    let log = (1.0 - x * x).ln();
    let middle = 2.0 / (PI * A) + log / 2.0;
    SQRT_2 * ((middle * middle - log / A).sqrt() - middle).sqrt().copysign(x)
}

/// The position of the first greatest.
pub(super) fn winner<T: PartialOrd>(scores: &[T]) -> usize {
    (1..scores.len()).fold(0, |best, next| if scores[next] > scores[best] { next } else { best })
}

/// Transforms rows of scores. With labels, its second result is the label of each row's greatest.
pub(super) struct Scores {
    transform: Transform,
    labels: Option<Tensor>,
    total: f64,
}

impl Scores {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        let (transform, labels) = (Transform::read(attributes)?, attributes.tensor("labels")?);
        Ok(Box::new(Self { transform, labels, total: attributes.float_or("total", 0.0)?.into() }))
    }
}

impl Operator for Scores {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok([operands.float(0)?].into_iter().chain(self.labels.as_ref().map(Tensor::dtype)).collect())
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let shape = operands.shape(0)?;
        let [rows, width] = shape else { millrace_ir::bail!("the scores have shape {}", show_shape(shape)) };
        let Some(labels) = &self.labels else { return Ok(vec![shape.to_vec()]) };
        let classes = labels.view().len();
        ensure!(
            classes > 0 && (!width.differs(&classes.into()) || (!width.differs(&Dim::ONE) && classes == 2)),
            "{width} scores do not fit {classes} labels"
        );
        Ok(vec![vec![rows.clone(), classes.into()], vec![rows.clone()]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (raw, width, classes) = (operands.numbers::<f64>(0)?, operands.get(0)?.shape[1], results[0].shape()?[1]);
        let mut winners = heap::with_capacity(raw.len() / width);
        results[0].compute(|scores: &mut [f64]| {
            for (scores, raw) in scores.chunks_exact_mut(classes).zip(raw.chunks_exact(width)) {
                scores[0] = self.total - raw[0];
                scores[classes - width..].copy_from_slice(raw);
                winners.push(winner(scores));
                self.transform.apply(scores);
            }
            Ok(())
        })?;
        match self.labels.as_ref().zip(results.get_mut(1)) {
            Some((labels, result)) => take(labels.view(), classes, &winners, 1, result),
            None => Ok(()),
        }
    }

    fn row_axes(&self, _: &Facts<'_>) -> usize {
        1
    }
}

/// The protocol has no maps, so this gives its operand, whose columns are in the order of the labels.
pub(super) fn zip_map(attributes: &mut Attributes<'_>) -> Built {
    let classes = read_labels(attributes, "classlabels_int64s", "classlabels_strings")?.view().len();
    composite(
        |operands| Ok(vec![operands.float(0)?]),
        move |trace| {
            let shape = trace.operands.shape(0)?;
            let fits = shape.last().is_some_and(|width| !width.differs(&classes.into()));
            ensure!(fits, "scores of shape {} do not fit {classes} labels", show_shape(shape));
            Ok(vec![trace.operand(0)?])
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ml::op;
    use crate::testing::{case, check, counting, floats, words};

    #[test]
    fn each_transform_is_applied_along_rows() {
        let row = |elements: [f32; 3]| [floats(&[1, 3], &elements)];
        let raw = || row([0.0, 3f32.ln(), 4f32.ln()]);
        check([
            case(Transform::Softmax.op(), raw()).gives(row([0.125, 0.375, 0.5])),
            case(Transform::SoftmaxZero.op(), raw()).gives(row([0.0, 3.0 / 7.0, 4.0 / 7.0])),
            case(Transform::SoftmaxZero.op(), row([0.0, -800.0, -800.0])).gives(row([0.0, 0.5, 0.5])),
            case(Transform::Logistic.op(), raw()).gives(row([0.5, 0.75, 0.8])),
        ]);
        assert!([(0.5, 0.0), (0.841_345, 1.0), (0.02275, -2.0)].iter().all(|(p, z)| (probit(*p) - z).abs() < 4e-3));
    }

    #[test]
    fn one_score_decides_between_two_classes() {
        let pair = |total| Transform::None.op().with("labels", words("no yes")).with("total", total);
        let raw = || [floats(&[2, 1], &[0.5, 0.75])];
        check([
            case(pair(1), raw()).gives([floats(&[2, 2], &[0.5, 0.5, 0.25, 0.75]), words("no yes")]),
            case(pair(0), raw()).gives([floats(&[2, 2], &[-0.5, 0.5, -0.75, 0.75]), words("yes yes")]),
        ]);
    }

    #[test]
    fn a_map_is_its_tensor() {
        let zip = || op("ZipMap").with("classlabels_int64s", vec![4i64, 7]);
        check([
            case(zip(), [counting(&[3, 2])]).gives([counting(&[3, 2])]),
            case(zip(), [counting(&[2, 3])]).fails("2 labels"),
        ]);
    }
}
