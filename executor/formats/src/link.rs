//! Resolves names to values, closes blocks over what they read from outside, and sorts nodes.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};
use std::mem::take;

use millrace_ir::{
    ConstId, DeclaredOutput, Error, Graph, Node, Op, Program, Result, TensorSpec, Value, ValueId, bail, ensure,
};
use millrace_ops::control::Declared;

use crate::written::{self, Body, Import, Name, Offset, Port};

pub(crate) fn link(mut root: Body, mut import: Import<'_>) -> Result<Program> {
    ensure!(!root.outputs.is_empty(), "the program has no outputs");
    // Clients fetch outputs by name, so a repeat adds nothing.
    let mut seen = HashSet::new();
    root.outputs.retain(|port| seen.insert(port.name.clone()));

    let spec = |port: &Port| match port.dtype {
        Some(dtype) => Ok(TensorSpec { name: port.name.text.clone(), dtype, shape: port.shape.clone(), default: None }),
        None => bail!("input {}{} has no datatype", port.name, import.place(port.at)),
    };
    let inputs = root.inputs.iter().map(spec).collect::<Result<_>>()?;
    let declared =
        |port: &Port| DeclaredOutput { name: port.name.text.clone(), dtype: port.dtype, shape: port.shape.clone() };
    let outputs = root.outputs.iter().map(declared).collect();
    let mut graph = Linker { import: &import, scopes: Vec::new() }.body(root)?.graph;
    crate::onnx::narrow::check_uses(&mut graph, &import.widened)?;
    crate::containers::lower(&mut graph, &mut import)?;
    Ok(Program { graph, literals: import.literals, inputs, outputs })
}

#[derive(Default)]
struct Scope {
    graph: Graph,
    names: HashMap<Name, ValueId>,
    /// Values of the parent scope, each with the value that stands for it here.
    captures: Vec<(ValueId, ValueId)>,
}

impl Scope {
    fn define(&mut self, name: &Name, constant: Option<ConstId>) -> Result<ValueId> {
        let id = self.graph.add_value(Value { name: name.text.clone(), constant, ..Value::default() });
        ensure!(self.names.insert(name.clone(), id).is_none(), "{name} is written twice");
        Ok(id)
    }

    fn define_results(&mut self, node: &written::Node) -> Result<Vec<ValueId>> {
        let results = node.outputs.iter().enumerate().map(|(index, name)| match name {
            Some(name) => self.define(name, None),
            None => Ok(self
                .graph
                .add_value(Value { name: format!("{:.100}:{index}", node.origin.name), ..Value::default() })),
        });
        results.collect()
    }
}

struct Linker<'a> {
    import: &'a Import<'a>,
    /// The open scopes, from the root inwards.
    scopes: Vec<Scope>,
}

impl Linker<'_> {
    fn body(&mut self, body: Body) -> Result<Scope> {
        let import = self.import;
        let within = |what: &str, at: Offset, error: Error| error.within(format_args!("{what}{}", import.place(at)));

        // Every name is defined before any is read, since nodes come in any order.
        let mut scope = Scope::default();
        for port in &body.inputs {
            let id = scope.define(&port.name, None).map_err(|error| within("an input", port.at, error))?;
            scope.graph.inputs.push(id);
        }
        for constant in &body.constants {
            scope
                .define(&constant.name, Some(constant.id))
                .map_err(|error| within("a constant", constant.at, error))?;
        }
        let define = |node: &written::Node| {
            scope.define_results(node).map_err(|error| import.blame(&node.origin, node.at, error))
        };
        let results = body.nodes.iter().map(define).collect::<Result<Vec<_>>>()?;
        self.scopes.push(scope);

        let places: Vec<_> = body.nodes.iter().map(|node| node.at).collect();
        let mut nodes = Vec::with_capacity(results.len());
        for (mut node, outputs) in body.nodes.into_iter().zip(results) {
            let (inputs, blocks) =
                self.operands(&mut node).map_err(|error| import.blame(&node.origin, node.at, error))?;
            nodes.push(Node { op: node.op, inputs, outputs, blocks, origins: vec![node.origin] });
        }
        let resolve = |port: &Port| self.resolve(&port.name).map_err(|error| within("an output", port.at, error));
        let outputs = body.outputs.iter().map(resolve).collect::<Result<_>>()?;

        let mut scope = self.scopes.pop().expect("this body's scope is open");
        let order = running_order(&nodes, scope.graph.values.len()).map_err(|index| {
            let error = Error::invalid("it is on a cycle: its inputs depend on its own outputs");
            import.blame(&nodes[index].origins[0], places[index], error)
        })?;
        let mut nodes: Vec<_> = nodes.into_iter().map(Some).collect();
        scope.graph.nodes = order.into_iter().filter_map(|index| nodes[index].take()).collect();
        scope.graph.outputs = outputs;
        Ok(scope)
    }

    /// Looks in the innermost scope and then in each ancestor (E3), and brings what it finds inwards.
    fn resolve(&mut self, name: &Name) -> Result<ValueId> {
        let defining = |(level, scope): (usize, &Scope)| Some((level, *scope.names.get(name)?));
        let Some((level, mut id)) = self.scopes.iter().enumerate().rev().find_map(defining) else {
            bail!("{name} is not defined: no input, constant or node in scope gives it");
        };
        let constant = self.scopes[level].graph.value(id).constant;
        let inner = &mut self.scopes[level + 1..];
        if constant.is_some() {
            return inner.last_mut().map_or(Ok(id), |scope| scope.define(name, constant));
        }
        for scope in inner {
            let outer = id;
            id = scope.define(name, None)?;
            scope.captures.push((outer, id));
        }
        Ok(id)
    }

    /// A node's operands, with what its blocks capture at the end, and those blocks.
    fn operands(&mut self, node: &mut written::Node) -> Result<(Vec<Option<ValueId>>, Vec<Graph>)> {
        let resolved = node.inputs.iter().map(|name| name.as_ref().map(|name| self.resolve(name)).transpose());
        let mut operands = resolved.collect::<Result<Vec<_>>>()?;
        let mut blocks = Vec::new();
        for (name, body) in take_blocks(node)? {
            if node.op.is("Loop") || node.op.is("Scan") {
                Declared::write(&mut node.op, body.outputs.iter().map(|port| port.shape.as_deref()));
            }
            blocks.push(self.body(body).map_err(|error| error.within(name))?);
        }
        if blocks.is_empty() {
            return Ok((operands, Vec::new()));
        }
        let mut seen = HashSet::new();
        let read = blocks.iter().flat_map(|block| &block.captures).map(|capture| capture.0);
        let captured: Vec<_> = read.filter(|outer| seen.insert(*outer)).collect();
        node.op.set("$captures", captured.len() as i64);
        operands.extend(captured.iter().copied().map(Some));
        let parent = &self.scopes.last().expect("a node is in a scope").graph;
        Ok((operands, blocks.into_iter().map(|block| close(block, &captured, parent)).collect()))
    }
}

/// Gives a block one more input for each value that it or its sibling captures.
fn close(block: Scope, captured: &[ValueId], parent: &Graph) -> Graph {
    let own: HashMap<_, _> = block.captures.into_iter().collect();
    let mut graph = block.graph;
    for outer in captured {
        let inner = own.get(outer).copied().unwrap_or_else(|| graph.add_value(parent.value(*outer).clone()));
        graph.inputs.push(inner);
    }
    graph
}

/// The graph attributes that an operator has, in the order of `Node::blocks`.
pub(crate) fn block_names(op: &Op) -> &'static [&'static str] {
    match op.standard_name() {
        "If" => &["then_branch", "else_branch"],
        "Loop" | "Scan" | "SequenceMap" => &["body"],
        _ => &[],
    }
}

/// Checks a node's blocks while their inputs are still the written ones.
fn take_blocks(node: &mut written::Node) -> Result<Vec<(String, Body)>> {
    let (op, names) = (&node.op.name, block_names(&node.op));
    let mut blocks = take(&mut node.blocks);
    if let Some((stray, _)) = blocks.iter().find(|(name, _)| !names.contains(&name.as_str())) {
        bail!("{op} has no graph attribute '{stray}'");
    }
    if let Some(missing) = names.iter().find(|name| !blocks.iter().any(|block| block.0 == **name)) {
        bail!("{op} needs the graph attribute '{missing}'");
    }
    blocks.sort_by_key(|block| names.iter().position(|name| *name == block.0));

    let (operands, results) = (node.inputs.len(), node.outputs.len());
    ensure!(!node.op.is("If") || operands == 1, "If takes 1 input, but has {operands}");
    let inputs = if node.op.is("If") { 0 } else { operands };
    // A loop's body gives its condition first.
    let outputs = results + usize::from(node.op.is("Loop"));
    for (name, body) in &blocks {
        let (has_inputs, has_outputs) = (body.inputs.len(), body.outputs.len());
        ensure!(has_inputs == inputs, "{name} has {has_inputs} inputs, but this {op} gives it {inputs}");
        ensure!(has_outputs == outputs, "{name} has {has_outputs} outputs, but this {op} needs {outputs}");
    }
    Ok(blocks)
}

/// The written order as far as dependencies allow, or else a node that is on a cycle.
fn running_order(nodes: &[Node], values: usize) -> Result<Vec<usize>, usize> {
    let mut producers = vec![None; values];
    for (index, node) in nodes.iter().enumerate() {
        node.outputs.iter().for_each(|output| producers[output.index()] = Some(index));
    }
    let needs = |index: usize| nodes[index].operands().filter_map(|operand| producers[operand.index()]);
    if (0..nodes.len()).all(|index| needs(index).all(|producer| producer < index)) {
        return Ok((0..nodes.len()).collect());
    }

    let mut waiting: Vec<_> = (0..nodes.len()).map(|index| needs(index).count()).collect();
    let mut readers = vec![Vec::new(); nodes.len()];
    for index in 0..nodes.len() {
        needs(index).for_each(|producer| readers[producer].push(index));
    }
    let mut ready: BinaryHeap<_> = (0..nodes.len()).filter(|&index| waiting[index] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(nodes.len());
    while let Some(Reverse(index)) = ready.pop() {
        order.push(index);
        for &reader in &readers[index] {
            waiting[reader] -= 1;
            if waiting[reader] == 0 {
                ready.push(Reverse(reader));
            }
        }
    }

    // A node that still waits may only be downstream of a cycle. Walking back from it must come round to one.
    let Some(mut stuck) = waiting.iter().position(|&count| count > 0) else { return Ok(order) };
    let mut visited = HashSet::new();
    while visited.insert(stuck) {
        stuck = needs(stuck).find(|&producer| waiting[producer] > 0).expect("a waiting node waits for another");
    }
    Err(stuck)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::onnx::testing::{encode, graph, model, node};
    use crate::testing::{check_imports, check_refusals, import, op, plain, program};

    fn block(inputs: &[&str], ops: impl IntoIterator<Item = Value>, outputs: &[&str]) -> Value {
        json!({"inputs": inputs, "ops": Vec::from_iter(ops), "outputs": outputs})
    }

    fn giving(output: &str) -> Value {
        block(&[], [], &[output])
    }

    fn choice(text: &str, then: Value, otherwise: Value) -> Value {
        op(text, json!({"then_branch": then, "else_branch": otherwise}))
    }

    fn flat(nodes: &[&str]) -> String {
        program(21, nodes.iter().map(|text| plain(text)))
    }

    #[test]
    fn nodes_keep_their_written_order_as_far_as_they_can() {
        let program = import(flat(&["y = Add(p,q)", "q = Neg(p)", "r = Abs(x)", "p = Exp(x)", "s = Sin(x)"])).unwrap();
        let origins = program.graph.nodes.iter().map(|node| (node.origins[0].name.as_str(), node.origins[0].position));
        assert_eq!(origins.collect::<Vec<_>>(), [("r", 2), ("p", 3), ("q", 1), ("y", 0), ("s", 4)]);
    }

    #[test]
    fn a_long_chain_written_backwards_needs_no_stack() {
        let nodes = (0..100_000).rev().map(|index| node(&format!("v{} = Neg(v{index})", index + 1), []));
        let program = import(encode(&model(graph(&["v0"], nodes, &["v100000"]), []))).unwrap();
        assert!(program.graph.nodes.iter().map(|node| node.origins[0].position).eq((0..100_000).rev()));
    }

    #[test]
    fn blocks_are_closed() {
        let inner = choice("n = If(go)", giving("late"), block(&[], [plain("m = Add(h,k)")], &["m"]));
        let looping = op("y = Loop(a,,x)", json!({"body": block(&["i", "go", "h"], [inner], &["go", "n"])}));
        let shadowing = op("y = Scan(a)", json!({"body": block(&["x"], [plain("b = Neg(x)")], &["b"])}));
        let endless = op("y = Loop()", json!({"body": block(&["i", "go"], [], &["go", "i"])}));
        check_imports([
            (
                program(21, [choice("y = If(x)", giving("b"), block(&[], [plain("n = Add(a,b)")], &["n"]))]),
                "y = If<$captures=2>(x, b, a) {b, a |  | b} {b, a | n = Add(a, b) | n}",
            ),
            (
                program(21, [choice("y = If(x)", giving("k"), giving("k"))]),
                "y = If<$captures=0>(x) { |  | FP32 [2] [1.0, 2.0]} { |  | FP32 [2] [1.0, 2.0]}",
            ),
            (
                program(21, [looping, plain("late = Neg(b)")]),
                "late = Neg(b); y = Loop<$captures=1>(a, _, x, late) {i, go, h, late | n = If<$captures=2>(go, late, h) \
                 {late, h |  | late} {late, h | m = Add(h, FP32 [2] [1.0, 2.0]) | m} | go, n}",
            ),
            (program(21, [shadowing]), "y = Scan<$captures=0>(a) {x | b = Neg(x) | b}"),
            (program(21, [endless]), "y = Loop<$captures=0>(_, _) {i, go |  | go, i}"),
        ]);
    }

    #[test]
    fn broken_graphs_are_refused() {
        let making = |name: &str| block(&[], [plain(&format!("{name} = Neg(x)"))], &[name]);
        let single = |node| program(21, [node]);
        check_refusals([
            (flat(&["y = Add(x,ghost)"]), "InvalidProgram: node 'y' (Add) at ops[0], line 1: 'ghost' is not defined"),
            (flat(&[]), "an output at outputs[0], line 1: 'y' is not defined"),
            (flat(&["y = Neg(x)", "y = Abs(x)"]), "node 'y' (Abs) at ops[1], line 1: 'y' is written twice"),
            (flat(&["x = Neg(a)"]), "'x' is written twice"),
            (flat(&["k = Neg(a)"]), "'k' is written twice"),
            (flat(&["y = Neg(y)"]), "cycle"),
            (flat(&["y = Neg(p)", "p = Neg(q)", "q = Neg(p)"]), "node 'p' (Neg) at ops[1], line 1: it is on a cycle"),
            (single(choice("y = If(x)", giving("y"), giving("x"))), "cycle"),
            (single(choice("y = If(x)", making("n"), giving("n"))), "else_branch: an output at ops[0].attributes"),
            (program(21, [choice("z = If(x)", making("n"), making("m")), plain("y = Neg(n)")]), "'n' is not defined"),
            (single(op("y = If(x)", json!({"then_branch": giving("x")}))), "needs the graph attribute 'else_branch'"),
            (single(op("y = If(x)", json!({"then": giving("x")}))), "If has no graph attribute 'then'"),
            (single(op("y = Neg(x)", json!({"body": giving("x")}))), "Neg has no graph attribute 'body'"),
            (single(choice("y = If(x,a)", giving("x"), giving("x"))), "If takes 1 input, but has 2"),
            (single(choice("y,z = If(x)", giving("x"), giving("x"))), "has 1 outputs, but this If needs 2"),
            (single(op("y = Loop(a,b,x)", json!({"body": giving("x")}))), "has 0 inputs, but this Loop gives it 3"),
            (r#"{"ops": [], "outputs": []}"#.to_owned(), "no outputs"),
        ]);
    }
}
