//! What a GPU is tried on: a small program for each kind of kernel and each library call that models depend on.
//!
//! Every start pays for every row, so sizes are the least that take a kernel's usual path and leave a ragged tile.

use fastrand::Rng;
use millrace_compiler::Options;
use millrace_cuda::driver::Precision;
use millrace_ir::DType::{self, BF16, F16, F32};
use millrace_ir::{Axis, Program, Result, Tensor, TensorSpec, step};
use millrace_sampling::{Draw, Draws, Shifts};

use super::programs::*;

pub const CASES: &[Case] = &[
    Case::new("a pointwise kernel and a norm", F32, pointwise_and_norm, &[&[3, 9]]),
    Case::new("a product of few rows", F32, product, FEW),
    Case::new("a product of few rows", F16, product, FEW),
    Case::new("a product of few rows", BF16, product, FEW),
    Case::new("a product of many rows", F32, product, MANY),
    Case::new("a product of many rows", F16, product, MANY),
    Case::new("a product of many rows", BF16, product, MANY),
    Case::new("a product with BF16 weights", F32, product_with_bf16_weights, FEW_AND_MANY),
    Case::new("a product with 8-bit weights", F32, product_with_blocks::<8>, FEW_AND_MANY),
    Case::new("a product with 8-bit weights", BF16, product_with_blocks::<8>, FEW_AND_MANY),
    Case::new("a product with 4-bit weights", F16, product_with_blocks::<4>, FEW_AND_MANY),
    Case::new("a product of bytes", F32, product_of_bytes, FEW_AND_MANY),
    Case { precision: Precision::Narrowed, ..Case::new("a product with a fused ReLU", F16, product_with_relu, MANY) },
    Case { precision: Precision::Tf32, ..Case::new("a product with TF32 allowed", F32, product, MANY) },
    Case::new("causal attention with shared heads", F32, causal_attention, MANY),
    Case::new("causal attention with shared heads", F16, causal_attention, MANY),
    Case::new("causal attention with shared heads", BF16, causal_attention, MANY),
    Case::new("masked attention", F32, masked_attention, MANY),
    Case::new("masked attention", F16, masked_attention, MANY),
    Case::new("masked attention", BF16, masked_attention, MANY),
    Case::new("paged attention", F32, paged_attention::<64>, DECODING),
    Case::new("paged attention", F16, paged_attention::<64>, DECODING),
    Case::new("paged attention", BF16, paged_attention::<128>, DECODING),
    Case { feed: feed_draws, ..Case::new("sampling", F32, sample, &[&[4]]) },
    Case::new("a convolution", F32, convolutions, TWICE),
    Case::new("a convolution", F16, convolutions, TWICE),
    Case::new("a convolution", BF16, convolutions, TWICE),
    Case { precision: Precision::Tf32, ..Case::new("convolving with TF32 and a fused ReLU", F32, convolutions, TWICE) },
    // The first is launched, the second captured, and the third replays that graph with other lengths.
    Case::new("a graph of mixed batches", F16, layer, &[&[2, 9, 5], &[2, 9, 5], &[8, 1, 7]]),
];

const FEW: &[&[usize]] = &[&[1], &[3]];
const MANY: &[&[usize]] = &[&[67, 5]];
const FEW_AND_MANY: &[&[usize]] = &[&[3], &[67]];
/// The second is captured.
const TWICE: &[&[usize]] = &[&[5], &[5]];
/// A prompt, and then a token whose keys are split among blocks.
const DECODING: &[&[usize]] = &[&[150], &[1]];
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

/// Logits, and for each row another way to choose. Log-probabilities are left out, since words must be equal.
fn feed_draws(input: &TensorSpec, turn: Turn, random: &mut Rng) -> Tensor {
    let greedy = Draw::greedy(VOCABULARY);
    let drawn = Draw { temperature: 0.1, fraction: 0.6, ..greedy };
    let biased = Draw { bias: Shifts { tokens: &[7, 9], amounts: &[4.0, 3.0] }, gaps: &[[6, 8]], ..greedy };
    let mut draws = Draws::default();
    let ways = [greedy, drawn, Draw { top_k: 20, top_p: 0.8, ..drawn }, biased];
    ways.iter().cycle().take(turn.length).for_each(|draw| draws.push(draw));
    let found = draws.into_inputs().into_iter().find(|(name, _)| *name == input.name);
    found.map_or_else(|| feed(input, turn, random), |(_, tensor)| tensor)
}
