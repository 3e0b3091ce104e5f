//! Lets a decoder's cache grow in place.
//!
//! A program joins each new token to `[batch, heads, past, depth]`, which moves every head. The server holds state
//! and no client sees it, so here it is stored with the growing axis first. Attention takes that order as strides.

use std::borrow::Cow;

use millrace_ir::heap::Collect;
use millrace_ir::{DType, DeclaredOutput, Graph, Node, Op, Plan, Program, Value, ValueId};
use millrace_ops::axis_index;

/// Each state that only grows gets its input in the new order, and one more output, which carries it. Its own output
/// stays, and is computed only if it is asked for.
pub fn make_growable<'p>(program: &'p Program, state: &[(String, String)]) -> Cow<'p, Program> {
    let mut program = Cow::Borrowed(program);
    for (input, output) in state {
        let is_shared = state.iter().filter(|pair| pair.0 == *input || pair.1 == *output).count() > 1;
        if let Some(cache) = find(&program, input, output).filter(|_| !is_shared) {
            if let Cow::Borrowed(written) = program {
                let (inputs, outputs) = (written.inputs.clone(), written.outputs.clone());
                let (graph, literals) = (written.graph.copied(), written.literals.iter().cloned().collect_reserved());
                program = Cow::Owned(Program { graph, literals, inputs, outputs });
            }
            cache.rewrite(program.to_mut(), output);
        }
    }
    program
}

struct Cache {
    input: usize,
    concat: usize,
    axis: usize,
    rank: usize,
}

fn find(program: &Program, input: &str, output: &str) -> Option<Cache> {
    let graph = &program.graph;
    let input = program.inputs.iter().position(|spec| spec.name == input && spec.dtype != DType::Text)?;
    let position = |name: &str| program.outputs.iter().position(|declared| declared.name == name);
    let mut value = graph.outputs[position(output).filter(|_| position(&Plan::carrier_name(output)).is_none())?];
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        match node.inputs[..] {
            _ if !node.outputs.contains(&value) => {}
            [Some(source)] if node.op.is("Identity") => value = source,
            [Some(past), Some(new)] if node.op.is("Concat") && past == graph.inputs[input] && new != past => {
                let rank = program.inputs[input].shape.as_ref()?.len();
                let axis = axis_index(node.op.int("axis")?, rank).ok().filter(|_| node.op.attributes.len() == 1)?;
                return Some(Cache { input, concat: index, axis, rank });
            }
            _ => return None,
        }
    }
    None
}

impl Cache {
    fn rewrite(&self, program: &mut Program, output: &str) {
        let Self { input, concat, axis, rank } = *self;
        let (graph, spec) = (&mut program.graph, &mut program.inputs[input]);
        let (mut entering, mut leaving): (Vec<_>, Vec<_>) = ((0..rank as i64).collect(), (0..rank as i64).collect());
        entering[..=axis].rotate_right(1);
        leaving[..=axis].rotate_left(1);
        spec.shape.iter_mut().for_each(|axes| axes[..=axis].rotate_right(1));

        let joined = graph.nodes[concat].clone();
        let (past, new, present) = (graph.inputs[input], joined.operands().last(), joined.outputs[0]);
        let [past_twin, new_twin, present_twin] = [past, present, present].map(|value| twin(graph, value));
        let transpose = |perm: &[i64], from: Option<ValueId>, to| {
            Node::new(Op::new("Transpose").with("perm", perm.to_vec()), from, to)
        };
        let blamed = |node| Node { origins: joined.origins.clone(), ..node };
        let grown = [
            blamed(transpose(&entering, new, new_twin)),
            blamed(Node::new(Op::fused("Append"), [past_twin, new_twin], present_twin)),
            transpose(&leaving, Some(present_twin), present),
        ];
        graph.nodes.splice(concat..=concat, grown);
        graph.nodes.insert(0, transpose(&leaving, Some(past_twin), past));
        graph.inputs[input] = past_twin;
        graph.outputs.push(present_twin);
        program.outputs.push(DeclaredOutput { name: Plan::carrier_name(output), dtype: None, shape: None });
    }
}

fn twin(graph: &mut Graph, value: ValueId) -> ValueId {
    graph.add_value(Value { name: graph.value(value).name.clone(), ..Value::default() })
}
