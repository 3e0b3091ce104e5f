//! Imports with no regard to the operator table, and programs as text that a test can compare.

use std::collections::BTreeMap;

use bytes::Bytes;
use millrace_ir::{Attribute, Graph, Program, Result, ValueId};
use serde_json::{Value, json};

pub fn import_with(file: impl Into<Bytes>, files: &[(&str, Bytes)]) -> Result<Program> {
    let files: BTreeMap<_, _> = files.iter().map(|(name, file)| (name.to_string(), file.clone())).collect();
    let is_known = |domain: &str, name: &str| matches!(domain, "" | "millrace") && !name.starts_with("Frob");
    crate::import_knowing(file.into(), &files, is_known)
}

pub fn import(file: impl Into<Bytes>) -> Result<Program> {
    import_with(file, &[])
}

/// The outputs, operator and inputs of `y,z = Op(a,,b)`.
pub fn parse_node(text: &str) -> (Vec<&str>, &str, Vec<&str>) {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let (op, inputs) = call.trim_end_matches(')').split_once('(').unwrap();
    (outputs.split(',').collect(), op, if inputs.is_empty() { Vec::new() } else { inputs.split(',').collect() })
}

pub fn op(text: &str, attributes: Value) -> Value {
    let (outputs, op, inputs) = parse_node(text);
    json!({"op": op, "inputs": inputs, "outputs": outputs, "attributes": attributes})
}

pub fn plain(text: &str) -> Value {
    op(text, json!({}))
}

/// A JSON program from `x`, `a` and `b` to `y`, with a constant `k`.
pub fn program(opset: i64, ops: impl IntoIterator<Item = Value>) -> String {
    let inputs = ["x", "a", "b"].map(|name| json!({"name": name, "datatype": "FP32"}));
    let constants = [json!({"name": "k", "datatype": "FP32", "shape": [2], "data": [1, 2]})];
    let ops = Vec::from_iter(ops);
    json!({"opset": opset, "inputs": inputs, "constants": constants, "ops": ops, "outputs": ["y"]}).to_string()
}

/// The root's nodes, such as `y = Add<axis=1>(x, FP32 [] [2.0])`. A block is `{inputs | nodes | outputs}`.
pub fn show(program: &Program) -> String {
    show_nodes(&program.graph, program)
}

fn show_nodes(graph: &Graph, program: &Program) -> String {
    let nodes = graph.nodes.iter().map(|node| {
        let attributes = node.op.attributes.iter().map(|(name, value)| format!("{name}={}", show_attribute(value)));
        let attributes = format!("<{}>", join(attributes, ", ")).replace("<>", "");
        let inputs = node.inputs.iter().map(|id| id.map_or("_".to_owned(), |id| show_values(&[id], graph, program)));
        let blocks = node.blocks.iter().map(|block| {
            let [inputs, outputs] = [&block.inputs, &block.outputs].map(|ids| show_values(ids, block, program));
            format!(" {{{inputs} | {} | {outputs}}}", show_nodes(block, program))
        });
        let outputs = show_values(&node.outputs, graph, program);
        format!("{outputs} = {}{attributes}({}){}", node.op.name, join(inputs, ", "), join(blocks, ""))
    });
    join(nodes, "; ")
}

fn show_values(ids: &[ValueId], graph: &Graph, program: &Program) -> String {
    let values = ids.iter().map(|id| graph.value(*id)).map(|value| match value.constant {
        Some(id) => format!("{:?}", program.literals[id.index()].to_tensor().unwrap()),
        None => value.name.clone(),
    });
    join(values, ", ")
}

fn show_attribute(attribute: &Attribute) -> String {
    match attribute {
        Attribute::Int(value) => value.to_string(),
        Attribute::Float(value) => format!("{value:?}"),
        Attribute::Text(_) => attribute.text().unwrap().to_owned(),
        other => format!("{other:?}"),
    }
}

fn join(parts: impl Iterator<Item = String>, between: &str) -> String {
    parts.collect::<Vec<_>>().join(between)
}

/// Each file must import to the text beside it, and every case that does not is reported.
#[track_caller]
pub fn check_imports<F: Into<Bytes>>(cases: impl IntoIterator<Item = (F, &'static str)>) {
    let wrong = cases.into_iter().filter_map(|(file, expected)| {
        let found = import(file).map_or_else(|error| format!("error: {error}"), |program| show(&program));
        (found != expected).then(|| format!("expected {expected}\n   found {found}\n"))
    });
    let wrong = join(wrong, "");
    assert!(wrong.is_empty(), "\n{wrong}");
}

/// Each file must be refused, and `Kind: message` must hold the words beside it.
#[track_caller]
pub fn check_refusals<F: Into<Bytes>>(cases: impl IntoIterator<Item = (F, &'static str)>) {
    let wrong = cases.into_iter().filter_map(|(file, expected)| {
        let found = refusal(import(file));
        (!found.contains(expected)).then(|| format!("expected {expected}\n   found {found}\n"))
    });
    let wrong = join(wrong, "");
    assert!(wrong.is_empty(), "\n{wrong}");
}

pub fn refusal(outcome: Result<Program>) -> String {
    outcome.map_or_else(|error| format!("{:?}: {error}", error.kind), |_| "no error".to_owned())
}

/// Those that the examples read. Importing does not parse them.
pub fn manual_files() -> Vec<(&'static str, Bytes)> {
    ["tokenizer.json", "preprocessor_config.json"].map(|name| (name, "{}".into())).into()
}

pub fn manual_examples() -> impl Iterator<Item = &'static str> {
    let manual = include_str!("../../../docs/programs.md");
    manual.split("```json").skip(1).map(|rest| rest.split_once("```").unwrap().0)
}
