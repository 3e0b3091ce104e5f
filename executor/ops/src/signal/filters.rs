//! Windows, and the mel filter bank.

use std::f64::consts::TAU;

use millrace_ir::{DType, Result, Shape, ensure};

use crate::pointwise::Built;
use crate::shape::positive_dim;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Types};

fn read_dtype(attributes: &mut Attributes<'_>) -> Result<DType> {
    let dtype = attributes.dtype("output_datatype")?.unwrap_or(DType::F32);
    ensure!(dtype.is_number(), "attribute 'output_datatype' is {dtype}, but must be a number type");
    Ok(dtype)
}

/// `a - b cos(t) + c cos(2t)` over one turn.
pub(super) struct CosineWindow {
    coefficients: [f64; 3],
    periodic: bool,
    dtype: DType,
}

impl CosineWindow {
    pub fn build(attributes: &mut Attributes<'_>, coefficients: [f64; 3]) -> Built {
        let periodic = attributes.flag("periodic", true)?;
        Ok(Box::new(Self { coefficients, periodic, dtype: read_dtype(attributes)? }))
    }
}

impl Operator for CosineWindow {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.index(0).map(|_| vec![self.dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![vec![operands.dim(0)?]])
    }

    fn eval(&self, _: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let [a, b, c] = self.coefficients;
        results[0].compute(|to: &mut [f64]| {
            let period = to.len() - usize::from(!self.periodic);
            for (at, to) in to.iter_mut().enumerate() {
                // A symmetric window of one point is its own peak.
                let angle = TAU * if period == 0 { 0.5 } else { at as f64 / period as f64 };
                *to = a - b * libm::cos(angle) + c * libm::cos(2.0 * angle);
            }
            Ok(())
        })
    }
}

pub(super) struct MelWeights(DType);

impl MelWeights {
    pub fn build(attributes: &mut Attributes<'_>) -> Built {
        Ok(Box::new(Self(read_dtype(attributes)?)))
    }
}

impl Operator for MelWeights {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        (0..3).try_for_each(|index| operands.index(index).map(drop))?;
        operands.exactly(4, operands.float(3)?).map(|_| vec![self.0])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        positive_dim(operands, 2, "sample_rate")?;
        (3..5).try_for_each(|index| operands.check_single(index))?;
        Ok(vec![vec![positive_dim(operands, 1, "dft_length")?.div_floor(&2.into()) + 1, operands.dim(0)?]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (shape, number) = (results[0].shape()?, |index| operands.scalar::<f64>(index));
        let (bins, bands, length, rate) = (shape[0], shape[1], number(1)?, number(2)?);
        let (lower, upper) = (number(3)?, number(4)?);
        let bin_of = |hertz: f64| ((length + 1.0) * hertz / rate).floor() as usize;
        let fits = 0.0 <= lower && lower <= upper && bin_of(upper) <= bins;
        ensure!(fits, "the edges {lower} and {upper} must rise from 0 to half the sample rate of {rate}");
        // The mel scale's constant factor cancels.
        let [low, high] = [lower, upper].map(|hertz| libm::log1p(hertz / 700.0));
        let step = (high - low) / (bands as f64 + 2.0);
        let corner = |index: usize| bin_of(700.0 * libm::expm1(low + index as f64 * step));
        results[0].compute(|to: &mut [f64]| {
            to.fill(0.0);
            for band in 0..bands {
                let [left, peak, right] = [band, band + 1, band + 2].map(corner);
                for bin in left..right.max(peak + 1).min(bins) {
                    let foot = if bin < peak { left } else { right };
                    let slope = bin.abs_diff(foot) as f64 / peak.abs_diff(foot) as f64;
                    to[bin * bands + band] = if bin == peak { 1.0 } else { slope };
                }
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Op, Tensor};

    use crate::testing::*;

    #[test]
    fn windows() {
        let window = |op, size: i64| case(op, [Tensor::scalar(size)]);
        let symmetric = |name| Op::new(name).with("periodic", 0);
        check([
            window(Op::new("HannWindow"), 4).gives([floats(&[4], &[0., 0.5, 1., 0.5])]),
            window(Op::new("BlackmanWindow"), 4).gives([floats(&[4], &[0., 0.34, 1., 0.34])]),
            window(symmetric("HammingWindow"), 3).gives([floats(&[3], &[0.08, 1., 0.08])]),
            window(symmetric("HammingWindow").with("alpha", 2).with("beta", 1), 2).gives([floats(&[2], &[1., 1.])]),
            window(symmetric("HannWindow").with("output_datatype", "INT64"), 1).gives([list(&[1])]),
            window(symmetric("HannWindow"), 0).gives([counting(&[0])]),
            window(Op::new("HannWindow"), -1).fails("shape [-1]"),
        ]);
    }

    #[test]
    fn mel_bands_are_triangles() {
        let mel = |upper: f32| {
            let [bands, length, rate] = [1i64, 14, 15].map(Tensor::scalar);
            case(Op::new("MelWeightMatrix"), [bands, length, rate, Tensor::scalar(0f32), Tensor::scalar(upper)])
        };
        check([
            mel(7.).gives([floats(&[8, 1], &[0., 0.5, 1., 0.5, 0., 0., 0., 0.])]),
            mel(0.).gives([floats(&[8, 1], &[1., 0., 0., 0., 0., 0., 0., 0.])]),
            mel(20.).fails("half the sample rate"),
        ]);
    }
}
