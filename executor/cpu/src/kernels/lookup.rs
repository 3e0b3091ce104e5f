//! Rows of a constant table. A tied one is read from the panels of its product, so that it is held once.

use std::sync::Arc;

use millrace_ir::{Op, Result};
use millrace_ops::fused::{self, Linear};
use millrace_ops::indexing::position;
use millrace_ops::{Inputs, Output};
use millrace_runtime::{Kernel, Packing};

use super::Operands;
use super::weights::Weights;
use crate::gemm::Panels;
use crate::memory::{admit_scratch, with_scratch};
use crate::{Cpu, interrupt};

/// The multiply-adds that take as long as fetching and widening one weight.
const WORK: usize = 16;

struct Lookup {
    cpu: Cpu,
    /// The table's rows are this matrix's columns.
    weights: Weights,
    tied: bool,
}

pub fn choose(cpu: Cpu, op: &Op, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let fused::Lookup { blocks, tied } = fused::Lookup::of(op)?;
    let weights = Weights::new(&cpu, &Linear { transposed: true, blocks, activation: None }, operands[0]?)?;
    Some(Box::new(Lookup { cpu, weights, tied }))
}

impl Kernel for Lookup {
    fn packing(&self) -> Option<Arc<dyn Packing>> {
        self.tied.then(|| self.weights.packing(0))
    }

    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (table, indices) = (operands.get(0)?.bytes(), operands.numbers::<i64>(1)?);
        let (Panels { depth: width, columns: rows, .. }, row_bytes) =
            (self.weights.panels, self.weights.column_bytes());
        indices.iter().try_for_each(|&index| position(index, 0, rows).map(drop))?;
        let scratch_len = if self.tied { row_bytes.div_ceil(size_of::<f32>()) } else { 0 };
        admit_scratch(&mut results[0], scratch_len, self.cpu.threads().min(indices.len()))?;
        self.cpu.pool.split(results[0].data()?, width, WORK * width * indices.len(), &|first, out: &mut [f32]| {
            with_scratch(scratch_len, |scratch| {
                for (out, index) in out.chunks_exact_mut(width).zip(&indices[first..]) {
                    if interrupt::has_stopped() {
                        return;
                    }
                    let row = index.rem_euclid(rows as i64) as usize;
                    let encoded = if self.tied {
                        let copy = &mut bytemuck::cast_slice_mut(scratch)[..row_bytes];
                        self.weights.read_column(table, row, copy);
                        copy
                    } else {
                        &table[row * row_bytes..][..row_bytes]
                    };
                    self.weights.encoding.decode(encoded, out);
                }
            });
        });
        Ok(())
    }
}
