//! Matches patterns backwards from a node, and replaces them.

use millrace_ir::heap;
use millrace_ir::{ConstId, DType, Dim, Fact, Graph, Node, Op, ValueId};
use millrace_ops::fused::Dims;
use millrace_ops::number::converted;

use crate::constants::Constants;
use crate::passes::Context;
use crate::place::Policy;

/// A graph with each value's maker and number of uses kept current.
pub struct Editor<'a, 'p> {
    graph: &'a mut Graph,
    pub constants: &'a mut Constants<'p>,
    policy: Policy<'a>,
    /// Whether `cpu_ops` names the node on offer. A match never crosses that line.
    is_on_cpu: bool,
    makers: Vec<Option<usize>>,
    uses: Vec<usize>,
    removed: Vec<bool>,
}

/// What takes a node's place.
pub struct Replacement {
    pub op: Op,
    pub inputs: Vec<Option<ValueId>>,
    /// The result of the node that does the main work, which errors and plans then name.
    pub main: ValueId,
}

impl Replacement {
    pub fn new(op: Op, inputs: impl IntoIterator<Item = ValueId>, main: ValueId) -> Self {
        Self { op, inputs: inputs.into_iter().map(Some).collect(), main }
    }

    /// Starts from a copy of a node.
    pub fn of(node: &Node) -> Self {
        Self { op: node.op.clone(), inputs: node.inputs.clone(), main: node.outputs[0] }
    }

    #[must_use]
    pub fn with_input(mut self, index: usize, value: ValueId) -> Self {
        self.inputs.resize(self.inputs.len().max(index + 1), None);
        self.inputs[index] = Some(value);
        self
    }
}

impl<'a, 'p> Editor<'a, 'p> {
    /// Offers `rule` each node that has one result, in order, and again after each replacement of it.
    pub fn rewrite(
        graph: &'a mut Graph,
        context: &'a mut Context<'_, 'p>,
        mut rule: impl FnMut(&mut Self, &Node) -> Option<Replacement>,
    ) {
        let (mut makers, mut uses) = (vec![None; graph.values.len()], vec![0; graph.values.len()]);
        for (index, node) in graph.nodes.iter().enumerate() {
            node.outputs.iter().for_each(|output| makers[output.index()] = Some(index));
        }
        graph
            .nodes
            .iter()
            .flat_map(Node::operands)
            .chain(graph.outputs.iter().copied())
            .for_each(|id| uses[id.index()] += 1);
        let removed = vec![false; graph.nodes.len()];
        let (constants, policy) = (&mut *context.constants, context.policy);
        let mut editor = Self { graph, constants, policy, is_on_cpu: false, makers, uses, removed };
        for index in 0..editor.graph.nodes.len() {
            heap::reserve(3 * editor.graph.nodes[index].op.list_bytes());
            editor.is_on_cpu = policy.keeps_on_cpu(&editor.graph.nodes[index].origins);
            while let Node { outputs, blocks, .. } = &editor.graph.nodes[index]
                && outputs.len() == 1
                && blocks.is_empty()
                && let node = bare_copy(&editor.graph.nodes[index])
                && let Some(replacement) = rule(&mut editor, &node)
            {
                editor.replace(index, replacement);
            }
        }
        let mut removed = editor.removed.into_iter();
        editor.graph.nodes.retain(|_| removed.next() == Some(false));
    }

    /// Nodes that lose their last use go too, and the new node takes over their origins, some of them twice.
    fn replace(&mut self, index: usize, Replacement { op, inputs, main }: Replacement) {
        let main = self.makers[main.index()].and_then(|main| self.graph.nodes[main].origins.first().cloned());
        inputs.iter().flatten().for_each(|input| self.uses[input.index()] += 1);
        let node = &mut self.graph.nodes[index];
        node.op = op;
        let mut released: Vec<_> = std::mem::replace(&mut node.inputs, inputs).into_iter().flatten().collect();
        let mut origins = std::mem::take(&mut node.origins);
        while let Some(value) = released.pop() {
            self.uses[value.index()] -= 1;
            let Some(maker) = self.makers[value.index()].filter(|&maker| !self.removed[maker]) else { continue };
            let node = &mut self.graph.nodes[maker];
            if !node.op.is_joint() && node.outputs.iter().all(|output| self.uses[output.index()] == 0) {
                self.removed[maker] = true;
                // Each link of a chain holds the formula of all before it.
                node.op.attributes.clear();
                released.extend(node.operands());
                if !node.op.is("Reshape") && !Dims::is(&node.op) {
                    // Moving the shorter list keeps a long run of replacements linear.
                    if origins.len() < node.origins.len() {
                        std::mem::swap(&mut origins, &mut node.origins);
                    }
                    origins.append(&mut node.origins);
                }
            }
        }
        if let Some(main) = main {
            let last = origins.len();
            origins.push(main);
            origins.swap(0, last);
        }
        self.graph.nodes[index].origins = origins;
    }

    pub fn fact(&self, value: ValueId) -> &Fact {
        self.graph.fact(value)
    }

    pub fn shape(&self, value: ValueId) -> Option<&[Dim]> {
        self.fact(value).shape.as_deref()
    }

    pub fn is_fp32(&self, value: ValueId) -> bool {
        self.fact(value).dtype == DType::F32
    }

    /// Whether fused operators take this type. The target still has to support each.
    pub fn is_fusable(&self, value: ValueId) -> bool {
        millrace_ops::fused::takes(self.fact(value).dtype)
    }

    /// Whether to make a standard operator that a program spelled out. In FP32 one step always beats several.
    pub fn is_worthwhile(&self, replacement: &Replacement) -> bool {
        self.is_fp32(replacement.main) || self.supported(replacement)
    }

    /// Whether the target has a kernel for the replacement.
    pub fn supported(&self, replacement: &Replacement) -> bool {
        let operands: Vec<_> = replacement.inputs.iter().map(|input| input.map(|id| self.graph.value(id))).collect();
        self.policy.target.supports(&replacement.op, &operands)
    }

    pub fn maker(&self, value: ValueId) -> Option<&Node> {
        let node = &self.graph.nodes[self.makers[value.index()]?];
        (node.outputs.len() == 1 && self.policy.keeps_on_cpu(&node.origins) == self.is_on_cpu).then_some(node)
    }

    /// The node that makes a value, if it is this standard operator.
    pub fn made_by(&self, value: ValueId, name: &str) -> Option<&Node> {
        self.maker(value).filter(|node| node.op.is(name))
    }

    /// Being an output of the graph counts as a use.
    pub fn uses(&self, value: ValueId) -> usize {
        self.uses[value.index()]
    }

    /// The node that makes a value which is used only once, so that its user can absorb it.
    pub fn sole_maker(&self, value: ValueId) -> Option<&Node> {
        self.maker(value).filter(|_| self.uses(value) == 1)
    }

    pub fn constant(&self, value: ValueId) -> Option<ConstId> {
        self.graph.value(value).constant
    }

    pub fn scalar(&self, value: ValueId) -> Option<f64> {
        self.constants.scalar(self.constant(value)?)
    }

    pub fn ints(&self, value: ValueId) -> Option<Vec<i64>> {
        Some(converted::<i64>(self.constants.get(self.constant(value)?).inline()?.view()).into_owned())
    }

    pub fn constant_value(&mut self, constant: ConstId) -> ValueId {
        self.makers.push(None);
        self.uses.push(0);
        self.constants.value(self.graph, constant)
    }
}

/// A node's operator and values, to look at while editing. Its origins may be many, so they are left behind.
pub fn bare_copy(node: &Node) -> Node {
    let (op, inputs, outputs) = (node.op.clone(), node.inputs.clone(), node.outputs.clone());
    Node { op, inputs, outputs, blocks: Vec::new(), origins: Vec::new() }
}

/// The operands of a commutative node with two, both ways round.
pub fn either_way(node: &Node) -> impl Iterator<Item = (ValueId, ValueId)> + use<> {
    node.input(0).zip(node.input(1)).into_iter().flat_map(|(a, b)| [(a, b), (b, a)])
}
