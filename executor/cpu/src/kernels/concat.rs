//! Joins tensors of FP32 on all threads.

use millrace_ir::Result;
use millrace_ops::{Inputs, Output, axis_index};
use millrace_runtime::Kernel;

use crate::Cpu;
use crate::simd::MAX_LANES;

/// What copying an element costs, in multiply-adds.
const ELEMENT_WORK: usize = 8;

pub struct Concat(pub Cpu, pub i64);

impl Kernel for Concat {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (&Self(ref cpu, axis), shape) = (self, results[0].shape()?);
        let rows: usize = shape[..axis_index(axis, shape.len())?].iter().product();
        let parts = operands.all().iter().flatten().filter(|part| !part.is_empty());
        let (parts, out) = (parts.map(|part| (part.data::<f32>(), part.len() / rows)), results[0].data::<f32>()?);
        let (parts, width) = (millrace_ir::heap::Collect::collect_reserved(parts), out.len() / rows);
        cpu.pool.split(out, MAX_LANES, out.len().saturating_mul(ELEMENT_WORK), &|first, mut out| {
            let mut skipped = first * MAX_LANES % width;
            for row in first * MAX_LANES / width.. {
                for &(elements, len) in &parts {
                    let from = &elements[row * len..][skipped.min(len)..len];
                    let to = out.split_off_mut(..from.len().min(out.len())).unwrap_or_default();
                    to.copy_from_slice(&from[..to.len()]);
                    if out.is_empty() {
                        return;
                    }
                    skipped = skipped.saturating_sub(len);
                }
            }
        });
        Ok(())
    }
}
