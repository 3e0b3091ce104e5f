//! Measures a file before it is decoded, since two bytes on the wire can stand for a struct of two hundred.

use bytes::{Buf, Bytes};
use millrace_ir::heap;
use millrace_ir::{Error, Result};
use prost::encoding::{WireType, decode_key, decode_varint};

use super::proto;
use crate::limits::{Allowance, check_depth, check_nodes};

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    SparseTensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    /// Holds nothing that needs counting.
    Leaf,
}

impl Part {
    /// What a length-delimited field is, and the bytes that decoding allocates for it.
    fn field(self, tag: u32) -> (Self, usize) {
        use Part::*;
        match (self, tag) {
            (Model, 7) | (Attribute, 6) => (Graph, size_of::<proto::Graph>()),
            (Model, 8) | (Function, 9) => (Leaf, size_of::<proto::Opset>()),
            (Model, 25) => (Function, size_of::<proto::Function>()),
            (Function, 4 | 5) | (Node, 1 | 2) => (Leaf, size_of::<String>()),
            (Function, 7) | (Graph, 1) => (Node, size_of::<proto::Node>()),
            (Function, 11) | (Node, 5) => (Attribute, size_of::<proto::Attribute>()),
            (Graph, 5) | (Attribute, 5) => (Tensor, size_of::<proto::Tensor>()),
            (Graph, 11 | 12) => (ValueInfo, size_of::<proto::ValueInfo>()),
            (Graph, 15) | (Attribute, 22) => (SparseTensor, size_of::<proto::SparseTensor>()),
            (Attribute, 9) | (Tensor, 6) => (Leaf, size_of::<Bytes>()),
            (Tensor, 13) => (Leaf, size_of::<proto::Entry>()),
            (SparseTensor, 1 | 2) => (Tensor, 0),
            (ValueInfo, 2) => (Type, 0),
            (Type, 1) => (TensorType, 0),
            (TensorType, 2) => (Shape, 0),
            (Shape, 1) => (Leaf, size_of::<proto::Dimension>()),
            _ => (Leaf, 0),
        }
    }
}

pub(super) enum Fault {
    /// The last field of the model runs past the end of the file.
    CutShort,
    Malformed,
    OverLimit(Error),
}

/// Gives roughly the bytes that decoding takes.
pub(super) fn check(file: &[u8]) -> Result<usize, Fault> {
    let mut census = Census { allowance: Allowance::new(file.len()), nodes: 0, decoded: 0 };
    census.walk(Part::Model, file, 0).map(|()| census.decoded)
}

/// What the system maps of a file around the place that is read.
const READ_AROUND_BYTES: usize = 64 << 10;

/// A mapped file, whose decoding is charged as it goes.
pub(super) struct Metered(pub Bytes);

impl Buf for Metered {
    fn remaining(&self) -> usize {
        self.0.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.0
    }

    fn advance(&mut self, count: usize) {
        heap::reserve(0);
        heap::has_read_mapped(count);
        self.0.advance(count);
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        heap::has_read_mapped(len.min(READ_AROUND_BYTES));
        self.0.split_to(len)
    }
}

struct Census {
    allowance: Allowance,
    nodes: usize,
    decoded: usize,
}

impl Census {
    /// `graphs` is how many graphs are open. Every recursive message passes through one, so it bounds the stack.
    fn walk(&mut self, part: Part, mut rest: &[u8], graphs: usize) -> Result<(), Fault> {
        let overrun = || if part == Part::Model { Fault::CutShort } else { Fault::Malformed };
        while !rest.is_empty() {
            let (tag, wire_type) = decode_key(&mut rest).map_err(|_| Fault::Malformed)?;
            let length = match wire_type {
                WireType::Varint => decode_varint(&mut rest).map(|_| 0).map_err(|_| overrun())?,
                WireType::LengthDelimited => decode_varint(&mut rest).map_err(|_| overrun())?,
                WireType::ThirtyTwoBit => 4,
                WireType::SixtyFourBit => 8,
                WireType::StartGroup | WireType::EndGroup => return Err(Fault::Malformed),
            };
            let content = usize::try_from(length).ok().and_then(|length| rest.split_off(..length));
            let content = content.ok_or_else(overrun)?;
            if wire_type == WireType::LengthDelimited {
                let (field, bytes) = part.field(tag);
                self.count(field, bytes, graphs).map_err(Fault::OverLimit)?;
                // Lists have spare capacity.
                self.decoded += 2 * bytes;
                if field != Part::Leaf {
                    self.walk(field, content, graphs + usize::from(field == Part::Graph))?;
                    continue;
                }
                heap::has_read_mapped(content.len().min(READ_AROUND_BYTES) + 2);
                if !matches!((part, tag), (Part::Attribute, 4 | 9) | (Part::Tensor, 6 | 9)) {
                    self.decoded += content.len() + 32;
                }
            }
        }
        Ok(())
    }

    fn count(&mut self, part: Part, bytes: usize, graphs: usize) -> Result<()> {
        match part {
            Part::Graph => check_depth(graphs, "blocks")?,
            Part::Node => {
                self.nodes += 1;
                check_nodes(self.nodes)?;
            }
            _ => {}
        }
        self.allowance.count_bytes(bytes)
    }
}

#[cfg(test)]
mod tests {
    use prost::encoding::{WireType, encode_key, encode_varint};

    use crate::limits::{MAX_DEPTH, MAX_NODES};
    use crate::onnx::testing::{block, encode, graph, model, node};
    use crate::testing::{check_refusals, import};

    fn field(tag: u32, content: Vec<u8>) -> Vec<u8> {
        let mut bytes = Vec::new();
        encode_key(tag, WireType::LengthDelimited, &mut bytes);
        encode_varint(content.len() as u64, &mut bytes);
        [bytes, content].concat()
    }

    #[test]
    fn floods_of_empty_messages_are_refused_before_decoding() {
        check_refusals([
            (field(7, field(1, Vec::new()).repeat(MAX_NODES + 1)), "limit of 1000000 nodes"),
            (field(7, field(5, Vec::new()).repeat(2_000_000)), "expands to more than"),
        ]);
    }

    #[test]
    fn blocks_nest_to_the_limit_and_no_further() {
        let nested = |depth| {
            let wrap = |body, _| graph(&["x"], [node("y = Scan(x)", [block("body", body)])], &["y"]);
            encode(&model((0..depth).fold(graph(&["y"], [], &["y"]), wrap), []))
        };
        assert_eq!(import(nested(MAX_DEPTH)).unwrap().graph.nodes.len(), 1);
        check_refusals([(nested(MAX_DEPTH + 1), "blocks are nested deeper than the limit of 16")]);
    }
}
