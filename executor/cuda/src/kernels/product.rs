//! Matrix products, which cuBLASLt computes.
//!
//! Its ReLU and GELU epilogues are not used: the first does not promise to keep NaN, and the second approximates.

use millrace_ir::{DType, Result};
use millrace_ops::broadcast::broadcast_walk;
use millrace_ops::fused::{BIAS, Linear, RESIDUAL};

use super::Node;
use super::launch::literal;
use super::map::{Epilogue, Map};
use super::strided::Copier;
use crate::command::{Factor, Matrix, Product};
use crate::lowered::Stream;
use crate::{Call, Command, DeviceTensor, Lowered};

/// Beyond this many products for one broadcast, copying the operands out to their full size is faster.
const MAX_PRODUCTS: usize = 16;

/// `Some` if the libraries compute in this type.
pub fn library_type(node: &Node<'_>) -> Option<DType> {
    Some(node.result).filter(|dtype| matches!(dtype, DType::F32 | DType::F16))
}

/// One product with no epilogue that fills the result.
fn plain(result: &DeviceTensor, [a, b]: [&DeviceTensor; 2], depth: usize, columns: usize) -> Product {
    let [a, b] = [a, b].map(|tensor| Matrix { address: tensor.address, transposed: false, batch_stride: 0 });
    let (dtype, rows, result) = (result.dtype, result.len() / columns, result.address);
    Product { dtype, rows, columns, depth, batch: 1, a, b, result, alpha: Factor(1.0), addend: None, bias: None }
}

/// Multiplies the last axis of the first operand by the second, and applies the epilogue.
pub fn launch_linear(stream: &mut Stream, call: &Call<'_>, transposed: bool, epilogue: &Epilogue) -> Result<()> {
    let (x, result) = (call.tensor(0)?, &call.results[0]);
    let [depth, columns] = [x, result].map(|tensor| tensor.shape[tensor.shape.len() - 1]);
    let mut product = plain(result, [x, call.tensor(1)?], depth, columns);
    product.b.transposed = transposed;
    product.rows = call.padded_rows.unwrap_or(product.rows);
    if depth == 0 {
        stream.zero(result);
    } else if epilogue.activates {
        stream.commands.push(Command::Product(product));
    } else {
        product.bias = call.optional(BIAS).map(|bias| bias.address);
        product.addend = call.optional(RESIDUAL).map(|residual| (Factor(1.0), residual.address));
        stream.commands.push(Command::Product(product));
        return Ok(());
    }
    epilogue.launch(stream, call, 0)
}

pub fn linear(node: &Node<'_>, step: &Linear) -> Option<Lowered> {
    // The library multiplies operands of one type, so narrower weights are widened at load.
    node.rank(1).filter(|&rank| rank == 2 && node.dtype(1) == Some(node.result))?;
    let (transposed, epilogue) = (step.transposed, Epilogue::new(node, step.activation.as_ref())?);
    Some(
        Lowered::new(epilogue.sources(), move |call, stream| launch_linear(stream, call, transposed, &epilogue))
            .padding_rows(),
    )
}

pub fn matmul(node: &Node<'_>) -> Option<Lowered> {
    // Against one matrix, all other axes are rows.
    if node.rank(1)? > 2 {
        node.rank(0)?;
    }
    let copier = Copier::new(library_type(node)?);
    Some(Lowered::new(vec![copier.source.clone()], move |call, stream| {
        let (mut a, mut b, result) = (call.tensor(0)?.clone(), call.tensor(1)?.clone(), &call.results[0]);
        if a.shape.len() == 1 {
            a.shape.insert(0, 1);
        }
        if b.shape.len() == 1 {
            b.shape.push(1);
        }
        let [a_axes, b_axes] = [&a, &b].map(|tensor| tensor.shape.len() - 2);
        let (rows, depth, columns) = (a.shape[a_axes], a.shape[a_axes + 1], b.shape[b_axes + 1]);
        if depth == 0 {
            stream.zero(result);
            return Ok(());
        }
        let batch = &result.shape[..a_axes.max(b_axes)];
        let mut walk = broadcast_walk(batch, &[&a.shape[..a_axes], &b.shape[..b_axes]]);
        if walk.run_count() > MAX_PRODUCTS {
            a = copier.expanded(stream, &a, [batch, &[rows, depth]].concat())?;
            b = copier.expanded(stream, &b, [batch, &[depth, columns]].concat())?;
            walk = broadcast_walk(batch, &[batch, batch]);
        }
        // Matrices of A that share one of B are a single taller matrix.
        let stacked = if walk.step(1) == 0 { walk.run_len() } else { 1 };
        let shared = Product {
            rows: rows * stacked,
            batch: walk.run_len() / stacked,
            ..plain(result, [&a, &b], depth, columns)
        };
        walk.for_each_run(&mut |run, offsets| {
            let [a, b] = [(0, &a, rows * depth), (1, &b, depth * columns)].map(|(index, tensor, len)| Matrix {
                address: tensor.at(offsets[index] as usize * len),
                transposed: false,
                batch_stride: if shared.batch > 1 { walk.step(index) as usize * len } else { 0 },
            });
            let result = result.at(run * walk.run_len() * rows * columns);
            stream.commands.push(Command::Product(Product { a, b, result, ..shared }));
        });
        Ok(())
    }))
}

pub fn gemm(node: &Node<'_>) -> Option<Lowered> {
    let (dtype, rank) = (library_type(node)?, node.rank(0)?);
    let [alpha, beta] = ["alpha", "beta"].map(|name| node.op.float(name).unwrap_or(1.0));
    // With a factor of zero the library would not read the operands, and so would lose their NaNs.
    (alpha.is_normal() && beta.is_finite()).then_some(())?;
    let (transpose_a, transpose_b) = (node.op.flag("transA") && rank > 1, node.op.flag("transB"));
    let scaler = Map::new(&[dtype], dtype, &format!("x0 * {}", literal(beta)))?;
    Some(Lowered::new(vec![scaler.source.clone()], move |call, stream| {
        let (a, result) = (call.tensor(0)?, &call.results[0]);
        let (depth, columns) = (a.shape[rank - 1 - usize::from(transpose_a)], result.shape[rank - 1]);
        let mut product = Product { alpha: Factor(alpha), ..plain(result, [a, call.tensor(1)?], depth, columns) };
        product.b.transposed = transpose_b;
        if transpose_a {
            let rows = a.shape[rank - 1];
            (product.rows, product.batch) = (rows, product.rows / rows);
            product.a = Matrix { transposed: true, batch_stride: rows * depth, ..product.a };
        }
        let is_bias = |c: &DeviceTensor| c.len() == columns && c.shape.last() == Some(&columns);
        match call.optional(2).filter(|_| beta != 0.0) {
            Some(c) if depth > 0 && c.len() == result.len() => product.addend = Some((Factor(beta), c.address)),
            Some(c) if depth > 0 && beta == 1.0 && product.batch == 1 && is_bias(c) => product.bias = Some(c.address),
            Some(c) => {
                scaler.launch(stream, result, &[c], 0)?;
                product.addend = Some((Factor(1.0), result.address));
            }
            None if depth == 0 => stream.zero(result),
            None => {}
        }
        stream.commands.extend((depth > 0).then_some(Command::Product(product)));
        Ok(())
    }))
}
