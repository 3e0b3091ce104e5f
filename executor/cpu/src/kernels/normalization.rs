//! Layer and RMS normalisation, a row at a time: in FP32, or in FP64 for a row that FP32 would spoil.

use millrace_ir::{Op, Result};
use millrace_ops::{Inputs, Output, axis_index};
use millrace_runtime::Kernel;

use super::Operands;
use super::softmax::SUM_BLOCK;
use crate::Cpu;
use crate::simd::{MAX_LANES, Simd, SimdBase, SimdFloat, load, splat, store, vectorized};

/// The most that a mean's square may be over the variance, before its rounding shows in the distances from it.
const MOST_OFFSET: f64 = 64.0;
/// Below this, squares may have vanished.
const LEAST_VARIANCE: f32 = 1e-30;

struct Normalization {
    cpu: Cpu,
    len: usize,
    epsilon: f32,
    centred: bool,
}

pub fn choose(cpu: Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let shape = operands[0]?.fact.shape.as_ref()?;
    let row = millrace_ir::known_sizes(&shape[axis_index(op.int("axis").unwrap_or(-1), shape.len()).ok()?..])?;
    let elementwise = operands[1..].iter().flatten().all(|operand| operand.fact.sizes().as_ref() == Some(&row));
    let len = millrace_ir::element_count(&row).ok().filter(|&len| len > 0 && elementwise)?;
    let epsilon = op.float("epsilon").unwrap_or(1e-5);
    Some(Box::new(Normalization { cpu, len, epsilon, centred: op.is("LayerNormalization") }))
}

impl Kernel for Normalization {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (input, scale) = (operands.get(0)?.data::<f32>(), operands.get(1)?.data());
        let bias = operands.optional(2).map(|bias| bias.data());
        self.cpu.pool.split(results[0].data()?, self.len, input.len() * 12, &|first, out| {
            let rows = input[first * self.len..].chunks_exact(self.len).zip(out.chunks_exact_mut(self.len));
            vectorized!(self.cpu.isa, simd => for (row, out) in rows {
                self.normalise(simd, row, scale, bias, out);
            });
        });
        // Mean and InvStdDev, which few programs ask for.
        for (index, result) in results[1..].iter_mut().enumerate() {
            let statistic = |row| self.wide_statistics(row)[index] as f32;
            result.compute(|out: &mut [f32]| {
                out.iter_mut().zip(input.chunks_exact(self.len)).for_each(|(out, row)| *out = statistic(row));
                Ok(())
            })?;
        }
        Ok(())
    }
}

impl Normalization {
    /// The mean, and the inverse of the deviation from it. Two passes, since a mean of squares would cancel.
    /// `None` if FP32 is too narrow for them.
    #[inline(always)]
    fn statistics<S: Simd>(&self, simd: S, row: &[f32]) -> Option<[f32; 2]> {
        let mean = if self.centred { (sum::<S, false>(simd, row, 0.0) / row.len() as f64) as f32 } else { 0.0 };
        let variance = sum::<S, true>(simd, row, mean) / row.len() as f64;
        let padded = variance as f32 + self.epsilon;
        let holds = f64::from(mean).powi(2) <= MOST_OFFSET * variance && (LEAST_VARIANCE..=f32::MAX).contains(&padded);
        holds.then_some([mean, 1.0 / padded.sqrt()])
    }

    /// In FP64 the sum of equal numbers is exact, and no square overflows or vanishes.
    #[inline(always)]
    fn wide_statistics(&self, row: &[f32]) -> [f64; 2] {
        let mean = if self.centred { wide_mean(row, |x| x) } else { 0.0 };
        [mean, (wide_mean(row, |x| (x - mean) * (x - mean)) + f64::from(self.epsilon)).sqrt().recip()]
    }

    #[cold]
    fn normalise_widely(&self, row: &[f32], scale: &[f32], bias: Option<&[f32]>, out: &mut [f32]) {
        vectorized!(self.cpu.isa, _simd => {
            let [mean, inverse] = self.wide_statistics(row);
            for ((out, &x), scale) in out.iter_mut().zip(row).zip(scale) {
                *out = ((f64::from(x) - mean) * inverse) as f32 * scale;
            }
            for (out, shift) in out.iter_mut().zip(bias.unwrap_or_default()) {
                *out += shift;
            }
        });
    }

    #[inline(always)]
    fn normalise<S: Simd>(&self, simd: S, row: &[f32], scale: &[f32], bias: Option<&[f32]>, out: &mut [f32]) {
        let Some([mean, inverse]) = self.statistics(simd, row) else {
            return self.normalise_widely(row, scale, bias, out);
        };
        for at in (0..row.len()).step_by(S::f32s::LEN) {
            let unit = (load(simd, row, at, 0.0) - splat(simd, mean)) * splat(simd, inverse);
            let shift = if let Some(bias) = bias { load(simd, bias, at, 0.0) } else { splat(simd, 0.0) };
            store(unit.mul_add(load(simd, scale, at, 0.0), shift), out, at);
        }
    }
}

#[inline(always)]
fn wide_mean(row: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    let ((groups, rest), mut sums) = (row.as_chunks::<MAX_LANES>(), [0.0; MAX_LANES]);
    for group in groups {
        for (sum, &x) in sums.iter_mut().zip(group) {
            *sum += term(x.into());
        }
    }
    sums.into_iter().chain(rest.iter().map(|&x| term(x.into()))).sum::<f64>() / row.len() as f64
}

/// The sum of the values' distances from `centre`, or of their squares.
#[inline(always)]
fn sum<S: Simd, const SQUARED: bool>(simd: S, row: &[f32], centre: f32) -> f64 {
    let mut total = 0.0;
    for block in row.chunks(SUM_BLOCK.get()) {
        let mut sums = [splat(simd, 0.0); 4];
        for start in (0..block.len()).step_by(4 * S::f32s::LEN) {
            for (index, sum) in sums.iter_mut().enumerate() {
                let at = block.len().min(start + index * S::f32s::LEN);
                let distance = load(simd, block, at, centre) - splat(simd, centre);
                *sum = if SQUARED { distance.mul_add(distance, *sum) } else { *sum + distance };
            }
        }
        total += f64::from(((sums[0] + sums[1]) + (sums[2] + sums[3])).reduce_sum());
    }
    total
}
