//! Formulas of operands that broadcast.

use millrace_ir::{Formula, Result};
use millrace_ops::broadcast::broadcast_walk;
use millrace_ops::strided::Walk;
use millrace_ops::{Inputs, Output};
use millrace_runtime::Kernel;

use crate::Cpu;
use crate::formula::{CHUNK, Program};
use crate::memory::with_scratch;

struct Pointwise {
    cpu: Cpu,
    program: Program,
}

pub fn choose(cpu: Cpu, formula: &Formula) -> Option<Box<dyn Kernel>> {
    Some(Box::new(Pointwise { cpu, program: Program::new(formula)? }))
}

impl Kernel for Pointwise {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let shape = results[0].shape()?;
        let out = results[0].data::<f32>()?;
        let source =
            |view: &millrace_ir::View<'_>| (view.len() < out.len()).then(|| broadcast_walk(&shape, &[view.shape]));
        let sources: Vec<(&[f32], _)> =
            operands.all().iter().flatten().map(|view| (view.data(), source(view))).collect();
        self.cpu.pool.split(out, CHUNK, out.len().saturating_mul(self.program.cost()), &|first, out| {
            with_scratch(self.program.scratch_len() + sources.len() * CHUNK, |scratch| {
                let (scratch, copies) = scratch.split_at_mut(self.program.scratch_len());
                for (start, out) in (first * CHUNK..).step_by(CHUNK).zip(out.chunks_mut(CHUNK)) {
                    let chunks =
                        sources.iter().zip(copies.chunks_mut(CHUNK)).map(|((elements, walk), copy)| match walk {
                            None => &elements[start..][..out.len()],
                            Some(walk) => stretch(elements, walk, start, &mut copy[..out.len()]),
                        });
                    self.program.run(self.cpu.isa, &chunks.collect::<Vec<_>>(), out, scratch);
                }
            });
        });
        Ok(())
    }
}

/// Fills `copy` with a broadcast operand's elements from position `start` of the result on.
fn stretch<'a>(elements: &[f32], walk: &Walk, start: usize, copy: &'a mut [f32]) -> &'a [f32] {
    let (mut run, mut skipped) = (start / walk.run_len(), start % walk.run_len());
    let mut rest = &mut *copy;
    while !rest.is_empty() {
        let (piece, later) = rest.split_at_mut(rest.len().min(walk.run_len() - skipped));
        let from = &elements[walk.offset(0, run) as usize..];
        if walk.step(0) == 0 {
            piece.fill(from[0])
        } else {
            piece.copy_from_slice(&from[skipped..][..piece.len()])
        }
        (rest, run, skipped) = (later, run + 1, 0);
    }
    copy
}
