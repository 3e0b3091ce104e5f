//! Turns a `Gather` of a table's rows into `Lookup`, where that keeps the table narrow or lets a product share it.

use std::collections::HashSet;

use millrace_ir::{ConstId, DType, Graph, Node, ValueId};
use millrace_ops::fused::{Encoding, Linear, Lookup};

use super::Context;
use crate::editor::{Editor, Replacement};

pub fn recognise(graph: &mut Graph, context: &mut Context<'_, '_>) {
    let matrices = transposed_matrices(graph);
    Editor::rewrite(graph, context, |editor, node| {
        let Rows { table, indices, main } = Rows::of(editor, node)?;
        let tied = matrices.contains(&table);
        if !tied && editor.constants.get(table).dtype == DType::F32 {
            return None;
        }
        let op = Lookup { blocks: None, tied }.op();
        Some(Replacement::new(op, [editor.constant_value(table), indices], main)).filter(|it| editor.supported(it))
    });
}

/// The matrices of products whose columns lie as a table's rows do.
pub fn transposed_matrices(graph: &Graph) -> HashSet<ConstId> {
    let transposed = graph.nodes.iter().filter(|node| Linear::of(&node.op).is_some_and(|linear| linear.transposed));
    transposed.filter_map(|node| graph.value(node.input(1)?).constant).collect()
}

/// Rows of a constant matrix of floats, in FP32.
pub struct Rows {
    /// In 16 bits, if it was cast from them.
    pub table: ConstId,
    pub indices: ValueId,
    /// The result of the `Gather`.
    pub main: ValueId,
}

impl Rows {
    pub fn of(editor: &mut Editor<'_, '_>, node: &Node) -> Option<Self> {
        // A 16-bit table is cast either before or after its rows are taken.
        let gather = if node.op.is("Cast") { editor.sole_maker(node.input(0)?)? } else { node };
        let by_rows = gather.op.is("Gather") && matches!(gather.op.int("axis"), None | Some(0 | -2));
        let (table, indices) = gather.input(0).zip(gather.input(1))?;
        let is_matrix = editor.fact(table).rank() == Some(2) && Encoding::of(editor.fact(table).dtype, None).is_ok();
        if !(by_rows && is_matrix && editor.is_fp32(node.outputs[0])) {
            return None;
        }
        let (main, table) = (gather.outputs[0], editor.constant(table)?);
        Some(Self { table: editor.constants.narrowed(table).unwrap_or(table), indices, main })
    }
}
