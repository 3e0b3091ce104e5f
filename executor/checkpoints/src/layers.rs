//! The layers that families are made of. Each takes the name that its module has in the checkpoint.
//!
//! Hidden states are FP32 `[batch, sequence, width]`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;

use millrace_ir::{DType, Error, Op, Result, Tensor};
use millrace_ops::Inferred;
use millrace_ops::composite::{Trace, Wire};

use crate::config::Config;
use crate::step::Step;
use crate::weights::{Weights, fits_fp16};

/// A checkpoint that is being drawn.
pub(crate) struct Network<'t> {
    pub trace: &'t Trace<'t>,
    pub config: Config,
    pub weights: Weights,
    /// If it reads text.
    tokens: Option<Tokens<'t>>,
    /// If it is drawn as a step of generation.
    step: Option<Step<'t>>,
    /// By name and first row, so that tied weights are one constant.
    drawn: RefCell<BTreeMap<(String, usize), Wire<'t>>>,
    /// Whether FP32 matrices are kept in FP16 where that changes no number.
    narrows: Cell<bool>,
}

#[derive(Clone, Copy)]
pub(crate) struct Tokens<'t> {
    pub ids: Wire<'t>,
    pub mask: Wire<'t>,
    /// If the family has them.
    pub types: Option<Wire<'t>>,
}

impl<'t> Network<'t> {
    /// Its family reads the trace's operands itself.
    pub fn new(trace: &'t Trace<'t>, config: Config, weights: Weights) -> Self {
        trace.enter("inputs");
        Self { trace, config, weights, tokens: None, step: None, drawn: RefCell::default(), narrows: Cell::new(false) }
    }

    pub fn for_text(trace: &'t Trace<'t>, config: Config, weights: Weights) -> Inferred<Self> {
        let network = Self::new(trace, config, weights);
        let (ids, mask) = (without_wrapping(trace.operand(0)?)?, trace.operand(1)?);
        let types = trace.optional(2).map(without_wrapping).transpose()?;
        Ok(Self { tokens: Some(Tokens { ids, mask, types }), ..network })
    }

    pub fn for_step(trace: &'t Trace<'t>, config: Config, weights: Weights, step: Step<'t>) -> Inferred<Self> {
        let network = Self::new(trace, config, weights);
        let ids = without_wrapping(trace.operand(0)?)?.unsqueezed(&[0])?;
        // No token of a step is padding.
        let mask = trace.constant(Tensor::from_vec(vec![1, 1], vec![1i64]));
        Ok(Self { tokens: Some(Tokens { ids, mask, types: None }), step: Some(step), ..network })
    }

    pub fn step(&self) -> Option<&Step<'t>> {
        self.step.as_ref()
    }

    /// For the rest of a network that was trained in FP16 and may be published in FP32. A step's time goes on reading
    /// its matrices, so half the bytes are worth reading them once here.
    pub fn narrow_later_matrices(&self) {
        self.narrows.set(self.step.is_some());
    }

    pub fn tokens(&self) -> Result<Tokens<'t>> {
        self.tokens.ok_or_else(|| Error::internal("a family that takes no text has asked for tokens"))
    }

    /// Drops the tokens whose logits nobody wants. A decoder calls it once, after its last attention.
    pub fn wanted_tokens(&self, x: Wire<'t>) -> Inferred<Wire<'t>> {
        let Some(step) = &self.step else { return Ok(x) };
        self.trace.enter("rows");
        x.gathered(1, step.rows)
    }

    /// Each token's place in its sequence.
    pub fn positions(&self) -> Inferred<Wire<'t>> {
        if let Some(step) = &self.step {
            return step.positions.unsqueezed(&[0]);
        }
        let shape = self.tokens()?.ids.shape();
        self.trace.counting(&shape[1])?.stretched(&shape)
    }

    /// Which keys are not padding, as `[batch, 1, 1, keys]`.
    pub fn key_mask(&self) -> Inferred<Wire<'t>> {
        self.tokens()?.mask.cast(DType::Bool)?.unsqueezed(&[1, 2])
    }

    /// One of a module's tensors, as FP32. A narrow one is a narrow constant and a `Cast`.
    pub fn parameter(&self, module: &str, which: &str, shape: &[usize]) -> Inferred<Wire<'t>> {
        self.parameter_rows(module, which, shape, 0..shape[0])
    }

    fn parameter_rows(&self, module: &str, which: &str, shape: &[usize], rows: Range<usize>) -> Inferred<Wire<'t>> {
        self.trace.enter(module);
        let key = (format!("{module}.{which}"), rows.start);
        let literal = self.weights.rows(&key.0, shape, rows)?;
        if let Some(constant) = self.drawn.borrow().get(&key) {
            return constant.cast(DType::F32);
        }
        let is_narrowed = self.narrows.get() && shape.len() == 2 && fits_fp16(&literal);
        let stored = self.trace.literal(literal);
        let constant = if is_narrowed { stored.cast(DType::F16)? } else { stored };
        self.drawn.borrow_mut().insert(key, constant);
        constant.cast(DType::F32)
    }

    pub fn embedding(&self, name: &str, ids: Wire<'t>, rows: usize, width: usize) -> Inferred<Wire<'t>> {
        self.parameter(name, "weight", &[rows, width])?.gathered(0, ids)
    }

    /// PyTorch's `Linear`, whose matrix is `[outputs, inputs]`.
    pub fn linear(&self, name: &str, x: Wire<'t>, width: usize, has_bias: bool) -> Inferred<Wire<'t>> {
        self.linears(name, x, [width], has_bias).map(|[y]| y)
    }

    /// Linear layers that are stored as one. Parting the matrix's rows costs nothing, and parting the result would.
    pub fn linears<const N: usize>(
        &self,
        name: &str,
        x: Wire<'t>,
        widths: [usize; N],
        has_bias: bool,
    ) -> Inferred<[Wire<'t>; N]> {
        let (total, mut first, mut results) = (widths.iter().sum(), 0, [x; N]);
        for (result, width) in results.iter_mut().zip(widths) {
            let rows = first..first + width;
            let matrix = self.parameter_rows(name, "weight", &[total, x.width()?], rows.clone())?;
            let bias = has_bias.then(|| self.parameter_rows(name, "bias", &[total], rows)).transpose()?;
            *result = x.with("MatMul", matrix.transposed(&[1, 0])?)?.plus(bias)?;
            first += width;
        }
        Ok(results)
    }

    /// PyTorch's `Conv1d` or `Conv2d`. `op` is a `Conv` with its strides and pads.
    pub fn convolution(&self, name: &str, x: Wire<'t>, op: Op, shape: &[usize], has_bias: bool) -> Inferred<Wire<'t>> {
        let filters = self.parameter(name, "weight", shape)?;
        let bias = has_bias.then(|| self.parameter(name, "bias", &shape[..1])).transpose()?;
        self.trace.apply(op, [Some(x), Some(filters), bias])
    }

    pub fn layer_norm(&self, name: &str, x: Wire<'t>, epsilon: f64, has_bias: bool) -> Inferred<Wire<'t>> {
        let shape = [x.width()?];
        let scale = self.parameter(name, "weight", &shape)?;
        let bias = has_bias.then(|| self.parameter(name, "bias", &shape)).transpose()?;
        self.trace.apply(Op::new("LayerNormalization").with("epsilon", epsilon as f32), [Some(x), Some(scale), bias])
    }

    pub fn rms_norm(&self, name: &str, x: Wire<'t>, norm: RmsNorm) -> Inferred<Wire<'t>> {
        let stored = self.parameter(name, "weight", &[x.width()?])?;
        let scale = if norm.adds_one { stored.with_number("Add", 1)? } else { stored };
        self.trace.apply(Op::new("RMSNormalization").with("epsilon", norm.epsilon as f32), [x, scale])
    }

    /// Normalises each head by itself.
    pub fn head_norm(&self, name: &str, x: Wire<'t>, heads: usize, norm: RmsNorm) -> Inferred<Wire<'t>> {
        let [batch, length, _] = x.axes(name)?;
        let parted = x.reshaped(&[batch, length, heads.into(), (x.width()? / heads).into()])?;
        self.rms_norm(name, parted, norm)?.reshaped(&x.shape())
    }

    /// `mask` says which keys may be seen, or is added to the scores.
    pub fn attention(
        &self,
        name: &str,
        [q, k, v]: [Wire<'t>; 3],
        mask: impl Into<Option<Wire<'t>>>,
        how: Attention,
    ) -> Inferred<Wire<'t>> {
        let Some(step) = &self.step else { return self.dense_attention(name, [q, k, v], mask.into(), how) };
        self.trace.enter(name);
        step.attention([q, k, v], how)
    }

    /// Attention to all that an encoder gives. It follows the attention of its own layer.
    pub fn cross_attention(&self, name: &str, qkv: [Wire<'t>; 3], how: Attention) -> Inferred<Wire<'t>> {
        let Some(step) = &self.step else { return self.dense_attention(name, qkv, None, how) };
        self.trace.enter(name);
        step.cross_attention(qkv, how)
    }

    /// Attention that keeps nothing in a cache, even in a step.
    pub fn dense_attention(
        &self,
        name: &str,
        [q, k, v]: [Wire<'t>; 3],
        mask: Option<Wire<'t>>,
        how: Attention,
    ) -> Inferred<Wire<'t>> {
        self.trace.enter(name);
        let mut op = Op::new("Attention").with("q_num_heads", how.heads as i64);
        op.set("kv_num_heads", how.key_heads as i64);
        if how.is_causal {
            op.set("is_causal", true);
        }
        if let Some(scale) = how.scale {
            op.set("scale", scale as f32);
        }
        if let Some(reach) = how.reach {
            op.set("left_window_size", reach as i64);
            if !how.is_causal {
                op.set("right_window_size", reach as i64);
            }
        }
        self.trace.apply(op, [Some(q), Some(k), Some(v), mask])
    }
}

/// `Gather` would count a negative id from the table's end, so it gets one that is out of every table's range.
pub(crate) fn without_wrapping(ids: Wire<'_>) -> Inferred<Wire<'_>> {
    ids.with_number("Less", 0)?.select(ids.number(i64::MIN as f64)?, ids)
}

#[derive(Clone, Copy)]
pub(crate) struct RmsNorm {
    pub epsilon: f64,
    /// Whether the stored scale is 1 less than the real one.
    pub adds_one: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Attention {
    pub heads: usize,
    pub key_heads: usize,
    pub is_causal: bool,
    /// By default, 1 over the square root of a head's depth.
    pub scale: Option<f64>,
    /// How far from a query the keys that it sees may be.
    pub reach: Option<usize>,
}

impl Attention {
    pub fn bidirectional(heads: usize) -> Self {
        Self { heads, key_heads: heads, is_causal: false, scale: None, reach: None }
    }
}

/// The activation function that a key names.
pub(crate) fn activation(config: &Config, key: &str, default: &str) -> Result<Op> {
    Ok(match config.text(key)?.as_deref().unwrap_or(default) {
        "gelu" | "gelu_python" => Op::new("Gelu"),
        "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh" | "gelu_python_tanh" => {
            Op::new("Gelu").with("approximate", "tanh")
        }
        "quick_gelu" => Op::new("Swish").with("alpha", 1.702),
        "silu" | "swish" => Op::new("Swish"),
        "relu" => Op::new("Relu"),
        "tanh" => Op::new("Tanh"),
        _ => {
            return Err(config.unsupported(key, "; there are gelu and its tanh forms, quick_gelu, silu, relu and tanh"));
        }
    })
}

/// For each layer, whether its attention has a window: from `layer_types`, or else by the family's rule.
pub(crate) fn sliding_layers(config: &Config, layers: usize, rule: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
    let wanted = format!("a list of {layers} strings");
    let Some(types) = config.get::<Vec<String>>("layer_types", &wanted)? else {
        return Ok((0..layers).map(rule).collect());
    };
    if types.len() != layers {
        return Err(config.invalid("layer_types", &wanted));
    }
    let slides = |name: &String| match name.as_str() {
        "full_attention" => Ok(false),
        "sliding_attention" => Ok(true),
        other => Err(config.unsupported("layer_types", &format!(", because of '{other:.100}'"))),
    };
    types.iter().map(slides).collect()
}
