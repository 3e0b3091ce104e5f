//! Gives products and embedding tables weights of 8 or 4 bits, where the target has kernels for them, and
//! a decoder on the CPU a cache of 16 bits.
//!
//! It runs last, when shares are cut and epilogues absorbed. It alone changes results by more than rounding.

use std::collections::HashSet;

use millrace_ir::{ConstId, DType, Fact, Formula, Graph, Node, Op, Quantize, Threshold, Value, ValueId, shape_of};
use millrace_ops::fused::{
    BIAS, ChannelsLast, Encoding, Groups, IntegerLinear, IntegerLookup, Linear, Lookup, PagedAttention, Product,
    QuantizeBlocks, QuantizeWeights, RotaryEmbedding,
};

use super::{Context, sensitivity};

/// Smaller matrices stay exact: padding would take what they save.
const LEAST_DEPTH: Threshold = Threshold::new(64, 1);
const LEAST_COLUMNS: Threshold = Threshold::new(16, 1);

/// Runs on a graph and on every block inside it. A callee that chooses for itself keeps its choice.
pub fn apply(graph: &mut Graph, context: &mut Context<'_, '_>, quantize: Quantize) {
    graph.nodes.iter_mut().flat_map(|node| &mut node.blocks).for_each(|block| apply(block, context, quantize));
    if quantize == Quantize::None && graph.nodes.iter().all(|node| node.quantized().is_none()) {
        return;
    }
    if quantize != Quantize::None && context.is_for_cpu() {
        halve_cache(graph);
    }
    let readers: Vec<_> = graph.nodes.iter().map(|node| Reader::of(graph, node)).collect();
    let tables: HashSet<_> = readers.iter().flatten().filter(|it| it.is_lookup).map(|it| it.matrix).collect();
    let matrix = |it: &Reader| (!it.is_lookup).then_some((it.matrix, it.depth * it.columns));
    let products = Vec::from_iter(readers.iter().map(|reader| reader.as_ref().and_then(matrix)));
    let (sensitive, angles) = (sensitivity::products(graph, &products, context.is_for_cpu()), angles(graph));
    for ((node, reader), is_sensitive) in std::mem::take(&mut graph.nodes).into_iter().zip(readers).zip(sensitive) {
        let quantize = node.quantized().map_or(quantize, |(own, _)| own);
        let reader = reader.filter(|_| quantize != Quantize::None);
        let quantized = reader.filter(|it| !(it.is_lookup && angles.contains(&node.outputs[0]))).and_then(|reader| {
            let bits =
                if quantize == Quantize::Int8 || is_sensitive || tables.contains(&reader.matrix) { 8 } else { 4 };
            reader.quantized(graph, context, &node, bits)
        });
        match quantized {
            Some((op, inputs)) if Linear::of(&op).is_some() => graph.nodes.push(Node { op, inputs, ..node }),
            Some((op, inputs)) => push_in_fp32(graph, context, Node { op, inputs, ..node }),
            None => graph.nodes.push(node),
        }
    }
}

/// FP16 and not BF16: keys with a large bias need its three more bits.
fn halve_cache(graph: &mut Graph) {
    for node in &mut graph.nodes {
        if let Some(attention) = PagedAttention::of(&node.op) {
            node.op = PagedAttention { has_half_cache: true, ..attention }.op();
        }
    }
}

/// A node that multiplies by a constant matrix of floats, or takes rows of one.
struct Reader {
    is_lookup: bool,
    matrix: ConstId,
    transposed: bool,
    depth: usize,
    columns: usize,
    activation: Option<Formula>,
}

impl Reader {
    fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let op = &node.op;
        let by_rows = op.is("Gather") && matches!(op.int("axis"), None | Some(0 | -2));
        let is_lookup = by_rows || Lookup::of(op).is_some();
        let Value { fact, constant, .. } = graph.value(node.input(usize::from(!is_lookup))?);
        let (matrix, sizes) = constant.zip(fact.sizes()).filter(|_| Encoding::of(fact.dtype, None).is_ok())?;
        let transposed = match sizes[..] {
            [_, _] if is_lookup => true,
            // Products in 16 bits keep their own names where the target has no kernel for them.
            [_, _] if op.is("MatMul") => false,
            [_, _] if op.is("Gemm") => plain_gemm(graph, node, &sizes)?,
            [_, _] => Linear::of(op)?.transposed,
            [_, _, ref window @ ..] if window.iter().all(|&size| size == 1) && visits_each_pixel(op) => true,
            _ => return None,
        };
        let (depth, columns) = (sizes[usize::from(transposed)], sizes[usize::from(!transposed)]);
        let activation = Product::of(op).and_then(|product| product.activation().cloned());
        Some(Self { is_lookup, matrix, transposed, depth, columns, activation })
    }

    /// The operator and the operands that take the node's place.
    fn quantized(
        self,
        graph: &mut Graph,
        context: &mut Context<'_, '_>,
        node: &Node,
        bits: usize,
    ) -> Option<(Op, Vec<Option<ValueId>>)> {
        if self.depth < LEAST_DEPTH.get() || self.columns < LEAST_COLUMNS.get() {
            return None;
        }
        let position = usize::from(!self.is_lookup);
        let value = |shape: &[usize], constant| Value {
            fact: Fact::new(DType::U32, shape_of(shape)),
            constant: Some(constant),
            ..Value::default()
        };
        // The target is asked first, since finding the recipe reads the matrix.
        let Choice { op, recipe, shape } = self.choices(bits).into_iter().find(|choice| {
            let weights = value(&choice.shape, self.matrix);
            let mut operands: Vec<_> = node.inputs.iter().map(|input| input.map(|id| graph.value(id))).collect();
            operands[position] = Some(&weights);
            context.policy.target.supports(&choice.op, &operands)
        })?;
        let weights = value(&shape, context.constants.quantized(self.matrix, recipe, shape.clone())?);
        let mut inputs = node.inputs.clone();
        inputs[position] = Some(graph.add_value(weights));
        Some((op, inputs))
    }

    /// A CPU multiplies integers. A GPU widens blocks of weights as it reads them, and leaves activations as they are.
    fn choices(&self, bits: usize) -> [Choice; 2] {
        let &Self { is_lookup, transposed, depth, columns, ref activation, .. } = self;
        let (groups, blocking) = (Groups { bits, depth }, QuantizeBlocks::new(bits, depth, transposed));
        let blocks = blocking.blocks;
        let [on_groups, on_blocks] = match is_lookup {
            true => [IntegerLookup(groups).op(), Lookup { blocks: Some(blocks), tied: false }.op()],
            false => [
                IntegerLinear { groups, activation: activation.clone() }.op(),
                Linear { activation: activation.clone(), ..Linear::of_blocks(blocks) }.op(),
            ],
        };
        let grouping = QuantizeWeights { groups, transposed };
        [
            Choice { op: on_groups, recipe: grouping.op(), shape: vec![columns, groups.row_words()] },
            Choice { op: on_blocks, recipe: blocking.op(), shape: vec![columns, blocks.count(), blocks.block_words()] },
        ]
    }
}

/// An operator that reads quantised weights, the recipe that makes those, and their shape.
struct Choice {
    op: Op,
    recipe: Op,
    shape: Vec<usize>,
}

/// Whether its matrix is transposed, for a `Gemm` that is only a product and perhaps a bias.
fn plain_gemm(graph: &Graph, node: &Node, matrix: &[usize]) -> Option<bool> {
    let (op, transposed) = (&node.op, node.op.flag("transB"));
    let is_unscaled =
        ["alpha", "beta"].iter().all(|name| !op.attributes.contains_key(*name) || op.float(name) == Some(1.0));
    let is_bias = |id| graph.fact(id).sizes().is_some_and(|sizes| sizes == [matrix[usize::from(!transposed)]]);
    let is_matrix = graph.fact(node.input(0)?).rank() == Some(2);
    (is_unscaled && is_matrix && !op.flag("transA") && node.input(BIAS).is_none_or(is_bias)).then_some(transposed)
}

/// Whether this is a convolution with channels last that, with a window of one pixel, is a linear layer.
fn visits_each_pixel(op: &Op) -> bool {
    ChannelsLast::of(op).is_some_and(|ChannelsLast { inner, .. }| {
        let all = |name, value| inner.ints(name).unwrap_or_default().iter().all(|&it| it == value);
        inner.is("Conv") && inner.int("group").unwrap_or(1) == 1 && all("strides", 1) && all("pads", 0)
    })
}

/// The cosines and sines of rotary embeddings, which are looked up as weights are.
fn angles(graph: &Graph) -> HashSet<ValueId> {
    let mut angles = HashSet::new();
    for node in graph.nodes.iter().rev() {
        if RotaryEmbedding::of(&node.op).is_some() {
            angles.extend(node.operands().skip(1));
        } else if node.outputs.iter().any(|result| angles.contains(result)) {
            angles.extend(node.input(0));
        }
    }
    angles
}

/// Adds a node that computes in FP32, between casts if its values have 16 bits.
fn push_in_fp32(graph: &mut Graph, context: &mut Context<'_, '_>, mut node: Node) {
    let (result, dtype) = (node.outputs[0], graph.fact(node.outputs[0]).dtype);
    if dtype == DType::F32 {
        return graph.nodes.push(node);
    }
    let cast = |to: DType| Op::new("Cast").with("to", to.onnx_code());
    let widened = |graph: &mut Graph, id, constant| {
        let Value { name, fact, .. } = graph.value(id).clone();
        graph.add_value(Value { name, fact: Fact { dtype: DType::F32, ..fact }, constant, ..Value::default() })
    };
    for input in node.inputs.iter_mut().flatten() {
        if graph.fact(*input).dtype == dtype {
            let folded = graph.value(*input).constant.and_then(|id| context.constants.apply(cast(DType::F32), &[id]));
            let narrow = std::mem::replace(input, widened(graph, *input, folded));
            graph.nodes.extend(folded.is_none().then(|| Node::new(cast(DType::F32), [narrow], *input)));
        }
    }
    node.outputs[0] = widened(graph, result, None);
    let narrowing = Node::new(cast(dtype), [node.outputs[0]], result);
    graph.nodes.extend([node, narrowing]);
}
