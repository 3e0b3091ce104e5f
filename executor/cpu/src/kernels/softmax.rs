//! Softmax over the last axis.

use millrace_ir::{Op, Result, Threshold};
use millrace_ops::{Inputs, Output, axis_index};
use millrace_runtime::Kernel;

use super::Operands;
use crate::Cpu;
use crate::maths::exp_of_negative;
use crate::simd::{MAX_LANES, Simd, SimdBase, Wide, load, load_as, splat, store, vectorized};

/// Elements summed in FP32 before the sum moves on in FP64, which keeps long rows accurate.
pub const SUM_BLOCK: Threshold = Threshold::new(2048, 2 * MAX_LANES);

struct Softmax(Cpu);

pub fn choose(cpu: Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let axis = op.int("axis").unwrap_or(-1);
    let last = axis == -1
        || operands[0]?.fact.rank().is_some_and(|rank| axis_index(axis, rank).is_ok_and(|axis| axis + 1 == rank));
    (last && !op.flag("$flatten")).then(|| Box::new(Softmax(cpu)) as _)
}

impl Kernel for Softmax {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let input = operands.get(0)?;
        let len = input.shape[input.rank() - 1];
        self.0.pool.split(results[0].data()?, len, input.len() * 32, &|first, out| {
            let rows = input.data::<f32>()[first * len..].chunks_exact(len).zip(out.chunks_exact_mut(len));
            vectorized!(self.0.isa, simd => for (row, out) in rows {
                softmax(simd, row, out);
            });
        });
        Ok(())
    }
}

#[inline(always)]
fn softmax<S: Simd>(simd: S, row: &[f32], out: &mut [f32]) {
    let mut most = splat(simd, f32::NEG_INFINITY);
    for at in (0..row.len()).step_by(S::f32s::LEN) {
        let values = load(simd, row, at, f32::NEG_INFINITY);
        most = most.max(values);
        store(values, out, at);
    }
    let share = 1.0 / exponentiate(simd, out, most.reduce_max());
    for value in out {
        *value *= share;
    }
}

/// Replaces each value by e^(value − most), and gives their sum. That is NaN if a value is, or if `most` is infinite.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, row: &mut [f32], most: f32) -> f32 {
    let mut total = 0.0;
    for block in row.chunks_mut(SUM_BLOCK.get()) {
        let mut sum = Wide::splat(simd, 0.0);
        for at in (0..block.len()).step_by(MAX_LANES) {
            let powers = exp_of_negative(
                simd,
                load_as::<S, Wide<S>>(simd, block, at, f32::NEG_INFINITY) - Wide::splat(simd, most),
            );
            sum += powers;
            store(powers, block, at);
        }
        total += f64::from(sum.reduce_sum());
    }
    total as f32
}
