//! The programs of the [cases](super::cases).

use fastrand::Rng;
use millrace_ir::DType::{self, BF16, F32, I8, I64, U32};
use millrace_ir::{Axis, Op, OwnedData, Program, Result, Tensor, TensorSpec, step};
use millrace_ops::Inferred;
use millrace_ops::composite::{Trace, Wire, draw_program};
use millrace_ops::fused::{Attention, Linear, PagedAttention, QuantizeBlocks, RotaryEmbedding, Sample, Span, Window};
use millrace_ops::number::convert;

pub const WIDTH: usize = 64;
/// More than two blocks take.
pub const VOCABULARY: usize = 4200;

/// Evenly spread, up to `bound` either way.
pub fn noise(dtype: DType, shape: Vec<usize>, bound: f32, random: &mut Rng) -> Tensor {
    let len = shape.iter().product();
    let numbers = Tensor::vector((0..len).map(|_| bound * (2.0 * random.f32() - 1.0)).collect());
    let mut elements = OwnedData::zeroed(dtype, len);
    convert(numbers.view(), dtype, elements.as_mut());
    elements.into_tensor(dtype, shape)
}

/// `None` is the request's length.
fn input(name: &str, dtype: DType, sizes: &[Option<usize>]) -> TensorSpec {
    let axes = sizes.iter().map(|size| size.map_or_else(|| Axis::Named("length".into()), Axis::Fixed));
    TensorSpec { name: name.into(), dtype, shape: Some(axes.collect()), default: None }
}

fn weights<'t>(trace: &'t Trace<'t>, dtype: DType, shape: &[usize], bound: f32) -> Wire<'t> {
    let mut random = Rng::with_seed(shape.iter().sum::<usize>() as u64);
    trace.constant(noise(dtype, shape.to_vec(), bound, &mut random))
}

fn norm<'t>(trace: &'t Trace<'t>, x: Wire<'t>) -> Inferred<Wire<'t>> {
    let [scale, bias] = [2.0, 0.5].map(|bound| weights(trace, x.dtype(), &[WIDTH], bound));
    trace.apply(Op::new("LayerNormalization"), [x, scale, bias])
}

fn linear<'t>(trace: &'t Trace<'t>, x: Wire<'t>, columns: usize) -> Inferred<Wire<'t>> {
    let product = x.with("MatMul", weights(trace, x.dtype(), &[x.width()?, columns], 0.25))?;
    product.with("Add", weights(trace, x.dtype(), &[columns], 1.0))
}

pub fn pointwise_and_norm(dtype: DType) -> Result<Program> {
    draw_program(["x", "y"].map(|name| input(name, dtype, &[None, Some(WIDTH)])).into(), |trace| {
        let gated = trace.operand(0)?.then(Op::new("Gelu"))?.with("Mul", trace.operand(1)?)?;
        Ok(vec![("normed", norm(trace, gated)?)])
    })
}

/// With a bias and a residual, and then with the one column of a reranker's head.
pub fn product(dtype: DType) -> Result<Program> {
    draw_program(vec![input("x", dtype, &[None, Some(WIDTH)])], |trace| {
        let x = trace.operand(0)?;
        Ok(vec![("sum", linear(trace, x, WIDTH)?.with("Add", x)?), ("score", linear(trace, x, 1)?)])
    })
}

fn heads(name: &str, dtype: DType, count: usize) -> TensorSpec {
    input(name, dtype, &[Some(1), Some(count), None, Some(WIDTH)])
}

/// The scale makes a few keys stand out, so that an answer is far from the values' mean.
fn attention(inputs: Vec<TensorSpec>, settings: Attention) -> Result<Program> {
    draw_program(inputs, |trace| {
        let op = Attention { scale: 0.5, ..settings }.op();
        Ok(vec![("mixed", trace.apply(op, (0..=Attention::MASK).map(|index| trace.optional(index)))?)])
    })
}

pub fn causal_attention(dtype: DType) -> Result<Program> {
    let inputs = vec![heads("q", dtype, 2), heads("k", dtype, 1), heads("v", dtype, 1)];
    attention(inputs, Attention { window: Window::CAUSAL, shares_heads: true, ..Attention::default() })
}

pub fn masked_attention(dtype: DType) -> Result<Program> {
    let mask = input("mask", dtype, &[Some(1), Some(1), Some(1), None]);
    attention(vec![heads("q", dtype, 1), heads("k", dtype, 1), heads("v", dtype, 1), mask], Attention::default())
}

/// With a bias and ReLU, with a bias and a residual, and with uneven padding, which cuDNN is never given.
pub fn convolutions(dtype: DType) -> Result<Program> {
    const CHANNELS: usize = 8;
    draw_program(vec![input("x", dtype, &[Some(1), Some(CHANNELS), None, Some(6)])], |trace| {
        let (x, bias) = (trace.operand(0)?, weights(trace, dtype, &[CHANNELS], 1.0));
        let filters = weights(trace, dtype, &[CHANNELS, CHANNELS, 3, 3], 0.25);
        let convolve = |x, pads: [i64; 4]| trace.apply(Op::new("Conv").with("pads", pads.to_vec()), [x, filters, bias]);
        let hidden = convolve(x, [1; 4])?.then(Op::new("Relu"))?;
        Ok(vec![("sum", convolve(hidden, [1; 4])?.with("Add", x)?), ("uneven", convolve(x, [1, 0, 0, 1])?)])
    })
}

/// A product over all the requests' rows, between kernels that take each request's own sizes.
pub fn layer(dtype: DType) -> Result<Program> {
    draw_program(vec![input("x", dtype, &[None, Some(WIDTH)])], |trace| {
        let x = trace.operand(0)?;
        let mixed = linear(trace, x.with("Sub", x.reduced("ReduceMean", 0)?)?, WIDTH)?;
        Ok(vec![("y", norm(trace, mixed.then(Op::new("Tanh"))?)?)])
    })
}

/// A library that applied ReLU before it added the residual would give other answers.
pub fn activated(dtype: DType) -> Result<Program> {
    draw_program(vec![input("x", dtype, &[None, Some(WIDTH)])], |trace| {
        let x = trace.operand(0)?;
        let gelu = linear(trace, x, 2 * WIDTH)?.then(Op::new("Gelu"))?;
        Ok(vec![("relu", linear(trace, x, WIDTH)?.with("Add", x)?.then(Op::new("Relu"))?), ("gelu", gelu)])
    })
}

/// From 4,096 columns on, a warp takes two tiles.
pub fn wide_product(dtype: DType) -> Result<Program> {
    draw_program(vec![input("x", dtype, &[None, Some(WIDTH)])], |trace| {
        Ok(vec![("y", linear(trace, trace.operand(0)?, 4100)?)])
    })
}

pub fn decoder_inputs(dtype: DType) -> Result<Program> {
    let angles = |name| input(name, dtype, &[Some(1), None, Some(WIDTH / 2)]);
    draw_program(vec![input(step::TOKENS, I64, &[None]), angles("cos"), angles("sin")], |trace| {
        let rows = weights(trace, dtype, &[WIDTH, WIDTH], 1.0).gathered(0, trace.operand(0)?)?;
        let normed = trace.apply(Op::new("RMSNormalization"), [rows, weights(trace, dtype, &[WIDTH], 2.0)])?;
        let rotary = RotaryEmbedding { heads_first: true, interleaved: false }.op();
        Ok(vec![("y", trace.apply(rotary, [normed.unsqueezed(&[0, 1])?, trace.operand(1)?, trace.operand(2)?])?)])
    })
}

pub fn softmax_and_pooling(dtype: DType) -> Result<Program> {
    draw_program(vec![input("x", dtype, &[Some(1), Some(8), None, Some(6)])], |trace| {
        let x = trace.operand(0)?;
        let pooled = x.then(Op::new("MaxPool").with("kernel_shape", vec![2i64, 2]))?;
        Ok(vec![("shares", x.transposed(&[0, 3, 2, 1])?.then(Op::new("Softmax"))?), ("pooled", pooled)])
    })
}

pub fn product_with_bf16_weights(dtype: DType) -> Result<Program> {
    draw_program(vec![input("x", dtype, &[None, Some(WIDTH)])], |trace| {
        let operands = [trace.operand(0)?, weights(trace, BF16, &[WIDTH, WIDTH], 0.25)];
        Ok(vec![("y", trace.apply(Linear::default().op(), operands)?)])
    })
}

/// The weights are blocks already, since each target would quantise them in its own way.
pub fn product_with_blocks<const BITS: usize>(dtype: DType) -> Result<Program> {
    draw_program(vec![input("x", dtype, &[None, Some(WIDTH)])], |trace| {
        let quantize = QuantizeBlocks::new(BITS, WIDTH, false);
        let blocks = weights(trace, F32, &[WIDTH, WIDTH], 0.25).then(quantize.op())?;
        Ok(vec![("y", trace.apply(Linear::of_blocks(quantize.blocks).op(), [trace.operand(0)?, blocks])?)])
    })
}

pub fn product_of_bytes(dtype: DType) -> Result<Program> {
    draw_program(vec![input("x", dtype, &[None, Some(WIDTH)])], |trace| {
        let (scale, zero) = (trace.constant(Tensor::scalar(1f32 / 128.0)), trace.constant(Tensor::scalar(128u8)));
        let x = trace.apply(Op::new("QuantizeLinear"), [trace.operand(0)?, scale, zero])?;
        Ok(vec![("y", trace.apply(Op::new("MatMulInteger"), [x, weights(trace, I8, &[WIDTH, WIDTH], 127.0), zero])?)])
    })
}

pub fn paged_attention<const DEPTH: usize>(dtype: DType) -> Result<Program> {
    let rows = |name: &str, heads: usize| {
        let shape = Some(vec![Axis::Named(step::TOKENS.into()), Axis::Fixed(heads * DEPTH)]);
        TensorSpec { name: name.into(), dtype, shape, default: None }
    };
    draw_program([&[rows("q", 2), rows("k", 1), rows("v", 1)], &step::inputs()[1..4]].concat(), |trace| {
        let (depth, value_depth) = (DEPTH, DEPTH);
        let op = PagedAttention {
            resident: 0,
            heads: 2,
            key_heads: 1,
            depth,
            value_depth,
            scale: 0.5,
            reach: None,
            span: Span::ALL,
            has_half_cache: false,
        };
        Ok(vec![("mixed", trace.apply(op.op(), (0..6).map(|index| trace.optional(index)))?)])
    })
}

pub fn sample(dtype: DType) -> Result<Program> {
    let named = |name: &str, rank: usize| {
        let shape = Some((0..rank).map(|axis| Axis::Named(format!("{name}{axis}"))).collect());
        TensorSpec { name: name.into(), dtype: U32, shape, default: None }
    };
    let draws = input(step::DRAWS, U32, &[None, Some(Sample::DRAW_WORDS)]);
    let inputs = vec![input("x", dtype, &[None, Some(VOCABULARY)]), draws, named(step::LISTS, 1), named(step::TOP, 2)];
    draw_program(inputs, |trace| Ok(vec![("drawn", trace.apply(Sample.op(), (0..4).map(|at| trace.optional(at)))?)]))
}
