//! Random tensors. With a `seed`, every request draws the same numbers.

use std::f64::consts::TAU;

use fastrand::Rng;
use half::{bf16, f16};
use millrace_ir::heap;
use millrace_ir::{DType, Dim, Result, Shape, bail, ensure};

use crate::number::Number;
use crate::{Attributes, Facts, Inferred, Inputs, Operator, Output, Role, Types, with_float};

#[derive(Clone, Copy)]
struct Seed(Option<f32>);

impl Seed {
    fn start(self) -> Rng {
        self.0.map_or_else(Rng::new, |seed| Rng::with_seed(seed.to_bits().into()))
    }
}

enum Distribution {
    Normal {
        mean: f64,
        deviation: f64,
    },
    Uniform {
        low: f64,
        high: f64,
    },
    /// The operand holds each element's chance of being 1.
    Bernoulli,
}

impl Distribution {
    fn normal(attributes: &mut Attributes<'_>) -> Result<Self> {
        let (mean, deviation) = (attributes.float_or("mean", 0.0)?, attributes.float_or("scale", 1.0)?);
        Ok(Self::Normal { mean: mean.into(), deviation: deviation.into() })
    }

    fn uniform(attributes: &mut Attributes<'_>) -> Result<Self> {
        let (low, high) = (attributes.float_or("low", 0.0)?, attributes.float_or("high", 1.0)?);
        Ok(Self::Uniform { low: low.into(), high: high.into() })
    }

    /// `dtype` is the result's, to which `to` will be rounded.
    fn draw<T: Number>(&self, rng: &mut Rng, operands: &Inputs<'_>, dtype: DType, to: &mut [T]) -> Result<()> {
        match *self {
            Self::Normal { mean, deviation } => {
                // The Box-Muller transform makes two at a time.
                for pair in to.chunks_mut(2) {
                    let radius = deviation * (-2.0 * libm::log(1.0 - rng.f64())).sqrt();
                    let (sine, cosine) = libm::sincos(TAU * rng.f64());
                    pair.iter_mut().zip([sine, cosine]).for_each(|(to, part)| *to = T::from_f64(mean + radius * part));
                }
            }
            Self::Uniform { low, high } => to.fill_with(|| {
                let value = low + (high - low) * rng.f64();
                // The range excludes `high`, but rounding could reach it.
                T::from_f64(if low < high && rounded(value, dtype) >= high { low } else { value })
            }),
            Self::Bernoulli => {
                for (to, &chance) in to.iter_mut().zip(operands.numbers::<f64>(0)?.iter()) {
                    *to = if rng.f64() < chance { T::ONE } else { T::ZERO };
                }
            }
        }
        Ok(())
    }
}

/// A number as a result of this float type holds it.
fn rounded(value: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::from_f32(value as f32).into(),
        DType::BF16 => bf16::from_f32(value as f32).into(),
        DType::F32 => (value as f32).into(),
        _ => value,
    }
}

/// Draws each element on its own.
struct Random {
    distribution: Distribution,
    /// Where these are left out, they are the operand's.
    shape: Option<Shape>,
    dtype: Option<DType>,
    seed: Seed,
}

impl Random {
    fn like(distribution: Distribution, attributes: &mut Attributes<'_>) -> Result<Self> {
        Ok(Self { distribution, shape: None, dtype: attributes.dtype("dtype")?, seed: Seed(attributes.float("seed")?) })
    }

    fn shaped(distribution: Distribution, attributes: &mut Attributes<'_>) -> Result<Self> {
        let shape = attributes.required("shape", Attributes::ints)?.into_iter().map(Dim::Known).collect();
        let like = Self::like(distribution, attributes)?;
        Ok(Self { shape: Some(shape), dtype: like.dtype.or(Some(DType::F32)), ..like })
    }
}

pub fn normal(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
    Ok(Box::new(Random::shaped(Distribution::normal(attributes)?, attributes)?))
}

pub fn normal_like(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
    Ok(Box::new(Random::like(Distribution::normal(attributes)?, attributes)?))
}

pub fn uniform(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
    Ok(Box::new(Random::shaped(Distribution::uniform(attributes)?, attributes)?))
}

pub fn uniform_like(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
    Ok(Box::new(Random::like(Distribution::uniform(attributes)?, attributes)?))
}

pub fn bernoulli(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
    Ok(Box::new(Random::like(Distribution::Bernoulli, attributes)?))
}

impl Operator for Random {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        if self.shape.is_none() {
            operands.get(0)?;
        }
        let dtype = self.dtype.map_or_else(|| operands.get(0), Ok)?;
        let allowed = match self.distribution {
            Distribution::Bernoulli => operands.float(0).map(|_| dtype != DType::Text)?,
            _ => dtype.is_float(),
        };
        ensure!(allowed, "the result cannot be {dtype}");
        Ok(vec![dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        Ok(vec![self.shape.as_deref().map_or_else(|| operands.shape(0), Ok)?.to_vec()])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (rng, dtype) = (&mut self.seed.start(), results[0].dtype());
        with_float!(dtype, T => results[0].compute::<T>(|to| self.distribution.draw(rng, operands, dtype, to)))
    }

    fn role(&self) -> Role {
        Role::Random
    }
}

pub struct Multinomial {
    samples: i64,
    dtype: DType,
    seed: Seed,
}

impl Multinomial {
    pub fn build(attributes: &mut Attributes<'_>) -> Result<Box<dyn Operator>> {
        let (samples, dtype) = (attributes.int_or("sample_size", 1)?, attributes.dtype("dtype")?.unwrap_or(DType::I32));
        ensure!(samples >= 0, "sample_size is {samples}, but cannot be negative");
        ensure!(matches!(dtype, DType::I32 | DType::I64), "the result cannot be {dtype}");
        Ok(Box::new(Self { samples, dtype, seed: Seed(attributes.float("seed")?) }))
    }
}

impl Operator for Multinomial {
    fn types(&self, operands: &Types<'_>) -> Result<Vec<DType>> {
        operands.float(0).map(|_| vec![self.dtype])
    }

    fn shapes(&self, operands: &Facts<'_>) -> Inferred<Vec<Shape>> {
        let [batch, classes] = operands.shape(0)? else {
            bail!("the input has rank {}, but must be a matrix", operands.rank(0));
        };
        ensure!(!classes.is(0), "there are no classes to draw from");
        Ok(vec![vec![batch.clone(), self.samples.into()]])
    }

    fn eval(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (classes, mut rng) = (operands.get(0)?.shape[1], self.seed.start());
        let mut logits = heap::owned(operands.numbers::<f64>(0)?);
        results[0].compute(|to: &mut [i64]| {
            let rows = logits.chunks_exact_mut(classes).zip(to.chunks_exact_mut(self.samples as usize));
            for (row, (running, to)) in rows.enumerate() {
                let greatest = running.iter().copied().fold(f64::NEG_INFINITY, Number::greatest);
                ensure!(greatest.is_finite(), "row {row} has no probabilities: its greatest logit is {greatest}");
                let mut total = 0.0;
                for entry in running.iter_mut() {
                    total += libm::exp(*entry - greatest);
                    *entry = total;
                }
                to.fill_with(|| {
                    // Above 0 and at most the total, so a class with no chance is never drawn.
                    let drawn = (1.0 - rng.f64()) * total;
                    running.partition_point(|&sum| sum < drawn) as i64
                });
            }
            Ok(())
        })
    }

    fn role(&self) -> Role {
        Role::Random
    }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{DType, Op, Tensor};

    use crate::evaluate;
    use crate::number::converted;
    use crate::testing::*;

    const COUNT: usize = 20_001;

    fn draw(op: &Op, operand: Option<&Tensor>) -> Vec<f64> {
        let operands: Vec<_> = operand.iter().map(|operand| Some(operand.view())).collect();
        converted(evaluate(op, &operands).unwrap().view()).into_owned()
    }

    #[test]
    fn draws_have_their_mean_and_deviation_and_follow_their_seed() {
        let shaped = |name| Op::new(name).with("shape", vec![COUNT as i64]);
        let (chances, logits) = (floats(&[COUNT], &[0.2; COUNT]), floats(&[1, 2], &[100., 100. + 4f32.ln()]));
        for (op, operand, mean, deviation) in [
            (shaped("RandomNormal").with("mean", 3.0).with("scale", 0.5), None, 3.0, 0.5),
            (Op::new("RandomNormalLike").with("dtype", "FP64"), Some(&chances), 0.0, 1.0),
            (shaped("RandomUniform").with("low", -1.0).with("high", 2.0), None, 0.5, 0.866),
            (Op::new("RandomUniformLike").with("dtype", "FP16"), Some(&chances), 0.5, 0.289),
            (Op::new("Bernoulli").with("dtype", "BOOL"), Some(&chances), 0.2, 0.4),
            (Op::new("Multinomial").with("sample_size", COUNT as i64), Some(&logits), 0.8, 0.4),
        ] {
            let seeded = |seed: f32| draw(&op.clone().with("seed", seed), operand);
            let values = seeded(1.0);
            let moment = |power| values.iter().map(|value| (value - mean).powi(power)).sum::<f64>() / COUNT as f64;
            assert!(moment(1).abs() < 0.03 && (moment(2).sqrt() - deviation).abs() < 0.03, "{}", op.name);
            assert!(values == seeded(1.0) && values != seeded(1.5), "{}", op.name);
            assert!(draw(&op, operand) != draw(&op, operand), "{}", op.name);
        }
    }

    #[test]
    fn a_uniform_draw_is_never_rounded_up_to_its_bound() {
        for (dtype, low, high) in [("FP16", 0.0, 1.0), ("BF16", 0.0, 1.0), ("FP32", 1e6, 1e6 + 1f32)] {
            let op = Op::new("RandomUniform").with("shape", vec![COUNT as i64]).with("dtype", dtype).with("seed", 1.0);
            let values = draw(&op.with("low", low).with("high", high), None);
            assert!(values.iter().all(|&value| (low..high).contains(&(value as f32))), "{dtype}");
        }
    }

    #[test]
    fn certainties_and_errors() {
        let never = f32::NEG_INFINITY;
        let choose = |logits| case(Op::new("Multinomial").with("sample_size", 2), [logits]);
        check([
            case(Op::new("Bernoulli"), [floats(&[2], &[0., 1.])]).gives([floats(&[2], &[0., 1.])]),
            choose(floats(&[2, 2], &[never, 0., 5., never])).gives([cast(&ints(&[2, 2], &[1, 1, 0, 0]), DType::I32)]),
            choose(floats(&[1, 1], &[never])).fails("row 0 has no probabilities"),
            choose(counting(&[1, 0])).fails("no classes"),
            case(Op::new("RandomNormalLike"), [list(&[1])]).fails("cannot be INT64"),
            case::<Tensor>(Op::new("RandomUniform").with("shape", vec![-1i64]), []).fails("[-1]"),
        ]);
    }
}
