//! `MatMul` and `Gemm`.

use millrace_ir::Threshold;
use millrace_ops::broadcast::{broadcast_strides, broadcast_walk};
use millrace_ops::fused::takes;
use millrace_ops::strided::Walk;

use super::library::{Multiplier, filling, tiles};
use crate::command::{Factor, Matrix, Multiplication, ProductFusion};
use crate::kernels::Node;
use crate::kernels::launch::literal;
use crate::kernels::map::Map;
use crate::kernels::strided::Copier;
use crate::{DeviceTensor, Lowered};

/// Beyond this many products for one broadcast, copying the operands out to their full size is faster.
const MAX_PRODUCTS: usize = 16;

/// Up to these sizes, a request's own product is left to our kernel. One launch then serves a batch's requests, and
/// no library call varies with their lengths.
const SMALL_MULTIPLICATIONS: Threshold = Threshold::new(1 << 23, 0);
const SMALL_DEPTH: usize = 8192;
const SMALL_TILES: usize = 1024;

/// Two factors as NumPy's `matmul` sees them: stacks of matrices that broadcast.
pub struct Stacks<'a> {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// The axes before the matrices: of each factor, and of the result.
    pub batches: [&'a [usize]; 2],
    pub batch: &'a [usize],
}

impl<'a> Stacks<'a> {
    pub fn new(a: &'a DeviceTensor, b: &'a DeviceTensor, result: &'a DeviceTensor) -> Self {
        let batches = [a, b].map(|tensor| &tensor.shape[..tensor.shape.len().saturating_sub(2)]);
        let depth = a.shape[a.shape.len() - 1];
        let columns = if b.shape.len() > 1 { b.shape[b.shape.len() - 1] } else { 1 };
        // Against one matrix, all other axes are rows.
        if batches[1].is_empty() {
            return Self { rows: result.len() / columns, depth, columns, batches: [&[]; 2], batch: &[] };
        }
        let rows = if a.shape.len() > 1 { a.shape[a.shape.len() - 2] } else { 1 };
        Self { rows, depth, columns, batches, batch: &result.shape[..batches[0].len().max(batches[1].len())] }
    }

    /// Over the factors' matrices, in elements.
    pub fn walk(&self) -> Walk {
        let [a, b] = [(self.batches[0], self.rows), (self.batches[1], self.columns)].map(|(batch, lines)| {
            let strides = broadcast_strides(batch, self.batch.len()).into_iter();
            Vec::from_iter(strides.map(|stride| stride * (lines * self.depth) as isize))
        });
        Walk::new(self.batch, &[&a, &b])
    }

    pub fn tiles(&self) -> usize {
        self.batch.iter().product::<usize>() * tiles(self.rows, self.columns)
    }
}

fn is_constant(node: &Node<'_>, index: usize) -> bool {
    node.operand(index).is_some_and(|operand| operand.constant.is_some())
}

pub fn matmul(node: &Node<'_>) -> Option<Lowered> {
    let (dtype, rank) = (Some(node.result).filter(|&dtype| takes(dtype))?, node.rank(1)?);
    if rank > 2 {
        node.rank(0)?;
    }
    let has_weights = rank == 2 && is_constant(node, 1);
    let (copier, multiplier) = (Copier::new(dtype), Multiplier::new(dtype, dtype));
    let lowered = Lowered::new(vec![copier.source.clone(), multiplier.source.clone()], move |call, stream| {
        let (mut a, mut b, result) = (call.tensor(0)?.clone(), call.tensor(1)?.clone(), &call.results[0]);
        let stacks = Stacks::new(call.tensor(0)?, call.tensor(1)?, result);
        let Stacks { rows, depth, columns, batches, batch } = stacks;
        let one =
            Multiplication { rows: call.padded_rows.unwrap_or(rows), ..filling(result, [&a, &b], depth, columns) };
        let is_small = result.len().saturating_mul(depth) <= SMALL_MULTIPLICATIONS.get()
            && depth <= SMALL_DEPTH
            && stacks.tiles() <= SMALL_TILES;
        if depth == 0 || (is_small && !has_weights) {
            return multiplier.launch_own(stream, &one, &stacks.walk());
        }
        let mut walk = broadcast_walk(batch, &batches);
        if walk.run_count() > MAX_PRODUCTS {
            a = copier.expanded(stream, &a, [batch, &[rows, depth]].concat())?;
            b = copier.expanded(stream, &b, [batch, &[depth, columns]].concat())?;
            walk = broadcast_walk(batch, &[batch, batch]);
        }
        // Matrices of A that share one of B are a single taller matrix.
        let stacked = if walk.step(1) == 0 { walk.run_len() } else { 1 };
        let shared = Multiplication { rows: one.rows * stacked, batch: walk.run_len() / stacked, ..one };
        (0..walk.run_count()).try_for_each(|run| {
            let [a, b] = [(0, &a, rows * depth), (1, &b, depth * columns)].map(|(index, tensor, len)| Matrix {
                address: tensor.at(walk.offset(index, run) as usize * len),
                transposed: false,
                batch_stride: if shared.batch > 1 { walk.step(index) as usize * len } else { 0 },
            });
            let result = result.at(run * walk.run_len() * rows * columns);
            multiplier.launch(stream, Multiplication { a, b, result, ..shared })
        })
    });
    Some(if has_weights { lowered.padding_rows() } else { lowered })
}

pub fn gemm(node: &Node<'_>) -> Option<Lowered> {
    let (dtype, rank) = (Some(node.result).filter(|&dtype| takes(dtype))?, node.rank(0)?);
    let [alpha, beta] = ["alpha", "beta"].map(|name| node.op.float(name).unwrap_or(1.0));
    // With a factor of zero the library would not read the operands, and so would lose their NaNs.
    (alpha.is_normal() && beta.is_finite()).then_some(())?;
    let (transpose_a, transpose_b) = (node.op.flag("transA") && rank > 1, node.op.flag("transB"));
    let (has_weights, has_constant_c) = (is_constant(node, 1) && !transpose_a, is_constant(node, 2));
    let adder = Map::new(&[dtype; 2], dtype, &format!("x0 + x1 * {}", literal(beta)))?;
    let multiplier = Multiplier::new(dtype, dtype);
    let lowered = Lowered::new(vec![adder.source.clone(), multiplier.source.clone()], move |call, stream| {
        let (a, result) = (call.tensor(0)?, &call.results[0]);
        let (depth, columns) = (a.shape[rank - 1 - usize::from(transpose_a)], result.shape[rank - 1]);
        let mut product = filling(result, [a, call.tensor(1)?], depth, columns);
        (product.alpha, product.b.transposed) = (Factor(alpha), transpose_b);
        product.rows = call.padded_rows.unwrap_or(product.rows);
        if transpose_a {
            let rows = a.shape[rank - 1];
            (product.rows, product.batch) = (rows, product.rows / rows);
            product.a = Matrix { transposed: true, batch_stride: rows * depth, ..product.a };
        }
        let Some(c) = call.optional(2).filter(|_| beta != 0.0) else { return multiplier.launch(stream, product) };
        let is_bias = c.len() == columns && c.shape.last() == Some(&columns) && beta == 1.0 && product.batch == 1;
        // A constant has no room for padded rows.
        let is_addend = c.len() == result.len() && !(has_constant_c && call.padded_rows.is_some());
        let fusion = match (is_bias, is_addend) {
            (true, _) => Some(ProductFusion { bias: Some(c.address), ..ProductFusion::default() }),
            (_, true) => Some(ProductFusion { addend: Some((Factor(beta), c.address)), ..ProductFusion::default() }),
            _ => None,
        };
        multiplier.launch_fused(stream, product, fusion, |stream| adder.launch(stream, result, &[result, c], 0))
    });
    Some(if has_weights { lowered.padding_rows() } else { lowered })
}
