//! Inference through nodes that own blocks.

use millrace_ir::{DType, Dim, Fact, Graph, MAX_RANK, Node, Op, Result, ValueId, ensure};

use super::{Inference, Mode};

pub fn capture_count(node: &Node) -> usize {
    node.op.int("$captures").unwrap_or(0) as usize
}

impl Inference<'_, '_> {
    /// Infers the node's blocks, and gives what can be said of their outputs outside them.
    pub(super) fn infer_blocks(&mut self, node: &mut Node) -> Result<Vec<Vec<Fact>>> {
        if node.blocks.is_empty() {
            return Ok(Vec::new());
        }
        let own = node.inputs.len() - capture_count(node);
        let facts: Vec<_> =
            node.inputs[..own].iter().map(|input| input.map(|id| self.graph.fact(id).clone())).collect();
        let mut inputs = millrace_ops::control::block_inputs(&node.op, &facts)?;
        let names: &[&str] = if node.op.is("If") { &["then_branch", "else_branch"] } else { &["body"] };
        for (block, name) in node.blocks.iter().zip(names) {
            let declared = block.inputs.len() - capture_count(node);
            ensure!(declared == inputs.len(), "{name} must have {} inputs, but has {declared}", inputs.len());
        }
        self.pass_constants_in(node, own);
        inputs.extend(node.inputs[own..].iter().flatten().map(|&capture| self.graph.fact(capture).clone()));

        let mode = Mode { lenient: true, ..self.mode };
        let outside = |fact: &Fact| {
            let known = |dim: &Dim| dim.known().map_or(Dim::Unknown, Dim::Known);
            Fact { dtype: fact.dtype, shape: fact.shape.as_ref().map(|shape| shape.iter().map(known).collect()) }
        };
        let infer = |(block, name): (&mut Graph, &&str)| {
            Inference::run(block, &inputs, self.constants, mode).map_err(|error| error.within(name))?;
            Ok(block.outputs.iter().map(|&output| outside(block.fact(output))).collect())
        };
        node.blocks.iter_mut().zip(names).map(infer).collect()
    }

    /// Gives a `Loop`'s results their ranks where it can, so that the steps after it fuse and merge.
    ///
    /// A carried value may change its rank. It keeps it if a turn that starts with the ranks assumed also ends with them.
    pub(super) fn rank_loop_results(&mut self, node: &Node) {
        let (body, own) = (&node.blocks[0], node.inputs.len() - capture_count(node));
        let fact = |input: &Option<ValueId>| input.map(|id| self.graph.fact(id));
        let mut ranks: Vec<_> = node.inputs[2..own].iter().map(|initial| fact(initial)?.rank()).collect();
        let sizes = |rank: Option<usize>| rank.map(|rank| vec![Dim::Unknown; rank]);
        let mut inputs: Vec<_> = body.inputs.iter().map(|&input| body.fact(input).clone()).collect();
        let mode = Mode { optimise: false, lenient: true, ..self.mode };
        // Each try is without those that the one before found to change. There are few, as each reads the whole body.
        let holds = (0..4).any(|_| {
            inputs[2..].iter_mut().zip(&ranks).for_each(|(input, &rank)| input.shape = sizes(rank));
            let mut turn = body.copied();
            if Inference::run(&mut turn, &inputs, self.constants, mode).is_err() {
                return false;
            }
            let changed =
                |(rank, &next): (&mut Option<usize>, _)| rank.take_if(|it| turn.fact(next).rank() != Some(*it));
            ranks.iter_mut().zip(&turn.outputs[1..]).filter_map(changed).count() == 0
        });
        let stacked = body.outputs[own - 1..].iter().map(|&output| Some(body.fact(output).rank()? + 1));
        for (output, rank) in node.outputs.iter().zip(ranks.iter().map(|rank| rank.filter(|_| holds)).chain(stacked)) {
            self.graph.values[output.index()].fact.shape = sizes(rank.filter(|&rank| rank <= MAX_RANK));
        }
    }

    /// Captures that have been folded become constants of the blocks, so that weights are packed there too.
    fn pass_constants_in(&self, node: &mut Node, own: usize) {
        let captures = node.inputs.split_off(own);
        let constant = |capture: &Option<ValueId>| self.graph.value((*capture)?).constant;
        for block in &mut node.blocks {
            let parameters = block.inputs.split_off(block.inputs.len() - captures.len());
            for (parameter, capture) in parameters.into_iter().zip(&captures) {
                match constant(capture) {
                    None => block.inputs.push(parameter),
                    constant => block.values[parameter.index()].constant = constant,
                }
            }
        }
        node.inputs.extend(captures.iter().filter(|capture| constant(capture).is_none()));
        node.op.set("$captures", (node.inputs.len() - own) as i64);
    }

    /// Queues the branch that an `If` always takes in the node's place. Exporters write many of these to test shapes,
    /// and the other branch often makes no sense for them.
    pub(super) fn inline_decided_branch(&mut self, node: &mut Node) -> Result<bool> {
        let condition = node.input(0).and_then(|id| self.inline(id)).filter(|it| it.dtype() == DType::Bool);
        let captures = capture_count(node);
        let fits = |block: &Graph| block.inputs.len() == captures && block.outputs.len() >= node.outputs.len();
        let plain_if = node.op.is("If")
            && !node.op.is_joint()
            && node.inputs.len() == captures + 1
            && node.blocks.len() == 2
            && node.blocks.iter().all(fits);
        let Some(&[holds]) = condition.filter(|_| plain_if).map(|tensor| tensor.data::<u8>()) else { return Ok(false) };
        millrace_ops::build(&node.op, node.inputs.len(), node.outputs.len())?;

        let branch = node.blocks.swap_remove(usize::from(holds == 0));
        let first = self.graph.values.len();
        let moved = |id: ValueId| ValueId(id.0 + first as u32);
        self.graph.values.extend(branch.values);
        self.describe_constants(first);
        self.replaced.extend(branch.inputs.into_iter().map(moved).zip(node.operands().skip(1)));
        for (&result, output) in node.outputs.iter().zip(branch.outputs) {
            self.pending.push_front(Node::new(Op::new("Identity"), [moved(output)], result));
        }
        let position = node.origins.first().map_or(0, |origin| origin.position);
        for mut inner in branch.nodes.into_iter().rev() {
            inner.inputs.iter_mut().flatten().chain(&mut inner.outputs).for_each(|id| *id = moved(*id));
            inner.origins.iter_mut().for_each(|origin| origin.position = position);
            self.pending.push_front(inner);
        }
        Ok(true)
    }
}
