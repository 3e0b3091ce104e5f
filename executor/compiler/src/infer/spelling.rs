//! Rewrites nodes into the operators that later passes know.

use millrace_ir::{ConstId, DType, Fact, Node, Op, Target, Tensor, Value, ValueId, shape_of};
use millrace_ops::fused::Linear;
use millrace_ops::number::converted;
use millrace_ops::{axis_index, axis_indices};

use super::Inference;
use crate::halves::is_half;

/// A target that has an FP16 linear layer is taken to have the other fused operators, and BF16, too.
pub(super) fn fuses_halves(target: &dyn Target) -> bool {
    let matrix = |constant| Value { fact: Fact::new(DType::F16, shape_of(&[64, 64])), constant, ..Value::default() };
    target.supports(&Linear::default().op(), &[Some(&matrix(None)), Some(&matrix(Some(ConstId(0))))])
}

impl Inference<'_, '_> {
    /// Whether the node has been queued again as others. It may also be changed in place.
    pub(super) fn respell(&mut self, node: &mut Node) -> bool {
        let Some(first) = node.input(0) else { return false };
        let (dtype, rank) = (self.graph.fact(first).dtype, self.graph.fact(first).rank());
        if node.op.flag("$flatten")
            && rank.is_some_and(|rank| axis_index(node.op.int("axis").unwrap_or(1), rank) == Ok(rank - 1))
        {
            node.op.attributes.remove("$flatten");
        }
        let fuses = dtype == DType::F32 || (is_half(dtype) && self.mode.fuses_halves);
        let mut rewrite = Rewrite { inference: self, node, made: Vec::new() };
        let result = match (node.op.standard_name(), fuses) {
            _ if node.outputs.len() != 1 => None,
            ("CastLike", _) => Some(rewrite.like_result(first)),
            ("Gemm", true) if rank == Some(2) => rewrite.gemm(first),
            ("Sum", true) => node.operands().reduce(|sum, next| rewrite.add("Add", [sum, next])),
            ("BatchNormalization", true) => rank.and_then(|rank| rewrite.batch_normalization(first, rank)),
            ("ReduceMean", true) if rank == Some(4) => rewrite.spatial_mean(first),
            _ => None,
        };
        let (Some(result), made) = (result, rewrite.made) else { return false };
        self.pending.push_front(Node::new(Op::new("Identity"), [result], node.outputs[0]));
        made.into_iter().rev().for_each(|node| self.pending.push_front(node));
        true
    }
}

struct Rewrite<'r, 'a, 'p> {
    inference: &'r mut Inference<'a, 'p>,
    node: &'r Node,
    made: Vec<Node>,
}

impl Rewrite<'_, '_, '_> {
    fn add_op<const N: usize>(&mut self, op: Op, inputs: [ValueId; N]) -> ValueId {
        let output = self.inference.new_value(self.node.outputs[0]);
        self.made.push(Node { origins: self.node.origins.clone(), ..Node::new(op, inputs, output) });
        output
    }

    fn add<const N: usize>(&mut self, name: &str, inputs: [ValueId; N]) -> ValueId {
        self.add_op(Op::new(name), inputs)
    }

    fn like_result(&mut self, x: ValueId) -> ValueId {
        self.cast(x, self.result_type())
    }

    fn result_type(&self) -> DType {
        self.inference.graph.fact(self.node.outputs[0]).dtype
    }

    fn cast(&mut self, x: ValueId, to: DType) -> ValueId {
        self.add_op(Op::new("Cast").with("to", to.onnx_code()), [x])
    }

    fn scaled(&mut self, x: ValueId, attribute: &str) -> ValueId {
        let Some(factor) = self.node.op.float(attribute).filter(|&factor| factor != 1.0) else { return x };
        let factor = self.inference.new_constant(Tensor::scalar(factor));
        self.add("Mul", [x, factor])
    }

    fn gemm(&mut self, a: ValueId) -> Option<ValueId> {
        let (b, c) = (self.node.input(1)?, self.node.input(2).filter(|_| self.node.op.float("beta") != Some(0.0)));
        // With a rank unknown, nothing has checked that these are matrices.
        self.inference.graph.fact(self.node.outputs[0]).rank()?;
        // In 16 bits the product would be rounded, and could overflow, before it is scaled.
        let scales = |name| self.node.op.float(name).is_some_and(|factor| factor != 1.0);
        if is_half(self.result_type()) && (scales("alpha") || (c.is_some() && scales("beta"))) {
            return None;
        }
        let [a, b] = [(a, "transA"), (b, "transB")].map(|(matrix, flag)| match self.node.op.flag(flag) {
            true => self.add_op(Op::new("Transpose").with("perm", vec![1i64, 0]), [matrix]),
            false => matrix,
        });
        let product = self.add("MatMul", [a, b]);
        let product = self.scaled(product, "alpha");
        let Some(c) = c else { return Some(product) };
        let c = self.scaled(c, "beta");
        Some(self.add("Add", [product, c]))
    }

    /// With constant statistics this is a product and a sum, which a convolution before it can absorb.
    fn batch_normalization(&mut self, x: ValueId, rank: usize) -> Option<ValueId> {
        let graph = &self.inference.graph;
        let usable = |id: &ValueId| {
            graph.value(*id).constant.is_some()
                && [DType::F32, self.result_type()].contains(&graph.fact(*id).dtype)
                && graph.fact(*id).rank() == Some(1)
        };
        let [scale, bias, mean, variance] = self.node.operands().skip(1).filter(usable).collect::<Vec<_>>()[..] else {
            return None;
        };
        let channels = graph.fact(x).shape.as_ref()?.get(1)?.known();
        if self.node.op.flag("training_mode") || channels.is_none() {
            return None;
        }
        // The statistics are combined in FP32, and rounded once.
        let is_narrow = is_half(self.result_type());
        let [scale, bias, mean, variance] =
            [scale, bias, mean, variance].map(|vector| if is_narrow { self.cast(vector, DType::F32) } else { vector });
        let epsilon = self.inference.new_constant(Tensor::scalar(self.node.op.float("epsilon").unwrap_or(1e-5)));
        let variance = self.add("Add", [variance, epsilon]);
        let deviation = self.add("Sqrt", [variance]);
        let factor = self.add("Div", [scale, deviation]);
        let offset = self.add("Mul", [mean, factor]);
        let offset = self.add("Sub", [bias, offset]);
        let shape = (1..rank).map(|axis| if axis == 1 { -1i64 } else { 1 }).collect();
        let shape = self.inference.new_constant(Tensor::vector(shape));
        let [factor, offset] = [factor, offset].map(|vector| {
            let vector = if is_narrow { self.like_result(vector) } else { vector };
            self.add("Reshape", [vector, shape])
        });
        let scaled = self.add("Mul", [x, factor]);
        Some(self.add("Add", [scaled, offset]))
    }

    fn spatial_mean(&mut self, x: ValueId) -> Option<ValueId> {
        let written = self.node.input(1)?;
        let mut axes = axis_indices(&converted::<i64>(self.inference.inline(written)?.view()), 4).ok()?;
        axes.sort_unstable();
        let pooled = (axes == [2, 3]).then(|| self.add("GlobalAveragePool", [x]))?;
        Some(if self.node.op.int("keepdims") == Some(0) { self.add("Squeeze", [pooled, written]) } else { pooled })
    }
}
