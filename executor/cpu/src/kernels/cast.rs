//! Casts between FP32 and the 16-bit floats, with the same bits as plain evaluation.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use millrace_ir::{DType, DataMut, Error, Op, Result};
use millrace_ops::{Attributes, Inputs, Output};
use millrace_runtime::Kernel;

use super::Operands;
use crate::Cpu;
use crate::simd::vectorized;

/// Elements that threads never split, so that they share no cache line.
const UNIT: usize = 64;

struct Cast(Cpu);

pub fn choose(cpu: Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    match (operands[0]?.fact.dtype, Attributes::new(op, 1).dtype("to").ok()??) {
        (DType::F32, DType::F16 | DType::BF16) | (DType::F16 | DType::BF16, DType::F32) => Some(Box::new(Cast(cpu))),
        _ => None,
    }
}

impl Kernel for Cast {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (input, to) = (operands.get(0)?, results[0].dtype());
        let DataMut::Bytes(out) = results[0].raw()? else { return Err(Error::internal("floats are held as bytes")) };
        let bytes = input.bytes();
        match (input.dtype, to) {
            (DType::F16, _) => self.convert(
                bytes,
                out,
                #[inline(always)]
                |from: &[u16], to| {
                    from.reinterpret_cast::<f16>().convert_to_f32_slice(to);
                },
            ),
            (DType::BF16, _) => self.convert(
                bytes,
                out,
                #[inline(always)]
                |from: &[u16], to| {
                    from.reinterpret_cast::<bf16>().convert_to_f32_slice(to);
                },
            ),
            (_, DType::F16) => self.convert(
                bytes,
                out,
                #[inline(always)]
                |from, to: &mut [u16]| {
                    to.reinterpret_cast_mut::<f16>().convert_from_f32_slice(from);
                },
            ),
            _ => self.convert(
                bytes,
                out,
                #[inline(always)]
                |from, to: &mut [u16]| {
                    to.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(from);
                },
            ),
        }
        Ok(())
    }
}

impl Cast {
    fn convert<A: Pod + Sync, B: Pod + Send>(&self, from: &[u8], to: &mut [u8], each: impl Fn(&[A], &mut [B]) + Sync) {
        let (Cpu { isa, pool }, from) = (&self.0, cast_slice::<_, A>(from));
        pool.split(cast_slice_mut(to), UNIT, 4 * from.len(), &|first, to| {
            vectorized!(*isa, _simd => each(&from[first * UNIT..][..to.len()], to));
        });
    }
}
