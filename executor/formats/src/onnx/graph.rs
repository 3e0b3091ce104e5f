//! Decoded graphs to the written form, with every call of a local function replaced by its nodes.

use std::collections::{HashMap, HashSet};
use std::ptr;

use millrace_ir::{Attribute, ConstId, DType, Error, Op, Origin, Result, Text, bail, ensure};

use super::external::Files;
use super::functions::{Call, Frame, Functions, Scope, initializer_names};
use super::narrow::Narrow;
use super::proto::{self, kind};
use super::{classical, tensor};
use crate::limits::{ATTRIBUTE_MAP_BYTES, check_depth, check_rank};
use crate::written::{self, Body, Constant, Import, Name, Node, Port};

pub(super) fn read(
    root: &proto::Graph,
    opsets: &[proto::Opset],
    functions: &Functions<'_>,
    files: &Files<'_>,
    import: &mut Import<'_>,
) -> Result<Body> {
    let mut reader = Reader { functions, files, import, constants: HashMap::new(), blocks: 0, calls: 0 };
    reader.graph(root, &Scope::new(&Frame::root(opsets)))
}

#[derive(Clone, Copy)]
enum Stored<'a> {
    Dense(&'a proto::Tensor),
    Sparse(&'a proto::SparseTensor),
}

impl<'a> Stored<'a> {
    fn in_attribute(attribute: &'a proto::Attribute) -> Option<Self> {
        attribute.tensor.as_deref().map(Self::Dense).or(attribute.sparse_tensor.as_deref().map(Self::Sparse))
    }

    fn address(self) -> usize {
        match self {
            Self::Dense(tensor) => ptr::from_ref(tensor).addr(),
            Self::Sparse(tensor) => ptr::from_ref(tensor).addr(),
        }
    }
}

/// A body while its nodes are read.
#[derive(Default)]
struct Draft {
    body: Body,
    /// How many nodes were written before the next, constants among them.
    position: usize,
}

struct Reader<'a, 'text> {
    functions: &'a Functions<'a>,
    files: &'a Files<'a>,
    import: &'a mut Import<'text>,
    /// By the address of the message, so that all calls of a function share its constants.
    constants: HashMap<usize, ConstId>,
    /// How many blocks and calls are open.
    blocks: usize,
    calls: usize,
}

impl Reader<'_, '_> {
    fn graph(&mut self, graph: &proto::Graph, scope: &Scope<'_>) -> Result<Body> {
        let mut draft = Draft::default();
        let dense = graph.initializers.iter().map(|tensor| (Some(tensor), Stored::Dense(tensor)));
        let sparse = graph.sparse_initializers.iter().map(|tensor| (tensor.values.as_ref(), Stored::Sparse(tensor)));
        for (named, stored) in dense.chain(sparse) {
            let name = self.name(named.map_or("", |tensor| &tensor.name), scope)?;
            let Some(name) = name else { bail!("an initializer has no name") };
            draft.body.constants.push(Constant { name, id: self.constant(stored)?, at: None });
        }
        let initialized: HashSet<_> = initializer_names(graph).collect();
        for input in &graph.inputs {
            let port = self.port(input, scope).map_err(|error| error.within(format_args!("input '{}'", input.name)))?;
            if !initialized.contains(input.name.as_str()) {
                draft.body.inputs.push(port);
            }
        }
        let zipped = classical::zipped(graph);
        for output in &graph.outputs {
            let untyped = || proto::ValueInfo { name: output.name.clone(), value_type: None };
            let untyped = zipped.contains(output.name.as_str()).then(untyped);
            let output = untyped.as_ref().unwrap_or(output);
            let port = self.port(output, scope).map_err(|it| it.within(format_args!("output '{}'", output.name)))?;
            draft.body.outputs.push(port);
        }
        self.nodes(&graph.nodes, scope, &mut draft)?;
        classical::keep_declared_fp64(&mut draft.body);
        Ok(draft.body)
    }

    /// Inlining repeats what the file holds once, so all that is built here is counted.
    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.import.allowance.spend_bytes(bytes)
    }

    fn name(&mut self, written: &str, scope: &Scope<'_>) -> Result<Option<Name>> {
        let name = scope.name(written);
        self.spend(size_of::<Name>() + name.as_ref().map_or(0, |name| name.text.len()).max(written.len()))?;
        Ok(name)
    }

    fn names(&mut self, written: &[String], scope: &Scope<'_>) -> Result<Vec<Option<Name>>> {
        written.iter().map(|name| self.name(name, scope)).collect()
    }

    fn port(&mut self, info: &proto::ValueInfo, scope: &Scope<'_>) -> Result<Port> {
        let Some(name) = self.name(&info.name, scope)? else { bail!("it names no value") };
        let mut port = Port { name, dtype: None, shape: None, at: None };
        self.spend(size_of::<Port>())?;
        let Some(declared) = &info.value_type else { return Ok(port) };
        // A block's ports take their kinds from its node.
        if self.blocks > 0 && (declared.sequence.is_some() || declared.optional.is_some()) {
            return Ok(port);
        }
        let others = [
            (&declared.sequence, "a sequence"),
            (&declared.map, "a map"),
            (&declared.optional, "an optional"),
            (&declared.sparse_tensor, "a sparse tensor"),
            (&declared.opaque, "opaque"),
        ];
        if let Some((_, what)) = others.iter().find(|other| other.0.is_some()) {
            return Err(Error::unsupported(format!("it is {what}, and only tensors are supported")));
        }
        let Some(tensor) = &declared.tensor else { return Ok(port) };
        port.dtype = (tensor.elem_type != 0).then(|| DType::from_onnx_code(tensor.elem_type.into())).transpose()?;
        if let Some(shape) = &tensor.shape {
            check_rank(shape.dims.len())?;
            self.spend(shape.dims.iter().map(|dim| size_of_val(dim) + dim.name.len()).sum())?;
            let axis =
                |dim: &proto::Dimension| dim.size.map_or_else(|| written::named_axis(&dim.name), written::sized_axis);
            port.shape = Some(shape.dims.iter().map(axis).collect());
        }
        Ok(port)
    }

    fn constant(&mut self, stored: Stored<'_>) -> Result<ConstId> {
        if let Some(&id) = self.constants.get(&stored.address()) {
            return Ok(id);
        }
        let narrow = if let Stored::Dense(dense) = stored { Narrow::of(dense.data_type) } else { None };
        let literal = match (stored, narrow) {
            (Stored::Dense(dense), Some(narrow)) => narrow.widen(dense, self.files, &mut self.import.allowance)?,
            (Stored::Dense(dense), None) => tensor::dense(dense, self.files, &mut self.import.allowance)?,
            (Stored::Sparse(sparse), _) => tensor::sparse(sparse, self.files, &mut self.import.allowance)?,
        };
        let id = self.import.add_literal(literal);
        self.import.widened.extend(narrow.map(|narrow| (id, narrow)));
        self.constants.insert(stored.address(), id);
        Ok(id)
    }

    fn nodes(&mut self, nodes: &[proto::Node], scope: &Scope<'_>, draft: &mut Draft) -> Result<()> {
        self.import.allowance.spend_nodes(nodes.len())?;
        for node in nodes {
            let (inputs, outputs) = (self.names(&node.inputs, scope)?, self.names(&node.outputs, scope)?);
            let origin = written::origin(&scope.frame.prefixed(&node.name), &node.op_type, &outputs, draft.position);
            let attributes =
                node.attributes.iter().map(|it| size_of::<Attribute>() + it.name.len() + it.reference.len());
            let texts = origin.name.len() + node.op_type.len() + node.domain.len() + node.overload.len();
            self.spend(size_of::<Node>() + texts + attributes.sum::<usize>())?;
            let outcome = match self.functions.called_by(node) {
                Some(function) => {
                    let call = Call { node, scope, name: &origin.name, inputs: &inputs, outputs: &outputs };
                    self.inline(&call, function, draft)
                }
                None => {
                    draft.position += 1;
                    let read = new_node(origin.clone(), &node.domain, scope, inputs, outputs);
                    self.operator(read, &node.attributes, scope, &mut draft.body)
                }
            };
            outcome.map_err(|error| error.within(written::label(&origin)))?;
        }
        Ok(())
    }

    fn inline(&mut self, call: &Call<'_>, function: &proto::Function, draft: &mut Draft) -> Result<()> {
        let defaults = function.defaults.iter().map(|default| &default.name);
        let domains = function.opsets.iter().map(|opset| &opset.domain);
        let signature = function.inputs.iter().chain(&function.outputs).chain(defaults).chain(domains);
        self.spend(signature.map(|name| size_of_val(name) + name.len()).sum())?;
        let frame = Frame::of_call(call, function, self.import.new_namespace())?;
        let scope = Scope::new(&frame);
        self.calls += 1;
        check_depth(self.calls, "function calls")?;
        self.nodes(&function.nodes, &scope, draft)?;
        self.calls -= 1;

        // An output that is also an input, or an earlier output, has no node that could write it under its new name.
        for (formal, actual) in function.outputs.iter().zip(call.outputs).filter(|(_, actual)| actual.is_some()) {
            let source = self.name(formal, &scope)?;
            if source != *actual {
                self.import.allowance.spend_nodes(1)?;
                self.spend(size_of::<Node>() + call.name.len())?;
                let origin = written::origin(call.name, "Identity", &[], draft.position);
                let copy = new_node(origin, "", &scope, vec![source], vec![actual.clone()]);
                draft.body.nodes.push(Node { opset: Some(crate::upgrade::NEWEST_OPSET), ..copy });
                draft.position += 1;
            }
        }
        Ok(())
    }

    /// Gives a node its attributes, and adds it to a body.
    fn operator(
        &mut self,
        mut node: Node,
        written: &[proto::Attribute],
        scope: &Scope<'_>,
        body: &mut Body,
    ) -> Result<()> {
        let mut seen = HashSet::new();
        for attribute in written {
            let name = attribute.name.as_str();
            written::check_attribute_name(name)?;
            ensure!(seen.insert(name), "attribute '{name}' is given twice");
            let Some((value, scope)) = scope.attribute(attribute)? else { continue };
            if let Some(graph) = &value.graph {
                self.blocks += 1;
                check_depth(self.blocks, "blocks")?;
                self.spend(size_of::<Body>())?;
                let block = self.graph(graph, &scope.enter(graph)).map_err(|error| error.within(name))?;
                self.blocks -= 1;
                node.blocks.push((name.to_owned(), block));
                continue;
            }
            // As an attribute, the tensor of a `Constant` would be copied.
            if node.op.is("Constant")
                && let (Some(stored), "value" | "sparse_value") = (Stored::in_attribute(value), name)
                && let ([_], [], [Some(output)]) = (written, &node.inputs[..], &node.outputs[..])
            {
                body.constants.push(Constant { name: output.clone(), id: self.constant(stored)?, at: None });
                return Ok(());
            }
            let value = self.attribute(value).map_err(|error| error.within(format_args!("attribute '{name}'")))?;
            if node.op.attributes.is_empty() {
                self.spend(ATTRIBUTE_MAP_BYTES)?;
            }
            node.op.set(name, value);
        }
        body.nodes.push(node);
        Ok(())
    }

    /// Texts and tensors are copied, so that a plan does not keep the file alive.
    fn attribute(&mut self, written: &proto::Attribute) -> Result<Attribute> {
        if let Some(stored) = Stored::in_attribute(written) {
            let id = self.constant(stored)?;
            if let Some(narrow) = self.import.widened.get(&id) {
                return Err(narrow.refusal());
            }
            let tensor = self.import.literals[id.index()].to_tensor()?;
            self.spend(tensor.size_bytes())?;
            return Ok(Attribute::Tensor(tensor.view().to_tensor()));
        }
        if let Some(declared) = &written.value_type {
            return type_attribute(declared);
        }
        let texts = written.s.iter().chain(&written.strings).map(|text| size_of::<Text>() + text.len());
        self.spend(size_of_val(&written.ints[..]) + size_of_val(&written.floats[..]) + texts.sum::<usize>())?;
        let present = [
            (written.f.is_some(), kind::FLOAT),
            (written.i.is_some(), kind::INT),
            (written.s.is_some(), kind::STRING),
            (!written.floats.is_empty(), kind::FLOATS),
            (!written.strings.is_empty(), kind::STRINGS),
        ];
        let implied = present.iter().find(|field| field.0).map_or(kind::INTS, |field| field.1);
        let copy = |text: &Text| Text::copy_from_slice(text);
        Ok(match if written.kind == 0 { implied } else { written.kind } {
            kind::FLOAT => Attribute::Float(written.f.unwrap_or_default()),
            kind::INT => Attribute::Int(written.i.unwrap_or_default()),
            kind::STRING => Attribute::Text(written.s.as_ref().map(copy).unwrap_or_default()),
            kind::INTS => Attribute::Ints(written.ints.clone()),
            kind::FLOATS if !written.floats.is_empty() => Attribute::Floats(written.floats.clone()),
            kind::STRINGS if !written.strings.is_empty() => {
                Attribute::Texts(written.strings.iter().map(copy).collect())
            }
            kind::FLOATS | kind::STRINGS => Attribute::Ints(Vec::new()),
            other => {
                return Err(Error::unsupported(format!(
                    "its value is missing, or its type ({other}) is not supported"
                )));
            }
        })
    }
}

/// A type as a JSON program spells it.
fn type_attribute(declared: &proto::ElementType) -> Result<Attribute> {
    let item = declared.sequence.as_ref().and_then(|sequence| sequence.item.as_ref()?.tensor.as_ref());
    let Some(tensor) = item.or(declared.tensor.as_ref()) else {
        return Err(Error::unsupported("only a tensor or a sequence of tensors is supported"));
    };
    let dtype = DType::from_onnx_code(tensor.elem_type.into())?;
    Ok(if item.is_some() { format!("sequence({dtype})").as_str().into() } else { dtype.name().into() })
}

fn new_node(
    origin: Origin,
    domain: &str,
    scope: &Scope<'_>,
    inputs: Vec<Option<Name>>,
    outputs: Vec<Option<Name>>,
) -> Node {
    let op = Op { domain: written::domain(domain).to_owned(), ..Op::new(&origin.op) };
    Node { opset: scope.frame.opset(&op.domain), origin, op, inputs, outputs, blocks: Vec::new(), at: None }
}

#[cfg(test)]
mod tests {
    use millrace_ir::{Axis, DType};

    use crate::onnx::testing::*;
    use crate::testing::{check_imports, check_refusals, import};

    #[test]
    fn the_signature_is_read() {
        let dims = [(Some(0), ""), (None, "n"), (None, ""), (None, "?"), (Some(-1), "")];
        let input = port("x", Some(dims.map(|(size, name)| Dimension { size, name: name.into() }).into()));
        let untyped = ValueInfo { name: "x".into(), value_type: None };
        let root = Graph {
            initializers: vec![tensor(1, &[0])],
            inputs: vec![port("w", None), input],
            outputs: vec![port("y", Some(Vec::new())), untyped, port("y", None)],
            ..reading_w()
        };
        let program = import(encode(&model(root, []))).unwrap();
        let shape = vec![Axis::Fixed(0), Axis::Named("n".into()), Axis::Free, Axis::Free, Axis::Free];
        assert_eq!(
            program.inputs,
            [millrace_ir::TensorSpec { name: "x".into(), dtype: DType::F32, shape: Some(shape), default: None }]
        );
        let outputs: Vec<_> = program.outputs.iter().map(|it| (it.name.as_str(), it.dtype, it.shape.clone())).collect();
        assert_eq!(outputs, [("y", Some(DType::F32), Some(Vec::new())), ("x", None, None)]);
        assert_eq!(program.graph.outputs[1], program.graph.inputs[0]);
    }

    #[test]
    fn an_input_with_an_initializer_of_either_kind_is_not_listed() {
        let values = Some(Tensor { name: "s".into(), ..tensor(1, &[0]) });
        let root = Graph {
            initializers: vec![tensor(1, &[0])],
            sparse_initializers: vec![SparseTensor { values, indices: None, dims: vec![2] }],
            ..graph(&["w", "s", "x"], [], &["x"])
        };
        assert_eq!(crate::onnx_inputs(&encode(&model(root, []))).unwrap(), [("x".to_owned(), None)]);
    }

    #[test]
    fn attributes_are_read_with_or_without_their_type() {
        let with = |attribute| file([node("y = ai.onnx.Op(x)", [attribute])], []);
        check_imports([
            (with(Attribute { kind: kind::FLOAT, ..attribute("a") }), "y = Op<a=0.0>(x)"),
            (with(Attribute { kind: kind::FLOATS, ..attribute("a") }), "y = Op<a=Ints([])>(x)"),
            (with(Attribute { f: Some(0.5), ..attribute("a") }), "y = Op<a=0.5>(x)"),
            (with(Attribute { i: Some(-1), ..attribute("a") }), "y = Op<a=-1>(x)"),
            (with(Attribute { s: Some("same".into()), ..attribute("a") }), "y = Op<a=same>(x)"),
            (with(Attribute { ints: vec![1, 2], ..attribute("a") }), "y = Op<a=Ints([1, 2])>(x)"),
            (with(Attribute { floats: vec![1.0], ..attribute("a") }), "y = Op<a=Floats([1.0])>(x)"),
            (with(Attribute { strings: vec!["s".into()], ..attribute("a") }), r#"y = Op<a=Texts([b"s"])>(x)"#),
            (with(value(tensor(1, &[0]))), "y = Op<value=Tensor(FP32 [0] [])>(x)"),
        ]);
    }

    #[test]
    fn positions_count_constant_nodes() {
        let named = Node { name: "negate".into(), ..node("y = Neg(w)", []) };
        let program = import(file([node("w = Constant()", [value(tensor(1, &[0]))]), named], [])).unwrap();
        let expected = millrace_ir::Origin { name: "negate".into(), op: "Neg".into(), position: 1, callee: None };
        assert_eq!(program.graph.nodes[0].origins, [expected]);
    }

    #[test]
    fn what_a_graph_cannot_hold_is_refused() {
        let taking = |input| encode(&model(Graph { inputs: vec![input], ..reading_w() }, []));
        let typed = |declared| taking(ValueInfo { name: "w".into(), value_type: Some(declared) });
        let with = |attributes: &[Attribute]| file([node("y = Flatten(x)", attributes.to_vec())], []);
        let no_opset = Model { opsets: Vec::new(), ..model(graph(&["x"], [node("y = Neg(x)", [])], &["y"]), []) };
        check_refusals([
            (typed(Type { sequence: Some(Unread {}), ..Type::default() }), "Unsupported: input 'w': it is a sequence"),
            (typed(Type { map: Some(Unread {}), ..Type::default() }), "Unsupported: input 'w': it is a map"),
            (typed(Type { optional: Some(Unread {}), ..Type::default() }), "Unsupported: input 'w': it is an optional"),
            (typed(Type::default()), "InvalidProgram: input 'w' has no datatype"),
            (taking(port("w", Some(vec![Dimension::default(); 33]))), "33 axes"),
            (with_initializers([tensor(1, &[0]), tensor(1, &[0])]), "'w' is written twice"),
            (with(&[int("axis", 1), int("axis", 2)]), "node 'y' (Flatten): attribute 'axis' is given twice"),
            (with(&[int("$flatten", 1)]), "reserved"),
            (with(&[Attribute { kind: 13, ..attribute("type") }]), "Unsupported: node 'y' (Flatten): attribute 'type'"),
            (encode(&no_opset), "declares no opset"),
        ]);
    }
}
