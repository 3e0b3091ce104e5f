//! `QLinearMatMul` of two stacks of matrices, as in attention. Each right one is packed when its turn comes.

use std::sync::OnceLock;

use bytemuck::cast_slice_mut;
use millrace_ir::{DType, Data, Element, Op, Result, Tensor, View};
use millrace_ops::fused::{Ending, Quantization, QuantizedProduct};
use millrace_ops::{Inputs, NoBlocks, Output};
use millrace_runtime::Kernel;

use super::tile::Method;
use super::{IntegerProduct, launch};
use crate::Cpu;
use crate::kernels::{Operands, is_single};
use crate::memory::{admit_scratch, with_scratch};

struct Stacked(Cpu);

pub fn choose(cpu: Cpu, operands: &Operands<'_>) -> Option<Box<dyn Kernel>> {
    let are_single = [1, 2, 4, 5].into_iter().all(|index| operands[index].is_some_and(is_single));
    (are_single && operands[1]?.fact.dtype == DType::F32).then(|| Box::new(Stacked(cpu)) as _)
}

impl Stacked {
    /// The kernel for each pair of matrices, unless the factors broadcast or are empty.
    fn product(&self, left: View<'_>, right: View<'_>, result: Quantization) -> Option<IntegerProduct> {
        let ((batch, _), (right_batch, matrix)) =
            (left.shape.split_last_chunk::<2>()?, right.shape.split_last_chunk::<2>()?);
        // Looking for the weights that could saturate would take longer than it saves.
        let method = Some(Method::best(self.0.isa)).filter(|it| !it.saturates()).unwrap_or(Method::Widened(self.0.isa));
        let op = QuantizedProduct { ending: Ending::Bytes(result), ..QuantizedProduct::default() }.op();
        (batch == right_batch && !right.is_empty())
            .then(|| IntegerProduct::new(self.0.clone(), method, &op, matrix, right.dtype))?
    }
}

impl Kernel for Stacked {
    fn launch(&self, operands: &Inputs<'_>, results: &mut [Output<'_>]) -> Result<()> {
        let (left, right, dtype) = (operands.get(0)?, operands.get(3)?, results[0].dtype());
        let Some(product) =
            self.product(left, right, Quantization { scale: 1.0, zero_point: operands.scalar(7)?, dtype })
        else {
            return millrace_ops::build(&Op::new("QLinearMatMul"), 8, 1)?.eval(operands, results);
        };
        let scale =
            Tensor::scalar(operands.scalar::<f32>(1)? * operands.scalar::<f32>(4)? / operands.scalar::<f32>(6)?);
        let (layout, rows) = (product.layout, left.shape[left.rank() - 2]);
        let [left_shape, right_shape] = [[rows, layout.channels], [layout.channels, layout.filters]];
        admit_scratch(&mut results[0], layout.len() / 4, self.0.threads())?;
        let (parameters, failure) = ([Some(scale.view()), operands.optional(2), operands.optional(5)], OnceLock::new());
        let (out, each) = (u8::write(results[0].raw()?), rows * layout.filters);
        let work = out.len().saturating_mul(layout.channels);
        self.0.pool.split(out, each, work, &|first, out| {
            with_scratch(layout.len() / 4, |packed| {
                let packed = cast_slice_mut(packed);
                let lefts = left.bytes().chunks(rows * layout.channels).skip(first);
                let rights = right.bytes().chunks(layout.channels * layout.filters).skip(first);
                for ((out, own), matrix) in out.chunks_mut(each).zip(lefts).zip(rights) {
                    packed.fill(0);
                    layout.pack(matrix, product.weights_flip, packed);
                    let left = View { shape: &left_shape, raw: Data::Bytes(own), ..left };
                    let right = View { shape: &right_shape, raw: Data::Bytes(packed), ..right };
                    let operands = [&[Some(left), Some(right), None, None][..], &parameters].concat();
                    let mut result = Output::lent(dtype, vec![rows, layout.filters], out, usize::MAX);
                    if let Err(error) = launch::run(&product, &Inputs::new(&operands, &NoBlocks), &mut result) {
                        failure.get_or_init(|| error);
                    }
                }
            });
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}
