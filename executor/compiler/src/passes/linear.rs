//! Turns products with a constant matrix into `Linear`, whose weights are packed once.

use millrace_ir::{ConstId, Graph, Source};
use millrace_ops::fused::Linear;

use super::Context;
use crate::constants::Constants;
use crate::editor::{Editor, Replacement};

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
