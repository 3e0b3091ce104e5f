//! Joins the products that make an attention's Q, K and V into one, where the target's attention can read slices of it.
//!
//! It comes last, so that other passes see only plain attention, and the weights are joined in their final encoding.

use millrace_ir::{ConstId, Dim, Fact, Graph, Node, Op, Tensor, Value, ValueId};
use millrace_ops::fused::{Attention, BIAS, Linear, PagedAttention, RESIDUAL, RotaryEmbedding, Sliced, Slices};

use super::{Context, dead};

pub fn join(graph: &mut Graph, context: &mut Context<'_, '_>) {
    let nodes = std::mem::take(&mut graph.nodes);
    let (mut makers, mut uses) = (vec![None; graph.values.len()], vec![0usize; graph.values.len()]);
    for node in &nodes {
        node.outputs.iter().for_each(|output| makers[output.index()] = Some(node));
    }
    nodes.iter().flat_map(Node::operands).chain(graph.outputs.iter().copied()).for_each(|id| uses[id.index()] += 1);
    let policy = context.policy;
    let sole_maker =
        |id: ValueId| makers[id.index()].filter(|it| uses[id.index()] == 1 && !policy.keeps_on_cpu(&it.origins));
    let mut replacements = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        let is_attention = Attention::of(&node.op).is_some() || PagedAttention::of(&node.op).is_some();
        if is_attention
            && !policy.keeps_on_cpu(&node.origins)
            && let [Some(q), Some(k), Some(v)] = [0, 1, 2].map(|index| Path::to(node.input(index)?, &sole_maker))
        {
            let (known, mut draft) = (graph.values.len(), Draft { graph, context, nodes: Vec::new() });
            match draft.attention(node, [q, k, v]) {
                Some(()) => replacements.push((index, draft.nodes)),
                None => graph.values.truncate(known),
            }
        }
    }
    let (has_joined, mut replacements) = (!replacements.is_empty(), replacements.into_iter().peekable());
    for (index, node) in nodes.into_iter().enumerate() {
        match replacements.next_if(|(at, _)| *at == index) {
            Some((_, nodes)) => graph.nodes.extend(nodes),
            None => graph.nodes.push(node),
        }
    }
    if has_joined {
        dead::prune(graph);
    }
}

/// What lies between a product and attention, apart from reshaping. Nothing else reads any of it.
#[derive(Clone, Copy)]
struct Path<'g> {
    product: &'g Node,
    rotary: Option<&'g Node>,
}

impl<'g> Path<'g> {
    fn to(mut value: ValueId, sole_maker: &impl Fn(ValueId) -> Option<&'g Node>) -> Option<Self> {
        let mut rotary = None;
        loop {
            let node = sole_maker(value)?;
            if columns_axis(&node.op).is_some() {
                return node.input(RESIDUAL).is_none().then_some(Self { product: node, rotary });
            }
            if rotary.is_none() && RotaryEmbedding::of(&node.op).is_some_and(|it| !it.heads_first) {
                rotary = Some(node);
            } else if !matches!(node.op.standard_name(), "Reshape" | "Squeeze" | "Unsqueeze") {
                return None;
            }
            value = node.input(0)?;
        }
    }
}

/// For a linear layer, the axis of its weights that has one place for each column of the result.
fn columns_axis(op: &Op) -> Option<usize> {
    Linear::of(op).map(|linear| usize::from(!linear.transposed))
}

/// Some of the columns of a tensor whose rows have `width` elements, on one axis or on several.
#[derive(Clone, Copy)]
struct Columns {
    of: ValueId,
    width: usize,
    start: usize,
    len: usize,
}

/// The nodes that will take an attention's place. Each method gives `None` if they cannot.
struct Draft<'a, 'c, 'p> {
    graph: &'a mut Graph,
    context: &'a mut Context<'c, 'p>,
    nodes: Vec<Node>,
}

impl Draft<'_, '_, '_> {
    fn attention(&mut self, node: &Node, paths: [Path<'_>; 3]) -> Option<()> {
        let products = paths.map(|path| path.product);
        let mut parts = self.product(products)?;
        match paths.map(|path| path.rotary) {
            [None, None, None] => {}
            [Some(q), Some(k), None] if q.op == k.op && q.inputs[1..] == k.inputs[1..] => {
                let shapes = [self.shape(q.input(0)?)?, self.shape(k.input(0)?)?];
                // One node turns both only if their tokens and heads are laid out alike.
                [0, 1, 3].iter().all(|&axis| shapes[0][axis].same(&shapes[1][axis])).then_some(())?;
                let (mut shape, width) = (shapes[0].clone(), parts[0].len + parts[1].len);
                (shape[2].size()? * shape[3].size()? == parts[0].len).then_some(())?;
                shape[2] = (width.checked_div(shape[3].size()?)?).into();
                let of = self.value(q.outputs[0], shape.clone());
                let origins = [&q.origins[..], &k.origins].concat();
                let both = Node { outputs: vec![of], origins, ..q.clone() };
                self.sliced(both, 2, &[(Columns { len: width, ..parts[0] }, shape)])?;
                parts[..2].iter_mut().for_each(|part| *part = Columns { of, width, ..*part });
            }
            _ => return None,
        }
        let shapes = (0..3).map(|index| self.shape(node.input(index)?)).collect::<Option<Vec<_>>>()?;
        let axis = if node.op.writes_resident() { shapes[0].len().checked_sub(1)? } else { 2 };
        self.sliced(node.clone(), axis, &Vec::from_iter(parts.into_iter().zip(shapes)))?;
        // Last, since recipes are paid for.
        self.join_weights(products)
    }

    fn shape(&self, value: ValueId) -> Option<Vec<Dim>> {
        self.graph.fact(value).shape.clone()
    }

    /// A new value with another's name and type.
    fn value(&mut self, like: ValueId, shape: Vec<Dim>) -> ValueId {
        let Value { name, fact, .. } = self.graph.value(like);
        self.graph.add_value(Value { name: name.clone(), fact: Fact::new(fact.dtype, shape), ..Value::default() })
    }

    fn push(&mut self, node: Node) -> Option<()> {
        let operands = Vec::from_iter(node.inputs.iter().map(|input| input.map(|id| self.graph.value(id))));
        self.context.policy.target.supports(&node.op, &operands).then(|| self.nodes.push(node))
    }

    /// Adds the joined product, which has the first one's weights for now.
    fn product(&mut self, products: [&Node; 3]) -> Option<[Columns; 3]> {
        let first = products[0];
        products.iter().all(|it| it.op == first.op && it.input(0) == first.input(0)).then_some(())?;
        let lens =
            products.map(|it| self.graph.fact(it.outputs[0]).shape.as_ref()?.last()?.size().filter(|&len| len > 0));
        let (mut shape, lens) = (self.shape(first.outputs[0])?, [lens[0]?, lens[1]?, lens[2]?]);
        let width: usize = lens.iter().sum();
        *shape.last_mut()? = width.into();
        let (of, origins) = (self.value(first.outputs[0], shape), products.map(|it| &it.origins[..]).concat());
        self.nodes.push(Node { outputs: vec![of], origins, ..first.clone() });
        Some([0, 1, 2].map(|index| Columns { of, width, start: lens[..index].iter().sum(), len: lens[index] }))
    }

    fn join_weights(&mut self, products: [&Node; 3]) -> Option<()> {
        let mut joined = self.nodes.remove(0);
        let weights = products.map(|it| self.graph.value(it.input(1)?).constant);
        joined.inputs = vec![joined.input(0), Some(self.concatenated(weights, columns_axis(&joined.op)?)?)];
        if products.iter().any(|it| it.input(BIAS).is_some()) {
            let biases = products.map(|it| match it.input(BIAS) {
                Some(bias) => self.graph.value(bias).constant,
                None => self.zeros(it.outputs[0]),
            });
            joined.inputs.push(Some(self.concatenated(biases, 0)?));
        }
        self.push(joined)?;
        self.nodes.rotate_right(1);
        Some(())
    }

    /// A bias for a product that has none.
    fn zeros(&mut self, result: ValueId) -> Option<ConstId> {
        let (Fact { dtype, shape, .. }, constants) = (self.graph.fact(result), &mut *self.context.constants);
        let len = constants.inline(Tensor::vector(vec![shape.as_ref()?.last()?.known()?]));
        let zeros = constants.apply(Op::new("ConstantOfShape"), &[len])?;
        constants.apply(Op::new("Cast").with("to", dtype.onnx_code()), &[zeros])
    }

    fn concatenated(&mut self, [q, k, v]: [Option<ConstId>; 3], axis: usize) -> Option<ValueId> {
        let id = self.context.constants.apply(Op::new("Concat").with("axis", axis as i64), &[q?, k?, v?])?;
        Some(self.graph.add_value(Value {
            fact: self.context.constants.fact(id),
            constant: Some(id),
            ..Value::default()
        }))
    }

    /// Adds a node whose first operands are these columns, in shapes whose axes from `axis` on hold them.
    fn sliced(&mut self, mut node: Node, axis: usize, parts: &[(Columns, Vec<Dim>)]) -> Option<()> {
        let mut ranges = Vec::new();
        for (input, (Columns { of, width, start, len }, shape)) in node.inputs.iter_mut().zip(parts) {
            let unit = Dim::product(shape.get(axis + 1..)?).size().filter(|&unit| unit > 0)?;
            let fits = shape[axis].size()? * unit == *len && start.is_multiple_of(unit) && width.is_multiple_of(unit);
            ranges.push(fits.then_some(start / unit..(start + len) / unit)?);
            let mut whole = shape.clone();
            whole[axis] = (width / unit).into();
            *input = Some(self.reshaped(*of, whole)?);
        }
        node.op = Sliced { inner: node.op, slices: Slices { axis, ranges } }.op();
        self.push(node)
    }

    fn reshaped(&mut self, value: ValueId, shape: Vec<Dim>) -> Option<ValueId> {
        let given = self.shape(value)?;
        let is_kept = |(axis, size): (usize, &Dim)| given.get(axis).is_some_and(|given| given.same(size));
        if given.len() == shape.len() && shape.iter().enumerate().all(is_kept) {
            return Some(value);
        }
        // To `Reshape`, 0 keeps an axis and -1 is what is left, which it can find only if the others are not empty.
        let is_alone = shape.iter().filter(|size| size.known().is_none_or(|size| size == 0)).count() == 1;
        let spelt = |(axis, size): (usize, &Dim)| match size.known() {
            Some(size @ 1..) => Some(size),
            _ if is_kept((axis, size)) => Some(0),
            _ => is_alone.then_some(-1),
        };
        let sizes = shape.iter().enumerate().map(spelt).collect::<Option<_>>()?;
        let (sizes, result) = (self.context.constants.vector(self.graph, sizes), self.value(value, shape));
        self.nodes.push(Node::new(Op::new("Reshape"), [value, sizes], result));
        Some(result)
    }
}
