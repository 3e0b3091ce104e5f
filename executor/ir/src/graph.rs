//! Graphs of operators, as importers make them and passes rewrite them.

use serde::{Deserialize, Serialize};

use crate::heap::Collect;
use crate::{Device, Fact, Op, Quantize, heap};

/// A value's position in its own graph or block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ValueId(pub u32);

/// A constant's position in its program or plan. Constants are the global scope, so every block can name them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ConstId(pub u32);

impl ValueId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl ConstId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// An input, a constant, or the result of exactly one node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Value {
    pub name: String,
    /// Filled in by the compiler.
    pub fact: Fact,
    pub constant: Option<ConstId>,
    /// Chosen by placement. A constant that both devices read is two values.
    pub device: Device,
}

/// A node of the program as it was written, whose work a later node or step does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub name: String,
    /// The operator as the program spells it.
    pub op: String,
    /// Its position among the written nodes of its block.
    pub position: u32,
    /// `None` for a node of the program itself.
    pub callee: Option<Box<CalleeOrigin>>,
}

/// The stored version whose node a call has brought in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CalleeOrigin {
    pub model: String,
    pub version: u64,
    /// How that version or one that calls it quantises the node, and a number above 0 that is that call's alone.
    pub quantized: Option<(Quantize, u32)>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    /// `None` is an optional operand that was left out.
    pub inputs: Vec<Option<ValueId>>,
    /// A result that the program left unnamed still has a value.
    pub outputs: Vec<ValueId>,
    /// `[then, else]` for `If`, and `[body]` for `Loop` and `Scan`.
    ///
    /// A block is closed. What the blocks read from outside is the last `$captures` operands of this node, and the
    /// last `$captures` inputs of each of them, in the same order.
    pub blocks: Vec<Graph>,
    /// The first is the one that errors name. Empty for a node that the compiler added.
    pub origins: Vec<Origin>,
}

impl Node {
    pub fn new(op: Op, inputs: impl IntoIterator<Item = ValueId>, output: ValueId) -> Self {
        let inputs = inputs.into_iter().map(Some).collect();
        Self { op, inputs, outputs: vec![output], blocks: Vec::new(), origins: Vec::new() }
    }

    pub fn input(&self, index: usize) -> Option<ValueId> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn operands(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.inputs.iter().copied().flatten()
    }

    /// As [`CalleeOrigin::quantized`], for the node whose work this mainly does.
    pub fn quantized(&self) -> Option<(Quantize, u32)> {
        self.origins.first()?.callee.as_ref()?.quantized
    }

    /// How errors name this node.
    pub fn label(&self) -> String {
        Origin::label(&self.origins, &self.op)
    }
}

impl Origin {
    pub(crate) fn label(origins: &[Self], op: &Op) -> String {
        match origins.first() {
            Some(Self { name, op, callee: Some(callee), .. }) => {
                format!("model {:?} version {}, node '{name}' ({op})", callee.model, callee.version)
            }
            Some(origin) => format!("node '{}' ({})", origin.name, origin.op),
            None => format!("an added {}", op.name),
        }
    }
}

/// Nodes are always in an order in which they can run.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub values: Vec<Value>,
    pub nodes: Vec<Node>,
    pub inputs: Vec<ValueId>,
    /// May repeat a value, or name an input or a constant.
    pub outputs: Vec<ValueId>,
}

impl Graph {
    pub fn add_value(&mut self, value: Value) -> ValueId {
        heap::push(&mut self.values, value);
        ValueId(self.values.len() as u32 - 1)
    }

    /// Its nodes and values, with those of its blocks.
    pub fn size(&self) -> usize {
        self.nodes.len()
            + self.values.len()
            + self.nodes.iter().flat_map(|node| &node.blocks).map(Self::size).sum::<usize>()
    }

    /// A clone that is charged as it is made.
    #[must_use]
    pub fn copied(&self) -> Self {
        let copy = |node: &Node| Node {
            op: node.op.copied(),
            inputs: heap::copied(&node.inputs),
            outputs: heap::copied(&node.outputs),
            blocks: node.blocks.iter().map(Self::copied).collect(),
            origins: node.origins.clone(),
        };
        Self {
            values: self.values.iter().cloned().collect_reserved(),
            nodes: self.nodes.iter().map(copy).collect_reserved(),
            inputs: heap::copied(&self.inputs),
            outputs: heap::copied(&self.outputs),
        }
    }

    pub fn value(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }

    pub fn fact(&self, id: ValueId) -> &Fact {
        &self.value(id).fact
    }
}
