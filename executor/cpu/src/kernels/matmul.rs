//! Products whose right operand is not a constant matrix, and is packed at each launch.

use millrace_ir::{Result, Threshold};
use millrace_ops::broadcast::broadcast_strides;
use millrace_ops::{Inputs, Output};
use millrace_runtime::Kernel;

use crate::Cpu;
use crate::gemm::{Epilogue, Matrix, Packed, Panels, Product, Strided};
use crate::memory::{SharedOut, admit_scratch, part, with_scratch};

/// The floats of the right operand that one task packs, unless a single panel is larger.
const PACKED_FLOATS: Threshold = Threshold::new(48 << 10, 40);

pub struct MatMul(pub Cpu);

impl Kernel for MatMul {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let Cpu { isa, pool } = &self.0;
        let (a, b, shape) = (operands.get(0)?, operands.get(1)?, results[0].shape()?);
        let (a_batch, a_matrix) = a.shape.split_at(a.rank().saturating_sub(2));
        let (b_batch, b_matrix) = b.shape.split_at(b.rank().saturating_sub(2));
        let (rows, depth) = (if a.rank() > 1 { a_matrix[0] } else { 1 }, b_matrix[0]);
        let columns = b_matrix.get(1).copied().unwrap_or(1);
        if depth == 0 {
            results[0].data()?.fill(0f32);
            return Ok(());
        }
        let batch = &shape[..a_batch.len().max(b_batch.len())];
        let [a_strides, b_strides] = [a_batch, b_batch].map(|own| broadcast_strides(own, batch.len()));
        let matrix_of = |strides: &[isize], item: usize| {
            let step = |(matrix, rest): (usize, usize), (size, &stride): (&usize, &isize)| {
                (matrix + rest % size * stride as usize, rest / size)
            };
            batch.iter().zip(strides).rev().fold((0, item), step).0
        };

        let whole = Panels { isa: *isa, depth, columns };
        let items: usize = batch.iter().product();
        let wanted = pool.tasks_for((items * rows).saturating_mul(whole.len())).div_ceil(items);
        let column_blocks = whole.len().div_ceil(PACKED_FLOATS.get()).max(wanted).min(whole.count());
        let row_blocks = wanted.div_ceil(column_blocks).min(rows.div_ceil(24));
        admit_scratch(
            &mut results[0],
            depth * whole.span(0..1).end,
            pool.threads().min(items * row_blocks * column_blocks),
        )?;
        let out = SharedOut::new(results[0].data()?);
        pool.run(items * row_blocks * column_blocks, &|task| {
            let (item, task) = (task / (row_blocks * column_blocks), task % (row_blocks * column_blocks));
            let (block, range) = (
                part(rows, row_blocks, task / column_blocks),
                part(whole.count(), column_blocks, task % column_blocks),
            );
            let span = whole.span(range);
            let (first, panels) = (span.start, Panels { columns: span.len(), ..whole });
            with_scratch(panels.len(), |packed| {
                let elements = &b.data()[matrix_of(&b_strides, item) * depth * columns + first..];
                panels.pack(Strided { elements, row_stride: columns, column_stride: 1 }, packed);
                let elements = &a.data()[(matrix_of(&a_strides, item) * rows + block.start) * depth..];
                let product = Product {
                    rows: block.len(),
                    left: &Matrix { elements, stride: depth },
                    panels,
                    packed: Packed::floats(packed),
                    epilogue: Epilogue::default(),
                    out: out.skip((item * rows + block.start) * columns + first),
                    out_stride: columns,
                };
                // SAFETY: each task has its own block of one item's result.
                unsafe { product.run_here() };
            });
        });
        Ok(())
    }
}
