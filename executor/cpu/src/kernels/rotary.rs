//! Rotary position embedding. Nothing is contracted, so its bits are those of plain evaluation.

use millrace_ir::Result;
use millrace_ops::fused::RotaryEmbedding;
use millrace_ops::{Inputs, Output};
use millrace_runtime::Kernel;

use crate::Cpu;
use crate::simd::{Simd, SimdBase, vectorized};

/// What an element costs, in multiply-adds of a product. It is bound by memory.
const ELEMENT_WORK: usize = 16;

pub struct Rotary(pub Cpu, pub RotaryEmbedding);

impl Kernel for Rotary {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (Self(cpu, settings), x, cos, sin) = (self, operands.get(0)?, operands.get(1)?, operands.get(2)?);
        let (depth, pairs) = (x.shape[3], cos.shape[2]);
        let (elements, cosines, sines) = (x.data::<f32>(), cos.data::<f32>(), sin.data::<f32>());
        cpu.pool.split(results[0].data()?, depth, x.len().saturating_mul(ELEMENT_WORK), &|first, out| {
            let rows = elements[first * depth..].chunks_exact(depth).zip(out.chunks_exact_mut(depth));
            vectorized!(cpu.isa, simd => for (row, (head, out)) in (first..).zip(rows) {
                let cosines = &cosines[settings.angles_of(row, x.shape, cos.shape)..][..pairs];
                let sines = &sines[settings.angles_of(row, x.shape, sin.shape)..][..pairs];
                rotate(simd, settings.interleaved, head, [cosines, sines], out);
            });
        });
        Ok(())
    }
}

#[inline(always)]
fn rotate<S: Simd>(simd: S, interleaved: bool, x: &[f32], [cos, sin]: [&[f32]; 2], out: &mut [f32]) {
    let (pairs, lanes) = (cos.len(), S::f32s::LEN);
    let whole = pairs / lanes * lanes;
    for pair in (0..whole).step_by(lanes) {
        let (first, second) = if interleaved { (2 * pair, 2 * pair + lanes) } else { (pair, pairs + pair) };
        let (a, b) = (vector(simd, x, first), vector(simd, x, second));
        let (a, b) = if interleaved { a.deinterleave(b) } else { (a, b) };
        let (cos, sin) = (vector(simd, cos, pair), vector(simd, sin, pair));
        let (a, b) = (a * cos - b * sin, b * cos + a * sin);
        let (a, b) = if interleaved { a.interleave(b) } else { (a, b) };
        a.store_slice(&mut out[first..][..lanes]);
        b.store_slice(&mut out[second..][..lanes]);
    }
    for pair in whole..pairs {
        let (a, b) = if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pairs + pair) };
        (out[a], out[b]) = (x[a] * cos[pair] - x[b] * sin[pair], x[b] * cos[pair] + x[a] * sin[pair]);
    }
    if 2 * pairs < x.len() {
        out[2 * pairs..].copy_from_slice(&x[2 * pairs..]);
    }
}

#[inline(always)]
fn vector<S: Simd>(simd: S, values: &[f32], at: usize) -> S::f32s {
    S::f32s::from_slice(simd, &values[at..][..S::f32s::LEN])
}
