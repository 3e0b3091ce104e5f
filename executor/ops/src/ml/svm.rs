//! Support vector machines, in the layout of LIBSVM.

use millrace_ir::heap::{self, Collect};
use millrace_ir::{DType, Op, Result, Shape, Tensor, ensure};

use super::linear::products;
use super::scores::{Transform, winner};
use super::{classifier_types, numbers_to_fp32, read_labels, read_matrix, rows_of};
use crate::activation::sigmoid;
use crate::composite::{Trace, Wire, composite};
use crate::pace::Pace;
use crate::pointwise::Built;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types, microsoft};

#[derive(Clone, Copy)]
enum Kind {
    Linear,
    Polynomial,
    Radial,
    Sigmoid,
}

struct Kernel {
    kind: Kind,
    /// Gamma, the constant term and the degree.
    parameters: [f32; 3],
    /// `None` for a linear model, whose coefficients apply to the features themselves.
    vectors: Option<Tensor>,
}

impl Kernel {
    fn read(attributes: &mut Attributes<'_>, count: usize) -> Result<Self> {
        let kinds =
            [("LINEAR", Kind::Linear), ("POLY", Kind::Polynomial), ("RBF", Kind::Radial), ("SIGMOID", Kind::Sigmoid)];
        let parameters = attributes.floats("kernel_params")?.filter(|it| !it.is_empty()).unwrap_or(vec![0.0; 3]);
        let Ok(parameters) = parameters.try_into() else { millrace_ir::bail!("'kernel_params' must have 3 numbers") };
        let vectors = (count > 0).then(|| read_matrix(attributes, "support_vectors", count)).transpose()?;
        let unused = vectors.is_none() && attributes.floats("support_vectors")?.is_some_and(|it| !it.is_empty());
        ensure!(!unused, "there are support_vectors, but their number is not given");
        Ok(Self { kind: attributes.choice("kernel_type", &kinds)?, parameters, vectors })
    }

    /// The kernel of each row with each support vector.
    fn draw<'t>(&self, trace: &'t Trace<'t>, vectors: &Tensor) -> Inferred<Wire<'t>> {
        let [gamma, constant, degree] = self.parameters;
        let affine = || products(trace, vectors)?.with_number("Mul", gamma)?.with_number("Add", constant);
        match self.kind {
            Kind::Linear => products(trace, vectors),
            Kind::Polynomial => affine()?.with_number("Pow", degree),
            Kind::Sigmoid => affine()?.then(Op::new("Tanh")),
            Kind::Radial => {
                let points = [rows_of(trace, vectors.shape()[1])?, trace.constant(vectors.clone())];
                trace.apply(microsoft::op("CDist"), points)?.with_number("Mul", -gamma)?.then(Op::new("Exp"))
            }
        }
    }
}

/// The one offset of a regressor or a linear classifier.
fn read_offset(attributes: &mut Attributes<'_>) -> Result<f32> {
    match attributes.required("rho", Attributes::floats)?[..] {
        [offset, ref others @ ..] if others.iter().all(|&other| other == offset) => Ok(offset),
        _ => millrace_ir::bail!("attribute 'rho' must have one number"),
    }
}

pub(super) fn regressor(attributes: &mut Attributes<'_>) -> Built {
    let count = attributes.int_or("n_supports", 0)?;
    let (kernel, coefficients) =
        (Kernel::read(attributes, count.max(0) as usize)?, read_matrix(attributes, "coefficients", 1)?);
    ensure!(
        count == 0 || count == coefficients.shape()[1] as i64,
        "there must be a coefficient for each support vector"
    );
    let (offset, transform) = (read_offset(attributes)?, Transform::read(attributes)?);
    let gives_sign = attributes.flag("one_class", false)?;
    composite(numbers_to_fp32, move |trace| {
        let sum = match &kernel.vectors {
            Some(vectors) => {
                let column = trace.constant(coefficients.clone()).transposed(&[1, 0])?;
                kernel.draw(trace, vectors)?.with("MatMul", column)?
            }
            None => products(trace, &coefficients)?,
        };
        let y = sum.with_number("Add", offset)?;
        let y = if gives_sign { y.with_number("Greater", 0)?.select(y.number(1)?, y.number(-1)?)? } else { y };
        Ok(vec![transform.draw(y)?])
    })
}

pub(super) fn classifier(attributes: &mut Attributes<'_>) -> Built {
    let labels = read_labels(attributes, "classlabels_ints", "classlabels_strings")?;
    let (classes, transform) = (labels.view().len(), Transform::read(attributes)?);
    if attributes.ints("vectors_per_class")?.is_none_or(|counts| counts.iter().all(|&count| count == 0)) {
        Kernel::read(attributes, 0)?;
        let (coefficients, offset) = (read_matrix(attributes, "coefficients", classes)?, read_offset(attributes)?);
        return composite(classifier_types(&labels), move |trace| {
            transform.classify(products(trace, &coefficients)?.with_number("Add", offset)?, &labels, 0.0)
        });
    }
    let votes = Votes::read(attributes)?;
    ensure!(votes.classes() == classes, "attribute 'vectors_per_class' must have a number for each class");
    let kernel = Kernel::read(attributes, votes.starts[classes])?;
    let mut op = Op { attributes: attributes.op().attributes.clone(), ..Op::fused("Votes") };
    op.attributes
        .retain(|name, _| ["vectors_per_class", "coefficients", "rho", "prob_a", "prob_b"].contains(&name.as_str()));
    composite(classifier_types(&labels), move |trace| {
        let kernels = kernel.vectors.as_ref().map(|vectors| kernel.draw(trace, vectors)).transpose()?;
        let [winners, scores] = trace.apply_for(op.clone(), [kernels])?;
        Ok(vec![trace.constant(labels.clone()).gathered(0, winners)?, transform.draw(scores)?])
    })
}

/// From the kernel's values, the class that wins the most contests between two, and the scores: each class's
/// probability if the model is calibrated, and otherwise each contest's margin.
pub(super) struct Votes {
    /// Where each class's support vectors start, and their number last.
    starts: Vec<usize>,
    coefficients: Tensor,
    offsets: Vec<f32>,
    /// For each contest, the slope and intercept that turn its margin into a probability. May be empty.
    calibration: [Vec<f32>; 2],
}

impl Votes {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self::read(attributes)?))
    }

    fn read(attributes: &mut Attributes<'_>) -> Result<Self> {
        let mut starts = vec![0usize];
        for count in attributes.required("vectors_per_class", Attributes::ints)? {
            ensure!(u32::try_from(count).is_ok(), "attribute 'vectors_per_class' holds {count}");
            starts.push(starts[starts.len() - 1] + count as usize);
        }
        let classes = starts.len() - 1;
        ensure!(classes >= 2, "there must be at least two classes");
        let coefficients = read_matrix(attributes, "coefficients", classes - 1)?;
        ensure!(coefficients.shape()[1] == starts[classes], "the coefficients do not fit the support vectors");
        let offsets = attributes.required("rho", Attributes::floats)?;
        let calibration = [attributes.floats("prob_a")?, attributes.floats("prob_b")?].map(Option::unwrap_or_default);
        let contests = classes * (classes - 1) / 2;
        let calibrated = [[0; 2], [contests; 2]].contains(&calibration.each_ref().map(Vec::len));
        ensure!(offsets.len() == contests && calibrated, "rho, prob_a and prob_b must have {contests} numbers each");
        Ok(Self { starts, coefficients, offsets, calibration })
    }

    fn classes(&self) -> usize {
        self.starts.len() - 1
    }

    fn is_calibrated(&self) -> bool {
        !self.calibration[0].is_empty()
    }

    fn contests(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let classes = self.classes();
        (0..classes).flat_map(move |first| (first + 1..classes).map(move |second| (first, second)))
    }

    fn margins(&self, kernels: &[f32]) -> Vec<f64> {
        let share = |class: usize, row: usize| -> f64 {
            let vectors = self.starts[class]..self.starts[class + 1];
            let coefficients = &self.coefficients.data::<f32>()[row * kernels.len()..][vectors.clone()];
            coefficients.iter().zip(&kernels[vectors]).map(|(a, b)| f64::from(a * b)).sum()
        };
        let contests = self.contests().zip(&self.offsets);
        contests
            .map(|((first, second), &offset)| share(first, second - 1) + share(second, first) + f64::from(offset))
            .collect_reserved()
    }

    /// Couples the contests' probabilities by the second method of Wu, Lin and Weng, with LIBSVM's rule for stopping.
    fn probabilities(&self, margins: &[f64], pace: &mut Pace<'_>) -> Result<Vec<f64>> {
        let (classes, [slopes, intercepts]) = (self.classes(), &self.calibration);
        let mut form = heap::filled(0.0, classes * classes);
        for (contest, (first, second)) in self.contests().enumerate() {
            let logit = margins[contest] * f64::from(slopes[contest]) + f64::from(intercepts[contest]);
            let wins = sigmoid(-logit).clamp(1e-7, 1.0 - 1e-7);
            form[first * classes + first] += (1.0 - wins).powi(2);
            form[second * classes + second] += wins.powi(2);
            form[first * classes + second] = -wins * (1.0 - wins);
            form[second * classes + first] = -wins * (1.0 - wins);
        }
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let mut shares = vec![1.0 / classes as f64; classes];
        for _ in 0..100 {
            pace.spend(form.len())?;
            let mut gradient: Vec<_> = form.chunks(classes).map(|row| dot(row, &shares)).collect();
            let level = dot(&shares, &gradient);
            if gradient.iter().all(|slope| (slope - level).abs() < 0.005 / classes as f64) {
                break;
            }
            for (class, row) in form.chunks(classes).enumerate() {
                let step = (dot(&shares, &gradient) - gradient[class]) / row[class];
                shares[class] += step;
                shares.iter_mut().for_each(|share| *share /= 1.0 + step);
                gradient.iter_mut().zip(row).for_each(|(slope, q)| *slope = (*slope + step * q) / (1.0 + step));
            }
        }
        Ok(shares)
    }
}

impl Operator for Votes {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        Ok(vec![DType::I64, operands.exactly(0, DType::F32)?])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let vectors = self.starts[self.classes()];
        let shape = operands.shape(0)?;
        ensure!(shape.len() == 2 && !shape[1].differs(&vectors.into()), "there must be {vectors} kernel values a row");
        let width = if self.is_calibrated() { self.classes() } else { self.offsets.len().max(2) };
        Ok(vec![vec![shape[0].clone()], vec![shape[0].clone(), width.into()]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (kernels, mut pace) = (operands.get(0)?, Pace::new(operands));
        for (row, kernels) in kernels.data().chunks_exact(kernels.shape[1]).enumerate() {
            pace.spend(kernels.len() * self.classes() + self.offsets.len())?;
            let (margins, mut votes) = (self.margins(kernels), vec![0usize; self.classes()]);
            self.contests().zip(&margins).for_each(|((a, b), &margin)| votes[if margin > 0.0 { a } else { b }] += 1);
            results[0].data()?[row] = winner(&votes) as i64;
            let Some(result) = results.get_mut(1) else { continue };
            let scores = match margins[..] {
                _ if self.is_calibrated() => self.probabilities(&margins, &mut pace)?,
                [margin] => vec![-margin, margin],
                _ => margins,
            };
            result.data()?[row * scores.len()..].iter_mut().zip(scores).for_each(|(to, score)| *to = score as f32);
        }
        Ok(())
    }

    fn row_axes(&self, _: &Facts<'_>) -> usize {
        1
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::Op;

    use crate::ml::op;
    use crate::testing::{case, check, floats, list};

    /// One feature, and the support vectors 1 and 3 with opposite signs.
    fn machine(name: &str, kernel: &str) -> Op {
        let op = op(name).with("kernel_type", kernel).with("kernel_params", vec![0.5f32, 1.0, 2.0]);
        op.with("support_vectors", vec![1f32, 3.0]).with("coefficients", vec![1f32, -1.0]).with("rho", vec![0.5f32])
    }

    #[test]
    fn each_kernel_weighs_the_support_vectors() {
        let regressor = |kernel| machine("SVMRegressor", kernel).with("n_supports", 2);
        let one = |value| [floats(&[1, 1], &[value])];
        check([
            case(regressor("LINEAR"), one(1.0)).gives(one(-1.5)),
            case(regressor("POLY"), one(1.0)).gives(one(-3.5)),
            case(regressor("RBF"), one(1.0)).gives(one(1.5 - (-2f32).exp())),
            case(regressor("SIGMOID"), one(1.0)).gives(one(1.5f32.tanh() - 2.5f32.tanh() + 0.5)),
            case(regressor("POLY").with("one_class", 1), one(1.0)).gives(one(-1.0)),
            case(regressor("RBF").with("n_supports", 3), one(1.0)).fails("not 3 rows"),
        ]);
    }

    #[test]
    fn classes_vote_in_pairs() {
        let classifier = |counts: [i64; 2]| {
            let op = machine("SVMClassifier", "LINEAR").with("classlabels_ints", vec![7i64, 9]);
            op.with("vectors_per_class", counts.to_vec())
        };
        let even = classifier([1, 1]).with("prob_a", vec![0f32]).with("prob_b", vec![0f32]);
        let x = || [floats(&[2, 1], &[1.0, 0.0])];
        check([
            case(classifier([1, 1]), x()).gives([list(&[9, 7]), floats(&[2, 2], &[1.5, -1.5, -0.5, 0.5])]),
            case(even, x()).gives([list(&[9, 7]), floats(&[2, 2], &[0.5; 4])]),
            case(classifier([1, 2]), x()).fails("do not fit"),
            case(classifier([3, -1]), x()).fails("holds -1"),
        ]);
    }
}
