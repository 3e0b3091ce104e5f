//! Computes only the rows that are read.
//!
//! A classifier keeps one token of its last layer, and a decoder often only the last. Where every reader of a value
//! takes the same rows of it, and its step treats rows independently, the selection moves in front of that step.

use std::collections::HashMap;

use millrace_ir::{Dim, Fact, Graph, Node, Op, Tensor, Value, ValueId};
use millrace_ops::fused::Linear;
use millrace_ops::number::converted;
use millrace_ops::{Role, axis_index};

use super::Context;
use crate::constants::Constants;
use crate::lower::row_axes;

/// A `Gather` or `Slice` that keeps a known few rows of one axis.
#[derive(Clone, Copy, PartialEq)]
struct Selection {
    node: usize,
    axis: usize,
    rows: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Demand {
    Nothing,
    Rows(Selection),
    All,
}

pub fn hoist(graph: &mut Graph, context: &mut Context<'_, '_>) {
    let constants = &mut *context.constants;
    let narrowed = narrowed_values(graph, constants);
    let mut selectors = HashMap::new();
    for selection in narrowed.iter().flatten() {
        selectors.entry(selection.node).or_insert_with(|| graph.nodes[selection.node].clone());
    }
    let mut selected = HashMap::new();
    for (index, mut node) in std::mem::take(&mut graph.nodes).into_iter().enumerate() {
        if selectors.contains_key(&index) {
            node = remainder(graph, constants, &node);
        } else if let Some(selection) = node.outputs.first().and_then(|result| narrowed[result.index()]) {
            for input in node.inputs.iter_mut().flatten() {
                if graph.value(*input).constant.is_none() && narrowed[input.index()].is_none() {
                    let select = || select(graph, constants, &selectors[&selection.node], selection, *input);
                    *input = *selected.entry((*input, selection.node)).or_insert_with(select);
                }
            }
            graph.values[node.outputs[0].index()].fact = narrow(graph.fact(node.outputs[0]), selection);
        }
        graph.nodes.push(node);
    }
}

/// By value, the rows to which it shrinks.
fn narrowed_values(graph: &Graph, constants: &Constants<'_>) -> Vec<Option<Selection>> {
    // Selecting costs a copy, so it moves only as far back as it spares a product.
    let (mut free_axes, mut after_product) = (vec![0; graph.nodes.len()], vec![false; graph.values.len()]);
    for (node, free_axes) in graph.nodes.iter().zip(&mut free_axes) {
        if Linear::of(&node.op).is_some() || node.operands().any(|operand| after_product[operand.index()]) {
            *free_axes = independent_axes(graph, node, constants);
            node.outputs.iter().for_each(|result| after_product[result.index()] = *free_axes > 0);
        }
    }
    let (mut demands, mut narrowed) = (vec![Demand::Nothing; graph.values.len()], vec![None; graph.values.len()]);
    graph.outputs.iter().for_each(|output| demands[output.index()] = Demand::All);
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        let demand = match node.outputs.first().map(|result| demands[result.index()]) {
            Some(Demand::Rows(selection)) if selection.axis < free_axes[index] => {
                narrowed[node.outputs[0].index()] = Some(selection);
                Demand::Rows(selection)
            }
            _ => selection(graph, constants, index).map_or(Demand::All, Demand::Rows),
        };
        for operand in node.operands() {
            let known = &mut demands[operand.index()];
            *known = if *known == Demand::Nothing || *known == demand { demand } else { Demand::All };
        }
    }
    narrowed
}

fn independent_axes(graph: &Graph, node: &Node, constants: &Constants<'_>) -> usize {
    let Ok(operator) = millrace_ops::build(&node.op, node.inputs.len(), node.outputs.len()) else { return 0 };
    let normalises = node.op.is("LayerNormalization") || node.op.is("RMSNormalization");
    if node.outputs.len() != 1 || !(Linear::of(&node.op).is_some() || normalises || operator.role() == Role::Pointwise)
    {
        return 0;
    }
    let shape = |id| graph.fact(id).shape.as_deref().unwrap_or_default();
    let equal_axes = |id| shape(id).iter().zip(shape(node.outputs[0])).take_while(|(a, b)| a.same(b)).count();
    let varying = node.operands().filter(|&id| graph.value(id).constant.is_none());
    varying.map(equal_axes).fold(row_axes(graph, node, &operator, constants), usize::min)
}

fn selection(graph: &Graph, constants: &Constants<'_>, index: usize) -> Option<Selection> {
    let node = &graph.nodes[index];
    let name = Some(node.op.standard_name()).filter(|&name| matches!(name, "Gather" | "Slice"))?;
    let small = |id| constants.get(graph.value(id).constant?).inline();
    let parameters: Vec<_> = node.inputs[1..].iter().map(|input| small((*input)?)).collect::<Option<_>>()?;
    let shape = graph.fact(node.input(0)?).shape.as_ref()?;
    let (axis, rows) = if name == "Gather" {
        (axis_index(node.op.int("axis").unwrap_or(0), shape.len()).ok()?, parameters[0].shape().is_empty().then_some(1))
    } else {
        let [axis] = converted::<i64>(parameters.get(2)?.view())[..] else { return None };
        let axis = axis_index(axis, shape.len()).ok()?;
        (axis, graph.fact(node.outputs[0]).shape.as_ref()?[axis].size())
    };
    rows.filter(|&rows| shape[axis].size().is_none_or(|all| 2 * rows <= all)).map(|rows| Selection {
        node: index,
        axis,
        rows,
    })
}

fn narrow(fact: &Fact, selection: Selection) -> Fact {
    let mut fact = fact.clone();
    fact.shape.iter_mut().for_each(|shape| shape[selection.axis] = Dim::from(selection.rows));
    fact
}

/// Adds a node that takes the selected rows of a value, and keeps its rank.
fn select(
    graph: &mut Graph,
    constants: &mut Constants<'_>,
    selector: &Node,
    rows: Selection,
    from: ValueId,
) -> ValueId {
    let mut node = selector.clone();
    node.inputs[0] = Some(from);
    if node.op.is("Gather") {
        let index = node.input(1).and_then(|id| constants.get(graph.value(id).constant?).inline());
        let index = index.map(Tensor::view).map(converted::<i64>).unwrap_or_default().into_owned();
        node.inputs[1] = Some(constants.vector(graph, index));
        node.op.set("axis", rows.axis as i64);
    } else {
        node.inputs[3] = Some(constants.vector(graph, vec![rows.axis as i64]));
    }
    let Value { name, fact, .. } = graph.value(from);
    let result = graph.add_value(Value { name: name.clone(), fact: narrow(fact, rows), ..Value::default() });
    graph.nodes.push(Node { outputs: vec![result], ..node });
    result
}

/// What is left for a selector to do, now that its operand has only its rows.
fn remainder(graph: &mut Graph, constants: &mut Constants<'_>, selector: &Node) -> Node {
    let (rows, result) = (selector.operands().take(1), selector.outputs[0]);
    if selector.op.is("Slice") {
        return Node::new(Op::new("Identity"), rows, result);
    }
    let axes = constants.vector(graph, vec![selector.op.int("axis").unwrap_or(0)]);
    Node::new(Op::new("Squeeze"), rows.chain([axes]), result)
}
