//! Ends a step's graph with `Sample`, so that its logits need not leave their device.
//!
//! It comes after every pass, so those see a step with the same signature on any target.

use millrace_ir::{Axis, DType, Dim, Fact, Graph, Node, Result, Target, TensorSpec, Value, ensure, step};
use millrace_ops::fused::Sample;

/// As a plan has it.
pub struct Signature {
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
    pub needs: Vec<Vec<u32>>,
}

/// Gives the length of a row of logits. With `None` the target has no kernel for such rows, and nothing has changed.
pub fn append(graph: &mut Graph, signature: &mut Signature, target: &dyn Target) -> Result<Option<usize>> {
    let is_step = matches!(&signature.outputs[..], [output] if output.name == step::LOGITS);
    ensure!(is_step, "only a program whose one output is '{}' can sample", step::LOGITS);
    let logits = graph.outputs[0];
    let Some([rows, width]) = graph.fact(logits).shape.as_deref() else { return Ok(None) };
    let Some(width) = width.size() else { return Ok(None) };

    let named = |name: &str| (Axis::Named(name.to_owned()), Dim::Unknown);
    let (rows, fixed) = ((named(step::ROWS).0, rows.clone()), |size: usize| (Axis::Fixed(size), Dim::from(size)));
    let inputs = [
        words(step::DRAWS, vec![rows.clone(), fixed(Sample::DRAW_WORDS)]),
        words(step::LISTS, vec![named(step::LISTS)]),
        words(step::TOP, vec![named(step::TOP), fixed(0)]),
    ];
    let operands = [graph.value(logits)].into_iter().chain(inputs.iter().map(|(_, value)| value));
    if !target.supports(&Sample.op(), &Vec::from_iter(operands.map(Some))) {
        return Ok(None);
    }

    let mut operands = vec![logits];
    for (spec, value) in inputs {
        let input = graph.add_value(value);
        graph.inputs.push(input);
        operands.push(input);
        signature.needs[0].push(signature.inputs.len() as u32);
        signature.inputs.push(spec);
    }
    let (spec, value) = words(step::DRAWN, vec![rows, (Axis::Free, Dim::Unknown)]);
    (graph.outputs[0], signature.outputs[0]) = (graph.add_value(value), spec);
    graph.nodes.push(Node::new(Sample.op(), operands, graph.outputs[0]));
    Ok(Some(width))
}

fn words(name: &str, axes: Vec<(Axis, Dim)>) -> (TensorSpec, Value) {
    let (axes, shape) = axes.into_iter().unzip();
    let spec = TensorSpec { name: name.to_owned(), dtype: DType::U32, shape: Some(axes), default: None };
    (spec, Value { name: name.to_owned(), fact: Fact::new(DType::U32, shape), ..Value::default() })
}
