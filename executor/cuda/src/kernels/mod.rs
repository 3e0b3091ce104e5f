//! Which operators run on the GPU, and how. Each family's file lowers to the templates in `cu/`.

mod attention;
mod collective;
mod convolution;
mod expression;
mod generate;
mod indexing;
mod launch;
mod map;
mod movement;
mod normalization;
mod pad;
mod pointwise;
mod pooling;
mod product;
mod reduction;
mod rotary;
mod sample;
mod strided;
#[cfg(test)]
mod tests;
mod window;

use millrace_ir::{DType, Op, Value};
use millrace_ops::Types;
use millrace_ops::fused::{
    Attention, ChannelsLast, Linear, Lookup, PagedAttention, Pointwise, QuantizedProduct, RotaryEmbedding, Sliced,
};

use crate::Lowered;
use launch::MAX_AXES;

type Lower = fn(&Node<'_>) -> Option<Lowered>;

/// The operators of ONNX's own domain, beside those that [`expression`] knows.
const STANDARD: &[(&[&str], Lower)] = &[
    (&["ArgMax", "ArgMin"], reduction::position),
    (&["AveragePool", "MaxPool"], pooling::lower),
    (&["BatchNormalization"], pointwise::batch_normalization),
    (&["BitCast"], pointwise::bit_cast),
    (&["Cast", "CastLike"], pointwise::cast),
    (&["Concat"], movement::concat),
    (&["ConstantOfShape"], generate::constant),
    (&["Conv", "ConvTranspose"], convolution::lower),
    (&["CumProd", "CumSum"], reduction::cumulative),
    (&["DepthToSpace", "SpaceToDepth"], movement::shuffle),
    (&["DequantizeLinear", "QuantizeLinear"], pointwise::quantization),
    (&["DynamicQuantizeLinear"], product::quantize_dynamically),
    (&["Expand"], movement::expand),
    (&["Gather", "GatherND"], indexing::slices),
    (&["GatherElements"], indexing::elements),
    (&["Gemm"], product::gemm),
    (&["GlobalAveragePool", "GlobalMaxPool"], reduction::global_pool),
    (&["GroupNormalization", "InstanceNormalization"], normalization::group),
    (&["LayerNormalization", "RMSNormalization"], normalization::layer),
    (&["LogSoftmax", "Softmax"], normalization::softmax),
    (&["MatMul"], product::matmul),
    (&["MatMulInteger"], product::matmul_integer),
    (&["Pad"], pad::pad),
    (&["QLinearMatMul"], product::quantized_matmul),
    (&["Range"], generate::range),
    (&["ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax"], reduction::reduce),
    (&["ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"], reduction::reduce),
    (&["Slice"], movement::slice),
    (&["Split"], movement::split),
    (&["Tile"], movement::tile),
    (&["Transpose"], movement::transpose),
    (&["Trilu"], pad::triangle),
];

/// `None` if this operator, with these attributes and types, must run on the CPU.
pub fn lower(op: &Op, operands: &[Option<&Value>]) -> Option<Lowered> {
    let dtypes: Vec<_> = operands.iter().map(|operand| operand.map(|value| value.fact.dtype)).collect();
    let results = op.int("num_outputs").map_or(Some(1), |count| usize::try_from(count).ok())?;
    let instance = millrace_ops::build(op, operands.len(), results).ok()?;
    let result = *instance.types(&Types::new(&dtypes, &[])).ok().filter(|_| results > 0)?.first()?;
    if result == DType::Text || dtypes.contains(&Some(DType::Text)) {
        return None;
    }
    let node = Node { op: op.clone(), wrapper: None, operands, result };
    let Sliced { inner, slices } = Sliced::or_whole(op);
    if let Some(settings) = Attention::of(&inner) {
        return attention::dense::lower(&node, settings, slices);
    }
    if let Some(settings) = PagedAttention::of(&inner) {
        return attention::paged::lower(&node, settings, slices);
    }
    if let Some(settings) = RotaryEmbedding::of(&inner) {
        return rotary::lower(&node, settings, &slices);
    }
    if let Some(step) = Linear::of(op) {
        return product::linear(&node, &step);
    }
    if let Some(step) = Lookup::of(op) {
        return product::lookup(&node, step);
    }
    if let Some(step) = QuantizedProduct::of(op) {
        let usable = step.is_float_linear() && operands.len() <= QuantizedProduct::OFFSET;
        return product::quantized_linear(&node, &step).filter(|_| usable);
    }
    if let Some(step) = Pointwise::of(op) {
        return pointwise::formula(&node, &step.formula);
    }
    if let Some(step) = ChannelsLast::of(op) {
        let node = Node { op: step.inner.clone(), wrapper: Some(&step), ..node };
        let name = node.name();
        return standard(name).filter(|_| name.starts_with("Conv") || name.ends_with("Pool"))?(&node);
    }
    match op.name.as_str() {
        "Sample" if op.is_fused("Sample") => sample::lower(&node),
        _ if op.is_joint() => collective::lower(op, operands.len(), result),
        _ if op.domain.is_empty() => standard(&op.name).unwrap_or(pointwise::lower)(&node),
        _ => None,
    }
}

fn standard(name: &str) -> Option<Lower> {
    STANDARD.iter().find(|(names, _)| names.contains(&name)).map(|(_, lower)| *lower)
}

/// The ONNX operators that have a GPU kernel, sorted. Views need none, and are not counted.
pub fn operators() -> Vec<&'static str> {
    let has_kernel = |name: &str| standard(name).is_some() || expression::knows(name);
    millrace_ops::operators().filter(|(domain, name)| domain.is_empty() && has_kernel(name)).map(|it| it.1).collect()
}

/// A step whose attributes and types its operator has accepted.
struct Node<'a> {
    op: Op,
    /// The step that holds `op`.
    wrapper: Option<&'a ChannelsLast>,
    operands: &'a [Option<&'a Value>],
    /// The type of the first result.
    result: DType,
}

impl<'a> Node<'a> {
    fn name(&self) -> &str {
        &self.op.name
    }

    fn operand(&self, index: usize) -> Option<&'a Value> {
        self.operands.get(index).copied().flatten()
    }

    fn dtype(&self, index: usize) -> Option<DType> {
        Some(self.operand(index)?.fact.dtype)
    }

    /// An operand's rank, if it is known and kernels can walk that many axes.
    fn rank(&self, index: usize) -> Option<usize> {
        self.operand(index)?.fact.rank().filter(|&rank| rank <= MAX_AXES)
    }

    /// `Some` if [`Self::rank`] is for every operand that is there.
    fn all_ranked(&self) -> Option<()> {
        (0..self.operands.len()).all(|index| self.operand(index).is_none() || self.rank(index).is_some()).then_some(())
    }

    /// The size of one axis of an operand, if it is the same for every request.
    fn size(&self, index: usize, axis: usize) -> Option<usize> {
        self.operand(index)?.fact.shape.as_ref()?.get(axis)?.size()
    }

    fn int_or(&self, name: &str, default: i64) -> i64 {
        self.op.int(name).unwrap_or(default)
    }
}
