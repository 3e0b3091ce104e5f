//! Linear classifiers and regressors.

use millrace_ir::{Result, Tensor, ensure};

use super::scores::Transform;
use super::{numbers_to_fp32, read_labels, read_matrix, rows_of};
use crate::composite::{Trace, Wire, composite};
use crate::pointwise::Built;
use crate::{Attributes, Inferred};

/// The products of the first operand's rows with those of a matrix.
pub(super) fn products<'t>(trace: &'t Trace<'t>, matrix: &Tensor) -> Inferred<Wire<'t>> {
    rows_of(trace, matrix.shape()[1])?.with("MatMul", trace.constant(matrix.clone()).transposed(&[1, 0])?)
}

struct Model {
    coefficients: Tensor,
    intercepts: Option<Tensor>,
    transform: Transform,
}

impl Model {
    /// It has a row of coefficients for each intercept, or this many if there are none.
    fn read(attributes: &mut Attributes<'_>, rows: usize) -> Result<Self> {
        let intercepts = attributes.floats("intercepts")?.filter(|intercepts| !intercepts.is_empty());
        Ok(Self {
            coefficients: read_matrix(attributes, "coefficients", intercepts.as_ref().map_or(rows, Vec::len))?,
            intercepts: intercepts.map(Tensor::vector),
            transform: Transform::read(attributes)?,
        })
    }

    fn raw<'t>(&self, trace: &'t Trace<'t>) -> Inferred<Wire<'t>> {
        products(trace, &self.coefficients)?.plus(self.intercepts.clone().map(|it| trace.constant(it)))
    }
}

pub(super) fn classifier(attributes: &mut Attributes<'_>) -> Built {
    let labels = read_labels(attributes, "classlabels_ints", "classlabels_strings")?;
    // It says how the model was trained, which `post_transform` already reflects.
    attributes.int("multi_class")?;
    let model = Model::read(attributes, labels.view().len())?;
    composite(super::classifier_types(&labels), move |trace| model.transform.classify(model.raw(trace)?, &labels, 0.0))
}

pub(super) fn regressor(attributes: &mut Attributes<'_>) -> Built {
    let targets = attributes.int_or("targets", 1)?;
    let model = Model::read(attributes, targets.max(1) as usize)?;
    let rows = model.coefficients.shape()[0];
    ensure!(targets == rows as i64, "attribute 'targets' is {targets}, but the model has {rows}");
    composite(numbers_to_fp32, move |trace| Ok(vec![model.transform.draw(model.raw(trace)?)?]))
}

#[cfg(test)]
mod tests {
    use crate::ml::{op, texts};
    use crate::testing::{case, check, counting, floats, ints, words};

    #[test]
    fn rows_of_coefficients_give_scores() {
        let model =
            |name| op(name).with("coefficients", vec![1f32, 0.0, 0.0, -1.0]).with("intercepts", vec![0f32, 3.0]);
        let classifier = || model("LinearClassifier").with("classlabels_strings", texts("a b"));
        let scores = || floats(&[2, 2], &[0.0, 2.0, 2.0, 0.0]);
        check([
            case(classifier(), [counting(&[2, 2])]).gives([words("b a"), scores()]),
            case(classifier(), [ints(&[2], &[0, 1])]).gives([words("b"), floats(&[1, 2], &[0.0, 2.0])]),
            case(model("LinearRegressor").with("targets", 2), [counting(&[2, 2])]).gives([scores()]),
            case(classifier(), [counting(&[2, 3])]).fails("3 features, but the model has 2"),
            case(model("LinearRegressor"), [counting(&[2, 2])]).fails("'targets' is 1"),
            case(model("LinearClassifier"), [counting(&[2, 2])]).fails("classlabels_ints"),
        ]);
    }
}
