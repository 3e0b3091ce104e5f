//! The domain `ai.onnx.ml`: classical models, and the preparation of their features.
//!
//! Where the specification is silent, ONNX Runtime is followed, since exporters are tested against it.

mod encoders;
mod features;
mod flatten;
pub mod forest;
mod linear;
mod scores;
mod svm;
mod trees;

use millrace_ir::heap;
use millrace_ir::{DType, Dim, Result, Tensor, ensure, show_shape};

use crate::composite::{Trace, Wire};
use crate::number::converted;
use crate::{Attributes, Definition, Inferred, Types};

pub const DOMAIN: &str = "ai.onnx.ml";

pub(crate) const TABLE: &[Definition] = &[
    Definition::new("ArrayFeatureExtractor", (2, 2), features::extractor),
    Definition::new("Binarizer", (1, 1), features::binarizer),
    Definition::new("CategoryMapper", (1, 1), encoders::category_mapper),
    Definition::new("FeatureVectorizer", (1, Definition::MANY), features::vectorizer),
    Definition::new("Imputer", (1, 1), features::imputer),
    Definition::new("LabelEncoder", (1, 1), encoders::label_encoder),
    Definition::new("LinearClassifier", (1, 1), linear::classifier),
    Definition::new("LinearRegressor", (1, 1), linear::regressor),
    Definition::new("Normalizer", (1, 1), features::normalizer),
    Definition::new("OneHotEncoder", (1, 1), encoders::OneHot::build),
    Definition::new("SVMClassifier", (1, 1), svm::classifier),
    Definition::new("SVMRegressor", (1, 1), svm::regressor),
    Definition::new("Scaler", (1, 1), features::scaler),
    Definition::new("TreeEnsemble", (1, 1), trees::ensemble),
    Definition::new("TreeEnsembleClassifier", (1, 1), trees::classifier),
    Definition::new("TreeEnsembleRegressor", (1, 1), trees::regressor),
    Definition::new("ZipMap", (1, 1), scores::zip_map),
];

/// What the models are drawn with, beside standard operators.
pub(crate) const PARTS: &[Definition] = &[
    Definition::new("Forest", (1, 1), |attributes| Ok(Box::new(forest::Forest::read(attributes)?))),
    Definition::new("Scores", (1, 1), scores::Scores::build),
    Definition::new("Votes", (1, 1), svm::Votes::build),
];

/// The types of an operator that takes any numbers and gives FP32.
fn numbers_to_fp32(operands: &Types<'_>) -> Result<Vec<DType>> {
    operands.number(0).map(|_| vec![DType::F32])
}

/// The types of a classifier's labels and scores.
fn classifier_types(labels: &Tensor) -> impl Fn(&Types<'_>) -> Result<Vec<DType>> + use<> {
    let dtype = labels.dtype();
    move |operands| operands.number(0).map(|_| vec![dtype, DType::F32])
}

/// The first operand as `[rows, features]`. A vector is one row.
fn rows<'t>(trace: &'t Trace<'t>) -> Inferred<Wire<'t>> {
    let x = trace.operand(0)?;
    ensure!(matches!(x.rank(), 1 | 2), "the input has shape {}, but must be rows of features", show_shape(&x.shape()));
    if x.rank() == 1 { x.unsqueezed(&[0]) } else { Ok(x) }
}

/// [`rows`] in FP32, for a model of this many features.
fn rows_of<'t>(trace: &'t Trace<'t>, features: usize) -> Inferred<Wire<'t>> {
    let x = rows(trace)?;
    let [_, width] = x.axes("the input")?;
    ensure!(!width.differs(&Dim::from(features)), "the input has {width} features, but the model has {features}");
    x.cast(DType::F32)
}

/// An attribute that lists the elements of a matrix with this many rows.
fn read_matrix(attributes: &mut Attributes<'_>, name: &'static str, rows: usize) -> Result<Tensor> {
    let elements = attributes.required(name, Attributes::floats)?;
    let count = elements.len();
    ensure!(
        count > 0 && count.is_multiple_of(rows),
        "attribute '{name}' has {count} numbers, which is not {rows} rows"
    );
    Ok(Tensor::from_vec(vec![rows, count / rows], elements))
}

/// The numbers of a tensor attribute.
fn read_numbers(attributes: &mut Attributes<'_>, name: &'static str) -> Result<Option<Vec<f64>>> {
    let Some(tensor) = attributes.tensor(name)? else { return Ok(None) };
    ensure!(tensor.dtype().is_number(), "attribute '{name}' must hold numbers");
    Ok(Some(heap::owned(converted(tensor.view()))))
}

/// The one of these attributes that is there and not empty, as a vector.
fn one_of<const N: usize>(forms: [(&str, Option<Tensor>); N]) -> Result<Tensor> {
    let mut given = forms.iter().filter_map(|form| form.1.clone()).filter(|tensor| !tensor.view().is_empty());
    let (Some(tensor), None) = (given.next(), given.next()) else {
        millrace_ir::bail!("exactly one of the attributes {} must be given", forms.map(|form| form.0).join(", "));
    };
    let count = tensor.view().len();
    tensor.reshaped(vec![count])
}

/// A list that is given either as integers or as strings.
fn read_labels(attributes: &mut Attributes<'_>, ints: &'static str, texts: &'static str) -> Result<Tensor> {
    one_of([(ints, attributes.ints(ints)?.map(Tensor::vector)), (texts, attributes.texts(texts)?.map(Tensor::vector))])
}

#[cfg(test)]
fn op(name: &str) -> millrace_ir::Op {
    millrace_ir::Op { domain: DOMAIN.to_owned(), ..millrace_ir::Op::new(name) }
}

#[cfg(test)]
fn texts(words: &'static str) -> Vec<millrace_ir::Text> {
    crate::testing::words(words).data().to_vec()
}
