//! The operator `millrace.Call`: finding a program's calls, and putting each callee's graph in its call's place.

mod signature;
mod splice;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use millrace_ir::{Graph, Op, Program, Quantize, Result, ensure, heap};
use millrace_media::{decode_text, decoding_bytes};
use millrace_ops::Attributes;
use millrace_ops::collective::{DOMAIN, is_collective, is_rank};

pub use self::splice::splice;
use crate::{onnx, sniff};

/// The operator's domain and name.
pub(crate) const CALL: (&str, &str) = (DOMAIN, "Call");

/// What a call asks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    pub model: String,
    /// `None` for the newest.
    pub version: Option<u64>,
}

/// By a tensor's name, its shape before and after. Each -1 in the second takes the size of the next -1 in the first.
pub type Reshapes = BTreeMap<String, [Vec<i64>; 2]>;

/// A stored version, as calls see it.
#[derive(Default)]
pub struct Callee {
    pub model: String,
    pub version: u64,
    /// With its own calls spliced, and only the outputs that may be taken.
    pub program: Program,
    pub reshape_inputs: Reshapes,
    pub reshape_outputs: Reshapes,
    pub quantize: Quantize,
}

impl Callee {
    /// Whether it has collectives or `Rank`, and so means something else on another number of ranks.
    pub fn depends_on_ranks(&self) -> bool {
        has_op(&self.program.graph, |op| is_collective(op) || is_rank(op))
    }
}

/// False only if the program has no call. It takes far less time than importing.
pub fn may_call(program: &Bytes) -> bool {
    if !sniff::is_json(program) {
        return onnx::has_operator(program, CALL).unwrap_or(false);
    }
    heap::with_pages(program.len(), || {
        heap::reserve(decoding_bytes(program));
        // The operator's letters may be written as escapes.
        decode_text(program).is_ok_and(|text| [CALL.1, r"\u004", r"\u006"].iter().any(|part| text.contains(part)))
    })
}

/// What a program calls, also in its blocks and functions. Faults are left for importing and splicing to report.
pub fn calls(program: &Bytes, files: &BTreeMap<String, Bytes>) -> BTreeSet<Call> {
    let mut calls = BTreeSet::new();
    if let Ok(program) = crate::import(program.clone(), files) {
        for_each_op(&program.graph, &mut |op| calls.extend(Call::of(op)));
    }
    calls
}

fn for_each_op(graph: &Graph, visit: &mut dyn FnMut(&Op)) {
    for node in &graph.nodes {
        visit(&node.op);
        node.blocks.iter().for_each(|block| for_each_op(block, visit));
    }
}

fn has_op(graph: &Graph, is_wanted: fn(&Op) -> bool) -> bool {
    graph.nodes.iter().any(|node| is_wanted(&node.op) || node.blocks.iter().any(|block| has_op(block, is_wanted)))
}

pub(crate) fn is_call(op: &Op) -> bool {
    (op.domain.as_str(), op.name.as_str()) == CALL
}

impl Call {
    fn of(op: &Op) -> Option<Self> {
        is_call(op).then(|| Written::read(op).ok()).flatten().map(|written| written.call)
    }
}

/// A call's attributes.
struct Written {
    call: Call,
    /// The callee's names for the operands. Without them, those go by position.
    inputs: Option<Vec<String>>,
    outputs: Option<Vec<String>>,
}

impl Written {
    fn read(op: &Op) -> Result<Self> {
        let mut attributes = Attributes::new(op, 0);
        let model = attributes.required("model", Attributes::text)?.to_owned();
        let version = attributes.int("version")?;
        ensure!(
            version.is_none_or(|version| version >= 1),
            "attribute 'version' of Call must be at least 1, or be left out for the newest"
        );
        let mut names = |name| -> Result<_> {
            let text = |text: &Bytes| String::from_utf8_lossy(text).into_owned();
            Ok(attributes.texts(name)?.map(|texts| texts.iter().map(text).collect()))
        };
        let (inputs, outputs) = (names("inputs")?, names("outputs")?);
        attributes.finish()?;
        Ok(Self { call: Call { model, version: version.map(|version| version as u64) }, inputs, outputs })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::onnx::testing::{Attribute, attribute, file, function, int, node, reference};

    fn found(program: impl Into<Bytes>) -> Vec<(String, Option<u64>)> {
        let program = program.into();
        let calls = calls(&program, &BTreeMap::new());
        assert_eq!(may_call(&program), !calls.is_empty());
        calls.into_iter().map(|call| (call.model, call.version)).collect()
    }

    #[test]
    fn calls_are_found_however_json_spells_them() {
        let call =
            |y, model| json!({"op": "Call", "domain": "millrace", "outputs": [y], "attributes": {"model": model}});
        let branch = |model| json!({"ops": [call("z", model)], "outputs": ["z"]});
        let branches = json!({"then_branch": branch("b"), "else_branch": branch("a")});
        let choice = json!({"op": "If", "inputs": ["c"], "outputs": ["y"], "attributes": branches});
        let text = json!({"ops": [call("c", "a"), choice], "outputs": ["y"]}).to_string();
        let utf16: Vec<u8> = format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for program in [text.replace("Call", r"C\u0061ll").into_bytes(), utf16, text.into_bytes()] {
            assert_eq!(found(program), [("a".into(), None), ("b".into(), None)]);
        }
        assert_eq!(found(crate::testing::program(21, [crate::testing::plain("y = Neg(x)")])), []);
    }

    #[test]
    fn a_function_may_take_the_callee_as_an_attribute() {
        let model = reference("model", "which");
        let body = function("y = Wrap(x)", [node("y = millrace.Call(x)", [model, int("version", 3)])]);
        let which = Attribute { s: Some("inner".into()), ..attribute("which") };
        assert_eq!(found(file([node("y = f.Wrap(x)", [which])], [body])), [("inner".into(), Some(3))]);
        assert_eq!(found(file([node("y = Neg(x)", [])], [])), []);
    }
}
