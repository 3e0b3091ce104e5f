//! A linear layer with few rows, as decoding has: one launch that reads each weight once, and ends in the epilogue.

use millrace_ir::{DType, Formula, Result};
use millrace_ops::fused::{BIAS, Encoding, RESIDUAL};

use super::weights::{RUN, TILE, Weights};
use crate::kernels::expression;
use crate::kernels::launch::{arguments, type_name};
use crate::lowered::Stream;
use crate::source::THREADS;
use crate::{Call, Source};

/// From here on a block takes two tiles, which halves the reads of activations and still leaves 256 blocks.
const WIDE_COLUMNS: usize = 4096;

/// Keeps the kernel's offsets into the activations and the result within 32 bits.
const LARGEST_SIZE: usize = 1 << 24;

pub struct FewRows {
    pub source: Source,
    weights: Weights,
    /// How many rows and columns a block takes at a time.
    block: [usize; 2],
    most_rows: usize,
}

impl FewRows {
    /// `None` for sizes that the kernel does not take.
    pub fn new(dtype: DType, weights: Weights, activation: Option<&Formula>) -> Option<Self> {
        let Weights { encoding, columns, depth } = weights;
        (depth.is_multiple_of(RUN) && (1..=LARGEST_SIZE).contains(&depth) && columns <= LARGEST_SIZE).then_some(())?;
        let tiles = if columns >= WIDE_COLUMNS { 2 } else { 1 };
        let blanks = [
            ("T", type_name(dtype)),
            ("Weights", &weights.type_name()),
            ("tiles", &tiles.to_string()),
            ("activation", &expression::of_activation(activation)?),
        ];
        let template = concat!(include_str!("../cu/weights.cu"), include_str!("../cu/few_rows.cu"));
        let block_rows = if dtype == DType::F32 { 8 } else { 16 };
        // The library would need quantised weights widened first, which takes as long as several passes over them.
        let most_rows = if matches!(encoding, Encoding::Blocks(_)) { 4 * block_rows } else { 16 };
        let source = Source::with_bounds("few_rows", template, &blanks, THREADS, 2);
        Some(Self { source, weights, block: [block_rows, tiles * TILE], most_rows })
    }

    /// Whether it has taken the call.
    pub fn launch(&self, stream: &mut Stream, call: &Call<'_>) -> Result<bool> {
        let (x, result, Weights { columns, depth, .. }) = (call.tensor(0)?, &call.results[0], self.weights);
        let rows = result.len() / columns;
        if rows > self.most_rows || !x.address.is_multiple_of(16) {
            return Ok(false);
        }
        let (weights, bias, residual) = (call.tensor(1)?, call.optional(BIAS), call.optional(RESIDUAL));
        let blocks = rows.div_ceil(self.block[0]) * columns.div_ceil(self.block[1]);
        stream.launch_blocks(
            &self.source,
            blocks,
            arguments![result, x, weights, bias, residual, rows, columns, depth],
        );
        Ok(true)
    }
}
