//! `DynamicQuantizeLinear`, with the same bits as plain evaluation.

use std::sync::Mutex;

use millrace_ir::Result;
use millrace_ops::quantization::DynamicRange;
use millrace_ops::{Inputs, Output};
use millrace_runtime::Kernel;

use crate::Cpu;
use crate::maths::{at_least, at_most};
use crate::memory::part;
use crate::simd::{MAX_LANES, Simd, SimdBase, Wide, load_as, vectorized};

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
