//! What a GPU is tried on: a small program for each kind of kernel and each library call that models depend on.
//!
//! Every start pays for every row, so sizes are the least that take a kernel's usual path and leave a ragged tile.

use fastrand::Rng;
use millrace_compiler::Options;
use millrace_cuda::driver::Precision;
use millrace_ir::DType::{self, BF16, F16, F32};
use millrace_ir::{Axis, Op, OwnedData, Program, Result, Tensor, TensorSpec, step};
use millrace_ops::Inferred;
use millrace_ops::composite::{Trace, Wire, draw_program};
use millrace_ops::fused::{Attention, Window};
use millrace_ops::number::convert;

pub const CASES: &[Case] = &[
    Case::new("a pointwise kernel and a norm", F32, pointwise_and_norm, &[&[3, 9]]),
    Case::new("a product of few rows", F32, product, FEW),
    Case::new("a product of few rows", F16, product, FEW),
    Case::new("a product of many rows", F32, product, MANY),
    Case::new("a product of many rows", F16, product, MANY),
    Case { precision: Precision::Tf32, ..Case::new("a product with TF32 allowed", F32, product, MANY) },
    Case::new("causal attention with shared heads", F32, causal_attention, MANY),
    Case::new("causal attention with shared heads", F16, causal_attention, MANY),
    Case::new("causal attention with shared heads", BF16, causal_attention, MANY),
    Case::new("masked attention", F32, masked_attention, MANY),
    Case::new("masked attention", F16, masked_attention, MANY),
    Case::new("masked attention", BF16, masked_attention, MANY),
    Case::new("a convolution", F32, convolutions, TWICE),
    Case::new("a convolution", F16, convolutions, TWICE),
    Case::new("a convolution", BF16, convolutions, TWICE),
    Case { precision: Precision::Tf32, ..Case::new("convolving with TF32 and a fused ReLU", F32, convolutions, TWICE) },
    // The first is launched, the second captured, and the third replays that graph with other lengths.
    Case::new("a graph of mixed batches", F16, layer, &[&[2, 9, 5], &[2, 9, 5], &[8, 1, 7]]),
];

const FEW: &[&[usize]] = &[&[1], &[3]];
const MANY: &[&[usize]] = &[&[67, 5]];
/// The second is captured.
const TWICE: &[&[usize]] = &[&[5], &[5]];
const WIDTH: usize = 64;
/// Of each cache, for a program with resident values.
pub const PAGES: usize = 32;

pub struct Case {
    name: &'static str,
    /// What it computes in. This and the precision decide how far it may be from the CPU.
    pub dtype: DType,
    pub precision: Precision,
    pub draw: fn(DType) -> Result<Program>,
    pub options: fn() -> Options,
    /// The length of each request of each batch. Requests at one place in their batches share a cache.
    pub batches: &'static [&'static [usize]],
    /// Makes one input of a request.
    pub feed: fn(&TensorSpec, Turn, &mut Rng) -> Tensor,
}

/// One request of a case.
#[derive(Clone, Copy)]
pub struct Turn {
    pub length: usize,
    /// The lengths of the earlier requests that had its cache, together.
    pub past: usize,
}

impl Case {
    pub const fn new(
        name: &'static str,
        dtype: DType,
        draw: fn(DType) -> Result<Program>,
        batches: &'static [&'static [usize]],
    ) -> Self {
        Self { name, dtype, precision: Precision::Exact, draw, options: Options::default, batches, feed }
    }

    pub fn title(&self) -> String {
        format!("{} in {}", self.name, self.dtype)
    }
}

/// Noise, with the request's length on each axis that has a name. The inputs of a step continue one sequence.
fn feed(input: &TensorSpec, Turn { length, past }: Turn, random: &mut Rng) -> Tensor {
    let size = |axis: &Axis| if let Axis::Fixed(size) = axis { *size } else { length };
    match input.name.as_str() {
        step::POSITIONS => Tensor::vector((past..past + length).map(|position| position as i64).collect()),
        step::SEQUENCES => Tensor::vector(vec![0i64; length]),
        // Backwards, so that a kernel has to read the table.
        step::PAGES => Tensor::from_vec(vec![1, PAGES], (0..PAGES as i64).rev().collect()),
        _ => noise(input.dtype, input.shape.iter().flatten().map(size).collect(), 1.0, random),
    }
}

/// Evenly spread, up to `bound` either way.
fn noise(dtype: DType, shape: Vec<usize>, bound: f32, random: &mut Rng) -> Tensor {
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

fn pointwise_and_norm(dtype: DType) -> Result<Program> {
    draw_program(["x", "y"].map(|name| input(name, dtype, &[None, Some(WIDTH)])).into(), |trace| {
        let gated = trace.operand(0)?.then(Op::new("Gelu"))?.with("Mul", trace.operand(1)?)?;
        Ok(vec![("normed", norm(trace, gated)?)])
    })
}

/// With a bias and a residual, and then with the one column of a reranker's head.
fn product(dtype: DType) -> Result<Program> {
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

fn causal_attention(dtype: DType) -> Result<Program> {
    let inputs = vec![heads("q", dtype, 2), heads("k", dtype, 1), heads("v", dtype, 1)];
    attention(inputs, Attention { window: Window::CAUSAL, shares_heads: true, ..Attention::default() })
}

fn masked_attention(dtype: DType) -> Result<Program> {
    let mask = input("mask", dtype, &[Some(1), Some(1), Some(1), None]);
    attention(vec![heads("q", dtype, 1), heads("k", dtype, 1), heads("v", dtype, 1), mask], Attention::default())
}

/// With a bias and ReLU, with a bias and a residual, and with uneven padding, which cuDNN is never given.
fn convolutions(dtype: DType) -> Result<Program> {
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
fn layer(dtype: DType) -> Result<Program> {
    draw_program(vec![input("x", dtype, &[None, Some(WIDTH)])], |trace| {
        let x = trace.operand(0)?;
        let mixed = linear(trace, x.with("Sub", x.reduced("ReduceMean", 0)?)?, WIDTH)?;
        Ok(vec![("y", norm(trace, mixed.then(Op::new("Tanh"))?)?)])
    })
}
