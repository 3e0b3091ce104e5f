//! Rows of a table in groups. It lies in a product's panels, so a tied one is held once.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use millrace_ir::Result;
use millrace_ops::fused::IntegerLookup;
use millrace_ops::indexing::position;
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::WIDTH;
use super::weights::Weights;
use crate::kernels::Operands;
use crate::memory::{admit_scratch, with_scratch};
use crate::simd::vectorized;
use crate::{Cpu, interrupt};

/// The multiply-adds that take as long as fetching and widening one weight.
const WORK: usize = 32;

/// The table's rows are this matrix's columns.
struct Lookup(Weights);

pub fn choose(cpu: &Cpu, lookup: IntegerLookup, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    Some(Box::new(Lookup(Weights::new(cpu, lookup.0, operands[0]?)?)))
}

impl Kernel for Lookup {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        Some(self.0.packing(0))
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (table, indices) = (cast_slice(operands.get(0)?.bytes()), operands.numbers::<i64>(1)?);
        let Weights { cpu, method, groups, columns: rows } = &self.0;
        indices.iter().try_for_each(|&index| position(index, 0, *rows).map(drop))?;
        admit_scratch(&mut results[0], groups.row_words(), cpu.threads().min(indices.len()))?;
        let work = WORK * groups.depth * indices.len();
        cpu.pool.split(results[0].data()?, groups.depth, work, &|first, out: &mut [f32]| {
            with_scratch(groups.row_words(), |words| {
                let words: &mut [u32] = cast_slice_mut(words);
                for (out, index) in out.chunks_exact_mut(groups.depth).zip(&indices[first..]) {
                    if interrupt::has_stopped() {
                        return;
                    }
                    let row = index.rem_euclid(*rows as i64) as usize;
                    let panel = self.0.panel(table, row / WIDTH);
                    words.iter_mut().zip(panel).for_each(|(word, line)| *word = line[row % WIDTH]);
                    method.reorder(*groups, words);
                    vectorized!(cpu.isa, _simd => groups.decode(words, out));
                }
            });
        });
        Ok(())
    }
}
