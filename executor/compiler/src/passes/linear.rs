//! Turns products with a constant matrix into `Linear`, whose weights are packed once.

use millrace_ir::{Graph, Op, Source};
use millrace_ops::fused::QuantizedLinear;

use super::Context;
use crate::editor::{Editor, Replacement, either_way};

pub fn recognise(graph: &mut Graph, context: &mut Context<'_, '_>) {
    Editor::rewrite(graph, context, |editor, node| {
        let (x, mut weights) = node.input(0).zip(node.input(1)).filter(|_| node.op.is("MatMul"))?;
        let mut op = Op::fused("Linear");
        let matrix = editor.constants.get(editor.constant(weights)?);
        // Packing reads either way round, which spares making the transposed copy.
        if let Source::Derived { op: derivation, inputs, .. } = &matrix.source
            && derivation.is("Transpose")
            && derivation.ints("perm").is_none_or(|perm| perm == [1, 0])
        {
            weights = editor.constant_value(inputs[0]?);
            op.set("transposed", true);
        }
        Some(Replacement::new(op, [x, weights], node.outputs[0])).filter(|linear| editor.supported(linear))
    });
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
            let mut fused = Replacement::new(Op::fused("QuantizedLinear"), [x, weights], product.outputs[0]);
            fused = fused.with_input(QuantizedLinear::SCALE, scale);
            for (position, zero_point) in QuantizedLinear::ZERO_POINTS.into_iter().zip(&product.inputs[2..]) {
                fused = zero_point.iter().fold(fused, |fused, &zero_point| fused.with_input(position, zero_point));
            }
            (by_column(scale) && editor.fact(x).rank() > Some(1) && editor.supported(&fused)).then_some(fused)
        })
    });
}
