//! Turns products with a constant matrix into `Linear`, whose weights are packed once.

use millrace_ir::{ConstId, Graph, Source};
use millrace_ops::fused::{Linear, QuantizedLinear};

use super::Context;
use crate::constants::Constants;
use crate::editor::{Editor, Replacement, either_way};

pub fn recognise(graph: &mut Graph, context: &mut Context<'_, '_>) {
    Editor::rewrite(graph, context, |editor, node| {
        let (x, weights) = node.input(0).zip(node.input(1)).filter(|_| node.op.is("MatMul"))?;
        let written = untransposed(editor.constants, editor.constant(weights)?, false);
        // Weights that were cast from 16 bits stay so, if the target can widen them as it multiplies.
        let narrow = editor.constants.narrowed(written.0).map(|it| untransposed(editor.constants, it, written.1));
        narrow.into_iter().chain([written]).find_map(|(matrix, transposed)| {
            let op = Linear { transposed, ..Linear::default() }.op();
            Some(Replacement::new(op, [x, editor.constant_value(matrix)], node.outputs[0]))
                .filter(|linear| editor.supported(linear))
        })
    });
}

/// A matrix before its recipe transposed it, if it did. Packing reads either way round, which spares the copy.
fn untransposed(constants: &Constants<'_>, matrix: ConstId, transposed: bool) -> (ConstId, bool) {
    match &constants.get(matrix).source {
        Source::Derived { op, inputs, .. } if op.is("Transpose") && op.ints("perm").is_none_or(|it| it == [1, 0]) => {
            inputs[0].map_or((matrix, transposed), |original| (original, !transposed))
        }
        _ => (matrix, transposed),
    }
}

/// A product of bytes, cast to FP32 and scaled, as dynamic quantisation writes a linear layer.
pub fn recognise_quantized(graph: &mut Graph, context: &mut Context<'_, '_>) {
    Editor::rewrite(graph, context, |editor, node| {
        either_way(node).filter(|_| node.op.is("Mul") && editor.is_fp32(node.outputs[0])).find_map(|(sums, scale)| {
            let cast = editor.sole_maker(sums).filter(|cast| cast.op.is("Cast"))?;
            let product = editor.sole_maker(cast.input(0)?).filter(|product| product.op.is("MatMulInteger"))?;
            let (x, weights) = product.input(0).zip(product.input(1))?;
            let [_, columns] = editor.fact(weights).sizes()?[..] else { return None };
            let by_column =
                |id| editor.fact(id).sizes().is_some_and(|it| it.is_empty() || it == [1] || it == [columns]);
            let mut fused = Replacement::new(QuantizedLinear::default().op(), [x, weights], product.outputs[0]);
            fused = fused.with_input(QuantizedLinear::SCALE, scale);
            for (position, zero_point) in QuantizedLinear::ZERO_POINTS.into_iter().zip(&product.inputs[2..]) {
                fused = zero_point.iter().fold(fused, |fused, &zero_point| fused.with_input(position, zero_point));
            }
            (by_column(scale) && editor.fact(x).rank() > Some(1) && editor.supported(&fused)).then_some(fused)
        })
    });
}
