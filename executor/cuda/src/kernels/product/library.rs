//! Gives products to cuBLASLt, each with the kernels that take over if it refuses.

use millrace_ir::{DType, Result};
use millrace_ops::fused::{BIAS, RESIDUAL};
use millrace_ops::strided::Walk;

use crate::command::{Factor, Matrix, Multiplication, Product, ProductFusion};
use crate::kernels::launch::{arguments, type_name, walk_words};
use crate::kernels::map::Epilogue;
use crate::lowered::Stream;
use crate::source::THREADS;
use crate::{Call, Command, DeviceTensor, Source};

/// Rows and columns in a tile of `multiply.cu` and `multiply_bytes.cu`.
const TILE: usize = 64;

pub fn tiles(rows: usize, columns: usize) -> usize {
    rows.div_ceil(TILE) * columns.div_ceil(TILE)
}

/// One product that fills the result.
pub fn filling(result: &DeviceTensor, [a, b]: [&DeviceTensor; 2], depth: usize, columns: usize) -> Multiplication {
    let matrix = |tensor: &DeviceTensor| Matrix { address: tensor.address, transposed: false, batch_stride: 0 };
    Multiplication {
        dtype: a.dtype,
        result_dtype: result.dtype,
        rows: result.len() / columns,
        columns,
        depth,
        batch: 1,
        a: matrix(a),
        b: matrix(b),
        result: result.address,
        result_stride: columns,
        alpha: Factor(1.0),
    }
}

pub struct Multiplier {
    /// Our own kernel.
    pub source: Source,
}

impl Multiplier {
    pub fn new(factors: DType, result: DType) -> Self {
        let blanks = [("T", type_name(factors)), ("R", type_name(result))];
        Self { source: Source::with_bounds("multiply", include_str!("../cu/multiply.cu"), &blanks, THREADS, 2) }
    }

    /// With no library. `batch` walks over the factors' matrices, in place of the multiplication's own batch.
    pub fn launch_own(&self, stream: &mut Stream, multiplication: &Multiplication, batch: &Walk) -> Result<()> {
        let &Multiplication { rows, columns, depth, a, b, result, result_stride, alpha, .. } = multiplication;
        let a_strides = if a.transposed { [1, rows] } else { [depth, 1] };
        let b_strides = if b.transposed { [depth, 1] } else { [1, columns] };
        let shape = [&[rows, columns, depth][..], &a_strides, &b_strides, &[result_stride]].concat();
        let shape = Vec::from_iter(shape.into_iter().map(|word| word as i64));
        let tiles = batch.run_count() * batch.run_len() * tiles(rows, columns);
        let arguments = arguments![result, a.address, b.address, shape, walk_words(batch)?, tiles, alpha.0];
        stream.launch_blocks(&self.source, tiles, arguments);
        Ok(())
    }

    pub fn launch(&self, stream: &mut Stream, multiplication: Multiplication) -> Result<()> {
        self.launch_fused(stream, multiplication, None, |_| Ok(()))
    }

    /// `finish` does to the bare product what `fusion` asks of the library.
    pub fn launch_fused(
        &self,
        stream: &mut Stream,
        multiplication: Multiplication,
        fusion: Option<ProductFusion>,
        finish: impl FnOnce(&mut Stream) -> Result<()>,
    ) -> Result<()> {
        let Multiplication { a, b, batch, depth, .. } = multiplication;
        let batch = Walk::new(&[batch], &[&[a.batch_stride as isize], &[b.batch_stride as isize]]);
        let instead = stream.aside(|stream| self.launch_own(stream, &multiplication, &batch))?;
        let then = stream.aside(finish)?;
        if depth == 0 {
            stream.commands.extend(instead.into_iter().chain(then));
        } else {
            stream.commands.push(Command::Product(Product { multiplication, fusion, then, instead }));
        }
        Ok(())
    }

    /// Multiplies the last axis of the call's first operand by `[columns, depth]` weights, and applies the epilogue.
    pub fn launch_linear(
        &self,
        stream: &mut Stream,
        call: &Call<'_>,
        weights: &DeviceTensor,
        epilogue: &Epilogue,
    ) -> Result<()> {
        let address = |index| call.optional(index).map(|tensor| tensor.address);
        let (bias, addend) = (address(BIAS), address(RESIDUAL).map(|residual| (Factor(1.0), residual)));
        let fusion = Some(ProductFusion { bias, addend, activation: epilogue.library_activation })
            .filter(|fusion| *fusion != ProductFusion::default() && epilogue.activates == fusion.activation.is_some());
        self.launch_fused(stream, of_linear(call, weights)?, fusion, |stream| epilogue.launch(stream, call, 0))
    }
}

/// A call's padded rows times `[columns, depth]` weights.
pub fn of_linear(call: &Call<'_>, weights: &DeviceTensor) -> Result<Multiplication> {
    let (x, result) = (call.tensor(0)?, &call.results[0]);
    let [depth, columns] = [x, result].map(|tensor| tensor.shape[tensor.shape.len() - 1]);
    let mut multiplication = filling(result, [x, weights], depth, columns);
    multiplication.b.transposed = true;
    multiplication.rows = call.padded_rows.unwrap_or(multiplication.rows);
    Ok(multiplication)
}
