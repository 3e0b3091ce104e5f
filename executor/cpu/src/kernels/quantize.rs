//! Conversions between FP32 and bytes that share one scale, with the same bits as plain evaluation.

use std::sync::Mutex;

use millrace_ir::{DType, Op, Result};
use millrace_ops::fused::Quantization;
use millrace_ops::quantization::DynamicRange;
use millrace_ops::{Inputs, Output};
use millrace_runtime::Kernel;

use super::levels::{Levels, lanes_at, put_lanes};
use super::{Operands, is_single};
use crate::Cpu;
use crate::maths::{at_least, at_most};
use crate::memory::part;
use crate::simd::{MAX_LANES, Simd, SimdBase, Wide, load_as, vectorized};

/// `QuantizeLinear` or `DequantizeLinear`, as its first operand's type tells.
struct Convert(Cpu);

pub fn choose(cpu: Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let dtype = |index: usize| Some(operands.get(index).copied()??.fact.dtype);
    let written = |name| millrace_ops::Attributes::new(op, 1).dtype(name).ok();
    let (floats, bytes) = match op.is("QuantizeLinear") {
        true => ([dtype(0), written("precision")?], written("output_dtype")?.or(dtype(2)).unwrap_or(DType::U8)),
        false => ([written("output_dtype")?, None], dtype(0)?),
    };
    let usable = floats.into_iter().chain([dtype(1)]).flatten().all(|dtype| dtype == DType::F32)
        && matches!(bytes, DType::U8 | DType::I8)
        && operands[1..].iter().flatten().copied().all(is_single);
    usable.then(|| Box::new(Convert(cpu)) as _)
}

impl Kernel for Convert {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        const UNIT: usize = 64;
        let (Cpu { isa, pool }, from, to) = (&self.0, operands.get(0)?, &mut results[0]);
        let (scale, zero_point) = (operands.scalar(1)?, operands.optional_scalar(2)?.unwrap_or(0));
        if from.dtype == DType::F32 {
            let quantization = Quantization { scale, zero_point, dtype: to.dtype() };
            pool.split(to.data()?, UNIT, 8 * from.len(), &|first, out| {
                vectorized!(*isa, simd => quantize(simd, quantization, &from.data()[UNIT * first..], out));
            });
        } else {
            let quantization = Quantization { scale, zero_point, dtype: from.dtype };
            pool.split(to.data()?, UNIT, 6 * from.len(), &|first, out| {
                vectorized!(*isa, simd => dequantize(simd, quantization, &from.bytes()[UNIT * first..], out));
            });
        }
        Ok(())
    }
}

#[inline(always)]
fn quantize<S: Simd>(simd: S, quantization: Quantization, values: &[f32], out: &mut [u8]) {
    let levels = Levels::new(simd, quantization);
    for at in (0..out.len()).step_by(MAX_LANES) {
        put_lanes(levels.bytes(load_as::<S, Wide<S>>(simd, values, at, 0.0) / levels.scale), &mut out[at..]);
    }
}

#[inline(always)]
fn dequantize<S: Simd>(simd: S, quantization: Quantization, bytes: &[u8], out: &mut [f32]) {
    let (levels, spare) = (Levels::new(simd, quantization), &mut [0; MAX_LANES]);
    for at in (0..out.len()).step_by(MAX_LANES) {
        put_lanes(levels.dequantize(*lanes_at(bytes, at, spare)), &mut out[at..]);
    }
}

pub struct DynamicQuantize(pub Cpu);

impl Kernel for DynamicQuantize {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (Cpu { isa, pool }, values) = (&self.0, operands.get(0)?.data::<f32>());
        let (tasks, ends) = (pool.threads_for(8 * values.len()), Mutex::new(Vec::new()));
        pool.run(tasks, &|task| {
            let found = vectorized!(*isa, simd => ends_of(simd, &values[part(values.len(), tasks, task)]));
            ends.lock().expect("no task panics").extend(found);
        });
        let range = DynamicRange::of(&ends.into_inner().expect("no task panics"));
        pool.split(results[0].data()?, 64, 8 * values.len(), &|first, out| {
            vectorized!(*isa, _simd => range.quantize(&values[64 * first..], out));
        });
        range.report(&mut results[1..])
    }
}

/// The least and greatest of 0 and these values, leaving out NaN.
#[inline(always)]
fn ends_of<S: Simd>(simd: S, values: &[f32]) -> [f32; 2] {
    let [mut least, mut most] = [Wide::splat(simd, 0.0); 2];
    for at in (0..values.len()).step_by(MAX_LANES) {
        let next = load_as(simd, values, at, 0.0);
        (least, most) = (at_most(least, next), at_least(most, next));
    }
    [least.reduce_min(), most.reduce_max()]
}
