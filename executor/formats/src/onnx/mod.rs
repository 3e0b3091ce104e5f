//! Reads ONNX files.

mod census;
mod classical;
mod external;
mod functions;
mod graph;
pub(crate) mod narrow;
mod proto;
mod tensor;
#[cfg(test)]
pub(crate) mod testing;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use bytes::Bytes;
use millrace_ir::heap;
use millrace_ir::{Attribute, Error, Op, Result};
use millrace_ops::collective::DOMAIN;
use prost::Message;

use self::census::Fault;
use self::external::Files;
pub(crate) use self::external::plain_path;
use self::functions::{Functions, initializer_names};
use crate::sniff;
use crate::support::{self, IsKnown};
use crate::written::{self, Body, Import};

/// The key of `ir_version`, which writers put first.
const FIRST_BYTE: u8 = 0x08;

pub(crate) fn read(
    file: &Bytes,
    files: &BTreeMap<String, Bytes>,
    import: &mut Import<'_>,
    is_known: IsKnown,
) -> Result<Body> {
    let (model, root) = decode(file)?;
    let functions = Functions::new(&model.functions)?;
    let contents = Contents::of(&root, &functions);
    let uses = contents.operators.iter().map(|node| (written::domain(&node.domain), node.op_type.as_str(), None));
    support::check(&uses.collect::<Vec<_>>(), import, is_known)?;
    let files = Files::new(&contents.locations()?, files);
    graph::read(&root, &model.opsets, &functions, &files, import)
}

pub(crate) fn external_files(file: &Bytes) -> Result<Vec<String>> {
    let (model, root) = decode(file)?;
    Ok(Contents::of(&root, &Functions::new(&model.functions)?).locations()?.into_iter().collect())
}

pub(crate) fn inputs(file: &Bytes) -> Result<Vec<(String, Option<usize>)>> {
    let graph = decode(file)?.1;
    let defaults: HashSet<_> = initializer_names(&graph).collect();
    let rank = |input: &proto::ValueInfo| Some(input.value_type.as_ref()?.tensor.as_ref()?.shape.as_ref()?.dims.len());
    let required = graph.inputs.iter().filter(|input| !defaults.contains(input.name.as_str()));
    Ok(required.map(|input| (input.name.clone(), rank(input))).collect())
}

/// The operators in the domain `millrace`, with only their strings for attributes.
pub(crate) fn own_operators(file: &Bytes) -> Result<Vec<Op>> {
    let (model, root) = decode(file)?;
    let text = |it: &proto::Attribute| Some((it.name.clone(), Attribute::Text(it.s.clone()?)));
    let op = |node: &proto::Node| Op {
        domain: node.domain.clone(),
        name: node.op_type.clone(),
        attributes: node.attributes.iter().filter_map(text).collect(),
    };
    let nodes = Contents::of(&root, &Functions::new(&model.functions)?).operators;
    Ok(nodes.into_iter().filter(|node| node.domain == DOMAIN).map(op).collect())
}

/// Whether its graph, or a block or function that this reaches, has an operator of this domain and name.
pub(crate) fn has_operator(file: &Bytes, operator: (&str, &str)) -> Result<bool> {
    let (model, root) = decode(file)?;
    let contents = Contents::of(&root, &Functions::new(&model.functions)?);
    Ok(contents.operators.iter().any(|node| (node.domain.as_str(), node.op_type.as_str()) == operator))
}

/// The model, and its graph taken out of it.
fn decode(file: &Bytes) -> Result<(proto::Model, proto::Graph)> {
    let unreadable = |fault: &str| {
        let what = match sniff::mistake(file) {
            Some(mistake) => mistake,
            None if file.first() == Some(&FIRST_BYTE) => fault,
            None => "neither an ONNX file nor a JSON program; curl sends a file with `--data-binary @FILE`",
        };
        Error::invalid(format!("the program is {what}"))
    };
    let bytes = census::check(file).map_err(|fault| match fault {
        Fault::CutShort => unreadable(&format!("an ONNX file cut short after {} bytes; copy it again", file.len())),
        Fault::Malformed => unreadable("a damaged ONNX file; it must be sent as binary, unchanged"),
        Fault::OverLimit(error) => error,
    })?;
    heap::reserve(bytes);
    let decoded = proto::Model::decode(census::Metered(file.clone()));
    let mut model = decoded.map_err(|error| unreadable(&format!("a damaged ONNX file ({error})")))?;
    let root = model.graph.take().ok_or_else(|| unreadable("an ONNX file with no graph; it may be cut short"))?;
    Ok((model, root))
}

/// What a graph holds, with its blocks and the functions that it calls.
#[derive(Default)]
struct Contents<'a> {
    /// Nodes other than calls.
    operators: Vec<&'a proto::Node>,
    tensors: Vec<&'a proto::Tensor>,
}

impl<'a> Contents<'a> {
    fn of(root: &'a proto::Graph, functions: &Functions<'a>) -> Self {
        let mut contents = Self::default();
        let mut pending = Vec::new();
        let mut called = HashSet::new();
        contents.add_graph(root, &mut pending);
        while let Some(node) = pending.pop() {
            contents.add_attributes(&node.attributes, &mut pending);
            match functions.called_by(node) {
                None => contents.operators.push(node),
                Some(function) if called.insert(std::ptr::from_ref(function)) => {
                    pending.extend(&function.nodes);
                    contents.add_attributes(&function.defaults, &mut pending);
                }
                Some(_) => {}
            }
        }
        contents
    }

    fn add_graph(&mut self, graph: &'a proto::Graph, pending: &mut Vec<&'a proto::Node>) {
        pending.extend(&graph.nodes);
        self.tensors.extend(&graph.initializers);
        graph.sparse_initializers.iter().for_each(|sparse| self.add_sparse(sparse));
    }

    fn add_attributes(&mut self, attributes: &'a [proto::Attribute], pending: &mut Vec<&'a proto::Node>) {
        for attribute in attributes {
            self.tensors.extend(attribute.tensor.as_deref());
            attribute.sparse_tensor.iter().for_each(|sparse| self.add_sparse(sparse));
            attribute.graph.iter().for_each(|graph| self.add_graph(graph, pending));
        }
    }

    fn add_sparse(&mut self, sparse: &'a proto::SparseTensor) {
        self.tensors.extend(sparse.values.iter().chain(&sparse.indices));
    }

    fn locations(&self) -> Result<BTreeSet<String>> {
        let location = |tensor: &&proto::Tensor| external::location(tensor).map_err(|it| tensor::blame(tensor, it));
        self.tensors.iter().filter(|tensor| tensor.is_external).map(location).collect()
    }
}
