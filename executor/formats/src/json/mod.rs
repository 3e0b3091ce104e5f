//! Reads JSON programs. `openapi/program.schema.json` describes the same format.

mod document;
#[cfg(test)]
mod schema;
mod tensor;

use std::collections::HashSet;

use millrace_ir::heap;
use millrace_ir::{Attribute, Axis, Literal, Op, Result, Text};
use millrace_ops::collective::DOMAIN;

pub(crate) use self::document::place;
use self::document::{Items, Json, Object};
use crate::limits::check_depth;
use crate::support::{self, IsKnown};
use crate::written::{self, Body, Constant, Import, Name, Node, Port};

const DEFAULT_OPSET: i64 = 21;

const PROGRAM_KEYS: &[&str] = &["$schema", "opset", "inputs", "constants", "ops", "outputs"];
const BLOCK_KEYS: &[&str] = &["inputs", "constants", "ops", "outputs"];
const INPUT_KEYS: &[&str] = &["name", "datatype", "shape"];
const OP_KEYS: &[&str] = &["op", "domain", "name", "inputs", "outputs", "attributes"];

pub(crate) fn read(text: &str, import: &mut Import<'_>, is_known: IsKnown) -> Result<Body> {
    let program = Json::parse(text)?.object(PROGRAM_KEYS)?;
    program.string_or_empty("$schema")?;
    let opset = program.get("opset").map_or(Ok(DEFAULT_OPSET), Json::int)?;
    let root = Reader { import, opset }.body(&program, 0)?;
    import.allowance.reserve_tables();
    let mut uses = Vec::new();
    visit_nodes(&root, &mut |node| uses.push((&*node.op.domain, &*node.op.name, node.at)));
    support::check(&uses, import, is_known)?;
    Ok(root)
}

/// The operators in the domain `millrace`.
pub(crate) fn own_operators(text: &str) -> Result<Vec<Op>> {
    let (root, mut ops) = (read(text, &mut Import::new(text.len(), Some(text)), |_, _| true)?, Vec::new());
    visit_nodes(&root, &mut |node| ops.extend((node.op.domain == DOMAIN).then(|| node.op.clone())));
    Ok(ops)
}

fn visit_nodes<'a>(body: &'a Body, visit: &mut impl FnMut(&'a Node)) {
    for node in &body.nodes {
        visit(node);
        node.blocks.iter().for_each(|(_, block)| visit_nodes(block, visit));
    }
}

struct Reader<'a, 'text> {
    import: &'a mut Import<'text>,
    opset: i64,
}

impl Reader<'_, '_> {
    fn body(&mut self, object: &Object<'_>, depth: usize) -> Result<Body> {
        let mut body = Body::default();
        for json in object.list_or_empty("inputs")? {
            heap::push(&mut body.inputs, if depth > 0 && json.is_string() { bare_port(json)? } else { input(json)? });
        }
        for json in object.list_or_empty("constants")? {
            let constant = json.object(tensor::KEYS)?;
            let name = name(constant.required("name")?)?;
            let id = self.import.add_literal(Literal::Tensor(tensor::read(&constant)?));
            heap::push(&mut body.constants, Constant { name, id, at: Some(json.offset()) });
        }
        let ops = object.required("ops")?.list()?;
        self.import.allowance.spend_nodes(ops.clone().count())?;
        for (position, json) in ops.enumerate() {
            heap::push(&mut body.nodes, self.node(json, position, depth)?);
        }
        let mut seen = HashSet::new();
        for json in object.required("outputs")?.list()? {
            let port = bare_port(json)?;
            // A block's outputs go by position, so they may repeat.
            if depth == 0 && !seen.insert(port.name.clone()) {
                return Err(json.fault(format_args!("output {} is listed twice", port.name)));
            }
            heap::push(&mut body.outputs, port);
        }
        Ok(body)
    }

    fn node(&mut self, json: Json<'_>, position: usize, depth: usize) -> Result<Node> {
        let object = json.object(OP_KEYS)?;
        let mut op = Op::new(&name(object.required("op")?)?.text);
        op.domain = written::domain(&object.string_or_empty("domain")?).to_owned();
        let inputs = optional_names(object.list_or_empty("inputs")?)?;
        let outputs = optional_names(object.required("outputs")?.list()?)?;
        let mut blocks = Vec::new();
        for member in object.get("attributes").map(Json::members).transpose()?.into_iter().flatten() {
            let (key, value) = member?;
            written::check_attribute_name(&key).map_err(|error| value.blame(error))?;
            if is_block(&key, value) {
                check_depth(depth + 1, "blocks").map_err(|error| value.blame(error))?;
                blocks.push((key, self.body(&value.object(BLOCK_KEYS)?, depth + 1)?));
            } else {
                op.set(&key, attribute(&key, value)?);
            }
        }
        let origin = written::origin(&object.string_or_empty("name")?, &op.name, &outputs, position);
        let opset = op.domain.is_empty().then_some(self.opset);
        Ok(Node { origin, op, opset, inputs, outputs, blocks, at: Some(json.offset()) })
    }
}

/// A block under a misspelt key is still one, so that the error is about the key.
fn is_block(key: &str, value: Json<'_>) -> bool {
    matches!(key, "then_branch" | "else_branch" | "body") || value.has_key("ops")
}

fn name(json: Json<'_>) -> Result<Name> {
    json.string().ok().filter(|text| !text.is_empty()).map(Name::new).ok_or_else(|| json.expected("a name"))
}

fn optional_names(list: Items<'_>) -> Result<Vec<Option<Name>>> {
    list.map(|json| (!json.is_null() && json.text != r#""""#).then(|| name(json)).transpose()).collect()
}

fn bare_port(json: Json<'_>) -> Result<Port> {
    Ok(Port { name: name(json)?, dtype: None, shape: None, at: Some(json.offset()) })
}

fn input(json: Json<'_>) -> Result<Port> {
    let object = json.object(INPUT_KEYS)?;
    let shape = object.get("shape").map(|shape| tensor::axes(shape)?.map(axis).collect()).transpose()?;
    let dtype = object.get("datatype").map(tensor::datatype).transpose()?;
    Ok(Port { name: name(object.required("name")?)?, dtype, shape, at: Some(json.offset()) })
}

fn axis(json: Json<'_>) -> Result<Axis> {
    match json {
        _ if json.is_null() => Ok(Axis::Free),
        _ if json.is_string() => Ok(written::named_axis(&json.string()?)),
        _ => json.int().map(written::sized_axis).map_err(|_| json.expected("a size, a name or null")),
    }
}

fn attribute(key: &str, json: Json<'_>) -> Result<Attribute> {
    let is_text = |json: Json<'_>| json.is_string() && (json.non_finite().is_none() || key.contains("string"));
    let is_int = |json: Json<'_>| json.text.parse::<i64>().is_ok();
    let text = |json: Json<'_>| json.string().map(Text::from);
    if json.is_list() {
        let items = json.list()?;
        return if items.clone().all(is_int) {
            items.map(Json::int).collect::<Result<_>>().map(Attribute::Ints)
        } else if items.clone().any(is_text) {
            items.map(text).collect::<Result<_>>().map(Attribute::Texts)
        } else {
            items.map(tensor::float).collect::<Result<_>>().map(Attribute::Floats)
        };
    }
    match json.text {
        "null" => Err(json.expected("a number, a string, a list or a tensor")),
        "true" | "false" => Ok(Attribute::from(json.text == "true")),
        _ if json.is_object() => {
            let object = json.object(tensor::KEYS)?;
            object.get("name").map(name).transpose()?;
            tensor::read(&object).map(Attribute::Tensor)
        }
        _ if is_text(json) => text(json).map(Attribute::Text),
        _ if is_int(json) => json.int().map(Attribute::Int),
        _ => tensor::float(json).map(Attribute::Float),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::limits::{MAX_DEPTH, MAX_NODES};
    use crate::testing::{check_imports, check_refusals, import, op, plain, program};

    #[test]
    fn text_is_read_as_editors_save_it() {
        let text = format!("\r\n {}", program(21, [plain("é𝄞 = Neg(x)"), plain("y = Abs(é𝄞)")]));
        let marked = format!("\u{FEFF}{text}");
        let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
        let files = [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), text.into_bytes(), marked.clone().into_bytes()];
        check_imports(files.map(|file| (file, "é𝄞 = Neg(x); y = Abs(é𝄞)")));
        let padded = format!("\u{FEFF}{}{}", " ".repeat(10_000), program(21, [plain("y = Abs(x)")]));
        check_imports([(padded.into_bytes(), "y = Abs(x)")]);
        check_refusals::<&[u8]>([
            (&b"{\n\"\xE9\": 1}"[..], "not valid UTF-8 at line 2"),
            (b"\xFF\xFE{\0\0\xD8", "not valid UTF-16"),
            (b"\xFF\xFE{\0}", "not valid UTF-16"),
        ]);
    }

    #[test]
    fn attributes_take_the_kind_of_their_value() {
        let with = |value: Value| program(21, [op("y = F(x)", json!({"a": value}))]);
        check_imports([
            (with(json!(i64::MIN)), "y = F<a=-9223372036854775808>(x)"),
            (with(json!(true)), "y = F<a=1>(x)"),
            (with(json!(2.0)), "y = F<a=2.0>(x)"),
            (with(json!("-Infinity")), "y = F<a=-inf>(x)"),
            (with(json!("edge")), "y = F<a=edge>(x)"),
            (with(json!([])), "y = F<a=Ints([])>(x)"),
            (with(json!([1, 2])), "y = F<a=Ints([1, 2])>(x)"),
            (with(json!([1, 2.5, "NaN"])), "y = F<a=Floats([1.0, 2.5, NaN])>(x)"),
            (with(json!(["Tanh"])), r#"y = F<a=Texts([b"Tanh"])>(x)"#),
            (with(json!({"datatype": "INT8", "shape": [], "data": 1})), "y = F<a=Tensor(INT8 [] [1])>(x)"),
        ]);
        check_refusals([
            (with(json!(null)), "at ops[0].attributes.a, line 1: expected a number"),
            (with(json!([1, "a"])), "at ops[0].attributes.a[0], line 1: expected a string"),
            (with(json!([[1]])), "found a list"),
        ]);
    }

    #[test]
    fn what_is_optional_may_be_left_out() {
        let text = r#"{"inputs": [{"name": "x", "datatype": "BOOL", "shape": [2, "n", null, -1, "?"]}], "outputs": ["y"],
            "ops": [{"op": "Softmax", "domain": "ai.onnx", "inputs": [null, "", "x"], "outputs": ["y", null]}]}"#;
        check_imports([(text, "y = Softmax(_, _, x)")]);
        let axes = vec![Axis::Fixed(2), Axis::Named("n".into()), Axis::Free, Axis::Free, Axis::Free];
        assert_eq!(import(text).unwrap().inputs[0].shape, Some(axes));
    }

    #[test]
    fn a_slip_is_named_with_its_place() {
        check_refusals([
            ("{\n\"inputs\": [\n}", "InvalidProgram: the program is not valid JSON: expected value at line 3"),
            ("{} {}", "trailing characters"),
            ("[]", "at the top level, line 1: expected an object, but found a list"),
            (r#"{"ops": []}"#, "at the top level, line 1: key 'outputs' is missing"),
            ("{\"ops\": [],\n\"ops\": []}", "at ops, line 2: key 'ops' is given twice"),
            (r#"{"nodes": []}"#, "unknown key 'nodes' (the keys here are"),
            (r#"{"opset": "21"}"#, r#"at opset, line 1: expected a 64-bit integer, but found "21""#),
            (r#"{"inputs": ["x"]}"#, "at inputs[0], line 1: expected an object"),
            (r#"{"inputs": [{"name": ""}]}"#, "at inputs[0].name, line 1: expected a name"),
            (r#"{"inputs": [{"name": "x", "shape": [1.5]}]}"#, "expected a size, a name or null"),
            (r#"{"inputs": [{"name": "x"}], "ops": [], "outputs": ["x"]}"#, "'x' at inputs[0], line 1 has no datatype"),
            (r#"{"ops": [], "outputs": ["y", "y"]}"#, "at outputs[1], line 1: output 'y' is listed twice"),
            (
                "{\"ops\": [{\"op\": \"F\", \"outputs\": []},\n{\n\"atributes\": {}}]}",
                "at ops[1].atributes, line 3: unknown key 'atributes' (did you mean 'attributes'?)",
            ),
            (r#"{"ops": [{"op": "F", "outputs": "y"}]}"#, "at ops[0].outputs, line 1: expected a list"),
            (r#"{"ops": [{"op": "F", "outputs": [], "attributes": {"a": 1, "a": 1}}]}"#, "key 'a' is given twice"),
            (r#"{"ops": [{"op": "F", "outputs": [], "attributes": {"$captures": 1}}]}"#, "reserved"),
            (
                r#"{"ops": [{"op": "Loop", "outputs": [], "attributes": {"body": {"opset": 9}}}]}"#,
                "at ops[0].attributes.body.opset, line 1: unknown key",
            ),
        ]);
    }

    #[test]
    fn limits_hold() {
        let nested = |depth| {
            let scan = |body| op("y = Scan(x)", json!({"body": body}));
            let wrap = |body, _| json!({"inputs": ["x"], "ops": [scan(body)], "outputs": ["y"]});
            program(21, [scan((1..depth).fold(json!({"inputs": ["y"], "ops": [], "outputs": ["y"]}), wrap))])
        };
        assert_eq!(import(nested(MAX_DEPTH)).unwrap().graph.nodes.len(), 1);
        check_refusals([
            (nested(MAX_DEPTH + 1), "blocks are nested deeper than the limit of 16"),
            (format!(r#"{{"ops": [{}0]}}"#, "0,".repeat(MAX_NODES)), "limit of 1000000 nodes"),
            (format!(r#"{{"ops": {}{}}}"#, "[".repeat(100_000), "]".repeat(100_000)), "at ops[0], line 1"),
        ]);
    }
}
