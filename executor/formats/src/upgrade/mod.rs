//! Rewrites every node in the newest opset's spelling, and turns `Constant` nodes into constants.

mod flex_attention;
mod rules;
mod scan;

use std::collections::HashMap;
use std::mem::take;
use std::ops::Range;

use millrace_ir::{Attribute, ConstId, Error, Literal, Op, Result, Tensor, bail, ensure};
use millrace_ops::Attributes;

pub(crate) use self::flex_attention::FLEX_ATTENTION;
use crate::calls::is_call;
use crate::limits::ATTRIBUTE_MAP_BYTES;
use crate::link::block_names;
use crate::written::{Body, Constant, Import, Name, Node, Port};

/// The newest version of ONNX's own domain whose operators are known.
pub(crate) const NEWEST_OPSET: i64 = 29;

/// The newest versions of the other domains that have any. Their older ones need no rewriting.
const NEWEST_OF_DOMAINS: [(&str, i64); 2] = [(millrace_ops::ml::DOMAIN, 5), (millrace_ops::microsoft::DOMAIN, 1)];

pub(crate) fn upgrade(body: &mut Body, import: &mut Import<'_>) -> Result<()> {
    let mut nodes = Vec::with_capacity(body.nodes.len());
    for node in take(&mut body.nodes) {
        if node.op.is("Constant") {
            let constant = constant(&node, import).map_err(|error| import.blame(&node.origin, node.at, error))?;
            body.constants.push(constant);
        } else {
            nodes.push(node);
        }
    }
    let constants = body.constants.iter().map(|constant| (constant.name.clone(), constant.id)).collect();
    for node in nodes {
        let mut rewrite = Rewrite { node, after: Vec::new(), added_bytes: 0, body, constants: &constants, import };
        let outcome = rewrite.run();
        let Rewrite { node, after, .. } = rewrite;
        outcome.map_err(|error| import.blame(&node.origin, node.at, error))?;
        body.nodes.push(node);
        body.nodes.extend(after);
    }
    Ok(())
}

fn constant(node: &Node, import: &mut Import<'_>) -> Result<Constant> {
    let [Some(name)] = &node.outputs[..] else { bail!("Constant must have one named output") };
    ensure!(node.inputs.is_empty(), "Constant takes no inputs");
    let mut read = Attributes::new(&node.op, 1);
    let forms = [
        read.tensor("value")?,
        read.float("value_float")?.map(Tensor::scalar),
        read.floats("value_floats")?.map(Tensor::vector),
        read.int("value_int")?.map(Tensor::scalar),
        read.ints("value_ints")?.map(Tensor::vector),
        match node.op.attributes.get("value_string") {
            Some(Attribute::Text(text)) => Some(Tensor::scalar(text.clone())),
            _ => None,
        },
        read.texts("value_strings")?.map(Tensor::vector),
    ];
    let only = forms.into_iter().flatten().next().filter(|_| node.op.attributes.len() + node.blocks.len() == 1);
    let Some(tensor) = only else {
        bail!(
            "Constant needs exactly one of the attributes value, value_float, value_floats, value_int, value_ints, \
             value_string and value_strings"
        );
    };
    Ok(Constant { name: name.clone(), id: import.add_literal(Literal::Tensor(tensor)), at: node.at })
}

/// One node while it is upgraded.
struct Rewrite<'a, 'text> {
    node: Node,
    /// Added nodes that read its results.
    after: Vec<Node>,
    /// Roughly what has been added, since inlining can multiply it.
    added_bytes: usize,
    body: &'a mut Body,
    /// The constants written in the same body.
    constants: &'a HashMap<Name, ConstId>,
    import: &'a mut Import<'text>,
}

impl Rewrite<'_, '_> {
    fn run(&mut self) -> Result<()> {
        self.trim();
        if self.node.op.domain.is_empty() {
            let (opset, was_plain) = (self.opset()?, self.node.op.attributes.is_empty());
            rules::apply(self, opset)?;
            if was_plain && !self.node.op.attributes.is_empty() {
                self.added_bytes += ATTRIBUTE_MAP_BYTES;
            }
        } else if (self.node.op.domain.as_str(), self.node.op.name.as_str()) == FLEX_ATTENTION {
            flex_attention::expand(self)?;
        }
        self.import.allowance.spend_bytes(self.added_bytes)?;
        if let Some((domain, newest)) = NEWEST_OF_DOMAINS.iter().find(|known| known.0 == self.node.op.domain)
            && let Some(opset) = self.node.opset.filter(|opset| opset > newest)
        {
            return Err(Error::unsupported(format!(
                "opset {opset} of {domain} is not supported; the newest is {newest}"
            )));
        }
        for (name, block) in &mut self.node.blocks {
            upgrade(block, self.import).map_err(|error| error.within(name))?;
        }
        Ok(())
    }

    fn opset(&self) -> Result<i64> {
        match self.node.opset {
            Some(opset @ 1..=NEWEST_OPSET) => Ok(opset),
            Some(opset) => Err(Error::unsupported(format!(
                "opset {opset} is not supported; export the model with an opset from 7 to {NEWEST_OPSET}"
            ))),
            None => bail!("the model declares no opset for ONNX's own operators; the file may be cut short"),
        }
    }

    /// Drops what is left out at the end of the node's lists, unless their lengths have a meaning.
    fn trim(&mut self) {
        let Node { op, inputs, outputs, .. } = &mut self.node;
        let named = |names: &[Option<Name>]| names.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        if op.is("Loop") && inputs.len() < 2 {
            inputs.resize(2, None);
        }
        // A call's attributes may give its callee's name for what is left out too.
        let listed = |side: &str| match op.attributes.get(side) {
            Some(Attribute::Texts(names)) if is_call(op) => names.len(),
            _ => 0,
        };
        if block_names(op).is_empty() {
            inputs.truncate(named(inputs).max(listed("inputs")));
            if !op.is("Split") {
                outputs.truncate(named(outputs).max(listed("outputs")).max(1));
            }
        }
    }

    /// Removes an attribute, and gives its value.
    fn take<T>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(&mut Attributes<'_>, &'static str) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let value = read(&mut Attributes::new(&self.node.op, self.node.outputs.len()), name)?;
        self.discard(name);
        Ok(value)
    }

    fn take_int(&mut self, name: &'static str) -> Result<Option<i64>> {
        self.take(name, |attributes, name| attributes.int(name))
    }

    fn take_ints(&mut self, name: &'static str) -> Result<Option<Vec<i64>>> {
        self.take(name, |attributes, name| attributes.ints(name))
    }

    fn take_float(&mut self, name: &'static str) -> Result<Option<f32>> {
        self.take(name, |attributes, name| attributes.float(name))
    }

    fn discard(&mut self, attribute: &str) {
        self.node.op.attributes.remove(attribute);
    }

    fn default(&mut self, attribute: &str, value: impl Into<Attribute>) {
        self.node.op.attributes.entry(attribute.to_owned()).or_insert(value.into());
    }

    fn input(&self, index: usize) -> Option<Name> {
        self.node.inputs.get(index).cloned().flatten()
    }

    /// Fills a place that the old spelling does not have.
    fn add_input(&mut self, index: usize, name: Name) -> Result<()> {
        ensure!(self.input(index).is_none(), "{} has too many inputs for its opset", self.node.origin.op);
        let inputs = &mut self.node.inputs;
        inputs.resize(inputs.len().max(index + 1), None);
        inputs[index] = Some(name);
        Ok(())
    }

    fn add_constant_input(&mut self, index: usize, role: &str, tensor: Tensor) -> Result<()> {
        let name = self.constant(role, tensor);
        self.add_input(index, name)
    }

    /// A name for an added constant or an added node's result.
    fn new_name(&mut self, role: &str) -> Name {
        self.added_bytes += size_of::<Node>() + 4 * self.node.origin.name.len();
        Name { text: format!("{}:{role}", self.node.origin.name), namespace: self.import.new_namespace() }
    }

    fn constant(&mut self, role: &str, tensor: Tensor) -> Name {
        let (name, id) = (self.new_name(role), self.import.add_literal(Literal::Tensor(tensor)));
        self.body.constants.push(Constant { name: name.clone(), id, at: self.node.at });
        name
    }

    /// A node that does part of this one's work.
    fn part(&self, op: Op, inputs: Vec<Option<Name>>, output: Name) -> Node {
        let (origin, at) = (self.node.origin.clone(), self.node.at);
        Node { origin, op, opset: Some(NEWEST_OPSET), inputs, outputs: vec![Some(output)], blocks: Vec::new(), at }
    }

    /// Adds a node ahead of this one, and gives its result.
    fn compute(&mut self, role: &str, op: Op, inputs: Vec<Option<Name>>) -> Name {
        let name = self.new_name(role);
        let part = self.part(op, inputs, name.clone());
        self.body.nodes.push(part);
        name
    }

    /// [`Self::compute`] for an operator with no attributes and no operand left out.
    fn apply<const N: usize>(&mut self, op: &str, inputs: [&Name; N]) -> Name {
        self.compute(op, Op::new(op), inputs.map(|name| Some(name.clone())).into())
    }

    fn list(&mut self, elements: &[i64]) -> Name {
        self.constant("list", Tensor::vector(elements.to_vec()))
    }

    /// The sizes of some of a value's axes, as a list.
    fn sizes(&mut self, value: &Name, axes: Range<i64>) -> Name {
        self.compute(
            "sizes",
            Op::new("Shape").with("start", axes.start).with("end", axes.end),
            vec![Some(value.clone())],
        )
    }

    fn join(&mut self, lists: &[&Name]) -> Name {
        self.compute("joined", Op::new("Concat").with("axis", 0), lists.iter().map(|&it| Some(it.clone())).collect())
    }

    fn port(&self, name: Name) -> Port {
        Port { name, dtype: None, shape: None, at: self.node.at }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::NEWEST_OPSET;
    use crate::testing::{check_imports, check_refusals, op, plain, program};

    fn constant(attributes: Value) -> String {
        program(21, [plain("y = Neg(c)"), op("c = Constant()", attributes)])
    }

    #[test]
    fn constant_nodes_vanish() {
        check_imports([
            (constant(json!({"value": {"datatype": "INT8", "shape": [1], "data": [-3]}})), "y = Neg(INT8 [1] [-3])"),
            (constant(json!({"value_float": 2})), "y = Neg(FP32 [] [2.0])"),
            (constant(json!({"value_floats": []})), "y = Neg(FP32 [0] [])"),
            (constant(json!({"value_int": 2})), "y = Neg(INT64 [] [2])"),
            (constant(json!({"value_ints": [2, 3]})), "y = Neg(INT64 [2] [2, 3])"),
            (constant(json!({"value_string": "NaN"})), r#"y = Neg(BYTES [] [b"NaN"])"#),
            (constant(json!({"value_strings": ["a", ""]})), r#"y = Neg(BYTES [2] [b"a", b""])"#),
        ]);
        check_refusals([
            (constant(json!({})), "exactly one"),
            (constant(json!({"value_int": 1, "value_float": 1})), "exactly one"),
            (constant(json!({"value": 1})), "must be a tensor"),
            (program(21, [op("y = Constant(x)", json!({"value_int": 1}))]), "takes no inputs"),
        ]);
    }

    #[test]
    fn what_is_left_out_at_the_end_is_dropped() {
        check_imports([
            (program(21, [plain("y = Clip(x,,a,,)")]), "y = Clip(x, _, a)"),
            (program(21, [plain(",y, = GRU(x,a,b,)")]), "y:0, y = GRU(x, a, b)"),
            (program(21, [plain("y, = Split(x,)")]), "y, y:1 = Split<num_outputs=2>(x)"),
        ]);
    }

    #[test]
    fn blocks_are_upgraded_with_the_programs_opset() {
        let body = json!({"inputs": ["e"], "ops": [op("s = Squeeze(e)", json!({"axes": [0]}))], "outputs": ["s"]});
        let source = program(11, [op("y = Scan(x)", json!({"body": body}))]);
        check_imports([(source, "y = Scan<$captures=0>(x) {e | s = Squeeze(e, INT64 [1] [0]) | s}")]);
    }

    #[test]
    fn unknown_opsets_are_refused_by_name() {
        check_imports([1, NEWEST_OPSET].map(|opset| (program(opset, [plain("y = Not(x)")]), "y = Not(x)")));
        check_refusals([
            (program(99, [plain("y = Not(x)")]), "Unsupported: node 'y' (Not) at ops[0], line 1: opset 99 is not"),
            (program(0, [plain("y = Not(x)")]), "opset 0 is not supported"),
        ]);
    }
}
